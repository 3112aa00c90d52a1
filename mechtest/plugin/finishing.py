"""The end of a run: its changes, findings, reports and exit code. Under xdist only the controller writes."""

from collections import Counter
from pathlib import Path

import pytest

from mechtest.core import MechtestError, Verdict
from mechtest.core.recording import digest
from mechtest.plugin import missing
from mechtest.plugin.ledger import LEDGER, Ledger
from mechtest.results import findings
from mechtest.results.cells import TESTED, Departure, Key, Results
from mechtest.results.findings_file import editing
from mechtest.results.specifications import specification_curve
from mechtest.results.universality import conclude


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    ledger = session.config.stash[LEDGER]
    ran = ledger.cells or ledger.measurements or (ledger.selected and exitstatus == pytest.ExitCode.OK)
    if (
        ledger.is_worker
        or ledger.settings.register
        or ledger.config.option.collectonly
        or ledger.config.option.setuponly
    ):
        return
    if not (ran or (ledger.settings.strict and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED))):
        return
    stopped = exitstatus not in (0, 1, pytest.ExitCode.NO_TESTS_COLLECTED) or ledger.interrupted
    stopped = stopped or bool(session.shouldfail or session.shouldstop)
    try:
        failed = _finish(ledger, partial=bool(stopped))
    except MechtestError as error:
        ledger.messages.append(str(error))
        failed = True
    if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and (failed or ledger.cells):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED if failed else pytest.ExitCode.OK


def _finish(ledger: Ledger, partial: bool) -> bool:
    """Write everything, and say whether the run fails for a reason that no item has reported."""
    settings, cells = ledger.settings, list(ledger.cells.values())
    claims = {claim.id: claim for claim in ledger.shards.claims} if ledger.shards else {}
    claims = {name: claim for name, claim in ledger.claims.items() if name in {*ledger.selected, *claims}} | {
        name: claim for name, claim in claims.items() if name not in ledger.claims
    }
    drifts = {name: claim.drift for name, claim in claims.items()}
    changed = {cell.key: ledger.change_of(cell, drifts[cell.claim]) for cell in cells}
    stale = [] if partial else missing.stale_findings(ledger)
    changes: list[Departure] = [change for _, change in sorted(changed.items()) if change]
    changes += [findings.stale(ledger.findings.cells[key]) for key in stale]
    changes += (skipped := missing.in_skipped_files(ledger) + missing.never_loaded(ledger))
    amended = [Departure("amended", claim, "; ".join(edits)) for claim, edits in ledger.changed.items() if edits]
    measurements = list(ledger.measurements.values())
    for cell in cells:
        if curve := specification_curve(cell):
            ledger.attachments[name := digest(curve)] = curve
            cell.attachments = list(dict.fromkeys([*cell.attachments, name]))
    used = {name: ledger.attachments[name] for cell in (*cells, *measurements) for name in cell.attachments}
    partial = partial or bool(ledger.shards and ledger.shards.partial)
    prompts = {cell.prompts: ledger.attachments[cell.prompts] for cell in (*cells, *measurements) if cell.prompts}
    ledger.results = conclude(
        Results(list(claims.values()), cells, partial, changes + amended, measurements, used, prompts)
    )

    problems = []
    if (cells or measurements) and all(cell.verdict is Verdict.UNAVAILABLE for cell in (*cells, *measurements)):
        problems.append("Every cell was unavailable, so nothing was tested.")
    if settings.strict and claims and not (cells or measurements):
        problems.append("No claim ran on any model, which fails under --mech-strict.")
    elif (
        settings.strict
        and cells
        and not any(cell.verdict in (*TESTED, Verdict.ERROR) for cell in cells)
        and not (settings.shard and measurements)
    ):
        first = cells[0]
        problems.append(f"No cell was tested, which fails under --mech-strict. {first.title}: {first.reason}")
    if ledger.baseline and claims and not (partial or any(cell.baseline for cell in cells)):
        problems.append(f"No selected claim could be tested on {ledger.baseline.name}, so nothing was gated.")
    if settings.strict and skipped:
        problems.append("Recorded findings that are no longer tested fail under --mech-strict.")
    if settings.strict and partial and not ledger.shards:
        problems.append("The run stopped early, so recorded findings may not have been tested.")
    if stale and settings.strict and not settings.update:
        problems.append("Stale findings fail under --mech-strict. Remove them with --mech-update.")
    if amended and settings.strict:
        problems.append("A claim that has changed since its seal fails under --mech-strict.")
    if ledger.shards:
        problems += _shard_problems(ledger, changed)
    ledger.messages += problems
    if settings.update and (cells or stale or measurements):
        with editing(settings.findings) as recorded:
            recorded.update(cells, drifts, stale)
            recorded.spend([*cells, *measurements])
        from mechtest.report.terminal import shortened

        fragile = filter(findings.fragile, cells)
        near = [f"Near its threshold, so another CPU might flip it: {cell.title}" for cell in fragile]
        ledger.messages += near if ledger.config.get_verbosity() > 0 else shortened(near)
        ledger.messages += [str(change) for change in changes if change.kind != "new"]
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(change.kind for change in changes).items())
        ledger.messages.append(
            f"Recorded the findings in {_shown(ledger, settings.findings)}: {counts or 'no change'}."
        )
        ledger.results.changes, ledger.results.updates = amended, changes
    if settings.report:
        from mechtest.report.files import write_reports

        write_reports(ledger.results, settings.report)
        ledger.messages.append(f"Wrote the report to {_shown(ledger, settings.report / 'index.html')}.")
    return bool(problems)


