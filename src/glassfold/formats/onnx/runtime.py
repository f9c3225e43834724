"""An ONNX model as a function of its inputs' entries, end to end, in onnxruntime."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

from glassfold.ndarrays import Floats


class Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def declared_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [given for given in model.graph.input if given.name not in constants]


def inputs_of(model: onnx.ModelProto) -> list[Input]:
    """A free first axis has one example. Any other that is free is a ValueError."""
    found = []
    for given in declared_inputs(model):
        tensor = given.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
        shape[:1] = [1 if size < 0 else size for size in shape[:1]]
        if not tensor.HasField("shape") or min(shape, default=1) < 1:
            raise ValueError(f"{given.name} has no fixed shape.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        found.append(Input(given.name, dtype, tuple(shape)))
    return found


def runner(model: onnx.ModelProto) -> Callable[[Floats], Floats | None]:
    """It gives None if onnxruntime is not installed, or cannot run the model on these entries."""

    @functools.cache
    def session() -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def run(entries: Floats) -> Floats | None:
        try:
            inputs = inputs_of(model)
            parts = np.split(entries, np.cumsum([given.size for given in inputs])[:-1])
            feeds = {
                given.name: part.reshape(given.shape).astype(given.dtype)
                for given, part in zip(inputs, parts, strict=True)
            }
            return np.concatenate([np.ravel(y) for y in session().run(None, feeds)])
        except Exception:  # its errors have no class in common
            return None

    return run
