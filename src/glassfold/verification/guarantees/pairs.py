"""Claims about two runs: of one network on two inputs, or of two networks on one input."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.differences import are_near, side_by_side
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.encoded import NO_OWNER, EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier, find_separable
from glassfold.verification.guarantees.bounds.members import find_members
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder, is_pairwise
from glassfold.verification.guarantees.ensemble_orders import (
    EnsembleOrderProblem,
    pull_scores,
    suits_intervals,
)
from glassfold.verification.guarantees.jobs import (
    RUN_AT_ONCE,
    TYPICAL_RUNS,
    ProofJob,
    branch_on_roots,
    in_batches,
    prove_holds,
    run_job,
)
from glassfold.verification.guarantees.jumps import JumpProblem
from glassfold.verification.guarantees.monotonicity import MonotoneProblem, ignores_variable
from glassfold.verification.guarantees.problems import Bound, ClaimProblem, SpecProblem
from glassfold.verification.guarantees.sweeps import Tolerance, Worst, greatest_fall, sweep
from glassfold.verification.result import Result

_MOST_LISTED, _COARSE = 512, 9  # values of a variable that is swept
_FEW_LEAVES = 256  # of a tree


def product_net(first: EncodedNet, second: EncodedNet) -> EncodedNet:
    """Join two networks into one that outputs three blocks: the first network's output, the
    second's, and the second's minus the first's."""
    graphs, count = (first.graph, second.graph), first.graph.inputs
    coarser = min(first.graph.dtype, second.graph.dtype)  # whose rounding covers the other's
    builder = GraphBuilder(count + second.graph.inputs, coarser)
    # In a sum of small terms, equal terms cancel without help.
    plain = find_separable(first)
    is_carried = are_near(*graphs) and not is_pairwise(first.graph, plain)
    inputs = builder.inputs[:count], builder.inputs[count:]
    outputs = side_by_side(builder, graphs, inputs, plain if is_carried else None)

    def run(points: Floats) -> Floats:
        ys, others = first.run(points), second.run(points)
        return np.hstack([ys, others, others - ys])

    return EncodedNet(
        builder.graph(np.concatenate(outputs)),
        np.append(first.owners, second.owners),
        lambda points: np.hstack([first.encode(points), second.encode(points)]),
        run,
    )


def on_variables(network: EncodedNet, variables: Ints) -> EncodedNet:
    """Return the network as a function of a larger domain, reading its inputs from the variables at
    these positions."""
    return EncodedNet(
        network.graph,
        np.where(network.owners == NO_OWNER, NO_OWNER, variables[network.owners]),
        lambda points: network.encode(points[:, variables]),
        lambda points: network.run(points[:, variables]),
    )


def _sweep_rows(
    job: ProofJob,
    answer: Result,
    frontier: Frontier,
    variables: Sequence[int],
    worst: Worst,
    confirms: Callable[[Floats], Bools] = lambda pairs: np.ones(pairs.shape[1], bool),
) -> None:
    """Try many values of the first of `variables` in each input box, and update `answer`: a
    violation refutes the box, and trying every possible value without one proves it. Do nothing
    unless that variable has its full range and no other varies."""
    domain, roots, variable, whole = job.domain, job.roots, variables[0], job.domain.box
    is_other = ~domain.is_tied & (np.arange(len(domain)) != variable)
    is_whole = (roots.lower == whole.lower) & (roots.upper == whole.upper)
    if (roots.lower < roots.upper)[:, is_other].any() or not is_whole[:, variable].all():
        return
    alone = Domain((domain.variables[variable],))
    is_listed = alone.counts(alone.box)[0] <= _MOST_LISTED
    fine = alone.all_points(alone.box)[:, 0] if is_listed else frontier.grid(variable)
    coarse = fine[np.linspace(0, len(fine) - 1, _COARSE).astype(int)]
    examples = job.region.examples
    rows = examples if len(examples) == len(roots.lower) else roots.lower
    for values in [coarse] * (len(fine) > 2 * _COARSE) + [fine]:
        for at in in_batches(answer.undecided, RUN_AT_ONCE / len(values)):
            job.clock.check()
            inside = np.where(is_other[None], roots.lower[at], rows[at])
            pairs, violations = sweep(domain, job.network.run, inside, variable, values, worst)
            if (is_broken := violations > 0).any():
                is_broken[is_broken] = confirms(pairs[:, is_broken])
            answer.refute(at[is_broken], pairs[:, is_broken].swapaxes(0, 1))
            if is_listed and values is fine:
                answer.prove(at[violations <= 0])


def _order_problems(
    frontier: Frontier, variable: int, scores: Floats
) -> list[Callable[[Box], MonotoneProblem]]:
    """An output never falls along a variable if neither its slope nor any jump is negative. Return
    what makes each of those problems on some boxes."""
    given = frontier, variable, scores
    of_slope: Callable[[Box], MonotoneProblem] = partial(MonotoneProblem, *given)
    members = find_members(frontier)
    on_tail = pull_scores(members.tail, scores) if members else None
    if members and on_tail is not None and suits_intervals(members):
        of_slope = partial(EnsembleOrderProblem, *given, members=members, on_tail=on_tail)
    if len(frontier.forests.grid.starts[variable]) == 1:
        return [of_slope]
    return [partial(JumpProblem, *given), *[of_slope] * bool(frontier.is_smooth[variable])]


