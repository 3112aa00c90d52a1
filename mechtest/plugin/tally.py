"""A line for each model as it finishes."""

from collections import Counter, defaultdict
from typing import get_args

import pytest

from mechtest.core import Verdict
from mechtest.plugin.ledger import Ledger
from mechtest.plugin.marker import CASE
from mechtest.results.cells import Status


class Tally:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.waiting: dict[str, set[str]] = defaultdict(set)
        self.seconds: dict[str, float] = defaultdict(float)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if (case := item.stash.get(CASE, None)) and case.spec:
                self.waiting[case.spec.name].add(item.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        terminal, case = (
            self.ledger.config.pluginmanager.get_plugin("terminalreporter"),
            self.ledger.cases.get(report.nodeid),
        )
        if not (terminal and case and case.spec) or report.nodeid not in self.waiting[name := case.spec.name]:
            return
        self.seconds[name] += report.duration
        self.waiting[name] -= {report.nodeid} if report.when == "teardown" else set()
        cells = (cell for cell in self.ledger.cells.values() if cell.model == name and not self.waiting[name])
        counts = Counter(cell.baseline.status if cell.baseline else cell.verdict for cell in cells)
        if counts:
            from mechtest.core import printable
            from mechtest.report.words import word

            verdicts = ", ".join(f"{counts[key]} {word(key)}" for key in (*Verdict, *get_args(Status)) if counts[key])
            terminal.write(f"\n{printable(name)}: {verdicts} ({self.seconds[name]:.0f} s)\n", flush=True)
