"""Branching heuristics: where to split a subproblem, and how to clip off what is proved.

An intermediate value is scored by how much its linear relaxation loosens the bound, as in BaBSR
(Bunel et al., 2020), and the best few splits are then tried, as in FSB (De Palma et al., 2021).
Sigmoids and products are split like ReLUs, as in GenBaB (Shi et al., 2025). An input is scored by
how much of that looseness its range causes.
"""

from collections.abc import Mapping

import numpy as np

from glassfold.flat_graph.boxes import Box, Float, round_toward
from glassfold.flat_graph.graph import Coefficients, FlatGraph
from glassfold.flat_graph.operations import ActivationOp, GatherOp, NonlinearOp
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.bounding.crown import RelaxedGraph

_MOST_SCORED_INPUTS = 32


def split_costs(
    relaxed: RelaxedGraph, coefficients: Mapping[int, Floats], solution: Mapping[int, Floats]
) -> Floats:
    """Score each intermediate value for branching, by how much its linear relaxation loosens a
    CROWN bound.

    Return three arrays, each subproblems × intermediate values: the most that the bound may lose to
    the relaxations that read the value; what it loses at the relaxed problem's `solution`, if
    known; and the magnitude of the bound's coefficients there.
    """
    graph, pending = relaxed.graph, Coefficients(relaxed.graph, [])
    for i, a in coefficients.items():
        if isinstance(node := graph.nodes[i], NonlinearOp):
            error = np.zeros_like(a)
            if solution:
                error = abs(solution[i] - node.evaluate([solution[s] for s in node.sources]))
            costs = relaxed.envelope(i).costs(a, error)
            split = (i,) if i in graph.steps else node.sources  # a step is split by its own value
            pending.add((s, None, cost) for s, cost in zip(split, costs, strict=True))
    scores = np.zeros((3, len(relaxed.boxes[0].lower), graph.site_entries))
    for i, node, cost in pending:
        if i in graph.sites:
            scores[..., graph.sites[i].entries] = cost
        elif isinstance(node, GatherOp):
            pending.add(node.gradient(cost))
        elif isinstance(node, ActivationOp):
            pending.add([(node.sources[0], None, cost)])
    return np.where(np.isfinite(scores), scores, 0)


def input_gains(graph: FlatGraph, box: Box, known: Box, cost: Floats, slopes: Floats) -> Floats:
    """Estimate how much halving each input's interval would raise the lower bound. That counts the
    input's slope in the bound, and how far the input alone moves each intermediate value whose
    relaxation is costly."""
    is_wide = box.is_wide(graph.dtype)
    is_wide &= is_wide.sum(1, keepdims=True) > 1  # one alone needs no score
    gains, free = abs(slopes), np.flatnonzero(is_wide.any(0))
    is_scored = 0 < len(free) <= _MOST_SCORED_INPUTS
    gains += gains.mean(1, keepdims=True) * (0.01 if is_scored else 0.3) + 1e-30
    gains *= box.radius
    if is_scored:
        points = np.tile(box.centre, (2, len(free), 1, 1))
        points[:, np.arange(len(free)), :, free] = np.stack(
            [box.lower.T[free], box.upper.T[free]], 1
        )
        values = graph.values(points.reshape(-1, graph.inputs).astype(graph.dtype))
        rates = np.nan_to_num(cost / (known.upper - known.lower), posinf=0)
        for i, site in graph.sites.items():
            low, high = values[i].reshape(*points.shape[:-1], -1)
            gains[:, free] += is_wide[:, free] * np.nan_to_num(
                np.vecdot(abs(high - low), rates[:, site.entries].astype(graph.dtype)).T
            )
    return gains


def inner_points(graph: FlatGraph, known: Box, solution: Floats, positions: Ints) -> Floats:
    """Return the value at which to split each chosen intermediate value: 0 for an unstable ReLU,
    and otherwise halfway from its interval's centre to the relaxed problem's solution."""
    starts = [site.entries.start for site in graph.sites.values()]
    is_kinked = np.array([site.is_kinked for site in graph.sites.values()])
    at = np.arange(len(positions))[:, None], positions
    box, site = known[at], np.searchsorted(starts, positions, "right") - 1
    near = np.fmin(np.fmax(solution[at], box.lower), box.upper)
    return np.where(is_kinked[site] & (box.lower < 0) & (box.upper > 0), 0, (box.centre + near) / 2)


def clip_box(box: Box, slopes: Floats, room: Floats, dtype: Float) -> Box:
    """Shrink a box of inputs by cutting off the part where a linear lower bound already proves the
    claim. The result may be empty.

    `slopes` is linear bounds × boxes × inputs. Each bound is least at one corner of the box, where
    it is `room` short of a proof. The bound rises by `slope` for each unit that an input entry
    moves from that corner, so the claim is proved beyond `room / slope`. Cutting by one bound moves
    the other bounds' corners, so the cuts are repeated.
    """
    steepness, first, cut = abs(slopes), box.corner(slopes), box
    for _ in range(1 if len(slopes) == 1 else 3):
        corner = cut.corner(slopes)
        left = room + 1e-9 * abs(room) - np.vecdot(steepness, abs(corner - first)) * (1 - 1e-9)
        reach = left[..., None] / steepness + 1e-15 * box.magnitude
        reach = np.where(np.isfinite(reach), reach, np.inf)
        lower = np.where(slopes < 0, corner - reach, -np.inf).max(0)
        cut = cut.cut(Box(lower, np.where(slopes > 0, corner + reach, np.inf).min(0)))
    is_empty = (cut.lower > cut.upper).any(1, keepdims=True)
    held = box.cut(Box(round_toward(cut.lower, dtype, -1), round_toward(cut.upper, dtype, 1)))
    return Box(np.where(is_empty, np.inf, held.lower), held.upper)
