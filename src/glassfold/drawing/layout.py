"""Compute the positions of a diagram's boxes and wires. Values flow down through rows of boxes."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, final

from glassfold.drawing.viewer import BORDER, DiagramBox, Port

TITLE_SIZE, LABEL_SIZE = 12, 10
_PAD, _GAP, _BEND, _LABEL, _LINE = 10, 14, 20, 15, 15

Point = tuple[float, float]


class WireRoute(NamedTuple):
    """The route of one wire (a line between two boxes) in a network diagram."""

    points: list[Point]  # it leaves and reaches each of them going straight down
    relevance: float | None


@final
@dataclass
class PlacedBox:
    """A box that has been laid out: its size, and its contents relative to its top left corner."""

    box: DiagramBox
    width: float
    height: float
    inputs: list[float]
    outputs: list[float]
    inner: list[tuple[Point, "PlacedBox"]] = field(default_factory=list)
    curves: list[WireRoute] = field(default_factory=list)
    loops: list[list[Point]] = field(default_factory=list)
    labels: list[tuple[Point, str]] = field(default_factory=list)


def text_width(text: str, size: float) -> float:
    """Estimate the width of a text in a monospaced font."""
    return 0.61 * size * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _slots(labels: list[str]) -> list[float]:
    """Return the width that each wire needs, with its label to its right."""
    return [text_width(label, LABEL_SIZE) + _GAP for label in labels]


def _ports(labels: list[str], width: float) -> list[float]:
    """Return the x positions at which wires meet a box, as central as their labels allow."""
    slots = _slots(labels)
    start = max(_PAD, min((width - sum(slots[:-1])) / 2, width - sum(slots)))
    return [start + sum(slots[:i]) for i in range(len(slots))]


def _evenly(count: int, width: float) -> list[float]:
    return [width * (i + 1) / (count + 1) for i in range(count)]


def _heading_width(box: DiagramBox) -> float:
    return max(text_width(box.title, TITLE_SIZE), text_width(box.note, LABEL_SIZE)) + 2 * _PAD


def lay_out(box: DiagramBox) -> PlacedBox:
    if box.style in ("weighted", "plain"):
        width = max(_heading_width(box), sum(_slots(box.outputs)) + _PAD, _GAP * len(box.inputs))
        outputs = _ports(box.outputs, width)
        inputs = outputs if len(box.inputs) == len(outputs) else _evenly(len(box.inputs), width)
        return PlacedBox(box, width, 24 + _LINE * bool(box.note), inputs, outputs)
    return _Frame(box).figure()


class _Frame:
    """Lays out in rows the boxes and wires inside a frame (a box that contains others).

    A box goes in the row below all the boxes that feed it. A wire that crosses a row takes up a
    place in it.
    """

    def __init__(self, box: DiagramBox) -> None:
        self.box, self.parts = box, [lay_out(part) for part in box.boxes]
        level = {BORDER: 0}
        for index in range(len(self.parts)):
            feeders = [wire.source.box for wire in box.wires if wire.target.box == index]
            level[index] = 1 + max((level[feeder] for feeder in feeders), default=0)
        for index in (i for i, part in enumerate(box.boxes) if not part.inputs):
            users = [w.target.box for w in box.wires if w.source.box == index and w.target.box >= 0]
            level[index] = min((level[user] - 1 for user in users), default=1) or 1
        self.level, self.last = level, max(level.values()) + 1
        self.rows: dict[int, list[int | Port]] = defaultdict(list)
        for index in range(len(self.parts)):
            self.rows[level[index]].append(index)
        for source, target, _ in box.wires:
            for row in self._rows_crossed(source, target):
                self.rows[row] += [source] * (source not in self.rows[row])
        self.left: dict[tuple[int, int | Port], float] = {}

    def _rows_crossed(self, source: Port, target: Port) -> range:
        end = self.last if target.box == BORDER else self.level[target.box]
        return range(self.level[source.box] + 1, end)

    def _width(self, item: int | Port) -> float:
        return 0 if isinstance(item, Port) else self.parts[item].width

    def _x(self, source: Port, row: int) -> float:
        """Return the x position at which the wire from `source` leaves a row of boxes."""
        if row > self.level[source.box]:
            return self.left[row, source]
        if source.box == BORDER:
            return self.inputs[source.number]
        return self.left[row, source.box] + self.parts[source.box].outputs[source.number]

    def _ideal_left(self, item: int | Port, row: int) -> float:
        """Return the left edge for a box or a passing wire that best straightens its inputs."""
        if isinstance(item, Port):
            return self._x(item, row - 1)
        fed = [wire for wire in self.box.wires if wire.target.box == item]
        inputs = self.parts[item].inputs
        return fmean([self._x(w.source, row - 1) - inputs[w.target.number] for w in fed] or [0])

    def _place(self, row: int, least: float, most: float) -> None:
        """Position a row's boxes and wires without overlap, between x = `least` and x = `most`.

        Each goes as near as it can to where its incoming wires would be straight.
        """
        ideal = {item: self._ideal_left(item, row) for item in self.rows[row]}
        items = sorted(ideal, key=lambda item: ideal[item] + self._width(item) / 2)
        for item in items:
            self.left[row, item] = max(least, ideal[item])
            least = self.left[row, item] + self._width(item) + _GAP
        for item in reversed(items):
            self.left[row, item] = min(self.left[row, item], most - self._width(item))
            most = self.left[row, item] - _GAP

    def figure(self) -> PlacedBox:
        box, is_page = self.box, self.box.style == "page"
        entering = box.entering or (box.inputs if is_page else [""] * len(box.inputs))
        rows = [sum(self._width(i) + _GAP for i in row) - _GAP for row in self.rows.values()]
        heading = text_width(box.title, TITLE_SIZE) + _PAD * (not is_page)
        ports = heading + sum(_slots(entering)), sum(_slots(box.outputs)) + _PAD
        lanes = 6 * box.loops
        inside = max([*rows, *ports]) + 2 * _PAD
        # The wires enter to the right of the title, so that none crosses it.
        shift = max(0, heading + _PAD - min(_ports(entering, inside), default=inside))
        self.inputs = [x + shift for x in _ports(entering, inside)]
        figure = PlacedBox(box, inside + lanes, 0, self.inputs, _ports(box.outputs, inside))
        figure.labels += [
            ((x + 4, 15), text) for x, text in zip(self.inputs, entering, strict=True)
        ]
        tops, bottoms = {0: 0.0}, {0: 22.0}
        for row in range(1, self.last + 1):
            tops[row] = bottoms[row - 1] + _BEND + lanes
            heights = [self.parts[i].height for i in self.rows[row] if not isinstance(i, Port)]
            bottoms[row] = tops[row] + max(heights, default=0) + _LABEL
            self._place(row, _PAD, inside - _PAD)
        figure.height = tops[self.last] - lanes
        tops[self.last] = figure.height
        for index, part in enumerate(self.parts):
            x, y = self.left[self.level[index], index], tops[self.level[index]]
            figure.inner.append(((x, y), part))
            below = y + part.height + _LABEL - 3
            figure.labels += [
                ((x + port + 4, below), text)
                for port, text in zip(part.outputs, part.box.outputs, strict=True)
            ]
        figure.curves = [self._curve(figure, *wire, tops, bottoms) for wire in box.wires]
        figure.loops = [self._loop(figure, lane) for lane in range(box.loops)]
        return figure

    def _curve(
        self,
        figure: PlacedBox,
        source: Port,
        target: Port,
        relevance: float | None,
        tops: dict[int, float],
        bottoms: dict[int, float],
    ) -> WireRoute:
        row = self.level[source.box]
        start = tops[row] + (0 if source.box == BORDER else self.parts[source.box].height)
        points = [(self._x(source, row), y) for y in (start, bottoms[row])]
        for row in self._rows_crossed(source, target):
            points += [(self._x(source, row), y) for y in (tops[row], bottoms[row])]
        if target.box == BORDER:
            return WireRoute([*points, (figure.outputs[target.number], figure.height)], relevance)
        (x, y), part = figure.inner[target.box]
        return WireRoute([*points, (x + part.inputs[target.number], y)], relevance)

    def _loop(self, figure: PlacedBox, lane: int) -> list[Point]:
        """Route a feedback wire from the last box's output, round its right side, to its input."""
        (x, y), part = figure.inner[-1]
        room = 6 * (self.box.loops - lane)
        start, end = x + part.outputs[lane], x + part.inputs[lane]
        below, beside = y + part.height + _LABEL + room - 2, x + part.width + room
        above = y - room - 2
        return [(start, below), (beside, below), (beside, above), (end, above), (end, y)]


def path_of(points: list[Point]) -> str:
    """Return the SVG path of a smooth curve through the points."""
    bends = (
        f"C{x0:.1f} {(y0 + y1) / 2:.1f} {x1:.1f} {(y0 + y1) / 2:.1f} {x1:.1f} {y1:.1f}"
        for (x0, y0), (x1, y1) in pairwise(points)
    )
    return f"M{points[0][0]:.1f} {points[0][1]:.1f}" + "".join(bends)
