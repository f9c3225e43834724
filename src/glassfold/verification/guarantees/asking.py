"""A claim about the roots of a domain, from its first look to its verdicts."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.branch_and_bound import branch_and_bound
from glassfold.verification.clock import Clock, OutOfTime, in_pieces, on_all_cores
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.frontier import Frontier, Reader
from glassfold.verification.guarantees.bounds.pairwise import bounder_of
from glassfold.verification.guarantees.questions import Claimed, Refutable
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.guarantees.tidying import drawn_toward, rounded_off
from glassfold.verification.region import Region
from glassfold.verification.result import REFUTED, Result
from glassfold.verification.specifications import Specification

RUN_AT_ONCE, _GOALS_AT_ONCE, TYPICAL_RUNS = 2**15, 512, 2**13
_SPARE, _SPARE_IF_TIGHT = 2.0, 10.0  # seconds, to narrow the worst case once there is a verdict
_KEPT_BREACH = 0.05  # the share that a counterexample keeps as it is made more typical


class Asked(NamedTuple):
    """A network and a region that a claim is asked of. Each box of the region gets a verdict."""

    region: Region
    reader: Reader
    clock: Clock
    seed: int
    is_part: bool = False  # whether the region is only a part of the claim's

    @property
    def domain(self) -> Domain:
        return self.region.domain

    @property
    def roots(self) -> Box:
        return self.region.boxes

    @property
    def is_one(self) -> bool:
        return len(self.roots.lower) == 1 and not self.is_part

    @property
    def hull(self) -> Box:
        """One part that holds all the roots."""
        return Box(self.roots.lower.min(0)[None], self.roots.upper.max(0)[None])

    def typical(self, most: float) -> Floats:
        return self.domain.snapped(self.region.examples[: max(1, int(most))], self.roots)


def in_runs(roots: Ints, most: float) -> list[Ints]:
    return [roots[piece] for piece in in_pieces(len(roots), most, np.inf)]


def answering(asked: Asked, work: Callable[[Result], None]) -> Result:
    answer = Result.unknown(len(asked.roots.lower))
    with on_all_cores(), contextlib.suppress(OutOfTime):
        work(answer)
    return answer


def _tidied(question: Refutable, root: int, typical: Floats, held: Bools) -> Floats:
    point, box = question.counterexamples[root], question.roots[[root]]
    domain, least = question.domain, question.breaches(point[None])[0]
    if len(typical):
        least *= _KEPT_BREACH
        point = drawn_toward(
            domain, box, point, typical, ~held, lambda x: question.breaches(x) > least
        )
        point = question.sharpened(point[None], np.array([root]))[0]
        least = question.breaches(point[None])[0]
    free = np.flatnonzero(box.lower[0] < box.upper[0]).tolist()
    point = rounded_off(domain, box, point, free, lambda x: question.breaches(x) > 0.9 * least)
    return point if question.breaks(point[None])[0] else question.counterexamples[root]


def branched(
    asked: Asked,
    answer: Result,
    questions: Callable[[Box], list[Refutable]],
    runs: Callable[[Refutable, Floats], Floats],
    seeds: Callable[[Refutable], Floats],
    held: Sequence[int] = (),
) -> None:
    """Decide the roots that are left, a group at a time. Each must pass all its `questions`.

    `runs` are the inputs that a point stands for. Search starts from the typical `seeds`.
    """
    left, clock = answer.undecided, asked.clock
    if not len(left):
        return
    goals = sum(len(question.needed) for question in questions(asked.roots[left[:1]]))
    groups = in_runs(left, _GOALS_AT_ONCE / goals)
    for done, roots in enumerate(groups):
        clock.check()
        each = questions(asked.roots[roots])
        typical = [
            seeds(q) if asked.is_one and len(asked.region.examples) else np.zeros(0) for q in each
        ]
        for question, points in zip(each, typical, strict=True):
            if len(points):
                question.offer_for_all(points)
        are_typical = [bool(question.counterexamples) for question in each]
        trees = [search_tree(question, asked.seed) for question in each]
        is_sought = clock.is_chosen and bool(np.all(each[0].needed == -np.inf))
        spare = np.inf if is_sought else _SPARE_IF_TIGHT if each[0].is_tight else _SPARE
        share = clock.share(min(1, 2 / (len(groups) - done)))
        branch_and_bound(trees, share, spare if asked.is_one else 0, is_one_claim=asked.is_one)

        answer.shares[roots] = np.mean([question.proved_shares for question in each], axis=0)
        answer.prove(roots[np.all([question.is_proved.all(1) for question in each], axis=0)])
        for question, points, is_typical in zip(each, typical, are_typical, strict=True):
            is_held = np.isin(np.arange(len(question.domain)), held)
            is_held[len(asked.domain) :] = True
            for root, point in sorted(question.counterexamples.items()):
                if not answer.counterexamples:  # only the first is shown
                    point = _tidied(question, root, points[: 0 if is_typical else None], is_held)
                if answer.verdicts[roots[root]] != REFUTED:
                    answer.refute(roots[[root]], [runs(question, point)])
        if asked.is_one:
            answer.found = np.min([question.found for question in each], axis=0)
            answer.proved = np.min([question.proved for question in each], axis=0)


def holding(asked: Asked, specification: Specification) -> Result:
    """Whether the outputs meet the specification."""

    def work(answer: Result) -> None:
        points = asked.roots.lower
        if not asked.is_one and np.array_equal(points, asked.roots.upper):
            for own in in_runs(answer.undecided, RUN_AT_ONCE):
                asked.clock.check()
                is_broken = specification.breaks(ys := asked.reader.run(points[own]))
                answer.refute(own[is_broken], points[own[is_broken], None])
                answer.prove(own[~is_broken & np.isfinite(ys).all(1)])
            return
        frontier = Frontier(asked.domain, asked.reader, clock=asked.clock)
        bounder = bounder_of(frontier)
        branched(
            asked,
            answer,
            lambda roots: [Claimed(frontier, bounder, specification, roots)],
            lambda _, point: point[None],
            lambda _: asked.typical(TYPICAL_RUNS / 16),
        )

    return answering(asked, work)
