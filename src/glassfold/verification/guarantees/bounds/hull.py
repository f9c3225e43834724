"""The convex hull of what a network's per-variable layers (its frontier) can output over a box of
inputs. A linear function has a tighter minimum over that hull than over an enclosing box."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box, end_to_end
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.guarantees.bounds.forest_cuts import Branching
from glassfold.verification.guarantees.bounds.frontier import Frontier


class LowerBound(NamedTuple):
    """A lower bound on a linear function of the network's output, written as `constant` plus one
    piecewise-linear term for each input variable. `costs` has each term's value at each of its
    breakpoints."""

    constant: Floats  # by part
    costs: Floats  # parts × slots
    gains: Floats  # parts × variables: roughly what splitting each may add to the bound
    points: Floats  # where the margin is thought to be least
    is_tuned: bool = False  # whether another tilt would give another bound
    branching: Branching | None = None  # if the network has forests

    def clipped(self, hull: "Hull", room: Floats) -> Box:
        """Shrink each box by cutting off parts where the bound is more than `room` above its
        least."""
        left = hull.parts if hull.frontier.is_stepwise else hull.clipped(self.costs, room)
        return self.branching.clipped(left, np.maximum(room, 0)) if self.branching else left


class Hull:
    """The convex hull of the outputs of a network's per-variable layers, over each box in `parts`.

    Each of those outputs is a piecewise-linear function of one input variable. Arrays here have a
    *slot* for each breakpoint that some box needs. In a box that does not contain the breakpoint,
    the slot stands for the box's nearer end. With `is_exact`, rounding is ignored.
    """

    def __init__(self, frontier: Frontier, parts: Box, is_exact: bool = False) -> None:
        self.frontier, self.parts, self.is_exact = frontier, parts, is_exact
        self.homes = parts.lower  # in a ball, the point of each box that is nearest to its centre
        (first, first_share), (last, last_share) = map(frontier.located, (parts.lower, parts.upper))
        lowest, highest = first.min(0), (last + (last_share > 0)).max(0)
        self.starts = np.cumsum(np.append(0, highest + 1 - lowest))[:-1]
        self.owners = np.repeat(np.arange(len(lowest)), highest + 1 - lowest)
        shifts = lowest - self.starts
        self.vertices = np.arange(len(self.owners)) + shifts[self.owners]
        reached = zip(frontier.tables, lowest - frontier.firsts[:-1], highest - lowest, strict=True)
        self._tables = [table[start : start + more + 1] for table, start, more in reached]
        self._ends = (first - shifts[None], first_share), (last - shifts[None], last_share)
        given = frontier.coordinates[None, self.vertices]
        self._is_below = given < parts.lower[:, self.owners]
        self._is_above = given > parts.upper[:, self.owners]
        self.coordinates = self._at_slots(given, parts.lower, parts.upper)
        body = frontier.body
        self.error = 2 * body.rounding.coefficient_share(body.entries) * frontier.magnitude
        self.error += 0 * frontier.error if is_exact else frontier.error

    def _at_slots(self, inner: Floats, first: Floats, last: Floats) -> Floats:
        above = np.where(self._is_above, last[..., self.owners], inner)
        return np.where(self._is_below, first[..., self.owners], above)

    def _at_ends(self, values: Floats) -> list[Floats]:
        """Interpolate values given at the breakpoints (queries × boxes × breakpoints) at the lower
        and the upper end of each variable's range in each box."""
        rows, ends = np.arange(len(self.parts.lower))[:, None], []
        for at, share in self._ends:
            ends.append(values[:, rows, at])
            if share.any():
                ends[-1] = (1 - share) * ends[-1] + share * values[:, rows, at + (share > 0)]
        return ends

    def at_slots(self, values: Floats) -> Floats:
        """Restrict piecewise-linear functions, given by their `values` at the breakpoints
        (functions × boxes × breakpoints), to each box. A breakpoint outside the box gets the
        function's value at the box's nearer end."""
        return self._at_slots(values, *self._at_ends(values))

    @cached_property
    def box(self) -> Box:
        """The bounds on each output of the per-variable layers, over each box of inputs."""
        frontier, is_inside = self.frontier, ~(self._is_below | self._is_above)[..., None]
        ends = frontier.interpolated(self.parts.lower), frontier.interpolated(self.parts.upper)
        lower, upper = np.minimum(*ends), np.maximum(*ends)
        for table, start, entries in zip(self._tables, self.starts, frontier.entries, strict=True):
            if len(table) > 2:
                inside = is_inside[:, start : start + len(table)]
                lower[:, entries] = (
                    np.where(inside, table, lower[:, None, entries])
                    .min(1)
                    .clip(None, lower[:, entries])
                )
                upper[:, entries] = (
                    np.where(inside, table, upper[:, None, entries])
                    .max(1)
                    .clip(upper[:, entries], None)
                )
        box = end_to_end([Box(lower, upper), self.forest_box])
        return box.widened(0 * self.error if self.is_exact else self.error)

    @cached_property
    def forest_box(self) -> Box:
        return self.frontier.forests.interval(self.parts)

    def least_of_forests(self, a: Floats) -> Floats | float:
        """Return a lower bound on what the forests' outputs add to `a · z`."""
        on_forests = a[..., self.frontier.of_forests]
        return np.vecdot(on_forests, self.forest_box.corner(on_forests)) if on_forests.size else 0

    @cached_property
    def widths(self) -> Floats:
        """A rough estimate of how far each variable can move the network's output within each
        box."""
        if self.frontier.is_stepwise:
            return np.zeros(self.parts.lower.shape)
        moves = np.nan_to_num(self.box.radius) * self.frontier.influence[None]
        return np.column_stack([moves[:, entries].sum(1) for entries in self.frontier.entries])

    def _at_vertices(self, a: Floats) -> Floats:
        flat, costs = a.reshape(-1, a.shape[-1]), np.empty((*a.shape[:-1], len(self.owners)))
        rows, each = costs.reshape(len(flat), -1), (self._tables, self.starts)
        for table, start, entries in zip(*each, self.frontier.entries, strict=True):
            np.matmul(flat[:, entries], table.T, out=rows[:, start : start + len(table)])
        return costs

    def costs(self, a: Floats) -> Floats:
        """Return each variable's contribution to `a · z` at each of its breakpoints, where `z` is
        the output of the per-variable layers. The result is queries × boxes × breakpoints."""
        return self.at_slots(self._at_vertices(a))

    def lowest(self, costs: Floats) -> Floats:
        """Given a number (`costs`) at each breakpoint of each variable, return each variable's
        minimum."""
        return np.minimum.reduceat(costs, self.starts, axis=-1)

    def least(self, a: Floats) -> Floats:
        """Return a lower bound on `a · z` over each box of inputs, where `z` is the output of the
        network's per-variable layers. It allows for rounding."""
        costs = self._at_vertices(a)
        ends = np.minimum(*self._at_ends(costs))
        costs += np.where(self._is_below | self._is_above, np.inf, 0)
        least = np.minimum(self.lowest(costs), ends).sum(-1) + self.least_of_forests(a)
        return least - abs(a) @ self.error

    def corner(self, a: Floats) -> Floats:
        points = self.cheapest(self.costs(a))
        tabulated = self.frontier.interpolated(points.reshape(-1, points.shape[-1]))
        of_forests = self.forest_box.corner(a[..., self.frontier.of_forests])
        return np.concatenate(
            [tabulated.reshape(*a.shape[:-1], tabulated.shape[1]), of_forests], -1
        )

    def chosen(self, costs: Floats) -> Ints:
        """Given a number (`costs`) at each breakpoint of each variable, return the index of the
        breakpoint at which each variable has its minimum."""
        is_dearer = costs > self.lowest(costs)[..., self.owners]
        return self.lowest(np.where(is_dearer, len(self.owners), np.arange(len(self.owners))))  # type: ignore[return-value]

    def cheapest(self, costs: Floats) -> Floats:
        """Return the input in each box that minimises a sum of piecewise-linear terms, one for each
        variable. `costs` has each term's values at its breakpoints."""
        return self.coordinates[np.arange(len(self.coordinates))[:, None], self.chosen(costs)]

    def lowest_point(self, costs: Floats) -> Floats:
        """Return a point of each box at which a sum of terms is about as low as the hull allows."""
        return self.cheapest(costs)

    def weights(self, points: Floats) -> Floats:
        """Return the weights of the `vertices` that interpolate at a point of each box."""
        at, shares = self.frontier.located(points)
        at, rows = at + (self.starts - self.vertices[self.starts]), np.arange(len(points))[:, None]
        weights = np.zeros((len(points), len(self.owners)))
        weights[rows, at + (shares > 0)] = shares
        weights[rows, at] = 1 - shares
        return weights

    def clipped(self, costs: Floats, room: Floats) -> Box:
        """Shrink each variable's range in each box, by cutting off the ends where its term of a
        lower bound is more than `room` above the term's minimum. `costs` has the terms' values at
        the breakpoints."""
        excess = costs - self.lowest(costs)[:, self.owners] - np.maximum(room, 0)[:, None]
        slots, rows = np.arange(len(self.owners)), np.arange(len(costs))[:, None]
        stops = np.append(self.starts[1:], len(slots)) - 1

        def end(sign: int, outermost: Ints) -> Floats:
            kept = sign * self.lowest(np.where(excess > 0, len(slots), sign * slots)).astype(int)
            beyond = kept - sign * (kept != outermost[None])
            inner, outer = excess[rows, kept], excess[rows, beyond]
            share = np.nan_to_num(inner / (inner - outer) + 1e-9, nan=1).clip(0, 1)
            first, last = self.coordinates[rows, kept], self.coordinates[rows, beyond]
            return np.nextafter(first + share * (last - first), -sign * np.inf)

        return self.parts.cut(Box(end(1, self.starts), end(-1, stops)))


