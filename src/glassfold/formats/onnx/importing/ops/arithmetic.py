"""Import rules for the operators that work entry by entry, or reduce along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.precision import SINGLE
from glassfold.core.primitives.routing import Concat
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, record
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.masks import clip_to_finite, expand_masks
from glassfold.formats.onnx.importing.operators import (
    NodeCall,
    OptionalOperand,
    operator,
    require_constant,
    require_integers,
)
from glassfold.formats.onnx.importing.views import (
    ONLY_LOOKED_UP,
    Operand,
    Part,
    UnsupportedGraph,
    View,
    as_wire,
    move_entries,
    reshape_wire,
)
from glassfold.layers.activations import activation, relu, softmax, tanh
from glassfold.layers.shapes import reduce
from glassfold.layers.transformer import MASKED_SCORE
from glassfold.ndarrays import Floats


def elementwise(call: NodeCall, function: Callable[..., Any], *xs: Operand) -> View:
    """Apply an element-wise function to traced tensors and constants, with broadcasting."""
    flat, join = expand_masks(xs)

    def compute(*parts: Part) -> Wire:
        return function(*join(*(x if isinstance(x, Wire) else _compact(x) for x in parts)))

    return lift_operator(call.trace, compute, flat, [0] * len(flat), is_wide=True)


def as_numbers(call: NodeCall, x: View) -> View:
    """Compute a mask, or whole numbers whose rounding and shift were put off for a lookup."""
    if x.is_token:
        raise UnsupportedGraph(ONLY_LOOKED_UP)
    y = replace(x, shift=None, is_rounded=False)
    if x.cases is not None:
        y = elementwise(call, lambda x: x, y)
    if x.is_rounded:
        y = elementwise(call, activation("trunc"), y)
    if x.shift is not None:
        y = elementwise(call, lambda x, shift: x + shift, y, x.shift)
    return replace(y, is_whole=x.is_whole)


def _compact(constant: Floats) -> Floats:
    """Shrink to size 1 each axis along which a constant only repeats."""
    for axis in range(constant.ndim):
        if np.all(constant == (first := constant.take([0], axis))):
            constant = first
    return constant


def add(call: NodeCall, a: Operand, b: Operand) -> View:
    x, constant = (a, b) if isinstance(a, View) else (b, a)
    if isinstance(x, View) and not isinstance(constant, View):
        if constant.dtype.kind == "i" and (x.is_token or x.is_whole):
            ids, shift = np.broadcast_arrays(
                x.ids, constant if x.shift is None else constant + x.shift
            )
            return replace(x, ids=ids, shift=shift)
        is_mask = constant.min() < MASKED_SCORE and constant.max() == 0
        a, b = x, clip_to_finite(constant) if is_mask else constant
    if any(isinstance(x, View) and x.is_token for x in (a, b)):
        raise UnsupportedGraph(ONLY_LOOKED_UP)
    return elementwise(call, lambda a, b: a + b, a, b)


def multiply(call: NodeCall, a: Operand, b: Operand) -> View:
    """Multiply two tensors element-wise.

    If one is a gate (such as a sigmoid's output), it becomes the left factor, which is where the
    attribution methods expect it.
    """
    return elementwise(
        call, lambda a, b: a * b, *((b, a) if getattr(b, "is_gate", False) else (a, b))
    )


def _maximum(a: Any, b: Any) -> Wire:
    a, b = (a, b) if isinstance(a, Wire) else (b, a)
    if not isinstance(a, Wire):
        return np.maximum(a, b)
    if not isinstance(b, Wire):
        b = b if b.dtype.kind == "f" else b.astype(float)
        lowest = np.finfo(b.dtype).min  # which is how a file says that there is no limit
        if not np.any(b) or np.all(b <= lowest):
            return a if np.any(b) else relu(a)
        if np.any(b < lowest / 8):  # bounds take a number this large for an overflow
            return 8 * _maximum(a / 8, np.maximum(b, lowest) / 8)
        b = as_wire(np.broadcast_to(b, a.shape))
    pair = tuple(reshape_wire(side, *a.shape, 1) for side in (a, b))
    return reduce("max")(record(Concat((Array(*a.shape, 1),) * 2, len(a.shape)), (pair,)))


def _minimum(a: Part, b: Part) -> Wire:
    return -_maximum(-a, -b)


def _register_variadic(name: str, join: Callable[[Wire, Wire], Wire]) -> None:
    operator(name)(
        lambda call, *xs: elementwise(call, lambda *parts: functools.reduce(join, parts), *xs)
    )


operator("Add", takes_tokens=True)(add)
operator("Mul")(multiply)
operator("Sub")(lambda call, a, b: elementwise(call, lambda a, b: a - b, a, b))
operator("Neg")(lambda call, x: elementwise(call, lambda x: -x, x))
operator("Mean")(lambda call, *xs: elementwise(call, lambda *parts: sum(parts) / len(parts), *xs))
_register_variadic("Sum", lambda a, b: a + b)
_register_variadic("Max", _maximum)
_register_variadic("Min", _minimum)


@operator("Div")
def _div(call: NodeCall, a: Operand, b: Operand) -> View:
    if any(x.is_whole if isinstance(x, View) else x.dtype.kind == "i" for x in (a, b)):
        raise UnsupportedGraph("dividing whole numbers is not supported")
    return elementwise(call, lambda a, b: a / b, a, b)


def _register_pointwise(name: str) -> None:
    def rule(call: NodeCall, x: View) -> View:
        return replace(elementwise(call, activation(name.lower()), x), is_gate=name == "Sigmoid")

    operator(name)(rule)


for _name in ("Abs", "Erf", "Exp", "Log", "Reciprocal", "Sqrt", "Sin", "Cos"):
    _register_pointwise(_name)
for _name in ("Relu", "Sigmoid", "Softplus", "Tanh", "Sign", "Floor", "Ceil", "Round"):
    _register_pointwise(_name)


@operator("Pow")
def _pow(call: NodeCall, x: View, given: Operand) -> View:
    exponents = np.unique(require_constant(given, "exponent")).astype(float)
    if len(exponents) > 1 or abs(exponents[0]) not in (0.5, *range(1, 17)):
        raise UnsupportedGraph("its exponent must be one number: ±½, or a whole one up to ±16")
    size = abs(exponents[0])

    def power(x: Wire, _: Floats) -> Wire:
        raised = activation("sqrt")(x) if size == 0.5 else x ** int(size)
        return raised if exponents[0] > 0 else 1 / raised

    return elementwise(call, power, x, given)


@operator("Clip")
def _clip(
    call: NodeCall,
    x: Operand,
    low: OptionalOperand = None,
    high: OptionalOperand = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Operand:
    for limit, join in [
        (low if min is None else min, _maximum),
        (high if max is None else max, _minimum),
    ]:
        if limit is not None:
            limit = limit if isinstance(limit, View) else np.asarray(limit, call.trace.dtype)
            x = elementwise(call, join, x, limit)
    return x


@operator("LeakyRelu")
def _leaky_relu(call: NodeCall, x: View, *, alpha: float) -> View:
    if call.trace.dtype == SINGLE and alpha == float(np.float32(0.01)):
        return elementwise(call, activation("leaky_relu"), x)
    return _prelu(call, x, np.asarray(alpha))


@operator("PRelu")
def _prelu(call: NodeCall, x: Operand, slope: Operand) -> View:
    return elementwise(call, lambda x, slope: relu(x) - slope * relu(-x), x, slope)


@operator("Elu")
def _elu(call: NodeCall, x: View, *, alpha: float = 1.0) -> View:
    return (
        elementwise(call, activation("elu"), x)
        if alpha == 1
        else _selu(call, x, alpha=alpha, gamma=1)
    )


@operator("Selu")
def _selu(call: NodeCall, x: View, *, alpha: float, gamma: float) -> View:
    return elementwise(
        call, lambda x: gamma * relu(x) + gamma * alpha * activation("elu")(-relu(-x)), x
    )


@operator("HardSigmoid")
def _hard_sigmoid(call: NodeCall, x: View, *, alpha: float = 0.2, beta: float = 0.5) -> View:
    return replace(
        elementwise(call, lambda x: activation("ramp")(alpha * x + beta), x), is_gate=True
    )


@operator("HardSwish")
def _hard_swish(call: NodeCall, x: View) -> View:
    return multiply(call, _hard_sigmoid(call, x, alpha=1 / 6), x)


@operator("Gelu", approximate=lambda how: how in ("none", "tanh"))
def _gelu(call: NodeCall, x: View, *, approximate: str = "none") -> View:
    def near(x: Wire) -> Wire:
        return (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2 * x

    return elementwise(call, activation("gelu") if approximate == "none" else near, x)


def _merge_last(x: View, axes: list[int]) -> View:
    """Merge these axes into one, and put it last."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return move_entries(
        x, lambda ids: np.moveaxis(ids, axes, range(-len(axes), 0)).reshape(*kept, -1)
    )


