"""Writes ONNX's comparisons, casts and choices with step functions, for the direct lowering.

A flag is the number 0 or 1, and an integer is a float with a whole value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from glassfold.flat_graph.builder import GraphBuilder
from glassfold.formats.onnx.choosing import COMPARISONS, Comparison
from glassfold.formats.onnx.constants import as_ids, exactly
from glassfold.formats.onnx.importing.protobuf import OnnxNode
from glassfold.formats.onnx.messages import dtype_of
from glassfold.formats.onnx.moves import Ids, Operand, need
from glassfold.limits import ARRAY_ENTRIES
from glassfold.ndarrays import Ints


def lower(builder: GraphBuilder, node: OnnxNode, operands: list[Any]) -> Ids:
    given = [x for x in operands if x is not None]
    need(any(isinstance(x, Ids) for x in given))
    shapes = (x.shape for x in given)
    need(math.prod(np.broadcast_shapes(*shapes)) <= ARRAY_ENTRIES)
    return RULES[node.kind](builder, *operands, **node.attributes)


def is_whole(x: Operand) -> bool:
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
    return Ids(builder.add(parts), is_whole(x))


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
        return Ids(_negated(builder, builder.greatest(_negated(builder, each), 0)), is_whole(xs[0]))
    return Ids(builder.greatest(each, 0), is_whole(xs[0]))


def _clip(builder: GraphBuilder, x: Operand, low: Any = None, high: Any = None) -> Ids:
    for is_least, limit in (False, low), (True, high):
        if limit is not None:
            need(isinstance(limit, Ids) or np.all(abs(limit) < 1e30))  # no limit is the importer's
            x = _extreme(is_least, builder, x, limit)
    need(isinstance(x, Ids))
    return Ids(as_ids(builder, x), is_whole(x))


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
}
