"""A node means what the file's own opset says, on constants too, and the import is checked."""

import os
import subprocess
import sys

import jax
import numpy as np
import onnx
import onnx.parser
import pytest

import glassfold as gf
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.importing.interpreter import OPERATORS
from glassfold.review.competition import prove_file

CONSTANTS = """float[1,2,2] zeros = {0, 0, 0, 0}, float[1,2,2] c = {1, -2, 3, 100},
    float[2] ones = {1, 1}, float[2] v = {0.5, 2}, float[2,2,1] w = {1, 2, 3, 4},
    float[2] nans = {nan, 1}, bool[2] second = {0, 1}, int64[2] halves = {1, 2}"""
X = np.float32([[[1, 2], [3, 4]]])


@pytest.fixture
def saved(tmp_path):
    def save(body, opset, inputs="float[1,2,2] x", constants=CONSTANTS):
        head = f'<ir_version: 8, opset_import: ["": {opset}]>'
        graph = f"g ({inputs}) => ({inputs.partition('[')[0]}[] y) <{constants}> {{ {body} }}"
        onnx.save(onnx.parser.parse_model(head + graph.replace(";", "\n")), tmp_path / "n.onnx")
        return tmp_path / "n.onnx"

    return save


@pytest.fixture
def unchecked(monkeypatch):
    """Turn the product's own comparison off, so that it hides no wrong rule."""
    monkeypatch.setattr(trial, "can_run", lambda: False)


def verdict(path, unsafe):
    declared = "".join(f"(declare-const X_{i} Real)(declare-const Y_{i} Real)" for i in range(4))
    box = "".join(f"(assert (>= X_{i} 1))(assert (<= X_{i} 1.1))" for i in range(4))
    path.with_suffix(".vnnlib").write_text(f"{declared}{box}(assert {unsafe})")
    return prove_file(path, path.with_suffix(".vnnlib"), 60, 0).verdict


@pytest.mark.parametrize(("opset", "expected"), [(11, "refuted"), (13, "proved")])
def test_a_softmax_of_a_constant_spans_the_axes_of_its_opset(saved, opset, expected):
    assert verdict(saved("k = Softmax(zeros); y = Mul(x, k)", opset), "(<= Y_0 0.3)") == expected


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("LogSoftmax<axis=0>(c)", 12),
        ("BatchNormalization(c, v, v, ones, v)", 9),
        ("LpNormalization<p=1>(c)", 13),
        ("GlobalMaxPool(c)", 13),
        ("Softplus(c)", 13),
        ("Unsqueeze<axes=[2,0]>(v)", 11),
    ],
)
def test_a_constant_is_folded_as_onnxruntime_computes_it(
    saved, onnxruntime, unchecked, node, opset
):
    path = saved(f"k = {node}; y = Mul(x, k)", opset)
    (expected,) = trial.run(path.read_bytes(), X)
    np.testing.assert_allclose(gf.from_onnx(path, batch_axis=None)(X), expected, rtol=1e-5)


@pytest.mark.parametrize("operand", ["x", "c"])
@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("k, a, b, d, e = BatchNormalization({}, v, v, v, v)", 13, "training mode"),
        ("k = BatchNormalization<training_mode=1>({}, v, v, v, v)", 15, "training_mode=1"),
        ("k = BatchNormalization<spatial=0>({}, v, v, v, v)", 7, "spatial=0"),
        ("k = Clip<max=1.0>({})", 11, "Clip with max, which opset 11 does not define"),
        ("k = ReduceSum<axes=[1]>({})", 13, "axes, which opset 13 does not define"),
        ("k = ReduceMax({}, halves)", 13, "more inputs or outputs than opset 13 defines"),
        ("k = Concat({})", 13, "Concat without axis"),
        ("k = Flatten<axis=1.5>({})", 13, "axis of the wrong type"),
        ("k = MatMul({})", 13, "fewer inputs"),
        ("k = Concat<axis=0, novel=1>({})", 13, "Concat with novel"),
        ("k = Conv<kernel_shape=[2]>({}, w)", 13, "kernel_shape"),
        ('k = Conv<auto_pad="SAME_UPPER", pads=[1,0]>({}, w)', 13, "both pads and SAME_UPPER"),
        ("k, a = Split<axis=1>({}, halves)", 13, "do not add up"),
        ("k = RNN<hidden_size=3>({}, c, c)", 13, "hidden_size is 3"),
    ],
)
def test_what_is_not_read_is_refused(saved, operand, node, opset, message):
    path = saved(f"{node.format(operand)}; y = Mul(x, k)", opset)
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_onnx(path, batch_axis=None)
    with pytest.raises(gf.GlassfoldError, match=message):
        verdict(path, "(<= Y_0 0)")


def test_a_default_is_a_float32_even_in_a_network_of_float64(saved):
    net = gf.from_onnx(saved("y = LeakyRelu(x)", 16, "double[N,1] x", "double c = {0}"))
    assert net([-1.0])[0] == -float(np.float32(0.01))


@pytest.mark.parametrize(
    "body",
    [
        "y = Where(second, nans, x)",
        "y = Where(second, x, nans)",
        "y = Where(m, x, nans)",
        "h = Log(x); y = Where(second, h, x)",
        "h = Log(x); y = Where(m, h, x)",
        "h = Reciprocal(x); y = Where(m, v, h)",
        "h = Where(m, nans, v); y = Add(x, h)",
        "n = IsNaN(x); k = Not(n); y = Where(k, x, v)",
        "n = IsNaN(x); h = Where(m, v, ones); y = Where(n, h, x)",
    ],
)
def test_where_gives_the_chosen_side_whatever_the_other_holds(saved, onnxruntime, unchecked, body):
    path = saved(body, 16, "float[N,2] x, bool[N,2] m")
    x = np.float32([[each] * 2 for each in (-1, 0, 2, np.nan, np.inf)] * 2)
    mask = np.repeat([[False, True], [True, False]], 5, axis=0)
    (found,) = jax.tree.leaves(gf.from_onnx(path).batch((x, mask)))
    (expected,) = trial.run(path.read_bytes(), (x, mask))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_claim_on_where_is_still_proved(saved):
    assert verdict(saved("y = Where(second, nans, x)", 16), "(>= Y_0 1.11)") == "proved"


@pytest.mark.parametrize("wrong", ["Tanh", "Abs"])  # the second is right from 0 to 1
def test_an_import_that_differs_from_onnxruntime_is_refused(saved, monkeypatch, onnxruntime, wrong):
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS[wrong])
    model = onnx.load(path := saved("y = Relu(x)", 13))
    model.ir_version = onnx.IR_VERSION  # which may be newer than onnxruntime's
    onnx.save(model, path)
    for batch_axis in (0, None):
        with pytest.raises(gf.GlassfoldError, match="differs from onnxruntime"):
            gf.from_onnx(path, batch_axis=batch_axis)


def test_onnxruntime_is_imported_with_its_telemetry_off():
    program = """
import os, sys
from glassfold.formats.onnx.runtime import session_of
class Finder:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY") != "1")
sys.meta_path.insert(0, Finder())
session_of(b"")"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0
