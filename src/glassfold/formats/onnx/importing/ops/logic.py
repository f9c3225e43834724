"""Comparisons, which make masks, and the choice that a mask makes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glassfold.core.primitives.affine import Impute
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing.fusing import IMPUTE
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.masks import finite, gated, mask_of, nan_flags, with_cases
from glassfold.formats.onnx.importing.operators import Call, operator
from glassfold.formats.onnx.importing.ops.arithmetic import elementwise, multiply
from glassfold.formats.onnx.importing.ops.lookups import looked_up
from glassfold.formats.onnx.importing.views import Operand, Refusal, View, moved, reshaped


def _comparison(name: str, compare: Callable[..., np.ndarray]) -> None:
    def rule(at: Call, a: Operand, b: Operand) -> View:
        x, constant = (a, b) if isinstance(a, View) else (b, a)
        assert isinstance(x, View)
        if isinstance(constant, View) or x.shift is not None or not (x.is_token or x.is_whole):
            raise Refusal("comparing numbers is not supported, since that is not continuous")
        counts_up = np.array_equal(constant, range(constant.size)) and x.shape[-1:] == (1,)
        if name == "Equal" and counts_up and (constant.size > 1 or x.is_whole):
            one_hot = np.eye(constant.size)
            return looked_up(at, one_hot, moved(x, lambda ids: ids[..., 0]), is_learnt=False)
        if x.is_whole or np.ptp(constant):
            raise Refusal("comparing with anything but one token is not supported")
        tokens, shape = np.arange(x.item.count), np.broadcast_shapes(x.shape, constant.shape)
        on = compare(*((tokens, constant.flat[0]) if x is a else (constant.flat[0], tokens)))
        return mask_of(at.world, moved(x, lambda ids: np.broadcast_to(ids, shape)), on, bool)

    operator(name, takes_tokens=True)(rule)


_comparison("Equal", np.equal)
_comparison("Greater", np.greater)
_comparison("GreaterOrEqual", np.greater_equal)
_comparison("Less", np.less)
_comparison("LessOrEqual", np.less_equal)


def _as_numbers(x: Any) -> Any:
    return x if isinstance(x, View) else x.astype(float)


@operator("Not")
def _not(at: Call, x: Any) -> Any:
    if not isinstance(x, View):
        return 1 - _as_numbers(x)
    return elementwise(at, lambda x: 1 - x, x) if x.cases is None else with_cases(x, np.logical_not)


operator("And")(lambda at, a, b: multiply(at, _as_numbers(a), _as_numbers(b)))
operator("Or")(lambda at, a, b: _not(at, multiply(at, _not(at, a), _not(at, b))))


@operator("Where")
def _where(at: Call, condition: Operand, a: Operand, b: Operand) -> View:
    """Each side times its own exact flag, so that a huge constant leaves the other side alone."""
    are_scores = any(isinstance(x, View) and x.queries for x in (a, b))

    def choose(is_a: Any, a: Any, is_b: Any, b: Any) -> Any:
        if are_scores:  # of attention, which are too many to guard against NaN
            return is_a * a + is_b * b
        return gated(is_a, a) + gated(is_b, b)

    a, b = (x if isinstance(x, View) else finite(x) for x in (a, b))
    return elementwise(at, choose, _as_numbers(condition), a, _not(at, condition), b)


@operator(IMPUTE)
def _impute(at: Call, x: View, fill: np.ndarray) -> View:
    def impute(wire: Wire, fill: np.ndarray) -> Wire:
        return Impute(wire.type, Fixed(fill))(wire)

    return lifted(at.world, impute, [x, fill], [0, 0], is_wide=True)


@operator("IsNaN")
def _is_nan(at: Call, x: View) -> View:
    def flags(wire: Wire) -> Wire:
        is_nan = nan_flags(reshaped(wire, *wire.shape, 1))
        return is_nan * np.array([-1.0, 1.0]) + np.array([1.0, 0.0])

    y = lifted(at.world, flags, [x], [0], is_wide=True)
    cases = np.zeros(x.shape, bool), np.ones(x.shape, bool)
    return View(y.wire, y.ids[..., 0], y.steps, True, y.queries, cases)
