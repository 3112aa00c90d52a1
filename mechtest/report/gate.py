"""Cells beside their baseline, in the words that the terminal, summary.md and the page share."""

import math
from collections import Counter
from functools import partial
from typing import NamedTuple, get_args

from mechtest.core import Verdict
from mechtest.core.names import abridged
from mechtest.core.shown import ends_text
from mechtest.report.words import counted, measured, word
from mechtest.results.cells import TESTED, Baseline, Cell, Difference, Results, Status

STATUSES = get_args(Status)
HEADINGS = ("Claim", "Before", "After", "Difference", "Status")


class Line(NamedTuple):
    """A row of the table. `difference` is the one that decides its status."""

    cell: Cell
    beside: Baseline
    claim: str
    difference: Difference | None

    @property
    def status(self) -> str:
        if self.cell.verdict in (Verdict.ERROR, Verdict.UNAVAILABLE):
            return self.cell.verdict
        return ", ".join(filter(None, (self.beside.status, self.beside.mechanism)))

    @property
    def texts(self) -> tuple[str, str, str, str, str]:
        """Under `HEADINGS`."""
        if (it := self.difference) is None:
            after = "cannot do it" if self.cell.verdict is Verdict.NOT_APPLICABLE else word(self.cell.verdict)
            return self.claim, word(self.beside.verdict), after, "", self.status
        return self.claim, shown(it, it.before), shown(it, it.after), interval(it), self.status


class Gate(NamedTuple):
    model: str
    baseline: str
    lines: list[Line]
    #: The cells of the baseline that had no verdict, so that nothing could be held against them.
    ungated: list[Cell]
    #: Those that had one, and that this model has no cell beside.
    missing: list[Cell]
    #: How many claims name only other models.
    elsewhere: int

    @property
    def heading(self) -> str:
        counts = Counter(line.status.partition(",")[0] for line in self.lines)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{self.model} beside {self.baseline}: {tally}."

    @property
    def notes(self) -> list[str]:
        """What `where` says of its lines, each once."""
        return list(dict.fromkeys(filter(None, (" ".join(where(line.cell)) for line in self.lines))))

    def texts(self, line: Line) -> list[str]:
        """A line under `HEADINGS`, with the number of its note."""
        claim, *others = line.texts
        note = " ".join(where(line.cell))
        return [f"{claim} [{self.notes.index(note) + 1}]" if note else claim, *others]

    @property
    def remarks(self) -> list[str]:
        shapes = {line.beside.shapes for line in self.lines} - {""}
        remarks = [f"The shapes differ ({text}), so each model chose its own sites." for text in shapes]
        if self.ungated:
            remarks.append(f"Not gated: {counted(len(self.ungated), 'cell')} that the baseline has no verdict on.")
        if self.missing:
            remarks.append(f"Not gated: {counted(len(self.missing), 'cell')} that did not run on this model.")
        if self.elsewhere:
            remarks.append(f"Not gated: {counted(self.elsewhere, 'claim')} about other models.")
        return [*(f"[{number}] {note}" for number, note in enumerate(self.notes, 1)), *remarks]


def gates(results: Results) -> list[Gate]:
    """One for each gated model, with what needs attention first."""
    statements, by_model = {claim.id: claim.statement for claim in results.claims}, dict[tuple[str, str], list[Line]]()
    for cell in results.cells:
        if beside := cell.baseline:
            deciding = min(beside.differences, key=lambda it: STATUSES.index(it.status), default=None)
            title = statements[cell.claim] + (f" ({cell.setting})" if cell.setting else "")
            by_model.setdefault((cell.model, beside.model), []).append(Line(cell, beside, title, deciding))
    ran_on = {name: {cell.claim for cell in results.cells if cell.model == name} for _, name in by_model}
    found = [
        Gate(
            model,
            baseline,
            sorted(lines, key=lambda line: STATUSES.index(line.beside.status)),
            [cell for cell in results.cells if cell.model == baseline and cell.verdict not in TESTED],
            _missing([cell for cell in results.cells if cell.model == baseline], lines),
            sum(claim.id not in ran_on[baseline] for claim in results.claims),
        )
        for (model, baseline), lines in by_model.items()
    ]
    return sorted(found, key=lambda each: STATUSES.index(each.lines[0].beside.status))


def _missing(of_baseline: list[Cell], lines: list[Line]) -> list[Cell]:
    gated = {line.cell.key[:2] for line in lines}
    return [cell for cell in of_baseline if cell.verdict in TESTED and cell.key[:2] not in gated]


def shown(it: Difference, value: float) -> str:
    """To the second digit of the margin, below which nothing matters."""
    scale = max(it.margin, 0.01 * abs(it.before)) or abs(it.value) or 1
    return f"{value:z.{min(max(0, 1 - math.floor(math.log10(scale))), 8)}f}"


def interval(it: Difference) -> str:
    ends = -math.inf if it.low is None else it.low, math.inf if it.high is None else it.high
    value = "+" * (float(shown(it, it.value)) > 0) + shown(it, it.value)
    return value if it.low == it.high == it.value else f"{value} {ends_text(it.value, ends, partial(shown, it))}"


def where(cell: Cell) -> list[str]:
    """Sentences on why a cell is not kept, and where its mechanism is now."""
    if not (beside := cell.baseline) or beside.status == "kept":
        return []
    sentences = [cell.reason if cell.verdict not in TESTED or not cell.statistics else ""]
    for way, weaker in (("Weaker", True), ("Stronger", False)):
        moves = [(site, old, new) for site, old, new in beside.sites if (abs(new) < abs(old)) == weaker]
        sites = [f"{site} ({old:z.2f} to {new:z.2f})" for site, old, new in moves]
        sentences.append(f"{way}: {', '.join(sites)}." if sites else "")
    sentences.append(beside.reason)
    if own := beside.own_choice:
        found = abridged(list(dict.fromkeys(site for judged in own.evidence for site in judged.sites)))
        value = f", at {measured(own.evidence[-1])}" if own.evidence else ""
        sentences.append(f"On its own choice{f' ({found})' * bool(found)} it is {word(own.verdict)}{value}.")
    return list(filter(None, sentences))


def lines(cell: Cell) -> list[str]:
    """Each difference in full, for a cell's own account."""
    if not (beside := cell.baseline):
        return []
    return [
        *(
            f"{it.name} was {shown(it, it.before)} on {beside.model}; the difference is {interval(it)}, and the margin "
            f"{shown(it, it.margin)}: {it.status}"
            for it in beside.differences
        ),
        *(sentence for sentence in where(cell) if sentence != cell.reason),
    ]
