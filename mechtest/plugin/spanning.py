"""Claims that span models: a measuring item for each model, then one item that receives them all."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from mechtest.core import Estimate, MechtestError, NotApplicable, Origin, Unavailable, Verdict, nearest, recording
from mechtest.core.looks import Basis
from mechtest.plugin.ledger import LEDGER, Ledger
from mechtest.plugin.marker import CASE, Case, Role, Target
from mechtest.results.cells import Cell, by_size


@dataclass(frozen=True)
class Measurements(Mapping[str, dict[str, Any]]):
    """What each model's fixture returned, smallest model first. `missing` says why others are absent."""

    _by_model: dict[str, dict[str, Any]]
    missing: dict[str, str]

    def __getitem__(self, model: str) -> dict[str, Any]:
        return self._by_model[model]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_model)

    def __len__(self) -> int:
        return len(self._by_model)

    def by_model(self, key: str) -> dict[str, Any]:
        """One measurement for each model, as `trend`, `pool` and `size_slope` take it."""
        for model, data in self.items():
            if key not in data:
                raise MechtestError(f"{model} has no measurement {key!r}.{nearest(key, data)} It has {list(data)}.")
        return {model: data[key] for model, data in self.items()}

    def pooled(self, key: str) -> Any:
        """One measurement of every model, end to end."""
        import numpy as np

        return np.concatenate([np.atleast_1d(values) for values in self.by_model(key).values()])

    def models(self, key: str) -> Any:
        """The model that each entry of `pooled(key)` came from, for use as strata."""
        import numpy as np

        return np.repeat(list(self), [len(np.atleast_1d(values)) for values in self.by_model(key).values()])


@pytest.fixture
def measurements(request: pytest.FixtureRequest, mechtest_target: Target | None) -> Measurements | None:
    """In a claim with across=, what that fixture gave on each model."""
    case = request.node.stash.get(CASE, None)
    if case is None or case.declared.across is None:
        raise MechtestError('The `measurements` fixture is for a claim with across="name_of_a_fixture".')
    from mechtest.plugin.parcels import unwrapped, wrapped
    from mechtest.stats.transport import packed, unpacked

    if case.role is Role.MEASURE:
        data, record = request.getfixturevalue(case.declared.across), recording.current()
        data = {key: wrapped(value) for key, value in data.items()} if isinstance(data, Mapping) else data
        record.attachments[:] = [packed(data, case.declared.across) | _looked_at(list(data.values()), record)]
        return None
    ledger = request.config.stash[LEDGER]
    measured, absent = contributions(case, ledger)
    missing = {cell.model: cell.reason for cell in absent}
    if len(measured) < 2:
        verdicts = {cell.verdict for cell in absent}
        took_part = measured or Verdict.NOT_APPLICABLE in verdicts
        refusal = NotApplicable if took_part else Unavailable if verdicts == {Verdict.UNAVAILABLE} else MechtestError
        raise refusal(f"A claim across models needs two or more; {len(measured)} could be measured.")
    _require_comparable(measured, by_family=case.declared.by_family)
    record, sent = recording.current(), {cell.model: ledger.attachments[cell.attachments[0]] for cell in measured}
    record.spanned = {cell.model: Origin(cell.family, cell.parameters, cell.model) for cell in measured}
    record.looks.carried = math.prod(int(attachment.get("tries", 1)) for attachment in sent.values())
    record.bare_number = next(
        filter(None, (attachment.get("bare_number") for attachment in sent.values())), record.bare_number
    )
    arrived = {model: unpacked(attachment, record.spanned[model]) for model, attachment in sent.items()}
    by_model = {model: {key: unwrapped(value) for key, value in own.items()} for model, own in arrived.items()}
    _set_profiles_side_by_side(by_model)
    return Measurements(by_model, missing)


def _set_profiles_side_by_side(by_model: dict[str, dict[str, Any]]) -> None:
    from mechtest.stats.routes import Profile, against_each_other

    for key in next(iter(by_model.values())):
        if all(isinstance(own.get(key), Profile) for own in by_model.values()):
            recording.keep(against_each_other({model: own[key] for model, own in by_model.items()}))


