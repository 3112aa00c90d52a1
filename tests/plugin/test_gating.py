"""--mech-baseline, on a tiny model and copies of it that were changed in known ways."""

import shlex
import textwrap

import pytest

from mechtest.cli import main

CHANGES = """
    import torch, transformers

    def same():
        net = transformers.AutoModelForCausalLM.from_pretrained(FOLDER).requires_grad_(False)
        return net, transformers.AutoTokenizer.from_pretrained(FOLDER)

    def edited(change):
        def build():
            net, tokenizer = same()
            change(net.transformer.h[1])
            return net, tokenizer
        return build

    def roll(block):
        into, out, width = block.attn.c_attn, block.attn.c_proj, block.attn.head_dim
        into.weight.copy_(into.weight.unflatten(1, (3, -1)).roll(-width, 2).flatten(1))
        into.bias.copy_(into.bias.view(3, -1).roll(-width, 1).flatten())
        out.weight.copy_(out.weight.roll(-width, 0))

    rounded, permuted = edited(lambda block: block.half().float()), edited(roll)
    deaf = edited(lambda block: block.attn.c_proj.weight.mul_(0.01))
    weaker = edited(lambda block: block.attn.c_proj.weight[16:24].mul_(0.7))

    def shorter():
        net, tokenizer = same()
        del net.transformer.h[-1]
        return net, tokenizer
"""
PAIRS = """
    import tiny
    NAMES = [f' {name}' for name in tiny.NAMES[:36]]
    ALL = Pairs({'clean': f'{name} store to', 'answer': ' Mary', 'foil': ' John'} for name in NAMES)
    DISCOVER, CONFIRM = ALL.split(0.2)
"""
# On the baseline, the top head of the middle layer is L1H2, which writes about 0.6.
HEAD = """
    @claim('A head writes the answer')
    def test_head(model):
        (head,) = attribute(model, DISCOVER, 'heads').top(1, layers=[1])
        assert attribute(model, CONFIRM, 'heads')[head] > 0.3
"""


@pytest.fixture
def gated(project, folder_of, monkeypatch, pytestconfig):
    """Runs some claims on `c` and on changed copies, and gives the exit code and each gated cell by claim and model."""
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"), prepend=":")
    project.pytester.makepyfile(changes=f"FOLDER = {str(folder_of('gpt2', seed=0))!r}\n{textwrap.dedent(CHANGES)}")
    with (project.path / "pyproject.toml").open("a") as file:
        for name in ("same", "rounded", "permuted", "deaf", "weaker", "shorter"):
            file.write(f'\n{name} = {{ build = "changes:{name}" }}')

    def run(claims, models, *flags):
        project.write(PAIRS + claims)
        run.result = project.run("--mech-baseline=c", f"--mech-models={models}", *flags, report=True)
        cells = {(cell["claim"][5:], cell["model"]): cell for cell in project.json()["cells"] if cell["baseline"]}
        return run.result.ret, cells

    return run


def statuses(cells):
    return {key: " ".join(filter(None, map(it["baseline"].get, ("status", "mechanism")))) for key, it in cells.items()}


def test_each_change_gets_its_status_and_the_reports_lead_with_them(gated, project):
    code, cells = gated(HEAD, "rounded,weaker,permuted,deaf")
    assert code == 1
    assert list(statuses(cells).values()) == ["lost gone", "lost moved", "kept", "changed"]
    assert {site for cell in cells.values() for site in cell["evidence"][0]["sites"]} == {"L1H2"}
    moved = cells["head", "permuted"]
    assert moved["baseline"]["own_choice"]["evidence"][0]["sites"] == ["L1H1"]
    assert "L1H2" in [site for site, *_ in cells["head", "deaf"]["baseline"]["sites"]]
    before, after, change = (project.json()["attachments"][name] for name in moved["attachments"][1:4])
    assert [figure["title"].partition(":")[0] for figure in (before, after)] == ["Before, on c", "After, on permuted"]
    assert change["values"][1][2] == pytest.approx(after["values"][1][2] - before["values"][1][2], abs=1e-3)
    summary = (project.path / "out/summary.md").read_text()
    assert summary.startswith("# deaf beside c: 1 lost.\n\n| Claim | Before | After | Difference | Status |")
    gated.result.stdout.fnmatch_lines(["permuted beside c: 1 lost.", "A head writes the answer *[[]*] *lost, moved"])
    assert project.json()["claims"][0]["outcome"] == "holds"


