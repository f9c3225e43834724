"""Relaxations: for each primitive, a plane below it and a plane above it over its input's box.

    below · x + offset.lower  ≤  y  ≤  above · x + offset.upper

holds for the true y and for any computed one. As in α-CROWN, an α from 0 to 1 picks each plane
from a family. Every α is sound, so they can be optimised freely.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import over
from glassfold.core.primitives.affine import OneHot
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Lookup, Primitive, Rows, Summing, rule_for
from glassfold.core.primitives.nonlinear import Max, Pointwise, Product, Softmax
from glassfold.core.types import Token, Type
from glassfold.core.values import Value, select
from glassfold.verification.boxes import Box
from glassfold.verification.propagation import curves, log_softmax
from glassfold.verification.propagation.affine_maps import affine, size_of
from glassfold.verification.propagation.ibp import Setting, Visits, allowed

Alpha = tuple[jax.Array, ...]  # for each plane that has a choice


@final
class Slopes(eqx.Module):
    """For each operand. A softmax's slopes are on `x − weights · x`."""

    below: tuple[jax.Array, ...]
    above: tuple[jax.Array, ...]
    weights: jax.Array | None = None

    def pull(self, node: Primitive, a: jax.Array) -> tuple[jax.Array, ...]:
        """Coefficients on the output become coefficients on the operands, each by its sign."""
        if isinstance(node, Max | Softmax):
            axis = 1 if node.axis is None else node.axis + 1
            a = jnp.expand_dims(a, axis) if isinstance(node, Max) else a
        pairs = zip(self.below, self.above, strict=True)
        pulled = tuple(a * jnp.where(a >= 0, below, above) for below, above in pairs)
        if self.weights is None:
            return pulled
        return (pulled[0] - self.weights * pulled[0].sum(axis, keepdims=True),)


class Planes(NamedTuple):
    slopes: Slopes | None  # None for an affine primitive, which is its own plane
    offset: Box
    size: jax.Array  # of the terms on both sides, which the rounding of coefficients is a share of
    cheapest: Callable[[jax.Array], jax.Array] | None = None  # if the offsets come from a set


@final
@dataclass(frozen=True)
class Relaxation:
    planes: Callable[[Alpha], Planes]
    start: Alpha = ()
    gaps: Callable[[], tuple[jax.Array, ...]] = tuple  # by operand: what a tighter box could save


def relaxed(
    visited: Mapping[str, tuple[Primitive, Visits]], setting: Setting
) -> dict[str, Relaxation]:
    """By trail. All the places of one smooth activation share one program, to compile sooner."""
    boxes = {trail: _without_padding(*pair) for trail, pair in visited.items()}
    alike: dict[str, list[str]] = {}
    found: dict[str, Relaxation] = {}
    for trail, (node, visits) in visited.items():
        if isinstance(node, Pointwise) and node.function not in curves.RELU_LIKE:
            alike.setdefault(node.function, []).append(trail)
        else:
            rows = Rows(len(visits.counted), setting.rounding.own)
            found[trail] = rule_for(RULES, node, ())(node, boxes[trail], rows, setting)
    for name, trails in alike.items():
        together = jax.tree.map(
            lambda *ends: jnp.concatenate([end.ravel() for end in ends]),
            *(boxes[t] for t in trails),
        )
        curve, start = curves.surrounded(name, together, setting.rounding), 0
        for trail in trails:
            like = boxes[trail].lower
            own = jax.tree.map(functools.partial(_piece, start=start, like=like), curve)
            found[trail], start = _curved(own, boxes[trail]), start + like.size
    return {trail: found[trail] for trail in visited}


def _piece(joined: jax.Array, start: int, like: jax.Array) -> jax.Array:
    return joined[..., start : start + like.size].reshape(*joined.shape[:-1], *like.shape)


def _without_padding(node: Primitive, visits: Visits) -> Value:
    def filled(atom: Type, box: Box) -> Box:  # at padding, a box on which every function is finite
        filler = jnp.full_like(box.lower, not isinstance(atom, Token))
        return select(visits.live, box, Box(filler, filler))

    return over(node.dom, filled, visits.x)


