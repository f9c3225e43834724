"""What every primitive has, and the families that an interpretation chooses its rule by.

The families are `Affine`, `Activation`, and `Product`, `MatMul`, `Max` and `Softmax`, which have
one member each. A primitive of no family can be run, and every other interpretation refuses it.
"""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import equinox as eqx
import jax

from glassfold.core.paths import Path, spell
from glassfold.core.precision import Float
from glassfold.core.term import Network
from glassfold.core.types import Array, Mismatch, Seq, Type, expect_array
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """The examples in flight. Every array of a value has them as its leading axis."""

    count: int
    dtype: Float
    live: jax.Array | None = None  # which rows are real and not padding; None when all are


class Primitive(Network):
    rounds: ClassVar[bool] = True  # false if each output is a copy of an input or of a weight
    dom: Type = eqx.field(static=True)

    def __check_init__(self) -> None:
        _ = self.cod  # working it out raises Mismatch if `dom` does not suit

    @abc.abstractmethod
    def apply(self, x: Value, rows: Rows) -> Value:
        """The function that this primitive denotes, on each row."""


class Affine(Primitive):
    """`x ↦ Ax + b`, with a token read as its one-hot vector."""


class Move(Affine):
    """It only copies numbers, so it means the same on bounds, or on any other values."""

    rounds = False


class Lookup(Affine):
    """A token's row of a table."""

    rounds = False


class Summing(Affine):
    """Each output is a sum of inputs, each times a constant, and of a bias."""


class Scaling(Summing):
    """A is diagonal."""


class Activation(Primitive):
    """A function `ℝ → ℝ`, on each number."""


def rule_for(rules: Mapping[type, T], node: Primitive, path: Path) -> T:
    """An interpretation's rule for the node's class, or else for its nearest family."""
    for family in type(node).__mro__:
        if family in rules:
            return rules[family]
    raise GlassfoldError(f"There is no rule here for {node.label}, at {spell(path)}.")


def without_axis(dom: Type, axis: int | None) -> Array:
    """What is left after reducing an Array along an axis, or a Seq along time (`None`)."""
    if axis is None:
        if not (isinstance(dom, Seq) and isinstance(dom.item, Array)):
            raise Mismatch("a Seq of Arrays")
        return dom.item
    shape = expect_array(dom, least_rank=axis + 1).shape
    return Array(*shape[:axis], *shape[axis + 1 :])


def axis_of(dom: Type, axis: int | None) -> int | None:
    """An axis counted from 0. By default that is time for a Seq and the last axis of an Array."""
    if axis is None and isinstance(dom, Seq):
        return None
    axis = -1 if axis is None else axis
    return axis % len(expect_array(dom, least_rank=max(axis + 1, -axis)).shape)
