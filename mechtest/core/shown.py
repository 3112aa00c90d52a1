"""What is shown to a reader: text, and figures as data."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

#: A figure or a table as plain data: {"kind": ..., "title": ..., and the keys of that kind}.
Attachment = dict[str, Any]


def printable(text: object) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal or reorder a line."""
    unsafe = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], str(text))


def ends_text(
    value: float, ends: Sequence[float], shown: Callable[[float], str], threshold: Sequence[float] = ()
) -> str:
    """An interval in brackets. An end that is so far off as to mean nothing is left out, and the rest said in words."""
    reaches, scale = (value - ends[0], ends[1] - value), max(map(abs, (value, *threshold)))
    lopsided = [reach > 3 * scale > 0 and reach > 10 * other > 0 for reach, other in (reaches, reaches[::-1])]
    vast = [math.isinf(reach) or (any(threshold) and reach > 10 * scale) for reach in reaches]
    below, above = map(any, zip(lopsided, vast, strict=True))
    if below and above:
        return "(too uncertain to bound)"
    if below or above:
        return f"(at most {shown(ends[1])})" if below else f"(at least {shown(ends[0])})"
    return f"[{shown(ends[0])}, {shown(ends[1])}]"


def interval_text(value: float, low: float, high: float, n: int) -> str:
    if low == high and n == 1:
        return f"{value:.4g} (exact)"
    return f"{value:.3g} {ends_text(value, (low, high), '{:.3g}'.format)}, n = {n}"


def claimed_text(relation: str, threshold: Sequence[float]) -> str:
    return f"{relation} " + " to ".join(f"{bound:g}" for bound in threshold)


def beside_text(size: str | None, published: float) -> str:
    return f"{size}, beside the published {published:g}"
