"""`load_model`, and what the `model` fixture calls."""

import os
from pathlib import Path
from typing import Any

import torch
from transformer_lens import TransformerBridge

from mechtest.core import MechtestError
from mechtest.model.built import built
from mechtest.model.model import Model
from mechtest.runtime.caching.measurements import DiskCache
from mechtest.runtime.kinds.toy import Native
from mechtest.runtime.loading import loader
from mechtest.runtime.loading.registry import Registry, Spec


def model_of(spec: Spec, options: loader.Options) -> Model:
    return built(spec, options) if spec.build else Model(spec, options)


def load_model(
    spec: str | os.PathLike[str] | torch.nn.Module,
    *,
    tokenizer: Any = None,
    name: str | None = None,
    family: str | None = None,
    device: str = "auto",
    dtype: str = "float32",
    batch_mb: float | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a hub name, `name@revision`, a folder, an adapter's folder, or a short name from the registry.

    A model in memory, from transformers or from TransformerLens's `boot_native`, takes the `name` and `family` that its
    findings go under. Without its `tokenizer`, its prompts are token ids.
    It is left as it was: each measurement runs on a copy of its weights as they are then.

    `device="split"` spreads the model over all GPUs. `batch_mb` is the memory budget of one batch. `cache` is
    a folder in which to keep up to 2 GB of measurements.
    """
    if not isinstance(spec, str | os.PathLike):
        if isinstance(spec, TransformerBridge):
            spec, tokenizer = Native(spec), tokenizer or spec.tokenizer
        if not (
            isinstance(spec, torch.nn.Module) and hasattr(spec, "config") and (tokenizer is None or callable(tokenizer))
        ):
            raise MechtestError(
                f"load_model takes a name, a folder, or a model from transformers or TransformerLens; got a "
                f"{type(spec).__name__} and tokenizer={tokenizer!r:.40}."
            )
        held = Spec(name or f"{spec.config.model_type} in memory", family, held=(spec, tokenizer))  # type: ignore[union-attr]
        return Model(held, loader.Options(device, dtype, batch_mb))
    if (tokenizer, name, family) != (None, None, None):
        raise MechtestError("tokenizer=, name= and family= are for a model in memory. List others in pyproject.toml.")
    specs = Registry().expand([spec if isinstance(spec, str) else os.path.abspath(spec)])
    if len(specs) != 1:
        raise MechtestError(f"{spec!r} stands for {[spec.name for spec in specs]}. Load one model at a time.")
    disk = None if cache is None else DiskCache(Path(cache), 2000 * 2**20)
    return model_of(specs[0], loader.Options(device, dtype, batch_mb, cache=disk))
