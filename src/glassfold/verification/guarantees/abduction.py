"""Finds features whose values alone fix a prediction: an abductive explanation (Ignatiev,
Narodytska and Marques-Silva, 2019). It lets one feature after another vary, as VeriX does (Wu et
al., 2023).

A feature leaves the set only with a proof, so the set is sufficient whenever the search stops. If a
counterexample shows that a feature is needed, it stays needed as more features vary. So the set is
minimal if each feature in it has a counterexample.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.verification.branch_and_bound import branch_and_bound
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.descent import along
from glassfold.verification.guarantees.problems import SpecProblem
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.result import PROVED, REFUTED, UNKNOWN
from glassfold.verification.specifications import Specification

_FEWEST_TURNS = 24  # a query gets at least 1/24 of the time, however many are waiting


class SufficientSet(NamedTuple):
    kept: list[int]
    needed: list[int]  # the kept features that are proved necessary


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
    domain, bounder = frontier.domain, choose_bounder(frontier)
    whole = domain.box
    overall = SpecProblem(frontier, bounder, specification, whole)

    def alone(variables: Sequence[int]) -> Floats:
        return domain.tied(
            np.vstack([along(point[None], i, frontier.grid(i, 8)) for i in variables])
        )

    def ask(free: list[int], seconds: float) -> str:
        variables = [i for feature in free for i in features[feature]]
        is_free = (np.isin(np.arange(len(domain)), variables) | domain.is_tied)[None]
        root = domain.narrow(whole.mapped(lambda end: np.where(is_free, end, point[None])))
        problem = SpecProblem(frontier, bounder, replace(specification, slack=None), root)
        # The worst values of the features, all at once, are often a counterexample.
        tried = np.array([worsts[free[-1]], np.where(is_free[0], jointly, point)])
        problem.offer_for_all(domain.tied(tried))
        tree, turn = search_tree(problem, seed), Clock(seconds)
        with contextlib.suppress(OutOfTime):
            tree.step(False, clock)  # on a slow machine, one bound may take longer than a turn
            if not turn.is_up:
                branch_and_bound([tree], turn, spare_seconds=0)
        return problem.result().verdict

    with on_all_cores():
        harms, worsts, jointly = [], [], point.copy()
        for variables in features:
            violations = overall.violations(tried := alone(variables))
            harms.append(violations.max())
            worsts.append(tried[violations.argmax()])
            jointly[list(variables)] = worsts[-1][list(variables)]
        return free_features(np.argsort(harms, kind="stable").tolist(), ask, clock)