def _split_off_time(x: View, axes: list[int]) -> View | None:
    """Merge the given axes of `x`, and split them into two last axes: time, and everything else.

    Return None if those axes do not run over all the time steps.
    """
    if not x.is_sequence or x.steps == 1 or (last := _merge_last(x, axes)).shape[-1] % x.steps:
        return None
    apart = move_entries(last, lambda ids: np.sort(ids).reshape(*ids.shape[:-1], x.steps, -1))
    return apart if apart.is_time(-2) else None


def reduce_axes(
    call: NodeCall, how: str, x: View, axes: Sequence[int], keepdims: bool = True
) -> View:
    """Reduce the tensor `x` along `axes`, by its "sum", "mean" or "max", as `how` says."""
    axes = sorted({range(x.ndim)[axis] for axis in axes})
    dropped = [size for axis, size in enumerate(x.shape) if axis not in axes]
    times = [axis for axis in axes if x.is_time(axis)][:1]
    if axes and not times and (whole := _split_off_time(x, axes)):
        y = reduce_axes(call, how, whole, [-2, -1], keepdims=False)
        return move_entries(y, lambda ids: np.expand_dims(ids, axes)) if keepdims else y
    for some in (times, [axis for axis in axes if axis not in times]):
        if some:
            steps = x.steps if some is times else None
            x = lift_operator(
                call.trace, reduce(how), [_merge_last(x, some)], [1], is_wide=True, new_steps=steps
            )
            x = move_entries(x, lambda ids, some=some: np.expand_dims(ids, some))
    return x if keepdims else move_entries(x, lambda ids: ids.reshape(dropped))


