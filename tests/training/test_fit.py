"""The compiled training loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from terms import assert_close, numbers

import glassfold as gf
from glassfold.training import trainer
from glassfold.training.schedule import choose_capacities, shuffled

RANDOM = np.random.default_rng(0)
XS = RANDOM.normal(size=(103, 4)).astype(np.float32)
YS = (XS[:, 0] * XS[:, 1] > 0).astype(int)
NET = (gf.dense(16, "tanh") >> gf.dropout(0.1) >> gf.dense(2)).init(gf.Array(4))
ADAM = optax.adam(0.03)


def test_it_learns_and_leaves_the_given_network_as_it_was():
    before = numbers(NET)
    result = gf.fit(NET, XS, YS, optimizer=ADAM, epochs=60, batch_size=16)
    assert np.mean(result.net.batch(XS).argmax(1) == YS) > 0.9
    assert [record["epoch"] for record in result.history] == list(range(1, 61))
    assert result.history[-1]["loss"] < result.history[0]["loss"] / 2
    np.testing.assert_array_equal(numbers(NET), before)


def test_the_seed_decides_the_weights_and_the_machines_speed_does_not(monkeypatch):
    def trained(seed):
        return gf.fit(NET, XS, YS, optimizer=ADAM, epochs=3, batch_size=2, seed=seed).net

    first = trained(0)
    monkeypatch.setattr(trainer, "_SECONDS_PER_CALL", 0)  # one step a call
    assert trained(0) == first != trained(1)


def test_no_example_is_dropped_and_the_short_batch_is_a_plain_mean():
    net = gf.layer(np.zeros((1, 8), np.float32), mask=[[1] * 7 + [0]])
    options = {"loss": "squared_error", "optimizer": optax.sgd(1.0), "epochs": 1, "batch_size": 3}
    weights = gf.fit(net, np.eye(7), np.ones(7), **options).net.transition[0, :7]
    assert_close(np.sort(weights), [1 / 3] * 6 + [1], 1e-6)


def test_batches_of_unequal_lengths_hold_each_example_once():
    spans = RANDOM.integers(0, 200, 1001)
    plan = shuffled(spans, 16, choose_capacities(spans, 100), RANDOM)
    assert sorted(plan.batches[plan.batches >= 0]) == list(range(1001))
    assert (plan.batches[:, 0] >= 0).all() and len(plan.batches) == 63
    assert (np.where(plan.batches >= 0, spans[plan.batches], 0).max(1) <= plan.reaches).all()


def test_early_stopping_keeps_the_best_weights():
    held = RANDOM.normal(size=(300, 4)), RANDOM.integers(2, size=300)
    result = gf.fit(NET, XS, YS, optimizer=ADAM, epochs=50, validation=held, patience=3)
    losses = [record["validation_loss"] for record in result.history]
    assert len(losses) == result.epoch + 3 < 50 and np.argmin(losses) + 1 == result.epoch
    actual = optax.softmax_cross_entropy_with_integer_labels(result.net.batch(held[0]), held[1])
    assert actual.mean() == pytest.approx(min(losses), rel=1e-5)


def test_averaging_follows_its_formula():
    net = gf.layer(np.zeros((1, 2)))
    options = {"loss": "squared_error", "optimizer": optax.sgd(0.1), "epochs": 30}
    weight = averaged = 0.0
    for step in range(30):
        weight -= 0.1 * (2 * weight - 1)
        averaged += max(0.3, 9 / (10 + step)) * (weight - averaged)
    assert_close(gf.fit(net, [[1.0]], [1.0], average=0.7, **options).net.transition, [averaged] * 2)


def test_a_loss_that_turns_nan_stops_the_run():
    with pytest.raises(gf.GlassfoldError, match=r"NaN or infinite by step \d+ of epoch 1,"):
        gf.fit(NET, XS, XS[:, :2], loss="mse", optimizer=optax.sgd(1e6), epochs=10**6, batch_size=2)


def test_weights_that_turn_nan_in_the_last_step_stop_it_too():
    with pytest.raises(gf.GlassfoldError, match="A weight became NaN"):
        gf.fit(NET, XS, YS, optimizer=optax.sgd(np.inf), epochs=1, batch_size=200)


MASK = RANDOM.random((2, 5)) < 0.5
MASKED = gf.layer(
    RANDOM.normal(size=(2, 5)).astype(np.float32) * [1, 1, 0, 1, 1], "tanh", MASK
).astype("float32")
OPTIMIZERS = {
    "adamw": optax.adamw(0.1, weight_decay=0.5),
    "lion": optax.lion(0.1),
    "noisy": optax.noisy_sgd(0.1, key=0),
    "lbfgs": optax.lbfgs(),
    "adafactor": optax.adafactor(0.1, weight_decay_rate=0.1),
    "accumulated": optax.MultiSteps(optax.adamw(0.1), 2),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
}


def assert_only_mutable_entries_moved(trained):
    before, after = np.asarray(MASKED.transition), np.asarray(trained.transition)
    assert after[~MASK].tobytes() == before[~MASK].tobytes()
    assert (after[MASK] != before[MASK]).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_masked_weights_stay_bit_identical_under_any_optimiser(name):
    result = gf.fit(MASKED, XS, YS, optimizer=OPTIMIZERS[name], epochs=2, average=0.5)
    assert_only_mutable_entries_moved(result.net)


def test_masked_weights_stay_bit_identical_in_a_users_own_loop():
    optimizer = OPTIMIZERS["adamw"]

    @jax.jit
    def step(net, memory):
        gradient = jax.grad(lambda net: jnp.square(jax.vmap(net)(XS) - 1).mean())(net)
        updates, memory = optimizer.update(gradient, memory, net)
        return optax.apply_updates(net, updates), memory

    net, memory = MASKED, optimizer.init(MASKED)
    for _ in range(5):
        net, memory = step(net, memory)
    assert_only_mutable_entries_moved(net)


@pytest.mark.parametrize(
    ("loss", "targets", "formula"),
    [
        ("cross_entropy", YS, lambda y: optax.softmax_cross_entropy_with_integer_labels(y, YS)),
        ("cross_entropy", np.full((103, 2), 0.5), lambda y: -jax.nn.log_softmax(y).mean(1)),
        ("binary_cross_entropy", np.eye(2)[YS], lambda y: np.logaddexp(0, y) - y * np.eye(2)[YS]),
        ("squared_error", XS[:, :2], lambda y: np.square(y - XS[:, :2]).sum(1) / 2),
        ("mse", XS[:, :2], lambda y: np.square(y - XS[:, :2])),
        ("mae", XS[:, :2], lambda y: np.abs(y - XS[:, :2])),
        (lambda y, label: -y[label], YS, lambda y: -y[np.arange(103), YS]),
    ],
)
def test_each_loss_is_its_formula(loss, targets, formula):
    net = NET[0] >> NET[2]
    history = gf.fit(net, XS, targets, loss=loss, optimizer=optax.sgd(0.0), epochs=1).history
    assert history[0]["loss"] == pytest.approx(
        float(formula(np.asarray(net.batch(XS))).mean()), rel=1e-5
    )


@pytest.mark.parametrize(
    ("xs", "ys", "options", "message"),
    [
        (XS, YS[:-1], {}, "103 inputs and 102 targets"),
        (XS[:0], YS[:0], {}, "0 inputs"),
        (XS[:, :3], YS, {}, "Expected Array(4)"),
        (XS, YS + 1, {}, "from 0 to 1, but one is 2"),
        (XS, YS - 1, {}, "but one is -1"),
        (XS, YS / 2, {}, "but one is 0.5"),
        (XS, np.array(["a"] * 103), {}, "Expected numbers"),
        (XS, YS, {"loss": "mse"}, "each target has shape ()"),
        (np.where(XS > 2, np.nan, XS), YS, {}, "inputs hold NaN"),
        (XS, YS, {"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        (XS, YS, {"loss": gf.squared_error(0.0)}, "holds one target"),
        (XS, YS, {"optimizer": optax.adam}, "Optax optimiser"),
        (XS, YS, {"patience": 2}, "needs validation"),
        (XS, YS, {"epochs": 0}, "at least 1"),
    ],
)
def test_bad_data_and_options_are_refused(xs, ys, options, message):
    with pytest.raises(gf.GlassfoldError) as caught:
        gf.fit(NET, xs, ys, **options)
    assert message in str(caught.value)


def test_one_logit_is_no_cross_entropy_and_a_softmax_is_no_logit():
    with pytest.raises(gf.GlassfoldError, match="binary_cross_entropy"):
        gf.fit(gf.dense(1).init(gf.Array(4)), XS, YS * 0)
    with pytest.warns(gf.GlassfoldWarning, match="takes logits"):
        gf.fit(gf.dense(2, "softmax").init(gf.Array(4)), XS, YS, epochs=1)


def test_the_progress_bar_goes_to_standard_error(capsys):
    gf.fit(NET, XS, YS, epochs=2, progress=True)
    printed = capsys.readouterr()
    assert "epoch 2/2" in printed.err and not printed.out


def test_dropout_draws_afresh_for_each_call_row_and_step_and_keeps_the_mean():
    drop = gf.dropout(0.25)
    cell = gf.graph(lambda state, x: (state, (drop(x), drop(x))), state=gf.Array(1))
    net = gf.map_accum(cell).init(gf.Seq(gf.Array(500)))
    ones = np.ones((4, 5, 500), np.float32)
    masks = np.reshape(gf.training_mode(net, ones, jax.random.key(0))[0], (40, 500))
    assert len(np.unique(masks, axis=0)) == 40 and set(np.unique(masks)) == {0, np.float32(4 / 3)}
    assert masks.mean() == pytest.approx(1, abs=0.02)
    assert (np.asarray(net.batch(ones)) == 1).all()


def test_whole_dropout_drops_whole_words():
    net = gf.map(gf.dropout(0.5, whole=True)).init(gf.Seq(gf.Array(6)))
    ys, _ = gf.training_mode(net, np.ones((3, 20, 6), np.float32), jax.random.key(0))
    assert set(np.unique(ys.sum(-1))) == {0, 12}


def stepped(net, xs, ys, **options):
    return gf.fit(net, xs, ys, optimizer=optax.sgd(0.1), epochs=1, batch_size=99, **options)


@pytest.mark.parametrize(("loss", "units"), [("cross_entropy", 2), ("binary_cross_entropy", 1)])
def test_a_class_weight_counts_as_copies_of_its_examples(loss, units):
    net, xs = gf.dense(units).init(gf.Array(2)), np.random.default_rng(0).normal(size=(4, 2))
    ys, copies = np.array([0, 1, 0, 0]), [0, 1, 1, 1, 2, 3]
    weighed = stepped(net, xs, ys, loss=loss, class_weights=[4 / 6, 3 * 4 / 6])
    assert_close(weighed.net, stepped(net, xs[copies], ys[copies], loss=loss).net, 1e-6)
    by_name, in_order = (stepped(net, xs, ys, loss=loss, class_weights=w) for w in ({1: 3}, [1, 3]))
    assert by_name.history == in_order.history
    for wrong in ([1], {2: 1}, [-1, 2], "balanced"):
        with pytest.raises(gf.GlassfoldError, match="each of the 2 classes"):
            stepped(net, xs, ys, loss=loss, class_weights=wrong)


def test_each_output_may_have_its_own_loss():
    heads = gf.dense(3).init(gf.Array(2)), gf.dense(1).init(gf.Array(2))
    net = gf.graph(lambda x: (heads[0](x), heads[1](x))).init(gf.Array(2))
    xs, ys = np.random.default_rng(0).normal(size=(3, 2)), ([0, 2, 1], [0.5, -1.0, 2.0])
    options = {"loss": ("cross_entropy", "mae"), "class_weights": ([1, 2, 3], None)}
    each = zip(heads, ys, *options.values(), strict=True)
    apart = [stepped(head, xs, y, loss=loss, class_weights=w).net for head, y, loss, w in each]
    assert_close(stepped(net, xs, ys, **options).net, apart, 1e-6)
    assert_close(stepped(net, xs, list(zip(*ys, strict=True)), **options).net, apart, 1e-6)
    with pytest.raises(gf.GlassfoldError, match="one for each output"):
        stepped(net, xs, ys, loss=["mse"])
