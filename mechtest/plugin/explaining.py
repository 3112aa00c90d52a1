"""What pytest prints for an item that fails."""

import re
import shutil
import textwrap

from mechtest.core import Verdict, printable
from mechtest.plugin.ledger import Ledger
from mechtest.plugin.marker import Case, Role
from mechtest.report import gate
from mechtest.report.words import counted, miss, p_text, word, wrapped
from mechtest.results.cells import TESTED, Cell, Departure

#: Without -v, notes of more characters than this are only counted.
MOST_NOTES = 300


def explain(cell: Cell, case: Case, change: Departure | None, ledger: Ledger, error: BaseException | None) -> str:
    heading = change.kind if change and change.kind != "new" else word(cell.verdict)
    heading = cell.baseline.status if cell.baseline and cell.verdict is not Verdict.ERROR else heading
    lines = [f"{heading.upper()} on {cell.model}: {case.declared.statement}"]
    lines += [f"  with {cell.setting}"] if cell.params else []
    lines += ["  stage: confirmed"] if cell.seal and cell.verdict in TESTED else []
    for judged in cell.evidence:
        lines += [
            f"  {judged.name} = {judged.interval}",
            f"    claimed {judged.claimed}: {judged.verdict}"
            + ("" if judged.p_value is None else f", p {p_text(judged.p_value, equals=True)}")
            + (f"; {miss(judged)}" if miss(judged) else ""),
        ]
    lines += [f"  {line}" for line in cell.reason.splitlines()]
    if cell.verdict is Verdict.REFUTED and not cell.statistics:
        lines += [f"  {line}" for line in str(error).split("\n +")[0][:500].splitlines()]
    if cell.counterexample:
        lines += [f"  smallest counterexample of {cell.examples} tried: {cell.counterexample}"]
    lines += [f"  {line}" for line in gate.lines(cell)]
    notes = [f"  note: {note}" for note in cell.notes]
    brief = len("".join(notes)) > MOST_NOTES and ledger.config.get_verbosity() <= 0
    lines += [f"  {counted(len(notes), 'note')}, which -v shows"] if brief else notes
    lines += [f"  missing {model}: {reason}" for model, reason in cell.missing.items()]
    if case.role is Role.CONTROL and cell.verdict is Verdict.SUPPORTED:
        lines += [
            f"It must fail with {case.variant.control}, and does not. Restate it so that it can tell the two apart."
        ]
    elif change and change.kind == "new":
        lines += [
            f"No finding is recorded for this cell in {ledger.settings.findings.name}. Record it with --mech-update."
        ]
    elif change and change.kind == "untested":
        lines += [f"The finding is {change}", "Let the claim run again, or remove the claim and update the findings."]
    elif change:
        lines += [f"The finding has {change}", "If that is right, record it with --mech-update."]
    width = shutil.get_terminal_size().columns
    # A shell reads a command whose lines end in a backslash as one line.
    words = re.findall(r"(?:'[^']*'|\S)+", printable(f"Rerun: {_rerun(cell, case)}"))
    command = textwrap.wrap(
        " ".join(word.replace(" ", "\0") for word in words), width - 2, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([*(wrapped(line, width) for line in lines), " \\\n".join(command).replace("\0", " ")])


def _rerun(cell: Cell, case: Case) -> str:
    """A control runs only after its cell, so its test is named without parameters."""
    if case.role is not Role.CONTROL:
        return cell.command
    return re.sub(r"\[.*\](?='( --mech-|$))", "", cell.command) + " --mech-controls"
