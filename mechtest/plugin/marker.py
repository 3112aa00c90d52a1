"""`claim`, and what the plugin knows about each item that it expands into."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain, product
from os import PathLike
from typing import Any, Literal

import pytest

from mechtest.core import MechtestError, check_choice
from mechtest.results.cells import THRESHOLDS, Cell
from mechtest.results.sources import Source
from mechtest.runtime.loading.registry import Spec

LARGEST_GRID = 256
# `model` and `setting` depend on these. Parametrising the short names would take over other projects' fixtures.
TARGET, VARIANT = "mechtest_target", "mechtest_variant"


@dataclass(frozen=True)
class Declared:
    statement: str
    models: tuple[str, ...] | None = None
    source: str | Source | None = None
    id: str | None = None
    drift: float | None = None
    alternatives: tuple[dict[str, Any], ...] = ()
    across: str | None = None
    by_family: bool = False
    caveat: str = ""
    published: str = ""
    scope: tuple[str, ...] = ()
    threshold_from: str = ""
    control: str = ""
    amendments: tuple[str, ...] = ()
    headline: bool = False
    exceptions: tuple[str, ...] = ()
    must_fail: tuple[dict[str, Any], ...] = ()
    crossed: bool = False


def claim(
    statement: str,
    *,
    models: str | Iterable[str] | None = None,
    source: str | Source | None = None,
    scope: str | Iterable[str] | None = None,
    exceptions: str | Iterable[str] | None = None,
    headline: bool = False,
    published: str = "",
    threshold_from: Literal["paper", "sign", "ours"] | None = None,
    control: str = "",
    must_fail: Mapping[str, Iterable[Any]] | None = None,
    amendments: str | Iterable[str] = (),
    caveat: str = "",
    id: str | None = None,
    drift: float | None = None,
    alternatives: Mapping[str, Iterable[Any]] | None = None,
    crossed: bool = False,
    across: str | None = None,
    by_family: bool = False,
) -> pytest.MarkDecorator:
    """Mark a test as a claim, to be judged on every model of the matrix.

    models          the models, sets or folders that the claim is about; a configured matrix narrows them
    source          a `Source`, or a citation as text, shown in the report
    scope           the models that the paper itself studied. Their cells say whether it is reproduced
    exceptions      those of them on which the paper itself says that the claim fails
    headline        whether it is the paper's main finding, from which the paper's standing comes
    published       the paper's own figure, in words, to be shown beside ours
    threshold_from  whether the threshold is the "paper"'s, tests a "sign", or is "ours"
    control         the control that could have failed, or why there is none
    must_fail       values of settings under which the claim must not be supported; --mech-controls runs them
    amendments      each change that was made after a result had been seen
    caveat          what a reader of the verdict should know; the test's docstring is added to it
    id              the claim's key in findings; by default the function's name
    drift           how far an estimate may move from its recorded value; by default a tenth of its interval
    alternatives    other values to try for each setting, one at a time; the test reads the `setting` fixture
    crossed         try every combination of the alternatives
    across          the name of a fixture to measure on each model; the test runs once, on `measurements`
    by_family       with `across`, run once for each family
    """
    if not isinstance(statement, str) or not statement.strip():
        raise MechtestError('A claim needs its statement in words: @claim("One head carries the task").')
    if across is not None and not isinstance(across, str):
        raise MechtestError(f"across= takes the name of a fixture, in quotes; got {across!r}.")
    if (by_family and not across) or (across and alternatives):
        raise MechtestError("by_family= needs across=, and alternatives= cannot be combined with it.")
    if drift is not None and not drift >= 0:
        raise MechtestError(f"drift= is a distance of 0 or more; got {drift!r}.")
    if not (isinstance(headline, bool) and isinstance(crossed, bool)) or (crossed and not alternatives):
        raise MechtestError("headline= and crossed= take True or False, and crossed=True needs alternatives=.")
    settings, wrong = _settings("alternatives", alternatives, crossed), _settings("must_fail", must_fail)
    if both := {*map(setting_label, settings)} & {*map(setting_label, wrong)}:
        raise MechtestError(f"{min(both)} is both an alternative, which should hold, and in must_fail=. Remove one.")
    names = None if models is None else _listed("models", models)
    if names == ():
        raise MechtestError("models= is empty. Name a model, or leave it out to use the matrix.")
    texts = (published, caveat, control)
    if not (isinstance(source, str | Source | None) and all(isinstance(text, str) for text in texts)):
        raise MechtestError("source= takes text or a `Source`, and published=, caveat= and control= take text.")
    if threshold_from is not None:
        check_choice("threshold_from=", threshold_from, THRESHOLDS)
    declared = Declared(
        statement, names, source, id, drift, settings, across, by_family, caveat, published,
        _listed("scope", scope or ()), threshold_from or "", control, _listed("amendments", amendments),
        headline, _listed("exceptions", exceptions or ()), wrong, crossed,
    )  # fmt: skip
    return pytest.mark.mechtest(declared=declared)


def _settings(option: str, given: Any, crossed: bool = False) -> tuple[dict[str, Any], ...]:
    """Each change alone, or every combination of them."""
    if not isinstance(given or {}, Mapping):
        raise MechtestError(f'{option}= takes a list for each setting, as in {{"corrupt": ["order"]}}; got {given!r}.')
    changes = []
    for name, values in (given or {}).items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise MechtestError(f"{option}= takes a list for each setting: {{{name!r}: [{values!r}]}}.")
        changes.append([{name: value} for value in values])
        if len(set(labels := list(map(setting_label, changes[-1])))) < len(labels):
            raise MechtestError(
                f"{option}= has two values that both read {max(labels, key=labels.count)}. Name them apart."
            )
    if not crossed:
        return tuple(chain.from_iterable(changes))
    if (count := math.prod(len(values) + 1 for values in changes)) > LARGEST_GRID:
        raise MechtestError(
            f"crossed=True would give {count:,} cells on each model; the limit is {LARGEST_GRID}. Give fewer values."
        )
    grid = product(*([{}, *values] for values in changes))
    return tuple(filter(None, (dict(chain.from_iterable(map(dict.items, picked))) for picked in grid)))


def _listed(option: str, given: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(given, Iterable | PathLike):
        raise MechtestError(f"{option}= takes text, or a list of texts; got {given!r}.")
    return (str(given),) if isinstance(given, str | PathLike) else tuple(map(str, given))


class Role(StrEnum):
    CELL = "cell"
    ALTERNATIVE = "alternative"
    CONTROL = "control"
    #: Beside a baseline, a cell that runs again on its model's own choice of sites.
    OWN_CHOICE = "own choice"
    #: One model's contribution to a claim that spans models.
    MEASURE = "measure"
    #: The verdict of such a claim.
    ACROSS = "across"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Target:
    """What an item runs on: one model, the measurements of several, or nothing."""

    role: Role
    specs: tuple[Spec, ...] = ()
    family: str | None = None
    #: The baseline that its one model is gated against.
    baseline: Spec | None = None


@dataclass(frozen=True)
class Variant:
    """How an item differs from its claim's main one: by a setting, or as a wrong version and its draw."""

    setting: dict[str, Any] = field(default_factory=dict)
    control: str = ""
    draw: int = 0
    own_choice: bool = False

    @property
    def label(self) -> str:
        if self.own_choice:
            return "its own choice of sites"
        if self.draw:
            return f"random {self.control} {self.draw}"
        return f"must fail {self.control}" if self.control and self.setting else setting_label(self.setting)

    @property
    def shown(self) -> dict[str, str]:
        labels = {name: str(getattr(value, "__name__", value)) for name, value in self.setting.items()}
        return {"draw": str(self.draw)} if self.draw else labels


@dataclass(frozen=True)
class Case:
    """An item of a claim. `blank` is its cell before it has run."""

    declared: Declared
    target: Target
    blank: Cell
    variant: Variant

    @property
    def role(self) -> Role:
        if self.variant.own_choice:
            return Role.OWN_CHOICE
        return Role.CONTROL if self.variant.control else Role.ALTERNATIVE if self.variant.setting else self.target.role

    @property
    def spec(self) -> Spec | None:
        """The model that the item loads."""
        loads = self.target.role in (Role.CELL, Role.CONTROL, Role.MEASURE) and self.target.specs
        return self.target.specs[0] if loads else None


def setting_label(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in setting.items())


CASE = pytest.StashKey[Case]()
