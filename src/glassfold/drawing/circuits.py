"""Draws a circuit, from the embedding at the bottom to the logits at the top.

Each layer has a row for its heads and one for its MLP. An edge enters a head at its query (on the
left), its key or its value (on the right).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.circuits.edges import PORTS, Edge, Edges, Node
from glassfold.drawing.markup import environment, strengths
from glassfold.ndarrays import Floats, Ints

_WIDTH, _HEIGHT, _COLUMN, _ROW = 52, 24, 68, 54  # of a box, and of the room around it
_LEFT, _TOP, _LEAST_WIDTH = 64, 104, 720
_PORT_GAP = 16
_SWEEPS = 4


class _Box(NamedTuple):
    node: Node
    x: float
    y: float
    strength: float  # of its edges' total score, from −1 to 1
    score: float

    @property
    def label(self) -> str:
        if self.node.head is not None:
            return f"{self.node.layer}.{self.node.head}"
        return f"MLP {self.node.layer}" if "." in self.node.name else self.node.name


def circuit_svg(edges: Sequence[Edge], model: Edges, captions: Sequence[str]) -> str:
    first, *_, last = model.nodes
    used = {first, last, *(edge.source for edge in edges), *(edge.target for edge in edges)}
    nodes = [node for node in model.nodes if node in used]
    by_level: dict[tuple[int, bool], list[Node]] = {}
    for node in nodes:
        by_level.setdefault((node.layer, node.head is None), []).append(node)
    rows = [*by_level.values()]
    columns = max((_LEAST_WIDTH - _LEFT) // _COLUMN, max(map(len, rows)) + 3)
    sizes = np.sqrt(abs(strengths([edge.score for edge in edges])))
    places = _columns(rows, edges, sizes, columns)
    totals = dict.fromkeys(nodes, 0.0)
    for edge in edges:
        totals[edge.source] += edge.score
    tints = dict(zip(nodes, strengths([*totals.values()]), strict=True))
    boxes = {
        node: _Box(
            node,
            _LEFT + (places[node] + 0.5) * _COLUMN,
            _TOP + level * _ROW,
            np.sign(tints[node]) * np.sqrt(abs(tints[node])),
            totals[node],
        )
        for level, row in enumerate(reversed(rows))
        for node in row
    }
    numbers = {node: number for number, node in enumerate(boxes)}
    curves = [
        (edge, _curve(boxes[edge.source], boxes[edge.target], edge.port), size)
        for edge, size in zip(edges, sizes, strict=True)
    ]
    svg = environment().get_template("circuit.svg")
    return svg.render(
        captions=captions,
        boxes=[*boxes.values()],
        numbers=numbers,
        curves=sorted(curves, key=lambda curve: curve[2]),  # the strongest on top
        layers=_bands([*boxes.values()], model.layers),
        ports=[(port[0], _offset(port)) for port in PORTS],
        box=(_WIDTH, _HEIGHT),
        width=_LEFT + columns * _COLUMN,
        height=_TOP + len(rows) * _ROW - _HEIGHT,
    )


def _columns(
    rows: list[list[Node]], edges: Sequence[Edge], weight: Floats, columns: int
) -> dict[Node, int]:
    """Give each node a column, so that few strong edges pass behind boxes, and they are short.

    Each row in turn takes the best assignment, given where the other rows are.
    """
    from scipy.optimize import linear_sum_assignment

    nodes = [node for row in rows for node in row]
    number = {node: index for index, node in enumerate(nodes)}
    level = np.repeat(range(len(rows)), [*map(len, rows)])
    start: Ints = np.array([number[edge.source] for edge in edges], np.int64)
    end: Ints = np.array([number[edge.target] for edge in edges], np.int64)
    # Rows start staggered, or every lone box would stay in the middle.
    place = (np.arange(len(nodes)) + 2 * level) % columns
    grid = np.arange(columns)
    for at in [*range(len(rows))] * _SWEEPS:
        here = np.flatnonzero(level == at)
        passing = (level[start] < at) & (at < level[end])
        share = (at - level[start[passing]]) / (level[end] - level[start])[passing]
        crossing = place[start[passing]] + _eased(share) * (place[end] - place[start])[passing]
        hidden = weight[passing] @ (abs(crossing[:, None] - grid) < 0.6)
        costs = np.tile(hidden, (len(here), 1))
        for one, other in (start, end), (end, start):
            for row, node in enumerate(here):
                distances = place[other[one == node], None] - grid
                costs[row] += weight[one == node] @ (distances / columns) ** 2
        place[here] = linear_sum_assignment(costs)[1]
    return dict(zip(nodes, place.tolist(), strict=True))


def _eased(share: Floats) -> Floats:
    """Return how far across a curve is, once it is this share of the way up."""
    return share**2 * (3 - 2 * share)


def _curve(source: _Box, target: _Box, port: str | None) -> str:
    x, y = source.x, source.y - _HEIGHT / 2
    end_x, end_y = target.x + _offset(port), target.y + _HEIGHT / 2
    third = (end_y - y) / 3
    return f"M{x:g} {y:g}C{x:g} {y + third:.0f} {end_x:g} {end_y - third:.0f} {end_x:g} {end_y:g}"


def _offset(port: str | None) -> int:
    return 0 if port is None else (PORTS.index(port) - 1) * _PORT_GAP


def _bands(boxes: Sequence[_Box], layers: int) -> list[tuple[int, float, float]]:
    """Return each layer that has a box, with the top and the height of its rows."""
    heights = ([box.y for box in boxes if box.node.layer == layer] for layer in range(layers))
    return [
        (layer, min(ys) - _ROW / 2, max(ys) - min(ys) + _ROW)
        for layer, ys in enumerate(heights)
        if ys
    ]
