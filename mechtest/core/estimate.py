"""What every measurement gives: a value with its interval. Comparing it with a number gives `Evidence`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple, NoReturn

from mechtest.core.errors import MechtestError
from mechtest.core.evidence import OPPOSITES, Evidence, Verdict
from mechtest.core.names import Name
from mechtest.core.published import Published
from mechtest.core.shown import Attachment, interval_text
from mechtest.core.witness import current_witness

#: Whoever reads these of several estimates can choose among them.
_TELLING = {"value", "low", "high", "test", "p_value", "figure", "sample", "samples", "to_frame", "plot", "__dict__"}


class Origin(NamedTuple):
    """The model that something was measured on."""

    family: str
    parameters: float | None
    model: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A measured `value`, with a two-sided interval from `low` to `high` (95% by default), from `n` independent units.

    Comparing it with a number gives `Evidence`. Its `name` is made from its `quantity` and its `sites`. `limits` are
    the ends of its scale. `chance` is the value that means no effect, or None where that is not known. `templates`
    has the same estimate on each template's prompts alone, where there are several.

    `test(x)` is the two-sided p-value of "the true value is x", and the interval is the set of x that it does not
    reject. Without `test`, each half of the interval is read as that of a normal distribution.
    """

    value: float
    low: float
    high: float
    n: int
    name: str = "estimate"
    test: Callable[[float], float] | None = field(default=None, kw_only=True)
    figure: Attachment | None = field(default=None, kw_only=True)
    alpha: float = field(default_factory=lambda: current_witness().alpha, kw_only=True)
    limits: tuple[float, float] = field(default=(-math.inf, math.inf), kw_only=True)
    chance: float | None = field(default=0.0, kw_only=True)
    templates: Mapping[str, Estimate] = field(default_factory=dict, kw_only=True)
    #: The units' values that this was made from, as a `stats.units.Sample`.
    sample: Any = field(default=None, kw_only=True)
    #: Of a rank test: such a sample of its records' influences, which pairs it with the same test on another model.
    influences: Any = field(default=None, kw_only=True)
    #: Sentences that go wherever this estimate is judged.
    remarks: tuple[str, ...] = field(default=(), kw_only=True)
    #: The model that it was measured on.
    origin: Origin | None = field(default=None, kw_only=True)
    #: The estimates that it contrasts or pools.
    parts: tuple[Estimate, ...] = field(default=(), kw_only=True)

    # Makes `numpy.float64(0.5) < estimate` reach our reflected comparison.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", Name.of(self.name))
        if not (math.isfinite(self.value) and self.low <= self.value <= self.high):
            raise MechtestError(f"An estimate needs a finite value with low <= value <= high; got {self}.")

    def __getattribute__(self, name: str) -> Any:
        if name in _TELLING:
            current_witness().read(self, name, sys._getframe(1))
        return object.__getattribute__(self, name)

    @property
    def quantity(self) -> str:
        return Name.of(self.name).quantity

    @property
    def sites(self) -> tuple[str, ...]:
        return Name.of(self.name).sites

    @property
    def samples(self) -> Any:
        """The value of each unit, in the prompts' order. For a ratio, each is over the mean of the denominator."""
        if self.sample is None or not self.sample.linear:
            raise MechtestError(f"{self.name} is not a mean over units, so it has no samples.")
        return self.sample.values

    def __sub__(self, other: Estimate) -> Estimate:
        """The paired contrast of two estimates on the same prompts or groups, and otherwise the independent one."""
        from mechtest.stats.contrasts import difference

        return replace(difference(self, other), origin=self.origin, parts=(self, other))

    def __truediv__(self, other: Estimate) -> Estimate:
        """The ratio of two estimates, paired or independent as their difference is."""
        from mechtest.stats.contrasts import quotient

        return replace(quotient(self, other), origin=self.origin, parts=(self, other))

    def to_frame(self) -> Any:
        """A pandas DataFrame of one row: name, value, low, high and n."""
        return _display().frame([{"name": str(self.name), **self.as_row()}])

    def plot(self) -> Any:
        """A matplotlib Figure: the estimate's own figure if it has one, and else its interval over its samples."""
        samples = self.samples.tolist() if self.sample and self.sample.linear else []
        return _display().plot(
            self.figure or {"kind": "interval", "title": self.name, "samples": samples, **self.as_row()}
        )

    def html(self, title: str, **columns: object) -> str:
        return _display().notebook_html(title, self.figure, self.as_row() | columns)

    def __format__(self, spec: str) -> str:
        """With a format, as in f"{estimate:.2f}", the value and its interval."""
        current_witness().read(self, "text", sys._getframe(1))
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]" if spec else repr(self)

    def within(self, low: float, high: float) -> Evidence:
        """Evidence that the true value lies between two bounds: the way to claim "no difference"."""
        bounds = _threshold(low), _threshold(high)
        if not low < high:
            raise MechtestError(f"within({low}, {high}) is empty. Give the lower bound first.")
        return self._compare("within", *bounds)

    def replicates(self, published: float, *, null: float | None = None, at_least: float = 0.5) -> Evidence:
        """Evidence that (estimate - null) / (published - null) is above `at_least`.

        `null` would mean no effect, and is the estimate's `chance` unless it is given.
        Its `size` says whether the effect is replicated, absent, reversed, smaller or unclear.

            assert logit_diff(model, pairs).replicates(3.56)
        """
        if not 0 <= _threshold(at_least) <= 1:
            raise MechtestError(f"at_least= is a share of the published effect, from 0 to 1; got {at_least}.")
        paper = self._beside(published, null, float(at_least))
        return self._compare(">" if paper.value > paper.null else "<", paper.at(paper.at_least), paper=paper)

    def matches(self, published: float, *, within: float = 0.25, null: float | None = None) -> Evidence:
        """Evidence that (estimate - null) / (published - null) is within `within` of 1, on either side.

        `null` is as in `replicates`. An effect that is too large does not match, and its `size` is "larger".

            assert logit_diff(model, pairs).matches(3.56)
        """
        if not 0 < _threshold(within) < 1:
            raise MechtestError(f"within= is a share of the published effect, above 0 and below 1; got {within}.")
        paper = self._beside(published, null, 1 - within, 1 + within)
        return self._compare("within", *sorted(map(paper.at, (paper.at_least, paper.at_most))), paper=paper)

    def _beside(self, published: float, null: float | None, *shares: float) -> Published:
        if (null := self.chance if null is None else null) is None:
            raise MechtestError(
                f"An effect is counted from chance, and that of {self.name} is not known. Give the share that would "
                "mean no effect, as null=0.5 for a choice of two, or null=0."
            )
        paper = Published(_threshold(published), _threshold(null), *shares)
        if paper.value == paper.null:
            raise MechtestError(
                f"The published figure and null= are both {published}, so there is no effect to replicate. Set null= "
                "to the value that means no effect, or claim no difference with `within`."
            )
        return paper

    def __gt__(self, threshold: float) -> Evidence:
        return self._compare(">", _threshold(threshold))

    def __ge__(self, threshold: float) -> Evidence:
        return self._compare(">=", _threshold(threshold))

    def __lt__(self, threshold: float) -> Evidence:
        return self._compare("<", _threshold(threshold))

    def __le__(self, threshold: float) -> Evidence:
        return self._compare("<=", _threshold(threshold))

    def __eq__(self, other: object) -> NoReturn:
        raise MechtestError("An estimate is never exactly equal to a number. Write `estimate.within(low, high)`.")

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise MechtestError(
            "An estimate is neither true nor false. Compare it with a threshold: `assert estimate > 0`."
        )

    def __rand__(self, _: object) -> NoReturn:
        raise MechtestError("`&` and `|` bind before a comparison does. Put each in brackets: `(a > 0) & (b > 0)`.")

    __ror__ = __rand__

    def __repr__(self) -> str:
        current_witness().read(self, "text", sys._getframe(1))
        return f"{self.name} = {interval_text(self.value, self.low, self.high, self.n)}"

    def _repr_html_(self) -> str:
        return self.html(self.name)

    @property
    def is_exact(self) -> bool:
        return self.low == self.high and self.n == 1

    @property
    def links(self) -> set[object]:
        """The prompts and groups that it was measured on, as far as they are known."""
        return {link for links in self.sample.units.links for link in links} if self.sample else set()

    def as_row(self) -> dict[str, object]:
        return {"value": self.value, "low": self.low, "high": self.high, "n": self.n}

    def p_value(self, x: float) -> float:
        if x == self.value:
            return 1.0
        if self.test is not None:
            return min(1.0, float(self.test(x)))
        reach = self.high - self.value if x > self.value else self.value - self.low
        if reach == 0:
            return 0.0
        z = abs(x - self.value) / reach * NormalDist().inv_cdf(1 - self.alpha / 2)
        return math.erfc(z / math.sqrt(2))

    def widened(self, tries: float) -> Estimate:
        """The estimate as one of several that were tried, by Bonferroni's correction."""
        return self.under_test(partial(_multiplied, self, tries))

    def under_test(self, test: Callable[[float], float]) -> Estimate:
        """With the interval of a test that rejects no more than its own."""
        low, high = (
            end if end in (self.value, limit) else rejected_from(test, self.value, end - self.value, limit, self.alpha)
            for end, limit in zip((self.low, self.high), self.limits, strict=True)
        )
        return replace(self, low=min(low, self.low), high=max(high, self.high), test=test)

    def _compare(self, relation: str, *threshold: float, paper: Published | None = None) -> Evidence:
        evidence = replace(self.against(relation, threshold), published=paper)
        current_witness().made(evidence)
        return evidence

    def against(self, relation: str, threshold: tuple[float, ...]) -> Evidence:
        if relation in ("outside", "<", "<="):
            return self.against(OPPOSITES[relation], threshold).negated()
        low, high = threshold if relation == "within" else (threshold[0], math.inf)
        floor, ceiling = self.limits
        if low > ceiling or (low == ceiling and relation == ">") or high < floor:
            return Evidence(self, relation, threshold, Verdict.REFUTED, None if self.is_exact else 0.0)
        # A bound at the end of the scale cannot be crossed, so it needs no evidence.
        low = -math.inf if low < floor or (low == floor and relation != ">") else low
        high = math.inf if high >= ceiling else high
        bounds = [bound for bound in (low, high) if math.isfinite(bound)]
        if (low < self.low or low == -math.inf) and (self.high < high or high == math.inf):
            verdict = Verdict.SUPPORTED
        elif self.high < low or self.low > high:
            verdict = Verdict.REFUTED
        else:
            verdict = Verdict.INCONCLUSIVE
        if low <= self.value <= high:
            p_value = max(map(self.p_value, bounds), default=0.0)
        else:
            p_value = self.p_value(low if self.value < low else high)
        if verdict is Verdict.INCONCLUSIVE and any(bound in (self.low, self.high) for bound in bounds):
            # An end of the interval belongs to it, whichever way its p-value was rounded.
            p_value = max(p_value, self.alpha)
        return Evidence(self, relation, threshold, verdict, None if self.is_exact else p_value)


