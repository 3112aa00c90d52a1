"""Read the file, look at each model, and write the page and the drafts."""

import os
import re
import shutil
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from mechtest.core import Estimate, MechtestError, printable
from mechtest.explore.drafts import Draft, drafts, literal, scores, source
from mechtest.explore.looking import Sight, look
from mechtest.figures.drawing import png_uri
from mechtest.model.model import Model
from mechtest.prompts import Pairs
from mechtest.runtime.engine.memory import free_memory
from mechtest.runtime.loading.loader import Options
from mechtest.runtime.loading.registry import Registry, Spec

#: How many units of the exploring half it needs, and how many pairs of it are enough.
FEWEST, ENOUGH = 16, 96
NEXT = (
    "pytest {test} --mech-register",
    "git add . && git commit -m 'Register the drafted claims'",
    "pytest {test} --mech-confirm --mech-controls --mech-update --mech-report confirmed",
)


def explore(
    file: Path, models: str, output: Path, *, tokenizer: str | None, columns: Mapping[str, str], add_space: bool
) -> int:
    """0 if it drafted a claim, and otherwise 1."""
    slug = re.sub(r"[^a-z0-9]+", "_", file.name.partition(".")[0].lower())[:24].strip("_") or "pairs"
    test, page, copy = output / f"test_{slug}.py", output / f"{slug}.html", output / file.name
    options: dict[str, Any] = {key: it for key, it in (("columns", dict(columns)), ("add_space", add_space)) if it}
    reading = [f"Path(__file__).with_name({literal(file.name)})", *(f"{k}={literal(v)}" for k, v in options.items())]
    if tokenizer:
        name = str((spec := Registry().expand([tokenizer])[0]).folder or spec.hub_name)
        options["tokenizer"] = AutoTokenizer.from_pretrained(name)
        reading.append(f"tokenizer=AutoTokenizer.from_pretrained({literal(name)})")
    half, specs = _exploring_half(Pairs.read(file, **options)), Registry().expand(models.split(","))
    is_there = copy.exists() and copy.read_bytes() == file.read_bytes()
    if taken := [str(path) for path in (test, page, *[copy] * (not is_there)) if os.path.lexists(path)]:
        raise MechtestError(f"Nothing was run, since {', '.join(taken)} would be overwritten. Give -o another folder.")

    pairs = half[:: (step := -(-len(half) // ENOUGH))]
    _say(f"Looking at {len(pairs)} pairs. Half of the file is kept for a confirmation.")
    seen = {_reference(spec): _looked_at(spec, pairs) for spec in specs}
    if all(len(sights) == 1 for sights in seen.values()):
        _say("No model could be shown to do this task, so nothing was drafted.")
        return 1
    found = drafts(seen, alike := scores(seen))
    for score in alike.values():
        _say(f"The {score.name} is {score:.2f}.")
    output.mkdir(parents=True, exist_ok=True)
    _write(page, _page(file, len(pairs), seen, alike, found))
    if not found:
        _say("Nothing was clear enough to draft. More pairs would narrow the intervals.")
        return 1
    if not is_there:
        shutil.copyfile(file, copy)
    _write(test, source(slug, found, reading, step))
    for draft in found:
        _say(f"- {draft.statement} ({', '.join(model.rpartition('/')[2] for model in draft.models)})", "  ")
    _say(f"Read the drafts. Then register, commit and confirm them{f' in {output}' * (output != Path())}:")
    print(*(f"  {line.format(test=test.name)}" for line in NEXT), sep="\n")
    return 0


def _exploring_half(pairs: Pairs) -> Pairs:
    if lacking := next((pair for pair in pairs if pair.corrupt is None), None):
        raise MechtestError(f"{lacking.read_from} has no corrupt prompt. Add one that takes the answer's reason away.")
    if len(pairs.units) < 2 * FEWEST or len((half := pairs.reserve()).units) < FEWEST:
        raise MechtestError(
            f"The file has {len(pairs.units)} independent pairs. It takes {FEWEST} to explore and as many to confirm, "
            f"so give it {3 * FEWEST} or more."
        )
    return half


def _reference(spec: Spec) -> str:
    """How a claim in any folder names the model."""
    return str(spec.folder) if spec.folder and spec.name not in Registry().models else spec.name


def _looked_at(spec: Spec, pairs: Pairs) -> list[Sight]:
    """Whatever stops one model leaves the others to be looked at."""
    sights = []
    _say(f"{spec.name}:")
    try:
        for sight in look(Model(spec, Options()), pairs):
            _say(f"  {sight.sentence}", "    ")
            sights.append(sight)
    except MechtestError as error:
        _say(f"  {error}", "    ")
        sights.append(Sight(str(error)))
    free_memory()
    return sights


def _say(text: str, indent: str = "") -> None:
    width = shutil.get_terminal_size().columns
    print(textwrap.fill(printable(text), width, subsequent_indent=indent, break_on_hyphens=False), flush=True)


def _write(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as written:
        written.write(text)
    _say(f"Wrote {path}.")


def _page(
    file: Path, count: int, seen: Mapping[str, list[Sight]], alike: Mapping[Any, Estimate], found: list[Draft]
) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("mechtest.explore"), autoescape=True)
    environment.globals |= {"png_uri": png_uri, "printable": printable}
    template = environment.get_template("page.html")
    return template.render(name=file.name, count=count, seen=seen, alike=alike.values(), drafts=found)
