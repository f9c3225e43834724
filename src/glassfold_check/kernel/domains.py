"""The inputs that a statement is about: the values of each variable, and limits on their sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from glassfold_check.kernel.intervals import Bools, Box, Floats, Ints
from glassfold_check.reading import require

MISSING = 2.0**1000  # a blank cell. It is above every number, so it is one more span, the last
MOST_LISTED = 2**10  # inputs that one step of a proof may list


@dataclass(frozen=True, eq=False)
class Variable:
    """The floats in some sorted, disjoint spans. With a `step`, a span that has a width holds only
    its ends and the multiples of the step. A step is a whole number or the reciprocal of one."""

    starts: Floats
    stops: Floats
    step: float = 0.0
    is_real: bool = False  # whether it also takes the real numbers between floats

    @staticmethod
    def among(values: Floats) -> "Variable":
        return Variable(values.astype(float), values.astype(float))

    @cached_property
    def ends(self) -> Floats:
        return np.union1d(self.starts, self.stops)

    def _multiple(self, counts: Floats) -> Floats:
        return counts * self.step if self.step >= 1 else counts / round(1 / self.step)

    def up(self, x: Floats) -> Floats:
        """Return the least value that is at least `x`, or ∞ if there is none."""
        at = np.minimum(self.stops.searchsorted(x), len(self.stops) - 1)
        starts, stops, found = self.starts[at], self.stops[at], x
        if self.step:
            counts = np.rint(np.clip(x, -1e200, 1e200) / self.step)
            found = np.minimum(self._multiple(counts + (self._multiple(counts) < x)), stops)
        return np.where(x <= starts, starts, np.where(x <= stops, found, np.inf))

    def down(self, x: Floats) -> Floats:
        return -self._mirrored.up(-x)

    @cached_property
    def _mirrored(self) -> "Variable":
        return replace(self, starts=-self.stops[::-1], stops=-self.starts[::-1])

    def joins(self, vertices: Floats) -> Bools:
        """Tell for each of some sorted values whether there are others between it and the next."""
        nexts = np.append(vertices[1:], vertices[-1])
        return self.up(np.nextafter(vertices, np.inf)) < nexts

    def count(self, low: Floats, high: Floats) -> Floats:
        """Return roughly how many values lie from each `low` to each `high`."""
        widths = np.minimum(self.stops, high[:, None]) - np.maximum(self.starts, low[:, None])
        inner = np.maximum(widths, 0) / self.step if self.step else np.where(widths > 0, np.inf, 0)
        return np.sum(inner + (widths >= 0), axis=1)

    def values(self, low: float = -np.inf, high: float = np.inf) -> Floats:
        """List the values from `low` to `high`. If those are equal, that is the one value."""
        if low == high:
            return np.array([low])
        count = self.count(np.array([low]), np.array([high]))[0]
        require(count <= MOST_LISTED, "a column has too many values to list")
        starts, stops = np.maximum(self.starts, low), np.minimum(self.stops, high)
        found = [starts[starts <= stops], stops[starts <= stops]]
        for start, stop in zip(starts[starts < stops], stops[starts < stops], strict=True):
            counts = np.arange(np.floor(start / self.step), np.ceil(stop / self.step) + 1)
            found.append(np.clip(self._multiple(counts), start, stop))
        values = np.unique(np.concatenate(found))
        return values[self.up(values) == values]

    def apart(self, value: float) -> "Variable":
        """Return the same values, with this one in a span of its own."""
        around = (
            [-np.inf, value, np.nextafter(value, np.inf)],
            [np.nextafter(value, -np.inf), value, np.inf],
        )
        starts = self.up(np.maximum.outer(around[0], self.starts).ravel())
        stops = self.down(np.minimum.outer(around[1], self.stops).ravel())
        return replace(self, starts=starts[starts <= stops], stops=stops[starts <= stops])


class Dependent(NamedTuple):
    """A variable that follows from another, as a month does from a date. Over a range of at most
    `reach`, the function only rises, except that it may start again once."""

    variable: int
    parent: int
    function: Callable[[Floats], Floats]
    reach: float


class Budget(NamedTuple):
    """A limit on a sum with a term for each of some variables. Each term is linear on each span."""

    terms: dict[int, Callable[[Floats], Floats]]
    limit: float


class Slots(NamedTuple):
    """The points of a variable at which a function of it is least, in each of some parts, if it is
    linear between vertices. They are the part's two ends and the vertices between them."""

    vertices: Ints  # parts × slots. The first and the last may lie just outside the part
    points: Floats
    before: Ints  # the vertex at or before each point
    shares: Floats  # how far each is from there to the next

    def of(self, polyline: Floats) -> Floats:
        """Interpolate a polyline of vertices × entries, which gives parts × slots × entries."""
        values, inner = polyline.take(self.before, 0), np.nonzero(self.shares)
        if len(inner[0]):
            values[inner] += self.shares[inner][:, None] * (
                polyline[self.before[inner] + 1] - values[inner]
            )
        return values


