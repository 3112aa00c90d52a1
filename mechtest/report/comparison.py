"""Where models differ in their verdicts. Two disagree on a row if one supports it and the other refutes it."""

from collections import Counter
from dataclasses import dataclass

from mechtest.core import Verdict
from mechtest.report.layout import Column, Matrix, Row
from mechtest.results.cells import NO_MODEL, TESTED, Cell

DECIDED = (Verdict.SUPPORTED, Verdict.REFUTED)


@dataclass(frozen=True)
class Split:
    row: Row
    supported: list[Cell]
    refuted: list[Cell]


class Comparison:
    def __init__(self, matrix: Matrix) -> None:
        self.rows = matrix.rows
        self.columns = [column for column in matrix.columns if not column.planted and column.model != NO_MODEL]
        sides = (Split(row, *(self._with(row, verdict) for verdict in DECIDED)) for row in self.rows)
        self.splits = [side for side in sides if side.supported and side.refuted]

    def _with(self, row: Row, verdict: Verdict) -> list[Cell]:
        cells = (row.cells.get(column.model) for column in self.columns)
        return [cell for cell in cells if cell and cell.verdict is verdict]

    def tally(self, column: Column) -> Counter[Verdict]:
        return Counter(row.cells[column.model].verdict for row in self.rows if column.model in row.cells)

    def disagreement(self, first: Column, second: Column) -> tuple[int, int]:
        """On how many claims two models disagree, of those that both decided."""
        both = [(row.cells.get(first.model), row.cells.get(second.model)) for row in self.rows]
        decided = [(a, b) for a, b in both if a and b and {a.verdict, b.verdict} <= {*DECIDED}]
        return len({a.claim for a, b in decided if a.verdict is not b.verdict}), len({a.claim for a, _ in decided})


@dataclass(frozen=True)
class Crossing:
    """A row that was tested on both kinds of model."""

    row: Row
    causal: list[Cell]
    masked: list[Cell]

    @property
    def holds(self) -> str:
        verdicts = {cell.verdict for cell in (*self.causal, *self.masked)}
        return "no" if Verdict.REFUTED in verdicts else "undecided" if Verdict.INCONCLUSIVE in verdicts else "yes"


def crossings(matrix: Matrix) -> list[Crossing]:
    found = []
    for row in matrix.rows:
        tested = [cell for cell in row.cells.values() if cell.verdict in TESTED and not cell.planted]
        causal, masked = ([cell for cell in tested if cell.setup.get("kind") == kind] for kind in (None, "masked"))
        found += [Crossing(row, causal, masked)] * bool(causal and masked)
    return found
