"""Expand each claim over its models, and order the items so that each model loads once."""

import inspect
import json
import os
import shlex
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from mechtest.core import MechtestError, Verdict
from mechtest.plugin import gating, reruns
from mechtest.plugin.ledger import LEDGER, Ledger
from mechtest.plugin.marker import CASE, TARGET, VARIANT, Case, Declared, Role, Target, Variant
from mechtest.plugin.packages import owner_of
from mechtest.plugin.settings import OPTIONS, usage_errors
from mechtest.results.cells import ALL_FAMILIES, NO_MODEL, Cell, Claim
from mechtest.results.sources import Source
from mechtest.results.universality import in_scope
from mechtest.runtime.loading.registry import Spec

#: These run just after their cell.
FOLLOWING = (Role.CONTROL, Role.OWN_CHOICE)


@pytest.fixture(scope="session")
def mechtest_target(request: pytest.FixtureRequest) -> Target | None:
    return getattr(request, "param", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    # Among plugins, the last to load wins a fixture's name. Step to the back, so that ours never hides another.
    # pytest has no public way to say so, and a change to this table must not break other projects' runs.
    for by_node in getattr(session._fixturemanager, "_arg2node2fixturedefs", {}).values():
        by_node.get(session, []).sort(key=lambda definition: str(definition.func.__module__).startswith("mechtest."))


def _declared(node: pytest.Function, fixtures: list[str]) -> Declared | None:
    if marker := node.get_closest_marker("mechtest"):
        return marker.kwargs.get("declared")
    if TARGET in fixtures and node.config.stash[LEDGER].settings.models:
        return Declared((inspect.getdoc(node.function) or node.originalname).splitlines()[0])
    return None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    declared = _declared(metafunc.definition, metafunc.fixturenames)
    if declared is None:
        return
    try:
        if declared.across and "measurements" not in metafunc.fixturenames:
            raise MechtestError("a claim with across= takes the `measurements` fixture.")
        if "subtests" in metafunc.fixturenames:
            raise MechtestError("a claim has one verdict, so it cannot take `subtests`. Parametrize it instead.")
        if declared.across and "model" in metafunc.fixturenames:
            raise MechtestError(f"a claim with across= has no `model`. Use it in the fixture {declared.across!r}.")
        registry = metafunc.config.stash[LEDGER].registry
        scope, exceptions = (
            {spec.name for spec in registry.expand(it)} for it in (declared.scope, declared.exceptions)
        )
        if outside := exceptions - scope:
            raise MechtestError(f"exceptions= names models that the paper studied. Add {min(outside)} to scope=.")
        if TARGET in metafunc.fixturenames:
            metafunc.parametrize(TARGET, _targets(metafunc, declared), ids=_id, indirect=True, scope="session")
        reruns.parametrize(metafunc, declared)
    except MechtestError as error:
        pytest.fail(f"{metafunc.definition.name}: {error}", pytrace=False)


def _targets(metafunc: pytest.Metafunc, declared: Declared) -> list[Target]:
    ledger = metafunc.config.stash[LEDGER]
    named = None if declared.models is None else ledger.registry.expand(declared.models)
    specs = ledger.matrix or named or ledger.registry.expand(["default"])
    gated = ledger.baseline and (named is None or _is_among(ledger.baseline, named))
    if named is None:
        # A planted model knows one task. A set brings it only to claims on that task; naming it brings it to all.
        tasks = set() if declared.across else set(metafunc.fixturenames)
        specs = [
            spec for spec in specs if not spec.planted or tasks & {*spec.tasks} or spec.name in ledger.settings.models
        ]
    elif not gated:
        specs = [spec for spec in specs if _is_among(spec, named)]
    if ledger.baseline and declared.across:
        return [Target(Role.NOT_RUN)]
    if gated and ledger.baseline:
        twin = Target(Role.CONTROL, (replace(ledger.baseline, untrained=True),))
        others = [Target(Role.CELL, (spec,), baseline=ledger.baseline) for spec in specs if spec != ledger.baseline]
        return [Target(Role.CELL, (ledger.baseline,)), *[twin] * ledger.settings.controls, *others]
    if declared.across and ledger.shards:
        # A model that the shards brought for other claims is not missing from this one.
        claim = _claim_id(metafunc.definition, declared, ledger)
        wanted = {cell.model for cell in ledger.shards.measurements if cell.claim == claim}
        wanted |= {spec.name for spec in ledger.registry.expand(ledger.settings.models)}
        specs = [spec for spec in specs if spec.name in wanted]
    if not specs:
        return [Target(Role.NOT_RUN, tuple(named or ()))]
    if not declared.across:
        twins = [replace(spec, untrained=True) for spec in specs if ledger.settings.controls]
        return [Target(Role.CELL, (spec,)) for spec in specs] + [Target(Role.CONTROL, (twin,)) for twin in twins]
    groups: dict[str, list[Spec]] = {}
    for spec in specs:
        groups.setdefault(_family(spec, ledger) if declared.by_family else ALL_FAMILIES, []).append(spec)
    verdicts = [Target(Role.ACROSS, tuple(members), family) for family, members in groups.items()]
    return [Target(Role.MEASURE, (spec,)) for spec in specs] + verdicts


def _is_among(spec: Spec, named: list[Spec]) -> bool:
    return any(listed.name in (spec.name, spec.hub_name) for listed in named)


def _family(spec: Spec, ledger: Ledger) -> str:
    if spec.family:
        return spec.family
    try:
        assert spec.folder
        if (adapter := spec.folder / "adapter_config.json").is_file():
            (base,) = ledger.registry.expand([json.loads(adapter.read_bytes())["base_model_name_or_path"]])
            return _family(base, ledger)
        return json.loads((spec.folder / "config.json").read_bytes())["model_type"]
    except (AssertionError, OSError, ValueError, KeyError, TypeError, MechtestError):
        raise MechtestError(
            f"by_family needs the family of {spec.name} before it loads. List it in pyproject.toml: "
            f'[tool.mechtest.models] "{spec.name}" = {{ family = "..." }}'
        ) from None


def _id(target: Target) -> str:
    if target.role in (Role.ACROSS, Role.NOT_RUN):
        return f"across {target.family}" if target.family else str(target.role)
    return {Role.CONTROL: "untrained ", Role.MEASURE: "measure "}.get(target.role, "") + target.specs[0].name


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    ledger = config.stash[LEDGER]
    items += gating.companions(items, config)
    with usage_errors():
        for item in items:
            if isinstance(item, pytest.Function) and (declared := _declared(item, item.fixturenames)):
                item.stash[CASE] = case = _case(item, declared, ledger)
                ledger.collected(item, case, described := _claim(item, case))
                if not declared.across and in_scope(case.blank, described.scope):
                    item.add_marker("mech_in_scope")
                if case.blank.claim in ledger.findings.seals:
                    item.add_marker("mech_sealed")
    _name_measuring_items(ledger)
    if not ledger.claims:
        return (yield)
    items[:] = [item for item in items if CASE not in item.stash or _wanted(item.stash[CASE], ledger)]
    first_seen: dict[str, int] = {}
    for name in (*(spec.name for spec in ledger.matrix), *(case.blank.model for case in ledger.cases.values())):
        first_seen.setdefault(name, len(first_seen))
    every = list(items)
    yield
    if ledger.baseline:
        items[:] = gating.selected(items, every, ledger)
    turns = {item: turn for turn, item in enumerate(items)}
    cases = {item: item.stash[CASE] for item in items if CASE in item.stash}
    mains = {case.blank.key: turns[item] for item, case in cases.items() if case.role in (Role.CELL, Role.ACROSS)}

    # pytest's own order loads a model twice once there is a second session-scoped parameter, or --ff.
    # A control comes just after its cell, while that one's runs are still in memory.
    def place(item: pytest.Item) -> tuple[int, ...]:
        if (case := cases.get(item)) is None:
            return 0, False, turns[item]
        turn = case.role is Role.ALTERNATIVE, mains.get(case.blank.key, turns[item]), case.role in FOLLOWING
        if case.spec is None:
            return 2 if case.target.role is Role.ACROSS else 0, *turn
        return 1, first_seen[case.spec.name], case.spec.untrained, *turn

    items.sort(key=place)
    ledger.selected = {case.blank.claim for case in cases.values()}
    with usage_errors():
        ledger.check_seals({case.blank.claim: item for item, case in cases.items()})


def _name_measuring_items(ledger: Ledger) -> None:
    """A parametrized claim across models is rerun by its own items, since its name alone selects every parameter."""
    for nodeid, case in ledger.cases.items():
        if case.role is Role.ACROSS and case.blank.params:
            rows = [
                other
                for other, sibling in ledger.cases.items()
                if sibling.role is Role.MEASURE
                and sibling.blank.key[:2] == case.blank.key[:2]
                and sibling.spec in case.target.specs
            ]
            case.blank.command = case.blank.command.replace(
                shlex.quote(nodeid.partition("[")[0]), shlex.join([*rows, nodeid]), 1
            )


def _wanted(case: Case, ledger: Ledger) -> bool:
    if case.variant.label and case.target.role not in (Role.CELL, Role.ACROSS):
        return False
    if case.target.role is Role.ACROSS:
        return not (ledger.is_worker or ledger.settings.shard)
    return not ledger.settings.merge or case.role is Role.NOT_RUN


def _claim_id(item: pytest.Function, declared: Declared, ledger: Ledger) -> str:
    package, claim_id = owner_of(item.path, ledger.packages), declared.id or item.originalname
    return f"{package.name}:{claim_id}" if package else claim_id


def _case(item: pytest.Function, declared: Declared, ledger: Ledger) -> Case:
    callspec = getattr(item, "callspec", None)
    given = dict(callspec.params) if callspec else {}
    target, variant = given.pop(TARGET, Target(Role.CELL)), given.pop(VARIANT, Variant())
    variant = replace(variant, control="untrained") if target.role is Role.CONTROL and not variant.label else variant
    params = {name: _plain(value, name, item) for name, value in given.items()}
    cell = Cell(
        _claim_id(item, declared, ledger), params, NO_MODEL, NO_MODEL, Verdict.ERROR, stage=ledger.settings.stage
    )
    if ledger.settings.confirm and cell.claim in ledger.findings.seals:
        cell.seal = ledger.findings.seals[cell.claim].id
    cell.file = Path(os.path.relpath(item.path, ledger.settings.findings.parent)).as_posix()
    if target.role is Role.ACROSS:
        cell.family = str(target.family)
        cell.model = " + ".join(sorted(spec.name for spec in target.specs))
    elif target.specs and target.role is not Role.NOT_RUN:
        spec = target.specs[0]
        cell.model, cell.family, cell.planted = spec.name, spec.family or "unknown", spec.planted
        cell.parameters = spec.parameters
    # The test of a claim that spans models is named without parameters, so that its measurements run too.
    words = [item.nodeid.partition("[")[0] if declared.across else item.nodeid]
    words += ["--mech-baseline", target.baseline.name] if target.baseline else []
    words += ["--mech-models", ",".join(spec.name for spec in target.specs)] if target.specs else []
    for name in ("dtype", "seed", "alpha"):
        if getattr(ledger.settings, name) != OPTIONS[name][1]:
            words += [f"--mech-{name}", str(getattr(ledger.settings, name))]
    words += ["--mech-confirm"] * ledger.settings.confirm
    cell.command = f"{item.config.getini('mech_command')} {shlex.join(words)}"
    return Case(declared, target, cell, variant)


def _plain(value: Any, name: str, item: pytest.Function) -> Any:
    """A parameter as JSON that is the same in every run."""

    def named(part: Any) -> Any:
        if hasattr(part, "tolist"):
            return part.tolist()
        if hasattr(part, "__name__"):
            return part.__name__
        text = str(sorted(map(str, part)) if isinstance(part, set | frozenset) else part)
        if " at 0x" in text:
            raise MechtestError(
                f"{item.originalname}: the parameter {name} is a {type(part).__name__} with no stable name to key "
                "its findings by. Parametrize over names, and look the object up in the test."
            )
        return text

    return json.loads(json.dumps(value, default=named), parse_constant=str)


def _claim(item: pytest.Function, case: Case) -> Claim:
    declared, cell = case.declared, case.blank
    flag = f"--mech-models {','.join(declared.models or ['default'])}" if case.role is Role.NOT_RUN else None
    docstring = inspect.getdoc(item.function) if item.get_closest_marker("mechtest") else ""
    ledger = item.config.stash[LEDGER]
    models, scope, exceptions = map(
        ledger.registry.expand, (declared.models or (), declared.scope, declared.exceptions)
    )
    seal = ledger.findings.seals.get(cell.claim)
    words = [item.nodeid.partition("[")[0], "--mech-models", ",".join(declared.scope)]
    return Claim(
        cell.claim,
        declared.statement,
        source=None if declared.source is None else str(declared.source),
        file=cell.file,
        drift=declared.drift,
        not_run=flag,
        paper=declared.source if isinstance(declared.source, Source) else None,
        caveat=" ".join(f"{declared.caveat} {docstring or ''}".split()),
        published=declared.published,
        models=[spec.name for spec in models if not spec.planted],
        scope=[spec.name for spec in scope],
        command=f"{item.config.getini('mech_command')} {shlex.join(words)}" if scope else "",
        threshold_from=declared.threshold_from,
        control=declared.control,
        amendments=[*declared.amendments, *(seal.amendments if seal else ())],
        headline=declared.headline,
        exceptions=[spec.name for spec in exceptions],
    )
