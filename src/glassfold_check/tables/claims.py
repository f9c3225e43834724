"""Turns a claim into its cases: every way in which it could fail, as limits on a graph's values.

The limits only have to follow from a failure. So each includes its ends, and rounds outward.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from glassfold_check.kernel.curves import CURVES
from glassfold_check.kernel.domains import MISSING, Variable
from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import EXACT, OWN_ERROR, Box, Floats, Ints
from glassfold_check.kernel.nodes import Activation
from glassfold_check.kernel.trees import Case
from glassfold_check.reading import Rejected, number, require
from glassfold_check.tables.columns import with_copies
from glassfold_check.tables.combinations import combination
from glassfold_check.tables.first_layers import FirstLayers
from glassfold_check.tables.forests import Leaves
from glassfold_check.tables.merging import merged
from glassfold_check.tables.models import Models, enclose, logit
from glassfold_check.tables.runs import (
    Changes,
    ErrorChanges,
    ModelChanges,
    Run,
    StepChanges,
    Substitute,
)
from glassfold_check.tables.statements import Statement

Limit: TypeAlias = tuple[Ints, Floats | float, Floats | float]  # some values, and their two ends
FALL = 1e-7  # an order is proved to within this share of the target's spread, or this probability
INF, ABOVE_ZERO, _MOST_TILTS = math.inf, 5e-324, 32


def cases_of(statement: Statement) -> Iterator[Case]:
    kinds = {"always": _always, "range": _range, "steady": _steady, "nearest": _nearest}
    kinds |= {"order": _order, "ignores": _ignores, "agrees": _agrees}
    if statement.kind not in kinds:
        raise Rejected("its claim is of no known kind")
    return kinds[statement.kind](statement)


def _case(graph: Graph, roots: Box, *limits: Limit) -> Case:
    """An end is one number, or has one for each root."""
    rows = max(np.size(end) for _, *ends in limits for end in ends)
    lower, upper = (
        np.hstack([np.broadcast_to(np.reshape(x[k], (-1, 1)), (rows, len(x[0]))) for x in limits])
        for k in (1, 2)
    )
    return Case(graph, roots, np.concatenate([ids for ids, *_ in limits]), Box(lower, upper))


def _pairs(statement: Statement, labels: Sequence[int]) -> list[tuple[int, int]]:
    """Pair each of some classes with each other class."""
    count = len(statement.target.labels)
    require(count > 1, "the model makes no decision")
    return [(own, rival) for own in labels for rival in range(count) if rival != own]


def _keep_decisions(statement: Statement, labels: Ints) -> Iterator[Case]:
    """In each root, no class catches up with that root's entry of `labels`."""
    models, pairs = statement.models(False), _pairs(statement, np.unique(labels).tolist())
    run = models.run(leads := models.leads(pairs))
    for (own, _), lead in zip(pairs, run(leads)[:, None], strict=True):
        rows = np.flatnonzero(labels == own)
        yield _case(run.graph, statement.roots[rows], (lead, -INF, 0))._replace(rows=rows)


def _always(statement: Statement) -> Iterator[Case]:
    label = statement.target.label(statement.claim["class"])
    return _keep_decisions(statement, np.full(len(statement.roots.lower), label))


def _same_decisions(statement: Statement) -> Iterator[Case]:
    """Each root has one decision. The certificate says which, and any choice makes a true proof."""
    labels, count = statement.arrays["labels"], len(statement.target.labels)
    is_fit = labels.shape == (len(statement.roots.lower),) and labels.dtype.kind == "i"
    require(is_fit and 0 <= labels.min() <= labels.max() < count, "its labels are malformed")
    return _keep_decisions(statement, labels)


def _range(statement: Statement) -> Iterator[Case]:
    claim, target, models = statement.claim, statement.target, statement.models(False)
    low, high = target.limit(claim["low"], -1), target.limit(claim["high"], 1)
    score = models.scores([target.label(claim["output"])])
    if low or high:
        run = models.run(score)
        if low:
            yield _case(run.graph, statement.roots, (run(score), -INF, low.upper))
        if high:
            yield _case(run.graph, statement.roots, (run(score), high.lower, INF))


