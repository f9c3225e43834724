"""`gf.from_onnx`: the file's inputs as types, and its graph as a term.

The graph is evaluated with its free axes at one pair of sizes, and again at another. It is taken
to work at all sizes only if both give the same term.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, helper

from glassfold.core.combinators import Graph, chain
from glassfold.core.precision import DOUBLE, SINGLE, Float
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Type
from glassfold.core.wiring import Wire, Wires, graph
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike
from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.interpreter import evaluated, unsupported
from glassfold.formats.onnx.importing.operators import OPERATORS
from glassfold.formats.onnx.importing.protobuf import needed_nodes, read_model
from glassfold.formats.onnx.importing.views import (
    MISFIT,
    MIXES_EXAMPLES,
    MIXES_STEPS,
    Refusal,
    View,
    World,
    lifted,
    moved,
    settled,
)
from glassfold.formats.sizes import check_size

OLDEST_OPSET, _NEWEST_OPSET = 7, onnx.defs.onnx_opset_version()
_TRIALS = (2, 11), (3, 19)  # examples and steps
_HINTS = {
    MIXES_EXAMPLES: "If the batch is not first, give gf.from_onnx its batch_axis, or None.",
    MIXES_STEPS: "To fix the length, give gf.from_onnx the shape of one example.",
}


class _Input(NamedTuple):
    name: str
    examples: int | None  # None where the size is free
    shape: list[int | None]
    dtype: Any
    tokens: int | None

    def type(self) -> Type:
        if self.tokens:
            is_many = math.prod(n or 2 for n in self.shape) > 1
            return Seq(Token(self.tokens)) if is_many else Token(self.tokens)
        sizes = [size for size in self.shape if size]
        return Seq(Array(*sizes)) if None in self.shape else Array(*sizes)


def imported(
    path: PathLike, batch_axis: int | None, shape: Sequence[int] | None, is_guess: bool = False
) -> Network:
    """If the batch axis `is_guess`, the inputs may turn out to have none."""
    model = read_model(path)
    batch_axis = None if batch_axis is None else whole_number("batch_axis", batch_axis, least=0)
    constants = {tensor.name for tensor in model.graph.initializer}
    declared = [given for given in model.graph.input if given.name not in constants]
    if is_guess:
        return _as_it_fits(model, path, declared)
    are_vectors = all(len(own) <= 1 and None not in own for own in map(_sizes, declared))
    if batch_axis == 0 and shape is None and are_vectors:
        return _batched_or_whole(model, path, declared)
    return _network(model, path, declared, batch_axis, shape)


def _as_it_fits(model: ModelProto, path: PathLike, declared: list[onnx.ValueInfoProto]) -> Network:
    shapes = [*map(_sizes, declared)]
    if any(None in own[1:] for own in shapes):  # sequences
        return _network(model, path, declared, 0, None)
    if shapes and all(own[:1] == [None] for own in shapes):
        try:
            return _network(model, path, declared, 0, None)
        except GlassfoldError as error:
            if MISFIT not in str(error):  # else it may call its batch free, and yet need it to be 1
                raise
    for given, own in zip(declared, shapes, strict=True):
        if own[:1] == [None]:
            given.type.tensor_type.shape.dim[0].dim_value = 1
    if any(len(own) == 1 and own[0] not in (None, 1) for own in shapes):  # a vector is no batch
        return _network(model, path, declared, None, None)
    return _batched_or_whole(model, path, declared)


def _batched_or_whole(
    model: ModelProto, path: PathLike, declared: list[onnx.ValueInfoProto]
) -> Network:
    with contextlib.suppress(GlassfoldError):
        return _network(model, path, declared, 0, None)
    return _network(model, path, declared, None, None)


def _sizes(given: onnx.ValueInfoProto) -> list[int | None]:
    """None where an axis is free."""
    dims = given.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims]


def _network(
    model: ModelProto,
    path: PathLike,
    declared: list[onnx.ValueInfoProto],
    batch_axis: int | None,
    shape: Sequence[int] | None,
) -> Network:
    opset = max(
        (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=OLDEST_OPSET
    )
    try:
        if missing := sorted(set(unsupported(model.graph, {given.name for given in declared}))):
            raise Refusal(f"these are not supported: {'; '.join(missing)}")
        if not OLDEST_OPSET <= opset <= _NEWEST_OPSET:
            raise Refusal(f"its opset is {opset}, and not from {OLDEST_OPSET} to {_NEWEST_OPSET}")
        if not declared or (shape is not None and len(declared) > 1):
            raise Refusal("a shape needs a file with one input" if declared else "it has no input")
        inputs = [_input(given, model.graph, batch_axis, shape) for given in declared]
        is_free = any(None in (given.examples, *given.shape) for given in inputs)
        first, *others = (
            _term(model, opset, inputs, batch_axis, *sizes) for sizes in _TRIALS[: 1 + is_free]
        )
        if others and first != others[0]:
            raise Refusal(f"it depends on the size of a free axis. {_HINTS[MIXES_STEPS][:-1]}")
    except Refusal as refusal:
        hint = next((f" {hint}" for cause, hint in _HINTS.items() if cause in str(refusal)), "")
        raise GlassfoldError(f"Cannot import {path}: {refusal}.{hint}") from refusal
    except KeyError as error:
        raise GlassfoldError(f"{path} is damaged: it uses {error} without defining it.") from error
    except (ValueError, TypeError, IndexError, AttributeError, MemoryError) as error:
        raise GlassfoldError(f"{path} is damaged: its parts do not fit together.") from error
    check_size(first, str(path))
    return first


def _input(
    given: onnx.ValueInfoProto, graph: onnx.GraphProto, batch_axis: int | None, shape: Any
) -> _Input:
    tensor = given.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else "no tensor"
    if dtype not in (SINGLE, DOUBLE, np.int32, np.int64):
        raise Refusal(f"its input {given.name!r} is {dtype}, and not float32, float64 or tokens")
    if 0 in (sizes := _sizes(given)):
        raise Refusal(f"its input {given.name!r} is empty")
    if not tensor.HasField("shape") and shape is not None:
        sizes = [None] * (len(shape) + (batch_axis is not None))
    elif not tensor.HasField("shape") or (batch_axis is not None and batch_axis >= len(sizes)):
        raise Refusal(f"its input {given.name!r} has no batch axis. {_HINTS[MIXES_EXAMPLES][:-1]}")
    examples = 1 if batch_axis is None else sizes.pop(batch_axis)
    if shape is not None:
        if len(shape) != len(sizes) or any(
            own not in (None, n) for own, n in zip(sizes, shape, strict=True)
        ):
            own = ", ".join(str(size or "any") for size in sizes)
            raise Refusal(f"an example has the shape ({own}), and not {tuple(shape)}")
        sizes = list(Array(*shape).shape)
    if None in sizes[1:]:
        raise Refusal(f"only the first axis of an example may be free. {_HINTS[MIXES_STEPS][:-1]}")
    tokens = _vocabulary(given.name, graph) if np.dtype(dtype).kind == "i" else None
    if tokens and any(size != 1 for size in sizes[1:]):
        raise Refusal(f"its input {given.name!r} must be one token or a sequence of them")
    return _Input(given.name, examples, sizes, dtype, tokens)


def _vocabulary(name: str, graph: onnx.GraphProto) -> int:
    """The rows of the smallest table that these whole numbers are looked up in."""
    tables, carriers, counts = {t.name: t.dims for t in graph.initializer}, {name}, []
    for node in needed_nodes(graph)[0]:
        if node.kind == "Gather" and node.inputs[1] in carriers:
            counts += tables.get(node.inputs[0], [])[:1]
        elif node.kind in OPERATORS and not carriers.isdisjoint(node.inputs[:1]):
            carriers.update(node.outputs)
    if not counts:
        raise Refusal(f"its input {name!r} is whole numbers, but they are looked up in no table")
    return int(min(counts))


def _precision(model: ModelProto, inputs: list[_Input]) -> Float:
    kinds = [given.dtype for given in inputs if not given.tokens]
    kinds = kinds or [helper.tensor_dtype_to_np_dtype(t.data_type) for t in model.graph.initializer]
    if any(kind == np.float16 for kind in kinds):
        raise Refusal("it computes in float16")
    return DOUBLE if any(kind == DOUBLE for kind in kinds) else SINGLE


def _term(
    model: ModelProto,
    opset: int,
    inputs: list[_Input],
    batch_axis: int | None,
    examples: int,
    steps: int,
) -> Network:
    sizes = {given.examples for given in inputs} - {None} or {examples}
    if len(sizes) > 1:
        raise Refusal(f"its inputs differ in their batch sizes. {_HINTS[MIXES_EXAMPLES][:-1]}")
    is_time_free = any(None in given.shape for given in inputs)
    world = World(sizes.pop() or 1, is_time_free, _precision(model, inputs), opset)

    def view(given: _Input, wire: Wire) -> View:
        shape = [size or steps for size in given.shape]
        check_entries(world.examples * math.prod(shape))
        ids = np.arange(world.examples * math.prod(shape)).reshape(world.examples, *shape)
        ids = ids[0] if batch_axis is None else np.moveaxis(ids, 0, batch_axis)
        return View(wire, ids, shape[0] if isinstance(wire.type, Seq) else 1)

    def wiring(given: Any) -> Wires:
        wires = given if len(inputs) > 1 else (given,)
        views = {one.name: view(one, wire) for one, wire in zip(inputs, wires, strict=True)}
        results = tuple(_output(world, y, batch_axis) for y in evaluated(model.graph, world, views))
        return results if len(results) > 1 else results[0]

    dom = tuple(given.type() for given in inputs)
    net = graph(lambda given: wiring(given)).init(
        dom if len(dom) > 1 else dom[0], dtype=world.dtype
    )
    return _straightened(net)


def _output(world: World, y: View, batch_axis: int | None) -> Wire:
    """One example's part of an output."""
    if not isinstance(y, View):
        raise Refusal("an output does not depend on the input's values")
    y, count = settled(y), world.examples
    if batch_axis is None:
        y = moved(y, lambda ids: ids[None])
    else:
        owners = y.places()[0]

        def is_batch(axis: int) -> bool:
            each = np.moveaxis(owners, axis, 0).reshape(count, -1)
            return bool(np.all(each == np.arange(count)[:, None]))

        tried = sorted(range(y.ndim), key=lambda axis: axis != batch_axis)
        axes = [axis for axis in tried if y.shape[axis] == count and is_batch(axis)]
        if not axes and count > 1:
            raise Refusal(f"in an output, {MIXES_EXAMPLES}")
        y = moved(y, lambda ids: np.moveaxis(ids, axes[0], 0) if axes else ids[None])
    outer = 2 if y.ndim > 1 and y.is_time(1) else 1
    return lifted(world, lambda wire: wire, [y], [y.ndim - outer]).wire


def _straightened(net: Network) -> Network:
    """A graph in which each box feeds only the next is a chain, which can be sliced."""
    if not isinstance(net, Graph) or isinstance(net.dom, tuple) or net.result != len(net.steps):
        return net
    if any(
        step != (i, i) or isinstance(net.boxes[i].cod, tuple) for i, step in enumerate(net.steps)
    ):
        return net
    return chain(*net.boxes, dom=net.dom)
