"""The records in results.json. docs/formats.md describes each key."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mechtest.core import Evidence, Name, Verdict
from mechtest.core.shown import beside_text, claimed_text, interval_text
from mechtest.results.sources import Source

TESTED = (Verdict.SUPPORTED, Verdict.REFUTED, Verdict.INCONCLUSIVE)

#: The model and family of a claim that takes no model.
NO_MODEL = "no model"
#: The family of a cell judged over every model together.
ALL_FAMILIES = "all families"

#: Models whose parameter counts are within this factor are of one size.
SAME_SIZE = 1.05

#: Where a claim's threshold comes from.
THRESHOLDS = {
    "paper": "The threshold comes from the paper.",
    "sign": "The claim tests a sign, or chance.",
    "ours": "The threshold is our own, and not the paper's.",
}

#: The wrong versions that need no code of the user's. Any other is an entry of `must_fail`.
AUTOMATIC = ("untrained", "sites", "labels")

#: A cell's claim, parameters as JSON, model and stage.
Key = tuple[str, str, str, str]
Stage = Literal["exploratory", "confirmed"]
Status = Literal["lost", "changed", "unclear", "kept"]


def natural_order(name: str) -> str:
    """A sort key under which step2 comes before step10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def by_size(cells: Sequence[Cell]) -> list[Cell]:
    """Smallest model first. Within a size, the checkpoints of a run are in training order, and others as given."""

    def run(cell: Cell) -> str:
        return re.sub(r"\d+", "", cell.model.partition("@")[0])

    sizes: dict[float, float] = {}
    for count in sorted({cell.parameters or 0 for cell in cells}):
        # A listed size is rounded, and a tuned copy may have a few more tokens.
        sizes[count] = next((size for size in sizes.values() if count <= SAME_SIZE * size), count)
    runs = list(dict.fromkeys(map(run, cells)))

    def place(cell: Cell) -> tuple[Any, ...]:
        name, _, revision = cell.model.partition("@")
        is_step = re.fullmatch(r"\D*\d+(?:\D+\d+)*\D*", revision) and not re.fullmatch("[0-9a-f]{7,40}", revision)
        return (
            sizes[cell.parameters or 0],
            runs.index(run(cell)),
            natural_order(name),
            not is_step,
            natural_order(revision) if is_step else "",
        )

    return sorted(cells, key=place)


