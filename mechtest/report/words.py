"""The words and numbers for a cell, which every report shares."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from mechtest.core import Verdict, printable
from mechtest.core.published import NEGLIGIBLE, Published
from mechtest.core.shown import ends_text
from mechtest.results.cells import THRESHOLDS, Cell, Claim, Judged
from mechtest.results.universality import REPRODUCTIONS, SHOWN

#: The narrowest terminal that is written for.
NARROWEST = 40
PARTIAL = "This run was interrupted, so the results are partial."
_SPELT_OUT = {
    "logit_diff": "logit difference", "prob_diff": "probability difference", "kl": "KL divergence",
    "logprob_diff": "log-probability difference", "corrupt_mean": "corrupt-mean",
}  # fmt: skip
SYMBOLS = dict(zip(Verdict, "✓✗?–∅!", strict=True))  # noqa: RUF001


def on_its_models(claim: Claim) -> str:
    """A sentence on whether the paper's own result came out, for a claim that names the paper's models."""
    excepted = f" The paper says that it fails on {', '.join(claim.exceptions)}." if claim.exceptions else ""
    return f"On its paper's own models: {reproduction(claim)}.{excepted}" if claim.scope else ""


def reproduction(claim: Claim) -> str:
    """As in "reproduced (only a sign is shown; exploratory)"."""
    details = (
        [SHOWN.get(claim.shown), stage(claim.stage, claim.reproduction == "reproduced")]
        if claim.reproduction != "untested"
        else []
    )
    return REPRODUCTIONS[claim.reproduction] + (f" ({'; '.join(filter(None, details))})" if details else "")


def stage(name: str, holds: bool) -> str:
    """A confirmation may refute its claim, and "confirmed" beside that verdict would mislead."""
    return "in a confirmation run" if name == "confirmed" and not holds else name


def ratio(judged: Judged) -> Judged | None:
    """Our effect over the published one, each counted from no effect."""
    if judged.published is None:
        return None
    null, effect = judged.no_effect, judged.published - judged.no_effect
    value, low, high = ((x - null) / effect for x in (judged.value, *judged.ends[:: 1 if effect > 0 else -1]))
    bounds = sorted(round((bound - null) / effect, 9) for bound in judged.threshold)
    return Judged(value, low, high, judged.n, threshold=bounds, verdict=judged.verdict)


def division(judged: Judged) -> str:
    """What `ratio` divides, as in "That is 1.18 over 1.045, each counted from 1." """
    start = f", each counted from {plain(judged.no_effect, 4)}" if judged.no_effect else ""
    return f"That is {plain(judged.value, 3)} over {plain(judged.published or 0, 4)}{start}."


def bar(claim: Claim, evidence: Iterable[Judged]) -> str:
    """Whose threshold it is. A share of a published figure is ours, whoever's the figure is."""
    bars = []
    for bounds in dict.fromkeys(tuple(share.threshold) for share in map(ratio, evidence) if share):
        if bounds in ((0,), (1,)):
            bars.append("The bar is the paper's own figure." if bounds[0] else THRESHOLDS["sign"])
        else:
            shares = " to ".join(f"{bound:.0%}" for bound in bounds)
            bars.append(f"The bar is ours: {'over ' * (len(bounds) == 1)}{shares} of the paper's effect.")
    return " ".join(bars) or THRESHOLDS.get(claim.threshold_from, "")


def quantity(name: str) -> str:
    """An estimate's name, with the identifiers of the code in plain words."""
    text = re.sub(r"\w+", lambda identifier: _SPELT_OUT.get(identifier[0], identifier[0]), name)
    text = re.sub(r"\['(.*?)'\]", lambda listed: listed[1].replace("', '", " and "), text)
    return re.sub(r"^(.+) less \1(?=,| of its own|$)", r"the first \1 less the second", text)


def terms(claim: Claim, cells: Iterable[Cell]) -> str:
    """What goes wherever a verdict does: the reproduction, the threshold's origin, the caveat and the amendments."""
    whose = bar(claim, (judged for cell in cells for judged in cell.evidence))
    amended = (f"Amended: {amendment}" for amendment in claim.amendments)
    return " ".join(filter(None, (on_its_models(claim), whose, claim.caveat, *amended)))


