"""Claims that span models, in a serial run, over workers and over shards."""

import pytest

from mechtest.cli import main

CLAIMS = """
    import os

    @pytest.fixture
    def levels(model):
        if model.name == os.environ.get('DECLINED'): raise NotApplicable('it declined')
        return {'level': model.spec.parameters + np.random.normal(0, 0.1, 20) * ord(model.name) / 100}

    @claim('The gap is positive')
    def test_gap(model):
        open(f"ran-{model.name}-{os.environ.get('PYTEST_XDIST_WORKER')}", 'w').close()
        assert logit_diff(model, PAIRS) > np.float64(-100)

    @claim('The gap is huge')
    def test_huge(model): assert logit_diff(model, PAIRS) > 100

    @claim('The level is positive everywhere', across='levels')
    def test_pooled(measurements): assert mean(measurements.pooled('level')) > 0

    @claim('The level rises with size', across='levels', by_family=True)
    def test_trend(measurements): assert trend(measurements.by_model('level')) > 0
"""


def test_a_spanning_claim_has_its_own_verdict_and_names_what_is_missing(project, monkeypatch):
    monkeypatch.setenv("DECLINED", "d")
    project.write(CLAIMS)
    result = project.run("--mech-models=b,a,c,d", "-k", "pooled or trend", report=True)
    assert [(cell["family"], cell["verdict"], cell["models"], cell["missing"]) for cell in project.json()["cells"]] == [
        ("all families", "supported", ["a", "c", "b"], {"d": "it declined"}),
        ("llama", "supported", ["a", "b"], {}),
        ("gpt2", "not_applicable", ["c"], {"d": "it declined"}),
    ]
    result.stdout.fnmatch_lines(["Missing from claims across models: d: it declined"])


@pytest.mark.slow
def test_serial_workers_and_shards_give_the_same_findings_and_cells(project, monkeypatch):
    def outputs(*flags, workers=False):
        run = project.pytester.runpytest_subprocess if workers else project.run
        assert run("--mech-update", "--mech-report=out", "--mech-controls", *flags).ret == 0
        findings = project.json("findings.json")
        (project.path / "findings.json").unlink()
        return findings, project.json(), (project.path / "out/summary.md").read_text()

    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    project.write(CLAIMS)
    serial = outputs("--mech-models=a,b,c,d")
    assert len(serial[0]["cells"]) == 11

    assert outputs("--mech-models=a,b,c,d", "-n2", workers=True) == serial
    ran = sorted(path.name for path in project.path.glob("ran-*-gw*"))
    assert [name[4] for name in ran] == list("abcd")
    assert {name[-1] for name in ran} == {"0", "1"}

    for index, models in enumerate(("a,c", "b,d")):
        project.run(f"--mech-models={models}", "--mech-shard", "--mech-controls", f"--mech-report=shard{index}")
    monkeypatch.setattr("mechtest.runtime.loading.loader.load", lambda *_: pytest.fail("the merge loaded a model"))
    assert outputs("--mech-merge=shard*") == serial


def test_a_killed_worker_costs_one_error_cell(project):
    project.pytester.makepyfile("""
        import os, signal, pytest
        from mechtest import claim

        @claim('It holds')
        @pytest.mark.parametrize('step', [1, 2, 3])
        def test_it(step):
            if step == 2: os.kill(os.getpid(), signal.SIGKILL)
            assert step
    """)
    result = project.pytester.runpytest_subprocess("-n1", "--mech-report=out", timeout=120)
    assert result.ret == 1
    assert [cell["verdict"] for cell in project.json()["cells"]] == ["supported", "error", "supported"]
    assert "lack of memory" in project.json()["cells"][1]["reason"]


def test_a_run_without_claims_keeps_xdists_own_scheduler(project):
    project.pytester.makepyfile(test_own="def test_one(): assert 1\ndef test_two(): assert 1")
    result = project.pytester.runpytest_subprocess("-n2", "-v")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["scheduling tests via LoadScheduling"])


def test_results_with_conflicting_set_ups_are_not_merged(project, capsys):
    project.write(CLAIMS)
    for name, flags in {
        "one": ["--mech-models=a"],
        "two": ["--mech-models=c"],
        "odd": ["--mech-models=c", "--mech-seed=1"],
    }.items():
        project.run(*flags, "-k", "test_gap", f"--mech-report={name}")
    assert main(["report", "one", "two", "-o", "out"]) == 0
    assert project.json()["claims"][0]["universality"] == "universal"
    assert main(["report", "one", "odd", "-o", "refused"]) == 2
    assert "The seed is 0 in one but 1 in odd" in capsys.readouterr().err
    assert not (project.path / "refused").exists()
    assert main(["diff", "one", "out"]) == 1
    assert "new: test_gap on c: supported" in capsys.readouterr().out


