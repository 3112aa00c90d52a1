"""Words for how far a verdict can be trusted: its stage, its wrong versions, and what a confirmation needs."""

from collections import Counter
from collections.abc import Iterable

from mechtest.core import Verdict
from mechtest.report import words
from mechtest.results.cells import TESTED, Cell

WAYS = {"untrained": "without training", "sites": "on random sites", "labels": "with shuffled labels"}
#: What else may become of a wrong version. None is one that never ran.
FATES = {
    Verdict.REFUTED: "failed as it should",
    Verdict.INCONCLUSIVE: "was inconclusive",
    Verdict.NOT_APPLICABLE: "could not be judged",
    None: "not run",
}
STAGES = {
    "exploratory": "the claim may have been shaped by these prompts",
    "confirmed": "the claim was sealed first, and then judged on fresh prompts",
}


def stage(cell: Cell) -> str:
    if cell.baseline:
        return f"{cell.baseline.status} beside its baseline"
    return words.stage(cell.stage, cell.verdict is Verdict.SUPPORTED)


def way(key: str) -> str:
    return WAYS.get(key, f"with {key}")


def flag(key: str) -> str:
    return f"also holds {way(key)}" + ", where it must fail" * (key not in WAYS)


def flags(cells: Iterable[Cell]) -> str:
    return "; ".join(dict.fromkeys(flag(key) for cell in cells for key in cell.flags))


def fates(cell: Cell) -> dict[str, str]:
    """Each wrong version of a supported cell, and what became of it. Older files know only of the twin."""
    if cell.verdict is not Verdict.SUPPORTED or cell.baseline:
        return {}
    keys = {**cell.wrong_versions, **cell.controls} or ["untrained"]
    return {
        key: "passed" if key in cell.flags else FATES.get(cell.controls.get(key), FATES[Verdict.NOT_APPLICABLE])
        for key in keys
    }


def controls(cell: Cell) -> str:
    """As in "also holds on random sites; control failed as it should: untrained; control not run: labels"."""
    by_fate = {fate: [key for key, its in fates(cell).items() if its == fate] for fate in FATES.values()}
    others = (f"control {fate}: {', '.join(keys)}" for fate, keys in by_fate.items() if keys)
    return "; ".join(filter(None, (flags([cell]), *others)))


def tally(cells: Iterable[Cell]) -> str:
    counts = Counter(fate for cell in cells for fate in fates(cell).values())
    listed = ", ".join(f"{counts[fate]} {fate}" for fate in ("passed", *FATES.values()) if counts[fate])
    return listed.replace("as it should", "as they should").replace("was inconclusive", "inconclusive")


def stages(cells: Iterable[Cell]) -> str:
    """A sentence on some cells."""
    tested = [cell for cell in cells if cell.verdict in TESTED]
    counts = Counter(cell.stage for cell in tested)
    if len(counts) == 1:
        holds = all(cell.verdict is Verdict.SUPPORTED for cell in tested)
        return f"Stage: {words.stage(min(counts), holds)} ({STAGES[min(counts)]})."
    return (
        f"Stages: {counts['confirmed']} from confirmation runs, {counts['exploratory']} exploratory." if counts else ""
    )


def too_few(cell: Cell) -> bool:
    return (cell.units_needed or 0) > (cell.units_available or 0)


def sizing(cell: Cell) -> str:
    if not cell.units_needed:
        return ""
    needs = f"A confirmation needs about {cell.units_needed:,} units for 80% power"
    if too_few(cell):
        return f"Warning: too few units. {needs}, and it had {cell.units_available:,} when it was explored."
    return f"{needs}, and it has {cell.units_available:,}."