@dataclass
class Judged:
    """Evidence as data. An end of the interval that is unbounded is None."""

    value: float
    low: float | None
    high: float | None
    n: int
    p_value: float | None = None
    name: str = "estimate"
    relation: str = ""
    threshold: list[float] = field(default_factory=list)
    verdict: Verdict | None = None
    #: Of a rank test, the p-value that assumes one spread in both groups.
    classical_p: float | None = None
    #: From `replicates` or `matches`: the paper's figure, the value that means no effect, and how ours stands.
    published: float | None = None
    null: float | None = None
    size: str | None = None
    #: What the name is made from. Files of the first releases have the name alone.
    quantity: str = ""
    sites: list[str] = field(default_factory=list)
    conditions: str = ""
    chance: float | None = None

    @classmethod
    def of(cls, evidence: Evidence) -> Judged:
        estimate = evidence.estimate
        low, high = (float(end) if math.isfinite(end) else None for end in (estimate.low, estimate.high))
        published, null, *_ = evidence.published or (None, None)
        return cls(
            float(estimate.value), low, high, int(estimate.n), evidence.p_value, str(evidence.label),
            evidence.relation, list(evidence.threshold), evidence.verdict, (estimate.figure or {}).get("classical_p"),
            published, null, evidence.size, estimate.quantity, list(estimate.sites), Name.of(estimate.name).conditions,
            estimate.chance,
        )  # fmt: skip

    @property
    def ends(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    @property
    def no_effect(self) -> float:
        """The null that the claim names. Otherwise it is chance, which older files give only for a rank test."""
        known = (self.null, self.chance, 0.0 if self.classical_p is None else 0.5)
        return next(value for value in known if value is not None)

    @property
    def exact(self) -> bool:
        return self.low == self.high == self.value and self.n == 1

    @property
    def interval(self) -> str:
        return interval_text(self.value, *self.ends, self.n)

    @property
    def claimed(self) -> str:
        return claimed_text(self.relation, self.threshold)

    @property
    def is_match(self) -> bool:
        """Whether it holds the estimate to a published figure on both sides."""
        return self.published is not None and self.relation == "within"

    @property
    def beside(self) -> str:
        """As in "smaller, beside the published 3.56", or nothing."""
        return "" if self.published is None else beside_text(self.size, self.published)


@dataclass
class Rerun:
    """A cell's claim, run again in a wrong version or under another setting."""

    verdict: Verdict
    evidence: list[Judged] = field(default_factory=list)
    reason: str = ""
    setting: dict[str, str] = field(default_factory=dict)


@dataclass
class Difference:
    """An estimate on a model, less the same on its baseline. An end of the interval that is unbounded is None."""

    name: str
    before: float
    after: float
    value: float
    low: float | None
    high: float | None
    n: int
    margin: float
    status: Status
    paired: bool = True


@dataclass
class Baseline:
    """How a cell stands beside the same claim on its baseline, whose prompts, sites and directions it was given."""

    model: str
    status: Status
    differences: list[Difference] = field(default_factory=list)
    #: The baseline's own.
    verdict: Verdict = Verdict.SUPPORTED
    #: What the differences do not say.
    reason: str = ""
    #: How the two models' shapes differ, if they do. Each then chose its own sites.
    shapes: str = ""
    #: Of a claim that is lost or changed: the sites of its sweeps that differ most, with their values before and after.
    sites: list[tuple[str, float, float]] = field(default_factory=list)
    #: Its run on the model's own choice of sites, and whether that shows the mechanism to be "moved" or "gone".
    own_choice: Rerun | None = None
    mechanism: str = ""


@dataclass
class Cell:
    """One claim, with one set of parameters, on one model or across several."""

    claim: str
    params: dict[str, Any]
    model: str
    family: str
    verdict: Verdict
    evidence: list[Judged] = field(default_factory=list)
    controls: dict[str, Verdict] = field(default_factory=dict)
    alternatives: dict[str, Verdict] = field(default_factory=dict)
    statistics: bool = True
    #: Not applicable by pytest's own skip, which may be about the machine and not the model.
    skipped: bool = False
    planted: bool = False
    parameters: float | None = None
    reason: str = ""
    accuracy: float | None = None
    examples: int | None = None
    counterexample: str | None = None
    models: list[str] | None = None
    missing: dict[str, str] = field(default_factory=dict)
    setup: dict[str, Any] = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)
    file: str = ""
    command: str = ""
    #: Whether its models are all among those that the claim's paper studied.
    in_scope: bool = False
    #: What its untrained twin gave, if that ran.
    untrained: list[Judged] = field(default_factory=list)
    #: The hash of its table in `Results.prompts`; or else the addresses of the authors' files that it read.
    prompts: str = ""
    materials: list[str] = field(default_factory=list)
    stage: Stage = "exploratory"
    #: Of a confirmation: the id of its seal. Once a later one has taken its place, its number among the earlier ones.
    seal: str = ""
    superseded: int = 0
    #: Whether its paper says that the claim fails on its models.
    excepted: bool = False
    #: The runs of each wrong version that applies to it, by the key of `controls`. One that never ran has none.
    wrong_versions: dict[str, list[Rerun]] = field(default_factory=dict)
    #: The run under each of its `alternatives`.
    specifications: list[Rerun] = field(default_factory=list)
    #: The hashes of the units that it used, end to end. Earlier releases did not keep them.
    units: str | None = None
    #: Of an exploratory cell: how many units a confirmation needs, and how many the claim had.
    units_needed: int | None = None
    units_available: int | None = None
    #: The commit that it ran at, as in `Claim`. A merged report's cells may come from several.
    commit: str = ""
    #: Under --mech-baseline. Such a cell is no finding of its own, and counts toward no outcome.
    baseline: Baseline | None = None

    @property
    def key(self) -> Key:
        stage = f"before {self.superseded:04}" if self.superseded else self.stage
        return self.claim, json.dumps(self.params, sort_keys=True), self.model, stage

    @property
    def setting(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in sorted(self.params.items()))

    @property
    def title(self) -> str:
        return f"{self.claim}{f'[{self.setting}]' if self.params else ''} on {self.model}" + (
            " (confirmation)" if self.stage == "confirmed" else ""
        )

    @property
    def headline(self) -> Judged | None:
        """The evidence to show first: what stopped the claim, or else its first assertion."""
        if not (self.evidence and self.statistics and self.verdict in TESTED):
            return None
        agreeing = [judged for judged in self.evidence if judged.verdict in (self.verdict, None)]
        return agreeing[0 if self.verdict is Verdict.SUPPORTED else -1] if agreeing else None

    @property
    def flags(self) -> list[str]:
        """The wrong versions in which the claim holds too."""
        return [key for key, verdict in self.controls.items() if verdict is Verdict.SUPPORTED]

    @property
    def should_have_failed(self) -> list[str]:
        """The entries of `must_fail` that did not, or that were broken. They fail the run."""
        declared = (key for key in self.controls if key not in AUTOMATIC)
        return [key for key in declared if self.controls[key] in (Verdict.SUPPORTED, Verdict.ERROR)]


