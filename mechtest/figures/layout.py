"""Where the nodes of a circuit stand."""

import re
from collections import defaultdict

import numpy as np

SWEEPS = 8


def into(receiver: str) -> tuple[str, str]:
    """A receiver's node, and which of a head's inputs it is."""
    head, _, letters = receiver.rpartition(".")
    return (head, letters) if head and set(letters) <= set("qkv") else (receiver, "")


def _height(node: str) -> float:
    layer = re.match(r"L(\d+)", node)
    return int(layer[1]) + 0.5 * node.endswith("mlp") if layer else -1 if node == "embed" else np.inf


def places(edges: list[tuple[str, str, str, float]]) -> dict[str, tuple[float, int]]:
    """A row for each layer that is used. Within it, heads are ordered to lie near their neighbours."""
    neighbours: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for sender, receiver, _, strength in edges:
        neighbours[sender].append((receiver, abs(strength) + 1e-9))
        neighbours[receiver].append((sender, abs(strength) + 1e-9))
    rows = [
        sorted(node for node in neighbours if _height(node) == height)
        for height in sorted(set(map(_height, neighbours)))
    ]
    widest, across = max(map(len, rows)), dict.fromkeys(neighbours, 0.0)
    for _ in range(SWEEPS):
        for level, row in enumerate(rows):
            row.sort(
                key=lambda node: (
                    sum(across[other] * weight for other, weight in neighbours[node])
                    / sum(w for _, w in neighbours[node])
                )
            )
            # Rows are staggered, and MLPs stand to one side, so that long edges do not run through a column of nodes.
            reach, shift = (len(row) / max(widest, 3)) ** 0.6, 0.11 * (level % 3 - 1)
            spots = np.linspace(-reach, reach, len(row) + 2)[1:-1] + shift
            across |= {
                node: 0.95 + shift if node.endswith("mlp") else 0 if node[0] != "L" else float(x)
                for node, x in zip(row, spots, strict=True)
            }
    return {node: (across[node], level) for level, row in enumerate(rows) for node in row}