def _looked_at(values: list[Any], record: recording.Recording) -> dict[str, Any]:
    """What the final item must know of how a fixture came by its values. Any of them may be asserted there."""
    tries = [1]
    for value in values:
        if isinstance(value, Estimate):
            basis = Basis.of(value.n, value.links)
        elif type(value) in (list, tuple) and any(
            isinstance(item, Estimate) or hasattr(item, "shape") for item in value
        ):
            values += value
            continue
        elif (units := getattr(value, "units", None)) is not None:
            basis = Basis.of(len(units), (link for links in units.links for link in links))
        else:
            basis = Basis.of(len(value) if getattr(value, "ndim", isinstance(value, list)) else 1, ())
        if fault := record.fault(basis):
            raise MechtestError(fault)
        tries.append(record.looks.tries(value) if isinstance(value, Estimate) else record.looks.tries_on(basis))
    # As text, since it may pass what JSON's readers take for a whole number.
    return {"tries": str(max(tries)), "bare_number": record.bare_number}


def _require_comparable(measured: list[Cell], *, by_family: bool) -> None:
    for cell in measured:
        if (twin := cell.setup.get("same weights as")) in [cell.model for cell in measured]:
            raise MechtestError(f"{cell.model} has the same weights as {twin}, and would count twice. Leave one out.")
    if by_family and len({cell.setup.get("framing") for cell in measured}) > 1:
        raise MechtestError(
            "These models' questions are framed differently, which confounds their size. Give them one `system` "
            "prompt under [tool.mechtest.models]."
        )


def contributions(case: Case, ledger: Ledger) -> tuple[list[Cell], list[Cell]]:
    """The measurements of the models that gave one, by size, and the cells of those that did not."""
    cells = [
        ledger.measurements.get((*case.blank.key[:2], spec.name, case.blank.stage))
        or Cell(case.blank.claim, {}, spec.name, "", Verdict.ERROR, reason="Its measuring item did not run.")
        for spec in case.target.specs
    ]
    cells = by_size(cells)
    measured = [cell for cell in cells if cell.verdict is Verdict.SUPPORTED]
    return measured, [cell for cell in cells if cell.verdict is not Verdict.SUPPORTED]


def describe_span(cell: Cell, case: Case, ledger: Ledger) -> None:
    """Key the cell by the models that took part, so that it never overwrites a finding on other models."""
    measured, absent = contributions(case, ledger)
    took_part = measured + [cell for cell in absent if cell.verdict is Verdict.NOT_APPLICABLE]
    cell.models = [cell.model for cell in measured]
    cell.model = " + ".join(sorted(other.model for other in took_part)) or cell.model
    cell.planted = bool(measured) and all(cell.planted for cell in measured)
    # Where the models had different prompts, each one's stay with its measurement.
    cell.prompts = measured[0].prompts if len({other.prompts for other in measured}) == 1 else ""
    recording.current().materials.update(address for other in measured for address in other.materials)
    cell.missing = {cell.model: cell.reason for cell in absent}
    for note in (note for cell in measured for note in cell.notes if note.startswith("Each question is framed")):
        recording.note(note)
    for key in dict.fromkeys(key for other in measured for key in other.setup if key not in cell.setup):
        cell.setup[key] = ", ".join(dict.fromkeys(str(cell.setup[key]) for cell in measured if key in cell.setup))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """A measuring item ends with its fixtures: the test's body is for the final item."""
    case = pyfuncitem.stash.get(CASE, None)
    return True if case and case.role is Role.MEASURE else None


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """`--lf` must run a failed claim's measuring items again too, although they passed."""
    ledger, cache = session.config.stash[LEDGER], getattr(session.config, "cache", None)
    if cache is None or ledger.is_worker or not ledger.cases:
        return
    failed = cache.get("cache/lastfailed", {})
    rows = {
        case.blank.key[:2] for nodeid, case in ledger.cases.items() if case.role is Role.ACROSS and nodeid in failed
    }
    if needed := [
        nodeid for nodeid, case in ledger.cases.items() if case.role is Role.MEASURE and case.blank.key[:2] in rows
    ]:
        cache.set("cache/lastfailed", failed | dict.fromkeys(needed, True))