def allowed_move(statement: Statement, own: Box) -> Box:
    """Bound how far a prediction may move from a row's own."""
    claim, own = statement.claim, own.mapped(lambda end: end + statement.target.origin)
    sizes = Box(np.maximum(np.maximum(own.lower, -own.upper), 0), own.size)
    moves = sizes.mapped(lambda size: number(claim["within"], 0) + number(claim["share"], 0) * size)
    return moves.widened(OWN_ERROR * moves.upper)


def _steady(statement: Statement) -> Iterator[Case]:
    """Near each row, the decision is the row's, or the prediction is close to the row's."""
    if statement.claim["within"] is None:
        yield from _same_decisions(statement)
        return
    target, models = statement.target, statement.models(False)
    run = models.run(score := models.scores([target.label(statement.claim["output"])]))
    assert statement.rows is not None
    own = target.predictions(enclose(run, score, statement.rows)[:, 0])
    move = allowed_move(statement, own).lower - OWN_ERROR * own.size
    low, high = target.scores(own.upper - move).upper, target.scores(own.lower + move).lower
    yield _case(run.graph, statement.roots, (run(score), -INF, low))
    yield _case(run.graph, statement.roots, (run(score), high, INF))


def _run_near(statement: Statement, ids: Ints) -> Run:
    """Return a run that need be right only for the inputs within the first budget."""
    run = statement.models(False).run(ids)
    merges = statement.arrays.get("merges", np.zeros((0, 3), int))
    for i, node in enumerate(run.graph.nodes):
        if isinstance(node, Leaves) and run.graph.domain.budgets:
            run.graph.nodes[i] = merged(node, run.graph.domain, merges)
            merges = merges[:0]  # they are for the first forest
    return run


def _nearest(statement: Statement) -> Iterator[Case]:
    """No input within the budgets reaches the goal by the margin."""
    claim, target, models = statement.claim, statement.target, statement.models(False)
    goal, margin, roots = claim["goal"], number(claim["margin"], 0), statement.roots
    if "class" in goal:
        leads = models.leads(_pairs(statement, [target.label(goal["class"])]))
        run = _run_near(statement, leads)
        if goal["is_wanted"] is True:
            yield _case(run.graph, roots, (run(leads), margin, INF))
        else:
            for lead in run(leads)[:, None]:
                yield _case(run.graph, roots, (lead, -INF, -margin))
        return
    run = _run_near(statement, score := models.scores([target.label(goal["output"])]))
    low, high = target.limit(goal["low"], -1), target.limit(goal["high"], 1)
    least = np.nextafter(low.lower + margin, -INF) if low else -INF
    most = np.nextafter(high.upper - margin, INF) if high else INF
    yield _case(run.graph, roots, (run(score), least, most))


def _roots(statement: Statement) -> Box:
    """Return the roots, or one box around them all, if the proof is of that."""
    roots = statement.roots
    if statement.way.get("hull"):
        return Box(roots.lower.min(0)[None], roots.upper.max(0)[None])
    return roots


def _ordered(statement: Statement, label: int) -> Ints:
    """Return values such that the prediction never falls if none of them does."""
    models = statement.models(True)
    if statement.way.get("leads"):
        return models.leads(_pairs(statement, [label]), decides=False)
    if len(statement.target.labels) <= 2:
        return models.scores([label])
    # The log-odds of a class that has no chance may do anything.
    return models.net.add(Activation((models.scores([label]),), EXACT, CURVES["sigmoid"]))


def allowed_fall(statement: Statement) -> float:
    """Return how far an order may fail, with the two digits that are printed."""
    return float(f"{FALL * statement.target.scale:.2g}")


