"""Models that were quantized, pruned, adapted or cut, against their own forward passes."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn.utils import prune

import tiny
from mechtest import (
    MechtestError,
    Texts,
    ablate,
    attribute,
    beats_random,
    kl_divergence,
    load_model,
    logit_diff,
    patch,
    patch_sweep,
    top1_agreement,
    weights,
)  # fmt: skip

TORCHAO = Path(sys.prefix, "torchao")
TEXTS = Texts([" Mary and John arrived at the store", " Tom gave a book to", " Anna met Paul at the park"])


@pytest.fixture
def held(folder_of):
    def read(architecture="llama", **options):
        folder = folder_of(architecture, **options)
        net = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return net, transformers.AutoTokenizer.from_pretrained(folder)

    return read


def own_gaps(net, tokenizer, pairs):
    with torch.no_grad():
        logits = [
            net.eval()(torch.tensor([tokenizer.encode(pair.clean)]), use_cache=False).logits[0, -1] for pair in pairs
        ]
    ids = [tokenizer.encode(pair.answer + pair.foil) for pair in pairs]
    return np.array([float(row[answer] - row[foil]) for row, (answer, foil) in zip(logits, ids, strict=True)])


def measured_as_its_own_pass(net, tokenizer):
    pairs = tiny.pairs()
    before, model = own_gaps(net, tokenizer, pairs), load_model(net, tokenizer=tokenizer)
    assert model.core.identity.as_checked, "it would lose the engine's shortcuts"
    np.testing.assert_allclose(logit_diff(model, pairs).samples, before, atol=1e-4)
    assert np.isfinite(patch_sweep(model, pairs, "heads", normalize=False).values).all()
    assert len(model.generate([" Tom gave a"], max_new_tokens=2)) == 1
    np.testing.assert_array_equal(own_gaps(net, tokenizer, pairs), before)
    return model


def pruned(net):
    for module in net.modules():
        if hasattr(module, "nf") or isinstance(module, torch.nn.Linear):
            prune.l1_unstructured(module, "weight", 0.3)


def adapted(net):
    torch.manual_seed(0)
    net.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=net.config.model_type == "gpt2"))


def without_a_layer(net):
    del (getattr(net.base_model, "layers", None) or net.base_model.h)[1]


def counted_anew(net):
    without_a_layer(net)
    net.config.num_hidden_layers -= 1


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("change", [pruned, adapted, without_a_layer, counted_anew])
def test_a_changed_model_gives_the_numbers_of_its_own_forward_pass(held, architecture, change):
    net, tokenizer = held(architecture)
    before = own_gaps(net, tokenizer, tiny.pairs())
    change(net)
    assert np.abs(own_gaps(net, tokenizer, tiny.pairs()) - before).max() > 0.01
    measured_as_its_own_pass(net, tokenizer)


def test_an_added_adapter_is_followed_when_it_is_switched_off(held):
    net, tokenizer = held()
    plain = own_gaps(net, tokenizer, tiny.pairs())
    adapted(net)
    model = load_model(net, tokenizer=tokenizer)
    net.disable_adapters()
    np.testing.assert_allclose(logit_diff(model, tiny.pairs()).samples, plain, atol=1e-4)


def test_mlps_of_unequal_widths_have_their_own_neurons(held):
    (net, tokenizer), pairs = held(), tiny.pairs()
    mlp, wide = net.model.layers[0].mlp, copy.deepcopy(net)
    wide.model.layers[0].mlp.down_proj.weight.data[:, 10:] = 0
    mlp.down_proj.weight.data, mlp.down_proj.in_features = mlp.down_proj.weight.data[:, :10].clone(), 10
    for into in (mlp.up_proj, mlp.gate_proj):
        into.weight.data, into.out_features = into.weight.data[:10].clone(), 10
    model, padded = measured_as_its_own_pass(net, tokenizer), load_model(wide, tokenizer=tokenizer)
    for measure in (
        lambda it: patch(it, pairs, ["L0N3", "L0N9", "L1N20"], at="all", normalize=False).value,
        lambda it: ablate(it, pairs, ["L0N1", "L0N2"], ablation="zero", normalize=False).value,
        lambda it: ablate(it, pairs, "L0.neurons", normalize=False).value,
        lambda it: attribute(it, pairs, "neurons").values[:, :10],
        lambda it: attribute(it, pairs, "neurons", weights_only=True).values[:, :10],
        lambda it: patch_sweep(it, pairs[:1], "neurons", screen=3).approximate[:, :10],
        lambda it: weights(it, "L0N9").output,
    ):
        np.testing.assert_allclose(measure(model), measure(padded), atol=1e-4)
    assert np.isnan(attribute(model, pairs, "neurons").values[0, 10:]).all()
    assert model.activations(TEXTS, "L0.neurons").shape == (3, 10)
    assert beats_random(model, pairs[:1], "L0N1").n == 9
    with pytest.raises(MechtestError, match="that layer has neurons 0 to 9"):
        patch(model, pairs, "L0N10")


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantization_is_refused_with_the_way_round_it(held):
    net, tokenizer = held()
    with pytest.raises(MechtestError, match=r"rounds its activations.*Int8WeightOnlyConfig"):
        load_model(torch.ao.quantization.quantize_dynamic(net, {torch.nn.Linear}), tokenizer=tokenizer)


QUANTIZING = """
import sys, pytest, transformers
from torchao import quantization as q
from test_compressed import *
def read(**options): return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
for config in (q.Int8WeightOnlyConfig(), q.IntxWeightOnlyConfig(torch.int4), q.Float8WeightOnlyConfig()):
    q.quantize_(net := read(), config)
    assert np.abs(own_gaps(net, tokenizer, tiny.pairs()) - own_gaps(read(), tokenizer, tiny.pairs())).max() > 1e-3
    measured_as_its_own_pass(net, tokenizer)
