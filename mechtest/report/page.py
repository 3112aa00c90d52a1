"""index.html: one file, with nothing to fetch. Its scripts only filter, sort, copy, save and read out figures."""

import base64
import hashlib
import sys
from collections import Counter
from functools import cache
from itertools import groupby
from pathlib import Path

import jinja2

from mechtest.core import Attachment, printable
from mechtest.figures.vector import drawn
from mechtest.report import gate, lead, marks, standing, words
from mechtest.report.comparison import Comparison, crossings
from mechtest.report.layout import Matrix, anchor
from mechtest.report.papers import answers
from mechtest.report.series import by_step
from mechtest.results.cells import TESTED, Results
from mechtest.results.storage import read_results, write_text
from mechtest.results.universality import OUTCOMES

#: Past this many cells, the page opens with only its first rows laid out.
LARGE_CELLS = 2500
#: Past this many cells, each claim's details are kept as text until they are opened.
FOLDED_CELLS = 500
#: Past this many claims, the matrix is printed only if it is filtered.
PRINTED_CLAIMS = 20
#: Of each table of prompts. results.json has more.
SHOWN_PROMPTS = 12


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mechtest.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"OUTCOMES": OUTCOMES, "TESTED": TESTED, "gate": gate, "lead": lead, "standing": standing}
    environment.globals |= {"words": words, "anchor": anchor, "printable": printable}
    environment.globals |= {"drawn": drawn, "caption": marks.caption, "right_by_kind": right_by_kind}
    return environment


def right_by_kind(table: Attachment) -> list[tuple[str, int, int]]:
    """Of a table of graded answers: each kind of question, how many of it were right, and how many there were."""
    if table["columns"][:1] + table["columns"][-1:] != ["kind", "grade"]:
        return []
    asked, right = (
        Counter(row[0] for row in table["rows"]),
        Counter(row[0] for row in table["rows"] if row[-1] == "right"),
    )
    return [(kind, right[kind], count) for kind, count in sorted(asked.items())]


def page(results: Results) -> str:
    matrix, large = Matrix(results), len(results.cells) > LARGE_CELLS
    figures = {
        cell.key: [marks.as_tested(results.attachments[name], cell) for name in cell.attachments]
        for cell in results.cells
    }
    standing_cells, papers = [cell for claim in matrix.claims for cell in matrix.ordered(claim)], answers(matrix)
    script = "\n".join(templates().get_template(name).render() for name in ("page.js", "figures.js"))
    context = {
        "results": results,
        "matrix": matrix,
        "claims": {claim.id: claim for claim in results.claims},
        "answers": papers,
        "gates": gate.gates(results),
        "comparison": Comparison(matrix),
        "crossings": crossings(matrix),
        "views": {
            kind: [cell for cell in standing_cells if any(figure["kind"] == kind for figure in figures[cell.key])]
            for kind in ("specifications", "flows")
        },
        "large": large,
        "long": len(results.claims) > PRINTED_CLAIMS,
        "folded": large or len(results.cells) > FOLDED_CELLS,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "rows": {claim: list(rows) for claim, rows in groupby(matrix.rows, lambda row: row.claim.id)},
        "series": {claim.id: by_step(matrix.by_claim[claim.id]) for claim in results.claims},
        "figures": figures,
        "measured": {cell.key: cell for cell in results.measurements},
        "options": {
            "outcomes": [(name, name.upper()) for name in OUTCOMES],
            "papers": [(anchor(title), title) for title in sorted(matrix.papers, key=str.lower)],
            "models": [(column.model, column.name) for column in matrix.columns],
        },
        "setups": {
            cell.model: cell.setup
            for cell in (*results.measurements, *results.cells)
            if cell.models is None and "weights" in cell.setup
        },
        "shown_prompts": SHOWN_PROMPTS,
    }
    return templates().get_template("index.html").render(context)


if __name__ == "__main__":
    write_text(built := Path(sys.argv[1], "index.html"), page(read_results(built.parent)))
    print(f"Wrote {built}. Open it in a browser.")
