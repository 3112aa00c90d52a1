"""The `mechtest` command. Each subcommand imports what it needs, so `--help` answers at once."""

import argparse
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechtest.core import MechtestError, check_choice, printable

if TYPE_CHECKING:
    from mechtest.runtime.loading.registry import Spec

OWN_FINDINGS = Path("mechtest-findings.json")
STARTER = {
    "test_claims.py": "test_claims.py",
    "capitals.csv": "capitals.csv",
    ".github/workflows/claims.yml": "claims.yml",
}

#: For each founding paper: its models, and what selects its claims.
PAPERS = {
    "comparison": ("circuits-paper", ["comparison", "-m", "mech_in_scope"]),
    "graphs": ("graphs-paper", ["test_attention_graphs.py", "-m", "not mech_alternative"]),
}
PAPER_HELP = f"""Run a founding paper's claims on its own models, in bfloat16 and with controls. It first says what that
needs, and with --plan it stops there. Findings go to ./{OWN_FINDINGS}, and the report to ./NAME-report.
After a kill, the same command resumes from the cache. Other arguments go to pytest, as --mech-device split does."""

RUN_HELP = f"""Run the bundled claims, and those of installed packages; a package's name runs its own alone.
Other arguments go to pytest: try --mech-models gpt2, -k induction,
--mech-report DIR, or a file such as test_induction.py; `pytest --help` lists them all. `mechtest claims` lists the
claims. Slow ones run only if -k or a file picks them, or with -m "".
--mech-baseline A --mech-models B gates B against A, with no findings needed.
Otherwise, findings are compared with ./{OWN_FINDINGS}, which --mech-update
starts, or else with those that came with the claims."""

