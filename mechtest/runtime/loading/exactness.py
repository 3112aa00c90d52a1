"""On load, the bridge, the engine's shortcuts and batched generation are held against plain forward passes."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechtest.core.errors import MechtestError, MechtestWarning
from mechtest.runtime.engine.continuation import Continuation
from mechtest.runtime.engine.edits import Edit, Rows
from mechtest.runtime.engine.engine import Engine
from mechtest.runtime.engine.memory import unless_out_of_memory
from mechtest.runtime.engine.packing import PACK_TOKENS
from mechtest.runtime.engine.replay import Replay
from mechtest.runtime.kinds import context_of
from mechtest.runtime.loading.registry import Spec
from mechtest.runtime.loading.site_checks import find_faults
from mechtest.stats import Array

SHORTEST_PROBE, SUFFIX, OWN_PROBE = 7, 3, 48
#: A longer probe would take minutes on a large model. Prompts that reach a wider window get whole passes instead.
WIDEST_PROBED_WINDOW = 512


def windows(config: Any, context: int) -> list[int]:
    """Every limit in a config on how far attention reaches."""
    settings = config.to_dict().items()
    named = (
        value
        for key, value in settings
        if re.search("window(_size)?$|attention_chunk_size|index_topk|original_max_position", key)
    )
    return [value for value in named if type(value) is int and 0 < value < context]


def _differing(probe: Tensor) -> int:
    """How many of the two prompts' last tokens differ. A toy's context may be shorter than the usual number."""
    return max(1, min(SUFFIX, probe.shape[1] - 1))


@torch.no_grad()
def plain_run(plain: Any, context: int) -> tuple[Tensor, Tensor]:
    """Two random prompts that begin alike, and their last logits. Run before the bridge changes the model."""
    config = plain.config.get_text_config()
    past = [window + SUFFIX - 1 for window in windows(config, context) if window <= WIDEST_PROBED_WINDOW]
    length = min(max([SHORTEST_PROBE, *past]), context)
    probe = torch.randint(config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    probe[1, : -_differing(probe)] = probe[0, : -_differing(probe)]
    # In a small vocabulary the two might be equal by chance, and show nothing.
    probe[1, -1] = (probe[0, -1] + 1) % config.vocab_size
    return probe, plain(probe.to(plain.device), use_cache=False).logits[:, -1].float()


@torch.no_grad()
def own_logits(net: Any) -> Tensor:
    """[position, vocabulary]: the model's own forward pass on one random prompt. It is left in the mode that it had."""
    config, modes = net.config.get_text_config(), {module: module.training for module in net.modules()}
    length = min(OWN_PROBE, context_of(net) or OWN_PROBE)
    probe = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    try:
        return net.eval()(input_ids=probe.to(net.device), use_cache=False).logits[0].float().cpu()
    finally:
        for module, training in modes.items():
            module.training = training


def check_held(spec: Spec, engine: Engine, expected: Tensor, customised: Mapping[str, torch.nn.Module]) -> None:
    """The bridge does some modules' work itself. A user's code there would not run, even if the probe shows nothing."""
    called: set[torch.nn.Module] = set()
    with ExitStack() as stack:
        for module in customised.values():
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        logits = own_logits(engine.net)
    if skipped := [name for name, module in customised.items() if module not in called]:
        raise MechtestError(
            f"{spec.name} has a hook or a forward of your own on {skipped[0]}, a module that TransformerLens does not "
            "call, so it would be ignored. Put it on the whole block or its MLP, or make the edit with `intervene`."
        )
    if not engine.agree(logits, expected):
        raise MechtestError(
            f"The copy of {spec.name} that is measured does not give the logits of its own forward pass. A hook or a "
            "module of yours may depend on which object it is on, or be random. Make the edit with `intervene`."
        )


@torch.no_grad()
def check_engine(spec: Spec, engine: Engine, probe: Tensor, expected: Tensor) -> None:
    """Refuse a model whose bridged logits are wrong, and tell the engine which sites and shortcuts are exact."""
    if not expected.isfinite().all():
        raise MechtestError(
            f"{spec.name} gives NaN or infinite logits in {engine.dtype}. Use float32, or check its weights."
        )
    engine.whole_passes = True
    trace = engine.trace(Rows(probe))
    if not engine.agree(logits := engine.logits(trace.output[:, -1]), expected) and not engine.softcap:
        # Some architectures multiply their logits by a constant.
        engine.logit_scale = float(f"{(logits * expected.to(logits)).sum() / logits.square().sum():.6g}")
    if not (engine.agree(engine.logits(trace.output[:, -1]), expected) and _is_configured(engine)):
        raise MechtestError(
            f"Through TransformerLens, {spec.name} does not give the logits that transformers gives, so every "
            "measurement would be wrong. See docs/models.md for the supported architectures."
        )
    short = probe[:, -SHORTEST_PROBE:]
    whole = engine.forward(short)
    first, second = whole[:, : -_differing(probe)]
    if not (engine.shape.both_ways or torch.allclose(first, second, rtol=0, atol=_noise(engine, whole))):
        raise MechtestError(f"{spec.name} is not causal, since a token sees later ones, and it is not a masked model.")
    engine.hooks.faults = find_faults(engine, short[:, -5:])
    engine.plain_generation = not (engine.keeps_keys and _generates_exactly(engine, probe))
    engine.whole_passes = not _shortcuts_are_exact(engine, probe)
    if engine.whole_passes and probe.shape[1] > SHORTEST_PROBE:
        # They failed past a window, and may still serve the prompts that fit inside it.
        narrowest = min(windows(engine.net.config.get_text_config(), engine.checked_length))
        engine.checked_length, probe = narrowest, probe[:, -min(narrowest, SHORTEST_PROBE) :]
        engine.whole_passes = narrowest <= SUFFIX or not _shortcuts_are_exact(engine, probe)
    engine.even_lengths = engine.whole_passes or engine.shape.both_ways or not _reruns_mixed_lengths(engine, probe)


