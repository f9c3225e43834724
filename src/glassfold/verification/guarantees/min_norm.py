"""A minimum-norm attack: the search for the nearest input that violates a claim."""

from dataclasses import replace
from functools import cached_property
from typing import final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock
from glassfold.verification.domain import ABSENT
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.metric import Metric
from glassfold.verification.guarantees.descent import along, descend
from glassfold.verification.guarantees.problems import FEW_POINTS, SpecProblem
from glassfold.verification.guarantees.simplify import round_digits

_SLACK = 0.01  # the relative gap between attack and bound at which the search stops
_CLEARANCE = 2e-5  # how far past the boundary a point is sought, as a share of the outputs' size
_TO_IMPROVE = 0.05  # the share of the time after which a greedy search ends, if there is an answer
_GRID = np.linspace(0, 1, 17)


@final
class MinNormAttack:
    """Searches one box for the nearest input that violates a claim. It keeps the `best` so far,
    confirmed by running the network, and its `distance` from the original input."""

    def __init__(self, claim: SpecProblem, metric: Metric) -> None:
        self.claim, self.metric, self.roots = claim, metric, claim.roots
        self.frontier, self.domain = claim.frontier, claim.domain
        self.best: Floats | None = None
        self.distance, self.rounds = np.inf, 0
        self.is_exact = self.domain.counts(self.roots)[0] <= FEW_POINTS
        self.slack = 1e-9 if self.is_exact else _SLACK
        self.start = self.domain.snap(metric.origin[None], self.roots)
        self.miss = self.start[0]  # the latest near miss
        self.clearance = _CLEARANCE * float(abs(self.frontier.outputs(self.start)).max() + 1e-30)

    @property
    def aim(self) -> float:
        """The lower bound on distance that must be proved for the nearest violation found so far to
        count as optimal. It is that violation's distance from the original input, less a fraction
        `slack`."""
        return self.distance * (1 - self.slack)

    def excess(self, points: Floats) -> Floats:
        """Return how far each point is from violating the claim, in the output's units. It is
        negative only for a violation that is too large to be due to rounding."""
        values = self.claim.all_values(points) - self.claim.needed[:, None]
        return values.min(0) + self.clearance

    def offer(self, points: Floats) -> None:
        if not len(points := points[self.metric(points) < 1.05 * self.distance]):
            return
        excess, distances = self.excess(points), self.metric(points)
        if np.any(is_past := excess <= self.clearance):
            point = points[is_past][distances[is_past].argmin()]
            self._accept(np.array([self._shrink(point), point]))
        if np.any(is_short := (excess >= 0) & (distances < self.aim)):
            self._extend_miss(points[is_short][excess[is_short].argmin()])
            self.miss = points[is_short][excess[is_short].argmin()]

    def _extend_miss(self, point: Floats) -> None:
        """Try to turn a point that nearly violates the claim into one that does, by moving one
        numeric variable further."""
        scales, so_far = self.metric.scales, self.metric.at(point)
        numbers = np.flatnonzero((scales > 0) & ~self.domain.is_tied & (point != ABSENT))
        left = min(self.distance - so_far, so_far / 2)
        steps = np.zeros((len(numbers), len(point)))
        steps[np.arange(len(numbers)), numbers] = left * scales[numbers]
        steps = np.vstack([share * steps for share in (1, -1, 0.2, -0.2)])
        tried = self.domain.snap(point[None] + steps, self.roots, steps < 0)
        if len(tried) and (excess := self.excess(tried)).min() < 0:
            self._accept(self._shrink(self._boundary(point, tried[excess.argmin()]))[None])

    def _accept(self, points: Floats) -> None:
        distances = self.metric(points)
        if distances.min() < self.distance * (1 - 1e-12):
            is_outside = (self.domain.snap(points, self.roots) != points).any(1)
            distances[is_outside | ~self.claim.violates(points)] = np.inf
            if distances.min() < self.distance:
                self.best, self.distance = points[distances.argmin()], float(distances.min())
            else:  # the network rounds more than was thought
                self.clearance *= 2

    def _boundary(self, near: Floats, far: Floats) -> Floats:
        """Return the first point that violates the claim on the line from the input `near` to the
        violating input `far`. Categorical variables keep their values in `far`."""
        is_number = (self.metric.scales > 0) & (near != ABSENT) & (far != ABSENT)
        near, parts = np.where(is_number, near, far), self.roots
        for _ in range(4):
            line = near[None] + _GRID[:, None] * (far - near)[None]
            points = self.domain.snap(line, parts, (far > near)[None])
            points[-1] = far
            first = int(np.append(self.excess(points[:-1]) < 0, True).argmax())
            near, far = points[max(first - 1, 0)], points[first]
            if self.metric.at(far) - self.metric.at(near) < 1e-4 * self.metric.at(far):
                break
        return far

    def _shrink(self, point: Floats) -> Floats:
        """Move a violating input nearer to the original input: undo the changes that the violation
        does not need, and then make the others smaller."""
        start = self.start[0]
        if self.frontier.is_stepwise:  # all of a cell gives one output
            cell = self.frontier.forests.cell_around(point[None])
            nearer = self.domain.tied(np.clip(self.start, cell.lower, cell.upper))
            point = nearer[0] if self.excess(nearer)[0] < 0 else point
        while len(moved := np.flatnonzero((point != start) & ~self.domain.is_tied)):
            is_undone = np.arange(len(point))[None] == moved[:, None]
            tried = self.domain.tied(np.where(is_undone, start[None], point[None]))
            excess = self.excess(tried)
            if excess.min() >= 0:
                # The change that does least for its distance is the one to shorten.
                saved = self.metric.at(point) - self.metric(tried)
                for i in np.argsort(excess / np.maximum(saved, 1e-30))[:2].tolist():
                    point = self._boundary(np.where(is_undone[i], start, point), point)
                break
            point = tried[np.where(excess < 0, self.metric(tried), np.inf).argmin()]
        return point

    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None:
        """Run one round of the search for a nearer violation. Greedy rounds take turns with ones
        that minimise `distance + λ · margin` by local search, for many weights λ. The distance is
        from the original input, and the margin is how far the output is from violating the
        claim."""
        self.rounds += 1
        if self.rounds == 1:
            if not self.frontier.is_stepwise:
                self._combine(self._combine(self.start, clock), clock)
            self._greedy(self.start, clock)
            return
        if self.rounds % 2 == 0 or (self.frontier.is_stepwise and self.best is not None):
            near = self.best if self.rounds % 3 == 0 and self.best is not None else self.miss
            self._greedy(self._shaken(near, random), clock)
            return
        hull = Hull(self.frontier, self.roots[roots])
        distances = self.metric.of_slots(hull)
        scale = min(self.distance, len(self.domain)) / max(self.excess(self.start)[0], 1e-30)
        multipliers = scale * 10 ** random.uniform(-0.2, 1.2, len(roots))

        def loss(points: Floats) -> Floats:
            return self.metric(points) + multipliers * np.maximum(self.excess(points), 0)

        def downhill(points: Floats) -> Floats:
            weights = multipliers * random.uniform(0, 1, len(multipliers)) ** 2
            costs = hull.costs(self.claim.gradient_at(points, clauses)[None])[0]
            return hull.cheapest(distances + weights[:, None] * costs)

        starts = np.repeat(self.start, len(roots), 0)
        starts[::3] = starts[0] if self.best is None else self.best
        ends = descend(hull, starts, loss, downhill, steps, random, clock)
        ends = ends[self.excess(ends) < 0]
        for point in ends[np.argsort(self.metric(ends))[:3]]:
            self._accept(self._shrink(point)[None])

    def _shaken(self, point: Floats, random: np.random.Generator) -> Floats:
        """Undo some of a point's changes at random, and make one other small change, for greedy
        search to start again from."""
        is_kept = random.random(len(point)) < random.uniform(0.3, 1)
        point, other = np.where(is_kept, point, self.start[0]), random.choice([*self._grids])
        tried = self.domain.tied(along(point[None], other, self._grids[other]))
        is_near = self.metric(tried) < (self.metric.at(point) + self.distance) / 2
        return random.choice(np.vstack([tried[is_near], point]), 1)

    @cached_property
    def _grids(self) -> dict[int, Floats]:
        """The values to try of each variable. In a forest, each cell's nearest value is enough."""
        free, cells = np.flatnonzero(~self.domain.is_tied).tolist(), self.frontier.forests.grid
        nearest = {i: np.clip(self.start[0, i], cells.starts[i], cells.stops[i]) for i in free}
        return {
            i: xs
            if self.frontier.is_stepwise and not self.domain.ties and len(xs) < 1024
            else self.frontier.grid(i, 16)
            for i, xs in nearest.items()
        }

    def _combine(self, point: Floats, clock: Clock) -> Floats:
        """Take the effects of changing one variable of `point` as if they added up, and try the
        changes that then minimise `distance + λ · margin`, for many λ. Complete the nearest miss by
        greedy search, and return it."""
        start, metric, grids = self.start, self.metric, self._grids
        weights = 2 ** np.arange(-4, 8, 0.25) / max(self.excess(start)[0], 1e-30)
        tried, savings = start.repeat(len(weights), 0), np.zeros((len(weights), start.shape[1]))
        grids = {i: np.append(start[0, i], values) for i, values in grids.items()}
        lines = self.domain.tied(np.vstack([along(point, *grid) for grid in grids.items()]))
        curves = np.split(self.excess(lines), np.cumsum([*map(len, grids.values())])[:-1])
        for (i, values), curve in zip(grids.items(), curves, strict=True):
            losses = metric.each(values[:, None], np.array([i])).T + np.outer(weights, curve)
            tried[:, i], savings[:, i] = values[losses.argmin(1)], losses[:, 0] - losses.min(1)
        is_made = np.argsort(np.argsort(-savings)) < metric.changes_left(metric.each(start))
        tried = self.domain.tied(np.where(is_made, tried, start))
        if (is_past := self.excess(tried) < 0).any():
            self._accept(self._shrink(tried[is_past.argmax()])[None])
        self.miss = tried[max(int(np.append(is_past, True).argmax()) - 1, 0)]
        self._greedy(self.miss[None], clock)
        return self.miss[None]

    def _greedy(self, point: Floats, clock: Clock) -> None:
        """Seek a violation by changing one variable at a time, always taking the change that moves
        the output most toward a violation, per unit of added distance from the original input."""
        self.offer(point)
        grids, turn = self._grids, clock.share(_TO_IMPROVE)
        for _ in range(2 * len(grids)):
            tried = self.domain.tied(np.vstack([along(point, *grid) for grid in grids.items()]))
            distances = self.metric(tried)
            is_near = distances < 1.05 * self.distance
            if (clock if self.best is None else turn).is_up or not is_near.any():
                break
            tried, distances = tried[is_near], distances[is_near]
            excess = self.excess(tried)
            self.offer(tried[excess < 0])
            gains = (self.excess(point) - excess) * (excess >= 0)
            rates = gains / np.maximum(distances - self.metric(point), 1e-3 * distances + 1e-9)
            # A move that does next to nothing would use up the turns.
            rates[(gains < 0.1 * gains.max()) | (distances > self.distance)] = 0
            if not rates.max() > 0:
                break
            point = tried[[rates.argmax()]]

    def rounded_best(self) -> Floats | None:
        """Return the nearest violating input found, or None. It is rounded to as few digits as
        possible while it still violates the claim and is about as near."""
        if self.best is None:
            return None

        def test(points: Floats) -> Bools:
            is_near = self.metric(points) <= (1 + self.slack / 4) * self.distance
            return is_near & (self.excess(points) < 0)

        moved = np.flatnonzero(self.best != self.metric.origin).tolist()
        # A whole number is rounded too, and stays whole.
        variables = tuple(each._replace(is_whole=False) for each in self.domain.variables)
        point = round_digits(
            replace(self.domain, variables=variables), self.roots, self.best, moved, test
        )
        return point if self.claim.violates(point[None])[0] else self.best