q.quantize_(net := read(), q.Int8DynamicActivationInt8WeightConfig())
with pytest.raises(MechtestError, match='rounds its activations'):
    load_model(net, tokenizer=tokenizer)
net = read(quantization_config=transformers.TorchAoConfig(q.Int8WeightOnlyConfig(version=2)))
for part in (net, tokenizer): part.save_pretrained(sys.argv[2])
found = logit_diff(load_model(sys.argv[2]), tiny.pairs()).samples
np.testing.assert_allclose(found, own_gaps(net, tokenizer, tiny.pairs()), atol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.skipif(not TORCHAO.is_dir(), reason="needs torchao, which `make .venv/installed` puts aside")
def test_torchaos_weight_only_quantization_is_measured_in_memory_and_from_a_folder(folder_of, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, (TORCHAO, *Path(__file__).parents[:2]))))
    subprocess.run([sys.executable, "-c", QUANTIZING, folder_of(), tmp_path], check=True)


def test_a_tuned_model_with_an_added_token_is_compared_over_the_shared_ones(held):
    (net, tokenizer), (tuned, more) = held(), held(seed=1)
    more.add_special_tokens({"pad_token": "<pad>"})
    tuned.resize_token_embeddings(len(more), mean_resizing=False)
    base, other = load_model(net, tokenizer=tokenizer), load_model(tuned, tokenizer=more)
    with torch.no_grad():
        ids = [torch.tensor([tokenizer.encode(text.text)]) for text in TEXTS]
        first, second = ([it(row).logits[0] for row in ids] for it in (net, tuned))
    shared = [(a.log_softmax(-1), b[:, :-1].log_softmax(-1)) for a, b in zip(first, second, strict=True)]
    expected = [(a.exp() * (a - b)).sum(-1).mean() for a, b in shared]
    np.testing.assert_allclose(kl_divergence(base, other, TEXTS).samples, expected, atol=1e-4)
    agreeing = [(a.argmax(-1) == b.argmax(-1)).float().mean() for a, b in zip(first, second, strict=True)]
    np.testing.assert_allclose(top1_agreement(other, base, TEXTS).samples, agreeing)
    with pytest.raises(MechtestError, match="has other tokens"):
        kl_divergence(base, other, Texts([" Tom <pad> gave"]))


def test_two_chat_templates_are_never_taken_for_one(held):
    (net, tokenizer), (same, other) = held(chat=True), held(chat=True)
    other.chat_template = other.chat_template.replace("assistant:", "assistant :")
    with pytest.raises(MechtestError, match=r"has other tokens.*one template"):
        kl_divergence(load_model(net, tokenizer=tokenizer), load_model(same, tokenizer=other), TEXTS.in_chat())


def test_a_base_that_an_adapter_was_merged_into_in_place_is_refused(held):
    net, tokenizer = held()
    base, kept = load_model(net, tokenizer=tokenizer), load_model(copy.deepcopy(net), tokenizer=tokenizer)
    merged = peft.get_peft_model(net, peft.LoraConfig(r=2, init_lora_weights=False)).merge_and_unload()
    tuned = load_model(merged, tokenizer=tokenizer)
    with pytest.raises(MechtestError, match=r"one network.*copy\.deepcopy"):
        kl_divergence(base, tuned, TEXTS)
    assert kl_divergence(kept, tuned, TEXTS).value > 1e-3
