"""A page with a section for each paper: `python -m mechtest.report.catalogue reports`."""

import re
import sys
from collections import Counter
from pathlib import Path

from mechtest.report.comparison import crossings
from mechtest.report.layout import Matrix
from mechtest.report.lead import reconfirmed
from mechtest.report.papers import KINDS, Answer, answers
from mechtest.report.standing import fates
from mechtest.report.tables import escaped, markdown_table
from mechtest.report.words import SYMBOLS, brief, counted, measured, number, reproduction, word
from mechtest.results.cells import TESTED, Cell, Claim, Rerun, Results
from mechtest.results.storage import read_results

OPENING = """# Catalogue of findings

`make report` writes this page from `reports/results.json`. `make page` builds the whole report from that file, with
every cell, control and figure.
Whether a paper is **reproduced** is judged only by its headlines, on the models that it studied. How far it
**extends** is another question: a refutation outside a paper's scope limits the finding, and does not contradict the
paper. Each paper has first its headline, in bold, and then any side claims.

✓ is supported, ✗ refuted and ? inconclusive. The number beside a model is the claim's leading quantity, which the
report names, and square brackets are 95% intervals. A cell is a [confirmation](confirming.md) unless ° marks it as
exploratory. † marks one that also holds in a wrong version."""
CROSSING = """## From causal to masked models

A finding crosses if it is supported on every tested model of both kinds."""
GRIDS = """## Under other choices

Each of these claims ran under every combination of its alternatives, on the same prompts and against the same bar."""
ORIGINS = {"paper": "the paper's", "sign": "a sign", "ours": "ours", "": ""}


def catalogue(results: Results) -> str:
    matrix = Matrix(results)
    papers = [answer for answer in answers(matrix) if answer.is_published]
    sections = (_section(matrix, *paper) for paper in sorted(matrix.papers.items(), key=lambda each: each[0].lower()))
    parts = [OPENING, _standings(matrix, papers), _overview(papers), _grids(matrix), _crossing(matrix), *sections]
    return "\n\n".join(filter(None, parts)) + "\n"


def _standings(matrix: Matrix, papers: list[Answer]) -> str:
    kinds = Counter(paper.kind for paper in papers)
    rows = [[kind, str(kinds[kind]), meaning] for kind, meaning in KINDS.items()]
    cells = [cell for claim in matrix.claims for cell in matrix.both_stages(claim) if not cell.planted]
    again, lost = reconfirmed(cells)
    ways = ", ".join(f"{count} {verdict}" for verdict, count in lost.most_common())
    fate = f"Of {counted(again, 'exploratory green')} that had a confirmation run, {lost.total()} did not confirm"
    table = markdown_table(["Standing", "Papers", "Its headline"], rows)
    return f"{table}\n\n{fate}{f' ({ways})' * bool(lost)}."


def _overview(papers: list[Answer]) -> str:
    def of_headlines(paper: Answer, cells: list[Cell]) -> str:
        return _counts([cell for cell in cells if cell.claim in {claim.id for claim in paper.headlines}])

    rows = [
        [
            f"[{escaped(paper.title)}](#{_anchor(paper.title)})",
            paper.standing,
            of_headlines(paper, paper.own),
            of_headlines(paper, paper.others),
        ]
        for paper in sorted(papers, key=lambda paper: list(KINDS).index(paper.kind))
    ]
    return markdown_table(["Paper", "By its headlines", "On its own models", "On others"], rows)


def _grids(matrix: Matrix) -> str:
    rows = []
    for claim in matrix.claims:
        for cell in (cell for cell in matrix.tested(claim) if cell.specifications):
            runs = [Rerun(cell.verdict, cell.evidence), *cell.specifications]
            values = [run.evidence[0].value for run in runs if run.evidence]
            verdicts = Counter(word(run.verdict) for run in runs)
            counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
            span = f"{number(min(values))} to {number(max(values))}" if values else ""
            rows.append([escaped(claim.statement), _name(matrix, cell), counts, span])
    table = markdown_table(["Claim", "Model", "Verdicts", "Its first quantity"], rows)
    return table and f"{GRIDS}\n\n{table}"


def _anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def _tested(matrix: Matrix, claim: Claim, *, in_scope: bool) -> list[Cell]:
    return [cell for cell in matrix.tested(claim) if cell.in_scope == in_scope]


def _crossing(matrix: Matrix) -> str:
    """The claims that were tested on both kinds of model, and whether a finding of one kind is found in the other."""
    rows = [
        [
            escaped(it.row.title),
            it.holds.replace("yes", "**yes**"),
            _counts(it.causal),
            _grouped(matrix, it.masked, with_setting=False),
        ]
        for it in crossings(matrix)
    ]
    table = markdown_table(["Claim", "Crosses", "Causal models", "Masked models"], rows)
    return table and f"{CROSSING}\n\n{table}"


