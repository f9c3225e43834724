"""The ensemble and the additive network: what each promises by its construction."""

import functools
import itertools
import math
from xml.etree import ElementTree

import jax
import numpy as np
import pandas as pd
import pytest
from samples import notes, told, trained

import glassfold as gf
from glassfold.tasks.options import Options
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.networks.bagging import Bagging, Fold, MemberSpec
from glassfold.tasks.table.networks.embeddings import Bins, EmbeddingWeights, choose_knots
from glassfold.tasks.table.networks.pruning import prune
from glassfold.training.trainer import Trainer

NETS = ("ensemble", "additive")


def loans(rows, seed=0):
    """The truth bends both ways in `income`, and dips where a monotone model must not."""
    random = np.random.default_rng(seed)
    income, debt, age = random.uniform(0, 10, (3, rows))
    region = random.choice(["North", "East", "<b>$x$"], rows)
    dip = 1.5 * np.exp(-4 * (income - 8) ** 2)
    score = 3 * np.tanh(income - 5) - dip - 0.3 * debt + 2 * np.sin(age) * (region == "North")
    table = {"income": income, "debt": debt, "age": age, "region": region}
    return pd.DataFrame(table | {"score": score + random.normal(0, 0.3, rows)})


@functools.cache
def monotone(net):
    options = {"increasing": "income", "decreasing": ["debt"], "epochs": 24}
    return trained(loans(1500), "score", net=net, **options)


def along(model, column, rows, read=np.asarray):
    """Rows × values: the predictions as one column goes from far below the data to far above."""
    values = np.concatenate([[-1e20, -50], np.linspace(-1, 11, 60), [1e3, 1e20]])
    grid = rows.loc[rows.index.repeat(len(values))].assign(**{column: np.tile(values, len(rows))})
    with notes():
        return read(model.predict(grid)).reshape(len(rows), -1)


@pytest.mark.parametrize("net", [*NETS, "blend"])
def test_a_monotone_column_is_so_for_every_row_even_far_outside_the_data(net):
    rows = loans(40, 1)
    rows.loc[:19, ["income", "debt", "age"]] *= 100 * np.random.default_rng(0).normal(size=(20, 3))
    rows.loc[::7, "region"], rows.loc[::5, "age"] = "unseen", np.nan
    rising, falling = (along(monotone(net), column, rows) for column in ("income", "debt"))
    assert np.diff(rising).min() >= 0 and np.diff(falling).max() <= 0
    assert np.ptp(rising, axis=1).min() > 3 and np.ptp(falling, axis=1).min() > 1


@pytest.mark.parametrize("net", NETS)
def test_a_monotone_network_bends_both_ways_and_leaves_the_other_columns_free(net):
    scores = monotone(net).evaluate(loans(500, 1))
    assert scores.metrics["rmse"] < 0.55 < 1 < scores.baselines["linear"]["rmse"]


def test_the_pairs_of_monotone_columns_are_learnt_and_keep_the_order():
    """With each other and with a free column, more than adding up and less."""
    data = loans(3000)
    income, debt, age = (data[name] / 10 for name in ("income", "debt", "age"))
    data["score"] = (
        np.minimum(income, 1 - debt) - 2 * debt * (1 - income) + income * np.sin(4 * age) ** 2
    )
    model = trained(
        data, "score", net="additive", increasing="income", decreasing="debt", epochs=16
    )
    assert {"income × debt", "income × age"} <= {
        shape.name for shape in model._task.shapes(model.net)
    }
    assert model.evaluation.metrics["rmse"] < 0.07
    assert np.diff(along(model, "income", loans(200, 1))).min() >= 0
    assert np.diff(along(model, "debt", loans(200, 1))).max() <= 0


def test_without_the_option_the_dip_is_learnt():
    model = trained(loans(1500), "score", net="additive", epochs=24)
    curves = along(model, "income", loans(3, 1))
    assert (np.maximum.accumulate(curves, axis=1) - curves).max(axis=1).min() > 0.7


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a", "c"]])
def test_the_positive_class_is_the_one_whose_probability_is_monotone(net, labels):
    data = loans(300)
    data["score"] = pd.qcut(-data["score"], len(labels), labels=labels).astype(str)
    model = trained(data, "score", net=net, positive=labels[0], increasing="income", epochs=8)
    chances = along(model, "income", data[:20], lambda p: p.to_frame()[f"p({labels[0]})"].values)
    assert np.diff(chances).min() >= 0 and np.ptp(chances, axis=1).mean() > 0.3


