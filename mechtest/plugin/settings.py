"""The flags. Each is also an ini option, and the flag wins."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from mechtest.core import MechtestError, check_choice, nearest
from mechtest.results.cells import Stage

#: name: (metavar, or None for a switch; default; help)
OPTIONS: dict[str, tuple[str | None, Any, str]] = {
    "models": ("A,B", "", "models, sets, folders or globs to run claims on"),
    "baseline": ("MODEL", "", "gate the other models against this one, on its prompts, sites and directions"),
    "device": ("DEVICE", "auto", "auto, cpu, cuda, cuda:N, or split to spread a model over all GPUs"),
    "dtype": ("DTYPE", "float32", "float32, bfloat16 or float16"),
    "seed": ("N", 0, "seed of generated prompts and random draws"),
    "alpha": ("P", 0.05, "intervals cover 1 - alpha"),
    "strict": (None, False, "fail on cells that are unavailable, new, redefined, untested, stale, amended or unclear"),
    "report": ("DIR", "", "write results.json and the reports here"),
    "findings": ("FILE", "findings.json", "the recorded findings"),
    "update": (None, False, "merge this run into the recorded findings"),
    "controls": (None, False, "rerun each supported claim in its wrong versions"),
    "register": (None, False, "seal the selected claims in the findings, and run nothing"),
    "confirm": (None, False, "run sealed claims on fresh prompts"),
    "cache": (None, False, "keep measurements on disk"),
    "cache_dir": ("DIR", "~/.cache/mechtest", "where --mech-cache keeps them"),
    "cache_mb": ("MB", 2000.0, "size limit of that cache"),
    "batch_mb": ("MB", "", "memory budget of one batch; by default 256, or a quarter of a GPU's free memory"),
    "shard": (None, False, "measure for claims that span models, and leave their verdicts to --mech-merge"),
    "merge": ("A,B", "", "take cells from these shards' report folders or globs, and load no model"),
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("mechtest", "claims about models")
    for name, (metavar, default, text) in OPTIONS.items():
        flag = f"--mech-{name.replace('_', '-')}"
        text += f" (default: {default})" if metavar and default != "" else ""
        if metavar:
            group.addoption(flag, metavar=metavar, help=text, action="append" if metavar == "A,B" else "store")
        else:
            group.addoption(flag, action="store_true", default=None, help=text)
        kind: Any = {None: "bool", "A,B": "linelist"}.get(metavar, "string")
        parser.addini(f"mech_{name}", text, type=kind, default=None)
    parser.addini("mech_command", "how reports spell the command that reruns a cell", default="pytest")
    parser.addini("mech_packages", "whether installed packages' claims run under their names", "bool", default=False)


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except MechtestError as error:
        raise pytest.UsageError(str(error)) from None


class Settings:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.models, self.merge = self._list("models"), self._list("merge")
        self.device, self.dtype = str(self._get("device")), str(self._get("dtype"))
        self.seed = int(self._number("seed", int, -1, 2**32))
        self.alpha = self._number("alpha", float, 0, 0.5)
        self.cache_mb = self._number("cache_mb", float, 0, math.inf)
        self.batch_mb = self._number("batch_mb", float, 0, math.inf) if self._get("batch_mb") != "" else None
        self.strict, self.update, self.controls, self.cache, self.shard = (
            bool(self._get(name)) for name in ("strict", "update", "controls", "cache", "shard")
        )
        self.register, self.confirm = bool(self._get("register")), bool(self._get("confirm"))
        if self.register and self.confirm:
            raise MechtestError("A seal is dated by its commit. Run --mech-register, commit, and then --mech-confirm.")
        self.baseline = str(self._get("baseline")).strip()
        if not self.baseline and config.getoption("mech_baseline") is not None:
            raise MechtestError("--mech-baseline is empty. Name the model to compare with, or leave it out.")
        if self.baseline and self.confirm:
            raise MechtestError(
                "A gate runs on the baseline's prompts, so it confirms nothing. Run --mech-confirm on its own."
            )
        self.stage: Stage = "confirmed" if self.confirm else "exploratory"
        self.findings, self.cache_dir = self._path("findings"), self._path("cache_dir")
        self.report = self._path("report") if self._get("report") else None
        self.merge_from = self._base("merge")
        check_choice("--mech-dtype", self.dtype, ("float32", "bfloat16", "float16"))
        if self.report and self.report.exists() and not self.report.is_dir():
            raise MechtestError(f"--mech-report takes a folder, but {self.report} is a file. Name a folder.")

    def _get(self, name: str) -> Any:
        given = self._config.getoption(f"mech_{name}")
        given = self._config.getini(f"mech_{name}") if given is None else given
        return OPTIONS[name][1] if given is None else given

    def _list(self, name: str) -> list[str]:
        lines = self._get(name)
        names = [part.strip() for line in lines for part in line.split(",") if part.strip()]
        if not names and self._config.getoption(f"mech_{name}") is not None:
            raise MechtestError(f"--mech-{name} is empty. Give a list separated by commas, or leave it out.")
        return names

    def _number(self, name: str, kind: type, above: float, below: float) -> float:
        try:
            if above < (number := kind(self._get(name))) < below:
                return number
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise MechtestError(
            f"--mech-{name.replace('_', '-')} is {self._get(name)!r}; expected {noun} above {above} and below {below}."
        )

    def _base(self, name: str) -> Path:
        """A flag's path starts where pytest was run; an ini option's, at the project's root."""
        flagged = self._config.getoption(f"mech_{name}") is not None
        return self._config.invocation_params.dir if flagged else self._config.rootpath

    def _path(self, name: str) -> Path:
        return Path(os.path.abspath(self._base(name) / os.path.expanduser(self._get(name))))


def refuse_misspelt_flags(args: list[str]) -> None:
    flags = [f"--mech-{name.replace('_', '-')}" for name in OPTIONS]
    for given in (arg.partition("=")[0] for arg in args if arg.startswith("--mech-")):
        if given not in flags and (guess := nearest(given, flags, cutoff=0.85)):
            raise pytest.UsageError(f"There is no option {given}.{guess}")


def refuse_paths_taken_for_tests(config: pytest.Config) -> None:
    """pytest finds the project's root before it knows our flags, and takes a flag's value for a test path.

    One outside the project would lose its ini options and its findings, and xdist would copy any to other machines.
    """
    args, here = list(map(str, config.invocation_params.args)), config.invocation_params.dir
    given, root = config.known_args_namespace, config.rootpath
    in_project = given.inifilename or root.is_relative_to(here) or (config.inipath and here.is_relative_to(root))
    valued = {f"--mech-{name.replace('_', '-')}" for name, (metavar, _, _) in OPTIONS.items() if metavar}
    for flag, value in pairwise(args):
        path = Path(os.path.abspath(here / value))
        if (
            flag in valued
            and os.path.exists(path)
            and (getattr(given, "tx", None) or not (in_project or path.is_relative_to(here)))
        ):
            raise pytest.UsageError(f"pytest takes {value} for a folder of tests. Write {flag}={value}, with no space.")
