"""The operators that work entry by entry, or reduce along axes."""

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
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.masks import finite, spelt_out
from glassfold.formats.onnx.importing.operators import Call, Given, fixed, operator, wholes
from glassfold.formats.onnx.importing.views import (
    ONLY_LOOKED_UP,
    Operand,
    Part,
    Refusal,
    View,
    as_wire,
    moved,
    reshaped,
)
from glassfold.layers.activations import activation, relu, softmax, tanh
from glassfold.layers.shapes import reduce
from glassfold.layers.transformer import MASKED_SCORE
from glassfold.ndarrays import Floats


def elementwise(at: Call, function: Callable[..., Any], *xs: Operand) -> View:
    flat, joined = spelt_out(xs)

    def compute(*parts: Part) -> Wire:
        return function(*joined(*(x if isinstance(x, Wire) else _compact(x) for x in parts)))

    return lifted(at.world, compute, flat, [0] * len(flat), is_wide=True)


def _compact(constant: Floats) -> Floats:
    """Without the axes along which it only repeats."""
    for axis in range(constant.ndim):
        if np.all(constant == (first := constant.take([0], axis))):
            constant = first
    return constant


def add(at: Call, a: Operand, b: Operand) -> View:
    x, constant = (a, b) if isinstance(a, View) else (b, a)
    if isinstance(x, View) and not isinstance(constant, View):
        if constant.dtype.kind == "i" and (x.is_token or x.is_whole):
            ids, shift = np.broadcast_arrays(
                x.ids, constant if x.shift is None else constant + x.shift
            )
            return replace(x, ids=ids, shift=shift)
        is_mask = constant.min() < MASKED_SCORE and constant.max() == 0
        a, b = x, finite(constant) if is_mask else constant
    if any(isinstance(x, View) and x.is_token for x in (a, b)):
        raise Refusal(ONLY_LOOKED_UP)
    return elementwise(at, lambda a, b: a + b, a, b)