def test_the_scores_of_an_additive_model_are_its_shapley_values():
    """By brute force, with each absent column drawn from the training rows on its own."""
    data = loans(900).round({"income": 0, "debt": 0, "age": 0})
    model = trained(data, "score", net="additive", test=data[:9], epochs=16)
    columns, row = ["income", "debt", "age", "region"], data.iloc[3]
    assert model._task.terms.pairs
    shares = [data[column].value_counts(normalize=True) for column in columns]
    grid = pd.MultiIndex.from_product([each.index for each in shares], names=columns).to_frame()
    chances = functools.reduce(np.multiply.outer, [each.values for each in shares]).ravel()

    @functools.cache
    def value(known):
        return chances @ np.asarray(model.predict(grid.assign(**{c: row[c] for c in known})))

    def shapley(column):
        orders = (o[: o.index(column)] for o in itertools.permutations(columns))
        gains = (value(frozenset([*o, column])) - value(frozenset(o)) for o in orders)
        return sum(gains) / math.factorial(len(columns))

    found = model.explain(data, row=4)
    assert found.baseline_output == pytest.approx(value(frozenset()), abs=1e-4)
    assert [s["score"] for s in found.scores] == pytest.approx([*map(shapley, columns)], abs=1e-4)


def test_the_shapes_add_up_to_the_prediction():
    model, random = monotone("additive"), np.random.default_rng(0)
    shapes = model._task.shapes(model.net)
    assert "age × region" in [shape.name for shape in shapes]
    axes = {axis.name: axis.points for shape in shapes for axis in shape.axes}  # the coarsest
    rows = pd.DataFrame({name: random.choice(points, 30) for name, points in axes.items()})
    sums = sum(
        shape.values[tuple([list(a.points).index(x) for x in rows[a.name]] for a in shape.axes)]
        for shape in shapes
    )
    with notes():
        constant = model.explain(rows, row=1).baseline_output
        np.testing.assert_allclose(model.predict(rows), constant + sums, atol=1e-4)


def test_an_additive_model_is_drawn_as_its_shapes_with_text_as_text():
    model = monotone("additive")
    texts = [part.text for part in ElementTree.fromstring(model.draw().svg).iter() if part.text]
    assert {"income", "debt", "<b>$x$"} <= set(texts)
    assert "▁" in model.show() and "; decreasing" in model.show()
    assert "A network from" in model.draw(depth=1).svg


@pytest.mark.parametrize("net", NETS)
def test_each_is_an_ordinary_term(net, tmp_path):
    model, rows = monotone(net), loans(4, 2)
    model.save(tmp_path / "m.gf")
    loaded = gf.Model.load(tmp_path / "m.gf")
    assert loaded.predict(rows, reasons=2).to_dict() == model.predict(rows, reasons=2).to_dict()
    assert loaded.evaluate(rows) == model.evaluate(rows) and loaded.show() == model.show()
    assert model.export(tmp_path / "m.onnx") < 1e-4
    scrambled = model.explain(loans(60, 2), check=True).checks.randomisation
    assert ("embeddings" if net == "additive" else "member") in [*scrambled][-1]
    assert abs(model.explain(rows, row=1, method="lrp").residual) < 1e-3
    low, high = model.verify(rows, row=1, vary={"age": 0.5, "region": "any"}).proved_range
    near = pd.merge(rows[:1].drop(columns="region"), loans(30)[["region"]], how="cross")
    with notes():
        found = np.asarray(model.predict(near.assign(age=near.age + np.linspace(-0.5, 0.5, 30))))
    assert low <= found.min() and found.max() <= high and high - low < 2 * np.ptp(found) + 0.5


def test_what_lies_outside_the_training_range_is_taken_as_its_end():
    model, row = monotone("ensemble"), loans(1, 1)
    _, greatest = model._task.columns[0].range
    with notes():
        assert model.predict(row.assign(income=1e9)) == model.predict(row.assign(income=greatest))
        value = model.explain(row.assign(income=1e9), row=1).scores[0]["value"]
    assert value == f"1000000000 (taken as {greatest:.10g})"


