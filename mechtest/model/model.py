"""The model that a claim receives."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from mechtest.core import MechtestError, Name, Origin, recording
from mechtest.model import looking, output, reading
from mechtest.prompts import Pairs, Texts
from mechtest.prompts.records import is_ids
from mechtest.runtime.caching.identity import IN_USE, Fingerprint
from mechtest.runtime.engine.edits import Standing
from mechtest.runtime.engine.memory import free_memory
from mechtest.runtime.experiments import Experiment
from mechtest.runtime.loading import loader
from mechtest.runtime.loading.core import Core
from mechtest.runtime.loading.registry import Spec
from mechtest.runtime.tokens.encoding import Tokens
from mechtest.runtime.tokens.examples import Example
from mechtest.sites import Direction, links, spend_if_selected_on
from mechtest.sites.addresses import Site, addresses
from mechtest.sites.positions import At, positions
from mechtest.stats import Array, ByRecord, PerRecord, Units


class _Weights:
    """A model's hold on its weights, which the models edited from it share."""

    def __init__(self, spec: Spec, options: loader.Options) -> None:
        self.options, self.released = options, False
        #: Of a model in memory that is followed as it changes, what it was when last copied.
        self.copied = spec.held and Fingerprint.of(spec.held[0])
        self.core: Core | None = loader.load(spec, options)
        self.spec, self.setup, self.shape = self.core.spec, self.core.setup, self.core.engine.shape
        self.kind, self.first_weights = self.core.engine.kind.name, self.setup["weights"]