def multiply(at: Call, a: Operand, b: Operand) -> View:
    """The left factor of a product is its gate."""
    return elementwise(
        at, lambda a, b: a * b, *((b, a) if getattr(b, "is_gate", False) else (a, b))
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
    pair = tuple(reshaped(side, *a.shape, 1) for side in (a, b))
    return reduce("max")(record(Concat((Array(*a.shape, 1),) * 2, len(a.shape)), (pair,)))


def _minimum(a: Part, b: Part) -> Wire:
    return -_maximum(-a, -b)


def _variadic(name: str, join: Callable[[Wire, Wire], Wire]) -> None:
    operator(name)(
        lambda at, *xs: elementwise(at, lambda *parts: functools.reduce(join, parts), *xs)
    )


operator("Add", takes_tokens=True)(add)
operator("Mul")(multiply)
operator("Sub")(lambda at, a, b: elementwise(at, lambda a, b: a - b, a, b))
operator("Neg")(lambda at, x: elementwise(at, lambda x: -x, x))
operator("Mean")(lambda at, *xs: elementwise(at, lambda *parts: sum(parts) / len(parts), *xs))
_variadic("Sum", lambda a, b: a + b)
_variadic("Max", _maximum)
_variadic("Min", _minimum)


@operator("Div")
def _div(at: Call, a: Operand, b: Operand) -> View:
    if any(not isinstance(x, View) and x.dtype.kind == "i" for x in (a, b)):
        raise Refusal("dividing whole numbers is not supported")
    return elementwise(at, lambda a, b: a / b, a, b)


def _pointwise(name: str) -> None:
    def rule(at: Call, x: View) -> View:
        return replace(elementwise(at, activation(name.lower()), x), is_gate=name == "Sigmoid")

    operator(name)(rule)


for _name in ("Abs", "Erf", "Exp", "Log", "Reciprocal", "Sqrt", "Sin", "Cos"):
    _pointwise(_name)
for _name in ("Relu", "Sigmoid", "Softplus", "Tanh"):
    _pointwise(_name)


@operator("Pow")
def _pow(at: Call, x: View, given: Operand) -> View:
    exponents = np.unique(fixed(given, "exponent")).astype(float)
    if len(exponents) > 1 or abs(exponents[0]) not in (0.5, *range(1, 17)):
        raise Refusal("its exponent must be one number: ±½, or a whole one up to ±16")
    size = abs(exponents[0])

    def power(x: Wire, _: Floats) -> Wire:
        raised = activation("sqrt")(x) if size == 0.5 else x ** int(size)
        return raised if exponents[0] > 0 else 1 / raised

    return elementwise(at, power, x, given)


@operator("Clip")
def _clip(
    at: Call, x: Operand, low: Given = None, high: Given = None, *, min: Any = None, max: Any = None
) -> Operand:
    for limit, join in [
        (low if min is None else min, _maximum),
        (high if max is None else max, _minimum),
    ]:
        if limit is not None:
            limit = limit if isinstance(limit, View) else np.asarray(limit, at.world.dtype)
            x = elementwise(at, join, x, limit)
    return x


@operator("LeakyRelu")
def _leaky_relu(at: Call, x: View, *, alpha: float) -> View:
    if at.world.dtype == SINGLE and alpha == float(np.float32(0.01)):
        return elementwise(at, activation("leaky_relu"), x)
    return _prelu(at, x, np.asarray(alpha))


@operator("PRelu")
def _prelu(at: Call, x: Operand, slope: Operand) -> View:
    return elementwise(at, lambda x, slope: relu(x) - slope * relu(-x), x, slope)


@operator("Elu")
def _elu(at: Call, x: View, *, alpha: float = 1.0) -> View:
    return (
        elementwise(at, activation("elu"), x) if alpha == 1 else _selu(at, x, alpha=alpha, gamma=1)
    )


@operator("Selu")
def _selu(at: Call, x: View, *, alpha: float, gamma: float) -> View:
    return elementwise(
        at, lambda x: gamma * relu(x) + gamma * alpha * activation("elu")(-relu(-x)), x
    )


@operator("HardSigmoid")
def _hard_sigmoid(at: Call, x: View, *, alpha: float = 0.2, beta: float = 0.5) -> View:
    return replace(elementwise(at, lambda x: activation("ramp")(alpha * x + beta), x), is_gate=True)


@operator("HardSwish")
def _hard_swish(at: Call, x: View) -> View:
    return multiply(at, _hard_sigmoid(at, x, alpha=1 / 6), x)


@operator("Gelu", approximate=lambda how: how in ("none", "tanh"))
def _gelu(at: Call, x: View, *, approximate: str = "none") -> View:
    def near(x: Wire) -> Wire:
        return (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2 * x

    return elementwise(at, activation("gelu") if approximate == "none" else near, x)


def _last(x: View, axes: list[int]) -> View:
    """With these axes made one, at the end."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return moved(x, lambda ids: np.moveaxis(ids, axes, range(-len(axes), 0)).reshape(*kept, -1))


def _with_time_apart(x: View, axes: list[int]) -> View | None:
    """These axes as two, time and the rest, if a reshape has mixed time into them."""
    if not x.is_sequence or x.steps == 1 or (last := _last(x, axes)).shape[-1] % x.steps:
        return None
    apart = moved(last, lambda ids: np.sort(ids).reshape(*ids.shape[:-1], x.steps, -1))
    return apart if apart.is_time(-2) else None


def reduced(at: Call, how: str, x: View, axes: Sequence[int], keepdims: bool = True) -> View:
    axes = sorted({range(x.ndim)[axis] for axis in axes})
    dropped = [size for axis, size in enumerate(x.shape) if axis not in axes]
    times = [axis for axis in axes if x.is_time(axis)][:1]
    if axes and not times and (whole := _with_time_apart(x, axes)):
        y = reduced(at, how, whole, [-2, -1], keepdims=False)
        return moved(y, lambda ids: np.expand_dims(ids, axes)) if keepdims else y
    for some in (times, [axis for axis in axes if axis not in times]):
        if some:
            steps = x.steps if some is times else None
            x = lifted(at.world, reduce(how), [_last(x, some)], [1], is_wide=True, new_steps=steps)
            x = moved(x, lambda ids, some=some: np.expand_dims(ids, some))
    return x if keepdims else moved(x, lambda ids: ids.reshape(dropped))


def _reduction(
    name: str, how: str, before: Any = None, after: Any = None, is_shifted: bool = False
) -> None:
    """`before` and `after` are functions of each number. If it `is_shifted`, the maximum is taken
    off first and put back last, so that nothing overflows."""

    def rule(
        at: Call,
        x: View,
        given: Given = None,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> View:
        axes = (axes if given is None else wholes(given, "axes")) or range(
            0 if noop_with_empty_axes else x.ndim
        )
        if is_shifted:
            greatest = reduced(at, "max", x, axes)
            x = elementwise(at, lambda x, greatest: x - greatest, x, greatest)
        x = x if before is None else elementwise(at, before, x)
        y = reduced(at, how, x, axes, bool(keepdims))
        y = y if after is None else elementwise(at, after, y)
        return add(at, y, moved(greatest, lambda ids: ids.reshape(y.shape))) if is_shifted else y

    operator(name)(rule)


_reduction("ReduceSum", "sum")
_reduction("ReduceMean", "mean")
_reduction("ReduceMax", "max")
_reduction("ReduceMin", "max", lambda x: -x, lambda x: -x)
_reduction("ReduceL1", "sum", activation("abs"))
_reduction("ReduceL2", "sum", activation("square"), activation("sqrt"))
_reduction("ReduceLogSum", "sum", None, activation("log"))
_reduction("ReduceLogSumExp", "sum", activation("exp"), activation("log"), is_shifted=True)
_reduction("ReduceSumSquare", "sum", activation("square"))
operator("GlobalAveragePool")(lambda at, x: reduced(at, "mean", x, range(2, x.ndim)))
operator("GlobalMaxPool")(lambda at, x: reduced(at, "max", x, range(2, x.ndim)))


def _normalising(name: str, log: bool) -> None:
    def rule(at: Call, x: View, *, axis: int | None = None) -> View:
        is_old = at.world.opset < 13  # then it spans all the axes from this one on
        first = range(x.ndim)[(1 if is_old else -1) if axis is None else axis]
        axes = list(range(first, x.ndim)) if is_old else [first]
        last = _last(x, axes)
        steps = x.steps if last.is_time(-1) else None
        y = lifted(at.world, softmax(log=log), [last], [1], is_wide=True, new_steps=steps)
        y = moved(y, lambda ids: np.moveaxis(ids, -1, first).reshape(x.shape))
        return replace(y, is_gate=not log)

    operator(name)(rule)


_normalising("Softmax", log=False)
_normalising("LogSoftmax", log=True)
