"""Import rules for Gather, which picks entries, or looks tokens or whole numbers up in a table."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from glassfold.core.composition import frozen
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.routing import ItemAt
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.term import Term
from glassfold.core.types import Token
from glassfold.core.wiring import Wire, graph
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import NodeCall, operator, require_constant
from glassfold.formats.onnx.importing.ops.indexing import compose
from glassfold.formats.onnx.importing.ops.products import dense
from glassfold.formats.onnx.importing.views import (
    MIXES_STEPS,
    Operand,
    UnsupportedGraph,
    View,
    move_entries,
    reshape_wire,
)
from glassfold.layers.activations import activation
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats

_STEEPNESS = 1024  # of the ramps that round a number down


@operator("Gather", takes_tokens=True)
def _gather(call: NodeCall, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if not isinstance(indices, View):
        return move_entries(x, lambda ids: np.take(ids, indices, axis))
    is_lookup = not isinstance(x, View) and not axis and x.ndim == 2 and x.dtype.kind == "f"
    is_exact = indices.is_computed or call.trace.exact_indices  # it may count from the end
    if not indices.is_token and (is_exact or not is_lookup):
        return compose(call, "Gather", x, indices, axis=axis)
    table = require_constant(x, "table")
    if axis or table.ndim != 2 or table.dtype.kind != "f":
        raise UnsupportedGraph(
            "only tokens are looked up, and only in the rows of a matrix of numbers"
        )
    return look_up_rows(call, table, indices)


@operator("GatherElements", takes_tokens=True)
def _gather_elements(call: NodeCall, x: View, indices: Operand, *, axis: int = 0) -> View:
    if isinstance(indices, View):
        return compose(call, "GatherElements", x, indices, axis=axis)
    places: list[Any] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return move_entries(x, lambda ids: ids[tuple(places)])


@operator("GatherND", takes_tokens=True, batch_dims=lambda count: not count)
def _gather_nd(call: NodeCall, x: View, indices: Operand) -> View:
    places = tuple(np.moveaxis(require_constant(indices, "indices"), -1, 0))
    return move_entries(x, lambda ids: ids[places])


def look_up_rows(call: NodeCall, table: Floats, x: View, is_learnt: bool = True) -> View:
    """Look up each token or whole number in a table, which is trainable if `is_learnt`."""
    if x.cases is not None:
        ids = np.broadcast_to(x.ids[..., None], (*x.shape, table.shape[1]))
        off, on = (table[case.astype(int)] for case in x.cases)
        return View(x.wire, ids, x.steps, False, x.queries, (off, on))
    if not (x.is_token or x.is_whole):
        raise UnsupportedGraph(
            "only tokens are looked up, and only in the rows of a matrix of numbers"
        )

    @functools.cache
    def rows(first: int, count: int) -> Term:
        part, dtype = table[first : first + count], call.trace.dtype
        if x.is_token:
            layer: Term = Embedding(
                Token(count), dtype == DOUBLE, part.shape[1], call.trace.weights(part)
            )
        else:
            layer = _one_hot(count) >> dense(part.T, None, dtype)
        return layer if is_learnt else frozen(layer)

    count = min(x.item.count, len(table)) if x.is_token else len(table)
    is_cut = x.is_sequence and len(np.unique(x.places()[1])) < x.steps
    if x.is_token:
        by_column = x.is_sequence and (x.shift is not None or count < x.item.count or is_cut)
        by_column &= not (call.trace.is_time_free and is_cut and x.places()[1].min() == x.steps - 1)
    else:
        by_column = not x.is_sequence
    if by_column:
        return _look_up_by_column(call, x, rows, len(table))
    if x.shift is not None:
        raise UnsupportedGraph(MIXES_STEPS)
    return lift_operator(call.trace, rows(0, count), [x], [0], tie=call.tie)


def _one_hot(count: int) -> Term:
    """Return a layer that floors a number and one-hot encodes it. Out of range, it gives 0s."""

    def one_hot(x: Wire) -> Wire:
        has_reached = activation("ramp")((x - np.arange(count + 1.0)) * _STEEPNESS + 1)
        return has_reached[:-1] - has_reached[1:]

    return graph(one_hot)


def _look_up_by_column(
    call: NodeCall, x: View, rows: Callable[[int, int], Term], size: int
) -> View:
    """Look up each column's category code in that column's own part of a shared embedding table."""
    example, step, entry = x.places()
    column, shift = step if x.is_sequence else entry, 0 * step if x.shift is None else x.shift
    kinds, kind = np.unique(
        np.stack([column, shift], -1).reshape(-1, 2), axis=0, return_inverse=True
    )
    if shift.min() < 0 or (call.trace.is_time_free and len(np.unique(column)) == x.steps > 1):
        raise UnsupportedGraph(MIXES_STEPS)
    parts: list[Any] = []
    for place, first in kinds.tolist():
        count = int(shift[shift > first].min(initial=size)) - first
        if x.is_token:
            count = min(count, x.item.count)
            code = ItemAt(x.wire.type, place, count)(x.wire)
        else:
            code = reshape_wire(x.wire, x.item.size)[place]
            call.trace.codes.append((x.wire, place, count))
        parts.append(rows(first, count)(code))
    width = parts[0].shape[0]
    firsts = (example * len(parts) + kind.reshape(x.shape)) * width
    return View(
        concat(tuple(parts)) if len(parts) > 1 else parts[0], np.add.outer(firsts, range(width))
    )
