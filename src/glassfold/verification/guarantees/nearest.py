"""The nearest point to a given one that breaks a specification, with a bound on how near any is.

A point that breaks a clause has each of its margins at 0 or below. So for any price λ ≥ 0, its
distance is at least the least of `distance + λ · margin` over the whole part. With a floor in place
of the margin, that is a sum over the variables, and each is least at a slot.
"""

import contextlib
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.boxes import Box
from glassfold.verification.clock import Clock, OutOfTime
from glassfold.verification.guarantees.domain import ABSENT
from glassfold.verification.guarantees.floors import Bounder, Floors
from glassfold.verification.guarantees.frontier import Frontier
from glassfold.verification.guarantees.hull import Ball, Floor, Hull
from glassfold.verification.guarantees.questions import FEW_POINTS, Bound, Claimed
from glassfold.verification.guarantees.search import along, descended
from glassfold.verification.guarantees.specifications import Specification
from glassfold.verification.guarantees.tidying import rounded_off

_SLACK = 0.01  # the gap that is near enough
_BISECTIONS = 5
_PRICINGS, _ZOOMS, _GRID = 4, 5, np.linspace(0, 1, 17)
_CLEARANCE = 2e-5  # how far past the edge a point is sought, as a share of the outputs' size


class Metric(NamedTuple):
    """The sum over the variables of each one's change over its scale. With a scale of 0, as for a
    category, any change counts as 1, and so does one to or from a missing value."""

    origin: Floats
    scales: Floats

    def each(self, coordinates: Floats, variables: Ints | slice = slice(None)) -> Floats:
        origin, scales = self.origin[None, variables], self.scales[None, variables]
        is_number = (scales > 0) & (coordinates != ABSENT) & (origin != ABSENT)
        changes = abs(coordinates - origin) / np.where(is_number, scales, 1)
        return np.where(is_number, changes, changes > 0)

    def __call__(self, points: Floats) -> Floats:
        return self.each(points).sum(1)


