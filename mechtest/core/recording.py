"""What a running claim tells the plugin, and the settings that the plugin hands to it.

Outside pytest there is no recording: the defaults apply and nothing is kept.
"""

from __future__ import annotations

import copy
import hashlib
import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from mechtest.core.errors import MechtestWarning
from mechtest.core.estimate import Origin
from mechtest.core.looks import Basis, Looks
from mechtest.core.shown import Attachment

T = TypeVar("T")
#: What a claim chose: its kind, what tells it from others of that kind, its fixture, and how many like it came before.
Choice = tuple[str, Hashable, str, int]


@dataclass(frozen=True)
class Selection:
    """Sites of a model were chosen by their results on some prompts. With no `sites`, any of that component may be."""

    model: str
    component: str
    sites: frozenset[str] | None
    prompts: frozenset[str]


@dataclass(frozen=True)
class Terms:
    """How this run of a claim differs from its exploratory one."""

    #: The wrong version that is running, if any, and which of its draws.
    control: str = ""
    draw: int = 0
    #: In a confirmation, the hashes of the units that earlier runs of the claim have used.
    seen: frozenset[str] = frozenset()
    #: In a run with a baseline: from a choice and this model's own answer to it, the answer that the claim gets.
    gate: Callable[[Choice, Any], Any] | None = None


@dataclass
class Recording:
    alpha: float = 0.05
    seed: int = 0
    say: Callable[[str], None] = lambda line: _to_stderr(line)
    #: Whether each line that is said replaces the last. An empty one ends them.
    terminal: bool = field(default_factory=lambda: sys.stderr.isatty())
    terms: Terms = Terms()
    #: The automatic controls that apply to what the claim has done. "maybe sites" says that it read a sweep's values.
    controls: set[str] = field(default_factory=set)
    #: The hashes of the units that ran, and whether any prompts were made.
    units: set[str] = field(default_factory=set)
    made_prompts: bool = False
    #: The files that mechtest's readers were given.
    files: set[Path] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    selections: set[Selection] = field(default_factory=set)
    #: Hashes of the prompts whose activations the claim has had in its hands.
    activations: frozenset[str] = frozenset()
    looks: Looks = field(default_factory=Looks)
    #: The first line on which the claim or a fixture read a bare number of an estimate.
    bare_number: str = ""
    #: Why the claim can have no verdict. One that comes with prompts spares evidence that is known to be on others.
    faults: dict[str, frozenset[Hashable]] = field(default_factory=dict)
    #: The models that the claim spans, by name.
    spanned: dict[Hashable, Origin] = field(default_factory=dict)
    prompts: set[str] = field(default_factory=set)
    #: Each record that ran: its prompt, and a pair's corrupt prompt, answer and foil.
    texts: dict[tuple[str, ...], None] = field(default_factory=dict)
    #: The addresses of the authors' files that were read.
    materials: set[str] = field(default_factory=set)
    #: For each set of records that has fewer units than records: the number of records, and of units.
    grouped: dict[int, int] = field(default_factory=dict)
    #: What the cell's set-up holds beyond the model and the prompts, such as a grading rule.
    setup: dict[str, set[str]] = field(default_factory=dict)
    #: The models in memory that were measured, by name: each one's family, size and set-up.
    held: dict[str, tuple[str, float | None, dict[str, str]]] = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)
    accuracy: float | None = None
    examples: int | None = None
    counterexample: str | None = None
    #: In a run with a baseline: this model's own answer to each choice, and the sweeps that were used, by their names.
    choices: dict[Choice, Any] = field(default_factory=dict)
    sweeps: dict[Hashable, Any] = field(default_factory=dict)
    #: The name of the shared fixture that this is the recording of.
    fixture: str = ""

    def anew(self) -> Recording:
        """On the same terms, with nothing recorded."""
        return Recording(self.alpha, self.seed, self.say, self.terminal, self.terms)

    def absorb(self, other: Recording) -> None:
        """Take in what a fixture recorded."""
        self.controls |= other.controls
        self.units |= other.units
        self.files |= other.files
        self.notes += [note for note in other.notes if note not in self.notes]
        self.attachments += [attachment for attachment in other.attachments if attachment not in self.attachments]
        self.selections |= other.selections
        self.activations |= other.activations
        self.looks |= other.looks
        self.bare_number = self.bare_number or other.bare_number
        self.faults |= {text: self.faults.get(text, frozenset()) | spent for text, spent in other.faults.items()}
        self.prompts |= other.prompts
        self.texts |= other.texts
        self.materials |= other.materials
        self.grouped |= other.grouped
        self.held |= other.held
        self.choices |= other.choices
        self.sweeps |= other.sweeps
        self.setup |= {key: self.setup.get(key, set()) | values for key, values in other.setup.items()}
        self.tokens = self.tokens or other.tokens
        self.accuracy = self.accuracy if other.accuracy is None else other.accuracy

    def fault(self, basis: Basis | None = None) -> str | None:
        """Why there is no verdict on these units, or on any."""
        prompts = basis.prompts if basis else frozenset()
        return next((text for text, spent in self.faults.items() if not (spent and prompts) or spent & prompts), None)


