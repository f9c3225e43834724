"""onnxruntime on an export gives what the network gives."""

import importlib.util

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given
from terms import assert_close, bent, case, cases, covering_seeds

import glassfold as gf
from glassfold.core.batches.packing import pack
from glassfold.core.batches.padding import example, round_capacities, take
from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.core.semantics.running import forward
from glassfold.formats.onnx.exporting import rules, trial
from glassfold.formats.onnx.exporting.exporter import export_network
from glassfold.formats.term_json import NODES

RANDOM, SINGLE = np.random.default_rng(0), np.dtype("float32")

pytestmark = pytest.mark.usefixtures("onnxruntime")


def checked(net, **options):
    content = export_network(net, **options)
    onnx.checker.check_model(content, full_check=True)
    return content


def rebuilt(y, arrays, has_lengths):
    """The file's outputs in the structure of the network's."""
    if isinstance(y, tuple):
        return tuple(rebuilt(part, arrays, has_lengths) for part in y)
    if not isinstance(y, gf.Padded | gf.TreeValue):
        return next(arrays)
    values = rebuilt(y.values, arrays, has_lengths)
    lengths = next(arrays) if has_lengths and y.lengths is not None else None
    if isinstance(y, gf.TreeValue):
        return gf.TreeValue(values, y.children, lengths)
    return gf.Padded(values, lengths)


def check_export(c):
    """A ragged batch with junk in its padding, and then even batches of other sizes."""
    net = c.net.astype("float32")
    ragged = take(round_capacities(pack(net.dom, c.xs, SINGLE)), np.arange(3))
    junk = jax.tree.map(lambda a: np.where(a == 0, np.nan, a) if a.dtype.kind == "f" else a, ragged)
    runs = [(checked(net, lengths=True), ragged, junk if "Tree" not in str(net.dom) else ragged)]
    for rows, length in [(1, 7), (4, 3)][: 1 + ("Tree" not in str(net.dom))]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trial, "LENGTH", length)
            x = trial.made_up(net.dom, c.maker.random, (rows,))
        runs.append((checked(net), x, x))
    for content, x, given_ in runs:
        rows = len(jax.tree.leaves(x)[0])
        y = jax.device_get(forward(net, x, rows, SINGLE))
        found = rebuilt(y, iter(trial.run(content, given_)), x is ragged)
        for row in range(rows):
            assert_close(example(found, row), example(y, row), 1e-5)


@given(cases(saveable=True))
def test_random_terms(c):
    check_export(c)


def test_terms_that_cover_every_node():
    for seed in covering_seeds(saveable=True):
        check_export(case(seed, saveable=True))


def test_every_primitive_and_activation_has_a_rule():
    primitives = {node for node in NODES.values() if issubclass(node, Primitive)}
    assert set(rules.RULES) == primitives and set(rules.POINTWISE) == set(ACTIVATIONS)
    net = gf.graph(lambda x: tuple(gf.activation(n)(x) for n in ACTIVATIONS)).init(gf.Array(9))
    x = np.linspace(0.1, 3, 9, dtype="f") * np.array([[1], [-1]], "f")
    assert_close(trial.run(checked(net), x), net.batch(x), 1e-5)


def test_three_sequence_models_in_one_process_take_any_length_and_come_back(tmp_path):
    both = gf.bidirectional(gf.gru(3), gf.rnn(2))
    for i, reader in enumerate([gf.fold(gf.lstm(4)), gf.map_accum(gf.gru(4)), both]):
        net = reader.init(gf.Seq(gf.Array(3)), seed=i)
        gf.to_onnx(net, path := tmp_path / f"{i}.onnx")
        assert "Scan" in {node.op_type for node in onnx.load(path).graph.node}
        for length in (1, 40):
            xs = RANDOM.normal(size=(2, length, 3)).astype("f")
            assert_close(trial.run(path.read_bytes(), xs), net.batch(xs), 1e-5)
        if reader is not both:
            assert_close(gf.from_onnx(path).batch(xs), net.batch(xs), 1e-5)


def test_a_convolutional_network_comes_back(tmp_path):
    layers = gf.conv(3, 3, "relu", padding="same") >> gf.max_pool(2) >> gf.avg_pool(2, padding=1)
    net = (layers >> gf.flatten() >> gf.dense(2)).init(gf.Array(8, 6, 2))
    gf.to_onnx(net, tmp_path / "net.onnx")
    again, x = gf.from_onnx(tmp_path / "net.onnx"), RANDOM.normal(size=(8, 6, 2))
    assert_close(again(x), net(x), 1e-5)
    assert again.weight_count == net.weight_count and len(again) == 6


def test_greedy_decoding_is_a_loop():
    net = gf.bahdanau(6, embedding=4).init((gf.Seq(gf.Token(5)), gf.Seq(gf.Token(4))), seed=3)
    net, sources = jax.tree.map(lambda w: 3 * w, net), RANDOM.integers(5, size=(16, 4))
    (tokens,) = trial.run(checked(net, greedy=6), sources)
    found = [d.best.tokens for d in gf.decode(net, sources, strategy="greedy", steps=6)]
    assert [tuple(row[row > 0]) for row in tokens] == found and len(set(found)) > 1


def test_python_code_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    with pytest.raises(gf.GlassfoldError, match=r"Cannot export .* bent is Python code"):
        gf.to_onnx(gf.dense(2, bent).init(gf.Array(2)), tmp_path / "net.onnx")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(gf.GlassfoldError, match="pip install onnx"):
        gf.from_onnx(tmp_path / "net.onnx")
