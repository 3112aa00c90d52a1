import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from mechtest.cli import main
from mechtest.plugin.marker import CASE, Role
from mechtest.results.findings_file import read_findings

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("words", "shown"), [(["--help"], "usage:"), (["run", "--help"], "usage:"), (["claims"], "sinks")]
)
def test_help_and_the_list_of_claims_load_no_model_library(words, shown):
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("mechtest"), *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown in done.stdout
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)


def test_every_bundled_cell_on_the_default_models_is_recorded(keeps_libraries, pytester):
    """`mechtest run` fails on a refuted cell that is new, and `make report` pools other models than it does."""
    path = ROOT / "hypotheses/findings.json"
    items, _ = pytester.inline_genitems(path.parent, "-p", "no:cacheprovider")
    cells = {
        (*case.blank.key[:2], " + ".join(sorted(spec.name for spec in case.target.specs)))
        for case in (item.stash[CASE] for item in items)
        if (case.role is Role.CELL and case.spec) or (case.role is Role.ACROSS and len(case.target.specs) > 1)
    }
    assert len(cells) > 300
    assert sorted(cells - {key[:3] for key in read_findings(path).cells}) == []


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "capitals.csv").write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("capitals.csv", "mine")]
    assert "Nothing was written" in capsys.readouterr().err


def test_models_lists_sizes_sets_and_what_is_on_disk(gpt2, capsys):
    assert main(["models"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"openai-community/gpt2 +gpt2 +124M +yes", output)
    assert re.search(r"Qwen/Qwen2.5-3B +qwen +3.1B", output)
    assert "Set circuits-paper: Qwen2.5-3B" in output


@pytest.mark.parametrize(
    ("words", "hint"), [(["reprot"], "Did you mean 'report'"), (["report", "nowhere"], "Cannot read")]
)
def test_a_mistake_gets_one_line_and_no_traceback(words, hint, capsys):
    assert main(words) == 2
    assert hint in capsys.readouterr().err


def test_the_workflow_needs_no_variable_and_caches_no_weights_beside_a_token():
    job = yaml.safe_load((ROOT / "mechtest/starter/claims.yml").read_text())["jobs"]["claims"]
    cache, install = (next(step for step in job["steps"] if word in str(step)) for word in ("actions/cache", "Install"))
    assert (job["env"]["HAS_TOKEN"], cache["if"]) == ("${{ secrets.HF_TOKEN != '' }}", "env.HAS_TOKEN != 'true'")
    for url, said in (("a.whl", "install a.whl"), ("", "a fork gets no variables")):
        script = f'pip() {{ echo "$@"; }}; MECHTEST_URL={url}; {install["run"]}'
        assert (
            said
            in subprocess.run(
                ["bash", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ).stdout
        )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflow_passes_actionlint():
    assert subprocess.run(["actionlint", ROOT / "mechtest/starter/claims.yml"]).returncode == 0


@pytest.mark.slow
def test_the_wheel_runs_its_claims_and_a_new_project_from_another_folder(tmp_path):
    source, home, work = (tmp_path / name for name in ("source", "venv", "work"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "reports"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    python, (wheel,) = home / "bin/python", (source / "dist").iterdir()
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "-q", "--no-deps", "--no-compile", wheel], check=True)
    # Borrow the dependencies. A path listed in a .pth file does not bring the editable checkout with it.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work.mkdir()

    def run(*command, **environment):
        done = subprocess.run(command, cwd=work, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def installed():
        return {path: path.stat().st_mtime_ns for path in packages.rglob("*.*") if "__pycache__" not in path.parts}

    before = installed()
    claim = "test_comparison_roles.py::test_comparison_is_localized"
    output = run(
        home / "bin/mechtest", "run", claim, "--mech-models=planted-relay", "--mech-update", "--mech-report=out"
    )
    assert "1 xfailed" in output
    assert "PytestAssertRewriteWarning" not in output
    assert str(packages) in output
    assert installed() == before
    assert not list(packages.rglob("test_*.pyc"))
    assert (work / "mechtest-findings.json").exists()
    assert (work / "out/index.html").exists()

    run(home / "bin/mechtest", "init")
    assert "4 passed" in run(python, "-m", "pytest", OMP_NUM_THREADS="1")


LAB = {
    "pyproject.toml": re.search(
        r"```toml\n(\[project\]\nname = \"lab-claims.*?)```", (ROOT / "docs/how-to.md").read_text(), re.DOTALL
    )[1],
    "lab_claims/__init__.py": "",
    "lab_claims/helpers.py": "from mechtest import any_of\ndef some(found): assert any_of(e > 0 for e in found)",
    "lab_claims/test_sinks.py": '''"""The lab's own."""
import os
from lab_claims.helpers import some
from mechtest import Estimate, claim

@claim("The lab's level is above 0")
def test_sinks_on_natural_text():
    level = float(os.environ.get("LEVEL", 5))
    some([Estimate(0, -1, 1, 30), Estimate(level, level - 1, level + 1, 30)])
''',
}


@pytest.mark.slow
def test_an_installed_package_of_claims_runs_by_name_against_its_own_findings(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site-packages", "work"))
    for name, text in LAB.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    work.mkdir()

    def run(*words, folder=work, **environment):
        environment = os.environ | {"PYTHONPATH": str(site)} | environment
        return subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)

    assert run("-m", "pytest", "--mech-update", folder=source).returncode == 0
    built = run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source)
    assert built.returncode == 0, built.stderr
    command = Path(sys.executable).with_name("mechtest")
    assert "  lab:test_sinks_on_natural_text: The lab's level is above 0" in run(command, "claims").stdout
    same = run(command, "run", "lab", "--mech-strict", "--mech-report=out")
    assert same.returncode == 0, same.stdout
    (cell,) = json.loads((work / "out/results.json").read_text())["cells"]
    assert (cell["claim"], cell["verdict"]) == ("lab:test_sinks_on_natural_text", "supported")
    flipped = run(command, *shlex.split(cell["command"])[1:], LEVEL="-5")
    assert (flipped.returncode, "flipped: lab:test_sinks_on_natural_text" in flipped.stdout) == (1, True), (
        flipped.stdout
    )
    both = run(command, "run", "test_sinks.py", "lab", "--collect-only", "-q").stdout
    assert "attention/test_sinks.py::test_sinks_on_natural_text" in both
    assert "lab/test_sinks.py::test_sinks_on_natural_text" in both


def test_the_starter_workflow_deploys_one_at_a_time_and_can_be_run_again():
    claims, gate, publish = yaml.safe_load((ROOT / "mechtest/starter/claims.yml").read_text())["jobs"].values()
    assert '--mech-baseline="$RELEASED" --mech-models="$CANDIDATE"' in gate["steps"][-2]["run"]
    assert publish["concurrency"] == {"group": "pages", "cancel-in-progress": False}
    assert claims["steps"][-1]["with"]["name"] == claims["outputs"]["artifact"] == "pages-${{ github.run_attempt }}"
    assert publish["steps"][0]["with"]["artifact_name"] == "${{ needs.claims.outputs.artifact }}"