def _register_reduction(
    name: str, how: str, before: Any = None, after: Any = None, is_shifted: bool = False
) -> None:
    """Register the import rule of the ONNX reduction `name`, such as ReduceLogSumExp.

    `before` is applied to each entry of the input, and `after` to each entry of the result. With
    `is_shifted`, the maximum is subtracted first and added back last, so that nothing overflows.
    """

    def rule(
        call: NodeCall,
        x: View,
        given: OptionalOperand = None,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> View:
        axes = (axes if given is None else require_integers(given, "axes")) or range(
            0 if noop_with_empty_axes else x.ndim
        )
        if is_shifted:
            greatest = reduce_axes(call, "max", x, axes)
            x = elementwise(call, lambda x, greatest: x - greatest, x, greatest)
        x = x if before is None else elementwise(call, before, x)
        y = reduce_axes(call, how, x, axes, bool(keepdims))
        y = y if after is None else elementwise(call, after, y)
        return (
            add(call, y, move_entries(greatest, lambda ids: ids.reshape(y.shape)))
            if is_shifted
            else y
        )

    operator(name)(rule)


_register_reduction("ReduceSum", "sum")
_register_reduction("ReduceMean", "mean")
_register_reduction("ReduceMax", "max")
_register_reduction("ReduceMin", "max", lambda x: -x, lambda x: -x)
_register_reduction("ReduceL1", "sum", activation("abs"))
_register_reduction("ReduceL2", "sum", activation("square"), activation("sqrt"))
_register_reduction("ReduceLogSum", "sum", None, activation("log"))
_register_reduction("ReduceLogSumExp", "sum", activation("exp"), activation("log"), is_shifted=True)
_register_reduction("ReduceSumSquare", "sum", activation("square"))
operator("GlobalAveragePool")(lambda call, x: reduce_axes(call, "mean", x, range(2, x.ndim)))
operator("GlobalMaxPool")(lambda call, x: reduce_axes(call, "max", x, range(2, x.ndim)))


def _register_softmax(name: str, log: bool) -> None:
    def rule(call: NodeCall, x: View, *, axis: int | None = None) -> View:
        is_old = call.trace.opset < 13  # then it spans all the axes from this one on
        first = range(x.ndim)[(1 if is_old else -1) if axis is None else axis]
        axes = list(range(first, x.ndim)) if is_old else [first]
        last = _merge_last(x, axes)
        steps = x.steps if last.is_time(-1) else None
        y = lift_operator(call.trace, softmax(log=log), [last], [1], is_wide=True, new_steps=steps)
        y = move_entries(y, lambda ids: np.moveaxis(ids, -1, first).reshape(x.shape))
        return replace(y, is_gate=not log)

    operator(name)(rule)


_register_softmax("Softmax", log=False)
_register_softmax("LogSoftmax", log=True)