@final
class Ball(Hull):
    """The convex hull of the per-variable layers' outputs, over only the inputs within a radius of
    some point. The radius limits the sum of the variables' changes from that point, so only a few
    variables can move far at once, which a box cannot express."""

    def __init__(
        self, frontier: Frontier, parts: Box, distances: Callable[[Hull], Floats], radii: Floats
    ) -> None:
        super().__init__(frontier, parts)
        self.distances = distances(self)
        self.beyond = self.distances - self.lowest(self.distances)[:, self.owners]
        self.room = np.maximum(radii - self.lowest(self.distances).sum(1), 0)
        self.homes = self.cheapest(self.distances)

    def least(self, a: Floats) -> Floats:
        """Return a lower bound on `a · z` for inputs within this ball's radius of its centre, where
        `z` is the output of the per-variable layers. It tries a few Lagrange multipliers for the
        limit on distance."""
        costs, beyond = self.costs(a), self.beyond[None]
        least = self.lowest(costs).sum(-1)
        if np.isfinite(self.room).all():
            staying = self.lowest(np.where(beyond > 0, np.inf, costs))[..., self.owners]
            # The largest useful multiplier: above it, no move is worth its distance.
            largest = ((staying - costs) / np.where(beyond > 0, beyond, np.inf)).max(-1).clip(0)
            for lam in (largest * share for share in (0.6, 0.2, 0.05)):
                total = self.lowest(costs + lam[..., None] * beyond).sum(-1)
                least = np.fmax(least, total - lam * self.room[None] * (1 + 1e-9))
        return least + self.least_of_forests(a) - abs(a) @ self.error

    def lowest_point(self, costs: Floats) -> Floats:
        """Make the moves that lower the sum most for their distance, while the room lasts."""
        savings = self.lowest(np.where(self.beyond > 0, np.inf, costs))[:, self.owners] - costs
        price = (savings / np.where(self.beyond > 0, self.beyond, np.inf)).max(1, keepdims=True) / 8
        for factor in (3, 1.7, 1.3):
            chosen = self.chosen(costs + price * self.beyond)
            is_over = np.take_along_axis(self.beyond, chosen, 1).sum(1) > self.room
            price *= np.where(is_over, factor, 1 / factor)[:, None]
        return self.cheapest(costs + price * self.beyond)
