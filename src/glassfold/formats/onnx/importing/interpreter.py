"""Traces an ONNX graph node by node to build the network, folding constants on the way."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from glassfold.core.types import Mismatch, atoms
from glassfold.core.values import Fixed
from glassfold.errors import MALFORMED, GlassfoldError, raise_if_ours
from glassfold.formats.onnx.choosing import EXACT_ON_WHOLES
from glassfold.formats.onnx.importing.folding import BY_REFERENCE, fold_constants
from glassfold.formats.onnx.importing.fusing import (
    WEIGHTS,
    find_tied_weights,
    find_varying,
    fuse_nodes,
    values_read,
)
from glassfold.formats.onnx.importing.growth import check_growth
from glassfold.formats.onnx.importing.masks import ENTRYWISE, fold_mask_cases
from glassfold.formats.onnx.importing.operators import OPERATORS, NodeCall
from glassfold.formats.onnx.importing.ops import (
    arithmetic,
    classical,
    indexing,
    logic,
    lookups,
    moving,
    norms,
    products,
    recurrent,
    resizing,
    sliding,
)
from glassfold.formats.onnx.importing.opsets import fill_defaults
from glassfold.formats.onnx.importing.protobuf import OnnxNode, needed_nodes, subgraphs
from glassfold.formats.onnx.importing.views import (
    MISFIT,
    ONLY_LOOKED_UP,
    Operand,
    TraceContext,
    UnsupportedGraph,
    View,
)

# Imported to register their rules.
_RULES = (
    arithmetic,
    classical,
    indexing,
    logic,
    lookups,
    moving,
    norms,
    products,
    recurrent,
    resizing,
    sliding,
)
_OF_SHAPES = ("Shape", "Size")
_FAULTS = (*MALFORMED, UnsupportedGraph, Mismatch, GlassfoldError, RuntimeError, AssertionError)


def find_unsupported(graph: onnx.GraphProto, varying: set[str]) -> Iterator[str]:
    """Name each operator and attribute that needs an import rule and has none."""
    varying = set(varying)
    for node in needed_nodes(graph)[0]:
        is_constant = node.kind != "Scan" and varying.isdisjoint(values_read(node))
        if node.kind in _OF_SHAPES or (is_constant and node.kind in BY_REFERENCE):
            continue
        if not is_constant:
            varying.update(filter(None, node.outputs))
        if node.kind not in OPERATORS:
            yield node.kind
            continue
        for complaint in OPERATORS[node.kind].find_unsupported_attributes(node.attributes):
            yield f"{node.kind} with {complaint}"
        for body in subgraphs(node):
            yield from find_unsupported(body, varying | {given.name for given in body.input})


def evaluate_graph(
    graph: onnx.GraphProto,
    trace: TraceContext,
    known: Mapping[str, Operand | None],
    after: Callable[[OnnxNode], None] = lambda _: None,
) -> list[Any]:
    """Trace an ONNX graph's nodes, starting from the `known` tensors, and return its outputs.

    An output is a `View` if it depends on the network's input, and otherwise a constant array.
    `after` is told of each node, once it is traced.
    """
    values: dict[str, Any] = {
        **{t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name not in known},
        **known,
    }
    values[""] = None
    nodes, reads = needed_nodes(graph)

    def inside(body: onnx.GraphProto, given: list[View]) -> list[View]:
        local_constants = {t.name for t in body.initializer}
        outer = {
            name: values[name]
            for name in needed_nodes(body)[1].keys() - local_constants
            if name in values
        }
        if any(isinstance(value, View) for value in outer.values()):
            raise UnsupportedGraph("its body reads a value from outside that depends on the input")
        return evaluate_graph(
            body, trace, outer | {i.name: v for i, v in zip(body.input, given, strict=True)}
        )

    stored = set(values)
    varying = find_varying(nodes, [name for name, x in values.items() if isinstance(x, View)])
    nodes = list(fuse_nodes([fill_defaults(node, trace.opset) for node in nodes], reads, varying))
    weights = [
        name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"
    ]
    for node, tie in zip(nodes, find_tied_weights(nodes, varying, weights), strict=True):
        if tie is not None:  # two nodes may take different slices of one tensor
            given = (values[name] for name in node.inputs[WEIGHTS])
            tie = tie, *(Fixed(x) if isinstance(x, np.ndarray) else None for x in given)
        wanted = [bool(reads[name]) for name in node.outputs]
        call = NodeCall(trace, wanted, inside, tie, [name not in stored for name in node.inputs])
        if node.kind == "Identity" and node.inputs[0] in stored:
            stored.update(node.outputs)
        try:
            results = _result(node, [values[name] for name in node.inputs], call)
            if any(wanted[len(results) :]):
                raise UnsupportedGraph(f"its output {node.outputs[-1]!r} is not supported")
        except _FAULTS as error:
            raise_if_ours(error)
            cause = error if isinstance(error, UnsupportedGraph) else f"{MISFIT} ({error})"
            raise UnsupportedGraph(
                f"at {node.kind} {node.proto.name or node.outputs[0]!r}, {cause}"
            ) from error
        values |= {
            name: result for name, result in zip(node.outputs, results, strict=False) if name
        }
        after(node)
    return [values[output.name] for output in graph.output]


def _result(node: OnnxNode, inputs: list[Any], call: NodeCall) -> list[Any]:
    """Return one node's outputs, by folding constants or else by the operator's rule."""
    if node.kind in _OF_SHAPES:
        shape = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return [np.array(shape if node.kind == "Shape" else math.prod(shape), np.int64)]
    if node.kind == "CastLike" and isinstance(like := inputs[1], View):
        dtype = np.int64 if like.is_token or like.is_whole else call.trace.dtype
        inputs[1] = np.zeros((), like.cases[0].dtype if like.cases else dtype)
    check_growth(node, inputs)
    views = [x for x in atoms(tuple(inputs)) if isinstance(x, View)]
    if not views and node.kind != "Scan":
        return fold_constants(node, inputs, call)
    if node.kind in ENTRYWISE and (
        mask := fold_mask_cases(inputs, lambda case: fold_constants(node, case, call)[0])
    ):
        return [mask]
    operator = OPERATORS[node.kind]
    if not operator.takes_tokens or node.kind == "Add":
        is_shift = node.kind == "Add" and len(views) == 1 and any(map(_is_integer, inputs))
        if is_shift:
            return operator(call, inputs, node.attributes)
        if any(x.is_token for x in views):
            raise UnsupportedGraph(ONLY_LOOKED_UP)
        inputs = [_settled(call, x) for x in inputs]
    if not operator.takes_tokens and node.kind not in ENTRYWISE:
        inputs = [_as_numbers(call, x) for x in inputs]
    results = operator(call, inputs, node.attributes)
    data = inputs[1:] if node.kind == "Where" else inputs[:1] if "Scatter" in node.kind else views
    if node.kind in (*EXACT_ON_WHOLES, "Where") and any(map(_is_whole, data)):
        return [replace(y, is_whole=True, is_computed=True) for y in results]
    return results


def _is_whole(x: Any) -> bool:
    return x.is_whole if isinstance(x, View) else _is_integer(x)


def _settled(call: NodeCall, x: Any) -> Any:
    is_put_off = isinstance(x, View) and (x.is_rounded or x.shift is not None)
    return arithmetic.as_numbers(call, x) if is_put_off else x


def _is_integer(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "i"


def _as_numbers(call: NodeCall, x: Any) -> Any:
    is_mask = isinstance(x, View) and x.cases is not None
    return arithmetic.elementwise(call, lambda x: x, x) if is_mask else x
