"""The operators that become dense layers, convolutions, pools and batch norms."""

import math
from typing import Any

import numpy as np

from glassfold.core.combinators import Map, Named, chain
from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.affine import Rescale, Sum
from glassfold.core.primitives.nonlinear import Max
from glassfold.core.primitives.routing import Reshape
from glassfold.core.primitives.weighted import BatchNorm, Conv, Dense
from glassfold.core.primitives.windows import Patches, Sliding, Windows
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing import operators
from glassfold.formats.onnx.importing.arithmetic_ops import add, multiply, reduced
from glassfold.formats.onnx.importing.operators import Call, Given, Wholes, fixed, operator
from glassfold.formats.onnx.importing.views import Operand, Refusal, View, lifted, moved
from glassfold.ndarrays import Floats

_PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def dense(weight: Floats, bias: Floats | None, dtype: Float) -> Dense:
    start = None if bias is None else as_weights(bias, dtype)
    return Dense(
        Array(weight.shape[1]), dtype == DOUBLE, len(weight), as_weights(weight, dtype), start
    )


@operator("MatMul")
def matmul(at: Call, a: Operand, b: Operand, bias: Any = None) -> View:
    """`bias` is that of an Add which follows, so that it becomes the layer's own."""
    if b.ndim == 1:
        y = moved(matmul(at, a, moved(b, lambda v: v[:, None])), lambda ids: ids[..., 0])
    elif a.ndim == 1 and (isinstance(b, View) or b.ndim > 2):
        y = moved(matmul(at, moved(a, lambda v: v[None]), b), lambda ids: ids[..., 0, :])
    elif isinstance(a, View) and not isinstance(b, View) and b.ndim == 2:
        is_own = isinstance(bias, np.ndarray) and bias.ndim <= a.ndim
        is_own = is_own and bias.size in (1, *bias.shape[-1:]) and bias.size in (1, b.shape[1])
        # The weights follow the order in which the wire holds the inputs, which saves a copy.
        order = np.argsort(a.ids.reshape(-1, len(b))[0], kind="stable")
        start = np.broadcast_to(bias.ravel(), b.shape[1]) if is_own else None
        layer = dense(b[order].T, start, at.world.dtype)
        y = lifted(at.world, layer, [moved(a, lambda ids: ids[..., order])], [1])
        bias = None if is_own else bias
    elif not isinstance(a, View) and a.ndim == 2 and isinstance(b, View):
        y = _flipped(matmul(at, _flipped(b), a.T))
    else:
        rows, columns = moved(a, lambda v: v[..., None]), moved(b, lambda v: v[..., None, :, :])
        y = reduced(at, "sum", multiply(at, rows, columns), [-2], keepdims=False)
    return y if bias is None else add(at, y, bias)


def _flipped(x: Operand) -> Operand:
    return moved(x, lambda values: values.swapaxes(-1, -2))


