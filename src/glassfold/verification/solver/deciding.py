"""Runs the stages of a proof, cheapest first: IBP, PGD, α-CROWN, and branch and bound. Neither this
module nor those it calls need JAX."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats
from glassfold.verification.bounding import patches
from glassfold.verification.bounding.alpha_crown import NARROW, Effort, tighten_bounds
from glassfold.verification.branch_and_bound import SearchTree, branch_and_bound
from glassfold.verification.clock import Clock, OutOfTime, on_all_cores
from glassfold.verification.region import Region
from glassfold.verification.result import Result
from glassfold.verification.solver.prover import Prover
from glassfold.verification.solver.recording import Recorder
from glassfold.verification.solver.splitting import NetworkSplitting
from glassfold.verification.specifications import Specification

_FIRST_SEARCH, _BRIEF_SEARCH = 2e8, 4e6  # the multiplications of one step of the first attack
_WORK_IN_A_SECOND = 4e10  # of the time limit, as the cap on a pass in patches
_FIRST_SAMPLES = 1024
_SPARE_STEPS = 24  # of branch and bound, to tighten ranges once nothing is left to decide
_MANY_STEPS = 256
_TOO_LARGE_FOR_EACH_SPLIT = 4e9  # the multiplications that all of a graph's inner bounds take
_THROUGH_STEPS = (2, 40), (8, 120), (4, 400)  # rounds of attack: how many starts, and how long


def solve(prover: Prover) -> Result:
    """Run bounds, attacks and branching until every row's claim is decided, or time is up."""
    outer, has_ranges = prover.region.outer, prover.has_ranges
    is_narrow, is_one = (outer.lower != outer.upper).sum(1).max() <= NARROW, len(prover.region) == 1
    # One range, with nothing claimed of it, may have all the time that someone chose to give.
    wants_range = is_one and prover.clock.is_chosen and bool(np.all(prover.needed == -np.inf))
    graph = prover.graphs[0][0]
    if graph.has_forests:
        from glassfold.verification.solver.by_cells import solve_by_cells  # slow to import

        return solve_by_cells(prover, wants_range)
    with on_all_cores(), contextlib.suppress(OutOfTime):
        prover.try_centres()
        prover.bound(Effort(work=0, reach=0))  # IBP, and back through the last affine layers
        # Bounds seldom get through many steps, as in a binarised network, so search comes first.
        if not is_narrow and is_one and sum(n.size for n in graph.steps.values()) > _MANY_STEPS:
            for count, steps in _THROUGH_STEPS:
                prover.search_nearest(count, steps)
                prover.bound(Effort(work=0))
        if not is_narrow:
            prover.bound(Effort(work=0))
        few = max(2, int(_FIRST_SEARCH / graph.work))
        # A wide network of ReLUs is quick to bound, and is searched again if that leaves it open.
        is_brief = not (is_narrow or has_ranges or graph.is_smooth)
        starts = min(32, few, max(4, int(_BRIEF_SEARCH / graph.work)) if is_brief else few)
        if is_narrow and (is_one or prover.region.is_union) and not has_ranges:
            for pair in prover.graphs:  # PGD comes soon, in branch and bound
                prover.try_samples(*pair, _FIRST_SAMPLES)
        else:
            prover.search_all(starts, 50 if has_ranges or not is_narrow else 20, few)
        if not is_narrow:
            if not is_one:  # enough for a network that was trained for proof
                prover.bound(Effort(work=0, steps=8))
            if is_one and prover.is_undecided.any() and patches.is_sparse(graph):
                # Units that are left with their intervals would spoil all the later ones.
                prover.bound(Effort(work=_WORK_IN_A_SECOND * min(prover.clock.timeout, 1e4)))
            else:
                prover.bound(Effort(steps=0 if is_one else 8))
            if prover.is_undecided.any():
                prover.bound(Effort(work=0, steps=24))
                prover.search_all(starts=min(256, int(2e7 / graph.work)), steps=50)
            if prover.is_undecided.any():
                from glassfold.verification.solver import relu_splitting  # seldom needed

                relu_splitting.split_relus(prover)
            if wants_range or prover.is_undecided.any():
                prover.bound(Effort(work=2e11, inner_steps=5, steps=16))
            elif is_one:
                prover.bound(Effort(inner_steps=2, steps=8))
        elif is_one and prover.is_undecided.any() and _is_swamped(prover, graph):
            prover.bound(Effort(work=2e11))  # each half of a split keeps these inner bounds
        is_cheap = is_narrow or not graph.is_smooth
        trees = [SearchTree(NetworkSplitting(prover, *pair, is_narrow)) for pair in prover.graphs]
        spare_steps = math.inf if wants_range else _SPARE_STEPS * is_cheap
        branch_and_bound(trees, prover.clock, spare_steps=spare_steps if has_ranges else 0)
    return prover.result()


def _is_swamped(prover: Prover, graph: FlatGraph) -> bool:
    """Tell whether a large network's intervals magnify its rounding until, even at one point, most
    of a layer's units may have either sign. Then splitting the input cannot help."""
    if graph.work_of_sites < _TOO_LARGE_FOR_EACH_SPLIT:
        return False
    x, sets = prover.region.examples[:1].astype(float), prover.region.domain.sets
    boxes = tighten_bounds(graph, Box(x, x), sets, Effort(work=0), prover.clock).boxes
    return any(np.mean(boxes[i].lower * boxes[i].upper < 0) > 0.5 for i in graph.sites)


def decide(
    graph: FlatGraph,
    region: Region,
    specification: Specification,
    run: Callable[[Floats], Floats],
    clock: Clock,
    seed: int,
    recorder: Recorder | None = None,
) -> Result:
    """Prove or refute a specification over a region. `run` runs the real network on one input, to
    confirm a counterexample."""

    def violates(row: int, x: Floats) -> bool:
        return bool(specification.violates(np.asarray(run(x), float).reshape(1, -1), row)[0])

    graphs = [(graph, np.arange(len(region)))]
    return solve(Prover(graphs, region, specification, violates, clock, seed, recorder))
