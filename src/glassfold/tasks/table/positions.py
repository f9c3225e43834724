"""Finds the few points of each input on which a table of its pairs is exact.

As an input changes, the features that its pairs read move along a path of straight pieces. A pair
is linear in each input's features, so it is enough to list it at the corners of the two paths. A
point's position is its place on the path: 0 at the first corner, 1 at the next, and so on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools, Floats, Ints

_STRAIGHT = 1e-6  # features run from 0 to 1, with the rounding of float32 weights


class Path(NamedTuple):
    corners: Ints  # which of the input's points they are, in order
    positions: Floats  # of all its points


def features_in_pairs(head: FlatGraph, embeddings: Sequence[Floats], singles: int) -> Bools:
    """Tell which features of each input's embedding a pair reads, as inputs × features.

    The first `singles` features are the input's own shape. The gradient is taken at a random
    mixture of each input's embeddings, where no product or ramp hides a feature by chance.
    """
    random = np.random.default_rng(0)
    mixture = np.array([random.dirichlet(np.ones(len(each))) @ each for each in embeddings])
    weights = random.normal(size=(1, head.outputs))
    is_read = head.gradient(head.values(mixture.reshape(1, -1)), weights) != 0
    return is_read.reshape(mixture.shape) & (np.arange(mixture.shape[1]) >= singles)


def path_through(features: Floats, order: Ints) -> Path:
    """Return the path through these points, taken in `order` (Douglas and Peucker, 1973).

    >>> path = path_through(np.array([[0, 0], [0.25, 0], [1, 0], [1, 1]]), np.arange(4))
    >>> path.corners.tolist(), path.positions.tolist()
    ([0, 2, 3], [0.0, 0.25, 1.0, 2.0])
    """
    corners, positions, waiting = [0], np.zeros(len(order)), [len(order) - 1]
    while waiting:
        piece = order[corners[-1] : waiting[-1] + 1]
        steps = features[piece] - features[piece[0]]
        shares = np.clip(steps @ steps[-1] / (steps[-1] @ steps[-1] or 1), 0, 1)
        misses = np.linalg.norm(steps - np.outer(shares, steps[-1]), axis=1)
        if misses.max() > _STRAIGHT:
            waiting.append(corners[-1] + int(misses.argmax()))
        else:
            positions[piece] = len(corners) - 1 + shares
            corners.append(waiting.pop())
    return Path(order[corners], positions)
