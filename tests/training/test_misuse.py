"""A slip in Python gets its cause, place and remedy; a loss of the user is taken as meant."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import glassfold as gf
from glassfold.training import steps

XS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
LABELS = np.array([0, 1, 2, 0, 1, 2])
NET = gf.dense(3).init(gf.Array(4))
TAGGER = gf.map(NET).init(gf.Seq(gf.Array(4)))
HEADS = gf.graph(lambda x: (gf.dense(3)(x), gf.dense(1)(x))).init(gf.Array(4))
STILL = optax.sgd(0.0)
LOG_CHANCES = np.asarray(
    jax.nn.log_softmax(XS @ np.asarray(NET.transition)[:, :4].T + NET(0 * XS[0])[None])
)


def loss_of(net, xs, ys, loss):
    return gf.fit(net, xs, ys, loss=loss, optimizer=STILL, epochs=1).history[0]["loss"]


def indexed(y, label):
    return -jax.nn.log_softmax(y)[label]


def one_hot(y, label):
    return -(jax.nn.one_hot(label, 3) * jax.nn.log_softmax(y)).sum()


def test_a_loss_reads_its_variables_at_each_fit():
    weights = np.ones(3, np.float32)

    def weighted(y, label):
        return jnp.asarray(weights)[label] * indexed(y, label)

    first = loss_of(NET, XS, LABELS, weighted)
    weights *= 5
    assert loss_of(NET, XS, LABELS, weighted) == pytest.approx(5 * first)


def test_a_named_loss_is_compiled_once(monkeypatch):
    first = loss_of(NET, XS, LABELS, "cross_entropy")
    monkeypatch.setattr(steps, "run_training", None)  # only tracing calls it
    assert loss_of(NET, XS, LABELS, "cross_entropy") == first


@pytest.mark.parametrize(
    "loss", [indexed, one_hot, optax.softmax_cross_entropy_with_integer_labels]
)
def test_a_loss_of_classes_leaves_out_minus_one_and_refuses_what_is_no_class(loss):
    labels = np.array([0, -1, 2, -1, 1, 2])
    expected = pytest.approx(-LOG_CHANCES[[0, 2, 4, 5], [0, 2, 1, 2]].mean(), rel=1e-5)
    assert loss_of(NET, XS, labels, loss) == expected
    assert loss_of(TAGGER, [XS[:2], XS[2:]], [labels[:2], labels[2:]], loss) == expected
    for net, xs, ys in [(NET, XS, LABELS + 1), (TAGGER, [XS], [LABELS + 1])]:
        with pytest.raises(gf.GlassfoldError, match=r"0 to 2, but one is 3 \(label 2,"):
            loss_of(net, xs, ys, loss)


def test_another_negative_label_is_refused_unless_the_loss_itself_leaves_it_out():
    labels = np.array([0, 1, 2, -100, -100, -100])
    masked = loss_of(NET, XS, labels, lambda y, t: jnp.where(t == -100, 0, indexed(y, t)))
    assert masked == pytest.approx(-np.trace(LOG_CHANCES) / 3, rel=1e-5)
    with pytest.raises(gf.GlassfoldError, match="but one is -100"):
        loss_of(NET, XS, labels, indexed)


@pytest.mark.parametrize(
    "loss", [lambda y, t: jnp.abs(y - t).sum(), lambda y, t: jnp.where(t > 0, y[0], y[1])]
)
def test_counts_and_signs_are_not_taken_for_classes(loss):
    targets = np.array([-1, 1, 7, -1, 0, -5])
    expected = jax.vmap(loss)(NET.batch(XS), targets).mean()
    assert loss_of(NET, XS, targets, loss) == pytest.approx(float(expected), rel=1e-5)


def spoilt(array, *place):
    array = np.array(array, float)
    array[place] = np.nan
    return array


SLIPS = {
    "Array(4), one example, but got a batch of 6|net.batch(xs)": lambda: NET(XS),
    "Seq(Array(4)), one example, but got a batch of 2": lambda: TAGGER([XS, XS[:2]]),
    "a batch of Array(4), but got one example|net(x)": lambda: NET.batch(XS[0]),
    "a batch of Seq(Array(4)), but got one example": lambda: TAGGER.batch(XS),
    "got one example|[x]": lambda: gf.fit(NET, XS[0], [1]),
    "Expected Array(4), but got an array of shape (3,).": lambda: NET(XS[0, :3]),
    "dense is an architecture|.batch|.init(": lambda: gf.dense(3).batch(XS),
    ".weight_count|.init(": lambda: gf.dense(3).weight_count,
    'loss="cross_entropy"': lambda: gf.fit(NET, XS, LABELS, loss=gf.cross_entropy),
    'loss="squared_error"': lambda: gf.fit(NET, XS, LABELS, loss=gf.squared_error),
    "function (output, target)": lambda: gf.fit(NET, XS, LABELS, loss=lambda y: y.sum()),
    "gf.cross_entropy(target)": lambda: NET << gf.cross_entropy,
    "training inputs hold NaN|example 4, entry [2]|Drop": lambda: gf.fit(
        NET, spoilt(XS, 4, 2), LABELS
    ),
    "validation targets hold NaN|example 3,": lambda: gf.fit(
        NET, XS, LABELS, validation=(XS, spoilt(LABELS, 3))
    ),
    "example 2, position 0, entry [1]": lambda: gf.fit(
        TAGGER, [XS, XS[:0], spoilt(XS, 0, 1)], [LABELS, LABELS[:0], LABELS]
    ),
    "example 5, part 1,": lambda: gf.fit(HEADS, XS, (XS[:, :3], spoilt(LABELS, 5)), loss="mse"),
    'do not sum to 1|default loss|loss="mse"': lambda: gf.fit(NET, XS, XS[:, :3]),
    "gives 2 outputs|as a tuple": lambda: gf.fit(HEADS, XS, LABELS),
    'In output 1|loss="mse"|(outputs, targets)': lambda: gf.fit(HEADS, XS, (LABELS, XS[:, 0])),
    "each of the 2 units": lambda: gf.dense(2, bias=[1, 2, 3]).init(gf.Array(2)),
    "scale|at least 0": lambda: gf.embedding(2, scale=-1),
    "Only one size": lambda: gf.reshape(-1, -1),
    "Optax optimiser": lambda: gf.Learner(NET, "adam"),
    "count|not -1": lambda: gf.Dist({1: 1}).most_likely(-1),
    "count|not -2": lambda: gf.Dist({1: 1}).sample(-2),
}


@pytest.mark.parametrize("words", SLIPS)
def test_a_slip_is_named(words):
    with pytest.raises(gf.GlassfoldError) as caught:
        SLIPS[words]()
    assert [word for word in words.split("|") if word not in str(caught.value)] == []


def test_an_architecture_still_answers_hasattr():
    layer = copy.copy(gf.dense(3))
    assert not hasattr(layer, "batch") and not hasattr(layer, "nonsense") and layer.name == "dense"


@pytest.mark.parametrize(
    ("last", "units", "loss"),
    [("softmax", 2, "cross_entropy"), ("sigmoid", 1, "binary_cross_entropy")],
)
def test_a_last_softmax_or_sigmoid_learns_the_true_probability(last, units, loss):
    xs, ys = np.zeros((10, 1)), np.array([1] * 7 + [0] * 3)
    net = gf.dense(units, last).init(gf.Array(1))
    with pytest.warns(gf.GlassfoldWarning, match="takes logits"):
        result = gf.fit(net, xs, ys, loss=loss, optimizer=optax.sgd(2.0), epochs=40)
    assert float(result.net([0.0])[-1]) == pytest.approx(0.7, abs=1e-3)