@pytest.mark.parametrize(("numbers", "sizes"), [(3, [4, 2]), (0, [3]), (2, [])])
def test_the_kept_embeddings_are_those_that_were_trained(numbers, sizes):
    random = np.random.default_rng(0)
    xs = [random.poisson([1, 30, 900][:numbers], (200, numbers)).astype(np.float32)]
    xs = tuple(xs * bool(numbers) + [random.integers(n, size=200, dtype=np.int32) for n in sizes])
    bins = Bins.of(Entries.of(xs), sizes, 8)
    weights = EmbeddingWeights(*(random.normal(size=r.shape) * (r > 0) for r in bins.rates(3, 1)))
    learner = bins.learner(weights)
    kept, average = bins.network(bins.learnt(learner))
    found = np.asarray(kept.batch(xs))
    np.testing.assert_allclose(found, learner.batch(bins.packed(Entries.of(xs))), atol=1e-5)
    np.testing.assert_allclose(found.mean(0), average, atol=1e-5)


def test_neither_a_common_value_nor_an_outlier_takes_the_bins_of_the_rest():
    knots = choose_knots(np.concatenate([np.zeros(9000), np.arange(1.0, 1000), [999_999]]), 20)
    assert {0, 999, 999_999} <= set(knots) and np.diff(knots)[:-1].max() < 1000 / 14


def test_thousands_of_categories_are_learnt_and_a_column_of_noise_does_no_harm():
    random = np.random.default_rng(0)
    shop, noise = random.integers(1500, size=(2, 12_000))
    x, effects = random.normal(size=12_000), random.normal(size=1500)
    data = pd.DataFrame({"shop": shop, "noise": noise, "x": x})
    data["y"] = effects[shop] + np.abs(x) + random.normal(0, 0.3, 12_000)
    scores = trained(data, "y", categorical=["shop", "noise"], epochs=16).evaluation
    assert scores.metrics["rmse"] < 0.5 < 0.8 < scores.baselines["boosting"]["rmse"]


def test_a_skewed_target_keeps_its_mean_and_its_sign():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, 4000)
    model = trained(pd.DataFrame({"x": x, "y": random.exponential(np.exp(2 * x))}), "y", epochs=8)
    grid = np.linspace(-1.8, 1.8, 9)
    np.testing.assert_allclose(model.predict(pd.DataFrame({"x": grid})), np.exp(2 * grid), rtol=0.3)


def test_one_mistyped_target_does_not_drown_the_others():
    data = loans(600)
    data.loc[5, "score"] = 1e9
    model = trained(data, "score", test=loans(200, 1), epochs=24)
    assert model.evaluation.metrics["rmse"] < 0.8 and told(model.notes, "'score'", "1e+09")


def test_a_rare_class_is_ranked_and_gets_its_true_share():
    data = loans(6000)
    data["score"] = data["score"] > data["score"].quantile(0.99)
    model = trained(data, "score", epochs=8)
    assert model.evaluation.metrics["auc"] > 0.97
    assert 0.006 < model.predict(data).to_frame()["p(True)"].mean() < 0.014


def test_each_row_is_held_out_by_one_member_and_trains_the_others(monkeypatch):
    seen, train = [], Bagging.train
    monkeypatch.setattr(Bagging, "train", lambda *given: seen.append(given[0]) or train(*given))
    trained(loans(100), "score", epochs=1)
    (bagging,) = seen
    assert sorted(np.concatenate([fold.held for fold in bagging.folds])) == [*range(80)]
    assert all(sorted([*fold.learnt, *fold.held]) == [*range(80)] for fold in bagging.folds)


