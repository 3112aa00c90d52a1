"""What the loader and the engine ask of a kind of model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mechtest.runtime.tokens.encoding import Tokens


class Kind(Protocol):
    #: What `model.kind` says.
    name: str
    #: These two go to the model's `Shape`. They say which shortcuts and which methods are exact.
    both_ways: bool
    post_norm: bool
    #: Whether a rerun can read the keys and values of earlier tokens. If not, it computes whole rows.
    keeps_keys: bool
    #: How prompts become tokens, and where an answer is read.
    tokens: type[Tokens]
    #: The bridge's hook for each site that is not where `engine/hooks.py` has it.
    hook_names: Mapping[str, str]

    def describes(self, config: Any) -> bool: ...

    def parameters(self, config: Any) -> int:
        """Counted before the weights are fetched."""

    def read(self, name: str, folder: Path, config: Any, device: str, dtype: torch.dtype, seed: int | None) -> Any:
        """The network in a folder. With a seed, its weights are drawn afresh."""

    def copy(self, net: Any, device: str, dtype: torch.dtype, plain: Mapping[int, Any]) -> Any:
        """With `plain` in the place of some modules, by their ids."""

    def bridge(self, name: str, net: Any, tokenizer: Any) -> Any: ...

    def added_hooks(self, bridge: Any) -> dict[str, nn.Module]: ...

    def head(self, bridge: Any, net: Any) -> Callable[[Tensor], Tensor]:
        """What is done to the last residual before it is unembedded."""

    def inputs(self, net: Any, tokenizer: Any, tokens: Tensor) -> dict[str, Tensor]:
        """What the network takes beside its token ids."""
