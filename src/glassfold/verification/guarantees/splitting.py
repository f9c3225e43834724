"""Branch and bound that splits a domain's variables, and checks a small box point by point."""

from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.branch_and_bound import SearchTree, Splits, Step, Strategy, box_of
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.forest_cuts import Grounds
from glassfold.verification.guarantees.problems import Bound, DomainProblem
from glassfold.verification.guarantees.trails import new_trail
from glassfold.verification.pool import Subproblems, concatenate, select

_DEEPEST = 400
_WORK_OF_A_LIST = 2e8  # the most multiplications that trying a subproblem's points may take
_LISTED_IF_QUICK = 16  # points, where a bound takes no longer than trying so many
_DESCENTS, _STEPS, _IDLE_ATTACKS = 48, 30, 3
_STALLED_BOOST = 6  # how many times more time attacks get while splitting proves next to nothing


@final
class DomainSplitting(Strategy):
    problem: DomainProblem
    memory_share = 0.25

    def __init__(self, problem: DomainProblem, seed: int) -> None:
        self.problem, self.trail = problem, new_trail(problem)
        self.rows, self.random = np.arange(problem.shape[0]), np.random.default_rng(seed)
        self.width, self.entries = problem.width, len(problem.domain)
        self.most_listed = np.clip(_WORK_OF_A_LIST / problem.frontier.body.work, 8, 2048)
        if problem.is_quick:
            self.most_listed = min(self.most_listed, _LISTED_IF_QUICK)
        if problem.frontier.is_stepwise:  # its bounds are exact long before a box has few points
            is_small = problem.domain.counts(problem.roots).sum() <= self.most_listed
            self.most_listed *= is_small and len(self.rows) == 1
        if problem.width == 1 and problem.is_tight:
            self.cores = 1

    def record(self, step: Step) -> None:
        if self.trail:
            self.trail.add(step)

    def roots(self, rows: Ints) -> Subproblems:
        return {"lower": self.problem.roots.lower[rows], "upper": self.problem.roots.upper[rows]}

    def order(self, tree: SearchTree, slots: Ints, aims: Floats) -> Ints:
        """Sort the open subproblems, first by how little work their original input box has had, and
        then by how far their lower bound is below the target in `aims`."""
        goals = tree.goals_of(slots)
        aim = np.where(np.isfinite(aims[goals]), aims[goals], 0)
        gaps, count = tree.pool.columns["bound"][slots] - aim, self.cores * self.width
        if len(self.rows) == 1:
            return slots[np.argpartition(gaps, count)]
        return slots[np.lexsort((gaps, tree.bounded[goals[0]]))]

    def try_candidates(self, candidates: Subproblems) -> None:
        self.problem.offer(candidates["point"], candidates["row"], candidates["clause"])

    def is_attack_due(self, tree: SearchTree, can_branch: bool) -> bool:
        """Tell whether the next step should search for counterexamples instead of branching. That
        search gets a set share of the time. If only a verdict is wanted, bounding goes first."""
        problem = self.problem
        if not can_branch:
            return tree.attacks < _IDLE_ATTACKS
        if problem.aims() is None and not tree.branchings:
            return False
        # A range needs some inputs to aim at first, and random ones will do.
        is_quick = problem.frontier.is_stepwise or problem.is_quick
        if is_quick and tree.branching_seconds < problem.attack_delay:
            return not tree.attacks and problem.aims() is not None
        is_stalled = not problem.is_tight and tree.bounded.sum() > 4
        is_stalled = (
            is_stalled and problem.is_undecided.any() and problem.proved_shares.max() < 1e-3
        )
        share = problem.attack_ratio * (_STALLED_BOOST if is_stalled else 1)
        return tree.attack_seconds <= share * tree.branching_seconds

    def attack(self, tree: SearchTree, is_wanted: Bools, clock: Clock) -> None:
        goals = np.argwhere(is_wanted)
        chosen = np.resize(self.random.permutation(len(goals)), np.clip(len(goals), _DESCENTS, 512))
        steps = _STEPS * min(tree.attacks - self.problem.frontier.is_stepwise, 4)
        self.problem.search(goals[chosen, 0], goals[chosen, 1], steps, self.random, clock)

    def branch(self, parts: Subproblems, enough: Floats, clock: Clock) -> list[Step]:
        if not self.most_listed:
            return [self._bound_and_split(parts, enough, clock)]
        is_few = self.problem.domain.counts(box_of(parts)) <= self.most_listed
        groups = (is_few, self._try_all_points), (~is_few, self._bound_and_split)
        return [work(select(parts, at), enough[at], clock) for at, work in groups if at.any()]

    def _try_all_points(self, parts: Subproblems, enough: Floats, clock: Clock) -> Step:
        problem, box, each = self.problem, box_of(parts), []
        for i, clause in enumerate(parts["clause"].tolist()):
            clock.check()
            each.append(problem.bound_all(problem.domain.all_points(box[[i]]), clause, enough[i]))
        least = np.fmax([bound for bound, _ in each], parts["bound"])
        lost = parts["share"] * ~problem.holds(least, problem.needed[parts["clause"]])
        whose = np.repeat(np.arange(len(each)), [len(points) for _, points in each])
        candidates = _candidates(parts, whose, np.vstack([points for _, points in each]))
        return Step(parts, select(parts, slice(0)), least, lost, candidates)

    def _bound_and_split(self, parts: Subproblems, enough: Floats, clock: Clock) -> Step:
        problem, box = self.problem, box_of(parts)
        domain, result = problem.domain, problem.bound(box, parts["clause"], enough, clock)
        bound, left = np.fmax(parts["bound"], result.least), domain.narrow(result.left)
        is_gone = (left.lower > left.upper).any(1)
        is_cut = ((left.lower > box.lower) | (left.upper < box.upper)).any(1)
        at = np.flatnonzero(~problem.holds(bound, enough) & ~is_gone)
        left = left[at]
        share = parts["share"][at] * (domain.sizes(left) / domain.sizes(box[at])).prod(1)
        kept = select(parts, at) | {"lower": left.lower, "upper": left.upper}
        kept |= {"bound": bound[at], "share": share}
        variables, cuts = self._cuts(left, result, at)
        can_split = (variables >= 0) & (kept["depth"] < _DEEPEST)
        splits = Splits(kept["id"][can_split], variables[can_split], cuts[can_split])
        bounds = np.tile(bound[at], (2, 1))
        if result.halves is not None and result.cuts is not None:
            is_tried = cuts == result.cuts[at, variables]
            bounds = np.fmax(bounds, np.where(is_tried, result.halves[:, at, variables], -np.inf))
        halves = self._split(select(kept, can_split), splits, bounds[:, can_split])
        # What was clipped down to one point cannot be split, but can be tried.
        is_again = ~can_split & is_cut[at] & (variables < 0)
        halves = concatenate(halves, select(kept, is_again))

        # What is clipped off has a bound past enough.
        past = np.maximum(np.nextafter(enough, np.inf) if problem.is_strict else enough, bound)
        is_stuck, settled, lost = ~can_split & ~is_again, bound.copy(), np.zeros(len(bound))
        settled[at[~is_stuck]] = np.where(is_cut, past, np.inf)[at[~is_stuck]]
        settled[is_gone] = past[is_gone]
        lost[at] = share * is_stuck * ~problem.holds(bound[at], problem.needed[kept["clause"]])
        points = domain.tied(result.points.reshape(-1, len(domain)))
        candidates = _candidates(parts, np.resize(np.arange(len(bound)), len(points)), points)
        grounds = result.grounds or Grounds(box, result.left)
        return Step(parts, halves, settled, lost, candidates, splits, evidence=grounds)

    def _cuts(self, box: Box, result: Bound, at: Ints) -> tuple[Ints, Floats]:
        """Choose each box's variable to split, or −1 if it has none, and the value to split at."""
        problem = self.problem
        frontier, domain, ordered = problem.frontier, problem.domain, problem.ordered
        cuts = frontier.cut_points(box)
        if result.cuts is not None:
            given = result.cuts[at]
            # A forest's cell may be a single value, such as a category.
            is_past = box.lower <= given if frontier.forests else box.lower < given
            cuts = np.where(is_past & (given < box.upper), given, cuts)
        can_split = (box.lower < box.upper) & (cuts < box.upper) & ~(result.gains[at] < 0)
        if ordered is not None:
            cuts[:, ordered] = domain.snap(np.fmax(cuts, box.lower), box)[:, ordered]
            can_split[:, ordered] &= cuts[:, ordered] > box.lower[:, ordered]
            can_split[:, -1] = False
        # Where nothing is known to gain, the variable with the most values goes first.
        gains = np.nan_to_num(result.gains[at]).clip(0) + 1e-200 * domain.sizes(box)
        variables = np.where(can_split, gains, -1).argmax(1)
        return np.where(can_split.any(1), variables, -1), cuts[np.arange(len(at)), variables]

    def _split(self, parts: Subproblems, splits: Splits, bounds: Floats) -> Subproblems:
        domain, ordered, (_, variables, cuts) = self.problem.domain, self.problem.ordered, splits
        halves, count = concatenate(parts, parts) | {"bound": bounds.ravel()}, len(cuts)
        rows = np.arange(count)
        halves["upper"][rows, variables] = cuts
        past = np.where(variables == ordered, cuts, np.nextafter(cuts, np.inf))
        halves["lower"][count + rows, variables] = past
        if ordered is not None:
            for end in ("lower", "upper"):
                halves[end][:, -1] = halves[end][:, ordered]
        box = domain.narrow(Box(halves["lower"], halves["upper"]))
        kept = np.flatnonzero((box.lower <= box.upper).all(1))
        sizes = np.zeros(2 * count)
        sizes[kept] = domain.sizes(box[kept])[np.arange(len(kept)), np.tile(variables, 2)[kept]]
        shares = sizes / np.tile(sizes.reshape(2, -1).sum(0), 2)
        halves |= {"lower": box.lower, "upper": box.upper, "share": halves["share"] * shares}
        return select(halves | {"depth": halves["depth"] + 1}, kept)


def _candidates(parts: Subproblems, whose: Ints, points: Floats) -> Subproblems:
    return {"row": parts["row"][whose], "clause": parts["clause"][whose], "point": points}


def search_tree(problem: DomainProblem, seed: int) -> SearchTree:
    return SearchTree(DomainSplitting(problem, seed))
