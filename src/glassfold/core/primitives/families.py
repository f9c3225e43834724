"""The base classes (families) of the primitives, by which attribution and bounds choose rules.

The families are `Affine`, `Activation`, and `Product`, `MatMul`, `Max` and `Softmax`, which have
one member each. A primitive of no family can be run, and cannot be explained or bounded.
"""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from glassfold.core.paths import Path, spell
from glassfold.core.precision import Float
from glassfold.core.pytrees import static
from glassfold.core.term import Network
from glassfold.core.types import Array, Mismatch, Seq, Type, expect_array
from glassfold.core.values import Value
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """Describes the batch being run: its number of rows, its dtype and which rows are real."""

    count: int
    dtype: Float
    live: jax.Array | None = None  # which rows are real and not padding; None when all are


class Primitive(Network):
    """One indivisible operation of a network. `dom` is the type of its input."""

    rounds: ClassVar[bool] = True  # false if each output is a copy of an input or of a weight
    dom: Type = static()

    def __check_init__(self) -> None:
        _ = self.cod  # working it out raises Mismatch if `dom` does not suit

    @abc.abstractmethod
    def apply(self, x: Value, rows: Rows) -> Value:
        """Apply this primitive to each row of `x`."""


class Affine(Primitive):
    """A primitive that computes `x ↦ Ax + b`, with a token read as its one-hot vector."""


class Move(Affine):
    """A primitive that only copies or rearranges numbers, so it can be applied to bounds too."""

    rounds = False


class Lookup(Affine):
    """A primitive that maps token i to row i of a matrix, as an embedding does."""

    rounds = False


class Summing(Affine):
    """A primitive whose outputs are weighted sums of its inputs, plus a bias."""


class ElementwiseAffine(Summing):
    """A primitive that scales and shifts each number separately."""


class Activation(Primitive):
    """A primitive that applies a function `ℝ → ℝ` to each number."""


def rule_for(rules: Mapping[type, T], node: Primitive, path: Path) -> T:
    """Look up a primitive's rule by its class, or else by its nearest base class in `rules`."""
    for family in type(node).__mro__:
        if family in rules:
            return rules[family]
    raise GlassfoldError(
        f"There is no rule here for {node.label}, at {spell(path)}. This method does not support "
        "that layer, so replace it with built-in layers."
    )


def without_axis(dom: Type, axis: int | None) -> Array:
    """Return the input type `dom` without one axis, as after a sum. `None` is a Seq's time axis."""
    if axis is None:
        if not (isinstance(dom, Seq) and isinstance(dom.item, Array)):
            raise Mismatch("a Seq of Arrays")
        return dom.item
    shape = expect_array(dom, least_rank=axis + 1).shape
    return Array(*shape[:axis], *shape[axis + 1 :])


def axis_of(dom: Type, axis: int | None) -> int | None:
    """Resolve an `axis` argument to a non-negative axis, or to None for a sequence's time.

    The default is time for a Seq, and the last axis of an Array.
    """
    if axis is None and isinstance(dom, Seq):
        return None
    axis = -1 if axis is None else axis
    return axis % len(expect_array(dom, least_rank=max(axis + 1, -axis)).shape)
