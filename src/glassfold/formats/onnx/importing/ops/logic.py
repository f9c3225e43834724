"""Import rules for comparisons, which make masks or flags, and for choosing by those."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.primitives.affine import Impute
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.choosing import COMPARISONS, Comparison
from glassfold.formats.onnx.importing.fusing import IMPUTE
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.masks import (
    apply_gate,
    clip_to_finite,
    fill_nan,
    map_cases,
    mask_of,
    nan_flags,
)
from glassfold.formats.onnx.importing.operators import NodeCall, operator
from glassfold.formats.onnx.importing.ops.arithmetic import as_numbers, elementwise, multiply
from glassfold.formats.onnx.importing.ops.lookups import look_up_rows
from glassfold.formats.onnx.importing.views import (
    Operand,
    UnsupportedGraph,
    View,
    move_entries,
    reshape_wire,
)
from glassfold.layers.activations import activation


def _compare_numbers(call: NodeCall, how: Comparison, a: Operand, b: Operand) -> View:
    """Give 1 where a comparison holds, and 0 elsewhere, as at NaN."""

    def flags(a: Any, b: Any) -> Wire:
        a, b = (b, a) if how.is_swapped else (a, b)
        difference = a if not isinstance(b, Wire) and not b.any() else a - b
        holds = activation(how.activation)(activation("sign")(difference))
        return fill_nan(1 - holds if how.is_negated else holds, 0.0)

    sides = (as_numbers(call, x) if isinstance(x, View) else _as_numbers(x) for x in (a, b))
    return replace(elementwise(call, flags, *sides), is_gate=True)


def _register_comparison(name: str, compare: Callable[..., np.ndarray]) -> None:
    def rule(call: NodeCall, a: Operand, b: Operand) -> View:
        x, constant = (a, b) if isinstance(a, View) else (b, a)
        assert isinstance(x, View)
        if isinstance(constant, View) or x.shift is not None or not (x.is_token or x.is_whole):
            return _compare_numbers(call, COMPARISONS[name], a, b)
        counts_up = np.array_equal(constant, range(constant.size)) and x.shape[-1:] == (1,)
        is_code = x.is_token or not call.trace.exact_indices
        if name == "Equal" and counts_up and is_code and (constant.size > 1 or x.is_whole):
            one_hot = np.eye(constant.size)
            return look_up_rows(
                call, one_hot, move_entries(x, lambda ids: ids[..., 0]), is_learnt=False
            )
        if not x.is_token:
            return _compare_numbers(call, COMPARISONS[name], a, b)
        if np.ptp(constant):
            raise UnsupportedGraph("comparing with anything but one token is not supported")
        tokens, shape = np.arange(x.item.count), np.broadcast_shapes(x.shape, constant.shape)
        on = compare(*((tokens, constant.flat[0]) if x is a else (constant.flat[0], tokens)))
        return mask_of(
            call.trace, move_entries(x, lambda ids: np.broadcast_to(ids, shape)), on, bool
        )

    operator(name, takes_tokens=True)(rule)


_register_comparison("Equal", np.equal)
_register_comparison("Greater", np.greater)
_register_comparison("GreaterOrEqual", np.greater_equal)
_register_comparison("Less", np.less)
_register_comparison("LessOrEqual", np.less_equal)


def _as_numbers(x: Any) -> Any:
    return x if isinstance(x, View) else x.astype(float)


@operator("Not")
def _not(call: NodeCall, x: Any) -> Any:
    if not isinstance(x, View):
        return 1 - _as_numbers(x)
    return (
        elementwise(call, lambda x: 1 - x, x) if x.cases is None else map_cases(x, np.logical_not)
    )


operator("And")(lambda call, a, b: multiply(call, _as_numbers(a), _as_numbers(b)))
operator("Or")(lambda call, a, b: _not(call, multiply(call, _not(call, a), _not(call, b))))


@operator("Where")
def _where(call: NodeCall, condition: Operand, a: Operand, b: Operand) -> View:
    """Import Where as `condition · a + (1 − condition) · b`.

    Unlike `b + condition · (a − b)`, this loses no precision when one side is a huge constant.
    """
    are_scores = any(isinstance(x, View) and x.queries for x in (a, b))

    def choose(is_a: Any, a: Any, is_b: Any, b: Any) -> Any:
        if are_scores:  # attention's scores are too many to guard against NaN
            return is_a * a + is_b * b
        return apply_gate(is_a, a) + apply_gate(is_b, b)

    a, b = (x if isinstance(x, View) else clip_to_finite(x) for x in (a, b))
    return elementwise(call, choose, _as_numbers(condition), a, _not(call, condition), b)


@operator(IMPUTE)
def impute(call: NodeCall, x: View, fill: np.ndarray) -> View:
    def filled(wire: Wire, fill: np.ndarray) -> Wire:
        return Impute(wire.type, Fixed(fill))(wire)

    return lift_operator(call.trace, filled, [x, fill], [0, 0], is_wide=True)


@operator("IsNaN")
def _is_nan(call: NodeCall, x: View) -> View:
    def flags(wire: Wire) -> Wire:
        is_nan = nan_flags(reshape_wire(wire, *wire.shape, 1))
        return is_nan * np.array([-1.0, 1.0]) + np.array([1.0, 0.0])

    y = lift_operator(call.trace, flags, [x], [0], is_wide=True)
    cases = np.zeros(x.shape, bool), np.ones(x.shape, bool)
    return View(y.wire, y.ids[..., 0], y.steps, True, y.queries, cases)
