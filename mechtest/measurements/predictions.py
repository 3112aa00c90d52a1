"""What a model predicts along a text: its loss, its distance from another model, or any function of its logits.

A text counts once, with its mean over positions. The logits are made a block of positions at a time, so a long text
never holds them all. A masked model predicts each position in a run of its own, with its mask there.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechtest.core import Estimate, MechtestError, Name
from mechtest.measurements.metrics import per_row
from mechtest.model.model import Model, experiment_on
from mechtest.prompts import Pairs, Texts
from mechtest.runtime.experiments import Experiment, Run
from mechtest.sites import At, Site, describe, spend_if_selected_on
from mechtest.stats import Array, mean


def loss(model: Model, prompts: Texts | Pairs, *, at: At = "all") -> Estimate:
    """The mean over texts of each one's mean next-token loss, in nats.

    `at` names the tokens that are predicted: "last" is the loss on each text's last token, given those before it.
    Nothing predicts a text's first token, so it never counts. Of pairs, the clean prompts are taken. It gives an
    `Estimate` with the prompt as the unit.

    On a masked model it is the negative pseudo-log-likelihood: each token is masked in turn, given all the others.

        assert loss(intervene(model, {"L3H5": 0}), texts) - loss(model, texts) > 0.01
    """
    experiment = _experiment(model, prompts, stem=False)
    values = along(experiment, partial(_predicting, token_losses), at, targets=True)
    return mean(values, name=experiment.conditions(at).measuring(experiment.tokens.loss_name), groups=experiment.units)


def kl_divergence(model: Model, other: Model, prompts: Texts | Pairs, *, at: At = "all") -> Estimate:
    """KL(model || other) between their next-token distributions after the positions `at`, in nats.

    `other` is usually an edited copy of `model`. Any two models that share a tokenizer will do, and if one has added
    tokens, it is over those that they share. It gives an `Estimate` with the prompt as the unit.
    """
    return _between(model, other, prompts, at, divergences, "KL divergence")


def top1_agreement(model: Model, other: Model, prompts: Texts | Pairs, *, at: At = "all") -> Estimate:
    """The share of the positions `at` after which two models' most likely next tokens are the same.

    It gives an `Estimate` with the prompt as the unit.
    """
    return _between(model, other, prompts, at, _agreements, "top-1 agreement")


def text_score(model: Model, texts: Texts, function: object, at: At) -> Estimate:
    if not callable(function):
        raise MechtestError(
            f"On Texts, metric= is a function of the logits [position, vocabulary]; got {function!r}. For the "
            "next-token loss, use `loss`."
        )
    experiment, checked = _experiment(model, texts), partial(per_row, function, "position")
    targets = takes_targets(function)
    values = along(experiment, partial(_predicting if targets else _reading, checked), at, targets=targets)
    name = getattr(function, "__name__", "score").replace("<lambda>", "score")
    return mean(values, name=experiment.conditions(at).measuring(name), groups=experiment.units)


def along(
    experiment: Experiment,
    reader: Callable[..., Tensor],
    at: At,
    *,
    targets: bool,
    sites: Sequence[Site] = (),
    beside: Any = None,
) -> Array:
    """[..., text]: `reader(at, run)`. With `targets`, it is given the tokens that are predicted."""
    if not experiment.shape.both_ways:
        return experiment.read(partial(reader, at), sites, output=True, beside=beside)
    copies = [
        experiment.tokens.each_masked(example, example.locate(at), hidden=targets) for example in experiment.examples
    ]
    for example in (example for example, masked in zip(experiment.examples, copies, strict=True) if not masked):
        raise MechtestError(f"{example.label} has only special tokens at {at!r}, which are never predicted.")
    every, counts = [copy for masked in copies for copy in masked], np.array(list(map(len, copies)))
    values = experiment.on(every).read(partial(reader, "last"), sites, output=True, beside=beside and beside.on(every))
    return np.add.reduceat(values, counts.cumsum() - counts, axis=-1) / counts


def _experiment(model: Model, texts: Texts | Pairs, *, stem: bool = True) -> Experiment:
    experiment = experiment_on(model, texts, whole_answers=True, stem=stem)
    spend_if_selected_on(experiment.model, [edit.site for edit in experiment.edits], texts)
    return experiment


def takes_targets(function: Callable[..., Tensor]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # torch's own functions have no signature.
        return False
    return sum(given.default is given.empty and given.kind is not given.VAR_KEYWORD for given in parameters) > 1


def _between(
    model: Model, other: Model, texts: Texts | Pairs, at: At, compare: Callable[..., Tensor], noun: str
) -> Estimate:
    experiment, beside = _experiment(model, texts), _experiment(other, texts)
    if model.kind != other.kind:
        raise MechtestError(
            f"{model.name} is {model.kind} and {other.name} is {other.kind}, so they predict other tokens."
        )
    _require_two_networks(model, other)
    shared = None if experiment.tokens is beside.tokens else _shared_tokens(experiment, beside)
    values = along(experiment, partial(_reading, partial(compare, shared=shared)), at, targets=False, beside=beside)
    first, second = (
        ("the model" if model.name == other.name else compared.name) + compared.edit_name for compared in (model, other)
    )
    sites = (*model.edit_name.sites, *other.edit_name.sites)
    name = Name(noun, sites, f"{noun} at {describe(at)}, between {first} and {second}")
    return mean(values, name=name, groups=experiment.units, limits=(0, 1) if compare is _agreements else None)


def _shared_tokens(first: Experiment, second: Experiment) -> int | None:
    """How many tokens two models share, if one has added some. Both must make the same tokens of every prompt."""
    fewer, more = sorted((experiment.tokens.tokenizer.get_vocab() for experiment in (first, second)), key=len)
    if not fewer.items() <= more.items():
        raise MechtestError(
            f"{first.model} and {second.model} have different tokenizers, so their predictions cannot be compared."
        )
    for one, other in zip(first.examples, second.examples, strict=True):
        if one.clean != other.clean:
            raise MechtestError(
                f"{one.label} has other tokens in {second.model} than in {first.model}, by a chat template, a BOS or "
                "an added token, so their positions do not match. Give both one template and one bos=, or compare "
                "each model's own `loss` or `score`."
            )
    return None if len(fewer) == len(more) else len(fewer)


def _require_two_networks(model: Model, other: Model) -> None:
    """A model in memory follows its network, so one that was loaded before a change in place has changed with it."""
    first, second = model.loaded, other.loaded
    if not (model.spec.held and other.spec.held) or first is second or first.options != second.options:
        return
    changed = any(each.first_weights != each.setup["weights"] for each in (first, second))
    if changed and first.setup["weights"] == second.setup["weights"]:
        raise MechtestError(
            f"{model.name} and {other.name} are one network, which was changed in place after the first was loaded. "
            "Load the base from `copy.deepcopy(net)`, before you tune it or merge an adapter into it."
        )


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def divergences(logits: Tensor, others: Tensor, shared: int | None = None) -> Tensor:
    # The sizes of a family may pad one vocabulary differently.
    size = min(logits.shape[-1], others.shape[-1], shared or logits.shape[-1])
    first, other = (given[..., :size].log_softmax(dim=-1) for given in (logits, others.to(logits)))
    return (first.exp() * (first - other)).sum(dim=-1)


def _agreements(logits: Tensor, others: Tensor, shared: int | None) -> Tensor:
    """An added token that comes first is one on which the two disagree."""
    top = logits.argmax(dim=-1)
    return ((top == others.to(logits).argmax(dim=-1)) & (top < (shared or logits.shape[-1]))).float()


def _predicting(function: Callable[[Tensor, Tensor], Tensor], at: At, run: Run) -> Tensor:
    return predicting(function, at, run, run.output)


def predicting(function: Callable[[Tensor, Tensor], Tensor], at: At, run: Run, residual: Tensor) -> Tensor:
    """[text]: the mean over the tokens `at` of `function(the logits before each, that token)`."""
    if run.shape.both_ways:
        hidden, before = torch.tensor([example.answers[0] for example in run.examples]), run.last(residual)[:, 0]
        pieces = ((run.logits(before[block]), hidden[block]) for block in run.in_blocks(len(hidden)))
        return torch.cat([function(logits, expected.to(logits.device)) for logits, expected in pieces])
    where = run.where(at)[:, 1:]
    for example in (example for example, row in zip(run.examples, where, strict=True) if not row.any()):
        raise MechtestError(
            f"{example.label} has only its first token at {at!r}, which nothing predicts. Lengthen it, or set bos."
        )
    before, targets = residual[:, :-1][where], run.tokens[:, 1:][where]
    blocks = ((run.logits(before[block]), targets[block]) for block in run.in_blocks(len(targets)))
    return _means(where, [function(logits, expected.to(logits.device)) for logits, expected in blocks])


def _reading(function: Callable[..., Tensor], at: At, *runs: Run) -> Tensor:
    return reading(function, at, *((run, run.output) for run in runs))


def reading(function: Callable[..., Tensor], at: At, *residuals: tuple[Run, Tensor]) -> Tensor:
    """[text]: the mean over the positions `at` of a function of each residual's logits there."""
    where = residuals[0][0].where(at)
    chosen = [(run, residual[where]) for run, residual in residuals]
    blocks = residuals[0][0].in_blocks(int(where.sum()))
    return _means(where, [function(*(run.logits(rows[block]) for run, rows in chosen)) for block in blocks])


def _means(where: Tensor, blocks: list[Tensor]) -> Tensor:
    sums = torch.zeros(len(where), dtype=torch.float64).index_add(
        0, where.nonzero()[:, 0], torch.cat(blocks).cpu().double()
    )
    return sums / where.sum(dim=1)
