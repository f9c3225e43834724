"""VNN-LIB properties, and the competition's files."""

import contextlib
import csv
import gzip
import inspect
import json
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx.parser
import pytest

import glassfold as gf
from glassfold.cli import app, main, reviewing, verifying
from glassfold.formats import vnnlib
from glassfold.formats.onnx import lowering
from glassfold.model.bare import bare_model, open_model
from glassfold.review import competition
from glassfold.verification import clock as clocks
from glassfold.verification.result import Result
from glassfold.verification.solver.deciding import decide

IDENTITY = "(float[N,2] x) => (float[N,2] y) { y = Identity(x) }"
PAIRS = """(float[1,2] a, float[1,1] b) => (float[1,1] c, float[1,2] d)
    { c = Relu(b)  d = Sub(a, b) }"""


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    """The command, on a graph in ONNX's own syntax and the text of a property."""
    monkeypatch.chdir(tmp_path)

    def run(graph, text, *words):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> g {graph}')
        Path("n.onnx.gz").write_bytes(gzip.compress(model.SerializeToString()))
        raw = text if isinstance(text, bytes) else text.encode()
        Path("p.vnnlib.gz").write_bytes(gzip.compress(raw))
        with pytest.raises(SystemExit) as stopped:
            main(["verify", "n.onnx.gz", "p.vnnlib.gz", *words])
        out, err = capsys.readouterr()
        return stopped.value.code, json.loads(out) if "--json" in words and out else out or err

    return run


def network(*declarations):
    return f"(vnnlib-version <2.0>) (declare-network f {' '.join(declarations)})"


def declared(inputs=2, outputs=2):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    return "".join(f"(declare-const {name} Real)\n" for name in names)


BOX = "(assert (>= X_0 0)) (assert (<= X_0 0.1)) (assert (<= (- 1) X_1)) (assert (<= X_1 1e0))"
X, Y = "(declare-input X float32 [1, 2])", "(declare-output Y float32 [1,2])"
BOX_2 = re.sub(r"X_(\d)", r"X[0, \1]", BOX)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (BOX + "(assert (>= Y_0 0.1001))", "proved"),
        (BOX + "(assert (>= Y_0 0.0999)) ; a comment (", "refuted"),
        (BOX + "(assert (>= Y_0 0.09)) (assert (<= Y_0 Y_1)) (assert (< Y_1 0.08))", "proved"),
        (BOX + "(assert (or (and (> Y_0 5)) (<= (+ (* 0.1 Y_0) Y_1) -0.99)))", "refuted"),
        (
            "(assert (or (and (= X_0 0) (= X_1 0) (> Y_0 1)) (and (= X_0 2) (= X_1 0) (> Y_0 1))))",
            "refuted",
        ),
    ],
)
def test_a_vnnlib_file_describes_the_unsafe_case(text, verdict, tmp_path):
    (path := tmp_path / "p.vnnlib").write_text(declared() + text)
    assert bare_model(gf.layer(np.float32(np.eye(2, 3)))).verify(path).verdict == verdict


@pytest.mark.parametrize(("threshold", "verdict"), [(199.6, "proved"), (199.4, "refuted")])
def test_a_union_of_boxes_is_one_problem(threshold, verdict, tmp_path, monkeypatch):
    """Each problem has a cost that no timeout cuts short, so 200 of them would overrun it."""
    boxes = (f"(and (>= X_0 {i}) (<= X_0 {i}.5) (>= X_1 0) (<= X_1 1))" for i in range(200))
    text = f"(assert (or {' '.join(boxes)})) (assert (>= Y_0 {threshold}))"
    (path := tmp_path / "p.vnnlib").write_text(declared() + text)
    monkeypatch.setattr(competition, "decide", spy := Mock(wraps=decide))
    proofs = bare_model(gf.layer(np.float32(np.eye(2, 3)))).verify(path)
    assert (proofs.verdict, spy.call_count) == (verdict, 1)
    assert verdict == "proved" or 199.4 <= proofs.counterexample[0] <= 199.5


