"""A difference exactly at the margin is rarely called kept, and rarely called changed."""

from collections import Counter

import numpy as np
import pytest

from mechtest import exact, mann_whitney, mean, paired_ratio, proportion
from mechtest.stats import ByRecord, Units
from mechtest.stats.margins import compared

TRIALS = 600


def shifted(rng, n=16, by=-0.1, noise=0.002):
    """Where the baseline's own error dwarfs that of the difference, a margin taken as fixed errs half of the time."""
    before = rng.normal(1, 0.4, n)
    return mean(before, groups=range(n)), mean(before + by + rng.normal(0, noise, n), groups=range(n)), 0.0


def scaled(rng):
    before = rng.normal(-2, 1, 30)
    return mean(before), mean(1.1 * before + rng.normal(0, 0.2, 30)), 0.0


def ratios(rng):
    gap = rng.normal(3, 1, 16)
    effect, other = 0.8 * gap + rng.normal(0, 0.4, 16), gap + rng.normal(0, 0.2, 16)
    after = effect - 0.08 * gap + rng.normal(0, 0.2, 16)
    return paired_ratio(effect, gap, groups=range(16)), paired_ratio(after, other, groups=range(16)), 0.0


def shares(rng):
    draws = rng.random(200)
    return proportion(draws < 0.9, groups=range(200)), proportion(draws < 0.86, groups=range(200)), 0.5


def ranks(rng, shift=1.0490):
    """P(x > y) is 0.8 before, and 0.77 after."""
    values, units, right = rng.normal(0, 1, 120), Units.of(range(120), range(120)), np.arange(120) < 60
    before, after = values + 1.1902 * right, 0.98 * values + 0.199 * rng.normal(0, 1, 120) + (shift - 0.0041) * right
    return *(mann_whitney(it[right], it[~right]) for it in (ByRecord.of(x, units) for x in (before, after))), 0.5


def unpaired(rng):
    return mean(rng.normal(1, 0.1, 30)), mean(rng.normal(0.9, 0.1, 40)), 0.0


CASES = {
    "a shift": (shifted, None),
    "a noisy shift": (lambda rng: shifted(rng, 40, 0.1, 0.3), None),
    "a scale": (scaled, None),
    "ratios": (ratios, None),
    "shares": (shares, None),
    "ranks": (ranks, None),
    "unpaired": (unpaired, None),
    "a drift": (lambda rng: shifted(rng, by=0.05, noise=0.05), 0.05),
}


@pytest.mark.parametrize(
    "name", [name if name in ("a shift",) else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_a_difference_at_the_margin_is_kept_or_changed_at_most_four_times_in_a_hundred(name):
    (draw, drift), rng = CASES[name], np.random.default_rng(0)
    counts = Counter(compared(*draw(rng), drift=drift).status for _ in range(TRIALS))
    print(f"{name}: {counts['kept'] / TRIALS:.1%} kept, {counts['changed'] / TRIALS:.1%} changed")
    assert max(counts["kept"], counts["changed"]) <= 0.04 * TRIALS


@pytest.mark.parametrize(("by", "status"), [(0.0, "kept"), (-0.2, "changed"), (0.2, "changed")])
def test_sixteen_pairs_decide_what_two_intervals_could_not(by, status):
    rng = np.random.default_rng(0)
    assert sum(compared(*shifted(rng, by=by, noise=0.05)).status == status for _ in range(40)) >= 38


def test_a_rank_test_is_paired_by_its_influences():
    found = compared(*ranks(np.random.default_rng(0), shift=0.7))
    assert (found.paired, found.status) == (True, "changed")


def test_exact_values_identical_runs_and_sorted_arrays():
    assert [compared(exact(2), exact(x), 0).status for x in (2, 2.19, 1.79)] == ["kept", "kept", "changed"]
    noise = np.random.default_rng(0).normal(0, 1, (2, 20))
    assert compared(mean(noise[0]), mean(noise[0]), 0).status == "kept"
    assert compared(*[proportion(noise[0] > -9)] * 2, 0.5).status == "unclear"
    assert not compared(*map(mean, np.sort(noise)), 0).paired
