"""Describes an ONNX file's inputs: their types in glassfold, and their layout in a batch."""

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
    TraceContext,
    UnsupportedGraph,
    View,
    as_array,
    map_steps,
)
from glassfold.formats.onnx.runtime import declared_inputs
from glassfold.layers.transformer import transpose

HINTS = {
    MIXES_EXAMPLES: "If the batch is not first, give gf.from_onnx its batch_axis, or None.",
    MIXES_STEPS: "To fix the length, give gf.from_onnx the shape of one example.",
}
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_CUTS = ("Gather", "Slice", "Split", "SplitToSequence", "Add")


class GraphInput(NamedTuple):
    """One input of an ONNX graph. `shape` is that of one example, with None for a dynamic axis."""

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

    def entry_ids(self, trace: TraceContext, steps: int) -> np.ndarray:
        """Return an array in the ONNX input's shape that gives each position's flat index.

        The indices count by example, then by time step, then by entry.
        """
        shape = [size or steps for size in self.shape]
        check_entries(count := trace.examples * math.prod(shape))
        if self.has_channels_first:
            ids = np.arange(count).reshape(trace.examples, *shape[::-1]).swapaxes(1, 2)
        else:
            ids = np.arange(count).reshape(trace.examples, *shape)
        return ids[0] if self.batch_axis is None else np.moveaxis(ids, 0, self.batch_axis)

    def view(self, trace: TraceContext, wire: Wire, steps: int) -> View:
        if self.has_channels_first:
            channels = self.shape[0] or 0
            wire = map_steps(lambda step: as_array(step, channels), [transpose(wire)], [True])
        length = (
            (steps if None in self.shape else self.shape[0]) if isinstance(wire.type, Seq) else 1
        )
        is_whole = not self.tokens and self.dtype not in (SINGLE, DOUBLE)
        x = View(wire, self.entry_ids(trace, steps), length or 1, is_whole=is_whole)
        return mask_of(trace, x, np.array([False, True]), self.dtype) if self.is_mask else x


def sizes_of(given: onnx.ValueInfoProto) -> list[int | None]:
    """Return the declared size of each axis of an ONNX tensor, with None for a dynamic one."""
    dims = given.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims]


def input_of(
    given: onnx.ValueInfoProto,
    graph: onnx.GraphProto,
    batch_axis: int | None,
    shape: Sequence[int] | None,
    codes_as_numbers: bool,
) -> GraphInput:
    """Describe a declared input as numbers, tokens or a mask, or refuse it."""
    tensor, name = given.type.tensor_type, given.name
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else "no tensor"
    if dtype not in (SINGLE, DOUBLE, np.int32, np.int64, np.bool_):
        raise UnsupportedGraph(
            f"its input {name!r} is {dtype}, and not float32, float64, tokens or a mask"
        )
    if 0 in (sizes := sizes_of(given)):
        raise UnsupportedGraph(f"its input {name!r} is empty")
    if not tensor.HasField("shape") and shape is not None:
        sizes = [None] * (len(shape) + (batch_axis is not None))
    elif not tensor.HasField("shape") or (batch_axis is not None and batch_axis >= len(sizes)):
        raise UnsupportedGraph(
            f"its input {name!r} has no batch axis. {HINTS[MIXES_EXAMPLES][:-1]}"
        )
    examples = 1 if batch_axis is None else sizes.pop(batch_axis)
    if shape is not None:
        if len(shape) != len(sizes) or any(
            size not in (None, n) for size, n in zip(sizes, shape, strict=True)
        ):
            declared = ", ".join(str(size or "any") for size in sizes)
            raise UnsupportedGraph(f"an example has the shape ({declared}), and not {tuple(shape)}")
        sizes = list(Array(*shape).shape)
    spec = GraphInput(name, batch_axis, examples, sizes, dtype)
    is_whole = np.dtype(dtype).kind != "f" and not codes_as_numbers
    if spec.has_channels_first and (len(sizes) > 2 or sizes[0] is None or is_whole):
        raise UnsupportedGraph(
            "only the first axis of an example may be free, or the second of two. "
            + HINTS[MIXES_STEPS][:-1]
        )
    if not is_whole:
        return spec
    if any(size != 1 for size in sizes[1:]):
        raise UnsupportedGraph(
            f"its input {name!r} is whole numbers, but not one token or a sequence of them"
        )
    tokens = None if dtype == np.bool_ else _infer_token_count(name, graph)
    if tokens is None and dtype != np.bool_ and not _is_like_a_mask(sizes, graph):
        raise UnsupportedGraph(
            f"its input {name!r} is whole numbers, but they are looked up in no table"
        )
    return spec._replace(tokens=tokens or 2, is_mask=tokens is None)


def _is_like_a_mask(sizes: list[int | None], graph: onnx.GraphProto) -> bool:
    """Tell whether an integer input could be a padding mask, being as long as another input.

    An input with one integer for each example is more likely a sequence length.
    """
    others = [
        sizes_of(given)
        for given in graph.input
        if given.type.tensor_type.elem_type in _FLOATS or _infer_token_count(given.name, graph)
    ]
    return bool(sizes) and any(sizes[0] in other for other in others)


def _infer_token_count(name: str, graph: onnx.GraphProto) -> int | None:
    """Infer an input's vocabulary size from the embedding tables that it indexes.

    The size is the row count of the smallest table that the whole input indexes. If each column
    indexes a table of its own, the largest table counts. Return None if no table is indexed.
    """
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


def add_missing_flags(model: onnx.ModelProto) -> dict[int, int]:
    """Replace each IsNaN test of an input by a new input that flags the missing values.

    Proofs need this, since an interval cannot hold NaN. The result maps the position of each input
    entry to the position of its flag.
    """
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
