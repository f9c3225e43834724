"""Transposed and dilated windows, and resizing, beside onnxruntime."""

import itertools
import tracemalloc

import numpy as np
import onnx
import pytest
import reference
from onnx import helper, numpy_helper
from terms import assert_close

import glassfold as gf
from glassfold.formats.onnx.exporting import trial

RANDOM = np.random.default_rng(0)
HUGE = 10**9


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def scales(*spatial):
    return np.array([1, 1, *spatial], np.float32)


def one_node(folder, kind, shape, constants=(), opset=19, **attributes):
    """A file with a free batch. A constant that is None is left out."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *names], ["y"], **attributes)],
        kind,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", *shape])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [
            numpy_helper.from_array(c, name)
            for c, name in zip(constants, names, strict=True)
            if name
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


@pytest.fixture
def agreeing(tmp_path, onnxruntime, monkeypatch):
    """The import of one node, once it has given what onnxruntime does."""
    monkeypatch.setattr(trial, "can_run", lambda: False)  # the product's comparison would compile

    def check(kind, shape, *rest, **attributes):
        path, x = one_node(tmp_path, kind, shape, *rest, **attributes), normal(*shape)
        net, (expected,) = gf.from_onnx(path), trial.run(path.read_bytes(), x[None])
        assert net.cod == gf.Array(*expected.shape[1:])
        assert_close(reference.run(net, x), expected, 1e-5)  # in NumPy, so nothing is compiled
        return net

    return check


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"strides": [2, 3, 1], "output_padding": [1, 2, 0]},
        {"strides": [2, 1, 2], "dilations": [2, 3, 1]},
        {"strides": [2, 2, 2], "output_shape": [8, 5, 5]},
        {"strides": [3, 3, 2], "output_shape": [13, 9, 6]},
    ],
    ids=str,
)
def test_a_transposed_convolution(agreeing, rank, axes):
    attributes = {name: values[:rank] for name, values in axes.items()}
    shape, size = (4, *(4, 3, 3)[:rank]), (3, 2, 2)[:rank]
    agreeing("ConvTranspose", shape, [normal(4, 5, *size)], **attributes)
    net = agreeing("ConvTranspose", shape, [normal(4, 3, *size), normal(6)], group=2, **attributes)
    assert net.weight_count == 12 * np.prod(size) + 6


@pytest.mark.parametrize(
    "padding",
    [
        {"pads": [1, 0, 2, 1]},
        {"pads": [4, 3, 0, 0]},
        *({"auto_pad": how} for how in ("VALID", "SAME_UPPER", "SAME_LOWER")),
    ],
    ids=str,
)
def test_the_padding_of_a_transposed_convolution(agreeing, padding):
    agreeing("ConvTranspose", (2, 4, 5), [normal(2, 3, 3, 2)], strides=[2, 1], **padding)


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [2, 1, 0, 1]], ids=str)
@pytest.mark.parametrize("strides", [[1, 1], [3, 2]], ids=str)
def test_dilations(agreeing, pads, strides):
    shape, window = (4, 9, 8), {"dilations": [2, 3], "pads": pads, "strides": strides}
    net = agreeing("Conv", shape, [normal(6, 2, 3, 2), normal(6)], group=2, **window)
    assert net.weight_count == 6 * 2 * 3 * 2 + 6  # the gaps are not weights
    window["kernel_shape"] = [3, 2]
    for mode in (0, 1):
        agreeing("MaxPool", shape, ceil_mode=mode, **window)
        agreeing("AveragePool", shape, ceil_mode=mode, **window)
    agreeing("AveragePool", shape, count_include_pad=1, **window)


def test_a_dilated_convolution_over_a_free_length(tmp_path, onnxruntime):
    path = one_node(tmp_path, "Conv", (2, "T"), [normal(3, 2, 2)], dilations=[4], pads=[4, 0])
    model = onnx.load(path)  # time comes first in a sequence
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("steps", 1, ["N", "T", 2]))
    model.graph.node.insert(0, helper.make_node("Transpose", ["steps"], ["x"], perm=[0, 2, 1]))
    model.graph.node.append(helper.make_node("Transpose", ["y"], ["out"], perm=[0, 2, 1]))
    model.graph.output[0].name = "out"
    onnx.save(model, path)
    xs = normal(2, 7, 2)
    assert_close(gf.from_onnx(path).batch(xs), trial.run(path.read_bytes(), xs), 1e-5)


@pytest.mark.parametrize("how", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize(
    "mode",
    [
        *({"nearest_mode": f"{a}{b}"} for a in ("", "round_prefer_") for b in ("floor", "ceil")),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=str,
)
def test_resize(agreeing, how, mode):
    options = {"coordinate_transformation_mode": how, **mode}
    fractional = [] if how == "align_corners" else [scales(0.7, 1.7)]
    for factors in [scales(0.5, 2), *fractional]:
        agreeing("Resize", (2, 10, 7), [None, factors], **options)
    for sizes in ([12, 18], [1, 4]):
        agreeing("Resize", (2, 10, 7), [None, None, np.array(sizes)], axes=[2, 3], **options)


def test_the_rarer_coordinates(agreeing):
    symmetric = {"coordinate_transformation_mode": "half_pixel_symmetric", "mode": "linear"}
    agreeing("Resize", (2, 5, 4), [None, scales(0.7, 1.7)], **symmetric)
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    agreeing("Resize", (2, 5, 4), [np.zeros(0, np.float32), scales(0.7, 1.7)], 11, **shifted)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_and_the_first_resize(agreeing, mode):
    agreeing("Upsample", (2, 3, 4), [], 7, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    agreeing("Upsample", (2, 3, 4), [scales(2.5, 3)], 9, mode=mode)
    agreeing("Resize", (2, 7, 4), [scales(0.6, 1.5)], 10, mode=mode)


def test_an_import_runs_and_is_exported_again(tmp_path, agreeing):
    spread = agreeing("ConvTranspose", (2, 3, 3), [normal(2, 2, 2, 2)], strides=[2, 2])
    pooled = agreeing("MaxPool", (2, 6, 6), kernel_shape=[2, 2], dilations=[2, 2])
    resized = agreeing("Resize", (2, 4, 4), [None, scales(2, 1.5)], mode="linear")
    net, xs = spread >> pooled >> resized, normal(2, 2, 3, 3)
    gf.to_onnx(net, tmp_path / "again.onnx")
    assert_close(net.batch(xs), [reference.run(net, x) for x in xs], 1e-5)
    assert_close(net.batch(xs), trial.run((tmp_path / "again.onnx").read_bytes(), xs), 1e-5)


KERNEL = [np.ones((1, 1, 2), np.float32)]
WINDOW = {"kernel_shape": [2], "strides": [2]}


@pytest.mark.parametrize(
    ("kind", "constants", "attributes", "message"),
    [
        ("ConvTranspose", KERNEL, {"output_shape": [9]}, "disagree"),
        ("ConvTranspose", KERNEL, {"strides": [3], "auto_pad": "SAME_UPPER"}, "disagree"),
        ("ConvTranspose", KERNEL, {"strides": [0]}, "with strides"),
        ("MaxPool", [], WINDOW | {"dilations": [2], "auto_pad": "SAME_UPPER"}, "disagree"),
        (
            "MaxPool",
            [],
            {"kernel_shape": [1], "strides": [5], "auto_pad": "SAME_UPPER"},
            "disagree",
        ),
        ("MaxPool", [], WINDOW | {"ceil_mode": 1, "auto_pad": "VALID"}, "disagree"),
        ("MaxPool", [], WINDOW | {"dilations": [6], "pads": [1, 1]}, "padding is as wide"),
        ("MaxPool", [], WINDOW | {"dilations": [6]}, "wider than its input"),
        (
            "AveragePool",
            [],
            WINDOW | {"dilations": [3], "ceil_mode": 1, "count_include_pad": 1},
            "disagree",
        ),
        ("Resize", [None, scales(1.1)], {}, "changes no size"),
        ("Resize", [None, scales(0.1)], {}, "empty"),
        ("Resize", [None, scales(np.nan)], {}, "empty"),
        ("Resize", [None, scales(2), np.array([1, 1, 10])], {}, "either one scale or one size"),
        ("Resize", [None, np.array([2, 1, 1], np.float32)], {"mode": "linear"}, "mixes the exam"),
        ("Resize", [None, scales(2)], {"antialias": 1}, "with antialias"),
        *(
            ("Resize", [None, scales(1.5)], {"coordinate_transformation_mode": how}, how)
            for how in ("align_corners", "half_pixel_symmetric", "tf_crop_and_resize")
        ),
    ],
)
def test_what_has_no_agreed_result_is_refused(tmp_path, kind, constants, attributes, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_onnx(one_node(tmp_path, kind, (1, 5), constants, **attributes))


@pytest.mark.parametrize(
    ("kind", "constants", "attributes"),
    [
        ("Resize", [None, None, np.array([1])], {"axes": [1]}),
        ("Resize", [None, np.array([1, 2, 1], np.float32)], {}),
    ],
)
def test_a_free_length_is_not_resized(tmp_path, kind, constants, attributes):
    with pytest.raises(gf.GlassfoldError, match="mixes the steps"):
        gf.from_onnx(one_node(tmp_path, kind, ("T", 2), constants, **attributes))


def on_a_constant(path):
    """The file's node reads a constant, and its result is added to the input."""
    model = onnx.load(path)
    model.graph.initializer.append(numpy_helper.from_array(normal(1, 1, 5), "held"))
    model.graph.node[0].input[0], model.graph.node[0].output[0] = "held", "grown"
    model.graph.node.append(helper.make_node("Add", ["x", "grown"], ["y"]))
    onnx.save(model, path)
    return path


