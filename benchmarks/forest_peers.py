"""Veritas, CP-SAT and HiGHS on the question of how large a sum of trees can be.

Each takes a `Question`, and returns the greatest value that it found, its proved upper bound, and
the seconds of its search. The time that it takes to state the question is not counted.
"""

import time
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

SCALE = 10**6  # CP-SAT takes whole numbers


class Question(NamedTuple):
    """A tree is a leaf's value, or (feature, threshold, tree below it, tree from it on)."""

    trees: list
    seconds: float
    gap: float  # how close the bound must come to the value found
    ordered: tuple[int, int] | None = None  # if given: can it be above 0, with first <= second?


def splits_of(tree):
    if isinstance(tree, tuple):
        yield tree[:2]
        for side in tree[2:]:
            yield from splits_of(side)


def program(question):
    """Mišić's (2020) integer program: a variable for each leaf, and for each "x < threshold"."""
    cuts = sorted({split for tree in question.trees for split in splits_of(tree)})
    index, values, rows = {cut: i for i, cut in enumerate(cuts)}, [0.0] * len(cuts), []

    def leaves(tree):
        if not isinstance(tree, tuple):
            values.append(tree)
            return [len(values) - 1]
        left, right, is_below = leaves(tree[2]), leaves(tree[3]), index[tree[:2]]
        rows.append((dict.fromkeys(left, 1) | {is_below: -1}, -1, 0))
        rows.append((dict.fromkeys(right, 1) | {is_below: 1}, 0, 1))
        return left + right

    rows += [(dict.fromkeys(each, 1), 1, 1) for each in [*map(leaves, question.trees)]]
    rows += [
        ({i: 1, i + 1: -1}, -1, 0) for i in range(len(cuts) - 1) if cuts[i][0] == cuts[i + 1][0]
    ]
    if question.ordered:
        first, second = question.ordered
        rows += [({index[second, t]: 1, i: -1}, -1, 0) for (f, t), i in index.items() if f == first]
    return np.array(values), rows, len(cuts)


def highs(question):
    values, rows, binary = program(question)
    if question.ordered:
        rows.append((dict(enumerate(values)), 1e-4, np.inf))
    terms, low, high = zip(*rows, strict=True)
    entries = [(a, i, j) for i, row in enumerate(terms) for j, a in row.items()]
    weights, *at = zip(*entries, strict=True)
    limits = optimize.LinearConstraint(sparse.csr_array((weights, at)), low, high)
    start = time.perf_counter()
    # Its only tolerance is relative, so the objective is moved to where that is the gap.
    offset = 1e4 * np.abs(values).max()
    shifted = values + offset * np.isin(np.arange(len(values)), [*terms_of_a_tree(rows)])
    found = optimize.milp(
        -shifted,
        integrality=np.arange(len(values)) < binary,
        bounds=optimize.Bounds(0, 1),
        constraints=limits,
        options={"time_limit": question.seconds, "mip_rel_gap": min(question.gap / offset, 1)},
    )
    seconds = time.perf_counter() - start
    if found.status == 2:
        return 0.0, 0.0, seconds
    best = -np.inf if found.x is None else values @ found.x
    return best, np.inf if found.mip_dual_bound is None else -found.mip_dual_bound - offset, seconds


def terms_of_a_tree(rows):
    return next(terms for terms, low, high in rows if low == high == 1)


def cp_sat(question):
    from ortools.sat.python import cp_model

    values, rows, _ = program(question)
    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    xs = [model.new_bool_var("") for _ in values]
    for terms, low, high in rows:
        total = cp_model.LinearExpr.weighted_sum([xs[i] for i in terms], [*terms.values()])
        model.add_linear_constraint(total, low, high)
    total = cp_model.LinearExpr.weighted_sum(xs, np.rint(values * SCALE).astype(int).tolist())
    if question.ordered:
        model.add(total >= SCALE // 10**4)
    else:
        model.maximize(total)
        solver.parameters.absolute_gap_limit = question.gap * SCALE
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = question.seconds, 1
    start = time.perf_counter()
    status, seconds = solver.solve(model), time.perf_counter() - start
    if status == cp_model.INFEASIBLE:
        return 0.0, 0.0, seconds
    best = -np.inf if status == cp_model.UNKNOWN else solver.value(total) / SCALE
    is_bounded = not question.ordered and status != cp_model.UNKNOWN
    return best, solver.best_objective_bound / SCALE if is_bounded else np.inf, seconds


def veritas(question):
    if not question.ordered:
        return _veritas(question.trees, question.seconds, question.gap, False)
    # It cannot order two features, so it is asked about each threshold in turn.
    (first, second), spent = question.ordered, 0.0
    for cut in sorted({t for tree in question.trees for f, t in splits_of(tree) if f == first}):
        trees = [
            _fixed(tree, {first: np.nextafter(cut, -np.inf), second: cut})
            for tree in question.trees
            if not {(first, cut), (second, cut)}.isdisjoint(splits_of(tree))
        ]
        best, bound, seconds = _veritas(trees, question.seconds - spent, 0, True)
        spent += seconds
        if best > 1e-4 or bound > 1e-4:
            return best, np.inf, spent
    return 0.0, 0.0, spent


def _fixed(tree, values):
    if not isinstance(tree, tuple):
        return tree
    if tree[0] in values:
        return _fixed(tree[2 if values[tree[0]] < tree[1] else 3], values)
    return *tree[:2], _fixed(tree[2], values), _fixed(tree[3], values)


def _veritas(trees, seconds, gap, is_about_zero):
    import veritas as peer

    def copy(tree, into, node):
        if not isinstance(tree, tuple):
            return into.set_leaf_value(node, 0, tree)
        into.split(node, *tree[:2])
        copy(tree[2], into, into.left(node))
        return copy(tree[3], into, into.right(node))

    ensemble = peer.AddTree(1, peer.AddTreeType.REGR)
    for tree in trees:
        copy(tree, into := ensemble.add_tree(), into.root())
    config = peer.Config(peer.HeuristicType.MAX_OUTPUT)
    config.stop_when_optimal, config.max_memory = True, 2**32
    start, search = time.perf_counter(), config.get_search(ensemble)
    while True:
        reason, spent = search.steps(20), time.perf_counter() - start
        bounds = search.current_bounds()
        best = bounds.atleast if search.num_solutions() else -np.inf
        bound = (
            best if reason.name in ("OPTIMAL", "NO_MORE_OPEN") else max(bounds.top_of_open, best)
        )
        is_decided = bound - best <= gap or (is_about_zero and not best <= 1e-4 < bound)
        if is_decided or reason.name == "OUT_OF_MEMORY" or spent > seconds:
            return best, bound, spent
