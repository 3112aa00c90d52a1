"""Induction heads, by role: each model's own are found on one half of the pairs and tested on the other."""

from dataclasses import replace

from mechtest import Pairs, ablate, attention_sweep, claim
from mechtest.hypotheses.protocol import TWIN, rivals
from mechtest.hypotheses.sources import INDUCTION_HEADS

MODELS = "The paper's own models are not public, so it cannot be tested in its scope."
PROMPTS = (
    "The prompts were chosen after results on others had been seen; the thresholds were not. On those others, two "
    "models have other top heads."
)


def induction_scores(model, pairs):
    return attention_sweep(model, pairs, "induction", at="repeat")


@claim(
    "An induction head exists",
    source=INDUCTION_HEADS,
    threshold_from="ours",
    control=TWIN,
    amendments=PROMPTS,
    caveat=MODELS,
)
def test_an_induction_head_exists(model, induction):
    discover, confirm = induction.split()
    (head,) = induction_scores(model, discover).top(1)
    assert induction_scores(model, confirm)[head] > 0.5


@claim(
    "A previous-token head exists below the induction head",
    source=INDUCTION_HEADS,
    threshold_from="ours",
    control=TWIN,
    amendments=PROMPTS,
    caveat=MODELS,
)
def test_a_previous_token_head_exists_below_it(model, induction):
    discover, confirm = induction.split()
    head = next(head for head in induction_scores(model, discover).above(0) if head.layer > 0)
    (earlier,) = attention_sweep(model, discover, "previous", at="all").top(1, layers=range(head.layer))
    assert attention_sweep(model, confirm, "previous", at="all")[earlier] > 0.5


@claim(
    "Knocking out the induction heads destroys most of copying",
    source=INDUCTION_HEADS,
    headline=True,
    threshold_from="ours",
    control=TWIN,
    must_fail={"heads": ["others of the same layers"]},
    alternatives={"ablation": ["zero", "resample"], "metric": ["prob_diff"], "corruption": ["other tokens"]},
    crossed=True,
    amendments=PROMPTS,
    caveat=f"{MODELS} It also follows these heads through training, which this does not.",
)
def test_copying_needs_the_induction_heads(model, induction, mech_seed, setting):
    discover, confirm = induction.split(0.2)
    heads = induction_scores(model, discover).above(0.25)
    assert heads, "No head gives a quarter of its attention to induction."
    if "heads" in setting:
        heads = rivals(model, heads, mech_seed)
    if "corruption" in setting:
        confirm = Pairs([replace(pair, corrupt=confirm[index - 1].corrupt) for index, pair in enumerate(confirm)])
    options = {"ablation": setting.get("ablation", "mean"), "metric": setting.get("metric")}
    assert ablate(model, confirm, heads, **options) > 0.5
