"""Edge attribution patching, which finds a circuit of edges from a few passes.

    score = (sender's clean output - corrupt output) . gradient at the receiver

summed over positions and pairs, over the summed gap. The gradient is averaged over runs whose embeddings lie k / steps
of the way from corrupt to clean, for k = 1 to steps. One step is EAP on the clean run; more are EAP-IG. A score only
ever chooses edges: every estimate comes from an exact run.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mechtest.core import Estimate, MechtestError, Name, NotApplicable, recording
from mechtest.figures import display
from mechtest.interventions.contrast import Contrast
from mechtest.interventions.curve import Curve
from mechtest.measurements.metrics import MetricLike
from mechtest.measurements.sweep import By, ranking
from mechtest.model.model import Model
from mechtest.prompts import Pairs
from mechtest.runtime.experiments.edge_scores import Kept
from mechtest.sites import Edge, Graph, Link, select, spend_if_selected_on
from mechtest.sites.selection import hashed_links
from mechtest.stats import Array, Units, mean
from mechtest.stats.shuffles import moved, stream


class EdgeContrast(Contrast):
    """The clean prompt runs, and each edge that is not kept carries its sender's output on the corrupt prompt."""

    def __init__(self, model: Model, pairs: Pairs, metric: MetricLike) -> None:
        super().__init__(model, pairs, "all", "noise", metric)
        self.experiment.shape.require_additive("A circuit of edges, as from `edge_sweep`,")
        self.graph = Graph.of(self.experiment.shape)

    def recovered(self, circuits: Sequence[Kept]) -> tuple[Array, Array]:
        """Each circuit's score less the corrupt run's [circuit, pair], and the gap [pair]."""
        clean, corrupt, *scores = np.sum(
            [sign * experiment.circuit_scores(readout, circuits) for experiment, readout, sign in self.parts], axis=0
        )
        return np.array(scores) - corrupt, clean - corrupt


@dataclass(frozen=True, eq=False)
class _Scores(Mapping[str, float]):
    graph: Graph
    table: Array
    on_read: Callable[[], None]

    def __getitem__(self, edge: str) -> float:
        self.on_read()
        return float(self.table[self.graph.link(edge)])

    def __contains__(self, edge: object) -> bool:
        try:
            return bool(self.graph.link(str(edge)))
        except MechtestError:
            return False

    def __iter__(self) -> Iterator[str]:
        return (
            f"{self.graph.senders[s]}->{self.graph.receivers[r]}" for s, r in np.argwhere(self.graph.exists).tolist()
        )

    def __len__(self) -> int:
        return int(self.graph.reach.sum())


