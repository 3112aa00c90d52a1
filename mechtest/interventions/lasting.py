"""A direction that is added or removed in every run, and the controls of such an edit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechtest.core import Attachment, Estimate, MechtestError, Name, recording
from mechtest.figures.display import Drawn
from mechtest.measurements.predictions import loss
from mechtest.model.model import Model
from mechtest.prompts import Texts
from mechtest.runtime.engine.edits import Standing
from mechtest.sites import STREAMS, At, Direction, Site, describe, one_place
from mechtest.stats import share_beaten


def add_direction(model: Model, direction: Direction, strength: float = 1.0, *, at: At = "all") -> Model:
    """A model that adds `strength` times the direction's `scale` along it, at its site and the positions `at`.

    With at="reply" that is the prompt's last token and all that follow, and with "generated" only those that follow. It
    gives a new `Model` that every measurement takes, and leaves `model` as it was.
    """
    _check(model, direction)
    if direction.rank != 1:
        raise MechtestError(f"Cannot add {direction}: choose one, as in Direction(site, direction.vectors[0]).")
    if not (isinstance(strength, Real) and math.isfinite(strength)):
        raise MechtestError(f"The strength is {strength!r:.60}; expected a number.")
    shifted, at = partial(_shifted, float(strength) * direction.scale), one_place(at)
    name = f"{strength:g} times {direction} added" + ("" if at == "all" else f" at {describe(at)}")
    name = name if strength else "nothing added"
    return model.with_edits([Standing(direction, shifted, at, model.shape.columns(direction))], name, [direction])


def _shifted(step: float, coordinates: Tensor) -> Tensor:
    return coordinates + step


def project_out(model: Model, direction: Direction) -> Model:
    """A model whose residual has no part along the direction, or one projected out before, at any layer or token.

    It gives a new `Model` that every measurement takes, and leaves `model` as it was.
    """
    _check(model, direction)
    if direction.component not in STREAMS:
        raise MechtestError(
            f"Only a direction in the residual stream can be removed from every layer; this is {direction}. To remove "
            "it there alone, use intervene(model, {direction: 0})."
        )
    components = ("resid_post",) if model.shape.parallel else ("resid_mid", "resid_post")
    sites = [
        Site(0, "resid_pre"),
        *(Site(layer, component) for layer in range(model.n_layers) for component in components),
    ]
    # An earlier edit may write to a layer's input, and removing one direction may bring back a part of another.
    sites += [Site(*edit.site.point) for edit in model.edits if edit.site.component == "resid_pre" and edit.site.layer]
    removed = (*model.removed, direction)
    vectors = np.vstack([removal.vectors for removal in removed])
    copies = [Direction.spanning(site, vectors) for site in dict.fromkeys(sites)]
    for copy in copies:
        copy.chosen = direction.chosen
    edits = [Standing(copy, torch.zeros(()), "all", slice(None)) for copy in copies]
    edited = model.with_edits(edits, f"{direction} projected out everywhere", [direction])
    edited.removed = removed
    return edited


def _check(model: Model, direction: Direction) -> None:
    if not (isinstance(model, Model) and isinstance(direction, Direction)):
        raise MechtestError("Expected a model and a direction, from `fit_direction` or as Direction(site, vector).")
    model.shape.site(direction)


def beats_random_directions(
    direction: Direction, readout: Callable[[Direction], Estimate], *, draws: int = 40
) -> Estimate:
    """The share of random directions, of the same site, rank and scale, for which `readout` is lower.

    Its n counts the draws, and the readout's prompts are held fixed. `readout` takes a direction and gives an estimate.
    The result is an `Estimate` from `draws` directions.

        assert beats_random_directions(found, lambda each: loss(project_out(model, each), texts)) > 0.9
    """
    if not (isinstance(direction, Direction) and callable(readout) and draws > 0):
        raise MechtestError("Expected a direction, a function from a direction to an estimate, and 1 or more draws.")
    fitted, record = _read(readout, direction), recording.current()
    kept = list(record.notes), list(record.attachments)
    wins = [fitted.value > _read(readout, direction.random(seed)).value for seed in range(draws)]
    record.notes[:], record.attachments[:] = kept
    beaten, name = "share of random directions beaten in", Name.of(fitted.name)
    return share_beaten(wins, name.measuring(f"{beaten} {name.quantity}", (), f"{beaten} {name.subject}"))


def _read(readout: Callable[[Any], Estimate], given: object) -> Estimate:
    if not isinstance(result := readout(given), Estimate):
        raise MechtestError(f"The readout gave {result!r:.60}; expected an estimate, such as that of `reply_rate`.")
    return result


@dataclass(frozen=True, eq=False)
class Dose(Drawn):
    """By strength: the readout's `effects`, and the `losses` on ordinary text."""

    effects: dict[float, Estimate]
    losses: dict[float, Estimate]

    @property
    def figure(self) -> Attachment:
        series = {"readout": self.effects, "loss on text": self.losses}
        return {
            "kind": "panels", "title": "What steering does, and what it breaks", "xlabel": "strength",
            "x": [f"{effect:g}" for effect in self.effects],
            "series": {name: [estimate.value for estimate in line.values()] for name, line in series.items()},
        }  # fmt: skip


def dose_response(
    model: Model,
    direction: Direction,
    readout: Callable[[Model], Estimate],
    texts: Texts,
    *,
    strengths: Sequence[float] = (0, 0.5, 1, 2),
    at: At = "reply",
) -> Dose:
    """A readout of the steered model at each strength, beside the loss on `texts` when every token is steered.

    A model that is broken can satisfy a judge too, and the loss shows that. The cell draws both. `readout` takes a
    model and gives an estimate. The direction is added at the positions `at`. It gives a `Dose`.

        dose = dose_response(model, found, lambda steered: reply_rate(steered, asks, is_french), texts)
        assert dose.effects[1] - dose.effects[0] > 0.5
        assert dose.losses[1] - dose.losses[0] < 1
    """
    levels = sorted({0, *strengths})
    effects = {level: _read(readout, add_direction(model, direction, level, at=at)) for level in levels}
    dose = Dose(effects, {level: loss(add_direction(model, direction, level), texts) for level in levels})
    recording.keep(dose.figure)
    return dose