def test_a_recorded_spanning_claim_flips_when_a_model_drops_out(project, monkeypatch):
    project.write(CLAIMS)
    project.run("--mech-models=a,b", "-k", "pooled", "--mech-update")
    monkeypatch.setenv("DECLINED", "b")
    result = project.run("--mech-models=a,b", "-k", "pooled")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["flipped: test_pooled on a + b: was supported*now not_applicable*"])


def test_a_strict_merge_fails_without_one_of_its_shards(project):
    project.write(CLAIMS)
    project.run("--mech-models=a,b", "-k", "test_gap", "--mech-update")
    project.run("--mech-models=a", "-k", "test_gap", "--mech-shard", "--mech-report=only")
    result = project.run("--mech-merge=only", "-k", "test_gap", "--mech-strict")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["No shard ran b*"])


def test_last_failed_measures_a_spanning_claim_again(project):
    project.write(CLAIMS.replace("pooled('level')) > 0", "pooled('level')) > 100"))
    for flags in ([], ["--lf"], ["--lf"]):
        project.run("--mech-models=a,b", "-k", "pooled", *flags, report=True)
        assert project.verdicts() == {("test_pooled", "a + b"): "refuted"}


def test_a_rerun_cell_is_judged_afresh(project):
    project.write("""
        tries = []
        @claim('It holds')
        def test_it(model):
            tries.append(1)
            assert near(len(tries)) > 1.5
        @claim('It does not')
        def test_not(model): assert near(0) > 1
    """)
    assert project.run("--mech-models=a", "--reruns=1", report=True).ret == 1
    assert [(cell["verdict"], len(cell["evidence"])) for cell in project.json()["cells"]] == [
        ("supported", 1),
        ("refuted", 1),
    ]


def test_workers_are_grouped_however_xdist_was_loaded(project, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.pytester.makepyfile("from mechtest import claim\n@claim('It holds')\ndef test_it(): assert claim.__name__")
    result = project.pytester.runpytest_subprocess("-p", "xdist.plugin", "-p", "mechtest.plugin", "-n1", "-v")
    result.stdout.fnmatch_lines(["scheduling tests via ByModel*", "*1 passed*"])


def test_each_worker_takes_a_gpu_of_its_own(project, monkeypatch):
    from mechtest.plugin import slot

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("mechtest.model.loading.model_of", lambda _, options: options.device)
    config = project.pytester.parseconfigure("--mech-device=cuda")
    config.workerinput = {"mechtest_seat": 2, "mechtest_neighbours": 4}
    assert slot._load(None, config) == "cuda:2"
    del config.workerinput


def test_with_remote_workers_a_flags_folder_is_not_taken_for_tests(project):
    (project.path / "out").mkdir()
    project.run("--tx=popen", "--mech-report", "out").stderr.fnmatch_lines(["*Write --mech-report=out, with no space*"])


def test_a_model_whose_shard_ran_other_claims_is_not_missing_from_one_that_spans_models(project):
    project.write("""
        @pytest.fixture
        def level(model): return {'level': np.linspace(1, 2, 9)}
        @claim('It spans', across='level', by_family=True)
        def test_spanning(measurements): assert mean(measurements.pooled('level')) > 0
        @claim('It holds')
        def test_plain(model): assert near(1) > 0
    """)
    project.run("--mech-models=a,b", "--mech-shard", "--mech-report=shards/1")
    project.run("--mech-models=c", "-k", "plain", "--mech-shard", "--mech-report=shards/2")
    assert project.run("--mech-merge=shards/*", report=True).ret == 0
    assert [cell["family"] for cell in project.json()["cells"] if cell["models"] is not None] == ["llama"]


def test_the_users_own_way_of_distributing_tests_is_kept(project):
    project.write("""
        import os
        @claim('C')
        @pytest.mark.parametrize('again', range(4))
        def test_claim(again): open(os.environ['PYTEST_XDIST_WORKER'] + '.ran', 'w').close(); assert near(1) > 0
        @pytest.mark.parametrize('again', range(20))
        def test_other(again): open(os.environ['PYTEST_XDIST_WORKER'] + '.ran', 'w').close()
    """)
    project.pytester.runpytest_subprocess("-n2", "--dist=loadfile").assert_outcomes(passed=24)
    assert len(list(project.path.glob("*.ran"))) == 1
