"""From a claim's cells to whether it is universal, and to whether its paper's own result is reproduced."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mechtest.core import Verdict
from mechtest.results.cells import ALL_FAMILIES, NO_MODEL, TESTED, Cell, Claim, Results

#: Each outcome of a claim, and what it means.
OUTCOMES = {
    "pass": "supported on every tested model, in two or more families",
    "holds": "supported wherever it was tested, in one family or in one pooled cell",
    "fail": "not universal: refuted on at least one model",
    "undecided": "refuted nowhere, and inconclusive somewhere",
    "untested": "tested on no pretrained model",
}

#: What came out on the models that a claim's paper studied, in words.
REPRODUCTIONS = {
    "reproduced": "reproduced",
    "not_reproduced": "not reproduced",
    "undecided": "undecided",
    "untested": "untested",
}

#: What a claim's cells in scope showed, from the strongest reproduction to the weakest, and then the ways to miss.
SHOWN = {
    "matched": "its figure is matched",
    "part": "part of its figure is shown, with no upper bound",
    "threshold": "a threshold is cleared, and no figure is matched",
    "sign": "only a sign is shown",
    "larger": "the effect is there, and larger than published",
    "smaller": "the effect is smaller than published",
    "absent": "the effect is absent",
    "reversed": "the effect is reversed",
}


def universality(cells: Sequence[Cell]) -> tuple[str, str]:
    """The kind, and its denominator, as in "3 of 3 families; 2 not applicable". Planted models never count."""
    real = [cell for cell in cells if not cell.planted]
    families: dict[str, set[Verdict]] = defaultdict(set)
    for cell in real:
        if cell.verdict in TESTED:
            families[cell.family].add(cell.verdict)
    holding = sum(verdicts == {Verdict.SUPPORTED} for verdicts in families.values())
    failing = sum(verdicts == {Verdict.REFUTED} for verdicts in families.values())
    if any(Verdict.REFUTED in verdicts for verdicts in families.values()):
        kind = "family_specific" if holding and failing and holding + failing == len(families) else "not_universal"
    else:
        kind = "universal" if holding == len(families) >= 2 else "undecided"

    if ALL_FAMILIES in families:
        tested = f"pooled over {max(len(cell.models or ()) for cell in real)} models"
    elif not families:
        tested = "none tested"
    elif NO_MODEL in families:
        tested = NO_MODEL
    else:
        tested = f"{holding} of {len(families)} {'family' if len(families) == 1 else 'families'}"
    counts = Counter(cell.verdict for cell in real if cell.verdict not in TESTED)
    untested = ", ".join(f"{counts[verdict]} {verdict.replace('_', ' ')}" for verdict in Verdict if counts[verdict])
    return kind, f"{tested}; {untested}" if untested else tested


def outcome(cells: Sequence[Cell]) -> str:
    tested = [cell for cell in cells if cell.verdict in TESTED and not cell.planted]
    verdicts = {cell.verdict for cell in tested}
    if verdicts == {Verdict.SUPPORTED}:
        return "pass" if len({cell.family for cell in tested}) > 1 else "holds"
    return "fail" if Verdict.REFUTED in verdicts else "undecided" if verdicts else "untested"


def in_scope(cell: Cell, scope: Sequence[str]) -> bool:
    """A checkpoint from the middle of training is not the model that a paper studied, unless the scope names it."""
    return not cell.planted and all(model in scope for model in cell.models or [cell.model])


def reproduction(cells: Sequence[Cell], *, unsound: bool) -> str:
    """On a model that its paper excepts, the claim must fail. One whose `must_fail` passes is `unsound`."""
    turned = {Verdict.SUPPORTED: Verdict.REFUTED, Verdict.REFUTED: Verdict.SUPPORTED}
    counted = [
        replace(cell, verdict=turned[cell.verdict]) if cell.excepted else cell
        for cell in cells
        if cell.in_scope and (cell.verdict in turned or not cell.excepted)
    ]
    if (standing := outcome(counted)) in ("pass", "holds"):
        return "undecided" if unsound else "reproduced"
    return "not_reproduced" if standing == "fail" else standing


def shown(claim: Claim, cells: Sequence[Cell]) -> str:
    """What a reproduction rests on, at its weakest; or how the effect stands beside a figure that it misses."""
    in_scope = [cell for cell in cells if cell.in_scope and not cell.excepted and cell.verdict in TESTED]
    if claim.reproduction == "reproduced" and in_scope:
        return max((_basis(claim, cell) for cell in in_scope), key=list(SHOWN).index)
    missed = (cell.headline for cell in in_scope if cell.verdict is not Verdict.SUPPORTED)
    sizes = {judged.size if judged else None for judged in missed}
    return str(*sizes) if len(sizes) == 1 and sizes <= SHOWN.keys() else ""


def _basis(claim: Claim, cell: Cell) -> str:
    held = [judged for judged in cell.evidence if judged.published is not None and judged.threshold != [judged.null]]
    if held:
        return "matched" if all(judged.is_match for judged in held) else "part"
    beyond_chance = any(judged.threshold != [judged.no_effect] for judged in cell.evidence)
    return "threshold" if claim.threshold_from != "sign" and (beyond_chance or not cell.evidence) else "sign"


def standing_cells(cells: Sequence[Cell]) -> list[Cell]:
    """Where both stages of a cell are there, the confirmation counts, unless it has no verdict."""
    ranked = sorted(cells, key=lambda cell: (cell.verdict in TESTED, cell.stage == "confirmed"))
    best = {cell.key[:3]: cell for cell in ranked}
    return [cell for cell in cells if best[cell.key[:3]] is cell]


def cells_by_claim(results: Results) -> dict[str, list[Cell]]:
    grouped: dict[str, list[Cell]] = {claim.id: [] for claim in results.claims}
    for cell in standing_cells(results.cells):
        grouped[cell.claim].append(cell)
    return grouped


def conclude(results: Results) -> Results:
    """Set each claim's outcome, and put cells in an order that does not depend on how they ran."""
    place = {claim.id: index for index, claim in enumerate(results.claims)}
    for cells in (results.cells, results.measurements):
        cells.sort(key=lambda cell: (place[cell.claim], cell.key))
    for cell in results.cells:
        claim = results.claims[place[cell.claim]]
        cell.in_scope, cell.excepted = in_scope(cell, claim.scope), in_scope(cell, claim.exceptions)
    grouped, unsound = cells_by_claim(results), {cell.claim for cell in results.cells if cell.should_have_failed}
    grouped = {claim: [cell for cell in cells if not cell.baseline] for claim, cells in grouped.items()}
    for claim in results.claims:
        claim.universality, denominator = universality(grouped[claim.id])
        claim.outcome = outcome(grouped[claim.id])
        claim.summary = f"{claim.outcome.upper()}, {denominator}"
        claim.reproduction = reproduction(grouped[claim.id], unsound=claim.id in unsound)
        claim.shown = shown(claim, grouped[claim.id])
        tested = [cell for cell in grouped[claim.id] if cell.verdict in TESTED]
        stages = {cell.stage for cell in [cell for cell in tested if cell.in_scope] or tested}
        claim.stage = "confirmed" if stages == {"confirmed"} else "exploratory"
        judged = (cell for cell in grouped[claim.id] if cell.verdict not in (Verdict.UNAVAILABLE, Verdict.ERROR))
        ran = {
            name
            for cell in judged
            for model in cell.models or [cell.model]
            for name in (model, model.partition("@")[0])
        }
        claim.needs = [model for model in claim.models if model not in ran]
        if grouped[claim.id]:
            claim.not_run = None
    return results


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjustment, for reading a claim as "holds somewhere". It never changes a verdict."""
    adjusted, running = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = running = min(1.0, max(running, (len(p_values) - rank) * p_values[index]))
    return adjusted
