"""The activations and the maximum in JAX. Primitives import this only when JAX applies them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from glassfold.core.primitives.along import Along

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "erf": jax.lax.erf,
    "ramp": lambda x: jnp.minimum(jax.nn.relu(x), 1),
    "abs": jnp.abs,
    "square": jnp.square,
    "sqrt": jnp.sqrt,
    "reciprocal": jnp.reciprocal,
    "exp": jnp.exp,
    "log": jnp.log,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "sign": jnp.sign,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "round": jnp.rint,
    "trunc": jnp.trunc,
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def maximum(x: jax.Array, axis: int) -> jax.Array:
    return jnp.maximum(*jnp.unstack(x, axis=axis)) if x.shape[axis] == 2 else x.max(axis)


@maximum.defjvp
def _through_the_winner(
    axis: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Differentiate a maximum through the position of its largest entry.

    JAX's own rule finds that position by comparing each entry with the maximum. XLA may compute `x`
    twice and round it differently, and then that rule finds none and divides by zero.
    """
    (x,), (change,) = primals, tangents
    if x.shape[axis] == 2:  # as in pooling, where one comparison is much faster
        first, second = jnp.split(x, 2, axis)
        wins = (second > first) == (jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) == 1)
    else:
        wins = Along(axis, False).winner(x)
    return maximum(x, axis), jnp.where(wins, change, 0).sum(axis)
