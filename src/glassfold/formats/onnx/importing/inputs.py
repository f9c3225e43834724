"""A file's inputs as types, and as the views that its graph starts from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from glassfold.core.precision import DOUBLE, SINGLE
from glassfold.core.types import Array, Seq, Token, Type
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.masks import mask_of
from glassfold.formats.onnx.importing.operators import OPERATORS
from glassfold.formats.onnx.importing.protobuf import needed_nodes
from glassfold.formats.onnx.importing.views import (
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Refusal,
    View,
    World,
    as_array,
    stepwise,
)
from glassfold.formats.onnx.runtime import declared_inputs
from glassfold.layers.transformer import transpose

HINTS = {
    MIXES_EXAMPLES: "If the batch is not first, give gf.from_onnx its batch_axis, or None.",
    MIXES_STEPS: "To fix the length, give gf.from_onnx the shape of one example.",
}
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_CUTS = ("Gather", "Slice", "Split", "SplitToSequence", "Add")


class Input(NamedTuple):
    name: str
    batch_axis: int | None
    examples: int | None  # None where the size is free
    shape: list[int | None]
    dtype: Any
    tokens: int | None = None
    is_mask: bool = False

    @property
    def has_channels_first(self) -> bool:
        return None in self.shape[1:]

    def type(self) -> Type:
        if self.tokens:
            is_many = math.prod(n or 2 for n in self.shape) > 1
            return Seq(Token(self.tokens)) if is_many else Token(self.tokens)
        if self.has_channels_first:
            return Seq(Seq(Array()))
        sizes = [size for size in self.shape if size]
        return Seq(Array(*sizes)) if None in self.shape else Array(*sizes)

    def numbered(self, world: World, steps: int) -> np.ndarray:
        """The ids of its entries, with time as the first axis of an example's storage."""
        shape = [size or steps for size in self.shape]
        check_entries(count := world.examples * math.prod(shape))
        if self.has_channels_first:
            ids = np.arange(count).reshape(world.examples, *shape[::-1]).swapaxes(1, 2)
        else:
            ids = np.arange(count).reshape(world.examples, *shape)
        return ids[0] if self.batch_axis is None else np.moveaxis(ids, 0, self.batch_axis)

    def view(self, world: World, wire: Wire, steps: int) -> View:
        if self.has_channels_first:
            channels = self.shape[0] or 0
            wire = stepwise(lambda step: as_array(step, channels), [transpose(wire)], [True])
        length = (
            (steps if None in self.shape else self.shape[0]) if isinstance(wire.type, Seq) else 1
        )
        is_whole = not self.tokens and self.dtype not in (SINGLE, DOUBLE)
        x = View(wire, self.numbered(world, steps), length or 1, is_whole=is_whole)
        return mask_of(world, x, np.array([False, True]), self.dtype) if self.is_mask else x


def sizes_of(given: onnx.ValueInfoProto) -> list[int | None]:
    """None where an axis is free."""
    dims = given.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims]


