"""A table's trees: the boosting baseline, `--net forest`, and the blend."""

import functools

import numpy as np
import pandas as pd
import pytest
from samples import notes, trained
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import ExtraTreeRegressor

from glassfold.core.primitives.forest import Forest
from glassfold.core.recursion import nodes
from glassfold.flat_graph.forests.trees import Trees
from glassfold.tasks.table.forest_inputs import BLANK, LARGEST, forest_inputs
from glassfold.tasks.table.trees.binning import Binned, choose_edges
from glassfold.tasks.table.trees.blend import choose_weights


def steps(rows, seed=0):
    """The target has a step in `pay`, and then a dip that a monotone model must not have."""
    random = np.random.default_rng(seed)
    pay, debt = random.uniform(0, 10, (2, rows))
    town = random.choice(["Ash", "Elm", "Fir"], rows)
    y = 4 * (pay > 3) - 2 * (np.abs(pay - 7) < 1) - 0.5 * debt + (town == "Elm")
    table = pd.DataFrame({"pay": pay, "debt": debt, "town": town})
    table.loc[::11, "debt"] = np.nan
    return table.assign(y=y + random.normal(0, 0.3, rows))


def forests_in(net):
    return [node for _, node in nodes(net) if isinstance(node, Forest)]


def features_of(model, rows):
    with notes():
        xs = model._task.unlabelled_examples(rows).xs
    return np.asarray(forest_inputs(model._task.layout, np.dtype("float32")).batch(xs))


@functools.cache
def forest():
    return trained(steps(400), "y", net="forest", test=steps(200, 1), epochs=8)


@pytest.mark.parametrize(
    ("estimator", "blank"),
    [
        (HistGradientBoostingRegressor(max_iter=20, min_samples_leaf=3), np.nan),
        (ExtraTreeRegressor(min_samples_leaf=3, random_state=0), -1),
    ],
)
def test_trees_grown_on_bins_give_the_same_on_the_features(estimator, blank):
    random, every = np.random.default_rng(0), np.arange(2000)
    codes = random.geometric(0.02, 2000)  # many are too rare for a bin of their own
    xs = np.column_stack([random.normal(size=2000), codes, random.integers(4, size=2000)])
    xs = xs.astype(np.float32)
    ys = xs[:, 0] + np.sin(codes) + 3 * (every % 7 == 0) + 2 * (every % 5 == 0)
    xs[::7, 0] = xs[::5, 2] = BLANK
    binned = Binned.of(xs, [1]).ordered(ys, np.ones(2000), every[:1500])
    estimator.fit(binned.at(every[:1500], blank), ys[:1500])
    trees, bias = binned.trees_of(estimator, blank)
    splits, values = Trees.of(trees, LARGEST)
    expected = estimator.predict(binned.at(every, blank))
    np.testing.assert_allclose(values[splits.leaves(xs), 0].sum(1) + bias, expected, atol=1e-9)


@pytest.mark.parametrize(
    "column",
    [np.arange(-300, 301), np.repeat([-1, 1], 9), np.arange(-20, 20) * 1e-36, np.arange(90) / 10],
)
def test_an_edge_is_no_training_value_and_is_not_tiny(column):
    edges = choose_edges(column := column.astype(np.float32))
    assert len(edges) and np.abs(edges).min() > 1e-30 and not np.isin(edges, column).any()
    is_inside = (column.min() < edges) & (edges < column.max())
    assert np.unique(edges[is_inside].searchsorted(column), return_counts=True)[1].min() >= 3


def test_a_long_periodic_column_has_an_edge_between_any_two_of_its_values():
    assert len(choose_edges(np.arange(780_000, dtype=np.float32) % 24)) == 23


def test_three_training_rows_reach_each_leaf():
    model = forest()
    for net in (model.net, model._baselines["boosting"]):
        (found,), xs = forests_in(net), features_of(model, steps(400))
        reached = np.bincount(found.trees.leaves(xs).ravel(), minlength=found.trees.leaf_count)
        assert reached.min() >= 3 and not np.isin(found.trees.cuts, xs).any()


