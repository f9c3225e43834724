"""ONNX's steps, comparisons and indices on data, held against onnxruntime: as imported, as lowered
directly, and in verdicts."""

import itertools
import re

import numpy as np
import onnx
import onnx.parser
import pytest
import reference

import glassfold as gf
from glassfold.formats.onnx import lowering
from glassfold.formats.onnx.runtime import runner
from glassfold.review import competition, listing_cells
from glassfold.verification.solver import deciding
from glassfold.verification.solver.prover import Prover
from glassfold_check import check

CONSTANTS = """float zero = {0}, float half = {0.5}, float two = {2}, float ten = {10},
    float[3] v = {0.25, -1, 2}, float[3,3] w = {1, -2, 0.5, 0.75, 0.25, -1, -0.375, 1, 0.875},
    float[1,3] ones = {1, 1, 1}, float[3,2,2] cube = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12},
    int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1,1] row = {0},
    int64[2,2] places = {0, 2, 0, -3}, float[2] pair = {5, -7}"""
# Each takes three numbers. These treat each example of a batch alone.
BATCHED = [
    *(f"h = MatMul(x, w); y = {op}(h)" for op in ("Sign", "Floor", "Ceil", "Round")),
    "h = Mul(x, two); i = Cast<to=7>(h); j = Add(i, i1); k = Mul(j, i); y = Cast<to=1>(k)",
    "h = Div(x, half); f = Floor(h); y = Sub(h, f)",
    "h = MatMul(x, w); c = Greater(h, zero); y = Where(c, h, x)",
    "c = LessOrEqual(x, v); y = Where(c, v, two)",
    "f = Floor(x); r = Round(x); c = Equal(f, r); d = Less(half, x); e = Or(c, d);"
    "y = Cast<to=1>(e)",
    "r = Round(x); c = GreaterOrEqual(r, zero); n = Not(c); b = Cast<to=9>(r); e = And(n, b);"
    "i = Cast<to=7>(e); y = Cast<to=1>(i)",
    "h = MatMul(x, w); i = ArgMax<axis=1>(h); y = Cast<to=1>(i)",
    "r = Round(x); i = ArgMin<axis=-1, select_last_index=1>(r); y = Cast<to=1>(i)",
    "i = ArgMax<axis=1>(x); c = Equal(i, i2); y = Where(c, x, v)",
    "i = ArgMax<axis=1, keepdims=0>(x); y = Gather(w, i)",
    "i = ArgMin<axis=1, keepdims=0>(x); j = Sub(i, i2); y = Gather(cube, j)",
    "i = ArgMin<axis=1, keepdims=0>(x); j = Sub(i, i2); y = Gather(w, j)",
    "h = MatMul(x, w); i = ArgMax<axis=1>(x); y = GatherElements<axis=1>(h, i)",
]
SINGLE = [
    "y = ScatterND(x, places, pair)",
    "h = Slice(x, i1, end, i1); u = Squeeze(h, i0); y = ScatterND(ones, places, u)",
    'y = ScatterND<reduction="add">(x, places, pair)',
    "i = ArgMax<axis=1>(x); k = Concat<axis=1>(row, i); u = ReduceSum<keepdims=0>(x, i1);"
    "y = ScatterND(x, k, u)",
    "i = ArgMin<axis=1, keepdims=0>(x); h = MatMul(x, w); y = Gather<axis=1>(h, i)",
]
WINDOW = (  # a mask whose hole moves with the first input, as PyTorch writes it
    "p = Slice(x, i0, i1, i1); q = Squeeze(p, i0); i = Cast<to=7>(q); j = Add(i, i2);"
    "r = Slice(all, i, j); k = Unsqueeze(r, i1); s = Shape(r); z = ConstantOfShape(s);"
    "m = ScatterND(v, k, z); y = MatMul(m, w)"
)


