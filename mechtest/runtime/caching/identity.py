"""What a model is, and whether it still is that. Held models, adapters and the caches all ask here."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mechtest.core.recording import digest

#: Held while any model is measured or compared with its earlier self. A measurement hooks the model's own modules, and
#: sets torch's precision for the whole process.
IN_USE = threading.RLock()

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
#: Code from these packages depends on nothing but a module's own tensors and settings.
_LIBRARIES = ("torch", "transformers", "transformer_lens", "peft", "accelerate", "builtins", "mechtest")
#: Private attributes that are settings. The mode is none, since a model is never measured in training.
_SWITCHES, _NO_SETTINGS = ("_active_adapter", "_disable_adapters"), ("training", "name_or_path")
#: A tokenizer's attributes that change in ordinary use, or that are too large to compare after every claim.
_UNWATCHED = ("_tokenizer", "deprecation_warnings", "init_kwargs", "_vocab", "_merges", "_added_tokens_decoder")
_FLAGS = ("use_attn_result", "use_split_qkv_input", "use_hook_mlp_in", "use_attn_in")

# Words are summed by their offset modulo a prime, so moving weights shows as well as changing them.
_LANES = 4093


@dataclass(frozen=True)
class Fingerprint:
    """All that decides what some modules compute, but for whatever a user's own code in them depends on."""

    weights: str
    #: Configs, and each module's class and settings. It is the same in any process.
    structure: list[Any]
    #: The modules, hooks and functions themselves.
    objects: list[Any]

    @classmethod
    def of(cls, net: Any, bridge: Any = None) -> Fingerprint:
        modules = _modules(net, bridge)
        given = (getattr(net, name, None) for name in ("config", "generation_config"))
        configs = [settings.to_dict() if hasattr(settings, "to_dict") else None for settings in given]  # type: ignore[union-attr]
        flags = [getattr(bridge.cfg, flag, None) for flag in _FLAGS] if bridge else []
        structure = [_plain(configs), flags, *([_name(type(module)), _plain(_settings(module))] for module in modules)]
        objects = [
            [id(module), *map(id, _code(module)), *(tuple(vars(module)[t]) for t in _HOOK_TABLES)] for module in modules
        ]
        tables = (
            table
            for module in modules
            for table in (vars(module)["_parameters"], vars(module)["_buffers"], _settings(module))
        )
        tensors = {id(tensor): tensor for table in tables for tensor in table.values() if isinstance(tensor, Tensor)}
        return cls(checksum(tensors.values()), structure, objects)


class Identity:
    """Of one loaded model. `name` is for the caches: a hash of the model as loaded, or None if none can be trusted."""

    def __init__(self, name: str | None, net: Any, bridge: Any, tokenizer: Any, *, shares_tokenizer: bool) -> None:
        self._name, self._net, self._bridge, self._tokenizers = name, net, bridge, (tokenizer, bridge.tokenizer)
        #: Until a user has had the bridge or the tokenizer, neither can have changed, and the checks are skipped.
        self.lent, self.tokenizer_lent = False, shares_tokenizer
        self._loaded, self._loaded_tokenizer = self._fingerprint(), self.tokenizer_state()
        self._hooks = {
            (module, table): set(vars(module)[table]) for module in _modules(net, bridge) for table in _HOOK_TABLES
        }

    def now(self) -> tuple[str | None, bool]:
        """Its name, which is None once it has been edited; and whether it runs other code than was checked on load."""
        current, loaded = self._fingerprint() if self.lent else self._loaded, self._loaded
        rewired = self._name is None or (current.structure, current.objects) != (loaded.structure, loaded.objects)
        rewired |= bool(_global_hooks())
        return None if rewired or current != loaded else self._name, rewired

    @property
    def as_checked(self) -> bool:
        """Whether it is known, without looking, to run only the code that was checked on load."""
        return self._name is not None and not self.lent and not _global_hooks()

    def changes(self) -> object:
        """None while the model and its tokenizer are as loaded, and otherwise something that changes with them."""
        model = self._fingerprint() if self.lent else self._loaded
        tokenizer = self.tokenizer_state() if self.tokenizer_lent else self._loaded_tokenizer
        return None if (model, tokenizer) == (self._loaded, self._loaded_tokenizer) else (model, tokenizer)

    def tokenizer_state(self) -> list[Any]:
        backend = getattr(self._tokenizers[0], "backend_tokenizer", None)
        steps = [
            str(getattr(backend, step, None)) for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder")
        ]
        ours = [
            {key: repr(value) for key, value in vars(tokenizer).items() if key not in _UNWATCHED}
            for tokenizer in self._tokenizers
            if tokenizer is not None
        ]
        return [len(self._tokenizers[0]), steps, ours]

    def remove_hooks(self) -> None:
        """Those that were added since the model was loaded."""
        if any(vars(module)[table].keys() - before for (module, table), before in self._hooks.items() if self.lent):
            self._bridge.reset_hooks(including_permanent=True)
            for (module, table), before in self._hooks.items():
                for key in vars(module)[table].keys() - before:
                    del vars(module)[table][key]

    def _fingerprint(self) -> Fingerprint:
        with IN_USE:
            return Fingerprint.of(self._net, self._bridge)


