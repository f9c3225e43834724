"""Writes ONNX's comparisons, casts and choices with step functions, for the direct lowering.

A flag is the number 0 or 1, and an integer is a float with a whole value. The importer builds the
same compositions from `COMPARISONS` and `rival_places`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from glassfold.flat_graph.builder import GraphBuilder
from glassfold.formats.onnx.constants import as_ids, exactly
from glassfold.formats.onnx.importing.protobuf import OnnxNode
from glassfold.formats.onnx.messages import dtype_of
from glassfold.formats.onnx.moves import Ids, Operand, need
from glassfold.limits import ARRAY_ENTRIES
from glassfold.ndarrays import Ints


class Comparison(NamedTuple):
    """A comparison of a and b as `activation(sign(a − b))`, or as 1 less that."""

    activation: str
    is_swapped: bool = False  # then it is of b − a
    is_negated: bool = False


COMPARISONS = {
    "Greater": Comparison("relu"),
    "Less": Comparison("relu", is_swapped=True),
    "GreaterOrEqual": Comparison("relu", is_swapped=True, is_negated=True),
    "LessOrEqual": Comparison("relu", is_negated=True),
    "Equal": Comparison("abs", is_negated=True),
}


def rival_places(count: int) -> tuple[Ints, Ints]:
    """For each gap between `count` entries, return the places after it and those before it, with
    repeats to fill a row. The largest entry's index is the number of gaps at which the largest
    entry after it beats the largest before it."""
    gaps, places = np.arange(count - 1)[:, None], np.arange(count - 1)
    return np.maximum(places, gaps) + 1, np.minimum(places, gaps)


def lower(builder: GraphBuilder, node: OnnxNode, operands: list[Any]) -> Ids:
    given = [x for x in operands if x is not None]
    need(any(isinstance(x, Ids) for x in given))
    shapes = ((x.array if isinstance(x, Ids) else x).shape for x in given)
    need(math.prod(np.broadcast_shapes(*shapes)) <= ARRAY_ENTRIES)
    return RULES[node.kind](builder, *operands, **node.attributes)


def _is_whole(x: Operand) -> bool:
    return x.is_whole if isinstance(x, Ids) else x.dtype.kind != "f"


def _negated(builder: GraphBuilder, x: Ints) -> Ints:
    return builder.scale(x, -1.0, 0.0)


def _not(builder: GraphBuilder, x: Operand) -> Ids:
    return Ids(builder.scale(as_ids(builder, x), -1.0, 1.0), True)


def _and(builder: GraphBuilder, x: Operand, y: Operand) -> Ids:
    return Ids(builder.multiply(as_ids(builder, x), as_ids(builder, y)), True)


def _difference(builder: GraphBuilder, x: Operand, y: Operand) -> Ints:
    dtype = builder.rounding.network
    if not isinstance(x, Ids):
        return builder.scale(as_ids(builder, y), -1.0, exactly(x, dtype))
    if isinstance(y, Ids):
        return builder.add([x.array, _negated(builder, y.array)])
    if y.any():
        return builder.scale(x.array, 1.0, -exactly(y, dtype))
    return np.broadcast_arrays(x.array, y)[0]


def _compare(how: Comparison, builder: GraphBuilder, x: Operand, y: Operand) -> Ids:
    difference = _difference(builder, *((y, x) if how.is_swapped else (x, y)))
    flags = Ids(builder.activate(builder.activate(difference, "sign"), how.activation), True)
    return _not(builder, flags) if how.is_negated else flags


def _where(builder: GraphBuilder, flags: Ids, x: Operand, y: Operand) -> Ids:
    def part(flags: Ints, side: Operand) -> Ints:
        if isinstance(side, Ids):
            return builder.multiply(flags, side.array)
        return builder.scale(flags, exactly(side, builder.rounding.network), 0.0)

    parts = part(flags.array, x), part(_not(builder, flags).array, y)
    return Ids(builder.add(parts), _is_whole(x))


def _cast(builder: GraphBuilder, x: Ids, *, to: int) -> Ids:
    dtype = dtype_of(to)
    if dtype == np.bool_:
        return Ids(builder.activate(builder.activate(x.array, "sign"), "abs"), True)
    if dtype in (np.int32, np.int64):
        return Ids(x.array if x.is_whole else builder.activate(x.array, "trunc"), True)
    need(dtype == builder.rounding.network)
    return Ids(x.array)


def _extreme(is_least: bool, builder: GraphBuilder, *xs: Operand) -> Ids:
    each = np.array(np.broadcast_arrays(*(as_ids(builder, x) for x in xs)))
    if is_least:
        return Ids(
            _negated(builder, builder.greatest(_negated(builder, each), 0)), _is_whole(xs[0])
        )
    return Ids(builder.greatest(each, 0), _is_whole(xs[0]))


def _clip(builder: GraphBuilder, x: Operand, low: Any = None, high: Any = None) -> Ids:
    for is_least, limit in (False, low), (True, high):
        if limit is not None:
            need(isinstance(limit, Ids) or np.all(abs(limit) < 1e30))  # no limit is the importer's
            x = _extreme(is_least, builder, x, limit)
    need(isinstance(x, Ids))
    return Ids(as_ids(builder, x), _is_whole(x))


def _place_of_extreme(
    is_least: bool,
    builder: GraphBuilder,
    x: Ids,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Ids:
    count = x.array.shape[axis]
    need(count > 1 and x.array.size * count <= ARRAY_ENTRIES)
    rows = np.moveaxis(_negated(builder, x.array) if is_least else x.array, axis, -1)
    after, before = (Ids(builder.greatest(rows[..., at], -1)) for at in rival_places(count))
    how = COMPARISONS["GreaterOrEqual" if select_last_index else "Greater"]
    places = builder.sum(_compare(how, builder, after, before).array, -1)
    return Ids(np.expand_dims(places, axis) if keepdims else places, True)


RULES: dict[str, Callable[..., Ids]] = {
    **{kind: partial(_compare, how) for kind, how in COMPARISONS.items()},
    "Not": _not,
    "And": _and,
    "Or": lambda builder, x, y: _not(builder, _and(builder, _not(builder, x), _not(builder, y))),
    "Where": _where,
    "Cast": _cast,
    "Max": partial(_extreme, False),
    "Min": partial(_extreme, True),
    "Clip": _clip,
    "ArgMax": partial(_place_of_extreme, False),
    "ArgMin": partial(_place_of_extreme, True),
}
ON_WHOLE_NUMBERS = {*RULES, "Add", "Sub", "Mul", "Neg", "Abs", "Sign"}  # they mean the same there
