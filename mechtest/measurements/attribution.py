"""Direct logit attribution.

The final residual is a sum of parts. With the final norm's scale fixed at its actual value the logit difference
is linear in it, so each part has a share:

    attribution = (part / scale * gain) . (W_U[answer] - W_U[foil])

A norm after attention or the MLP, as in Gemma 2, is linearised in the same way, and so is an edit.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mechtest.core import Name, check_choice
from mechtest.measurements.dictionaries import Features
from mechtest.measurements.metrics import Scoring, answer_and_foil
from mechtest.measurements.parts import PartsSweep
from mechtest.measurements.sweep import COMPONENTS, Effects, Sweep, summed_by_unit
from mechtest.model.model import Model
from mechtest.model.weights import logit_weights
from mechtest.prompts import Pairs
from mechtest.runtime.experiments import Run
from mechtest.sites import Subspace, component_of, spend_if_selected_on

TOTALS = ("embedding", "heads", "neurons", "biases", "edits")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attribution(Sweep):
    """`totals` has the mean shares of embedding, heads, neurons, biases and any edits. By weights only, it is empty."""

    totals: dict[str, float]

    def __sub__(self, other: Sweep) -> Sweep:
        difference, others = super().__sub__(other), getattr(other, "totals", {})
        return replace(
            difference, totals={name: total - others[name] for name, total in self.totals.items() if name in others}
        )  # type: ignore[call-arg]


def attribute(
    model: Model,
    pairs: Pairs,
    over: Literal["heads", "neurons", "attn", "mlp"] | Features | Subspace,
    *,
    weights_only: bool = False,
) -> Sweep:
    """The direct share of each head, neuron, attention layer or MLP in the clean logit difference, before any softcap.

    Over `Features`, it is each feature's share. Over one feature or a `Direction`, the sweep has that one entry. It
    gives a `Sweep`, whose entries are estimates with the pair as the unit.

    `weights_only` gives each neuron's output weights times the answer-minus-foil direction, with the final norm's
    gain folded in, but no activation and no scale. It is exact, with no interval, when all pairs share their answer
    and foil.

        assert attribute(model, pairs, "heads")["L9H9"] > 1
    """
    model.shape.require_additive("`attribute`")
    if isinstance(over, Features | Subspace) and not weights_only:
        return _of_parts(model, pairs, over)
    check_choice("kind of site", over, ["neurons"] if weights_only else ["heads", "neurons", "attn", "mlp"])
    experiment, component = Scoring(model, pairs, "logit_diff").experiment, COMPONENTS[str(over)]
    needed = [component] if weights_only else [component, *_added(model)]
    experiment.require((layer, hook) for hook in needed for layer in range(model.n_layers))
    if weights_only:
        tokens, places = np.unique(
            [[example.answers[0], example.foils[0]] for example in experiment.examples], axis=0, return_inverse=True
        )
        table = logit_weights(model, tokens)
        values = model.shape.with_gaps(table @ np.bincount(places, experiment.units.weights), component)
        exact = len(tokens) == 1
        effects = Effects(partial(_by_weights, table, places[:1] if exact else places))
        name, prompts = Name("attribution by weights"), None if exact else pairs
        return Attribution(values, name, component, experiment.shape, prompts, effects, totals={})
    if over == "neurons":
        # Too many to keep by pair: a neuron's own values are measured when it is asked for.
        values = experiment.read(partial(_shares, component, ()), decomposed=True, averaged=True)
        values = model.shape.with_gaps(values, component)
        effects = Effects(
            later=experiment.later(lambda index: experiment.read(partial(_shares, component, index), decomposed=True))
        )
    else:
        table = experiment.read(partial(_shares, component, ()), decomposed=True)
        values, effects = table @ experiment.units.weights, Effects(table.__getitem__)
    shares = experiment.read(_totals, decomposed=True, averaged=True).tolist()
    totals = dict(zip(TOTALS[: None if experiment.edits else -1], shares, strict=False))
    return Attribution(
        values, experiment.edited.measuring("attribution"), component, experiment.shape, pairs, effects, totals=totals
    )


def _added(model: Model) -> tuple[str, ...]:
    return ("attn_out", "mlp_out") if model.shape.neurons else ("attn_out",)


def _of_parts(model: Model, pairs: Pairs, parts: Features | Subspace) -> Sweep:
    experiment, whole = (
        Scoring(model, pairs, "logit_diff").experiment,
        parts.whole if isinstance(parts, Features) else parts,
    )
    experiment.try_dictionaries([experiment.shape.site(whole)])
    spend_if_selected_on(model.name, [] if isinstance(parts, Features) else [parts], pairs)
    experiment.require(
        [whole.point, *((layer, component) for layer in range(model.n_layers) for component in _added(model))]
    )
    listed = parts if isinstance(parts, Features) else [parts]
    values = experiment.read(partial(_coordinate_shares, whole), [whole], decomposed=True, averaged=True)
    read = partial(experiment.read, sites=[whole], decomposed=True)
    later = experiment.later(lambda index: read(partial(_coordinate_shares, listed[index[0]])).sum(axis=0))
    values = values if isinstance(parts, Features) else values.sum(keepdims=True)
    name = experiment.edited.measuring("attribution")
    return PartsSweep(values, name, component_of(whole), experiment.shape, pairs, Effects(later=later), parts=listed)


def _coordinate_shares(part: Subspace, run: Run) -> Tensor:
    """[rank, pair]"""
    parts, columns = run.decomposed(answer_and_foil(run)), run.shape.columns(part)
    activation, reading = (table[part.point][:, columns] for table in (parts.activations, parts.readings))
    return (part.coordinates(activation) * part.slopes(activation, reading)).T


def _by_weights(table: np.ndarray, places: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    return table[index][places]


def _shares(component: str, index: tuple[int, ...], run: Run) -> Tensor:
    """[layer, unit, pair], or [layer, pair] for whole layers; or one entry of that."""
    parts, points = run.decomposed(answer_and_foil(run)), [(layer, component) for layer in range(run.shape.layers)]
    by_column = (parts.activations[point] * parts.readings[point] for point in points)
    by_unit = torch.stack([summed_by_unit(columns, run.shape.units(component)).T for columns in by_column])
    return (by_unit if component in ("z", "post") else by_unit[:, 0])[index]


def _totals(run: Run) -> Tensor:
    totals = run.decomposed(answer_and_foil(run)).totals
    return torch.stack([totals[name] for name in TOTALS])