@pytest.mark.parametrize("broken", [None, 4321])
def test_thousands_of_boxes_each_keep_their_own_limits(verify, monkeypatch, broken):
    """There are more cases than a property may gain when it is multiplied out."""
    cases = (
        f"(and (>= X_0 {i}) (<= X_0 {i}.5) {unsafe})\n"
        for i in range(5001)
        for unsafe in (f"(<= Y_0 {i - 0.25})", f"(>= Y_0 {i}.{25 if i == broken else 75})")
    )
    monkeypatch.setattr(competition, "decide", spy := Mock(wraps=decide))
    text = f"{declared()} (assert (= X_1 0)) (assert (or {''.join(cases)}))"
    status, found = verify(IDENTITY, text, "--json")
    assert (status, spy.call_count) == (broken is not None, 1)
    assert broken is None or broken + 0.25 <= found["counterexample"][0] <= broken + 0.5


def test_the_tightest_of_several_bounds_is_found_in_exact_numbers():
    low, high = "0.1", "0.10000000000000000001"  # which are read as one float
    ends = [f"(>= X_0 {high}) (<= X_0 {low})", f"(> X_0 {low}) (>= X_0 {low}) (<= X_0 {low})"]
    ends += ["(>= X_0 -1) (>= X_0 2) (<= X_0 9) (<= X_0 (* 2 1.5))", "(>= X_0 2.0) (<= X_0 3)"]
    cases = "".join(f"(and {each} (> Y_0 {i}))" for i, each in enumerate(ends))
    (unsafe,) = vnnlib.parse(f"{declared(1, 1)} (assert (or {cases}))", "p", 1, 1)
    assert unsafe.outer.tolist() == [[2], [3]] and unsafe.constants.tolist() == [[2], [3]]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_shares_of_cubes_are_bounded_as_tightly_at_any_scale(verify, scale):
    graph = """(float[1,2] x) => (float[1,2] y) <float three = {3}>
        { cubes = Pow(x, three)  total = ReduceSum(cubes)  y = Div(cubes, total) }"""
    box = "".join(f"(assert (>= X_{i} {scale})) (assert (<= X_{i} {2 * scale}))" for i in (0, 1))
    for limit, status in [(8 / 9 + 1e-3, 0), (8 / 9 - 1e-3, 1)]:
        assert verify(graph, f"{declared()} {box} (assert (>= Y_0 {limit}))")[0] == status


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (declared(3) + BOX, "declares 3 inputs"),
        (declared() + BOX, "nothing of the outputs"),
        (declared() + "(assert (>= Y_0 0))", "X_0 needs both"),
        (network(X, Y) + BOX_2 + "(assert (<= (+ X[0, 0] X[0, 0]) 1))", "Write the input once"),
        (declared() + BOX + "(assert (<= (* Y_0 Y_1) 1))", "linear"),
        (declared() + BOX + "(assert (not (<= Y_0 1)))", "not a comparison"),
        (declared() + BOX + "(assert (<= X_0 -1)) (assert (<= Y_0 1))", "no input satisfies"),
        (declared() + BOX + "(assert (or (<= Y_0 1) (<= Y_1 1)))" * 40, "expands past"),
        ("(" * 1000, "nested"),
        ("; only a comment", "the property is empty"),
        (declared() + BOX + "(assert (> X_0 0.1)) (assert (<= Y_0 1))", "no input satisfies"),
        ("(vnnlib-version <3.0>)", "the property's version is <3.0>"),
        (network(X, Y) + network("(equal-to f)", X, Y), "two networks are named f"),
        (network(X, '(declare-hidden H real [2] "a (b); c")', Y), "hidden node"),
        (network(X, Y) + declared(), "mixes"),
        (network(X, Y.replace("Y", "X")), "same name"),
        (network(X.replace("float32", "int32"), Y), "X is int32"),
        (network(X.replace("1, 2", "1 2"), Y), "a name, a type and a shape"),
        (network(X.replace("1, 2", "999999999, 2"), Y), "1,999,999,998 entries of input"),
        (network(X, Y) + "(assert (<= X[0,2] 1))", r"X\[0,2\] is not a number, declared"),
        (network(X, Y) + "(assert (<= X[0] 1))", r"X\[0\] is not a number, declared"),
        (network(X, Y) + "(assert (<= Y[0,0] 1))", r"X\[0,0\] needs both"),
    ],
)
def test_what_cannot_be_read_as_a_property_is_refused(text, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        vnnlib.parse(text, "p", 2, 2)


@pytest.mark.parametrize(("folder", "chosen"), [("acasxu", [1, 5, 11, 13]), ("mnist_fc", [2, 3])])
def test_the_competitions_verdicts(shared, folder, chosen):
    folder = shared / "data" / folder
    with (folder / "verdicts.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in (rows[i] for i in chosen):
        proofs = open_model(folder / row["network"]).verify(folder / row["property"], timeout=600)
        assert proofs.to_dict()["result"] == row["verdict"]


def test_version_2_counts_entries_end_to_end_and_row_by_row():
    inputs = "(declare-input A real [2,3]) (declare-input b_1 Real [])"
    text = network(inputs, '(declare-output S real [] "s")', "(declare-output T real [ 2 ])")
    for i, name in enumerate([f"A [{i} , {j}]" for i in range(2) for j in range(3)] + ["b_1"]):
        text += f"(assert (== {name} {i}))"
    (unsafe,) = vnnlib.parse(text + "(assert (!= (* 2 T[1] 3) (- S 1 1)))", "p", 7, 3)
    assert unsafe.outer.tolist() == unsafe.inner.tolist() == [[*range(7)]] * 2
    assert [unsafe.holds_at(np.array([s, 9, 1])) for s in (7, 8, 9)] == [True, False, True]


@pytest.mark.parametrize("end", ["0.1", "0.3", "0.5", "0", "(* 3 0.1)"])
def test_a_strict_end_is_left_out_even_as_a_witness_is_written(end):
    text = f"(assert (or (and (> X_0 {end}) (< X_0 1)) (and (< X_0 {end}) (> X_0 -1))))"
    above, below = vnnlib.parse(declared(1, 1) + text + "(assert (> Y_0 0))", "p", 1, 1)
    exact = Fraction("0.3" if "*" in end else end)
    assert above.outer[0, 0] <= exact <= below.outer[1, 0]
    assert Fraction(str(below.witnesses[1, 0])) < exact < Fraction(str(above.witnesses[0, 0]))


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("(assert (< Y_1 0))", 0),
        ("(assert (<= Y_1 0))", 1),
        ("(assert (>= Y_1 1))", 1),
        ("(assert (> Y_1 1))", 3),
        ("(assert (< X_1 1)) (assert (>= Y_1 1))", 3),
    ],
)
def test_only_an_inequality_that_is_not_strict_is_met_on_the_edge(verify, text, status):
    """Where the output reaches the edge through arithmetic, rounding may leave it undecided."""
    graph = IDENTITY.replace("Identity", "Relu")
    assert verify(graph, declared() + BOX + text, "--timeout", "2")[0] in {status, status % 3}


