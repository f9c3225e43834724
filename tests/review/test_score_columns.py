"""`compare` with a model that is known only by a column of its scores."""

import json

import numpy as np
import pandas as pd
import pytest
from samples import notes, trained
from scipy import special, stats
from sklearn import metrics
from tiny_models import model_and_data

import glassfold as gf
from glassfold.cli import main


def loans(seed):
    random = np.random.default_rng(seed)
    debt, income, hidden = random.normal(size=(3, 400))
    odds = debt - income + hidden - 1
    fate = np.where(random.random(400) < special.expit(odds), "default", "repaid")
    rows = pd.DataFrame({"debt": debt, "income": income, "fate": fate, "odds": odds})
    return rows.assign(pd=special.expit(odds), loss=1e9 + 5 * odds + random.normal(size=400))


ROWS = loans(1)
IS_BAD = ROWS.fate == "default"


def linear(target, **options):
    rows = loans(0)[["debt", "income", target]]
    return trained(rows, target, net=lambda outputs: gf.dense(outputs), **options)


@pytest.fixture(scope="module")
def model():
    return linear("fate", positive="default", threshold=0.3)


def against(model, column, **options):
    with notes():
        found = model.compare("column:old", ROWS.assign(old=column), **options)
    return json.loads(json.dumps(found.to_dict(), allow_nan=False))


@pytest.mark.parametrize(
    ("column", "scores", "favoured"),
    [
        (ROWS.pd, None, "default"),
        (1 - ROWS.pd, None, "repaid"),
        ([f"{100 * p:.10f}%" for p in ROWS.pd], None, "default"),
        (100 * ROWS.pd, "percent", "default"),
        (-ROWS.odds, "log-odds:repaid", "repaid"),
    ],
)
def test_every_spelling_of_a_probability_gets_scikit_learn_s_scores(
    model, column, scores, favoured
):
    found = against(model, column, scores=scores)
    expected = {
        "auc": metrics.roc_auc_score(IS_BAD, ROWS.pd),
        "log_loss": metrics.log_loss(IS_BAD, ROWS.pd),
        "recall": metrics.recall_score(IS_BAD, ROWS.pd > 0.3),
    }
    assert {name: found["metrics"][1][name] for name in expected} == pytest.approx(expected)
    assert found["metrics"][0] == model.evaluate(ROWS).metrics
    is_changed = (np.array(model.predict(ROWS)) == "default") != (ROWS.pd > 0.3)
    assert [change["row"] for change in found["changes"]] == [*np.flatnonzero(is_changed) + 1]
    assert f"{favoured!r} is likelier" in found["assumed"][0] and "0.3" in found["assumed"][1]


def test_points_give_only_an_order_and_a_swap_set_of_equal_halves(model):
    found = against(model, 600 - 40 * ROWS.odds)
    assert found["metrics"][1] == pytest.approx(
        {
            "auc": metrics.roc_auc_score(IS_BAD, ROWS.odds),
            "gini": 2 * metrics.roc_auc_score(IS_BAD, ROWS.odds) - 1,
            "ks": stats.ks_2samp(ROWS.odds[IS_BAD], ROWS.odds[~IS_BAD]).statistic,
            "average_precision": metrics.average_precision_score(IS_BAD, ROWS.odds),
        }
    )
    assert [*found["differences"]] == [*found["metrics"][1]]
    is_refused = np.array(model.predict(ROWS)) == "default"
    swapped = is_refused != (stats.rankdata(-ROWS.odds) <= is_refused.sum())
    assert [change["row"] for change in found["changes"]] == [*np.flatnonzero(swapped) + 1]
    assert found["verdict"].startswith("old leads") and "may have seen" in found["verdict"]


def test_a_stated_class_is_obeyed_even_against_the_labels(model):
    assert against(model, ROWS.odds, scores="ranking:repaid")["metrics"][1]["auc"] < 0.2


def test_predicted_classes_are_compared_on_decisions_and_blanks_are_left_out(model):
    picks = pd.Series(np.where(ROWS.odds > 0, "Default", "REPAID")).mask(ROWS.index < 50)
    found = against(model, picks)
    assert [*found["differences"]] == ["accuracy", "precision", "recall"] and found["rows"] == 350
    assert found["metrics"][1]["accuracy"] == pytest.approx(((ROWS.odds > 0) == IS_BAD)[50:].mean())
    assert found["metrics"][0] == model.evaluate(ROWS[50:]).metrics


def test_a_quantity_is_compared_in_its_units_or_by_its_order():
    model, guesses = linear("loss"), 1e9 + 5 * ROWS.odds
    order = {"rank_correlation": stats.spearmanr(guesses, ROWS.loss).statistic}
    found = against(model, guesses)["metrics"][1]
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(ROWS.loss, guesses))
    with pytest.raises(gf.GlassfoldError, match="other units"):
        against(model, ROWS.pd)
    found = against(model, ROWS.pd, scores="ranking")
    assert found["metrics"][1] == pytest.approx(order) and found["verdict"].startswith("old leads")


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (np.arange(400) % 7, {}, "ranking:default or --scores ranking:repaid"),
        (["A", "B"] * 200, {}, "none of the classes"),
        (["refer", *ROWS.pd[1:]], {}, "not a number.*refer"),
        (["5%", *ROWS.pd[1:]], {}, "lacks the % sign"),
        (ROWS.odds, {"scores": "probability"}, "not a probability"),
        (ROWS.pd, {"scores": "quantity"}, "kind of scores"),
        (ROWS.pd, {"scores": "ranking:good"}, "class 'good'"),
        (ROWS.pd, {"other_training_data": ROWS}, "cannot be found from its scores"),
        (np.nan, {}, "No labelled row has a score"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(model, column, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        against(model, column, **options)


def test_the_target_a_forecast_and_rows_of_one_class_are_refused(model):
    with pytest.raises(gf.GlassfoldError, match="the target itself"):
        model.compare("column:fate", ROWS)
    with pytest.raises(gf.GlassfoldError, match="one label"):
        model.compare("column:odds", ROWS[IS_BAD], scores="ranking:default")
    forecaster, data = model_and_data("forecast")
    with pytest.raises(gf.GlassfoldError, match="predicts each row"):
        forecaster.compare("column:sales", data)


def test_the_command_says_what_it_assumed_and_sets_training_rows_apart(model, tmp_path, capsys):
    model.save(path := tmp_path / "loans.gf")
    loans(0).to_csv(data := tmp_path / "loans.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(path), "column:debt", str(data), "--training-data", str(data)])
    printed = capsys.readouterr().out
    assert printed.startswith("'debt' was read as an order only: higher means that 'default'")
    assert "also an input" in printed and "Without them:" in printed