# A stack rather than a context variable, so that threads started by a claim report to it too.
active: list[Recording] = []


def current() -> Recording:
    return active[-1] if active else Recording()


@dataclass
class Growing:
    """A sample that `decide` enlarges: each result by its measurement and prompt, and this look's calls of each."""

    results: dict[object, dict[str, Any]] = field(default_factory=dict)
    calls: Counter[object] = field(default_factory=Counter)
    #: The objects that stand in a key by their address, so that none other gets it.
    held: list[object] = field(default_factory=list)


samples: list[Growing] = []


@contextmanager
def growing() -> Iterator[Growing]:
    samples.append(Growing())
    try:
        yield samples[-1]
    finally:
        samples.pop()


def chosen(kind: str, about: Hashable, own: T) -> T:
    """What a claim gets for something that it chose on a model: `own`, or beside a baseline the baseline's choice."""
    record = current()
    if record.terms.gate is None:
        return own
    turn = sum(choice[:3] == (kind, about, record.fixture) for choice in record.choices)
    record.choices[choice := (kind, about, record.fixture, turn)] = copy.copy(own)
    return record.terms.gate(choice, own)


def note(text: str) -> None:
    """Keep a sentence for the cell's report."""
    notes = current().notes
    if text not in notes:
        notes.append(text)


def warn(text: str) -> None:
    """Warn once per claim, and keep the warning for the report."""
    if text not in current().notes:
        note(text)
        warnings.warn(text, MechtestWarning, stacklevel=2)


def refuse(text: str, on: Iterable[Hashable] = ()) -> None:
    """What could make a verdict wrong is an error in a claim. Outside one there is no verdict, and it warns.

    With the links of some prompts, only those are spent: the claim may still use the result to choose.
    """
    if active:
        active[-1].faults[text] = active[-1].faults.get(text, frozenset()).union(on)
    else:
        warn(text)


def keep(attachment: Attachment) -> None:
    attachments = current().attachments
    if attachment not in attachments:
        attachments.append(attachment)


def depends_on(key: str, value: str) -> None:
    """Add to the cell's set-up, so that a changed finding says when this changed with it."""
    current().setup.setdefault(key, set()).add(value)


def reads(path: Path) -> Path:
    """Say that a file is read, so that a confirmation can check it against the claim's seal."""
    current().files.add(path.resolve())
    return path


def digest(data: object, length: int = 16) -> str:
    """A stable hash of JSON data, which may hold numpy's numbers and arrays."""
    text = json.dumps(data, sort_keys=True, default=lambda value: value.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def _to_stderr(line: str) -> None:
    print(f"\r{line}\x1b[K" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr, flush=True)