def _order(statement: Statement) -> Iterator[Case]:
    """A score never falls as a column rises, in real arithmetic.

    It is enough that it never falls along any step from one vertex of the column to the next. Each
    step may lose a little, which absorbs the checker's own rounding. So may the errors of the
    polylines, at the two inputs that are compared.
    """
    claim, models, sign = statement.claim, statement.models(True), statement.claim["sign"]
    label, places = statement.target.label(claim["output"]), statement.region.places(statement.free)
    require(sign in (1, -1) and len(statement.free) == 1 and len(places) <= 1, "it is no order")
    if not places:
        return
    (i,), by_values = places, statement.way.get("values")
    variable, scores = statement.region.domain.variables[i], _ordered(statement, label)
    require(variable.stops[-1] < MISSING, "a missing value has no place in an order")
    if len(variable.ends) == 1:
        return
    cuts = [forest.axes[i].starts for forest in models.forests.values() if i in forest.axes]
    marks = variable.values() if by_values else _sides(variable, cuts)
    first_layers = models.first_layers.reaching(scores)
    first_layers.add_vertices(i, marks)
    count, allowed = len(first_layers.domain.vertices[i]) - 1, allowed_fall(statement)
    steps, roots = (
        _steps(first_layers, models, i, bool(by_values)),
        _roots(statement).mapped(np.copy),
    )
    roots.lower[:, i], roots.upper[:, i] = 0, 2 * count
    falls = [steps(scores), *([steps.subtracted(scores)] if by_values else [])]
    for fall in np.transpose(falls):
        ends = (-INF, -allowed / 2 / count) if sign > 0 else (allowed / 2 / count, INF)
        yield _case(steps.graph, roots, (fall, *ends))
    run = Run(Graph(first_layers.domain, EXACT), first_layers, models.forests, {i: Substitute(i)})
    for blur in ErrorChanges(run, run, run.varies)(scores)[:, None]:
        yield _case(run.graph, _roots(statement), (blur, allowed / 4, INF))


def _sides(variable: Variable, cuts: list[Floats]) -> Floats:
    """Return the values on both sides of each cut, given the first value of each cell."""
    firsts = np.concatenate([variable.starts, *cuts])
    return np.append(firsts, variable.down(np.nextafter(firsts[firsts > firsts[0]], -INF)))


def _steps(first_layers: FirstLayers, models: Models, i: int, by_values: bool) -> StepChanges:
    """Put a variable that says which step is taken in the place of the variable `i`.

    If every value is a vertex, the step k is from one run to another. Otherwise there is one run,
    which makes the step k as the new variable goes from 2k to 2k + 1, and the changes are slopes.
    """
    lows = np.arange(len(first_layers.domain.vertices[i]) - 1)
    if by_values:
        variable, substitutes = (
            Variable.among(1.0 * lows),
            [Substitute(i, x, x, x) for x in (lows, lows + 1)],
        )
    else:
        variable, lows = Variable(2.0 * lows, 2.0 * lows + 1, is_real=True), lows.repeat(2)
        substitutes = [Substitute(i, lows + np.arange(len(lows)) % 2, lows, lows + 1)]
    variables, vertices = [*first_layers.domain.variables], [*first_layers.domain.vertices]
    variables[i], vertices[i] = variable, variable.ends
    graph = Graph(replace(first_layers.domain, variables=variables, vertices=vertices), EXACT)
    first = Run(graph, first_layers, models.forests, {i: substitutes[0]})
    second = (
        Run(graph, first_layers, models.forests, {i: substitutes[1]}, first) if by_values else first
    )
    return StepChanges(first, second, i, lows)


def _compared(statement: Statement, model: int) -> Ints:
    """Return what is compared between two runs: every lead of a class, or else the scores."""
    models, count = statement.models(False), len(statement.target.labels)
    if statement.claim["within"] is None:
        return models.leads(_pairs(statement, range(count)), model)
    return models.scores(range(count) if count > 2 else [max(count - 1, 0)], model)


def _ignores(statement: Statement) -> Iterator[Case]:
    if "labels" in statement.arrays:
        require(statement.claim["within"] is None, "one decision says nothing of an amount")
        yield from _same_decisions(statement)
        return
    models, ids = statement.models(False), _compared(statement, 0)
    first_layers, copied = (
        models.first_layers.reaching(ids),
        statement.region.places(statement.free),
    )
    if first_layers.reads[copied][:, ids].any():
        graph, count = (
            Graph(with_copies(first_layers.domain, copied), EXACT),
            len(first_layers.domain),
        )
        first = Run(graph, first_layers, models.forests, {})
        substitutes = {i: Substitute(count + k) for k, i in enumerate(copied)}
        second = Run(graph, first_layers, models.forests, substitutes, first)
        carried = (
            Changes(first, second, second.varies)(ids) if statement.way.get("carried") else None
        )
        roots = _roots(statement)[:, [*range(count), *copied]]
        yield from _differences(statement, graph, roots, first(ids), second(ids), carried)
    else:  # the two runs are one computation, which must not overflow
        run = Run(Graph(first_layers.domain, EXACT), first_layers, models.forests, {})
        yield _case(run.graph, _roots(statement), (run(ids), 1, -1))


