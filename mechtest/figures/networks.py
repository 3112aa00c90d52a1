"""Circuits, paths, attention graphs and flows, as SVG. An edge that hurts is orange, and one that helps is blue."""

import math

from mechtest.core import Attachment, printable
from mechtest.figures import layout
from mechtest.figures.canvas import BLUE, ORANGE, Axes, Canvas, number, room_below, short

#: For each input of a head: its dashes, and where along the head's lower side it enters.
_INPUTS = {"q": ("6 2", -1), "k": ("1.5 2", 0), "v": ("none", 1), "": ("none", 0)}


def _edges(data: Attachment) -> list[list[object]]:
    """As the page lists them under the pointer."""
    return [
        [printable(sender), *map(printable, layout.into(receiver)), score and float(f"{score:.3g}")]
        for sender, receiver, score in data["edges"]
    ]


def circuit(canvas: Canvas, data: Attachment) -> None:
    edges = [(sender, *layout.into(to), 1.0 if score is None else score) for sender, to, score in data["edges"]]
    places, strongest = layout.places(edges), max(abs(edge[3]) for edge in edges) or 1
    levels = 1 + max(level for _, level in places.values())
    canvas.width, canvas.height = 780, min(40 + 42 * levels, 1400)
    axes = Axes(canvas, (10, 0, 770, canvas.height - 22), (-1.1, 1.2), (-0.6, levels - 0.4))
    for sender, receiver, letter, score in sorted(edges, key=lambda edge: abs(edge[3])):
        (x0, y0), (x1, y1), (dashes, side) = axes.at(*places[sender]), axes.at(*places[receiver]), _INPUTS[letter]
        share = (abs(score) / strongest) ** 0.5
        bend = 0.12 * (y0 - y1) * (places[receiver][1] - places[sender][1] > 1) * (1 if x0 + x1 > 750 else -1)
        path = (
            f"M{x0:.0f} {y0 - 8:.0f}Q{(x0 + x1) / 2 + bend:.0f} {(y0 + y1) / 2:.0f} {x1 + 11 * side:.0f} {y1 + 8:.0f}"
        )
        line = {"stroke_width": 0.4 + 4 * share, "opacity": 0.25 + 0.7 * share, "stroke_dasharray": dashes}
        canvas.add("path", d=path, fill="none", stroke=BLUE if score >= 0 else ORANGE, **line)
    for node, place in places.items():
        canvas.label(*axes.at(*place), node, "#fff" if "H" in node else "#e8e8e8")
        canvas.spot(*axes.at(*place), node)
    inputs = {"query": "q", "key": "k", "value, MLP or logits": "v"}
    keys = [("helps", BLUE, "none"), ("hurts", ORANGE, "none")]
    canvas.legend([*keys, *((name, "#000", _INPUTS[letter][0]) for name, letter in inputs.items())], canvas.height - 10)
    canvas.values["edges"] = _edges(data)


def paths(canvas: Canvas, data: Attachment) -> None:
    sides = [list(dict.fromkeys(edge[side] for edge in data["edges"])) for side in (0, 1)]
    canvas.height = 20 + 36 * max(map(len, sides))
    starts, ends = (
        {node: (x, canvas.height * (index + 0.5) / len(nodes)) for index, node in enumerate(nodes)}
        for x, nodes in zip((50, 350), sides, strict=True)
    )
    for sender, receiver, value in data["edges"]:
        (x0, y0), (x1, y1) = starts[sender], ends[receiver]
        canvas.line([(x0, y0), (x1, y1)], BLUE if value >= 0 else ORANGE, stroke_width=1 + 4 * min(abs(value), 1.0))
        canvas.label((x0 + x1) / 2, (y0 + y1) / 2, f"{value:+.2g} →", stroke="none")
    for node, place in (*starts.items(), *ends.items()):
        canvas.label(*place, short(node, 14))
        canvas.spot(*place, layout.into(node)[0])
    canvas.values["edges"] = _edges(data)


def graph(canvas: Canvas, data: Attachment) -> None:
    tokens = data["tokens"]
    canvas.width, canvas.height = 780, 200 + room_below(tokens, 760)
    axes = Axes(canvas, (10, 6, 770, 200), (-1, len(tokens)), (0, 1))
    for query, key, weight in data["edges"]:
        (start, _), (end, _), rise = axes.at(key, 0), axes.at(query, 0), 194 * math.sqrt(abs(query - key) / len(tokens))
        arc = f"M{start:.0f} 200A{abs(end - start) / 2:.1f} {rise:.0f} 0 0 {int(end > start)} {end:.0f} 200"
        canvas.add("path", d=arc, fill="none", stroke=BLUE, stroke_width=0.4 + 1.2 * weight, opacity=0.2 + 0.6 * weight)
    for index, token in enumerate(tokens):
        received = sum(weight for _, key, weight in data["edges"] if key == index)
        canvas.spot(*axes.at(index, 0), f"{token!r} receives {number(received)}")
    axes.below("each arc runs from a query to an earlier key", tokens)


def flows(canvas: Canvas, data: Attachment) -> None:
    panels = data["panels"]
    largest = max([abs(share) for panel in panels for *_, share in panel["routes"]] + [0.5])
    canvas.width, canvas.height = 320 * len(panels), 36 + 42 * max(len(data["from"]), len(data["to"]))
    for index, panel in enumerate(panels):
        left, right, labels = 320 * index + 80, 320 * index + 240, []
        canvas.text(left + 80, 12, short(panel["name"], 40), font_weight="bold")
        for x, names, anchor in ((left - 5, data["from"], "end"), (right + 5, data["to"], "start")):
            for row, name in enumerate(names):
                canvas.text(x, 50 + 42 * row, short(name, 12), anchor)
        for source, destination, share in reversed(panel["routes"]):
            start, end = data["from"].index(source), data["to"].index(destination)
            line = {"stroke_width": 0.6 + 9 * abs(share) / largest, "stroke_dasharray": "none" if share > 0 else "5 2"}
            points = (left, 50 + 42 * start), (right, 50 + 42 * end)
            canvas.line(points, BLUE if share > 0 else ORANGE, opacity=0.7, **line)
            # Routes that share an end have their numbers at different places along them.
            along = 0.2 + 0.6 * (0.5 + (start + 2 * end) % 4) / 4
            labels.append((left + 160 * along, 50 + 42 * (start + along * (end - start)), f"{share:.2f}"))
            canvas.spot(*labels[-1][:2], f"{panel['name']}, from {source} to {destination}: {number(share)}")
        for label in labels:
            canvas.label(*label, stroke="none")
