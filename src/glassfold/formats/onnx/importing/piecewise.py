"""Imports a step function of one number, as a forest of single splits."""

from typing import Any

import numpy as np

from glassfold.core.composition import frozen
from glassfold.core.precision import Float
from glassfold.core.primitives.forest import Forest
from glassfold.core.term import Network
from glassfold.flat_graph.forests.trees import DecisionTree, Trees
from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.splits import just_below
from glassfold.formats.onnx.importing.views import TraceContext, View, move_entries
from glassfold.ndarrays import Floats


def step_function(starts: Any, ends: Any, values: Any, other: Any, dtype: Float) -> Network:
    """Return the layer that gives the vector `values[i]` for a number above `starts[i]` and at
    most `ends[i]`, and the vector `other` for any other number, or NaN."""

    def stump(cuts: Floats, outside: Floats, inside: Floats) -> DecisionTree:
        left, first = np.array([1, -1, -1]), np.zeros(3, int)
        values = np.array([outside, outside, inside])
        return DecisionTree(left, left + 1, first, np.zeros(3), first == 0, values, sets={0: cuts})

    check_entries(len(starts) * max(len(starts), len(other)))
    runs, zeros = np.column_stack([starts, ends]).astype(float), np.zeros(len(other))
    rows = np.reshape(values, (len(runs), -1))
    stumps = [stump(run, zeros, row) for run, row in zip(runs, rows, strict=True)]
    stumps.append(stump(np.sort(runs.ravel()), other, zeros))
    return frozen(Forest.of(1, *Trees.of(stumps), zeros, dtype))


def recode(trace: TraceContext, x: View, starts: Any, ends: Any, values: Any, other: Any) -> View:
    """Apply a `step_function` to each entry of a tensor. Vectors for values add a last axis."""
    layer = step_function(starts, ends, values, np.ravel(other), trace.dtype)
    y = lift_operator(trace, layer, [move_entries(x, lambda ids: ids[..., None])], [1])
    return y if np.ndim(other) else move_entries(y, lambda ids: ids[..., 0])


def equals(trace: TraceContext, x: View, number: float, flags: tuple[int, int] = (1, 0)) -> View:
    """Give the first of `flags` for each entry that is this number, and else the second."""
    return recode(trace, x, [just_below(number)], [number], *flags)