def _between(box: Box, share: jax.Array) -> jax.Array:
    return box.lower + share * (box.upper - box.lower)


def _affine(node: Primitive, x: Value, rows: Rows, setting: Setting) -> Relaxation:
    form = affine(node, x, rows, setting.rounding)
    size = size_of(node, form, x, setting.rounding)
    bias = jnp.broadcast_to(form.bias, size.shape)
    offset = Box(bias, bias).widened(form.share(setting.rounding) * size)
    return Relaxation(lambda _: Planes(None, offset, size))


def _looked_up(node: Any, x: Box, rows: Rows, setting: Setting) -> Relaxation:
    """A token's vector depends on no number, so it is all offset."""
    y, rounding = node.apply(x.lower, rows), setting.rounding
    if not setting.tokens_vary:
        return Relaxation(lambda _: Planes(None, Box(y, y).widened(rounding.tiny), jnp.abs(y)))
    table = None if isinstance(node, OneHot) else node.table.astype(rows.dtype)

    def cheapest(a: jax.Array) -> jax.Array:
        each = a if table is None else jnp.einsum("rk,nk->rn", a, table, precision="highest")
        return jnp.where(allowed(node, x), each, np.inf).min(1)

    size = jnp.broadcast_to(1 if table is None else jnp.abs(table).max(0), y.shape)
    nothing = jnp.zeros_like(y)
    offset = Box(nothing, nothing).widened(rounding.tiny)
    return Relaxation(lambda _: Planes(None, offset, size.astype(y.dtype), cheapest))


def _curved(curve: curves.Surrounded, x: Box) -> Relaxation:
    under, above, size = curve

    def planes(alpha: Alpha) -> Planes:
        (down, lower), (up, upper) = under.at(alpha[0]), above.at(alpha[1])
        return Planes(Slopes((down,), (up,)), Box(lower, upper), size)

    def gaps() -> tuple[jax.Array, ...]:
        (down, lower), (up, upper) = under.at(under.start), above.at(above.start)
        return ((up - down) * x.centre + upper - lower,)

    return Relaxation(planes, (under.start, above.start), gaps)


def _triangle(node: Pointwise, x: Box, rows: Rows, setting: Setting) -> Relaxation:
    """Of an unstable ReLU: above, the chord; below, any line through 0 between its two slopes."""
    left, is_unstable = curves.RELU_LIKE[node.function], (x.lower < 0) & (x.upper > 0)
    rightward = jnp.where(
        is_unstable, x.upper / jnp.where(is_unstable, x.upper - x.lower, 1), x.upper > 0
    )
    chord = left + (1 - left) * rightward
    height = jnp.where(is_unstable, (left - 1) * rightward * x.lower, 0)
    offset = Box(jnp.zeros_like(height), height).widened(
        curves.error(node.function, x, setting.rounding)
    )

    def planes(alpha: Alpha) -> Planes:
        below = jnp.where(is_unstable, left + (1 - left) * alpha[0], chord)
        return Planes(Slopes((below,), (chord,)), offset, 3 * x.magnitude)

    return Relaxation(planes, ((x.centre > 0).astype(height.dtype),), lambda: (height,))


def _product(node: Primitive, x: tuple[Box, Box], rows: Rows, setting: Setting) -> Relaxation:
    """McCormick's envelope: mixtures of the tangent planes at two opposite corners."""
    (g, s), rounding = x, setting.rounding
    size = rounding.size(g.magnitude * s.magnitude)

    def planes(alpha: Alpha) -> Planes:
        down, up = alpha
        below = _between(s, down), _between(g, down)
        above = _between(s, 1 - up), _between(g, up)
        lower = -_between(Box(g.lower * s.lower, g.upper * s.upper), down)
        upper = -_between(Box(g.lower * s.upper, g.upper * s.lower), up)
        offset = Box(lower, upper).widened(rounding.share(1) * size)
        return Planes(Slopes(below, above), offset, 3 * size)

    least_gate = jnp.zeros_like(size)  # there the signal's slope is least, so errors fade
    return Relaxation(planes, (least_gate, least_gate), lambda: (2 * g.radius * s.radius,) * 2)