def test_a_healthy_copy_passes_a_strict_run_and_is_never_recorded(gated, project):
    claims = (
        HEAD + "\n    @claim('It is huge')\n    def test_huge(model): assert attribute(model, ALL, 'heads')['L1H2'] > 9"
    )
    code, cells = gated(claims, "rounded,same", "--mech-strict")
    assert (code, set(statuses(cells).values()), len(cells)) == (0, {"kept"}, 4)
    assert cells["head", "same"]["baseline"]["differences"][0]["high"] == pytest.approx(0, abs=1e-6)
    assert gated(claims, "rounded,deaf", "--mech-update")[0] == 1
    assert {model for _, model in project.verdicts("findings.json")} == {"c"}


def test_a_model_that_fails_a_tasks_gate_has_lost_its_claim_and_one_that_is_skipped_is_unclear(gated):
    claims = """
    @claim('It can')
    def test_can(model):
        both_ways = [{'clean': n, 'answer': a, 'foil': b} for n in NAMES for a, b in (NAMES[:2], NAMES[1::-1])]
        if model.name == 'deaf': require_accuracy(model, Pairs(both_ways), 0.9)
        if model.name == 'same': pytest.skip('not here')
        assert near(1) > 0
    @claim('The baseline cannot')
    def test_cannot(model): raise NotApplicable('no task')
    """
    code, cells = gated(claims, "deaf")
    assert (code, statuses(cells)) == (1, {("can", "deaf"): "lost gone"})
    gated.result.stdout.fnmatch_lines(["Not gated: 1 cell that the baseline has no verdict on."])
    assert [gated(claims, "same", *flags)[0] for flags in ((), ["--mech-strict"])] == [0, 1]
    assert gated(claims, "same", "-k", "cannot")[0] == 1
    gated.result.stdout.fnmatch_lines(["*nothing was gated."])


def test_a_small_change_is_seen_by_pairing_and_drift_sets_the_margin(gated):
    claims = """
    def level(model): return mean(1 + np.random.default_rng(0).normal(0, 0.3, 12) + {'c': 0}.get(model.name, 0.2)
                                  + np.random.default_rng(len(model.name)).normal(0, 0.01, 12))
    @claim('By a tenth')
    def test_tenth(model): assert level(model) > 0
    @claim('By its drift', drift=0.25)
    def test_drift(model): assert level(model) > 0
    @claim('At its drift', drift=0.2)
    def test_edge(model): assert level(model) > 0
    """
    assert list(statuses(gated(claims, "same")[1]).values()) == ["changed", "kept", "unclear"]


def test_under_decide_both_models_have_the_same_units(gated):
    claims = """
    @claim('It is above 0')
    def test_it(model):
        values = np.random.default_rng(0).normal(2 if model.name == 'c' else 0, 1, 500)
        assert decide(lambda some: mean(some) > 0, values)
    """
    cell = gated(claims, "same")[1]["it", "same"]
    assert (cell["verdict"], cell["baseline"]["status"]) == ("inconclusive", "changed")
    assert cell["evidence"][0]["n"] == cell["baseline"]["differences"][0]["n"] == 16


def test_directions_prompts_and_a_shared_fixtures_sites_are_the_baselines(gated, project):
    claims = """
    @pytest.fixture(scope='module')
    def head(model): return attribute(model, DISCOVER, 'heads').top(1, layers=[1])[0]
    @pytest.fixture
    def picked(model): return ALL[:20] if model.name == 'c' else ALL[5:]
    @claim('By a fixture')
    def test_fixture(model, head): assert attribute(model, CONFIRM, 'heads')[head] > 0.3
    @claim('By an address')
    def test_address(model, head): assert head == 'L1H2'
    @claim('On its own prompts')
    def test_picked(model, picked): assert attribute(model, picked, 'heads')['L0H1'] < 0
    @claim('By hand')
    def test_hand(model):
        head = f"L1H{attribute(model, DISCOVER, 'heads').values[1].argmax()}"
        assert attribute(model, CONFIRM, 'heads')[head] > 0.3
    @claim('By a direction')
    @pytest.mark.parametrize('way', ['fitted', 'built'])
    def test_direction(model, way):
        texts = Texts([pair.clean for pair in DISCOVER])
        if way == 'fitted': direction = fit_direction(model, texts, 'L1.z', method='pca')
        else: direction = Direction('L1.z', model.activations(texts, 'L1.z').mean(axis=0))
        open(f'{way}-{model.name}', 'a').write(f'{direction.fingerprint} ')
        others = Texts([pair.clean for pair in CONFIRM])
        assert mean(np.abs(model.activations(others, direction)[:, 0])) > 0
    """
    cells = gated(claims, "permuted")[1]
    found = {claim: status for (claim, _), status in statuses(cells).items()}
    assert [found[name] for name in ("fixture", "address", "picked", "hand")] == [
        "lost moved",
        "lost",
        "kept",
        "unclear",
    ]
    assert "L1H1 by hand, where the baseline has L1H2" in cells["hand", "permuted"]["baseline"]["reason"]
    for way in ("fitted", "built"):
        (first,), (given, own) = ((project.path / f"{way}-{name}").read_text().split() for name in ("c", "permuted"))
        assert first == given != own


