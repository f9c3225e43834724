"""Show the shape functions of an additive model, as lines of text or as one picture."""

import math
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, final

import numpy as np

from glassfold.drawing.figures import plot_style, svg_of
from glassfold.drawing.markup import AGAINST, FOR, MODEL, figure, printable
from glassfold.errors import aligned, listed
from glassfold.ndarrays import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DRAWN = 120
_ACROSS, _MOST_BARS, _MOST_MARKS, _SPARKS = 4, 12, 24, "▁▂▃▄▅▆▇█"
_UP, _DOWN = (tuple(part / 255 for part in colour) for colour in (FOR, AGAINST))


class ShapeAxis(NamedTuple):
    """The values of one column at which an additive model's shape function was evaluated."""

    name: str
    points: np.ndarray  # numbers or dates in order, with straight lines between; or else texts

    @property
    def is_ordered(self) -> bool:
        return self.points.dtype != object

    def at(self, positions: Ints) -> "ShapeAxis":
        return ShapeAxis(self.name, self.points[positions])

    def label(self, position: int) -> str:
        point = self.points[position]
        if self.points.dtype.kind == "f":
            return figure(float(point), 4).replace(",", "" if abs(point) < 1e4 else ",")
        return str(point)[:10] if self.is_ordered else _shorten(str(point), 16)


@final
@dataclass(frozen=True)
class ShapeFunction:
    """What one column, or one pair of columns, adds to the model's output."""

    axes: tuple[ShapeAxis, ...]  # one, or two for a pair
    values: Floats  # what is added at each point
    meaning: str  # what they are added to
    claims: tuple[str, ...] = ()  # the names of any that may then change the sum

    @property
    def name(self) -> str:
        return " × ".join(axis.name for axis in self.axes)


def _shorten(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def _sort_by_range(shapes: list[ShapeFunction]) -> list[ShapeFunction]:
    """Sort shape functions: single columns before pairs, and then by falling range of effect."""
    return sorted(shapes, key=lambda shape: (len(shape.axes), -np.ptp(shape.values)))


def as_text(shapes: list[ShapeFunction]) -> str:
    rows = [["", "", "least", "most"]]
    for shape in _sort_by_range(shapes):
        (axis, *others), values, sketch = shape.axes, shape.values, ""
        if not others and axis.is_ordered:
            some = np.interp(
                np.linspace(0, len(values) - 1, _MOST_MARKS), range(len(values)), values
            )
            heights = (some - values.min()) / (np.ptp(values) or 1) * (len(_SPARKS) - 1)
            sketch = (
                f"{''.join(_SPARKS[round(h)] for h in heights)} {axis.label(0)} to {axis.label(-1)}"
            )
        elif not others:
            sketch = (
                f"from {axis.label(int(values.argmin()))} up to {axis.label(int(values.argmax()))}"
            )
        ends = (figure(end, signed=True) for end in (values.min(), values.max()))
        rows.append([_shorten(shape.name, 40), sketch, *ends])
    text = f"What each adds to {shapes[0].meaning}:\n{aligned(rows, left=2)}"
    if claims := shapes[0].claims:
        text += "\n" + printable(f"Claims then act on the sum: {listed(claims)}.")
    return text


def as_svg(shapes: list[ShapeFunction]) -> str:
    """Plot shape functions as SVG, all on one scale so that a weak effect looks flat."""
    from matplotlib.figure import Figure

    widest = sorted(shapes, key=lambda shape: -np.ptp(shape.values))[:MOST_DRAWN]
    drawn = _sort_by_range(widest)
    limits, across = limits_of(drawn), min(_ACROSS, max(2, len(drawn)))
    with plot_style(font_size=8):
        down = math.ceil(len(drawn) / across)
        width, height = 3.1 * across, 2.6 * down + 0.6
        page = Figure(figsize=(width, height))
        edges = {
            "left": 1.05 / width,
            "right": 1 - 0.3 / width,
            "top": 1 - 0.9 / height,
            "bottom": 0.6 / height,
        }
        grid = page.add_gridspec(down, across, wspace=0.6, hspace=0.55, **edges)
        some = f" These are the {len(drawn)} widest of {len(shapes):,}." * (
            len(drawn) < len(shapes)
        )
        what = "Before the claims act: what" if drawn[0].claims else "What"
        title = printable(f"{what} each column, and each pair, adds to {drawn[0].meaning}.{some}")
        page.suptitle(textwrap.fill(title, 34 * across, max_lines=2), y=1 - 0.1 / height, size=11)
        for place, shape in enumerate(drawn):
            draw_shape(page.add_subplot(grid[divmod(place, across)]), shape, limits)
        return svg_of(page)


def limits_of(shapes: list[ShapeFunction]) -> tuple[float, float]:
    low, high = min(s.values.min() for s in shapes), max(s.values.max() for s in shapes)
    margin = 0.05 * (high - low) or 1
    return low - margin, high + margin


def draw_shape(axes: "Axes", shape: ShapeFunction, limits: tuple[float, float]) -> None:
    if len(shape.axes) == 2:
        _draw_pair(axes, shape)
    else:
        (_draw_curve if shape.axes[0].is_ordered else _draw_bars)(axes, shape, limits)


def _ticks(axis: ShapeAxis, most: int) -> tuple[Ints, list[str]]:
    at = np.unique(np.linspace(0, len(axis.points) - 1, most).round().astype(int))
    return at, [axis.label(i) for i in at]


def _draw_curve(axes: "Axes", shape: ShapeFunction, limits: tuple[float, float]) -> None:
    """Plot a numeric column's shape function, giving every bin the same width.

    So the ranges that hold the most data get the most room.
    """
    (axis,) = shape.axes
    axes.axhline(0, color="#bbb", linewidth=0.6)
    axes.plot(shape.values, color=MODEL)
    axes.set_xticks(*_ticks(axis, 3 if len(axis.label(-1)) > 5 else 5))
    axes.set(ylim=limits, title=_shorten(axis.name, 30))


def _draw_bars(axes: "Axes", shape: ShapeFunction, limits: tuple[float, float]) -> None:
    (axis,), order, half = shape.axes, np.argsort(shape.values, kind="stable"), _MOST_BARS // 2
    shown = order if len(order) <= _MOST_BARS else np.append(order[:half], order[-half:])
    values, places = shape.values[shown], np.arange(len(shown))
    axes.barh(places, values, color=[_UP if value > 0 else _DOWN for value in values])
    axes.set_yticks(places, [axis.label(i) for i in shown], size=7)
    axes.locator_params("x", nbins=3)
    ends = f"\nthe two ends of {len(order):,} values" * (len(shown) < len(order))
    axes.set(xlim=limits, title=_shorten(axis.name, 30) + ends)


def _draw_pair(axes: "Axes", shape: ShapeFunction) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    (across, up), most = shape.axes, float(np.abs(shape.values).max()) or 1.0
    colours = LinearSegmentedColormap.from_list("", np.array([_DOWN, (1, 1, 1), _UP]))
    axes.imshow(
        shape.values.T,
        colours,
        vmin=-most,
        vmax=most,
        origin="lower",
        aspect="auto",
        interpolation="none",
    )
    axes.set_xticks(*_ticks(across, 3), size=7)
    axes.set_yticks(*_ticks(up, 5 if up.is_ordered else _MOST_BARS), size=7)
    axes.set_title(
        f"↑ {_shorten(up.name, 28)}\nblue {figure(-most, 2)} to orange {figure(most, 2, True)}",
        size=8,
    )
    axes.set_xlabel(f"{_shorten(across.name, 28)} →")
