"""A model and some prompts: the one way in which methods measure.

A method says which changes to make and what to read. Batching, the memory budget, the engine's shortcuts and the cache
are decided behind this class. A readout is a module-level function, or a `partial` of one, and its result is cached
under its name and arguments.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits
from torch import Tensor

from mechtest.core import Name, Origin
from mechtest.prompts import Pairs, Texts
from mechtest.runtime.engine.decomposition import points_needed
from mechtest.runtime.engine.edits import Standing
from mechtest.runtime.experiments import alignment, edge_scores, generation, outcomes
from mechtest.runtime.experiments.batches import Batch
from mechtest.runtime.experiments.changes import Change, with_senders
from mechtest.runtime.experiments.edge_scores import Kept
from mechtest.runtime.experiments.outcomes import Outcomes, Shares
from mechtest.runtime.experiments.reconstruction import SAMPLE, reconstruction, warn_if_poor
from mechtest.runtime.experiments.runs import Readout, Run
from mechtest.runtime.experiments.workload import Workload
from mechtest.runtime.loading.core import Core
from mechtest.runtime.tokens.examples import Example
from mechtest.sites import At, Feature, Point, Site, describe
from mechtest.stats import Array

P = ParamSpec("P")
T = TypeVar("T")


class Experiment:
    """`edited` ends the names of its estimates. The options are those of `Tokens.examples`."""

    def __init__(
        self, core: Core, edits: Sequence[Standing], edited: Name, prompts: Pairs | Texts, **options: Any
    ) -> None:
        self.model, self.shape = core.spec.name, core.engine.shape
        self.dtype, self.tokens = core.setup["dtype"], core.tokens
        self.prompts, self.units, self.edits, self.edited = prompts, prompts.units, edits, edited
        origin = Origin(str(core.spec.family), core.spec.parameters, core.spec.name)
        self.shape, self.units = replace(self.shape, origin=origin), replace(self.units, origin=origin)
        self.examples = self.tokens.examples(prompts, **options)
        self._work = Workload(core, self.tokens, edits, self.examples, self.units.weights)
        self.try_dictionaries(edit.site for edit in edits)

    def conditions(self, at: At | None = None, by: str = "") -> Name:
        """How an estimate's name ends: where and by which metric it was measured, and with which edits."""
        return self.edited.under(("" if at is None else f" at {describe(at)}") + (by and f", by {by}"))

    def only(self, indices: Iterable[int]) -> Experiment:
        return self.on([self.examples[index] for index in indices])

    def on(self, examples: Sequence[Example]) -> Experiment:
        """The same experiment on other examples. Its `prompts` and `units` are not to be used."""
        other = copy.copy(self)
        other.examples, other._work = list(examples), replace(self._work, examples=list(examples))
        return other

    def ending_at(self, at: At, side: str) -> Experiment | None:
        """The prompts cut after `at`, if that is one position of each and what follows cannot matter to it."""
        places, core = [example.locate(at, side) for example in self.examples], self._work.core
        # Past the length that was checked, a model may treat a whole prompt differently.
        checked = core.identity.as_checked and all(
            len(e.prompt(side)) <= core.engine.checked_length for e in self.examples
        )
        if (
            self.shape.both_ways
            or self.edits
            or self.examples[0].noise
            or not checked
            or any(len(place) != 1 for place in places)
        ):
            return None
        ends = zip(self.examples, places, strict=True)
        return self.on([Example(example.label, example.prompt(side)[: end + 1]) for example, (end,) in ends])

    def followed_by(self, replies: Iterable[Sequence[int]]) -> Experiment:
        return self.on(
            [replace(example, reply=tuple(reply)) for example, reply in zip(self.examples, replies, strict=True)]
        )

    def require(self, points: Iterable[Point]) -> None:
        for point in points:
            self._work.engine.hooks.require(point)

    def try_dictionaries(self, sites: Iterable[Site]) -> None:
        """A dictionary that does not fit its site still gives numbers, so each is tried on some of these prompts."""
        for whole in {site.taking(None) for site in sites if isinstance(site, Feature)}:
            plain = self.on(self.examples[:SAMPLE])
            plain._work = replace(plain._work, edits=())
            table = plain.read(partial(reconstruction, whole), [whole.site])
            warn_if_poor(whole, table, has_bos=self.examples[0].clean[0] == self.tokens.bos)

    def later(self, work: Callable[P, T]) -> Callable[P, T]:
        """`work`, for a result that measures more when asked. It is refused if the model has changed by then."""
        return self._work.core.later(work)

    def outcomes(
        self,
        readout: Readout,
        side: str,
        variants: Sequence[Sequence[Change]] = (),
        *,
        held: Sequence[Point] = (),
        both: bool = False,
    ) -> Outcomes:
        """Run one side's prompts under each variant. `held` points keep their unchanged values in every variant.

        With `both`, the other side's prompts are scored too.
        """
        self.try_dictionaries(site for change in with_senders(variants) for site in change.sites)
        return outcomes.outcomes(self._work, readout, side, variants, held, both)

    def slopes(
        self,
        readout: Readout,
        side: str,
        source: str,
        at: At,
        points: Sequence[Point],
        shares: Shares,
        apart: Sequence[At] = (),
    ) -> Array:
        """[point, unit]: a first-order guess at what the source's activations would do to the mean score.

        `apart` names parts of `at`, and the units then come once for each.
        """
        return outcomes.slopes(self._work, readout, side, source, at, points, shares, apart)

    def edge_scores(self, readout: Readout, steps: int) -> tuple[Array, float]:
        """[sender, receiver]: each edge's approximate effect, and the gap, clean - corrupt, as means over units."""
        return edge_scores.edge_scores(self._work, readout, steps)

    def circuit_scores(self, readout: Readout, circuits: Sequence[Kept]) -> Array:
        """[2 + circuit, pair]: the scores of the clean run, the corrupt run, and the clean one under each circuit."""
        return edge_scores.circuit_scores(self._work, readout, circuits)

    def align(self, readout: Readout, site: Site, at: At, start: Array, lower: bool) -> Array:
        return alignment.align(self._work, readout, site, at, start, lower)

    def generate(self, limit: int, *, one_line: bool, sampling: generation.Sampling = None) -> list[list[int]]:
        self.tokens.require_generation()
        return generation.generate(self._work, limit, one_line=one_line, sampling=sampling)

    def read(
        self,
        reader: Callable[..., Tensor],
        sites: Iterable[Site] = (),
        *,
        side: str = "clean",
        output: bool = False,
        decomposed: bool = False,
        averaged: bool = False,
        beside: Experiment | None = None,
        ends_only: bool = False,
    ) -> Array:
        """`reader(run)` gives [..., prompt]. This gives that for all the prompts, or its mean over their units.

        The run has the `sites`, and with `output` the final residual. With `beside`, which has the same examples on
        another model, it is `reader(run, that model's run)`. `ends_only` promises to read the last position alone.
        """
        work, points = self._work, {site.point for site in sites}
        works = [work, beside._work] if beside else [work]
        if decomposed:
            points = points_needed(work.engine, {edit.site.point for edit in work.edits}, points)

        def reading(batch: Batch) -> Tensor:
            options = {"output": output or decomposed, "ends_only": ends_only}
            return reader(*(work.run(batch.examples, side, points, **options) for work in works))

        with beside._work.core.running() if beside else nullcontext() as name:
            # A model that has been hooked has no name. An object that has no key then stands in for it.
            description = ["read", reader, sorted(points), side, beside and [name or object(), beside.edits]]
            padded = not (decomposed or work.has_replies) and all(work.can_pad for work in works)
            return work.by_prompt(description, reading, (side,), work.numbers(points), padded=padded, averaged=averaged)

    def read_each(
        self, reader: Callable[[Run], Sequence[Tensor]], sites: Iterable[Site], side: str = "clean"
    ) -> list[Array]:
        """As `read`, where each prompt's result has a shape of its own. It is not cached, since it may be large."""
        points = {site.point for site in sites}

        def measured(work: Workload) -> list[Array]:
            by_prompt = dict[int, Array]()

            def compute() -> Array:
                for chunk, batch in work.batches("reading", (side,), work.numbers(points), padded=True):
                    parts = reader(work.run(batch.examples, side, points, output=False))
                    by_prompt.update(zip(chunk, (part.float().cpu().numpy().copy() for part in parts), strict=True))
                return np.array([array.sum() for array in by_prompt.values()])

            work.core.measure(None, compute)
            return [by_prompt[index] for index in range(len(by_prompt))]

        return self._work.each(["read each", reader, side], measured)

    def fold_patterns(self, step: Callable[[Example, Any, Array], Any]) -> list[Array]:
        """For each clean prompt, `state = step(example, state, [head, query, key])` over the layers, from None.

        Each prompt's last state comes back flattened. No two layers' patterns are held at once.
        """
        return self._work.each(["patterns", step], partial(_folded, step))

    def derive(self, function: Callable[[Experiment], Array]) -> Array:
        """`function(part)` gives a row for each prompt, from other measurements. Parts are small enough to hold."""

        def compute(work: Workload) -> Array:
            rows: dict[int, Array] = {}
            for chunk, batch in work.batches("deriving", ("clean",), 0, padded=True):
                with threadpool_limits({"libscipy_openblas": 1}):
                    rows.update(zip(chunk, function(self.on(batch.examples)), strict=True))
            return np.array([rows[index] for index in range(len(rows))])

        description = ["derive", function]
        return np.array(self._work.each(description, lambda work: work.measure(description, partial(compute, work))))


def _folded(step: Callable[[Example, Any, Array], Any], work: Workload) -> list[Array]:
    states: list[Any] = []

    def watch(chunk: list[int], lengths: list[int], _: int, pattern: Tensor) -> None:
        for index, heads, size in zip(chunk, pattern.float().cpu().numpy(), lengths, strict=True):
            states[index] = step(work.examples[index], states[index], heads[:, :size, :size])

    def compute() -> Array:
        states[:] = [None] * len(work.examples)
        for chunk, batch in work.batches("attention", ("clean",), 0, padded=True):
            # numpy's threads would fight with torch's between layers.
            with threadpool_limits({"libscipy_openblas": 1}):
                work.engine.trace(batch.rows("clean"), on_pattern=partial(watch, chunk, batch.lengths("clean")))
        flat = [np.ravel(state) for state in states]
        return np.concatenate([list(map(len, flat)), *flat])

    joined, count = work.measure(["patterns", step], compute), len(work.examples)
    return np.split(joined[count:], joined[: count - 1].cumsum().astype(int))
