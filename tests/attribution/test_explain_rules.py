"""Each rule on a case with a closed-form answer, and the cases that other tools get wrong."""

import itertools
import math

import jax
import numpy as np
import pytest
from terms import assert_close, numbers

import glassfold as gf
from glassfold.attribution import deeplift
from glassfold.core.primitives.nonlinear import Product
from glassfold.core.semantics import direct

METHODS = "deeplift lrp integrated_gradients shapley occlusion gradient gradient_x_input".split()  # noqa: SIM905
RANDOM = np.random.default_rng(0)


def double(architecture, dom):
    """A float64 network, though it may have no weights of its own."""
    net = architecture.init(dom, dtype="float64")
    return net if net.weight_count else net >> gf.layer(np.eye(net.cod.size, net.cod.size + 1))


def scores(net, x, *arguments, **options):
    return gf.explain(net, x, *arguments, **options).scores


@pytest.mark.parametrize("method", METHODS)
def test_on_an_affine_map_every_method_gives_weight_times_input(method):
    e = gf.explain(gf.layer([[2.0, -1, 5], [0, 1, 0]]), [3.0, 4.0], method)
    assert (e.index, e.output) == (0, 7)
    assert_close(e.scores, [2, -1] if method == "gradient" else [6, -4], 1e-8)
    assert (e.residual is None) == (method in ("occlusion", "gradient", "gradient_x_input"))


def test_the_product_rules():
    net = double(gf.graph(lambda x: x[:1] * x[1:]), gf.Array(2))
    assert_close(scores(net, [3, 5], baseline=[1, 2]), [(3 - 1) * 3.5, (5 - 2) * 2])
    gated = double(gf.graph(lambda x: x[:1] * gf.sigmoid(x[1:])), gf.Array(2))
    assert_close(scores(gated, [3, math.log(3)], "lrp", epsilon=0), [3 * 0.75, 0])


@pytest.mark.parametrize(
    ("x", "baseline", "expected"),
    [
        ([1, 5, 2], [0, 0, 0], [0, 5, 0]),
        ([4, 4, 1], [0, 0, 0], [4, 0, 0]),  # a tie
        ([1, 5, 2], [3, 0, 0], [0, 2, 0]),  # the baseline's maximum lies elsewhere
        ([1, 5, 2], [0, 0, 9], [0, 0, -4]),
        ([5, 1, 0], [1, 5, 0], [0, 0, 0]),
    ],
)
def test_the_max_rule(x, baseline, expected):
    pool = double(gf.reshape(3, 1) >> gf.max_pool(3) >> gf.flatten(), gf.Array(3))
    assert_close(scores(pool, x, baseline=baseline), expected)
    assert_close(scores(pool, x, "lrp", epsilon=0), np.eye(3)[np.argmax(x)] * max(x))


def test_the_softmax_rules():
    """Of two, the softmax is the sigmoid of the difference, so the chord's slope is known."""
    net, sigmoid = double(gf.softmax(), gf.Array(2)), lambda z: 1 / (1 + math.exp(-z))
    slope = (sigmoid(3 - 1) - sigmoid(0)) / 2
    assert_close(scores(net, [3, 1], output=0), [3 * slope, -1 * slope])
    assert_close(scores(net, [3, 1], "lrp", output=0, epsilon=0), [sigmoid(2), 0])
    assert np.isfinite(scores(net, [900, -900], baseline=[-900, 900])).all()


def test_the_lrp_rules_on_one_neuron():
    net, x = gf.layer([[3.0, 1, -2, 0]]), [1, 1, 1]
    e = gf.explain(net, x, "lrp", epsilon=0.5)
    assert_close(e.scores, np.array([3, 1, -2]) * 2 / 2.5)
    assert e.absorbed_by == {("net", "stabiliser"): pytest.approx(0.5 * 2 / 2.5)}
    assert_close(scores(net, x, "lrp", rule="z_plus", epsilon=0), [1.5, 0.5, 0])
    assert_close(scores(net, x, "lrp", rule="gamma", gamma=1, epsilon=0), [2, 2 / 3, -2 / 3])
    assert_close(scores(net, [1, 1, -1], "lrp", rule="z_plus", epsilon=0), [3, 1, 2])


