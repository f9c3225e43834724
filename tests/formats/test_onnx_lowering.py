"""The direct lowering of an ONNX graph computes what onnxruntime does, or gives way."""

import csv
import re

import numpy as np
import onnx
import onnx.parser
import pytest

from glassfold.flat_graph.operations import AffineOp
from glassfold.formats.onnx import stepwise
from glassfold.formats.onnx.choosing import COMPARISONS
from glassfold.formats.onnx.importing.protobuf import read_model
from glassfold.formats.onnx.lowering import RULES, lower_model
from glassfold.formats.onnx.moves import MOVES
from glassfold.formats.onnx.runtime import runner


def model_of(inputs, body, opset=18):
    """In the body, `w[2,3]` is a random constant, `p[3]` a positive one, and `(1,2)i` integers."""
    random, constants = np.random.default_rng(0), []

    def constant(found):
        if found[1]:
            values = random.normal(size=[int(n) for n in found[2].split(",") if n])
            values = np.float32(abs(values) + 0.5 if found[1] == "p" else values)
        else:
            values = np.array(found[3].split(","), np.int64)
        constants.append(onnx.numpy_helper.from_array(np.asarray(values), f"c{len(constants)}"))
        return constants[-1].name

    body = re.sub(r"\b([wp])\[([\d,]*)\]|\(([-\d,]+)\)i", constant, body).replace(";", "\n")
    outputs = ", ".join(f"float[] {name}" for name in sorted(set(re.findall(r"\by\d?\b", body))))
    head = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(constants)
    return model


def assert_agrees(model):
    graph, run = lower_model(model).graph, runner(model)
    points = np.random.default_rng(1).normal(size=(3, graph.inputs)).astype(graph.dtype)
    expected = np.array([run(point) for point in points])
    assert graph.evaluate(points).shape == expected.shape
    scale = np.abs(expected).max()
    np.testing.assert_allclose(graph.evaluate(points), expected, rtol=1e-4, atol=1e-5 * scale)


