"""Columns that a function of the project builds."""

import pytest

BUILDERS = """
    import torch, transformers, mechtest

    def plain():
        net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2))
        net[0].bias.data += 5
        return net

    def classifier():
        net = transformers.AutoModelForSequenceClassification.from_pretrained(FOLDER)
        return net, transformers.AutoTokenizer.from_pretrained(FOLDER)

    def causal():
        return transformers.AutoModelForCausalLM.from_pretrained(FOLDER), transformers.AutoTokenizer.from_pretrained(FOLDER)

    def edited():
        return mechtest.intervene(mechtest.load_model(FOLDER), {'L0H0': 0})

    def broken():
        return {}['weights']

    def nothing():
        pass
"""  # noqa: E501
HOOKED = """
    import torch

    @claim('Its hidden units are active')
    def test_active(model, mech_seed):
        seen = []
        model.net[1].register_forward_hook(lambda _, __, output: seen.append(output))
        model.net(torch.randn(40, 4, generator=torch.Generator().manual_seed(mech_seed)))
        assert mean(seen[0].mean(dim=1)) > 2
"""


@pytest.fixture
def built(project, folder_of):
    project.pytester.makepyfile(makers=f"    FOLDER = {str(folder_of())!r}\n{BUILDERS}")
    with (project.path / "pyproject.toml").open("a") as file:
        for name in ("plain", "classifier", "causal", "edited", "broken", "nothing", "absent"):
            file.write(f'\n{name} = {{ build = "makers:{name}", family = "ours" }}')
    return project


def by_model(project):
    return {cell["model"]: cell for cell in project.json()["cells"]}


def test_any_module_gets_findings_controls_and_a_confirmation(built):
    built.write(HOOKED)
    assert built.run("--mech-models=plain", "--mech-update", "--mech-controls", report=True).ret == 0
    cell = by_model(built)["plain"]
    assert (cell["family"], cell["verdict"], cell["controls"]) == ("ours", "supported", {"untrained": "refuted"})
    for flags in (["--mech-strict"], ["--mech-register"], ["--mech-confirm", "--mech-update"]):
        assert built.run("--mech-models=plain", *flags).ret == 0
    recorded = built.json("findings.json")["cells"]
    assert [each["stage"] for each in recorded] == ["confirmed", "exploratory"]
    assert recorded[0]["setup"]["weights"] == recorded[1]["setup"]["weights"]


def test_our_methods_measure_what_they_can_and_each_failure_stays_in_its_column(built):
    built.write("@claim('It prefers one')\ndef test_it(model): assert logit_diff(model, PAIRS) > -99")
    assert built.run("--mech-models=broken,nothing,absent,plain,classifier,causal,edited,a", report=True).ret == 1
    cells = by_model(built)
    assert cells["causal"]["evidence"] == cells["a"]["evidence"] != cells["edited"]["evidence"]
    assert (cells["edited"]["verdict"], cells["edited"]["setup"]["edits"]) == ("supported", "L0H0 set to 0")
    assert {cell["family"] for name, cell in cells.items() if name != "a"} == {"ours"}
    for name, words in {
        "broken": "makers:broken raised KeyError at line",
        "nothing": "returned a NoneType",
        "absent": "has no attribute 'absent'",
        "plain": "can still measure `model.net`",
        "classifier": "is a classifier",
    }.items():
        assert (cells[name]["verdict"], words in cells[name]["reason"]) == ("error", True), cells[name]["reason"]


@pytest.mark.parametrize("name", ["plain", "causal", "a"])
def test_a_claim_that_changes_the_module_leaves_the_next_its_own(built, name):
    built.write("""
        @claim('It is as it was built')
        @pytest.mark.parametrize('turn', [0, 1])
        def test_it(model, turn):
            weight = next(model.net.parameters())
            total, training = float(weight.detach().abs().sum()), model.net.training
            weight.data.zero_()
            assert total > 0 and not training
    """)
    built.run(f"--mech-models={name}").assert_outcomes(passed=2)


def test_a_choice_on_a_built_model_still_spends_its_prompts(built):
    built.write("""
        @claim('It tests where it chose')
        def test_it(model):
            (head,) = attribute(model, PAIRS, 'heads').top(1)
            assert patch(model, PAIRS, str(head), normalize=False) > -99
    """)
    built.run("--mech-models=causal,edited", report=True)
    assert ["that selected it" in cell["reason"] for cell in built.json()["cells"]] == [True, True]


def test_a_build_must_name_a_function(project):
    project.pytester.makepyprojecttoml('[tool.mechtest.models]\nx = { build = "makers.py" }')
    project.run("--mech-models=x").stderr.fnmatch_lines(['*build = "module:function"*'])
