"""Constant folding, which computes the outputs of a node whose inputs are all constant.

ONNX's reference evaluator gives some operators the meaning of another opset, or ignores their
attributes. So it computes only the simple operators, which must also work on integers. Every other
operator is computed by glassfold's own import rule for that operator.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from glassfold.core.precision import DOUBLE, SINGLE
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.formats.onnx.importing.operators import OPERATORS, NodeCall
from glassfold.formats.onnx.importing.protobuf import OnnxNode
from glassfold.formats.onnx.importing.views import TraceContext, UnsupportedGraph, View

# These are left to the reference evaluator. `growth.py` knows how large the result of each is.
BY_REFERENCE = frozenset(
    "Abs Add And ArgMax ArgMin Cast CastLike Ceil Clip Concat Constant ConstantOfShape Cos CumSum "  # noqa: SIM905
    "DequantizeLinear Div Einsum Equal Exp EyeLike Floor GatherND Greater GreaterOrEqual IsInf "
    "IsNaN Less LessOrEqual Log MatMul Max Min Mod Mul Neg NonZero Not Or Pad Pow Range Reciprocal "
    "ReduceMax ReduceMin ReduceProd ReduceSum Relu Round ScatterElements ScatterND Sign Sin Sqrt "
    "Sub Sum Trilu Where Xor".split()
)
# The rules of these only move entries, and so take a constant of any type as it is.
_MOVES = frozenset(
    "Dropout Expand Flatten Gather GatherElements Identity Reshape SequenceAt Slice Split "  # noqa: SIM905
    "SplitToSequence Squeeze Tile Transpose Unsqueeze".split()
)


def fold_constants(node: OnnxNode, inputs: list[Any], call: NodeCall) -> list[Any]:
    """Compute the outputs of an ONNX node whose inputs are all constants."""
    if node.kind == "CastLike":
        return [inputs[0].astype(inputs[1].dtype)]
    if node.kind == "Constant" and "value" in node.attributes:  # most nodes, so a short cut
        return [numpy_helper.to_array(node.attributes["value"])]
    if node.kind in BY_REFERENCE:
        return _fold_by_reference(node, inputs, call.trace.opset)
    if node.kind in _MOVES:
        return OPERATORS[node.kind](call, inputs, node.attributes)
    return _fold_by_rule(node, inputs, call)


def _fold_by_reference(node: OnnxNode, inputs: list[Any], opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most files fold nothing

    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    given, results = (
        [helper.make_empty_tensor_value_info(n) for n in names if n]
        for names in (feeds, node.outputs)
    )
    alone = helper.make_graph([node.proto], "constant", given, results)
    with np.errstate(all="ignore"):
        outputs = iter(ReferenceEvaluator(alone, opsets={"": opset}).run(None, feeds))
    return [np.asarray(next(outputs)) if name else None for name in node.outputs]


def _fold_by_rule(node: OnnxNode, inputs: list[Any], call: NodeCall) -> list[Any]:
    """Compute a constant node by importing it as a one-node network, and running that network."""
    x, *others = inputs
    if x.dtype not in (SINGLE, DOUBLE):
        raise UnsupportedGraph(f"applying it to a constant of {x.dtype} is not supported")
    trace = TraceContext(1, False, x.dtype, call.trace.opset, [x.dtype])
    results: list[Any] = []

    def wiring(wire: Wire) -> tuple[Wire, ...]:
        given = [View(wire, np.arange(x.size).reshape(x.shape)), *others]
        results[:] = OPERATORS[node.kind](
            replace(call, trace=trace, tie=None), given, node.attributes
        )
        return tuple(y.wire for y in results if y is not None)

    values = iter(graph(wiring).init(Array(x.size), dtype=x.dtype)(x.ravel()))
    return [y and np.asarray(np.ravel(next(values))[y.ids], x.dtype) for y in results]
