"""Composition, wiring, type errors, and networks as JAX values."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from terms import assert_close, cases

import glassfold as gf

VECTOR = gf.Array(3)
X = np.array([0.5, -1.0, 2.0], np.float32)


def refusal(action):
    with pytest.raises(gf.GlassfoldError) as caught:
        action()
    return str(caught.value)


@given(cases())
def test_chains_are_associative_with_the_identity_as_unit(c):
    f = c.net
    g = c.following(f)
    h = c.following(g)
    assert (f >> g) >> h == f >> (g >> h) != f >> g
    assert gf.identity(f.dom) >> f == f == f >> gf.identity(f.cod) == (f >> gf.identity()).init()
    whole = f >> g >> h
    assert all(whole[:cut] >> whole[cut:] == whole for cut in range(len(whole) + 1))


@given(cases(), cases())
def test_parallel_is_associative_and_interchanges_with_chains(c, d):
    f, g = gf.named("f", c.net), gf.named("g", d.net)
    h, k = gf.named("h", c.following(f)), gf.named("k", d.following(g))
    assert (f @ g) @ h == f @ (g @ h)
    x = (c.x, d.x)
    assert_close(((f @ g) >> (h @ k))(x), ((f >> h) @ (g >> k))(x))
    assert_close((f @ g)(x), (f(c.x), g(d.x)))


def test_architectures_draw_the_same_weights_in_any_grouping():
    a, b, c = gf.dense(4, "relu"), gf.dense(5), gf.dense(2)
    assert ((a >> b) >> c).init(VECTOR, seed=1) == (a >> (b >> c)).init(VECTOR, seed=1)
    assert (a >> b).init(VECTOR, seed=1) != (a >> b).init(VECTOR, seed=2)
    assert ((a @ b) @ c).init((VECTOR,) * 3) == (a @ (b @ c)).init((VECTOR,) * 3)


def test_a_network_keeps_its_weights_when_composed_with_an_architecture():
    trained = gf.dense(4, "relu").init(VECTOR, seed=7)
    assert (trained >> gf.dense(2)).init(seed=1)[0] == trained
    assert (gf.dense(3) >> trained).init(gf.Array(9))[1] == trained
    assert (gf.layer(np.ones((2, 4))) >> gf.dense(1)).init()[1].transition.dtype == np.float64


def test_only_a_graph_ties_weights():
    layer = gf.dense(3, "tanh")
    assert (layer >> layer).init(VECTOR).weight_count == 24
    tied = gf.graph(lambda x: layer(layer(x))).init(VECTOR)
    assert tied.weight_count == 12
    copies = tied["layer"] >> tied["layer"]
    slope = jax.grad(lambda net: net(X).sum())
    assert_close(slope(tied)["layer"].transition, sum(g.transition for g in slope(copies)), 1e-6)


def test_wires_do_numpys_arithmetic():
    def formula(a, b):
        return (
            (2 - a) * b / 4
            + np.arange(3.0) * a**3
            - 1 / (b * b + 1)
            + a[::-1] / (a[0] + 9)
            - b[..., 1]
        )

    net = gf.graph(formula).init((VECTOR, gf.Array(3, 3)))
    b = np.arange(9, dtype=np.float32).reshape(3, 3) / 7
    assert_close(net(X, b), formula(X, b), 1e-6)


def test_the_gate_of_a_product_is_found_on_either_side():
    for wiring in [
        lambda x: gf.tanh(x) * (1 - gf.sigmoid(x)),
        lambda x: (1 - gf.sigmoid(x)) * gf.tanh(x),
    ]:
        net = gf.graph(wiring).init(VECTOR)
        gate, _ = net.steps[-1][1]
        assert net.boxes[net.steps[gate - 1][0]].kind == "rescale"


def test_a_type_error_names_the_place_and_the_remedy():
    encoder = gf.conv(16, 3) >> gf.max_pool(2) >> gf.conv(16, 3) >> gf.dense(3)
    assert refusal(lambda: gf.named("encoder", encoder).init(gf.Array(20, 20, 1))) == (
        "Cannot connect encoder[2] to encoder[3]:\n"
        "  conv   produces Array(7, 7, 16)\n"
        "  dense  expects  Array(784)\n"
        "7 × 7 × 16 = 784: put gf.flatten() between them."
    )


def wired(function, dom=VECTOR):
    return lambda: gf.graph(function).init(dom)


NET = gf.dense(2).init(VECTOR)
SEQUENCE = gf.Seq(VECTOR)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: NET >> NET, "Cannot connect net[0] to net[1]"),
        (lambda: gf.dense(2).init(gf.Token(5)), "gf.embedding"),
        (lambda: (gf.map(gf.dense(2)) >> gf.dense(1)).init(SEQUENCE), "gf.fold"),
        (lambda: gf.fold(gf.lstm(2)).init(gf.Seq(gf.Token(5))), "cell.lstm.gates"),
        (lambda: gf.fold(gf.lstm(2)).init(gf.Array(5, 3)), "gf.as_sequence"),
        (lambda: gf.fold(gf.dense(2)), "does not say what state"),
        (lambda: gf.fold(gf.dense(2), state=VECTOR).init(SEQUENCE), "a pair (state, output)"),
        (lambda: gf.residual(gf.dense(2)).init(VECTOR), "must keep its input's type"),
        (lambda: gf.conv(2, 5).init(gf.Array(3, 3, 1)), "room for a window"),
        (lambda: (gf.dense(2) @ gf.dense(2)).init(VECTOR), "a tuple of 2"),
        (lambda: gf.dense(2, "rleu"), "Did you mean 'relu'"),
        (lambda: gf.dense(2, np.tanh), "jax.numpy"),
        (lambda: gf.dense(0), "at least 1"),
        (lambda: gf.dense(2).init(3), "not a type"),
        (lambda: gf.dense(2)(X), ".init("),
        (lambda: gf.dense(2) >> gf.flatten, "Call a layer"),
        (lambda: NET >> X, "net(x)"),
        (lambda: NET(np.ones(4)), "Expected Array(3), but got an array of shape (4,)"),
        (lambda: NET("abc"), "Expected Array(3)"),
        (lambda: NET["gate"], "no part named"),
        (lambda: gf.embedding(2).init(gf.Token(5))(5), "from 0 to 4"),
        (lambda: gf.embedding(2).init(gf.Token(5))(-1), "from 0 to 4"),
        (lambda: gf.layer([1.0, 2.0]), "k × (n+1)"),
        (lambda: gf.layer(np.ones((2, 3)), mask=np.ones((3, 2))), "2 × 2"),
        (lambda: gf.squared_error([1.0, 2.0])(X), "target has shape (2,)"),
        (lambda: gf.cross_entropy(3)(X), "from 0 to 2"),
        (lambda: gf.Loss(lambda y: y)(X), "one number"),
        (lambda: gf.pull_erosion(NET, lambda y: np.ones(5))(X), "shaped like"),
        (wired(lambda x: x if x > 0 else -x), "gate instead"),
        (wired(lambda x: x if x else -x), "gate instead"),
        (wired(lambda x: np.tanh(x)), "gf.tanh(x)"),
        (wired(lambda x: np.concatenate([x, x])), "gf.concat"),
        (wired(lambda x: jnp.tanh(x)), "gf.tanh(x)"),
        (wired(lambda x: x[7]), "no entries"),
        (wired(lambda x: x + x[:2]), "do not broadcast"),
        (wired(lambda x: 3), "only wires"),
        (wired(lambda x: gf.graph(lambda y: y + x)(x)), "another graph"),
    ],
)
def test_bad_use_is_refused_with_its_cause(action, message):
    assert message in refusal(action)


def test_a_token_out_of_range_inside_jit_gives_nan_and_not_a_neighbour():
    for layer in (gf.embedding(2), gf.one_hot()):
        net = jax.jit(layer.init(gf.Token(5)))
        assert np.isnan(net(5)).all() and np.isnan(net(-1)).all() and np.isfinite(net(4)).all()


def test_a_users_own_jit_grad_and_vmap_work():
    net = (gf.fold(gf.lstm(4)) >> gf.dense(2)).init(SEQUENCE)
    xs = np.random.default_rng(0).normal(size=(5, 6, 3)).astype(np.float32)
    assert_close(jax.jit(jax.vmap(net))(xs), net.batch(xs), 1e-6)
    assert_close(jax.jit(lambda net, xs: net.batch(xs))(net, xs), [net(x) for x in xs], 1e-6)
    loss = gf.squared_error([1.0, 0.0])
    assert_close(jax.grad(net << loss)(xs[0]), (net << loss).erosion(xs[0]), 1e-6)
    assert {leaf.dtype for leaf in jax.tree.leaves(net)} == {np.dtype("float32")}


def test_float64_is_kept_or_refused_but_never_truncated():
    net = gf.layer(np.array([[1 + 1e-12, 0.0]]))
    assert net([1.0])[0] - 1 == pytest.approx(1e-12, rel=1e-3)
    assert "enable_x64" in refusal(lambda: jax.grad(lambda net: net([1.0])[0])(net))
    assert "enable_x64" in refusal(lambda: jax.jit(net)(np.ones(1)))
    with jax.enable_x64(True):
        assert jax.jit(net)(np.ones(1))[0] > 1
        assert NET(X).dtype == np.float32
    assert gf.layer(np.ones((1, 2), np.float32))([1.0]).dtype == np.float32


@given(cases())
def test_unfolding_a_term_by_its_own_parts_gives_it_back(c):
    assert gf.ana(lambda node: (node.with_parts, node.parts.values()), c.net) == c.net
    assert gf.cata(lambda node, inner: node.with_parts(*inner.values()), c.net) == c.net


def test_ana_goes_deeper_than_pythons_stack():
    assert gf.ana(lambda n: (lambda depth: depth + 1, [n - 1]) if n else 0, 5000) == 5000


def test_importing_changes_no_jax_setting():
    script = (
        "import jax; before = dict(jax.config.values); import glassfold as gf;"
        "gf.layer([[1.0, 2.0]])([1.0]);"
        "assert all(jax.config.values[k] == v for k, v in before.items())"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
