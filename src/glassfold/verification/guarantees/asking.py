"""The claims that can be made of a domain, each from its first look to its verdicts."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.boxes import Box
from glassfold.verification.clock import Clock, OutOfTime, in_pieces, on_all_cores
from glassfold.verification.graph.building import Builder
from glassfold.verification.graph.differences import are_near, side_by_side
from glassfold.verification.guarantees.domain import Domain
from glassfold.verification.guarantees.frontier import Frontier, Reader, separable
from glassfold.verification.guarantees.nearest import Metric, Nearest
from glassfold.verification.guarantees.order import Rising, is_deaf
from glassfold.verification.guarantees.pairwise import bounder_of, is_pairwise
from glassfold.verification.guarantees.questions import Claimed, Question
from glassfold.verification.guarantees.specifications import Specification
from glassfold.verification.guarantees.sweeps import Closeness, Worst, greatest_fall, swept
from glassfold.verification.guarantees.tidying import drawn_toward, rounded_off
from glassfold.verification.guarantees.tree import Tree, settle
from glassfold.verification.solver.deciding import PROVED, REFUTED, UNKNOWN

_MOST_LISTED, _COARSE = 512, 9  # values of a variable that is swept
_RUN_AT_ONCE, _GOALS_AT_ONCE, _TYPICAL_RUNS = 2**15, 512, 2**13
_SPARE, _SPARE_IF_TIGHT = 2.0, 10.0  # seconds, to narrow the worst case once there is a verdict
_BRIEFLY = 0.9  # the seconds that a nearest point gets by default, if its bound is loose
_KEPT_BREACH = 0.05  # the share that a counterexample keeps as it is made more typical


class Asked(NamedTuple):
    """There is a verdict for each root. With one root, `rows` are typical points of the domain, if
    any are known; with several, each row is the example that its root was made from."""

    domain: Domain
    reader: Reader
    roots: Box
    rows: Floats
    clock: Clock
    seed: int

    @property
    def is_one(self) -> bool:
        return len(self.roots.lower) == 1

    def typical(self, most: float) -> Floats:
        return self.domain.snapped(self.rows[: max(1, int(most))], self.roots)


@final
@dataclass
class Answer:
    verdicts: np.ndarray
    shares: Floats  # of each root, that is proved
    counterexamples: dict[int, Floats] = field(default_factory=dict)  # runs × variables
    # Of one root, by clause: the least value that was found, and a bound on the least there is.
    found: Floats | None = None
    proved: Floats | None = None

    @staticmethod
    def unknown(roots: int) -> "Answer":
        return Answer(np.full(roots, UNKNOWN, object), np.zeros(roots))

    @staticmethod
    def trivial(roots: int) -> "Answer":
        """Of two runs that cannot differ."""
        return Answer(np.full(roots, PROVED, object), np.ones(roots), {}, np.zeros(1), np.zeros(1))

    @property
    def undecided(self) -> Ints:
        return np.flatnonzero(self.verdicts == UNKNOWN)

    @property
    def effect(self) -> tuple[float, float] | None:
        """If the clauses are of a difference: the greatest found, and the greatest possible."""
        if self.found is None or self.proved is None:
            return None
        found = max(0.0, -float(self.found.min()))
        return found, max(found, -float(self.proved.min()))

    def prove(self, roots: Ints | Bools) -> None:
        self.verdicts[roots], self.shares[roots] = PROVED, 1

    def refute(self, roots: Ints, runs: Sequence[Floats] | Floats) -> None:
        self.verdicts[roots] = REFUTED
        self.counterexamples |= zip(roots.tolist(), runs, strict=True)


def paired(first: Reader, second: Reader) -> Reader:
    """Both outputs, and the second less the first."""
    graphs, count = (first.graph, second.graph), first.graph.inputs
    builder = Builder(count + second.graph.inputs, first.graph.dtype)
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


def _answering(asked: Asked, work: Callable[[Answer], None]) -> Answer:
    answer = Answer.unknown(len(asked.roots.lower))
    with on_all_cores(), contextlib.suppress(OutOfTime):
        work(answer)
    return answer


def _tidied(question: Question, root: int, typical: Floats, held: Bools) -> Floats:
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


def _branched(
    asked: Asked,
    answer: Answer,
    questions: Callable[[Box], list[Question]],
    runs: Callable[[Question, Floats], Floats],
    seeds: Callable[[Question], Floats],
    held: Sequence[int] = (),
) -> None:
    """Decide the roots that are left, a group at a time. Each must pass all its `questions`.

    `runs` are the inputs that a point stands for. Search starts from the typical `seeds`.
    """
    left, clock = answer.undecided, asked.clock
    if not len(left):
        return
    goals = sum(len(question.needed) for question in questions(asked.roots[left[:1]]))
    groups = in_pieces(len(left), _GOALS_AT_ONCE / goals, np.inf)
    for done, roots in enumerate(left[group] for group in groups):
        clock.check()
        each = questions(asked.roots[roots])
        typical = [seeds(q) if asked.is_one and len(asked.rows) else np.zeros(0) for q in each]
        for question, points in zip(each, typical, strict=True):
            for clause in range(len(question.needed) * bool(len(points))):
                question.offer(points, np.zeros(len(points), int), np.full(len(points), clause))
        are_typical = [bool(question.counterexamples) for question in each]
        trees = [Tree(question, asked.seed) for question in each]
        is_sought = clock.is_chosen and bool(np.all(each[0].needed == -np.inf))
        spare = np.inf if is_sought else _SPARE_IF_TIGHT if each[0].is_tight else _SPARE
        share = clock.share(min(1, 2 / (len(groups) - done)))
        settle(trees, share, spare * asked.is_one, asked.is_one)

        answer.shares[roots] = np.mean([tree.proved_shares for tree in trees], axis=0)
        answer.prove(roots[np.all([np.array(tree.verdicts) == PROVED for tree in trees], axis=0)])
        for question, points, is_typical in zip(each, typical, are_typical, strict=True):
            is_held = np.isin(np.arange(len(question.domain)), held)
            is_held[len(asked.domain) :] = True
            for root, point in sorted(question.counterexamples.items()):
                if not answer.counterexamples:  # only the first is shown
                    point = _tidied(question, root, points[: 0 if is_typical else None], is_held)
                if answer.verdicts[roots[root]] != REFUTED:
                    answer.refute(roots[[root]], [runs(question, point)])
        if asked.is_one:
            answer.found = np.min([question.found[0] for question in each], axis=0)
            answer.proved = np.min([tree.proved[0] for tree in trees], axis=0)


def _swept_rows(
    asked: Asked,
    answer: Answer,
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
    rows = asked.rows if len(asked.rows) == len(roots.lower) else roots.lower
    for values in [coarse] * (len(fine) > 2 * _COARSE) + [fine]:
        left = answer.undecided
        for own in (
            left[piece] for piece in in_pieces(len(left), _RUN_AT_ONCE / len(values), np.inf)
        ):
            asked.clock.check()
            inside = np.where(is_other[None], roots.lower[own], rows[own])
            pairs, breaches = swept(domain, asked.reader.run, inside, variable, values, worst)
            if (is_broken := breaches > 0).any():
                is_broken[is_broken] = confirms(pairs[:, is_broken])
            answer.refute(own[is_broken], pairs[:, is_broken].swapaxes(0, 1))
            if is_listed and values is fine:
                answer.prove(own[breaches <= 0])


def holding(asked: Asked, specification: Specification) -> Answer:
    """Whether the outputs meet the specification."""

    def work(answer: Answer) -> None:
        points = asked.roots.lower
        if not asked.is_one and np.array_equal(points, asked.roots.upper):
            for own in (
                np.arange(len(points))[p] for p in in_pieces(len(points), _RUN_AT_ONCE, np.inf)
            ):
                asked.clock.check()
                is_broken = specification.breaks(ys := asked.reader.run(points[own]))
                answer.refute(own[is_broken], points[own[is_broken], None])
                answer.prove(own[~is_broken & np.isfinite(ys).all(1)])
            return
        frontier = Frontier(asked.domain, asked.reader)
        bounder = bounder_of(frontier)
        _branched(
            asked,
            answer,
            lambda roots: [Claimed(frontier, bounder, specification, roots)],
            lambda _, point: point[None],
            lambda _: asked.typical(_TYPICAL_RUNS / 16 / len(specification.needed) ** 0.5),
        )

    return _answering(asked, work)


def rising(asked: Asked, variables: Sequence[int], scores: Floats) -> Answer:
    """Whether `scores · outputs` never falls as any one of the variables rises."""

    def worst(ys: Floats, _: Ints) -> tuple[Ints, Ints, Floats]:
        return greatest_fall(ys @ scores)

    def work(answer: Answer) -> None:
        frontier = Frontier(asked.domain, asked.reader)
        twins = {variable: frontier.with_copy(variable) for variable in variables}

        def questions(roots: Box) -> list[Question]:
            return [
                Rising(
                    twin, i, scores, roots.mapped(lambda end, i=i: np.hstack([end, end[:, [i]]]))
                )
                for i, twin in twins.items()
            ]

        def seeds(question: Question) -> Floats:
            assert isinstance(question, Rising)
            rows = asked.typical(_TYPICAL_RUNS / len(question.steps) / len(variables))
            points = np.hstack([rows, rows[:, [question.ordered]]])
            points = question.sharpened(points, np.zeros(len(points), int))
            return points[np.argsort(-question.breaches(points))]

        def confirms(pairs: Floats) -> Bools:
            return frontier.outputs(pairs[0]) @ scores > frontier.outputs(pairs[1]) @ scores

        def runs(question: Question, point: Floats) -> Floats:
            assert isinstance(question, Rising)
            return np.vstack(question.pairs(point[None]))[:, :-1]

        none = np.zeros(1, int)
        whole = Box(
            asked.roots.lower.min(0, keepdims=True), asked.roots.upper.max(0, keepdims=True)
        )
        if all(
            q.bound(q.roots, none, 0.0 * none, asked.clock).least >= 0 for q in questions(whole)
        ):
            answer.prove(answer.undecided)
        elif not asked.is_one:
            _swept_rows(asked, answer, frontier, variables, worst, confirms)
        _branched(asked, answer, questions, runs, seeds, variables)

    return _answering(asked, work)


def ignoring(asked: Asked, variables: Sequence[int], closeness: Closeness) -> Answer:
    """Whether two inputs that differ only in these variables have outputs that are so close."""
    domain, second = asked.domain.with_copies(variables)
    first = np.arange(len(asked.domain))
    originals = np.append(first, first[second != first][np.argsort(second[second != first])])

    def work(answer: Answer) -> None:
        frontier, roots = Frontier(asked.domain, asked.reader), asked.roots
        whole = Box(roots.lower.min(0, keepdims=True), roots.upper.max(0, keepdims=True))
        if is_deaf(frontier, originals[len(first) :].tolist(), whole, asked.clock).all():
            answer.prove(answer.undecided)
            answer.found = answer.proved = np.zeros(1)
        elif not asked.is_one:
            _swept_rows(asked, answer, frontier, variables, closeness.worst)
        if not len(answer.undecided):
            return
        twin = Frontier(domain, paired(*(_reading(asked.reader, own) for own in (first, second))))
        bounder, specification = bounder_of(twin), closeness.specification(is_symmetric=True)

        def seeds(_: Question) -> Floats:
            i, (lower, upper) = (
                variables[0],
                (end[0, variables[0]] for end in (whole.lower, whole.upper)),
            )
            values = np.unique(np.clip(frontier.grid(i), lower, upper))
            rows = asked.typical(_TYPICAL_RUNS / len(values))
            pairs, _ = swept(asked.domain, frontier.outputs, rows, i, values, closeness.worst)
            both = (np.hstack([a, b[:, originals[len(first) :]]]) for a, b in (pairs, pairs[::-1]))
            return np.vstack([*both])

        _branched(
            asked,
            answer,
            lambda roots: [Claimed(twin, bounder, specification, roots[:, originals])],
            lambda _, point: np.array([point[first], point[second]]),
            seeds,
            variables,
        )

    return _answering(asked, work)


def agreeing(asked: Asked, other: Reader, closeness: Closeness) -> Answer:
    """Whether another network has outputs that are so close, on the same input."""
    both = asked._replace(reader=paired(asked.reader, other))
    return holding(both, closeness.specification(is_symmetric=False))


def nearest(
    domain: Domain,
    reader: Reader,
    specification: Specification,
    metric: Metric,
    clock: Clock,
    seed: int,
) -> tuple[Floats | None, float]:
    """The nearest point found that breaks the specification, and a bound on how near any is."""
    with on_all_cores():
        frontier = Frontier(domain, reader, metric.origin)
        tree = Tree(
            question := Nearest(frontier, bounder_of(frontier), specification, metric), seed
        )
        is_brief = not (clock.is_chosen or question.is_tight)
        least = question.distance_of(question.start[0])
        with contextlib.suppress(OutOfTime):
            tree.advance(True, clock)
            briefly = clock.share(min(1, _BRIEFLY / clock.left))
            if not question.is_tight:
                least = max(least, question.clear_within(briefly.share(0.5) if is_brief else clock))
            while tree.advance(True, briefly if is_brief and question.best is not None else clock):
                pass
        point = question.tidied()
    least = max(least, float(tree.proved.min()))
    return point, least if point is None else min(least, question.distance_of(point))
