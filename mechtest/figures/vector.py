"""Each kind of attachment as SVG, for the page. `drawing.py` has the same figures for matplotlib."""

import base64
import io
from itertools import cycle

import matplotlib
import numpy as np
from PIL import Image

from mechtest.core import Attachment, MechtestError, printable
from mechtest.figures import networks
from mechtest.figures.canvas import BLUE, GREY, LETTER, ORANGE, SERIES, Axes, Canvas, number, room_below, short, span

MOST_SPOTS = 400
_VERDICTS = {"supported": (BLUE, "circle"), "inconclusive": (GREY, "square"), "refuted": (ORANGE, "triangle")}


def drawn(data: Attachment) -> Canvas:
    try:
        _KINDS[data["kind"]](canvas := Canvas(), data)
    except (AttributeError, LookupError, TypeError, ValueError, OSError) as error:
        raise MechtestError(f"The figure {data.get('title')!r} is damaged ({error!r}). Run its claim again.") from error
    if "edges" not in canvas.values:
        del canvas.values["spots"][MOST_SPOTS:]
    return canvas


def _image(canvas: Canvas, data: Attachment) -> None:
    image = Image.open(io.BytesIO(base64.b64decode(data["png"])), formats=["PNG"])
    canvas.width, canvas.height = image.size
    canvas.image(image, 0, 0, *image.size)


def _coloured(axes: Axes, data: Attachment, colours: str, ends: tuple[float, float], *, from_top: bool) -> None:
    """A table of values over the whole box, and its scale beside it."""
    canvas, (left, top, right, bottom), values = axes.canvas, axes.box, np.array(data["values"], dtype=float)
    shares = (values if from_top else values[::-1]) - ends[0], np.linspace(ends[1] - ends[0], 0, 33)[:, None]
    for share, x, width in zip(shares, (left, right + 10), (right - left, 10), strict=True):
        pixels = matplotlib.colormaps[colours].with_extremes(bad="#ccc")(share / (ends[1] - ends[0] or 1), bytes=True)
        canvas.image(Image.fromarray(pixels[..., :3]), x, top, width, bottom - top, style="image-rendering:pixelated")
    for y, value in ((top + 4, ends[1]), ((top + bottom) / 2, sum(ends) / 2), (bottom - 4, ends[0])):
        canvas.text(right + 23, y, f"{value:z.2g}", "start")
    first, last = (top, bottom) if from_top else (bottom, top)
    canvas.values = {"spots": [], "grid": {
        "from": canvas.share(left, first), "to": canvas.share(right, last),
        "names": [printable(data.get(key, usual)) for key, usual in (("ylabel", "row"), ("xlabel", "column"))],
        "values": [[None if value is None else float(f"{value:.3g}") for value in row] for row in data["values"]],
        "ticks": data.get("ticks") and list(map(printable, data["ticks"])),
    }}  # fmt: skip


def _heatmap(canvas: Canvas, data: Attachment) -> None:
    values, ticks, rows = np.array(data["values"], dtype=float), data["ticks"] or [], data.get("yticks") or []
    left = 40 + LETTER * max((len(short(row)) - 2 for row in rows), default=0)
    canvas.width, canvas.height = left + 360, 244 + room_below(ticks, 290)
    upward = (len(values) - 0.5, -0.5) if rows else (-0.5, len(values) - 0.5)
    axes = Axes(canvas, (left, 8, left + 290, 244), (-0.5, values.shape[1] - 0.5), upward)
    reach = data.get("reach") or float(np.abs(np.nan_to_num(values)).max()) or 1
    _coloured(axes, data, "RdBu", (-reach, reach), from_top=bool(rows))
    for flat in np.argsort(-np.abs(values), axis=None, kind="stable")[:4].tolist():
        if abs(value := values.flat[flat]) > reach / 4:
            row, column = divmod(flat, values.shape[1])
            canvas.text(
                *axes.at(column, row), "+" if value > 0 else "-", fill="#fff" if abs(value) > reach / 2 else "#000"
            )
    for row, column in data.get("marks", ()):
        corners = ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))
        canvas.line([axes.at(column + x / 2, row + y / 2) for x, y in corners], stroke_width=1.6)
    axes.left(data["ylabel"], rows, whole=True)
    axes.below(data["xlabel"], ticks, whole=True)


