"""What the page opens with: sentences that are made from the cells, and each published effect beside ours."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mechtest.core import Verdict
from mechtest.report.layout import Matrix
from mechtest.report.papers import KINDS, MATCHED, MISSED, OTHER_SIZE, SIGN_ONLY, Answer
from mechtest.report.words import counted, ratio, word
from mechtest.results.cells import TESTED, Cell, Claim, Judged

MOST_NAMED = 7
#: The axis of ratios runs from 0 to this.
LARGEST_RATIO = 2


class Sentence(NamedTuple):
    """A finding in bold, what qualifies it, and the papers or claims that it is about."""

    finding: str
    detail: str = ""
    about: Sequence[Answer | Claim] = ()


class Ratio(NamedTuple):
    paper: Answer
    claim: Claim
    cell: Cell
    ours: Judged
    share: Judged


def ratios(papers: Sequence[Answer]) -> list[Ratio]:
    """Of each headline that was held against a published figure, on its paper's own models."""
    return [
        Ratio(paper, claim, cell, judged, share)
        for paper in sorted(papers, key=lambda paper: list(KINDS).index(paper.kind))
        for claim in paper.headlines
        for cell in paper.own
        for judged in cell.evidence
        if cell.claim == claim.id and not cell.excepted and (share := ratio(judged))
    ]


def across(share: float) -> float:
    """A ratio's place on its axis, from 0 to 100."""
    return round(4 + 92 * min(max(share / LARGEST_RATIO, -0.04), 1.04), 1)


def sentences(matrix: Matrix, papers: Sequence[Answer]) -> list[Sentence]:
    return [*_of_papers([paper for paper in papers if paper.is_published]), *_of_claims(matrix), *_of_trust(matrix)]


def _of_papers(papers: list[Answer]) -> Iterator[Sentence]:
    def among(*kinds: str) -> list[Answer]:
        return [paper for paper in papers if paper.kind in kinds]

    if not any(paper.headlines for paper in papers):
        return
    matched, signs, unsure, untested = map(among, (MATCHED, SIGN_ONLY, "undecided", "untested"))
    if held := matched + signs:
        confirmed = sum(all(claim.stage == "confirmed" for claim in paper.headlines) for paper in held)
        yield Sentence(
            f"{len(held)} of {counted(len(papers), 'paper')} {_are(held)} reproduced:",
            " the main finding cleared its bar on those of the paper's own models that we ran "
            f"({confirmed} confirmed, {len(held) - confirmed} exploratory). For {len(signs)}, that bar is only a sign, "
            "a threshold or part of the published effect. The published figure itself is matched for "
            f"{len(matched)}{':' if matched else '.'}",
            matched,
        )
    if missed := among(OTHER_SIZE, MISSED):
        detail = " on at least one of their own models. Their rows say whose bar it was, and how our test differs:"
        yield Sentence(f"{len(missed)} {_are(missed)} not reproduced,", detail, missed)
    if unsure:
        yield Sentence(f"{len(unsure)} {_are(unsure)} undecided:", "", unsure)
    if untested:
        detail = " on their own models, which says nothing for or against them."
        yield Sentence(f"{len(untested)} {_are(untested)} untested", detail)


def _are(things: Sequence[object]) -> str:
    return "is" if len(things) == 1 else "are"


def _of_claims(matrix: Matrix) -> Iterator[Sentence]:
    """Where there are headlines, only those are named."""
    claims = [claim for claim in matrix.claims if claim.headline] or matrix.claims
    noun = "main finding" if any(claim.headline for claim in claims) else "claim"
    families = {claim.id: len({cell.family for cell in matrix.tested(claim)}) for claim in claims}
    for outcome, one, many, detail in (
        ("pass", "holds", "hold", " on every tested model, in two or more families:"),
        ("holds", "holds", "hold", " wherever tested, but in one family or one pooled test only:"),
        ("fail", "is", "are", " not universal, being refuted on at least one model:"),
        ("undecided", "is", "are", " inconclusive somewhere, and refuted nowhere:"),
    ):
        found = sorted((claim for claim in claims if claim.outcome == outcome), key=lambda claim: -families[claim.id])
        if found and (noun == "claim" or outcome in ("pass", "fail")):
            first, _, rest = detail.partition(",")
            finding = f"{counted(len(found), noun)} {one if len(found) == 1 else many}{first}"
            named = found if len(found) <= MOST_NAMED or noun == "claim" else []
            yield Sentence(finding, f",{rest}" if named else f",{rest[:-1]}.", named)


def _of_trust(matrix: Matrix) -> Iterator[Sentence]:
    cells = [
        cell for claim in matrix.claims for cell in matrix.both_stages(claim) if not (cell.planted or cell.baseline)
    ]
    again, lost = reconfirmed(cells)
    if again:
        ways = ", ".join(f"{count} {verdict}" for verdict, count in lost.most_common())
        finding = f"{again - lost.total()} of {again} supported results held again"
        yield Sentence(
            finding, " on fresh prompts, after the claim had been sealed." + f" The others: {ways}." * bool(lost)
        )
    elif cells and all(cell.stage == "exploratory" for cell in cells):
        yield Sentence("Nothing is confirmed yet.", " Every result is exploratory, so its prompts may have shaped it.")
    if greens := [
        cell for claim in matrix.claims for cell in matrix.tested(claim) if cell.verdict is Verdict.SUPPORTED
    ]:
        flagged = sum(bool(cell.flags) for cell in greens)
        tried = sum(any(verdict in TESTED for verdict in cell.controls.values()) for cell in greens)
        yield Sentence(
            f"{tried} of {counted(len(greens), 'supported result')} faced a wrong version,",
            " such as random heads or an untrained model."
            + f" {flagged} also held there (†), and may say little." * bool(flagged),
        )
    claims = [claim for of_paper in matrix.papers.values() for claim in of_paper]
    if amended := [claim for claim in claims if claim.amendments]:
        finding = f"{len(amended)} of {counted(len(claims), 'claim')} changed after a result had been seen"
        yield Sentence(finding, " (✎). Each says how.")


def reconfirmed(cells: Sequence[Cell]) -> tuple[int, Counter[str]]:
    """How many supported exploratory cells have a confirmation, and how those came out that did not hold."""
    greens = {cell.key[:3] for cell in cells if cell.stage == "exploratory" and cell.verdict is Verdict.SUPPORTED}
    again = [cell for cell in cells if cell.stage == "confirmed" and cell.key[:3] in greens]
    return len(again), Counter(word(cell.verdict) for cell in again if cell.verdict is not Verdict.SUPPORTED)
