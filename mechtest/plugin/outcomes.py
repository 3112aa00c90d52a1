"""Each item's cell, and the pytest outcome that it and its recorded finding call for."""

import copy
import json
from collections.abc import Generator
from contextlib import nullcontext
from functools import partial
from typing import Any

import pytest

from mechtest.core import Evidence, MechtestError, Verdict, printable, recording
from mechtest.core.recording import Recording, Terms
from mechtest.plugin import gating, registration, reruns
from mechtest.plugin.explaining import explain
from mechtest.plugin.isolation import ISOLATION
from mechtest.plugin.ledger import LEDGER, Ledger
from mechtest.plugin.marker import CASE, Case, Role
from mechtest.plugin.slot import SLOT
from mechtest.plugin.spanning import describe_span
from mechtest.plugin.verdicts import described, judge
from mechtest.plugin.withholding import cited, withhold, without_paths
from mechtest.results.cells import TESTED, Cell
from mechtest.results.findings import fails

MOST_PROMPTS = 200
MOST_ATTACHMENTS = 12
RERUNS = (Role.CONTROL, Role.ALTERNATIVE, Role.OWN_CHOICE)

_LETTERS = {Verdict.REFUTED: "r", Verdict.INCONCLUSIVE: "?", Verdict.NOT_APPLICABLE: "-", Verdict.UNAVAILABLE: "u"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if CASE not in item.stash:
        return (yield)
    ledger, case = item.config.stash[LEDGER], item.stash[CASE]
    seed = _seed(case, ledger)
    if "seed" in case.variant.setting:
        # In a confirmation, another seed must not be one that was explored.
        seed = case.variant.setting["seed"] + (seed + 1 if case.blank.seal else 0)
    terms = Terms(case.variant.control, case.variant.draw, registration.seen_by(case, ledger), gating.gate(item))
    on_terminal = getattr(item.config.pluginmanager.get_plugin("terminalreporter"), "isatty", False)
    recording.active.append(
        Recording(ledger.settings.alpha, seed, partial(_say, item.config), bool(on_terminal), terms)
    )
    try:
        return (yield)
    finally:
        recording.active.pop()


def _seed(case: Case, ledger: Ledger) -> int:
    return ledger.findings.seals[case.blank.claim].seed if case.blank.seal else ledger.settings.seed


def _say(config: pytest.Config, line: str) -> None:
    terminal, capture = (config.pluginmanager.get_plugin(name) for name in ("terminalreporter", "capturemanager"))
    if terminal and not config.stash[LEDGER].is_worker:
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            # The bar takes the line below pytest's own, and the cursor goes back to where it was.
            bar = f"\x1bD\x1bM\x1b7\n{printable(line)[-79:]}\x1b[K\x1b8"
            print(bar if terminal.isatty else f"\n  {printable(line)} ", end="", flush=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if (case := item.stash.get(CASE, None)) is None:
        return
    ledger = item.config.stash[LEDGER]
    if case.role is Role.NOT_RUN:
        pytest.skip(f"not run: the matrix has none of its models; add {ledger.claims[case.blank.claim].not_run}")
    reruns.skip_unless_due(case, ledger)
    gating.skip_unless_due(item)
    if ledger.settings.confirm:
        registration.require_seal(case, ledger)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    case, error = item.stash.get(CASE, None), call.excinfo.value if call.excinfo else None
    if error and call.when == "teardown":
        reason = f"A fixture failed after the claim had run: {described(error)}"
        vars(report)["mechtest_spoiled"] = [
            without_paths(reason, item.config.rootpath),
            item.nodeid,
            *item.config.stash[ISOLATION].spoiled_by(error),
        ]
    if case is None or case.role is Role.NOT_RUN or call.when == "teardown" or (call.when == "setup" and not error):
        return report
    if gating.NOT_DUE in item.stash:
        vars(report)["mechtest_status"] = [str(Role.OWN_CHOICE), "", ""]
        return report
    assert isinstance(item, pytest.Function)
    ledger, record = item.config.stash[LEDGER], recording.current()
    if error and SLOT in item.config.stash:
        item.config.stash[SLOT].errors.append(error)
    cell = copy.deepcopy(case.blank)
    evidence = judge(cell, item, error, call.when == "call")
    if fault := reruns.unread(item, finished=cell.verdict is Verdict.SUPPORTED):
        cell.verdict, cell.reason = Verdict.ERROR, fault
    reruns.check_applied(cell, case)
    if ledger.baseline and case.spec:
        from mechtest.plugin.beside import set_beside

        set_beside(cell, item)
    attachments = _describe(cell, case, item.config, record, evidence)
    registration.add_units(cell, item, ledger, evidence)
    if cell.verdict is Verdict.SUPPORTED and not (case.variant.label or case.variant.control or cell.baseline):
        cell.wrong_versions = {key: [] for key in reruns.applicable(cell, case, ledger)}

    change = None
    if case.role in (Role.CELL, Role.ACROSS):
        change = ledger.change_of(cell, case.declared.drift)
        failed = fails(cell, change, strict=ledger.settings.strict, update=ledger.settings.update)
        item.user_properties += _properties(cell)
        report.user_properties = list(item.user_properties)
    elif case.role is Role.MEASURE:
        failed = fails(cell, None, strict=ledger.settings.strict, update=False)
    elif case.role is Role.OWN_CHOICE:
        both = cell, ledger.main_cells[case.blank.key]
        now, already = (fails(each, None, strict=ledger.settings.strict, update=False) for each in both)
        failed = now and not already
    else:
        # An automatic control never fails a run. A declared run does if it is broken, or must fail and has not.
        wrong = (Verdict.ERROR, Verdict.SUPPORTED) if case.role is Role.CONTROL else (Verdict.ERROR,)
        failed = bool(case.variant.setting) and cell.verdict in wrong
    _set_outcome(report, item, case, cell, failed, explain(cell, case, change, ledger, error), error)

    withhold(cell, item.config.rootpath)
    # One JSON string: a numpy scalar on a report would break xdist, which then exits 0.
    payload = {"cell": cell, "attachments": attachments}
    vars(report)["mechtest"] = json.dumps(payload, default=vars)
    status = cell.baseline.status if cell.baseline else change.kind if change and failed else ""
    vars(report)["mechtest_status"] = [str(case.role), str(cell.verdict), status]
    return report


def _describe(
    cell: Cell, case: Case, config: pytest.Config, record: Recording, evidence: list[Evidence]
) -> dict[str, Any]:
    """Add what the claim ran on and what it recorded. Returns its attachments by hash."""
    ledger, slot = config.stash[LEDGER], config.stash.get(SLOT, None)
    cell.setup |= {"seed": _seed(case, ledger), "alpha": ledger.settings.alpha}
    cell.setup |= {key: ", ".join(sorted(values)) for key, values in record.setup.items()}
    if case.declared.drift is not None:
        cell.setup["drift"] = case.declared.drift
    if slot and slot.model and slot.spec == case.spec:
        cell.family, cell.parameters = slot.model.family, slot.model.spec.parameters
        cell.setup |= slot.model.setup
    elif case.role is Role.CELL and case.spec is None and len(record.held) == 1:
        ((cell.model, (cell.family, cell.parameters, setup)),) = record.held.items()
        cell.setup |= setup
    if record.prompts and record.examples is None:
        cell.setup["prompts"] = recording.digest(sorted(record.prompts))
    if case.target.role is Role.ACROSS:
        describe_span(cell, case, ledger)
    cell.accuracy, cell.tokens, cell.notes = record.accuracy, [] if record.materials else record.tokens, record.notes
    cell.examples, cell.counterexample = record.examples, record.counterexample
    if case.role in RERUNS:
        return {}
    kept = [cited(attachment, sorted(record.materials)) for attachment in record.attachments]
    if case.role is not Role.MEASURE:
        figures = [judged.estimate.figure for judged in evidence if judged.estimate.figure]
        edges = [edge for figure in figures if figure["kind"] == "paths" for edge in figure["edges"]]
        paths = [{"kind": "paths", "title": "Paths and their effects", "edges": edges}] if edges else []
        kept = _joined(_rounded([*paths, *(figure for figure in figures if figure["kind"] != "paths"), *kept]))
    attachments = {recording.digest(attachment): attachment for attachment in kept}
    if len(attachments) > MOST_ATTACHMENTS:
        cell.notes = [*cell.notes, f"Only the first {MOST_ATTACHMENTS} of {len(attachments)} figures were kept."]
    cell.attachments = list(attachments)[:MOST_ATTACHMENTS]
    return {name: attachments[name] for name in cell.attachments} | _prompts(cell, record)


def _prompts(cell: Cell, record: Recording) -> dict[str, Any]:
    """The prompts that ran, as a table by its hash. Those from authors' files stay theirs, and are only pinned."""
    cell.materials = sorted(record.materials)
    if record.materials or not record.texts:
        return {}
    rows = list(record.texts)
    width = 4 if any(map(any, (row[1:] for row in rows))) else 1
    columns = ["prompt", "corrupt", "answer", "foil"][:width]
    table = {"columns": columns, "rows": [row[:width] for row in rows[:MOST_PROMPTS]], "count": len(rows)}
    cell.prompts = recording.digest(table)
    return {cell.prompts: table}


def _joined(figures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Figures that differ only in the sites that they mark become one."""
    joined: dict[str, dict[str, Any]] = {}
    for figure in figures:
        first = joined.setdefault(recording.digest(figure | {"marks": None}), figure)
        if "marks" in figure:
            first["marks"] += [mark for mark in figure["marks"] if mark not in first["marks"]]
    return list(joined.values())


def _rounded(data: Any) -> Any:
    text = json.dumps(data, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return json.loads(text, parse_float=lambda digits: float(f"{float(digits):.4g}"), parse_constant=lambda _: None)


def _properties(cell: Cell) -> list[tuple[str, object]]:
    properties: dict[str, object] = {"claim": cell.claim, "model": cell.model, "verdict": str(cell.verdict)}
    properties |= {"stage": cell.stage, "status": cell.baseline and cell.baseline.status}
    if cell.headline:
        properties |= {key: getattr(cell.headline, key) for key in ("value", "low", "high", "p_value", "n")}
    return [(f"mech_{key}", value) for key, value in properties.items() if value is not None]


def _set_outcome(
    report: pytest.TestReport,
    item: pytest.Item,
    case: Case,
    cell: Cell,
    failed: bool,
    text: str,
    error: BaseException | None,
) -> None:
    # A failed report that still has this attribute prints as a failure and exits 0.
    vars(report).pop("wasxfail", None)
    if failed:
        report.outcome = "failed"
        unexpected = cell.verdict is Verdict.ERROR and error and not isinstance(error, MechtestError)
        if unexpected and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("claim", text)  # type: ignore[union-attr]
        else:
            report.longrepr = text
    elif cell.baseline and case.role is Role.CELL and cell.baseline.status != "kept":
        report.outcome, report.longrepr, report.wasxfail = "skipped", text, "unclear beside its baseline"
    elif cell.verdict is Verdict.SUPPORTED or cell.baseline or (case.role in RERUNS and report.when == "call"):
        report.outcome, report.longrepr = "passed", None
    elif cell.verdict in TESTED:
        report.outcome, report.longrepr = "skipped", text
        is_baseline = cell.model in item.config.stash[LEDGER].baselines
        report.wasxfail = f"{cell.verdict}, {'on the baseline' if is_baseline else 'as recorded'}"
    else:
        reason = printable(f"{cell.verdict.replace('_', ' ')}: {cell.model}: {cell.reason}")
        report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, reason)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    if not hasattr(report, "mechtest_status"):
        return None
    role, verdict, change = report.mechtest_status
    word = verdict.replace("_", " ").upper()
    # Failures keep the standard category, or the FAILURES section vanishes.
    if report.failed:
        return ("failed", "F", change.upper() if change not in ("", "new") and verdict != Verdict.ERROR else "FAILED")
    if role in RERUNS:
        return ("", "", "not due") if report.skipped else (f"{role}s", ",", f"{role}: {verdict}")
    if change:
        return ("passed", ".", "KEPT") if report.passed else ("xfailed", "?", "UNCLEAR")
    if report.passed:
        return ("measured", ",", "MEASURED") if role == Role.MEASURE else ("passed", ".", word)
    return "xfailed" if hasattr(report, "wasxfail") else "skipped", _LETTERS[Verdict(verdict)], word
