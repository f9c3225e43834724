"""Certificates of VNN-LIB properties: they are accepted, they say what was checked, and the checker
reads an ONNX file as onnxruntime does."""

import gzip
import hashlib
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glassfold as gf
from glassfold.review.competition import prove_file
from glassfold.verification.solver.relu_splitting import ReluSplitting
from glassfold_check import Rejected, check

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_graphs import random_model, session_of  # noqa: E402
from relu_networks import NARROW, WIDE, certified, onnx_file, property_text  # noqa: E402
from tampering import Opened, fields_of_steps, reason, zipped  # noqa: E402

from glassfold_check.kernel.intervals import Box  # noqa: E402
from glassfold_check.kernel.trees import start  # noqa: E402
from glassfold_check.onnx_proofs.operators import read_network  # noqa: E402

IDENTITY = onnx_file([("Relu", "x", "y")], {}, [1, 2])


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


KINDS = {
    "pooled": (
        [
            ("Conv", "x k b", "c", {"pads": [1, 1, 1, 1], "strides": [1, 2]}),
            ("BatchNormalization", "c b b b v", "n"),
            ("Relu", "n", "r"),
            ("MaxPool", "r", "p", {"kernel_shape": [2, 2]}),
            ("Flatten", "p", "f"),
            ("MatMul", "f w", "y"),
        ],
        {"k": normal(2, 1, 3, 3), "b": normal(2), "v": [0.5, 2.0], "w": normal(6, 2)},
        [1, 1, 4, 4],
    ),
    "grouped": (
        [
            ("Conv", "x k", "c", {"group": 2, "dilations": [2]}),
            ("LeakyRelu", "c", "r", {"alpha": 0.2}),
            ("AveragePool", "r", "y", {"kernel_shape": [2]}),
        ],
        {"k": normal(2, 1, 2)},
        [1, 2, 4],
    ),
    "residual": (
        [
            ("Gemm", "x w b", "a", {"alpha": 0.5, "beta": 2.0, "transB": 1}),
            ("Clip", "a low high", "c"),
            ("Sub", "x c", "s"),
            ("Abs", "s", "r"),
            ("Concat", "r a", "j", {"axis": 1}),
            ("Relu", "j", "h"),
            ("ReduceMean", "h", "y", {"axes": [1]}),
        ],
        {"w": normal(3, 3), "b": normal(3), "low": -0.5, "high": 0.5},
        [1, 3],
    ),
}


def sampled_outputs(network, lower, upper):
    session, random = session_of(onnx.load_from_string(network)), np.random.default_rng(0)
    (given,) = session.get_inputs()
    xs = np.clip(
        random.uniform(2 * lower - upper, 2 * upper - lower, (300, len(lower))), lower, upper
    )
    dtype = np.float64 if "double" in given.type else np.float32
    feeds = ({"x": x.reshape(given.shape).astype(dtype)} for x in xs)
    return np.array([session.run(None, feed)[0].ravel() for feed in feeds])


@pytest.mark.parametrize("instance", [NARROW, WIDE], ids=["inputs", "relus"])
def test_a_proof_with_splits_is_accepted_and_so_is_a_counterexample(instance, tmp_path):
    true = instance.with_slack(0.02)
    result, certificate = certified(tmp_path, true.network, true.text)
    statement = check(true.network, certificate)
    assert result.verdict == "proved" and result.certificate["left_out"] == []
    assert int(statement.split()[-1].strip(".").replace(",", "")) > 3  # the parts that were closed
    assert f"Y_0 >= {true.limit!r}\n  X_0 >= -1\n  X_0 <= 1" in statement
    assert all(hashlib.sha256(each).hexdigest() in statement for each in (true.network, true.text))
    false = instance.with_slack(-0.5)
    result, certificate = certified(tmp_path, false.network, false.text)
    assert result.verdict == "refuted" and "Refuted (sat)" in check(false.network, certificate)
    opened = Opened.of(certificate)
    xs = np.random.default_rng(0).uniform(-1, 1, (100, len(false.lower)))
    opened.arrays["counterexample"][:] = xs[false.outputs(xs).argmin()]
    assert "not shown to be unsafe" in reason(false.network, opened.content)
    opened.arrays["counterexample"][:] = 1.001
    assert "outside the property's bounds" in reason(false.network, opened.content)


