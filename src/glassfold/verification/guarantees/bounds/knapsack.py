"""A lower bound on the distance from an input to the nearest one that violates a claim.

The claim is that a margin (a linear function of the output) is above 0. For any Lagrange multiplier
λ ≥ 0, a violation's distance is at least the minimum of `distance + λ · margin` over the box. The
distance and the margin's lower bound are sums over the variables, so each variable is minimised
alone, at a breakpoint. The best λ solves a fractional multiple-choice knapsack problem.
"""

from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.domain import ABSENT
from glassfold.verification.guarantees.bounds.hull import Ball, Hull, LowerBound

_ZOOMS, _GRID = 5, np.linspace(0, 1, 17)


class Metric(NamedTuple):
    """A weighted L1 distance from the point `origin`: the sum of each variable's change divided by
    its scale. A change of category (a scale of 0), or to or from a missing value, counts as 1."""

    origin: Floats
    scales: Floats

    def each(self, coordinates: Floats, variables: Ints | slice = slice(None)) -> Floats:
        origin, scales = self.origin[None, variables], self.scales[None, variables]
        is_number = (scales > 0) & (coordinates != ABSENT) & (origin != ABSENT)
        changes = abs(coordinates - origin) / np.where(is_number, scales, 1)
        return np.where(is_number, changes, changes > 0)

    def __call__(self, points: Floats) -> Floats:
        return self.each(points).sum(1)

    def at(self, point: Floats) -> float:
        return float(self(point[None])[0])

    def of_slots(self, hull: Hull) -> Floats:
        return self.each(hull.coordinates, hull.owners)


class DistanceBound(NamedTuple):
    """A lower bound on the distance from an input to the nearest one that violates a claim, with
    the Lagrange multiplier that gave it (`price`), hints on where to branch, and points worth
    trying."""

    least: Floats
    price: Floats
    costs: Floats  # of the slots: their distance, plus λ times their lower bound
    gains: Floats
    cuts: Floats
    points: Floats


def _best_multiplier(ball: Ball, costs: Floats, constant: Floats) -> tuple[Floats, Floats, Box]:
    """Find the Lagrange multiplier λ that maximises the lower bound on the distance from the
    original input to one that violates the claim, by refining a grid. Return that bound, λ, and an
    interval around λ."""
    rows, spread = np.arange(len(costs)), np.ptp(costs, axis=1) + 1e-30
    prices = Box(1e-7 / spread, 1e7 / spread)
    for _ in range(_ZOOMS):
        grid = np.exp(prices.mapped(np.log)[None].between(_GRID[:, None]))
        sums = ball.lowest(ball.distances[None] + grid[..., None] * costs[None]).sum(2)
        best = (bounds := sums + grid * constant[None]).argmax(0)
        prices = Box(*(grid[np.clip(best + k, 0, len(grid) - 1), rows] for k in (-1, 1)))
    price = grid[best, rows]
    least = bounds[best, rows] - 1e-12 * (abs(sums[best, rows]) + abs(price * constant))
    least = np.fmax(least, ball.lowest(ball.distances).sum(1))
    return np.where(constant + ball.lowest(costs).sum(1) > 0, np.inf, least), price, prices


def bound_distance(
    ball: Ball, bound: LowerBound, metric: Metric, constant: Floats, clearance: float
) -> DistanceBound:
    """Bound from below the distance from `metric.origin` to any input that violates a claim, which
    is one where `margin + constant ≤ 0`. The margin is a linear function of the output, and `bound`
    bounds it from below.

    At the best Lagrange multiplier, two breakpoints of one variable are equally good. The point
    between them at which `bound + constant` is `−clearance` is returned as a likely violation.
    """
    constant, distances = constant + bound.constant, ball.distances
    least, price, prices = _best_multiplier(ball, bound.costs, constant)
    ends = (distances + end[:, None] * bound.costs for end in (prices.lower, prices.upper))
    near, far = map(ball.chosen, ends)

    def at_both(values: Floats) -> list[Floats]:
        return [np.take_along_axis(values, slots, 1) for slots in (near, far)]

    above, below = (constant + at_end.sum(1) for at_end in at_both(bound.costs))
    share = np.nan_to_num((above + clearance) / (above - below), nan=1).clip(0, 1)[:, None]
    first, last = at_both(ball.coordinates)
    between = Box(first, last).between(share)
    snapped = ball.frontier.domain.snap(between, ball.parts, last > first)

    # The bound draws a chord between the two slots, so split at the vertex nearest its point.
    slots, has_vertex = np.arange(len(ball.owners))[None], abs(near - far) > 1
    is_inside = (slots - near[:, ball.owners]) * (slots - far[:, ball.owners]) < 0
    gaps = np.where(is_inside, abs(ball.coordinates - between[:, ball.owners]), np.inf)
    cuts = np.where(has_vertex, ball.cheapest(gaps), np.where(first != last, between, np.nan))
    torn = np.diff(at_both(distances), axis=0)[0].clip(0) * np.minimum(share, 1 - share)
    overshoots = abs(metric.each(snapped) - metric.each(between))
    is_number = (metric.scales[None] > 0) & (np.maximum(first, last) != ABSENT)
    gains = price[:, None] * bound.gains + np.where(has_vertex | ~is_number, torn, overshoots)
    if bound.branching:
        forest_gains, forest_cuts, _ = bound.branching.by_variable(ball.parts)
        forest_gains *= price[:, None]
        cuts, gains = np.where(forest_gains > gains, forest_cuts, cuts), gains + forest_gains
    costs = distances + price[:, None] * bound.costs
    return DistanceBound(least, price, costs, gains, cuts, np.array([last, snapped, bound.points]))