def word(verdict: str) -> str:
    return verdict.replace("_", " ")


def wrapped(line: str, width: int) -> str:
    """Text that cannot steer a terminal, with its later lines indented."""
    text = printable(line)
    indent = " " * (len(text) - len(text.lstrip()) + 2)
    return textwrap.fill(text, max(width, NARROWEST), subsequent_indent=indent, break_on_hyphens=False)


def plain(value: float, digits: int) -> str:
    """So many significant digits, or all before the point. Only what is tiny or huge has an exponent."""
    if not (math.isfinite(value) and 1e-6 <= abs(value) < 1e9):
        return f"{value:.{digits}g}"
    return f"{value:.0f}" if abs(value) >= 10**digits else format(Decimal(f"{value:.{digits}g}"), "f")


def number(value: float) -> str:
    return f"{value:.2f}" if 0.095 <= abs(value) < 100 else plain(value, 2)


def miss(judged: Judged) -> str:
    """How a refuted estimate falls short."""
    if judged.verdict is not Verdict.REFUTED or not judged.threshold:
        return ""
    bound, null = judged.threshold[0], judged.no_effect
    if judged.is_match and judged.size:
        return judged.size
    if len(judged.threshold) > 1:
        return f"{'below' if judged.value < bound else 'above'} the claimed range"
    if bound == null:
        return "absent" if judged.value == null else "reversed"
    if judged.relation.startswith(">") != (bound > null):
        return "larger than claimed"
    standing = judged.size or Published(bound, null, 1).size(*judged.ends)
    short = 100 * (bound - judged.value) / (bound - null)
    if standing in ("absent", "reversed"):
        return standing
    # An interval that reaches no effect does not show that there is a smaller one.
    if judged.ends[0] <= null <= judged.ends[1] and short <= 100 * (1 + NEGLIGIBLE):
        return "absent" if short >= 100 * (1 - NEGLIGIBLE) else "absent or smaller"
    return f"smaller, {plain(short, 2)}% short of the threshold" if short <= 100 else "absent or reversed"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def size(parameters: float) -> str:
    unit, letter = next(
        ((unit, letter) for unit, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if parameters >= unit), (1, "")
    )
    return plain(parameters / unit, 3) + letter


def p_text(p: float | None, *, equals: bool = False) -> str:
    return "" if p is None else "< 1e-12" if p < 1e-12 else f"{'= ' * equals}{p:.2g}"


def measured(judged: Judged, *, interval: bool = True) -> str:
    """With enough digits that rounding never puts a number on its threshold."""

    def shown(value: float) -> str:
        texts = (number(value), *(plain(value, digits) for digits in range(3, 8)))
        apart = (
            text
            for text in texts
            if all((float(text) > t, float(text) < t) == (value > t, value < t) for t in judged.threshold)
        )
        return next(apart, repr(value))

    ends = " (exact)" if judged.exact else f" {ends_text(judged.value, judged.ends, shown, judged.threshold)}"
    return shown(judged.value) + ends * interval


def brief(cell: Cell, *, interval: bool = False) -> str:
    """What stands under a verdict in the matrix."""
    if cell.headline:
        return measured(cell.headline, interval=interval)
    if cell.examples is not None:
        return f"{cell.examples} tried"
    if cell.verdict is Verdict.NOT_APPLICABLE and cell.accuracy is not None:
        return f"{cell.accuracy:.0%} right"
    return "no statistics" if cell.verdict in (Verdict.SUPPORTED, Verdict.REFUTED) else ""


def robustness(cell: Cell) -> str:
    """Its verdicts under the alternative settings."""
    return verdict_counts(cell.alternatives.values())


def verdict_counts(verdicts: Iterable[Verdict]) -> str:
    """As in "3 supported, 2 refuted, 1 inconclusive"."""
    counts = Counter(verdicts)
    return ", ".join(f"{counts[verdict]} {word(verdict)}" for verdict in Verdict if counts[verdict])
