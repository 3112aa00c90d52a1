"""A claim's estimates sorted into named quantities, each of which is one forest plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mechtest.core import MechtestError
from mechtest.core.names import abridged
from mechtest.report.words import quantity
from mechtest.results.cells import Cell, Judged
from mechtest.results.older import comparable, from_name

#: With fewer families, the interval of their mean is too wide to say anything.
FEWEST_POOLED = 3


@dataclass(frozen=True)
class Entry:
    cell: Cell
    #: Its place among the cell's evidence.
    index: int
    judged: Judged
    twin: Judged | None


@dataclass(frozen=True)
class Forest:
    """One quantity, over the cells of one row that measured it."""

    entries: list[Entry]

    @property
    def name(self) -> str:
        return quantity(self._name)

    @property
    def _name(self) -> str:
        """Each model has sites of its own, which are left out where they differ."""
        first, *others = (entry.judged for entry in self.entries)
        if all(other.name == first.name for other in others):
            return first.name
        if not all(judged.quantity for judged in (first, *others)):
            return from_name(first).quantity
        moved = any(other.sites != first.sites for other in others)
        half, _, other = first.quantity.partition(" less ")
        if moved and half == other:
            # Only the sites or the edits tell the two sides apart.
            return f"{first.name}, on {self.entries[0].cell.model.rpartition('/')[2]}; the others have their own sites"
        return (
            first.quantity
            + (" of its own sites" if moved else f" of {abridged(first.sites)}" * bool(first.sites))
            + first.conditions
        )

    @property
    def claimed(self) -> str:
        """The threshold, if every model has the same."""
        thresholds = {entry.judged.claimed for entry in self.entries}
        return thresholds.pop() if len(thresholds) == 1 else ""

    def of(self, cell: Cell) -> Judged | None:
        return next((entry.judged for entry in self.entries if entry.cell is cell), None)

    @property
    def _pretrained(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.cell.planted and entry.cell.models is None]

    @cached_property
    def pooled(self) -> Judged | None:
        """The random-effects mean over families. The models' errors are taken as independent."""
        bounded = [entry for entry in self._pretrained if math.isfinite(entry.judged.ends[1] - entry.judged.ends[0])]
        if len({entry.cell.family for entry in bounded}) < FEWEST_POOLED:
            return None
        from mechtest.core import Estimate
        from mechtest.stats.pooling import pool

        try:
            estimates = [Estimate(entry.judged.value, *entry.judged.ends, entry.judged.n) for entry in bounded]
            pooled = pool(estimates, groups=[entry.cell.family for entry in bounded])
        except MechtestError:
            return None
        return Judged(pooled.value, pooled.low, pooled.high, pooled.n, name="pooled")

    @cached_property
    def by_size(self) -> dict[str, list[Entry]]:
        """The families that have two or more sizes, each from its smallest."""
        sized = sorted((entry for entry in self._pretrained if entry.cell.parameters), key=_log_size)
        families = {
            entry.cell.family: [peer for peer in sized if peer.cell.family == entry.cell.family] for entry in sized
        }
        return {
            name: members for name, members in families.items() if _log_size(members[-1]) - _log_size(members[0]) > 0.1
        }

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The ends of its scale. A pooled interval, which may be very wide, can run off them."""
        shown = [judged for entry in self.entries for judged in (entry.judged, entry.twin) if judged]
        marks = [
            x for judged in shown for x in (judged.value, judged.low, judged.high, judged.published, *judged.threshold)
        ]
        return min(x for x in marks if x is not None), max(x for x in marks if x is not None)

    def share(self, value: float) -> float:
        """A value's place across the plot, from 0 to 100. An unbounded interval runs to its edge."""
        low, high = self.limits
        return round(min(max(6 + 88 * ((value - low) / (high - low) if high > low else 0.5), 0), 100), 1)

    def size_share(self, entry: Entry) -> float:
        sizes = [_log_size(entry) for members in self.by_size.values() for entry in members]
        return round(6 + 88 * (_log_size(entry) - min(sizes)) / (max(sizes) - min(sizes)), 1)


def _log_size(entry: Entry) -> float:
    return math.log10(entry.cell.parameters or 1)


def forests(cells: Sequence[Cell]) -> list[Forest]:
    """Of one row's cells. The quantity that most of them measured comes first."""
    every = [judged for cell in cells for judged in (*cell.evidence, *cell.untrained)]
    quantities = {
        id(given): (read.quantity, read.conditions) for given, read in zip(every, comparable(every), strict=True)
    }

    def places(evidence: list[Judged]) -> dict[object, int]:
        """Two estimates of one cell that differ only in their sites are told apart by their order."""
        keys = [quantities[id(judged)] for judged in evidence]
        return {(key, keys[:index].count(key)): index for index, key in enumerate(keys)}

    grouped: dict[object, list[Entry]] = {}
    for cell in cells:
        twins = {key: cell.untrained[index] for key, index in places(cell.untrained).items()}
        for key, index in places(cell.evidence).items():
            grouped.setdefault(key, []).append(Entry(cell, index, cell.evidence[index], twins.get(key)))
    return [Forest(entries) for entries in sorted(grouped.values(), key=lambda entries: -len(entries))]
