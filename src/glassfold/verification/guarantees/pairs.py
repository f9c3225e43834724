"""Claims about two runs: of one network on two inputs, or of two networks on one input."""

from collections.abc import Callable, Sequence

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.differences import are_near, side_by_side
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.asking import (
    RUN_AT_ONCE,
    TYPICAL_RUNS,
    Asked,
    answering,
    branched,
    holding,
    in_runs,
)
from glassfold.verification.guarantees.bounds.frontier import Frontier, Reader, separable
from glassfold.verification.guarantees.bounds.pairwise import bounder_of, is_pairwise
from glassfold.verification.guarantees.order import Rising, is_deaf
from glassfold.verification.guarantees.questions import Claimed, Refutable
from glassfold.verification.guarantees.sweeps import Closeness, Worst, greatest_fall, swept
from glassfold.verification.result import Result

_MOST_LISTED, _COARSE = 512, 9  # values of a variable that is swept


def paired(first: Reader, second: Reader) -> Reader:
    """Both outputs, and the second less the first."""
    graphs, count = (first.graph, second.graph), first.graph.inputs
    builder = GraphBuilder(count + second.graph.inputs, first.graph.dtype)
    # In a sum of small terms, like ones cancel of themselves.
    plain = separable(first)
    is_carried = are_near(*graphs) and not is_pairwise(first.graph, plain)
    inputs = builder.inputs[:count], builder.inputs[count:]
    outputs = side_by_side(builder, graphs, inputs, plain if is_carried else None)

    def run(points: Floats) -> Floats:
        ys, others = first.run(points), second.run(points)
        return np.hstack([ys, others, others - ys])

    return Reader(
        builder.graph(np.concatenate(outputs)),
        np.append(first.owners, second.owners),
        lambda points: np.hstack([first.encode(points), second.encode(points)]),
        run,
    )


def _reading(reader: Reader, variables: Ints) -> Reader:
    """In a larger domain, where these variables stand for its own."""
    return Reader(
        reader.graph,
        variables[reader.owners],
        lambda points: reader.encode(points[:, variables]),
        lambda points: reader.run(points[:, variables]),
    )


def _swept_rows(
    asked: Asked,
    answer: Result,
    frontier: Frontier,
    variables: Sequence[int],
    worst: Worst,
    confirms: Callable[[Floats], Bools] = lambda pairs: np.ones(pairs.shape[1], bool),
) -> None:
    """Where only one variable is free, over all its values."""
    domain, roots, variable, whole = asked.domain, asked.roots, variables[0], asked.domain.box
    is_other = ~domain.is_tied & (np.arange(len(domain)) != variable)
    is_whole = (roots.lower == whole.lower) & (roots.upper == whole.upper)
    if (roots.lower < roots.upper)[:, is_other].any() or not is_whole[:, variable].all():
        return
    alone = Domain((domain.variables[variable],))
    is_listed = alone.counts(alone.box)[0] <= _MOST_LISTED
    fine = alone.enumerated(alone.box)[:, 0] if is_listed else frontier.grid(variable)
    coarse = fine[np.linspace(0, len(fine) - 1, _COARSE).astype(int)]
    examples = asked.region.examples
    rows = examples if len(examples) == len(roots.lower) else roots.lower
    for values in [coarse] * (len(fine) > 2 * _COARSE) + [fine]:
        for own in in_runs(answer.undecided, RUN_AT_ONCE / len(values)):
            asked.clock.check()
            inside = np.where(is_other[None], roots.lower[own], rows[own])
            pairs, breaches = swept(domain, asked.reader.run, inside, variable, values, worst)
            if (is_broken := breaches > 0).any():
                is_broken[is_broken] = confirms(pairs[:, is_broken])
            answer.refute(own[is_broken], pairs[:, is_broken].swapaxes(0, 1))
            if is_listed and values is fine:
                answer.prove(own[breaches <= 0])


def rising(asked: Asked, variables: Sequence[int], scores: Floats) -> Result:
    """Whether `scores · outputs` never falls as any one of the variables rises."""

    def worst(ys: Floats, _: Ints) -> tuple[Ints, Ints, Floats]:
        return greatest_fall(ys @ scores)

    def work(answer: Result) -> None:
        frontier = Frontier(asked.domain, asked.reader, clock=asked.clock)
        twins = {variable: frontier.with_copy(variable) for variable in variables}

        def questions(roots: Box) -> list[Refutable]:
            return [
                Rising(
                    twin, i, scores, roots.mapped(lambda end, i=i: np.hstack([end, end[:, [i]]]))
                )
                for i, twin in twins.items()
            ]

        def seeds(question: Refutable) -> Floats:
            assert isinstance(question, Rising)
            rows = asked.typical(TYPICAL_RUNS / len(question.steps) / len(variables))
            points = np.hstack([rows, rows[:, [question.ordered]]])
            return question.sharpened(points, np.zeros(len(points), int))

        def confirms(pairs: Floats) -> Bools:
            return frontier.outputs(pairs[0]) @ scores > frontier.outputs(pairs[1]) @ scores

        def runs(question: Refutable, point: Floats) -> Floats:
            assert isinstance(question, Rising)
            return np.vstack(question.pairs(point[None]))[:, :-1]

        bounds = (
            q.bound(q.roots, np.zeros(1, int), q.needed, asked.clock) for q in questions(asked.hull)
        )
        if all(bound.least >= 0 for bound in bounds):
            answer.prove(answer.undecided)
        elif not asked.is_one:
            _swept_rows(asked, answer, frontier, variables, worst, confirms)
        branched(asked, answer, questions, runs, seeds, variables)

    return answering(asked, work)


def ignoring(asked: Asked, variables: Sequence[int], closeness: Closeness) -> Result:
    """Whether two inputs that differ only in these variables have outputs that are so close."""
    domain, second = asked.domain.with_copies(variables)
    first = np.arange(len(asked.domain))
    originals = np.append(first, first[second != first][np.argsort(second[second != first])])

    def work(answer: Result) -> None:
        frontier, whole = Frontier(asked.domain, asked.reader, clock=asked.clock), asked.hull
        if is_deaf(frontier, originals[len(first) :].tolist(), whole, asked.clock):
            answer.prove(answer.undecided)
            answer.found = answer.proved = np.zeros((1, 1))
        elif not asked.is_one:
            _swept_rows(asked, answer, frontier, variables, closeness.worst)
        if not len(answer.undecided):
            return
        both = paired(*(_reading(asked.reader, own) for own in (first, second)))
        twin = Frontier(domain, both, clock=asked.clock)
        bounder, specification = bounder_of(twin), closeness.specification(is_symmetric=True)

        def seeds(question: Refutable) -> Floats:
            i = variables[0]
            values = np.unique(np.clip(frontier.grid(i), whole.lower[0, i], whole.upper[0, i]))
            rows = asked.typical(TYPICAL_RUNS / len(values))
            pairs, _ = swept(asked.domain, frontier.outputs, rows, i, values, closeness.worst)
            both = (np.hstack([a, b[:, originals[len(first) :]]]) for a, b in (pairs, pairs[::-1]))
            return np.vstack([*both])

        branched(
            asked,
            answer,
            lambda roots: [Claimed(twin, bounder, specification, roots[:, originals])],
            lambda _, point: np.array([point[first], point[second]]),
            seeds,
            variables,
        )

    return answering(asked, work)


def agreeing(asked: Asked, other: Reader, closeness: Closeness) -> Result:
    """Whether another network has outputs that are so close, on the same input."""
    both = asked._replace(reader=paired(asked.reader, other))
    return holding(both, closeness.specification(is_symmetric=False))