def _is_configured(engine: Engine) -> bool:
    """Whether the logits' fitted scale is 1, or a number in the config, which then takes its place."""
    settings = engine.net.config.get_text_config().to_dict()
    given = [
        value for key, value in settings.items() if re.search("logit|lm_head", key) and type(value) in (int, float)
    ]
    scales = [1.0, *(scale for value in given if value for scale in (value, 1 / value))]
    nearest = min(scales, key=lambda scale: abs(scale - engine.logit_scale))
    close, engine.logit_scale = abs(nearest - engine.logit_scale) < 0.02 * abs(nearest), nearest
    return close


def _noise(engine: Engine, values: Tensor) -> float:
    return max(1e-4, 8 * torch.finfo(engine.dtype).eps) * float(values.abs().max())


def _shortcuts_are_exact(engine: Engine, probe: Tensor) -> bool:
    usable = [
        point
        for component in ("z", "resid_pre")
        for point in ((layer, component) for layer in range(engine.shape.layers))
    ]
    usable = [point for point in usable if point not in engine.hooks.faults]
    if not usable or any(component == "resid_pre" for _, component in engine.hooks.faults):
        return False
    points = [usable[0], usable[min(engine.shape.layers // 2, len(usable) - 1)]]
    where = (torch.arange(probe.shape[1]) >= probe.shape[1] - _differing(probe))[None, :, None]

    def patched(copies: int) -> Tensor:
        trace = engine.trace(Rows(probe), points, rerun=True)
        edits = [Edit(point, sign * trace.activations[point].flip(0), where) for point in points for sign in (1, -1)]
        replayed = Replay(engine, trace).run([[edit] for edit in edits] * copies, lambda final: final[:, :, -1])
        return replayed.unflatten(0, (copies, -1))

    slow, engine.whole_passes = engine.logits(patched(1)[0]), False
    # The blocks may take arguments that cannot be replayed, which fails in any number of ways.
    with unless_out_of_memory(Exception):
        # A window that goes by place in the pack, and not by position, treats copies of a variant differently.
        fast = patched(PACK_TOKENS // SUFFIX // 2 if probe.shape[1] > SHORTEST_PROBE else 1)
        alike = float((fast - fast[0]).abs().max()) <= _noise(engine, fast)
        return alike and engine.agree(engine.logits(fast[0]), slow)
    return False


def _reruns_mixed_lengths(engine: Engine, probe: Tensor) -> bool:
    """Whether a rerun that changes nothing gives two prompts of unequal length what each gives alone."""
    rows = Rows(probe, padding=torch.tensor([0, min(SUFFIX, probe.shape[1] - 1)]))
    alone = torch.cat([engine.forward(torch.tensor([prompt]))[:, -1] for prompt in rows.prompts])
    where = torch.arange(probe.shape[1]) >= rows.lengths[:, None] - 2
    nothing = Edit((0, "resid_pre"), torch.zeros(1, 1, engine.shape.width), where[..., None], add=True)
    with unless_out_of_memory(Exception):  # The blocks may take one set of positions for all rows.
        together = Replay(engine, engine.trace(rows, rerun=True)).run([[nothing]] * 2, lambda final: final[:, :, -1])
        return engine.agree(engine.logits(together[-1]), engine.logits(alone))
    return False


def _generates_exactly(engine: Engine, probe: Tensor) -> bool:
    """Whether prompts of two lengths, padded and cached, continue as each does alone."""
    prompts = [probe[0, -max(probe.shape[1] - 2, 2) :].tolist(), probe[1].tolist()]
    alone = torch.cat([engine.logits(engine.forward(torch.tensor([prompt]))[:, -1]) for prompt in prompts])
    with unless_out_of_memory(Exception):  # The model may have a cache of its own kind, or take no positions.
        batch = Continuation(engine, [prompt[:-1] for prompt in prompts], cached=True)
        batch.logits()
        batch.extend([0, 1], [prompt[-1] for prompt in prompts])
        together = batch.logits()
        batch.extend([1], [0])
        batch.logits()
        return engine.agree(together, alone)
    return False


def warn_if_slow(spec: Spec, engine: Engine) -> None:
    if engine.whole_passes:
        warnings.warn(
            f"The engine's shortcuts are not exact on {spec.name}. It uses whole forward passes, which are slower.",
            MechtestWarning,
            stacklevel=2,
        )


_FOUND = ("whole_passes", "even_lengths", "plain_generation", "logit_scale", "checked_length")


def saved(engine: Engine) -> Array:
    """What the checks found, for the cache."""
    flags = [getattr(engine, name) for name in _FOUND]
    return np.array(
        json.dumps([flags, vars(engine.shape), [[*point, why] for point, why in engine.hooks.faults.items()]])
    )


def restore(engine: Engine, kept: Array) -> None:
    flags, shape, faults = json.loads(str(kept))
    vars(engine).update(zip(_FOUND, flags, strict=True))
    shape |= {"model": engine.shape.model, "hub_name": engine.shape.hub_name, "widths": tuple(shape["widths"])}
    engine.shape = replace(engine.shape, **shape)
    engine.hooks.faults = {(layer, component): why for layer, component, why in faults}
