"""Chooses a circuit's edges from their scores.

The largest scores alone make a poor circuit, for three reasons. Some of those edges lead nowhere.
They are spread over many parts, each of which then lacks most of its input. And the edges that work
against the behaviour are often few and large, so the circuit gets too much of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.circuits.edges import Edges
from glassfold.ndarrays import Bools, Floats

# How much an edge against the behaviour may count, beside one for it of the same size.
_WEIGHTS = 1, 0.001, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.15, 1.3, 1.5, 2, 3
# The faithfulness that is gained as the kept scores add up to one more whole: a guess, and limits.
_SLOPE, _LEAST_SLOPE, _MOST_SLOPE = 0.4, 0.2, 1.0


class Faithfulness(NamedTuple):
    """The share of the difference between prompts and their baselines that a circuit keeps."""

    share: float
    error: float | None  # the standard error over the rows, if there are several

    @staticmethod
    def of(circuit: Floats, text: Floats, baseline: Floats) -> "Faithfulness":
        kept, whole = circuit - baseline, text - baseline
        share = float(kept.sum() / whole.sum())
        if len(kept) < 2:
            return Faithfulness(share, None)
        spread = np.std(kept - share * whole, ddof=1)
        return Faithfulness(share, float(spread * np.sqrt(len(kept)) / abs(whole.sum())))


def connected(edges: Edges, priority: Floats, count: int) -> Bools:
    """Return up to `count` edges of high priority, each on a path from the embedding to the logits.

    Edges come in the order of the weakest edge on their best paths. Each brings as much of that
    path as the circuit still lacks, or is passed over if there is no room for that.
    """
    priority, owners, logits = (
        np.where(edges.exists, priority, -np.inf),
        edges.owners,
        len(priority),
    )
    # For each node, the weakest edge's priority on its best path from the start, and to the end.
    before, after = np.full((2, logits + 1), np.inf)
    best_into, best_out_of = {}, {}
    for node in range(1, logits):
        inputs = np.flatnonzero(owners == node)
        source, port, before[node] = _best(priority[:, inputs], before[:-1, None])
        best_into[node] = source, inputs[port]
    for node in reversed(range(1, logits)):
        _, into, after[node] = _best(priority[node, None], after[owners])
        best_out_of[node] = node, into
    sources, inputs = np.nonzero(edges.exists)
    own, around = priority[sources, inputs], np.minimum(before[sources], after[owners[inputs]])
    mask, nodes, room = np.zeros(priority.shape, bool), {0, logits}, count
    for index in np.argsort(-_weakest(own, around)):
        if not room:
            break
        path = [(sources[index], inputs[index])]
        while path[0][0] not in nodes:
            path.insert(0, best_into[path[0][0]])
        while owners[path[-1][1]] not in nodes:
            path.append(best_out_of[owners[path[-1][1]]])
        if len(path) <= room and not mask[path[0]]:
            room -= len(path)
            for edge in path:
                mask[edge] = True
                nodes.add(edge[0])
    return mask


def _weakest(own: Floats, others: Floats) -> Floats:
    """Return the lower of an edge's priority and its path's, with ties broken by its own."""
    return np.minimum(own, others) + 1e-9 * own


def _best(own: Floats, others: Floats) -> tuple[int, int, float]:
    """Return the row and the column of the edge with the best path, and that path's priority."""
    row, column = divmod(int(_weakest(own, others).argmax()), own.shape[1])
    return row, column, np.minimum(own, others)[row, column]


def most_faithful(
    edges: Edges, scores: Floats, count: int, measure: Callable[[Bools], Faithfulness]
) -> Bools:
    """Return a circuit of up to `count` edges whose faithfulness is near 1.

    An edge counts for more if it leads into a part with a large score. The weight of the edges
    against the behaviour is found by the secant method, with at most two calls of `measure`.
    """
    shares = scores / scores[:, -1].sum()
    parts = np.sqrt(np.abs(np.append(shares.sum(1), 1)))[edges.owners]
    masks = [
        connected(edges, np.where(shares > 0, shares, -weight * shares) * parts, count)
        for weight in _WEIGHTS
    ]
    sums = np.array([shares[mask].sum() for mask in masks])

    def aimed(start: int, share: float, slope: float) -> int:
        return int(np.argmin(abs(sums - sums[start] - (1 - share) / slope)))

    if np.ptp(sums) == 0:
        return masks[0]
    first, error = measure(masks[0])
    tried = aimed(0, first, _SLOPE)
    if abs(1 - first) <= (error or 0) or sums[tried] == sums[0]:
        return masks[0]
    slope = ((second := measure(masks[tried]).share) - first) / (sums[tried] - sums[0])
    if slope <= 0:
        return masks[0]
    return masks[aimed(tried, second, np.clip(slope, _LEAST_SLOPE, _MOST_SLOPE))]
