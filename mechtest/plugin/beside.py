"""A cell beside its baseline's: the paired differences, the status, and where a mechanism has gone."""

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from mechtest.core import Estimate, Name, Verdict, recording
from mechtest.core.names import abridged
from mechtest.plugin import assertions
from mechtest.plugin.gating import ECHOES, PLACES, RUNS, Run
from mechtest.plugin.ledger import LEDGER
from mechtest.plugin.marker import CASE, Role
from mechtest.plugin.slot import SLOT
from mechtest.plugin.witnessing import ending_of
from mechtest.prompts.records import Records
from mechtest.report.gate import STATUSES
from mechtest.results.cells import TESTED, Baseline, Cell, Difference
from mechtest.stats.margins import SHARE, compared

#: Of the sites that have weakened, and of those that have strengthened.
MOST_SITES = 4
ECHO = "Given the baseline's choice it would only repeat the baseline, so it is judged on its own."


def set_beside(cell: Cell, item: pytest.Item) -> None:
    """Keep the baseline's run, or give a gated cell its `baseline`."""
    case, ledger, runs = item.stash[CASE], item.config.stash[LEDGER], item.config.stash[RUNS]
    slot = item.config.stash.get(SLOT, None)
    model = slot.model if slot and slot.spec == case.spec else None
    if case.role is Role.CELL and case.spec == ledger.baseline:
        runs[cell.key[:2]] = _run(cell, model)
    if not case.target.baseline:
        return
    if (before := runs.get(cell.key[:2])) is None:
        cell.baseline = Baseline(case.target.baseline.name, "unclear", verdict=Verdict.ERROR)
        return
    cell.baseline = beside = Baseline(case.target.baseline.name, "unclear", verdict=before.verdict)
    sizes = model.sizes if model else before.sizes
    beside.shapes = ", ".join(
        f"{name} {before.sizes.get(name)} -> {size}" for name, size in sizes.items() if size != before.sizes.get(name)
    )
    is_rerun, echoes, key = case.role is Role.OWN_CHOICE, item.config.stash[ECHOES], case.blank.key
    if not is_rerun:
        echoes.pop(key, None)
    differences = _judge(beside, cell, before, case.declared.drift, echoes.get(key), not (is_rerun or beside.shapes))
    if is_rerun and (first := (main := ledger.main_cells[key]).baseline):
        if key in echoes:
            cell.baseline = _on_its_own(first, beside, list(echoes[key].values()))
        else:
            cell.baseline = replace(first, mechanism=_mechanism(cell, main, before))
    elif beside.status in ("lost", "changed"):
        beside.sites = _sweeps_side_by_side(before, beside.model, cell.model)
    elif cell.verdict in TESTED and before.estimates and _differs(before.choices):
        unmoved = {place: it for place, it in differences.items() if it.before == it.after}
        if unmoved or (cell.verdict is Verdict.SUPPORTED and _asserts_plain_facts(item)):
            echoes[key] = unmoved


def _on_its_own(given: Baseline, own: Baseline, echoes: list[Difference]) -> Baseline:
    """The worse of two runs, where the first could not tell the model from its baseline in some respect."""
    differences = [it for it in given.differences if it not in echoes] + own.differences
    if STATUSES.index(own.status) < STATUSES.index(given.status):
        return replace(own, differences=differences, reason=f"{ECHO} {own.reason * (own.status == 'unclear')}".strip())
    return replace(given, differences=differences)


def _asserts_plain_facts(item: pytest.Item) -> bool:
    assert isinstance(item, pytest.Function)
    of_evidence = [place.statement for _, place in assertions.active[-1].asserted.values()]
    return any(node not in of_evidence for node in ending_of(item).asserts)