def _shard_problems(ledger: Ledger, changed: dict[Key, Departure | None]) -> list[str]:
    """The shards' cells have no items here, so their failures are the session's."""
    assert ledger.shards
    strict, update = ledger.settings.strict, ledger.settings.update
    alone = (cell for cell in ledger.cells.values() if cell.models is None)
    failing = [cell for cell in alone if findings.fails(cell, changed[cell.key], strict=strict, update=update)]
    failing += [
        cell for cell in ledger.measurements.values() if findings.fails(cell, None, strict=strict, update=update)
    ]
    states = ((cell, cell.baseline.status if cell.baseline else cell.verdict) for cell in failing)
    problems = [f"Fails in its shard: {cell.title} is {state}. {cell.reason}".strip() for cell, state in states]
    problems += [
        f"Fails in its shard: {cell.title} did not fail with {key}."
        for cell in ledger.cells.values()
        for key in cell.should_have_failed
        if cell.models is None
    ]
    if ledger.baselines and ledger.results:
        from mechtest.report.gate import gates

        problems += [
            f"No shard gated {cell.claim} on {gate.model}. Run that model's shard again."
            for gate in gates(ledger.results)
            for cell in gate.missing
        ]
    if ledger.shards.partial:
        problems.append("A shard was interrupted, so cells are missing. Run it again.")
    ran = {cell.model for cell in (*ledger.cells.values(), *ledger.measurements.values())}
    expected = {case.spec.name for case in ledger.cases.values() if case.spec}
    if not ledger.settings.models:
        of_stage = ledger.findings.of_stage(ledger.settings.stage).values()
        recorded = (cell for cell in of_stage if cell.claim in ledger.claims and cell.models is None)
        expected |= {cell.model for cell in recorded}
    if strict and (absent := sorted(expected - ran)):
        problems.append(f"No shard ran {', '.join(absent)}. Add its results, or name the others in --mech-models.")
    return problems


def _shown(ledger: Ledger, path: Path) -> Path:
    here = ledger.config.invocation_params.dir
    return path.relative_to(here) if path.is_relative_to(here) else path


def _closing(ledger: Ledger, results: Results) -> list[str]:
    broken = results.partial or any(cell.verdict is Verdict.ERROR for cell in results.cells)
    same = bool(ledger.findings.cells) and not (results.changes or broken or ledger.settings.update or ledger.baseline)
    steps = [] if ledger.config.get_verbosity() > 0 else ["-v shows every cell"]
    steps += [] if ledger.settings.report else ["--mech-report DIR writes a page to read"]
    return ["No recorded finding has changed."] * same + [f"Next: {', and '.join(steps)}."] * bool(steps)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    ledger = config.stash[LEDGER]
    if ledger.messages or (ledger.results and (ledger.results.claims or ledger.results.changes)):
        from mechtest.report.terminal import render
        from mechtest.report.words import wrapped

        terminalreporter.section("mechtest")
        width = ledger.config.get_terminal_writer().fullwidth
        if ledger.results:
            verbose, closing = config.get_verbosity() > 0, _closing(ledger, ledger.results)
            text = render(ledger.results, width, colour=terminalreporter.hasmarkup, verbose=verbose, closing=closing)
            terminalreporter.write(text)
        for message in ledger.messages:
            terminalreporter.line(wrapped(message, width))
