"""An ONNX graph run on views, which records the term. Whatever is constant is folded away."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from glassfold.core.types import Mismatch, atoms
from glassfold.core.values import Fixed
from glassfold.errors import MALFORMED, GlassfoldError, raise_if_ours
from glassfold.formats.onnx.importing.folding import BY_REFERENCE, folded
from glassfold.formats.onnx.importing.fusing import WEIGHTS, fused, ties, values_read, varying_in
from glassfold.formats.onnx.importing.growth import check_growth
from glassfold.formats.onnx.importing.masks import ENTRYWISE, folded_by_cases
from glassfold.formats.onnx.importing.operators import OPERATORS, Call
from glassfold.formats.onnx.importing.ops import (
    arithmetic,
    logic,
    lookups,
    moving,
    norms,
    products,
    recurrent,
    resizing,
    sliding,
)
from glassfold.formats.onnx.importing.opsets import with_defaults
from glassfold.formats.onnx.importing.protobuf import Node, needed_nodes, subgraphs
from glassfold.formats.onnx.importing.views import (
    MISFIT,
    ONLY_LOOKED_UP,
    Operand,
    Refusal,
    View,
    World,
)

# Imported to register their rules.
_RULES = arithmetic, logic, lookups, moving, norms, products, recurrent, resizing, sliding
_OF_SHAPES = ("Shape", "Size")
_FAULTS = (*MALFORMED, Refusal, Mismatch, GlassfoldError, RuntimeError, AssertionError)


def unsupported(graph: onnx.GraphProto, varying: set[str]) -> Iterator[str]:
    """Each operator and attribute that needs a rule, and has none."""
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
        for complaint in OPERATORS[node.kind].complaints(node.attributes):
            yield f"{node.kind} with {complaint}"
        for body in subgraphs(node):
            yield from unsupported(body, varying | {given.name for given in body.input})


def evaluated(
    graph: onnx.GraphProto, world: World, known: Mapping[str, Operand | None]
) -> list[Any]:
    values: dict[str, Any] = {
        **{t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name not in known},
        **known,
    }
    values[""] = None
    nodes, reads = needed_nodes(graph)

    def inside(body: onnx.GraphProto, given: list[View]) -> list[View]:
        own = {t.name for t in body.initializer}
        outer = {
            name: values[name] for name in needed_nodes(body)[1].keys() - own if name in values
        }
        if any(isinstance(value, View) for value in outer.values()):
            raise Refusal("its body reads a value from outside that depends on the input")
        return evaluated(
            body, world, outer | {i.name: v for i, v in zip(body.input, given, strict=True)}
        )

    stored = set(values)
    varying = varying_in(nodes, [name for name, x in values.items() if isinstance(x, View)])
    nodes = list(fused([with_defaults(node, world.opset) for node in nodes], reads, varying))
    weights = [
        name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"
    ]
    for node, tie in zip(nodes, ties(nodes, varying, weights), strict=True):
        if tie is not None:  # two nodes may take different slices of one tensor
            given = (values[name] for name in node.inputs[WEIGHTS])
            tie = tie, *(Fixed(x) if isinstance(x, np.ndarray) else None for x in given)
        wanted = [bool(reads[name]) for name in node.outputs]
        at = Call(world, wanted, inside, tie, [name not in stored for name in node.inputs])
        if node.kind == "Identity" and node.inputs[0] in stored:
            stored.update(node.outputs)
        try:
            results = _result(node, [values[name] for name in node.inputs], at)
            if any(wanted[len(results) :]):
                raise Refusal(f"its output {node.outputs[-1]!r} is not supported")
        except _FAULTS as error:
            raise_if_ours(error)
            cause = error if isinstance(error, Refusal) else f"{MISFIT} ({error})"
            raise Refusal(
                f"at {node.kind} {node.proto.name or node.outputs[0]!r}, {cause}"
            ) from error
        values |= {
            name: result for name, result in zip(node.outputs, results, strict=False) if name
        }
    return [values[output.name] for output in graph.output]


def _result(node: Node, inputs: list[Any], at: Call) -> list[Any]:
    if node.kind in _OF_SHAPES:
        shape = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
        return [np.array(shape if node.kind == "Shape" else math.prod(shape), np.int64)]
    if node.kind == "CastLike" and isinstance(like := inputs[1], View):
        dtype = np.int64 if like.is_token or like.is_whole else at.world.dtype
        inputs[1] = np.zeros((), like.cases[0].dtype if like.cases else dtype)
    check_growth(node, inputs)
    views = [x for x in atoms(tuple(inputs)) if isinstance(x, View)]
    if not views and node.kind != "Scan":
        return folded(node, inputs, at)
    if node.kind in ENTRYWISE and (
        mask := folded_by_cases(inputs, lambda case: folded(node, case, at)[0])
    ):
        return [mask]
    operator = OPERATORS[node.kind]
    if not operator.takes_tokens or node.kind == "Add":
        is_shift = node.kind == "Add" and len(views) == 1 and any(map(_is_integer, inputs))
        if not is_shift and any(x.is_token or x.is_rounded or x.shift is not None for x in views):
            raise Refusal(ONLY_LOOKED_UP)
    if not operator.takes_tokens and node.kind not in ENTRYWISE:
        inputs = [_as_numbers(at, x) for x in inputs]
    return operator(at, inputs, node.attributes)


def _is_integer(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "i"


def _as_numbers(at: Call, x: Any) -> Any:
    is_mask = isinstance(x, View) and x.cases is not None
    return arithmetic.elementwise(at, lambda x: x, x) if is_mask else x
