"""The operators that become dense layers and batch norms."""

from typing import Any

import numpy as np

from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.weighted import BatchNorm, Dense
from glassfold.core.types import Array
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing import operators
from glassfold.formats.onnx.importing.arithmetic_ops import add, multiply, reduced
from glassfold.formats.onnx.importing.operators import Call, Given, fixed, operator
from glassfold.formats.onnx.importing.views import Operand, View, lifted, moved
from glassfold.ndarrays import Floats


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
