"""Ablation: replace a site's output with something that carries less, and see what the model loses.

zero          0, which takes the model far from anything it has seen
mean          the mean over both prompts of every pair
corrupt_mean  the mean over the corrupt prompts, as "Interpretability in the Wild" does with its ABC prompts
resample      the activation on the pair's own corrupt prompt

Means are taken by position within a template.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from mechtest.core import Estimate, MechtestError, check_choice
from mechtest.interventions.contrast import by_unit, strongest
from mechtest.measurements.metrics import MetricLike, Scoring
from mechtest.measurements.sweep import COMPONENTS, Effects, Index, Sweep
from mechtest.model.model import Model
from mechtest.prompts import Pairs
from mechtest.runtime.experiments.changes import Change, Except
from mechtest.sites import At, Site, named, one_place, spend_if_selected_on
from mechtest.stats import Array

Ablation = Literal["zero", "mean", "corrupt_mean", "resample"]
#: Some sites, and the positions at which they are ablated.
Ablated = tuple[Sequence[Site], At | Except]


class Ablator(Scoring):
    def __init__(self, model: Model, pairs: Pairs, component: Ablation, at: Iterable[At], metric: MetricLike) -> None:
        check_choice("ablation", component, get_args(Ablation))
        super().__init__(model, pairs, metric)
        self.source: Any = "corrupt" if component == "resample" else component
        for example, place in ((example, place) for place in at for example in self.experiment.examples):
            (example.require_aligned if component in ("resample", "corrupt_mean") else example.locate)(place)

    def scores(self, variants: Iterable[Iterable[Ablated]], side: str = "clean") -> Array:
        """[1 + variant, pair]: the score of one side's prompts, whole and then under each variant."""
        outcomes = self.outcomes(
            side, [[Change(sites, self.source, at) for sites, at in variant if sites] for variant in variants]
        )
        return np.vstack([outcomes.base, outcomes.varied])


def ablate(
    model: Model,
    pairs: Pairs,
    sites: str | Iterable[str],
    *,
    ablation: Ablation = "mean",
    at: At = "all",
    metric: MetricLike = None,
    normalize: bool = True,
) -> Estimate:
    """The share of the clean score that is lost when the sites are ablated together.

    1 leaves no preference for the answer, and more than 1 favours the foil. Without `normalize` the loss is in the
    metric's units. The other options are those of `patch`. `ablation` is what replaces the `sites`: "zero", "mean",
    "corrupt_mean" or "resample". It gives an `Estimate` with the pair as the unit.

        assert ablate(model, pairs, ["L9H9", "L9H6"], ablation="resample") > 0.5
    """
    at = one_place(at)
    ablator = Ablator(model, pairs, ablation, [at], metric)
    chosen = ablator.experiment.shape.sites(sites)
    if normalize and ablator.name == "kl":
        raise MechtestError("The clean run's KL is 0, so there is no share to lose. Pass normalize=False.")
    for example in (
        ablator.experiment.examples
        if ablation == "resample" and any(site.component == "pattern" for site in chosen)
        else ()
    ):
        example.require_aligned("all")
    spend_if_selected_on(model.name, chosen, pairs)
    whole, ablated = ablator.scores([[(chosen, at)]])
    name = named(f"{'' if normalize else 'raw '}loss from {ablation} ablation", chosen, ablator.conditions(at))
    return ablator.estimate(whole - ablated, whole if normalize else None, name)


def ablation_sweep(
    model: Model,
    pairs: Pairs,
    over: Literal["heads", "neurons"],
    *,
    ablation: Ablation = "mean",
    at: At = "all",
    metric: MetricLike = None,
    screen: int | None = None,
) -> Sweep:
    """The score that is lost when each head or neuron is ablated alone, in the metric's units.

    `screen=k`, which neurons need, ablates only the k that look strongest to a gradient. The other values are NaN, and
    any of those is ablated when you ask for it. `over` is "heads" or "neurons", and the other options are those of
    `ablate`. It gives a `Sweep`, whose entries are estimates with the pair as the unit.

        neurons = ablation_sweep(model, facts, "neurons", ablation="zero", at="last", screen=10).top(4)
    """
    check_choice("kind of site", over, ("heads", "neurons"))
    ablator, component = Ablator(model, pairs, ablation, [at := one_place(at)], metric), COMPONENTS[over]
    experiment, units = ablator.experiment, ablator.experiment.shape.units(component)
    if screen is None and over == "neurons":
        raise MechtestError(f"Ablating all {experiment.shape.layers * units:,} neurons is too slow. Add screen=50.")

    def losses(indices: list[Index]) -> Array:
        whole, *ablated = ablator.scores([([Site(layer, component, unit)], at)] for layer, unit in indices)
        return whole - np.array(ablated)

    values, guesses = np.full((experiment.shape.layers, units), np.nan), None
    chosen: list[Index] = list(np.ndindex(values.shape))
    if screen is not None:
        points = [(layer, component) for layer in range(experiment.shape.layers)]
        guesses = -ablator.slopes("clean", ablator.source, at, points, partial(by_unit, units))
        guesses = experiment.shape.with_gaps(guesses, component)
        chosen = [chosen[index] for index in strongest(guesses, screen)]
    values[tuple(np.transpose(chosen))] = (lost := losses(chosen)) @ experiment.units.weights
    effects = Effects(dict(zip(chosen, lost, strict=True)).get, experiment.later(lambda index: losses([index])[0]))
    name = ablator.conditions(at).measuring(f"raw loss from {ablation} ablation")
    return Sweep(values, name, component, experiment.shape, pairs, effects, guesses=guesses)
