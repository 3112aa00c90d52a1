"""Which models a claim meets, and in what state."""

import weakref

import pytest

from mechtest.runtime.loading import loader

HOLDS = "@claim('It holds'{})\ndef test_{}(model): assert near(1) > 0\n"


@pytest.fixture
def loads(monkeypatch):
    """The models loaded, in order. Fails a load while an earlier model's weights are alive."""
    names, weights, load = [], [], loader.load

    def watched(spec, options):
        assert not any(each() is not None for each in weights), "two models in memory"
        core = load(spec, options)
        names.append(spec.name + "*" * spec.untrained)
        weights.append(weakref.ref(core.engine.unembed.weight))
        return core

    monkeypatch.setattr(loader, "load", watched)
    return names


def test_a_configured_matrix_narrows_a_claims_models(project):
    project.write(
        HOLDS.format("", "any") + HOLDS.format(", models=['a', 'd']", "some") + HOLDS.format(", models='d'", "none")
    )
    result = project.run("-o", "mech_models=a,c", report=True)
    assert set(project.verdicts()) == {("test_any", "a"), ("test_any", "c"), ("test_some", "a")}
    result.stdout.fnmatch_lines(["Not run: It holds. Add --mech-models d"])
    project.run("-o", "mech_models=a,c", "--mech-models=d", report=True)
    assert {model for _, model in project.verdicts()} == {"d"}


def test_with_no_matrix_a_claim_runs_on_its_own_models_or_the_default_set(project):
    project.write(
        HOLDS.format("", "any") + HOLDS.format(", models='d'", "own") + "@claim('C')\ndef test_c(comparison): assert 1"
    )
    lines = project.run("--collect-only", "-q").stdout.str()
    assert (lines.count("test_any["), lines.count("test_own[d]"), lines.count("test_c[")) == (3, 1, 5)
    assert "test_any[EleutherAI/pythia-160m]" in lines
    assert "test_c[planted-writer]" in lines


def test_each_model_loads_once_whatever_pytests_own_order(project, loads):
    project.write("""
        @pytest.fixture(scope='session', params=[1, 2])
        def size(request): return request.param

        @claim('One')
        def test_one(size, model): assert near(size) > 1.5
        @claim('Two')
        def test_two(model): assert model.name != 'c'
    """)
    for flags in ((), ("--ff",)):
        project.run("--mech-models=a,c,b", *flags).assert_outcomes(passed=5, failed=4)
    assert loads == ["a", "c", "b"] * 2


def test_ten_models_with_a_failing_claim_on_each_are_in_memory_one_at_a_time(project, folder_of, loads):
    import shutil

    for index in range(10):
        shutil.copytree(folder_of(), project.path / f"steps/{index}")
    project.write("""
        @claim('It fails')
        def test_it(model):
            bridge, weights = model.bridge, model.bridge.W_U
            assert bridge is None if model.name < 'steps/5' else 1 / 0
    """)
    # Not through pytester, whose record of every hook call would keep the tracebacks alive.
    assert pytest.main(["--mech-models=steps/*", "--mech-report=out"]) == 1
    assert len(loads) == 10
    assert sorted(project.verdicts().values()) == ["error"] * 5 + ["refuted"] * 5


@pytest.mark.parametrize(
    "damage",
    [
        "model.bridge.add_hook('blocks.1.attn.hook_z', lambda z, hook: z * 0)",
        "model.bridge.blocks[1].register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:]))",
        "model.bridge.blocks[1].attn.W_O.data[0] = 0",
        "model.bridge.blocks[1].attn.original_component.scaling = 0.0",
        "model.bridge.original_model.lm_head.weight.mul_(2)",
    ],
)
def test_the_next_claim_sees_the_model_as_loaded(project, damage):
    project.write(f"""
        @claim('Before')
        def test_before(model): assert logit_diff(model, PAIRS) > -1000
        @claim('During')
        def test_during(model):
            {damage}
            assert logit_diff(model, PAIRS) > -1000
        @claim('After')
        def test_after(model):
            model.core.memo.arrays.clear()
            assert logit_diff(model, PAIRS) > -1000
    """)
    project.run("--mech-models=a", report=True).assert_outcomes(passed=3)
    before, during, after = (cell["evidence"][0]["value"] for cell in project.json()["cells"])
    assert before == after != pytest.approx(during)


