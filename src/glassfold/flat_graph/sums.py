"""Counts the terms of an affine node's sums that may be other than 0. Adding 0 rounds nothing."""

import math

import numpy as np

from glassfold.flat_graph.linear_maps import Convolution, LinearMap, Matrix, Total
from glassfold.ndarrays import Bools, Ints


def most_weights(weights: LinearMap) -> float:
    """Return the most weights other than 0 that any one output has."""
    if isinstance(weights, Matrix):
        return np.count_nonzero(weights.weight, axis=1).max(initial=0)
    if isinstance(weights, Convolution):
        return np.count_nonzero(weights.weight, tuple(range(1, weights.weight.ndim - 1))).max()
    return math.inf


def most_operands(weights: LinearMap, is_live: Bools) -> Ints | float:
    """Bound how many of the operands marked in `is_live` any one output reads, as rows × 1."""
    rows = len(is_live)
    if isinstance(weights, Matrix):
        counts = is_live.reshape(rows, -1, weights.weight.shape[1]).sum(2)
    elif isinstance(weights, Total):
        counts = is_live.reshape(rows, len(weights.weight), -1).sum(1)
    elif isinstance(weights, Convolution):
        *window, channels, _ = weights.weight.shape[1:]
        counts = math.prod(window) * is_live.reshape(rows, -1, channels).sum(2)
    else:
        return math.inf
    return counts.max(1, keepdims=True)