def test_lrp_reports_a_bias_and_does_not_double_a_skip_connection():
    e = gf.explain(double(gf.graph(lambda x: x + 9), gf.Array(1)), [1.0], "lrp")
    assert (*e.scores, e.absorbed) == pytest.approx((1, 9))
    assert e.absorbed_by["net[0].rescale", "bias"] == pytest.approx(9)
    skip = gf.residual(gf.dense(3, bias=False)).init(gf.Array(3), dtype="float64")
    e = gf.explain(skip, [1, 2, 3], "lrp")
    assert e.scores.sum() == pytest.approx(e.output) and abs(e.absorbed) < 1e-8


def test_lrp_books_what_reaches_an_initial_state():
    cell = gf.graph(lambda h, x: (new := gf.sigmoid(h) + x, new), state=gf.Array(1))
    e = gf.explain(double(gf.fold(cell), gf.Seq(gf.Array(1))), [[2.0]], "lrp", epsilon=0)
    assert e.scores.item() == 2 and e.absorbed_by == {("net[0].fold.zeros", "initial state"): 0.5}


@pytest.mark.parametrize("cell", [gf.lstm(3), gf.gru(3)], ids=["lstm", "gru"])
def test_padding_gets_zero_and_the_rest_adds_up(cell):
    net = double(gf.fold(cell) >> gf.dense(1), gf.Seq(gf.Array(2)))
    x = RANDOM.normal(size=(2, 2))
    padded = gf.Padded(np.vstack([x, np.full((3, 2), np.nan)]), 2)
    found = scores(net, padded).values
    assert found.shape == (5, 2) and not found[2:].any()
    assert found.sum() == pytest.approx((net(x) - net(0 * x)).item(), abs=1e-13)
    both = gf.Padded(np.stack([padded.values, np.ones((5, 2))]), np.array([2, 4]))
    assert_close(scores(net, both, batch=True).values[0], found)


def test_attention_over_two_positions_adds_up():
    net = double(gf.attention(3), (gf.Array(2), gf.Seq(gf.Array(2))))
    x = RANDOM.normal(size=2) * 3, RANDOM.normal(size=(2, 2)) * 3
    assert numbers(scores(net, x, output=1)).sum() == pytest.approx(net(x)[1], abs=1e-13)


@pytest.mark.parametrize("method", ["deeplift", "lrp"])
def test_dropout_is_off_and_a_tied_layer_is_two_copies(method):
    layer = gf.dense(3, "tanh").init(gf.Array(3), dtype="float64")
    tied = gf.graph(lambda x: layer(gf.dropout(0.5)(layer(x)))).init(gf.Array(3))
    x = RANDOM.normal(size=3)
    assert_close(scores(tied, x, method), scores(layer >> layer, x, method))
    assert np.array_equal(scores(tied, x, method), scores(tied, x, method))


def test_a_token_is_scored_at_its_embedding():
    net = double(gf.map(gf.embedding(1)) >> gf.reduce("sum"), gf.Seq(gf.Token(4)))
    table = numbers(net)
    assert_close(scores(net, [3, 0, 3]), table[[3, 0, 3]])
    assert_close(scores(net, [3, 0], baseline=[1, -1]), [table[3] - table[1], table[0]])


@pytest.fixture(scope="module")
def mlp():
    return (gf.dense(8, "tanh") >> gf.dense(2)).init(gf.Array(5), dtype="float64")


def test_a_background_is_the_mean_over_its_baselines(mlp):
    x, background = RANDOM.normal(size=5), RANDOM.normal(size=(3, 5))
    e = gf.explain(mlp, x, background=background, output=1)
    assert_close(e.scores, np.mean([scores(mlp, x, baseline=b, output=1) for b in background], 0))
    assert e.baseline_output == pytest.approx(mlp.batch(background)[:, 1].mean())


