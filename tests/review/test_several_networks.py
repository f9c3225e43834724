"""VNN-LIB properties that relate networks or compare inputs, held against onnxruntime on a grid."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import glassfold as gf
from glassfold.cli import main
from glassfold.formats.onnx.runtime import runner
from glassfold.model.bare import bare_model
from glassfold.review import joint_runs
from glassfold.verification.solver.prover import Prover

FIRST, BIAS = [[1, -0.5, 0.7, 2], [0.3, 1, -1, 0.4]], [0.1, -0.2, 0.3, -1]
# The first output rises with the first input, though one path lowers it. The second does not.
SECOND = [[1, 1], [0.4, 2], [0.5, -1], [0.2, 0.1]]
RISING = [[1, 1], [-0.4, 2], [0.5, -1], [0.2, 0.1]]  # no path lowers the first output
GRID = np.array([*itertools.product(np.linspace(0, 1, 21), repeat=2)])


def save(name, second=SECOND, scale=1.0, activation="Relu"):
    """Write a small network, and return a function that runs it in onnxruntime."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> g (float[1,2] x) => (float[1,2] y)'
        f"{{ a = Gemm(x, w, b)  h = {activation}(a)  y = MatMul(h, v) }}"
    )
    for key, values in ("w", np.multiply(FIRST, scale)), ("b", BIAS), ("v", second):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), key))
    onnx.save(model, name)
    return runner(model)


def write(assertions, link="(equal-to f)", element="real", bounded="A"):
    text = "(vnnlib-version <2.0>)\n"
    for name, x, y, its in ("f", "A", "F", ""), ("g", "B", "G", link):
        text += f"(declare-network {name} {its}\n  (declare-input {x} {element} [2])\n"
        text += f"  (declare-output {y} {element} [2]))\n"
    ends = [f"(and (>= {x}[{i}] 0.0) (<= {x}[{i}] 1.0))" for x in bounded for i in range(2)]
    Path("p.vnnlib").write_text(text + "".join(f"(assert {a})\n" for a in [*ends, *assertions]))


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, model="f.onnx"):
        with pytest.raises(SystemExit):
            main(["verify", model, "p.vnnlib", "--json", "--timeout", "30", *words])
        out, err = capsys.readouterr()
        return json.loads(out) if out else " ".join(err.split())

    return run


SAME = ["(== A[0] B[0])", "(== B[1] A[1])"]
ORDERED = ["(and (>= A[0] B[0]) (>= B[0] 0.0))", "(== A[1] B[1])"]


def apart(amount):
    return f"(or (> G[0] (+ F[0] {amount})) (< G[0] (- F[0] {amount})))"


@pytest.fixture(params=["as chosen", "by the difference"])
def bounding(request, monkeypatch):
    if request.param != "as chosen":
        monkeypatch.setattr(joint_runs, "NARROW", 0)


@pytest.mark.usefixtures("bounding")
@pytest.mark.parametrize("element", ["real", "float32"])
@pytest.mark.parametrize("other", [{"scale": 1.02}, {"activation": "Tanh"}], ids=["near", "unlike"])
def test_equivalence_is_decided_at_the_greatest_difference(verify, element, other, monkeypatch):
    f, g = save("f.onnx"), save("g.onnx", **other)
    most = max(abs(f(x)[0] - g(x)[0]) for x in GRID)
    write([*SAME, apart(0.99 * most)], "(isomorphic-to f)", element)
    found = verify("--network", "g=g.onnx", "--results", "r.txt")
    a, b = np.split(np.array(found["counterexample"]), 2)
    assert np.array_equal(a, b) and abs(f(a)[0] - g(b)[0]) > 0.99 * most
    assert found["counterexample_prediction"] == [*f(a), *g(b)]
    assert re.findall(r"[A-Z]", Path("r.txt").read_text()) == [*"AFBG"]
    monkeypatch.setattr(Prover, "search", lambda *_: None)  # so that a false proof would show
    assert verify("--network", "g.onnx")["result"] == "sat"
    write([*SAME, apart(1.02 * most)], "", element)
    assert verify(model="[('f', 'f.onnx'), ('g', 'g.onnx')]")["result"] == "unsat"


def test_files_that_differ_only_in_the_weights_beside_them_are_two_networks(verify):
    for folder, scale in ("old", 1.0), ("new", 1.5):
        Path(folder).mkdir()
        save(name := f"{folder}/net.onnx", scale=scale)
        onnx.save(onnx.load(name), name, save_as_external_data=True, location="w", size_threshold=0)
    assert Path("old/net.onnx").read_bytes() == Path("new/net.onnx").read_bytes()
    write([*SAME, apart(0.01)], "(isomorphic-to f)")
    assert verify("--network", "g=new/net.onnx", model="old/net.onnx")["result"] == "sat"


def test_a_network_equals_itself_exactly(verify):
    save("f.onnx")
    write([*SAME, "(!= F[1] G[1])"])
    assert verify()["result"] == "unsat"


