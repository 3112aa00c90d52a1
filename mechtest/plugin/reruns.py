"""A claim runs again under each of its alternatives and, with --mech-controls, in each of its wrong versions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from mechtest.core import MechtestError, Verdict, recording
from mechtest.plugin.ledger import LEDGER, Ledger
from mechtest.plugin.marker import CASE, VARIANT, Case, Declared, Role, Variant, setting_label
from mechtest.results.cells import TESTED, Cell
from mechtest.results.controls import DRAWS, RANDOM


def _reading(method: str, *, whole: bool) -> Any:
    def read(self: "Setting", *args: Any) -> Any:
        self.asked.add(None if whole else args[0])
        return getattr(dict, method)(self, *args)

    return read


class Setting(dict[str, Any]):
    """A dict that knows which names it was asked for. None stands for all of them, as in `**setting`."""

    asked: set[str | None]
    # Python copies a dict without asking it, unless it has an `__iter__` of its own.
    __iter__, __len__, __eq__, __ne__, __or__, keys, items, values, copy = (
        _reading(name, whole=True)
        for name in ("__iter__", "__len__", "__eq__", "__ne__", "__or__", "keys", "items", "values", "copy")
    )
    __getitem__, __contains__, get, pop, setdefault = (
        _reading(name, whole=False) for name in ("__getitem__", "__contains__", "get", "pop", "setdefault")
    )


ASKED = pytest.StashKey[set[str | None]]()


@pytest.fixture
def mechtest_variant(request: pytest.FixtureRequest) -> Variant:
    return getattr(request, "param", Variant())


@pytest.fixture
def setting(mechtest_variant: Variant, request: pytest.FixtureRequest) -> dict[str, Any]:
    """What differs from the main setting: nothing, an alternative or a `must_fail`. A seed goes to `mech_seed`."""
    given = Setting({name: value for name, value in mechtest_variant.setting.items() if name != "seed"})
    given.asked = request.node.stash[ASKED] = set()
    return given


@pytest.fixture
def mech_seed(request: pytest.FixtureRequest) -> int:
    """The seed for generated prompts: --mech-seed, a claim's alternative to it, or in a confirmation its seal's."""
    return recording.current().seed if CASE in request.node.stash else request.config.stash[LEDGER].settings.seed


def parametrize(metafunc: pytest.Metafunc, declared: Declared) -> None:
    if _names(declared) and "setting" not in metafunc.fixturenames:
        raise MechtestError(
            f"it has {'alternatives' if declared.alternatives else 'must_fail entries'} but never reads them. Add the "
            "`setting` fixture, and use it."
        )
    others = [
        pytest.param(Variant(alternative), id=setting_label(alternative), marks=pytest.mark.mech_alternative)
        for alternative in declared.alternatives
    ]
    if metafunc.config.stash[LEDGER].settings.controls:
        others += [pytest.param(variant, id=variant.label) for variant in _wrong_versions(declared)]
    if metafunc.config.stash[LEDGER].baseline and "model" in metafunc.fixturenames:
        others.append(pytest.param(own := Variant(own_choice=True), id=own.label))
    if others:
        metafunc.fixturenames += [VARIANT] * (VARIANT not in metafunc.fixturenames)
        metafunc.parametrize(VARIANT, [pytest.param(Variant(), id=pytest.HIDDEN_PARAM), *others], indirect=True)


def _wrong_versions(declared: Declared) -> Iterator[Variant]:
    """Which of the random ones apply is known only once the claim has run."""
    yield from (Variant({}, control, draw) for control in RANDOM for draw in range(1, DRAWS + 1) if not declared.across)
    yield from (Variant(wrong, setting_label(wrong)) for wrong in declared.must_fail)


def _names(declared: Declared) -> list[str]:
    return list(
        {name: None for given in (*declared.alternatives, *declared.must_fail) for name in given if name != "seed"}
    )


def unread(item: pytest.Item, *, finished: bool) -> str | None:
    """A run under another setting is the same as the main one until it asks for that name, so the main one shows it."""
    case, asked = item.stash[CASE], item.stash.get(ASKED, set())
    if case.role is Role.MEASURE and asked and case.declared.must_fail:
        return "The models are measured once, so only the test may read `setting`, and not its across= fixture."
    names = [name for name in _names(case.declared) if name not in asked and None not in asked]
    if finished and names and case.role in (Role.CELL, Role.ACROSS):
        return (
            f"It declares other values of {names[0]!r}, but never reads that from `setting`, so they would change "
            f"nothing. Use `setting.get({names[0]!r}, ...)` or `**setting`."
        )
    return None


def applicable(cell: Cell, case: Case, ledger: Ledger) -> list[str]:
    """The wrong versions of a cell that has just run. Sites may have been chosen from a sweep's values by hand."""
    used = set(recording.current().controls)
    for spec in case.target.specs if case.role is Role.ACROSS else ():
        used.update(getattr(ledger.measurements.get((*cell.key[:2], spec.name, cell.stage)), "wrong_versions", ()))
    if "maybe sites" in used and any(judged.sites for judged in cell.evidence):
        used.add("sites")
    return ["untrained", *(key for key in RANDOM if key in used), *map(setting_label, case.declared.must_fail)]


def skip_unless_due(case: Case, ledger: Ledger) -> None:
    # A worker that replaces a dead one has not seen the main cell, but the controller has.
    if (main := ledger.main_cells.get(case.blank.key)) is None:
        if case.role is Role.CONTROL and not ledger.is_worker:
            pytest.skip("only a supported cell gets a control")
    elif case.role is Role.CONTROL and case.variant.control not in main.wrong_versions:
        pytest.skip("only a supported cell gets a control, and only those that apply to it")
    elif case.role is Role.ALTERNATIVE and main.verdict not in TESTED:
        pytest.skip("the main setting was not tested")


def check_applied(cell: Cell, case: Case) -> None:
    """A helper that keeps its result is not run again, so its sites or labels would still be the true ones."""
    control, used = case.variant.control, recording.current().controls
    if control in RANDOM and cell.verdict in TESTED and not used & {control, f"maybe {control}"}:
        cell.verdict, cell.reason = Verdict.NOT_APPLICABLE, f"The claim did not take its {control} anew."


def pytest_report_collectionfinish(items: list[pytest.Item]) -> list[str]:
    cases = (item.stash[CASE] for item in items if CASE in item.stash)
    others = [case.blank for case in cases if case.declared.crossed and case.role is Role.ALTERNATIVE]
    grids = Counter(cell.claim for cell in others) + Counter(key[0] for key in {cell.key for cell in others})
    return [f"The crossed alternatives of {claim} give {n} cells." for claim, n in grids.items()]
