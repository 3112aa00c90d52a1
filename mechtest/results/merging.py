"""Several results files as one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mechtest.core import MechtestError
from mechtest.results.cells import Cell, Claim, Key, Results
from mechtest.results.findings import compare, recordable, setup_changes
from mechtest.results.storage import read_results
from mechtest.results.universality import conclude


def merge(paths: Sequence[Path]) -> Results:
    """Refuses files that could not have come from one run. A cell with a verdict replaces one without."""
    merged = Results([], [])
    claims: dict[str, Claim] = {}
    cells: dict[Key, Cell] = {}
    measurements: dict[Key, Cell] = {}
    seen: dict[str, tuple[Any, Path]] = {}

    def agree(what: str, value: Any, path: Path) -> None:
        first, origin = seen.setdefault(what, (value, path))
        if value != first and origin != path:
            raise MechtestError(
                f"Cannot merge: the set-ups conflict. {what} is {first!r:.200} in {origin} but {value!r:.200} in "
                f"{path}. Run one again with the other's set-up, or report them apart."
            )

    for path in paths:
        results = read_results(path)
        merged.partial |= results.partial
        merged.attachments |= results.attachments
        merged.prompts |= results.prompts
        merged.changes += [change for change in results.changes if change not in merged.changes]
        merged.updates += [change for change in results.updates if change not in merged.updates]
        for claim in results.claims:
            agree(f"The statement of {claim.id}", claim.statement, path)
            agree(f"The code of {claim.id}", claim.code, path)
            first = claims.setdefault(claim.id, claim)
            first.amendments = list(dict.fromkeys([*first.amendments, *claim.amendments]))
        for into, source in ((cells, results.cells), (measurements, results.measurements)):
            for cell in source:
                for key in cell.setup.keys() & {"alpha", "versions", "" if cell.seal else "seed"}:
                    agree(f"The {key}", cell.setup[key], path)
                for key in cell.setup.keys() & {"weights", "dtype"} if cell.models is None else ():
                    agree(f"The {key} of {cell.model}", cell.setup[key], path)
                if cell.seal:
                    agree(f"The seal of {cell.claim}", cell.seal, path)
                agree(f"The baseline of {cell.title}", cell.baseline and cell.baseline.model, path)
                old = into.setdefault(cell.key, cell)
                if not recordable(old):
                    into[cell.key] = cell
                elif recordable(cell) and (conflict := compare(cell, old) or _conflicts(old, cell)):
                    raise MechtestError(
                        f"Cannot merge: {path} conflicts with an earlier file on {cell.title} ({conflict}). "
                        "Leave the older one out."
                    )
    merged.claims, merged.cells, merged.measurements = ([*claims.values()], [*cells.values()], [*measurements.values()])
    return conclude(merged)


def _conflicts(old: Cell, new: Cell) -> str:
    return "; ".join(change for change in setup_changes(old, new) if not change.startswith("device"))