@pytest.mark.parametrize(
    ("weights", "element", "unsafe", "result", "is_exact"),
    [
        (RISING, "float32", "(< F[0] G[0])", "unsat", False),
        (SECOND, "real", "(< F[0] G[0])", "unsat", True),
        (SECOND, "real", "(and (< F[0] 1) (>= G[0] 1))", "unsat", True),
        (SECOND, "float32", "(< F[0] (- G[0] 0.01))", "unsat", False),
        (SECOND, "real", "(< F[1] G[1])", "sat", False),
        (RISING, "real", "(> F[0] G[0])", "sat", False),
        (RISING, "real", "(<= F[0] G[0])", "sat", False),  # where the two inputs are equal
    ],
)
def test_monotonicity(verify, weights, element, unsafe, result, is_exact):
    f = save("f.onnx", weights)
    assert np.diff([f(x)[0] for x in GRID][::21]).min() > 0
    write([*ORDERED, unsafe], element=element)
    found = verify()
    assert (found["result"], "exact arithmetic" in found["claim"]) == (result, is_exact)
    if result == "sat":
        a, b = np.split(np.array(found["counterexample"]), 2)
        assert 1 >= a[0] >= b[0] >= 0 and a[1] == b[1]
        assert found["counterexample_prediction"] == [*f(a), *f(b)]


@pytest.mark.usefixtures("bounding")
@pytest.mark.parametrize("bounded", ["A", "B", "AB"])
def test_the_change_between_near_inputs_is_decided(verify, bounded):
    f = save("f.onnx")
    near = [f"(<= (- {x}[{i}] {y}[{i}]) 0.05)" for x, y in ("AB", "BA") for i in range(2)]
    steps = [*itertools.product([-0.05, 0.05], repeat=2)]
    others = (lambda x: np.clip(x, 0, 1)) if bounded == "AB" else np.asarray
    most = max(abs(f(x)[0] - f(others(x + step))[0]) for x in GRID for step in steps)
    write([*near, apart(1.05 * most)], bounded=bounded)
    assert verify()["result"] == "unsat"
    write([*near, apart(0.95 * most)], bounded=bounded)
    a, b = np.split(np.array(verify()["counterexample"]), 2)
    assert abs(a - b).max() <= 0.05 and abs(f(a)[0] - f(b)[0]) > 0.95 * most
    assert all(0 <= min(x) <= max(x) <= 1 for x, name in [(a, "A"), (b, "B")] if name in bounded)


@pytest.mark.parametrize(("limit", "result"), [(1.9, "unsat"), (1.7, "sat")])
def test_one_network_may_have_its_inputs_compared(verify, limit, result):
    f = save("f.onnx")
    assert 1.7 < max(f(x)[0] - x[1] for x in GRID if x.sum() <= 1) < 1.9
    text = "".join(f"(declare-const {x}_{i} Real)" for x in "XY" for i in range(2))
    text += "(assert (and (>= X_0 0) (>= X_1 0) (<= (+ X_0 X_1) 1)))"
    Path("p.vnnlib").write_text(f"{text} (assert (>= Y_0 (+ X_1 {limit})))")
    found = verify()
    assert found["result"] == result and sum(found.get("counterexample") or []) <= 1


def test_python_takes_networks_and_files(verify):
    save("g.onnx")
    net = gf.from_onnx("g.onnx")
    write([*SAME, apart(0.01)], "(isomorphic-to f)")
    model, shifted = bare_model(net), net >> gf.layer([[1.0, 0, 0.02], [0, 1, 0]]).astype("float32")
    assert model.verify("p.vnnlib", network={"g": "g.onnx"}).verdict == "proved"
    assert model.verify("p.vnnlib", network=shifted).verdict == "refuted"
    with pytest.raises(gf.GlassfoldError, match="a network or its file"):
        model.verify("p.vnnlib", network=3)


@pytest.mark.parametrize(
    ("link", "words", "message"),
    [
        ("(isomorphic-to f)", "", "Give its file with --network g=FILE"),
        ("", "--network h=g.onnx", "networks are f, g"),
        ("", "--network g=g.onnx --network g=f.onnx", "two files for g"),
        ("", "--network g=g.onnx --network f=g.onnx", "declares it first"),
        ("", "--network g=none.onnx", "none.onnx"),
        ("", "--network g=g.onnx --results g.onnx", "g.onnx"),
        ("(equal-to f)", "--network g=g.onnx", "says that it equals f"),
        ("(equal-to f)", "--network g.onnx", "no network for"),
        ("(equal-to h)", "", "must name a network declared before"),
        ("(declare-input C real [1])", "--network g=g.onnx", "needs both a lower and an upper"),
        ("(declare-output H real [1])", "--network g=g.onnx", "For the network g"),
    ],
)
def test_networks_that_do_not_match_the_property_are_refused(verify, link, words, message):
    save("f.onnx"), save("g.onnx", scale=2)
    write([*SAME, apart(1)], link)
    assert message in verify(*words.split())
