"""What an author needs to check a claim: the code that it runs, and the commit that holds it.

A report is published, so it shows only code that is: the claim's own file, what git tracks, and installed claims.
"""

import inspect
import subprocess
import textwrap
from collections.abc import Callable
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from mechtest.plugin import syntax
from mechtest.plugin.marker import Declared
from mechtest.plugin.reach import Reach

#: Of mechtest itself, the code that belongs to a claim.
_OURS = ("mechtest.hypotheses", "mechtest.fixtures")


def source_of(function: Any) -> str:
    try:
        return inspect.cleandoc("\n" + inspect.getsource(inspect.unwrap(function)))
    except (OSError, TypeError):
        return ""


def commit_of(file: Path) -> str:
    """The commit that is checked out, with a + if any Python in the repository differs from it."""
    commit = _git(file, "rev-parse", "--verify", "HEAD").strip() if is_tracked(file) else ""
    return commit and commit + "+" * bool(_git(file, "status", "--porcelain", "--", ":/*.py"))


def is_tracked(file: Path) -> bool:
    return bool(_git(file, "--literal-pathspecs", "ls-files", "--", file.name))


def _git(beside: Path, *words: str) -> str:
    try:
        return subprocess.run(["git", *words], cwd=beside.parent, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def helpers_of(item: pytest.Function, declared: Declared, tracked: Callable[[Path], bool]) -> dict[str, str]:
    """By module and name, the source of each fixture, function and constant that a claim reaches outside libraries."""
    package = item.module.__name__.partition(".")[0]

    def is_own(module: ModuleType) -> bool:
        name, file = module.__name__, getattr(module, "__file__", None)
        if name.partition(".")[0] == "mechtest":
            return name.startswith(_OURS)
        if not file or syntax.is_library(file):
            return bool(file) and name.partition(".")[0] == package
        return module is item.module or tracked(Path(file))

    return {
        f"{Path(str(module.__file__)).name}: {name}": "\n".join(_text(module, node) for node in statements)
        for module, name, statements, _ in Reach(item, declared, is_own).definitions.values()
    }


def _text(module: ModuleType, node: Any) -> str:
    first = min(start.lineno for start in (node, *getattr(node, "decorator_list", ())))
    lines = decode_source(syntax.source_of(str(module.__file__))).split("\n")
    return textwrap.dedent("\n".join(lines[first - 1 : node.end_lineno]))
