"""Small results for the tests of the page."""

import re
import zlib

from mechtest import Source, Verdict
from mechtest.core.published import Published
from mechtest.results.cells import Cell, Claim, Departure, Judged, Results
from mechtest.results.universality import conclude

VERDICTS = dict(zip("sr?-ue", Verdict, strict=True))
GRID = {"sinks": "ssss", "copying": "sr-s", "alone": "s--u", "unsure": "s?-e", "remote": "---s"}


def example(grid=GRID):
    cells, paper = [], Source("On Sinks", "Gu", 2024, "https://example.org/sinks")
    for claim, letters in grid.items():
        for model, letter in zip(("ant", "bee", "cow", "planted"), letters, strict=True):
            verdict, planted = VERDICTS[letter], model == "planted"
            evidence = [Judged(1, 0.5, 1.5, 9, 0.01, "effect", ">", [0], verdict)] * (letter in "sr?")
            cells.append(Cell(claim, {}, model, model, verdict, evidence, planted=planted, command=f"pytest {claim}"))
    cells[0].controls, cells[0].attachments = {"untrained": Verdict.SUPPORTED}, ["map"]
    cells[1].controls = {"untrained": Verdict.REFUTED}
    figure = {"kind": "heatmap", "title": "effect", "values": [[1, 2], [3, 4]], "xlabel": "head", "ylabel": "layer"}
    figure |= {"ticks": None, "role": "discovery", "on": "9 pairs", "marks": [[1, 1]]}
    claims = [Claim(name, f"The {name} claim", models=["lab/giant"] * (name == "remote")) for name in grid]
    claims[0].source, claims[0].paper, claims[0].caveat = str(paper), paper, "The prompts were changed."
    changes = [Departure("flipped", "copying on bee", "was supported")]
    return conclude(Results(claims, cells, True, changes, attachments={"map": figure}))


def effects():
    """A paper on four models of three families. Its own reproduces it, and each other misses in its own way."""
    found = {
        "gpt2": (3.4, "gpt", 1e8),
        "gpt2-xl": (1.47, "gpt", 2e9),
        "ant": (0.01, "ant", 1e8),
        "bee": (-2, "bee", 1e8),
    }
    cells = []
    for model, (value, family, size) in found.items():
        verdict = Verdict.SUPPORTED if value > 1.5 else Verdict.REFUTED
        name = f"effect of L8H{len(model)}"
        evidence = [Judged(value, value - 0.02, value + 0.02, 9, 0.01, name, ">", [1.5], verdict, published=3, null=0)]
        evidence[0].size = Published(3, 0, 0.5).size(*evidence[0].ends)
        cells.append(Cell("effect", {}, model, family, verdict, evidence, parameters=size, command="pytest -k effect"))
    own = cells[0]
    own.controls, own.untrained = {"untrained": Verdict.REFUTED}, [Judged(0.25, 0.2, 0.3, 9, name="effect of L1H1")]
    own.prompts, own.attachments = "few", ["circuit", "ranked", "tokens"]
    cells[1].materials = ["https://github.com/lab/repo/blob/abc1234/pairs.csv"]
    ratio, entry = (
        Judged(v, v - 10, v + 15, 9, 0.01, name, ">", [100], Verdict.SUPPORTED)
        for v, name in ((980, "ratio"), (2500, "entry"))
    )
    small = Judged(50, 45, 55, 9, 0.01, "entry", ">", [100], Verdict.REFUTED)
    for model, verdict, evidence in (
        ("gpt2", "supported", [ratio, entry]),
        ("ant", "supported", [ratio]),
        ("bee", "refuted", [small]),
    ):
        cells.append(
            Cell("massive", {"kind": "second-row"}, model, found[model][1], Verdict(verdict), evidence, parameters=1e8)
        )
    inputs = [[f"L{layer}H0", f"L9H9.{'qkv'[layer % 3]}", (-1) ** layer * (layer + 1) / 10] for layer in range(7)]
    heat = {"kind": "heatmap", "title": "effect", "xlabel": "head", "ylabel": "layer", "ticks": None}
    figures = {
        "circuit": {
            "kind": "circuit",
            "title": "A circuit",
            "edges": [*inputs, ["L9H9", "logits", 0.9], ["embed", "L0H0.v", 1]],
        },
        "ranked": heat
        | {"values": [[1] * 6] * 9, "role": "discovery", "on": "9 pairs", "marks": [[0, 0], [1, 1], [8, 4]]},
        "tokens": heat | {"values": [[1, 2]], "xlabel": "position", "ticks": ["8", "8"]},
    }
    paper = Source("In the Wild", "Wang", 2022, "https://example.org/wild")
    claim = Claim(
        "effect", "A head has an effect", source=str(paper), paper=paper, published="an effect of 3", scope=["gpt2"]
    )
    claim.headline = True
    claim.threshold_from, claim.caveat, claim.amendments = "paper", "The prompts are ours.", ["It was restated."]
    claim.code, claim.helpers, claim.commit = "def test_effect(): ...", {"tasks.py: few": "def few(): ..."}, "abc1234"
    prompts = {"few": {"columns": ["prompt"], "rows": [["When Mary met"]], "count": 1}}
    return conclude(
        Results([claim, Claim("massive", "Entries are massive")], cells, attachments=figures, prompts=prompts)
    )


def listed(tab):
    return [row.get_attribute("data-claim")[6:] for row in tab.locator("tbody[data-claim]:visible").all()]


def pages_in(pdf):
    """Firefox keeps the objects of a PDF in compressed streams."""
    streams = re.findall(rb"/ObjStm.*?stream\r?\n(.*?)endstream", pdf, re.DOTALL)
    return len(re.findall(rb"/Type\s*/Page\b", b"".join([pdf, *map(zlib.decompress, streams)])))
