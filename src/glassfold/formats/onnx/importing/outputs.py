"""Turns an ONNX graph's batched outputs into the network's outputs for one example."""

import numpy as np

from glassfold.core.primitives.affine import Zeros
from glassfold.core.types import Array, Seq
from glassfold.core.wiring import Wire, graph, record
from glassfold.formats.onnx.importing.arranging import is_in_order
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import NodeCall
from glassfold.formats.onnx.importing.ops.arithmetic import as_numbers
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    TraceContext,
    UnsupportedGraph,
    View,
    as_array,
    as_sequence,
    map_steps,
    move_entries,
    select_end_step,
)
from glassfold.layers.schemes import map_
from glassfold.layers.transformer import transpose


def output_of(trace: TraceContext, y: object, batch_axis: int | None) -> Wire:
    """Convert a batched ONNX output to the traced value (wire) that holds it for one example."""
    if not isinstance(y, View):
        raise UnsupportedGraph("an output does not depend on the input's values")
    is_plain = y.is_token and y.shift is None
    x = y if is_plain else as_numbers(NodeCall(trace, [], None), y)  # type: ignore[arg-type]
    x = _move_batch_first(trace, select_end_step(x), batch_axis)
    if x.queries:
        queries = np.moveaxis(x.places()[0] % x.queries, 1, -1)
        if x.ndim < 3 or not x.is_time(2) or not np.all(queries == np.arange(x.queries)):
            raise UnsupportedGraph(MIXES_STEPS)
        return _to_wire(trace, x, 3)
    if trace.is_time_free and x.ndim == 3 and x.is_time(2):
        steps = _to_wire(trace, move_entries(x, lambda ids: ids.swapaxes(1, 2)), 2)
        return transpose(map_steps(as_sequence, [steps], [True]))
    return _to_wire(trace, x, 2 if x.ndim > 1 and x.is_time(1) else 1)


def nan_unless_length(length: int, sequence: Wire, y: Wire) -> Wire:
    """Return `y` where the sequence has this length, and NaN otherwise."""

    def plus(y: Wire, zero: Wire) -> Wire:
        return map_(graph(plus))(y, zero) if isinstance(y.type, Seq) else y + zero

    zeros = map_(graph(lambda _: record(Zeros((), Array()), ((),))))(sequence)
    return plus(y, as_array(zeros, length)[0])


def _to_wire(trace: TraceContext, y: View, outer: int) -> Wire:
    """Return a traced value (wire) with the entries of `y` in the order of its axes.

    The first `outer` axes, such as batch and time, are mapped over.
    """
    layout = (trace.examples, *[y.steps] * y.is_sequence, *getattr(y.item, "shape", [None]))
    if not y.queries and outer == 1 + y.is_sequence and y.shape == layout and is_in_order(y.ids):
        return y.wire
    return lift_operator(trace, lambda wire: wire, [y], [y.ndim - outer]).wire


def _move_batch_first(trace: TraceContext, y: View, batch_axis: int | None) -> View:
    if batch_axis is None:
        return move_entries(y, lambda ids: ids[None])
    owners, count = y.places()[0] // (y.queries or 1), trace.examples

    def is_batch(axis: int) -> bool:
        each = np.moveaxis(owners, axis, 0).reshape(count, -1)
        return bool(np.all(each == np.arange(count)[:, None]))

    tried = sorted(range(y.ndim), key=lambda axis: axis != batch_axis)
    axes = [axis for axis in tried if y.shape[axis] == count and is_batch(axis)]
    if not axes and count > 1:
        raise UnsupportedGraph(f"in an output, {MIXES_EXAMPLES}")
    return move_entries(y, lambda ids: np.moveaxis(ids, axes[0], 0) if axes else ids[None])
