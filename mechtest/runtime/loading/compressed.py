"""A plain copy of a model that was quantized, pruned or cut short, held against that model's own forward pass."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from mechtest.core import MechtestError
from mechtest.runtime.caching.identity import users_hooks
from mechtest.runtime.engine.engine import agree
from mechtest.runtime.kinds import kind_of
from mechtest.runtime.loading.exactness import own_logits


def plain_copy(name: str, net: Any, device: str, dtype: torch.dtype) -> Any:
    kind = kind_of(name, net.config, net)
    plain = {id(module): _plain(name, place, module) for place, module in net.named_modules()}
    plain = {key: module for key, module in plain.items() if module is not None}
    copied = kind.copy(net, device, dtype, plain)
    vars(copied.config).pop("quantization_config", None)
    if _recounted(copied) or plain:
        coarser = max(dtype, net.dtype, key=lambda each: torch.finfo(each).eps)
        if not agree(own_logits(copied), own_logits(net), coarser):
            raise MechtestError(
                f"With plain weights and its layers counted anew, {name} does not give the logits of its own forward "
                "pass. Give its config the layers that it has, and save and load it again."
            )
    return copied


def _plain(name: str, place: str, module: nn.Module) -> nn.Module | None:
    """What stands in for a module that is pruned or quantized."""
    hooks = vars(module)["_forward_pre_hooks"].values()
    if pruned := [vars(hook)["_tensor_name"] for hook in hooks if isinstance(hook, prune.BasePruningMethod)]:
        kept = {id(hook): hook for hook in users_hooks(module)}
        plain = copy.deepcopy(module, kept | {id(getattr(module, tensor)): None for tensor in pruned})
        for tensor in pruned:
            prune.remove(plain, tensor)
        return plain
    weight = vars(module)["_parameters"].get("weight")
    if hasattr(weight, "__tensor_flatten__") and not getattr(weight, "act_quant_kwargs", None):
        plain = copy.deepcopy(module, {id(weight): nn.Parameter(weight.dequantize(), requires_grad=False)})
        vars(plain).pop("extra_repr", None)  # torchao's own, which would count as a user's code.
        if _multiplies_alike(module, plain):
            return plain
    elif not (hasattr(weight, "__tensor_flatten__") or type(module).__module__.startswith("torch.ao.")):
        return None
    raise MechtestError(
        f"{name} is quantized so that {place} rounds its activations too, or hides its weights. The rounding depends "
        "on the rest of the batch, so no patch would be exact. Quantize the weights alone, as with torchao's "
        "Int8WeightOnlyConfig."
    )


@torch.no_grad()
def _multiplies_alike(quantized: Any, plain: Any) -> bool:
    if not isinstance(plain, nn.Linear):
        return True
    given = torch.randn(2, plain.in_features, generator=torch.Generator().manual_seed(0)).to(plain.weight)
    expected: Tensor = quantized(given)
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    return bool((plain(given) - expected).abs().max() <= tolerance)


def _recounted(net: Any) -> bool:
    """If blocks were deleted, number the others anew, and make the config count those. Says whether they were."""
    config, block_names = net.config.get_text_config(), getattr(net, "_no_split_modules", None) or ()
    stacks = [module for module in net.modules() if isinstance(module, nn.ModuleList) and len(module)]
    stacks = [stack for stack in stacks if type(stack[0]).__name__ in block_names]
    if len(stacks) != 1:
        return False
    numbered = [
        (vars(module), key, place)
        for place, block in enumerate(stacks[0])
        for module in block.modules()
        for key in ("layer_idx", "layer_id")
        if vars(module).get(key) not in (None, place)
    ]
    count = len(stacks[0])
    if count > config.num_hidden_layers or (count == config.num_hidden_layers and not numbered):
        return False
    for settings, key, place in numbered:
        settings[key] = place
    config.num_hidden_layers = count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]
    return True
