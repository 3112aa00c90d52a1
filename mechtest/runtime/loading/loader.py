"""Load with transformers, and wrap in TransformerLens's bridge."""

import copy
import json
import re
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from mechtest.core.collecting import paused
from mechtest.core.errors import MechtestError, OutOfMemory, check_choice
from mechtest.core.recording import digest
from mechtest.runtime.caching.identity import IN_USE, Identity, checksum, customised, name_of
from mechtest.runtime.caching.measurements import DiskCache, code_version
from mechtest.runtime.engine.engine import Engine
from mechtest.runtime.engine.kernels import find_kernels, full_precision
from mechtest.runtime.engine.memory import available_memory, free_memory, is_out_of_memory, reuse_freed_memory
from mechtest.runtime.kinds import config_in, context_of, kind_of
from mechtest.runtime.loading import adapters, exactness
from mechtest.runtime.loading.compressed import plain_copy
from mechtest.runtime.loading.core import Core
from mechtest.runtime.loading.exactness import check_engine, plain_run
from mechtest.runtime.loading.files import has_tokenizer, model_files, weights_hash
from mechtest.runtime.loading.registry import Spec, family_system, memory_for
from mechtest.runtime.tokens.encoding import Vocabulary

DTYPES = ("float32", "bfloat16", "float16")
LIBRARIES = ("mechtest", "torch", "transformers", "transformer-lens", "numpy", "scipy")


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    dtype: str = "float32"
    batch_mb: float | None = None
    seed: int = 0
    cache: DiskCache | None = None
    swaps: tuple[tuple[int, int], ...] = ()
    #: Where what the checks on load found is kept for a model from the hub, if there is no `cache`.
    checks: DiskCache | None = None


def load(spec: Spec, options: Options) -> Core:
    check_choice("dtype", options.dtype, DTYPES)
    try:
        # Loading draws random numbers, and only the first claim on a model would see that.
        with IN_USE, torch.random.fork_rng(devices=[]), torch.inference_mode(False), full_precision(), paused():
            return _load(spec, options)
    except MechtestError as error:
        refusal = type(error)(str(error))
    except Exception as error:  # transformers and the bridge fail on an unknown checkpoint in any number of ways.
        gave = f"loading and checking it gave {type(error).__name__}: {str(error)[:300]}"
        refusal = (
            OutOfMemory(f"Memory ran out for {spec.name}: {gave} Free some, or try --mech-dtype bfloat16.")
            if is_out_of_memory(error)
            else MechtestError(f"{spec.name} cannot be measured: {gave} See docs/models.md for the architectures.")
        )
    # A new error, because the traceback of the first holds the weights.
    free_memory()
    raise refusal


@cache
def versions() -> str:
    return ", ".join(f"{library} {version(library)}" for library in LIBRARIES)


def _from_files(spec: Spec, device: str, dtype: torch.dtype, seed: int) -> tuple[Any, Any, dict[str, str], Spec]:
    """The model, its tokenizer, what identifies its weights, and its base if it is an adapter."""
    adapter = adapters.adapter_of(spec)
    base = adapters.base_of(spec, adapter) if adapter else spec
    with model_files(base, lambda folder: _check_fit(base, folder, device, dtype)) as (folder, weights):
        tokenizer = _tokenizer(adapter if adapter and (adapter / "tokenizer.json").is_file() else folder)
        config = config_in(base.name, folder)
        plain = kind_of(base.name, config).read(
            base.name, folder, config, device, dtype, seed if spec.untrained else None
        )
    plain = plain_copy(base.name, plain, "auto", dtype) if getattr(config, "quantization_config", None) else plain
    if spec.untrained or not adapter:
        return plain, tokenizer, {"weights": f"untrained, seed {seed}" if spec.untrained else weights}, base
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    # The scale and the rank change the weights too. peft writes its lists in any order.
    scales = {key: value for key, value in settings.items() if re.search("^r$|alpha|rank|^use_|fan_in", key)}
    origin = {"weights": weights, "adapter": digest([weights_hash(adapter), scales], 32)}
    return adapters.merged(spec, adapters.adapted(spec, plain, adapter), dtype), tokenizer, origin, base


def _from_memory(spec: Spec, device: str, dtype: torch.dtype) -> tuple[Any, Any, dict[str, str], Spec]:
    """A copy, since the bridge rebuilds the modules that it is given. An adapter is merged after the cast."""
    assert spec.held
    net, tokenizer = spec.held
    copied = plain_copy(spec.name, net, device if device == "auto" else _device(device), dtype)
    plain = adapters.merged(spec, copied, dtype)
    return plain, tokenizer, {"weights": f"in memory:{checksum(plain.state_dict().values())[:32]}"}, spec


def _text_tower(whole: Any) -> Any:
    """Of a model that also reads images, the language model alone."""
    config, tower = whole.config.get_text_config(), getattr(whole.base_model, "language_model", None)
    if tower is None or config is whole.config:
        return whole
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    setattr(text, text.base_model_prefix, tower)
    text.lm_head, text.generation_config = whole.lm_head, whole.generation_config
    probe = torch.arange(1, 8, device=whole.device)[None]
    if not torch.allclose(text.eval()(probe).logits, whole(probe).logits, atol=1e-3):
        raise MechtestError("The text tower of this model does not give the whole model's logits.")
    return text


