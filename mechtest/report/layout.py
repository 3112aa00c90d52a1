"""The matrix of claims by models, which every report shares."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import median_low

from mechtest.core import Verdict
from mechtest.core.recording import digest
from mechtest.report.forests import Forest, forests
from mechtest.report.standing import flags
from mechtest.report.words import brief, counted, measured, miss, quantity
from mechtest.results.cells import ALL_FAMILIES, NO_MODEL, TESTED, Cell, Claim, Key, Results, by_size, natural_order
from mechtest.results.universality import OUTCOMES, cells_by_claim, holm


@dataclass(frozen=True)
class Column:
    model: str
    name: str
    family: str
    planted: bool


@dataclass(frozen=True)
class Row:
    """A claim with one set of parameters. `spanning` holds its cells that are judged across models."""

    claim: Claim
    setting: str
    first: bool
    cells: dict[str, Cell]
    spanning: list[Cell]

    @property
    def title(self) -> str:
        return self.claim.statement + (f" ({self.setting})" if self.setting else "")

    @cached_property
    def forests(self) -> list[Forest]:
        return forests([*self.cells.values(), *self.spanning])

    @cached_property
    def quantity(self) -> str:
        """The name of the one quantity whose numbers the row holds, and its threshold if the models share one."""
        lead = self.forests[0] if self.forests else None
        return lead.name + f", claimed {lead.claimed}" * bool(lead.claimed) if lead else ""

    def lines(self, cell: Cell, *, interval: bool = True) -> list[str]:
        """What stands under a verdict: the row's quantity, and then what stopped the claim if that is another."""
        if not cell.headline:
            return [brief(cell)] if brief(cell) else []
        lead = self.forests[0]
        leading, lines = lead.of(cell), []
        if leading:
            lines = [measured(leading, interval=interval), "" if lead.claimed else f"claimed {leading.claimed}"]
        if leading is cell.headline:
            lines.append(miss(leading))
        elif not leading or cell.verdict is not Verdict.SUPPORTED:
            other = cell.headline
            lines.append(f"by {quantity(other.name)}: {measured(other, interval=False)}, claimed {other.claimed}")
        return list(filter(None, lines))

    @property
    def label(self) -> str:
        return self.claim.outcome.upper()