def _max(node: Primitive, given: Value, rows: Rows, setting: Setting) -> Relaxation:
    """Below, a mean of the two likeliest winners. Above, `τ + Σ relu(xᵢ − τ)` by its chords."""
    along = Along.of(node, given)
    x = along.values(given)

    def greatest(values: jax.Array) -> jax.Array:
        return node.apply(along.like(values), rows)

    def without(mask: jax.Array, values: jax.Array, filler: jax.Array) -> jax.Array:
        return jnp.where(mask, along.spread(filler), values)

    floor = greatest(x.lower)
    first = along.winner(along.like(x.centre))
    second = along.winner(along.like(without(first, x.centre, x.lower.min(along.axis))))
    rival = greatest(without(along.winner(along.like(x.upper)), x.upper, floor))
    thresholds, is_contested = Box(floor, jnp.maximum(floor, rival)), rival > floor
    width = jnp.where(x.upper > x.lower, x.upper - x.lower, 1)

    def planes(alpha: Alpha) -> Planes:
        share = along.spread(jnp.where(is_contested, alpha[0], 0))
        below = jnp.where(first, 1 - share, 0) + jnp.where(second, share, 0)
        threshold = jnp.maximum(_between(thresholds, alpha[1]), floor)
        above = along.masked(jnp.maximum(x.upper - along.spread(threshold), 0) / width)
        offset = Box(jnp.zeros_like(floor), threshold - (above * x.lower).sum(along.axis))
        size = ((below + 2 * above) * x.magnitude).sum(along.axis) + jnp.abs(threshold)
        return Planes(Slopes((below,), (above,)), offset, size)

    def gaps() -> tuple[Any, ...]:
        overlap = jnp.minimum(x.upper, along.spread(rival)) - along.spread(floor)
        return (along.masked(jnp.maximum(overlap, 0)),)

    return Relaxation(planes, (jnp.zeros_like(floor), jnp.full_like(floor, 0.5)), gaps)


def _softmax(node: Softmax, given: Value, rows: Rows, setting: Setting) -> Relaxation:
    """A probability is the exponential of a log-probability, so the two relaxations compose."""
    along, rounding = Along.of(node, given), setting.rounding
    x = along.values(given)
    weights, rest = log_softmax.tangent(along, x, rounding)
    size, ones = 1 + 4 * log_softmax.largest(along, x), along.masked(jnp.ones_like(x.lower))
    if node.log:
        whole = Planes(Slopes((ones,), (ones,), weights), along.masked(rest), size)
        return Relaxation(lambda _: whole, (), lambda: (x.radius,))
    logs = along.masked(log_softmax.log_range(along, x, rounding))
    exponential = _curved(curves.surrounded("exp", logs, rounding), logs)

    def planes(alpha: Alpha) -> Planes:
        lines = exponential.planes(alpha)
        assert lines.slopes is not None
        (below,), (above,) = lines.slopes.below, lines.slopes.above
        lower = lines.offset.lower + below * rest.corner(below)
        upper = lines.offset.upper + above * rest.corner(-above)
        slopes = Slopes((below * ones,), (above * ones,), weights)
        steepest = jnp.maximum(jnp.abs(below), jnp.abs(above))
        return Planes(slopes, along.masked(Box(lower, upper)), lines.size + steepest * size)

    return Relaxation(planes, exponential.start, lambda: (x.radius,))


RULES: dict[type, Callable[[Any, Any, Rows, Setting], Relaxation]] = {
    Summing: _affine,
    Lookup: _looked_up,
    Pointwise: _triangle,
    Product: _product,
    Max: _max,
    Softmax: _softmax,
}
