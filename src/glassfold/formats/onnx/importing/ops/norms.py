"""The norms. Their scales and shifts stay weights, so that they can be trained further."""

import math
from collections.abc import Sequence

import numpy as np

from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.weighted import BatchNorm, ScaleShift
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing import operators
from glassfold.formats.onnx.importing.fusing import SCALE_SHIFT
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.operators import Call, Given, fixed, operator
from glassfold.formats.onnx.importing.ops.arithmetic import add, elementwise, multiply, reduced
from glassfold.formats.onnx.importing.views import Operand, View, moved
from glassfold.layers.activations import activation
from glassfold.layers.transformer import standardisation


def _in_float32(kind: int) -> bool:
    return kind == 1


@operator("BatchNormalization", training_mode=operators.is_off, spatial=bool)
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
    y = lifted(at.world, normalise, [last], [1], is_wide=True, tie=at.tie)
    return moved(y, lambda ids: np.moveaxis(ids, -1, 1))


def _spans_time(x: View, axes: Sequence[int]) -> bool:
    return x.is_sequence and bool(np.ptp(x.places()[1], axis=tuple(axes)).any())


@operator(SCALE_SHIFT)
def scale_shift(at: Call, x: View, scale: Operand, shift: Given = None) -> View:
    given = [part for part in (scale, shift) if part is not None]
    shape = np.broadcast_shapes((1,) * x.ndim, *(part.shape for part in given))
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    fits = np.broadcast_shapes(shape, x.shape) == x.shape and axes and not _spans_time(x, axes)
    is_plain = not any(isinstance(part, View) for part in given)
    if not (fits and is_plain and np.ptp(x.places()[0], axis=tuple(axes)).max() == 0):
        y = multiply(at, scale, x)
        return y if shift is None else add(at, y, shift)
    dtype, ends = at.world.dtype, range(-len(axes), 0)
    weights = [
        None if part is None else as_weights(np.broadcast_to(part, shape).ravel(), dtype)  # type: ignore[arg-type]
        for part in (scale, shift)
    ]

    def learnt(wire: Wire) -> Wire:
        return ScaleShift(wire.type, dtype == DOUBLE, *weights)(wire)

    last = moved(x, lambda ids: np.moveaxis(ids, axes, ends))
    rows = moved(last, lambda ids: ids.reshape(-1, math.prod(shape)))
    y = lifted(at.world, learnt, [rows], [1], is_wide=True, tie=at.tie)
    return moved(y, lambda ids: np.moveaxis(ids.reshape(last.shape), ends, axes))


def _by_moments(at: Call, x: View, axes: range, epsilon: float, centres: bool) -> list[View]:
    """The result, the mean and the gain."""
    mean = reduced(at, "mean", x, axes) if centres else x
    x = elementwise(at, lambda x, mean: x - mean, x, mean) if centres else x
    variance = reduced(at, "mean", elementwise(at, lambda x: x**2, x), axes)
    gain = elementwise(at, lambda v: 1 / activation("sqrt")(v + epsilon), variance)
    return [multiply(at, gain, x), mean, gain]


def _standardised(at: Call, x: View, first: int, epsilon: float) -> list[View]:
    """Over the axes from the `first` on."""
    axes = range(first, x.ndim)
    if any(at.wanted[1:]) or _spans_time(x, axes):
        return _by_moments(at, x, axes, epsilon, centres=True)
    rows = moved(x, lambda ids: ids.reshape(*x.shape[:first], -1))
    y = lifted(at.world, standardisation(epsilon), [rows], [1], is_wide=True)
    return [moved(y, lambda ids: ids.reshape(x.shape))]


@operator("LayerNormalization", stash_type=_in_float32)
def _layer_norm(
    at: Call, x: View, scale: Operand, shift: Given = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[View]:
    y, *moments = _standardised(at, x, range(x.ndim)[axis], epsilon)
    return [scale_shift(at, y, scale, shift), *moments]


@operator("RMSNormalization", stash_type=_in_float32)
def _rms_norm(at: Call, x: View, scale: Operand, *, axis: int = -1, epsilon: float = 1e-5) -> View:
    axes = range(range(x.ndim)[axis], x.ndim)
    return scale_shift(at, _by_moments(at, x, axes, epsilon, centres=False)[0], scale)


def _by_channel(at: Call, y: View, scale: Operand, shift: Operand) -> View:
    scale, shift = (moved(a, lambda v: v.reshape(-1, *[1] * (y.ndim - 2))) for a in (scale, shift))
    return scale_shift(at, y, scale, shift)


@operator("InstanceNormalization")
def _instance_norm(
    at: Call, x: View, scale: Operand, shift: Operand, *, epsilon: float = 1e-5
) -> View:
    """PyTorch fills in ones and zeros where a norm has no weights, as within its group norm."""
    (y,) = _standardised(at, x, 2, epsilon)[:1]
    is_filled_in = at.is_computed[1] and not isinstance(scale, View) and np.all(scale == 1)
    if is_filled_in and not isinstance(shift, View) and not shift.any():
        return y
    return _by_channel(at, y, scale, shift)


@operator("GroupNormalization", stash_type=_in_float32)
def _group_norm(
    at: Call, x: View, scale: Operand, shift: Operand, *, num_groups: int, epsilon: float = 1e-5
) -> View:
    """Before opset 21, the weights were those of a group and not of a channel."""
    groups = moved(x, lambda ids: ids.reshape(len(ids), num_groups, -1))
    y = _standardised(at, groups, 2, epsilon)[0]
    shape = groups.shape if at.world.opset < 21 else x.shape
    y = _by_channel(at, moved(y, lambda ids: ids.reshape(shape)), scale, shift)
    return moved(y, lambda ids: ids.reshape(x.shape))


@operator("LpNormalization", p=lambda p: p in (1, 2))
def _lp_norm(at: Call, x: View, *, axis: int = -1, p: int = 2) -> View:
    total = reduced(
        at, "sum", elementwise(at, activation("abs" if p == 1 else "square"), x), [axis]
    )
    length = total if p == 1 else elementwise(at, activation("sqrt"), total)
    return elementwise(at, lambda x, length: x / (length + 1e-30), x, length)
