"""Lower bounds on a linear function of the output over a domain, by CROWN. The last step minimises
over the convex hull of the per-variable layers' outputs, which is tighter than a box."""

import abc
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import least_over
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.alpha_crown import (
    Effort,
    most_queries,
    optimise_dual,
    tighten_bounds,
)
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull, LowerBound

_ASCENT_STEPS, _INNER_QUERIES = 6, 64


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

    @abc.abstractmethod
    def over(self, hull: Hull, clock: Clock) -> LowerBounds: ...


def relax_over(hull: Hull, effort: Effort, clock: Clock) -> RelaxedGraph:
    return tighten_bounds(hull.frontier.body, hull.box, {}, effort, clock, hull)


def most_parts(frontier: Frontier) -> int:
    by_slots = 2**20 / len(frontier.coordinates)
    return max(1, int(min(most_queries(frontier.body), by_slots) / _INNER_QUERIES))


@final
class Crown(Bounder):
    is_tight = False

    def __init__(self, frontier: Frontier) -> None:
        self.width = most_parts(frontier)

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
        a = np.where(is_better[..., None], last.concretised[0], first.concretised[0])
        costs = np.nan_to_num(hull.costs(a)[0], posinf=0, neginf=0)
        constant = (np.maximum(first.least, last.least) - hull.least(a) - abs(a) @ hull.error)[0]
        constant = np.nan_to_num(constant, nan=-np.inf, neginf=-np.inf)
        points = hull.cheapest(costs if tilt is None else costs + tilt)
        if tilt is None:  # where planes lie far apart, the output's own box may say more
            level = least_over(relaxed.boxes[-1], coefficients[None])[0]
            is_flat = level > constant + hull.lowest(costs).sum(1)
            constant, costs = np.where(is_flat, level, constant), costs * ~is_flat[:, None]
        return LowerBound(constant, costs, hull.widths, points)