def saved(body, folder, batch=1):
    constants = CONSTANTS + ", int64[1] end = {3}, int64[3] all = {0, 1, 2}"
    head = f'<ir_version: 8, opset_import: ["" : 16]> g (float[{batch},3] x) => (float[] y)'
    model = onnx.parser.parse_model(f"{head} <{constants}> {{ {body.replace(';', ' ')} }}")
    for i in reversed(range(len(model.graph.initializer))):
        if not re.search(rf"\b{model.graph.initializer[i].name}\b", body):
            del model.graph.initializer[i]
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx", model


def points():
    """Numbers of all kinds, and then ties and jumps."""
    random = np.random.default_rng(0)
    return np.float32([*random.normal(size=(10, 3)), *random.integers(-4, 5, (20, 3)) / 2])


@pytest.mark.parametrize("body", BATCHED + SINGLE)
def test_both_readings_of_a_file_compute_what_onnxruntime_does(body, tmp_path):
    path, model = saved(body, tmp_path, "N" if body in BATCHED else 1)
    expected = np.array([*map(runner(model), points())])
    net = gf.from_onnx(path)
    imported = [reference.run(net, x).ravel() for x in points()]
    for found in imported, lowering.lower_model(model).graph.evaluate(points()):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_comparison_with_nan_is_false(tmp_path):
    body = "h = Log(x); c = LessOrEqual(h, zero); y = Where(c, two, ten)"
    assert gf.from_onnx(saved(body, tmp_path)[0])([-1.0, 0.5, 3]).tolist() == [10, 2, 10]


def verify(path, low, high, unsafe, outputs, timeout=60):
    names = [f"X_{i}" for i in range(len(low))] + [f"Y_{i}" for i in range(outputs)]
    text = "".join(f"(declare-const {name} Real)" for name in names)
    for i, ends in enumerate(zip(low, high, strict=True)):
        text += f"(assert (>= X_{i} {ends[0]})) (assert (<= X_{i} {ends[1]}))"
    path.with_suffix(".vnnlib").write_text(f"{text} (assert {unsafe})")
    return competition.prove_file(path, path.with_suffix(".vnnlib"), timeout, 0)


def turn_search_off(monkeypatch):
    """So that a false proof is not hidden by a counterexample that is found first."""
    monkeypatch.setattr(Prover, "search", lambda *_: None)
    monkeypatch.setattr(listing_cells, "_MOST_CELLS", 0)


@pytest.fixture(params=["inputs", "inner values"])
def splitting(request, monkeypatch):
    if request.param != "inputs":
        monkeypatch.setattr(deciding, "NARROW", 0)


@pytest.mark.parametrize("body", BATCHED + SINGLE)
def test_the_range_of_an_output_is_decided_on_both_sides(body, splitting, tmp_path, monkeypatch):
    path, model = saved(body, tmp_path)
    low, high = [-1.25, -0.75, 0], [1.5, 1, 1.25]
    grid = itertools.product(*(np.linspace(*ends, 8) for ends in zip(low, high, strict=True)))
    run = runner(model)
    ys = np.array([run(np.array(x)) for x in grid])
    most, count = ys[:, 0].max(), ys.shape[1]
    proofs = verify(path, low, high, f"(>= Y_0 {most - 0.1})", count)
    assert proofs.verdict == "refuted" and run(proofs.counterexample)[0] >= most - 0.1
    turn_search_off(monkeypatch)
    assert verify(path, low, high, f"(>= Y_0 {most + 0.75})", count).verdict == "proved"
    assert verify(path, low, high, f"(>= Y_0 {most - 0.1})", count, 1).verdict != "proved"


