"""The operators that only move numbers about."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from glassfold.core.primitives.routing import Concat
from glassfold.core.wiring import Wire, record
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.masks import mask_of
from glassfold.formats.onnx.importing.operators import Call, Given, Wholes, fixed, operator, wholes
from glassfold.formats.onnx.importing.views import (
    DISPUTED,
    MISFIT,
    Operand,
    Part,
    Refusal,
    View,
    as_wire,
    moved,
)

_ENDLESS = 2**31 - 1


@operator("Identity", takes_tokens=True)
def _identity(at: Call, x: View) -> View:
    return x


@operator("Dropout")
def _dropout(
    at: Call, x: View, _: Given = None, training: Given = None, *, ratio: float = 0, seed: int = 0
) -> View:
    if training is not None and fixed(training, "mode").any():
        raise Refusal("it is in training mode. Export the model in evaluation mode")
    return x


@operator("Cast", takes_tokens=True)
def _cast(at: Call, x: View, *, to: int, saturate: int = 1) -> View:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if x.is_token and dtype == np.bool_ and x.shift is None:
        return mask_of(at.world, x, np.arange(x.item.count) > 0, bool)
    if dtype in (np.int32, np.int64):
        return (
            x
            if x.is_token
            else replace(x, is_whole=True, is_rounded=not x.is_whole or x.is_rounded)
        )
    if x.is_token or x.is_rounded or x.shift is not None or dtype not in at.world.floats:
        raise Refusal(f"it converts to {dtype}")
    return replace(x, is_whole=False)


@operator("CastLike", takes_tokens=True)
def _cast_like(at: Call, x: View, like: np.ndarray, *, saturate: int = 1) -> View:
    return _cast(at, x, to=helper.np_dtype_to_tensor_dtype(like.dtype))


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
    if axes is not None and not axes and 1 in x.shape:
        raise Refusal(f"an empty list of axes {DISPUTED}")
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


@operator("Tile", takes_tokens=True)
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
        is_free = at.world.is_time_free and isinstance(x, View)
        is_free = is_free and bool(np.diff(x.places()[1], axis=axis).any())
        if is_free and any(size < abs(bound) < _ENDLESS for bound in (starts[i], ends[i])):
            raise Refusal("it cuts a sequence of free length at a fixed place")
        keys[axis] = slice(max(starts[i], -size), ends[i], step)
    return moved(x, lambda ids: ids[tuple(keys)])


@operator("Split", takes_tokens=True)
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
    if num_outputs not in (0, len(at.wanted)) or (sizes and sum(sizes) != x.shape[axis]):
        raise Refusal(f"{MISFIT}: its parts do not add up to the whole")
    sizes = sizes or [math.ceil(x.shape[axis] / len(at.wanted))] * len(at.wanted)
    places = np.split(np.arange(x.shape[axis]), np.cumsum(sizes[:-1], dtype=int))
    return [moved(x, lambda ids, own=own: np.take(ids, own, axis)) for own in places]


@operator("SplitToSequence", takes_tokens=True)
def _split_to_sequence(
    at: Call, x: View, given: Given = None, *, axis: int = 0, keepdims: int = 1
) -> tuple[View, ...]:
    length, sizes = x.shape[axis], 1 if given is None else fixed(given, "sizes")
    cuts = np.cumsum(sizes)[:-1] if np.ndim(sizes) else range(int(sizes), length, int(sizes))
    places = np.split(np.arange(length), cuts)
    picks = places if keepdims or given is not None else range(length)
    return tuple(moved(x, lambda a, own=own: np.take(a, own, axis)) for own in picks)


@operator("SequenceAt", takes_tokens=True)
def _sequence_at(at: Call, parts: tuple[View, ...], position: Operand) -> View:
    return parts[wholes(position, "position")[0]]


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