def _differs(given: dict[Any, Any]) -> bool:
    """Whether the running model would have made any of these choices in another way."""

    def content(choice: Any) -> object:
        if isinstance(choice, list | Records):
            return set(choice) if isinstance(choice, list) else list(choice)
        return choice.tobytes() if isinstance(choice, np.ndarray) else getattr(choice, "fingerprint", None)

    own = recording.current().choices
    return any(content(own[choice]) != content(given[choice]) for choice in own.keys() & given.keys())


def _run(cell: Cell, model: Any) -> Run:
    record, judged = recording.current(), [evidence for evidence, _ in assertions.active[-1].asserted.values()]
    stops = [given[0].looks for choice, given in record.choices.items() if choice[0] == "stopping"]
    looks = max(stops, default=1) * max((one.tries for evidence in judged for one in evidence.shown()), default=1)
    shown = (one for hoped in assertions.active[-1].asserted for one in hoped.shown())
    deciding = {id(leaf.estimate) for one in shown for leaf in assertions.comparisons(one)}
    sweeps = {name: (_values(sweep), sweep.figure) for name, sweep in record.sweeps.items()}
    sizes, vocabulary = (model.sizes, model.vocabulary) if model else ({}, {})
    return Run(cell.verdict, _asserted(), record.choices, sweeps, sizes, vocabulary, looks, deciding)


def _asserted() -> list[tuple[Estimate, float]]:
    """Every estimate under the claim's assertions, also those that `any_of` or `all_of` does not show."""
    nulls: dict[int, tuple[Estimate, float]] = {}
    for evidence in (one for hoped in assertions.active[-1].asserted for one in assertions.comparisons(hoped)):
        null = evidence.published.null if evidence.published else evidence.estimate.chance
        nulls.setdefault(id(evidence.estimate), (evidence.estimate, null or 0.0))
    return list(nulls.values())


def _by_place(estimates: list[tuple[Estimate, float]]) -> dict[object, tuple[Estimate, float]]:
    keys = [(estimate.quantity, Name.of(estimate.name).conditions) for estimate, _ in estimates]
    return {(key, keys[:index].count(key)): estimates[index] for index, key in enumerate(keys)}


def _judge(
    beside: Baseline, cell: Cell, before: Run, drift: float | None, only: Container[object] | None, same_sites: bool
) -> dict[object, Difference]:
    """Set the status, from the estimates that decided the baseline's verdict or `only` some of them."""
    earlier, now, doubts = _by_place(before.estimates), _by_place(_asserted()), []
    places = [place for place in earlier if place in now and id(earlier[place][0]) in before.deciding]
    places = [place for place in places if only is None or place in only]
    shared = [(*earlier[place], now[place][0]) for place in places]
    for old, null, new in shared:
        change, margin, status, paired = compared(old, new, null, drift=drift, looks=before.looks, among=len(shared))
        low, high = (float(end) if math.isfinite(end) else None for end in (change.low, change.high))
        values = map(float, (old.value, new.value, change.value))
        beside.differences.append(Difference(str(old.name), *values, low, high, change.n, margin, status, paired))  # type: ignore[call-arg,arg-type]
        if same_sites and set(old.sites) != set(new.sites):
            doubts.append(f"It chose {abridged(new.sites)} by hand, where the baseline has {abridged(old.sites)}.")
        elif same_sites and not new.sites and _read_another_sweep(before):
            doubts.append("It reads a sweep's values, which have changed, so it may have chosen other sites by hand.")
    if earlier.keys() != now.keys() and cell.verdict in TESTED:
        doubts.append("The two runs did not assert the same estimates.")
    statuses = {difference.status for difference in beside.differences}
    # With no statistics, a verdict that differs surely does.
    flipped = {cell.verdict, before.verdict} == {Verdict.SUPPORTED, Verdict.REFUTED} and not cell.evidence
    unable = cell.verdict is Verdict.NOT_APPLICABLE and not cell.skipped
    if before.verdict is Verdict.SUPPORTED and (cell.verdict is Verdict.REFUTED or unable):
        beside.status = "lost"
        beside.mechanism = "gone" if unable and not _places() else ""
        if not before.places and any(judged.sites for judged in cell.evidence):
            beside.reason = "The claim names its sites, so it cannot look for the mechanism elsewhere."
    elif "changed" in statuses or flipped:
        beside.status = "changed"
    elif cell.verdict in TESTED and statuses <= {"kept"} and not doubts:
        beside.status = "kept"
    else:
        beside.reason = " ".join(dict.fromkeys([*doubts, *_advice(beside, shared, before, drift)]))
    return dict(zip(places, beside.differences, strict=True))