class Matrix:
    def __init__(self, results: Results) -> None:
        self.by_claim = cells_by_claim(results)
        self._stages: dict[object, list[Cell]] = {}
        for cell in results.cells:
            self._stages.setdefault(cell.key[:3], []).append(cell)
        self.papers: dict[str, list[Claim]] = {}
        for claim in results.claims:
            self.papers.setdefault(paper_of(claim), []).append(claim)
        self.claims = [claim for claims in self.papers.values() for claim in claims if self.by_claim[claim.id]]
        counts = Counter(claim.outcome for claim in results.claims)
        self.tally = {outcome: counts[outcome] for outcome in OUTCOMES}
        self.not_run = [claim for claim in results.claims if claim.not_run]
        self.columns = _columns([cell for cell in (*results.cells, *results.measurements) if cell.models is None])
        self.rows = []
        for claim in self.claims:
            for index, (setting, group) in enumerate(groupby(self.ordered(claim), lambda cell: cell.setting)):
                cells = list(group)
                single = {cell.model: cell for cell in cells if cell.models is None}
                spanning = [cell for cell in cells if cell.models is not None]
                self.rows.append(Row(claim, setting, index == 0, single, spanning))
        self.changed = {change.cell: change.kind.upper() for change in results.changes if change.kind != "new"}
        ran = (cell for cell in (*results.cells, *results.measurements) if cell.verdict is not Verdict.UNAVAILABLE)
        #: How many pretrained models loaded.
        self.models = len({cell.model for cell in ran if cell.models is None and not cell.planted} - {NO_MODEL})
        self.unavailable = {
            cell.model: cell.reason
            for cell in (*results.cells, *results.measurements)
            if cell.verdict is Verdict.UNAVAILABLE and cell.models is None
        }

    def flags(self, claim: Claim) -> str:
        """The wrong versions in which a claim holds too, in words."""
        return flags(cell for cell in self.both_stages(claim) if not cell.planted)

    def both_stages(self, claim: Claim) -> list[Cell]:
        """In order, where the matrix has only the confirmation of a cell that was also explored."""
        return [other for cell in self.ordered(claim) for other in self._stages[cell.key[:3]]]

    def ordered(self, claim: Claim) -> list[Cell]:
        order = {column.model: index for index, column in enumerate(self.columns)}
        return sorted(self.by_claim[claim.id], key=lambda cell: (cell.setting, order.get(cell.model, 0)))

    def tested(self, claim: Claim) -> list[Cell]:
        return [cell for cell in self.ordered(claim) if cell.verdict in TESTED and not cell.planted]

    def models_run(self, claim: Claim) -> int:
        """How many pretrained models a claim was tested on."""
        return len({model for cell in self.tested(claim) for model in cell.models or [cell.model]} - {NO_MODEL})

    def extent(self, claim: Claim) -> str:
        """As in "ran on 5 models; holds in 2 of 3 families; 1 not applicable"."""
        counts = re.sub(r"^(?=\d+ of )", "holds in ", claim.summary.partition(", ")[2])
        ran = f"ran on {counted(self.models_run(claim), 'model')}; " if counts.startswith("holds") else ""
        settings = len({cell.setting for cell in self.by_claim[claim.id]})
        return ran + counts + f"; over all {settings} rows" * (settings > 1)

    @property
    def coverage(self) -> str:
        """A sentence on how many of the models each claim was really tested on."""
        ran = sorted(self.models_run(claim) for claims in self.papers.values() for claim in claims) or [0]
        if ran[0] == ran[-1]:
            return f"Each claim ran on {counted(ran[0], 'model')}."
        return f"A claim ran on {ran[0]} to {ran[-1]} models; the median is {median_low(ran)}."

    def name(self, cell: Cell) -> str:
        """The model of a cell, or the models that it spans."""
        if cell.models is not None:
            return f"across {cell.family}"
        name = next(column.name for column in self.columns if column.model == cell.model)
        return f"{name} (planted)" if cell.planted and "planted" not in name else name

    def lacking(self, claim: Claim) -> str:
        """A sentence on the models that a claim still needs, if it needs any."""
        if claim.needs:
            return f"Not run on {', '.join(model.rpartition('/')[2] for model in claim.needs)}."
        if claim.outcome != "untested" or claim.not_run:
            return f"Not run. Add {claim.not_run}" if claim.not_run else ""
        declined = any(cell.verdict is Verdict.NOT_APPLICABLE and not cell.planted for cell in self.by_claim[claim.id])
        return "It needs a pretrained model that can do its task." if declined else "No pretrained model was tested."

    def placed(self, row: Row | None) -> list[tuple[Cell | None, int, int]]:
        """A row from left to right: each cell or gap, its first column, and how many columns it covers."""

        def over(column: Column) -> Cell | None:
            if row is None:
                return None
            spanning = (
                cell
                for cell in row.spanning
                if cell.family in (column.family, ALL_FAMILIES)
                and column.model in {*(cell.models or ()), *cell.missing}
            )
            return row.cells.get(column.model) or next(
                (cell for cell in spanning if cell.planted == column.planted), None
            )

        cells = list(map(over, self.columns))
        runs = (list(run) for _, run in groupby(range(len(cells)), lambda index: id(cells[index])))
        return [(cells[run[0]], run[0], len(run)) for run in runs]

    def holm(self, claim: Claim) -> dict[tuple[Key, int], float]:
        """Adjusted p by cell and assertion. Each assertion is adjusted over the pretrained cells that reached it."""
        adjusted: dict[tuple[Key, int], float] = {}
        cells = [cell for cell in self.by_claim[claim.id] if not cell.planted]
        for index in range(max((len(cell.evidence) for cell in cells), default=0)):
            raw = {
                cell.key: judged.p_value
                for cell in cells
                for judged in cell.evidence[index : index + 1]
                if not judged.exact
            }
            known = {(key, index): p for key, p in raw.items() if p is not None}
            adjusted |= dict(zip(known, holm(list(known.values())), strict=True))
        return adjusted


def _columns(cells: list[Cell]) -> list[Column]:
    # A model that loaded knows its family better than one that did not.
    models = {cell.model: cell for cell in sorted(cells, key=lambda cell: "weights" in cell.setup)}
    named = sorted(models.values(), key=lambda cell: natural_order(cell.model))
    # Families with few claims come last.
    counts = Counter(cell.model for cell in cells)
    most = {cell.family: counts[cell.model] for cell in sorted(named, key=lambda cell: counts[cell.model])}
    few = {family: 2 * count < max(counts.values()) for family, count in most.items()}
    ordered = sorted(by_size(named), key=lambda cell: (cell.planted, few[cell.family], cell.family))
    short = Counter(model.rpartition("/")[2] for model in models)
    return [
        Column(cell.model, name if short[name] == 1 else cell.model, cell.family, cell.planted)
        for cell in ordered
        for name in [cell.model.rpartition("/")[2]]
    ]


def paper_of(claim: Claim) -> str:
    """A source that is only text may end in a section, which is left out."""
    if claim.paper:
        return claim.paper.title
    return re.split(r", (?:sections?|Tables?|Figures?|future work)\b", claim.source or "No source")[0]


def anchor(item: Claim | Cell | str) -> str:
    """An id that depends only on what it names, so that a link to it survives a rebuild."""
    kind, *parts = (
        ("claim", item.id)
        if isinstance(item, Claim)
        else ("cell", *(item.key if item.stage == "confirmed" else item.key[:3]))
        if isinstance(item, Cell)
        else ("paper", item)
    )
    slug = "-".join(re.findall("[A-Za-z0-9_]+", " ".join(part.rpartition("/")[2] for part in parts)))[:70]
    return f"{kind}-{slug}" + ("" if [slug] == parts else f"-{digest(parts, 6)}")
