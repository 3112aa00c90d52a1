"""The difference and the ratio of two estimates.

Estimates pair by their prompts or their `groups`, and by nothing else. A paired contrast is estimated from each unit's
own. Estimates on disjoint prompts, or from bare arrays, are independent, and their intervals are combined. Anything
between is refused.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mechtest.core import Estimate, MechtestError, Name, NotApplicable
from mechtest.stats.bounded import bounded_mean
from mechtest.stats.intervals import Array, invert
from mechtest.stats.student import constant, mean_of, ratio_of
from mechtest.stats.units import Sample, Units

UNPAIRED = (
    "The samples are taken as independent, since nothing says that they share their units. To pair them, give both "
    "the same groups=."
)


def difference(a: Estimate, b: Estimate, *, may_overlap: bool = False) -> Estimate:
    """With `may_overlap`, estimates that share only some of their prompts are taken as independent."""
    name = _name(a, "less", b)
    limits = a.limits[0] - b.limits[1], a.limits[1] - b.limits[0]
    if _are_independent(a, b) or (may_overlap and not _same_units(a, b)):
        below, above = _reaches(a, b, 1.0)
        value = a.value - b.value
        low, high = max(value - below, limits[0]), min(value + above, limits[1])
        return Estimate(value, low, high, _count(a, b), name, alpha=a.alpha, limits=limits, remarks=_remarks(a, b))
    units, (top_a, bottom_a), (top_b, bottom_b) = _paired(a, b, "a - b")
    inflation = max(a.sample.inflation, b.sample.inflation)
    if bottom_a is not None and bottom_b is not None and _one_gap(bottom_a, bottom_b):
        return units.estimate(partial(ratio_of, name), top_a - top_b, bottom_a)
    contrast = _linearised(top_a, bottom_a, units) - _linearised(top_b, bottom_b, units)
    counted = counts_successes(a) and counts_successes(b)
    # A spread of 0 gives no interval, but limits do.
    if counted or (constant(units.means(contrast)) and np.isfinite(limits).all()):
        estimator = partial(bounded_mean, name, (-1.0, 1.0) if counted else limits, inflation)
        return units.estimate(estimator, contrast, inflation=inflation)
    centre = a.value - b.value
    return units.estimate(
        partial(mean_of, name), centre + (contrast - centre) * math.sqrt(inflation) if inflation > 1 else contrast
    )


def quotient(a: Estimate, b: Estimate) -> Estimate:
    name = _name(a, "over", b)
    if not _are_independent(a, b):
        units, first, second = _paired(a, b, "a / b")
        top, bottom = _linearised(*first, units), _linearised(*second, units)
        return units.estimate(partial(ratio_of, name), top, bottom)
    if b.low <= 0 <= b.high:
        raise NotApplicable(f"There is no {name}: its denominator cannot be told from 0 ({b}).")
    ratio = a.value / b.value
    if a.is_exact and b.is_exact:
        return Estimate(ratio, ratio, ratio, 1, name)
    step = max(_reaches(a, b, ratio)) / abs(b.value)
    estimate = invert(partial(_ratio_p, a, b), ratio, _count(a, b), name, step=step if 0 < step < math.inf else 1.0)
    return replace(estimate, remarks=_remarks(a, b))


def side_by_side(a: Estimate, b: Estimate) -> tuple[Units, Array, Array] | None:
    """Two runs of one measurement as values by unit, whose means are the estimates. None if they cannot be paired.

    Plain arrays of one length pair by their order, since the same code made both, unless that order is their own.
    """
    a, b = (replace(estimate, sample=estimate.sample or estimate.influences) for estimate in (a, b))
    if not all(estimate.sample and estimate.sample.linear for estimate in (a, b)):
        return None
    if _same_units(a, b):
        units, first, second = _paired(a, b, "a - b")
        values = [_linearised(*parts, units) for parts in (first, second)]
    elif a.links or b.links or a.n != b.n:
        return None
    else:
        units, values = a.sample.units, [a.sample.linearised, b.sample.linearised]
        if len(np.unique(values[0])) > 2 and all(abs(np.sign(np.diff(side)).sum()) == a.n - 1 for side in values):
            return None
    return Units.bare(len(units)), units.means(values[0]), units.means(values[1])


def correlations(estimates: Sequence[Estimate]) -> Array:
    """[estimate, estimate]: how their errors go together, through whichever units they share."""
    matrix, known = np.eye(len(estimates)), [index for index, estimate in enumerate(estimates) if estimate.links]
    if len(known) < 2:
        return matrix
    samples = [estimates[index].sample for index in known]
    joint = Units.joined([sample.units for sample in samples]).labels
    errors = np.zeros((len(known), joint.max() + 1))
    ends = np.cumsum([len(sample.top) for sample in samples])
    for row, own, labels in zip(errors, samples, np.split(joint, ends[:-1]), strict=True):
        weights, values = own.units.weights, own.linearised
        row += np.bincount(labels, weights * (values - values @ weights), len(row))
    sizes = np.linalg.norm(errors, axis=1, keepdims=True)
    # Where the units' values say nothing of the error, the estimates may err as one.
    silent = [not sample.linear or size < 1e-12 for sample, (size,) in zip(samples, sizes, strict=True)]
    errors /= sizes.clip(1e-300)
    matrix[np.ix_(known, known)] = np.ones((len(known),) * 2) if any(silent) else errors @ errors.T
    shared = [[a is b or bool(a.links & b.links) for a in estimates] for b in estimates]
    return matrix if np.any(np.array(shared) & ~np.eye(len(estimates), dtype=bool)) else np.eye(len(estimates))


def _one_gap(first: Array, second: Array) -> bool:
    return np.allclose(first, second, rtol=1e-3, atol=1e-3 * np.abs(first).mean())


def _ratio_p(a: Estimate, b: Estimate, ratio: float) -> float:
    """As Fieller's: p of "a - ratio b is 0"."""
    value, (below, above) = a.value - ratio * b.value, _reaches(a, b, ratio)
    return Estimate(value, value - below, value + above, 2, alpha=a.alpha).p_value(0.0)


