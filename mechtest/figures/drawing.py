"""Each kind of attachment for matplotlib. Line styles, markers and labels repeat what colour says."""

import base64
import io
import math
import textwrap
import warnings
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Rectangle
from matplotlib.ticker import MaxNLocator

from mechtest.core import Attachment, printable
from mechtest.figures.circuits import draw_circuit
from mechtest.figures.flows import draw_flows
from mechtest.figures.specifications import draw_specifications

BLUE, ORANGE = "#0072b2", "#d55e00"
DPI = 120

STYLE = {
    "text.parse_math": False, "font.size": 8, "axes.spines.top": False, "axes.spines.right": False,
    "legend.frameon": False, "lines.linewidth": 1.2, "lines.markersize": 3,
}  # fmt: skip
_SERIES = ((BLUE, "o", "-"), (ORANGE, "^", "--"), ("#009e73", "s", ":"))


def png_uri(attachment: Attachment) -> str:
    """For a notebook, which strips or blocks most SVG."""
    if attachment["kind"] == "image":
        return f"data:image/png;base64,{attachment['png']}"
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A token that the font lacks is drawn as a box.
        return f"data:image/png;base64,{base64.b64encode(_png(figure_of(attachment, titled=False))).decode()}"


def figure_of(data: Attachment, *, titled: bool = True) -> Figure:
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure((7.2 if data["kind"] == "graph" else 3.8, 2.7), DPI, layout="constrained")
        _KINDS[data["kind"]](figure, data)
        if titled:
            figure.suptitle(textwrap.fill(printable(data["title"]), 60), fontsize=8)
    # A notebook shows a figure that pyplot does not know of only if it can draw itself.
    vars(figure)["_repr_png_"] = partial(_png, figure)
    return figure


