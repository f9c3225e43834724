"""The nearest point to a given one that breaks a specification, with a bound on how near any is."""

import contextlib
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.floors import Floors
from glassfold.verification.guarantees.bounds.frontier import Frontier, Reader
from glassfold.verification.guarantees.bounds.hull import Ball, Hull
from glassfold.verification.guarantees.bounds.knapsack import Metric, Priced, priced
from glassfold.verification.guarantees.bounds.pairwise import bounder_of
from glassfold.verification.guarantees.questions import Bound, Claimed, Question, untying
from glassfold.verification.guarantees.seeking import Seeker
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.specifications import Specification

_BISECTIONS, _PRICINGS = 5, 4
_BRIEFLY = 0.9  # the seconds that are spent by default after the first look, if the bound is loose


@final
class Nearest(Question):
    """A clause's value is the distance of a point that breaks it. Nothing is needed of that."""

    def __init__(self, claimed: Claimed, metric: Metric) -> None:
        super().__init__(claimed.frontier, claimed.roots, np.full(len(claimed.needed), -np.inf))
        self.claimed, self.metric, self.seeker = claimed, metric, Seeker(claimed, metric)
        self.width, self.is_tight = claimed.width, claimed.is_tight
        self.searching = claimed.searching if self.is_tight else 2.0
        self.price = 0.0  # the last that was of use, if any

    def aims(self) -> Floats:
        return np.full((1, len(self.needed)), self.seeker.aim)

    def offer(self, points: Floats, roots: Ints, clauses: Ints) -> None:
        self.seeker.offer(points)

    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None:
        self.seeker.search(roots, clauses, steps, random, clock)

    def exhausted(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        distances, claimed = self.metric(points), self.claimed
        if len(near := np.flatnonzero(distances < enough)):
            least = claimed.bounds_at(points[near], clause)
            distances[near[claimed.holds(least, claimed.needed[clause])]] = np.inf
        return distances.min(), points[np.argsort(distances)[:4]]

    def _ball(self, parts: Box, radii: Floats) -> Ball:
        hull = Hull(self.frontier, parts)
        distances = self.metric.of_slots(hull)
        left = self.domain.narrowed(hull.clipped(distances, radii - hull.lowest(distances).sum(1)))
        is_gone = (left.lower > left.upper).any(1, keepdims=True)  # as a tie may make it
        left = Box(*np.where(is_gone[None], [parts.lower, parts.upper], [left.lower, left.upper]))
        return Ball(self.frontier, left, self.metric.of_slots, radii)

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        """It says nothing past what is `enough`, since points that are further are left out."""
        ball, claimed, seeker = self._ball(parts, enough), self.claimed, self.seeker
        floors, left, rows = claimed.bounder.over(ball, clock), ball.parts, np.arange(len(clauses))
        constants = claimed.specification.constants[clauses] - claimed.needed[clauses, None]
        margins = zip(
            claimed.specification.coefficients[clauses].swapaxes(0, 1), constants.T, strict=True
        )
        found = [own for margin in margins for own in self._priced(ball, floors, *margin, enough)]
        for own in found:
            left = left.cut(ball.clipped(own.costs, np.nan_to_num(enough - own.least, nan=np.inf)))
        best = np.argmax([own.least for own in found], axis=0)
        columns = zip(*((own.least, own.gains, own.cuts) for own in found), strict=True)
        least, gains, cuts = (np.array(column)[best, rows] for column in columns)
        # What is then left of the gap is the allowance for rounding, which no split removes.
        is_futile: Bools = gains.sum(1) < seeker.slack / 50 * least
        is_futile &= self.is_tight and not seeker.is_exact and constants.shape[1] == 1
        gains = np.where(is_futile[:, None], -1, gains + 1e-12 * ball.widths)
        gains = untying(self.domain, gains, found[-1].points[0]) if self.is_tight else gains
        points = np.concatenate([own.points for own in found])
        return Bound(np.minimum(least, enough), left, gains, points, cuts)

    def _priced(
        self, ball: Ball, floors: Floors, coefficients: Floats, constant: Floats, enough: Floats
    ) -> list[Priced]:
        """A floor that suits its price is closest near that price, so the price is sought by
        cutting planes: between a point that breaks the margin and one that does not."""
        found, sides, seeker = list[Priced](), dict[bool, tuple[float, float]](), self.seeker
        price = self.price or min(seeker.distance, 1) / max(seeker.excess(seeker.start)[0], 1e-30)
        for _ in range(_PRICINGS):
            floor = floors.under(coefficients, ball.distances / price)
            found.append(priced(ball, floor, self.metric, constant, 2 * seeker.clearance))
            if not floor.is_tuned or found[-1].least >= enough:
                break
            point = self.domain.tied(floor.points)
            margin = (self.frontier.outputs(point)[0] @ coefficients[0] + constant).item()
            sides[margin < 0], before = (self.metric.at(point[0]), margin), price
            factors = (1 / 8, 1 / 1.5) if margin < 0 else (1.5, 8)
            price = before * np.clip(found[-1].price[0] / before, *factors)
            if len(sides) == 2:
                (near, above), (far, below) = sides[False], sides[True]
                self.price = price = np.clip((far - near) / (above - below), before / 8, before * 8)
                if abs(price / before - 1) < 0.05:
                    break
        return found

    def clear_within(self, clock: Clock) -> float:
        """A distance within which nothing breaks the specification, by bisection. Splitting raises
        a loose bound only once most of the way to the best point is done, and this is quick."""
        clauses, cleared = np.arange(len(self.needed)), 0.0
        most = radius = min(self.seeker.distance, len(self.domain))
        with contextlib.suppress(OutOfTime):
            for _ in range(_BISECTIONS * (most > 0)):
                radius = (cleared * most) ** 0.5 if cleared else radius / 3
                each = ((self.roots, clauses[[i]], np.array([radius]), clock) for i in clauses)
                is_clear = all(self.bound(*asked).least >= radius for asked in each)
                cleared, most = (radius, most) if is_clear else (cleared, radius)
        return cleared


def nearest(
    domain: Domain,
    reader: Reader,
    specification: Specification,
    metric: Metric,
    clock: Clock,
    seed: int,
) -> tuple[Floats | None, float]:
    """The nearest point that was found, and a bound on how near any is."""
    with on_all_cores():
        frontier = Frontier(domain, reader, metric.origin)
        claimed = Claimed(frontier, bounder_of(frontier), specification, domain.box)
        tree, seeker = search_tree(question := Nearest(claimed, metric), seed), question.seeker
        is_brief = not (clock.is_chosen or question.is_tight)
        hull = Hull(frontier, domain.box)
        least = float(hull.lowest(metric.of_slots(hull)).sum())
        with contextlib.suppress(OutOfTime):
            tree.step(True, clock)
            briefly = clock.share(min(1, _BRIEFLY / clock.left))
            if not question.is_tight:
                least = max(least, question.clear_within(briefly.share(0.5) if is_brief else clock))
            while tree.step(True, briefly if is_brief and seeker.best is not None else clock):
                pass
        point = seeker.tidied()
    least = max(least, float(question.proved.min()))
    return point, least if point is None else min(least, metric.at(point))
