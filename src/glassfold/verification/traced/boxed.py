"""Converts between two forms of bounds on a nested value: a (lower, upper) pair of such values, and
one value with a `Box` (a lower and an upper array) in place of each array."""

import jax

from glassfold.core.batches.entries import over
from glassfold.core.primitives.along import Along
from glassfold.core.types import Type
from glassfold.core.values import Padded, Value, live_places
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.relaxations.axes import Axis

jax.tree_util.register_dataclass(Box)


def boxed(type_: Type, lower: Value, upper: Value) -> Value:
    return over(type_, lambda _, *both: Box(*both), lower, upper)


def ends(type_: Type, value: Value) -> tuple[Value, Value]:
    return over(type_, lambda _, b: b.lower, value), over(type_, lambda _, b: b.upper, value)


def axis_of(along: Along, x: Box) -> Axis:
    live = live_places(Padded(x, along.lengths))
    return Axis(
        along.axis, None if live is None else live.reshape(live.shape + (1,) * (x.lower.ndim - 2))
    )
