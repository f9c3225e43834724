"""The primitives that are not affine: activations, products, max and softmax."""

from collections.abc import Callable
from typing import ClassVar, final

from glassfold.core.paths import spell
from glassfold.core.primitives.affine import common_array
from glassfold.core.primitives.along import Along
from glassfold.core.primitives.families import Activation, Primitive, Rows, without_axis
from glassfold.core.pytrees import static
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.types import Mismatch, Type, expect_array, expect_arrays
from glassfold.core.values import Value, select
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError, choose
from glassfold.flat_graph.activations import FUNCTIONS


@final
class Pointwise(Activation):
    """Applies one of the named activation functions to each number."""

    kind = "pointwise"
    function: str = static()

    @property
    def cod(self) -> Type:
        choose("activation", self.function, FUNCTIONS)
        return expect_array(self.dom)

    @property
    def label(self) -> str:
        return self.function

    @property
    def has_pole(self) -> bool:
        return FUNCTIONS[self.function].has_pole

    def apply(self, x: Value, rows: Rows) -> Value:
        from glassfold.core.primitives.jax_functions import ACTIVATIONS

        return ACTIVATIONS[self.function](x)


@final
class Custom(Activation):
    """Applies any differentiable Python function to each number. Being code, it cannot be saved."""

    kind = "custom"
    has_pole: ClassVar[bool] = True
    function: Callable[[jax.Array], jax.Array] = static()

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


@final
class Max(Primitive):
    """The maximum along an axis, or over time. An empty sequence gives zeros."""

    kind = "max"
    rounds = False
    axis: int | None = static()

    @property
    def cod(self) -> Type:
        return without_axis(self.dom, self.axis)

    def apply(self, x: Value, rows: Rows) -> Value:
        from glassfold.core.primitives.jax_functions import maximum

        along = Along.of(self, x)
        greatest = maximum(along.lowest_padding(x), along.axis)
        return select(None if along.lengths is None else along.lengths > 0, greatest)


@final
class Softmax(Primitive):
    """Softmax, or its logarithm, along an axis or over time."""

    kind = "softmax"
    axis: int | None = static()
    log: bool = static()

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
