"""Comparisons, logic and choices within small graphs, beside onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given
from terms import assert_close, cases

import glassfold as gf
from glassfold.formats.onnx.exporting import trial

pytestmark = pytest.mark.usefixtures("onnxruntime")
RANDOM = np.random.default_rng(0)
START = """<ir_version: 9, opset_import: ["": 20]>
graph (int64[N, T] ids, bool[N, T] flags, float[N, T] x) => (float y)
<float[4, 1] table = {1, 2, 3, 4}, int64 two = {2}, int64[1] last = {2}, float half = {0.5}> {
    rows = Gather(table, ids)
    word = Squeeze(rows, last)
"""


def saved(body, folder):
    model = onnx.parser.parse_model(START + body.replace(";", "\n") + "}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


@pytest.mark.parametrize(
    "body",
    [
        *(
            f"m = {test}; y = Where(m, x, word)"
            for kind in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
            for test in (f"{kind}(ids, two)", f"{kind}(two, ids)")
        ),
        "a = Less(ids, two); b = And(a, flags); y = Where(b, half, word)",
        "a = Cast<to=9>(ids); b = Or(a, flags); c = Not(b); d = CastLike(c, x); y = Add(d, word)",
        "a = Not(flags); b = And(a, flags); c = Cast<to=1>(b); d = Sub(half, c); y = Mul(word, d)",
        "m = Less(x, half); n = And(m, flags); y = Where(n, x, word)",
        "a = Div(x, x); b = Log(x); c = IsNaN(b); d = Where(c, half, b); y = Add(d, word)",
    ],
)
def test_a_graph_with_masks_agrees(body, tmp_path):
    path = saved(body, tmp_path)
    xs = RANDOM.integers(4, size=(3, 8)), RANDOM.random((3, 8)) < 0.5, RANDOM.normal(size=(3, 8))
    assert_close(gf.from_onnx(path).batch(xs), trial.run(path.read_bytes(), xs), 1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Cast<to=1>(ids); y = Add(a, word)", "converts to float32"),
        ("a = Cast<to=7>(x); b = Div(a, a); c = Cast<to=1>(b); y = Add(c, word)", "dividing whole"),
        (
            "a = Cast<to=7>(flags); b = Mul(ids, a); c = Cast<to=1>(b); y = Add(c, word)",
            "looked up",
        ),
    ],
)
def test_other_arithmetic_on_tokens_and_integers_is_refused(body, message, tmp_path):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_onnx(saved(body, tmp_path))


@given(cases(saveable=True))
def test_what_is_exported_imports_again(tmp_path_factory, c):
    net, path = c.net.astype("float32"), tmp_path_factory.mktemp("again") / "net.onnx"
    xs = trial.made_up(net.dom, c.maker.random, (2,))
    for lengths in (False, True):
        gf.to_onnx(net, path, lengths=lengths)
        assert_close(gf.from_onnx(path).batch(xs), net.batch(xs), 1e-4)


def test_the_term_in_a_file_is_believed_only_if_it_gives_the_graph(tmp_path):
    net, path = gf.tree_fold(*gf.recursive(2)).init(gf.Tree(gf.Array(2))), tmp_path / "net.onnx"
    gf.to_onnx(net, path)
    assert gf.from_onnx(path) == net
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Relu"
    onnx.save(model, path)
    with pytest.raises(gf.GlassfoldError, match="not supported"):
        gf.from_onnx(path)
