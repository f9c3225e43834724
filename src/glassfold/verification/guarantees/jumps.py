"""Checks that an output never falls where a variable crosses one of a forest's cuts."""

from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import Effort
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.derivatives import least_slope
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.lower_bounds import (
    FOREST_WIDTH,
    is_linear,
    relax_over,
)
from glassfold.verification.guarantees.monotonicity import NOISE, MonotoneProblem
from glassfold.verification.guarantees.problems import Bound


@final
class JumpProblem(MonotoneProblem):
    """The branch-and-bound problem of proving that no jump of a network's forests lowers the score,
    as one variable steps from a cell to the next. Its slope between the cuts is another problem.

    A jump depends only on the trees that have that cut, and on their leaves on either side of it.
    So an order that was trained in is proved at once: no pair of such leaves falls. Values here are
    the jumps, spread as a slope over the variable's whole range.
    """

    def __init__(self, frontier: Frontier, variable: int, scores: Floats, roots: Box) -> None:
        super().__init__(frontier, variable, scores, roots)
        grid = frontier.forests.grid
        self.starts, self.stops = grid.starts[variable], grid.stops[variable]
        self.per_unit = (len(self.starts) - 1) / (self.stops[-1] - self.starts[0])
        body = frontier.body
        values = body.values(frontier.at(roots.lower[:1]))
        a = np.nan_to_num(body.gradient(values, scores[None]))[0, frontier.of_forests]
        self.is_linear = is_linear(body) and not frontier.forests.passes_on(variable)
        self.on_forests = a if self.is_linear else np.sign(a)
        self.noise = NOISE * float(abs(a) @ frontier.forests.magnitude)
        if frontier.is_stepwise:
            self.width, self.is_tight, self.attack_ratio = FOREST_WIDTH, True, 0.05

    def values(self, points: Floats, clauses: Ints) -> Floats:
        falls = self.violations(points)
        cells = self.starts.searchsorted(points[:, [self.ordered, -1]], "right")
        steps = np.maximum(np.ptp(cells, axis=1), 1)
        return np.where(falls > 0, -falls / steps * self.per_unit, np.inf)

    def _across(self, points: Floats, steps: Ints) -> Floats:
        """Return the pairs of inputs on either side of the cuts that follow the cells `steps`."""
        points, steps = points.copy(), np.minimum(steps, len(self.starts) - 2)
        points[:, self.ordered], points[:, -1] = self.stops[steps], self.starts[steps + 1]
        return points

    def _are_constant(self, parts: Box, steps: Ints) -> Bools:
        """Tell in which boxes the forests are constant on each side of one cut."""
        ends = [self.pairs(self._across(end, steps)) for end in (parts.lower, parts.upper)]
        return np.all([*map(self.frontier.forests.are_constant, map(Box, *ends))], axis=0)

    def starting_points(self, points: Floats, parts: Box) -> Floats:
        steps = self.starts.searchsorted(points[:, self.ordered], "right") - 1
        return np.clip(self._across(points, steps), parts.lower, parts.upper)

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        frontier, variable = self.frontier, self.ordered
        least, best, branching = frontier.forests.bound(parts, self.on_forests, stepping=variable)
        left, widths = parts, np.zeros(parts.lower.shape)
        # The halves share the cell after the cut, as the steps into it and out of it.
        is_own = branching.variables == variable
        branching = branching._replace(stops=np.where(is_own, branching.starts, branching.stops))
        if self.is_linear:
            least = least + self.noise
            left = branching.clipped(parts, -least)
        else:
            hull, direction = (
                Hull(frontier, parts, True),
                np.zeros((2, len(least), frontier.body.inputs)),
            )
            jumps = frontier.forests.jumps(parts, variable)
            direction[..., frontier.of_forests] = jumps.lower, jumps.upper
            direction[abs(direction) <= NOISE * frontier.magnitude] = 0
            relaxed = relax_over(hull, Effort(work=0), clock)
            least, widths = least_slope(relaxed, Box(*direction), self.scores), 1e-6 * hull.widths
        cells = self.starts.searchsorted(
            [parts.lower[:, variable], parts.upper[:, variable]], "right"
        )
        least = np.where(cells[0] == cells[1], 0, least)
        gains, cuts, rises = branching.by_variable(left)
        middles = self.starts.take(cells.sum(0) // 2 - 1, mode="clip")
        cuts[:, variable] = np.where(np.isnan(cuts[:, variable]), middles, cuts[:, variable])
        gains += widths
        gains[:, variable] = np.where(cells[1] - cells[0] > 1, gains[:, variable] + 1e-30, -1)
        points = np.hstack([best.lower, parts.upper[:, -1:]])
        points = self.starting_points(points, parts)
        if frontier.is_stepwise and not self.is_linear:
            at = np.flatnonzero((cells[1] - cells[0] == 1) & (least < 0))
            at = at[self._are_constant(parts[at], cells[0, at] - 1)]
            falls = self.violations(self._across(parts.lower[at], cells[0, at] - 1))
            least[at], gains[at] = np.fmax(least[at], -falls), -1
        halves = (least[:, None] + rises) * self.per_unit if self.is_linear else None
        return Bound(least * self.per_unit, left, gains, points[None], cuts, halves)