def test_a_constant_is_folded_by_the_operators_own_rule(tmp_path, onnxruntime):
    path, x = on_a_constant(one_node(tmp_path, "ConvTranspose", (1, 6), KERNEL)), normal(2, 1, 6)
    assert_close(gf.from_onnx(path).batch(x), trial.run(path.read_bytes(), x), 1e-6)


HOSTILE = [
    ("ConvTranspose", KERNEL, {"strides": [HUGE]}),
    ("ConvTranspose", KERNEL, {"dilations": [HUGE]}),
    ("ConvTranspose", KERNEL, {"output_padding": [HUGE]}),
    ("ConvTranspose", KERNEL, {"output_shape": [HUGE]}),
    ("Conv", KERNEL, {"dilations": [HUGE], "auto_pad": "SAME_UPPER"}),
    ("MaxPool", [], {"kernel_shape": [2], "dilations": [HUGE], "auto_pad": "SAME_UPPER"}),
    ("Resize", [None, scales(HUGE)], {}),
    ("Resize", [None, scales(np.inf)], {}),
    ("Resize", [None, None, np.array([HUGE])], {"axes": [2]}),
    ("Upsample", [scales(HUGE)], {"opset": 9}),
    ("Upsample", [], {"opset": 7, "scales": [1.0, 1.0, 1e9]}),
]


@pytest.mark.parametrize(("case", "is_constant"), [*itertools.product(HOSTILE, [False, True])])
def test_a_hostile_size_is_refused_before_its_memory_is_asked_for(tmp_path, case, is_constant):
    kind, constants, attributes = case
    path = one_node(tmp_path, kind, (1, 5), constants, **attributes)
    path = on_a_constant(path) if is_constant else path
    from_onnx = gf.from_onnx  # imported before the count starts
    tracemalloc.start()
    try:
        with pytest.raises(gf.GlassfoldError, match="glassfold's limit"):
            from_onnx(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
