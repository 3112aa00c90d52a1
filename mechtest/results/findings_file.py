"""findings.json: recorded cells, seals and used units. A confirmation's verdict is never lost."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mechtest.core import MechtestError
from mechtest.core.fresh import unpacked
from mechtest.core.recording import digest
from mechtest.results.cells import Cell, Judged, Key
from mechtest.results.findings import compare, recordable, state
from mechtest.results.seals import Seal, Use, seen_before
from mechtest.results.storage import SCHEMA_VERSION, decode, locked, parse, read_bytes, write_text


@dataclass
class Findings:
    cells: dict[Key, Cell] = field(default_factory=dict)
    #: By claim.
    seals: dict[str, Seal] = field(default_factory=dict)
    #: For each claim, in the order in which they were recorded.
    uses: list[Use] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)

    def of_stage(self, stage: str) -> dict[Key, Cell]:
        return {key: cell for key, cell in self.cells.items() if key[3] == stage}

    def seen(self, claim: str, model: str | None, seal: str = "") -> frozenset[str]:
        """The units that a claim has used on a model, or with None on any, before a seal's confirmation."""
        uses = (use for use in self.uses if use.claim == claim and model in (None, use.model))
        return seen_before(uses, self.units, seal)

    def update(self, cells: Iterable[Cell], drifts: dict[str, float | None], dropped: Iterable[Key] = ()) -> None:
        """Merge a run in. A cell that has not changed keeps its numbers, so float noise never shows in a diff."""
        for key in self.cells.keys() & set(dropped):
            self._remove(key)
        for cell in (cell for cell in cells if recordable(cell) and not cell.baseline):
            # The seal of another package's claim may be in that package's own file.
            seal = self.seals.get(cell.claim)
            if cell.seal and seal and cell.seal != seal.id:
                raise MechtestError(f"{cell.claim} has been sealed again since it ran. Nothing was recorded.")
            old = self.cells.get(cell.key)
            if old and old.seal and old.verdict != cell.verdict:
                (seal.amendments if seal else []).append(f"It was confirmed again. {_outcomes([old])}")
                self._remove(cell.key)
            same = old and not compare(cell, old, drifts.get(cell.claim)) and old.setup == cell.setup
            if not (old and same and old.file == cell.file and bool(old.units_needed) == bool(cell.units_needed)):
                self.cells[cell.key] = cell
        kept = {key[0] for key in self.cells} | self.seals.keys()
        self.uses = [use for use in self.uses if use.claim in kept]

    def spend(self, cells: Iterable[Cell]) -> None:
        """Remember the units of cells and measurements, unless they add nothing."""
        for cell in filter(recordable, cells):
            if cell.units is None:
                continue
            use = Use(cell.claim, cell.model, digest(cell.units), cell.seal)
            first = not any(replace(other, units=use.units) == use for other in self.uses)
            if first or not unpacked(cell.units) <= self.seen(cell.claim, cell.model):
                self.uses.append(use)
                self.units[use.units] = cell.units

    def register(self, claim: str, seal: Seal) -> list[str] | None:
        """Seal a claim. Gives what has changed since its earlier seal, or None if it had none."""
        if (earlier := self.seals.get(claim)) is None:
            self.seals[claim] = seal.following(None)
            return None
        if changes := earlier.changes(seal, new_files=True):
            confirmed = [cell for cell in self.of_stage("confirmed").values() if cell.claim == claim]
            amendment = f"It was sealed again, after {'; '.join(changes)}. {_outcomes(confirmed)}"
            self.seals[claim] = seal.following(earlier, amendment)
            for cell in confirmed:
                self._remove(cell.key)
        return changes

    def _remove(self, key: Key) -> None:
        """A confirmation only steps back."""
        if (cell := self.cells.pop(key)).stage == "confirmed":
            count = max((other.superseded for other in self.cells.values() if other.key[:3] == key[:3]), default=0)
            earlier = replace(cell, superseded=count + 1)
            self.cells[earlier.key] = earlier


def _outcomes(confirmed: list[Cell]) -> str:
    listed = "; ".join(f"{state(cell)} on {cell.model}{cell.setting and ', '}{cell.setting}" for cell in confirmed)
    return f"Its earlier confirmation was {listed}." if listed else "No confirmation had been recorded."


@dataclass
class _File:
    cells: list[Cell]
    seals: dict[str, Seal] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)


def parse_findings(content: bytes | None, path: Path, *, results_too: bool = False) -> Findings:
    if content is None:
        return Findings()
    data = parse(content, path)
    if "claims" in data and not results_too:
        raise MechtestError(f"{path} holds results, not findings. Give --mech-findings a file of its own.")
    file = decode(_File, data, path)
    findings = Findings({}, file.seals, file.uses, file.units)
    for cell in file.cells:
        if findings.cells.setdefault(cell.key, cell) is not cell:
            raise MechtestError(f"{path} lists {cell.title} twice, as after a merge. Remove one of the two.")
    if lost := next((use for use in file.uses if use.units not in file.units), None):
        raise MechtestError(f"{path} is damaged: the units of {lost.claim} are gone. Restore it from version control.")
    return findings


def read_findings(path: Path) -> Findings:
    return parse_findings(read_bytes(path) if path.exists() else None, path)


@contextmanager
def editing(path: Path) -> Iterator[Findings]:
    """The file as it is now, which is then replaced whole or not at all. Other jobs may be recording too."""
    with locked(path):
        yield (findings := read_findings(path))
        write_findings(path, findings)


def write_findings(path: Path, findings: Findings) -> None:
    uses = sorted(findings.uses, key=lambda use: use.claim)
    data = {"schema_version": SCHEMA_VERSION, "cells": [_stored(findings.cells[key]) for key in sorted(findings.cells)]}
    more = {"seals": dict(sorted(findings.seals.items())), "uses": uses}
    more["units"] = {name: findings.units[name] for name in sorted({use.units for use in uses})}
    data |= {key: value for key, value in more.items() if value}
    write_text(path, json.dumps(data, indent=1, ensure_ascii=False, allow_nan=False, default=vars) + "\n")


def _stored(cell: Cell) -> dict[str, Any]:
    stored = {key: getattr(cell, key) for key in ("claim", "params", "model", "family", "file", "verdict", "stage")}
    stored |= {key: value for key in _IF_SET if (value := getattr(cell, key))}
    stored["evidence"] = list(map(_stored_evidence, cell.evidence))
    if cell.models is not None:
        stored["models"] = cell.models
    return stored | {"statistics": cell.statistics, "setup": dict(sorted(cell.setup.items()))}


_IF_SET = ("seal", "superseded", "units_needed", "units_available")


def _stored_evidence(judged: Judged) -> dict[str, Any]:
    keys = ["value", "low", "high", "n", "name", "relation", "threshold", "verdict"]
    keys += ["published", "null", "size"] * bool(judged.size) + ["quantity", "sites"] * bool(judged.quantity)
    return {key: float(f"{value:.7g}") if isinstance(value := getattr(judged, key), float) else value for key in keys}
