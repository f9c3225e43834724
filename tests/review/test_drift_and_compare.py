"""A model's life after training: new rows, and a rival."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import customers, notes, shops, told, trained
from sklearn.metrics import roc_auc_score
from tiny_models import TASKS, model_and_data

import glassfold as gf
from glassfold.cli import main
from glassfold.review.validation.histograms import Histogram
from glassfold.tasks.features import FeatureValues


def flats(count, seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"area": random.uniform(20, 120, count), "km": random.uniform(0, 9, count)})
    rows["town"] = random.choice(["North", "South"], count)
    rows["built"] = (np.datetime64("1990-01-01") + random.integers(9000, size=count)).astype(str)
    rent = 10 * rows.area - 20 * rows.km + 100 * (rows.town == "South")
    return rows.assign(rent=rent + random.normal(0, 150, count))


@pytest.fixture(scope="module")
def rent():
    return trained(flats(4000, 0), "rent", net=lambda outputs: gf.dense(outputs))


def drift_of(model, rows):
    with notes():
        return json.loads(json.dumps(model.drift(rows).to_dict(), allow_nan=False))


def test_the_psi_is_the_textbooks():
    random = np.random.default_rng(0)
    before, after = random.normal(size=5000), random.normal(0.4, 1.2, 3000)
    histogram = Histogram.of(FeatureValues("x", before))
    p, q = (np.histogram(own, [-99, *histogram.cuts, 99])[0] / len(own) for own in (before, after))
    assert p == pytest.approx(0.1, abs=0.021)
    assert histogram.shift(FeatureValues("x", after)).psi == pytest.approx(
        np.sum((q - p) * np.log(q / p))
    )
    assert histogram.shift(FeatureValues("x", before)).psi == 0


@pytest.mark.parametrize("common", [0.0, 1.0])
def test_a_column_of_nearly_one_value_can_shift_either_way(common):
    before = np.where(np.arange(2000) % 50, common, np.linspace(0.01, 0.99, 2000))
    after = np.where(np.arange(2000) % 3, common, np.linspace(0.01, 0.99, 2000))
    assert Histogram.of(FeatureValues("x", before)).shift(FeatureValues("x", after)).has_drifted(1)


def test_like_rows_have_not_drifted_however_they_are_saved(rent, tmp_path):
    rows = flats(2000, 1).drop(columns="rent")
    found = drift_of(rent, rows)
    assert found["drifted"] == [] and not found["predictions"]["drifted"]
    assert found["outside_domain"] < 0.01
    other = rows.assign(town=rows.town.str.upper()).iloc[:, ::-1]
    other.to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    rent.save(tmp_path / "rent.gf")
    assert drift_of(gf.Model.load(tmp_path / "rent.gf"), tmp_path / "rows.csv") == found


def test_each_shift_is_named_and_gets_its_share_of_the_predictions(rent):
    rows = flats(4000, 1)
    rows = rows.assign(area=rows.area + 20, town=rows.town.mask(rows.index % 5 > 0, "South"))
    found = drift_of(rent, rows)
    assert sorted(found["drifted"]) == ["area", "town"] and found["predictions"]["drifted"]
    causes = {own["column"]: own["shift"] for own in found["predictions"]["causes"]}
    for name, shift in causes.items():  # the model is linear
        restored = rows.assign(**{name: flats(4000, 0)[name]})
        assert shift == pytest.approx(
            np.mean(rent.predict(rows)) - np.mean(rent.predict(restored)), abs=5
        )
    assert found["predictions"]["mean"] == pytest.approx(np.mean(rent.predict(rows)))
    assert found["outside_domain"] == pytest.approx(0.2, abs=0.02)


def test_new_categories_blanks_and_later_dates_are_seen(rent):
    rows = flats(1000, 1)
    rows = rows.assign(
        town=rows.town.mask(rows.index < 200, "East"), km=rows.km.mask(rows.index >= 700)
    )
    found = drift_of(rent, rows.assign(built=rows.built.str.replace("199", "200")))
    columns = {own["column"]: own for own in found["columns"]}
    assert sorted(found["drifted"]) == ["built", "km", "town"]
    assert columns["town"]["new_categories"] == {"East": 200}
    assert columns["km"]["change"] == "the share of missing values went from 0% to 30%"
    assert found["outside_domain"] == pytest.approx(0.5, abs=0.01)


def test_a_model_without_a_profile_uses_its_stand_ins_or_says_so(rent):
    def older(model):
        return replace(model, _origin=replace(model._origin, profile=None, recipe=None))

    with notes() as said:
        found = older(rent).drift(flats(1000, 1).assign(km=lambda t: t.km + 8))
    assert found.drifted == ["km"] and told(said, "made-up rows")
    with pytest.raises(gf.GlassfoldError, match="Train it again"):
        older(model_and_data("text")[0]).drift(["a film"])


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_like_its_own_data_and_level_with_itself(task):
    model, data = model_and_data(task)
    assert drift_of(model, data)["drifted"] == []
    with notes():
        same = model.compare(model, data)
    assert (same.difference, same.interval, same.changed) == (0, [0, 0], 0) and str(same)


def test_a_rare_value_that_grows_has_drifted():
    before = np.random.default_rng(0).exponential(size=3000) * (np.arange(3000) % 12 == 0)
    assert (
        Histogram.of(FeatureValues("x", before))
        .shift(FeatureValues("x", 1000 * before[:800]))
        .has_drifted(1)
    )


def test_series_that_grow_have_drifted():
    rows = shops(60)
    model = trained(rows, "sold", time="date", series=["shop", "item"], net="linear", horizon=2)
    with notes():
        found = model.drift(rows.assign(sold=1000 * rows.sold))
    assert found.drifted == ["sold"] and "most often by 'sold'" in str(found)


def test_a_few_wild_rows_are_not_called_stable(rent):
    with notes():
        verdict = rent.drift(flats(3, 1).assign(area=900)).verdict
    assert "too few to rule out chance" in verdict and "miss 100% of the rows" in verdict


def test_longer_texts_have_drifted():
    model, data = model_and_data("text")
    assert drift_of(model, list(data.said * 2))["drifted"] == ["length in words"]


def test_a_comparison_agrees_with_the_predictions_and_says_whose_changed(tmp_path, capsys):
    rows, files = (
        customers(1500, seed=5),
        [tmp_path / name for name in ("a.gf", "b.gf", "rows.csv")],
    )
    whole = trained(customers(900), "churn", id="code", net="mlp")
    partial = trained(customers(900).query("colour == 'red'"), "churn", net="mlp", epochs=20)
    whole.save(files[0]), partial.save(files[1]), rows.to_csv(files[2], index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["compare", *map(str, files), "--json", "--out", str(tmp_path / "changed.csv")])
    found = json.loads(capsys.readouterr().out)
    with notes():
        each = [model.predict(rows).to_frame() for model in (whole, partial)]
    aucs = [roc_auc_score(rows.churn, own["p(stayed)"]) for own in each]
    assert [own["auc"] for own in found["metrics"]] == pytest.approx(aucs, abs=1e-3)
    assert found["interval"][0] < found["difference"] < found["interval"][1] < 0
    assert found["verdict"].startswith("a.gf leads b.gf") and "more than luck" in found["verdict"]
    is_changed = each[0].prediction != each[1].prediction
    assert found["changed"] == pytest.approx(is_changed.mean())
    assert list(pd.read_csv(tmp_path / "changed.csv").code) == list(rows.code[is_changed])
    assert "colour is 'blue'" in found["slices"][0]["where"]


def test_the_interval_of_a_difference_is_paired(rent):
    rows, other = flats(1500, 1), trained(flats(300, 2), "rent", net=lambda n: gf.dense(n))
    with notes():
        found = rent.compare(other, rows, within=25)
        guesses = np.array([rent.predict(rows), other.predict(rows)])
    gaps = pd.Series(np.diff(np.abs(guesses - rows.rent.to_numpy()[None]), axis=0)[0])
    own = found.differences["mae"]
    assert own["difference"] == pytest.approx(gaps.mean(), rel=1e-3)
    assert np.ptp(own["interval"]) / 2 == pytest.approx(1.96 * gaps.sem(), rel=0.2)
    assert found.changed == pytest.approx(np.mean(np.abs(np.diff(guesses, axis=0)) > 25))
    with pytest.raises(gf.GlassfoldError, match="cannot be compared"):
        rent.compare(model_and_data("table")[0], rows)
