"""Each kind of model answers `protocol.Kind` in a file of its own. Any other model is refused."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from mechtest.core import MechtestError
from mechtest.runtime.kinds.causal import Causal
from mechtest.runtime.kinds.masked import Masked
from mechtest.runtime.kinds.protocol import Kind
from mechtest.runtime.kinds.toy import Toy, ToyConfig

#: The first that describes a config is taken.
KINDS: tuple[Kind, ...] = (Toy(), Masked(), Causal())
_CLASSIFIERS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice", "ForNextSentencePrediction")


def config_in(name: str, folder: Path) -> Any:
    try:
        is_toy = ToyConfig.get_config_dict(folder)[0].get("model_type") == ToyConfig.model_type
        return (ToyConfig if is_toy else transformers.AutoConfig).from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise MechtestError(
            f"The config of {name} is not one that transformers runs without remote code: {error}"
        ) from error


def kind_of(name: str, config: Any, net: Any = None) -> Kind:
    """`net` is the model itself, if it is in memory."""
    architecture = type(net).__name__ if net is not None else next(iter(config.architectures or ()), "")
    kind = next((kind for kind in KINDS if kind.describes(config)), None)
    if kind is None:
        sees = any(hasattr(config, key) for key in ("num_channels", "image_size", "vision_config"))
        cause = (
            "an encoder-decoder" if config.is_encoder_decoder else "a vision model" if sees else "not a language model"
        )
    elif architecture.endswith(_CLASSIFIERS):
        cause = "a classifier"
    elif architecture == MODEL_MAPPING_NAMES.get(config.model_type) and (net is not None or kind.post_norm):
        cause = "a bare network with no head that predicts tokens"
    elif (method := config.to_dict().get("quantization_config")) and method.get("quant_method") != "torchao":
        raise MechtestError(
            f"{name} is quantized in a way whose weights cannot be read or patched exactly. Use the checkpoint that it "
            "was made from, with --mech-dtype bfloat16 if memory is short, or torchao's weight-only quantization."
        )
    else:
        return kind
    raise MechtestError(
        f"{name} is {cause} ({architecture or config.model_type}). mechtest measures causal and masked language "
        "models, such as GPT-2 and BERT. Any other can be a column through `build =` in pyproject.toml."
    )


def context_of(net: Any) -> int:
    """How many tokens it takes, or 0 if its config does not say. RoBERTa's first positions are never used."""
    table = getattr(getattr(net.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    positions = getattr(net.config.get_text_config(), "max_position_embeddings", None) or 0
    return positions if padding is None else positions - padding - 1
