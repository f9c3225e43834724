"""The grid of cells into which some rules' conditions cut a table model's domain.

A *table* has a number for each cell. It is an array with an axis for each column of the grid, of
length 1 where the number does not depend on that column.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.core.precision import Float
from glassfold.data.schema.columns import CategoryColumn
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.limits import check_limit
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.policy.rules import Relation, Rule
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.table.forest_inputs import feature_owners
from glassfold.tasks.table.layout import Layout
from glassfold.verification.domain import ABSENT, Domain
from glassfold.verification.guarantees.cases.numbering import MOST_CELLS

_MOST_AXES, _MOST_JOINT = 32, 2**24


class Split(NamedTuple):
    """How a tree finds a row's cell on one axis."""

    feature: int
    cuts: Floats
    cells: Ints  # up to each cut, then past the last, and then of a blank


@final
@dataclass(frozen=True)
class Axis:
    """One column's cells. A piece is a range of its values that no condition tells apart."""

    column: str
    place: int  # among the domain's variables
    firsts: Floats  # of each piece
    lasts: Floats
    covers: Bools  # cells × pieces
    order: Ints  # the cells that have an order, rising
    split: Split | None = None

    def __len__(self) -> int:
        return len(self.covers)

    def meeting(self, rule: Rule) -> Bools:
        """Tell which cells have a value that meets the rule's conditions on this column."""
        each = [c.holds(self.firsts) for c in rule.conditions if c.column == self.column]
        return np.asarray(self.covers[:, np.all(each, 0)].any(1) if each else [True])

    def merged(self, rules: Sequence[Rule]) -> "Axis":
        """Join the cells that no rule tells apart, unless they have an order."""
        if len(self.order):
            return self
        masks = np.column_stack([np.broadcast_to(self.meeting(r), len(self)) for r in rules])
        kinds, cells = np.unique(masks, axis=0, return_inverse=True)
        covers = np.array([self.covers[cells == i].any(0) for i in range(len(kinds))])
        split = self.split and self.split._replace(cells=cells[self.split.cells])
        return replace(self, covers=covers, split=split)


@final
@dataclass(frozen=True)
class Grid:
    axes: tuple[Axis, ...]

    @staticmethod
    def of(space: Space, rules: Sequence[Rule], has_every_value: bool = False) -> "Grid":
        """Return the grid over the columns that conditions name, or with a cell for every point."""
        conditions = [condition for rule in rules for condition in rule.conditions]
        columns = space.columns if has_every_value else dict.fromkeys(c.column for c in conditions)
        check_limit("The claims' `where`", len(columns), _MOST_AXES, "columns")
        axes = []
        for column in columns:
            field = space.fields[place := space.columns[column][0]]
            alone = Domain((field.variable,))
            if has_every_value or field.labels:
                firsts = lasts = alone.all_points(alone.box)[:, 0]
            else:
                allowed = (each.allowed for each in conditions if each.column == column)
                ends = [end for a in allowed for end in (a.starts, np.nextafter(a.stops, np.inf))]
                cuts = np.unique(np.concatenate([[-np.inf, ABSENT, np.inf], *ends]))
                pieces = map(field.variable.between, cuts[:-1], np.nextafter(cuts[1:], -np.inf))
                firsts, lasts = np.transpose([p.ends[[0, -1]] for p in pieces if not p.is_empty])
            has_order = [
                field.has_order_at(x) and (field.is_flag or not field.labels) for x in firsts
            ]
            covers, order = np.eye(len(firsts), dtype=bool), np.flatnonzero(has_order)
            axes.append(Axis(column, place, firsts, lasts, covers, order))
        return Grid(tuple(axes))

    def merged(self, rules: Sequence[Rule]) -> "Grid":
        return Grid(tuple(axis.merged(rules) for axis in self.axes))

    def as_read(self, space: Space, layout: Layout, dtype: Float) -> "Grid":
        """Return the grid of the cells that a network can tell apart. Such a cell may cover several
        pieces, as when a number rounds onto a condition's limit, or categories share a token."""
        return Grid(tuple(_as_read(axis, space, layout, dtype) for axis in self.axes))

    def along(self, i: int, values: np.ndarray) -> np.ndarray:
        return values.reshape([-1 if j == i else 1 for j in range(len(self.axes))])

    def region(self, rule: Rule) -> Bools:
        each = [self.along(i, axis.meeting(rule)) for i, axis in enumerate(self.axes)]
        if isinstance(rule, Relation) and rule.direction:
            each += [
                self.along(i, np.isin(np.arange(len(self.axes[i])), self.axes[i].order))
                for i in self._axes_of(rule)
            ]
        return functools.reduce(np.logical_and, _checked(each), np.ones([1] * len(self.axes), bool))

    def _axes_of(self, relation: Relation) -> list[int]:
        return [i for i, axis in enumerate(self.axes) if axis.column in relation.columns]

    def gathered(self, of_pieces: Floats) -> Floats:
        """Turn a table over the pieces into one with the greatest number in each cell."""
        for i, axis in enumerate(self.axes):
            each = (of_pieces.compress(row, i).max(i, initial=-np.inf) for row in axis.covers)
            of_pieces = np.stack([*each], i)
        return of_pieces

    def closure(
        self,
        floors: Floats,
        relations: Iterable[tuple[Relation, int]],
        loosen: Callable[[Floats, Relation], Floats] = lambda floors, _: floors,
    ) -> Floats:
        """Return the least table above `floors` that keeps the relations.

        Each comes with the direction in which a floor spreads along its column, or 0 for both.
        `loosen` lowers a floor by what the relation lets the score move.
        """
        relations, is_changed = [*relations], True
        while is_changed:
            is_changed = False
            for relation, direction in relations:
                if not (axes := [i for i in self._axes_of(relation) if floors.shape[i] > 1]):
                    continue
                inside, _ = _checked([self.region(relation), floors])
                spread = np.where(inside, floors, -np.inf)
                if direction:
                    lines, cells = np.moveaxis(spread, axes[0], 0), self.axes[axes[0]].order
                    lines[cells[::direction]] = np.maximum.accumulate(lines[cells[::direction]])
                else:
                    spread = loosen(spread.max(tuple(axes), keepdims=True), relation)
                if np.any(is_raised := inside & (spread > floors)):
                    floors, is_changed = (
                        without_idle_axes(np.where(is_raised, spread, floors)),
                        True,
                    )
        return floors

    def tree(self, table: Floats) -> DecisionTree:
        """Return one decision tree that gives each cell's number, from a forest's features."""
        check_limit("A claim, with those that bear on it,", table.size, MOST_CELLS, "cases")
        nodes, sets = list[Any](), dict[int, Floats]()

        def grow(part: Floats, cells: dict[int, Ints]) -> int:
            nodes.append((-1, -1, -1, 0.0, False, part.flat[0]))
            at, varying = len(nodes) - 1, (i for i in cells if np.any(part != part.take([0], i)))
            if (i := next(varying, None)) is None:
                return at
            split = self.axes[i].split
            assert split is not None
            feature, cuts, of_bins = split
            halves = np.array_split(np.arange(len(cells[i])), 2)
            is_first = np.isin(of_bins, cells[i][halves[0]])
            sides = (grow(part.take(half, i), cells | {i: cells[i][half]}) for half in halves)
            goes_left = is_first == is_first[0]  # the least values always go left
            nodes[at] = *[*sides][:: 1 if is_first[0] else -1], feature, 0.0, goes_left[-1], 0.0
            changes = cuts[np.diff(goes_left[:-1])]
            sets[at] = changes if len(changes) else np.array([np.inf])  # only blanks go right
            return at

        grow(table, {i: np.arange(size) for i, size in enumerate(table.shape) if size > 1})
        arrays: Any = map(np.array, zip(*nodes, strict=True))
        return DecisionTree(*arrays)._replace(sets=sets)


