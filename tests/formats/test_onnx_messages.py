"""Reading ONNX's messages without the package `onnx` gives what that package gives."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from glassfold.formats.onnx import messages


def test_the_messages_are_those_of_onnx():
    assert messages.protos is not onnx and messages.protos.ModelProto is onnx.ModelProto


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8", "u1", "?"])
def test_a_tensor_is_read_from_bytes_or_from_its_field(dtype, shape):
    array = np.random.default_rng(0).uniform(0, 99, shape).astype(dtype)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    listed = helper.make_tensor("t", element, shape, array.ravel().tolist())
    for tensor in (numpy_helper.from_array(array), listed):
        np.testing.assert_array_equal(messages.to_array(tensor), array, strict=True)
    assert messages.dtype_of(element) == array.dtype


@pytest.mark.parametrize("value", [1, 0.5, "a", [1, 2], [0.5], ["a"], onnx.TensorProto(dims=[0])])
def test_an_attribute_has_its_value(value):
    attribute = helper.make_attribute("a", value)
    ours, theirs = messages.attribute_value(attribute), helper.get_attribute_value(attribute)
    assert ours == theirs and type(ours) is type(theirs)


def test_an_opset_is_known_up_to_the_newest_of_onnx():
    newest = onnx.defs.onnx_opset_version()
    assert messages.is_known_opset(newest) and not messages.is_known_opset(newest + 1)
