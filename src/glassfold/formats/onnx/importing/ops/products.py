"""Import rules for matrix products: dense layers, attention and einsum."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.weighted import Dense
from glassfold.core.types import Array
from glassfold.formats.onnx.importing.arranging import gather_entries, is_in_order
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import NodeCall, OptionalOperand, operator
from glassfold.formats.onnx.importing.ops.arithmetic import add, multiply, reduce_axes
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Operand,
    UnsupportedGraph,
    View,
    move_entries,
    stack_steps,
)
from glassfold.layers import transformer
from glassfold.ndarrays import Floats, Ints


def dense(weight: Floats, bias: Floats | None, dtype: Float) -> Dense:
    start = None if bias is None else as_weights(bias, dtype)
    return Dense(
        Array(weight.shape[1]), dtype == DOUBLE, len(weight), as_weights(weight, dtype), start
    )


@operator("MatMul")
def matmul(call: NodeCall, a: Operand, b: Operand, bias: Any = None) -> View:
    """Import a matrix product. `bias` comes from an Add that follows, and joins the dense layer."""
    if b.ndim == 1:
        y = move_entries(
            matmul(call, a, move_entries(b, lambda v: v[:, None])), lambda ids: ids[..., 0]
        )
    elif a.ndim == 1 and (isinstance(b, View) or b.ndim > 2):
        y = move_entries(
            matmul(call, move_entries(a, lambda v: v[None]), b), lambda ids: ids[..., 0, :]
        )
    elif isinstance(a, View) and not isinstance(b, View) and b.ndim == 2:
        is_layer_bias = isinstance(bias, np.ndarray) and bias.ndim <= a.ndim
        is_layer_bias = (
            is_layer_bias and bias.size in (1, *bias.shape[-1:]) and bias.size in (1, b.shape[1])
        )
        # The weights follow the order in which the wire holds the inputs, which saves a copy.
        order = np.argsort(a.ids.reshape(-1, len(b))[0] * (call.tie is None), kind="stable")
        start = np.broadcast_to(bias.ravel(), b.shape[1]) if is_layer_bias else None
        rows = call.trace.weights(b.T) if is_in_order(order) else b[order].T
        layer = dense(rows, start, call.trace.dtype)
        y = lift_operator(
            call.trace, layer, [move_entries(a, lambda ids: ids[..., order])], [1], tie=call.tie
        )
        bias = None if is_layer_bias else bias
    elif not isinstance(a, View) and a.ndim == 2 and isinstance(b, View):
        y = _transpose_last(matmul(call, _transpose_last(b), a.T))
    elif isinstance(a, View) and isinstance(b, View):
        y = _multiply_views(call, a, b)
    else:
        y = _multiply_and_sum(call, a, b)
    return y if bias is None else add(call, y, bias)


def _transpose_last(x: Any) -> Any:
    return move_entries(x, lambda values: values.swapaxes(-1, -2))


@operator("Gemm")
def _gemm(
    call: NodeCall,
    a: Operand,
    b: Operand,
    c: OptionalOperand = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> View:
    def scale(x: Any, factor: float) -> Any:
        if factor == 1 or x is None:
            return x
        return multiply(call, x, np.asarray(factor)) if isinstance(x, View) else x * factor

    a, b = _transpose_last(a) if transA else a, scale(_transpose_last(b) if transB else b, alpha)
    if not isinstance(a, View) and not isinstance(b, View):
        return add(call, a @ b, scale(c, beta))
    return matmul(call, a, b, scale(c, beta))


def _multiply_views(call: NodeCall, a: View, b: View) -> View:
    """Multiply two matrices that both depend on the input."""
    if not call.trace.is_time_free:
        a, b = (stack_steps(x) if x.is_time(-1) or x.is_time(-2) else x for x in (a, b))
    if not any(x.is_time(axis) for x in (a, b) for axis in (-1, -2)) and not (
        a.queries or b.queries
    ):
        return lift_operator(call.trace, transformer.matmul, [a, b], [2, 2], is_wide=True)
    if not (a.queries or b.queries) and a.is_time(-2) and b.is_time(-1):
        return _attention_product(call, a, _transpose_last(b))
    if a.queries and not b.queries and a.is_time(-1) and b.is_time(-2):
        return _attention_product(call, a, b)
    return _multiply_and_sum(call, a, b)


def _multiply_and_sum(call: NodeCall, a: Operand, b: Operand) -> View:
    """Multiply two matrices as a broadcast product and a sum, which suits any layout."""
    rows, columns = (
        move_entries(a, lambda v: v[..., None]),
        move_entries(b, lambda v: v[..., None, :, :]),
    )
    return reduce_axes(call, "sum", multiply(call, rows, columns), [-2], keepdims=False)


def _attention_product(call: NodeCall, a: View, b: View) -> View:
    """Multiply queries by keys, or attention weights by values. Time is the last axis but one."""
    lead, examples = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), call.trace.examples
    a, b = (
        move_entries(
            x, lambda ids: np.broadcast_to(ids, lead + ids.shape[-2:]).reshape(-1, *ids.shape[-2:])
        )
        for x in (a, b)
    )
    queries = a.shape[1]
    owners = b.places()[0][:, 0, 0]
    if np.ptp(np.bincount(owners, minlength=examples)):
        raise UnsupportedGraph(MIXES_EXAMPLES)
    order = np.argsort(owners, kind="stable").reshape(examples, -1)  # by example, by head

    def pattern(x: View) -> Ints:
        owner, _, entry = (part[order] for part in x.places())
        wanted = np.arange(examples).reshape(-1, 1, 1, 1)
        if x.queries:
            wanted = wanted * x.queries + np.arange(queries)[None, None, :, None]
        same = entry[:1, :, :1, : 1 if x.queries else None]
        if np.any(owner != wanted) or np.any(entry != same) or x.queries not in (0, queries):
            raise UnsupportedGraph(MIXES_STEPS if x.queries else MIXES_EXAMPLES)
        return same[0, :, 0, 0] if x.queries else same[0, :, 0]

    wire = transformer.matmul(*(gather_entries(x.wire, pattern(x)) for x in (a, b)))
    heads, last = order.shape[1], b.shape[2] if a.queries else b.steps
    ids: Any = np.arange(order.size * queries * last)
    if a.queries:
        ids = ids.reshape(examples, queries, heads, last).swapaxes(1, 2)
    else:
        ids = np.moveaxis(ids.reshape(examples, queries, last, heads), -1, 1)
    y = View(wire, ids, queries) if a.queries else View(wire, ids, b.steps, queries=queries)
    ids = ids.reshape(-1, queries, last)[np.argsort(order, None)]
    return replace(y, ids=ids.reshape(*lead, queries, last))


@operator("Einsum", equation=lambda text: "." not in text and text.count(",") < 2)
def _einsum(call: NodeCall, *xs: Operand, equation: str) -> View:
    """Import an einsum as transposes, sums and at most one matrix product."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedGraph("a letter that repeats within one operand is not supported")
    result = (
        result if arrow else "".join(sorted(c for c in given if given.count(c) == 1 and c != ","))
    )
    sizes = {
        c: n for term, x in zip(terms, xs, strict=True) for c, n in zip(term, x.shape, strict=True)
    }

    def merge_axes(x: Any, term: str, *groups: Any) -> Any:
        """Merge each group of einsum subscripts into one axis, and sum over the other axes."""
        kept = "".join(map("".join, groups))
        if alone := [i for i, c in enumerate(term) if c not in kept]:
            x = (
                reduce_axes(call, "sum", x, alone, False)
                if isinstance(x, View)
                else x.sum(tuple(alone))
            )
        order = [[c for c in term if c in kept].index(c) for c in kept]
        shape = [math.prod(sizes[c] for c in group) for group in groups]
        return move_entries(x, lambda a: a.transpose(order).reshape(shape))

    if len(xs) == 1:
        return merge_axes(xs[0], terms[0], *result)
    left, right = terms
    both, inner = ([c for c in left if c in right and (c in result) == kept] for kept in (1, 0))
    rows, columns = ([c for c in operand if c in result and c not in both] for operand in terms)
    y = matmul(
        call,
        merge_axes(xs[0], left, *both, rows, inner),
        merge_axes(xs[1], right, *both, inner, columns),
    )
    y = move_entries(y, lambda a: a.reshape([sizes[c] for c in both + rows + columns]))
    return merge_axes(y, "".join(both + rows + columns), *result)
