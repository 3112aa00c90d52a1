"""The manual's examples run, and its links and names are real."""

import ast
import inspect
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import mechtest
from mechtest.cli import main
from mechtest.fixtures import strategies
from mechtest.plugin.settings import OPTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOYS = re.search(r"## Train a toy.*?\n(?=## )", (ROOT / "docs/how-to.md").read_text(), re.DOTALL)[0]
MODULES = re.search(r"## Test any torch module.*?\n(?=## )", (ROOT / "docs/how-to.md").read_text(), re.DOTALL)[0]


def blocks(page, language):
    """Of a page, all but those on toys and on torch modules, which need other models."""
    text = page if isinstance(page, str) else page.read_text().replace(TOYS, "").replace(MODULES, "")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_the_how_to_trains_a_toy_and_claims_over_its_seeds(project):
    training, claims = blocks(TOYS, "python")
    exec(training, {})
    (project.path / "test_toys.py").write_text(claims)
    project.run("--mech-models=toys/seed-*", report=True).assert_outcomes(passed=4)
    assert [cell["evidence"][0]["n"] for cell in project.json()["cells"]] == [190, 190, 190, 3]


@pytest.mark.slow
@pytest.mark.rehearsal
def test_the_how_to_gives_a_classifier_and_an_encoder_decoder_their_columns(project):
    builders, claims = blocks(MODULES, "python")
    project.pytester.makepyfile(encoders=builders, test_encoders=claims)
    project.pytester.makepyprojecttoml(blocks(MODULES, "toml")[0])
    project.run("--mech-models=sentiment,t5", report=True).assert_outcomes(passed=2)
    assert project.json()["claims"][0]["outcome"] == "pass"


@pytest.mark.slow
def test_every_example_runs_and_its_claims_get_verdicts(project):
    for page in PAGES:
        if page.stem not in ("tutorial", "gating"):
            (project.path / f"test_{page.stem.replace('-', '_')}.py").write_text("\n\n".join(blocks(page, "python")))
    with (project.path / "test_how_to.py").open("a") as file:
        file.write("\ndef test_the_first_look(): assert len(look().tokens) == 4\n")
    result = project.run("--mech-models=gpt2,planted-writer", "--mech-update", report=True)
    assert result.ret == 0
    results = project.json()
    tested = {cell["claim"] for cell in results["cells"] if cell["verdict"] in ("supported", "refuted", "inconclusive")}
    # One pretrained model is too few for a claim that spans models.
    assert {claim["id"] for claim in results["claims"]} - tested <= {
        "test_accuracy_rises",
        "test_right_answers_are_shorter",
        "test_models_at_large",
        "test_the_first_mlps_are_alike",
        "test_a_family_does_it_alike",
    }
    assert len(tested) >= 7


@pytest.mark.slow
def test_the_tutorial_goes_from_an_empty_folder_to_a_red_run(project):
    (script,) = blocks(ROOT / "docs/tutorial.md", "python")
    exec(script, {})
    assert main(["explore", "agreement.csv", "--mech-models=gpt2"]) == 0
    assert project.run("--mech-register").ret == 0
    assert project.run("--mech-confirm", "--mech-update").ret == 0
    assert project.verdicts("findings.json")["test_agreement_five_heads", "openai-community/gpt2"] == "supported"
    pairs = project.path / "agreement.csv"
    pairs.write_text(pairs.read_text().replace(" the ", " several "))
    red = project.run("--mech-confirm", "--mech-strict")
    assert red.ret != 0
    assert "agreement.csv" in red.stdout.str() + red.stderr.str()


def test_the_example_of_a_projects_own_models_is_valid(tmp_path):
    from mechtest.runtime.loading.registry import Registry

    (tmp_path / "runs/checkpoint-1").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text(blocks(ROOT / "docs/models.md", "toml")[0])
    assert [spec.family for spec in Registry(tmp_path).expand(["lab"])] == ["ours", "ours", "gpt2"]


def test_the_reference_lists_every_public_name_and_flag():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in mechtest.__all__ if f"`{name}" not in text] == []
    assert [name for name in OPTIONS if f"`--mech-{name.replace('_', '-')}" not in text] == []


def function_named(name, owners):
    candidates = (getattr(each, name, None) for each in (*owners, mechtest, mechtest.fixtures, strategies))
    return next(each for each in candidates if callable(each))


def test_each_signature_in_the_reference_is_the_codes_own():
    """A method belongs to a class that its row names. A default, where one is shown, is the real one."""
    text, checked = (ROOT / "docs/reference.md").read_text().partition("## Flags")[0], 0
    for row in text.splitlines():
        owners = [getattr(mechtest, word) for word in re.findall(r"`([A-Z]\w+)", row) if word in mechtest.__all__]
        for name, written in re.findall(r"`(?:\w*\.)?(\w+)\(([^`]*)\)`", row):
            real = dict(inspect.signature(function_named(name, owners)).parameters)
            real = {key: each for key, each in real.items() if key != "self" and not key.startswith("_")}
            positional, _, keywords = (part.strip(", ") for part in f"{written}, ".partition("*, "))
            shown = [
                each.partition("=")
                for each in re.findall(r"[*\w]+(?:=(?:\(.*?\)|[^,]*))?", f"{positional}, {keywords}")
            ]
            assert [key.lstrip("*") for key, _, _ in shown] == list(real), (name, list(real))
            for key, _, default in shown:
                assert not default or ast.literal_eval(default) == real[key].default, (name, key)
            checked += 1
    assert checked > 90


def test_the_table_of_positions_has_every_methods_default():
    table = (ROOT / "docs/methods.md").read_text().partition("| Default `at` |")[2].partition("\n\n")[0]
    shown = {name: row.split('"')[1] for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row)}
    functions = {name: getattr(mechtest, name) for name in mechtest.__all__} | {
        "activations": mechtest.Model.activations
    }
    signatures = {name: inspect.signature(each) for name, each in functions.items() if inspect.isfunction(each)}
    assert shown == {
        name: each.parameters["at"].default for name, each in signatures.items() if "at" in each.parameters
    }


def test_every_import_is_declared():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", each)[0] for each in declared}
    sources = "\n".join(
        file.read_text() for name in ("mechtest", "fixtures", "hypotheses") for file in (ROOT / name).rglob("*.py")
    )
    imported = set(
        re.findall(r"^ *(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )", sources, re.MULTILINE)
    )
    providers = packages_distributions()
    for module in {"".join(each) for each in imported} - {*sys.stdlib_module_names, "mechtest"}:
        assert declared & {name.lower().replace("_", "-") for name in providers[module]}, module


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
