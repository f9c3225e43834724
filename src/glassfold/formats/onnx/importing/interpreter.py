"""An ONNX graph run on views, which records the term. Whatever is constant is folded away."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from glassfold.core.types import Mismatch, Token
from glassfold.errors import MALFORMED, GlassfoldError
from glassfold.formats.onnx.importing import (
    arithmetic_ops,
    moving_ops,
    recurrent_ops,
    resizing_ops,
    sliding_ops,
    weighted_ops,
)
from glassfold.formats.onnx.importing.growth import FOLDABLE, check_growth
from glassfold.formats.onnx.importing.operators import OPERATORS, Call
from glassfold.formats.onnx.importing.protobuf import Node, needed_nodes, subgraphs
from glassfold.formats.onnx.importing.views import DISPUTED, MISFIT, Operand, Refusal, View, World

# Imported to register their rules.
_RULES = arithmetic_ops, moving_ops, recurrent_ops, resizing_ops, sliding_ops, weighted_ops
_OF_SHAPES = ("Shape", "Size")
_FAULTS = (*MALFORMED, Refusal, Mismatch, GlassfoldError, RuntimeError, AssertionError)


def unsupported(graph: onnx.GraphProto, varying: set[str]) -> Iterator[str]:
    """Each operator and attribute that the input reaches, and that has no rule."""
    varying = set(varying)
    for node in needed_nodes(graph)[0]:
        is_foldable = node.kind in FOLDABLE or (node.kind in OPERATORS and node.kind != "Scan")
        if node.kind in _OF_SHAPES or (is_foldable and varying.isdisjoint(node.inputs)):
            continue
        varying.update(filter(None, node.outputs))
        if node.kind not in OPERATORS:
            yield node.kind
            continue
        for complaint in OPERATORS[node.kind].complaints(node.attributes):
            yield f"{node.kind} with {complaint}"
        for body in subgraphs(node):
            yield from unsupported(body, varying | {given.name for given in body.input})


def evaluated(
    graph: onnx.GraphProto, world: World, known: Mapping[str, Operand | None]
) -> list[Any]:
    values = {**known, **{t.name: numpy_helper.to_array(t) for t in graph.initializer}, "": None}
    nodes, reads = needed_nodes(graph)

    def inside(body: onnx.GraphProto, given: list[View]) -> list[View]:
        outer = {name: values[name] for name in needed_nodes(body)[1] if name in values}
        if any(isinstance(value, View) for value in outer.values()):
            raise Refusal("its body reads a value from outside that depends on the input")
        return evaluated(
            body, world, outer | {i.name: v for i, v in zip(body.input, given, strict=True)}
        )

    for node in _with_biases(nodes, reads, values):
        wanted = [bool(reads[name]) for name in node.outputs]
        try:
            results = _result(
                node, [values[name] for name in node.inputs], Call(world, wanted, inside)
            )
            if any(wanted[len(results) :]):
                raise Refusal(f"its output {node.outputs[-1]!r} is not supported")
        except _FAULTS as error:
            cause = error if isinstance(error, Refusal) else f"{MISFIT} ({error})"
            raise Refusal(
                f"at {node.kind} {node.proto.name or node.outputs[0]!r}, {cause}"
            ) from error
        values |= {
            name: result for name, result in zip(node.outputs, results, strict=False) if name
        }
    return [values[output.name] for output in graph.output]


def _with_biases(
    nodes: list[Node], reads: Counter[str], constants: dict[str, Operand | None]
) -> Iterator[Node]:
    """A MatMul and the Add of a constant that alone reads it, as one node."""
    adds = {name: node for node in nodes if node.kind == "Add" for name in node.inputs}
    merged: set[str] = set()
    for node in nodes:
        add = adds.get(node.outputs[0]) if node.kind == "MatMul" else None
        rest = [name for name in add.inputs if name != node.outputs[0]] if add else []
        is_varying = any(isinstance(constants.get(name), View) for name in node.inputs)
        if (
            add
            and is_varying
            and reads[node.outputs[0]] == 1
            and isinstance(constants.get(rest[0]), np.ndarray)
        ):
            merged.add(add.outputs[0])
            yield node._replace(inputs=node.inputs + rest, outputs=add.outputs)
        elif node.outputs[0] not in merged:
            yield node


def _result(node: Node, inputs: list[Any], at: Call) -> list[Operand | None]:
    views = [x for x in inputs if isinstance(x, View)]
    if node.kind in _OF_SHAPES:
        shape = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return [np.array(shape if node.kind == "Shape" else math.prod(shape), np.int64)]
    check_growth(node, inputs)
    if not views and node.kind != "Scan":
        return _folded(node, inputs, at.world.opset)
    operator = OPERATORS[node.kind]
    if not operator.takes_tokens and any(isinstance(x.item, Token) for x in views):
        raise Refusal("it computes with whole numbers, which are only looked up as tokens")
    results = operator(at, inputs, node.attributes)
    return results if isinstance(results, list) else [results]


def _folded(node: Node, inputs: list[np.ndarray], opset: int) -> list[Operand | None]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most files fold nothing

    if node.kind in ("ConvTranspose", "Resize", "Upsample"):  # that evaluator is not onnxruntime
        raise Refusal(f"applying it to a constant {DISPUTED}")
    if node.kind == "Dropout":
        return [OPERATORS["Dropout"].rule(None, *inputs)]
    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    given, results = (
        [helper.make_empty_tensor_value_info(n) for n in names if n]
        for names in (feeds, node.outputs)
    )
    graph = helper.make_graph([node.proto], "constant", given, results)
    with np.errstate(all="ignore"):
        found = iter(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))
    return [np.asarray(next(found)) if name else None for name in node.outputs]
