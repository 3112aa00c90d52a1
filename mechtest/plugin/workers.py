"""Claims under pytest-xdist: each model stays on one worker, and the controller judges what spans models.

A run with no claims keeps xdist's own scheduler, and `--dist loadfile` or `loadscope` keeps its own groups.
"""

import copy
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from mechtest.plugin.ledger import LEDGER
from mechtest.plugin.marker import CASE, Role
from mechtest.plugin.settings import usage_errors

GROUP = "mechtest "
SESSION = pytest.StashKey[pytest.Session]()
#: Each live worker's number on its machine, which chooses its GPU. One that replaces another takes that one's.
SEATS = pytest.StashKey[dict[Any, int]]()


class ByModel(LoadScopeScheduling):
    groups: dict[str, str | None]

    def __init__(self, config: pytest.Config, log: Any, asked: Callable[[str], str] | None) -> None:
        super().__init__(config, log)
        self.asked = asked

    def add_node_collection(self, node: Any, collection: Sequence[str], group_names: Any = None) -> None:
        self.groups = dict(zip(collection, group_names or (), strict=False))
        super().add_node_collection(node, collection)

    def _split_scope(self, nodeid: str) -> str:
        return self.asked(nodeid) if self.asked else self.groups.get(nodeid) or nodeid

    def remove_node(self, node: Any) -> str | None:
        """xdist would give the item that killed a worker to the next one, and never reach the model's others."""
        units = self.assigned_work[node].values()
        crashed = next((nodeid for unit in units for nodeid, done in unit.items() if not done), None)
        if crashed:
            self.assigned_work[node][self._split_scope(crashed)][crashed] = True
        super().remove_node(node)
        return crashed


class ByModelIfClaims:
    """xdist's own scheduler, until a worker's collection shows that there are claims."""

    def __init__(self, config: pytest.Config, log: Any, default: Any) -> None:
        self._config, self._log, self._chosen = config, log, default

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """xdist says by this name which scheduler it uses."""
        return type(self._chosen)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    def add_node_collection(self, node: Any, collection: Sequence[str], group_names: Any = None) -> None:
        has_claims = any(GROUP in (name or "") for name in group_names or ())
        if (has_claims or self._config.stash[LEDGER].shards) and not isinstance(self._chosen, ByModel):
            asked = self._chosen._split_scope if self._config.getoption("dist") in ("loadfile", "loadscope") else None
            nodes, self._chosen = self._chosen.nodes, ByModel(self._config, self._log, asked)
            for other in nodes:
                self._chosen.add_node(other)
            # The controller needs the claims too: for their statements, and to run those that span models.
            self._config.stash[SESSION].perform_collect()
        self._chosen.add_node_collection(node, collection, group_names)


@pytest.hookimpl(wrapper=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Generator[None, Any, Any]:
    default = yield
    return ByModelIfClaims(config, log, default)


def pytest_configure_node(node: Any) -> None:
    """A worker may be on another machine, so the recorded findings are sent to it."""
    host = node.gateway.spec.ssh
    node.workerinput["mechtest_neighbours"] = sum(spec.ssh == host for spec in node.nodemanager.specs)
    seats = node.config.stash.setdefault(SEATS, {})
    taken = {seat for other, seat in seats.items() if other.gateway.spec.ssh == host}
    seats[node] = node.workerinput["mechtest_seat"] = min(set(range(len(taken) + 1)) - taken)
    with usage_errors():
        node.workerinput["mechtest_findings"] = node.config.stash[LEDGER].findings_bytes


def pytest_testnodedown(node: Any) -> None:
    node.config.stash[SEATS].pop(node, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """A gated model needs its baseline's run in the same process, so a gate deals out claims instead of models."""
    config, claims = session.config, dict[str, int]()
    ledger = config.stash[LEDGER]
    for item in session.items if ledger.is_worker else ():
        if case := item.stash.get(CASE, None):
            config.option.loadgroup = True
            hand = claims.setdefault(case.blank.claim, len(claims)) % vars(config)["workerinput"]["workercount"]
            item.add_marker(pytest.mark.xdist_group(f"{GROUP}{hand if ledger.baseline else case.blank.model}"))


def pytest_handlecrashitem(crashitem: str, report: pytest.TestReport, sched: Any) -> None:
    ledger = sched.config.stash[LEDGER]
    if case := ledger.cases.get(crashitem):
        cell = copy.deepcopy(case.blank)
        cell.reason = "Its worker died, perhaps for lack of memory. Try fewer workers, or a lower --mech-batch-mb."
        ledger.add(case, cell)
        report.longrepr = f"{report.longrepr}\n{cell.reason}"


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    config.stash[SESSION] = session
    result = yield
    if (controller := config.pluginmanager.get_plugin("dsession")) and config.stash[LEDGER].claims:
        if controller.sched.has_pending:
            raise session.Interrupted("too many workers died")
        session.testscollected = len(session.items)
        finals = [item for item in session.items if CASE in item.stash and item.stash[CASE].target.role is Role.ACROSS]
        for item, following in zip(finals, [*finals[1:], None], strict=False):
            config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    return result
