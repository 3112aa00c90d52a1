"""Examples as tensors, and changes as the engine's edits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mechtest.core import recording
from mechtest.runtime.engine.edits import Edit, Rows, Standing
from mechtest.runtime.experiments.changes import Except, FromEnd
from mechtest.runtime.tokens.examples import Example
from mechtest.sites import SIDES, At, Point, Shape, Site, Subspace


@dataclass(frozen=True)
class Batch:
    """Examples that run together. Those shorter than the longest are padded at their ends, which nothing attends to."""

    examples: Sequence[Example]
    edits: Sequence[Standing] = ()
    #: The width and the standard deviation of the model's embeddings.
    embeddings: Callable[[], tuple[int, float]] | None = None
    #: The tokenizer's special tokens.
    special: frozenset[int] = frozenset()
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def lengths(self, side: str) -> list[int]:
        return [len(example.prompt(side)) + len(example.reply) for example in self.examples]

    def rows(self, side: str) -> Rows:
        tokens = self._tokens(side)
        standing = [(edit, self._edited(edit, side)) for edit in self.edits]
        noisy = side == "corrupt" and self.examples[0].noise
        padding = tokens.shape[1] - torch.tensor(self.lengths(side))
        following = torch.tensor([len(example.prompt(side)) - 1 - example.last(side) for example in self.examples])
        return Rows(tokens, standing, self._noise() if noisy else None, len(self.examples[0].reply), padding, following)

    def _edited(self, edit: Standing, side: str) -> Tensor | None:
        if edit.to is not None:
            return self.where(edit.at, side) & self.where(edit.to, side).transpose(1, 2)
        if edit.at == "all" and not edit.site.spared:
            return None
        return (self.where(edit.at, side) & self.reached(edit.site, side))[..., 0]

    def reached(self, site: Site, side: str) -> Tensor:
        """[prompt, position, 1]: all but the positions that a site leaves alone, as a dictionary may leave BOS."""
        if (spared := site.spared) is None:
            return torch.ones(1, 1, 1, dtype=torch.bool)
        tokens, ids = self._tokens(side), [*spared.tokens, *(self.special if spared.special else ())]
        return (~torch.isin(tokens, torch.tensor(ids)) & (torch.arange(tokens.shape[1]) >= spared.first))[..., None]

    def _tokens(self, side: str) -> Tensor:
        longest, sequences = (
            max(self.lengths(side)),
            (example.prompt(side) + example.reply for example in self.examples),
        )
        return torch.tensor([[*ids, *[0] * (longest - len(ids))] for ids in sequences])

    def _noise(self) -> Edit:
        assert self.embeddings
        assert self.examples[0].noise
        (at, scale, seed), (width, spread) = self.examples[0].noise, self.embeddings()
        where = self.where(at, "clean")
        noise = torch.zeros(*where.shape[:2], width)
        for row, example in zip(noise, self.examples, strict=True):
            generator = torch.Generator().manual_seed(int(recording.digest([seed, example.clean], 15), 16))
            row[: len(example.clean)] = scale * spread * torch.randn(len(example.clean), width, generator=generator)
        return Edit((0, "resid_pre"), noise, where, add=True)

    def where(self, at: At | Except | FromEnd, side: str) -> Tensor:
        """[prompt, position, 1]: the positions that `at` names."""
        if (key := (repr(at), side)) not in self._masks:
            mask = torch.zeros(len(self.examples), max(self.lengths(side)), 1, dtype=torch.bool)
            for row, example in zip(mask, self.examples, strict=True):
                if isinstance(at, FromEnd):
                    places: Sequence[Any] = example.word_ends(side) if at.words else range(len(example.prompt(side)))
                    index = at.index + (len(places) if at.words else example.last(side) + 1)
                    row[[places[index]] if 0 <= index < len(places) else []] = True
                else:
                    places = at.at if isinstance(at, Except) else [at]
                    row[[position for place in places for position in example.places(place, side)]] = True
            self._masks[key] = ~mask if isinstance(at, Except) else mask
        return self._masks[key]

    def in_step(self, at: At | Except | FromEnd) -> bool:
        """Whether `at` is the same positions in both prompts of every pair."""
        if isinstance(at, Except | FromEnd) or at == "all":
            return True
        clean, corrupt = (self.where(at, side) for side in SIDES)
        return clean.shape == corrupt.shape and bool((clean == corrupt).all())

    def carried(self, values: Tensor, at: At | Except | FromEnd, source: str, side: str) -> Tensor:
        """Activations [prompt, position, width] on one side's prompts, at the matching positions of the other's."""
        if self.in_step(at):
            return values
        assert not isinstance(at, Except | FromEnd)
        index = torch.zeros(self.where(at, side).shape[:2], dtype=torch.long)
        for row, example in zip(index, self.examples, strict=True):
            row[list(example.locate(at, side))] = torch.tensor(example.locate(at, source))
        return values[torch.arange(len(values))[:, None], index]

    def differing(self, at: At | Except | FromEnd, side: str) -> Tensor:
        """`where`, less the positions at which a pair's two runs cannot differ yet."""
        looks_ahead = self.examples[0].following or any(edit.site.component == "pattern" for edit in self.edits)
        comparable = self.in_step(at) and all(self.in_step(edit.at) for edit in self.edits) and not looks_ahead
        return self.where(at, side) & self._diverged if comparable else self.where(at, side)

    @cached_property
    def _diverged(self) -> Tensor:
        if self.examples[0].noise:
            return self.where(self.examples[0].noise[0], "clean").cumsum(dim=1) > 0
        clean, corrupt = map(self._tokens, SIDES)
        return ((clean != corrupt).cumsum(dim=1) > 0)[..., None]


#: What is read and written as one: a whole point, or a subspace of one.
Target = Point | Subspace


def point_of(target: Target) -> Point:
    return target.point if isinstance(target, Subspace) else target


def values_of(shape: Shape, target: Target, activation: Tensor) -> Tensor:
    """A target's values, from its point's activation."""
    return target.coordinates(activation[..., shape.columns(target)]) if isinstance(target, Subspace) else activation


def targets(sites: Sequence[Site]) -> dict[Target, list[Site]]:
    """Directions in one site are written as their joint span, and a dictionary's features from one encoding."""
    grouped: dict[object, list[Any]] = defaultdict(list)
    for site in sites:
        grouped[site.family if isinstance(site, Subspace) else site.point].append(site)
    return {
        (first.joined(rest) if rest else first) if isinstance(first, Subspace) else first.point: [first, *rest]
        for first, *rest in grouped.values()
    }


def writes(
    shape: Shape,
    sites: Sequence[Site],
    where: Tensor,
    values: Callable[[Target], Tensor],
    reached: Callable[[Site], Tensor],
) -> Iterator[Edit]:
    """The edits that give the sites their part of `values`. The units of one point are written together."""
    for target, members in targets(sites).items():
        first, value = members[0], values(target)
        if isinstance(target, Subspace):
            yield Edit(target.point, value, where & reached(target), shape.columns(target), subspace=target)
        elif any(site.unit is None for site in members):
            yield Edit(target, value, where)
        elif len(members) == 1 and first.component != "pattern":
            yield Edit(target, value[..., shape.columns(first)], where, shape.columns(first))
        else:
            units = torch.zeros(shape.units(first.component, first.layer), dtype=torch.bool)
            units[[site.unit for site in members]] = True
            yield Edit(target, value, where & units)
