"""Gradients for an attack where the true ones vanish: at step functions, and in a softmax that
saturates. They only guide the search, so no proof rests on them.

A step is given the slope of a smooth curve through it, as in the straight-through estimator
(Bengio et al., 2013) and BPDA (Athalye et al., 2018). Probabilities are compared by their logs.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import GatherOp, SoftmaxOp
from glassfold.ndarrays import Floats

Slopes = Callable[[list[Floats]], dict[int, Floats]]  # from every node's value, the steps' slopes


def in_logs(graph: FlatGraph, coefficients: Floats, constants: Floats) -> FlatGraph | None:
    """Return the graph with the logs of its outputs, if those are probabilities and each margin
    only compares two of them. Then the logs give each margin the same sign."""
    last = len(graph.nodes) - 1
    while isinstance(node := graph.nodes[last], GatherOp) and len(node.sources) == 1:
        last = node.sources[0]
    if not isinstance(node, SoftmaxOp) or node.is_log:
        return None
    compares = (np.count_nonzero(coefficients, -1) == 2) & (coefficients.sum(-1) == 0)
    if not np.all(compares & (abs(constants) < graph.rounding.tiny) | (constants == -np.inf)):
        return None
    nodes = *graph.nodes[:last], replace(node, is_log=True), *graph.nodes[last + 1 :]
    return replace(graph, nodes=nodes)


def step_slopes(graph: FlatGraph, pair: Floats, sharpness: Floats) -> Slopes:
    """Return the slopes that stand in for those of a graph's steps. A sign's curve is about as
    wide as its operands move between a `pair` of inputs, divided by each row's `sharpness`."""
    values, widths = graph.values(pair), {}
    for i, node in graph.steps.items():
        moves = np.nan_to_num(np.diff(values[node.sources[0]], axis=0), posinf=0, neginf=0)
        widths[i] = (np.sqrt(np.square(moves[moves != 0]).mean()) if moves.any() else 1) / sharpness

    def slopes(values: list[Floats]) -> dict[int, Floats]:
        found = {}
        for i, node in graph.steps.items():
            x = values[node.sources[0]]
            if node.function.shifts:
                found[i] = np.ones((), x.dtype)
            else:  # the small constant leads the way to a jump that is far off
                found[i] = (1.001 - np.square(np.tanh(x / widths[i]))) / widths[i]
        return found

    return slopes
