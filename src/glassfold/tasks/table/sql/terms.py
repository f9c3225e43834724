"""Writes a weighted sum of terms in SQL, with one table for each input and for each pair of inputs.

An additive network has thousands of ramps and of products. All the ramps of one number add up to a
line through its knots, and all the products of two inputs to a grid. Both are interpolated.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias, final

import numpy as np

from glassfold.limits import SQL_TABLE_ENTRIES, check_limit
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.positions import path_through
from glassfold.tasks.table.sql.query import Query, joined

_SAME_KNOT = 1e-6  # of a ramp's width, which was rounded to float32


class Computed(NamedTuple):
    """A term that is any SQL."""

    sql: str


class Ramp(NamedTuple):
    """The term `gain · variable + bias`, clipped to lie between 0 and 1."""

    variable: str
    gain: float
    bias: float


class Embedded(NamedTuple):
    """A term that has a value for each value of a token."""

    variable: str
    values: Floats


class Sum(NamedTuple):
    constant: float
    terms: Ints  # their numbers among the `Terms`
    weights: Floats


class Pair(NamedTuple):
    """The product of two sums, each of the ramps or the embedding of one variable."""

    first: Sum
    second: Sum


Term: TypeAlias = Computed | Ramp | Embedded | Pair


class _Place(NamedTuple):
    """A row's place among a variable's points, in SQL."""

    point: str  # the last that it has reached
    share: str | None  # of the way to the next, unless that is always 0


@final
class Terms:
    """The terms that a graph's values are sums of."""

    def __init__(self, query: Query) -> None:
        self.query, self.all = query, list[Term]()
        self._ramps: dict[str, list[Ramp]] = defaultdict(list)
        self._factors: dict[str, list[Sum]] = defaultdict(list)  # of pairs, by their variable
        self._known_knots: dict[str, Floats] = {}
        self._known_grids: dict[str, tuple[Ints, _Place]] = {}

    def add(self, term: Term) -> Sum:
        if isinstance(term, Ramp):
            self._ramps[term.variable].append(term)
            self._known_knots.pop(term.variable, None)
            self._known_grids.pop(term.variable, None)
        for factor in term if isinstance(term, Pair) else ():
            self._factors[variable := self._variable(factor)].append(factor)
            self._known_grids.pop(variable, None)
        self.all.append(term)
        return Sum(0.0, np.array([len(self.all) - 1]), np.ones(1))

    def is_shape(self, total: Sum) -> bool:
        """Tell whether a sum has only the ramps, or only the embedding, of one variable."""
        terms = [self.all[i] for i in total.terms]
        shapes = [term for term in terms if isinstance(term, Ramp | Embedded)]
        return len(shapes) == len(terms) and len({shape.variable for shape in shapes}) == 1

    def columns_of(self, total: Sum) -> set[str]:
        """Return the table's columns that a sum depends on."""
        each = (
            self.columns_of(term.first) | self.columns_of(term.second)
            if isinstance(term, Pair)
            else self.query.columns_of(term[0])
            for term in (self.all[i] for i in total.terms)
        )
        return set[str]().union(*each)

    def write(self, total: Sum) -> str:
        constant = [self.query.number(total.constant)] * bool(
            total.constant or not len(total.terms)
        )
        return joined("+", [*self._parts(total), *constant])

    def _parts(self, total: Sum) -> Iterator[str]:
        singles: dict[str, list[int]] = defaultdict(list)
        pairs: dict[tuple[str, str], list[tuple[Pair, float]]] = defaultdict(list)
        for at, (i, weight) in enumerate(zip(total.terms, total.weights, strict=True)):
            if isinstance(term := self.all[i], Computed):
                yield term.sql if weight == 1 else f"{self.query.number(weight)} * ({term.sql})"
            elif isinstance(term, Pair):
                pairs[self._variable(term.first), self._variable(term.second)].append(
                    (term, weight)
                )
            else:
                singles[term.variable].append(at)
        for variable, its in singles.items():
            shape = self._at_points(Sum(0.0, total.terms[its], total.weights[its]))
            yield self._along(shape, self._place(variable))
        for (first, second), products in pairs.items():
            yield self._grid(first, second, products)

    def _variable(self, shape: Sum) -> str:
        return str(self.all[shape.terms[0]][0])

    def _knots(self, variable: str) -> Floats:
        if variable not in self._known_knots:
            _, gains, biases = map(np.array, zip(*self._ramps[variable], strict=True))
            starts, ends = np.unique(-biases / gains), (1 - biases) / gains
            after = np.minimum(starts.searchsorted(ends), len(starts) - 1)
            gaps = np.abs(ends - starts[[after, np.maximum(after - 1, 0)],]).min(0)
            self._known_knots[variable] = np.union1d(starts, ends[gaps * abs(gains) > _SAME_KNOT])
        return self._known_knots[variable]

    def _at_points(self, shape: Sum) -> Floats:
        """Evaluate a sum that `is_shape` at each knot of its number, or each value of its token."""
        terms = [self.all[i] for i in shape.terms]
        if ramps := [term[1:] for term in terms if isinstance(term, Ramp)]:
            gains, biases = np.array(ramps).T[:, :, None]
            each = np.clip(gains * self._knots(self._variable(shape))[None] + biases, 0, 1)
        else:
            each = np.array([term.values for term in terms if isinstance(term, Embedded)])
        return shape.weights @ each + shape.constant

    def _place(self, variable: str) -> _Place:
        if variable not in self._ramps:
            return _Place(variable, None)
        number, knots = self.query.number, self._knots(variable).tolist()
        widths = map(number, np.diff(knots))  # one is added before dividing, against underflow
        pieces = (
            f"({variable} - {number(start)} + {width}) / {width} + {i - 1}"
            for i, (start, width) in enumerate(zip(knots, widths, strict=False))
        )
        positions = [number(0), *pieces, number(len(knots) - 1)]
        return self._place_at(self.query.by_range(variable, knots, positions))

    def _place_at(self, position: str) -> _Place:
        x = self.query.let(position)
        return _Place(*map(self.query.let, (f"CAST(floor({x}) AS INTEGER)", f"{x} - floor({x})")))

    def _along(self, values: Floats, place: _Place, index: str | None = None) -> str:
        """Interpolate along the last axis of `values`. `index` is into all of them, end to end."""
        start = self.query.at(values.ravel(), index or place.point)
        rises = np.diff(values, append=values[..., -1:])
        if place.share is None or not rises.any():
            return start
        return f"({start} + {self.query.at(rises.ravel(), index or place.point)} * {place.share})"

    def _corners(self, variable: str) -> tuple[Ints, _Place]:
        """Return the few points of a variable between which all its pairs are straight."""
        if variable not in self._known_grids:
            factors = self._factors[variable]
            features = np.column_stack([*map(self._at_points, factors)])
            features /= np.where((spans := np.ptp(features, axis=0)) > 0, spans, 1)[None]
            order, place = np.arange(len(features)), self._place(variable)
            if place.share is None:  # a token's values lie in the order of their embeddings
                read = np.unique(np.concatenate([factor.terms for factor in factors]))
                order = np.argsort(self._at_points(Sum(0.0, read, np.ones(len(read)))))
            corners, positions = path_through(features, order)
            coarse = self._place_at(self._along(positions, place))
            is_whole = place.share is None and not np.any(positions % 1)
            self._known_grids[variable] = (
                corners,
                _Place(coarse.point, None) if is_whole else coarse,
            )
        return self._known_grids[variable]

    def _grid(self, first: str, second: str, products: list[tuple[Pair, float]]) -> str:
        (rows, down), (columns, across) = self._corners(first), self._corners(second)
        check_limit("A pair's table", len(rows) * len(columns), SQL_TABLE_ENTRIES, "entries")
        left = np.array([weight * self._at_points(pair.first)[rows] for pair, weight in products])
        values = left.T @ np.array([self._at_points(pair.second)[columns] for pair, _ in products])
        index = f"{down.point} * {len(columns)} + {across.point}"
        start = self._along(values, across, index)
        if down.share is None:
            return start
        rises = np.diff(values, axis=0, append=values[-1:])
        return f"({start} + {self._along(rises, across, index)} * {down.share})"
