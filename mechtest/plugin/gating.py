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
from mechtest.results.cells import TESTED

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

    @property
    def places(self) -> dict[Choice, Any]:
        """A claim about plain facts, such as which head is the top one, would only be told the baseline's answer."""
        tested = any(estimate.sites or not estimate.is_exact for estimate, _ in self.estimates)
        return {choice: given for choice, given in self.choices.items() if tested and choice[0] in PLACES}


#: By claim and parameters.
RUNS = pytest.StashKey[dict[tuple[str, str], Run]]()
NOT_DUE = pytest.StashKey[bool]()
#: The items that each test function was expanded into, whether or not pytest then kept them.
_EXPANDED = pytest.StashKey[dict[pytest.Item, list[Any]]]()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RUNS], config.stash[_EXPANDED] = {}, {}


@dataclass(frozen=True)
class Given:
    """Answers a gated model's choices with the baseline's. With `own_places`, only its prompts are the baseline's."""

    run: Run
    config: pytest.Config
    own_places: bool

    def __call__(self, choice: Choice, own: Any) -> Any:
        model = getattr(self.config.stash.get(SLOT, None), "model", None)
        if choice not in self.run.choices or model is None:
            return own
        given = self.run.choices[choice]
        if choice[0] == "stopping":
            return (replace(given[0], final=not self.own_places),)
        if choice[0] == "prompts":
            return given if self.run.vocabulary.items() <= model.vocabulary.items() else own
        fits = not self.own_places and choice in self.run.places and model.sizes == self.run.sizes
        return copy.copy(given) if fits else own


def gate(item: pytest.Item) -> Callable[[Choice, Any], Any] | None:
    case = item.stash[CASE]
    if case.target.baseline and (run := item.config.stash[RUNS].get(case.blank.key[:2])):
        return Given(run, item.config, case.variant.own_choice)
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
        from mechtest.prompts.records import Records

        if isinstance(value, Records):
            value = recording.chosen("prompts", fixturedef.argname, value)
            fixturedef.cached_result = (value, fixturedef.cached_result[1], None)
    return value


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
