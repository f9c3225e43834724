"""ONNX's protobuf messages, and their values in NumPy.

Importing the package `onnx` takes longer than importing NumPy, and far longer than an easy proof.
So only its file of messages is loaded, and the rest is left for the cases that need it.
"""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

__all__ = ["attribute_value", "dtype_of", "is_known_opset", "protos", "to_array"]
_KNOWN_OPSET = 23  # to the oldest onnx that glassfold supports


def _load_messages() -> ModuleType:
    """Protobuf makes one class for each message, so `import onnx` later gives the same ones."""
    package = importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders or [])
    if spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:
    import onnx as protos
else:
    protos = _load_messages()

# The usual types, and the field that holds such numbers unless they are stored as bytes.
_USUAL: dict[int, tuple[np.dtype[Any], str]] = {
    protos.TensorProto.FLOAT: (np.dtype("<f4"), "float_data"),
    protos.TensorProto.DOUBLE: (np.dtype("<f8"), "double_data"),
    protos.TensorProto.INT32: (np.dtype("<i4"), "int32_data"),
    protos.TensorProto.INT64: (np.dtype("<i8"), "int64_data"),
}
_FIELDS = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "INTS": "ints"}  # of attributes


def attribute_value(attribute: protos.AttributeProto) -> Any:
    field = _FIELDS.get(protos.AttributeProto.AttributeType.Name(attribute.type))
    if field is None or attribute.ref_attr_name:
        import onnx

        return onnx.helper.get_attribute_value(attribute)
    return list(attribute.ints) if field == "ints" else getattr(attribute, field)


def dtype_of(element: int) -> np.dtype[Any]:
    if element in _USUAL:
        return _USUAL[element][0]
    import onnx

    return onnx.helper.tensor_dtype_to_np_dtype(element)


def to_array(tensor: protos.TensorProto) -> np.ndarray:
    if tensor.data_type not in _USUAL or tensor.data_location or tensor.HasField("segment"):
        import onnx

        return onnx.numpy_helper.to_array(tensor)
    dtype, field = _USUAL[tensor.data_type]
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
    return np.array(getattr(tensor, field), dtype).reshape(tensor.dims)


def is_known_opset(opset: int) -> bool:
    if opset <= _KNOWN_OPSET:
        return True
    import onnx

    return opset <= onnx.defs.onnx_opset_version()
