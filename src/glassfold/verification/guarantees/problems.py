"""The problems that branch and bound solves over a domain. Each says how to bound a claim on a box,
and how to search for a counterexample. The boxes that it starts from are its *roots*."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box, least_over
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock, parallel_map, split_range
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.forest_cuts import Branching, Grounds
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.lower_bounds import Bounder
from glassfold.verification.guarantees.descent import descend, sample_points
from glassfold.verification.problem import ProofState
from glassfold.verification.specifications import Specification

FEW_POINTS = 1e7  # a region that has no more gets exact answers, if there is time
_CONFIRMED_AT_ONCE, _ENTRIES_AT_ONCE = 1024, 2**21


class Bound(NamedTuple):
    """The result of bounding a batch of branch-and-bound subproblems: a lower bound for each, with
    hints on where to split it."""

    least: Floats
    left: Box  # the clipped box: outside it, the clause is above what was enough
    gains: Floats  # parts × variables; below 0 where a split would be of no use
    points: Floats  # any number × parts × variables: those worth trying
    cuts: Floats | None = None  # parts × variables: where to split, if not NaN
    halves: Floats | None = None  # 2 × parts × variables: the bounds on either side of those cuts
    grounds: Grounds | None = None  # if it is a bound on forests


class DomainProblem(ProofState, abc.ABC):
    """A function to bound from below over boxes of a domain, for branch and bound. A subclass gives
    the bounding method, and the search for inputs with low values."""

    width = 1  # how many subproblems to bound at once
    is_tight = False  # whether splitting soon closes the gap
    is_quick = False  # whether a box takes only as long as running the network a few dozen times
    attack_ratio = 0.5  # the seconds of attack for each second of bounding
    attack_delay = 0.5  # seconds of bounding, which in a forest finds good inputs by itself
    ordered: int | None = None  # a variable whose halves overlap. The last one shares its box

    def __init__(
        self, frontier: Frontier, roots: Box, needed: Floats, is_strict: bool = False
    ) -> None:
        super().__init__(len(roots.lower), needed, is_strict)
        self.frontier, self.domain, self.roots = frontier, frontier.domain, roots

    @property
    def is_proved(self) -> Bools:
        """Whether each clause (condition) of the claim is proved in each box. A clause that need
        only reach −∞, such as the open end of a range, always counts as proved."""
        return super().is_proved | (self.needed == -np.inf)

    @abc.abstractmethod
    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound: ...

    @abc.abstractmethod
    def bound_all(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        """Bound one clause (condition) of the claim from below at each of these inputs. Return the
        least of those bounds, and the inputs that come nearest to violating the claim."""

    @abc.abstractmethod
    def offer(self, points: Floats, roots: Ints, clauses: Ints) -> None:
        """Evaluate possible counterexamples, and record those that come nearest to violating the
        claim."""

    @abc.abstractmethod
    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None: ...


class ClaimProblem(DomainProblem):
    """A branch-and-bound problem about a claim, which one counterexample refutes."""

    @abc.abstractmethod
    def values(self, points: Floats, clauses: Ints) -> Floats: ...

    @abc.abstractmethod
    def downhill(self, hull: Hull, points: Floats, clauses: Ints) -> Floats:
        """Return the input in each box that comes nearest to violating a clause (condition) of the
        claim, judged by the clause's linear approximation at that box's entry of `points`."""

    @abc.abstractmethod
    def violates(self, points: Floats) -> Bools:
        """Tell which points violate the claim, by running the network itself."""

    def starting_points(self, points: Floats, parts: Box) -> Floats:
        """Return the starting points for PGD."""
        return points

    def worsen(self, points: Floats, roots: Ints) -> Floats:
        """Move suspected counterexamples so that they violate the claim by more."""
        return points

    def all_values(self, points: Floats) -> Floats:
        """Return the value of every clause (condition) of the claim at each point, as clauses ×
        points."""
        return self.values(points, np.zeros(len(points), int))[None]

    def violations(self, points: Floats) -> Floats:
        """Return by how much each point violates the claim."""
        return (self.needed[:, None] - self.all_values(points)).max(0)

    def offer_for_all(self, points: Floats) -> None:
        """For each clause (condition) of the claim, pick the one of `points` that comes nearest to
        violating it, and test that point as a counterexample. The points must lie in the problem's
        first box."""
        clauses = np.arange(len(self.needed))
        self.offer(points[self.all_values(points).argmin(1)], 0 * clauses, clauses)

    def offer(self, points: Floats, roots: Ints, clauses: Ints) -> None:
        chosen = self.record(roots, clauses, self.values(points, clauses), points)
        for at in (chosen[piece] for piece in split_range(len(chosen), _CONFIRMED_AT_ONCE, np.inf)):
            tried = self.worsen(points[at], roots[at])
            is_real = self.violates(tried)
            for root, point in zip(roots[at][is_real].tolist(), tried[is_real], strict=True):
                self.refute(root, point)

    def search(
        self, roots: Ints, clauses: Ints, steps: int, random: np.random.Generator, clock: Clock
    ) -> None:
        """Run a local search in each input box `roots[i]` for a counterexample to the claim's
        condition `clauses[i]`. About a quarter of the searches start from the worst input so far,
        and the rest at random."""

        def attack(task: tuple[slice, np.random.Generator]) -> Floats:
            piece, random = task
            hull, goals = Hull(self.frontier, self.roots[roots[piece]]), clauses[piece]
            starts = sample_points(hull, random)
            for i in np.flatnonzero(random.random(len(starts)) < 0.25).tolist():
                starts[i] = self.witnesses.get((roots[piece][i], goals[i]), starts[i])
            return descend(
                hull,
                self.starting_points(starts, hull.parts),
                lambda points: self.values(points, goals),
                lambda points: self.downhill(hull, points, goals),
                steps,
                random,
                clock,
            )

        pieces = split_range(len(roots), min(256, 2**20 / self.frontier.body.entries), 16)
        tasks = list(zip(pieces, random.spawn(len(pieces)), strict=True))
        self.offer(np.vstack([*parallel_map(attack, tasks)]), roots, clauses)


def point_bounds(frontier: Frontier, points: Floats, coefficients: Floats) -> Floats:
    """Bound `coefficients · output` from below at each point, however the network rounds. The
    result is rows of coefficients × points."""
    x = frontier.at(points)
    boxes = [Box(x, x).widened(frontier.error[None])]
    for node in frontier.body.nodes[1:]:
        boxes.append(node.interval([boxes[s] for s in node.sources], frontier.body.rounding))
    some = split_range(len(coefficients), _ENTRIES_AT_ONCE / boxes[-1].lower.size, np.inf)
    return np.vstack([least_over(boxes[-1][None], coefficients[piece, None]) for piece in some])


def favour_ties(domain: Domain, gains: Floats, points: Floats) -> Floats:
    """Return the branching scores (`gains`), raised for each variable that is inconsistent in
    `points` with a variable derived from it, such as a date with the wrong month. The points attain
    the lower bounds, and only splitting those variables can rule them out."""
    broken = domain.broken_ties(points)
    return np.where(broken, np.maximum(gains, 0) + abs(gains).max(1, keepdims=True) + 1e-9, gains)


def with_forest_cuts(
    bound: Bound, parts: Box, branchings: Sequence[Branching], weights: Floats, is_one: bool
) -> Bound:
    """Add to a bound the cuts that its forests suggest. Each of `branchings` is of one margin,
    and has a row of `weights`. If the bound `is_one` margin's, the halves get bounds too."""
    each = [branching.by_variable(bound.left) for branching in branchings]
    gains, cuts, rises = map(np.array, zip(*each, strict=True))
    gains *= weights[..., None]
    cuts = np.take_along_axis(cuts, gains.argmax(0)[None], 0)[0]
    gains = bound.gains + gains.sum(0)
    # A box that lost a half at every cut that was tried is bounded again, and not split blindly.
    is_cut = ((bound.left.lower > parts.lower) | (bound.left.upper < parts.upper)).any(1)
    gains[is_cut & ~gains.any(1)] = -1
    halves = bound.least[:, None] + rises[0] if is_one else None
    return bound._replace(gains=gains, cuts=cuts, halves=halves)