@dataclass(frozen=True, eq=False, repr=False)
class EdgeSweep:
    """Every edge's approximate effect. `sweep[edge]` is exact: the share of the gap lost when it alone is corrupted."""

    _values: Array
    _graph: Graph
    _pairs: Pairs
    _steps: int
    _metric: MetricLike
    _name: str
    #: The model, as long as it has not changed.
    _model: Callable[[], Model]

    @property
    def scores(self) -> Mapping[str, float]:
        marked = cache(lambda: select(self._name, "edge", None, self._pairs))
        return _Scores(self._graph, self._values, marked)

    def top(self, k: int, *, by: By = "abs", prune: bool = False) -> list[Edge]:
        """The k largest edges by "abs" or by "value". `prune` drops any on no path from `embed` to `logits`."""
        return self._chosen(self._ranked(ranking(self._values, by), k), prune)

    def greedy(self, k: int, *, prune: bool = True) -> list[Edge]:
        """From the logits backward, k times the strongest edge whose receiver is already in the circuit."""
        self._ranked(self._values, k)
        graph, links, nodes, frontier = self._graph, list[Link](), set[int](), list[tuple[float, int, int]]()
        node = len(graph.senders)
        while len(links) < k:
            for receiver in () if node in nodes else np.flatnonzero(graph.owners == node).tolist():
                for sender, value in enumerate(self._values[: graph.reach[receiver], receiver].tolist()):
                    heapq.heappush(frontier, (-abs(value), sender, receiver))
            nodes.add(node)
            _, node, receiver = heapq.heappop(frontier)
            links.append((node, receiver))
        return self._chosen(links, prune)

    def curve(self, pairs: Pairs) -> Curve:
        """Faithfulness against size, on held-out pairs, with the two areas of the MIB benchmark."""
        contrast = EdgeContrast(self._model(), pairs, self._metric)
        spend_if_selected_on(self._name, self.top(1), pairs)
        values = recording.chosen("ranking", "edges", self._values).copy()
        if rng := stream("sites", "curve"):
            values[self._graph.exists] = moved(values[self._graph.exists], rng)

        def measure(sizes: Sequence[int], signed: bool) -> tuple[Array, Array]:
            self._model()
            ranked = self._ranked(-values if signed else -np.abs(values), max(sizes[:-1]))
            circuits = [Kept(self._graph.pruned(ranked[:size])) for size in sizes[:-1]]
            return contrast.recovered([*circuits, Kept([], others=True)])

        return Curve(contrast, len(self.scores), measure)

    def stability(self, k: int, *, repeats: int = 5) -> Estimate:
        """How far the top k edges of two disjoint sets of pairs overlap: 0 is what chance gives, and 1 is all of them.

        The pairs are dealt into `repeats` parts and each part is halved, so that the overlaps are independent.
        """
        units, total = self._pairs.units.labels, len(self.scores)
        distinct = np.random.default_rng(recording.current().seed).permutation(np.unique(units))
        if repeats < 2 or len(distinct) < 2 * repeats or not 0 < k < total:
            raise MechtestError(
                f"Stability needs k from 1 to {total - 1}, two or more repeats, and two pairs for each repeat."
            )
        parts = [
            self._pairs.with_records(p for p, u in zip(self._pairs, units, strict=True) if u in chosen)
            for chosen in np.array_split(distinct, 2 * repeats)
        ]
        tops = [
            set(self._ranked(-np.abs(_scored(self._model(), part, self._steps, self._metric)[0]), k)) for part in parts
        ]
        overlaps = np.array([len(first & second) / k for first, second in zip(tops[::2], tops[1::2], strict=True)])
        name = Name("overlap", (), f"overlap of the top {k} edges", " on disjoint pairs, above chance")
        return replace(
            mean((overlaps - k / total) / (1 - k / total), name=name, groups=Units.bare(repeats)), limits=(-np.inf, 1.0)
        )

    def __getitem__(self, edge: str) -> Estimate:
        contrast = EdgeContrast(self._model(), self._pairs, self._metric)
        link = self._graph.link(edge)
        spend_if_selected_on(self._name, [Edge(edge)], self._pairs)
        (without,), gap = contrast.recovered([Kept([link], others=True)])
        return contrast.estimate(
            gap - without, gap, Name.of(contrast.conditions().measuring(contrast.noun), Edge(edge))
        )

    def to_frame(self) -> object:
        """A pandas DataFrame of each edge's sender, receiver and score."""
        rows = [
            (*edge.split("->"), score)
            for edge, score in zip(self.scores, self._values[self._graph.exists], strict=True)
        ]
        select(self._name, "edge", None, self._pairs)
        return display.frame([dict(zip(("sender", "receiver", "score"), row, strict=True)) for row in rows])

    def __repr__(self) -> str:
        return f"<scores of {len(self.scores):,} edges, from {self._steps} steps>"

    def _ranked(self, costs: Array, k: int) -> list[Link]:
        links = np.argwhere(self._graph.exists)
        if not 0 <= k <= len(links):
            raise MechtestError(f"Asked for {k} edges, but the model has {len(links):,}.")
        return [(s, r) for s, r in links[np.argsort(costs[self._graph.exists], kind="stable")[:k]].tolist()]

    def _chosen(self, links: list[Link], prune: bool) -> list[Edge]:
        links = recording.chosen("sites", "edges", self._graph.pruned(links) if prune else links)
        if links and (rng := stream("sites", sorted(hashed_links(self._pairs.units.links)))):
            links = list(self._graph.random_like(links, rng))
        edges = [self._graph.edge(link, float(self._values[link])) for link in links]
        select(self._name, "edge", edges, self._pairs)
        return edges


def edge_sweep(model: Model, pairs: Pairs, *, steps: int = 5, metric: MetricLike = None) -> EdgeSweep:
    """Score every edge, by EAP-IG, or with `steps=1` by EAP. The two prompts of a pair must be equally long.

    An edge is one path from a head's or an MLP's output to a later input. It gives an `EdgeSweep`, whose estimates have
    the pair as the unit. `metric` is as in `patch`.

        sweep = edge_sweep(model, discover)
        assert Circuit(sweep.top(300)).faithfulness(model, confirm) > 0.7
    """
    if not isinstance(steps, int) or steps < 1:
        raise MechtestError(f"steps is {steps!r}; expected a whole number, 1 or more.")
    scores, gap, contrast = _scored(model, pairs, steps, metric)
    if not gap:
        raise NotApplicable("The clean and corrupt prompts score alike, so no edge has an effect.")
    same = model.pinned()
    return EdgeSweep(
        scores / gap, contrast.graph, pairs, steps, metric, model.name, contrast.experiment.later(lambda: same)
    )


def _scored(model: Model, pairs: Pairs, steps: int, metric: MetricLike) -> tuple[Array, float, EdgeContrast]:
    contrast = EdgeContrast(model, pairs, metric)
    by_part = [(experiment.edge_scores(readout, steps), sign) for experiment, readout, sign in contrast.parts]
    scores, gap = (sum(sign * result[place] for result, sign in by_part) for place in (0, 1))
    return np.asarray(scores), float(gap), contrast