@dataclass(frozen=True, eq=False)
class Domain:
    variables: Sequence[Variable]
    dependents: Sequence[Dependent] = ()
    budgets: Sequence[Budget] = ()
    vertices: Sequence[Floats] = ()  # of each variable: its ends, and where a polyline may bend

    def __len__(self) -> int:
        return len(self.variables)

    @cached_property
    def free(self) -> list[int]:
        """The variables that follow from no other."""
        return sorted(set(range(len(self))) - {dependent.variable for dependent in self.dependents})

    def narrowed(self, box: Box) -> Box:
        """Move the ends of some boxes inward to values that the variables can take. A box that
        holds no input gets a lower end above its upper end."""
        require(not np.isnan([box.lower, box.upper]).any(), "a part's end is no number")
        lower = np.transpose([v.up(x) for v, x in zip(self.variables, box.lower.T, strict=True)])
        upper = np.transpose([v.down(x) for v, x in zip(self.variables, box.upper.T, strict=True)])
        for variable, parent, function, reach in self.dependents:
            widths = upper[:, parent] - lower[:, parent]
            rows = np.flatnonzero((widths >= 0) & (widths <= reach))
            first, last = function(lower[rows, parent]), function(upper[rows, parent])
            rows, first, last = rows[first <= last], first[first <= last], last[first <= last]
            lower[rows, variable] = np.maximum(lower[rows, variable], first)
            upper[rows, variable] = np.minimum(upper[rows, variable], last)
        return Box(lower, upper)

    @cached_property
    def _gaps(self) -> list[Floats]:
        return [np.append(given[1:], np.inf) - given for given in self.vertices]

    def slots(self, variable: int, ends: Box) -> Slots:
        given = self.vertices[variable]
        first, last = given.searchsorted(ends.lower, "right") - 1, given.searchsorted(ends.upper)
        last = np.where(ends.lower == ends.upper, first, last)
        vertices = np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None])
        points = np.minimum(np.maximum(given[vertices], ends.lower[:, None]), ends.upper[:, None])
        before = vertices - (points < given[vertices])
        shares = (points - given[before]) / self._gaps[variable][before]
        return Slots(vertices, points, before, shares)

    def points(self, box: Box, most: int = MOST_LISTED) -> Floats:
        """List the values of the free variables in one box that keep within the budgets."""
        points, limits = box.lower[None], np.array([budget.limit for budget in self.budgets])
        spent = np.zeros((1, len(limits)))
        for i in self.free:
            values = self.variables[i].values(box.lower[i], box.upper[i])
            costs = [budget.terms.get(i, np.zeros_like)(values) for budget in self.budgets]
            totals = spent[:, None] + np.reshape(costs, (len(limits), len(values))).T
            old, new = np.nonzero((totals <= limits).all(2))
            require(len(old) <= most, "there are too many to list")
            points, spent = points[old], totals[old, new]
            points[:, i] = values[new]
        return points
