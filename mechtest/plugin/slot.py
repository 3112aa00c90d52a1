"""The `model` fixture: one model in memory, and each claim sees it as it was loaded."""

from __future__ import annotations

import atexit
import gc
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pytest

from mechtest.core.errors import MechtestError, OutOfMemory
from mechtest.plugin.ledger import LEDGER
from mechtest.plugin.marker import Target
from mechtest.runtime.loading.registry import Spec

if TYPE_CHECKING:
    from mechtest.model.model import Model


@dataclass
class Slot:
    spec: Spec
    model: Model | None = None
    refusal: MechtestError | None = None
    #: How claims on the model failed. Other plugins may keep these errors to the end of the run.
    errors: list[BaseException] = field(default_factory=list)


SLOT = pytest.StashKey[Slot]()
SHARES_THREADS = pytest.StashKey[bool]()


@pytest.fixture(scope="session")
def model(mechtest_target: Target | None, pytestconfig: pytest.Config) -> Model:
    """Each model of the claim's matrix in turn."""
    if mechtest_target is None:
        raise MechtestError(
            "There is no `model` fixture but mechtest's, which is for claims. Mark the test with "
            '@mechtest.claim("...") and take `model` as an argument, or define a fixture of that name.'
        )
    (spec,) = mechtest_target.specs
    slot = pytestconfig.stash.get(SLOT, None)
    if slot is None or slot.spec != spec:
        _release(pytestconfig)
        slot = pytestconfig.stash[SLOT] = Slot(spec)
    if slot.refusal:
        raise slot.refusal.with_traceback(None)
    if slot.model is None:
        try:
            slot.model = _load(spec, pytestconfig)
        except MechtestError as refusal:
            slot.refusal = None if isinstance(refusal, OutOfMemory) else refusal
            raise
    return slot.model


def _load(spec: Spec, config: pytest.Config) -> Model:
    import torch

    from mechtest.model.loading import model_of
    from mechtest.runtime.caching.measurements import DiskCache
    from mechtest.runtime.loading.loader import Options

    settings = config.stash[LEDGER].settings
    device = settings.device
    if worker := getattr(config, "workerinput", None):
        if "OMP_NUM_THREADS" not in os.environ and SHARES_THREADS not in config.stash:
            torch.set_num_threads(max(1, torch.get_num_threads() // worker["mechtest_neighbours"]))
            config.stash[SHARES_THREADS] = True
        if device in ("auto", "cuda") and torch.cuda.is_available():
            device = f"cuda:{worker['mechtest_seat'] % torch.cuda.device_count()}"
    cache = DiskCache(settings.cache_dir, int(settings.cache_mb * 2**20)) if settings.cache else None
    checks = DiskCache(settings.cache_dir / "checks", 2**22)
    return model_of(spec, Options(device, settings.dtype, settings.batch_mb, settings.seed, cache, checks=checks))


def _release(config: pytest.Config) -> None:
    slot = config.stash.get(SLOT, None)
    if slot and slot.model:
        for frame, _ in (step for error in slot.errors for step in traceback.walk_tb(error.__traceback__)):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()
                # Before Python 3.13 a frame keeps a copy of its variables, which only reading them brings up to date.
                _ = frame.f_locals
        slot.model.release()


def pytest_unconfigure(config: pytest.Config) -> None:
    if SLOT in config.stash:
        atexit.register(gc.freeze)  # Python would spend seconds on the garbage of torch and transformers.
    _release(config)
