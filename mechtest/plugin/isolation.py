"""A cell sees the model, tokenizer and random state that its own fixtures give it, whatever ran before.

A fixture of a wider scope than the function runs once for several claims. What it recorded, and the random state
that it left, are given to each of them. One that changed the model is set up again for each, since the model is
put back as it was loaded after every claim.
"""

import importlib
import inspect
import random
import sys
import traceback
import zlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pytest

from mechtest.core import recording
from mechtest.core.recording import Recording
from mechtest.core.witness import witnessed
from mechtest.plugin import assertions
from mechtest.plugin.gating import Given
from mechtest.plugin.ledger import LEDGER
from mechtest.plugin.marker import CASE
from mechtest.plugin.slot import SLOT
from mechtest.plugin.verdicts import leaves

#: The state of each library's global generator.
States = dict[str, Any]


@dataclass
class _Shared:
    """A fixture that outlives the claim that set it up."""

    definition: pytest.FixtureDef[Any]
    request: Any
    record: Recording
    states: States = field(default_factory=dict)
    #: Its value holds a random generator, whose state the claims would otherwise pass on to one another.
    is_generator: bool = False
    changed_model: bool = False
    #: The claims that it was given to, by node id.
    users: list[str] = field(default_factory=list)

    @property
    def controls(self) -> set[str]:
        """The wrong versions for which it must be set up again."""
        return {control.removeprefix("maybe ") for control in self.record.controls}

    def is_private(self, *, confirming: bool) -> bool:
        """Whether it holds one run's wrong version, a baseline's choices, or what it drew for one confirmation."""
        drew = self.record.made_prompts or bool(self.record.units or self.states)
        given = bool(self.record.choices) and isinstance(self.record.terms.gate, Given)
        return self.record.terms.control in self.controls or given or (confirming and drew)


class Isolation:
    def __init__(self) -> None:
        self.shared: dict[str, _Shared] = {}
        #: The claim that is being set up, until the shared fixtures have been given to it.
        self.waiting: pytest.Function | None = None
        self.running = False
        #: The generators as the claim's fixtures left them.
        self.ready: States = {}
        #: The shared fixtures that have ended since the last item began.
        self.ended: list[_Shared] = []

    def spoiled_by(self, error: BaseException) -> list[str]:
        """The claims that were given a shared fixture whose teardown raised this error."""
        codes = {frame.f_code for leaf in leaves(error) for frame, _ in traceback.walk_tb(leaf.__traceback__)}
        functions = [
            (getattr(inspect.unwrap(shared.definition.func), "__code__", None), shared) for shared in self.ended
        ]
        # A finalizer that a fixture defines is among its code's constants.
        return [user for code, shared in functions if code and codes & {code, *code.co_consts} for user in shared.users]

    def end(self, unwanted: Callable[[_Shared], bool]) -> None:
        """Ending a fixture ends those that depend on it."""
        for shared in reversed(list(self.shared.values())):
            if unwanted(shared):
                shared.definition.finish(shared.request)

    def replay(self, names: Iterable[str]) -> None:
        for name in names:
            if shared := self.shared.get(name):
                recording.current().absorb(shared.record)
                _restore(shared.states)

    def begin(self) -> None:
        if item := self.waiting:
            self.waiting = None
            _seed(recording.current().seed)
            self.replay(item.fixturenames)
            for name in self.shared.keys() & item.fixturenames:
                self.shared[name].users.append(item.nodeid)


ISOLATION = pytest.StashKey[Isolation]()


def _seed(seed: int) -> None:
    random.seed(seed)
    importlib.import_module("numpy").random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _states() -> States:
    name, words, *rest = importlib.import_module("numpy").random.get_state()
    states = {"random": random.getstate(), "numpy": (name, words.tolist(), *rest)}
    return states | ({"torch": torch.get_rng_state().numpy().tobytes()} if (torch := sys.modules.get("torch")) else {})


def _restore(states: States) -> None:
    if "random" in states:
        random.setstate(states["random"])
    if "numpy" in states:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))


