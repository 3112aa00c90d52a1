"""Some examples on a loaded model: how they are batched, and how a result is cached. Only this folder sees one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from mechtest.core import recording
from mechtest.runtime.caching.keys import key_of, passing_key_of
from mechtest.runtime.engine.edits import Standing
from mechtest.runtime.engine.engine import Engine
from mechtest.runtime.engine.memory import trim_heap
from mechtest.runtime.experiments.batches import Batch
from mechtest.runtime.experiments.lengths import by_length
from mechtest.runtime.experiments.runs import Run
from mechtest.runtime.loading.core import Core
from mechtest.runtime.progress import progress
from mechtest.runtime.tokens.encoding import Tokens
from mechtest.runtime.tokens.examples import Example
from mechtest.sites import Point
from mechtest.stats import Array

_DOING = {"outcomes": "scoring", "read": "reading", "slopes": "screening"}


@dataclass(frozen=True)
class Workload:
    core: Core
    tokens: Tokens
    edits: Sequence[Standing]
    examples: Sequence[Example]
    #: Each example's share in a mean over units.
    weights: Array

    @property
    def engine(self) -> Engine:
        return self.core.engine

    @property
    def edits_patterns(self) -> bool:
        return any(edit.site.component == "pattern" for edit in self.edits)

    @property
    def has_replies(self) -> bool:
        return any(example.reply for example in self.examples)

    @property
    def can_pad(self) -> bool:
        """Padding follows a prompt, where only attention that runs both ways could see it."""
        return not (self.edits_patterns or self.engine.rewired or self.engine.shape.both_ways)

    @property
    def can_pad_reruns(self) -> bool:
        return not (self.has_replies or self.engine.whole_passes or self.engine.even_lengths)

    def batch(self, examples: Sequence[Example]) -> Batch:
        return Batch(examples, self.edits, self.core.embedding_spread, self.tokens.special)

    def run(
        self, examples: Sequence[Example], side: str, points: set[Point], *, output: bool, ends_only: bool = False
    ) -> Run:
        batch = self.batch(examples)
        if ends_only:
            return Run(self.engine, batch, side, self.core.traces.ends(batch.rows(side), points, output=output))
        return Run(self.engine, batch, side, self.engine.trace(batch.rows(side), points, to_the_end=output))

    def numbers(self, points: Iterable[Point]) -> int:
        """How many numbers a run keeps for each token and layer."""
        shape, longest = self.engine.shape, max(len(example.clean) for example in self.examples)
        widths = (shape.heads * longest if point[1] == "pattern" else shape.point_width(point) for point in points)
        return sum(widths) // shape.layers

    def batches(
        self, doing: str, sides: Sequence[str], kept: int, *, padded: bool, repeats: int = 1
    ) -> Iterator[tuple[list[int], Batch]]:
        """Each batch, with its examples' places. Without padding, a batch's prompts have one length on each side."""
        lengths = [
            (*(len(example.prompt(side)) + len(example.reply) for side in sides), len(example.reply))
            for example in self.examples
        ]
        merged = by_length(lengths, self.engine.checked_length if padded and self.can_pad else 0, repeats)
        chunks = [
            part.tolist()
            for length, indices in merged
            for part in np.array_split(indices, -(-len(indices) // self.engine.budget.prompts_per_batch(length, kept)))
        ]
        for chunk in progress(f"{self.core.spec.name}, {_DOING.get(doing, doing)}", chunks):
            yield chunk, self.batch([self.examples[index] for index in chunk])
            if padded:
                # Each batch has a length of its own, and fits badly into the holes that the last one left.
                trim_heap()

    def by_prompt(
        self,
        description: list[Any],
        work: Callable[[Batch], Tensor],
        sides: Sequence[str],
        kept: int,
        *,
        padded: bool,
        averaged: bool = False,
        jointly: bool = False,
        repeats: int = 1,
    ) -> Array:
        """`work` gives [..., prompt] for a batch. This gives it for all the prompts, or its mean over their units.

        With `jointly`, a prompt's result depends on the others.
        """

        def compute(some: Workload) -> Array:
            whole = None
            for chunk, batch in some.batches(description[0], sides, kept, padded=padded, repeats=repeats):
                part = work(batch).detach().cpu().double().numpy()
                if whole is None:
                    whole = np.zeros(part.shape[:-1] if averaged else (*part.shape[:-1], len(some.examples)))
                if averaged:
                    whole += part @ self.weights[chunk]
                else:
                    whole[..., chunk] = part
            assert whole is not None
            return whole

        def measured(some: Workload) -> Array:
            return some.measure([*description, self.weights if averaged else None], lambda: compute(some))

        if averaged or jointly or not recording.samples:
            return measured(self)
        return np.stack(self.each(description, lambda some: np.moveaxis(measured(some), -1, 0)), axis=-1)

    def each(self, description: list[Any], measure: Callable[[Workload], Iterable[Array]]) -> list[Array]:
        """`measure` gives a result for each example. Inside `decide`, it is given only those that no earlier look had.

        A user's code may depend on anything, so a call takes only the results of the same call in earlier looks.
        """
        if not recording.samples:
            return list(measure(self))
        sample = recording.samples[-1]
        with self.core.running() as name:
            key = recording.digest(passing_key_of([name or self.core, description, self.edits], sample.held))
        sample.calls[key] += 1
        certain = name and key_of([description, self.edits])
        known = sample.results.setdefault(key if certain else (key, sample.calls[key]), {})
        keys = [recording.digest(example.key) for example in self.examples]
        if new := {key: example for key, example in zip(keys, self.examples, strict=True) if key not in known}:
            known.update(zip(new, measure(replace(self, examples=list(new.values()))), strict=True))
        return [known[key].copy() for key in keys]

    def measure(self, description: list[Any], compute: Callable[[], Array]) -> Array:
        key = key_of([description, self.edits])
        return self.core.measure(key and [key, [example.key for example in self.examples]], compute)
