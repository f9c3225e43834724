"""Sequences and trees: padding, lengths, streams, depth, and targets at every place."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import reference
from terms import assert_close

import glassfold as gf
from glassfold.core.semantics.running import forward

RANDOM = np.random.default_rng(0)
SEQUENCE = gf.Seq(gf.Array(3))


def steps(count):
    return RANDOM.normal(size=(count, 3)).astype(np.float32)


@pytest.mark.parametrize("junk", [1e30, np.nan])
def test_padding_changes_no_output_and_no_gradient(junk):
    net = gf.bidirectional(gf.lstm(4), gf.lstm(2)).init(SEQUENCE)
    alone = steps(2)
    padded = np.vstack([alone, np.full((3, 3), junk, np.float32)])

    @jax.jit
    @jax.value_and_grad
    def total(given, length):
        net, values = given
        return jax.numpy.sin(net(gf.Padded(values, length)).values).sum()

    value, (in_weights, in_input) = total((net, padded), 2)
    expected = jax.value_and_grad(lambda n, x: jax.numpy.sin(n(x)).sum(), (0, 1))(net, alone)
    assert_close((value, in_weights, in_input[:2]), expected, 1e-5)
    assert (in_input[2:] == 0).all()
    assert_close(net(gf.Padded(padded, 2)), net(alone), 1e-6)
    erosion = gf.pull_erosion(net, np.cos)(gf.Padded(padded, 2))
    assert_close(erosion.values, in_input, 1e-5)


def test_padding_is_harmless_even_at_a_pole_of_the_network():
    net = gf.map(gf.dense(1, bias=False) >> gf.activation("reciprocal")) >> gf.reduce("sum")
    gradient = jax.grad(lambda net: net.batch([steps(0), steps(1), steps(4)]).sum())(
        net.init(SEQUENCE)
    )
    assert np.isfinite(gradient.transition).all()


def test_each_row_of_a_batch_gets_its_own_final_state():
    net = gf.fold(gf.lstm(4)).init(SEQUENCE)
    xs = [steps(0), steps(1), steps(3)]
    expected = [reference.run(net, list(x)) for x in xs]
    padded = np.stack([np.vstack([x, np.full((3 - len(x), 3), np.nan)]) for x in xs])
    assert_close(net.batch(xs), expected, 1e-6)
    assert_close(net.batch(gf.Padded(padded, np.array([0, 1, 3]))), expected, 1e-6)


def test_two_hundred_lengths_compile_a_handful_of_programs():
    net, compilations = gf.map_accum(gf.rnn(5)).init(SEQUENCE), []

    def count(event, *_, **__):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        assert [net(steps(n)).shape for n in range(1, 201)] == [(n, 5) for n in range(1, 201)]
        assert 1 <= len(compilations) <= 6
        compilations.clear()
        xs = [steps(n) for n in range(1, 201)]
        gf.fit(net, xs, [np.zeros(len(x), int) for x in xs], epochs=2, batch_size=4)
        assert len(compilations) <= 6
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def test_a_stream_continues_from_a_final_state():
    net, xs = gf.map_accum(gf.lstm(4)).init(SEQUENCE), steps(7)
    state = (gf.Array(4), gf.Array(4))
    stream = gf.scan(net["cell"]).init((state, SEQUENCE))
    middle, early = stream((np.zeros(4), np.zeros(4)), xs[:3])
    last, late = stream(middle, xs[3:])
    assert_close(np.vstack([early, late]), net(xs), 1e-6)
    assert_close(last, gf.fold(net["cell"], whole_state=True).init(SEQUENCE)(xs), 1e-6)
    assert_close(last[0], gf.fold(net["cell"]).init(SEQUENCE)(xs), 1e-6)


def test_an_unfold_feeds_a_cell_its_own_output_and_can_be_continued():
    cell = gf.gru(3).init((gf.Array(3), (gf.Array(3), gf.Array(2))))
    first, context = steps(1)[0], np.array([0.5, -1.0])
    state, y, expected = np.zeros(3), first, []
    for _ in range(4):
        state, y = cell(state, (y, context))
        expected.append(y)
    half = gf.unfold(cell, 2, context=True, final_state=True)
    seed, early = half.init((gf.Array(3), gf.Array(2)))(first, context)
    _, late = half.init(((gf.Array(3), gf.Array(3)), gf.Array(2)))(seed, context)
    assert_close((early, late), expected, 1e-6)


def test_a_convolution_is_a_map_over_windows():
    xs = steps(9)
    on_array = gf.conv(2, 3, "tanh", stride=2, padding="same").init(gf.Array(9, 3))
    transition = np.column_stack([on_array.body[0].kernel.reshape(2, -1), on_array.body[0].bias])
    each = gf.flatten() >> gf.layer(transition, "tanh")
    mapped = (gf.windows(3, stride=2, padding="same") >> gf.map(each)).init(SEQUENCE)
    on_sequence = gf.conv(2, 3, "tanh", stride=2, padding="same").init(SEQUENCE)
    assert_close(on_array(xs), mapped(xs), 1e-6)
    assert_close(on_array(xs), on_sequence(xs), 1e-6)


def test_a_step_on_unequal_lengths_averages_over_the_labelled_places():
    net = (gf.map_accum(gf.gru(4)) >> gf.map(gf.dense(3))).init(SEQUENCE, dtype="float64")
    xs, ys = [steps(n) for n in (1, 0, 20)], [[2], [], [0, 1, -1, 2] * 5]
    stepped = gf.fit(net, xs, ys, optimizer=optax.sgd(1.0), epochs=1).net
    each = [gf.backprop(net, xs[i], gf.cross_entropy(ys[i], rate=1 / 16)) for i in (0, 2)]
    assert_close(
        stepped, jax.tree.map(lambda w, a, b: np.add(np.asarray(a), b) - np.asarray(w), net, *each)
    )
    with pytest.raises(gf.GlassfoldError, match="not as long"):
        gf.fit(net, xs, [[2, 2], [], ys[2]])


def test_only_the_bidirectional_network_can_tag_by_the_future():
    """The tag at each step is the next token."""
    xs = [RANDOM.integers(4, size=RANDOM.integers(4, 9)) for _ in range(500)]
    ys = [np.append(x[1:], -1) for x in xs]

    def accuracy(reader):
        net = (gf.map(gf.one_hot()) >> reader >> gf.map(gf.dense(4))).init(gf.Seq(gf.Token(4)))
        net = gf.fit(net, xs[:300], ys[:300], optimizer=optax.adam(0.02), epochs=25).net
        hits = [
            y.argmax(1)[:-1] == tags[:-1]
            for y, tags in zip(net.batch(xs[300:]), ys[300:], strict=True)
        ]
        return np.concatenate(hits).mean()

    assert accuracy(gf.bidirectional(gf.rnn(16), gf.rnn(16))) > 0.99
    assert accuracy(gf.map_accum(gf.rnn(32))) < 0.3


def test_a_tree_takes_a_target_at_every_node():
    layers = gf.tree_fold(gf.embedding(4), gf.dense(4, "tanh"), every_node=True) >> gf.map(
        gf.dense(2)
    )
    net, tree = layers.init(gf.Tree(gf.Token(5)), dtype="float64"), gf.tree([[1, 2, 3], 4])
    labels = gf.TreeValue(np.array([0, 1, -1, 1, 0, -1, 1]), tree.children)
    stepped = gf.fit(net, [tree], [labels], optimizer=optax.sgd(1.0), epochs=1).net
    assert_close(stepped, gf.backprop(net, tree, gf.cross_entropy(labels, rate=1 / 5)))


@pytest.mark.parametrize(
    "children",
    [[[-1, -1], [0, 0]], [[1, 2], [-1, -1], [-1, -1]], [[-1, -1]] * 2, [[-1, -1], [0, -1]]],
)
def test_arrays_that_are_no_tree_are_refused(children):
    net = gf.tree_fold(*gf.recursive(2)).init(gf.Tree(gf.Array(3)))
    with pytest.raises(gf.GlassfoldError, match="not a tree in post-order"):
        net(gf.TreeValue(steps(len(children)), np.array(children)))


def test_a_very_long_sequence_and_a_very_deep_tree():
    count = gf.graph(lambda total, x: (total + x, total), state=gf.Array(1))
    long = gf.fold(count).init(gf.Seq(gf.Array(1)))
    assert long(np.ones((100_000, 1), np.float32))[0] == 100_000
    assert ((long << gf.Loss(lambda y: y[0])).erosion(np.ones((100_000, 1), np.float32)) == 1).all()
    nested = 1.0
    for _ in range(5000):
        nested = [nested, 1.0]
    deep = gf.tree_fold(gf.identity(), gf.graph(lambda a, b: a + b)).init(gf.Tree(gf.Array()))
    assert deep(gf.tree(nested)) == 5001
    assert gf.pull_erosion(deep, np.ones_like)(gf.tree(nested)).values.sum() == 5001


@pytest.mark.parametrize("kind", [gf.Seq, gf.Tree])
def test_the_compiled_gradient_reserves_memory_in_proportion_to_the_size(kind):
    reader = gf.fold(gf.lstm(8)) if kind is gf.Seq else gf.tree_fold(*gf.tree_lstm(8))
    net = reader.init(kind(gf.Array(3)))

    def reserved(size):
        values, children = np.zeros((1, size, 3), np.float32), np.zeros((1, size, 2), np.int32)
        x = gf.Padded(values) if kind is gf.Seq else gf.TreeValue(values, children)
        gradient = jax.grad(lambda net, x: forward(net, x, 1, np.dtype("float32")).sum())
        return jax.jit(gradient).lower(net, x).compile().memory_analysis().temp_size_in_bytes

    assert reserved(10_001) < 11 * reserved(1001)


def test_batch_statistics_leave_out_padding():
    net, xs = gf.map(gf.batch_norm(momentum=1)).init(SEQUENCE), [steps(n) + 5 for n in (1, 4, 9)]
    real = np.vstack(xs)
    result = gf.fit(net, xs, xs, loss="mse", optimizer=optax.sgd(0.0), epochs=1).net
    assert_close(result(xs[1]), (xs[1] - real.mean(0)) / np.sqrt(real.var(0, ddof=1) + 1e-5), 1e-5)
    ys, _ = gf.training_mode(net, xs, jax.random.key(0))
    assert_close(ys.values[1, :4], (xs[1] - real.mean(0)) / np.sqrt(real.var(0) + 1e-5), 1e-5)


def test_batch_statistics_inside_a_scan_pool_all_its_real_steps():
    norm = gf.batch_norm(momentum=1)
    cell = gf.graph(lambda state, x: (state, norm(x)), state=gf.Array(1))
    xs = [steps(n) for n in (2, 5, 3)]
    _, statistics = gf.training_mode(gf.map_accum(cell).init(SEQUENCE), xs, jax.random.key(0))
    assert_close(statistics, (np.vstack(xs).mean(0), np.vstack(xs).var(0, ddof=1)), 1e-5)


def test_batch_statistics_leave_out_the_filling_of_a_short_batch():
    net, xs = gf.batch_norm(momentum=1).init(gf.Array(3)), steps(7)
    options = {"optimizer": optax.sgd(0.0), "epochs": 1, "batch_size": 4, "shuffle": False}
    assert_close(gf.fit(net, xs, xs, loss="mse", **options).net.mean.array, xs[4:].mean(0), 1e-6)


def test_batch_norm_gives_the_same_in_a_new_process_at_any_batch_size(tmp_path):
    xs = 3 * steps(32) + 7
    net = (gf.dense(5) >> gf.batch_norm() >> gf.relu >> gf.dense(2)).init(gf.Array(3))
    net = gf.fit(net, xs, (xs[:, 0] > 7).astype(int), epochs=5, batch_size=8).net
    gf.save(net, tmp_path / "net.gf")
    np.save(tmp_path / "xs.npy", xs)
    script = (
        "import glassfold as gf, numpy as np; net, xs = gf.load('net.gf'), np.load('xs.npy');"
        "np.save('ys.npy', [net.batch(xs), net.batch(xs, batch_size=1), [net(x) for x in xs]])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "ys.npy"), [net.batch(xs)] * 3, 1e-5)
    assert net[1].mean.array.any()


def test_a_stride_past_the_end_takes_one_window_and_no_memory():
    net = gf.max_pool(2, stride=2**40).init(gf.Array(3, 1))
    assert net([[1.0], [5.0], [9.0]]).tolist() == [[5.0]]