def test_what_would_only_repeat_the_baselines_choice_is_judged_on_the_models_own(gated):
    claims = """
    @pytest.fixture
    def head(model): return attribute(model, DISCOVER, 'heads').top(1, layers=[1])[0]
    @pytest.fixture
    def solved(model): return ALL[:9] if model.name == 'permuted' else ALL
    @claim('By an overlap')
    def test_overlap(model, head): assert Circuit([head]).overlap(['L1H2']) > 0.5
    @claim('By a plain fact beside evidence')
    def test_fact(model, head):
        assert head == 'L1H2'
        assert near(len(model.name) / 1e5 + 1) > 0
    @claim('By a cosine')
    def test_cosine(model):
        direction = fit_direction(model, Texts([pair.clean for pair in DISCOVER]), 'L1.z', method='pca')
        assert exact(np.square(direction.vectors[0][:8]).sum(), sites=['L1.z']) > 0
    @claim('By a count')
    def test_count(model, solved): assert len(solved) > 30
    @claim('By a share')
    def test_share(model, solved): assert exact(len(solved) / 36) > 0.8
    """
    code, cells = gated(claims, "rounded,permuted")
    assert code == 1
    assert {key: status for key, status in statuses(cells).items() if status != "kept"} == {
        (claim, "permuted"): "changed" if claim == "cosine" else "lost"
        for claim in ("overlap", "fact", "cosine", "count", "share")
    }
    (difference,) = cells["overlap", "permuted"]["baseline"]["differences"]
    assert (difference["before"], difference["after"]) == (1, 0)
    assert [gated(claims, model, "--mech-strict", "-k", "overlap")[0] for model in ("rounded", "permuted")] == [0, 1]


def test_sites_that_are_picked_by_hand_and_not_named_are_not_kept_once_their_sweep_has_changed(gated):
    claims = """
    @claim('By hand')
    def test_hand(model):
        head = f"L1H{attribute(model, DISCOVER, 'heads').values[1].argmax()}"
        assert Circuit([head]).faithfulness(model, CONFIRM, ablation='zero') > -100
    """
    assert list(statuses(gated(claims, "permuted,rounded")[1]).values()) == ["unclear", "kept"]


def test_a_healthy_model_is_not_failed_by_an_idle_alternative_a_small_look_or_a_split(gated):
    claims = """
    @claim('One of two')
    def test_any(model):
        rng, shift = np.random.default_rng(0), 0.001 * (model.name != 'c')
        big, idle = (mean(rng.normal(level, 0.005, 50) + shift * rng.normal(1, 0.2, 50)) for level in (0.8, 0))
        assert any_of([idle > 0.3, big > 0.3])
    @claim('It needs enough of a kind')
    def test_look(model):
        def test(some):
            if len(some) == 16 and model.name != 'c': raise NotApplicable('too few wrong answers')
            return mean(some) > 0
        assert decide(test, np.random.default_rng(0).normal(5, 1, 400))
    @pytest.fixture
    def halves(model): return (ALL[:30] if model.name == 'c' else ALL[5:]).split()
    @claim('On a half')
    def test_half(model, halves): assert attribute(model, halves[0], 'heads')['L0H1'] < 0
    """
    code, cells = gated(claims, "same")
    assert (code, cells["look", "same"]["verdict"]) == (0, "supported")
    assert [statuses(cells)[claim, "same"] for claim in ("any", "half")] == ["kept", "kept"]


def test_a_claim_that_never_ran_on_the_baseline_still_fails_where_it_is_refuted(gated):
    claims = HEAD + "\n    @claim('Its own', models='same')\n    def test_own(model): assert near({}) > 0"
    assert [gated(claims.format(level), "same", "--mech-strict")[0] for level in (-1, 1)] == [1, 0]
    gated.result.stdout.fnmatch_lines(["Not gated: 1 claim about other models."])


def test_a_claim_that_one_shard_could_not_gate_fails_the_merge(gated, project):
    claims = """
    @claim('It reads a file')
    def test_it(model):
        open('file').close()
        assert near(1) > 0
    """
    project.write(PAIRS + HEAD + claims)
    for name in ("same", "rounded"):
        project.run("--mech-baseline=c", "--mech-shard", f"--mech-models={name}", f"--mech-report=shards/{name}")
        (project.path / "file").touch()
    merged = project.run("--mech-merge=shards/*")
    assert merged.ret == 1
    merged.stdout.fnmatch_lines(["Not gated: 1 cell that did not run on this model.", "No shard gated test_it on s*"])


