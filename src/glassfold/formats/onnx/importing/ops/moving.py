"""Import rules for the operators that only move numbers, such as Reshape, Slice and Concat."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from glassfold.core.primitives.routing import Concat
from glassfold.core.wiring import Wire, record
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.masks import mask_of
from glassfold.formats.onnx.importing.operators import (
    Integers,
    NodeCall,
    OptionalOperand,
    operator,
    require_constant,
    require_integers,
)
from glassfold.formats.onnx.importing.ops.arithmetic import as_numbers
from glassfold.formats.onnx.importing.piecewise import equals
from glassfold.formats.onnx.importing.views import (
    DISPUTED,
    MISFIT,
    Operand,
    Part,
    UnsupportedGraph,
    View,
    as_wire,
    move_entries,
)

_ENDLESS = 2**31 - 1


@operator("Identity", takes_tokens=True)
def _identity(call: NodeCall, x: View) -> View:
    return x


@operator("Dropout")
def _dropout(
    call: NodeCall,
    x: View,
    _: OptionalOperand = None,
    training: OptionalOperand = None,
    *,
    ratio: float = 0,
    seed: int = 0,
) -> View:
    if training is not None and require_constant(training, "mode").any():
        raise UnsupportedGraph("it is in training mode. Export the model in evaluation mode")
    return x


@operator("Cast", takes_tokens=True)
def _cast(call: NodeCall, x: View, *, to: int, saturate: int = 1) -> View:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if x.is_token and dtype == np.bool_ and x.shift is None:
        return mask_of(call.trace, x, np.arange(x.item.count) > 0, bool)
    if dtype == np.bool_ and not x.is_token:
        return equals(call.trace, as_numbers(call, x), 0, (0, 1))
    if dtype in (np.int32, np.int64):
        return (
            x
            if x.is_token
            else replace(x, is_whole=True, is_rounded=not x.is_whole or x.is_rounded)
        )
    if x.is_token or dtype not in call.trace.floats:
        raise UnsupportedGraph(f"it converts to {dtype}")
    return replace(as_numbers(call, x), is_whole=False)


@operator("CastLike", takes_tokens=True)
def _cast_like(call: NodeCall, x: View, like: np.ndarray, *, saturate: int = 1) -> View:
    return _cast(call, x, to=helper.np_dtype_to_tensor_dtype(like.dtype))


@operator("Transpose", takes_tokens=True)
def _transpose(call: NodeCall, x: View, *, perm: Integers | None = None) -> View:
    return move_entries(x, lambda ids: ids.transpose(perm))


@operator("Reshape", takes_tokens=True)
def _reshape(call: NodeCall, x: View, shape: Operand, *, allowzero: int = 0) -> View:
    sizes = [
        n if n or allowzero else x.shape[i] for i, n in enumerate(require_integers(shape, "shape"))
    ]
    return move_entries(x, lambda ids: ids.reshape(sizes))


@operator("Flatten", takes_tokens=True)
def _flatten(call: NodeCall, x: View, *, axis: int = 1) -> View:
    return move_entries(x, lambda ids: ids.reshape(math.prod(x.shape[:axis]), -1))


@operator("Squeeze", takes_tokens=True)
def _squeeze(
    call: NodeCall, x: View, given: OptionalOperand = None, *, axes: Integers | None = None
) -> View:
    axes = axes if given is None else require_integers(given, "axes")
    if axes is not None and not axes and 1 in x.shape:
        raise UnsupportedGraph(f"an empty list of axes {DISPUTED}")
    return move_entries(x, lambda ids: ids.squeeze(None if axes is None else tuple(axes)))


@operator("Unsqueeze", takes_tokens=True)
def _unsqueeze(
    call: NodeCall, x: View, given: OptionalOperand = None, *, axes: Integers = ()
) -> View:
    return move_entries(
        x,
        lambda ids: np.expand_dims(ids, axes if given is None else require_integers(given, "axes")),
    )


@operator("Expand", takes_tokens=True)
def _expand(call: NodeCall, x: View, shape: Operand) -> View:
    sizes = np.broadcast_shapes(x.shape, tuple(require_integers(shape, "shape")))
    return move_entries(x, lambda ids: np.broadcast_to(ids, sizes))


@operator("Tile", takes_tokens=True)
def _tile(call: NodeCall, x: View, repeats: Operand) -> View:
    counts = require_integers(repeats, "repeats")
    return move_entries(x, lambda ids: np.tile(ids, counts))


@operator("Slice", takes_tokens=True)
def _slice(
    call: NodeCall, x: View, *given: Operand, starts: Any = None, ends: Any = None, axes: Any = None
) -> View:
    lists = [None if part is None else require_integers(part, "bounds") for part in given]
    starts, ends, axes, steps = (*(lists or [starts, ends, axes]), None, None)[:4]
    keys = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        size, step = x.shape[axis], steps[i] if steps else 1
        is_free = call.trace.is_time_free and isinstance(x, View)
        is_free = is_free and bool(np.diff(x.places()[1], axis=axis).any())
        if is_free and any(size < abs(bound) < _ENDLESS for bound in (starts[i], ends[i])):
            raise UnsupportedGraph("it cuts a sequence of free length at a fixed place")
        keys[axis] = slice(max(starts[i], -size), ends[i], step)
    return move_entries(x, lambda ids: ids[tuple(keys)])


@operator("Split", takes_tokens=True)
def _split(
    call: NodeCall,
    x: View,
    given: OptionalOperand = None,
    *,
    axis: int = 0,
    split: Integers = (),
    num_outputs: int = 0,
) -> list[View]:
    sizes = split if given is None else require_integers(given, "sizes")
    if num_outputs not in (0, len(call.wanted)) or (sizes and sum(sizes) != x.shape[axis]):
        raise UnsupportedGraph(f"{MISFIT}: its parts do not add up to the whole")
    sizes = sizes or [math.ceil(x.shape[axis] / len(call.wanted))] * len(call.wanted)
    places = np.split(np.arange(x.shape[axis]), np.cumsum(sizes[:-1], dtype=int))
    return [move_entries(x, lambda ids, part=part: np.take(ids, part, axis)) for part in places]


@operator("SplitToSequence", takes_tokens=True)
def _split_to_sequence(
    call: NodeCall, x: View, given: OptionalOperand = None, *, axis: int = 0, keepdims: int = 1
) -> tuple[View, ...]:
    length, sizes = x.shape[axis], 1 if given is None else require_constant(given, "sizes")
    cuts = np.cumsum(sizes)[:-1] if np.ndim(sizes) else range(int(sizes), length, int(sizes))
    places = np.split(np.arange(length), cuts)
    picks = places if keepdims or given is not None else range(length)
    return tuple(move_entries(x, lambda a, part=part: np.take(a, part, axis)) for part in picks)


@operator("SequenceAt", takes_tokens=True)
def _sequence_at(call: NodeCall, parts: tuple[View, ...], position: Operand) -> View:
    return parts[require_integers(position, "position")[0]]


@operator("Concat")
def concat(call: NodeCall, *xs: Operand, axis: int) -> View:
    def join(*parts: Part) -> Wire:
        wires = tuple(map(as_wire, parts))
        return record(Concat(tuple(w.type for w in wires), len(wires[0].shape) - 1), (wires,))

    last = [move_entries(x, lambda a: np.moveaxis(a, axis, -1)) for x in xs if x.shape[axis]]
    joined = (
        last[0]
        if len(last) == 1
        else lift_operator(call.trace, join, last, [1] * len(last), is_wide=True)
    )
    return move_entries(joined, lambda ids: np.moveaxis(ids, -1, axis))


@operator("Pad", mode=lambda mode: mode in ("constant", "edge", "reflect", "wrap"))
def _pad(
    call: NodeCall,
    x: View,
    *given: Operand,
    mode: Any = "constant",
    pads: Any = None,
    value: float = 0,
) -> View:
    amounts, fill, axes = (*given, None, None, None)[:3]
    pads = pads if amounts is None else require_integers(amounts, "pads")
    value = value if fill is None else require_constant(fill, "value").item()
    if min(pads) < 0:
        raise UnsupportedGraph("it has negative pads")
    for i, axis in enumerate(range(x.ndim) if axes is None else require_integers(axes, "axes")):
        sides = pads[i], pads[i + len(pads) // 2]
        if mode == "constant":
            before, after = (
                np.full(np.take(x.ids, [0] * n, axis).shape, value, call.trace.dtype) for n in sides
            )
            x = concat(call, before, x, after, axis=axis)
        else:
            places = np.pad(np.arange(x.shape[axis]), sides, mode)
            x = move_entries(x, lambda ids, places=places, axis=axis: np.take(ids, places, axis))
    return x