@pytest.mark.parametrize("place", ["conftest", "plugin"])
@pytest.mark.parametrize("flags", [(), ("--mech-models=a,b",)])
def test_a_project_with_its_own_model_fixture_sees_no_change(project, place, flags):
    own = "import pytest\n@pytest.fixture\ndef model(): return 'mine'\n@pytest.fixture\ndef setting(): return 1"
    project.pytester.makepyfile(**{"conftest" if place == "conftest" else "own_plugin": own})
    if place == "plugin":
        project.pytester.syspathinsert()
        project.pytester.makeconftest("pytest_plugins = ['own_plugin']")
    project.pytester.makepyfile(
        test_own="def test_z(model, setting): assert (model, setting) == ('mine', 1)\ndef test_a(): assert 0"
    )
    (project.path / "findings.json").write_text("their own file")
    ours, without = project.run("-v", *flags), project.run("-v", "-p", "no:mechtest")
    ours.assert_outcomes(passed=1, failed=1)
    differing = set(ours.outlines) ^ set(without.outlines)
    assert all(line.startswith("plugins:") or " passed in " in line for line in differing)


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("--mech-model=a", "Did you mean '--mech-models'"),
        ("--mech-models=gtp2", "Did you mean 'gpt2'"),
        ("--mech-dtype=bfloat", "Did you mean 'bfloat16'"),
        ("--mech-alpha=5", "below 0.5"),
    ],
)
def test_a_bad_flag_is_a_usage_error(project, flag, hint):
    result = project.run(flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert hint in result.stderr.str()


def test_two_claims_cannot_share_an_id(project):
    project.write(HOLDS.format(", id='x', models='a'", "one") + HOLDS.format(", id='x', models='a'", "two"))
    assert "share the claim id 'x'" in project.run().stderr.str()


def test_a_control_reruns_supported_claims_on_a_twin_and_never_changes_their_verdict(project, loads):
    project.write("""
        def size(model): return near(float(model.bridge.W_U.std()) * 10)

        @claim('Any weights')
        def test_any(model): assert size(model) > 0
        @claim('Trained weights')
        def test_trained(model):
            require_accuracy(model, PAIRS, 0)
            assert size(model) > 1
        @claim('No weights')
        def test_none(model): assert size(model) > 100
    """)
    result = project.run("--mech-models=a", "--mech-controls", "--mech-update", report=True)
    assert result.ret == 0
    assert loads == ["a", "a*"]
    assert [(cell["verdict"], cell["controls"]) for cell in project.json()["cells"]] == [
        ("supported", {"untrained": "supported"}),
        ("supported", {"untrained": "refuted"}),
        ("refuted", {}),
    ]
    reports = [
        (project.path / "out" / name).read_text() for name in ("index.html", "summary.md", "matrix.csv", "matrix.tex")
    ]
    assert all("also holds without training" in text for text in (result.stdout.str(), *reports))


def test_alternatives_are_counted_but_only_the_main_setting_gives_the_verdict(project):
    project.write("""
        @claim('It holds', models='a', alternatives={'level': [2, 0, -1], 'seed': [7]})
        def test_it(model, setting, mech_seed): assert near(setting.get('level', 1) - mech_seed) > 0
    """)
    result = project.run(report=True)
    assert result.ret == 0
    (cell,) = project.json()["cells"]
    assert cell["verdict"] == "supported"
    assert cell["alternatives"] == {
        "level=2": "supported",
        "level=0": "inconclusive",
        "level=-1": "refuted",
        "seed=7": "refuted",
    }
    result.stdout.fnmatch_lines(["*1 supported, 2 refuted, 1 inconclusive"])


def test_using_the_bridge_without_changing_it_costs_no_reload(project, loads):
    project.write("""
        @claim('It runs', models='a')
        @pytest.mark.parametrize('again', [0, 1])
        def test_it(model, again):
            model.bridge.run_with_cache(' Mary John')
            model.bridge.run_with_hooks(' Mary', fwd_hooks=[('blocks.0.attn.hook_z', lambda z, hook: z)])
            assert logit_diff(model, PAIRS) > -1000
    """)
    project.run().assert_outcomes(passed=2)
    assert loads == ["a"]