def test_where_the_shapes_differ_each_model_chooses_its_own_sites(gated):
    claims = """
    @claim('The last layer has a head that writes')
    def test_last(model):
        (head,) = attribute(model, DISCOVER, 'heads').top(1, layers=[model.n_layers - 1])
        assert attribute(model, CONFIRM, 'heads')[head] > -9
    """
    cell = gated(claims, "shorter")[1]["last", "shorter"]
    assert (cell["evidence"][0]["sites"][0][:2], cell["baseline"]["shapes"]) == ("L1", "layers 3 -> 2")
    gated.result.stdout.fnmatch_lines(["The shapes differ (layers 3 -> 2), so each model chose its own sites."])


def test_a_claim_about_the_baseline_gates_the_others_and_one_across_models_does_not(gated):
    claims = HEAD.replace("answer'", "answer', models='c', alternatives={'seed': [1]}") + (
        "\n    @pytest.fixture\n    def one(model): return {'x': 1}"
        "\n    @claim('Across', across='one')\n    def test_across(measurements): assert near(1) > 0"
    )
    assert statuses(gated(claims, "same", "--mech-controls")[1]) == {("head", "same"): "kept"}
    gated.result.stdout.fnmatch_lines(["Not gated: 1 claim across models."])


def test_a_gated_cell_brings_its_baseline_however_it_is_selected(gated, project):
    cell = gated(HEAD, "permuted,same")[1]["head", "permuted"]
    for flags in (["-k", "permuted"], ["--lf"], shlex.split(cell["command"])[1:2]):
        assert gated(HEAD, "permuted,same", *flags)[1]["head", "permuted"]["baseline"] == cell["baseline"]
    assert project.run(*shlex.split(cell["command"])[1:]).ret == 1


def test_shards_and_the_cache_give_the_same_gate(gated, project):
    whole = gated(HEAD, "rounded,permuted")[1]
    for name in ("rounded", "permuted", "permuted"):
        flags = [f"--mech-models={name}", f"--mech-report=shards/{name}", "--mech-cache", "--mech-cache-dir=cache"]
        project.run("--mech-baseline=c", "--mech-shard", *flags)
    merged = project.run("--mech-merge=shards/*", "--mech-strict", report=True)
    assert [cell["baseline"] for cell in project.json()["cells"] if cell["baseline"]] == [
        cell["baseline"] for cell in whole.values()
    ]
    assert merged.ret == 1
    merged.stdout.fnmatch_lines(["Fails in its shard: test_head on permuted is lost."])
    assert project.run("--mech-merge=shards/rounded", "--mech-strict").ret == 0


@pytest.mark.slow
def test_workers_give_the_same_gate(gated, project):
    whole = gated(HEAD + HEAD.replace("test_head", "test_again"), "rounded,permuted")[1]
    flags = "--mech-baseline=c", "--mech-models=rounded,permuted", "--mech-report=out"
    assert project.pytester.runpytest_subprocess("-n2", *flags).ret == 1
    assert [cell for cell in project.json()["cells"] if cell["baseline"]] == list(whole.values())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mech-baseline=a --mech-models=a", "no model to gate"),
        ("--mech-baseline=default --mech-models=a", "takes one model"),
        ("--mech-baseline= --mech-models=a", "is empty"),
        ("--mech-baseline=a --mech-models=b --mech-confirm", "confirms nothing"),
    ],
)
def test_a_gate_that_cannot_run_is_refused(project, flags, words):
    project.run(*flags.split()).stderr.fnmatch_lines([f"*{words}*"])


def test_the_command_needs_a_model_to_gate(capsys):
    assert main(["run", "--mech-baseline", "gpt2"]) == 2
    assert "Name the model to gate" in capsys.readouterr().err


def test_an_update_lists_a_threshold_that_it_lowered(project):
    for bar in (0.5, 0.2):
        project.write(f"@claim('It holds')\ndef test_it(): assert near(1) > {bar}")
        result = project.run("--mech-update", report=True)
    summary = (project.path / "out/summary.md").read_text()
    assert summary.startswith("# Recorded with --mech-update: 1 redefined")
    assert "threshold (&gt; 0.5 -&gt; &gt; 0.2)" in summary
    result.stdout.fnmatch_lines(["redefined: *threshold (> 0.5 -> > 0.2)*"])