def _reaches(a: Estimate, b: Estimate, times: float) -> tuple[float, float]:
    """Of a - times b, downward and upward. Each takes the two intervals' own, so a skewed one keeps its shape."""
    low, high = sorted((times * b.low, times * b.high)) if times else (0.0, 0.0)
    opposed = max(0.0, -math.copysign(1, times) * _hidden_correlation(a, b))
    below, above = (a.value - a.low, high - times * b.value), (a.high - a.value, times * b.value - low)
    return _in_quadrature(*below, opposed), _in_quadrature(*above, opposed)


def _in_quadrature(first: float, second: float, correlation: float) -> float:
    return (
        math.sqrt(first**2 + second**2 + 2 * correlation * first * second) if correlation else math.hypot(first, second)
    )


def _hidden_correlation(a: Estimate, b: Estimate) -> float:
    """Bare arrays of one length may be the same units after all. That may widen their contrast, and never narrow it."""
    if a.links or b.links or not (a.sample and b.sample) or a.n != b.n:
        return 0.0
    values = [estimate.sample.linearised for estimate in (a, b)]
    return 0.0 if any(map(constant, values)) else float(np.corrcoef(values)[0, 1])


def counts_successes(estimate: Estimate) -> bool:
    sample = estimate.sample
    return bool(sample) and sample.bottom is None and (sample.counted or bool(np.isin(sample.top, (0, 1)).all()))


def _count(a: Estimate, b: Estimate) -> int:
    return sum(estimate.n for estimate in (a, b) if not estimate.is_exact) or 1


def _remarks(a: Estimate, b: Estimate) -> tuple[str, ...]:
    unknown = not (a.is_exact or b.is_exact or (a.links and b.links))
    return (*a.remarks, *b.remarks, *([UNPAIRED] if unknown else []))


def _name(a: Estimate, word: str, b: object) -> str:
    if not isinstance(b, Estimate):
        raise MechtestError(
            f"An estimate combines only with another; got {b!r:.60}. Move the number into the threshold."
        )
    return Name.of(a.name).joined(word, Name.of(b.name), _sides(a, b))


def _sides(a: Estimate, b: Estimate) -> tuple[str, str]:
    """What tells two estimates apart, for where their names do not."""
    if a.origin and b.origin and a.origin.model != b.origin.model:
        return f"on {a.origin.model}", f"on {b.origin.model}"
    if a.links and b.links and not a.links & b.links:
        return f"on {a.n} units", f"on {b.n} others"
    return "as first measured", "as measured next"


def _are_independent(a: Estimate, b: Estimate) -> bool:
    """Bare arrays are. A bare array beside prompts, or labels beside them, may be the very same units."""
    if a.low == a.high or b.low == b.high:
        return True
    if a.sample is None or b.sample is None or a.sample is b.sample:
        return False
    return _known_by(a) == _known_by(b) and not a.links & b.links


def _known_by(estimate: Estimate) -> str:
    prompts = estimate.sample.units.prompts()
    return "nothing" if not prompts else "labels" if isinstance(next(iter(prompts[0])), tuple) else "prompts"


def _same_units(a: Estimate, b: Estimate) -> bool:
    return bool(a.links and b.links) and set(a.sample.units.prompts()) == set(b.sample.units.prompts())


Parts = tuple[Array, Array | None]


def _paired(a: Estimate, b: Estimate, what: str) -> tuple[Units, Parts, Parts]:
    """The units that two estimates share, and each one's numerators and denominators in that order."""
    if lacking := [estimate.name for estimate in (a, b) if estimate.sample is None]:
        raise MechtestError(f"{what} needs estimates that are means or ratios over units, which {lacking[0]} is not.")
    first, second = a.sample, b.sample
    if not (first.linear and second.linear):
        raise MechtestError(
            f"{what} cannot pair {a.name} with {b.name}: a median, or a bootstrap of very many units, has no value for "
            "each unit. Resample the contrast itself, as in `bootstrap(lambda x, y: f(x) - f(y), x, y)`."
        )
    prompts = [[links[0] for links in sample.units.links] for sample in (first, second)]
    alike = prompts[0] and prompts[0] == prompts[1] and np.array_equal(first.units.labels, second.units.labels)
    if first is second or (alike and np.array_equal(first.units.first, second.units.first)):
        return first.units, (first.top, first.bottom), (second.top, second.bottom)
    if not _same_units(a, b):
        raise MechtestError(
            f"{what} needs estimates on the same prompts and groups, or on disjoint ones. {a.name} (n = {a.n}) and "
            f"{b.name} (n = {b.n}) are not known to be either. Measure both on one set, or use `split()`; for arrays "
            "of your own, give both groups=."
        )
    places = {unit: place for place, unit in enumerate(second.units.prompts())}
    order = [places[unit] for unit in first.units.prompts()]
    return first.units.collapsed(), _by_unit(first, slice(None)), _by_unit(second, order)


def _by_unit(sample: Sample, order: list[int] | slice) -> Parts:
    means = sample.units.means
    return means(sample.top)[order], None if sample.bottom is None else means(sample.bottom)[order]


def _linearised(top: Array, bottom: Array | None, units: Units) -> Array:
    return Sample(units, top, bottom, 1.0, False).linearised