@operator("Gemm", broadcast=bool)
def _gemm(
    at: Call,
    a: Operand,
    b: Operand,
    c: Given = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> View:
    def scaled(x: Any, factor: float) -> Any:
        if factor == 1 or x is None:
            return x
        return multiply(at, x, np.asarray(factor)) if isinstance(x, View) else x * factor

    a, b = _flipped(a) if transA else a, scaled(_flipped(b) if transB else b, alpha)
    if not isinstance(a, View) and not isinstance(b, View):
        return add(at, a @ b, scaled(c, beta))
    return matmul(at, a, b, scaled(c, beta))


def _sliding(x: View, size: Wholes, strides: Wholes, pads: Wholes, auto_pad: str) -> Sliding:
    rank, strides = len(size), strides or [1] * len(size)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        for axis, (length, span, stride) in enumerate(zip(x.shape[2:], size, strides, strict=True)):
            total = max(0, (math.ceil(length / stride) - 1) * stride + span - length)
            less, more = total // 2, total - total // 2
            padding[axis] = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return Sliding(tuple(size), tuple(strides), tuple(padding))


def _channels_last(at: Call, layer: Network, x: View, steps: int | None = None) -> View:
    last = moved(x, lambda ids: np.moveaxis(ids, 1, -1))
    y = lifted(at.world, layer, [last], [x.ndim - 1], new_steps=steps)
    return moved(y, lambda ids: np.moveaxis(ids, -1, 1))


@operator("Conv", dilations=operators.are_ones, auto_pad=lambda how: how in _PADDINGS)
def _conv(
    at: Call,
    x: View,
    weights: Operand,
    bias: Given = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Wholes | None = None,
    pads: Wholes = (),
    strides: Wholes = (),
) -> View:
    kernel, dtype = np.moveaxis(fixed(weights, "weights"), 1, -1), at.world.dtype
    sliding = _sliding(x, kernel.shape[1:-1], strides, pads, auto_pad)
    start = None if bias is None else as_weights(fixed(bias, "bias"), dtype)

    def layer(places: Wholes, sliding: Sliding) -> Conv:
        dom = Array(*places, x.shape[1])
        return Conv(
            dom, dtype == DOUBLE, len(kernel), sliding, group, as_weights(kernel, dtype), start
        )

    is_unsteady = auto_pad.startswith("SAME") and sliding.stride != (1,)  # pads follow the length
    if x.ndim != 3 or not x.is_time(2) or is_unsteady:
        return _channels_last(at, layer(x.shape[2:], sliding), x)
    slide = Windows(Seq(Array(x.shape[1])), sliding)
    once = layer(sliding.size, Sliding(sliding.size, (1,), ((0, 0),)))
    over_time = chain(slide, Map(chain(once, Reshape(once.cod, (len(kernel),))), slide.cod))
    return _channels_last(at, Named("conv", over_time), x, sliding.count(0, x.steps))


def _pool(at: Call, x: View, sliding: Sliding, ceil_mode: int, counts_padding: bool | None) -> View:
    """`counts_padding` is None for a maximum."""
    places, padding, counts = x.shape[2:], [], np.ones(())
    for length, span, stride, (before, after) in zip(
        places, sliding.size, sliding.stride, sliding.padding, strict=True
    ):
        if max(before, after) >= span:
            raise Refusal("its padding is as wide as its window")
        room = length + before + after - span
        starts = np.arange(0, room + (stride if ceil_mode else 1), stride) - before
        starts = starts[starts < length]
        padding.append((before, max(0, int(starts[-1]) + span - length)))
        low, high = (-before, length + after) if counts_padding else (0, length)
        counts = np.multiply.outer(
            counts, np.minimum(starts + span, high) - np.maximum(starts, low)
        )
    patches = Patches(
        Array(*places, x.shape[1]),
        Sliding(sliding.size, sliding.stride, tuple(padding), counts_padding is None),
    )
    if counts_padding is None:
        return _channels_last(
            at, Named("max_pool", chain(patches, Max(patches.cod, len(places)))), x
        )
    mean, factors = Sum(patches.cod, len(places), True), math.prod(sliding.size) / counts[..., None]
    edges = [Rescale(mean.cod, Fixed(factors), Fixed(0.0))] if np.any(factors != 1) else []
    return _channels_last(at, Named("avg_pool", chain(patches, mean, *edges)), x)


@operator(
    "MaxPool",
    dilations=operators.are_ones,
    storage_order=operators.is_off,
    auto_pad=lambda how: how in _PADDINGS,
)
def _max_pool(
    at: Call,
    x: View,
    *,
    kernel_shape: Wholes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    pads: Wholes = (),
    strides: Wholes = (),
) -> View:
    sliding = _sliding(x, kernel_shape, strides, pads, auto_pad)
    return _pool(at, x, sliding, ceil_mode and auto_pad == "NOTSET", None)


@operator("AveragePool", dilations=operators.are_ones, auto_pad=lambda how: how in _PADDINGS)
def _average_pool(
    at: Call,
    x: View,
    *,
    kernel_shape: Wholes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Wholes = (),
    strides: Wholes = (),
) -> View:
    sliding = _sliding(x, kernel_shape, strides, pads, auto_pad)
    return _pool(at, x, sliding, ceil_mode and auto_pad == "NOTSET", bool(count_include_pad))


@operator("BatchNormalization", training_mode=operators.is_off, spatial=bool, is_test=bool)
def _batch_norm(
    at: Call, x: View, *given: Operand, epsilon: float = 1e-5, momentum: float = 0.9
) -> View:
    (scale, shift, mean, variance) = (fixed(part, "statistics") for part in given)
    dtype = at.world.dtype
    weights = as_weights(scale, dtype), as_weights(shift, dtype)
    running = Fixed(mean.astype(float)), Fixed(variance.astype(float))

    def normalise(wire: Wire) -> Wire:
        layer = BatchNorm(wire.type, dtype == DOUBLE, *weights, *running, 1 - momentum, epsilon)
        return layer(wire)

    last = moved(x, lambda ids: np.moveaxis(ids, 1, -1))
    y = lifted(at.world, normalise, [last], [1], is_wide=True)
    return moved(y, lambda ids: np.moveaxis(ids, -1, 1))
