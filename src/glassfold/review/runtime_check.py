"""Checks a verdict on an ONNX file against onnxruntime, at a few points of the property.

The solver knows only our reading of the file. This is what stops a verdict if that is wrong.
"""

from collections.abc import Callable

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats.vnnlib import Property
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.clock import Clock

_BOXES = 4  # the most that are tried, of a union
_CLOSE = 1e-4  # a difference of this share of an output is taken for rounding
_FAR = 1e-2  # and one of this share, or of 1, never is


def check_verdict(
    graph: FlatGraph,
    prop: Property,
    in_runtime: Callable[[Floats], Floats | None],
    is_proved: bool,
    counterexample: Floats | None,
) -> None:
    """Run onnxruntime at a few inputs of the property, as a check on the verifier.

    Raise an error if its outputs differ from glassfold's, or are unsafe though the property was
    proved.
    """
    random = np.random.default_rng(0)
    for unsafe in prop.boxes[:: -(-len(prop.boxes) // _BOXES)]:
        low, high = unsafe.witnesses
        corner = random.random(len(low)) < 0.5
        shares = np.stack([random.random(len(low)), corner, ~corner])
        points = [*np.clip(low + shares * (high - low), low, high)]
        points += [] if counterexample is None else [counterexample]
        ys = [y for y in map(in_runtime, points) if y is not None]
        if len(ys) < len(points):
            return
        _check_alike(graph, np.array(points, graph.dtype), np.array(ys, float), prop)
        if is_proved and any(map(unsafe.holds_at, ys)):
            raise _refusal("the output is unsafe, though glassfold proved that it cannot be")


def _check_alike(graph: FlatGraph, points: Floats, theirs: Floats, prop: Property) -> None:
    ours = graph.evaluate(points)
    if ours.shape != theirs.shape:
        raise _refusal(f"it gives {theirs.shape[1]:,} outputs, and in glassfold {graph.outputs:,}")
    is_defined = np.isfinite(ours)  # elsewhere nothing is proved or refuted
    ours, theirs = np.where(is_defined, ours, 0), np.where(is_defined, theirs, 0)
    sizes, gaps = np.abs(ours).max(0), np.abs(ours - theirs)
    if np.all(gaps <= _CLOSE * sizes):
        return
    boxes = _boxes(graph, Box(points, points))
    bounds = boxes[-1]
    # Constants that were folded carry some rounding of their own, which the bounds do not count.
    rounding = np.fmin(8 * (bounds.upper - bounds.lower), _FAR * np.maximum(sizes, 1))
    for i in graph.steps:  # at a jump, a rounding may change an output by any amount
        rounding[(boxes[i].lower != boxes[i].upper).any(1)] = np.inf
    is_far = ~(gaps <= _CLOSE * sizes + rounding)
    for point, output in np.argwhere(is_far[:, : prop.variables.counts[1]])[:1]:
        name = prop.variables.names()[graph.inputs + output]
        raise _refusal(
            f"{name} is {theirs[point, output]:.6g}, and in glassfold {ours[point, output]:.6g}"
        )


def interval_bounds(graph: FlatGraph, boxes: Box) -> Box:
    """Bound the network's outputs over each box of inputs, by interval bound propagation."""
    return _boxes(graph, boxes)[-1]


def _boxes(graph: FlatGraph, boxes: Box) -> list[Box]:
    relaxed = RelaxedGraph(graph, {}, Clock(np.inf))
    with np.errstate(all="ignore"):
        list(relaxed.propagate(boxes.mapped(np.float64)))
    return relaxed.boxes


def _refusal(difference: str) -> GlassfoldError:
    return GlassfoldError(
        "There is no verdict, since onnxruntime and glassfold read this network differently. For "
        f"one input within the property's bounds, in onnxruntime {difference}."
    )