class Model:
    """A loaded language model. Get one from the `model` fixture, from `load_model` or from `intervene`."""

    def __init__(self, spec: Spec, options: loader.Options) -> None:
        self.loaded = _Weights(spec, options)
        self.spec, self.shape = self.loaded.spec, self.loaded.shape
        self.edits: tuple[Standing, ...] = ()
        #: How the names of its estimates end.
        self.edit_name = Name()
        #: The directions that have been projected out.
        self.removed: tuple[Direction, ...] = ()
        self.name: str = spec.name
        self.family: str = str(self.spec.family)
        #: "causal" or "masked".
        self.kind: str = self.loaded.kind
        self.n_layers: int = self.shape.layers
        self.n_heads: int = self.shape.heads

    @property
    def setup(self) -> dict[str, str]:
        return self.loaded.setup

    @property
    def core(self) -> Core:
        """A model in memory is copied again whenever it has changed."""
        if self.spec.held:
            with IN_USE:
                if self.loaded.copied and (now := Fingerprint.of(self.spec.held[0])) != self.loaded.copied:
                    self.loaded.core, self.loaded.copied = None, now
                    free_memory()
            seen, setup = recording.current().held, self._last_core.setup
            # A claim may measure several states under one name, as before and after a step.
            earlier = seen[self.name][2]["weights"].split(", ") if self.name in seen and recording.active else []
            weights = ", ".join(dict.fromkeys([*earlier, setup["weights"]]))
            seen[self.name] = self.family, self.spec.parameters, setup | {"weights": weights}
        return self._last_core

    @property
    def _last_core(self) -> Core:
        held = self.loaded
        if held.released:
            raise MechtestError(
                f"{self.name} is no longer in memory: one model is loaded at a time. Keep arrays instead of the "
                "model, or write a claim with across=."
            )
        with IN_USE:
            if held.core is None:
                held.core = loader.load(self.spec, held.options)
                held.setup = held.core.setup
            return held.core

    @property
    def encoding(self) -> Tokens:
        return self._last_core.tokens

    @property
    def origin(self) -> Origin:
        return Origin(self.family, self.spec.parameters, self.name)

    @property
    def sizes(self) -> dict[str, object]:
        """Two models have the same addresses if these agree."""
        sizes = {name: getattr(self.shape, name) for name in ("layers", "heads", "width")}
        return sizes | {"head width": self.shape.head_width, "neurons": self.shape.widths or self.shape.neurons}

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.encoding.tokenizer.get_vocab()

    @property
    def device(self) -> torch.device:
        """Where its embeddings are. Under `split`, later layers are on other GPUs."""
        return self.core.engine.device

    @property
    def bridge(self) -> Any:
        """TransformerLens's TransformerBridge. Measurements respect hooks and edits made through it."""
        if self.edits:
            raise MechtestError(
                "An edited model has no bridge of its own: its edits act only in measurements. Use the bridge of the "
                "model that it was made from."
            )
        self.core.identity.lent = self.core.identity.tokenizer_lent = True
        return self.core.engine.bridge

    @property
    def net(self) -> Any:
        """The torch module: your own if the model was built or is in memory, and else the one that the bridge wraps."""
        return self.spec.held[0] if self.spec.held and not self.edits else self.bridge.original_model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None. Measurements respect changes to it, which last until the claim ends."""
        self.core.identity.tokenizer_lent = True
        return self.core.tokens.tokenizer if self.core.tokens.vocabulary.has_text else None

    def activations(self, prompts: Pairs | Texts, site: str | Sequence[str], *, at: At = "last") -> Any:
        """A site's activations, averaged over `at` if that is several positions.

        For texts they are [text, width], and for pairs [pair, 2, width], clean before corrupt. With at="each" or
        "words" there is one array for each record, with an axis of positions before the width. A list of sites gives a
        list, from one pass.
        """
        given = site if isinstance(site, list | tuple) else [site]
        spend_if_selected_on(self.name, [address for address in given if isinstance(address, Direction)], prompts)
        activations = self.read_activations(prompts, site, at)
        recording.current().activations |= links(prompts)
        return activations

    def read_activations(self, prompts: Pairs | Texts, site: str | Sequence[str], at: At) -> Any:
        experiment, several = experiment_on(self, prompts), isinstance(site, list | tuple)
        sites = [self.shape.site(address) for address in (site if several else [site])]
        experiment.try_dictionaries(sites)
        if experiment.examples[0].is_by_position(at):
            activations: list[Any] = [
                PerRecord(rows, experiment.units) for rows in reading.by_position(experiment, sites, positions(at))
            ]
        else:
            activations = [
                ByRecord.of(activation, experiment.units)
                for activation in reading.activations(experiment, sites, positions(at))
            ]
        return activations if several else activations[0]

    def final_norm(self, residuals: ArrayLike, *, scaled_as: ArrayLike | None = None) -> Array:
        """Residuals [..., width] through the final norm. With `scaled_as`, its scale is frozen at that of those.

        A masked model's last block ends in its norm, so this changes nothing there, and `unembed` is its whole head.
        """
        return output.final_norm(self.core, residuals, scaled_as)

    def unembed(self, normed: ArrayLike) -> Array:
        """The logits [..., vocabulary] of vectors [..., width] that have passed the final norm."""
        return output.unembed(self.core, normed)

    def attention(self, text: str, *, bos: bool | None = None) -> Array:
        """[layer, head, query, key]: every attention pattern on one prompt."""
        experiment = experiment_on(self, _Prompts([text], bos=bos))
        length = len(experiment.examples[0].clean)
        return experiment.fold_patterns(_stacked)[0].reshape(self.n_layers, -1, length, length).astype(np.float32)

    def generate(
        self, prompts: Sequence[str] | Texts, *, max_new_tokens: int = 16, bos: bool | None = None
    ) -> list[str]:
        """The greedy continuation of each prompt, taken as written."""
        if isinstance(prompts, str) or not prompts or max_new_tokens < 1:
            raise MechtestError("generate takes a list of one or more prompts, and max_new_tokens of 1 or more.")
        texts = _Prompts(prompts, bos=prompts.bos if isinstance(prompts, Texts) and bos is None else bos)
        experiment = experiment_on(self, texts, room=max_new_tokens)
        replies = zip(experiment.examples, experiment.generate(max_new_tokens, one_line=False), strict=True)
        return [experiment.tokens.reply(example.clean, ids) for example, ids in replies]

    def tokens(self, text: str | Texts) -> list[str]:
        """The tokens that are fed for a text, or for `Texts` of one."""
        experiment = one_prompt(self, text)
        return looking.TokenList(experiment.tokens.show(experiment.examples[0].clean))

    def top_tokens(self, text: str | Texts, k: int = 10) -> Any:
        """A pandas DataFrame of the likeliest next tokens, or those for a mask: `token` and `probability`."""
        return looking.top_tokens(one_prompt(self, text, asked=True, kind=_Prompts), k)

    def with_edits(self, edits: Sequence[Standing], words: str = "", sites: Sequence[Site] = ()) -> Model:
        for edit in edits:
            self.core.engine.hooks.require(edit.site.point)
            if edit.site.component == "pattern":
                self.core.engine.hooks.require((edit.site.layer, "pattern edit"))
        edited = copy.copy(self)
        edited.edits, edited.edit_name = (*self.edits, *edits), self.edit_name.edited(words, addresses(sites))
        return edited

    def pinned(self) -> Model:
        """Of a model in memory, one that stays with the present copy of its weights."""
        if not self.spec.held:
            return self
        pinned = copy.copy(self)
        pinned.loaded = copy.copy(self.loaded)
        pinned.loaded.copied = None
        return pinned

    def changes(self) -> object:
        return self.loaded.core.identity.changes() if self.loaded.core else None

    def restore(self) -> None:
        """Undo what a claim left behind. Hooks are removed; any other change costs a reload at next use."""
        if self.loaded.core is not None:
            self.loaded.core.identity.remove_hooks()
            if self.changes() is not None:
                self.loaded.core = None
                free_memory()

    def release(self) -> None:
        self.loaded.core, self.loaded.released = None, True
        free_memory()

    def __repr__(self) -> str:
        return f"<{self.name}: {self.n_layers} layers of {self.n_heads} heads{self.edit_name}>"


class _Prompts(Texts):
    """Texts that are only continued or read, and of which mechtest itself makes no estimate."""

    noun = "Prompt"

    @cached_property
    def units(self) -> Units:
        return Units.bare(len(self))


class _Shown(_Prompts):
    """Texts that are only split into tokens or drawn. They give no evidence, so a confirmation may use them again."""

    def spend(self) -> None:
        pass


def experiment_on(model: Model, prompts: Pairs | Texts, **options: Any) -> Experiment:
    if not isinstance(model, Model):
        raise MechtestError(f"Expected a Model first; got {type(model).__name__}. Get one from `load_model`.")
    if not isinstance(prompts, Pairs | Texts):
        raise MechtestError(
            f"Expected Pairs or Texts; got {type(prompts).__name__}. Wrap records as Pairs(records), or strings as "
            "Texts(strings)."
        )
    return Experiment(model.core, model.edits, model.edit_name, prompts, **options)


def one_prompt(model: Model, text: Any, *, asked: bool = False, kind: type[_Prompts] = _Shown) -> Experiment:
    plain = isinstance(text, str) or (is_ids(text) and not any(isinstance(token, str) for token in text))
    if not (plain or (isinstance(text, Texts) and len(text) == 1)):
        raise MechtestError(f"Expected one text, or Texts of one, as in texts[:1]; got {text!r:.60}.")
    return experiment_on(model, kind([text]) if plain else kind(text, bos=text.bos), asked=asked)


def _stacked(_: Example, layers: list[Array] | None, heads: Array) -> list[Array]:
    return [*(layers or []), heads.copy()]
