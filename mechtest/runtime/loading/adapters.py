"""Adapters, merged into their base through peft, and held against peft's own forward pass."""

import json
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from mechtest.core.errors import MechtestError, check_settings, extra
from mechtest.runtime.engine.engine import agree
from mechtest.runtime.loading.exactness import own_logits
from mechtest.runtime.loading.registry import Registry, Spec

#: The share of an update, by its norm, that may be lost to rounding.
MOST_LOST = 0.25


def adapter_of(spec: Spec) -> Path | None:
    folder = spec.folder
    return (
        folder
        if folder and (folder / "adapter_config.json").is_file() and not any(folder.glob("model*.safetensors"))
        else None
    )


def base_of(spec: Spec, folder: Path) -> Spec:
    peft = extra("peft", "adapters")
    if not (folder / "adapter_model.safetensors").is_file():
        raise MechtestError(
            f"{spec.name} has no adapter_model.safetensors, and pickled weights are never read. If you trust the "
            "adapter, load it with peft and `save_pretrained` it again."
        )
    config = json.loads((folder / "adapter_config.json").read_bytes())
    known = [field.name for field in fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[config["peft_type"]])]
    check_settings(folder / "adapter_config.json", config, known, "Upgrade peft, or remove the setting.")
    if not (name := config.get("base_model_name_or_path")):
        raise MechtestError(f"{spec.name} does not name its base. Set base_model_name_or_path in adapter_config.json.")
    beside = next(
        (candidate for candidate in (folder / name, folder.parent / name) if (candidate / "config.json").is_file()),
        None,
    )
    revision = f"@{config['revision']}" if config.get("revision") and not Path(name).is_dir() else ""
    try:
        (base,) = Registry().expand([str(beside) if beside and not Path(name).is_dir() else name + revision])
    except MechtestError as error:
        raise MechtestError(f"The base of the adapter {spec.name} was not found. {error}") from None
    return replace(base, untrained=spec.untrained)


def adapted(spec: Spec, base: Any, folder: Path) -> Any:
    peft = extra("peft", "adapters")
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    # An adapter for added tokens brings the whole embedding, at its new size.
    embedding = next(name for name, module in base.named_modules() if module is base.get_input_embeddings())
    for name in (f"base_model.model.{embedding}{part}.weight" for part in ("", ".base_layer")):
        if name in shapes:
            base.resize_token_embeddings(shapes[name][0], mean_resizing=False)
    net = peft.PeftModel.from_pretrained(base, folder)
    expected, saved = set(peft.get_peft_model_state_dict(net, save_embedding_layers=False)), set(shapes)
    if odd := sorted(expected - saved | {name for name in saved - expected if "lora_" in name}):
        raise MechtestError(
            f"The adapter {spec.name} does not fit its base: they differ at {odd[0]}. Name the right base."
        )
    return net


def merged(spec: Spec, net: Any, dtype: torch.dtype) -> Any:
    """A plain model that computes what `net` does with its adapters as they are switched."""
    if not hasattr(net, "peft_config"):
        return net
    if any(config.is_prompt_learning for config in net.peft_config.values()):
        raise MechtestError(f"The adapter of {spec.name} is a prompt, and cannot be merged into the weights. Use LoRA.")
    expected = own_logits(net)
    if any(getattr(module, "disable_adapters", None) is True for module in net.modules()):
        return _unloaded(net, merge=False)
    _untie(net)
    if dtype != torch.float32:
        _require_no_rounding_away(spec, net, dtype)
    plain = _unloaded(net, merge=True)
    if not agree(own_logits(plain), expected, dtype):
        raise MechtestError(
            f"Merged into its weights, the adapter of {spec.name} does not give the logits that peft gives with it "
            "unmerged. Only an adapter that is a change of weights can be measured."
        )
    return plain


def _unloaded(net: Any, *, merge: bool) -> Any:
    """transformers' `add_adapter` puts peft's layers into the model itself, which then has no way to unload them."""
    if hasattr(net, "merge_and_unload"):
        return net.merge_and_unload() if merge else net.unload()
    for name, layer in reversed(list(net.named_modules())):
        if unload := getattr(type(layer), "unload_and_optionally_merge_module", None):
            net.set_submodule(name, unload(layer, merge=merge, safe_merge=False, adapter_names=None))
        elif hasattr(type(layer), "get_base_layer"):
            if merge:
                layer.merge()
            net.set_submodule(name, layer.get_base_layer())
    del net.peft_config
    return net


@torch.no_grad()
def _require_no_rounding_away(spec: Spec, net: Any, dtype: torch.dtype) -> None:
    """An update that is small beside its weights is lost when the two are added in low precision."""
    lost = whole = 0.0
    for layer in (module for module in net.modules() if hasattr(module, "get_delta_weight")):
        weight = layer.get_base_layer().weight
        for name in set(layer.active_adapters) & {*getattr(layer, "r", ())} - {*layer.merged_adapters}:
            update = layer.get_delta_weight(name).float()
            lost += float(((weight + update).to(dtype).float() - weight - update).square().sum())
            whole += float(update.square().sum())
    if lost > MOST_LOST**2 * whole:
        raise MechtestError(
            f"Merged in {dtype}, {(lost / whole) ** 0.5:.0%} of the update of {spec.name} would be rounded away. "
            "Use float32."
        )


def _untie(net: Any) -> None:
    """A weight that is adapted in one place and used in another, as a tied embedding is, gets its own copy."""
    uses = Counter(id(weight) for _, weight in net.named_parameters(remove_duplicate=False))
    for layer in (module.get_base_layer() for module in net.modules() if hasattr(module, "get_base_layer")):
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
            net.config.tie_word_embeddings = False
