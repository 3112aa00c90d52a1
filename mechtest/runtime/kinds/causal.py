"""A transformers model that predicts each next token. Other kinds say how they differ from this one."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformer_lens import TransformerBridge

from mechtest.core import MechtestError
from mechtest.runtime.caching.identity import users_hooks
from mechtest.runtime.tokens.encoding import Tokens


class Causal:
    name, both_ways, post_norm, keeps_keys = "causal", False, False, True
    tokens: type[Tokens] = Tokens
    hook_names: Mapping[str, str] = {}
    auto_class = transformers.AutoModelForCausalLM

    def describes(self, config: Any) -> bool:
        return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder

    def parameters(self, config: Any) -> int:
        with torch.device("meta"):
            return self.auto_class.from_config(config, trust_remote_code=False).num_parameters()

    def read(self, name: str, folder: Path, config: Any, device: str, dtype: torch.dtype, seed: int | None) -> Any:
        options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
        if seed is not None:
            torch.manual_seed(seed)
            twin = self.auto_class.from_config(config, **options)
            return _spread(twin) if device == "split" else twin.to(device)
        if not any(folder.glob("*.safetensors")):
            raise MechtestError(
                f"{name} has no .safetensors weights, and pickled ones are never read. If you trust the "
                "checkpoint, load it with transformers and `save_pretrained` it to a folder."
            )
        try:
            model, info = self.auto_class.from_pretrained(
                folder,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                device_map={"split": "auto", "cpu": None}.get(device, device),
                **options,
            )
        except (SafetensorError, OSError) as error:
            raise MechtestError(f"The weights of {name} are damaged ({error}). Save or fetch them again.") from error
        if absent := sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}):
            raise MechtestError(
                f"The checkpoint of {name} lacks {len(absent)} tensors of the shape that its config gives, such "
                f"as {absent[0]}. They would be random. Save the whole model again: after `prune.remove` if it was "
                "pruned, and with a config that counts its layers and their widths."
            )
        return model

    def copy(self, net: Any, device: str, dtype: torch.dtype, plain: Mapping[int, Any]) -> Any:
        copied = copy.deepcopy(net, {id(hook): hook for hook in users_hooks(net)} | dict(plain))
        copied.set_attn_implementation("eager")
        # Buffers, such as the rotary frequencies, keep any precision that they have.
        for tensor in (
            *copied.parameters(),
            *(buffer for buffer in copied.buffers() if buffer.itemsize < dtype.itemsize),
        ):
            tensor.data = tensor.to(dtype) if tensor.is_floating_point() else tensor.data
        copied.config.use_cache = True
        return copied if device in ("auto", "split") else copied.to(device)

    def bridge(self, name: str, net: Any, tokenizer: Any) -> Any:
        # Ministral is Mistral with a window in only some layers.
        net.config.get_text_config().architectures = [type(net).__name__.replace("MinistralFor", "MistralFor")]
        # The bridge changes its tokenizer's BOS handling, and would fetch one that has a name all over again.
        tables = (vars(tokenizer).get(name) for name in ("_vocab", "_merges"))  # Large, and never changed.
        lent = copy.deepcopy(tokenizer, {id(table): table for table in tables})
        lent.name_or_path = lent.init_kwargs["name_or_path"] = ""
        try:
            return TransformerBridge.boot_transformers(name, hf_model=net, tokenizer=lent)
        except ValueError as error:
            raise MechtestError(f"TransformerLens cannot wrap {name}: {str(error)[:300]}") from error

    def added_hooks(self, bridge: Any) -> dict[str, nn.Module]:
        return {}

    def head(self, bridge: Any, net: Any) -> Callable[[Tensor], Tensor]:
        return lambda final: bridge.ln_final(final)

    def inputs(self, net: Any, tokenizer: Any, tokens: Tensor) -> dict[str, Tensor]:
        return {}


def _spread(model: Any) -> Any:
    import accelerate

    placement = accelerate.infer_auto_device_map(model, no_split_module_classes=list(model._no_split_modules))
    return accelerate.dispatch_model(model, placement)