def test_the_result_file_of_version_1_has_every_value(verify):
    text = "(assert (= X_0 0.1)) (assert (>= X_1 0)) (assert (<= X_1 0.00001))"
    text = declared() + text + "(assert (>= Y_1 {}))"
    words = "--results", "r.txt", "--out", "c.counterexample.gz"
    assert verify(IDENTITY, text.format(1), *words)[0] == 0
    assert Path("r.txt").read_text() == "unsat\n" and not Path(words[-1]).exists()
    assert verify(IDENTITY, text.format(0.000009), *words)[0] == 1
    witness = gzip.decompress(Path(words[-1]).read_bytes()).decode()
    assert Path("r.txt").read_text() == "sat\n" + witness
    form = r"\(\(X_0 0\.1\)\n \(X_1 ([\d.]+)\)\n \(Y_0 ([\d.]+)\)\n \(Y_1 ([\d.]+)\)\)\n"
    x, first, second = map(Fraction, re.fullmatch(form, witness).groups())
    assert Fraction("9e-6") <= x == second <= Fraction("1e-5") and np.float32(0.1) == float(first)


def of_pairs(limit, a='"a"', size=2):
    inputs = f"(declare-input A float32 [1,{size}] {a}) (declare-input B float32 [{3 - size}])"
    text = network(inputs, "(declare-output C real [])", "(declare-output D float32 [1,2])")
    names = ["A[0,0]", "A[0,1]", "B[0]"] if size == 2 else ["A[0,0]", "B[0]", "B[1]"]
    for i, name in enumerate(names):
        text += f"(assert (and (>= {name} {2 * i}) (<= {name} {2 * i + 1})))"
    return text + f"(assert (>= D[0,1] {limit}))"


