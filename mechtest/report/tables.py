"""The matrix as Markdown, CSV and LaTeX. Users' text is escaped for each."""

import csv
import html
import io
import re
from collections import Counter

from mechtest.core import Verdict, printable
from mechtest.report import gate, standing
from mechtest.report.layout import Matrix, Row
from mechtest.report.papers import Answer, answers
from mechtest.report.words import PARTIAL, SYMBOLS, brief, counted, measured, miss, robustness, terms, word
from mechtest.results.cells import Cell, Results
from mechtest.results.universality import OUTCOMES

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}  # fmt: skip


def escaped(text: object) -> str:
    plain = re.sub(r"[\\`*_\[\]|~$@#]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))
    return html.escape(plain, quote=False)


def _assertions(cell: Cell) -> list[str]:
    return [
        *(
            "; ".join(filter(None, (f"{measured(judged)} {judged.claimed}", miss(judged), judged.beside)))
            for judged in cell.evidence
        ),
        *[brief(cell)] * (not cell.headline),
    ]


def _md_cell(cell: Cell | None) -> str:
    if cell is None:
        return ""
    lines = [
        f"{SYMBOLS[cell.verdict]} {word(cell.verdict)}, {standing.stage(cell)}",
        *(html.escape(line) for line in _assertions(cell)),
        escaped(standing.controls(cell)),
    ]
    lines += [f"alternatives: {robustness(cell)}"] if cell.alternatives else []
    return "<br>".join(filter(None, lines))


def markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def _changes(results: Results) -> str:
    """What a pull request's reader wants first, with verdicts that flipped before cells that are only new."""
    blocks = []
    for heading, given in (("Changes", results.changes), ("Recorded with --mech-update", results.updates)):
        changes = sorted(given, key=lambda change: (change.kind != "flipped", change.kind == "new"))
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(change.kind for change in changes).items())
        blocks += [f"# {heading}: {counts}", "\n".join(f"- {escaped(change)}" for change in changes)] * bool(changes)
    if blocks:
        return "\n\n".join(blocks)
    errors = sum(cell.verdict is Verdict.ERROR for cell in results.cells)
    same = "" if any(cell.baseline for cell in results.cells) else "No cell differs from the recorded findings."
    return f"**{counted(errors, 'cell')} had an error.**" if errors else same


def _gate(found: gate.Gate) -> str:
    table = markdown_table(list(gate.HEADINGS), [list(map(escaped, found.texts(line))) for line in found.lines])
    listed = "\n".join(f"- {escaped(remark)}" for remark in found.remarks)
    return "\n\n".join(filter(None, (f"# {escaped(found.heading)}", table, listed)))


def _answer(paper: Answer) -> str:
    parts = {
        "By its headlines": paper.standing if paper.headlines or paper.on_its_models else "",
        "Its claims on its own models": paper.on_its_models,
        "Published": paper.lead.published if paper.lead else "",
        "Ours": f"{measured(paper.ours)} ({paper.how})" if paper.ours else "",
        "Elsewhere" if paper.on_its_models else "Cells": paper.extent,
    }
    return f"- **{escaped(paper.title)}**" + "".join(
        f" {name}: {escaped(text)}." for name, text in parts.items() if text
    )