def test_a_search_that_gives_up_leaves_nothing_in_the_certificate(tmp_path, monkeypatch):
    true, holds = WIDE.with_slack(0.02), ReluSplitting._is_free

    def shallow(self, phases):
        return holds(self, phases) & (np.count_nonzero(phases, axis=0) < 2)

    monkeypatch.setattr(ReluSplitting, "_is_free", shallow)
    result, certificate = certified(tmp_path, true.network, true.text)
    assert (result.verdict, reason(true.network, certificate)) == ("proved", None)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_piecewise_linear_network_gets_both_verdicts_checked(kind, tmp_path):
    network, size = onnx_file(*KINDS[kind]), np.prod(KINDS[kind][2])
    lower, upper = np.full(size, 0.1), np.full(size, 0.5)
    ys = sampled_outputs(network, lower, upper)
    for share, verdict in (0.5, "proved"), (-0.2, "refuted"):
        low, high = ys[:, 0].min() - np.ptp(ys[:, 0]), ys[:, 0].max() + share * np.ptp(ys[:, 0])
        text = property_text(lower, upper, ys.shape[1], f"(or (<= Y_0 {low}) (>= Y_0 {high}))")
        result, certificate = certified(tmp_path, network, text)
        assert (result.verdict, reason(network, certificate)) == (verdict, None)


VERSION_2 = """(vnnlib-version <2.0>)
(declare-network f (declare-input X {0} [1, 2]) (declare-output Y {0} [1, 2] "y"))
(assert (and (> X[0, 0] 0.1) (< X[0, 0] 0.7) (== X[0, 1] 0.3))) (assert {1})"""
HEAD = property_text([-1, 0.1], [1, 0.1], 2, "(and)").decode().removesuffix("(assert (and))")


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        (HEAD + "(assert (< Y_0 0))", "proved", "Y_0 < 0"),
        (HEAD + "(assert (<= Y_0 0)) (assert (<= X_0 -0.5))", "refuted", "X_1 = 0.1"),
        (HEAD + "(assert (> (- (* 0.3 Y_0) Y_1) 0.21))", "proved", "0.3 Y_0 - Y_1 > 0.21"),
        (HEAD + "(assert (>= Y_0 0.5)) (assert (<= Y_0 0.4))", "proved", "Y_0 <= 0.4"),
        (
            HEAD + "(assert (or (and (<= X_0 0) (>= Y_0 0.1)) (and (>= X_0 0.5) (<= Y_0 Y_1))"
            " (and (>= X_0 2) (>= Y_0 0))))",
            "proved",
            "one of these:\n  Y_0 >= 0.1, X_0 <= 0\n  Y_0 - Y_1 <= 0, X_0 >= 0.5",
        ),
        (VERSION_2.format("real", "(>= Y[0, 0] 0.71)"), "proved", "X[0,0] < 0.7"),
        (VERSION_2.format("float32", "(>= Y[0, 0] 0.71)"), "proved", "X[0,1] <= ~0.3000000119"),
        (VERSION_2.format("float32", "(>= Y[0, 0] Y[0, 1])"), "refuted", "Y[0,1] = 0.3"),
    ],
)
def test_the_checker_reads_the_property_itself(text, verdict, words, tmp_path):
    result, certificate = certified(tmp_path, IDENTITY, text.encode())
    assert result.verdict == verdict and words in check(IDENTITY, certificate)


def test_a_counterexample_that_rounding_decides_gets_no_certificate(tmp_path):
    network = onnx_file([("Add", "x one", "y")], {"one": 1.0}, [1, 2])
    text = property_text([0, 0], [0, 0], 2, "(<= Y_0 1)")
    result, certificate = certified(tmp_path, network, text)
    assert (result.verdict, certificate) == ("refuted", None)
    assert repr(result).endswith("no certificate: rounding decides the counterexample.")


def test_a_proof_of_one_property_is_no_proof_of_another(tmp_path):
    text = property_text([0, 0], [1, 1], 2, "(>= Y_0 1.5)")
    opened = Opened.of(certified(tmp_path, IDENTITY, text)[1])
    for old, new in (b"1.5", b"1.4"), (b"X_1 1.0", b"X_1 1.1"), (b"Y_0 1.5", b"Y_1 1.5"):
        opened.arrays["property"] = np.frombuffer(text.replace(old, new), np.uint8)
        assert "rules out the property's case 1" in reason(IDENTITY, opened.content)
    opened.arrays["property"] = np.frombuffer(text.replace(b"1.5", b"1.6"), np.uint8)
    assert reason(IDENTITY, opened.content) is None
    assert reason(gzip.compress(IDENTITY), opened.content) is None
    assert "another network" in reason(NARROW.network, opened.content)