@pytest.mark.parametrize(
    ("rows", "epochs", "gains", "tried", "chosen"),
    [
        (600_000, None, [0.004, 0.002, 0.001], [1, 2], 2),
        (600_000, None, [0.03, -0.001, 0.001], [1, 2, 4], 2),
        (600_000, None, [0.03, 0.02, 0.01], [1, 2, 4, 8], 8),
        (600_000, 8, [0.004, 0.002, 0.001], [1, 2, 4, 8], 8),
        (48_000, None, [0.002] * 3, [1, 2, 4, 8], 8),
        (48_000, None, [0.002, -0.002, 0.01], [1, 2, 4, 8], 8),
        (48_000, None, [0.002] * 3 + [-0.002, 0.01], [1, 2, 4, 8, 16], 8),
    ],
)
def test_many_rows_get_a_longer_run_only_after_a_clear_gain(
    monkeypatch, rows, epochs, gains, tried, chosen
):
    losses = dict(zip([1, 2, 4, 8, 16, 32], np.cumprod(1 - np.array([0, *gains])), strict=False))
    runs = []

    def train_members(_, __, length, which):
        runs.append(length)
        return [length] * len(which)

    monkeypatch.setattr(Bagging, "_train_members", train_members)
    monkeypatch.setattr(Bagging, "_candidate_epochs", lambda *_: [*losses])
    monkeypatch.setattr(Bagging, "loss", lambda _, members: losses[members[0]])
    folds = [Fold(np.arange(rows), np.arange(rows // 5))] * 6
    bagging = Bagging(None, folds, Options(None, epochs=epochs), None)
    assert bagging.train(MemberSpec(None, None, (), [], 0, is_penalised=True)) == [chosen] * 6
    assert runs == [*tried, chosen]


def test_the_penalty_leaves_most_of_a_member_s_weights_at_zero_or_drops_them():
    leaves = map(np.asarray, jax.tree.leaves(monotone("ensemble").net))
    hidden = [leaf for leaf in leaves if leaf.ndim == 2 and min(leaf.shape) > 8][-3:]
    assert len(hidden) == 3 and 0 < sum(map(np.count_nonzero, hidden)) < 160 * 160 / 2


def test_pruning_drops_constant_and_unread_units_and_keeps_the_function():
    random = np.random.default_rng(0)
    members = [[random.normal(size=s) for s in [(6, 4), (5, 7), (2, 6)]] for _ in range(2)]
    for first, second, _ in members:
        first[:2, :-1], first[:2, -1] = 1e-6, [1.5, -1]  # two constants, of which one is dead
        second[3, 2:-1] = 0  # which reads only those
    members[0][1][:, 4] = 0

    def run(layers, x):
        for each in layers:
            y = x @ each[:, :-1].T + each[:, -1]
            x = np.maximum(y, 0)
        return y

    xs = random.normal(size=(50, 3))
    for before, after in zip(members, prune(members), strict=True):
        assert [each.shape for each in after] == [(4, 4), (4, 5), (2, 5)]
        np.testing.assert_allclose(run(after, xs), run(before, xs), atol=1e-4)


def test_an_interrupted_run_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    run, epoch, calls = (
        functools.partial(trained, loans(100), "score", epochs=30),
        Trainer._epoch,
        [],
    )

    def counting(*given):
        calls.append(None)
        if len(calls) == stop:
            raise KeyboardInterrupt
        epoch(*given)

    monkeypatch.setattr(Trainer, "_epoch", counting)
    stop = 0
    whole = run()
    total, stop, calls[:] = len(calls), len(calls) - 3, []
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    stop, calls[:] = 0, []
    resumed = run(checkpoint=tmp_path, resume=True)
    assert (resumed.net, resumed.history) == (whole.net, whole.history) and len(calls) < total / 2


def odd_tables():
    data = loans(120)
    classes = data.assign(score=np.where(data["score"] > -1.5, "high", "low"))
    yield "eight rows", data[:8], {}
    yield "only a category", classes[["region", "score"]], {}
    yield "one value or none", data.assign(age=np.where(data["age"] > 5, 1.5, np.nan)), {}
    yield "a class of one row", classes.assign(score=["odd", *classes["score"][1:]]), {}
    yield "given validation rows", data, {"validation": loans(150, 1), "increasing": "age"}
    unseen = classes[:30].assign(score=["new", *classes["score"][1:30]])
    yield "a new class in validation", classes, {"validation": unseen}
    yield "three groups", data, {"split_by": "region"}


@pytest.mark.parametrize("net", ["blend", "additive"])
@pytest.mark.parametrize("name", [name for name, *_ in odd_tables()])
def test_an_odd_table_trains_and_its_scores_add_up(net, name):
    data, options = next(rest for own, *rest in odd_tables() if own == name)
    model = trained(data, "score", net=net, epochs=2, **options)
    with notes():
        found, reasons = model.predict(data).to_frame(), model.explain(data, row=2)
    assert np.isfinite(found.select_dtypes("number")).all(axis=None)
    total = sum(score["score"] for score in reasons.scores)
    assert reasons.output - reasons.baseline_output == pytest.approx(total, abs=1e-4)
