"""Lower bounds on a linear function of the output over a domain, by CROWN. The last step minimises
over the convex hull of the per-variable layers' outputs, which is tighter than a box."""

import abc
import functools
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import least_over
from glassfold.flat_graph.differences import RoundingDifferenceOp
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import AffineOp, GatherOp
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.alpha_crown import (
    Effort,
    most_queries,
    optimise_dual,
    tighten_bounds,
)
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.forests import distinct_rows
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull, LowerBound

_ASCENT_STEPS, _INNER_QUERIES = 6, 64
FOREST_WIDTH = 512


class LowerBounds(abc.ABC):
    """Gives a lower bound on any linear function of the output, over one batch of input boxes."""

    @abc.abstractmethod
    def under(self, coefficients: Floats, tilt: Floats | None = None) -> LowerBound:
        """Bound `coefficients · output` from below, with a row of coefficients for each box. `tilt`
        is a term that the caller will add to the bound, given at each variable's breakpoints. The
        bound may be chosen to make that sum tight."""


class Bounder(abc.ABC):
    """A method for lower bounds on the part of a network that mixes its input variables."""

    width: int  # how many parts to take at once
    is_tight: bool  # whether splitting soon closes the gap
    is_quick = False  # whether a box takes only as long as running the network a few dozen times

    @abc.abstractmethod
    def over(self, hull: Hull, clock: Clock) -> LowerBounds: ...


def relax_over(hull: Hull, effort: Effort, clock: Clock) -> RelaxedGraph:
    return tighten_bounds(hull.frontier.body, hull.box, {}, effort, clock, hull)


def most_parts(frontier: Frontier) -> int:
    by_slots = 2**20 / len(frontier.coordinates)
    return max(1, int(min(most_queries(frontier.body), by_slots) / _INNER_QUERIES))


@final
class Crown(Bounder):
    def __init__(self, frontier: Frontier) -> None:
        self.width, self.is_tight = most_parts(frontier), frontier.is_stepwise

    def over(self, hull: Hull, clock: Clock) -> LowerBounds:
        return _CrownBounds(hull, relax_over(hull, Effort(), clock))


@final
class _CrownBounds(LowerBounds):
    def __init__(self, hull: Hull, relaxed: RelaxedGraph) -> None:
        self.hull, self.relaxed = hull, relaxed

    def under(self, coefficients: Floats, tilt: Floats | None = None) -> LowerBound:
        hull, relaxed = self.hull, self.relaxed
        query = relaxed.query(len(relaxed.boxes) - 1, coefficients[None])
        first = relaxed.crown(query)
        last = optimise_dual(relaxed, query, _ASCENT_STEPS).last
        is_better = last.least > first.least
        none = np.zeros((1, len(coefficients), hull.frontier.body.inputs))  # behind a forest
        a = np.where(
            is_better[..., None], *(each.concretised.get(0, none) for each in (last, first))
        )
        costs = np.nan_to_num(hull.costs(a)[0], posinf=0, neginf=0)
        constant = (np.maximum(first.least, last.least) - hull.least(a) - abs(a) @ hull.error)[0]
        constant = np.nan_to_num(constant, nan=-np.inf, neginf=-np.inf)
        points = hull.cheapest(costs if tilt is None else costs + tilt)
        bound = LowerBound(constant, costs, hull.widths, points)
        if hull.frontier.forests:
            bound = with_forests(hull, bound, a[0, :, hull.frontier.of_forests], is_fixed=False)
        if tilt is not None and not hull.frontier.is_stepwise:
            return bound
        return with_interval(hull, bound, least_over(relaxed.boxes[-1], coefficients[None])[0])


def with_interval(hull: Hull, bound: LowerBound, level: Floats) -> LowerBound:
    """Replace a bound by the `level` that the output's own box gives, where that says more, as it
    may where planes lie far apart."""
    gained = level - bound.constant - hull.lowest(bound.costs).sum(1)
    is_flat = (gained > 0) | (bound.constant == -np.inf)
    if bound.branching:
        bound = bound._replace(branching=bound.branching.above(np.where(is_flat, gained, 0)))
    constant = np.where(is_flat, level, bound.constant)
    return bound._replace(constant=constant, costs=bound.costs * ~is_flat[:, None])


def with_forests(hull: Hull, bound: LowerBound, a: Floats, is_fixed: bool) -> LowerBound:
    """Add to a bound the least that `a · the forests' outputs` can be in each box.

    Ranking the leaves for a new `a` is slow. So unless `a` `is_fixed` for the whole proof, they are
    ranked by its signs, which gives a bound only where all its entries have one size.
    """
    frontier, a = hull.frontier, np.nan_to_num(a, posinf=0, neginf=0)
    scales = np.ones(len(a)) if is_fixed else abs(a).max(1)
    directions = a if is_fixed else np.sign(a)
    least, best, branching = frontier.forests.bound_each(hull.parts, directions, hull.homes)
    is_exact = (directions * scales[:, None] == a).all(1)
    if not is_exact.all():
        by_outputs = np.vecdot(a, hull.forest_box.corner(a))
        least = np.where(is_exact, scales * least, by_outputs)
    else:
        least = scales * least
    branching = branching.scaled(scales, is_exact)
    points = np.where(
        frontier.is_smooth[None], bound.points, np.clip(bound.points, best.lower, best.upper)
    )
    return bound._replace(constant=bound.constant + least, points=points, branching=branching)


def is_linear(body: FlatGraph) -> bool:
    return all(isinstance(n, AffineOp | GatherOp | RoundingDifferenceOp) for n in body.nodes[1:])


@final
class LinearInForests(Bounder):
    """Bounds a network whose output is a weighted sum of forests and of terms in one variable. One
    pass of CROWN over the whole domain finds the weights and allows for rounding."""

    width, is_tight = FOREST_WIDTH, True

    def __init__(self, frontier: Frontier) -> None:
        self.whole = Hull(frontier, frontier.domain.box)
        self.relaxed = relax_over(self.whole, Effort(work=0), Clock(np.inf))
        self.pulled_back = functools.cache(self._pull_back)

    def _pull_back(self, coefficients: tuple[float, ...]) -> Floats:
        """Return the coefficients on the frontier, and then the constant."""
        relaxed, whole = self.relaxed, self.whole
        query = relaxed.query(len(relaxed.boxes) - 1, np.array(coefficients)[None, None])
        least, _, concretised = relaxed.crown(query)
        a = concretised[0]
        constant = least - whole.least(a) - abs(a) @ whole.error
        return np.append(a, np.nan_to_num(constant, nan=-np.inf, neginf=-np.inf))

    def over(self, hull: Hull, clock: Clock) -> LowerBounds:
        clock.check()
        return _LinearBounds(self, hull)


@final
class _LinearBounds(LowerBounds):
    def __init__(self, bounder: LinearInForests, hull: Hull) -> None:
        self.bounder, self.hull = bounder, hull

    def under(self, coefficients: Floats, tilt: Floats | None = None) -> LowerBound:
        hull, (distinct, which) = self.hull, distinct_rows(coefficients)
        pulled = np.array([*map(self.bounder.pulled_back, distinct)])[which]
        a, gains = pulled[:, :-1], np.zeros(hull.parts.lower.shape)
        costs = np.nan_to_num(hull.costs(a[None])[0], posinf=0, neginf=0)
        points = hull.cheapest(costs if tilt is None else costs + tilt)
        bound = LowerBound(pulled[:, -1], costs, gains, points)
        return with_forests(hull, bound, a[:, hull.frontier.of_forests], is_fixed=True)