def test_a_forest_learns_steps_and_its_intervals_cover():
    scores, fresh = forest().evaluation, steps(2000, 2)
    assert scores.metrics["rmse"] < 0.6 * scores.baselines["linear"]["rmse"]
    with notes():
        found = forest().predict(fresh).to_dict()
    assert fresh["y"].between(found["lower"], found["upper"]).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("labels", [None, ["a", "b"], ["b", "a", "c"]])
def test_each_tree_is_monotone(labels):
    data, options = steps(300), {"increasing": "pay", "decreasing": "debt", "epochs": 3}
    if labels:
        data["y"] = pd.qcut(-data["y"], len(labels), labels=labels).astype(str)
    model = trained(data, "y", net="forest", positive=labels and labels[0], **options)
    (found,), xs = forests_in(model.net), features_of(model, steps(40, 1))
    # Two classes have one output, the log-odds of the second.
    signs = np.array({None: [1], "a": [-1], "b": [-1, 1, -1]}[labels and labels[0]])
    for feature, direction in enumerate([1, -1]):
        grid = np.repeat(xs, 200, axis=0)
        grid[:, feature] = np.tile(np.linspace(-1, 11, 200), len(xs))
        values = np.asarray(found.values)[found.trees.leaves(grid), 0].reshape(len(xs), 200, -1)
        rises = direction * np.diff(values, axis=1) * signs[found.trees.outputs][None, None]
        assert rises.min() == 0 < rises.max()


def test_a_forest_of_many_classes_learns_all_but_one_of_a_single_row():
    x = np.random.default_rng(0).uniform(0, 8, 500)
    data = pd.DataFrame({"x": x, "y": ["odd", *np.char.add("c", x[1:].astype(int).astype(str))]})
    assert trained(data, "y", net="forest", epochs=3).evaluation.metrics["accuracy"] > 0.9


def test_a_forest_does_not_learn_from_its_validation_rows():
    data = steps(200)
    held = data[:60].assign(y=data["y"][:60] + 3)
    model = trained(data, "y", net="forest", validation=held, test=data, epochs=5)
    with notes():
        assert np.mean(model.predict(data)) == pytest.approx(data["y"].mean(), abs=0.2)


def test_a_blend_is_the_sum_of_its_parts_and_beats_the_ensemble_on_a_step():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(1400, 5))).add_prefix("x")
    data["y"] = data.sum(axis=1) + 3 * (np.sin(3 * data["x0"]) > 0) + random.normal(0, 0.3, 1400)
    options = {"test": data[400:], "epochs": 12}
    blend, ensemble = (trained(data[:400], "y", net=net, **options) for net in (None, "ensemble"))
    assert len(forests_in(blend.net)) == 1 and not forests_in(ensemble.net)
    assert blend.evaluation.metrics["rmse"] < 0.95 * ensemble.evaluation.metrics["rmse"]
    xs = blend._task.examples(data[:9]).xs
    network, trees = (np.asarray(blend.net[name].batch(xs)) for name in ("network", "trees"))
    np.testing.assert_allclose(blend.net.batch(xs), network + trees, atol=1e-5)
    weights = network / np.asarray(ensemble.net.batch(xs))
    assert 0 < weights.min() == pytest.approx(weights.max(), rel=1e-3)


def test_weights_follow_many_rows_and_stay_near_the_prior_for_few():
    ys, *errors = np.random.default_rng(0).normal(size=(4, 20_000))
    each = np.array([ys + errors[0], ys + 2 * errors[1], 5 * errors[2]])[:, :, None]
    weights = choose_weights(each, ys, np.ones(20_000), np.ones(3))
    assert weights == pytest.approx([0.8, 0.2, 0], abs=0.02) and weights[2] == 0
    few = choose_weights(each[:2, :8], ys[:8], np.ones(8), np.ones(2))
    assert few == pytest.approx([0.5, 0.5], abs=0.15)


def test_the_baseline_stops_before_it_learns_noise():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(1000, 20))).assign(y=random.integers(2, size=1000))
    scores = trained(data[:300], "y", test=data[300:], net="forest").evaluation
    assert scores.baselines["boosting"]["log_loss"] < 0.72
