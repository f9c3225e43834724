"""Computes an additive network's shape functions (each input's effect), by running it."""

import calendar
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.core.term import Network
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.data.schema.targets import Classes, Target
from glassfold.drawing.shapes import ShapeAxis, ShapeFunction
from glassfold.ndarrays import Floats
from glassfold.tasks.features import MISSING, OTHER
from glassfold.tasks.outputs import explained
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.measuring import Effects, embed_each

_POINTS_OF_A_PAIR = 33


@final
@dataclass(frozen=True)
class Terms:
    """The structure of an additive network, which sums the effects of single inputs and of pairs.

    `knots` has the bin edges of each numeric column. `pairs` has the indices of each two inputs
    (encoded columns) that have a joint effect.
    """

    knots: tuple[tuple[float, ...], ...]  # of each number
    pairs: tuple[tuple[int, int], ...]

    @staticmethod
    def of(knots: list[Floats], pairs: tuple[tuple[int, int], ...]) -> "Terms":
        return Terms(tuple(tuple(each.tolist()) for each in knots), pairs)


def shapes_of(
    net: Network, target: Target, layout: Layout, terms: Terms, average: Floats
) -> list[ShapeFunction]:
    """Return the shape functions: what each input, or pair of inputs, adds to the prediction.

    The other inputs are held at their average. For a classifier the output is the log-odds of the
    positive class, or of the first class if none is positive.
    """
    outputs = explained(target, net[1:])
    output = (target.positive_class or 0) if isinstance(target, Classes) else 0
    meaning, knots = (
        outputs.meanings[output] if outputs.meanings else "",
        [*map(np.array, terms.knots)],
    )
    numeric = (layout.columns[i] for i in layout.numeric)
    axes = [_number_axis(column, points) for column, points in zip(numeric, knots, strict=True)]
    axes += [_token_axis(column, part) for column in layout.columns for part in token_parts(column)]
    points = embed_each(net[0].batch, len(knots), [*knots, *map(np.arange, layout.known_sizes)])
    effects = Effects(lambda rows: np.asarray(outputs.net.batch(rows), float), average, points)
    shapes = [ShapeFunction((a,), effects.alone(i)[:, output], meaning) for i, a in enumerate(axes)]
    for pair in terms.pairs:
        evenly = (np.linspace(0, len(points[i]) - 1, _POINTS_OF_A_PAIR) for i in pair)
        kept = {i: np.unique(at.round().astype(int)) for i, at in zip(pair, evenly, strict=True)}
        both = tuple(axes[i].at(at) for i, at in kept.items())
        shapes.append(ShapeFunction(both, effects.together(kept)[..., output], meaning))
    return shapes


def token_parts(column: Column) -> list[str]:
    """Say what each of a column's tokens tells of its cell."""
    if isinstance(column, CategoryColumn):
        return ["category"]
    if isinstance(column, DateColumn):
        return ["month", "weekday", *["hour"] * column.has_hours, *["missing"] * column.has_missing]
    return ["missing"] * column.has_missing


def _number_axis(column: Column, knots: Floats) -> ShapeAxis:
    if isinstance(column, DateColumn):
        return ShapeAxis(
            column.name, np.round((knots + column.median) * 86400).astype("datetime64[s]")
        )
    return ShapeAxis(column.name, knots + getattr(column, "origin", 0))


def _token_axis(column: Column, part: str) -> ShapeAxis:
    if isinstance(column, CategoryColumn):
        names = [name or MISSING for name in column.names] + [OTHER] * column.pools_rare
        return ShapeAxis(column.name, np.array(names, object))
    values = {"month": calendar.month_abbr[1:], "weekday": list(calendar.day_abbr)}
    values |= {"hour": list(map(str, range(24))), "missing": ["no", "yes"]}
    return ShapeAxis(f"{column.name}: {part}", np.array(values[part], object))
