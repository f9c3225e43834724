"""Decides a claim about a network with forests, by splitting its input at the forests' cuts."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.alpha_crown import Effort
from glassfold.verification.branch_and_bound import SearchTree, branch_and_bound
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.guarantees.bounds.cells import is_sum
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier, find_separable
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.jobs import SPARE_IF_TIGHT
from glassfold.verification.guarantees.problems import SpecProblem
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.result import Result
from glassfold.verification.solver.prover import Prover


@final
class _CellProblem(SpecProblem):
    """Its network is the flat graph, but a plain call may be compiled, and round in another way."""

    breaks: Callable[[Floats], bool]

    def survive_a_call(self, points: Floats) -> Bools:
        return ~np.array([*map(self.breaks, points.astype(self.frontier.body.dtype))], bool)


def solve_by_cells(prover: Prover, wants_range: bool) -> Result:
    """Decide a claim about a network with forests, which have no gradient and no relaxation."""
    spare_seconds = math.inf if wants_range else SPARE_IF_TIGHT * (len(prover.region) == 1)
    with on_all_cores(), contextlib.suppress(OutOfTime):
        prover.try_centres()
        if len(prover.region) > 1 or not prover.has_ranges:
            prover.bound(Effort(work=0))
        each = [(g, *pair) for g, rows in prover.graphs for pair in trees_by_cells(prover, g, rows)]
        trees, is_union = [tree for _, tree, _ in each], prover.region.is_union
        branch_and_bound(
            trees, prover.clock, spare_seconds * prover.has_ranges, is_one_claim=is_union
        )
        prover.clock = Clock(math.inf)  # what was found is confirmed even if time is up
        for search in each:
            collect(prover, *search)
    return prover.result()


def trees_by_cells(prover: Prover, graph: FlatGraph, rows: Ints) -> list[tuple[SearchTree, Ints]]:
    """Return a search for each group of these rows that has one claim, with the group's rows."""

    def run(points: Floats) -> Floats:
        return graph.predict(points.astype(graph.dtype)).astype(DOUBLE)

    rows, searches = rows[prover.is_wanted[rows].any(1)], []
    outer = prover.region.outer.mapped(lambda end: end.astype(DOUBLE))
    flags = outer[rows][:, _added_tokens(graph)]
    _, kinds = np.unique(np.hstack([flags.lower, flags.upper]), axis=0, return_inverse=True)
    for group in (rows[kinds == kind] for kind in np.unique(kinds)):
        boxes, seed = outer[group], int(prover.random.integers(2**32))
        domain = prover.region.domain.within(boxes, graph.is_token)
        frontier = Frontier(domain, EncodedNet.of_entries(graph, domain, run), clock=prover.clock)
        bounder = choose_bounder(frontier)
        for claim, at in prover.specification.by_rows(group):
            problem = _CellProblem(frontier, bounder, claim, boxes[at])
            problem.breaks = functools.partial(prover.violates, int(group[at][0]))
            searches.append((search_tree(problem, seed), group[at]))
    return searches


def _added_tokens(graph: FlatGraph) -> Ints:
    """Return the tokens whose lookups are added to a number before a forest reads it, as a table's
    flags for blank cells are. Among rows that agree on them, it reads one variable."""
    entries = np.arange(graph.inputs)
    separable = find_separable(EncodedNet(graph, entries, np.asarray, np.asarray))
    mixing = (node for i, node in enumerate(graph.nodes) if i not in separable and is_sum(node))
    added = [separable[s] for node in mixing for s in node.sources if s in separable]
    return np.flatnonzero(graph.is_token & np.isin(entries, np.hstack([[], *added])))


def collect(prover: Prover, graph: FlatGraph, tree: SearchTree, rows: Ints) -> None:
    """Add to the proof what a search has found out about its rows."""
    problem = tree.problem
    prover.proved[rows] = np.fmax(prover.proved[rows], problem.proved)
    prover.open_shares[rows] = problem.open_shares
    tried = [*((i, x) for (i, _), x in problem.witnesses.items()), *problem.counterexamples.items()]
    if tried:
        at, points = rows[[i for i, _ in tried]], np.array([point for _, point in tried])
        points = prover.region.nearest_inputs(points, at)
        values = prover.specification.clause_values(graph.evaluate(points).astype(DOUBLE), at)
        for clause, of_clause in enumerate(values.T):
            prover.try_points(graph, at, np.full(len(at), clause), of_clause, points)
