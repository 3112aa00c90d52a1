"""Whether an estimate on a changed model is within a margin of the same estimate on its baseline.

The margin is a fixed distance, or a share of the baseline's effect. That effect is an estimate too, so the two ends of
the margin are tested as contrasts of their own, with s the share and its sign that of the effect:

    (after - before) - s (before - null)        (after - before) + s (before - null)

The difference is kept if these surely lie on opposite sides of 0, and changed if either surely lies on the other side.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from mechtest.core import Estimate, Verdict, exact
from mechtest.stats.bounded import bounded_mean
from mechtest.stats.contrasts import counts_successes, difference, side_by_side
from mechtest.stats.student import mean_of

SHARE = 0.1
#: Two runs of the same arithmetic differ by less than this share of their values' size.
ROUNDING = 1e-6


class Compared(NamedTuple):
    #: After less before.
    difference: Estimate
    margin: float
    status: Literal["kept", "changed", "unclear"]
    paired: bool


def compared(
    before: Estimate, after: Estimate, null: float, *, drift: float | None = None, looks: float = 1, among: int = 1
) -> Compared:
    """`looks` divides alpha, as for a sample that stopped early. `among` does too, before it is called changed."""
    side = math.copysign(1, before.value - null)
    margin = SHARE * abs(before.value - null) if drift is None else drift
    runs = _Runs(before, after)
    if runs.are_identical:
        return Compared(replace(exact(after.value - before.value), n=before.n), margin, "kept", True)
    slope, offset = (side * SHARE, -side * SHARE * null) if drift is None else (0.0, drift)
    change, over, under = (runs.contrast(1 + way * slope, way * offset).widened(looks) for way in (0, 1, -1))
    inside = [over.against("<=", (0.0,)), under.against(">=", (0.0,))]
    if all(evidence.verdict is Verdict.SUPPORTED for evidence in inside):
        return Compared(change, margin, "kept", runs.paired)
    beyond = any(evidence.widened(among).verdict is Verdict.REFUTED for evidence in inside)
    return Compared(change, margin, "changed" if beyond else "unclear", runs.paired)


class _Runs:
    def __init__(self, before: Estimate, after: Estimate) -> None:
        self.before, self.after = before, after
        self.values = side_by_side(after, before)
        self.paired = self.values is not None or before.is_exact
        self.counted = counts_successes(before) and counts_successes(after)

    @property
    def are_identical(self) -> bool:
        """The change did not reach this measurement. Counts can agree by chance, so theirs never shows that."""
        if self.values:
            _, after, before = self.values
            return not self.counted and bool(np.abs(after - before).max() <= ROUNDING * np.abs(before).max())
        ends = zip(*((it.value, it.low, it.high) for it in (self.after, self.before)), strict=True)
        return not self.counted and all(math.isclose(*pair, rel_tol=ROUNDING) for pair in ends)

    def contrast(self, times: float, plus: float) -> Estimate:
        """after - (times * before + plus)"""
        if self.values is None:
            value, low, high = (times * x + plus for x in (self.before.value, self.before.low, self.before.high))
            scaled = Estimate(value, low, high, self.before.n)
            return difference(replace(self.after, sample=None), scaled, may_overlap=True)
        units, after, before = self.values
        contrast, inflation = after - times * before - plus, (self.before.sample or self.before.influences).inflation
        if self.counted:
            return bounded_mean("difference", (-times - plus, 1 - plus), inflation, units, contrast)
        return mean_of("difference", units, contrast.mean() + (contrast - contrast.mean()) * math.sqrt(inflation))
