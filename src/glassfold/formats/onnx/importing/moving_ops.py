"""The operators that only move numbers about."""

import math
from typing import Any

import numpy as np
from onnx import helper

from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.routing import Concat
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.types import Token
from glassfold.core.wiring import Wire, record
from glassfold.formats.onnx.importing.operators import Call, Given, Wholes, fixed, operator, wholes
from glassfold.formats.onnx.importing.views import (
    Operand,
    Part,
    Refusal,
    View,
    as_wire,
    lifted,
    moved,
)

_ENDLESS = 2**31 - 1


@operator("Identity", takes_tokens=True)
def _identity(at: Call, x: View) -> View:
    return x


@operator("Dropout", is_test=bool)
def _dropout(
    at: Call, x: View, _: Given = None, training: Given = None, *, ratio: float = 0, seed: int = 0
) -> View:
    if training is not None and fixed(training, "mode").any():
        raise Refusal("it is in training mode. Export the model in evaluation mode")
    return x


@operator("Cast", takes_tokens=True)
def _cast(at: Call, x: View, *, to: int, saturate: int = 1) -> View:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype not in ((np.int32, np.int64) if isinstance(x.item, Token) else (at.world.dtype,)):
        raise Refusal(f"it converts to {dtype}")
    return x


@operator("Transpose", takes_tokens=True)
def _transpose(at: Call, x: View, *, perm: Wholes | None = None) -> View:
    return moved(x, lambda ids: ids.transpose(perm))


@operator("Reshape", takes_tokens=True)
def _reshape(at: Call, x: View, shape: Operand, *, allowzero: int = 0) -> View:
    sizes = [n if n or allowzero else x.shape[i] for i, n in enumerate(wholes(shape, "shape"))]
    return moved(x, lambda ids: ids.reshape(sizes))


@operator("Flatten", takes_tokens=True)
def _flatten(at: Call, x: View, *, axis: int = 1) -> View:
    return moved(x, lambda ids: ids.reshape(math.prod(x.shape[:axis]), -1))


@operator("Squeeze", takes_tokens=True)
def _squeeze(at: Call, x: View, given: Given = None, *, axes: Wholes | None = None) -> View:
    axes = axes if given is None else wholes(given, "axes")
    return moved(x, lambda ids: ids.squeeze(None if axes is None else tuple(axes)))


@operator("Unsqueeze", takes_tokens=True)
def _unsqueeze(at: Call, x: View, given: Given = None, *, axes: Wholes = ()) -> View:
    return moved(
        x, lambda ids: np.expand_dims(ids, axes if given is None else wholes(given, "axes"))
    )


@operator("Expand", takes_tokens=True)
def _expand(at: Call, x: View, shape: Operand) -> View:
    sizes = np.broadcast_shapes(x.shape, tuple(wholes(shape, "shape")))
    return moved(x, lambda ids: np.broadcast_to(ids, sizes))


@operator("Tile")
def _tile(at: Call, x: View, repeats: Operand) -> View:
    counts = wholes(repeats, "repeats")
    return moved(x, lambda ids: np.tile(ids, counts))


@operator("Slice", takes_tokens=True)
def _slice(
    at: Call, x: View, *given: Operand, starts: Any = None, ends: Any = None, axes: Any = None
) -> View:
    lists = [None if part is None else wholes(part, "bounds") for part in given]
    starts, ends, axes, steps = (*(lists or [starts, ends, axes]), None, None)[:4]
    keys = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        size, step = x.shape[axis], steps[i] if steps else 1
        is_free = at.world.is_time_free and np.diff(x.places()[1], axis=axis).any()
        if is_free and any(size < abs(bound) < _ENDLESS for bound in (starts[i], ends[i])):
            raise Refusal("it cuts a sequence of free length at a fixed place")
        keys[axis] = slice(max(starts[i], -size), ends[i], step)
    return moved(x, lambda ids: ids[tuple(keys)])


@operator("Split")
def _split(
    at: Call,
    x: View,
    given: Given = None,
    *,
    axis: int = 0,
    split: Wholes = (),
    num_outputs: int = 0,
) -> list[View]:
    sizes = split if given is None else wholes(given, "sizes")
    sizes = sizes or [math.ceil(x.shape[axis] / len(at.wanted))] * len(at.wanted)
    parts = np.split(x.ids, np.cumsum(sizes[:-1], dtype=int), axis)
    return [moved(x, lambda _, part=part: part) for part in parts]


@operator("Gather", takes_tokens=True)
def _gather(at: Call, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if not isinstance(indices, View):
        return moved(x, lambda ids: np.take(ids, indices, axis))
    table, token = fixed(x, "table"), indices.item
    if not isinstance(token, Token) or axis or table.ndim != 2 or table.dtype.kind != "f":
        raise Refusal("only tokens are looked up, and only in the rows of a matrix of numbers")
    dtype = at.world.dtype
    embed = Embedding(
        token, dtype == DOUBLE, table.shape[1], as_weights(table[: token.count], dtype)
    )
    return lifted(at.world, embed, [indices], [0])


@operator("Concat")
def concat(at: Call, *xs: Operand, axis: int) -> View:
    def join(*parts: Part) -> Wire:
        wires = tuple(map(as_wire, parts))
        return record(Concat(tuple(w.type for w in wires), len(wires[0].shape) - 1), (wires,))

    last = [moved(x, lambda a: np.moveaxis(a, axis, -1)) for x in xs if x.shape[axis]]
    joined = (
        last[0] if len(last) == 1 else lifted(at.world, join, last, [1] * len(last), is_wide=True)
    )
    return moved(joined, lambda ids: np.moveaxis(ids, -1, axis))


@operator("Pad", mode=lambda mode: mode in ("constant", "edge", "reflect", "wrap"))
def _pad(
    at: Call, x: View, *given: Operand, mode: Any = "constant", pads: Any = None, value: float = 0
) -> View:
    amounts, fill, axes = (*given, None, None, None)[:3]
    pads = pads if amounts is None else wholes(amounts, "pads")
    value = value if fill is None else fixed(fill, "value").item()
    if min(pads) < 0:
        raise Refusal("it has negative pads")
    for i, axis in enumerate(range(x.ndim) if axes is None else wholes(axes, "axes")):
        sides = pads[i], pads[i + len(pads) // 2]
        if mode == "constant":
            before, after = (
                np.full(np.take(x.ids, [0] * n, axis).shape, value, at.world.dtype) for n in sides
            )
            x = concat(at, before, x, after, axis=axis)
        else:
            places = np.pad(np.arange(x.shape[axis]), sides, mode)
            x = moved(x, lambda ids, places=places, axis=axis: np.take(ids, places, axis))
    return x
