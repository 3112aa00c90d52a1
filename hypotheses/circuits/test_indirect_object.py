"""Indirect object identification: its heads by role on any model, and gpt2's published classes of heads."""

import pytest

from mechtest import attention_sweep, attribute, claim, decide, patch, patch_path, patch_sweep, path_sweep
from mechtest.hypotheses.circuits.indirect_object import NAME_MOVERS, NEGATIVE, PROMPTS, S_INHIBITION
from mechtest.hypotheses.protocol import NO_GAP, TWIN
from mechtest.hypotheses.sources import OURS, SUPPRESSION, WILD

OWN = OURS.at("on indirect objects")
INTACT = "The heads are patched into an intact model, so this does not show that they suffice alone."


@pytest.mark.tour
@pytest.mark.both_kinds
@claim(
    "Five screened heads restore half of indirect object identification",
    source=OWN,
    threshold_from="ours",
    control=NO_GAP,
    amendments="It took its threshold from a form without the screen, whose results were known.",
    caveat=INTACT,
)
def test_five_screened_heads(model, ioi):
    discover, confirm = ioi.split(0.2)
    heads = patch_sweep(model, discover, "heads", screen=20).top(5)
    assert decide(lambda pairs: patch(model, pairs, heads) > 0.5, confirm)


@pytest.mark.tour
@claim(
    "gpt2's name movers write the answer to the logits",
    models="gpt2",
    source=WILD,
    scope="gpt2",
    threshold_from="ours",
    control=NO_GAP,
    caveat=PROMPTS,
)
@pytest.mark.parametrize("head", NAME_MOVERS)
def test_name_movers(model, ioi, head):
    assert path_sweep(model, ioi[:40], "logits")[head] > 0.05


@claim(
    "gpt2's negative name movers write against the answer",
    models="gpt2",
    source=WILD,
    scope="gpt2",
    threshold_from="ours",
    control=NO_GAP,
    caveat=PROMPTS,
)
@pytest.mark.parametrize("head", NEGATIVE)
def test_negative_name_movers(model, ioi, head):
    assert path_sweep(model, ioi[:40], "logits")[head] < -0.05


@claim(
    "gpt2's S-inhibition heads act through the top name mover's queries",
    models="gpt2",
    source=WILD,
    scope="gpt2",
    threshold_from="ours",
    control=NO_GAP,
    caveat=PROMPTS,
)
@pytest.mark.parametrize("head", S_INHIBITION)
def test_s_inhibition_heads(model, ioi, head):
    assert patch_path(model, ioi[:40], head, "L9H9", at="last", inputs="q") > 0.01


@pytest.mark.tour
@claim(
    "The head that writes the answer most is a name mover: it attends to the indirect object",
    source=WILD,
    scope="gpt2",
    threshold_from="sign",
    control="Its attention to the subject's two places is taken off.",
    amendments=(
        "The head was first chosen by attribution, which found an idle one in GPT-Neo. It is now path patched, as "
        "in the paper."
    ),
    caveat=(
        f"{PROMPTS} Where it is refuted, the top head attends to the subject. A weaker head may still be a name mover."
    ),
)
def test_a_name_mover_exists(model, ioi):
    discover, confirm = ioi.split(0.2)
    (head,) = path_sweep(model, discover, "logits").top(1)
    assert decide(
        lambda pairs: attention_sweep(model, pairs, "IO")[head] - attention_sweep(model, pairs, ["S1", "S2"])[head] > 0,
        confirm,
    )


@claim(
    "gpt2's L10H7 attends to the name that L9H9 predicts, and suppresses it",
    models="gpt2",
    source=SUPPRESSION,
    scope="gpt2",
    threshold_from="ours",
    control=TWIN,
    caveat="The paper explains the head on web text. This has indirect-object prompts only.",
)
def test_copy_suppression(model, ioi):
    assert attribute(model, ioi, "heads")["L10H7"] < -0.5
    assert attention_sweep(model, ioi, "IO")["L10H7"] > 0.5
    assert patch_path(model, ioi[:40], "L9H9", "L10H7", at="last", inputs="q") < -0.01