def name_of(net: Any, setup: object) -> str | None:
    """A hash of a plain model and its set-up. It has none with a user's code in it, which may depend on anything."""
    fingerprint = Fingerprint.of(net)
    return None if customised(net) else digest([fingerprint.weights, fingerprint.structure, setup])


def customised(net: nn.Module) -> dict[str, nn.Module]:
    """By name, the modules that run a user's own code: as a hook, as their `forward`, or as a setting."""
    return {name: module for name, module in net.named_modules() if not all(map(_is_librarys, _code(module)))}


def users_hooks(net: nn.Module) -> list[Any]:
    return [hook for module in net.modules() for hook in _hooks(module) if not _is_librarys(hook)]


def _hooks(module: nn.Module) -> list[Any]:
    return [hook for table in _HOOK_TABLES[:2] for hook in vars(module)[table].values()]


def _global_hooks() -> list[Any]:
    return [*nn.modules.module._global_forward_hooks, *nn.modules.module._global_forward_pre_hooks]


def _code(module: nn.Module) -> list[Any]:
    return [type(module).forward, *filter(callable, _settings(module).values()), *_hooks(module)]


def _is_librarys(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else getattr(function, "__func__", function)
    # A wrapper takes on the `__module__` of what it wraps, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return str(home).partition(".")[0] in _LIBRARIES


def _modules(net: nn.Module, bridge: Any) -> list[nn.Module]:
    """Every module once, parents first. The bridge overrides torch's own walk."""
    by_id = {id(root): root for root in (net, bridge) if root is not None}
    modules = list(by_id.values())
    for module in modules:
        for child in vars(module)["_modules"].values():
            if child is not None and id(child) not in by_id:
                by_id[id(child)] = child
                modules.append(child)
    return modules


def _settings(module: nn.Module) -> dict[str, Any]:
    """Such as attention's scaling, an activation function, or a `forward` of the module's own."""
    attributes = vars(module).items()
    return {
        name: value for name, value in attributes if name in _SWITCHES or not (name[0] == "_" or name in _NO_SETTINGS)
    }


def _plain(value: Any) -> Any:
    """A setting as JSON. A function is its name, and any other object its class."""
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if key != "_name_or_path"}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return _name(value if callable(value) and hasattr(value, "__name__") else type(value))


def _name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{thing.__name__}"


def checksum(tensors: Iterable[Tensor]) -> str:
    """Of every value, on whichever device. Version counters would miss an edit through `.data`."""
    total = hashlib.sha256()
    for tensor in tensors:
        if flatten := getattr(tensor, "__tensor_flatten__", None):  # A quantized tensor is made of plain ones.
            total.update(checksum(getattr(tensor, part) for part in flatten()[0]).encode())
            continue
        total.update(f"{tensor.dtype}cpu{tensor.requires_grad}".encode())
        dense = tensor.detach() if tensor.ndim != 2 or tensor.is_contiguous() else tensor.detach().T
        data = dense.reshape(-1).view(torch.uint8)
        whole = len(data) - len(data) % (4 * _LANES)
        if whole:
            lanes = data[:whole].view(torch.int32).view(-1, _LANES).sum(dim=0, dtype=torch.int32)
            total.update(lanes.cpu().numpy().data)
        total.update(data[whole:].cpu().numpy().data)
    return total.hexdigest()
