"""A loss on a network's input, `net << loss`, as a network that can be explained."""

from collections.abc import Callable
from dataclasses import replace
from typing import final

import numpy as np

from glassfold.attribution.backward import Pullback, floats_of, pullback, with_floats
from glassfold.core.batches.padding import example
from glassfold.core.losses import Loss, summands
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.pytrees import leaves_of, map_leaves, static
from glassfold.core.semantics.erosion import pulled_parts
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Tree, Type, has_fixed_size
from glassfold.core.values import Value
from glassfold.core.wiring import graph
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError

_POINTS = 16  # on the line between two outputs, at which the loss's gradient is taken


@final
class LossLayer(Primitive):
    """Applies a loss to each row. It exists only while an explanation is made."""

    function: Callable[[Value], jax.Array] = static()

    @property
    def label(self) -> str:
        return "loss"

    @property
    def cod(self) -> Type:
        return Array(1)

    def apply(self, x: Value, rows: Rows) -> Value:
        return jax.vmap(self.function)(x).astype(rows.dtype)[:, None]


def input_network(loss: Loss) -> Network | None:
    """Return the first network that a loss was pulled back through, or None if there is none."""
    if pulled := pulled_parts(loss):
        return pulled[0]
    return next(filter(None, (input_network(each) for _, each in summands(loss))), None)


def network_of(loss: Loss, before: Network, xs: Value) -> Network:
    """Return the layers that compute `loss` from the output of `before`, for the examples `xs`."""
    if pulled := pulled_parts(loss):
        net, inner = pulled
        return net >> network_of(inner, before >> net, xs)
    if input_network(loss):
        terms = [(factor, network_of(each, before, xs)) for factor, each in summands(loss)]
        return graph(lambda *x: sum(factor * term(*x) for factor, term in terms)).init(before.cod)
    if has_fixed_size(before.cod):
        return LossLayer(before.cod, lambda y: loss._value(y))
    ys = before.batch(xs)
    ys = ys if isinstance(ys, list) else [example(ys, row) for row in range(len(leaves_of(ys)[0]))]
    if any(map_leaves(np.shape, y) != map_leaves(np.shape, ys[0]) for y in ys):
        raise GlassfoldError(
            "One loss is explained for all the examples, but their outputs differ in length. "
            "Explain each with its own loss."
        )
    return LossLayer(before.cod, lambda y: loss._value(_without_padding(before.cod, y, ys[0])))


def _without_padding(type_: Type, y: Value, like: Value) -> Value:
    """Cut one padded output down to the form and the lengths of `like`, which a call gave."""
    if isinstance(type_, tuple):
        return tuple(map(_without_padding, type_, y, like))
    if isinstance(type_, Tree):
        values = _without_padding(type_.item, y.values, like.values)
        return replace(like, values=values)
    if isinstance(type_, Seq):
        if isinstance(like, list):
            steps = (map_leaves(lambda a, i=i: a[i], y.values) for i in range(len(like)))
            return [_without_padding(type_.item, *pair) for pair in zip(steps, like, strict=True)]
        return _without_padding(type_.item, y.values, like)
    return y[tuple(map(slice, like.shape))]


def mean_gradient(
    node: LossLayer, rows: Rows, b: Value, x: Value, fb: Value, fx: Value
) -> Pullback:
    """Give DeepLIFT a loss's multipliers: its mean gradient on the line from `b` to `x`.

    For one number that is the rescale rule. What the quadrature misses is shared out along the
    line, so the scores add up for any loss.
    """
    start, change = floats_of(b), jax.tree.map(jnp.subtract, floats_of(x), floats_of(b))
    points, weights = (a.astype(rows.dtype) for a in np.polynomial.legendre.leggauss(_POINTS))

    def gradient(point: jax.Array) -> Value:
        y = jax.tree.map(lambda s, c: s + (point + 1) / 2 * c, start, change)
        return jax.grad(lambda y: node.apply(with_floats(y, x), rows).sum())(y)

    def dot(one: Value, other: Value) -> jax.Array:
        products = jax.tree.map(lambda p, q: (p * q).reshape(len(p), -1).sum(1), one, other)
        return jnp.stack(jax.tree.leaves(products)).sum(0)[:, None]

    def times(column: jax.Array, leaf: jax.Array) -> jax.Array:
        return column.reshape(-1, *[1] * (leaf.ndim - 1)) * leaf

    gradients = jax.vmap(gradient)(jnp.asarray(points))
    mean = jax.tree.map(lambda g: jnp.tensordot(weights / 2, g, 1), gradients)
    missed = fx - fb - dot(mean, change)
    rounding = 4 * np.finfo(rows.dtype).eps * (abs(fx) + abs(fb))
    extra = jnp.where(abs(missed) > rounding, missed / dot(change, change), 0)
    multipliers = jax.tree.map(lambda m, c: m + times(extra, c), mean, change)
    return pullback(lambda m, back: jax.tree.map(lambda a: times(back, a), m), multipliers)
