"""Where to split a part, and how much of its input needs no more work.

An inner value is chosen as in BaBSR (Bunel et al., 2020), by what the gap between its planes costs
the bound, and the best few are then tried, as in FSB (De Palma et al., 2021). Sigmoids and products
are split like ReLUs, as in GenBaB (Shi et al., 2025). An input is chosen by how much of those costs
it causes.
"""

from collections.abc import Mapping

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification.boxes import Box, Float, rounded
from glassfold.verification.graph.crown import Relaxed
from glassfold.verification.graph.dag import Coefficients, Graph
from glassfold.verification.graph.nodes import Activation, Gather, Nonlinear
from glassfold.verification.relaxations.curves import RELU_LIKE

MOST_SCORED_INPUTS = 32
import os

P = lambda k, d: float(os.environ.get(k, d))


def costs(relaxed: Relaxed, coefficients: Mapping[int, Floats]) -> tuple[Floats, Floats]:
    """Rows × entries of the sites: what the gaps between the planes that read each entry cost a
    bound with these coefficients, and the size of the coefficients there.

    A ReLU's gap is all under its chord, which the bound uses where the coefficient is negative.
    """
    graph, pending = relaxed.graph, Coefficients(relaxed.graph, [])
    for i, a in coefficients.items():
        if isinstance(node := graph.nodes[i], Nonlinear):
            is_relu = isinstance(node, Activation) and node.function in RELU_LIKE
            weight = (
                node.spread(np.maximum(-a, a * P("POS", 0.25)) if is_relu else abs(a))
                + np.finfo(float).eps
            )
            for source, gap in zip(node.sources, relaxed.envelope(i).gaps(), strict=True):
                pending.add([(source, None, np.stack([gap * weight, node.spread(abs(a))]))])
    found = np.zeros((2, len(relaxed.boxes[0].lower), graph.site_entries))
    for i, node, own in pending:
        if i in graph.sites:
            found[..., graph.sites[i].entries] = own
        elif isinstance(node, Gather):
            pending.add(node.gradient(own))
        elif isinstance(node, Activation):
            pending.add([(node.sources[0], None, own)])
    cost, size = np.nan_to_num(found, posinf=0)
    return cost, size


def input_gains(graph: Graph, box: Box, known: Box, cost: Floats, slopes: Floats) -> Floats:
    """What halving each input may gain: its slope in the bound, and its share in the width of
    each costly inner value, which is read off by moving it alone from one end to the other."""
    gains, free = abs(slopes), np.flatnonzero((box.lower < box.upper).any(0))
    is_scored = 0 < len(free) <= MOST_SCORED_INPUTS
    gains = (
        (gains + gains.mean(1, keepdims=True) * (0.01 if is_scored else 0.3) + 1e-30)
        * box.radius
        * P("SL", 1)
    )
    if is_scored:
        points = np.tile(box.centre, (2, len(free), 1, 1))
        points[:, np.arange(len(free)), :, free] = np.stack(
            [box.lower.T[free], box.upper.T[free]], 1
        )
        values = graph.values(points.reshape(-1, graph.inputs).astype(graph.dtype))
        rates = np.nan_to_num(cost / (known.upper - known.lower), posinf=0)
        for i, site in graph.sites.items():
            low, high = values[i].reshape(*points.shape[:-1], -1)
            gains[:, free] += np.nan_to_num(
                np.vecdot(abs(high - low), rates[:, site.entries].astype(graph.dtype)).T
            )
    return gains


def inner_points(graph: Graph, known: Box, positions: Ints) -> Floats:
    """Where to split the entries at rows × positions: at a ReLU's kink, or else in the middle."""
    starts = [site.entries.start for site in graph.sites.values()]
    is_kinked = np.array([site.is_kinked for site in graph.sites.values()])
    box = known.mapped(lambda end: np.take_along_axis(end, positions, 1))
    is_unstable = (
        is_kinked[np.searchsorted(starts, positions, "right") - 1]
        & (box.lower < 0)
        & (box.upper > 0)
    )
    return np.where(is_unstable, 0, box.centre)


def clipped(box: Box, slopes: Floats, room: Floats, dtype: Float) -> Box:
    """The box, less the part where some margin is proved already. It may come out empty.

    A margin's bound rises from its worst corner at its `slopes`, which are margins × rows × inputs.
    It has `room` to rise before it holds, so an input further from that corner than
    `room / slope` needs no more work. Each cut moves the other margins' corners, so it is repeated.
    """
    steepness, first, cut = abs(slopes), box.corner(slopes), box
    for _ in range(1 if len(slopes) == 1 else 3):
        corner = cut.corner(slopes)
        left = room * (1 + 1e-9) - np.vecdot(steepness, abs(corner - first)) * (1 - 1e-9)
        reach = left[..., None] / steepness + 1e-15 * box.magnitude
        reach = np.where(np.isfinite(reach) & (room[..., None] >= 0), reach, np.inf)
        lower = np.where(slopes < 0, corner - reach, -np.inf).max(0)
        cut = cut.cut(Box(lower, np.where(slopes > 0, corner + reach, np.inf).min(0)))
    is_empty = (cut.lower > cut.upper).any(1, keepdims=True)
    held = box.cut(Box(rounded(cut.lower, dtype, -1), rounded(cut.upper, dtype, 1)))
    return Box(np.where(is_empty, np.inf, held.lower), held.upper)
