"""A run on one screen: the matrix, what needs attention, and what to do next. It reads the same without colour."""

import io
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mechtest.core import printable
from mechtest.report import attention, gate, grid, standing
from mechtest.report.layout import Matrix
from mechtest.report.words import NARROWEST, counted, miss, word, wrapped
from mechtest.results.cells import Results
from mechtest.results.universality import OUTCOMES

#: Without -v: the largest matrix that is shown, the claims named for each outcome, and the remarks of one kind.
MOST_ROWS, MOST_LINES, EXAMPLES, MOST_REMARKS = 10, 32, 2, 4


def render(
    results: Results, width: int, *, colour: bool = False, verbose: bool = False, closing: Sequence[str] = ()
) -> str:
    """The matrix if it is small, and else the outcomes. A gate shows its tables instead. `verbose` gives everything."""
    matrix, output, gates = Matrix(results), io.StringIO(), gate.gates(results)
    width = max(width, NARROWEST)
    console = Console(file=output, width=width, force_terminal=colour, color_system="standard" if colour else None)

    def say(lines: Sequence[str], style: str = "") -> None:
        for line in lines:
            console.print(Text(wrapped(line, width), style), soft_wrap=True)

    for found in gates:
        say([found.heading], "bold")
        console.print(_gate_table(found))
        say(found.remarks)
    if gates and not verbose:
        groups = attention.changes(results)
    else:
        tables = list(grid.tables(matrix, width)) if verbose or len(matrix.rows) <= MOST_ROWS else None
        whole = tables is not None and (verbose or sum(len(console.render_lines(it)) for it in tables) <= MOST_LINES)
        for part in (tables or ()) if whole else _outcomes(results, matrix):
            console.print(part, no_wrap=None if whole else True, overflow=None if whole else "ellipsis")
        say([f"[{number}] {name}" for number, name in enumerate(grid.quantities(matrix), 1) if whole], "dim")
        say(list(_details(results)) if verbose else ())
        groups = attention.remarks(results, matrix, whole=whole, verbose=verbose)
    for lines in groups:
        say(lines if verbose else shortened(lines))
    say(closing)
    return "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())


def shortened(lines: Sequence[str]) -> Sequence[str]:
    extra = len(lines) - MOST_REMARKS
    return [*lines[:MOST_REMARKS], f"... and {extra} more; -v lists them."] if extra > 1 else lines


def _gate_table(found: gate.Gate) -> Table:
    table = grid.frame(gate.HEADINGS[0])
    for heading in gate.HEADINGS[1:]:
        table.add_column(heading, overflow="fold")
    for line in found.lines:
        *texts, status = map(printable, found.texts(line))
        table.add_row(*map(Text, texts), Text(status, grid.STYLES[line.beside.status]))
    return table


def _outcomes(results: Results, matrix: Matrix) -> Iterator[Text]:
    yield Text(f"{counted(len(results.claims), 'claim')} on {counted(matrix.models, 'model')}. {matrix.coverage}")
    for name, count in matrix.tally.items():
        yield Text.assemble((f"{count:>3} {name.upper():<9}", grid.STYLES[name.upper()]), f" {OUTCOMES[name]}")
        for claim in [claim for claim in results.claims if claim.outcome == name != "untested"][:EXAMPLES]:
            yield Text(f"{'':14}- {printable(claim.statement)}{'*' if matrix.flags(claim) else ''}", "dim")


def _details(results: Results) -> Iterator[str]:
    for cell in results.cells:
        yield f"{cell.title}: {word(cell.verdict)}. {cell.reason}"
        for judged in cell.evidence:
            parts = (f"  {judged.name} = {judged.interval}", f"claimed {judged.claimed}", miss(judged), judged.beside)
            yield "; ".join(filter(None, parts))
        yield from (f"  {line}" for line in (*gate.lines(cell), standing.controls(cell), standing.sizing(cell)) if line)
        yield from (f"  note: {note}" for note in cell.notes)
