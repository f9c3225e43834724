"""Gather: a choice among entries, or the rows of a table that tokens or whole numbers pick."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from glassfold.core.composition import frozen
from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.routing import ItemAt
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.term import Term
from glassfold.core.types import Token
from glassfold.core.wiring import Wire, graph
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.operators import Call, fixed, operator
from glassfold.formats.onnx.importing.ops.products import dense
from glassfold.formats.onnx.importing.views import (
    MIXES_STEPS,
    Operand,
    Refusal,
    View,
    moved,
    reshaped,
)
from glassfold.layers.activations import activation
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats

_STEEPNESS = 1024  # of the ramps that round a number down


@operator("Gather", takes_tokens=True)
def _gather(at: Call, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if not isinstance(indices, View):
        return moved(x, lambda ids: np.take(ids, indices, axis))
    table = fixed(x, "table")
    if axis or table.ndim != 2 or table.dtype.kind != "f":
        raise Refusal("only tokens are looked up, and only in the rows of a matrix of numbers")
    return looked_up(at, table, indices)


@operator("GatherElements", takes_tokens=True)
def _gather_elements(at: Call, x: View, indices: Operand, *, axis: int = 0) -> View:
    places: list[Any] = list(np.indices(fixed(indices, "indices").shape, sparse=True))
    places[axis] = indices
    return moved(x, lambda ids: ids[tuple(places)])


@operator("GatherND", takes_tokens=True, batch_dims=lambda count: not count)
def _gather_nd(at: Call, x: View, indices: Operand) -> View:
    places = tuple(np.moveaxis(fixed(indices, "indices"), -1, 0))
    return moved(x, lambda ids: ids[places])


def looked_up(at: Call, table: Floats, x: View, is_learnt: bool = True) -> View:
    if x.cases is not None:
        ids = np.broadcast_to(x.ids[..., None], (*x.shape, table.shape[1]))
        off, on = (table[case.astype(int)] for case in x.cases)
        return View(x.wire, ids, x.steps, False, x.queries, (off, on))
    if not (x.is_token or x.is_whole):
        raise Refusal("only tokens are looked up, and only in the rows of a matrix of numbers")

    @functools.cache
    def rows(first: int, count: int) -> Term:
        own, dtype = table[first : first + count], at.world.dtype
        if x.is_token:
            layer: Term = Embedding(
                Token(count), dtype == DOUBLE, own.shape[1], as_weights(own, dtype)
            )
        else:
            layer = _one_hot(count) >> dense(own.T, None, dtype)
        return layer if is_learnt else frozen(layer)

    count = min(x.item.count, len(table)) if x.is_token else len(table)
    is_cut = x.is_sequence and len(np.unique(x.places()[1])) < x.steps
    if x.is_token:
        by_column = x.is_sequence and (x.shift is not None or count < x.item.count or is_cut)
        by_column &= not (at.world.is_time_free and is_cut and x.places()[1].min() == x.steps - 1)
    else:
        by_column = not x.is_sequence
    if by_column:
        return _by_column(at, x, rows, len(table))
    if x.shift is not None:
        raise Refusal(MIXES_STEPS)
    return lifted(at.world, rows(0, count), [x], [0], tie=at.tie)


def _one_hot(count: int) -> Term:
    """Of a number that is rounded down. One outside the table gives zeros."""

    def one_hot(x: Wire) -> Wire:
        has_reached = activation("ramp")((x - np.arange(count + 1.0)) * _STEEPNESS + 1)
        return has_reached[:-1] - has_reached[1:]

    return graph(one_hot)


def _by_column(at: Call, x: View, rows: Callable[[int, int], Term], size: int) -> View:
    """The codes of a table's columns. Each may have its own rows of the table, from a shift on."""
    example, step, entry = x.places()
    column, shift = step if x.is_sequence else entry, 0 * step if x.shift is None else x.shift
    kinds, kind = np.unique(
        np.stack([column, shift], -1).reshape(-1, 2), axis=0, return_inverse=True
    )
    if shift.min() < 0 or (at.world.is_time_free and len(np.unique(column)) == x.steps > 1):
        raise Refusal(MIXES_STEPS)
    parts: list[Any] = []
    for place, first in kinds.tolist():
        count = int(shift[shift > first].min(initial=size)) - first
        if x.is_token:
            count = min(count, x.item.count)
            code = ItemAt(x.wire.type, place, count)(x.wire)
        else:
            code = reshaped(x.wire, x.item.size)[place]
            at.world.codes.append((x.wire, place, count))
        parts.append(rows(first, count)(code))
    width = parts[0].shape[0]
    firsts = (example * len(parts) + kind.reshape(x.shape)) * width
    return View(
        concat(tuple(parts)) if len(parts) > 1 else parts[0], np.add.outer(firsts, range(width))
    )
