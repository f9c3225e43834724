"""The table task, through `gf.train` and Model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import customers, notes, told, trained
from terms import assert_close

import glassfold as gf
from glassfold.review.evaluation import Evaluation
from glassfold.tasks.options import Options
from glassfold.tasks.rows import split_table

FRESH = customers(200, seed=1)


@pytest.fixture(scope="module")
def model():
    return trained(customers(), target="churn", epochs=30)


def test_it_learns_what_the_linear_baseline_cannot(model):
    result = model.evaluate(FRESH)
    assert (
        result.rows == 200 and result.metrics["auc"] > 0.9 > 0.7 > result.baselines["linear"]["auc"]
    )
    assert result.metrics["accuracy"] == np.mean(model.predict(FRESH) == FRESH["churn"].to_numpy())
    assert result.baselines["majority"]["auc"] == 0.5


def test_keys_and_constants_are_left_out_and_it_says_so(model):
    assert told(model.notes, "'customer_id'", "key") and told(model.notes, "'code'", "key")
    assert told(model.notes, "'country'", "same value")
    assert model.predict(
        FRESH.drop(columns=["customer_id", "code", "country", "churn"])
    ) == model.predict(FRESH)


def test_the_network_takes_the_raw_numbers(model):
    row = {"spend": 130.0, "colour": "red", "member": "no", "age": 40.0, "joined": "2021-03-01"}
    days = (np.datetime64("2021-03-01") - np.datetime64(0, "D")).astype(int) - model._task.columns[
        -1
    ].median
    logits = model.net([130, 40, days], 1, 0, 0, 2, 0)  # red, no, age known, March, Monday
    chances = model.predict(pd.DataFrame([row])).to_dict()["probabilities"]
    assert_close(np.exp(logits) / np.exp(logits).sum(), chances, 1e-5)


def test_a_saved_model_is_the_same_model(model, tmp_path):
    model.save(tmp_path / "m.gf")
    loaded = gf.Model.load(tmp_path / "m.gf")
    assert loaded.net == model.net == gf.load(tmp_path / "m.gf")
    assert loaded.predict(FRESH).to_dict() == model.predict(FRESH).to_dict()
    assert (loaded.evaluate(FRESH), loaded.show()) == (model.evaluate(FRESH), model.show())


def test_columns_are_matched_by_name_and_a_missing_one_is_named(model):
    messy = FRESH[FRESH.columns[::-1]].assign(colour=" " + FRESH["colour"].str.upper())
    messy = messy.assign(member=FRESH["member"] == "Yes").rename(columns={"spend": "Spend "})
    assert model.predict(messy).to_dict() == model.predict(FRESH).to_dict()
    with pytest.raises(gf.GlassfoldError, match="needs: 'spend'"):
        model.predict(FRESH.drop(columns="spend"))


def test_an_unseen_category_is_unknown_and_counted(model):
    with notes() as said:
        assert len(model.predict(FRESH[:3].assign(colour="green", spend=[1, None, 2]))) == 3
    assert told(said, "'colour'", "3 rows", "'green'") and told(said, "'spend'", "missing in 1 row")


def test_test_rows_affect_nothing_but_the_domain():
    data = customers()
    tested = split_table(data, Options(data, "churn"))[3].index - 1
    changed = data.copy()
    changed.loc[tested, ["spend", "colour", "age", "country"]] = [1e6, "pink", np.nan, "Peru"]
    first, second = (trained(rows, target="churn", epochs=2) for rows in (data, changed))
    assert (first.net, first._baselines) == (second.net, second._baselines)

    def without_domain(task):
        blank = {"domain": None, "has_unnamed": False}
        columns = (
            replace(c, **{k: blank[k] for k in blank if hasattr(c, k)}) for c in task.columns
        )
        return replace(task, columns=tuple(columns))

    assert without_domain(first._task) == without_domain(second._task)
    assert first.evaluation != second.evaluation


def test_regression_speaks_the_targets_units_even_far_from_zero():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, 1500)
    data = pd.DataFrame({"x": 1e10 + x, "y": 5e9 + 30 * x**2})
    model = trained(data, target="y", epochs=60)
    result = model.evaluation
    assert result.metrics["rmse"] < 5 < 30 < result.baselines["linear"]["rmse"]
    assert result.baselines["mean"]["rmse"] == pytest.approx(data["y"].std(), rel=0.1)
    errors = np.array(model.predict(data)) - data["y"]
    assert model.evaluate(data).metrics["mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)


def test_the_linear_baseline_is_exact_on_linear_data():
    x = np.random.default_rng(0).normal(size=(300, 2))
    data = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": 3 * x[:, 0] - x[:, 1] + 7})
    result = trained(data, target="y", net=gf.dense(4, "relu"), epochs=1).evaluation
    assert result.baselines["linear"]["rmse"] < 1e-3
    assert result.verdict.startswith("The network loses to the") and "linear" in result.verdict


@pytest.mark.parametrize(
    ("rival", "verdict"),
    [
        ({"auc": 0.9, "accuracy": 0.1}, "The network loses to the linear baseline on AUC."),
        (
            {"auc": 0.8, "accuracy": 0.1},
            "The network does no better than the linear baseline on AUC.",
        ),
        ({"auc": 0.7, "accuracy": 0.1}, "The network beats every baseline on AUC."),
        ({"auc": 0.7, "accuracy": 0.9}, "on AUC, but loses to the linear baseline on accuracy."),
    ],
)
def test_the_verdict_is_plain(rival, verdict):
    assert str(Evaluation("table", 9, {"auc": 0.8, "accuracy": 0.5}, {"linear": rival})).endswith(
        verdict
    )


@pytest.mark.parametrize(
    ("linear", "boosting", "verdict"),
    [
        (0.7, 0.7, "beats every baseline on AUC, boosting included."),
        (0.7, 0.9, "loses to the boosting baseline on AUC."),
        (0.9, 0.7, "the linear baseline on AUC; it leads the boosting baseline by 0.1 on AUC."),
        (0.9, 0.8, "the linear baseline on AUC; it is level with boosting on AUC."),
    ],
)
def test_the_verdict_always_names_boosting(linear, boosting, verdict):
    rivals = {"linear": {"auc": linear}, "boosting": {"auc": boosting}}
    assert Evaluation("table", 9, {"auc": 0.8}, rivals).verdict.endswith(verdict)


@pytest.mark.parametrize(
    ("file", "target"), [("Telco-Customer-Churn.csv", "Churn"), ("bank-additional.csv", "y")]
)
def test_real_tables_train_as_they_are(shared, file, target):
    result = trained(shared / "data" / "tables" / file, target=target, epochs=4).evaluation
    assert result.metrics["auc"] > result.baselines["linear"]["auc"] - 0.01 > 0.8


def test_scores_that_differ_by_rounding_alone_are_a_tie():
    rivals = {"linear": {"auc": 0.3}}
    assert "does no better" in Evaluation("table", 99, {"auc": 0.1 + 0.2}, rivals).verdict


def test_one_row_is_read_and_named_as_it_is_among_the_others():
    days = pd.date_range("2020-01-01", periods=60, freq="5D")
    rows = pd.DataFrame({"day": days.strftime("%Y-%m-%d"), "key": range(60), "y": range(60)})
    model = gf.train(rows, "y", id="key", net="mlp", epochs=1)
    days, keys = ["03/04/2020", "25/04/2020", "26/04/2020"], pd.array([7, None, 9], "Int64")
    new = pd.DataFrame({"day": days, "key": keys})
    reasons, predicted = model.explain(new, row=1), model.predict(new)
    assert reasons.output == pytest.approx(predicted[0], rel=1e-5)
    assert reasons.to_dict()["ids"] == predicted.to_dict()["ids"][0]
