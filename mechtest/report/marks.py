"""A cell's figures, with the heads marked that its verdict rests on."""

import re

from mechtest.core import Attachment
from mechtest.report.words import quantity
from mechtest.results.cells import Cell
from mechtest.results.older import comparable, names_all_sites


def as_tested(figure: Attachment, cell: Cell) -> Attachment:
    """A claim may rank many heads and test a few. Only those are marked."""
    heads = (
        re.fullmatch(r"L(\d+)H(\d+)(?:\.\w+)?", site) for judged in comparable(cell.evidence) for site in judged.sites
    )
    tested = {(int(head[1]), int(head[2])) for head in heads if head}
    of_heads = figure.get("kind") == "heatmap" and figure.get("xlabel") == "head"
    if not (of_heads and tested and all(map(names_all_sites, cell.evidence))):
        return figure
    on_map = [[*head] for head in sorted(tested) if head[0] < len(figure["values"])]
    return figure | {"marks": on_map, "tested": True}


def caption(figure: Attachment, every: list[Attachment]) -> str:
    """Its title, and what its marks mean."""
    title, role = quantity(str(figure.get("title", ""))), figure.get("role")
    meaning = "chosen here" if role == "discovery" else "tested here"
    meaning = "those that the verdict tests" if figure.get("tested") else meaning
    marked = f" The marked sites are {meaning}." if figure.get("marks") else ""
    if role in ("discovery", "confirmation"):
        return f"{role.capitalize()}, on {figure.get('on')}: {title}.{marked}"
    alike = [other for other in every if other.get("title") == figure.get("title")]
    return (f"{title} ({alike.index(figure) + 1} of {len(alike)})" if alike[1:] else title) + f".{marked}" * bool(
        marked
    )