def _load(spec: Spec, options: Options) -> Core:
    dtype = getattr(torch, options.dtype)
    transformers.utils.logging.disable_progress_bar()
    reuse_freed_memory()
    if spec.held:
        plain, tokenizer, origin, base = _from_memory(spec, options.device, dtype)
    else:
        plain, tokenizer, origin, base = _from_files(spec, _device(options.device), dtype, options.seed)
    plain = _text_tower(plain.eval().requires_grad_(False))
    for first, second in options.swaps:
        _swap(plain, first, second)
    config, parameters = plain.config.get_text_config(), plain.num_parameters()
    kind, vocabulary = kind_of(spec.name, plain.config, plain), _vocabulary(plain, tokenizer)
    tokenizer = tokenizer or _printing_ids(vocabulary)
    context = context_of(plain) or tokenizer.model_max_length
    setup = origin | {"dtype": options.dtype, "device": plain.device.type, "versions": versions()}
    setup |= {} if kind.name == "causal" else {"kind": kind.name}
    setup |= {"tf32": "off"} if plain.device.type == "cuda" else {}
    name, own_code = name_of(plain, [setup, code_version()]), customised(plain)
    disk = options.cache if name else None
    checks = options.cache or (None if spec.folder or spec.planted or spec.held else options.checks)
    checked = checks.get(name) if checks and name else None
    # A copy computes what its original does, unless it was rebuilt or a user's own code can tell them apart.
    original = (
        spec.held and (own_code or hasattr(plain, "bridge")) and not options.swaps and spec.held[0].dtype == dtype
    )
    expected = exactness.own_logits(spec.held[0] if original else plain) if spec.held else None
    run = plain_run(plain, context) if checked is None else None
    bridge = kind.bridge(spec.name, plain, tokenizer)
    unprobed = [window for window in exactness.windows(config, context) if window > exactness.WIDEST_PROBED_WINDOW]
    engine = Engine(
        bridge.eval().requires_grad_(False),
        plain,
        spec.name,
        "" if spec.folder or spec.planted or spec.held else spec.hub_name,
        _budget(options.batch_mb, plain.device),
        min([context, *unprobed]),
        kind,
    )
    if expected is not None:
        exactness.check_held(spec, engine, expected, own_code)
    if run:
        check_engine(spec, engine, *run)
        if checks and name:
            checks.put(name, exactness.saved(engine))
    elif checked is not None:
        exactness.restore(engine, checked)
    exactness.warn_if_slow(spec, engine)
    # Only now, since the checks hold the engine against a plain pass over random tokens.
    engine.inputs = partial(kind.inputs, plain, tokenizer)
    known = replace(
        spec,
        family=(family := spec.family or base.family or config.model_type),
        system=family_system(family) if spec.system is None else spec.system,
        parameters=spec.parameters or parameters,
        instruct=tokenizer.chat_template is not None if spec.instruct is None else spec.instruct,
    )
    kernels = find_kernels(plain)
    identity = Identity(name, plain, bridge, tokenizer, shares_tokenizer=bool(spec.held))
    tokens = kind.tokens(known, tokenizer, context, vocabulary)
    return Core(known, setup, identity, engine, kernels, tokens, disk)


def _vocabulary(plain: Any, tokenizer: Any) -> Vocabulary:
    inputs, outputs = (len(table.weight) for table in (plain.get_input_embeddings(), plain.get_output_embeddings()))
    mask = getattr(plain.config if tokenizer is None else tokenizer, "mask_token_id", None)
    return Vocabulary(inputs, outputs, tokenizer is not None, mask)


def _printing_ids(vocabulary: Vocabulary) -> Any:
    """What stands in for the tokenizer of a model that has none."""
    numerals = {str(token): token for token in range(max(vocabulary.inputs, vocabulary.outputs))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numerals, unk_token="0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def _budget(batch_mb: float | None, device: torch.device) -> int:
    """By default 256 MB, or on a GPU a quarter of what is free once the weights are in."""
    if batch_mb is None and device.type == "cuda":
        return available_memory(str(device)) // 4
    return int((256 if batch_mb is None else batch_mb) * 2**20)


def _device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name == "split":
        return name
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):
        raise MechtestError(
            f"This machine has no device {name!r}. Use auto, cpu, cuda, cuda:N, or split for all GPUs."
        ) from None
    return name


def _check_fit(spec: Spec, folder: Path, device: str, dtype: torch.dtype) -> None:
    config = config_in(spec.name, folder)
    weights = kind_of(spec.name, config).parameters(config) * dtype.itemsize
    if (folder / "adapter_config.json").is_file():
        raise MechtestError(
            f"{spec.name} has a LoRA adapter beside its weights, which would be ignored. Merge it with peft's "
            "`merge_and_unload()` and save the result, or move the adapter's files to a folder of their own."
        )
    needed, available = memory_for(weights), available_memory(device)
    if needed > available:
        halve = "--mech-dtype bfloat16, which halves it; " if dtype == torch.float32 else ""
        raise MechtestError(
            f"{spec.name} needs about {needed / 2**30:.1f} GiB ({weights / 2**30:.1f} GiB of weights), but "
            f"{device} has {available / 2**30:.1f} GiB free. Try {halve}--mech-device split, which spreads it "
            "over all GPUs; or a larger machine."
        )


def _tokenizer(folder: Path) -> Any:
    # Without these, transformers builds an empty tokenizer and says nothing.
    if not has_tokenizer(folder):
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _swap(model: Any, first: int, second: int) -> None:
    count = model.config.get_text_config().num_hidden_layers
    blocks = next(
        module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == count
    )
    one = copy.deepcopy(blocks[first].state_dict())
    blocks[first].load_state_dict(blocks[second].state_dict())
    blocks[second].load_state_dict(one)
