"""What every kind of patching shares: two runs of each pair, and the gap between their scores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from mechtest.core import Estimate, MechtestError, Name, NotApplicable, check_choice
from mechtest.measurements.metrics import MetricLike, Scoring
from mechtest.measurements.sweep import Effects, Index, Sweep, summed_by_unit
from mechtest.model.model import Model
from mechtest.prompts import Pairs
from mechtest.runtime.experiments.changes import Change, FromEnd
from mechtest.sites import OTHER_SIDE, At
from mechtest.sites.addresses import Point, Site, addresses, listed
from mechtest.stats import Array

Way = Literal["denoise", "noise"]
#: From sites to the effect of each [site, pair], and the gap [pair].
Measure = Callable[[list[Site]], tuple[Array, Array]]


class Contrast(Scoring):
    """Denoising writes clean activations into the corrupt run; noising, corrupt ones into the clean run."""

    def __init__(self, model: Model, pairs: Pairs, at: At, direction: Way, metric: MetricLike) -> None:
        check_choice("direction", direction, ("denoise", "noise"))
        super().__init__(model, pairs, metric)
        self.at, self.denoises = at, direction == "denoise"
        self.side = "corrupt" if self.denoises else "clean"
        self.noun = "restored effect" if self.denoises else "destroyed effect"
        for example, pair in zip(self.experiment.examples, pairs, strict=True):
            if example.clean == example.prompt("corrupt") and not example.noise:
                if pair.corrupt_tail is not None:
                    raise NotApplicable(f"{example.label} differs only in its tails, which a causal model never sees.")
                raise MechtestError(
                    f"{example.label}: corrupt equals clean ({pair.clean!r}), so there is no gap to restore. Change "
                    "the corrupt prompt so that the answer no longer follows."
                )
            example.require_aligned(at)

    def patch(self, sites: Sequence[Site], at: FromEnd | None = None) -> Change:
        for example in self.experiment.examples if any(site.component == "pattern" for site in sites) else ():
            example.require_aligned("all")
        return Change(sites, "clean" if self.denoises else "corrupt", at or self.at)

    def effects(self, changes: Sequence[Change], held: Sequence[Point] = ()) -> tuple[Array, Array]:
        """Each change's effect [change, pair], positive if it restores or destroys, and the gap clean - corrupt."""
        outcomes = self.outcomes(self.side, [[change] for change in changes], held=held, both=True)
        sign = 1 if self.denoises else -1
        return sign * (outcomes.varied - outcomes.base), sign * (outcomes.other - outcomes.base)

    def each_alone(self, sites: list[Site]) -> tuple[Array, Array]:
        return self.effects([self.patch([site]) for site in sites])

    def effect(self, effects: Array, gap: Array, sites: Sequence[Site], normalize: bool, shown: str = "") -> Estimate:
        noun = self.noun if normalize else f"raw {self.noun}"
        name = self.conditions(self.at).measuring(noun, addresses(sites), f"{noun} of {shown or listed(sites)}")
        return self.estimate(effects, gap if normalize else None, name)

    def guesses(self, points: Sequence[Point], shares: Callable[[Point, Tensor, Tensor, Tensor], Tensor]) -> Array:
        """[point, unit]: attribution patching's guess at each effect, in the metric's units, from one backward pass.

            effect ~ (source activation - own activation) . d score / d activation

        It only ever chooses which sites to patch exactly.
        """
        return self.slopes(self.side, OTHER_SIDE[self.side], self.at, points, shares) * (1 if self.denoises else -1)

    def screened(self, component: str, layers: int, count: int) -> tuple[list[Site], Array]:
        """The heads or neurons that look strongest, and the guesses for all."""
        units = self.experiment.shape.units(component)
        guesses = self.guesses([(layer, component) for layer in range(layers)], partial(by_unit, units))
        guesses = self.experiment.shape.with_gaps(guesses, component)
        return [Site(index // units, component, index % units) for index in strongest(guesses, count)], guesses

    def sweep(
        self, name: Name, component: str, effects: Array, gap: Array | None, tokens: list[str] | None = None
    ) -> Sweep:
        values = effects @ self.units.weights if gap is None else self.shares(effects, gap, name.subject)
        return Sweep(
            values, name, component, self.experiment.shape, self.pairs, Effects(effects.__getitem__), gap, tokens
        )

    def partial_sweep(
        self, name: Name, sites: list[Site], layers: int, measure: Measure, guesses: Array | None = None
    ) -> Sweep:
        """A sweep of some heads or neurons. Any other is patched when asked for, so a guess never decides a verdict."""
        experiment, component, (effects, gap) = self.experiment, sites[0].component, measure(sites)
        indices = [(site.layer, site.unit or 0) for site in sites]
        values = np.full((layers, experiment.shape.units(component)), np.nan)
        values[tuple(np.transpose(indices))] = self.shares(effects, gap, name.subject)
        later = experiment.later(lambda index: measure([Site(index[0], component, index[1])])[0][0])
        known = Effects(dict[Index, Any](zip(indices, effects, strict=True)).get, later)
        approximate = None if guesses is None else guesses / (gap @ self.units.weights)
        return Sweep(values, name, component, experiment.shape, self.pairs, known, gap, guesses=approximate)


def strongest(guesses: Array, count: int) -> list[int]:
    if count < 1:
        raise MechtestError(f"screen= takes a count of 1 or more; got {count}.")
    return np.argsort(-np.abs(guesses), axis=None, kind="stable")[: min(count, np.isfinite(guesses).sum())].tolist()


def by_unit(units: int, _: Point, current: Tensor, other: Tensor, gradient: Tensor) -> Tensor:
    return summed_by_unit(((other - current) * gradient).sum(dim=1), units)