def pytest_configure(config: pytest.Config) -> None:
    config.stash[ISOLATION] = Isolation()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    item.config.stash[ISOLATION].ended.clear()
    if CASE not in item.stash or not isinstance(item, pytest.Function):
        return (yield)
    if item.stash[CASE].spec:
        importlib.import_module("torch")
    isolation = item.config.stash[ISOLATION]
    isolation.end(lambda shared: item.stash[CASE].variant.control in shared.controls)
    isolation.waiting, isolation.running = item, True
    try:
        return (yield)
    finally:
        isolation.begin()
        isolation.ready = _states()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Another plugin, such as pytest-randomly, may have seeded the generators since the fixtures ran."""
    if CASE in pyfuncitem.stash:
        _restore(pyfuncitem.config.stash[ISOLATION].ready)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any], request: Any) -> Generator[None, Any, Any]:
    isolation, ledger = request.config.stash[ISOLATION], request.config.stash[LEDGER]
    if fixturedef.scope == "function" or not ledger.claims:
        isolation.begin()
        return (yield)
    settings, name, outer = ledger.settings, fixturedef.argname, _states()
    shared = _Shared(fixturedef, request, recording.current().anew())
    shared.record.alpha, shared.record.fixture = settings.alpha, name
    shared.record.seed = shared.record.seed if settings.confirm else settings.seed
    recording.active.append(shared.record)
    try:
        # It draws from a stream of its own, or from the one that its own fixtures left.
        _seed(zlib.crc32(f"{shared.record.seed} {name}".encode()))
        seeded, model = _states(), _model_state(request.config)
        isolation.replay(fixturedef.argnames)
        isolation.shared[name] = shared
        # Its own comparisons belong to none of the claims, least of all to the one that happens to come first.
        assertions.active.append(witness := assertions.Assertions(settings.alpha, shared=True))
        try:
            with witnessed(witness):
                value = yield
        finally:
            assertions.active.pop()
        if caught := witness.caught():
            recording.refuse(caught)
        if not fixturedef.func.__module__.startswith("mechtest.plugin"):
            shared.states = {key: state for key, state in _states().items() if state != seeded.get(key)}
            shared.changed_model = _model_state(request.config) != model
        shared.is_generator = _holds_generator(value)
        return value
    finally:
        recording.active.pop()
        if isolation.running:
            _restore(outer)
            isolation.replay([] if isolation.waiting else [name])


def _holds_generator(value: object, depth: int = 2) -> bool:
    if type(value).__name__ in ("Random", "RandomState", "Generator"):
        return True
    named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, list | tuple) else named.values()
    return depth > 0 and any(_holds_generator(part, depth - 1) for part in islice(parts, 100))


def pytest_fixture_post_finalizer(fixturedef: pytest.FixtureDef[Any], request: Any) -> None:
    shared = request.config.stash[ISOLATION].shared
    if fixturedef.argname in shared and shared[fixturedef.argname].definition is fixturedef:
        request.config.stash[ISOLATION].ended.append(shared.pop(fixturedef.argname))


def _model_state(config: pytest.Config) -> object:
    slot = config.stash.get(SLOT, None)
    return slot.model.changes() if slot and slot.model else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    try:
        return (yield)
    finally:
        if CASE in item.stash:
            _put_back(item.config, uses_model=item.stash[CASE].spec is not None)


def _put_back(config: pytest.Config, *, uses_model: bool) -> None:
    isolation, slot = config.stash[ISOLATION], config.stash.get(SLOT, None)
    model = slot.model if slot and uses_model else None
    isolation.running, changed = False, model is not None and model.changes() is not None
    try:
        # Any fixture that holds a part of a changed model would go stale.
        isolation.end(
            lambda shared: (
                shared.is_generator
                or shared.changed_model
                or (changed and shared.definition.argname == "model")
                or shared.is_private(confirming=config.stash[LEDGER].settings.confirm)
            )
        )
    finally:
        if slot and model is not None and changed:
            model.restore()
            if model.changes() is not None:  # Only its own function can make it again.
                model.release()
                slot.model = None
