"""`gf.explain` of `net << loss`."""

import jax.numpy as jnp
import numpy as np
import pytest

import glassfold as gf

NET = (gf.dense(6, "tanh") >> gf.dense(3)).init(gf.Array(4), seed=1)
X = np.array([2.0, -1, 0.5, 3])
LOSSES = {
    "squared": NET << gf.squared_error([1.0, 0, 2]),
    "entropy": NET[:1] << (NET[1:] << gf.cross_entropy(2)),
    "own": NET << gf.Loss(lambda y: jnp.abs(y - 0.1).max()),
    "sum": 2 * (NET << gf.cross_entropy(0)) + gf.Loss(lambda x: (x**2).sum()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_scores_add_up_to_the_change_in_the_loss(name):
    loss = LOSSES[name]
    e = gf.explain(loss, X)
    assert e.output == pytest.approx(float(loss(X)), abs=1e-5)
    assert e.scores.sum() == pytest.approx(float(loss(X) - loss(0 * X)), abs=1e-4)


def test_the_gradient_is_the_erosion():
    loss = LOSSES["entropy"]
    assert np.allclose(gf.explain(loss, X, "gradient").scores, loss.erosion(X), atol=1e-6)


def test_a_squared_error_is_explained_as_the_layers_that_compute_it():
    target, xs = np.array([1.0, 0, 2]), np.array([X, -X, 0 * X])
    by_hand = NET >> gf.graph(lambda y: 0.5 * gf.reduce("sum")((y - target) ** 2)).init(NET.cod)
    for method in ("deeplift", "shapley"):
        ours, theirs = (gf.explain(n, xs, method, batch=True) for n in (LOSSES["squared"], by_hand))
        assert np.allclose(ours.scores, theirs.scores, atol=1e-5)


def test_a_loss_on_a_sequence():
    net = gf.map(gf.dense(2, "tanh")).init(gf.Seq(gf.Array(1)))
    x = np.array([[1.0], [2], [-3]])
    loss = net << gf.cross_entropy([0, -1, 1])
    e = gf.explain(loss, x)
    assert e.scores.sum() == pytest.approx(float(loss(x) - loss(0 * x)), abs=1e-5)
    assert e.scores[1] == 0 != e.scores[0]
    with pytest.raises(gf.GlassfoldError, match="differ in length"):
        gf.explain(loss, [x, x[:2]], batch=True)


def test_a_loss_on_a_tree_of_tokens():
    net = (gf.map(gf.embedding(3)) >> gf.map(gf.dense(2))).init(gf.Tree(gf.Token(5)))
    x = gf.tree([[1, 2], 3])
    loss = net << gf.cross_entropy([0, 1, -1, 1, 0])
    e = gf.explain(loss, x)
    assert e.output == pytest.approx(float(loss(x)), abs=1e-5)
    assert abs(e.residual) < 1e-5


def test_what_cannot_be_explained_is_refused():
    with pytest.raises(gf.GlassfoldError, match="no network to explain"):
        gf.explain(gf.cross_entropy(0), X)
    with pytest.raises(gf.GlassfoldError, match="no rule here for loss"):
        gf.explain(LOSSES["squared"], X, "lrp")