def test_shapley_values_by_their_definition_and_by_sampling(mlp):
    x, expected = 2 * RANDOM.normal(size=5), np.zeros(5)
    for order in itertools.permutations(range(5)):
        joined = np.tril(np.ones((6, 5)), -1)[:, np.argsort(order)] * x[None]
        expected[list(order)] += np.diff(mlp.batch(joined)[:, 0]) / 120
    exact = gf.explain(mlp, x, "shapley", output=0)
    assert_close(exact.scores, expected)
    assert not exact.standard_error.any()
    drawn = [gf.explain(mlp, x, "shapley", output=0, samples=40, seed=s) for s in range(30)]
    misses = np.array([(e.scores - expected) / e.standard_error for e in drawn])
    assert 0.75 < misses.std() < 1.4


def test_a_group_is_one_feature(mlp):
    x = RANDOM.normal(size=5)
    found = scores(mlp, x, "occlusion", output=0, groups=[0, 0, 1, 1, -1])
    without = mlp(x * [0, 0, 1, 1, 1])[0]
    assert found[0] == found[1] == pytest.approx((mlp(x)[0] - without) / 2) and found[4] == 0


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_is_its_examples_one_by_one(method):
    net = double(gf.map_accum(gf.gru(2)), gf.Seq(gf.Array(2)))
    xs = [RANDOM.normal(size=(length, 2)) for length in (3, 1, 2)]
    together = gf.explain(net, xs, method, output=(-1, 0), batch=True)
    assert list(together.index) == [4, 0, 2]
    for x, found in zip(xs, together.scores, strict=True):
        assert found.shape == x.shape
        assert_close(found, scores(net, x, method, output=-2))


def test_a_large_residual_warns_and_stays_out_of_the_scores(monkeypatch):
    steep = gf.layer([[40.0, -30.0]], "tanh")
    with pytest.warns(gf.GlassfoldWarning, match="more steps"):
        e = gf.explain(steep, [1.0], "integrated_gradients", steps=2)
    assert e.residual == pytest.approx(2 - e.scores.item()) and abs(e.residual) > 0.1
    broken = jax.tree_util.Partial(lambda back: (back, back))
    monkeypatch.setattr(direct, "MOST_WORK", 0)  # or it would run in NumPy, without these rules
    monkeypatch.setitem(deeplift.RULES, Product, lambda *_: broken)
    with pytest.warns(gf.GlassfoldWarning, match="miss their sum"):
        gf.explain(double(gf.graph(lambda x: x[:1] * x[2:]), gf.Array(3)), [3, 0, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "deep_lift"}, "Did you mean 'deeplift'"),
        ({"output": 2}, "no such output"),
        ({"output": 0.5}, "no entry 0.5"),
        ({"baseline": [1, 2]}, "shaped like the input"),
        ({"baseline": np.nan}, "NaN"),
        ({"method": "lrp", "baseline": 1}, "takes no baseline"),
        ({"steps": 3}, "does not apply"),
        ({"method": "lrp", "gamma": 1}, "needs the rule"),
        ({"groups": [0] * 5}, "takes no groups"),
        ({"baseline": 0, "background": np.ones((2, 5))}, "not both"),
    ],
)
def test_bad_arguments_are_named(mlp, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.explain(mlp, np.ones(5), **options)


def test_a_baseline_of_another_length_or_at_a_pole_is_refused():
    net = double(gf.map(gf.activation("log")) >> gf.reduce("sum"), gf.Seq(gf.Array(1)))
    with pytest.raises(gf.GlassfoldError, match="lengths"):
        gf.explain(net, np.ones((3, 1)), baseline=np.ones((2, 1)))
    with pytest.raises(gf.GlassfoldError, match="another baseline"):
        gf.explain(net, np.ones((3, 1)))
