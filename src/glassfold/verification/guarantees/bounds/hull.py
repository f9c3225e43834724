"""The convex hull of what some parts of a domain give at the frontier, and floors on it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.guarantees.bounds.frontier import Frontier


class Floor(NamedTuple):
    """A lower bound on a margin that is a sum: the `constant`, and for each variable its cost,
    which runs straight from one slot to the next."""

    constant: Floats  # by part
    costs: Floats  # parts × slots
    gains: Floats  # parts × variables: roughly what splitting each may add to the bound
    points: Floats  # where the margin is thought to be least
    is_tuned: bool = False  # whether another tilt would give another floor


class Hull:
    """A *slot* is a vertex that one of the parts reaches. In a part that ends before it, the slot
    stands for that end. If it `is_exact`, the network's rounding is left out."""

    def __init__(self, frontier: Frontier, parts: Box, is_exact: bool = False) -> None:
        self.frontier, self.parts, self.is_exact = frontier, parts, is_exact
        (first, first_share), (last, last_share) = map(frontier.located, (parts.lower, parts.upper))
        lowest, highest = first.min(0), (last + (last_share > 0)).max(0)
        self.starts = np.cumsum(np.append(0, highest + 1 - lowest))[:-1]
        self.owners = np.repeat(np.arange(len(lowest)), highest + 1 - lowest)
        shifts = lowest - self.starts
        self.vertices = np.arange(len(self.owners)) + shifts[self.owners]
        own = zip(frontier.tables, lowest - frontier.firsts[:-1], highest - lowest, strict=True)
        self._tables = [table[start : start + more + 1] for table, start, more in own]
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
        """From queries × parts × vertices to queries × parts × variables, at each end."""
        rows, found = np.arange(len(self.parts.lower))[:, None], []
        for at, share in self._ends:
            found.append(values[:, rows, at])
            if share.any():
                found[-1] = (1 - share) * found[-1] + share * values[:, rows, at + (share > 0)]
        return found

    def at_slots(self, values: Floats) -> Floats:
        """From queries × parts × what the slots' vertices have, to what the slots have."""
        return self._at_slots(values, *self._at_ends(values))

    @cached_property
    def box(self) -> Box:
        """Of the frontier."""
        frontier, is_inside = self.frontier, ~(self._is_below | self._is_above)[..., None]
        ends = frontier.at(self.parts.lower), frontier.at(self.parts.upper)
        lower, upper = np.minimum(*ends), np.maximum(*ends)
        for table, start, entries in zip(self._tables, self.starts, frontier.entries, strict=True):
            if len(table) > 2:
                own = is_inside[:, start : start + len(table)]
                lower[:, entries] = (
                    np.where(own, table, lower[:, None, entries])
                    .min(1)
                    .clip(None, lower[:, entries])
                )
                upper[:, entries] = (
                    np.where(own, table, upper[:, None, entries])
                    .max(1)
                    .clip(upper[:, entries], None)
                )
        return Box(lower, upper).widened(0 * self.error if self.is_exact else self.error)

    @cached_property
    def widths(self) -> Floats:
        """Parts × variables: how far each can move the output, by the sizes of the weights."""
        moves = np.nan_to_num(self.box.radius) * self.frontier.influence[None]
        return np.column_stack([moves[:, entries].sum(1) for entries in self.frontier.entries])

    def _at_vertices(self, a: Floats) -> Floats:
        flat, found = a.reshape(-1, a.shape[-1]), np.empty((*a.shape[:-1], len(self.owners)))
        rows, each = found.reshape(len(flat), -1), (self._tables, self.starts)
        for table, start, entries in zip(*each, self.frontier.entries, strict=True):
            np.matmul(flat[:, entries], table.T, out=rows[:, start : start + len(table)])
        return found

    def costs(self, a: Floats) -> Floats:
        """Queries × parts × slots: what each variable adds to `a · frontier`."""
        return self.at_slots(self._at_vertices(a))

    def lowest(self, costs: Floats) -> Floats:
        """From slots to variables."""
        return np.minimum.reduceat(costs, self.starts, axis=-1)

    def least(self, a: Floats) -> Floats:
        """Of `a · frontier`: this is how CROWN concretises."""
        costs = self._at_vertices(a)
        ends = np.minimum(*self._at_ends(costs))
        costs += np.where(self._is_below | self._is_above, np.inf, 0)
        return np.minimum(self.lowest(costs), ends).sum(-1) - abs(a) @ self.error

    def corner(self, a: Floats) -> Floats:
        points = self.cheapest(self.costs(a))
        return self.frontier.at(points.reshape(-1, points.shape[-1])).reshape(a.shape)

    def chosen(self, costs: Floats) -> Ints:
        """The slot of each variable that costs least."""
        is_dearer = costs > self.lowest(costs)[..., self.owners]
        return self.lowest(np.where(is_dearer, len(self.owners), np.arange(len(self.owners))))  # type: ignore[return-value]

    def cheapest(self, costs: Floats) -> Floats:
        """The point that costs least."""
        return self.coordinates[np.arange(len(self.coordinates))[:, None], self.chosen(costs)]

    def clipped(self, costs: Floats, room: Floats) -> Box:
        """The parts, less the ends where one variable costs more than `room` above its least."""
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
    """Only those points of the parts whose `distances`, a sum over the variables, are within a
    radius. So few variables can move far at once, which a box cannot say."""

    def __init__(
        self, frontier: Frontier, parts: Box, distances: Callable[[Hull], Floats], radii: Floats
    ) -> None:
        super().__init__(frontier, parts)
        self.distances = distances(self)
        self._beyond = self.distances - self.lowest(self.distances)[:, self.owners]
        self._room = np.maximum(radii - self.lowest(self.distances).sum(1), 0)

    def least(self, a: Floats) -> Floats:
        """By Lagrange's method, at a few prices. At the highest, no move is worth its distance."""
        costs, beyond = self.costs(a), self._beyond[None]
        least = self.lowest(costs).sum(-1)
        if np.isfinite(self._room).all():
            staying = self.lowest(np.where(beyond > 0, np.inf, costs))[..., self.owners]
            dearest = ((staying - costs) / np.where(beyond > 0, beyond, np.inf)).max(-1).clip(0)
            for price in (dearest * share for share in (0.6, 0.2, 0.05)):
                found = self.lowest(costs + price[..., None] * beyond).sum(-1)
                least = np.fmax(least, found - price * self._room[None] * (1 + 1e-9))
        return least - abs(a) @ self.error