def _read_another_sweep(before: Run) -> bool:
    record = recording.current()
    both = ((before.sweeps[name][0], _values(sweep)) for name, sweep in record.sweeps.items() if name in before.sweeps)
    return "maybe sites" in record.controls and any(
        old.shape != new.shape or _large_changes(old, new).any() for old, new in both
    )


def _large_changes(old: Any, new: Any) -> Any:
    return np.abs(np.nan_to_num(new - old)) > SHARE * np.nanmax(np.abs(old))


def _advice(beside: Baseline, shared: list[Any], before: Run, drift: float | None) -> Iterator[str]:
    stopped = any(choice[0] == "stopping" for choice in before.choices)
    for difference, (old, null, _) in zip(beside.differences, shared, strict=True):
        if difference.status == "kept":
            continue
        if not difference.paired:
            yield "The two runs cannot be paired, so only a large change would be seen."
        elif drift is None and old.low <= null <= old.high:
            yield "The baseline's effect may be 0, so a tenth of it is no margin. Give the claim drift=."
        else:
            yield "It needs more units: raise start= in `decide`." if stopped else "It needs more prompts."


def _places() -> dict[Any, Any]:
    return {choice: own for choice, own in recording.current().choices.items() if choice[0] in PLACES}


def _mechanism(rerun: Cell, gated: Cell, before: Run) -> str:
    """From a run on the model's own choice. A helper that keeps its result makes no choice, and shows nothing."""
    if not _places() or before.verdict is not Verdict.SUPPORTED or rerun.baseline is None:
        return ""
    if rerun.verdict is not Verdict.SUPPORTED:
        return "gone" if rerun.baseline.status == "lost" else ""
    recovered = gated.verdict is not Verdict.SUPPORTED or rerun.baseline.status == "kept"
    return "moved" if recovered and _differs(before.places) else ""


def _values(sweep: Any) -> Any:
    return sweep.table if sweep.guesses is None else sweep.guesses


def _sweeps_side_by_side(before: Run, baseline: str, model: str) -> list[tuple[str, float, float]]:
    """Keep each sweep's figure on both models, on one scale, and their difference. Gives the sites that differ most."""
    record, sites, figures = recording.current(), dict[str, tuple[float, float]](), []
    titles = f"Before, on {baseline}", f"After, on {model}", "After less before"
    for name, sweep in record.sweeps.items():
        if name not in before.sweeps or (old := before.sweeps[name][0]).shape != (new := _values(sweep)).shape:
            continue
        change, reach = np.nan_to_num(new - old), float(np.nanmax(np.abs([old, new])))
        sides = before.sweeps[name][1], sweep.figure, replace(sweep, table=change, guesses=None).figure
        for figure, side in zip(sides, titles, strict=True):
            figures.append(figure | {"title": f"{side}: {sweep.figure['title']}", "reach": reach, "role": "beside"})
        # Sites of two sweeps would stand in one list on two scales.
        large = _large_changes(old, new) & (not sites)
        for way in (np.abs(new) < np.abs(old), np.abs(new) >= np.abs(old)):
            costs = np.where(large & way, -np.abs(change), np.nan)
            for index in sweep.order(costs, min(MOST_SITES, (large & way).sum())):
                sites.setdefault(sweep.name_of(index), (float(old[index]), float(new[index])))
    record.attachments[:0] = figures
    return [(site, *values) for site, values in sites.items()]