@pytest.mark.parametrize(
    ("body", "unsafe"),
    [
        ("y = Floor(x)", "(and (> Y_0 0.1) (< Y_0 0.9))"),
        ("h = MatMul(x, w); y = Sign(h)", "(and (> Y_0 0.1) (< Y_0 0.9))"),
        ("s = Sign(x); h = Add(s, half); y = Sign(h)", "(and (> Y_0 -1) (< Y_0 1))"),
        ("c = Greater(x, zero); y = Where(c, x, zero)", "(< Y_0 0)"),
        ("c = Greater(x, zero); y = Where(c, two, ten)", "(and (> Y_1 2) (< Y_1 10))"),
    ],
)
def test_no_output_lies_within_a_jump(body, unsafe, splitting, tmp_path):
    assert verify(saved(body, tmp_path)[0], [-2] * 3, [2] * 3, unsafe, 3).verdict == "proved"


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_moving_window_is_decided_by_its_cells(is_listed, tmp_path, monkeypatch):
    path, model = saved(WINDOW, tmp_path)
    firsts = [runner(model)(np.array([x, 0, 0]))[0] for x in range(4)]
    assert np.allclose(firsts, [-0.75, 0.25, -0.5, -1.25])
    if not is_listed:
        turn_search_off(monkeypatch)
    for high, unsafe, verdict in [
        (3.5, "(>= Y_0 0.3)", "proved"),
        (3.5, "(>= Y_0 0.2)", "refuted"),
        (2.9, "(<= Y_0 -1)", "proved"),
        (3, "(<= Y_0 -1)", "refuted"),  # only at the very end of the box
    ]:
        proofs = verify(path, [0.5, 0, 0], [high, 0, 0], unsafe, 3)
        assert proofs.verdict == verdict
        assert verdict == "proved" or 0.5 <= proofs.counterexample[0] <= high


@pytest.mark.parametrize(
    ("choice", "outputs"), [("c = Equal(i, i0); f = Cast<to=1>(c)", 1), ("f = Gather(w, i)", 3)]
)
def test_a_verdict_holds_between_the_codes_of_a_lookup(choice, outputs, tmp_path):
    """Only the importer reads this slope. A cast rounds toward 0, so −0.9 is the code 0."""
    body = f"p = Slice(x, i0, i1, i1); i = Cast<to=7>(p); {choice}; h = Mul(f, p);"
    path, model = saved(body + "y = LeakyRelu<alpha=0.5>(h)", tmp_path)
    assert lowering.lower_model(model) is None
    proofs = verify(path, [-1.5, 0, 0], [1.5, 0, 0], "(and (<= Y_0 -0.44) (>= Y_0 -0.45))", outputs)
    assert proofs.verdict == "refuted" and -0.91 < proofs.counterexample[0] < -0.87


def test_a_slice_may_move_by_a_negated_flag(tmp_path):
    body = (
        "p = Slice(x, i0, i1, i1); q = Squeeze(p, i0); c = Greater(q, zero); n = Not(c);"
        "i = Where(n, i0, i1); j = Add(i, i1); r = Slice(x, i, j, i1); y = Mul(r, two)"
    )
    _, model = saved(body, tmp_path)
    expected = np.array([*map(runner(model), points())])
    np.testing.assert_array_equal(lowering.lower_model(model).graph.evaluate(points()), expected)


def test_a_range_of_floats_is_not_taken_for_one_of_their_ids(tmp_path):
    body = (
        "i = ArgMax<axis=1, keepdims=0>(x); j = Add(i, i1); r = Slice(x, i, j, i1); f = Squeeze(r);"
        "k = Range(f, ten, two); s = Shape(k); m = Mul(s, i); n = Min(m, i2); o = Add(n, i1);"
        "u = Slice(x, n, o, i1); y = Mul(u, two)"
    )
    _, model = saved(body, tmp_path)
    assert lowering.lower_model(model) is None


