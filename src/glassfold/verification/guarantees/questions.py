"""A question about some parts of a domain, its *roots*, and the worst that has been found there."""

import abc
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box, least_over
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock, in_pieces, shared_out
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.floors import Bounder
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.search import descended, drawn
from glassfold.verification.problem import Problem
from glassfold.verification.specifications import Specification

FEW_POINTS = 1e7  # a region that has no more gets exact answers, if there is time
_CONFIRMED_AT_ONCE, _ENTRIES_AT_ONCE = 1024, 2**21


class Bound(NamedTuple):
    """Of one clause on each of some parts."""

    least: Floats
    left: Box  # of each part: outside it, the clause is above what was enough
    gains: Floats  # parts × variables; below 0 where a split would be of no use
    points: Floats  # any number × parts × variables: those worth trying
    cuts: Floats | None = None  # parts × variables: where to split, if not NaN


class Question(Problem, abc.ABC):
    """Each clause has a value at each point. A claim holds where all reach what is `needed`."""

    width = 1  # how many parts to bound at once
    is_tight = False  # whether splitting soon closes the gap
    searching = 0.5  # the seconds of search for each second of bounding
    ordered: int | None = None  # a variable whose halves overlap. The last one shares its box

    def __init__(
        self, frontier: Frontier, roots: Box, needed: Floats, is_strict: bool = False
    ) -> None:
        super().__init__(len(roots.lower), needed, is_strict)
        self.frontier, self.domain, self.roots = frontier, frontier.domain, roots

    @property
    def is_proved(self) -> Bools:
        """A clause of which nothing is needed holds even before it has a bound."""
        return super().is_proved | (self.needed == -np.inf)

    @abc.abstractmethod
    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound: ...

    @abc.abstractmethod
    def exhausted(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        """A bound on the clause at all these points, and those of them that are worth trying."""

    @abc.abstractmethod
    def offer(self, points: Floats, roots: Ints, clauses: Ints) -> None:
        """Take note of what these points give."""

    @abc.abstractmethod
    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None: ...


class Refutable(Question):
    """A question that a counterexample can settle."""

    @abc.abstractmethod
    def values(self, points: Floats, clauses: Ints) -> Floats: ...

    @abc.abstractmethod
    def favoured(self, hull: Hull, points: Floats, clauses: Ints) -> Floats:
        """For each point, where in its part the clause's tangent there is least."""

    @abc.abstractmethod
    def breaks(self, points: Floats) -> Bools:
        """By running the network itself."""

    def started(self, points: Floats, parts: Box) -> Floats:
        """Where to begin descents that were drawn to begin at these points."""
        return points

    def sharpened(self, points: Floats, roots: Ints) -> Floats:
        """Points that seem to break the claim, made to break it more plainly."""
        return points

    def all_values(self, points: Floats) -> Floats:
        """Clauses × points."""
        return self.values(points, np.zeros(len(points), int))[None]

    def breaches(self, points: Floats) -> Floats:
        """By how much each point breaks the claim."""
        return (self.needed[:, None] - self.all_values(points)).max(0)

    def offer_for_all(self, points: Floats) -> None:
        """Points of the first root, each to whichever clauses it is the worst for."""
        clauses = np.arange(len(self.needed))
        self.offer(points[self.all_values(points).argmin(1)], 0 * clauses, clauses)

    def offer(self, points: Floats, roots: Ints, clauses: Ints) -> None:
        chosen = self.record(roots, clauses, self.values(points, clauses), points)
        for own in (chosen[piece] for piece in in_pieces(len(chosen), _CONFIRMED_AT_ONCE, np.inf)):
            tried = self.sharpened(points[own], roots[own])
            is_real = self.breaks(tried)
            for root, point in zip(roots[own][is_real].tolist(), tried[is_real], strict=True):
                self.refute(root, point)

    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None:
        """One descent for each. Some go on from the worst point so far."""

        def descend(task: tuple[slice, np.random.Generator]) -> Floats:
            own, random = task
            hull, goals = Hull(self.frontier, self.roots[roots[own]]), clauses[own]
            starts = drawn(hull, random)
            for i in np.flatnonzero(random.random(len(starts)) < 0.25).tolist():
                starts[i] = self.witnesses.get((roots[own][i], goals[i]), starts[i])
            return descended(
                hull,
                self.started(starts, hull.parts),
                lambda points: self.values(points, goals),
                lambda points: self.favoured(hull, points, goals),
                steps,
                random,
                clock,
            )

        pieces = in_pieces(len(roots), min(256, 2**20 / self.frontier.body.entries), 16)
        tasks = list(zip(pieces, random.spawn(len(pieces)), strict=True))
        self.offer(np.vstack([*shared_out(descend, tasks)]), roots, clauses)


def at_each(frontier: Frontier, points: Floats, coefficients: Floats) -> Floats:
    """Margins × points: lower bounds that hold for every run."""
    x = frontier.at(points)
    boxes = [Box(x, x).widened(frontier.error[None])]
    for node in frontier.body.nodes[1:]:
        boxes.append(node.interval([boxes[s] for s in node.sources], frontier.body.rounding))
    some = in_pieces(len(coefficients), _ENTRIES_AT_ONCE / boxes[-1].lower.size, np.inf)
    return np.vstack([least_over(boxes[-1][None], coefficients[own, None]) for own in some])


def untying(domain: Domain, gains: Floats, points: Floats) -> Floats:
    """A floor that is least at no real input rises only if a tie is drawn tighter."""
    strays = domain.strays(points)
    return np.where(strays, np.maximum(gains, 0) + abs(gains).max(1, keepdims=True) + 1e-9, gains)


@final
class Claimed(Refutable):
    """Whether a specification holds."""

    def __init__(
        self, frontier: Frontier, bounder: Bounder, specification: Specification, roots: Box
    ) -> None:
        super().__init__(frontier, roots, specification.needed, specification.is_strict)
        self.bounder, self.specification = bounder, specification
        self.width, self.is_tight = bounder.width, bounder.is_tight
        if self.is_tight:  # the bound points to the worst inputs itself
            self.searching = 0.05

    def margins(self, points: Floats, clauses: Ints) -> Floats:
        return self.specification.margins(self.frontier.outputs(points), clauses)

    def values(self, points: Floats, clauses: Ints) -> Floats:
        values = self.specification.combined(self.margins(points, clauses))
        return np.where(np.isfinite(values), values, np.inf)

    def all_values(self, points: Floats) -> Floats:
        values = self.specification.of_each_clause(self.frontier.outputs(points))
        return np.where(np.isfinite(values), values, np.inf)

    def tangent(self, points: Floats, clauses: Ints) -> Floats:
        """Of each clause, at the frontier."""
        body, specification = self.frontier.body, self.specification
        values = body.values(self.frontier.at(points))
        weights = specification.weights(specification.margins(values[-1], clauses))
        a = specification.gradient(weights, clauses)
        return np.nan_to_num(body.gradient(values, a), posinf=0, neginf=0)

    def favoured(self, hull: Hull, points: Floats, clauses: Ints) -> Floats:
        return hull.cheapest(hull.costs(self.tangent(points, clauses)[None])[0])

    def aims(self) -> Floats | None:
        return self.specification.aims(self.found)

    def breaks(self, points: Floats) -> Bools:
        return self.specification.breaks(self.frontier.reader.run(points))

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        hull, specification = Hull(self.frontier, parts), self.specification
        floors, left = self.bounder.over(hull, clock), parts
        constants = specification.constants[clauses]
        margins, seen = np.full(constants.T.shape, -np.inf), np.full(constants.T.shape, np.inf)
        gains_of, points = dict[int, Floats](), []
        for i in range(len(margins)):
            least, best = specification.combined(margins), specification.best_with(i, margins, seen)
            if i and not np.any((best > least) & ~(least > enough)):
                continue
            clock.check()
            floor = floors.under(specification.coefficients_of(clauses, np.array([i])))
            margins[i] = floor.constant + hull.lowest(floor.costs).sum(1) + constants[:, i]
            gains_of[i] = floor.gains
            points.append(floor.points)
            if i + 1 < len(margins):
                seen = np.fmin(seen, self.margins(floor.points, clauses))
            if specification.is_enough_alone(i):
                room = np.nan_to_num(enough - margins[i], nan=np.inf)
                left = left.cut(hull.clipped(floor.costs, room))
        weights = specification.weights(margins)[[*gains_of]] + 1e-3
        gains = np.einsum("mr,mrv->rv", weights, np.array([*gains_of.values()]))
        if self.is_tight:
            # With exact floors, the gap is that the margins are least at different points; or if
            # there is only one, the allowance for rounding, which only a listing removes.
            is_exact = gains.sum(1, keepdims=True) <= 1e-9 * (1 + abs(margins[0, :, None]))
            is_futile = len(margins) == 1 and self.domain.counts(parts)[0] > FEW_POINTS
            apart = hull.widths * ((np.ptp(points, axis=0) > 0) + 0.01)
            gains = np.where(is_exact, -1 if is_futile else apart, gains)
            gains = untying(self.domain, gains, points[0])
        return Bound(specification.combined(margins), left, gains, np.array(points))

    def bounds_at(self, points: Floats, clause: int) -> Floats:
        """For each point. Where rounding could decide the claim, a run of the network does."""
        specification, needed = self.specification, self.needed[clause]
        every = np.arange(specification.constants.shape[1])
        coefficients = specification.coefficients_of(np.array([clause]), every)
        margins = at_each(self.frontier, points, coefficients)
        least = specification.combined(margins + specification.constants[clause, :, None])
        if len(unsure := np.flatnonzero(~self.holds(least, needed) & (least > -np.inf))):
            ys = self.frontier.reader.run(points[unsure])
            values = specification.combined(specification.margins(ys, np.full(len(ys), clause)))
            is_kept = (self.holds(values, needed) | ~specification.breaks(ys)) & np.isfinite(values)
            least[unsure[is_kept]] = np.nextafter(needed, np.inf) if self.is_strict else needed
        return least

    def exhausted(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        least = self.bounds_at(points, clause)
        return least.min(), points[np.argsort(least)[:16]]