EXPLORE_HELP = """Look at how some models do a task, on half of a file of pairs. It writes a page of what it saw, a test
file of drafted claims, and a copy of the pairs, and overwrites nothing. It exits 1 if there was nothing to draft."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mechtest", description="Claims about a model's internals, as tests.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run the bundled claims", description=RUN_HELP)
    paper = commands.add_parser("paper", help="run a founding paper on its own models", description=PAPER_HELP)
    paper.add_argument("name", choices=PAPERS)
    paper.add_argument(
        "--plan", action="store_true", help="only say what it would download, and how much memory it needs"
    )
    explore = commands.add_parser("explore", help="draft claims from a file of pairs", description=EXPLORE_HELP)
    explore.add_argument("file", type=Path, help="with the columns clean, corrupt, answer and foil")
    explore.add_argument("--mech-models", dest="models", default="gpt2,pythia-160m", metavar="A,B")
    explore.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="default: this folder")
    explore.add_argument("--tokenizer", metavar="MODEL", help="whose token ids the file holds, as tokenizer=")
    explore.add_argument("--column", action="append", default=[], metavar="OURS=THEIRS", help="as columns=")
    explore.add_argument("--add-space", action="store_true", help="before each answer and foil, as add_space=True")
    init = commands.add_parser("init", help="write a small project of your own")
    init.add_argument("folder", nargs="?", type=Path, default=Path())
    report = commands.add_parser("report", help="rebuild the reports from one results file, or merge several")
    report.add_argument("results", nargs="+", type=Path, help="a results.json, or its folder")
    report.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: the folder of a single input")
    report.add_argument("-v", "--verbose", action="store_true", help="print every cell and note")
    forest = commands.add_parser("forest", help="draw one claim's estimates as a PDF or an SVG, for a paper")
    forest.add_argument("results", type=Path, help="a results.json, or its folder")
    forest.add_argument("claim", help="its id, which by default is its function's name")
    forest.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="ends in .pdf or .svg")
    diff = commands.add_parser("diff", help="show what changed between two results or findings files; 1 if anything")
    diff.add_argument("before", type=Path)
    diff.add_argument("after", type=Path)
    commands.add_parser("claims", help="list the bundled and installed claims, and load nothing")
    commands.add_parser("models", help="list models and sets, their sizes, and which are on disk")
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words and not words[0].startswith("-"):
            check_choice("command", words[0], commands.choices)
        if words[:1] == ["run"] and not {"-h", "--help"} & set(words):
            return _run(words[1:])
        if words[:1] == ["paper"]:
            given, others = parser.parse_known_args(words)
            return _paper(given.name, given.plan, others)
        options = vars(parser.parse_args(words))
        run = {
            "explore": _explore, "init": _init, "report": _report, "forest": _forest, "diff": _diff,
            "claims": _claims, "models": _models,
        }  # fmt: skip
        return run[options.pop("command")](**options)  # type: ignore[operator]
    except (MechtestError, OSError) as error:
        print(f"mechtest: {printable(error)}", file=sys.stderr)
        return 2


def _run(arguments: list[str]) -> int:
    # Python and pytest would both leave bytecode in the installed package.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    import pytest

    from mechtest.plugin.packages import installed

    bundled = Path(str(resources.files("mechtest.hypotheses")))
    folders = [bundled, *(package.folder for package in installed())]
    files = {name: file for package in installed() for name, file in package.files().items()}
    files |= {package.name: package.folder for package in installed()} | {"comparison": bundled / "comparison"}
    files |= {
        name: file for file in bundled.rglob("test_*.py") for name in (file.name, file.relative_to(bundled).as_posix())
    }
    given, chosen = [], []
    for before, word in pairwise(["", *arguments]):
        name = word.partition("::")[0]
        is_value = before in ("--deselect", "-k", "-m", "--mech-report", "--mech-models", "--mech-baseline")
        given.append(word.replace(name, str(files[name]), 1) if name in files and not is_value else word)
        if given[-1].startswith(tuple(map(str, folders))) and before != "--ignore":
            chosen.append(given[-1])
    flags = {word.partition("=")[0] for word in given}
    if "--mech-baseline" in flags and not {"--mech-models", "--mech-merge"} & flags:
        raise MechtestError("Name the model to gate too, as in --mech-baseline gpt2 --mech-models path/to/tuned.")
    defaults = ["-c", str(bundled / "bundled.ini"), *([] if chosen else map(str, folders))]
    if not any("::" in word for word in chosen):
        picked = chosen or any(word.startswith("-k") for word in given)
        defaults += ["-m", "not mech_alternative" if picked else "not slow and not mech_alternative"]
    if not any(word.startswith("--mech-findings") for word in given):
        if {"--mech-update", "--mech-register"} & set(given) and not OWN_FINDINGS.exists():
            shutil.copyfile(bundled / "findings.json", OWN_FINDINGS)
        defaults += ["--mech-findings", str(OWN_FINDINGS)] if OWN_FINDINGS.exists() else []
    return int(pytest.main([*defaults, *given]))


def _paper(name: str, plan: bool, others: list[str]) -> int:
    from rich import print

    from mechtest.runtime.loading.registry import Registry, memory_for

    models, selection = PAPERS[name]
    # As in pytest, a list of the user's own takes the place of the paper's.
    flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_argument("--mech-models", default=models)
    given, others = flags.parse_known_args(others)
    specs = Registry().expand(given.mech_models.split(","))
    sizes = {spec: 2 * (spec.parameters or 0) for spec in specs}
    fetched = {spec: 0 if _is_on_disk(spec) else size for spec, size in sizes.items()}
    gated = [spec for spec in specs if spec.gated and fetched[spec]]
    rows = [(it.name, _gib(fetched[it]), _gib(memory_for(sizes[it])), "yes" * (it in gated)) for it in specs]
    print(_table(("Model", "To download", "Memory", "Gated"), rows))
    print(
        f"It will download about {_gib(sum(fetched.values()))}, and hold one model at a time, which takes up to "
        f"{_gib(memory_for(max(sizes.values())))}. --mech-device split spreads a model over all GPUs."
    )
    if gated:
        print(f"Accept the licences of the {len(gated)} gated models on their pages, and set HF_TOKEN.")
    safe = ["--mech-dtype=bfloat16", "--mech-cache", "--mech-controls", "--mech-update", f"--mech-report={name}-report"]
    return 0 if plan else _run([*selection, f"--mech-models={given.mech_models}", *safe, *others])


def _gib(count: float) -> str:
    return f"{count / 2**30:.0f} GiB"


def _is_on_disk(spec: "Spec") -> bool:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{spec.hub_name.replace('/', '--')}", "snapshots")
    return any(spec.folder.glob("*.safetensors") if spec.folder else snapshots.glob("*/*.safetensors"))


def _where(spec: "Spec") -> str:
    return "built in" if spec.planted else "made in code" if spec.build else "yes" if _is_on_disk(spec) else "no"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> object:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow = "fold"
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row))
    return table


def _explore(column: list[str], **options: Any) -> int:
    if bad := [each for each in column if "=" not in each]:
        raise MechtestError(f"--column takes our name and then the file's, as in clean=prompt; got {bad[0]!r}.")
    from mechtest.explore.command import explore

    return explore(columns=dict(each.split("=", 1) for each in column), **options)


def _init(folder: Path) -> int:
    if taken := [str(folder / name) for name in STARTER if os.path.lexists(folder / name)]:
        raise MechtestError(
            f"Nothing was written, because {', '.join(taken)} would be overwritten. Name another folder."
        )
    for name, source in STARTER.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("starter") / source, folder / name)
        print(f"Wrote {folder / name}")
    print("Run `pytest` there to judge the claims. test_claims.py lists the steps from there to a confirmed finding.")
    return 0


def _report(results: list[Path], output: Path | None, verbose: bool) -> int:
    from mechtest.report.files import write_reports
    from mechtest.report.terminal import render
    from mechtest.results.merging import merge
    from mechtest.results.storage import results_file

    if output is None and len(results) > 1:
        raise MechtestError("Merging would overwrite one of its inputs. Name a folder for the result with --output.")
    merged = merge(results)
    if output is None and results_file(results[0]).name != "results.json":
        raise MechtestError(f"{results[0]} is not in a report folder. Name one with --output.")
    folder = output or results_file(results[0]).parent
    write_reports(merged, folder)
    print(render(merged, shutil.get_terminal_size().columns, colour=sys.stdout.isatty(), verbose=verbose), end="")
    print(f"Wrote the report to {folder / 'index.html'}.")
    return 0


def _forest(results: Path, claim: str, output: Path) -> int:
    from mechtest.report.forest_file import write_forest
    from mechtest.results.merging import merge

    write_forest(merge([results]), claim, output)
    print(f"Wrote {output}.")
    return 0


def _diff(before: Path, after: Path) -> int:
    from mechtest.results import findings, storage
    from mechtest.results.findings_file import parse_findings

    paths = [storage.results_file(path) for path in (before, after)]
    old, new = (parse_findings(storage.read_bytes(path), path, results_too=True).cells for path in paths)
    changes = findings.diff(old, new, {})
    print("\n".join(map(printable, changes)) or "Nothing changed.")
    return int(bool(changes))


def _claims() -> int:
    """From the files' text, since importing them would import torch."""
    import ast

    from mechtest.plugin.packages import installed

    bundled = Path(str(resources.files("mechtest.hypotheses")))
    files = [("", file.relative_to(bundled).as_posix(), file) for file in sorted(bundled.rglob("test_*.py"))]
    files += [(f"{package.name}:", *named) for package in installed() for named in package.files().items()]
    for prefix, name, file in files:
        tree = ast.parse(file.read_bytes())
        print(printable(f"{name}: {(ast.get_docstring(tree) or '').partition(chr(10))[0]}"))
        for test in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            for call in (decorator for decorator in test.decorator_list if isinstance(decorator, ast.Call)):
                # A file may wrap `claim`, to give its claims their usual options.
                states = call.args or any(keyword.arg == "statement" for keyword in call.keywords)
                if states and test.name.startswith("test") and not ast.unparse(call.func).startswith("pytest."):
                    given = dict(zip(["statement"], call.args, strict=False)) | {
                        keyword.arg: keyword.value for keyword in call.keywords
                    }
                    said = {
                        key: node.value if isinstance(node, ast.Constant) else ast.unparse(node)
                        for key, node in given.items()
                    }
                    print(printable(f"  {prefix}{said.get('id', test.name)!s}: {said.get('statement')!s}"))
    print("Try one on your model with: mechtest run -k sinks --mech-models path/to/checkpoint")
    return 0


def _models() -> int:
    from rich import print
    from rich.text import Text

    from mechtest.runtime.loading.registry import Registry

    registry, rows = Registry(), []
    for spec in registry.expand(registry.models):
        millions = (spec.parameters or 0) / 1e6
        size = f"{millions / 1000:.3g}B" if millions >= 1000 else f"{millions:.3g}M" if millions else ""
        rows.append((spec.name, spec.family or "", size, _where(spec)))
    print(_table(("Model", "Family", "Parameters", "On disk"), rows))
    for name, members in registry.sets.items():
        print(Text(printable(f"Set {name}: {', '.join(members)}")))
    return 0