def prove_monotone(job: ProofJob, variables: Sequence[int], scores: Floats) -> Result:
    """Decide whether `scores · outputs` never falls as any one of the variables rises."""

    def worst(ys: Floats, _: Ints) -> tuple[Ints, Ints, Floats]:
        return greatest_fall(ys @ scores)

    def work(answer: Result) -> None:
        frontier = Frontier(job.domain, job.network, clock=job.clock)
        kinds = {i: _order_problems(frontier.with_copy(i), i, scores) for i in variables}

        def problems(roots: Box) -> list[ClaimProblem]:
            return [
                kind(roots.mapped(lambda end, i=i: np.hstack([end, end[:, [i]]])))
                for i in variables
                for kind in kinds[i]
            ]

        def seeds(problem: ClaimProblem) -> Floats:
            assert isinstance(problem, MonotoneProblem)
            rows = job.typical(TYPICAL_RUNS / len(problem.steps) / len(variables))
            points = np.hstack([rows, rows[:, [problem.ordered]]])
            return problem.worsen(points, np.zeros(len(points), int))

        def confirms(pairs: Floats) -> Bools:
            return frontier.outputs(pairs[0]) @ scores > frontier.outputs(pairs[1]) @ scores

        def runs(problem: ClaimProblem, point: Floats) -> Floats:
            assert isinstance(problem, MonotoneProblem)
            return np.vstack(problem.pairs(point[None]))[:, :-1]

        def is_proved_at_once() -> bool:
            first, each = np.zeros(1, int), problems(job.hull)
            return all(p.bound(p.roots, first, p.needed, job.clock).least >= 0 for p in each)

        # Deep trees are slow to pair, and seldom keep an order, so search goes first.
        if frontier.forests.most_leaves <= _FEW_LEAVES and is_proved_at_once():
            answer.prove(answer.undecided)
        elif not job.is_one:
            _sweep_rows(job, answer, frontier, variables, worst, confirms)
        branch_on_roots(job, answer, problems, runs, seeds, variables)
        if answer.proved is not None:  # the falls between the cuts add to those at them
            answer.proved *= max(map(len, kinds.values()))

    return run_job(job, work)


@final
class _UnchangedTrees(SpecProblem):
    """The problem of two runs that differ only in variables that forests alone read. Where no tree
    tells the runs apart, they give the very same output, rounding and all."""

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        bound = super().bound(parts, clauses, enough, clock)
        at = np.flatnonzero(~self.holds(bound.least, enough))
        at = at[self.frontier.forests.are_constant(parts[at], only_differences=True)]
        bound.least[at] = np.fmax(bound.least[at], np.finfo(float).tiny * self.is_strict)
        bound.gains[at] = -1
        return bound


def prove_ignored(job: ProofJob, variables: Sequence[int], tolerance: Tolerance) -> Result:
    """Decide whether changing only these variables keeps the outputs within the tolerance."""
    domain, second = job.domain.with_copies(variables)
    first = np.arange(len(job.domain))
    originals = np.append(first, first[second != first][np.argsort(second[second != first])])

    def work(answer: Result) -> None:
        frontier, whole = Frontier(job.domain, job.network, clock=job.clock), job.hull
        if ignores_variable(frontier, originals[len(first) :].tolist(), whole, job.clock):
            answer.prove(answer.undecided)
            answer.found = answer.proved = np.zeros((1, 1))
        elif not job.is_one:
            _sweep_rows(job, answer, frontier, variables, tolerance.worst)
        if not len(answer.undecided):
            return
        both = product_net(*(on_variables(job.network, run) for run in (first, second)))
        twin = Frontier(domain, both, clock=job.clock)
        bounder, specification = choose_bounder(twin), tolerance.specification(is_symmetric=True)

        is_smooth = frontier.is_smooth[originals[len(first) :]].any()
        is_in_trees = (
            bool(twin.forests) and twin.forests.are_compared(twin.needed) and not is_smooth
        )
        kind = _UnchangedTrees if is_in_trees else SpecProblem

        def seeds(problem: ClaimProblem) -> Floats:
            i = variables[0]
            values = np.unique(np.clip(frontier.grid(i), whole.lower[0, i], whole.upper[0, i]))
            rows = job.typical(TYPICAL_RUNS / len(values))
            pairs, _ = sweep(job.domain, frontier.outputs, rows, i, values, tolerance.worst)
            both = (np.hstack([a, b[:, originals[len(first) :]]]) for a, b in (pairs, pairs[::-1]))
            return np.vstack([*both])

        branch_on_roots(
            job,
            answer,
            lambda roots: [kind(twin, bounder, specification, roots[:, originals])],
            lambda _, point: np.array([point[first], point[second]]),
            seeds,
            variables,
        )

    return run_job(job, work)


def prove_agreement(job: ProofJob, other: EncodedNet, tolerance: Tolerance) -> Result:
    """Decide whether the outputs of the job's network and of `other` differ by at most the
    tolerance, on every input in the job's region."""
    both = job._replace(network=product_net(job.network, other))
    return prove_holds(both, tolerance.specification(is_symmetric=False))
