"""SVG, with the places at which the page reads out values. matplotlib would take minutes over a large report."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from matplotlib.ticker import MaxNLocator
from PIL import Image

from mechtest.core import printable

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777"
#: A series' colour, marker and dashes. Each repeats what the others say.
SERIES = ((BLUE, "circle", "none"), (ORANGE, "triangle", "5 2"), ("#009e73", "square", "2 2"))
LETTER = 6.2


@dataclass
class Canvas:
    width: float = 400
    height: float = 280
    parts: list[str] = field(default_factory=list)
    #: What the page says under the pointer: "spots" of [x, y, text], or a heat map's "grid". Places are shares.
    values: dict[str, Any] = field(default_factory=lambda: {"spots": []})

    def add(self, tag: str, content: object = None, **attributes: object) -> None:
        given = {
            name.replace("_", "-"): round(it, 1) if isinstance(it, float) else it for name, it in attributes.items()
        }
        start = " ".join([tag, *(f'{name}="{escape(str(value))}"' for name, value in given.items())])
        self.parts.append(f"<{start}/>" if content is None else f"<{start}>{escape(printable(content))}</{tag}>")

    def text(
        self, x: float, y: float, text: object, anchor: str = "middle", *, upward: bool = False, **more: object
    ) -> None:
        more |= {"transform": f"rotate(-90 {x:.0f} {y:.0f})"} if upward else {}
        more |= {} if anchor == "middle" else {"text_anchor": anchor}
        self.add("text", text, x=round(x), y=round(y + 4), **more)

    def line(self, points: Iterable[Sequence[float]], colour: str = "#000", **more: object) -> None:
        path = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
        self.add("path", d=path, fill="none", stroke=colour, **more)

    def marker(self, x: float, y: float, colour: str, shape: str = "circle", *, hollow: bool = False) -> None:
        paint = {"fill": "none", "stroke": colour} if hollow else {"fill": colour}
        if shape == "circle":
            self.add("circle", cx=float(x), cy=float(y), r=3, **paint)
        else:
            self.add("path", d=f"M{x - 3:.1f} {y + 3:.1f}h6{'l-3-7' if shape == 'triangle' else 'v-6h-6'}z", **paint)

    def label(self, x: float, y: float, text: str, fill: str = "#fff", stroke: str = "#000") -> None:
        """Text in a box."""
        width = LETTER * len(text) + 8
        self.add("rect", x=x - width / 2, y=y - 8.0, width=width, height=16, rx=4, fill=fill, stroke=stroke)
        self.text(x, y, text)

    def image(self, image: Image.Image, x: float, y: float, width: float, height: float, **more: object) -> None:
        image.save(png := io.BytesIO(), "PNG")
        uri = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        self.add("image", x=x, y=y, width=width, height=height, preserveAspectRatio="none", href=uri, **more)

    def legend(self, entries: Iterable[tuple[str, str, str]], y: float = 8) -> None:
        """Each is a label, a colour, and a marker or a pattern of dashes."""
        x = 60.0
        for label, colour, style in entries:
            if x + LETTER * len(label) > self.width:
                x, y = 60.0, y + 13
            if style in ("circle", "triangle", "square"):
                self.marker(x + 8, y, colour, style)
            else:
                self.line([(x - 4, y), (x + 12, y)], colour, stroke_width=2, stroke_dasharray=style)
            self.text(x + 16, y, label, "start")
            x += LETTER * len(label) + 34

    def share(self, x: float, y: float) -> list[float]:
        return [round(x / self.width, 3), round(y / self.height, 3)]

    def spot(self, x: float, y: float, text: str) -> None:
        self.values["spots"].append([*self.share(x, y), printable(text)])


@dataclass
class Axes:
    """A box of a canvas, from its left and top to its right and bottom, and the values at its ends."""

    canvas: Canvas
    box: tuple[float, float, float, float]
    across: tuple[float, float]
    upward: tuple[float, float]

    def at(self, x: float, y: float) -> tuple[float, float]:
        """A value beyond an end, as of an unbounded interval, lies on that end."""
        (left, top, right, bottom), ends = self.box, (self.across, self.upward)
        along, up = (min(max((it - low) / (high - low), 0), 1) for it, (low, high) in zip((x, y), ends, strict=True))
        return float(left + along * (right - left)), float(bottom - up * (bottom - top))

    def level(self, y: float) -> None:
        self.canvas.line([self.at(x, y) for x in self.across], GREY, stroke_dasharray="4 3")

    def interval(self, x: float, ends: Sequence[float | None], colour: str) -> None:
        low, high = (side * math.inf if end is None else end for end, side in zip(ends, (-1, 1), strict=True))
        if low < high:
            self.canvas.line([self.at(x, low), self.at(x, high)], colour)

    def left(self, title: str, labels: Sequence[object] = (), *, whole: bool = False) -> None:
        """The upright axis, with numbers or with a label for each row."""
        left, top, _, bottom = self.box
        self.canvas.line([(left, top), (left, bottom)])
        for y, text in _ticks(self.upward, labels, whole, int((bottom - top) / 11)):
            self.canvas.text(left - 4, self.at(0, y)[1], text, "end")
        self.canvas.text(8, (top + bottom) / 2, short(title, int(self.canvas.height / LETTER)), upward=True)

    def below(self, title: str, labels: Sequence[object] = (), *, whole: bool = False) -> None:
        left, _, right, bottom = self.box
        self.canvas.line([(left, bottom), (right, bottom)])
        turned = room_below(labels, right - left) > 36
        for x, text in _ticks(self.across, labels, whole, int((right - left) / 11)):
            self.canvas.text(
                self.at(x, 0)[0], bottom + (4 if turned else 9), text, "end" if turned else "middle", upward=turned
            )
        self.canvas.text((left + right) / 2, self.canvas.height - 9, title)


def room_below(labels: Sequence[object], width: float) -> float:
    """The height that an axis needs. Labels that do not fit side by side are turned upright."""
    longest = LETTER * max((len(short(label)) for label in labels), default=0)
    return 36 if (longest + 4) * len(labels) < width else max(longest + 26, 37)


def _ticks(ends: tuple[float, float], labels: Sequence[object], whole: bool, most: int) -> list[tuple[float, str]]:
    if labels:
        return [(float(place), short(label)) for place, label in enumerate(labels)][:: -(-len(labels) // most)]
    low, high = sorted(ends)
    ticks = MaxNLocator(7 if whole else 5, steps=[1, 2, 5], integer=whole).tick_values(low, high)
    return [(tick, f"{tick:zg}") for tick in map(float, ticks) if low <= tick <= high]


def span(values: Iterable[float | None]) -> tuple[float, float]:
    """The ends of an axis that holds the values, with a margin."""
    known = [value for value in values if value is not None] or [0]
    margin = 0.06 * (max(known) - min(known)) or 0.1 * abs(known[0]) or 1
    return min(known) - margin, max(known) + margin


def short(label: object, most: int = 22) -> str:
    text = printable(label)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3g}"
