"""Weights in one layout for every architecture.

The gain of the norm that a matrix reads from is folded into it, and so is that of a norm after it. What reads from a
norm that centres is centred. So a matrix acts on the residual divided by its scale, and biases are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mechtest.core import MechtestError
from mechtest.model.model import Model
from mechtest.runtime.caching.identity import IN_USE
from mechtest.runtime.engine.engine import Engine
from mechtest.runtime.engine.norms import Norm, norm_before
from mechtest.sites import Site, Subspace
from mechtest.stats import Array


@dataclass(frozen=True, eq=False)
class HeadWeights:
    """`query`, `key` and `value` are [width, head width], and `output` is [head width, width].

    The OV circuit is `value @ output`, and the QK circuit `query @ key.T`, before any rotation by position.
    """

    query: Array
    key: Array
    value: Array
    output: Array


@dataclass(frozen=True, eq=False)
class NeuronWeights:
    """Each is [width], or [neuron, width] for a whole MLP. `gate` is None unless the MLP is gated."""

    input: Array
    gate: Array | None
    output: Array


@torch.no_grad()
def weights(model: Model, site: str) -> Any:
    """The weights of a head, of a neuron, of a whole MLP ("L3.mlp_out"), or of "embed" or "unembed".

    A head gives `query`, `key`, `value` and `output`, and neurons give `input`, `gate` and `output`. The embedding and
    the unembedding are arrays [vocabulary, width]. The arrays are copies, and an edited model has its base's weights.

        head, embed, unembed = (weights(model, site) for site in ("L5H5", "embed", "unembed"))
        eigenvalues = np.linalg.eigvals(head.output @ unembed.T @ embed @ head.value)
    """
    engine = model.core.engine
    if site == "embed":
        embed = engine.net.get_input_embeddings()
        return _array(embed(torch.arange(len(embed.weight), device=engine.device)[None])[0])
    if site == "unembed":
        return _array(_unembedding(engine, slice(None)))
    chosen = engine.shape.site(site)
    if isinstance(chosen, Subspace) or not (
        chosen.component in ("post", "mlp_out") or (chosen.component == "z" and chosen.unit is not None)
    ):
        raise MechtestError(
            f"{chosen} has no weights. Name a head, a neuron, an MLP (L3.mlp_out), 'embed' or 'unembed'."
        )
    engine.hooks.require((chosen.layer, "z" if chosen.component == "z" else "post"))
    try:
        with IN_USE:
            return (_head if chosen.component == "z" else _neurons)(engine, chosen)
    except (AttributeError, IndexError, RuntimeError, NotImplementedError, ValueError) as error:
        raise MechtestError(
            f"The weights of {chosen} do not have the usual layout on this architecture: {error}"
        ) from error


@torch.no_grad()
def logit_weights(model: Model, tokens: Array) -> Array:
    """[layer, neuron, row]: each neuron's output weights along logit `tokens[row, 0]` less logit `tokens[row, 1]`."""
    engine = model.core.engine
    directions = -_unembedding(engine, torch.as_tensor(tokens)).diff(dim=1)[:, 0]
    by_layer = [block.mlp.W_out.to(directions) @ directions.T for block in engine.blocks]
    return _array(torch.nn.utils.rnn.pad_sequence(by_layer, batch_first=True)).astype(float)


def _array(tensor: Tensor) -> Array:
    return tensor.float().cpu().numpy().copy()


def _unembedding(engine: Engine, rows: Tensor | slice) -> Tensor:
    engine.shape.require_additive("The unembedding as a matrix on the residual")
    norm = Norm.of(engine.bridge.ln_final, engine.unembed.weight)
    return norm.centred(engine.unembed.weight[rows].float() * norm.gain) * engine.logit_scale


def _gain(owner: Any, name: str, like: Tensor) -> Tensor | float:
    return Norm.of(getattr(owner, name), like).gain if getattr(owner, name, None) is not None else 1.0


def _reader(engine: Engine, layer: int, part: str) -> Callable[[Tensor], Tensor]:
    """What folds the norm before a part into a matrix [..., width]."""
    norm = norm_before(engine, layer, part)
    return lambda matrix: norm.centred(matrix.float() * norm.gain) if norm else matrix


def _head(engine: Engine, site: Site) -> HeadWeights:
    assert site.unit is not None
    block, folded = engine.blocks[site.layer], _reader(engine, site.layer, "attn")
    group = site.unit * len(block.attn.W_K) // engine.shape.heads
    query, key, value = (
        folded(matrix[index].T).T
        for matrix, index in ((block.attn.W_Q, site.unit), (block.attn.W_K, group), (block.attn.W_V, group))
    )
    output, size = block.attn.W_O[site.unit], engine.shape.head_width

    def normed(matrix: Tensor, name: str, index: int) -> Tensor:
        if (norm := getattr(block.attn, name, None)) is None:
            return matrix
        gain = _gain(block.attn, name, norm.weight.flatten())
        return matrix * gain.reshape(-1, size)[index % (len(gain) // size)]  # type: ignore[union-attr,arg-type]

    query, key = normed(query, "q_norm", site.unit), normed(key, "k_norm", group)
    parts = query, key, value, output * _gain(block, "ln1_post", output)
    return HeadWeights(*map(_array, parts))


def _neurons(engine: Engine, site: Site) -> NeuronWeights:
    block, folded = engine.blocks[site.layer], _reader(engine, site.layer, "mlp")
    rows, gate = slice(None) if site.unit is None else site.unit, getattr(block.mlp, "W_gate", None)
    output = block.mlp.W_out[rows] * _gain(block, "ln2_post", block.mlp.W_out)
    return NeuronWeights(
        _array(folded(block.mlp.W_in.T[rows])), None if gate is None else _array(folded(gate.T[rows])), _array(output)
    )
