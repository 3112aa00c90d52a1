"""One batch of an experiment: its unchanged runs, and its reruns under changes."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mechtest.runtime.caching.traces import Traces
from mechtest.runtime.engine.edits import Edit
from mechtest.runtime.engine.replay import Replay
from mechtest.runtime.experiments.batches import Batch, Target, point_of, targets, values_of, writes
from mechtest.runtime.experiments.changes import Added, Change, Given, Received
from mechtest.runtime.experiments.means import Means
from mechtest.runtime.experiments.runs import Run, Scorer
from mechtest.sites import SIDES, Point, Subspace


class Variants:
    """`side` is the prompt that is run again. Activations of the other side's run may be written into it."""

    def __init__(
        self,
        kept: Traces,
        batch: Batch,
        side: str,
        means: Means,
        points: Mapping[str, set[Point]],
        *,
        rerun: bool,
        ends_only: Mapping[str, bool] | None = None,
    ) -> None:
        """Each side in `points` is run, and keeps those. Of one that is `ends_only`, only the last position is read."""
        self.engine, self.batch, self.side, self.means = kept.engine, batch, side, means
        self.traces = {
            run_side: kept.ends(batch.rows(run_side), wanted)
            if ends_only and ends_only[run_side]
            else kept.whole(batch.rows(run_side), wanted, rerun=rerun and run_side == side)
            for run_side, wanted in sorted(points.items(), key=lambda item: item[0] != side)
        }
        self._values: dict[object, Tensor] = {}

    def run(self, side: str) -> Run:
        return Run(self.engine, self.batch, side, self.traces[side])

    def values(self, change: Change, target: Target) -> Tensor:
        """[prompt, position, width]: what the change writes to a target, at the positions of this side."""
        source, shape = change.source, self.engine.shape
        assert isinstance(source, str)
        in_step = source not in SIDES or self.batch.in_step(change.at)
        if (key := (source, target, None if in_step else repr(change.at))) not in self._values:
            if source == "zero":
                width = target.rank if isinstance(target, Subspace) else shape.point_width(target)
                keys = shape.heads * max(self.batch.lengths(self.side))
                row = torch.zeros(1, 1, keys if point_of(target)[1] == "pattern" else width)
            elif source in SIDES:
                row = values_of(shape, target, self.traces[source].activations[point_of(target)])
                row = self.batch.carried(row, change.at, source, self.side)
            else:
                row = self.means(source, target, self.batch)
            self._values[key] = row
        return self._values[key]

    def where(self, change: Change) -> Tensor:
        copies = isinstance(change.source, str) and change.source in SIDES
        return (self.batch.differing if copies else self.batch.where)(change.at, self.side)

    def edits(self, change: Change, only: Tensor | None = None, *, fresh: bool = False) -> list[Edit]:
        if fresh:
            self._values.clear()
        shape, where = self.engine.shape, self.where(change) if only is None else self.where(change) & only
        reached = partial(self.batch.reached, side=self.side)
        if isinstance(source := change.source, Added | Given):
            adds = isinstance(source, Added)
            value = (
                torch.as_tensor(source.vector).float()[None, None]
                if isinstance(source, Added)
                else self._placed(source, change)
            )
            parts = [(site, site if isinstance(site, Subspace) else None) for site in change.sites]
            return [
                Edit(site.point, value, where & reached(site), shape.columns(site), adds, values)
                for site, values in parts
            ]
        return list(writes(shape, change.sites, where, partial(self.values, change), reached)) if where.any() else []

    def _placed(self, given: Given, change: Change) -> Tensor:
        examples = self.batch.examples
        placed = torch.zeros(
            len(examples), max(self.batch.lengths(self.side)), given.values[examples[0].template].shape[1]
        )
        for row, example in zip(placed, examples, strict=True):
            row[list(example.locate(change.at, self.side))] = torch.as_tensor(given.values[example.template]).float()  # type: ignore[arg-type]
        return placed

    def rerun(
        self, variants: Sequence[Sequence[Edit]], reduce: Scorer, held: Sequence[Point] = (), read: Point | None = None
    ) -> Tensor:
        return Replay(self.engine, self.traces[self.side], held, read).run(variants, reduce)

    def scores(self, variants: Sequence[Sequence[Change]], score: Scorer, held: Sequence[Point]) -> Tensor:
        """[variant, prompt]"""
        if any(isinstance(change.source, Received) for variant in variants for change in variant):
            return self._received([change for (change,) in variants], score)
        only, trace = None, self.traces[self.side]
        first = min((site.layer for variant in variants for change in variant for site in change.sites), default=0)
        if trace.arguments and {(layer, "z") for layer in range(first, self.engine.shape.layers)} <= set(held):
            # With every head held, nothing moves between positions, so only those that are read matter.
            only = self.batch.where("last", self.side).cumsum(dim=1) > 0
        edits = [[edit for change in variant for edit in self.edits(change, only)] for variant in variants]
        scores = self.rerun(edits, score, held)
        for row, inert in zip(scores, map(self._inert, variants), strict=True):
            if inert is not None and inert.any():
                # A rerun rounds differently, and would give an effect of 1e-7 where there is none.
                row[inert] = score(trace.final[None])[0][inert]
        return scores

    def _inert(self, variant: Sequence[Change]) -> Tensor | None:
        """[prompt]: where a variant writes to a subspace what it holds, as to a feature that is off in both runs."""
        if (
            len(variant) != 1
            or not isinstance(variant[0].source, str)
            or len(written := targets(variant[0].sites)) != 1
        ):
            return None
        (change,), (target,) = variant, written
        if not isinstance(target, Subspace):
            return None
        current = values_of(self.engine.shape, target, self.traces[self.side].activations[target.point]).cpu()
        return ~((self.values(change, target).cpu() != current) & self.where(change)).flatten(1).any(dim=1)

    def _received(self, changes: list[Change], score: Scorer) -> Tensor:
        """Each change has the same receiver and holds the same points; only what is sent differs."""
        (receiver,), shape = changes[0].sites, self.engine.shape
        routes = [change.source for change in changes if isinstance(change.source, Received)]
        columns, subspace = shape.columns(receiver), receiver if isinstance(receiver, Subspace) else None
        unchanged = self.traces[self.side].activations[receiver.point][..., columns]
        at_once, scores = max(1, self.engine.budget.size // (2 * unchanged.nbytes)), []

        def own(seen: Tensor) -> Tensor:
            return subspace.coordinates(seen[..., columns]) if subspace else seen[..., columns].clone()

        for index in range(0, len(routes), at_once):
            some = routes[index : index + at_once]
            received = self.rerun([self.edits(route.sent) for route in some], own, some[0].held, receiver.point)
            onward = (self.where(route.sent).cumsum(dim=1) > 0 for route in some)
            everywhere = shape.both_ways or not self.traces[self.side].arguments
            variants = [
                [Edit(receiver.point, value, where | everywhere, columns, subspace=subspace)]
                for value, where in zip(received, onward, strict=True)
            ]
            scores.append(self.rerun(variants, score))
        return torch.cat(scores)
