"""The rules that export each primitive layer as ONNX nodes.

In all of them, `rows` is the name of a tensor that holds the batch size.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from onnx import numpy_helper

from glassfold.core.primitives import routing
from glassfold.core.primitives.affine import (
    Add,
    Dropout,
    Impute,
    Mask,
    OneHot,
    Rescale,
    Sum,
    Tokens,
    Zeros,
)
from glassfold.core.primitives.families import Primitive, rule_for
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.matrices import MatMul, Transpose
from glassfold.core.primitives.nonlinear import Max, Pointwise, Product, Softmax
from glassfold.core.primitives.weighted import BatchNorm, Conv, Dense, Embedding, ScaleShift
from glassfold.core.primitives.windows import Patches, Sliding, Windows
from glassfold.core.term import Network
from glassfold.core.types import Array, Token, expect_array, expect_seq, map_atoms
from glassfold.core.values import Padded, TreeValue, Value
from glassfold.formats.onnx.exporting.builder import OnnxBuilder
from glassfold.formats.onnx.exporting.forests import export_forest
from glassfold.formats.onnx.exporting.tensors import FLOAT, WHOLE, OnnxTensor

_LOWEST = float(np.finfo(np.float32).min)

POINTWISE: dict[str, Callable[[OnnxBuilder, OnnxTensor], str]] = {
    "relu": lambda g, x: g.Relu(x),
    "leaky_relu": lambda g, x: g.LeakyRelu(x, alpha=0.01),
    "elu": lambda g, x: g.Elu(x),
    "gelu": lambda g, x: g.Mul(g.Mul(x, 0.5), g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "softplus": lambda g, x: g.Softplus(x),
    "sigmoid": lambda g, x: g.Sigmoid(x),
    "tanh": lambda g, x: g.Tanh(x),
    "erf": lambda g, x: g.Erf(x),
    "ramp": lambda g, x: g.Clip(x, 0.0, 1.0),
    "abs": lambda g, x: g.Abs(x),
    "square": lambda g, x: g.Mul(x, x),
    "sqrt": lambda g, x: g.Sqrt(x),
    "reciprocal": lambda g, x: g.Reciprocal(x),
    "exp": lambda g, x: g.Exp(x),
    "log": lambda g, x: g.Log(x),
    "sin": lambda g, x: g.Sin(x),
    "cos": lambda g, x: g.Cos(x),
    "sign": lambda g, x: g.Sign(x),
    "floor": lambda g, x: g.Floor(x),
    "ceil": lambda g, x: g.Ceil(x),
    "round": lambda g, x: g.Round(x),
    "trunc": lambda g, x: g.Mul(g.Sign(x), g.Floor(g.Abs(x))),
}


def _zeros(g: OnnxBuilder, node: Zeros, x: Value, rows: str) -> Value:
    def zeros(atom: Array | Token) -> OnnxTensor:
        tail, dtype = ((), np.int64) if isinstance(atom, Token) else (atom.shape, g.floats(0).dtype)
        shape = g.Concat(rows, list(tail), axis=0) if tail else rows
        name = g.ConstantOfShape(shape, value=numpy_helper.from_array(np.zeros(1, dtype)))
        return OnnxTensor(name, tail, WHOLE if isinstance(atom, Token) else FLOAT)

    return map_atoms(zeros, node.cod)


def _tokens(g: OnnxBuilder, node: Tokens, x: Value, rows: str) -> Value:
    tiled = g.Expand(node.sentence.array[None], g.Concat(rows, [1], axis=0))
    return Padded(OnnxTensor(tiled, ("time",), WHOLE))


def _rescale(g: OnnxBuilder, node: Rescale, x: Value, rows: str) -> str:
    scale, shift = g.floats(node.scale.array), g.floats(node.shift.array)
    scaled = x.name if np.all(scale == 1) else g.Mul(x, scale)
    return g.Add(scaled, shift) if shift.any() else scaled


def _dense(g: OnnxBuilder, node: Dense, x: Value, rows: str) -> str:
    return g.Gemm(x, *(g.floats(part) for part in node.effective() if part is not None), transB=1)


def _channels_first(
    g: OnnxBuilder, kind: str, x: OnnxTensor, sliding: Sliding, *inputs: object, **more: object
) -> str:
    """Add an ONNX convolution or pooling node, transposing to channels-first and back."""
    rank, (before, after) = len(sliding.size), zip(*sliding.padding, strict=True)
    window = {"kernel_shape": sliding.size, "strides": sliding.stride, "pads": before + after}
    first = g.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)])
    return g.Transpose(
        getattr(g, kind)(first, *inputs, **window, **more), perm=[0, *range(2, rank + 2), 1]
    )


def _conv(g: OnnxBuilder, node: Conv, x: Value, rows: str) -> str:
    weights = [
        np.moveaxis(g.floats(node.kernel), -1, 1),
        *map(g.floats, jax.tree.leaves(node.bias)),
    ]
    return _channels_first(g, "Conv", x, node.sliding, *weights, group=node.groups)


def export_pooling(g: OnnxBuilder, layers: tuple[Network, ...], x: OnnxTensor) -> OnnxTensor | None:
    """Export a pooling layer as MaxPool or AveragePool. Return None for any other layer."""
    match layers:
        case (Patches(sliding=sliding), Max(axis=axis)) if sliding.repeat_edge:
            kind, more = "MaxPool", {}
        case (Patches(sliding=sliding), Sum(axis=axis, mean=True)) if not sliding.repeat_edge:
            kind, more = "AveragePool", {"count_include_pad": 1}
        case _:
            return None
    if not axis == len(sliding.size) <= 3:
        return None
    return OnnxTensor(
        _channels_first(g, kind, x, sliding, **more), expect_array(layers[1].cod).shape
    )


def _patches(g: OnnxBuilder, node: Patches, x: Value, rows: str) -> str:
    *places, channels = expect_array(node.dom).shape
    numbered = np.arange(1, math.prod(places) + 1, dtype=np.int32).reshape(1, *places, 1)
    padded = g.Pad(g.Reshape(x, [0, -1, channels]), [0, 1, 0, 0, 0, 0])  # place 0 is the padding
    return g.Gather(
        padded, np.asarray(node.sliding.windows(jax.numpy.asarray(numbered)))[0, ..., 0], axis=1
    )


def _windows(g: OnnxBuilder, node: Windows, x: Value, rows: str) -> Value:
    (size,), (stride,), (padding,) = node.sliding.size, node.sliding.stride, node.sliding.padding

    def count(length: str) -> str:
        return g.Div(g.Max(g.Add(length, sum(padding) - size + stride), 0), stride)

    starts = g.Unsqueeze(g.Mul(g.count_up_to(g.Max(count(g.capacity(x)), 1)), stride), [1])
    padded = g.Pad(x.values, [padding[0], padding[1] + size], "", [1])
    gathered = g.Gather(padded, g.Add(starts, np.arange(size)[None]), axis=1)
    values = OnnxTensor(gathered, ("time", *expect_array(expect_seq(node.cod).item).shape))
    if x.lengths is None and sum(padding) >= size - 1:
        return Padded(values)
    lengths = _lengths(g, x, rows)
    counts = OnnxTensor(g.Where(g.Greater(lengths, 0), count(lengths), 0), (), WHOLE)
    return Padded(g.select(g.live(Padded(values, counts)), values), counts)


def _lengths(g: OnnxBuilder, x: Padded | TreeValue, rows: str) -> str:
    return g.Expand(g.capacity(x), rows) if x.lengths is None else str(x.lengths.name)


def _batch_norm(g: OnnxBuilder, node: BatchNorm, x: Value, rows: str) -> str:
    gain = np.asarray(node.scale) / np.sqrt(node.variance.array + node.epsilon)
    return g.Add(g.Mul(g.Sub(x, g.floats(node.mean.array)), g.floats(gain)), g.floats(node.shift))


def _sum(g: OnnxBuilder, node: Sum, x: Value, rows: str) -> str:
    if node.axis is not None or x.lengths is None:
        values, axis = (x.values, 1) if node.axis is None else (x, node.axis + 1)
        return (g.ReduceMean if node.mean else g.ReduceSum)(values, [axis], keepdims=0)
    total = g.ReduceSum(x.values, [1], keepdims=0)
    counts = g.Reshape(
        g.as_float(g.Max(x.lengths, 1)), [-1] + [1] * len(expect_array(node.cod).shape)
    )
    return g.Div(total, counts) if node.mean else total


def _max(g: OnnxBuilder, node: Max, x: Value, rows: str) -> Value:
    if node.axis is not None:
        return g.ReduceMax(x, [node.axis + 1], keepdims=0)
    greatest = g.ReduceMax(g.select(g.live(x), x.values, _LOWEST), [1], keepdims=0)
    has_any = x.lengths and replace(x.lengths, name=g.Greater(x.lengths, 0))
    return g.select(has_any, OnnxTensor(greatest, expect_array(node.cod).shape))


def _softmax(g: OnnxBuilder, node: Softmax, x: Value, rows: str) -> Value:
    normalise = g.LogSoftmax if node.log else g.Softmax
    if node.axis is not None:
        return normalise(x, axis=node.axis + 1)
    live = g.live(x)
    values = replace(x.values, name=normalise(g.select(live, x.values, _LOWEST), axis=1))
    return Padded(g.select(live, values), x.lengths)


def _take(g: OnnxBuilder, node: routing.Take, x: Value, rows: str) -> str:
    positions = node.positions.array
    if np.all(np.diff(positions) == 1):
        return g.Slice(x, positions[:1], positions[-1:] + 1, [node.axis + 1])
    return g.Gather(x, positions, axis=node.axis + 1)


def _broadcast(g: OnnxBuilder, node: routing.Broadcast, x: Value, rows: str) -> str:
    ones = [1] * (len(node.shape) - len(x.tail))
    return g.Expand(g.Reshape(x, [-1, *ones, *x.tail]), [1, *node.shape])


def _as_array(g: OnnxBuilder, node: routing.AsArray, x: Value, rows: str) -> Value:
    if x.lengths is None:  # the runtime refuses any other length
        return g.Reshape(x.values, g.Concat(rows, list(expect_array(node.cod).shape), axis=0))
    cut = g.Slice(g.Pad(x.values, [0, node.length], "", [1]), [0], [node.length], [1])
    fits = replace(x.lengths, name=g.Equal(x.lengths, node.length))
    return g.select(fits, OnnxTensor(cut, expect_array(node.cod).shape), math.nan)


def _zip(g: OnnxBuilder, node: routing.Zip, x: Value, rows: str) -> Value:
    capacity = g.Min(*map(g.capacity, x))
    values = jax.tree.map(
        lambda t: replace(t, name=g.Slice(t, [0], capacity, [1])), tuple(part.values for part in x)
    )
    if all(part.lengths is None for part in x):
        return Padded(values)
    lengths = OnnxTensor(g.Min(*(_lengths(g, part, rows) for part in x)), (), WHOLE)
    return Padded(g.select(g.live(Padded(values, lengths)), values), lengths)


def _root(g: OnnxBuilder, node: routing.Root, x: Value, rows: str) -> Value:
    last = g.Unsqueeze(g.Max(g.Sub(_lengths(g, x, rows), 1), 0), [1])
    return jax.tree.map(
        lambda t: OnnxTensor(g.GatherND(t, last, batch_dims=1), t.tail[1:], t.dtype), x.values
    )


def _scale_shift(g: OnnxBuilder, node: ScaleShift, x: Value, rows: str) -> str:
    scaled = x.name if node.scale is None else g.Mul(x, g.floats(node.scale))
    return scaled if node.shift is None else g.Add(scaled, g.floats(node.shift))


def _step(g: OnnxBuilder, node: routing.ItemAt, x: Value, rows: str) -> Value:
    def at(t: OnnxTensor) -> OnnxTensor:
        padded = g.Pad(t, [0, node.position + 1], "", [1])
        return OnnxTensor(g.Gather(padded, node.position, axis=1), t.tail[1:], t.dtype)

    return jax.tree.map(at, x.values)


def _positions(g: OnnxBuilder, node: routing.Positions, x: Value, rows: str) -> Value:
    places = g.Expand(g.count_up_to(g.capacity(x)), g.Concat(rows, g.capacity(x), axis=0))
    return Padded(g.select(g.live(x), OnnxTensor(places, ("time",), WHOLE)), x.lengths)


def _for_each_step(
    g: OnnxBuilder, x: Padded, lengths: OnnxTensor | None, rows: str
) -> OnnxTensor | None:
    """Add nodes that repeat each example's entry of `lengths` at every step of the sequence `x`.

    The result gives the lengths of the inner sequences in a sequence of sequences.
    """
    if lengths is None:
        return None
    spread = g.Expand(g.Unsqueeze(lengths, [1]), g.Concat(rows, g.capacity(x), axis=0))
    return g.select(g.live(x), OnnxTensor(spread, ("time",), WHOLE))


def _transpose(g: OnnxBuilder, node: Transpose, x: Value, rows: str) -> Value:
    if node.order is not None:
        return g.Transpose(x, perm=[0, *(axis + 1 for axis in node.order)])

    def swap_first_axes(t: OnnxTensor) -> OnnxTensor:
        return replace(t, name=g.Transpose(t, perm=[0, 2, 1, *range(3, len(t.tail) + 1)]))

    inner, lengths = x.values, None
    values = jax.tree.map(swap_first_axes, inner.values)
    if inner.lengths is not None or x.lengths is not None:
        shape, counts = g.Concat(rows, g.capacity(x), axis=0), _lengths(g, x, rows)
        widest = OnnxTensor(g.Expand(g.capacity(Padded(values)), shape), ("time",), WHOLE)
        widths = g.select(g.live(x), inner.lengths or widest, widest)
        shortest = g.ReduceMin(widths, [1], keepdims=0)
        lengths = OnnxTensor(g.Where(g.Greater(counts, 0), shortest, 0), (), WHOLE)
    columns = Padded(values, lengths)
    values = g.select(g.live(columns), values)
    return Padded(Padded(values, _for_each_step(g, columns, x.lengths, rows)), lengths)


def _matmul(g: OnnxBuilder, node: MatMul, x: Value, rows: str) -> Value:
    a, b = x
    if not isinstance(a, Padded):
        return g.MatMul(a, b)
    *side, _ = b.values.tail[1:]
    count = len(side)

    def moved(t: OnnxTensor | str, source: list[int], destination: list[int]) -> str:
        order = np.moveaxis(np.empty(range(count + 3)), source, destination).shape
        return g.Transpose(t, perm=order)

    if isinstance(a.values, Padded):
        shorter = g.Min(g.Shape(a.values.values, start=2, end=3), g.capacity(b))
        weights = moved(g.Slice(a.values.values, [0], shorter, [2]), [1, 2], [-2, -1])
        mixed = g.MatMul(weights, moved(g.Slice(b.values, [0], shorter, [1]), [1], [-2]))
        return Padded(replace(b.values, name=moved(mixed, [-2], [1])), a.lengths)
    scores = g.MatMul(moved(a.values, [1], [-2]), moved(b.values, [1], [-1]))
    each = OnnxTensor(moved(scores, [-2, -1], [1, 2]), ("time", "time", *side))
    return Padded(Padded(each, _for_each_step(g, a, b.lengths, rows)), a.lengths)


# A rule for a node that gives an Array may give only the tensor's name.
RULES: dict[type, Callable[[OnnxBuilder, Any, Value, str], Value]] = {
    Zeros: _zeros,
    Tokens: _tokens,
    Rescale: _rescale,
    Add: lambda g, node, x, rows: functools.reduce(g.Add, x),
    Sum: _sum,
    OneHot: lambda g, node, x, rows: g.as_float(
        g.Equal(g.Unsqueeze(x, [1]), np.arange(node.dom.count))
    ),
    Mask: lambda g, node, x, rows: g.Gather(g.floats(node.table), x),
    Impute: lambda g, node, x, rows: g.Where(g.IsNaN(x), g.floats(node.fill.array), x),
    ScaleShift: _scale_shift,
    MatMul: _matmul,
    Transpose: _transpose,
    routing.ItemAt: _step,
    routing.Positions: _positions,
    Dropout: lambda g, node, x, rows: x,
    routing.Concat: lambda g, node, x, rows: g.Concat(*x, axis=node.axis + 1),
    routing.Take: _take,
    routing.Reshape: lambda g, node, x, rows: g.Reshape(x, [-1, *node.shape]),
    routing.Broadcast: _broadcast,
    routing.AsSeq: lambda g, node, x, rows: Padded(x),
    routing.AsArray: _as_array,
    routing.Zip: _zip,
    routing.Root: _root,
    Patches: _patches,
    Windows: _windows,
    Dense: _dense,
    Conv: _conv,
    Embedding: lambda g, node, x, rows: g.Gather(g.floats(node.table), x),
    BatchNorm: _batch_norm,
    Forest: export_forest,
    Pointwise: lambda g, node, x, rows: POINTWISE[node.function](g, x),
    Product: lambda g, node, x, rows: g.Mul(*x),
    Max: _max,
    Softmax: _softmax,
}


def export_primitive(g: OnnxBuilder, node: Primitive, x: Value, rows: str) -> Value:
    y = rule_for(RULES, node, ())(g, node, x, rows)
    return (
        OnnxTensor(y, node.cod.shape) if isinstance(y, str) and isinstance(node.cod, Array) else y
    )
