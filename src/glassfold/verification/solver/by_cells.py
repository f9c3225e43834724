"""Decides a claim about a network with forests, by splitting its input at the forests' cuts."""

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.branch_and_bound import SearchTree
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.problems import SpecProblem
from glassfold.verification.guarantees.splitting import search_tree
from glassfold.verification.solver.prover import Prover


def trees_by_cells(prover: Prover, graph: FlatGraph, rows: Ints) -> list[tuple[SearchTree, Ints]]:
    """Return a search for each group of these rows that has one claim, with the group's rows."""

    def run(points: Floats) -> Floats:
        return graph.predict(points.astype(graph.dtype)).astype(DOUBLE)

    if not len(rows := rows[prover.is_wanted[rows].any(1)]):
        return []
    boxes = prover.region.outer[rows].mapped(lambda end: end.astype(DOUBLE))
    domain = prover.region.domain.within(boxes, graph.is_token)
    network = EncodedNet(graph, np.arange(graph.inputs), np.asarray, run)
    frontier = Frontier(domain, network, clock=prover.clock)
    bounder, seed = choose_bounder(frontier), int(prover.random.integers(2**32))
    return [
        (search_tree(SpecProblem(frontier, bounder, claim, boxes[at]), seed), rows[at])
        for claim, at in prover.specification.by_rows(rows)
    ]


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
