"""The primitives that are not affine: activations, products, max and softmax."""

import functools
from collections.abc import Callable
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp

from glassfold.core.paths import spell
from glassfold.core.primitives.affine import common_array
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Activation, Primitive, Rows, without_axis
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.types import Mismatch, Type, expect_array, expect_arrays
from glassfold.core.values import Value, select
from glassfold.errors import GlassfoldError, choose
from glassfold.flat_graph.activations import FUNCTIONS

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
}


@final
class Pointwise(Activation):
    """Applies one of the named activation functions to each number."""

    kind = "pointwise"
    function: str = eqx.field(static=True)

    @property
    def cod(self) -> Type:
        choose("activation", self.function, ACTIVATIONS)
        return expect_array(self.dom)

    @property
    def label(self) -> str:
        return self.function

    @property
    def has_pole(self) -> bool:
        return FUNCTIONS[self.function].has_pole

    def apply(self, x: Value, rows: Rows) -> Value:
        return ACTIVATIONS[self.function](x)


@final
class Custom(Activation):
    """Applies any differentiable Python function to each number. Being code, it cannot be saved."""

    kind = "custom"
    has_pole: ClassVar[bool] = True
    function: Callable[[jax.Array], jax.Array] = eqx.field(static=True)

    @property
    def cod(self) -> Type:
        return expect_array(self.dom)

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "custom")

    def apply(self, x: Value, rows: Rows) -> Value:
        return jax.vmap(self.function)(x.ravel()).reshape(x.shape).astype(x.dtype)


def check_no_code(net: Network, verb: str, file: str) -> None:
    """Refuse to write a network that has a Python function as an activation to a file."""
    for path, node in nodes(net):
        if isinstance(node, Custom):
            raise GlassfoldError(
                f"Cannot {verb} {spell(path)}: its activation {node.label} is Python code, which "
                f"{file} cannot hold. Use a named activation, or build it from layers with "
                "gf.graph."
            )


@final
class Product(Primitive):
    """Multiplies `(gate, signal)` entry by entry. LRP gives all the relevance to the signal."""

    kind = "product"

    @property
    def cod(self) -> Type:
        if len(expect_arrays(self.dom)) != 2:
            raise Mismatch("a pair of Arrays")
        return common_array(self.dom)

    def apply(self, x: Value, rows: Rows) -> Value:
        gate, signal = x
        return gate * signal


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maximum(x: jax.Array, axis: int) -> jax.Array:
    return jnp.maximum(*jnp.unstack(x, axis=axis)) if x.shape[axis] == 2 else x.max(axis)


@_maximum.defjvp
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
    return _maximum(x, axis), jnp.where(wins, change, 0).sum(axis)


@final
class Max(Primitive):
    """The maximum along an axis, or over time. An empty sequence gives zeros."""

    kind = "max"
    rounds = False
    axis: int | None = eqx.field(static=True)

    @property
    def cod(self) -> Type:
        return without_axis(self.dom, self.axis)

    def apply(self, x: Value, rows: Rows) -> Value:
        along = Along.of(self, x)
        greatest = _maximum(along.lowest_padding(x), along.axis)
        return select(None if along.lengths is None else along.lengths > 0, greatest)


@final
class Softmax(Primitive):
    """Softmax, or its logarithm, along an axis or over time."""

    kind = "softmax"
    axis: int | None = eqx.field(static=True)
    log: bool = eqx.field(static=True)

    @property
    def cod(self) -> Type:
        without_axis(self.dom, self.axis)
        return self.dom

    @property
    def label(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def apply(self, x: Value, rows: Rows) -> Value:
        normalise = jax.nn.log_softmax if self.log else jax.nn.softmax
        along = Along.of(self, x)
        return along.like(along.masked(normalise(along.lowest_padding(x), axis=along.axis)))