class SpecProblem(ClaimProblem):
    """The branch-and-bound problem of whether a network's outputs meet a specification."""

    def __init__(
        self, frontier: Frontier, bounder: Bounder, specification: Specification, roots: Box
    ) -> None:
        super().__init__(frontier, roots, specification.needed, specification.is_strict)
        self.bounder, self.specification = bounder, specification
        self.width, self.is_tight = bounder.width, bounder.is_tight
        self.is_quick = bounder.is_quick
        if self.is_tight or self.is_quick:  # the bound points to the worst inputs itself
            self.attack_ratio = 0.05 if self.is_tight else 0.15

    def margins(self, points: Floats, clauses: Ints) -> Floats:
        return self.specification.margins(self.frontier.outputs(points), clauses)

    def values(self, points: Floats, clauses: Ints) -> Floats:
        values = self.specification.combined(self.margins(points, clauses))
        return np.where(np.isfinite(values), values, np.inf)

    def all_values(self, points: Floats) -> Floats:
        values = self.specification.of_each_clause(self.frontier.outputs(points))
        return np.where(np.isfinite(values), values, np.inf)

    def gradient_at(self, points: Floats, clauses: Ints) -> Floats:
        """Return the gradient of the claim's condition `clauses[i]` at each input `points[i]`, with
        respect to the outputs of the network's per-variable layers (the frontier)."""
        body, specification = self.frontier.body, self.specification
        values = body.values(self.frontier.at(points))
        weights = specification.weights(specification.margins(values[-1], clauses))
        a = specification.gradient(weights, clauses)
        return np.nan_to_num(body.gradient(values, a), posinf=0, neginf=0)

    def downhill(self, hull: Hull, points: Floats, clauses: Ints) -> Floats:
        return hull.cheapest(hull.costs(self.gradient_at(points, clauses)[None])[0])

    def aims(self) -> Floats | None:
        return self.specification.aims(self.found)

    def violates(self, points: Floats) -> Bools:
        return self.specification.violates(self.frontier.network.run(points))

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        hull, specification = Hull(self.frontier, parts), self.specification
        bounds, left = self.bounder.over(hull, clock), parts
        constants = specification.constants[clauses]
        margins, seen = np.full(constants.T.shape, -np.inf), np.full(constants.T.shape, np.inf)
        gains_of, points, branchings = dict[int, Floats](), [], dict[int, Branching]()
        for i in range(len(margins)):
            least, best = specification.combined(margins), specification.best_with(i, margins, seen)
            if i and not np.any((best > least) & ~(least > enough)):
                continue
            clock.check()
            bound = bounds.under(specification.coefficients_of(clauses, np.array([i])))
            margins[i] = bound.constant + hull.lowest(bound.costs).sum(1) + constants[:, i]
            gains_of[i] = bound.gains
            points.append(bound.points)
            if bound.branching:
                branchings[i] = bound.branching
            if i + 1 < len(margins):
                seen = np.fmin(seen, self.margins(bound.points, clauses))
            if specification.is_enough_alone(i):
                room = np.nan_to_num(enough - margins[i], nan=np.inf)
                left = left.cut(bound.clipped(hull, room))
        weights = specification.weights(margins)[[*gains_of]] + 1e-3
        gains = np.einsum("mr,mrv->rv", weights, np.array([*gains_of.values()]))
        if branchings:
            whole = Bound(specification.combined(margins), left, gains, np.array(points))
            whole = with_forest_cuts(
                whole, parts, [*branchings.values()], weights, len(margins) == 1
            )
            grounds = Grounds(parts, left).with_bound(whole.least, [*branchings.values()], weights)
            gains = favour_ties(self.domain, whole.gains, points[0])
            whole = whole._replace(gains=gains, grounds=grounds)
            return self._settle_constant(whole, parts, clauses, enough)
        if self.is_tight:
            # With exact bounds, the gap is that the margins are least at different points; or if
            # there is only one, the allowance for rounding, which only enumeration removes.
            is_exact = gains.sum(1, keepdims=True) <= 1e-9 * (1 + abs(margins[0, :, None]))
            is_futile = len(margins) == 1 and self.domain.counts(parts)[0] > FEW_POINTS
            apart = hull.widths * ((np.ptp(points, axis=0) > 0) + 0.01)
            gains = np.where(is_exact, -1 if is_futile else apart, gains)
            gains = favour_ties(self.domain, gains, points[0])
        return Bound(specification.combined(margins), left, gains, np.array(points))

    def _settle_constant(self, bound: Bound, parts: Box, clauses: Ints, enough: Floats) -> Bound:
        """Where the forests are constant on a box, and nothing else varies, one point decides for
        all of it, even if it lies within rounding of the claim's limit."""
        at = np.flatnonzero((bound.gains == 0).all(1) & ~self.holds(bound.least, enough))
        if self.frontier.is_stepwise and len(at):
            at = at[self.frontier.forests.are_constant(parts[at])]
            for clause in np.unique(clauses[at]).tolist():
                its = at[clauses[at] == clause]
                bound.least[its] = np.fmax(
                    bound.least[its], self.bounds_at(parts.lower[its], clause)
                )
            bound.gains[at] = -1
        return bound

    def survive_a_call(self, points: Floats) -> Bools:
        """Tell which of these inputs, where the frontier's network keeps the claim, keep it in the
        user's own call too."""
        return np.ones(len(points), bool)

    def bounds_at(self, points: Floats, clause: int) -> Floats:
        """Return a lower bound on one clause (condition) of the claim at each input. Where the
        bound is too weak to prove the clause, run the network; if its output satisfies the clause,
        raise the bound just enough to count as proved."""
        spec, needed = self.specification, self.needed[clause]
        every = np.arange(spec.constants.shape[1])
        coefficients = spec.coefficients_of(np.array([clause]), every)
        margins = point_bounds(self.frontier, points, coefficients)
        least = spec.combined(margins + spec.constants[clause, :, None])
        unsure = np.flatnonzero(~self.holds(least, needed) & (least > -np.inf))
        if len(unsure) and not self.frontier.forests.allow_for_another_sum:
            ys = self.frontier.network.run(points[unsure])
            values = spec.combined(spec.margins(ys, np.full(len(ys), clause)))
            is_safe = (self.holds(values, needed) | ~spec.violates(ys)) & np.isfinite(values)
            is_safe[is_safe] = self.survive_a_call(points[unsure[is_safe]])
            least[unsure[is_safe]] = np.nextafter(needed, np.inf) if self.is_strict else needed
        return least

    def bound_all(self, points: Floats, clause: int, enough: float) -> tuple[float, Floats]:
        least = self.bounds_at(points, clause)
        return least.min(), points[np.argsort(least)[:16]]