def markdown(results: Results) -> str:
    matrix = Matrix(results)

    def start(row: Row) -> list[str]:
        flag, lacking = " †" if matrix.flags(row.claim) else "", escaped(matrix.lacking(row.claim))
        flag += ", amended" * bool(row.claim.amendments)
        return [
            "<br>".join(map(escaped, filter(None, (row.title, row.quantity)))),
            f"**{row.label}{flag}**, {escaped(matrix.extent(row.claim))}. {lacking}".strip() * row.first,
        ]

    headings = [f"{escaped(column.name)}<br>({escaped(column.family)})" for column in matrix.columns]
    single = [
        [*start(row), *(_md_cell(row.cells.get(column.model)) for column in matrix.columns)]
        for row in matrix.rows
        if row.cells
    ]
    spanning = [
        [*start(row), escaped(f"{cell.family}: {', '.join(cell.models or ())}"), _md_cell(cell)]
        for row in matrix.rows
        for cell in row.spanning
    ]
    lists = {
        "Caveats": [f"{it.statement}. {text}" for it in matrix.claims if (text := terms(it, matrix.by_claim[it.id]))],
        "Counterexamples": [f"{cell.title}: {cell.counterexample}" for cell in results.cells if cell.counterexample],
        "Unavailable": [f"{model}: {reason}" for model, reason in matrix.unavailable.items()],
        "Missing from claims across models": sorted({model for cell in results.cells for model in cell.missing}),
        "Not run": [f"{claim.statement}. Add {claim.not_run}" for claim in matrix.not_run],
    }
    papers = [_answer(answer) for answer in answers(matrix) if answer.claims[0].source]
    blocks = [*map(_gate, gate.gates(results)), _changes(results), f"**{PARTIAL}**" if results.partial else ""]
    blocks += ["# Papers", "\n".join(papers)] if papers else []
    blocks += ["# Claims by models", f"{matrix.coverage} {standing.stages(results.cells)}"]
    blocks += ["\n".join(f"- **{count} {name.upper()}**: {OUTCOMES[name]}." for name, count in matrix.tally.items())]
    blocks += [markdown_table(["Claim", "Outcome", *headings], single)]
    blocks += [markdown_table(["Claim across models", "Outcome", "Over", "Verdict"], spanning)]
    if any(map(matrix.flags, matrix.claims)):
        blocks.append("† The claim also holds in a wrong version, which its cells name.")
    if any(column.planted for column in matrix.columns):
        blocks.append("Planted models never count toward an outcome.")
    blocks += [
        f"## {title}\n\n" + "\n".join(f"- {escaped(item)}" for item in items) for title, items in lists.items() if items
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless it starts with a quote."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def comma_separated(results: Results) -> str:
    """One line for each assertion of each cell. A cell with none has one line, and so has a claim with no cell."""
    matrix, output = Matrix(results), io.StringIO()
    numbers = ("name", "value", "low", "high", "n", "claimed", "p_value")
    writer = csv.DictWriter(output, [
        "claim", "statement", "universality", "params", "model", "family", "planted", "verdict", *numbers, "p_holm",
        "untrained_control", "alternatives", "reason", "partial_run", "outcome", "assertion", "assertion_verdict",
        "source", "caveat", "needs", "reproduction", "in_scope", "published", "size", "threshold_from", "amendments",
        "miss", "stage", "wrong_versions", "headline", "excepted", "shown", "units_needed",
    ], lineterminator="\n")  # fmt: skip
    writer.writeheader()
    for claim in results.claims:
        adjusted, lines = matrix.holm(claim), list[dict[str, object]]()
        for cell in matrix.both_stages(claim):
            fields: dict[str, object] = {
                key: getattr(cell, key) for key in ("model", "family", "planted", "verdict", "reason", "in_scope")
            }
            fields |= {"params": cell.setting, "alternatives": robustness(cell)}
            fields |= {key: getattr(cell, key) for key in ("stage", "excepted", "units_needed")}
            twin = standing.flag("untrained") if "untrained" in cell.flags else cell.controls.get("untrained")
            fields |= {"untrained_control": twin, "wrong_versions": standing.controls(cell)}
            lines += [
                fields
                | {name: getattr(judged, name) for name in (*numbers, "published", "size")}
                | {
                    "p_holm": adjusted.get((cell.key, index)),
                    "assertion": index + 1,
                    "assertion_verdict": judged.verdict,
                }
                | {"miss": miss(judged)}
                for index, judged in enumerate(cell.evidence)
            ] or [fields]
        shared = {key: getattr(claim, key) for key in ("statement", "universality", "outcome", "source", "caveat")}
        shared |= {"claim": claim.id, "needs": ", ".join(claim.needs), "partial_run": results.partial}
        shared |= {key: getattr(claim, key) for key in ("reproduction", "threshold_from", "headline", "shown")}
        shared["amendments"] = " ".join(claim.amendments)
        writer.writerows({key: _inert(value) for key, value in (shared | line).items()} for line in lines or [{}])
    return output.getvalue()


def _tex(text: object) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def latex(results: Results) -> str:
    """A heading for each claim, and a line for each cell, since intervals do not fit side by side."""
    matrix, lines = Matrix(results), []
    for claim in results.claims:
        flag = r"$^\dagger$" if matrix.flags(claim) else ""
        summary = f"{claim.outcome.upper()}{flag}, {_tex(matrix.extent(claim))}"
        heading = rf"\textbf{{{_tex(claim.statement)}}}. {summary}. {_tex(matrix.lacking(claim))}"
        lines.append(
            rf"\midrule \multicolumn{{4}}{{p{{13cm}}}}{{{heading} {_tex(terms(claim, matrix.by_claim[claim.id]))}}} \\"
        )
        for cell in matrix.both_stages(claim):
            name = ", ".join(filter(None, (matrix.name(cell), cell.setting)))
            estimates = r" \newline ".join(map(_tex, filter(None, _assertions(cell))))
            verdict = rf"{word(cell.verdict)} \newline {standing.stage(cell)}"
            lines.append(rf"{_tex(name)} & {verdict} & {estimates} & {_tex(standing.controls(cell))} \\")
    legend = r"Estimates with their intervals and thresholds. $\dagger$ also holds in a wrong version."
    legend += " Planted models never count. FAIL means not universal."
    return "\n".join([
        r"% Needs \usepackage{booktabs,longtable}",
        r"{\scriptsize\setlength{\tabcolsep}{3pt}",
        r"\begin{longtable}{p{3.4cm}p{1.8cm}p{4.2cm}p{3.2cm}}",
        rf"\caption{{{legend}{f' {PARTIAL}' * results.partial}}} \\",
        r"\toprule Model & Verdict & Estimate & Wrong versions \\", r"\endhead",
        *lines, r"\bottomrule", r"\end{longtable}}", "",
    ])  # fmt: skip