@pytest.mark.parametrize("graph", [PAIRS, PAIRS.replace("Relu(b)", "Max(b, b)")])
def test_several_inputs_and_outputs_directly_and_by_the_importer(verify, graph):
    assert verify(graph, of_pairs(-0.9))[0] == 0
    status, text = verify(graph, of_pairs(-1.1), "--results", "r", "--out", "c.npz")
    assert status == 1 and "A[0,1]" in text
    found = np.load("c.npz")
    ((a0, a1),), (b,), c, ((d0, d1),) = (found[name].tolist() for name in "ABCD")
    assert 2.9 <= a1 <= 3 and 4 <= b <= 4.1 and [c, d0, d1] == pytest.approx([b, a0 - b, a1 - b])
    lines = ["sat", "A float32 [1,2]", a0, a1, "B float32 [1]", b, "C real []", c]
    lines += ["D float32 [1,2]", d0, d1]
    assert Path("r").read_text().splitlines() == list(map(str, lines))


def test_a_network_of_tuples_takes_a_property_from_python(verify):
    verify(PAIRS, of_pairs(0))
    for limit, word in [(-0.9, "unsat"), (-1.1, "sat")]:
        Path("p.vnnlib").write_text(of_pairs(limit, a=""))
        proofs = open_model("n.onnx.gz").verify("p.vnnlib", results="r.txt")
        assert proofs.to_dict()["result"] == Path("r.txt").read_text().split()[0] == word
    a0, a1, b = proofs.counterexample
    run = competition._of_network(open_model("n.onnx.gz").net).run
    assert run(proofs.counterexample) == pytest.approx([b, a0 - b, a1 - b])


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (of_pairs(0, a='"b"'), "", "ties A to the ONNX name 'b'"),
        (of_pairs(0, size=1), "", "sizes [1, 2], but the network's have [2, 1]"),
        (of_pairs(0).replace("float32", "float64"), "", "computes in float32"),
        ("(", "--out c.png", "must end in .npy, .npz, .csv, .json, .txt or .counterexample"),
        ("(", "--out c.txt --results c.txt", "a file each"),
        ("(", "--results n.onnx.gz", "also an input"),
        ("(", "--results no/r.txt", "no folder"),
        ("(", "--radius 0", "states its own region"),
        ("(", "--timeout 0", "timeout"),
    ],
)
def test_the_command_refuses_what_does_not_fit(verify, text, words, message):
    status, error = verify(PAIRS, text, *words.split())
    assert status == 2 and message in error