def _counts(cells: list[Cell]) -> str:
    counts = Counter(cell.verdict for cell in cells)
    return ", ".join(f"{counts[verdict]} {SYMBOLS[verdict]}" for verdict in TESTED if counts[verdict])


def _section(matrix: Matrix, title: str, claims: list[Claim]) -> str:
    paper, rows, claims = claims[0].paper, [], sorted(claims, key=lambda claim: not claim.headline)
    notes = {text: None for claim in claims for text in _notes(claim)}
    numbers = {text: index for index, text in enumerate(notes, 1)}
    for claim in claims:
        marks = ", ".join(str(numbers[text]) for text in _notes(claim))
        bold = "**" * claim.headline
        statement = f"{bold}{escaped(claim.statement)}{bold}" + (f" <sup>{marks}</sup>" if marks else "")
        published = escaped(claim.published)
        others = _grouped(matrix, _tested(matrix, claim, in_scope=False))
        rows.append([statement, published, _origin(matrix, claim), _own(matrix, claim), others])
    blocks = [
        f"## {escaped(title)}",
        f"[{escaped(paper.byline)}]({paper.link})." if paper and paper.link else "",
        markdown_table(["Claim", "Published", "Threshold", "Ours, on its own models", "On others"], rows),
        "\n".join(f"{index}. {escaped(text)}" for text, index in numbers.items()),
        _command(claims),
    ]
    return "\n\n".join(filter(None, blocks))


def _origin(matrix: Matrix, claim: Claim) -> str:
    held = any(judged.published is not None for cell in matrix.tested(claim) for judged in cell.evidence)
    return "a share of the paper's" if held else ORIGINS[claim.threshold_from]


def _notes(claim: Claim) -> list[str]:
    return [*filter(None, [claim.caveat]), *(f"Amended: {amendment}" for amendment in claim.amendments)]


def _own(matrix: Matrix, claim: Claim) -> str:
    own = _tested(matrix, claim, in_scope=True)
    cells = [f"{SYMBOLS[cell.verdict]} {_name(matrix, cell)} {_figure(cell)}".strip() + _marks(cell) for cell in own]
    wrong = dict.fromkeys(f"{key} {fate}" for cell in own if cell.controls for key, fate in fates(cell).items())
    controls = [f"Wrong versions: {escaped('; '.join(wrong))}"] * bool(wrong)
    return "<br>".join([f"**{reproduction(claim)}**", *cells, *controls]) if claim.scope else ""


def _marks(cell: Cell) -> str:
    return "°" * (cell.stage == "exploratory") + " †" * bool(cell.flags)


def _figure(cell: Cell) -> str:
    judged = cell.headline
    return measured(judged) + (f", {judged.size}" if judged.size not in (None, "replicated") else "") if judged else ""


def _grouped(matrix: Matrix, cells: list[Cell], *, with_setting: bool = True) -> str:
    groups = {
        verdict: [
            f"{_name(matrix, cell, with_setting)} {_number(matrix, cell)}{_marks(cell)}"
            for cell in cells
            if cell.verdict is verdict
        ]
        for verdict in TESTED
    }
    return "<br>".join(f"{SYMBOLS[verdict]} {', '.join(names)}" for verdict, names in groups.items() if names)


def _number(matrix: Matrix, cell: Cell) -> str:
    """Numbers that stand side by side are of one quantity."""
    if not cell.headline:
        return brief(cell)
    row = next(row for row in matrix.rows if (row.claim.id, row.setting) == (cell.claim, cell.setting))
    judged = row.forests[0].of(cell)
    return measured(judged, interval=False) if judged and judged.verdict is cell.verdict else "(by another quantity)"


def _name(matrix: Matrix, cell: Cell, with_setting: bool = True) -> str:
    setting = f" ({cell.setting})" if cell.setting and with_setting else ""
    return escaped(matrix.name(cell) + setting)


def _command(claims: list[Claim]) -> str:
    """One command for all of a paper's claims that have not run on its own models."""
    waiting = [claim for claim in claims if claim.scope and claim.reproduction == "untested"]
    files = " ".join(dict.fromkeys(claim.file for claim in waiting))
    models = ",".join(dict.fromkeys(model for claim in waiting for model in claim.scope))
    return f"To run the rest on its own models:\n\n    mechtest run {files} --mech-models {models}" if waiting else ""


if __name__ == "__main__":
    print(catalogue(read_results(Path(sys.argv[1]))), end="")
