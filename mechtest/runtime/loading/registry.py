"""From what a user types to the models it means. Nothing here touches the network or torch."""

import glob
import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from mechtest.core import MechtestError, check_choice, nearest
from mechtest.results.cells import natural_order

_ENTRY_TYPES: dict[str, Any] = {
    "family": str, "parameters": int | float, "instruct": bool, "path": str, "system": str, "gated": bool,
    "build": str,
}  # fmt: skip


@dataclass(frozen=True)
class Spec:
    """One model. `name` keys its cells; what is None is read from the model when it loads."""

    name: str
    family: str | None = None
    parameters: float | None = None
    instruct: bool | None = None
    folder: Path | None = None
    builder: str | None = None
    untrained: bool = False
    #: The system prompt for questions. With None, the chat template's own stays.
    system: str | None = None
    #: Whether the hub asks for its licence to be accepted first.
    gated: bool = False
    #: The fixtures of the one task that a planted model knows.
    tasks: tuple[str, ...] = ()
    #: "module:function" of the user's, which makes it, and the folder from which that is imported.
    build: str | None = None
    project: Path | None = None
    #: A transformers model that the user holds in memory, and its tokenizer.
    held: tuple[Any, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def planted(self) -> bool:
        return self.builder is not None

    @property
    def hub_name(self) -> str:
        return self.name.partition("@")[0]

    @property
    def revision(self) -> str | None:
        return self.name.partition("@")[2] or None


class Registry:
    """The built-in models and sets, with those under [tool.mechtest] in the nearest pyproject.toml."""

    def __init__(self, start: Path | None = None) -> None:
        start = (start or Path.cwd()).resolve()
        self.models: dict[str, Spec] = {}
        self.sets: dict[str, list[str]] = {}
        built_in = Path(__file__).with_name("registry.toml")
        data = _toml(built_in)
        for name, entry in data.pop("planted").items():
            self.models[name] = Spec(
                name, "planted", instruct=False, builder=entry["builder"], tasks=(*entry["tasks"],)
            )
        for name, family in data.pop("toys").items():
            folder = Path(str(resources.files("mechtest.fixtures")), "toys", name)
            self.models[name] = Spec(name, family, instruct=False, folder=folder)
        data.pop("systems")
        self._add(data, built_in, instruct=False)
        self.root = start
        for folder in (start, *start.parents):
            if (project := folder / "pyproject.toml").is_file():
                self.root = folder
                self._add(_toml(project).get("tool", {}).get("mechtest", {}), project, instruct=None)
                break

    def _add(self, data: dict[str, Any], file: Path, instruct: bool | None) -> None:
        for table in data:
            check_choice(f"table under [tool.mechtest] in {file}:", table, ("models", "sets"))
        if not all(isinstance(table, dict) for table in data.values()):
            raise MechtestError(
                f"{file}: [tool.mechtest] only describes models and sets, in tables. To choose the models to run, "
                'write mech_models = ["gpt2"] under [tool.pytest.ini_options].'
            )
        for name, entry in data.get("models", {}).items():
            if not isinstance(entry, dict):
                raise MechtestError(f'{file}: model {name!r} should be a table, as in {{ family = "mine" }}.')
            for key, value in entry.items():
                check_choice(f"key of model {name!r} in {file}:", key, _ENTRY_TYPES)
                if not isinstance(value, _ENTRY_TYPES[key]):
                    raise MechtestError(f"{file}: {key} of model {name!r} is {value!r}; expected {_ENTRY_TYPES[key]}.")
            if "build" in entry and ("path" in entry or not re.fullmatch(r"[\w.]+:[\w.]+", entry["build"])):
                raise MechtestError(f'{file}: write model {name!r} with build = "module:function", and with no path.')
            entry = entry | {"project": file.parent} if "build" in entry else entry
            known = self.models.get(name, Spec(name, instruct=instruct))
            folder = file.parent / os.path.expanduser(entry["path"]) if "path" in entry else None
            self.models[name] = replace(known, folder=folder, **{k: v for k, v in entry.items() if k != "path"})
        for name, members in data.get("sets", {}).items():
            if not isinstance(members, list) or not all(isinstance(member, str) for member in members):
                raise MechtestError(f"{file}: set {name!r} should be a list of model names; got {members!r}.")
            self.sets[name] = members

    def expand(self, names: Iterable[str], _inside: tuple[str, ...] = ()) -> list[Spec]:
        """The models that names, sets, folders and globs stand for, in order and without repeats."""
        specs: list[Spec] = []
        for name in names:
            if name in _inside:
                raise MechtestError(f"The set {name!r} contains itself. Remove it from {_inside[-1]!r}.")
            if not _inside and os.path.isfile(os.path.join(name, "config.json")):
                self._refuse_ambiguous(name)
            specs += self.expand(self.sets[name], (*_inside, name)) if name in self.sets else self._specs(name)
        return list({spec.name: spec for spec in specs}.values())

    def _listed(self, text: str) -> Spec | None:
        name = text.partition("@")[0]
        loosely = {
            key.lower(): spec for listed, spec in self.models.items() for key in (listed.rpartition("/")[2], listed)
        }
        return self.models.get(text) or self.models.get(name) or loosely.get(name.lower())

    def _refuse_ambiguous(self, name: str) -> None:
        listed = self._listed(name)
        if listed and listed.name != name and not listed.folder:
            raise MechtestError(f"{name!r} is both a folder here and a listed model. Write ./{name} or {listed.name}.")

    def _specs(self, text: str) -> list[Spec]:
        name, at, revision = text.partition("@")
        listed = self._listed(text)
        if listed and not (listed.folder or listed.planted or listed.build):
            return [replace(listed, name=listed.hub_name + at + revision)]
        if listed and not at:
            if listed.folder and glob.has_magic(str(listed.folder)):
                series = self._folders(str(listed.folder))
                return [replace(listed, name=f"{listed.name}/{folder.name}", folder=folder) for folder in series]
            return [listed]
        owner = self.models.get(text.rpartition("/")[0])
        if owner and owner.folder and (members := [spec for spec in self._specs(owner.name) if spec.name == text]):
            return members
        if folders := self._folders(os.path.expanduser(text), required=False):
            return [Spec(self._folder_name(folder), folder=folder) for folder in folders]
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.is_dir():
            return [Spec(text)]
        raise MechtestError(
            f"{text!r} is not a listed model, a set or a folder.{self.suggest(name)} "
            "Give a hub name as owner/name, or see `mechtest models`."
        )

    def suggest(self, name: str) -> str:
        return nearest(name, [*self.sets, *self.models, *(listed.rpartition("/")[2] for listed in self.models)])

    def _folders(self, pattern: str, *, required: bool = True) -> list[Path]:
        """Folders from the working directory or else the project's root."""
        for base in (Path.cwd(), self.root):
            matches = [pattern] if (base / pattern).is_dir() else glob.glob(pattern, root_dir=base)
            matches.sort(key=natural_order)
            if folders := [Path(os.path.abspath(base / match)) for match in matches if (base / match).is_dir()]:
                return folders
        if required:
            raise MechtestError(f"No folder matches {pattern!r}. Check the path in pyproject.toml.")
        return []

    def _folder_name(self, folder: Path) -> str:
        """Relative to the project where possible, so that findings hold in any checkout."""
        name = (folder.relative_to(self.root) if folder.is_relative_to(self.root) else folder).as_posix()
        return f"./{name}" if name in self.sets or self._listed(name) else name


def memory_for(weights: float) -> float:
    """The bytes that a model needs, from those of its weights."""
    return 1.1 * weights + 2**29


def family_system(family: str) -> str | None:
    """The system prompt of a family whose templates do not agree on one."""
    return _toml(Path(__file__).with_name("registry.toml"))["systems"].get(family)


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise MechtestError(f"{path} is not valid TOML: {error}") from None
