"""The matrix as tables for a terminal."""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from mechtest.core import printable
from mechtest.report.layout import Column, Matrix, Row
from mechtest.report.words import word
from mechtest.results.cells import Cell

CELL_WIDTH, RESULT_WIDTH, NARROWEST_CLAIM = 12, 15, 20
STYLES = {
    "supported": "green", "refuted": "red", "inconclusive": "yellow", "error": "bold magenta",
    "PASS": "bold green", "HOLDS": "green", "FAIL": "bold red", "UNDECIDED": "bold yellow", "UNTESTED": "dim",
    "lost": "bold red", "changed": "bold red", "unclear": "yellow", "kept": "green",
}  # fmt: skip


def tables(matrix: Matrix, width: int) -> Iterator[Table]:
    room = width - NARROWEST_CLAIM - RESULT_WIDTH - 2
    for planted in (False, True):
        columns = [column for column in matrix.columns if column.planted == planted]
        for part in _parts(columns, max(1, room // (CELL_WIDTH + 2))):
            if rows := [row for row in matrix.rows if any(column.model in row.cells for column in part)]:
                yield _table(rows, part, matrix, intervals=room >= 24 * len(part) + 12)
        if not planted and (rows := [row for row in matrix.rows if row.spanning]):
            yield _spanning_table(rows, matrix)


def _parts(columns: list[Column], most: int) -> Iterator[list[Column]]:
    """Too many models for one table go into several, with a family kept together where it fits."""
    part: list[Column] = []
    for column in columns:
        family = [other for other in columns if other.family == column.family]
        crowded = column == family[0] and len(family) <= most < len(part) + len(family)
        if part and (len(part) == most or crowded):
            yield part
            part = []
        part.append(column)
    yield part


def frame(heading: str) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="")
    table.add_column(heading, overflow="fold", max_width=60)
    return table


def _table(rows: Sequence[Row], columns: Sequence[Column], matrix: Matrix, *, intervals: bool) -> Table:
    planted = columns[0].planted
    table = frame("Planted models, which never count" if planted else "Claim")
    for column in columns:
        family = "" if planted else f"({printable(column.family)})\n"
        heading = Text.assemble((family, "dim"), (printable(column.name), "bold"))
        table.add_column(heading, overflow="fold", width=22 if intervals else CELL_WIDTH + 2 * planted)
    if not planted:
        table.add_column("Outcome", overflow="fold", width=RESULT_WIDTH + 12 * intervals)
    for row in rows:
        cells = [_cell(row, row.cells.get(column.model), matrix.changed, intervals) for column in columns]
        table.add_row(_title(row, matrix), *cells, *([] if planted else [_result(row, matrix)]))
    return table


def _spanning_table(rows: Sequence[Row], matrix: Matrix) -> Table:
    table = frame("Claim across models")
    table.add_column("Over", overflow="fold", width=12)
    table.add_column("Verdict", width=22)
    table.add_column("Outcome", width=RESULT_WIDTH)
    for row in rows:
        for index, cell in enumerate(row.spanning):
            title, result = ("", "") if index else (_title(row, matrix), _result(row, matrix))
            table.add_row(title, Text(printable(cell.family)), _cell(row, cell, matrix.changed, True), result)
    return table


def quantities(matrix: Matrix) -> list[str]:
    """They are too long for a column, so each row has the number of its own. They come in the tables' order."""
    rows = sorted(matrix.rows, key=lambda row: (all(cell.planted for cell in row.cells.values()), not row.spanning))
    return list(dict.fromkeys(row.quantity for row in rows if row.quantity))


def _title(row: Row, matrix: Matrix) -> Text:
    number = f" [{quantities(matrix).index(row.quantity) + 1}]" if row.quantity else ""
    title = row.title + " (amended)" * bool(row.claim.amendments) if row.first else f"... with {row.setting}"
    return Text.assemble(printable(title), (number, "dim"))


def _cell(row: Row, cell: Cell | None, changed: dict[str, str], interval: bool) -> Text:
    if cell is None:
        return Text("")
    verdict = word(cell.verdict).replace("not applicable", "n/a") + ("*" if cell.flags else "")
    lines = [*row.lines(cell, interval=interval), *["confirmation"] * (cell.stage == "confirmed")]
    text = Text.assemble((verdict, STYLES.get(cell.verdict, "dim")), "\n", "\n".join(map(printable, lines)))
    change = cell.baseline.status.upper() if cell.baseline else changed.get(cell.title)
    return text.append(f"\n{change}", STYLES.get(change.lower(), "bold red")) if change else text


def _result(row: Row, matrix: Matrix) -> Text:
    # The row itself shows which models ran.
    counts = re.sub(r"^ran on .*?; holds in |; over all \d+ rows$", "", matrix.extent(row.claim))
    flag = "*" if any(cell.flags and not cell.planted for cell in row.cells.values()) else ""
    lines = counts.replace(" not applicable", " n/a").replace("; ", "\n")
    return Text.assemble((row.label + flag, STYLES[row.label]), "\n", lines) if row.first else Text("")
