"""The Mann-Whitney test, as an estimate of the probability of superiority."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.special import ndtr, ndtri, stdtr

from mechtest.core import Estimate, MechtestError, NotApplicable
from mechtest.stats.by_record import units_of
from mechtest.stats.intervals import Array, invert, sample, unmasked
from mechtest.stats.units import Sample, Units

Labels = tuple[ArrayLike, ArrayLike]


def mann_whitney(
    x: ArrayLike,
    y: ArrayLike,
    *,
    strata: Labels | None = None,
    clusters: Labels | None = None,
    name: str = "P(x > y)",
    labels: tuple[str, str] = ("x", "y"),
) -> Estimate:
    """P(x > y) + P(x = y) / 2, for one number per prompt.

    `strata=(of_x, of_y)` compares only within a stratum, with van Elteren's weights. `clusters` has the same form and
    marks values that are not independent, such as one question put to several models. `labels` name the two groups in
    the report's box plot. It gives an `Estimate`, which is 0.5 if neither group tends to be larger. The unit is the
    value, or the cluster.

    The classical test assumes that the groups have one spread, so the p-value is the larger of that test's and of
    Brunner and Munzel's, which does not. The classical one, which is scipy's, is `figure["classical_p"]`. Away from 0.5
    its variance follows Hanley and McNeil's curve, which keeps the interval honest when the groups do not overlap.
    """
    first, second = sample(x, "The first group"), sample(y, "The second group")
    values = np.concatenate([first, second])
    carried = _carried(x, y) if clusters is None else None
    if carried:
        clusters = carried.labels[: len(first)], carried.labels[len(first) :]
    in_x = np.arange(len(values)) < len(first)
    stratum = _codes(strata, "strata", in_x)
    members = [stratum == code for code in np.unique(stratum)]
    members = [inside for inside in members if 0 < in_x[inside].sum() < inside.sum()]
    if not members:
        raise NotApplicable("No stratum holds both groups, so they cannot be compared. Use wider strata.")

    n = np.array([(inside & in_x).sum() for inside in members])
    m = np.array([(inside & ~in_x).sum() for inside in members])
    weights = n * m / (n + m + 1)
    weights /= weights.sum()
    value, influence, ties = 0.0, np.zeros(len(values)), np.zeros(len(members))
    for index, (inside, weight) in enumerate(zip(members, weights, strict=True)):
        a, b = values[inside & in_x], values[inside & ~in_x]
        ranks = stats.rankdata(np.concatenate([a, b]))
        wins = (ranks[: len(a)] - stats.rankdata(a)) / len(b)
        losses = (ranks[len(a) :] - stats.rankdata(b)) / len(a)
        value += weight * wins.mean()
        ties[index] = stats.tiecorrect(ranks)
        influence[inside] = weight * np.r_[(wins - wins.mean()) / len(a), (losses.mean() - losses) / len(b)]
    value = min(value, 1.0)
    continuity = 0.5 / (n * m).sum()
    spread = partial(_spread, n, m, weights**2 * ties)
    scale = 1.0
    if len(members) == 1 and min(n[0], m[0]) <= 8 and ties[0] == 1 and abs(value - 0.5) > 1.5 * continuity:
        # scipy's test is exact for small groups. Stretch the normal curve to pass through its p-value.
        exact = stats.mannwhitneyu(values[members[0] & in_x], values[members[0] & ~in_x]).pvalue
        scale = (abs(value - 0.5) - continuity) / spread(0.5) / -ndtri(exact / 2)
    inflation = 1.0
    if clusters is not None and influence.any():
        together = np.bincount(_codes(clusters, "clusters", in_x), influence)
        inflation = max(1.0, (together**2).sum() / (influence**2).sum())

    classical = partial(_classical_p, value, continuity, scale * math.sqrt(inflation), spread)
    sizes = np.array([n.sum(), m.sum()])
    variances = inflation * np.array([(influence[side] ** 2).sum() for side in (in_x, ~in_x)])
    test = partial(_p_value, classical, value, sizes, variances * sizes / np.maximum(sizes - 1, 1))
    used = np.any(members, axis=0)
    units = used.sum() if clusters is None else len(np.unique(_codes(clusters, "clusters", in_x)[used]))
    boxes = [[label, np.quantile(group, [0, 0.25, 0.5, 0.75, 1]).tolist(), len(group)]
             for label, group in zip(labels, (first, second), strict=True)]  # fmt: skip
    classical_p = _classical_p(value, continuity, scale, spread, 0.5)
    figure = {"kind": "boxes", "title": name, "boxes": boxes, "classical_p": classical_p}
    estimate = invert(test, value, int(units), name, step=0.05, limits=(0.0, 1.0), figure=figure)
    remark = f"The classical Mann-Whitney test of {name}, which assumes one spread, has p = {classical_p:.3g}."
    influences = carried and Sample(carried, value + influence / carried.weights.clip(1e-300), None, 1.0, False)
    return replace(estimate, chance=0.5, remarks=(remark,), influences=influences)


def _carried(x: ArrayLike, y: ArrayLike) -> Units | None:
    """The units of two samples that know theirs. A prompt that is in both is one."""
    first, second = units_of(x), units_of(y)
    if first is None or second is None:
        Units.of(None, np.concatenate([x, y]))  # It notices if their groups were lost.
        return None
    return Units.joined([first, second])


def _p_value(classical: Callable[[float], float], value: float, sizes: Array, variances: Array, theta: float) -> float:
    """`variances` is each group's part in that of the value."""
    if not 0 < theta < 1:
        return classical(theta)
    robust = 0.0
    if variances.sum() > 1e-20:
        freedom = variances.sum() ** 2 / (variances**2 / np.maximum(sizes - 1, 1)).sum()
        robust = 2 * stdtr(freedom, -abs(value - theta) / math.sqrt(variances.sum()))
    # Whatever the spreads, all of the smaller group can fall on one side of the other by chance.
    whole = 2 * (theta if theta < value else 1 - theta) ** sizes.min()
    return float(max(classical(theta), robust, min(whole, 1.0)))


def _spread(n: Array, m: Array, weights: Array, theta: float) -> float:
    shape = 1 + (n + m - 2) / 2 * ((1 - theta) / (2 - theta) + theta / (1 + theta))
    return math.sqrt((weights * theta * (1 - theta) * shape / (n * m)).sum())


def _classical_p(
    value: float, continuity: float, scale: float, spread: Callable[[float], float], theta: float
) -> float:
    if not 0 <= theta <= 1:
        return 0.0
    distance = abs(value - theta) - continuity
    if distance <= 0 or not spread(0.5):
        return 1.0
    return float(2 * ndtr(-distance / (scale * spread(theta)))) if 0 < theta < 1 else 0.0


def _codes(labels: Labels | None, what: str, in_x: Array) -> Array:
    if labels is None:
        return np.zeros(len(in_x), dtype=int)
    expected = [(int(in_x.sum()),), (int((~in_x).sum()),)]
    if len(labels) != 2 or [np.shape(group) for group in labels] != expected:
        raise MechtestError(
            f"{what}= takes two arrays, one label per value of x and of y, of shapes {expected}. "
            f"Index them as you index the values: {what}=(kind[correct], kind[~correct])."
        )
    return np.unique(np.concatenate([unmasked(group, f"{what}=") for group in labels]), return_inverse=True)[1]
