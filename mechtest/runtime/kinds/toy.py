"""Toys that were built with TransformerLens, in the shape of a transformers model, and in a folder."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformer_lens import TransformerBridge
from transformers.modeling_outputs import CausalLMOutput

from mechtest.core import MechtestError
from mechtest.runtime.kinds.causal import Causal

ARCHITECTURE, MODEL_TYPE = "TransformerLensNative", "transformer_lens"


class Native(nn.Module):
    """What the loader and the engine ask of a transformers model. It keeps no keys and values."""

    def __init__(self, bridge: Any) -> None:
        super().__init__()
        if bridge.cfg.architecture != ARCHITECTURE:
            raise MechtestError(
                "This bridge wraps a transformers model, whose modules it has rebuilt. Give its name or folder, "
                "or a transformers model that has not been wrapped."
            )
        self.bridge, self.generation_config = bridge, transformers.GenerationConfig()

    @property
    def config(self) -> Any:
        cfg = self.bridge.cfg
        settings = {name: value for name, value in cfg.to_dict().items() if name not in ("device", "dtype")}
        sizes = {"vocab_size": cfg.d_vocab, "max_position_embeddings": cfg.n_ctx, "num_hidden_layers": cfg.n_layers}
        return ToyConfig(settings=settings, **sizes)

    @property
    def base_model(self) -> nn.Module:
        return self

    @property
    def device(self) -> torch.device:
        return self.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.get_input_embeddings().weight.dtype

    def get_input_embeddings(self) -> Any:
        return self.bridge.embed.original_component

    def get_output_embeddings(self) -> Any:
        return self.bridge.unembed.original_component

    def num_parameters(self) -> int:
        return sum(weight.numel() for weight in self.bridge.parameters())

    def forward(self, input_ids: Tensor, **_: Any) -> Any:
        return CausalLMOutput(logits=self.bridge.original_model(input_ids))


class ToyConfig(transformers.PreTrainedConfig):
    model_type = MODEL_TYPE


class Toy(Causal):
    keeps_keys = False

    def describes(self, config: Any) -> bool:
        return isinstance(config, ToyConfig)

    def parameters(self, config: Any) -> int:
        return 0

    def read(self, name: str, folder: Path, config: Any, device: str, dtype: torch.dtype, seed: int | None) -> Any:
        if seed is not None:
            return _built(config.settings | {"seed": seed, "init_weights": True}, None, device, dtype)
        return _built(config.settings, load_file(folder / "model.safetensors"), device, dtype)

    def copy(self, net: Any, device: str, dtype: torch.dtype, plain: Mapping[int, Any]) -> Any:
        if hooked := [name for name, point in net.bridge.hook_dict.items() if point.fwd_hooks]:
            raise MechtestError(
                f"This toy has a hook on {hooked[0]}, which its copy would lack. Call `reset_hooks()`, and make the "
                "edit with `intervene`."
            )
        return _built(
            net.config.settings, net.bridge.state_dict(), net.device if device in ("auto", "split") else device, dtype
        )

    def bridge(self, name: str, net: Any, tokenizer: Any) -> Any:
        return net.bridge


def _built(settings: dict[str, Any], weights: dict[str, Tensor] | None, device: Any, dtype: torch.dtype) -> Native:
    if device == "split":  # A toy fits on one.
        device = "cuda" if torch.cuda.is_available() else "cpu"
    bridge = TransformerBridge.boot_native(settings, device=device, dtype=dtype)
    if weights is not None:
        bridge.load_state_dict(weights)
    return Native(bridge)


def save_toy(net: Any, folder: str | os.PathLike[str]) -> None:
    """Write a toy to a folder that `--mech-models` and `load_model` take.

    `net` is a transformers model, or one from TransformerLens's `TransformerBridge.boot_native`.
    """
    if isinstance(net, transformers.PreTrainedModel):
        net.save_pretrained(folder)
        return
    if not isinstance(net, TransformerBridge):
        raise MechtestError(f"save_toy takes a transformers model or a TransformerBridge; got a {type(net).__name__}.")
    config = {"model_type": MODEL_TYPE, "settings": Native(net).config.settings}
    (path := Path(folder)).mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
    save_file(
        {name: tensor.cpu().clone().contiguous() for name, tensor in net.state_dict().items()},
        path / "model.safetensors",
    )
