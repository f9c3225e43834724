"""Builds each layer's linear relaxation for CROWN in JAX, from the input bounds that IBP
recorded."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import over
from glassfold.core.primitives.affine import OneHot
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Lookup, Primitive, Rows, Summing, rule_for
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.nonlinear import Max, Pointwise, Product, Softmax
from glassfold.core.types import Token, Type
from glassfold.core.values import Value, select
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.relaxations import curves, planes
from glassfold.flat_graph.relaxations.planes import Planes, Relaxation, Slopes
from glassfold.verification.traced.affine_maps import affine, size_of
from glassfold.verification.traced.boxed import axis_of
from glassfold.verification.traced.forests import bound_forest
from glassfold.verification.traced.ibp import Setting, Visits, allowed


@final
@dataclass(frozen=True)
class Linear:
    """The relaxation of an affine layer or a token lookup, which has no slopes to choose: only an
    interval for its bias, widened by the rounding error."""

    offset: Box
    size: jax.Array
    cheapest: Callable[[jax.Array], jax.Array] | None = None  # if the offsets come from a set


def back_substitute(node: Primitive, slopes: Slopes, a: jax.Array) -> tuple[jax.Array, ...]:
    """Pass CROWN's coefficients `a` from a nonlinear layer's output to its operands. A positive
    coefficient takes the slope of the linear lower bound, and a negative one that of the upper."""
    if isinstance(node, Max | Softmax):
        axis = 1 if node.axis is None else node.axis + 1
        a = jnp.expand_dims(a, axis) if isinstance(node, Max) else a
    pairs = zip(slopes.below, slopes.above, strict=True)
    on_operands = tuple(a * jnp.where(a >= 0, below, above) for below, above in pairs)
    if slopes.weights is None:
        return on_operands
    return (on_operands[0] - slopes.weights * on_operands[0].sum(axis, keepdims=True),)


_bound_curve = jax.jit(curves.bound_curve, static_argnums=(0, 2))


def relax_all(
    visited: Mapping[str, tuple[Primitive, Visits]], setting: Setting
) -> dict[str, Relaxation | Linear]:
    """Return each layer's linear relaxation, by its path in the network. All uses of one smooth
    activation are relaxed in one call, which compiles faster."""
    boxes = {trail: _without_padding(*pair) for trail, pair in visited.items()}
    alike: dict[str, list[str]] = {}
    by_trail: dict[str, Relaxation | Linear] = {}
    for trail, (node, visits) in visited.items():
        f = FUNCTIONS[node.function] if isinstance(node, Pointwise) else None
        if f is not None and f.left_slope is None and not f.is_step:
            alike.setdefault(f.name, []).append(trail)
        else:
            rows = Rows(len(visits.counted), setting.rounding.bounds)
            by_trail[trail] = rule_for(RULES, node, ())(node, boxes[trail], rows, setting)
    for name, trails in alike.items():
        together = jax.tree.map(
            lambda *ends: jnp.concatenate([end.ravel() for end in ends]),
            *(boxes[t] for t in trails),
        )
        curve, start = _bound_curve(FUNCTIONS[name], together, setting.rounding), 0
        for trail in trails:
            like = boxes[trail].lower
            lines = jax.tree.map(functools.partial(_piece, start=start, like=like), curve)
            by_trail[trail], start = planes.relax_curve(lines, boxes[trail]), start + like.size
    return {trail: by_trail[trail] for trail in visited}


def _piece(joined: jax.Array, start: int, like: jax.Array) -> jax.Array:
    return joined[..., start : start + like.size].reshape(*joined.shape[:-1], *like.shape)


def _without_padding(node: Primitive, visits: Visits) -> Value:
    def filled(atom: Type, box: Box) -> Box:  # at padding, a box on which every function is finite
        filler = jnp.full_like(box.lower, not isinstance(atom, Token))
        return select(visits.live, box, Box(filler, filler))

    return over(node.dom, filled, visits.x)


def _affine(node: Primitive, x: Value, rows: Rows, setting: Setting) -> Linear:
    form = affine(node, x, rows, setting.rounding)
    size = size_of(node, form, x, setting.rounding)
    bias = jnp.broadcast_to(form.bias, size.shape)
    offset = Box(bias, bias).widened(form.share(setting.rounding) * size)
    return Linear(offset, size)


def _lookup(node: Any, x: Box, rows: Rows, setting: Setting) -> Linear:
    """Relax an embedding or one-hot lookup. Its output has no slope in the input, so its whole
    range is treated as a bias."""
    y, rounding = node.apply(x.lower, rows), setting.rounding
    if not setting.tokens_vary:
        return Linear(Box(y, y).widened(rounding.tiny), jnp.abs(y))
    table = None if isinstance(node, OneHot) else node.table.astype(rows.dtype)

    def cheapest(a: jax.Array) -> jax.Array:
        each = a if table is None else jnp.einsum("rk,nk->rn", a, table, precision="highest")
        return jnp.where(allowed(node, x), each, np.inf).min(1)

    size = jnp.broadcast_to(1 if table is None else jnp.abs(table).max(0), y.shape)
    nothing = jnp.zeros_like(y)
    offset = Box(nothing, nothing).widened(rounding.tiny)
    return Linear(offset, size.astype(y.dtype), cheapest)


def _pointwise(node: Pointwise, x: Box, rows: Rows, setting: Setting) -> Relaxation:
    return planes.relax_activation(FUNCTIONS[node.function], x, setting.rounding)


def _product(node: Primitive, x: tuple[Box, Box], rows: Rows, setting: Setting) -> Relaxation:
    return planes.relax_product(*x, setting.rounding)


def _across(node: Max | Softmax, given: Value, rows: Rows, setting: Setting) -> Relaxation:
    along = Along.of(node, given)
    axis = axis_of(along, x := along.values(given))
    if isinstance(node, Max):
        return planes.relax_max(axis, x)
    return planes.relax_softmax(axis, x, node.log, setting.rounding)


def _forest(node: Forest, x: Box, rows: Rows, setting: Setting) -> Relaxation:
    """Relax a forest by its interval, with no slopes. A tighter box of inputs may narrow that."""
    y = bound_forest(node, x, setting.rounding)
    whole = Planes(Slopes((), ()), y, y.magnitude)
    return Relaxation(lambda _: whole, (), lambda: (x.radius,))


RULES: dict[type, Callable[[Any, Any, Rows, Setting], Relaxation | Linear]] = {
    Summing: _affine,
    Lookup: _lookup,
    Pointwise: _pointwise,
    Product: _product,
    Max: _across,
    Softmax: _across,
    Forest: _forest,
}
