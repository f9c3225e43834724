"""Finds features whose values alone fix a prediction: an abductive explanation (Ignatiev,
Narodytska and Marques-Silva, 2019). It lets one feature after another vary, as VeriX does (Wu et
al., 2023).

A feature leaves the set only with a proof, so the set is sufficient whenever the search stops. If a
counterexample shows that a feature is needed, it stays needed as more features vary. So the set is
minimal if each feature in it has a counterexample.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Bools, Floats
from glassfold.verification.branch_and_bound import SearchTree, branch_and_bound
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.descent import along
from glassfold.verification.guarantees.problems import SpecProblem
from glassfold.verification.guarantees.relabelling import Relabelling
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.problem import ProofState
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN
from glassfold.verification.specifications import Specification

_FEWEST_TURNS = 24  # a query gets at least 1/24 of the time, however many are waiting
_DESCENTS, _STEPS, _REMEMBERED = 32, 12, 4


class SufficientSet(NamedTuple):
    kept: list[int]
    needed: list[int]  # the kept features that are proved necessary
    # For each of those, a counterexample that changes no other kept feature.
    witnesses: Mapping[int, Floats] = MappingProxyType({})
    rankings: Mapping[int, Floats] = MappingProxyType({})  # as `Relabelling` has them


def free_features(
    order: Sequence[int], ask: Callable[[list[int], float], str], clock: Clock
) -> SufficientSet:
    """Find a small set of features whose values alone determine a prediction. Each feature in
    `order` is left out of the set if the prediction provably holds while it varies too.

    `ask(features, seconds)` gives the verdict on whether the prediction holds when those features
    vary. Several features are tried at once, and more after each success. A feature whose proof
    timed out is tried again, if it can then have more time.
    """
    free, needed, waiting = list[int](), list[int](), list(order)
    shortest, spent = clock.left / _FEWEST_TURNS, 0.0  # on the features that stayed undecided
    while waiting and clock.left > 2 * spent:
        undecided, size, spent, is_late = list[int](), 1, 0.0, False
        while waiting and (left := clock.left) > 0:
            run = waiting[:size]
            seconds = min(left, max(shortest, left * len(run) / len(waiting)))
            verdict = ask([*free, *run], seconds)
            if verdict == UNKNOWN and len(run) == 1:
                spent, is_late = spent + left - clock.left, is_late or left - clock.left >= seconds
            if verdict == PROVED or len(run) == 1:
                {PROVED: free, REFUTED: needed}.get(verdict, undecided).extend(run)
                del waiting[: len(run)]
            size = 2 * len(run) if verdict == PROVED else max(1, len(run) // 2)
        waiting += undecided
        if not is_late:
            break
    return SufficientSet(sorted([*needed, *waiting]), sorted(needed))


def _longest_proved(
    plan: list[int], ask: Callable[[list[int], float], str], clock: Clock
) -> list[int]:
    """Find by bisection how many of the first features of a `plan` can be proved free in time. Each
    multiplies a proof's work, so only a step of one feature gets all the time that is left."""
    proved, count, most = 0, len(plan), len(plan)
    while proved < most and (left := clock.left) > 0:
        verdict = ask(plan[:count], left if count == proved + 1 else left / 10)
        if verdict == PROVED:
            proved, count = count, (count + most + 1) // 2
        else:
            most = count - 1 if verdict == REFUTED or count == proved + 1 else most
            count = (proved + count) // 2
    return plan[:proved]


