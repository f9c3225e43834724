"""Explanations of table models that have trees: alone, behind a link, and in a blend."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from forests import random_trees
from games import brute_force

import glassfold as gf
from glassfold.core.primitives.forest import Forest
from glassfold.core.values import Fixed
from glassfold.data.readers import tables
from glassfold.data.readers.tables import read_table
from glassfold.flat_graph.forests.trees import Trees
from glassfold.review.explainer import Explainer
from glassfold.tasks.table.forest_inputs import LARGEST, feature_owners, forest_inputs


@pytest.fixture(scope="module")
def data():
    random, rows = np.random.default_rng(0), 160
    frame = pd.DataFrame(
        {
            "size": np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows).round(1)),
            "colour": random.choice(["red", "green", "blue"], rows),
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(900, size=rows), "D"),
        }
    )
    return frame.assign(sold=np.where(frame["size"].fillna(1) > random.normal(size=rows), "y", "n"))


@pytest.fixture(scope="module")
def models(data):
    """A model with a threshold, whose network is replaced by small random ones."""
    model = gf.train(data, target="sold", net="mlp", epochs=1, threshold=0.3)
    layout, random = model._task.layout, np.random.default_rng(1)
    count = len(feature_owners(layout))
    splits = Trees.of(random_trees(random, count, 1, 12), LARGEST)
    raw = forest_inputs(layout, np.dtype("f4")) >> Forest.of(count, *splits, [0.0], np.dtype("f4"))
    logits = gf.layer([[-0.5, 0.0], [0.5, 0.0]])
    entries = len(layout.flat_owners)

    def embed(row):
        numbers = gf.concat(gf.tanh(row[0]), *(gf.embedding(1)(token) for token in row[1:]))
        return gf.reshape(entries, 1)(numbers)

    net = (gf.graph(embed) >> gf.flatten() >> gf.dense(3, "relu") >> gf.dense(2)).init(raw.dom)
    first, trees = gf.named("network", net), gf.named("trees", (raw >> logits).init())
    embedded = replace(
        model, _task=replace(model._task, average=Fixed(np.zeros((entries, 1), "f4")))
    )
    return {
        "network": replace(embedded, net=net),
        "trees": replace(model, net=trees),
        "link": replace(model, net=(raw >> gf.tanh >> logits).init()),
        "blend": replace(embedded, net=gf.graph(lambda x: first(x) + trees(x)).init(raw.dom)),
    }


def scores_of(reasons):
    return np.array([entry["score"] for entry in reasons.scores])


def log_odds(model, rows):
    """Of 'y', measured from the threshold."""
    logits = np.asarray(model.net.batch(model._task.layout.encode(read_table(rows))), float)
    return logits[:, 1] - logits[:, 0] - np.log(0.3 / 0.7)


def test_trees_get_the_shapley_values_of_the_users_columns(models, data):
    model, columns = models["trees"], ["size", "colour", "day"]
    row = int(np.flatnonzero(data["size"].isna())[0])

    def mean_output(is_kept):  # the game, played on the user's own cells
        kept = {name: data[name][row] for name, keep in zip(columns, is_kept, strict=True) if keep}
        return log_odds(model, data.assign(**kept)).mean()

    game = mean_output, np.ones(3), [np.zeros(3)], range(3)
    reasons = model.explain(data, row=row + 1, baseline=data, output="y")
    assert (reasons.method, reasons.baseline) == (
        "shapley",
        "the average over 160 rows of a DataFrame",
    )
    assert scores_of(reasons) == pytest.approx([*brute_force(*game).values()], abs=1e-5)
    assert scores_of(reasons).all()
    subject = replace(
        model._parts.subject(data), background=model._task.layout.encode(read_table(data))
    )
    pairs = Explainer(subject, label="y").interactions(np.array([row]))
    assert {pair: v[0] for pair, v in pairs.items()} == pytest.approx(
        brute_force(*game, 2), abs=1e-5
    )


@pytest.mark.parametrize(
    ("kind", "method"),
    [("trees", "shapley"), ("link", "approximate_shapley"), ("blend", "deeplift+shapley")],
)
def test_scores_add_up_name_their_method_and_give_the_reasons(models, data, kind, method):
    model = models[kind]
    outputs, predictions = log_odds(model, data), model.predict(data, reasons=3).to_dict()
    for row in (np.argmin(outputs), np.argmax(outputs)):
        reasons = model.explain(data, row=int(row) + 1)
        assert (reasons.method, reasons.output) == (
            method,
            pytest.approx(abs(outputs[row]), abs=1e-4),
        )
        assert scores_of(reasons).sum() == pytest.approx(
            reasons.output - reasons.baseline_output, abs=1e-4
        )
        supporting = {e["feature"]: e["score"] for e in reasons.scores if e["score"] > 0}
        given = {e["feature"]: e["score"] for e in predictions["reasons"][row]}
        assert given == pytest.approx(supporting, abs=1e-4) and given
    assert ("rescaled" in repr(reasons)) == (kind == "link")
    overall = model.explain(data)
    assert overall.output == pytest.approx(abs(outputs).mean(), abs=1e-4)
    assert abs(overall.residual) < 1e-4


@pytest.mark.parametrize("method", ["deeplift", "shapley", "lrp", "gradient"])
def test_a_blend_adds_its_networks_scores_to_its_trees(models, data, method):
    how = {"row": 2, "output": "n"}
    blend, network = (models[k].explain(data, method=method, **how) for k in ("blend", "network"))
    trees = scores_of(models["trees"].explain(data, **how)) * (method != "gradient")
    assert scores_of(blend) == pytest.approx(scores_of(network) + trees, abs=1e-5)
    assert blend.output == pytest.approx(-log_odds(models["blend"], data)[1], abs=1e-4)
    if method == "gradient":
        assert "leave them out" in repr(blend)
    else:
        start = blend.absorbed if method == "lrp" else blend.baseline_output
        assert start + scores_of(blend).sum() == pytest.approx(blend.output, abs=1e-4)


def test_the_walk_explains_a_blank_as_the_tables_do(models, data):
    """`draw` colours its wires by DeepLIFT, whose rule for a forest divides by the change."""
    model, row = models["trees"], int(np.flatnonzero(data["size"].isna())[0])
    subject = model._parts.subject(data)
    (xs, owners), net = subject.inputs(np.array([row])), subject.outputs.net
    # A blank's number and its flag make one feature, so they must be one player.
    groups = (np.arange(2), 0, *range(2, len(xs)))
    how = {"batch": True, "background": subject.background}
    both = gf.explain(net, xs, **how), gf.explain(net, xs, "shapley", groups=groups, **how)
    walked, exact = (np.bincount(np.hstack(owners), np.column_stack(e.scores)[0]) for e in both)
    assert walked == pytest.approx(exact, abs=1e-5) and exact.all()


@pytest.fixture
def in_parts(data, tmp_path, monkeypatch):
    """The rows in a file that is read 25 at a time. Only the first few show that days lead."""
    days = data["day"].where(
        (data.index < 5) | (data["day"].dt.day <= 12), pd.Timestamp("2021-03-04")
    )
    rows = data.assign(day=days.where(data.index != 0, pd.Timestamp("2020-01-28")))
    rows.assign(day=rows["day"].dt.strftime("%d/%m/%Y")).to_csv(tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(tables.read_parts, "__defaults__", (100, False))
    assert len([*tables.read_parts(tmp_path / "rows.csv")]) > 3
    return rows, tmp_path / "rows.csv"


@pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")
def test_a_file_is_explained_in_parts_as_it_is_whole(models, in_parts):
    model, (rows, path) = models["blend"], in_parts
    each = [model.explain(rows, row=row + 1) for row in range(0, 160, 53)]
    for whole in each:
        assert (
            model.explain(path, row=whole.row).scores[2]["score"] == whole.scores[2]["score"] != 0
        )
        assert model.explain(path, row=whole.row).row == whole.row
    ranking, whole = model.explain(path), model.explain(rows)
    assert (ranking.rows, ranking.output) == (160, pytest.approx(whole.output))
    assert scores_of(ranking) == pytest.approx(scores_of(whole), abs=1e-9)
    with pytest.raises(gf.GlassfoldError, match="no row 161: the data has 160 rows"):
        model.explain(path, row=161)


def test_a_ranking_has_the_mean_size_of_the_rows_scores(models, data):
    each = [models["blend"].explain(data[:6], row=row) for row in range(1, 7)]
    means = np.mean([abs(scores_of(reasons)) for reasons in each], 0)
    ranking = models["blend"].explain(data[:6])
    assert scores_of(ranking) == pytest.approx(np.sort(means)[::-1], abs=1e-9)
    assert ranking.baseline_output == pytest.approx(np.mean([r.baseline_output for r in each]))


@pytest.mark.parametrize("kind", ["network", "trees", "link", "blend"])
def test_a_row_has_the_same_reasons_alone_and_in_any_thread(models, data, kind):
    model = replace(models[kind], _task=replace(models[kind]._task))  # with nothing worked out yet

    def reasons(rows):
        return model.predict(rows, reasons=3).to_dict()["reasons"]

    with ThreadPoolExecutor(4) as pool:
        alone = [own for (own,) in pool.map(reasons, (data[i : i + 1] for i in range(24)))]
    assert alone == reasons(pd.concat([data] * 8))[160:184] and any(alone)


def test_what_is_kept_for_reasons_does_not_keep_the_network(models, data):
    model = replace(models["blend"], net=copy.copy(models["blend"].net))
    model.predict(data[:2], reasons=1)
    net = weakref.ref(model.net)
    del model
    gc.collect()
    assert net() is None


@pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")
def test_a_part_of_a_file_is_freed_without_waiting_for_the_collector(models, in_parts):
    model = models["blend"]
    gc.disable()
    try:
        parts = model._task.subjects(model.net, in_parts[1])
        first = weakref.ref(next(parts).usual.against.args[2])  # which holds its encoded rows
        next(parts)
        assert first() is None
    finally:
        gc.enable()