MATRIX, CUBE, PICTURE = "float[3,3] x", "float[2,3,4] x", "float[N,4,7,6] x"
HANDLED = [
    (MATRIX, "y = Gemm(x, w[3,3], w[3])"),
    (MATRIX, "y = Gemm<transA=1, transB=1>(x, w[2,3], w[1,2])"),
    (MATRIX, "y = Gemm<transB=1>(w[3,3], x, w[3,1])"),
    (MATRIX, "y = Gemm<transA=1>(w[3,3], x, w[])"),
    (MATRIX, "y = Gemm(x, w[3,3])"),
    (MATRIX, "h = MatMul(w[3,3], x); y = Add(h, w[3])"),
    (MATRIX, "h = MatMul(w[3,3], x); y = Add(w[3,1], h)"),
    (MATRIX, "h = MatMul(x, w[3,3]); y = Add(h, w[2,1,3])"),
    (MATRIX, "h = MatMul(x, w[3,3]); y = Add(h, w[3]); y1 = Relu(h)"),
    (MATRIX, "y = MatMul(x, w[3,3]); y1 = Add(y, w[3])"),
    (MATRIX, "h = MatMul(x, w[3,3]); g = Add(h, w[3]); y = Add(g, w[3])"),
    (MATRIX, "h = MatMul(x, w[3,2]); c = Constant<value_floats=[1.0, 2.0]>(); y = Add(h, c)"),
    (CUBE, "h = MatMul(w[5,3], x); y = MatMul(h, w[4,2])"),
    (MATRIX, "h = MatMul(x, x); y = Add(h, w[3]); y1 = Gemm<transA=1>(x, x)"),
    ("float[2,1,3,4] x, float[5,4,2] z", "y = MatMul(x, z)"),
    (MATRIX, "y = Pow(x, (2)i); y1 = Pow(x, (3,3,3)i); y2 = Pow(x, (6)i); y3 = Pow(x, (1)i)"),
    (CUBE, "y = ReduceSum(x, (-1,0)i); y1 = ReduceMean<keepdims=0>(x); y2 = Mul(y, w[2,1,4])"),
    (CUBE, "h = ReduceMean<axes=[1], keepdims=0>(x); y = Mul(h, w[2,4])", 11),
    ("float[3] x", "h = MatMul(w[3,3], x); g = Add(h, w[1,3]); y = Transpose(g)"),
    ("float[3] x", "h = MatMul(x, w[3,3]); y = Add(h, w[3,1])"),
    (PICTURE, "y = Conv<strides=[2,1], pads=[1,0,2,1]>(x, w[5,4,3,2], w[5])"),
    (PICTURE, 'y = Conv<group=2, auto_pad="VALID", kernel_shape=[2,2]>(x, w[6,2,2,2])'),
    (CUBE, "y = Conv<pads=[1,1], dilations=[1]>(x, w[2,3,3], w[2])"),
    (PICTURE, "y = MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[2,1,1,0]>(x)"),
    (PICTURE, "y = AveragePool<kernel_shape=[2,3], strides=[2,2]>(x)"),
    (PICTURE, "y = GlobalAveragePool(x)"),
    (PICTURE, "y = Pad(x, (0,0,1,0,0,1,2,3)i, w[])"),
    (PICTURE, "y = Pad<pads=[0,0,1,0,0,0,2,0], value=0.3>(x)", 9),
    (PICTURE, "y = Pad(x, (0,0,0,0,0,0,0,1)i)"),
    (PICTURE, "y = BatchNormalization<epsilon=0.1>(x, w[4], w[4], w[4], p[4])"),
    (MATRIX, "y = BatchNormalization<momentum=0.9>(x, w[3], w[3], w[3], p[3])"),
    *[(CUBE, f"y = {op}(x, w[3,1]); y1 = {op}(w[2,1,1,4], x)") for op in ("Add", "Sub", "Mul")],
    *[
        ("float[3,1] x, float[2] z", f"y = {op}(x, z); y1 = {op}(z, z)")
        for op in ("Add", "Sub", "Mul", "Div")
    ],
    (MATRIX, "y = Div(x, w[3]); y1 = Div(w[], x); y2 = Div(x, w[]); y3 = Sub(x, w[])"),
    *[
        (MATRIX, f"y = {op}(x)")
        for op in [
            "Relu",
            "Sigmoid",
            "Tanh",
            "Softplus",
            "Erf",
            "Abs",
            "Reciprocal",
            "Sin",
            "Cos",
            "LeakyRelu",
            "Elu",
            "Neg",
        ]
    ],
    (MATRIX, "h = Exp(x); y = Sqrt(h); y1 = Log(y)"),
    (MATRIX, "y = Gelu(x)", 20),
    (CUBE, "y = Softmax(x); y1 = LogSoftmax<axis=1>(x)"),
    (CUBE, "y = Softmax(x); y1 = LogSoftmax<axis=0>(x); y2 = Softmax<axis=-1>(x)", 12),
    (CUBE, "h, mask = Dropout(x); y = Identity(h)"),
    (CUBE, "h = Flatten<axis=-1>(x); y = Transpose(h); y1 = Transpose<perm=[1,2,0]>(x)"),
    (CUBE, "h = Reshape(x, (0,-1,2)i); y = MatMul(h, w[2,2]); y1 = Transpose(h)"),
    (CUBE, "h = Unsqueeze(x, (-1,1)i); g = Squeeze(h, (1)i); y = Mul(g, w[4,2])"),
    (CUBE, "h = Unsqueeze<axes=[0,4]>(x); g = Squeeze(h); y = Mul(g, w[4])", 11),
    (CUBE, "y = Slice(x, (1,-9)i, (9223372036854775807,-1)i, (-1,1)i, (2,1)i)"),
    (CUBE, "y = Slice<starts=[1,0], ends=[2,-1]>(x)", 9),
    (CUBE, "y = Gather<axis=2>(x, (3,-4,3)i); y1 = Concat<axis=1>(x, w[2,1,4], x)"),
    ("float[3] x", "i = Constant<value_int=2>(); h = Gather(x, i); y = Mul(h, w[2])"),
    (CUBE, "y1, y = Split<axis=2>(x, (1,3)i); y3, y2 = Split<num_outputs=2>(x)"),
    (CUBE, "y1, y = Split<axis=-1, split=[3,1]>(x)", 11),
    (
        PICTURE,
        "s = Shape(x); n = Gather(s, (3)i); t = Concat<axis=0>(n, (-1)i); h = Reshape(x, t);"
        "v = Transpose(w[2,28]); y = MatMul(h, v)",
    ),
    *[(CUBE, f"h = Mul(x, p[]); y = {op}(h)") for op in ("Sign", "Floor", "Ceil", "Round")],
    *[
        (
            MATRIX,
            f"h = Round(x); t = Transpose(h); c = {op}(h, t); d = {op}(w[3], x); y = Cast<to=1>(c);"
            "y1 = Where(d, x, w[3,1]); y2 = Where(c, w[], h)",
        )
        for op in COMPARISONS
    ],
    (
        MATRIX,
        "h = Relu(x); a = Cast<to=9>(h); b = Less(x, p[3]); c = And(a, b); d = Not(b);"
        "e = Or(c, d); y = Cast<to=1>(c); y1 = Cast<to=1>(e)",
    ),
    (MATRIX, "h = Mul(x, p[]); i = Cast<to=7>(h); j = Sub(i, (1,2,3)i); y = Cast<to=1>(j)"),
    (MATRIX, "y = Max(x, w[3], w[3,1]); y1 = Min(w[], x); y2 = Clip(x, , p[]); y3 = Clip(x, w[])"),
    *[
        (CUBE, f"h = Round(x); i = {op}<{how}>(h); y = Cast<to=1>(i)")
        for op in ("ArgMax", "ArgMin")
        for how in ("axis=1", "axis=-1, keepdims=0, select_last_index=1")
    ],
    (MATRIX, "i = Reshape((2,0)i, (2,1)i); u = Slice(x, (1)i, (3)i); y = ScatterND(w[3,3], i, u)"),
    (CUBE, "y = ReduceMax<keepdims=0>(x, (0,-1)i)"),
    (MATRIX, "i = Reshape((2,0,-2,1)i, (2,2)i); y = ScatterND(x, i, w[2])"),
    (
        MATRIX,
        "o = ConstantOfShape<value=int64[1] {1}>((3)i); n = Neg(o); c = Equal((2,-1,3)i, n);"
        "s = Where(c, o, (2,-1,3)i); y = Expand(x, s); y1 = Where(c, x, w[3])",
    ),
    (
        PICTURE,
        "s = Constant<value_floats=[1.0, 1.0, 2.0, 4.0]>(); y = Resize"
        '<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)',
    ),
    (  # a window that moves with the input
        "float[9] x",
        "h = Gather(x, (0)i); g = Abs(h); i = Cast<to=7>(g); j = Add(i, (2)i);"
        "u = Slice(x, i, j); y = Relu(u); s = Shape(u); z = ConstantOfShape(s);"
        "r = Slice((8,7,6,5,4,3,2,1,0)i, i, j); k = Unsqueeze(r, (1)i); y1 = ScatterND(x, k, z)",
    ),
    ("double[N,2] x", "c = Constant<value=double[2] {0.1, 3}>(); h = Div(x, c); y = Relu(h)"),
]


