"""Checks whether an output is monotone in an input variable, or does not depend on it at all."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from glassfold.flat_graph.boxes import Box, round_toward
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.derivative_graphs import DerivativeGraph
from glassfold.verification.guarantees.bounds.derivatives import least_slope, tangents
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.lower_bounds import most_parts, relax_over
from glassfold.verification.guarantees.problems import Bound, ClaimProblem
from glassfold.verification.guarantees.sweeps import greatest_fall

_SEGMENTS = 8
NOISE = 1e-13  # of float64, as a share of a value's size


def rises_of(table: Floats) -> Floats:
    """Return the change from each row to the next, with 0 for one that is only rounding."""
    rises = np.diff(table, axis=0)
    return np.where(abs(rises) <= NOISE * abs(table).max(0, keepdims=True), 0, rises)


def ignores_variable(frontier: Frontier, variables: Sequence[int], part: Box, clock: Clock) -> bool:
    """Tell whether it is proved that these variables cannot affect the output within the box
    `part`, even through rounding. So paths whose effects cancel in exact arithmetic still count as
    effects."""
    network, rows = frontier.network, np.arange(max(map(len, frontier.vertices)))
    points = np.column_stack([values.take(rows, mode="clip") for values in frontier.vertices])
    entries, graph = network.encode(np.clip(points, part.lower, part.upper)), network.graph
    ends = (
        round_toward(end(entries, 0)[None], graph.dtype, way)
        for end, way in ((np.min, -1), (np.max, 1))
    )
    box = Box(*(end.astype(float) for end in ends))
    reach = 1.0 * (np.isin(network.owners, variables) & (np.ptp(entries, axis=0) > 0))[None]
    moves = tangents(tighten_bounds(graph, box, {}, Effort(work=0), clock), Box(-reach, reach))
    return bool(np.all(moves[-1].magnitude == 0))


class MonotoneProblem(ClaimProblem):
    """The branch-and-bound problem of proving that `scores · output` never falls as one input
    variable (`ordered`) rises.

    Each point stands for two inputs: its extra last coordinate is a second value of that variable.
    The quantity to prove non-negative is the score's slope between the two inputs.
    """

    ordered: int

    def __init__(self, frontier: Frontier, variable: int, scores: Floats, roots: Box) -> None:
        super().__init__(frontier, roots, np.zeros(1), False)
        self.ordered, self.scores, self.width = variable, scores, most_parts(frontier)
        self.steps, self._random = frontier.grid(variable), np.random.default_rng(0)
        rises = rises_of(frontier.tables[variable])
        self.directions = rises / np.diff(frontier.vertices[variable])[:, None]

    @cached_property
    def _derivative(self) -> DerivativeGraph:
        return DerivativeGraph(self.frontier.body)

    def pairs(self, points: Floats) -> tuple[Floats, Floats]:
        """Expand each point into two inputs: one with the smaller of its two values of the variable
        tested for monotonicity, and one with the larger."""
        both = np.array([points, points])
        both[:, :, self.ordered] = np.sort(points[:, [self.ordered, -1]], axis=1).T
        return both[0], both[1]

    def _scores(self, points: Floats) -> Floats:
        return self.frontier.outputs(points) @ self.scores

    def violations(self, points: Floats) -> Floats:
        lower, higher = self._scores(np.vstack(self.pairs(points))).reshape(2, -1)
        return np.where(abs(lower - higher) > NOISE * (1 + abs(lower)), lower - higher, 0)

    def values(self, points: Floats, clauses: Ints) -> Floats:
        slopes = -self.violations(points) / abs(points[:, self.ordered] - points[:, -1])
        return np.where(np.isfinite(slopes) & (slopes != 0), slopes, np.inf)

    def downhill(self, hull: Hull, points: Floats, clauses: Ints) -> Floats:
        """Return, for each pair of inputs, a point to move toward so that the score's slope between
        the two is likely to fall.

        No ReLU switches between two close inputs, so the slope's gradient there is 0. The gradient
        is therefore taken with the two moved further apart along the same line.
        """
        frontier, body = self.frontier, self.frontier.body
        pair = Box(*np.split(frontier.at(np.vstack(self.pairs(points))), 2))
        size = np.linalg.norm(frontier.magnitude[frontier.entries[self.ordered]])
        reach = size * 10 ** self._random.uniform(-2, -0.5, (len(points), 1))
        factors = reach / (np.linalg.norm(pair.radius, axis=1, keepdims=True) + 1e-300)
        pair = pair.widened(pair.radius * np.maximum(factors - 1, 0))
        values = body.values(np.vstack([pair.lower, pair.upper]).astype(body.dtype))
        gradients = body.gradient(
            values, np.tile(self.scores.astype(body.dtype), (2 * len(points), 1))
        )
        lower, higher = np.split(np.nan_to_num(gradients, posinf=0, neginf=0), 2)
        targets = hull.cheapest(hull.costs((higher - lower)[None])[0])
        targets[:, [self.ordered, -1]] = points[:, [self.ordered, -1]]
        return targets

    def worsen(self, points: Floats, roots: Ints) -> Floats:
        """Strengthen suspected counterexamples to monotonicity: in each pair of inputs, set the
        tested variable to the two values between which the score falls most."""
        ends, both = self.roots[roots][:, [self.ordered]], [self.ordered, -1]
        values = np.hstack([np.tile(self.steps, (len(points), 1)), points[:, both]])
        values = np.sort(np.clip(values, ends.lower, ends.upper), axis=1)
        tried, worst = np.repeat(points, values.shape[1], 0), points.copy()
        tried[:, self.ordered] = values.ravel()
        *chosen, _ = greatest_fall(self._scores(tried).reshape(values.shape))
        worst[:, both] = np.take_along_axis(values, np.transpose(chosen), 1)
        return worst

    def starting_points(self, points: Floats, parts: Box) -> Floats:
        """Return the pairs of inputs from which to search for a counterexample. For each point, try
        a few random pairs of adjacent breakpoints of the tested variable, and keep the pair with
        the least slope of the score."""
        vertices, both = self.frontier.vertices[self.ordered], [self.ordered, -1]
        firsts = self._random.integers(max(len(vertices) - 1, 1), size=(len(points), _SEGMENTS))
        tried = np.repeat(points[:, None], _SEGMENTS + 1, 1)
        tried[:, 1:, both] = vertices.take(np.dstack([firsts, firsts + 1]), mode="clip")
        tried = np.clip(tried, parts.lower[:, None], parts.upper[:, None])
        slopes = self.values(tried.reshape(-1, points.shape[1]), firsts).reshape(len(points), -1)
        return tried[np.arange(len(points)), slopes.argmin(1)]

    def violates(self, points: Floats) -> Bools:
        """Tell for which pairs of inputs the score falls, both when the network is run and in
        float64, so that the fall is not due to rounding."""
        lower, higher = np.split(self.frontier.network.run(np.vstack(self.pairs(points))), 2)
        return (lower @ self.scores > higher @ self.scores) & (self.violations(points) > 0)

    def bound_all(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        slopes = self.values(points, np.zeros(len(points), int))
        is_known = np.isfinite(self.frontier.outputs(points)).all()
        return min(slopes.min(), 0) if is_known else -np.inf, points[[slopes.argmin()]]

    def segments_met(self, parts: Box) -> Bools:
        """Tell which of the ordered variable's straight pieces each box overlaps."""
        vertices, ends = self.frontier.vertices[self.ordered][None], parts[:, [self.ordered]]
        return (vertices[:, :-1] < ends.upper) & (vertices[:, 1:] > ends.lower)

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        frontier, variable = self.frontier, self.ordered
        hull, ends = Hull(frontier, parts, is_exact=True), parts[:, [variable]]
        is_met = self.segments_met(parts)[..., None]
        direction = Box(*np.zeros((2, len(clauses), frontier.body.inputs)))
        for end, sign in (direction.lower, 1), (direction.upper, -1):
            least = np.where(is_met, sign * self.directions[None], np.inf).min(1, initial=np.inf)
            end[:, frontier.entries[variable]] = np.where(is_met.any(1), sign * least, 0)
        least = least_slope(relax_over(hull, Effort(work=0), clock), direction, self.scores)
        if frontier.body.work_of_sites and len(at := np.flatnonzero(least < 0)):
            left = Hull(frontier, parts[at], is_exact=True)
            least[at] = self._derivative.least_slope(left, direction[at], self.scores, clock)
        # Within one segment the direction is known exactly, so that comes first.
        gains = hull.widths.copy()
        gains[is_met.sum((1, 2)) > 1, variable] = np.inf
        points = self.domain.snap(parts.centre, parts)
        points[:, variable], points[:, -1] = ends.lower[:, 0], ends.upper[:, 0]
        points = self.domain.tied(self.downhill(hull, points, clauses))
        return Bound(least, parts, gains, points[None])
