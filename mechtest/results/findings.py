"""How a run differs from the recorded findings."""

import math
from functools import partial

from mechtest.core import Verdict
from mechtest.results.cells import TESTED, Cell, Departure, Judged, Key
from mechtest.results.older import comparable

#: The same prompts give the same numbers, so a move of this share of the interval's width is a real change.
DRIFT = 0.1
#: Float noise between processors and batch sizes: absolute, and again relative to the value.
NOISE = 1e-4
#: What a claim is held to. A finding recorded on other terms is another finding, even with the same verdict.
TERMS = ("threshold", "plain thresholds", "units", "alpha", "drift", "dictionaries", "materials")


def recordable(cell: Cell) -> bool:
    """An error, an unavailable model or a skip says nothing of the claim. Nor does a claim across one model."""
    spans_too_few = cell.models is not None and " + " not in cell.model
    return cell.verdict in (*TESTED, Verdict.NOT_APPLICABLE) and not (spans_too_few or cell.skipped)


def tolerance(recorded: Judged, drift: float | None) -> float:
    if drift is not None:
        return drift + 1e-6 * abs(recorded.value)  # The file keeps seven digits.
    width = 0.0 if recorded.low is None or recorded.high is None else recorded.high - recorded.low
    return max(DRIFT * width, NOISE * (1 + abs(recorded.value)))


def compare(cell: Cell, recorded: Cell | None, drift: float | None = None) -> Departure | None:
    if not recordable(cell):
        if recorded and recorded.verdict in TESTED and cell.verdict is Verdict.NOT_APPLICABLE:
            return Departure("untested", cell.title, f"was {state(recorded)}, now skipped: {cell.reason}")
        return None
    if recorded is None:
        return Departure("new", cell.title, state(cell))
    if cell.verdict != recorded.verdict:
        return Departure(
            "flipped", cell.title, f"was {state(recorded)}, now {state(cell)}", setup_changes(recorded, cell)
        )
    if len(cell.evidence) != len(recorded.evidence):
        moves = [f"had {len(recorded.evidence)} estimates, now {len(cell.evidence)}"]
    else:
        moves = [
            f"{old.name} was {old.value:.5g}, now {'' if new.name == old.name else f'{new.name} is '}{new.value:.5g}"
            f" (allowed: {tolerance(old, drift):.2g})"
            for old, new in zip(recorded.evidence, cell.evidence, strict=True)
            if _moved(old, new) or abs(new.value - old.value) > tolerance(old, drift)
        ]
    if None not in (cell.models, recorded.models) and cell.models != recorded.models:
        moves.append(f"was over {recorded.models}, now over {cell.models}")
    if moves:
        return Departure("drifted", cell.title, "; ".join(moves), setup_changes(recorded, cell))
    terms = [change for change in setup_changes(recorded, cell) if change.startswith(TERMS)]
    return Departure("redefined", cell.title, "; ".join(terms)) if terms else None


def _moved(old: Judged, new: Judged) -> bool:
    """Whether it is about other sites. An estimate whose name changes in any other way was only renamed."""
    before, after = (set(judged.sites) for judged in comparable([old, new]))
    return bool(before and after) and before != after


def stale(recorded: Cell) -> Departure:
    return Departure("stale", recorded.title, f"recorded as {state(recorded)}, but no claim gives this cell any more")


def state(cell: Cell) -> str:
    return f"{cell.verdict} ({cell.headline.name} = {cell.headline.interval})" if cell.headline else cell.verdict


def setup_changes(old: Cell, new: Cell) -> list[str]:
    """What else differs: weights, prompts, dtype, device, seed, alpha, versions or a threshold."""
    changes = []
    for key in sorted(old.setup.keys() & new.setup.keys() | old.setup.keys() & {*TERMS} | new.setup.keys() & {"drift"}):
        before, after = (str(cell.setup.get(key, "none")).split(", ") for cell in (old, new))
        if before != after:
            gone, come = (
                [item for item in before if item not in after],
                [item for item in after if item not in before],
            )
            changes.append(f"{key} ({', '.join(gone)} -> {', '.join(come)})")
    for was, now in zip(old.evidence, new.evidence, strict=False):
        # A threshold that the claim computes carries the float noise of what it was computed from.
        same = was.relation == now.relation and all(
            map(partial(math.isclose, rel_tol=NOISE), was.threshold, now.threshold)
        )
        if was.relation and not same:
            changes.append(f"threshold ({was.claimed} -> {now.claimed})")
        if now.n < was.n:
            changes.append(f"units ({was.n} -> {now.n})")
    return changes


def fragile(cell: Cell) -> bool:
    """Whether a move too small to count as drift would change the verdict."""
    return any(
        abs(end - bound) <= tolerance(judged, None)
        for judged in cell.evidence
        for end in judged.ends
        for bound in judged.threshold
    )


def fails(cell: Cell, change: Departure | None, *, strict: bool, update: bool) -> bool:
    if cell.baseline:
        failing = ("lost", "changed", "unclear") if strict else ("lost", "changed")
        return cell.baseline.status in failing or cell.verdict in (Verdict.ERROR, Verdict.UNAVAILABLE)
    if not recordable(cell):
        return cell.verdict is Verdict.ERROR or (strict and (cell.verdict is Verdict.UNAVAILABLE or change is not None))
    if update or change is None:
        return False
    if change.kind == "new":
        return strict or cell.verdict in (Verdict.REFUTED, Verdict.INCONCLUSIVE)
    return strict or change.kind != "redefined"


def diff(before: dict[Key, Cell], after: dict[Key, Cell], drifts: dict[str, float | None]) -> list[Departure]:
    """The changes between two files. A cell that only one could judge is new or stale."""
    old, new = (
        {key: cell for key, cell in side.items() if recordable(cell) and not cell.superseded}
        for side in (before, after)
    )
    changes = [compare(cell, old.get(key), drifts.get(cell.claim)) for key, cell in sorted(new.items())]
    for key in sorted(old.keys() - new.keys()):
        now = after[key].verdict if key in after else "absent"
        changes.append(Departure("stale", old[key].title, f"was {state(old[key])}, now {now}"))
    return [change for change in changes if change]
