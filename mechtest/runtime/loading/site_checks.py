"""On load, each site is tested for being what its name says.

A hook's name promises nothing: on a mixture of experts "the neurons" are the MLP's output, and on BLOOM "the
attention's output" includes the residual. So each kind of site is written to, in every layer at once with each layer's
input held, and the layer must respond as that kind of site would make it.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mechtest.runtime.engine.engine import Engine
from mechtest.runtime.engine.memory import unless_out_of_memory
from mechtest.sites import Point

#: A block's output, as its caller receives it.
OUTPUT = "output"

_ADDED = "what is there is not simply added to the residual"
REASONS = {
    "resid_pre": "it is not the whole input of its layer",
    "resid_post": "it is not the whole output of its layer",
    "attn_out": _ADDED,
    "mlp_out": _ADDED,
    "resid_mid": "it is not the layer's input plus attention's output",
    "z": "the layer is not a fixed set of heads and one projection",
    "post": "the MLP is not one layer of neurons and a projection, as a mixture of experts is not",
    "qkv": "the heads do not depend on their queries, keys and values alone",
    "pattern": "the layer has no attention pattern that weighs its values",
    "pattern edit": "the layer does not use an attention pattern that is written to it",
}

Seen = dict[Point, Tensor]


class _Probe:
    def __init__(self, engine: Engine, tokens: Tensor) -> None:
        self.engine, self.tokens = engine, tokens.to(engine.device)
        self.layers = range(engine.shape.layers)
        self.tolerance = max(2e-4, 8 * torch.finfo(engine.dtype).eps)
        self.generator = torch.Generator().manual_seed(0)
        self.base: Seen = {}
        self.base = self.run({})

    def run(self, written: Mapping[Point, Tensor]) -> Seen:
        """Every activation, with these written, and with each layer's input as in the first run unless written."""
        values = {point: value for point, value in self.base.items() if point[1] == "resid_pre"} | dict(written)
        seen: Seen = {}

        def hook(point: Point) -> Callable[..., Any]:
            def watch(_: Any, __: Any, output: Any) -> Any:
                result = output[0] if isinstance(output, tuple | list) else output
                if isinstance(result, Tensor):
                    if point in values and result.numel() == values[point].numel():
                        output = result = values[point].to(result, copy=True).reshape(result.shape)
                    seen[point] = (
                        (result.flatten(2) if point[1] != "pattern" and result.ndim > 2 else result).float().clone()
                    )
                return output

            return watch

        with ExitStack() as stack:
            for layer, block in enumerate(self.engine.blocks):
                stack.enter_context(block.register_forward_hook(hook((layer, OUTPUT))))
                for component, name in self.engine.hooks.names.items():
                    if module := self.engine.hooks.modules.get(f"blocks.{layer}.{name}"):
                        stack.enter_context(module.register_forward_hook(hook((layer, component))))
            self.engine.body(input_ids=self.tokens, use_cache=False)
        return seen

    def of_kind(self, component: str) -> dict[int, Tensor]:
        """The first run's activations of one kind, in the layers where they have a row for each token."""
        by_layer = {layer: self.base.get((layer, component)) for layer in self.layers}
        return {
            layer: value
            for layer, value in by_layer.items()
            if value is not None and value.ndim == 3 and value.shape[:2] == self.tokens.shape
        }

    def nudges(self, component: str) -> tuple[dict[int, Tensor], Seen]:
        """A random change to each layer's site, of the site's own size or more, and the run with those added."""
        changes = {}
        for layer, value in self.of_kind(component).items():
            beside = self.base.get((layer, "resid_pre"), value) if component.endswith("_out") else value
            size = beside.square().mean(dim=-1, keepdim=True).sqrt().clamp(min=0.1)
            changes[layer] = torch.randn(value.shape, generator=self.generator).to(value) * size
        return changes, self.run(
            {(layer, component): self.base[layer, component] + change for layer, change in changes.items()}
        )

    def passing(self, sides: Callable[[int], list[Tensor]]) -> set[int]:
        """The layers in which the first of `sides` is the sum of the others."""
        passed = set()
        for layer in self.layers:
            # The layer may lack a hook or a weight, or have another shape.
            with unless_out_of_memory(KeyError, AttributeError, RuntimeError, TypeError, ValueError):
                total, *parts = sides(layer)
                size = torch.stack([tensor.abs().amax(dim=-1) for tensor in (total, *parts)]).amax(dim=0)
                if ((total - sum(parts)).abs().amax(dim=-1) <= self.tolerance * size).all():
                    passed.add(layer)
        return passed