@final
class _Questions:
    """Asks whether a specification holds when some features of a point vary. It keeps each
    question's counterexample, worst inputs and unfinished proof for those that follow."""

    def __init__(
        self,
        frontier: Frontier,
        specification: Specification,
        point: Floats,
        features: Sequence[Sequence[int]],
        clock: Clock,
        seed: int,
    ) -> None:
        self.domain, self.point, self.clock, self.seed = frontier.domain, point, clock, seed
        given = frontier, choose_bounder(frontier), replace(specification, slack=None)
        self.problem, self.random = partial(SpecProblem, *given), np.random.default_rng(seed)
        self.overall = self.problem(self.domain.box)
        self.owns = np.array([np.isin(np.arange(len(point)), each) for each in features])
        self.grids = [[(i, frontier.grid(i, 8)) for i in each] for each in features]
        self.counterexamples, self.jointly = np.zeros((0, len(point))), point.copy()
        self.harms = np.zeros(len(features))
        for feature, is_own in enumerate(self.owns):
            violations = self.overall.violations(tried := self._lines(point[None], [feature]))
            self.harms[feature] = violations.max()
            self.jointly[is_own] = tried[violations.argmax(), is_own]
        self.worst, self.unfinished = np.array([point]), dict[frozenset[int], SearchTree]()

    def _lines(self, points: Floats, features: Sequence[int]) -> Floats:
        """Return the points with one variable of these features changed, in many ways."""
        grids = (grid for feature in features for grid in self.grids[feature])
        return self.domain.tied(np.vstack([along(points, *grid) for grid in grids]))

    def _is_free(self, free: list[int]) -> Bools:
        return self.owns[free].any(0) | self.domain.is_tied

    def witness(self, free: list[int]) -> Floats | None:
        """Return a known counterexample that changes only these features."""
        fits = ((self.counterexamples == self.point) | self._is_free(free)).all(1)
        return self.counterexamples[fits.argmax()] if fits.any() else None

    def _start(self, free: list[int]) -> SpecProblem:
        """Pose a question. The worst inputs so far, with the last feature at its worst, are often a
        counterexample."""
        is_free = self._is_free(free)
        root = self.domain.box.mapped(lambda end: np.where(is_free, end, self.point))
        problem = self.problem(self.domain.narrow(root))
        starts = np.where(is_free, np.vstack([self.worst, self.jointly]), self.point)
        problem.offer_for_all(self._lines(starts, free[-1:]))
        return problem

    def _learn(self, problem: ProofState) -> str:
        if not problem.counterexamples and problem.witnesses:
            self.worst = np.array([*problem.witnesses.values()])[:_REMEMBERED]
        self.counterexamples = np.vstack([self.counterexamples, *problem.counterexamples.values()])
        return problem.result().verdict

    def guess(self, free: list[int], seconds: float) -> str:
        """Search for a counterexample, and answer `proved` if there seems to be none."""
        if self.witness(free) is not None:
            return REFUTED
        if not (problem := self._start(free)).counterexamples:
            clauses = np.resize(np.arange(len(problem.needed)), _DESCENTS)
            problem.search(0 * clauses, clauses, _STEPS, self.random, Clock(seconds))
        return REFUTED if self._learn(problem) == REFUTED else PROVED

    def decide(self, free: list[int], seconds: float) -> str:
        """Run branch and bound, from where it stopped if the question was asked lately."""
        if self.witness(free) is not None:
            return REFUTED
        key, turn = frozenset(free), Clock(seconds)
        tree = self.unfinished.pop(key, None) or search_tree(self._start(free), self.seed)
        with contextlib.suppress(OutOfTime):
            tree.step(False, self.clock)  # on a slow machine, one bound may take longer than a turn
            if not turn.is_up:
                branch_and_bound([tree], turn, spare_seconds=0)
        if (verdict := self._learn(tree.problem)) == UNKNOWN:
            self.unfinished = dict([*self.unfinished.items(), (key, tree)][-_REMEMBERED:])
        return verdict


def find_sufficient(
    frontier: Frontier,
    specification: Specification,
    point: Floats,
    features: Sequence[Sequence[int]],
    clock: Clock,
    seed: int,
) -> SufficientSet:
    """Find features whose values at `point` are enough to prove the specification, whatever the
    other features are. Each feature is a list of variables. The search first tries to leave out the
    features that, varied alone, bring the output least near to a violation."""
    with on_all_cores():
        labels = Relabelling(frontier)
        given = specification, labels.relabelled(point), features, clock, seed
        questions = _Questions(labels.frontier, *given)
        order, free = np.argsort(questions.harms, kind="stable").tolist(), list[int]()
        if not questions.overall.is_tight:  # then search is far quicker than proof, so it plans
            hoped = free_features(order, questions.guess, clock.share(0.25)).kept
            plan = [feature for feature in order if feature not in hoped]
            free = _longest_proved(plan, questions.decide, clock.share(0.9))
        left = [i for i in order if i not in free and questions.witness([*free, i]) is None]
        found = free_features(left, lambda more, s: questions.decide([*free, *more], s), clock)
    free += [feature for feature in left if feature not in found.kept]
    each = {i: questions.witness([*free, i]) for i in range(len(features)) if i not in free}
    witnesses = {i: labels.original(point) for i, point in each.items() if point is not None}
    return SufficientSet([*each], [*witnesses], witnesses, labels.rankings)
