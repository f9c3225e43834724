"""Renumbers categories so that those which an ensemble treats alike are neighbours.

Branch and bound splits a variable's values into two runs. Each is narrower, and so gets a tighter
bound, if like values lie together.
"""

from typing import final

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.members import find_members

_FEWEST, _MOST = 3, 512  # values of a variable


def _by_likeness(points: Floats) -> Ints:
    """Order points by halving them again and again, across their first principal component."""
    if len(points) < _FEWEST:
        return np.arange(len(points))
    centred = points - points.mean(0)
    order = np.argsort(np.linalg.eigh(centred @ centred.T)[1][:, -1], kind="stable")
    halves = np.split(order, [(len(order) + 1) // 2])
    return np.concatenate([half[_by_likeness(points[half])] for half in halves])


@final
class Relabelling:
    """The same network on the same domain, as a `frontier` in which the values of each category
    stand for one another. A network that is no ensemble stays as it is."""

    def __init__(self, frontier: Frontier) -> None:
        domain, network, members = frontier.domain, frontier.network, find_members(frontier)
        tied = {i for tie in domain.ties for i in (tie.variable, *tie.parents)}
        self._values, self._orders = frontier.vertices, dict[int, Ints]()
        for i, variable in enumerate(domain.variables):
            is_category = not variable.has_spans and i not in tied
            if members and is_category and _FEWEST <= len(variable.starts) <= _MOST:
                effects = members.table[:, frontier.firsts[i] : frontier.firsts[i + 1]]
                self._orders[i] = _by_likeness(np.hstack([*effects]))
        relabelled = network._replace(
            encode=lambda points: network.encode(self.original(points)),
            run=lambda points: network.run(self.original(points)),
        )
        self.frontier = Frontier(domain, relabelled) if self._orders else frontier

    @property
    def rankings(self) -> dict[int, Floats]:
        """The values of each category that was renumbered, with like ones next to each other."""
        return {i: self._values[i][order] for i, order in self._orders.items()}

    def _moved(self, points: Floats, orders: dict[int, Ints]) -> Floats:
        points = points.copy()
        for i, order in orders.items():
            points[..., i] = self._values[i][order[self._values[i].searchsorted(points[..., i])]]
        return points

    def original(self, points: Floats) -> Floats:
        return self._moved(points, self._orders)

    def relabelled(self, points: Floats) -> Floats:
        return self._moved(points, {i: order.argsort() for i, order in self._orders.items()})
