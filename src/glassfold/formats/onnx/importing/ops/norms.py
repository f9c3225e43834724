"""Import rules for normalisation. Scales and shifts stay weights, so that they can be trained."""

import math
from collections.abc import Sequence

import numpy as np

from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.weighted import BatchNorm, ScaleShift
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing import operators
from glassfold.formats.onnx.importing.fusing import SCALE_SHIFT
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import (
    NodeCall,
    OptionalOperand,
    operator,
    require_constant,
)
from glassfold.formats.onnx.importing.ops.arithmetic import add, elementwise, multiply, reduce_axes
from glassfold.formats.onnx.importing.views import Operand, View, move_entries
from glassfold.layers.activations import activation
from glassfold.layers.transformer import standardisation


def _is_float32(kind: int) -> bool:
    return kind == 1


@operator("BatchNormalization", training_mode=operators.is_off, spatial=bool)
def _batch_norm(
    call: NodeCall, x: View, *given: Operand, epsilon: float = 1e-5, momentum: float = 0.9
) -> View:
    (scale, shift, mean, variance) = (require_constant(part, "statistics") for part in given)
    dtype = call.trace.dtype
    weights = as_weights(scale, dtype), as_weights(shift, dtype)
    running = Fixed(mean.astype(float)), Fixed(variance.astype(float))

    def normalise(wire: Wire) -> Wire:
        layer = BatchNorm(wire.type, dtype == DOUBLE, *weights, *running, 1 - momentum, epsilon)
        return layer(wire)

    last = move_entries(x, lambda ids: np.moveaxis(ids, 1, -1))
    y = lift_operator(call.trace, normalise, [last], [1], is_wide=True, tie=call.tie)
    return move_entries(y, lambda ids: np.moveaxis(ids, -1, 1))


def _spans_time(x: View, axes: Sequence[int]) -> bool:
    return x.is_sequence and bool(np.ptp(x.places()[1], axis=tuple(axes)).any())


@operator(SCALE_SHIFT)
def scale_shift(call: NodeCall, x: View, scale: Operand, shift: OptionalOperand = None) -> View:
    """Return `x × scale + shift`, making `scale` and `shift` trainable weights where possible."""
    given = [part for part in (scale, shift) if part is not None]
    shape = np.broadcast_shapes((1,) * x.ndim, *(part.shape for part in given))
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    fits = np.broadcast_shapes(shape, x.shape) == x.shape and axes and not _spans_time(x, axes)
    is_plain = not any(isinstance(part, View) for part in given)
    if not (fits and is_plain and np.ptp(x.places()[0], axis=tuple(axes)).max() == 0):
        y = multiply(call, scale, x)
        return y if shift is None else add(call, y, shift)
    dtype, ends = call.trace.dtype, range(-len(axes), 0)
    weights = [
        None if part is None else as_weights(np.broadcast_to(part, shape).ravel(), dtype)  # type: ignore[arg-type]
        for part in (scale, shift)
    ]

    def learnt(wire: Wire) -> Wire:
        return ScaleShift(wire.type, dtype == DOUBLE, *weights)(wire)

    last = move_entries(x, lambda ids: np.moveaxis(ids, axes, ends))
    rows = move_entries(last, lambda ids: ids.reshape(-1, math.prod(shape)))
    y = lift_operator(call.trace, learnt, [rows], [1], is_wide=True, tie=call.tie)
    return move_entries(y, lambda ids: np.moveaxis(ids.reshape(last.shape), ends, axes))


def _normalise(call: NodeCall, x: View, axes: range, epsilon: float, centres: bool) -> list[View]:
    """Normalise `x` over `axes`, and return the result, the mean and 1 / standard deviation."""
    mean = reduce_axes(call, "mean", x, axes) if centres else x
    x = elementwise(call, lambda x, mean: x - mean, x, mean) if centres else x
    variance = reduce_axes(call, "mean", elementwise(call, lambda x: x**2, x), axes)
    gain = elementwise(call, lambda v: 1 / activation("sqrt")(v + epsilon), variance)
    return [multiply(call, gain, x), mean, gain]


def _standardise(call: NodeCall, x: View, first: int, epsilon: float) -> list[View]:
    """Give `x` mean 0 and variance 1 over the axes from `first` on.

    Return a list of the result and, if the node's outputs need them, the mean and 1 / standard
    deviation.
    """
    axes = range(first, x.ndim)
    if any(call.wanted[1:]) or _spans_time(x, axes):
        return _normalise(call, x, axes, epsilon, centres=True)
    rows = move_entries(x, lambda ids: ids.reshape(*x.shape[:first], -1))
    y = lift_operator(call.trace, standardisation(epsilon), [rows], [1], is_wide=True)
    return [move_entries(y, lambda ids: ids.reshape(x.shape))]


@operator("LayerNormalization", stash_type=_is_float32)
def _layer_norm(
    call: NodeCall,
    x: View,
    scale: Operand,
    shift: OptionalOperand = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[View]:
    y, *moments = _standardise(call, x, range(x.ndim)[axis], epsilon)
    return [scale_shift(call, y, scale, shift), *moments]


@operator("RMSNormalization", stash_type=_is_float32)
def _rms_norm(
    call: NodeCall, x: View, scale: Operand, *, axis: int = -1, epsilon: float = 1e-5
) -> View:
    axes = range(range(x.ndim)[axis], x.ndim)
    return scale_shift(call, _normalise(call, x, axes, epsilon, centres=False)[0], scale)


def _scale_channels(call: NodeCall, y: View, scale: Operand, shift: Operand) -> View:
    scale, shift = (
        move_entries(a, lambda v: v.reshape(-1, *[1] * (y.ndim - 2))) for a in (scale, shift)
    )
    return scale_shift(call, y, scale, shift)


@operator("InstanceNormalization")
def _instance_norm(
    call: NodeCall, x: View, scale: Operand, shift: Operand, *, epsilon: float = 1e-5
) -> View:
    """Import InstanceNormalization, leaving out the scale 1 and shift 0 that PyTorch fills in."""
    (y,) = _standardise(call, x, 2, epsilon)[:1]
    is_filled_in = call.is_computed[1] and not isinstance(scale, View) and np.all(scale == 1)
    if is_filled_in and not isinstance(shift, View) and not shift.any():
        return y
    return _scale_channels(call, y, scale, shift)


@operator("GroupNormalization", stash_type=_is_float32)
def _group_norm(
    call: NodeCall,
    x: View,
    scale: Operand,
    shift: Operand,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> View:
    """Import a group norm. Before opset 21, it had weights for each group and not each channel."""
    groups = move_entries(x, lambda ids: ids.reshape(len(ids), num_groups, -1))
    y = _standardise(call, groups, 2, epsilon)[0]
    shape = groups.shape if call.trace.opset < 21 else x.shape
    y = _scale_channels(call, move_entries(y, lambda ids: ids.reshape(shape)), scale, shift)
    return move_entries(y, lambda ids: ids.reshape(x.shape))


@operator("LpNormalization", p=lambda p: p in (1, 2))
def lp_norm(call: NodeCall, x: View, *, axis: int = -1, p: int = 2) -> View:
    total = reduce_axes(
        call, "sum", elementwise(call, activation("abs" if p == 1 else "square"), x), [axis]
    )
    length = total if p == 1 else elementwise(call, activation("sqrt"), total)
    return elementwise(call, lambda x, length: x / (length + 1e-30), x, length)
