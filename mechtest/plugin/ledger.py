"""A run's settings, its claims, and their cells as they arrive. Under xdist every process has a ledger."""

import glob
import json
import os
import signal
import threading
from collections.abc import Generator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pytest

from mechtest.core import MechtestError, Verdict
from mechtest.core.fresh import packed, unpacked
from mechtest.plugin import packages, provenance
from mechtest.plugin.marker import CASE, Case, Role
from mechtest.plugin.sealing import seal_of
from mechtest.plugin.settings import Settings, usage_errors
from mechtest.results import controls, storage
from mechtest.results.cells import NO_MODEL, TESTED, Cell, Claim, Departure, Key, Rerun, Results
from mechtest.results.findings import compare
from mechtest.results.findings_file import Findings, parse_findings
from mechtest.results.merging import merge
from mechtest.results.seals import Seal
from mechtest.runtime.loading.registry import Registry, Spec


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        self.claims: dict[str, Claim] = {}
        #: Every item of every claim by node id, whether selected or not.
        self.cases: dict[str, Case] = {}
        self.selected: set[str] = set()
        self.cells: dict[Key, Cell] = {}
        #: The same, by the key that their items had before they ran, which their reruns share.
        self.main_cells: dict[Key, Cell] = {}
        self.measurements: dict[Key, Cell] = {}
        #: By claim: the seal that it would get now, and what has changed since the one that it has.
        self.sealed_now: dict[str, Seal] = {}
        self.changed: dict[str, list[str]] = {}
        self.attachments: dict[str, dict[str, Any]] = {}
        self.results: Results | None = None
        self.messages: list[str] = []
        self._by_node: dict[str, Cell] = {}
        self._owners: dict[object, str] = {}
        self.collected_whole: dict[Path, bool] = {}
        self.skipped: dict[Path, str] = {}
        self._commits, self._tracked = cache(provenance.commit_of), cache(provenance.is_tracked)
        self.interrupted = False
        with usage_errors():
            self.settings = Settings(config)
            self.packages = packages.installed() if config.getini("mech_packages") else []
            self.shards = self._read_shards()
            # Resolved now, so that a misspelt model is one error and not one for each file.
            self.matrix: list[Spec] = self.registry.expand(self.settings.models) if self.settings.models else []
            self.baseline = self._baseline()
            self.matrix = list(dict.fromkeys([*filter(None, [self.baseline]), *self.matrix]))
        if self.shards:
            cells = (*self.shards.cells, *self.shards.measurements)
            ran = {cell.model: cell for cell in cells if cell.models is None and cell.model != NO_MODEL}
            listed = {spec.name: spec for spec in self.matrix}
            self.matrix += [
                self.registry.models[name] if cell.planted else Spec(name, cell.family)
                for name, cell in ran.items()
                if name not in listed
            ]

    @cached_property
    def registry(self) -> Registry:
        # Bundled claims have their root in site-packages, but the user's models are listed where they work.
        here, root = self.config.invocation_params.dir, self.config.rootpath
        return Registry(root if self.config.inipath and self.config.getini("mech_command") == "pytest" else here)

    @cached_property
    def findings_bytes(self) -> bytes | None:
        if self.is_worker:
            return vars(self.config)["workerinput"]["mechtest_findings"]
        return storage.read_bytes(self.settings.findings) if self.settings.findings.exists() else None

    @cached_property
    def findings(self) -> Findings:
        """The run's own file comes before what a package has recorded."""
        recorded = parse_findings(self.findings_bytes, self.settings.findings)
        for package in self.packages:
            package.add_findings(recorded, self.settings.findings.parent)
        return recorded

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> pytest.Module | None:
        """pytest names a file outside its root by no folder, so two packages' files could share a name."""
        if not (package := packages.owner_of(module_path, self.packages)):
            return None
        return pytest.Module.from_parent(parent, path=module_path, nodeid=package.name_of(module_path))

    def _read_shards(self) -> Results | None:
        base, paths = self.settings.merge_from, []
        for pattern in self.settings.merge:
            paths += [base / match for match in sorted(glob.glob(pattern, root_dir=base)) or [pattern]]
        shards = merge(paths) if paths else None
        if shards and any(cell.stage != self.settings.stage for cell in (*shards.cells, *shards.measurements)):
            raise MechtestError(
                "Shards are merged one stage at a time: with --mech-confirm if they were run with it, and else "
                "without. `mechtest report` then joins the two stages' reports."
            )
        return shards

    def _baseline(self) -> Spec | None:
        if not (name := self.settings.baseline):
            return None
        if len(named := self.registry.expand([name])) != 1:
            raise MechtestError(f"--mech-baseline takes one model, but {name!r} stands for {len(named)}. Name one.")
        if set(self.matrix) <= set(named) and not self.shards:
            raise MechtestError(f"There is no model to gate against {name}. Name one with --mech-models.")
        return named[0]

    def change_of(self, cell: Cell, drift: float | None) -> Departure | None:
        """How a cell differs from its finding. A gated cell has none, and a gate needs none for its baseline."""
        change = None if cell.baseline else compare(cell, self.findings.cells.get(cell.key), drift)
        excused = self.baselines and (cell.model in self.baselines or cell.verdict is Verdict.SUPPORTED)
        return None if change and change.kind == "new" and excused and not self.settings.update else change

    @cached_property
    def baselines(self) -> set[str]:
        """Of this run, or of the shards that it merges."""
        merged = {cell.baseline.model for cell in self.shards.cells if cell.baseline} if self.shards else set()
        return merged | ({self.baseline.name} if self.baseline else set())

    def collected(self, item: pytest.Function, case: Case, claim: Claim) -> None:
        test = item.nodeid.partition("[")[0]
        if (owner := self._owners.setdefault(claim.id, test)) != test:
            raise MechtestError(f"{owner} and {test} share the claim id {claim.id!r}. Rename one, or give it id=.")
        identity = (case.blank.key, case.target, case.variant.label)
        if (owner := self._owners.setdefault(identity, item.nodeid)) != item.nodeid:
            raise MechtestError(f"{owner} and {item.nodeid} have the same parameters. Remove the repeat.")
        if claim.id not in self.claims:
            claim.code = provenance.source_of(item.function)
            if self.settings.report and not self.is_worker:
                claim.helpers = provenance.helpers_of(item, case.declared, self._tracked)
                claim.commit = self._commits(item.path)
            self.claims[claim.id] = claim
        self.cases[item.nodeid] = case

    def check_seals(self, items: dict[str, Any]) -> None:
        """Given an item of each selected claim."""
        for claim, item in items.items():
            if (seal := self.findings.seals.get(claim)) or self.settings.register:
                packages = seal.packages if seal else ()
                self.sealed_now[claim] = now = seal_of(item, item.stash[CASE].declared, self.settings, packages)
                self.changed[claim] = seal.changes(now) if seal else []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A file that was skipped or failed to import has not shown that its claims are gone."""
        file = Path(os.path.normpath(self.config.rootpath / report.nodeid.partition("::")[0]))
        self.collected_whole[file] = self.collected_whole.get(file, True) and report.passed
        if report.skipped:
            self.skipped[file] = str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr)

    def pytest_collection_finish(self) -> None:
        if self.shards:
            self.attachments |= self.shards.attachments | self.shards.prompts
            self.measurements |= {cell.key: cell for cell in self.shards.measurements}
            self.cells |= {cell.key: cell for cell in self.shards.cells if cell.models is None}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """A cancelled CI job is an interruption too: its finished cells are still written."""
        if self.is_worker or not self.settings.report or threading.current_thread() is not threading.main_thread():
            return (yield)
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, previous)

    def pytest_keyboard_interrupt(self) -> None:
        """`pytest.exit` comes here too, with whichever exit code it chose."""
        self.interrupted = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "mechtest"):
            payload = json.loads(report.mechtest)
            self.attachments |= payload["attachments"]
            self._by_node[report.nodeid] = cell = storage.decode(Cell, payload["cell"], report.nodeid)
            cell.commit = self.claims[cell.claim].commit
            self.add(self.cases[report.nodeid], cell)
        reason, *nodeids = getattr(report, "mechtest_spoiled", [""])
        for cell in filter(None, map(self._by_node.get, nodeids)):
            cell.verdict, cell.reason = Verdict.ERROR, reason

    def add(self, case: Case, cell: Cell) -> None:
        main, run = (
            self.main_cells.get(case.blank.key),
            Rerun(cell.verdict, cell.evidence, cell.reason, case.variant.shown),
        )
        if case.role is Role.MEASURE:
            self.measurements[cell.key] = cell
        elif case.role in (Role.CELL, Role.ACROSS):
            self.cells[cell.key] = self.main_cells[case.blank.key] = cell
        elif main and case.role is Role.OWN_CHOICE:
            main.baseline = replace(cell.baseline, own_choice=run) if cell.baseline else main.baseline
        elif main and case.role is Role.CONTROL:
            controls.add_run(main, case.variant.control, run)
        elif main and main.verdict in TESTED:
            main.alternatives[case.variant.label] = cell.verdict
            main.specifications = [*(other for other in main.specifications if other.setting != run.setting), run]
            main.units = packed(unpacked(f"{main.units or ''}{cell.units or ''}"))


LEDGER = pytest.StashKey[Ledger]()
