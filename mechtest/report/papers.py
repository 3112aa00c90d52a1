"""Each paper's answers: whether it is reproduced, its figure beside ours, and how far it extends."""

from collections import Counter
from dataclasses import dataclass, replace

from mechtest.core import Verdict
from mechtest.report.layout import Matrix
from mechtest.report.words import bar, counted, quantity, reproduction, verdict_counts
from mechtest.results.cells import Cell, Claim, Judged
from mechtest.results.universality import REPRODUCTIONS, SHOWN

_STANDINGS = ("reproduced", "untested", "undecided", "not_reproduced")
#: What papers are counted by.
MATCHED, SIGN_ONLY = "reproduced (matched)", "reproduced (sign only)"
OTHER_SIZE, MISSED = "not reproduced (other size)", "not reproduced (bar missed)"
KINDS = {
    MATCHED: "A published figure is matched",
    SIGN_ONLY: "A sign, a threshold or part of a figure is shown",
    OTHER_SIZE: "The effect is there, and is smaller or larger than the published one",
    MISSED: "It is refuted in another way, on a model that the paper studied",
    "undecided": "It is inconclusive there, or it also passes in a wrong version",
    "untested": "It has not run on any model that the paper studied",
}


@dataclass(frozen=True)
class Answer:
    title: str
    claims: list[Claim]
    #: The tested cells on its own models, and on others.
    own: list[Cell]
    others: list[Cell]
    #: The claim whose published figure stands for the paper, and our cell that is nearest to it.
    lead: Claim | None
    cell: Cell | None

    @property
    def headlines(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.headline]

    @property
    def is_published(self) -> bool:
        return any(claim.scope or (claim.paper and claim.paper.link) for claim in self.claims)

    @property
    def byline(self) -> str:
        return (self.claims[0].paper and self.claims[0].paper.byline) or self.title

    @property
    def amendments(self) -> list[str]:
        """Of the claims that give it its standing."""
        return list(dict.fromkeys(text for claim in self.headlines or self.claims for text in claim.amendments))

    @property
    def bar(self) -> str:
        return bar(self.claim, [self.ours]) if self.claim and self.ours else ""

    @property
    def claim(self) -> Claim | None:
        """That of `cell`."""
        return next((claim for claim in self.claims if self.cell and claim.id == self.cell.claim), None)

    @property
    def own_extent(self) -> str:
        """How that claim came out on all of the paper's models, where `cell` is only one of several."""
        cells = [cell for cell in self.own if self.cell and cell.claim == self.cell.claim]
        return _extent(cells, "model") if cells[1:] else ""

    @property
    def weakest(self) -> Claim | None:
        """A paper stands as its weakest headline does. Its other claims do not count."""
        return max(
            self.headlines,
            key=lambda claim: (_STANDINGS.index(claim.reproduction), ["", *SHOWN].index(claim.shown)),
            default=None,
        )

    @property
    def standing(self) -> str:
        if self.weakest is None:
            return "no headline is named"
        stage = max(claim.stage for claim in self.headlines if claim.reproduction == self.weakest.reproduction)
        return reproduction(replace(self.weakest, stage=stage))

    @property
    def kind(self) -> str:
        """One of `KINDS`."""
        result, shown = (self.weakest.reproduction, self.weakest.shown) if self.weakest else ("untested", "")
        if result == "reproduced":
            return MATCHED if shown == "matched" else SIGN_ONLY
        if result == "not_reproduced":
            return OTHER_SIZE if shown in ("smaller", "larger") else MISSED
        return result

    @property
    def on_its_models(self) -> str:
        counts = Counter(claim.reproduction for claim in self.claims if claim.scope)
        return ", ".join(f"{counts[key]} {words}" for key, words in REPRODUCTIONS.items() if counts[key])

    @property
    def ours(self) -> Judged | None:
        if self.cell is None:
            return None
        held = [judged for judged in self.cell.evidence if judged.published is not None]
        return next(iter(held), self.cell.headline)

    @property
    def how(self) -> str:
        """What our figure is. It may measure something else than the paper's, unless it was held against that."""
        if self.ours is None:
            return ""
        apart = self.lead and self.lead.threshold_from != "paper" and self.ours.published is None
        return quantity(self.ours.name) + ", which was not judged against that figure" * bool(apart)

    @property
    def extent(self) -> str:
        return _extent(self.others, "other model" if self.on_its_models else "model") if self.others else ""

    def share(self, verdict: Verdict) -> int:
        return sum(cell.verdict is verdict for cell in self.others)


def _extent(cells: list[Cell], noun: str) -> str:
    return f"{verdict_counts(cell.verdict for cell in cells)}, on {counted(models_met(cells), noun)}"


def models_met(cells: list[Cell]) -> int:
    return len({model for cell in cells for model in cell.models or [cell.model]})


def answers(matrix: Matrix) -> list[Answer]:
    """The papers that ran on their own models come first."""
    by_paper = []
    for title, claims in matrix.papers.items():
        tested = {claim.id: matrix.tested(claim) for claim in claims}
        in_scope, others = (
            [c for cells in tested.values() for c in cells if c.in_scope == side] for side in (True, False)
        )
        quoted = {claim.id: claim for claim in claims if claim.published}
        headlines = {claim.id for claim in claims if claim.headline}
        # A figure is set beside ours only on the paper's own models, and best where it was held against that figure.
        cell = min(
            (cell for cell in in_scope if cell.headline and not cell.excepted),
            key=lambda cell: (
                cell.claim not in headlines,
                cell.claim not in quoted,
                # The cell that decides a standing is the weakest.
                cell.verdict is Verdict.SUPPORTED,
                cell.verdict is Verdict.INCONCLUSIVE,
                all(judged.published is None for judged in cell.evidence),
            ),
            default=None,
        )
        lead = quoted.get(cell.claim) if cell else next(iter(quoted.values()), None)
        by_paper.append(Answer(title, claims, in_scope, others, lead, cell))
    return sorted(by_paper, key=lambda answer: (not answer.own, not answer.on_its_models, answer.title.lower()))
