"""Import rules for ArgMax, ArgMin and ScatterND, and for indices that depend on the input."""

from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.formats.onnx import choosing, constants, moves
from glassfold.formats.onnx.importing.operators import OPERATORS, NodeCall, operator
from glassfold.formats.onnx.importing.ops.arithmetic import as_numbers
from glassfold.formats.onnx.importing.ops.moving import concat
from glassfold.formats.onnx.importing.views import (
    MIXES_STEPS,
    Operand,
    UnsupportedGraph,
    View,
    move_entries,
)


def compose(call: NodeCall, kind: str, *xs: Operand, **attributes: Any) -> View:
    """Import an operator by its composition in `choosing`."""
    inner, dtype = replace(call, tie=None), np.dtype(call.trace.dtype)

    def apply(kind: str, *xs: Operand, **attributes: Any) -> Operand:
        if any(isinstance(x, View) for x in xs):
            return OPERATORS[kind](inner, list(xs), attributes)[0]
        return np.asarray((moves.MOVES | constants.RULES)[kind](*xs), dtype)

    numbers = [as_numbers(call, x) if isinstance(x, View) else x.astype(dtype) for x in xs]
    numbers = [replace(x, is_whole=False) if isinstance(x, View) else x for x in numbers]
    try:
        y = choosing.RULES[kind](choosing.Algebra(apply, _move, dtype), *numbers, **attributes)
    except GlassfoldError as error:
        raise UnsupportedGraph(str(error).rstrip(".")) from None
    data = xs[0]
    is_whole = data.is_whole if isinstance(data, View) else data.dtype.kind == "i"
    return replace(y, is_whole=is_whole or kind.startswith("Arg"), is_computed=True)


def _move(x: Operand, function: Any) -> Operand:
    return move_entries(x, function) if isinstance(x, View) else np.asarray(function(x))


def _register_place(kind: str) -> None:
    def rule(
        call: NodeCall, x: View, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> View:
        if call.trace.is_time_free and x.is_time(axis):
            raise UnsupportedGraph(MIXES_STEPS)
        return compose(
            call, kind, x, axis=axis, keepdims=keepdims, select_last_index=select_last_index
        )

    operator(kind)(rule)


_register_place("ArgMax")
_register_place("ArgMin")


@operator("ScatterND", reduction=lambda how: how in choosing.REDUCTIONS)
def _scatter(
    call: NodeCall, x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none"
) -> View:
    if isinstance(indices, View) or reduction != "none":
        return compose(call, "ScatterND", x, indices, updates, reduction=reduction)
    # It only moves entries, once each example's updates lie beside its data.
    count = call.trace.examples
    rows = [_move(each, lambda a: a.reshape(count, -1)) for each in (x, updates)]

    def scattered(ids: np.ndarray) -> np.ndarray:
        old, new = np.split(ids, [rows[0].shape[1]], 1)
        return moves.scatter(old.reshape(x.shape), indices, new.reshape(updates.shape))

    return move_entries(concat(call, *rows, axis=1), scattered)
