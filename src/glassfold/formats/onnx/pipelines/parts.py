"""Cuts a part out of an ONNX graph, and runs it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

from glassfold.formats.onnx.importing.views import UnsupportedGraph
from glassfold.formats.onnx.runtime import serialised, session_of

Feeds = dict[str, np.ndarray]


def part_of(
    model: ModelProto, inputs: Sequence[ValueInfoProto], outputs: Sequence[str]
) -> ModelProto:
    """Return the model that computes the tensors named `outputs` from these inputs."""
    given, needed, nodes = {each.name for each in inputs}, set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output) - given:
            nodes.append(node)
            needed.update(node.input)
    stored = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    results = [*map(helper.make_empty_tensor_value_info, outputs)]
    graph = helper.make_graph(nodes[::-1], "part", inputs, results, stored)
    opsets = {"": 13} | {opset.domain: opset.version for opset in model.opset_import}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    return onnx.ModelProto(
        graph=graph,
        opset_import=imports,
        ir_version=max(4, model.ir_version),
        producer_name=model.producer_name,
    )


def runner_of(model: ModelProto) -> Callable[[Feeds], list[Any]]:
    """Return a function that runs a model: in onnxruntime, or else in ONNX's slower reference."""

    @functools.cache
    def runtime() -> Any:
        with contextlib.suppress(Exception):  # it may be missing, or lack an operator in float64
            return session_of(serialised(model), threads=1)
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model)

    def run(feeds: Feeds) -> Any:
        try:
            with np.errstate(all="ignore"):
                return runtime().run(None, feeds)
        except Exception as error:  # a runtime's errors have no class in common
            cause = str(error).partition("\n")[0][:200]
            raise UnsupportedGraph(f"its preprocessing cannot be run ({cause})") from error

    return run
