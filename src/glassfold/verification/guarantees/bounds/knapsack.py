"""A lower bound on the distance from an input to the nearest one that violates a claim.

The claim is that a margin (a linear function of the output) is above 0. For any Lagrange multiplier
λ ≥ 0, a violation's distance is at least the minimum of `distance + λ · margin` over the box. The
distance and the margin's lower bound are sums over the variables, so each variable is minimised
alone, at a breakpoint. The best λ solves a fractional multiple-choice knapsack problem.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Floats
from glassfold.verification.domain import ABSENT
from glassfold.verification.guarantees.bounds.hull import Ball, LowerBound
from glassfold.verification.guarantees.bounds.metric import Metric

_ZOOMS, _GRID = 5, np.linspace(0, 1, 17)


class DistanceBound(NamedTuple):
    """A lower bound on the distance from an input to the nearest one that violates a claim, with
    the Lagrange multiplier that gave it (`price`), hints on where to branch, and points worth
    trying."""

    least: Floats
    relaxed: Floats  # the bound if any number of variables could change, which `costs` add up to
    price: Floats
    costs: Floats  # of the slots: their distance, plus λ times their lower bound
    gains: Floats
    cuts: Floats
    points: Floats


def _savings(ball: Ball, costs: Floats) -> Floats:
    """Return how much each variable that need not change can lower its `costs` by changing."""
    is_optional = (ball.lowest(ball.distances) == 0)[:, ball.owners] & (ball.distances > 0)
    return ball.lowest(np.where(is_optional, np.inf, costs)) - ball.lowest(costs)


def _least_with_few_changes(ball: Ball, metric: Metric, costs: Floats) -> Floats:
    """Return the least sum of `costs` over the points that change no more variables than they may.
    Only those that save the most do change."""
    savings = np.sort(_savings(ball, costs))[..., ::-1]
    left = metric.changes_left(ball.lowest(ball.distances))
    is_forgone = np.arange(savings.shape[-1])[None] >= left[:, None]
    return ball.lowest(costs).sum(-1) + (savings * is_forgone).sum(-1)


def _best_multiplier(
    ball: Ball, costs: Floats, constant: Floats, least_sum: Callable[[Floats], Floats]
) -> tuple[Floats, Floats, Box]:
    """Find the Lagrange multiplier λ that maximises the lower bound on the distance from the
    original input to one that violates the claim, by refining a grid. Return that bound, λ, and an
    interval around λ."""
    rows, spread = np.arange(len(costs)), np.ptp(costs, axis=1) + 1e-30
    prices = Box(1e-7 / spread, 1e7 / spread)
    for _ in range(_ZOOMS):
        grid = np.exp(prices.mapped(np.log)[None].between(_GRID[:, None]))
        sums = least_sum(ball.distances[None] + grid[..., None] * costs[None])
        best = (bounds := sums + grid * constant[None]).argmax(0)
        prices = Box(*(grid[np.clip(best + k, 0, len(grid) - 1), rows] for k in (-1, 1)))
    price = grid[best, rows]
    least = bounds[best, rows] - 1e-12 * (abs(sums[best, rows]) + abs(price * constant))
    least = np.fmax(least, ball.lowest(ball.distances).sum(1))
    return np.where(constant + least_sum(costs) > 0, np.inf, least), price, prices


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
    given = ball, bound.costs, constant
    relaxed, price, prices = _best_multiplier(*given, lambda costs: ball.lowest(costs).sum(-1))
    least, costs = relaxed, distances + price[:, None] * bound.costs
    if metric.most_changes < np.inf:
        limited, *_ = _best_multiplier(*given, partial(_least_with_few_changes, ball, metric))
        least = np.where(metric(ball.homes) < np.inf, np.fmax(least, limited), np.inf)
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
    # The chord shares out the charge for a change, so first settle whether the variable changes.
    is_leaving = (ball.lowest(distances) == 0) & (metric.each(last) > 0)
    cuts = np.where(is_leaving, np.nextafter(metric.origin[None], last), cuts)
    gains = np.where(has_vertex | ~is_number | is_leaving, torn, overshoots)
    gains += price[:, None] * bound.gains
    if bound.branching:
        forest_gains, forest_cuts, _ = bound.branching.by_variable(ball.parts)
        forest_gains *= price[:, None]
        cuts, gains = np.where(forest_gains > gains, forest_cuts, cuts), gains + forest_gains
    if (is_over := is_leaving & (metric(last) == np.inf)[:, None]).any():
        gains += is_over * (gains.max(1, keepdims=True) + 1 + _savings(ball, costs))
        cuts = np.where(is_over, np.nextafter(metric.origin[None], last), cuts)
    points = np.array([last, snapped, bound.points])
    return DistanceBound(least, relaxed, price, costs, gains, cuts, points)