def test_a_broken_proof_is_rejected_at_its_step_and_a_bomb_is_never_unzipped(tmp_path):
    true = NARROW.with_slack(0.02)
    certificate = certified(tmp_path, true.network, true.text)[1]
    fields, opened = fields_of_steps(true.network, certificate), Opened.of(certificate)

    def with_steps(steps):
        opened.arrays["0.steps"] = steps
        return reason(true.network, opened.content)

    assert with_steps(zipped(fields)) is None
    assert "ends early" in with_steps(zipped(fields[:-1]))
    first = next(
        i for i, each in enumerate(fields) if each.dtype == float and fields[i - 1][0] >= 0
    )
    unsplit = [*fields[: first - 1], np.full_like(fields[first - 1], -1), *fields[first:]]
    assert "of the proof fails: part 1 is left open, where" in with_steps(zipped(unsplit))
    assert "too large" in with_steps(zipped([np.array([0, 2**30, 1, 1, 1], np.int32)]))
    zipper = zlib.compressobj()
    bomb = zipper.compress(bytes(2**20)) + zipper.flush(zlib.Z_FULL_FLUSH)
    assert "step 1 " in with_steps(np.frombuffer(bomb + bomb[2:] * 10_000, np.uint8))


@pytest.mark.parametrize(
    ("network", "text", "words"),
    [
        (onnx_file([("Sigmoid", "x", "y")], {}, [1, 2]), HEAD + "(assert (< Y_0 0))", "Sigmoid"),
        (onnx_file([("Mul", "x x", "y")], {}, [1, 2]), HEAD + "(assert (< Y_0 -1))", "Mul"),
        (IDENTITY, VERSION_2.format("float32", "(> (+ Y[0,0] Y[0,1]) 9)"), "arithmetic in floats"),
    ],
    ids=["sigmoid", "product", "floats"],
)
def test_what_has_no_certificate_is_refused_before_the_work(
    network, text, words, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(gf.GlassfoldError, match=words):
        patch.delattr("glassfold.review.competition.decide")
        certified(tmp_path, network, text.encode())
    result = prove_file(tmp_path / "net.onnx", tmp_path / "property.vnnlib", 60, 0)
    assert result.verdict == "proved" and not (tmp_path / "proof.cert").exists()
    assert network == IDENTITY or "has no certificate: the network is not piecewise" in repr(result)


def test_no_verdict_leaves_no_certificate_and_no_input_is_replaced(tmp_path):
    true = NARROW.with_slack(0.02)
    assert certified(tmp_path, true.network, true.text)[1] is not None
    result, certificate = certified(tmp_path, true.network, true.text, timeout=1e-9)
    assert (result.verdict, certificate) == ("unknown", None)
    assert result.to_dict()["certificate"] == {"file": None, "left_out": ["there is no verdict"]}
    inputs = tmp_path / "net.onnx", tmp_path / "property.vnnlib"
    for path in inputs:
        with pytest.raises(gf.GlassfoldError, match="also an input"):
            prove_file(*inputs, 60, 0, certificate=path)


def bounds_at(net, lower, upper, random):
    """Return the checker's bounds on the outputs, by intervals and by lines with random slopes."""
    parts = start(net.graph, Box(lower[None], upper[None]), np.zeros(1, int))
    assert parts.forward().all()
    a = np.vstack([np.eye(net.outputs), -np.eye(net.outputs)])[None]
    slopes, box = random.random((1, len(net.graph))), parts.box[0, net.output_ids]
    lines = parts.backward(net.graph.route(net.output_ids), a, slopes).bound.least.reshape(2, -1)
    return np.array([box.lower, box.upper]), lines * [[1], [-1]]


def is_read_as_onnxruntime_reads(model, random):
    try:
        net = read_network(model)
    except Rejected:
        return False
    session, x = session_of(model), random.normal(size=net.input_tensors[0].shape).astype(net.dtype)
    (y,) = session.run(None, {session.get_inputs()[0].name: x})
    assert [tensor.shape for tensor in net.output_tensors] == [y.shape]
    for radius in 0, 0.5:
        ends = x.ravel() + radius * random.random((2, x.size)) * [[-1], [1]]
        for lower, upper in (both := bounds_at(net, *ends, random)):
            assert np.all((lower <= y.ravel()) & (y.ravel() <= upper))
        assert radius or np.ptp(both[0], axis=0).max() < 1e-3 * (1 + abs(y).max())
    return True


@pytest.mark.parametrize("kind", KINDS)
def test_the_checker_reads_each_kind_of_network_as_onnxruntime_does(kind):
    model = onnx.load_from_string(onnx_file(*KINDS[kind]))
    assert is_read_as_onnxruntime_reads(model, np.random.default_rng(0))


@given(st.integers(0, 2**32))
def test_the_checker_reads_a_random_graph_as_onnxruntime_does_or_refuses_it(seed):
    random, read = np.random.default_rng(seed), 0
    while read < 3:
        read += is_read_as_onnxruntime_reads(random_model(random), random)