def _agrees(statement: Statement) -> Iterator[Case]:
    models, (ours, theirs) = statement.models(False), (_compared(statement, k) for k in (0, 1))
    run, counterparts, carried = models.run(np.append(ours, theirs)), models.counterparts, None
    if np.array_equal(ours, theirs):
        yield _case(run.graph, _roots(statement), (run(ours), 1, -1))
        return
    if statement.way.get("carried") and np.array_equal(counterparts[ours], theirs):
        carried = ModelChanges(
            run, run, counterparts != np.arange(len(counterparts)), counterparts
        )(ours)
    yield from _differences(
        statement, run.graph, _roots(statement), run(ours), run(theirs), carried
    )


def _room(tilt: float, rise: float) -> float:
    """Return a number that `z' − tilt·z` exceeds, if the log-odds z' have a probability more than
    `rise` above that of z. Such pairs form a convex set, and its tangent of that slope touches it
    where p(1 − p) = tilt·q(1 − q), with q = p + rise."""
    a, b, c = tilt - 1, 1 - tilt * (1 - 2 * rise), -tilt * rise * (1 - rise)
    root = math.sqrt(b * b - 4 * a * c)
    p = -2 * c / (b + root) if b > 0 else (root - b) / (2 * a)
    return float(logit(p + rise) - tilt * logit(p)) - 1e-7


def _differences(
    statement: Statement, graph: Graph, roots: Box, first: Ints, second: Ints, carried: Ints | None
) -> Iterator[Case]:
    """Two runs make different decisions, or predictions that are too far apart. If the two can be
    swapped, it is enough to rule that out in one direction."""
    direct = combination(graph, (1, second), (-1, first))
    changes = np.transpose([direct] if carried is None else [direct, carried])
    is_symmetric, count = statement.kind == "ignores", len(statement.target.labels)
    if statement.claim["within"] is None:
        pairs = _pairs(statement, range(count))
        owners = np.array([own for own, _ in pairs])
        for k, (old, new) in enumerate(pairs):
            if old < new or not is_symmetric:  # a tie always goes the same way, so the lead falls
                leading = (first[owners == old], 0.0, INF), (second[owners == new], 0.0, INF)
                yield _case(graph, roots, *leading, (changes[k], -INF, -ABOVE_ZERO))
        return
    runs, cases = np.array([first, second]), []
    chances = [graph.add(Activation((x,), EXACT, CURVES["sigmoid"])) for x in runs if count]
    for k, sign in itertools.product(range(len(first)), (1, -1)[: 2 - is_symmetric]):
        least, limits = _rise(
            statement, graph, runs[::sign, [k]], [x[[k]] for x in chances[::sign]]
        )
        ends = (least, INF) if sign > 0 else (-INF, -least)
        cases.append(_case(graph, roots, (changes[k], *ends), *limits))
    yield from cases  # only now, since each added to the graph


def _rise(
    statement: Statement, graph: Graph, scores: Ints, chances: list[Ints]
) -> tuple[float, list[Limit]]:
    """Say what follows if a prediction rises by more than the claim allows. Return the least rise
    of its score, and further limits. `scores` and `chances` are those before and after."""
    within, (old, new) = number(statement.claim["within"], 0), scores
    if not chances or not within:
        return math.nextafter(within, INF), []
    limits: list[Limit] = [(combination(graph, (1, chances[1]), (-1, chances[0])), within, INF)]
    if not 1e-4 <= within <= 1 - 1e-4:
        return 4 * within, limits  # a probability rises by at most a quarter of its log-odds' rise
    tilts = [number(tilt, 0.01) for tilt in statement.way.get("tilts", [])]
    require(len(tilts) <= _MOST_TILTS and max(tilts, default=1) <= 100, "its tilts are malformed")
    limits += [(combination(graph, (1, new), (-t, old)), _room(t, within), INF) for t in tilts]
    return _room(1, within), limits
