"""Computes an additive network's shape functions (each input's effect), by running it."""

import calendar
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.core.term import Network
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.data.schema.targets import Classes, Target
from glassfold.drawing.shapes import ShapeAxis, ShapeFunction
from glassfold.ndarrays import Floats
from glassfold.tasks.features import MISSING, OTHER
from glassfold.tasks.outputs import explained
from glassfold.tasks.table.layout import Layout

_POINTS_OF_A_PAIR = 33


class _Entry(NamedTuple):
    axis: ShapeAxis
    embeddings: Floats  # at each point of the axis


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
    meaning, entries = (
        outputs.meanings[output] if outputs.meanings else "",
        _entries(net[0], layout, [*map(np.array, terms.knots)]),
    )

    def added(at: dict[int, Floats]) -> Floats:
        rows = np.repeat(average[None], 1 + len(next(iter(at.values()))), axis=0)
        for entry, embeddings in at.items():
            rows[1:, entry] = embeddings
        ys = np.asarray(outputs.net.batch(rows), float)[:, output]
        return ys[1:] - ys[0]

    alone = [added({i: entry.embeddings}) for i, entry in enumerate(entries)]
    shapes = [
        ShapeFunction((entry.axis,), x, meaning) for entry, x in zip(entries, alone, strict=True)
    ]
    for pair in terms.pairs:
        kept = [
            np.unique(np.linspace(0, len(alone[i]) - 1, _POINTS_OF_A_PAIR).round().astype(int))
            for i in pair
        ]
        grid = dict(zip(pair, np.meshgrid(*kept, indexing="ij"), strict=True))
        both = added({i: entries[i].embeddings[at.ravel()] for i, at in grid.items()})
        rest = both.reshape(*map(len, kept)) - sum(alone[i][at] for i, at in grid.items())
        axes = (entries[i].axis.at(x) for i, x in zip(pair, kept, strict=True))
        shapes.append(ShapeFunction(tuple(axes), rest, meaning))
    return shapes


def _entries(embeddings: Network, layout: Layout, knots: list[Floats]) -> list[_Entry]:
    numeric = (layout.columns[i] for i in layout.numeric)
    axes = [_number_axis(column, points) for column, points in zip(numeric, knots, strict=True)]
    axes += [axis for column in layout.columns for axis in _token_axes(column)]
    count = max(len(axis.points) for axis in axes)
    numbers = [np.column_stack([np.resize(points, count) for points in knots])] if knots else []
    tokens = (np.arange(count) % size for size in layout.known_sizes)
    vectors = np.asarray(embeddings.batch((*numbers, *tokens)))
    return [_Entry(axis, vectors[: len(axis.points), i]) for i, axis in enumerate(axes)]


def _number_axis(column: Column, knots: Floats) -> ShapeAxis:
    if isinstance(column, DateColumn):
        return ShapeAxis(
            column.name, np.round((knots + column.median) * 86400).astype("datetime64[s]")
        )
    return ShapeAxis(column.name, knots + getattr(column, "origin", 0))


def _token_axes(column: Column) -> list[ShapeAxis]:
    if isinstance(column, CategoryColumn):
        names = [name or MISSING for name in column.names] + [OTHER] * column.pools_rare
        return [ShapeAxis(column.name, np.array(names, object))]
    parts = {}
    if isinstance(column, DateColumn):
        parts = {"month": calendar.month_abbr[1:], "weekday": list(calendar.day_abbr)}
        parts |= {"hour": list(map(str, range(24)))} if column.has_hours else {}
    parts |= {"missing": ["no", "yes"]} if column.has_missing else {}
    return [
        ShapeAxis(f"{column.name}: {part}", np.array(names, object))
        for part, names in parts.items()
    ]
