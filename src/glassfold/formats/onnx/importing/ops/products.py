"""The products of matrices: with weights, which are dense layers, and of two that vary."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.weighted import Dense
from glassfold.core.types import Array
from glassfold.formats.onnx.importing.arranging import arranged
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.operators import Call, Given, operator
from glassfold.formats.onnx.importing.ops.arithmetic import add, multiply, reduced
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Operand,
    Refusal,
    View,
    moved,
    stacked,
)
from glassfold.layers import transformer
from glassfold.ndarrays import Floats, Ints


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
        order = np.argsort(a.ids.reshape(-1, len(b))[0] * (at.tie is None), kind="stable")
        start = np.broadcast_to(bias.ravel(), b.shape[1]) if is_own else None
        layer = dense(b[order].T, start, at.world.dtype)
        y = lifted(at.world, layer, [moved(a, lambda ids: ids[..., order])], [1], tie=at.tie)
        bias = None if is_own else bias
    elif not isinstance(a, View) and a.ndim == 2 and isinstance(b, View):
        y = _flipped(matmul(at, _flipped(b), a.T))
    elif isinstance(a, View) and isinstance(b, View):
        y = _of_two_views(at, a, b)
    else:
        y = _by_definition(at, a, b)
    return y if bias is None else add(at, y, bias)


def _flipped(x: Any) -> Any:
    return moved(x, lambda values: values.swapaxes(-1, -2))


@operator("Gemm")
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


def _of_two_views(at: Call, a: View, b: View) -> View:
    if not at.world.is_time_free:
        a, b = (stacked(x) if x.is_time(-1) or x.is_time(-2) else x for x in (a, b))
    if not any(x.is_time(axis) for x in (a, b) for axis in (-1, -2)) and not (
        a.queries or b.queries
    ):
        return lifted(at.world, transformer.matmul, [a, b], [2, 2], is_wide=True)
    if not (a.queries or b.queries) and a.is_time(-2) and b.is_time(-1):
        return _attending(at, a, _flipped(b))
    if a.queries and not b.queries and a.is_time(-1) and b.is_time(-2):
        return _attending(at, a, b)
    return _by_definition(at, a, b)


def _by_definition(at: Call, a: Operand, b: Operand) -> View:
    rows, columns = moved(a, lambda v: v[..., None]), moved(b, lambda v: v[..., None, :, :])
    return reduced(at, "sum", multiply(at, rows, columns), [-2], keepdims=False)


def _attending(at: Call, a: View, b: View) -> View:
    """Queries by keys, or weights by values. In both, time is the last axis but one."""
    lead, examples = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), at.world.examples
    a, b = (
        moved(
            x, lambda ids: np.broadcast_to(ids, lead + ids.shape[-2:]).reshape(-1, *ids.shape[-2:])
        )
        for x in (a, b)
    )
    queries = a.shape[1]
    owners = b.places()[0][:, 0, 0]
    if np.ptp(np.bincount(owners, minlength=examples)):
        raise Refusal(MIXES_EXAMPLES)
    order = np.argsort(owners, kind="stable").reshape(examples, -1)  # by example, by head

    def pattern(x: View) -> Ints:
        owner, _, entry = (part[order] for part in x.places())
        wanted = np.arange(examples).reshape(-1, 1, 1, 1)
        if x.queries:
            wanted = wanted * x.queries + np.arange(queries)[None, None, :, None]
        same = entry[:1, :, :1, : 1 if x.queries else None]
        if np.any(owner != wanted) or np.any(entry != same) or x.queries not in (0, queries):
            raise Refusal(MIXES_STEPS if x.queries else MIXES_EXAMPLES)
        return same[0, :, 0, 0] if x.queries else same[0, :, 0]

    wire = transformer.matmul(*(arranged(x.wire, pattern(x)) for x in (a, b)))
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
def _einsum(at: Call, *xs: Operand, equation: str) -> View:
    """Moves, sums and one product of matrices."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if any(len(set(term)) < len(term) for term in terms):
        raise Refusal("a letter that repeats within one operand is not supported")
    result = (
        result if arrow else "".join(sorted(c for c in given if given.count(c) == 1 and c != ","))
    )
    sizes = {
        c: n for term, x in zip(terms, xs, strict=True) for c, n in zip(term, x.shape, strict=True)
    }

    def grouped(x: Any, term: str, *groups: Any) -> Any:
        """With each group of letters as an axis. Any other letter is summed over."""
        kept = "".join(map("".join, groups))
        if alone := [i for i, c in enumerate(term) if c not in kept]:
            x = reduced(at, "sum", x, alone, False) if isinstance(x, View) else x.sum(tuple(alone))
        order = [[c for c in term if c in kept].index(c) for c in kept]
        shape = [math.prod(sizes[c] for c in group) for group in groups]
        return moved(x, lambda a: a.transpose(order).reshape(shape))

    if len(xs) == 1:
        return grouped(xs[0], terms[0], *result)
    left, right = terms
    both, inner = ([c for c in left if c in right and (c in result) == kept] for kept in (1, 0))
    rows, columns = ([c for c in own if c in result and c not in both] for own in terms)
    y = matmul(
        at, grouped(xs[0], left, *both, rows, inner), grouped(xs[1], right, *both, inner, columns)
    )
    y = moved(y, lambda a: a.reshape([sizes[c] for c in both + rows + columns]))
    return grouped(y, "".join(both + rows + columns), *result)
