"""Runs an ONNX model in onnxruntime, as a function from one flat vector to another."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from glassfold.formats.onnx.messages import dtype_of, protos
from glassfold.ndarrays import Floats

_IR_VERSION = 10  # the newest that onnxruntime 1.20 reads


class Input(NamedTuple):
    """A model's input, with the shape that it has for one example."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def declared_inputs(model: protos.ModelProto) -> list[protos.ValueInfoProto]:
    """Return the graph's inputs, without those that are only constants."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [given for given in model.graph.input if given.name not in constants]


def with_names(
    model: protos.ModelProto, *shapes: list[tuple[int, ...]]
) -> list[list[tuple[tuple[int, ...], str]]]:
    """Pair the shapes of the inputs, and then those of the outputs, with their names."""
    sides = zip(shapes, (declared_inputs(model), model.graph.output), strict=True)
    return [[(shape, value.name) for shape, value in zip(*side, strict=True)] for side in sides]


def inputs_of(model: protos.ModelProto) -> list[Input]:
    """Describe an ONNX model's inputs, giving a dynamic first (batch) axis the size 1.

    Raise a ValueError if any other axis is dynamic.
    """
    inputs = []
    for given in declared_inputs(model):
        tensor = given.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
        shape[:1] = [1 if size < 0 else size for size in shape[:1]]
        if not tensor.HasField("shape") or min(shape, default=1) < 1:
            raise ValueError(f"{given.name} has no fixed shape.")
        inputs.append(Input(given.name, dtype_of(tensor.elem_type), tuple(shape)))
    return inputs


def shape_with_batch(output: protos.ValueInfoProto, example: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of an ONNX output, including any batch axis that the file declares.

    `example` is the output's shape for one example. It is returned instead if the declared shape
    differs from it in more than axes of size 1. A dynamic axis counts as size 1.
    """
    declared = tuple(max(1, dim.dim_value) for dim in output.type.tensor_type.shape.dim)
    is_same = [n for n in declared if n > 1] == [n for n in example if n > 1]
    return declared if is_same else example


def session_of(content: bytes, as_written: bool = True, threads: int = 0) -> Any:
    """Load a model in onnxruntime. `as_written` turns its rewriting of the graph off."""
    # Otherwise onnxruntime reports on each model to its makers, over the network.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def serialised(model: protos.ModelProto) -> bytes:
    """Serialise an ONNX model with an IR version that is old enough for onnxruntime.

    The IR version changes no operator's meaning. It is appended to the bytes, since protobuf keeps
    the last value of a field that is written twice.
    """
    older = protos.ModelProto(ir_version=min(model.ir_version, _IR_VERSION))
    return model.SerializeToString() + older.SerializeToString()


def runner(model: protos.ModelProto) -> Callable[[Floats], Floats | None]:
    """Return a function that runs the ONNX model on one flat vector of all its inputs.

    The function returns None if onnxruntime is not installed, or cannot run the model.
    """

    @functools.cache
    def session() -> Any:
        with contextlib.suppress(Exception):  # its errors have no class in common
            return session_of(serialised(model), threads=1)
        return None

    def run(entries: Floats) -> Floats | None:
        with contextlib.suppress(Exception):
            inputs = inputs_of(model)
            parts = np.split(entries, np.cumsum([given.size for given in inputs])[:-1])
            feeds = {
                given.name: part.reshape(given.shape).astype(given.dtype)
                for given, part in zip(inputs, parts, strict=True)
            }
            return session() and np.concatenate([np.ravel(y) for y in session().run(None, feeds)])
        return None

    return run
