"""Finds the nearest point that violates a specification, and a lower bound on its distance."""

import contextlib
from dataclasses import replace
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.domain import Domain, Variable
from glassfold.verification.guarantees.bounds.budget import affordable_moves, nearest_in
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.forest_cuts import Grounds
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Ball, Hull, LowerBound
from glassfold.verification.guarantees.bounds.knapsack import DistanceBound, bound_distance
from glassfold.verification.guarantees.bounds.lower_bounds import LowerBounds
from glassfold.verification.guarantees.bounds.metric import Metric
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.listing import nearest_points
from glassfold.verification.guarantees.min_norm import MinNormAttack
from glassfold.verification.guarantees.problems import (
    Bound,
    DomainProblem,
    SpecProblem,
    favour_ties,
    with_forest_cuts,
)
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.specifications import Specification

_BISECTIONS, _DUAL_STEPS = 5, 4
_MOST_LISTED, _MOST_ENTRIES, _RUN_AT_ONCE = 2**15, 2**21, 2**10
_STAGES = 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 1.0  # as shares of the distance to prove
_BRIEF_SECONDS = 0.9  # the default seconds to spend after the first step, if the bound is loose


@final
class NearestProblem(DomainProblem):
    """The branch-and-bound problem of finding the nearest input that violates a specification. For
    each clause (condition) of the specification, it minimises the distance from the original input
    to an input that violates that clause."""

    attack_delay = 0.0

    def __init__(self, claim: SpecProblem, metric: Metric) -> None:
        super().__init__(claim.frontier, claim.roots, np.full(len(claim.needed), -np.inf))
        self.claim, self.metric, self.attack = claim, metric, MinNormAttack(claim, metric)
        self.width, self.is_tight = claim.width, claim.is_tight
        self.attack_ratio = claim.attack_ratio if self.is_tight else 2.0
        self.is_quick, self.radius = claim.is_quick, np.inf  # beyond which nothing is examined
        if claim.frontier.is_stepwise or self.is_quick:
            self.attack_ratio = 0.2
        self.lam = 0.0  # the last useful Lagrange multiplier, if any

    def aims(self) -> Floats:
        return np.full((1, len(self.needed)), min(self.attack.aim, self.radius))

    def offer(self, points: Floats, roots: Ints, clauses: Ints) -> None:
        self.attack.offer(points)

    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None:
        self.attack.search(roots, clauses, steps, random, clock)

    def bound_all(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        distances, claim = self.metric(points), self.claim
        if len(near := np.flatnonzero(distances < enough)):
            least = claim.bounds_at(points[near], clause)
            distances[near[claim.holds(least, claim.needed[clause])]] = np.inf
        return distances.min(), points[np.argsort(distances)[:4]]

    def ball(self, parts: Box, radii: Floats) -> Ball:
        hull = Hull(self.frontier, parts)
        distances = self.metric.of_slots(hull)
        least, origin = hull.lowest(distances), self.metric.origin[None]
        left = hull.clipped(distances, radii - least.sum(1))
        is_held = (self.metric.changes_left(least) <= 0)[:, None] & (least == 0)
        is_held &= self.metric.scales[None] < np.inf
        left = self.domain.narrow(Box(*np.where(is_held, origin, [left.lower, left.upper])))
        is_gone = (left.lower > left.upper).any(1, keepdims=True)  # as a tie may make it
        left = Box(*np.where(is_gone[None], [parts.lower, parts.upper], [left.lower, left.upper]))
        return Ball(self.frontier, left, self.metric.of_slots, radii)

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        """Bound from below the distance from the original input to any input in each box that
        violates the claim. Inputs at a distance above `enough` are not examined, so the bounds are
        capped at `enough`."""
        ball, claim, attack = self.ball(parts, enough), self.claim, self.attack
        bounds, left, rows = claim.bounder.over(ball, clock), ball.parts, np.arange(len(clauses))
        constants = claim.specification.constants[clauses] - claim.needed[clauses, None]
        margins = zip(
            claim.specification.coefficients[clauses].swapaxes(0, 1), constants.T, strict=True
        )
        if self.frontier.is_stepwise:
            return self._bound_forests(
                ball, [bounds.under(a, ball.distances) for a, _ in margins], constants, enough
            )
        duals = [d for margin in margins for d in self._duals(ball, bounds, *margin, enough)]
        for d in duals:
            left = left.cut(ball.clipped(d.costs, np.nan_to_num(enough - d.relaxed, nan=np.inf)))
        best = np.argmax([d.least for d in duals], axis=0)
        columns = zip(*((d.least, d.gains, d.cuts) for d in duals), strict=True)
        least, gains, cuts = (np.array(column)[best, rows] for column in columns)
        # What is then left of the gap is the allowance for rounding, which no split removes.
        is_futile: Bools = gains.sum(1) < attack.slack / 50 * least
        is_futile &= self.is_tight and not attack.is_exact and constants.shape[1] == 1
        gains = np.where(is_futile[:, None], -1, gains + 1e-12 * ball.widths)
        gains = favour_ties(self.domain, gains, duals[-1].points[0]) if self.is_tight else gains
        if self.is_quick:  # a change uses up distance, so first settle whether there is one
            origin = self.metric.origin[None]
            sides = np.nextafter(origin, np.where(left.upper > origin, np.inf, -np.inf))
            is_optional = (left.lower <= origin) & (origin <= left.upper)
            cuts = np.where(is_optional & np.isnan(cuts), sides, cuts)
        points = np.concatenate([d.points for d in duals])
        return Bound(np.minimum(least, enough), left, gains, points, cuts)

    def _bound_forests(
        self, ball: Ball, bounds: list[LowerBound], constants: Floats, enough: Floats
    ) -> Bound:
        """Bound the distance for a network of forests alone, from the `bounds` on its margins. It
        is the distance to the box, once the parts in which some margin is above 0 are cut off."""
        margins = np.array([b.constant + ball.lowest(b.costs).sum(1) for b in bounds]) + constants.T
        left = ball.parts
        for lower, margin in zip(bounds, margins, strict=True):
            left = left.cut(lower.clipped(ball, np.nan_to_num(-margin, nan=np.inf)))
        grounds, left = Grounds(ball.parts, left), self.domain.narrow(left)
        is_gone = (left.lower > left.upper).any(1) | (margins.max(0) > 0)
        left = Box(*np.where(is_gone[:, None], [ball.homes], [left.lower, left.upper]))
        nearest = nearest_in(self.domain, self.metric, left)
        least = np.where(is_gone, np.inf, self.metric(nearest) * (1 - 1e-12))
        points = np.array([lower.points for lower in bounds])
        bound = Bound(np.minimum(least, enough), left, np.zeros(nearest.shape), points)
        weights = self.claim.specification.weights(margins) + 1e-3
        branchings = [each.branching for each in bounds if each.branching]
        bound = with_forest_cuts(bound, ball.parts, branchings, weights, False)
        closest, rows = margins.argmax(0), np.arange(len(least))
        pulls = np.array([each.pulls for each in branchings])[closest, rows]
        ends = Box(nearest, np.clip(points[closest, rows], left.lower, left.upper))
        gains, cuts, tried = affordable_moves(ball, self.metric, ends, pulls, enough - least)
        assert bound.cuts is not None
        is_better = (gains > bound.gains) & (bound.gains >= 0)
        gains, cuts = np.where(is_better, gains, bound.gains), np.where(is_better, cuts, bound.cuts)
        gains = favour_ties(self.domain, gains, ends.upper)
        grounds = grounds.with_bound(margins.max(0), branchings, weights)
        uncut, cut = np.where(np.array([grounds.uncut, grounds.cut]) > 0, np.inf, -np.inf)
        grounds = grounds._replace(uncut=uncut, cut=cut)  # as distances
        return bound._replace(gains=gains, cuts=cuts, points=tried[None], grounds=grounds)

    def _duals(
        self, ball: Ball, lower: LowerBounds, coefficients: Floats, constant: Floats, enough: Floats
    ) -> list[DistanceBound]:
        """Return Lagrangian lower bounds on the distance from the original input to one that
        violates the claim, one for each Lagrange multiplier tried. Each next multiplier comes from
        the cutting-plane method, using the latest point that violates the claim and the latest that
        does not."""
        duals, sides, attack = list[DistanceBound](), dict[bool, tuple[float, float]](), self.attack
        lam = self.lam or min(attack.distance, 1) / max(attack.excess(attack.start)[0], 1e-30)
        for _ in range(_DUAL_STEPS):
            bound = lower.under(coefficients, ball.distances / lam)
            duals.append(bound_distance(ball, bound, self.metric, constant, 2 * attack.clearance))
            if not bound.is_tuned or duals[-1].least >= enough:
                break
            point = self.domain.tied(bound.points)
            margin = (self.frontier.outputs(point)[0] @ coefficients[0] + constant).item()
            sides[margin < 0], before = (self.metric.each(point).sum(), margin), lam
            factors = (1 / 8, 1 / 1.5) if margin < 0 else (1.5, 8)
            lam = before * np.clip(duals[-1].price[0] / before, *factors)
            if len(sides) == 2:
                (near, above), (far, below) = sides[False], sides[True]
                self.lam = lam = np.clip((far - near) / (above - below), before / 8, before * 8)
                if abs(lam / before - 1) < 0.05:
                    break
        return duals

    def try_nearest(self, clock: Clock) -> float:
        """Run the network on the inputs nearest to the original, in order, until one violates the
        specification or time is up. Return a distance within which none does. Each change is
        charged, so the nearest inputs are few."""
        most = min(_MOST_LISTED, _MOST_ENTRIES // len(self.domain))
        given = self.domain, self.metric, self.attack.distance, most
        points, distances, radius = nearest_points(*given)
        for start in range(0, len(points), _RUN_AT_ONCE):
            if start and clock.is_up:
                return float(distances[start])
            found = start + np.flatnonzero(self.claim.violates(points[start:][:_RUN_AT_ONCE]))
            if len(found):
                self.attack.offer(points[found])
                return float(distances[found[0]])
        return radius

    def clear_within(self, cleared: float, clock: Clock) -> float:
        """Find by bisection a distance from the original input within which nothing violates the
        specification, beyond the one that is `cleared` already. This gives a useful bound quickly,
        whereas branch and bound improves a loose bound only when it has nearly finished."""
        clauses = np.arange(len(self.needed))
        most = radius = min(self.attack.distance, len(self.domain))
        with contextlib.suppress(OutOfTime):
            for _ in range(_BISECTIONS * (most > cleared)):
                radius = (cleared * most) ** 0.5 if cleared else radius / 3
                each = ((self.roots, clauses[[i]], np.array([radius]), clock) for i in clauses)
                is_clear = all(self.bound(*args).least >= radius for args in each)
                cleared, most = (radius, most) if is_clear else (cleared, radius)
        return cleared

    def clear_in_stages(self, cleared: float, attacked: float, clock: Clock, seed: int) -> None:
        """Run branch and bound within larger and larger distances, beyond the one that is `cleared`
        already. The work grows so fast with the distance that the last stage takes most of it.
        The attack has had `attacked` seconds so far, which count toward its share."""
        for share in _STAGES:
            if (radius := share * self.attack.aim) > 1.02 * cleared or share == 1:
                self.radius, tree = radius, search_tree(self, seed)
                tree.attack_seconds = attacked
                while tree.step(True, clock):
                    pass
                attacked = tree.attack_seconds - self.attack_ratio * tree.branching_seconds


def _narrowed(problem: NearestProblem) -> NearestProblem:
    """Return the problem again for only the inputs that are as near as the best so far. Most of a
    forest's leaves and cuts lie further off, so its bounds become both tighter and quicker."""
    metric, attack, domain = problem.metric, problem.attack, problem.domain
    box = problem.ball(problem.roots, np.array([1.001 * attack.distance])).parts
    domain = replace(domain.within(box, np.zeros(len(domain), bool)), ties=domain.ties)
    frontier = Frontier(domain, problem.frontier.network, metric.origin)
    grid = frontier.forests.grid
    cells = enumerate(
        zip(map(np.clip, metric.origin, grid.starts, grid.stops), grid.stops, strict=True)
    )
    distances = [metric.each(np.transpose(ends), np.array([i, i])).min(1) for i, ends in cells]
    frontier.forests.ball = distances, attack.distance
    narrowed = _nearest_problem(frontier, problem.claim.specification, metric)
    narrowed.attack.best, narrowed.attack.distance = attack.best, attack.distance
    return narrowed


def _nearest_problem(
    frontier: Frontier, specification: Specification, metric: Metric
) -> NearestProblem:
    claim = SpecProblem(frontier, choose_bounder(frontier), specification, frontier.domain.box)
    return NearestProblem(claim, metric)


def _set_apart(variable: Variable, origin: float) -> Variable:
    """Give the origin an interval of its own, since the distance jumps on either side of it."""
    below = variable.between(-np.inf, np.nextafter(origin, -np.inf))
    above = variable.between(np.nextafter(origin, np.inf), np.inf)
    return below.joined(variable.between(origin, origin), above)


def find_nearest(
    domain: Domain,
    network: EncodedNet,
    specification: Specification,
    metric: Metric,
    clock: Clock,
    seed: int,
    patience: float = 1.0,
) -> tuple[Floats | None, float]:
    """Search for the input nearest to `metric.origin` that violates the specification. Return the
    nearest found, or None, and a proved lower bound on the distance to every such input. Give up if
    none is found in the share `patience` of the time."""
    domain = replace(domain, variables=tuple(map(_set_apart, domain.variables, metric.origin)))
    with on_all_cores():
        frontier, seeking = Frontier(domain, network, metric.origin), clock.share(patience)
        tree = search_tree(problem := _nearest_problem(frontier, specification, metric), seed)
        is_brief = not (clock.is_chosen or problem.is_tight)
        hull = Hull(frontier, domain.box)
        least = metric.at(hull.cheapest(metric.of_slots(hull))[0])
        with contextlib.suppress(OutOfTime):
            tree.step(True, clock)
            while frontier.is_stepwise and problem.attack.best is None and tree.step(True, seeking):
                pass
            attacked = tree.attack_seconds
            if not problem.is_tight:
                share = min(0.3, _BRIEF_SECONDS / clock.timeout) if is_brief else 0.3
                least = max(least, problem.try_nearest(clock.share(share)))
            if frontier.forests and least < problem.attack.aim < np.inf:
                tree = search_tree(problem := _narrowed(problem), seed)
            attack, briefly = problem.attack, clock.share(min(1, _BRIEF_SECONDS / clock.timeout))
            finishing = briefly if is_brief else clock
            if problem.is_quick and least < attack.aim < np.inf:
                problem.clear_in_stages(least, attacked, finishing, seed)
            elif not problem.is_tight and least < attack.aim:
                least = problem.clear_within(least, (briefly if is_brief else seeking).share(0.5))
            while least < attack.aim and tree.step(
                True, seeking if attack.best is None else finishing
            ):
                pass
        point = problem.attack.rounded_best()
    least = max(least, float(problem.proved.min()))
    return point, least if point is None else min(least, metric.at(point))
