"""A circuit of edges, with layers upward. Colour is an edge's sign, width its strength, and dashes its input."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from mechtest.core import Attachment
from mechtest.figures import layout

HELPS, HURTS = "#0072b2", "#d55e00"
#: For each input: its dashes, and where along the receiver's lower side it enters.
INPUTS = {"q": ((0, (4, 1.5)), -1), "k": ((0, (1, 1.2)), 0), "v": ("-", 1), "": ("-", 0)}


def draw_circuit(figure: Figure, data: Attachment) -> None:
    edges = []
    for sender, receiver, score in data["edges"]:
        edges.append((sender, *layout.into(receiver), 1.0 if score is None else score))
    places, strongest = layout.places(edges), max(abs(edge[3]) for edge in edges) or 1
    levels = 1 + max(level for _, level in places.values())
    figure.set_size_inches(8, min(1.2 + 0.42 * levels, 14))
    axes = figure.subplots()
    axes.set(xlim=(-1.1, 1.2), ylim=(-0.6, levels - 0.4))
    axes.axis("off")
    for sender, receiver, letter, score in sorted(edges, key=lambda edge: abs(edge[3])):
        (x0, y0), (x1, y1), (dashes, side) = places[sender], places[receiver], INPUTS[letter]
        share = (abs(score) / strongest) ** 0.5
        bend = f"arc3,rad={0.12 * (y1 - y0 > 1) * (1 if x0 + x1 > 0 else -1)}"
        line = {
            "color": HELPS if score >= 0 else HURTS,
            "lw": 0.3 + 3 * share,
            "alpha": 0.25 + 0.7 * share,
            "ls": dashes,
        }
        axes.add_patch(
            FancyArrowPatch(
                (x0, y0 + 0.15),
                (x1 + 0.035 * side, y1 - 0.15),
                arrowstyle="-",
                connectionstyle=bend,
                shrinkA=0,
                shrinkB=0,
                **line,
            )
        )
    for node, (x, level) in places.items():
        box = {"boxstyle": "round,pad=0.25", "fc": "white" if "H" in node else "#e8e8e8", "lw": 0.6}
        axes.text(x, level, node, ha="center", va="center", fontsize=7, bbox=box, zorder=3)
    keys = [Line2D([], [], color=colour, lw=2, label=label) for colour, label in ((HELPS, "helps"), (HURTS, "hurts"))]
    keys += [
        Line2D([], [], color="black", ls=INPUTS[letter][0], label=label)
        for letter, label in (("q", "query"), ("k", "key"), ("v", "value, MLP or logits"))
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=5)
