"""What every primitive has, and the family that an interpretation chooses its rule by."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

import equinox as eqx
import jax

from glassfold.core.paths import Path, spell
from glassfold.core.precision import Float
from glassfold.core.term import Network
from glassfold.core.types import Array, Mismatch, Seq, Type, expect_array
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError

T = TypeVar("T")
Family = Literal["affine", "pointwise", "product", "max", "softmax"]


@dataclass(frozen=True)
class Rows:
    """The examples in flight. Every array of a value has them as its leading axis."""

    count: int
    dtype: Float
    live: jax.Array | None = None  # which rows are real and not padding; None when all are


class Primitive(Network):
    family: ClassVar[Family] = "affine"
    dom: Type = eqx.field(static=True)

    def __check_init__(self) -> None:
        _ = self.cod  # working it out raises Mismatch if `dom` does not suit

    @abc.abstractmethod
    def apply(self, x: Value, rows: Rows) -> Value:
        """The function that this primitive denotes, on each row."""


def rule_for(rules: Mapping[str, T], node: Primitive, path: Path) -> T:
    """An interpretation's rule for the node's kind, or else for its family, or an error."""
    for key in (node.kind, node.family):
        if key in rules:
            return rules[key]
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