def classifier(folder, head):
    """Write a network of 40 inputs and 6 classes. Return its file, its run and an input."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 16]> g (float[1,40] x) => (float[] y)'
        f"{{ a = MatMul(x, w)  {head} }}"
    )
    for name, shape in ("w", (40, 300)), ("v", (300, 6)):
        weights = np.float32(random.choice([-8, 8], shape))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx", runner(model), random.normal(size=40)


def test_the_search_gets_through_signs_and_a_saturated_softmax(tmp_path):
    path, run, x = classifier(tmp_path, "h = Sign(a)  z = MatMul(h, v)  y = Softmax(z)")
    label, rival = run(x).argmax(), run(x).argmin()
    assert run(x)[label] == 1 and run(x)[rival] == 0
    near = x + 0.05 * np.random.default_rng(1).choice([-1, 1], (2000, 40))
    assert all(run(each).argmax() != rival for each in near)
    beats = " ".join(f"(> Y_{rival} Y_{i})" for i in range(6) if i != rival)
    proofs = verify(path, x - 0.05, x + 0.05, f"(and {beats})", 6)
    assert proofs.verdict == "refuted" and run(proofs.counterexample).argmax() == rival


@pytest.mark.parametrize(("radius", "verdict"), [(0.0012, "proved"), (0.002, "refuted")])
def test_a_classifier_s_argmax_has_the_verdict_of_its_scores(radius, verdict, tmp_path):
    path, run, x = classifier(tmp_path, "h = Relu(a)  y = MatMul(h, v)")
    label = run(x).argmax()
    loses = " ".join(f"(>= Y_{i} Y_{label})" for i in range(6) if i != label)
    assert verify(path, x - radius, x + radius, f"(or {loses})", 6).verdict == verdict
    head = "h = Relu(a)  z = MatMul(h, v)  i = ArgMax<axis=1>(z)  y = Cast<to=1>(i)"
    path, *_ = classifier(tmp_path, head)
    assert verify(path, x - radius, x + radius, f"(!= Y_0 {label})", 1).verdict == verdict


def test_an_input_that_is_also_read_as_it_is_has_no_cells(tmp_path):
    path, _ = saved("f = Floor(x); y = Sub(x, f)", tmp_path)
    assert verify(path, [0, 0, 0], [3, 0, 0], "(>= Y_0 0.5)", 3).verdict == "refuted"


@pytest.mark.parametrize(
    ("body", "strict", "loose"),
    [
        ("h = Relu(x); y = Neg(h)", "(> Y_0 0)", "(>= Y_0 0)"),
        ("y = Relu(x)", "(> (* -3 Y_0) 0)", "(>= (* -3 Y_0) 0)"),
        ("g = MatMul(x, w); h = Relu(g); y = Sub(half, h)", "(> Y_0 0.5)", "(>= Y_0 0.5)"),
        ("h = Relu(x); a = Mul(w, w); y = MatMul(h, a)", "(< (+ Y_0 Y_1) 0)", "(<= (+ Y_0 Y_1) 0)"),
        ("h = Relu(x); y = Mul(h, h)", "(< Y_0 0)", "(<= Y_0 0)"),
        ("y = Clip(x, zero, half)", "(> Y_0 0.5)", "(>= Y_0 0.5)"),
        ("h = Relu(x); y = Neg(h)", "(or (> Y_0 0) (>= Y_1 1))", "(or (>= Y_0 0) (>= Y_1 1))"),
    ],
)
def test_a_tie_meets_only_the_inequality_that_is_not_strict(body, strict, loose, tmp_path):
    path, _ = saved(body, tmp_path)
    verdicts = [verify(path, [-1] * 3, [1] * 3, unsafe, 3).verdict for unsafe in (strict, loose)]
    assert verdicts == ["proved", "refuted"]


@pytest.mark.parametrize(
    ("body", "unsafe"),
    [("h = Relu(x); y = MatMul(h, w)", "(< Y_2 0)"), ("y = Relu(x)", "(or (< Y_0 0) (>= Y_1 9))")],
)
def test_a_tie_gets_no_certificate_that_the_checker_rejects(body, unsafe, tmp_path):
    path, _ = saved(body, tmp_path)
    assert verify(path, [-1] * 3, [1, 0, 1], unsafe, 3).verdict == "proved"
    proofs = competition.prove_file(
        path, path.with_suffix(".vnnlib"), 1, 0, certificate=(file := tmp_path / "p.cert")
    )
    assert proofs.verdict == "unknown" or check(path.read_bytes(), file.read_bytes())