def _display() -> Any:
    import mechtest.figures.display as display

    return display


def rejected_from(test: Callable[[float], float], value: float, step: float, limit: float, alpha: float) -> float:
    """The end of an interval: where `test` falls below alpha, going from the value toward a limit by doubling steps."""
    from scipy.optimize import brentq

    def excess(x: float) -> float:
        return (1.0 if x == value else test(x)) - alpha

    inside = value
    for doubling in range(80 if math.isfinite(step) else 0):
        outside = (min if step > 0 else max)(value + step * 2.0**doubling, limit)
        if excess(outside) < 0:
            return float(brentq(excess, inside, outside, xtol=abs(step) * 1e-13, maxiter=500))
        if outside == limit:
            break
        inside = outside
    return limit


def _multiplied(estimate: Estimate, tries: float, x: float) -> float:
    return tries * estimate.p_value(x)


def _threshold(given: object) -> float:
    if isinstance(given, Estimate):
        raise MechtestError(
            "Two estimates cannot be compared: their intervals say nothing of their difference. "
            "Compare their contrast with a number, as in `a - b > 0`."
        )
    if not isinstance(given, Real) or not math.isfinite(given):
        raise MechtestError(f"A threshold must be a finite number; got {given!r}.")
    return float(given)


def exact(value: float, *, name: str = "value", sites: str | Iterable[str] = ()) -> Estimate:
    """An `Estimate` with no uncertainty, for a `value` that is read from the weights and not from a sample of prompts.

    Reports call it `name`, and add the `sites` that it is about.
    """
    return Estimate(float(value), float(value), float(value), 1, Name.of(name, sites))