def _checked(tables: list[np.ndarray]) -> list[np.ndarray]:
    size = math.prod(np.broadcast_shapes(*(table.shape for table in tables)))
    check_limit("A claim, with those that bear on it,", size, _MOST_JOINT, "cases")
    return tables


def without_idle_axes(table: Floats) -> Floats:
    for i in range(table.ndim):
        table = first if np.all(table == (first := table.take([0], i))) else table
    return table


def _as_read(axis: Axis, space: Space, layout: Layout, dtype: Float) -> Axis:
    column = layout.columns[at := layout.names.index(axis.column)]
    feature, entry = (
        [*owners].index(at) for owners in (feature_owners(layout), layout.flat_owners)
    )

    def read(values: Floats) -> Floats:
        points = space.domain.box.lower.repeat(len(values), 0)
        points[:, axis.place] = values
        return space.encoders[0].encode(points)[:, entry].astype(dtype)

    firsts, lasts = read(axis.firsts), read(axis.lasts)
    if isinstance(column, CategoryColumn):
        tokens = np.arange(column.token_counts[0])
        order = np.array([*dict.fromkeys(firsts[axis.order])], int)
        split = Split(feature, tokens[1:] - 0.5, np.append(tokens, tokens[-1]))
        return replace(axis, covers=tokens[:, None] == firsts[None], order=order, split=split)
    is_blank = (axis.firsts == ABSENT) & column.has_missing
    # A cell starts with each piece, and just past one that ends where another goes on.
    is_within = (firsts[None] <= lasts[:, None]) & (lasts[:, None] < lasts[None]) & ~is_blank[None]
    past = np.nextafter(lasts[is_within.any(1) & ~is_blank], dtype.type(np.inf))
    starts = np.union1d(firsts[~is_blank], past)
    covers = (firsts[None] <= starts[:, None]) & (starts[:, None] <= lasts[None]) & ~is_blank[None]
    cuts, order = (
        np.nextafter(starts[1:], dtype.type(-np.inf)).astype(float),
        np.arange(len(starts)),
    )
    split = Split(feature, cuts, np.append(order, len(order) - 1 + is_blank.any()))
    covers = np.vstack([covers, is_blank]) if is_blank.any() else covers
    return replace(axis, covers=covers, order=order, split=split)
