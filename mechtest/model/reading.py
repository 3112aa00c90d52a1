"""The activations of any list of sites, from one pass."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mechtest.core import MechtestError
from mechtest.prompts import Pairs
from mechtest.runtime.experiments import Experiment, Run
from mechtest.sites import SIDES, At, Feature, Site, Subspace
from mechtest.stats import Array


def activations(experiment: Experiment, sites: Sequence[Site], at: At) -> list[Array]:
    """For each site [pair, 2, width] or [text, width], averaged over the positions."""
    columns = _columns(experiment, sites)

    def read(side: str) -> Array:
        if cut := experiment.ending_at(at, side):
            return cut.read(partial(_averaged, sites, "last"), sites, ends_only=True).T
        return experiment.read(partial(_averaged, sites, at), sites, side=side, ends_only=at == "last").T

    activations = np.stack(list(map(read, SIDES)), axis=1) if isinstance(experiment.prompts, Pairs) else read("clean")
    return [activations[..., column] for column in columns]


def under_each_answer(experiment: Experiment, site: Site, at: At) -> Array:
    """[pair, 2, width], with the answer and then the foil after the prompt. "last" is the token at which they part."""
    if at not in ("last", "reply", "generated"):
        raise MechtestError(
            f"These pairs have no corrupt prompt, so their two answers are contrasted, and at={at!r} would be the same "
            "under both. Use 'last' for the token at which they part, or 'generated' for the whole of each."
        )
    sides = []
    for whole in ("whole_answer", "whole_foil"):
        examples, places = zip(
            *(experiment.tokens.answered(example, getattr(example, whole), at) for example in experiment.examples),
            strict=True,
        )
        sides.append(experiment.on(examples).read(partial(_averaged, [site], places[0]), [site]).T)
    return np.stack(sides, axis=1)


def by_position(experiment: Experiment, sites: Sequence[Site], at: At) -> list[list[Array]]:
    """For each site and record [2, position, width] or [position, width]: at "each" token, or at the "words"."""
    columns, read = _columns(experiment, sites), partial(experiment.read_each, partial(_at_positions, sites, at), sites)
    if isinstance(experiment.prompts, Pairs):
        for example in experiment.examples:
            example.require_aligned(at)
        activations = list(map(np.stack, zip(*map(read, SIDES), strict=True)))
    else:
        activations = read("clean")
    return [[record[..., column] for record in activations] for column in columns]


def _columns(experiment: Experiment, sites: Sequence[Site]) -> list[slice]:
    ends = np.cumsum([0, *map(experiment.shape.width_of, sites)]).tolist()
    return list(map(slice, ends, ends[1:]))


def _side_by_side(sites: Sequence[Site], run: Run) -> Tensor:
    """[prompt, position, every site's width]. Neighbours in one layer, or in one dictionary, are read together."""
    parts = []
    for _, group in groupby(sites, lambda site: site.family if isinstance(site, Subspace) else site.point):
        first, *rest = members = list(group)
        if isinstance(first, Feature) and all(isinstance(member, Feature) and member.indices for member in members):
            parts.append(run[first.joined(rest)])  # type: ignore[arg-type]
        elif isinstance(first, Subspace) or not rest:
            parts += [run[member] for member in members]
        else:
            every = range(run.shape.point_width(first.point))
            columns = [column for member in members for column in every[run.shape.columns(member)]]
            parts.append(run[Site(*first.point)][..., columns])
    return torch.cat([part.float().cpu() for part in parts], dim=-1)


def _averaged(sites: Sequence[Site], at: At, run: Run) -> Tensor:
    where = run.where(at)[..., None]
    return (_side_by_side(sites, run).where(where, 0).sum(dim=1) / where.sum(dim=1)).T


def _at_positions(sites: Sequence[Site], at: At, run: Run) -> list[Tensor]:
    rows = zip(_side_by_side(sites, run), run.examples, run.lengths, strict=True)
    return [row[:length] if at == "each" else row[list(example.word_ends(run.side))] for row, example, length in rows]