@torch.no_grad()
def find_faults(engine: Engine, tokens: Tensor) -> dict[Point, str]:
    """Why each site that fails is refused. `tokens` is two prompts. Sets the widths that were seen."""
    probe = _Probe(engine, tokens)
    base, heads = probe.base, engine.shape.heads
    flipped = {(layer, "resid_pre"): value.flip(0) for layer, value in probe.of_kind("resid_pre").items()}
    swapped = probe.run(flipped)
    good = {"resid_pre": probe.passing(lambda i: [swapped[i, OUTPUT], base[i, OUTPUT].flip(0)])}
    changes, run = probe.nudges("resid_post")
    good["resid_post"] = probe.passing(lambda i: [run[i, OUTPUT], base[i, OUTPUT], changes[i]])

    added, parallel = (_normed_sums(probe), False) if engine.shape.post_norm else _sums(probe, good["resid_pre"])
    good |= added

    def projected(component: str, weight: Callable[[Any], Tensor]) -> Callable[[int], list[Tensor]]:
        def sides(i: int) -> list[Tensor]:
            matrix = weight(engine.blocks[i]).flatten(0, -2).to(changes[i])
            return [run[i, component], base[i, component], changes[i] @ matrix]

        return sides

    changes, run = probe.nudges("post")
    good["post"] = probe.passing(projected("mlp_before_norm", lambda block: block.mlp.W_out))
    neurons = max((changes[i].shape[-1] for i in good["post"]), default=engine.shape.neurons)
    widths = tuple(changes[i].shape[-1] if i in good["post"] else neurons for i in probe.layers)
    changes, run = probe.nudges("z")
    good["z"] = probe.passing(projected("attn_before_norm", lambda block: block.attn.W_O))
    head_width = changes[min(good["z"])].shape[-1] // heads if good["z"] else engine.shape.head_width
    good["z"] = {i for i in good["z"] if changes[i].shape[-1] == heads * head_width}
    raw = probe.passing(lambda i: [base[i, "attn_out"], base[i, "attn_before_norm"]])
    if engine.shape.neurons:
        raw &= probe.passing(lambda i: [base[i, "mlp_out"], base[i, "mlp_before_norm"]])
    seen = {
        "neurons": neurons,
        "widths": widths if len(set(widths)) > 1 else (),
        "head_width": head_width,
        "parallel": parallel,
        "normed_outputs": raw != set(probe.layers),
    }
    engine.shape = replace(engine.shape, **seen, layer_norms=engine.bridge.cfg.normalization_type in ("LN", "LNPre"))  # type: ignore[arg-type]

    inputs = {component: probe.of_kind(component) for component in "qkv"}
    run = probe.run(flipped | {(i, component): value for component in inputs for i, value in inputs[component].items()})
    good["qkv"] = probe.passing(lambda i: [run[i, "z"], base[i, "z"]]).intersection(*inputs.values())
    good["pattern"], good["pattern edit"] = _patterns(probe, good["qkv"])
    return {
        (layer, point): REASONS[component]
        for component, layers in good.items()
        for layer in set(probe.layers) - layers
        for point in (component if component == "qkv" else [component])
    }


def _sums(probe: _Probe, whole_inputs: set[int]) -> tuple[dict[str, set[int]], bool]:
    """The layers in which each part is simply added to the residual, and whether the two run in parallel."""
    base, good = probe.base, {}

    def parts(seen: Seen) -> Callable[[int], list[Tensor]]:
        return lambda i: [seen[i, component] for component in (OUTPUT, "resid_pre", "attn_out", "mlp_out")]

    changes, run = probe.nudges("mlp_out")
    good["mlp_out"] = probe.passing(parts(run)) & probe.passing(parts(base)) & set(changes)
    changes, run = probe.nudges("attn_out")
    good["attn_out"] = probe.passing(parts(run)) & probe.passing(parts(base)) & set(changes)
    unmoved = probe.passing(lambda i: [run[i, "mlp_in"], base[i, "mlp_in"]])
    parallel = bool(unmoved & good["attn_out"] or probe.engine.bridge.cfg.parallel_attn_mlp)
    if good["attn_out"] != set(probe.layers):
        # Without the MLP's output to complete the sum: adding to the layer's input instead must do the same.
        moved = {
            (i, "resid_pre"): base[i, "resid_pre"] + change for i, change in changes.items() if (i, "resid_pre") in base
        }
        traded = probe.run(moved | {(i, "attn_out"): base[i, "attn_out"] for i in changes})
        good["attn_out"] |= probe.passing(lambda i: [run[i, OUTPUT], traded[i, OUTPUT]]) & set(changes)
    return good | {"resid_mid": good["attn_out"] & whole_inputs}, parallel


def _normed_sums(probe: _Probe) -> dict[str, set[int]]:
    """In a masked model, the layers in which each part is added to the residual, and the sum is then normed."""

    def holding(written: str, total: str, norm: str, residual: str, part: str) -> set[int]:
        changes, run = probe.nudges(written)

        def sides(i: int) -> list[Tensor]:
            added = (run[i, residual] + run[i, part]).to(probe.engine.dtype)
            return [run[i, total], getattr(probe.engine.blocks[i], norm)(added).float()]

        return probe.passing(sides) & set(changes)

    return {
        "attn_out": holding("attn_out", "resid_mid", "ln1", "resid_pre", "attn_out"),
        "resid_mid": holding("resid_mid", OUTPUT, "ln2", "resid_mid", "mlp_out"),
        "mlp_out": holding("mlp_out", OUTPUT, "ln2", "resid_mid", "mlp_out"),
    }


def _patterns(probe: _Probe, plain_values: set[int]) -> tuple[set[int], set[int]]:
    """The layers whose pattern can be read, and those whose pattern can be written."""
    prompts, length = probe.tokens.shape
    heads = probe.engine.shape.heads

    def weighed(seen: Seen) -> Callable[[int], list[Tensor]]:
        def sides(i: int) -> list[Tensor]:
            values = seen[i, "v"].unflatten(-1, (-1, probe.engine.shape.head_width))
            values = values.repeat_interleave(heads // values.shape[2], dim=2)
            return [seen[i, "z"], torch.einsum("phqk,pkhw->pqhw", seen[i, "pattern"], values).flatten(2)]

        return sides

    patterns = {
        layer: pattern
        for (layer, component), pattern in probe.base.items()
        if component == "pattern" and pattern.shape == (prompts, heads, length, length)
        if pattern.min() >= 0 and pattern.sum(dim=-1).max() < 1 + 8 * probe.tolerance
        if probe.engine.shape.both_ways or not pattern.triu(1).any()
    }
    readable = set(patterns) - (plain_values - probe.passing(weighed(probe.base)))
    # TransformerLens warns where a written pattern has no effect, which is what this finds out.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        run = probe.run({(layer, "pattern"): pattern.flip(0, 1) for layer, pattern in patterns.items()})
    return readable, readable & probe.passing(weighed(run))
