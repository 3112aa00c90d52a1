"""--mech-baseline: each claim runs on the baseline first, and every other model is given what it chose there."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from mechtest.core import Estimate, MechtestError, Verdict, recording
from mechtest.core.recording import Choice
from mechtest.plugin.ledger import LEDGER, Ledger
from mechtest.plugin.marker import CASE, TARGET, VARIANT, Role, Variant
from mechtest.plugin.slot import SLOT
from mechtest.report.words import counted
from mechtest.results.cells import TESTED, Difference, Key

#: The kinds of choice that say where a mechanism is. The others are "prompts" and "stopping".
PLACES = ("sites", "ranking", "direction")


@dataclass
class Run:
    """What the baseline's run of a claim leaves for the other models. Nothing in it holds the model."""

    verdict: Verdict
    #: Each estimate that was asserted, with the value that would mean no effect.
    estimates: list[tuple[Estimate, float]]
    choices: dict[Choice, Any]
    #: Each sweep's values and figure.
    sweeps: dict[Hashable, tuple[Any, dict[str, Any]]]
    sizes: dict[str, object]
    vocabulary: dict[str, int]
    #: What divides alpha for its estimates, since their sample stopped early or they were chosen among several.
    looks: float
    #: The estimates that its verdict rests on, by their ids. An `any_of` rests on one.
    deciding: set[int]

    @property
    def places(self) -> dict[Choice, Any]:
        """A claim about plain facts, such as which head is the top one, would only be told the baseline's answer."""
        tested = any(estimate.sites or not estimate.is_exact for estimate, _ in self.estimates)
        return {choice: given for choice, given in self.choices.items() if tested and choice[0] in PLACES}


#: By claim and parameters.
RUNS = pytest.StashKey[dict[tuple[str, str], Run]]()
#: The gated cells that may only have repeated the baseline's choice, and so must also run on their own. Each has the
#: differences that were exactly 0, by their place.
ECHOES = pytest.StashKey[dict[Key, dict[object, Difference]]]()
NOT_DUE = pytest.StashKey[bool]()
#: The items that each test function was expanded into, whether or not pytest then kept them.
_EXPANDED = pytest.StashKey[dict[pytest.Item, list[Any]]]()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RUNS], config.stash[ECHOES], config.stash[_EXPANDED] = {}, {}, {}


@dataclass(frozen=True)
class Given:
    """Answers a gated model's choices with the baseline's, but for the kinds that are `left` to it."""

    run: Run
    config: pytest.Config
    left: tuple[str, ...]

    def __call__(self, choice: Choice, own: Any) -> Any:
        model = getattr(self.config.stash.get(SLOT, None), "model", None)
        if choice not in self.run.choices or choice[0] in self.left or model is None:
            return own
        given = self.run.choices[choice]
        if choice[0] == "stopping":
            return (replace(given[0], final=not self.left),)
        if choice[0] == "prompts":
            return given if self.run.estimates and self.run.vocabulary.items() <= model.vocabulary.items() else own
        fits = choice in self.run.places and model.sizes == self.run.sizes
        return copy.copy(given) if fits else own


def gate(item: pytest.Item) -> Callable[[Choice, Any], Any] | None:
    case = item.stash[CASE]
    if case.target.baseline and (run := item.config.stash[RUNS].get(case.blank.key[:2])):
        left = (*PLACES, "prompts") if case.blank.key in item.config.stash[ECHOES] else PLACES
        return Given(run, item.config, left if case.variant.own_choice else ())
    return (lambda _, own: own) if item.config.stash[LEDGER].baseline else None


def skip_unless_due(item: pytest.Item) -> None:
    case, ledger = item.stash[CASE], item.config.stash[LEDGER]
    if not case.target.baseline:
        return
    run, main = item.config.stash[RUNS].get(case.blank.key[:2]), ledger.main_cells.get(case.blank.key)
    if case.role is Role.OWN_CHOICE:
        beside = main and main.baseline
        due = run and run.places and beside and beside.status in ("lost", "changed")
        due = due and beside and not (beside.shapes or beside.mechanism)
        due = due or case.blank.key in item.config.stash[ECHOES]
    elif run is None:
        raise MechtestError(f"It has not run on {case.target.baseline.name} in this process. Run the gate again.")
    else:
        due = run.verdict in TESTED
    if not due:
        item.stash[NOT_DUE] = True
        pytest.skip("there is nothing to compare")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
    """A fixture may pick its prompts by the model's answers. It still runs on each model, since it may be a gate."""
    value = yield
    if recording.active and recording.current().terms.gate and fixturedef.cached_result:
        value = _with_given_prompts(value, fixturedef.argname)
        fixturedef.cached_result = (value, fixturedef.cached_result[1], None)
    return value


def _with_given_prompts(value: Any, fixture: str) -> Any:
    """Also those in a tuple, as from `split`, a list or a dict. Anything with no prompts stays the same object."""
    from mechtest.prompts.records import Records

    if isinstance(value, Records):
        return recording.chosen("prompts", fixture, value)
    kind = type(value)
    parts = list(value.values() if kind is dict else value if kind in (tuple, list) else ())
    if not any(isinstance(part, Records) for part in parts):
        return value
    given = [_with_given_prompts(part, fixture) for part in parts]
    return dict(zip(value, given, strict=True)) if kind is dict else kind(given)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Alternatives and wrong versions run on the baseline alone, and only a gated model has a choice of its own."""
    made = yield
    if collector.config.stash[LEDGER].baseline and isinstance(made, list):
        made = [item for item in made if _applies(_parameters(item))]
        collector.config.stash[_EXPANDED] |= dict.fromkeys(made, made)
    return made


def _parameters(item: object) -> dict[str, Any]:
    return getattr(getattr(item, "callspec", None), "params", {})


def _applies(given: dict[str, Any]) -> bool:
    variant = given.get(VARIANT, Variant())
    return not variant.label or variant.own_choice == bool(TARGET in given and given[TARGET].baseline)


def companions(items: list[pytest.Item], config: pytest.Config) -> list[pytest.Item]:
    """What gated items need and the list lacks: their run on the baseline, and that on their own choice of sites."""

    def is_needed(other: Any, by: dict[str, Any]) -> bool:
        given = _parameters(other)
        target, variant = given[TARGET], given.get(VARIANT, Variant())
        on_baseline = target.specs == (by[TARGET].baseline,) and not variant.label
        same = all(given[name] is by[name] for name in by.keys() - {TARGET, VARIANT})
        return same and (on_baseline or (target is by[TARGET] and (variant.own_choice or not variant.label)))

    needed: dict[pytest.Item, None] = {}
    for item in items:
        given = _parameters(item)
        if TARGET in given and given[TARGET].baseline:
            needed |= {other: None for other in config.stash[_EXPANDED].get(item, ()) if is_needed(other, given)}
    present = set(items)
    return [item for item in needed if item not in present]


def selected(items: list[pytest.Item], every: list[pytest.Item], ledger: Ledger) -> list[pytest.Item]:
    """The chosen items with their companions, and without the claims that span models."""
    spanning = {item for item in items if CASE in item.stash and item.stash[CASE].declared.across}
    if claims := {item.stash[CASE].blank.claim for item in spanning}:
        ledger.messages.append(f"Not gated: {counted(len(claims), 'claim')} across models.")
    wanted = [item for item in companions(items, ledger.config) if item in every]
    return [item for item in (*items, *wanted) if item not in spanning]
