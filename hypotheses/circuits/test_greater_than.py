"""gpt2's circuit for the end of a span of years."""

from dataclasses import replace

from mechtest import Circuit, Pairs, claim, patch
from mechtest.hypotheses.protocol import NO_GAP, as_published, restated
from mechtest.hypotheses.sources import GREATER_THAN

HEADS = ["L5H1", "L5H5", "L6H9", "L7H10", "L8H8", "L8H11", "L9H1"]
# The circuit says how the start year is used. How it is represented at its own position is left whole.
BELOW = [f"L{layer}{part}" for layer in range(9) for part in (".mlp_out", *(f"H{head}" for head in range(12)))]


def from_earlier_years(model, pairs):
    """The corrupt span starts in the year that is half as large, and not in 01."""
    for pair in pairs:
        ((start, end),) = pair.positions["year"]
        corrupt = f"{pair.clean[:start]}{int(pair.clean[start:end]) // 2:02}{pair.clean[end:]}"
        if len(model.tokens(corrupt)) == len(model.tokens(pair.clean)):
            yield replace(pair, corrupt=corrupt)


@claim(
    "Seven heads bring the start year to the last position",
    models="gpt2",
    source=GREATER_THAN,
    scope="gpt2",
    threshold_from="ours",
    control=NO_GAP,
    caveat="The prompts are our own, in the paper's template.",
)
def test_greater_than_heads(model, greater_than):
    assert patch(model, greater_than, HEADS) > 0.8


@claim(
    "Those heads and MLPs 8 to 11 are a faithful greater-than circuit",
    models="gpt2",
    source=GREATER_THAN,
    scope="gpt2",
    headline=True,
    published="0.92 of the way from -36.6% to the model's 81.7%, at 72.7% (second-hand)",
    threshold_from="paper",
    control="The score with the circuit ablated too is taken off.",
    must_fail={"mlps": [range(4, 8)]},
    alternatives={
        "ablation": ["corrupt_mean", "zero"],
        "metric": ["logit_diff", "kl"],
        "corruption": ["half the year"],
    },
    crossed=True,
    amendments=restated("It asked for 0.8, our own number."),
    caveat="It keeps whole heads and MLPs where the paper keeps paths. The prompts are our own, in its template.",
)
def test_greater_than_circuit(model, greater_than, setting):
    pairs = greater_than[:64]
    if "corruption" in setting:
        pairs = Pairs(from_earlier_years(model, pairs), metric="prob_diff")
    mlps = [f"L{layer}.mlp_out" for layer in setting.get("mlps", range(8, 12))]
    options = {"ablation": setting.get("ablation", "resample"), "metric": setting.get("metric")}
    faithfulness = Circuit({"last": HEADS + mlps, "year": BELOW}).faithfulness(model, pairs, **options)
    assert as_published(faithfulness, 0.924, model, "gpt2")
