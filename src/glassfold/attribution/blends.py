"""Interpolate between tokens' embeddings, so that attribution can treat tokens as numbers."""

from typing import final

import numpy as np

from glassfold.core.batches.entries import flat, live_entries, over
from glassfold.core.precision import Float
from glassfold.core.primitives.affine import Mask, Tokens, Zeros
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.routing import Positions
from glassfold.core.pytrees import Pytree, is_traced
from glassfold.core.semantics.walk import Scope
from glassfold.core.types import Token, Type
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax, jnp
from glassfold.ndarrays import Bools

ABSENT = -1  # a baseline's token that stands for no token, with an embedding of zeros


@final
class Blend(Pytree):
    """A token whose embedding is interpolated between those of two tokens, `other` and `token`.

    The field `presence` is the interpolation weight: 0 gives `other`, and 1 gives `token`.
    """

    token: jax.Array
    other: jax.Array
    presence: jax.Array


def interpolate(type_: Type, baseline: Value, x: Value, share: Value) -> Value:
    """Return the input that lies, entry by entry, `share` of the way from the baseline to `x`."""

    def blend(atom: Type, x: jax.Array, baseline: jax.Array, share: jax.Array) -> jax.Array | Blend:
        if isinstance(atom, Token):
            return Blend(x, baseline, share)
        between = share * x + (1 - share) * baseline
        # A missing value (NaN) on one side must not spread to the other.
        return jnp.where(jnp.isnan(between), jnp.where(share == 0, baseline, x), between)

    return over(type_, blend, x, baseline, share)


def endpoints(type_: Type, baseline: Value, x: Value, dtype: Float) -> tuple[Value, Value]:
    """Return the baseline and `x`, with each token as one end of an interpolation (a `Blend`)."""

    def end(presence: int) -> Value:
        def blend(atom: Type, x: jax.Array, baseline: jax.Array) -> jax.Array | Blend:
            if isinstance(atom, Token):
                return Blend(x, baseline, jnp.full(x.shape, presence, dtype))
            return x if presence else baseline

        return over(type_, blend, x, baseline)

    return end(0), end(1)


def amount(value: jax.Array | Blend) -> jax.Array:
    """Return an array unchanged, or the interpolation weight of a `Blend` of two tokens.

    Attribution takes its gradients with respect to these numbers.
    """
    return value.presence if isinstance(value, Blend) else value


def apply(node: Primitive, x: Value, rows: Rows) -> Value:
    """Apply a primitive to a value in which tokens are interpolated (each is a `Blend`).

    A blend's embedding is the weighted mean of its two tokens' embeddings.
    """
    if isinstance(node, Mask):  # a token that is merely taken away leaves its mask as it was
        tokens = x.token, jnp.where(x.other == ABSENT, x.token, x.other)
        present, other = (node.apply(token, rows) for token in tokens)
        return jnp.where(present == other, present, other + x.presence[:, None] * (present - other))
    if isinstance(node.dom, Token):
        other = node.apply(jnp.maximum(x.other, 0), rows)
        other = jnp.where(x.other[:, None] == ABSENT, 0, other)
        return x.presence[:, None] * node.apply(x.token, rows) + (1 - x.presence[:, None]) * other
    y = node.apply(x, rows)
    is_made = isinstance(node, Zeros | Tokens | Positions)
    return endpoints(node.cod, y, y, rows.dtype)[1] if is_made else y


def blend_rule(node: Primitive, x: Value, scope: Scope) -> Value:
    return apply(node, x, scope.rows)


LARGEST = 2**31 - 1  # the index that stands for the largest output


def numbers_of(cod: Type, y: Value) -> tuple[jax.Array, jax.Array]:
    """Flatten an output to rows × entries, with a mask that leaves out padding and tokens."""

    def number(atom: Type, leaf: jax.Array) -> jax.Array:
        return amount(leaf)

    def is_number(atom: Type, leaf: jax.Array) -> Bools:
        return np.full((1, *amount(leaf).shape[1:]), not isinstance(atom, Token))

    values = over(cod, number, y)
    return flat(cod, values), live_entries(cod, values) & flat(cod, over(cod, is_number, y))


def select_output(cod: Type, y: Value, index: Numeric) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Select the entry at `index` in each row of the network's output `y`, not counting padding.

    Return a one-hot mask of the entry, its index from 0 (or −1 if the row lacks it), and its value.
    """
    values, real = numbers_of(cod, y)
    # XLA aborts on jnp.cumsum of some constants.
    count, ones = real.sum(1, dtype=np.int32), real.astype(np.int32)
    seen = jax.lax.associative_scan(jnp.add, ones, axis=1) if is_traced(real) else ones.cumsum(1)
    order = jnp.broadcast_to(seen.astype(np.int32) - 1, values.shape)
    largest = jnp.argmax(jnp.where(real, values, -jnp.inf), axis=1, keepdims=True)
    index = jnp.where(index < 0, index + count, index)
    index = jnp.where(index == LARGEST, jnp.take_along_axis(order, largest, 1)[:, 0], index)
    mask = real & (order == index[:, None])
    return mask, jnp.where(mask.any(1), index, -1), jnp.where(mask, values, 0).sum(1)