def input_of(
    given: onnx.ValueInfoProto,
    graph: onnx.GraphProto,
    batch_axis: int | None,
    shape: Sequence[int] | None,
    codes_as_numbers: bool,
) -> Input:
    tensor, name = given.type.tensor_type, given.name
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else "no tensor"
    if dtype not in (SINGLE, DOUBLE, np.int32, np.int64, np.bool_):
        raise Refusal(f"its input {name!r} is {dtype}, and not float32, float64, tokens or a mask")
    if 0 in (sizes := sizes_of(given)):
        raise Refusal(f"its input {name!r} is empty")
    if not tensor.HasField("shape") and shape is not None:
        sizes = [None] * (len(shape) + (batch_axis is not None))
    elif not tensor.HasField("shape") or (batch_axis is not None and batch_axis >= len(sizes)):
        raise Refusal(f"its input {name!r} has no batch axis. {HINTS[MIXES_EXAMPLES][:-1]}")
    examples = 1 if batch_axis is None else sizes.pop(batch_axis)
    if shape is not None:
        if len(shape) != len(sizes) or any(
            own not in (None, n) for own, n in zip(sizes, shape, strict=True)
        ):
            own = ", ".join(str(size or "any") for size in sizes)
            raise Refusal(f"an example has the shape ({own}), and not {tuple(shape)}")
        sizes = list(Array(*shape).shape)
    found = Input(name, batch_axis, examples, sizes, dtype)
    is_whole = np.dtype(dtype).kind != "f" and not codes_as_numbers
    if found.has_channels_first and (len(sizes) > 2 or sizes[0] is None or is_whole):
        raise Refusal(
            "only the first axis of an example may be free, or the second of two. "
            + HINTS[MIXES_STEPS][:-1]
        )
    if not is_whole:
        return found
    if any(size != 1 for size in sizes[1:]):
        raise Refusal(
            f"its input {name!r} is whole numbers, but not one token or a sequence of them"
        )
    tokens = None if dtype == np.bool_ else _vocabulary(name, graph)
    if tokens is None and dtype != np.bool_ and not _is_like_a_mask(sizes, graph):
        raise Refusal(f"its input {name!r} is whole numbers, but they are looked up in no table")
    return found._replace(tokens=tokens or 2, is_mask=tokens is None)


def _is_like_a_mask(sizes: list[int | None], graph: onnx.GraphProto) -> bool:
    """It is as long as an input that it could be the mask of. One number for each example is more
    likely a length."""
    others = [
        sizes_of(given)
        for given in graph.input
        if given.type.tensor_type.elem_type in _FLOATS or _vocabulary(given.name, graph)
    ]
    return bool(sizes) and any(sizes[0] in own for own in others)


def _vocabulary(name: str, graph: onnx.GraphProto) -> int | None:
    """The rows of the smallest table that all these whole numbers are looked up in; or where each
    column has a table, of the largest."""
    rows = {t.name: t.dims[0] for t in graph.initializer if t.dims}
    is_cut, counts = {name: False}, dict[bool, list[int]]({False: [], True: []})
    for node in needed_nodes(graph)[0]:
        first, second = [*node.inputs, "", ""][:2]
        if node.kind == "Constant" and getattr(node.attributes.get("value"), "dims", None):
            rows[node.outputs[0]] = node.attributes["value"].dims[0]
        elif node.kind == "Identity" and first in rows:
            rows[node.outputs[0]] = rows[first]
        elif node.kind == "Gather" and second in is_cut and first in rows:
            counts[is_cut[second]].append(rows[first])
        elif node.kind == "Equal":
            if first in is_cut and rows.get(second, 0) > 1:  # which makes one-hot vectors
                counts[is_cut[first]].append(rows[second])
        elif node.kind in OPERATORS and OPERATORS[node.kind].takes_tokens:
            carrier = second if node.kind == "Add" and second in is_cut else first
            if carrier in is_cut:
                is_cut |= dict.fromkeys(node.outputs, is_cut[carrier] or node.kind in _CUTS)
    return min(counts[False], default=None) or max(counts[True], default=None)


def with_flags_for_blanks(model: onnx.ModelProto) -> dict[int, int]:
    """Where the graph asks if an input is NaN, it is made to read a further input, since no box
    holds NaN. Gives the entry of the flag for each entry that has one."""
    graph, declared = model.graph, declared_inputs(model)
    sizes = [math.prod(size or 1 for size in sizes_of(given)[1:]) for given in declared]
    flags: dict[int, int] = {}
    for i, given in enumerate(declared):
        tests = [n for n in graph.node if n.op_type == "IsNaN" and n.input[:] == [given.name]]
        for node in tests:
            node.op_type, node.input[0] = "Identity", f"{given.name} is blank"
        if tests:
            graph.input.append(given)
            graph.input[-1].name = tests[0].input[0]
            graph.input[-1].type.tensor_type.elem_type = onnx.TensorProto.BOOL
            flags |= {sum(sizes[:i]) + n: sum(sizes) + len(flags) + n for n in range(sizes[i])}
    return flags