@final
class Nearest(Claimed):
    """Of one root, on a frontier that has the origin among its vertices. A clause's value is the
    distance of a point that breaks it."""

    def __init__(
        self, frontier: Frontier, bounder: Bounder, specification: Specification, metric: Metric
    ) -> None:
        super().__init__(frontier, bounder, specification, frontier.domain.box)
        self.metric, self.claimed = metric, Claimed(frontier, bounder, specification, self.roots)
        self.needed, self.is_strict = np.full(len(self.needed), -np.inf), False
        self.best: Floats | None = None
        self.distance, self.rounds = np.inf, 0
        self.slack = _SLACK if self.domain.counts(self.roots)[0] > FEW_POINTS else 1e-9
        self.start = self._nearest_of(self.roots)
        self.clearance = _CLEARANCE * float(abs(frontier.outputs(self.start)).max() + 1e-30)
        self.searching = self.searching if self.is_tight else 2.0
        self.price = 0.0  # the last that was of use, if any

    def _nearest_of(self, parts: Box) -> Floats:
        return self.domain.snapped(np.tile(self.metric.origin, (len(parts.lower), 1)), parts)

    def _distances(self, hull: Hull) -> Floats:
        return self.metric.each(hull.coordinates, hull.owners)

    def clear_within(self, clock: Clock) -> float:
        """A distance within which nothing breaks the specification, by bisection. Splitting raises
        a loose bound only once most of the way to the best point is done, and this is quick."""
        clauses, cleared = np.arange(len(self.needed)), 0.0
        most = radius = min(self.distance, len(self.domain))
        with contextlib.suppress(OutOfTime):
            for _ in range(_BISECTIONS * (most > 0)):
                radius = (cleared * most) ** 0.5 if cleared else radius / 3
                each = ((self.roots, clauses[[i]], np.array([radius]), clock) for i in clauses)
                is_clear = all(self.bound(*asked).least >= radius for asked in each)
                cleared, most = (radius, most) if is_clear else (cleared, radius)
        return cleared

    def aims(self) -> Floats:
        return np.full(self.found.shape, self.distance * (1 - self.slack))

    def _excess(self, points: Floats) -> Floats:
        """Below 0 where some clause is plainly broken."""
        specification, ys = self.specification, self.frontier.outputs(points)
        margins = np.einsum("cmo,ro->rcm", specification.coefficients, ys)
        values = (margins + specification.constants[None]).max(2) - specification.needed[None]
        return np.nan_to_num(values.min(1), nan=np.inf) + self.clearance

    def offer(self, points: Floats, roots: Ints | None = None, clauses: Ints | None = None) -> None:
        if not len(points := points[self.metric(points) < 1.05 * self.distance]):
            return
        excess, distances = self._excess(points), self.metric(points)
        if np.any(is_past := excess <= self.clearance):
            point = points[is_past][distances[is_past].argmin()]
            self._accept(np.array([self._drawn_back(point), point]))
        if np.any(is_short := (excess >= 0) & (distances < self.aims()[0, 0])):
            self._push_on(points[is_short][excess[is_short].argmin()])

    def _push_on(self, point: Floats) -> None:
        """A near miss may get there by one more number, with the distance that is left."""
        scales, so_far = self.metric.scales, self.distance_of(point)
        numbers = np.flatnonzero((scales > 0) & ~self.domain.is_tied & (point != ABSENT))
        left = min(self.distance - so_far, so_far / 2)
        steps = np.zeros((len(numbers), len(point)))
        steps[np.arange(len(numbers)), numbers] = left * scales[numbers]
        steps = np.vstack([share * steps for share in (1, -1, 0.2, -0.2)])
        tried = self.domain.snapped(point[None] + steps, self.roots, steps < 0)
        if len(tried) and (excess := self._excess(tried)).min() < 0:
            self._accept(self._drawn_back(self._edge(point, tried[excess.argmin()]))[None])

    def _accept(self, points: Floats) -> None:
        distances = self.metric(points)
        if distances.min() < self.distance * (1 - 1e-12):
            distances[~self.breaks(points)] = np.inf
            if distances.min() < self.distance:
                self.best, self.distance = points[distances.argmin()], float(distances.min())
            else:  # the network rounds more than was thought
                self.clearance *= 2

    def _edge(self, near: Floats, far: Floats) -> Floats:
        """The first point on the way from `near` to `far` that breaks the specification, as `far`
        does. Categories stay as `far` has them."""
        is_number = (self.metric.scales > 0) & (near != ABSENT) & (far != ABSENT)
        near, parts = np.where(is_number, near, far), self.roots
        for _ in range(4):
            points = near[None] + _GRID[:, None] * (far - near)[None]
            points = self.domain.snapped(points, parts, (far > near)[None])
            points[-1] = far
            first = int(np.append(self._excess(points[:-1]) < 0, True).argmax())
            near, far = points[max(first - 1, 0)], points[first]
            if self.metric(far[None]) - self.metric(near[None]) < 1e-4 * self.distance_of(far):
                break
        return far

    def distance_of(self, point: Floats) -> float:
        return float(self.metric(point[None])[0])

    def _drawn_back(self, point: Floats) -> Floats:
        """Changes that are not needed are undone, and then the others are shortened."""
        start = self.start[0]
        while len(moved := np.flatnonzero((point != start) & ~self.domain.is_tied)):
            is_undone = np.arange(len(point))[None] == moved[:, None]
            tried = self.domain.tied(np.where(is_undone, start[None], point[None]))
            excess = self._excess(tried)
            if excess.min() >= 0:
                # The change that does least for its distance is the one to shorten.
                saved = self.distance_of(point) - self.metric(tried)
                for i in np.argsort(excess / np.maximum(saved, 1e-30))[:2].tolist():
                    point = self._edge(np.where(is_undone[i], start, point), point)
                break
            point = tried[np.where(excess < 0, self.metric(tried), np.inf).argmin()]
        return point

    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None:
        """At first greedily; and then by descents on `distance + λ · margin`, at many prices."""
        self.rounds += 1
        if self.rounds == 1:
            self._greedy(clock)
            return
        hull = Hull(self.frontier, self.roots[roots])
        distances = self._distances(hull)
        scale = min(self.distance, len(self.domain)) / max(self._excess(self.start)[0], 1e-30)
        prices = scale * 10 ** random.uniform(-0.2, 1.2, len(roots))

        def energy(points: Floats) -> Floats:
            return self.metric(points) + prices * np.maximum(self._excess(points), 0)

        def favoured(points: Floats) -> Floats:
            bids = prices * random.uniform(0, 1, len(prices)) ** 2
            costs = hull.costs(self.tangent(points, clauses)[None])[0]
            return hull.cheapest(distances + bids[:, None] * costs)

        starts = np.repeat(self.start, len(roots), 0)
        starts[::3] = starts[0] if self.best is None else self.best
        ends = descended(hull, starts, energy, favoured, steps, random, clock)
        for point in ends[np.argsort(energy(ends) / (self._excess(ends) < 0))[:3]]:
            if self._excess(point[None]) < 0:
                self._accept(self._drawn_back(point)[None])

    def _greedy(self, clock: Clock) -> None:
        """One variable at a time, by the move that does most for its distance."""
        point, free = self.start, np.flatnonzero(~self.domain.is_tied).tolist()
        self.offer(point)
        grids = {i: self.frontier.grid(i, 16) for i in free}
        for _ in range(2 * len(free)):
            tried = self.domain.tied(np.vstack([along(point, *grid) for grid in grids.items()]))
            distances = self.metric(tried)
            is_near = distances < 1.05 * self.distance
            if clock.is_up or not is_near.any():
                break
            tried, distances = tried[is_near], distances[is_near]
            excess = self._excess(tried)
            self.offer(tried[excess < 0])
            gains = (self._excess(point) - excess) * (excess >= 0)
            worth = gains / np.maximum(distances - self.metric(point), 1e-3 * distances + 1e-9)
            # A move that does next to nothing would use up the turns.
            worth[(gains < 0.1 * gains.max()) | (distances > self.distance)] = 0
            if not worth.max() > 0:
                break
            point = tried[[worth.argmax()]]

    def tidied(self) -> Floats | None:
        """The best point, with few digits."""
        if self.best is None:
            return None

        def test(points: Floats) -> Bools:
            is_near = self.metric(points) <= (1 + self.slack / 4) * self.distance
            return is_near & (self._excess(points) < 0)

        moved = np.flatnonzero(self.best != self.metric.origin).tolist()
        point = rounded_off(self.domain, self.roots, self.best, moved, test)
        return point if self.breaks(point[None])[0] else self.best

    def exhausted(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        distances, claimed = self.metric(points), self.claimed
        if len(near := np.flatnonzero(distances < enough)):
            least = claimed.bounds_at(points[near], clause)
            distances[near[claimed.holds(least, claimed.needed[clause])]] = np.inf
        return distances.min(), points[np.argsort(distances)[:4]]

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        """It says nothing past what is `enough`, since points that are further are left out."""
        hull, specification = Hull(self.frontier, parts), self.specification
        distances = self._distances(hull)
        left = hull.clipped(distances, enough - hull.lowest(distances).sum(1))
        left = self.domain.narrowed(left)
        is_gone = (left.lower > left.upper).any(1, keepdims=True)  # as a tie may make it
        left = Box(*np.where(is_gone[None], [parts.lower, parts.upper], [left.lower, left.upper]))
        hull = Ball(self.frontier, left, self._distances, enough)
        floors, rows = self.bounder.over(hull, clock), np.arange(len(clauses))
        distances = hull.distances
        constants = specification.constants[clauses] - specification.needed[clauses, None]
        each = zip(specification.coefficients[clauses].swapaxes(0, 1), constants.T, strict=True)
        found = [
            own for margin in each for own in self._priced(hull, floors, distances, *margin, enough)
        ]
        for own in found:
            left = left.cut(hull.clipped(own.costs, np.nan_to_num(enough - own.least, nan=np.inf)))
        best = np.argmax([own.least for own in found], axis=0)
        columns = zip(*((own.least, own.gains, own.cuts) for own in found), strict=True)
        least, gains, cuts = (np.array(column)[best, rows] for column in columns)
        points = np.concatenate([own.points for own in found])
        # What is then left of the gap is the allowance for rounding, which no split removes.
        is_futile = (
            self.is_tight & (gains.sum(1) < self.slack / 50 * least) & (self.slack == _SLACK)
        )
        is_futile &= specification.constants.shape[1] == 1
        gains = np.where(is_futile[:, None], -1, gains + 1e-12 * hull.widths)
        return Bound(np.minimum(least, enough), left, gains, points, cuts)

    def _priced(
        self,
        hull: Hull,
        floors: Floors,
        distances: Floats,
        coefficients: Floats,
        constant: Floats,
        enough: Floats,
    ) -> list["_Priced"]:
        """A floor that suits its price is closest near that price, so the price is sought by
        cutting planes: between a point that breaks the margin and one that does not."""
        found, sides = list[_Priced](), dict[bool, tuple[float, float]]()
        price = self.price or min(self.distance, 1) / max(self._excess(self.start)[0], 1e-30)
        for _ in range(_PRICINGS if self.is_tight else 1):
            floor = floors.under(coefficients, distances / price)
            found.append(self._knapsack(hull, floor, distances, constant))
            if not self.is_tight or found[-1].least >= enough or not floor.is_tuned:
                break
            point = self.domain.tied(floor.points)
            margin = (self.frontier.outputs(point)[0] @ coefficients[0] + constant).item()
            sides[margin < 0] = self.metric(point)[0], margin
            before, best = price, float(found[-1].price[0])
            price = np.clip(
                best, *(price / 8, price / 1.5) if margin < 0 else (1.5 * price, 8 * price)
            )
            if len(sides) == 2:
                (near, above), (far, below) = sides[False], sides[True]
                price = np.clip((far - near) / (above - below), before / 8, before * 8)
                self.price = float(price)
                if abs(price / before - 1) < 0.05:
                    break
        return found

    def _knapsack(self, hull: Hull, floor: Floor, distances: Floats, constant: Floats) -> "_Priced":
        """The best price for one floor. There one variable is torn between two slots."""
        constant, rows = constant + floor.constant, np.arange(len(distances))
        spread = np.ptp(floor.costs, axis=1) + 1e-30
        prices = Box(np.log(1e-7 / spread), np.log(1e7 / spread))
        for _ in range(_ZOOMS):
            grid = np.exp(prices[None].between(_GRID[:, None]))
            sums = hull.lowest(distances[None] + grid[..., None] * floor.costs[None]).sum(2)
            best = (bounds := sums + grid * constant[None]).argmax(0)
            prices = Box(
                *(np.log(grid[np.clip(best + k, 0, len(grid) - 1), rows]) for k in (-1, 1))
            )
        price = grid[best, rows]
        least = bounds[best, rows] - 1e-12 * (abs(sums[best, rows]) + abs(price * constant))
        least = np.fmax(least, hull.lowest(distances).sum(1))
        least[constant + hull.lowest(floor.costs).sum(1) > 0] = np.inf

        ends = (
            distances + np.exp(end)[:, None] * floor.costs for end in (prices.lower, prices.upper)
        )
        near, far = (hull.chosen(costs) for costs in ends)
        above, below = (constant + floor.costs[rows[:, None], at].sum(1) for at in (near, far))
        share = np.nan_to_num((above + 2 * self.clearance) / (above - below), nan=1).clip(0, 1)
        first, last = (hull.coordinates[rows[:, None], at] for at in (near, far))
        between = Box(first, last).between(share[:, None])
        # The bound draws a chord between the two slots, so split at the vertex nearest its point.
        is_inside = (np.minimum(near, far)[:, hull.owners] < np.arange(len(hull.owners))[None]) & (
            np.maximum(near, far)[:, hull.owners] > np.arange(len(hull.owners))[None]
        )
        gaps = np.where(is_inside, abs(hull.coordinates - between[:, hull.owners]), np.inf)
        has_vertex, snapped = (
            abs(near - far) > 1,
            self.domain.snapped(between, hull.parts, last > first),
        )
        cuts = np.where(has_vertex, hull.cheapest(gaps), np.where(first != last, between, np.nan))
        lengths = (distances[rows[:, None], far] - distances[rows[:, None], near]).clip(0)
        torn = lengths * np.minimum(share, 1 - share)[:, None]
        overshoots = abs(self.metric.each(snapped) - self.metric.each(between))
        is_number = (self.metric.scales[None] > 0) & (np.maximum(first, last) != ABSENT)
        gains = price[:, None] * floor.gains + np.where(has_vertex | ~is_number, torn, overshoots)
        costs = distances + price[:, None] * floor.costs
        return _Priced(least, price, costs, gains, cuts, np.array([last, snapped, floor.points]))


class _Priced(NamedTuple):
    least: Floats
    price: Floats
    costs: Floats  # of the slots: their distance, and their floor at the price
    gains: Floats
    cuts: Floats
    points: Floats
