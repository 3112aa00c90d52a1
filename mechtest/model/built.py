"""A model that a function of the project makes, as `build = "module:function"` names it."""

import copy
import pkgutil
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
import transformers
from transformer_lens import TransformerBridge

from mechtest.core import MechtestError, Name, NotApplicable
from mechtest.core.errors import OutOfMemory
from mechtest.model.model import Model
from mechtest.runtime.caching.identity import Fingerprint
from mechtest.runtime.engine.memory import free_memory
from mechtest.runtime.kinds.toy import Native
from mechtest.runtime.loading import loader
from mechtest.runtime.loading.registry import Spec


class Built(Model):
    """One that the engine measures. If a claim changes it, it is built again for the next."""

    def __init__(self, spec: Spec, model: Model) -> None:
        vars(self).update(vars(model))
        # Its edits are part of what it is, and no longer something that was done to it.
        self._edits, self.edit_name = {"edits": model.edit_name.edits} if model.edit_name else {}, Name()
        self.name, self.family = spec.name, spec.family or model.family
        known = {"family": self.family, "parameters": spec.parameters or model.spec.parameters}
        self.spec = replace(model.spec, **known, name=spec.name if model.spec.held else model.spec.name)  # type: ignore[arg-type]
        core = self.core
        core.spec = replace(self.spec, name=spec.name)
        self.shape = core.engine.shape = replace(core.engine.shape, model=spec.name)
        self._as_built = self._now()

    @property
    def setup(self) -> dict[str, str]:
        return super().setup | self._edits

    def _now(self) -> object:
        return self.spec.held and _state(self.spec.held[0])

    def changes(self) -> object:
        return super().changes() if (now := self._now()) == self._as_built else now

    def restore(self) -> None:
        pass

    def release(self) -> None:
        self.spec = self.loaded.spec = replace(self.spec, held=None)
        super().release()


class Unmeasured(Model):
    """One that the engine cannot treat. A claim measures `net` with hooks of its own."""

    def __init__(self, spec: Spec, net: torch.nn.Module, tokenizer: Any, cause: str) -> None:
        config, weight = getattr(net, "config", None), next(net.parameters(), torch.zeros(0))
        self.name, self.family = spec.name, spec.family or getattr(config, "model_type", None) or type(net).__name__
        self.kind, self.edits, self._cause = "other", (), cause
        count = spec.parameters or sum(parameter.numel() for parameter in net.parameters())
        self.spec = replace(spec, family=self.family, parameters=count, held=(net, tokenizer))
        self._as_built = _state(net)
        self._setup = {"weights": f"in memory:{self._as_built[0].weights[:32]}", "kind": self.kind}
        self._setup |= {"dtype": str(weight.dtype).removeprefix("torch."), "device": weight.device.type}

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("loaded", "shape", "n_layers", "n_heads", "edit_name", "removed"):
            raise AttributeError(name)
        raise MechtestError(
            f"mechtest's methods cannot measure {self.name}. {self._cause} A claim can still measure `model.net` with "
            "hooks of its own."
        )

    @property
    def setup(self) -> dict[str, str]:
        return self._setup | {"versions": loader.versions()}

    @property
    def tokenizer(self) -> Any:
        return self.spec.held and self.spec.held[1]

    @property
    def device(self) -> torch.device:
        return next(self.net.parameters()).device

    @property
    def sizes(self) -> dict[str, object]:
        return {}

    @property
    def vocabulary(self) -> dict[str, int]:
        return getattr(self.tokenizer, "get_vocab", dict)()

    def changes(self) -> object:
        return None if (now := _state(self.net)) == self._as_built else now

    def restore(self) -> None:
        pass

    def release(self) -> None:
        self.spec = replace(self.spec, held=None)
        free_memory()

    def __repr__(self) -> str:
        return f"<{self.name}: a torch module>"


def _state(net: torch.nn.Module) -> tuple[Fingerprint, list[bool]]:
    return Fingerprint.of(net), [module.training for module in net.modules()]


def built(spec: Spec, options: loader.Options) -> Model:
    made = _made(spec)
    if isinstance(made, Model) and not spec.untrained:
        return Built(spec, made)
    if isinstance(made, Model) and not made.spec.held:
        return Built(spec, Model(replace(made.spec, untrained=True), options))
    net, tokenizer = made.spec.held if isinstance(made, Model) else made if isinstance(made, tuple) else (made, None)  # type: ignore[misc]
    if isinstance(net, TransformerBridge):
        net, tokenizer = Native(net), tokenizer or net.tokenizer
    net = (_untrained(net, options.seed) if spec.untrained else net).eval()
    if not isinstance(getattr(net, "config", None), transformers.PreTrainedConfig):
        return Unmeasured(spec, net, tokenizer, f"It is a {type(net).__name__}, and no model of transformers.")
    try:
        return Built(spec, Model(replace(spec, held=(net, tokenizer)), options))
    except OutOfMemory:
        raise
    except MechtestError as refusal:
        return Unmeasured(spec, net, tokenizer, str(refusal))


def _made(spec: Spec) -> Any:
    """What its function returns. Any random weights are the same in every run."""
    try:
        with mock.patch.object(sys, "path", [str(spec.project), *sys.path]), torch.random.fork_rng(devices=[]):
            function = pkgutil.resolve_name(str(spec.build))
            torch.manual_seed(0)
            made = function()
    except MechtestError:
        raise
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name in str(spec.build).split(":")]
        place = f" at line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else ""
        cause = f"{type(error).__name__}{place}: {str(error)[:500]}"
        raise MechtestError(f"{spec.name} could not be built: {spec.build} raised {cause}") from None
    is_pair = isinstance(made, tuple) and len(made) == 2
    if not (isinstance(made, Model) or isinstance(made[0] if is_pair else made, torch.nn.Module)):
        raise MechtestError(
            f"{spec.build} returned a {type(made).__name__}. Return a torch module, a module and its tokenizer, or a "
            "model from `load_model`."
        )
    return made


def _untrained(net: torch.nn.Module, seed: int) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if isinstance(net, transformers.PreTrainedModel):
            return type(net)(copy.deepcopy(net.config)).to(net.device, net.dtype)
        twin = copy.deepcopy(net)
        for name, module in reversed(list(twin.named_modules())):
            reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
            if reset:
                reset()
            elif list(module.parameters(recurse=False)):
                raise NotApplicable(f"It has no untrained twin, since {name or 'it'} has no `reset_parameters`.")
        return twin