@pytest.mark.parametrize("count", [2, 6])
def test_a_fixed_first_axis_is_a_batch_or_not_as_the_property_says(verify, count):
    text = "".join(f"(assert (= X_{i} {i}))" for i in range(count))
    text = declared(count, count) + text + "(assert (>= Y_1 0.5))"
    found = verify(IDENTITY.replace("N", "3").replace("Identity", "Relu"), text, "--json")[1]
    assert found["counterexample_prediction"] == [*range(count)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_property_may_be_in_another_encoding(verify, encoding):
    text = f"; é\r{network(X, Y)}\r{BOX_2} (assert (> Y[0,0] 0.05))"
    assert verify(IDENTITY, text.encode(encoding))[0] == 1


TWO_CLAIMS = (
    declared()
    + "(assert (= X_1 0)) (assert (or (and (= X_0 0) (> Y_0 1)) (and (= X_0 5) (>= Y_0 {}))))"
)


def test_out_of_time_is_a_timeout_and_rounding_is_unknown(verify, monkeypatch):
    found = verify(IDENTITY, TWO_CLAIMS.format(6), "--timeout", "1e-9", "--results", "r", "--json")
    assert (found[0], found[1]["result"], found[1]["proved_share"]) == (3, "unknown", 0)
    assert Path("r").read_text() == "timeout\n"
    answers = [Result.no_difference(1), *[Result(np.array(["unknown"]), np.array([0.5]))] * 2]
    monkeypatch.setattr(competition, "decide", Mock(side_effect=answers))
    status, text = verify(IDENTITY, TWO_CLAIMS.format(6), "--results", "r")
    assert (status, Path("r").read_text()) == (3, "unknown\n") and "proved on 75.0%" in text


def test_a_hard_claim_does_not_hide_the_counterexample_of_another(verify, monkeypatch):
    limits = []

    def hard_at_first(*arguments):
        limits.append(arguments[4].left)
        return decide(*arguments) if limits[1:] else Result.unknown(1)

    monkeypatch.setattr(competition, "decide", hard_at_first)
    found = verify(IDENTITY, TWO_CLAIMS.format(4), "--timeout", "1000", "--json")[1]
    assert found["counterexample"] == [5, 0] and max(limits) <= 50


@pytest.mark.parametrize(
    ("words", "is_plain"),
    [
        ("", True),
        ("--json --timeout 1e1 --seed 3 --results r --out c.txt", True),
        ("--timeout 1 --timeout 2", False),
        *[(words, False) for words in ("--timeout=3", "--seed 1.5", "--seed", "--out --json")],
        *[(words, False) for words in ("--help", "--row 1", "extra")],
    ],
)
def test_a_plain_query_is_read_as_click_reads_it(words, is_plain, monkeypatch):
    words = ["verify", "n.onnx", "p.vnnlib", *words.split()]
    query = verifying.parse_plain_query(words)
    assert (query is not None) == is_plain
    if is_plain:
        monkeypatch.setattr(reviewing, "run_verify", spy := Mock(return_value=0))
        app(words, standalone_mode=False)
        own = inspect.signature(verifying.run_verify).bind(**query)
        own.apply_defaults()
        theirs = inspect.signature(verifying.run_verify).bind(
            *spy.call_args.args, **spy.call_args.kwargs
        )
        assert own.args == theirs.args and not any(theirs.kwargs.values())


def test_the_bar_opens_only_once_there_is_progress_to_show(monkeypatch):
    opening = Mock(return_value=contextlib.nullcontext(update := Mock()))
    monkeypatch.setattr(clocks, "progress_bar", opening)
    with clocks.progress_clock(5) as clock:
        assert not opening.called
        clock.progress(0.25), clock.progress(0.99999)
    assert opening.call_count == 1
    update.assert_called_with(999, 1000, "99.9% of the region is proved")


@pytest.mark.parametrize(("limit", "status"), [(-0.9, 0), (-1.1, 1)])
def test_the_command_on_a_plain_onnx_file_imports_nothing_heavy(verify, limit, status):
    verify(PAIRS, of_pairs(limit))
    words = "-X importtime -m glassfold verify n.onnx.gz p.vnnlib.gz --results r --out c.csv"
    done = subprocess.run([sys.executable, *words.split()], capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    heavy = {"jax", "pandas", "sklearn", "matplotlib", "rich", "jinja2"}
    heavy |= {"click", "chardet"}
    assert done.returncode == status and "numpy" in imported and imported & heavy == set()
    assert not re.search(r"\| +(onnx|scipy|numpy.ma|\S+\.(guarantees|forests))\n", done.stderr)
    assert ("Proved", "Refuted")[status] in done.stdout


@pytest.mark.parametrize(
    ("node", "limit"),
    [("Relu(x)", 1), ("Relu(x)", 0), ("LeakyRelu<alpha = 0.3>(x)", 1), ("MaxPool(x)", 1)],
    ids=["proved", "refuted", "for the importer", "malformed"],
)
def test_a_process_of_its_own_answers_as_a_call_does(verify, node, limit):
    """Such a process has its file read by a helper."""
    graph = f"(float[1,2] x) => (float[1,2] y) {{ y = {node} }}"
    status, text = verify(graph, f"{declared()} {BOX} (assert (> Y_0 {limit}))")
    done = run_alone()
    assert (done.returncode, done.stdout or done.stderr) == (status, text)


def test_a_helpers_reading_gives_no_verdict_on_a_file_that_breaks_its_opset(verify):
    graph = "(float[1,2] x) => (float[1,2] y) { y = Squeeze<axes = [0]>(x) }"  # an input by 13
    status, error = verify(graph, f"{declared()} {BOX} (assert (> Y_0 1))")
    done = run_alone()
    assert (done.returncode, done.stdout, done.stderr) == (2, "", error) and status == 2
    assert "opset 13 does not define" in error


def run_alone():
    words = [sys.executable, "-m", "glassfold", "verify", "n.onnx.gz", "p.vnnlib.gz"]
    return subprocess.run(words, capture_output=True, text=True)


CUBE = "(float[N,2,3] x) => (float[N,2,3] y) {{ y = {} }}"


def of_shapes(x, y, name=""):
    text = network(f"(declare-input X float32 {x})", f"(declare-output Y float32 {y} {name})")
    text += "".join(f"(assert (== X{[*place]} 1))" for place in np.ndindex(*x))
    return text + f"(assert (> Y{[0] * len(y)} 2))"


@pytest.mark.parametrize("node", ["Relu(x)", "Max(x, x)"])
def test_version_2_must_declare_the_networks_own_shapes(verify, node):
    graph, right = CUBE.format(node), [1, 2, 3]
    for shape in ([1, 3, 2], [1, 6], [2, 1, 3]):
        for shapes in [(shape, right), (right, shape)]:
            status, error = verify(graph, of_shapes(*shapes))
            assert status == 2 and f"with the shape {shape}, but the network's" in error
    assert "ties Y to the ONNX name 'inner'" in verify(graph, of_shapes(right, right, '"inner"'))[1]
    assert verify(graph, of_shapes([2, 3], right))[0] == 0
    assert verify(graph, of_shapes(right, right, '"y"'))[0] == 0
    Path("p.vnnlib").write_text(of_shapes([1, 3, 2], right))
    with pytest.raises(gf.GlassfoldError, match=r"shape \[1, 3, 2\]"):
        open_model("n.onnx.gz").verify("p.vnnlib")


def test_a_batch_may_lie_on_another_axis_of_an_output(verify):
    graph = "(float[N,2,3] x) => (float[2,N,3] y) { h = Max(x, x) y = Transpose<perm=[1,0,2]>(h) }"
    assert verify(graph, of_shapes([1, 2, 3], [2, 1, 3]))[0] == 0


@pytest.mark.parametrize(
    ("element", "high", "unsafe", "status"),
    [
        ("float32", "(<= X[0] 0.1)", "(>= Y[0] 0.100000003)", 1),
        ("real", "(<= X[0] 0.1)", "(>= Y[0] 0.100000003)", 0),
        ("float32", "(<= X[0] 0.1)", "(>= Y[0] 0.1001)", 0),
        ("float32", "(>= 0.699999985 X[0])", "(<= 0.7 Y[0])", 1),  # both are the same float
        ("float32", "(<= (+ X[0] 1000) 1000)", "(>= Y[0] 0.00002)", 1),  # the sum rounds down
        ("real", "(<= (+ X[0] 1000) 1000)", "(>= Y[0] 0.00002)", 0),
        ("float32", "(<= X[0] 0.1)", "(<= (+ Y[0] 1e8 1) 1e8)", 1),
        ("float32", "(<= X[0] 0.1)", "(>= (- (* 2 Y[0]) 0.1) 0.11)", 0),
    ],
)
def test_version_2_reads_and_computes_in_the_declared_type(verify, element, high, unsafe, status):
    text = network(f"(declare-input X {element} [1])", f"(declare-output Y {element} [1])")
    text += f"(assert (>= X[0] 0)) (assert {high}) (assert {unsafe})"
    assert (
        verify("(float[1] x) => (float[1] y) { y = Relu(x) }", text, "--timeout", "9")[0] == status
    )


@pytest.mark.parametrize("relation", ["<", "<=", ">", ">="])
@pytest.mark.parametrize(
    ("term", "compute"),
    [("X", lambda x: x), ("(- X)", lambda x: -x), ("(- 7 (* 0.3 X))", lambda x: 7 - 0.3 * x)],
)
def test_a_bound_on_a_float_is_the_last_one_that_meets_it(relation, term, compute):
    text = network("(declare-input X float32 [])", "(declare-output Y float32 [])")
    text += f"(assert (and (>= X -99) (<= X 99) ({relation} {term} 0.1) (> Y 0)))"
    (unsafe,) = vnnlib.parse(text, "p", 1, 1)
    (end,) = np.float32([end for end in unsafe.outer.ravel() if abs(end) < 99])
    beyond = np.nextafter(end, np.float32(100 if end == unsafe.outer[1, 0] else -100))
    meets = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}[relation]
    assert meets(compute(end), np.float32(0.1)) and not meets(compute(beyond), np.float32(0.1))


@pytest.mark.parametrize("unsafe", ["(>= Y_1 0.9)", "(<= Y_1 -0.5)", "(>= Y_1 9)"])
def test_a_misreading_of_the_file_is_refused_whatever_the_verdict(
    verify, monkeypatch, onnxruntime, unsafe
):
    monkeypatch.setitem(lowering.RULES, "Relu", lowering.RULES["Tanh"])
    text = declared() + BOX + f"(assert {unsafe})"
    status, error = verify(IDENTITY.replace("Identity", "Relu"), text, "--results", "r")
    assert status == 2 and re.search(r"in onnxruntime Y_\d is \S+, and in glassfold", error)
    assert not Path("r").exists()


def test_a_verdict_needs_no_onnxruntime_but_a_file_that_keeps_to_its_opset(verify, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    text = declared() + BOX + "(assert (>= Y_1 {}))"
    assert [verify(IDENTITY, text.format(limit))[0] for limit in (2, 0.5)] == [0, 1]
    status, error = verify(IDENTITY.replace("Identity", "Squeeze<axes=[0]>"), text.format(2))
    assert status == 2 and "Squeeze with axes, which opset 13 does not define" in error


def test_a_run_that_is_refused_leaves_no_earlier_result_file(verify):
    unsafe = "(assert (>= Y_0 1))"
    assert verify(IDENTITY, declared() + BOX + unsafe, "--results", "r.txt")[0] == 0
    assert Path("r.txt").read_text() == "unsat\n"
    assert verify(IDENTITY, declared(3) + BOX + unsafe, "--results", "r.txt")[0] == 2
    assert not Path("r.txt").exists()