@dataclass
class Claim:
    id: str
    statement: str
    universality: str = "undecided"
    summary: str = ""
    source: str | None = None
    code: str = ""
    file: str = ""
    drift: float | None = None
    #: The flag that would run a claim which the matrix left with no model.
    not_run: str | None = None
    outcome: str = "untested"
    paper: Source | None = None
    #: How the claim departs from its paper, or what else a reader of its verdict should know.
    caveat: str = ""
    #: The paper's own figure, in words.
    published: str = ""
    #: The models that the claim is about, if it names any.
    models: list[str] = field(default_factory=list)
    #: Those of them that have no cell, or only an unavailable one.
    needs: list[str] = field(default_factory=list)
    #: The models that its paper studied, and what came out on those.
    scope: list[str] = field(default_factory=list)
    reproduction: str = "untested"
    #: The command that would run it on those models.
    command: str = ""
    #: One of `THRESHOLDS`, or nothing if the claim does not say.
    threshold_from: str = ""
    #: The control that could have failed, or why there is none.
    control: str = ""
    #: What was changed after a result had been seen.
    amendments: list[str] = field(default_factory=list)
    #: The source of the fixtures, functions and constants that its code reaches, by file and name.
    helpers: dict[str, str] = field(default_factory=dict)
    #: The commit of its code, with a + if there were changes beside it.
    commit: str = ""
    #: Whether it is its paper's main finding.
    headline: bool = False
    #: The models in scope on which the paper itself says that it fails.
    exceptions: list[str] = field(default_factory=list)
    #: What its cells in scope showed beyond their verdict: one of `universality.SHOWN`, or nothing.
    shown: str = ""
    #: Confirmed, if every tested cell that counts is.
    stage: Stage = "exploratory"


@dataclass
class Departure:
    """How a cell differs from its recorded finding: new, flipped, drifted, redefined, untested, stale or amended."""

    kind: str
    cell: str
    detail: str
    also: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        also = f" Also changed: {'; '.join(self.also)}." if self.also else ""
        return f"{self.kind}: {self.cell}: {self.detail}.{also}"


@dataclass
class Results:
    claims: list[Claim]
    cells: list[Cell]
    partial: bool = False
    changes: list[Departure] = field(default_factory=list)
    #: What each model gave to a claim that spans models. The data is the cell's one attachment.
    measurements: list[Cell] = field(default_factory=list)
    #: Figures, tables and measurements by their hash, so that cells can share one.
    attachments: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Tables of prompts by their hash: `columns`, the first `rows`, and the `count` of all.
    prompts: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: What --mech-update changed in the findings.
    updates: list[Departure] = field(default_factory=list)