@pytest.mark.parametrize("case", HANDLED, ids=lambda case: case[1])
def test_a_lowered_graph_computes_what_onnxruntime_does(case):
    model = model_of(*case)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type
    assert_agrees(model)


def test_every_operator_in_the_tables_is_compared():
    tried = {node.op_type for case in HANDLED for node in model_of(*case).graph.node}
    assert {*RULES, *MOVES, *stepwise.RULES} <= tried


def test_a_bias_is_part_of_its_product():
    nodes = lower_model(
        model_of("float[N,3] x", "h = MatMul(x, w[3,2]); y = Add(w[2], h)")
    ).graph.nodes
    assert [type(node) for node in nodes[1:]] == [AffineOp]


@pytest.mark.parametrize(
    "case",
    [
        (MATRIX, "y = Gemm<alpha=2.0>(x, w[3,3])"),
        (MATRIX, "y = Gemm<beta=0.5>(x, w[3,3], w[3])"),
        (MATRIX, "y = Gemm(x, w[3,3], w[3,3])"),
        ("float[3] x", "y = MatMul(x, x)"),
        (MATRIX, "y = Gemm(x, x, w[3])"),
        (MATRIX, "y = Pow(x, p[])"),
        (MATRIX, "y = Pow(x, (1,2,3)i)"),
        (MATRIX, "y = ReduceSum<noop_with_empty_axes=1>(x)"),
        (MATRIX, "y = MatMul(x, w[2,3,3])"),
        (MATRIX, "y = MatMul(x, w[2,3])"),
        (MATRIX, "y = LeakyRelu<alpha=0.2>(x)"),
        (MATRIX, 'y = Gelu<approximate="tanh">(x)', 20),
        (MATRIX, "y = Relu<novel=1>(x)"),
        (MATRIX, "y = other.Relu(x)"),
        (MATRIX, "y = Add(x, w[3])", 6),
        (MATRIX, "y = Add(x, (1,2,3)i)"),
        (MATRIX, "y = Add(x, undefined)"),
        (MATRIX, "y = Relu(x); y = Neg(x)"),
        (MATRIX, "c = Constant<value_float=0.0>(); y = Div(x, c)"),
        (MATRIX, "y = Gather(w[3,3], x)"),
        (MATRIX, "i = Cast<to=7>(x); j = Div(i, i); y = Cast<to=1>(j)"),
        (MATRIX, "i = Cast<to=3>(x); y = Cast<to=1>(i)"),
        (MATRIX, "i = Reshape((1,1)i, (2,1)i); y = ScatterND(x, i, w[2,3])"),
        (MATRIX, "y = Slice(x, (-9)i, (-9)i, (0)i, (-1)i)"),
        (MATRIX, "y = Slice(x, (2)i, (1)i)"),
        (MATRIX, "y = Identity(w[3])"),
        (MATRIX, "on = Constant<value=bool {1}>(); y = Dropout(x, p[], on)"),
        (MATRIX, "y, y1 = Dropout(x)"),
        (MATRIX, "y = BatchNormalization<training_mode=1>(x, w[3], w[3], w[3], p[3])"),
        (MATRIX, "y, a, b, c, d = BatchNormalization(x, w[3], w[3], w[3], p[3])", 9),
        (PICTURE, "y = Conv<dilations=[2,1]>(x, w[5,4,3,2])"),
        (PICTURE, 'y = Conv<auto_pad="SAME_UPPER">(x, w[5,4,3,2])'),
        (PICTURE, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
        (PICTURE, "y = AveragePool<kernel_shape=[2,2], pads=[1,1,1,1]>(x)"),
        (PICTURE, "y = Pad(x, (0,0,-1,0,0,0,0,0)i)"),
        ("float[1,N] x", "y = Relu(x)"),
        ("float[] x", "y = Relu(x)"),
        ("float16[3] x", "y = Relu(x)"),
        ("float[3] x, double[3] z", "y = Relu(x)"),
        ("float[100000,100000] x", "y = Relu(x)"),
    ],
    ids=str,
)
def test_what_is_not_certain_is_left_to_the_importer(case):
    assert lower_model(model_of(*case)) is None


def test_each_family_of_the_competition_is_lowered(shared):
    folder = shared / "data" / "vnncomp"
    with (folder / "instances.csv").open() as file:
        networks = {row["family"]: row["network"] for row in csv.DictReader(file)}
    assert len(networks) == 7
    for network in networks.values():
        assert_agrees(read_model(folder / network))