def _png(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()


def _short(label: object, most: int = 14) -> str:
    text = printable(label)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _label_ticks(axes: Axes, labels: list[Any], most: int = 24) -> None:
    every = -(-len(labels) // most)
    axes.set_xticks(range(0, len(labels), every), map(_short, labels[::every]), rotation=90, fontsize=7)


def _heatmap(figure: Figure, data: Attachment) -> None:
    axes, values = figure.subplots(), np.array(data["values"], dtype=float)
    reach = data.get("reach") or np.nanmax(np.abs(values)) or 1
    image = axes.imshow(values, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto", origin="lower")
    figure.colorbar(image)
    for flat in np.argsort(-np.abs(values), axis=None, kind="stable")[:4]:
        row, column = divmod(int(flat), values.shape[1])
        if abs(values[row, column]) > reach / 4:
            sign = "+" if values[row, column] > 0 else "_"
            axes.plot(column, row, sign, color="white" if abs(values[row, column]) > reach / 2 else "black", ms=4)
    for row, column in data.get("marks", ()):
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, lw=1.2, clip_on=False))
    axes.set(xlabel=data["xlabel"], ylabel=data["ylabel"])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    if data["ticks"]:
        _label_ticks(axes, data["ticks"])
    if labels := data.get("yticks"):
        every = -(-len(labels) // 24)
        axes.set_yticks(range(0, len(labels), every), map(_short, labels[::every]), fontsize=7)
        axes.invert_yaxis()
        figure.set_size_inches(4.8, 4.2)


def _lines(figure: Figure, data: Attachment) -> None:
    axes, named = figure.subplots(), isinstance(data["x"][0], str)
    x = range(len(data["x"])) if named else data["x"]
    for (name, points), (colour, marker, dashes) in zip(data["series"].items(), cycle(_SERIES)):
        value, low, high = np.array(points, dtype=float).T
        axes.errorbar(
            x,
            value,
            [value - low, high - value],
            color=colour,
            marker=marker,
            ls=dashes if data.get("joined", True) else "",
            label=name,
        )
    for layer in {mark[0] for mark in data.get("marks", ()) if not named}:
        axes.axvline(layer, color="black", lw=6, alpha=0.15)
    for bound in data.get("threshold", ()):
        axes.axhline(bound, color="grey", lw=0.8, ls="--")
    if named:
        axes.set_xticks(
            x,
            [_short(label.rpartition("/")[2], 24) for label in data["x"]],
            rotation=15 * (len(x) > 2) + 75 * (len(x) > 5),
        )
        axes.margins(x=1 / (len(x) + 1))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set(xlabel=data["xlabel"], ylabel=_short(data["ylabel"], 36))
    if len(data["series"]) > 1:
        axes.legend()


def _interval(figure: Figure, data: Attachment) -> None:
    axes, samples = figure.subplots(), data["samples"]
    axes.plot(samples, np.linspace(-0.3, 0.3, len(samples)), "o", color=BLUE, mfc="none", mew=0.6, label="units")
    reach = np.nan_to_num([[data["value"] - data["low"]], [data["high"] - data["value"]]], posinf=0)
    axes.errorbar(data["value"], 0.5, xerr=reach, color=ORANGE, marker="D", capsize=3, label="estimate")
    axes.set(yticks=[], ylim=(-0.4, 0.9))
    axes.spines["left"].set_visible(False)
    axes.legend(ncols=2, loc="upper center")


def _panels(figure: Figure, data: Attachment) -> None:
    panels = figure.subplots(len(data["series"]), sharex=True)
    for axes, (name, values) in zip(panels, data["series"].items(), strict=True):
        axes.plot(values, "o-", color=BLUE)
        axes.set_ylabel(name.replace(" ", "\n"))
    _label_ticks(panels[-1], data["x"])
    panels[-1].set_xlabel(data["xlabel"])


def _scatter(figure: Figure, data: Attachment) -> None:
    axes = figure.subplots()
    for (name, points), (colour, marker, _) in zip(data["points"].items(), _SERIES, strict=False):
        axes.plot(*np.array(points, dtype=float).T, marker, color=colour, mfc="none", mew=0.7, label=_short(name))
    axes.set(xlabel="PC1", ylabel="PC2")
    figure.legend(loc="outside lower center", ncols=2)


def _boxes(figure: Figure, data: Attachment) -> None:
    axes = figure.subplots()
    names = ("whislo", "q1", "med", "q3", "whishi")
    boxes = [
        dict(zip(names, quantiles, strict=True)) | {"label": f"{_short(label)} (n = {count})"}
        for label, quantiles, count in data["boxes"]
    ]
    axes.bxp(boxes, showfliers=False, widths=0.5, medianprops={"color": ORANGE})
    axes.set_ylabel("quartiles and range")


def _paths(figure: Figure, data: Attachment) -> None:
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.axis("off")
    places = {}
    for side, x in enumerate((0.12, 0.86)):
        nodes = list(dict.fromkeys(edge[side] for edge in data["edges"]))
        for index, node in enumerate(nodes):
            places[side, node] = x, 1 - (index + 0.5) / len(nodes)
            axes.text(*places[side, node], node, ha="center", va="center", bbox={"boxstyle": "round", "fc": "white"})
    for sender, receiver, value in data["edges"]:
        start, end = np.array(places[0, sender]), np.array(places[1, receiver])
        line = {"color": BLUE if value >= 0 else ORANGE, "lw": 0.8 + 3 * min(abs(value), 1), "arrowstyle": "->"}
        axes.annotate("", tuple(end), tuple(start), arrowprops=line | {"shrinkA": 28, "shrinkB": 28})
        x, y = (start + end) / 2
        axes.text(x, y, f"{value:+.2g}", ha="center", va="center", backgroundcolor="white")
    figure.set_figheight(min(2.7, 0.3 + 0.5 * len(data["edges"])))


def _graph(figure: Figure, data: Attachment) -> None:
    axes, count = figure.subplots(), len(data["tokens"])
    for query, key, weight in data["edges"]:
        span = query - key
        line = {"lw": 0.3 + 0.9 * weight, "alpha": 0.2 + 0.6 * weight, "color": BLUE}
        axes.add_patch(Arc(((query + key) / 2, 0), span, 2 * math.sqrt(span / count), theta2=180, **line))
    axes.set(xlim=(-1, count), ylim=(0, 1.02), yticks=[], xlabel="each arc runs from a query to an earlier key")
    axes.spines["left"].set_visible(False)
    _label_ticks(axes, data["tokens"], most=70)


def _spectrum(figure: Figure, data: Attachment) -> None:
    axes, size = figure.subplots(), len(data["values"])
    low, high = -(size // 2) - 0.5, size - size // 2 - 0.5
    image = axes.imshow(data["values"], cmap="gray", extent=(low, high, high, low))
    axes.add_patch(Arc((0, 0), size, size, color=ORANGE, ls="--"))
    axes.set(xlabel="frequency; high lies outside the circle")
    figure.colorbar(image, label="log10 magnitude")


_KINDS = {
    "heatmap": _heatmap, "lines": _lines, "panels": _panels, "scatter": _scatter, "boxes": _boxes,
    "paths": _paths, "graph": _graph, "spectrum": _spectrum, "interval": _interval, "circuit": draw_circuit,
    "specifications": draw_specifications, "flows": draw_flows,
}  # fmt: skip