def _spectrum(canvas: Canvas, data: Attachment) -> None:
    values, size = np.array(data["values"], dtype=float), len(data["values"])
    ends = -(size // 2) - 0.5, size - size // 2 - 0.5
    axes = Axes(canvas, (40, 8, 276, 244), ends, ends[::-1])
    _coloured(axes, data, "gray", (float(np.nanmin(values)), float(np.nanmax(values))), from_top=True)
    x, y = axes.at(0, 0)
    canvas.add("circle", cx=x, cy=y, r=118, fill="none", stroke=ORANGE, stroke_dasharray="5 3")
    canvas.text(345, 126, "log10 magnitude", upward=True)
    axes.left("", whole=True)
    axes.below("frequency; high lies outside the circle", whole=True)


def _lines(canvas: Canvas, data: Attachment) -> None:
    labels = [label.rpartition("/")[2] for label in data["x"] if isinstance(label, str)]
    places, bounds = range(len(labels)) if labels else data["x"], data.get("threshold", [])
    canvas.height = 244 + room_below(labels, 330)
    heights = [*bounds, *(value for points in data["series"].values() for point in points for value in point)]
    several = len(data["series"]) > 1
    axes = Axes(
        canvas,
        (60, 30 if several else 8, 390, 244),
        (-0.5, len(labels) - 0.5) if labels else span(places),
        span(heights),
    )
    for layer in {mark[0] for mark in data.get("marks", ()) if not labels}:
        canvas.line([axes.at(layer, y) for y in axes.upward], "#ddd", stroke_width=8)
    for bound in bounds:
        axes.level(bound)
    for (name, points), (colour, shape, dashes) in zip(data["series"].items(), cycle(SERIES)):
        known = [row for row in zip(places, data["x"], points, strict=True) if row[2][0] is not None]
        if data.get("joined", True) and known[1:]:
            canvas.line([axes.at(x, point[0]) for x, _, point in known], colour, stroke_dasharray=dashes)
        for x, label, (value, low, high) in known:
            axes.interval(x, (low, high), colour)
            canvas.marker(*axes.at(x, value), colour, shape)
            ends = f" [{number(low)}, {number(high)}]" * (low != high)
            canvas.spot(*axes.at(x, value), f"{name}, {data['xlabel']} {label}: {number(value)}{ends}")
    canvas.legend((short(name), *style[:2]) for name, style in zip(data["series"], cycle(SERIES)) if several)
    axes.left(data["ylabel"])
    axes.below(data["xlabel"], labels, whole=True)


def _panels(canvas: Canvas, data: Attachment) -> None:
    step = 90
    canvas.height = step * len(data["series"]) + room_below(data["x"], 330)
    for index, (name, values) in enumerate(data["series"].items()):
        axes = Axes(canvas, (60, step * index + 18, 390, step * (index + 1)), (-0.5, len(values) - 0.5), span(values))
        known = [(x, value) for x, value in enumerate(values) if value is not None]
        canvas.line([axes.at(*point) for point in known], BLUE)
        for x, value in known:
            canvas.marker(*axes.at(x, value), BLUE)
            canvas.spot(*axes.at(x, value), f"{name} at {data['x'][x]!r}: {number(value)}")
        canvas.text(64, step * index + 10, name, "start")
        axes.left("")
    axes.below(data["xlabel"], data["x"])


def _scatter(canvas: Canvas, data: Attachment) -> None:
    across, upward = zip(*(point for points in data["points"].values() for point in points), strict=True)
    axes, styled = (
        Axes(canvas, (60, 20, 390, 244), span(across), span(upward)),
        list(zip(data["points"].items(), SERIES, strict=False)),
    )
    for (name, points), (colour, shape, _) in styled:
        for x, y in points:
            canvas.marker(*axes.at(x, y), colour, shape, hollow=True)
            canvas.spot(*axes.at(x, y), f"{name}: {number(x)}, {number(y)}")
    canvas.legend((short(name), *style[:2]) for (name, _), style in styled)
    axes.left("PC2")
    axes.below("PC1")


def _boxes(canvas: Canvas, data: Attachment) -> None:
    heights = span(value for _, quantiles, _ in data["boxes"] for value in quantiles)
    axes = Axes(canvas, (60, 8, 390, 244), (-0.5, len(data["boxes"]) - 0.5), heights)
    for x, (label, quantiles, _) in enumerate(data["boxes"]):
        least, lower, median, upper, most = quantiles
        axes.interval(x, (least, lower), "#000")
        axes.interval(x, (upper, most), "#000")
        corners = ((-1, lower), (1, lower), (1, upper), (-1, upper), (-1, lower))
        canvas.line([axes.at(x + side / 4, y) for side, y in corners])
        canvas.line([axes.at(x + side / 4, median) for side in (-1, 1)], ORANGE, stroke_width=2)
        for name, value in zip(("least", "lower quartile", "median", "upper quartile", "most"), quantiles, strict=True):
            canvas.spot(*axes.at(x, value), f"{label}, {name}: {number(value)}")
    axes.left("quartiles and range")
    axes.below("", [f"{short(label, 12)} (n = {count})" for label, _, count in data["boxes"]])


def _specifications(canvas: Canvas, data: Attachment) -> None:
    rows = [(name, value) for name, values in data["choices"].items() for value in sorted(set(values))]
    labels = [short(f"{name}: {value}", 30) for name, value in rows]
    left = max(60, 12 + LETTER * max(map(len, labels)))
    canvas.width, canvas.height, across = left + 380, 230 + 14 * len(rows), (-0.7, len(data["points"]) - 0.3)
    heights = span([*data["threshold"], *(value for point in data["points"] for value in point)])
    axes = Axes(canvas, (left, 22, left + 370, 196), across, heights)
    for bound in data["threshold"]:
        axes.level(bound)
    for row, label in enumerate(labels):
        canvas.text(left - 4, 212 + 14 * row, label, "end")
        if not row or rows[row][0] != rows[row - 1][0]:
            canvas.line([(x, 205 + 14 * row) for x in (4, left + 370)], "#ccc")
    for x, ((value, *ends), verdict) in enumerate(zip(data["points"], data["verdicts"], strict=True)):
        chosen = [(name, values[x]) for name, values in data["choices"].items()]
        axes.interval(x, ends, _VERDICTS[verdict][0])
        for y in (axes.at(x, value)[1], *(212 + 14 * rows.index(choice) for choice in chosen)):
            canvas.marker(axes.at(x, 0)[0], y, *_VERDICTS[verdict])
        said = f"{number(value)} [{', '.join(map(number, ends))}], {verdict}"
        canvas.spot(*axes.at(x, value), f"{', '.join(map('='.join, chosen))}: {said}")
    canvas.legend((verdict, *style) for verdict, style in _VERDICTS.items() if verdict in data["verdicts"])
    canvas.text(left + 185, canvas.height - 9, "settings, in order of their estimates")
    axes.left("")


_KINDS = {
    "image": _image, "heatmap": _heatmap, "spectrum": _spectrum, "lines": _lines, "panels": _panels,
    "scatter": _scatter, "boxes": _boxes, "specifications": _specifications, "circuit": networks.circuit,
    "paths": networks.paths, "graph": networks.graph, "flows": networks.flows,
}  # fmt: skip
