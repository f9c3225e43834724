"""Runs branch and bound for a claim over the boxes of a domain, and collects the verdicts."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.branch_and_bound import branch_and_bound
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores, split_range
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.problems import ClaimProblem, SpecProblem
from glassfold.verification.guarantees.simplify import move_toward, round_digits
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.region import Region
from glassfold.verification.result import REFUTED, Result
from glassfold.verification.specifications import Specification

RUN_AT_ONCE, _GOALS_AT_ONCE, TYPICAL_RUNS = 2**15, 512, 2**13
_SPARE, SPARE_IF_TIGHT = 2.0, 10.0  # seconds, to narrow the worst case once there is a verdict
_KEPT_VIOLATION = 0.05  # the share that a counterexample keeps while it is simplified


class ProofJob(NamedTuple):
    """A network, the region on which to prove a claim, and the time allowed. Each of the region's
    boxes (the `roots` of branch and bound) gets its own verdict."""

    region: Region
    network: EncodedNet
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
        """The smallest box that contains all the region's boxes."""
        return Box(self.roots.lower.min(0)[None], self.roots.upper.max(0)[None])

    def typical(self, most: float) -> Floats:
        return self.domain.snap(self.region.examples[: max(1, int(most))], self.roots)


def in_batches(roots: Ints, most: float) -> list[Ints]:
    return [roots[piece] for piece in split_range(len(roots), most, np.inf)]


def run_job(job: ProofJob, work: Callable[[Result], None]) -> Result:
    answer = Result.unknown(len(job.roots.lower))
    with on_all_cores(), contextlib.suppress(OutOfTime):
        work(answer)
    return answer


def _simplify(problem: ClaimProblem, root: int, typical: Floats, held: Bools) -> Floats:
    point, box = problem.counterexamples[root], problem.roots[[root]]
    domain, least = problem.domain, problem.violations(point[None])[0]
    if len(typical):
        least *= _KEPT_VIOLATION
        point = move_toward(
            domain, box, point, typical, ~held, lambda x: problem.violations(x) > least
        )
        point = problem.worsen(point[None], np.array([root]))[0]
        least = problem.violations(point[None])[0]
    free = np.flatnonzero(box.lower[0] < box.upper[0]).tolist()
    point = round_digits(domain, box, point, free, lambda x: problem.violations(x) > 0.9 * least)
    return point if problem.violates(point[None])[0] else problem.counterexamples[root]


def branch_on_roots(
    job: ProofJob,
    answer: Result,
    problems: Callable[[Box], list[ClaimProblem]],
    runs: Callable[[ClaimProblem, Floats], Floats],
    seeds: Callable[[ClaimProblem], Floats],
    held: Sequence[int] = (),
) -> None:
    """Run branch and bound on each input box whose verdict in `answer` is unknown, and update
    `answer`.

    `problems` gives the claims to prove on some boxes, and a box is proved if all of them are.
    `runs` turns a violating point into the network's input or pair of inputs. `seeds` gives typical
    points, which are tried first, and toward which a counterexample is moved to make it easier to
    read. The `held` variables are not moved.
    """
    left, clock = answer.undecided, job.clock
    if not len(left):
        return
    goals = sum(len(problem.needed) for problem in problems(job.roots[left[:1]]))
    groups = in_batches(left, _GOALS_AT_ONCE / goals)
    for done, roots in enumerate(groups):
        clock.check()
        each = problems(job.roots[roots])
        typical = [
            seeds(p) if job.is_one and len(job.region.examples) else np.zeros(0) for p in each
        ]
        for problem, points in zip(each, typical, strict=True):
            if len(points):
                problem.offer_for_all(points)
        are_typical = [bool(problem.counterexamples) for problem in each]
        trees = [search_tree(problem, job.seed) for problem in each]
        wants_range = clock.is_chosen and bool(np.all(each[0].needed == -np.inf))
        spare = np.inf if wants_range else SPARE_IF_TIGHT if each[0].is_tight else _SPARE
        share = clock.share(min(1, 2 / (len(groups) - done)))
        branch_and_bound(trees, share, spare if job.is_one else 0, is_one_claim=job.is_one)

        answer.shares[roots] = np.mean([problem.proved_shares for problem in each], axis=0)
        answer.prove(roots[np.all([problem.is_proved.all(1) for problem in each], axis=0)])
        for problem, points, is_typical in zip(each, typical, are_typical, strict=True):
            is_held = np.isin(np.arange(len(problem.domain)), held)
            is_held[len(job.domain) :] = True
            for root, point in sorted(problem.counterexamples.items()):
                if not answer.counterexamples:  # only the first is shown
                    point = _simplify(problem, root, points[: 0 if is_typical else None], is_held)
                if answer.verdicts[roots[root]] != REFUTED:
                    answer.refute(roots[[root]], [runs(problem, point)])
        if job.is_one:
            answer.found = np.min([problem.found for problem in each], axis=0)
            answer.proved = np.min([problem.proved for problem in each], axis=0)


def prove_holds(job: ProofJob, specification: Specification) -> Result:
    """Prove or refute that the network's outputs meet the specification, in each of the job's
    boxes."""

    def work(answer: Result) -> None:
        points = job.roots.lower
        if not job.is_one and np.array_equal(points, job.roots.upper):
            for rows in in_batches(answer.undecided, RUN_AT_ONCE):
                job.clock.check()
                is_broken = specification.violates(ys := job.network.run(points[rows]))
                answer.refute(rows[is_broken], points[rows[is_broken], None])
                answer.prove(rows[~is_broken & np.isfinite(ys).all(1)])
            return
        frontier = Frontier(job.domain, job.network, clock=job.clock)
        bounder = choose_bounder(frontier)
        branch_on_roots(
            job,
            answer,
            lambda roots: [SpecProblem(frontier, bounder, specification, roots)],
            lambda _, point: point[None],
            lambda _: job.typical(TYPICAL_RUNS / 16),
        )

    return run_job(job, work)
