"""Pipelines as people write them, and the estimators that wrap them, as models of a table."""

import numpy as np
import pandas as pd
import pytest
from pipelines import (
    INPUTS,
    LOANS,
    NUMBERS,
    assert_agrees,
    awkward_rows,
    forests_of,
    imported,
    prepared,
)
from sklearn import preprocessing as steps
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union

import glassfold as gf

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")


class Tidy(TransformerMixin, BaseEstimator):
    """A user's own step, which fills, caps, bends and encodes all at once."""

    def fit(self, table, ys=None):
        self.cap_, self.homes_ = table.income.quantile(0.9), {"own": 1, "rent": -2, "tent": 5}
        return self

    def transform(self, table):
        income = np.log1p(table.income.fillna(3).clip(0, self.cap_))
        home = table.home.map(self.homes_).fillna(0).astype(float)
        return pd.DataFrame({"income": income, "debt": table.debt.fillna(1), "home": home})


@pytest.mark.parametrize(
    ("before", "last"),
    [
        (
            prepared(steps.FunctionTransformer(np.log1p), steps.SplineTransformer()),
            LogisticRegression(),
        ),
        (
            prepared(steps.PowerTransformer(), steps.PolynomialFeatures()),
            MLPClassifier(4, max_iter=9, random_state=0),
        ),
        (
            prepared(make_union(steps.StandardScaler(), steps.Binarizer(threshold=0.3))),
            LogisticRegression(),
        ),
        (Tidy(), LogisticRegression()),
    ],
    ids=["log and splines", "powers", "lines and steps", "own class"],
)
def test_a_pipeline_agrees_in_and_beyond_the_data(before, last, tmp_path):
    model = imported(source := make_pipeline(before, last))
    assert_agrees(model, source, awkward_rows(model), tmp_path)


def test_a_scorecard_is_a_forest_whose_order_can_be_proved(tmp_path):
    evidence = pytest.importorskip("category_encoders").WOEEncoder
    bins = steps.KBinsDiscretizer(4, encode="ordinal"), evidence(cols=[0, 1, 2])
    source = make_pipeline(prepared(*bins, words=evidence()), LogisticRegression())
    model = imported(source)
    assert_agrees(model, source, awkward_rows(model, -np.inf), tmp_path)
    assert model.net[1].cod == gf.Array(1) and len(forests_of(model)[0].trees) == 4
    assert model.verify(increasing="debt").verdict == "proved"
    assert model.verify(increasing="age").verdict == "refuted"
    expected = log_loss(LOANS.bad, source.predict_proba(LOANS[INPUTS]))  # many rows are at a cut
    assert model.evaluate(LOANS).metrics["log_loss"] == pytest.approx(expected, abs=1e-6)


def monotone():
    trees = HistGradientBoostingClassifier(max_iter=5, monotonic_cst=[0, 0, 1, 0])
    return make_pipeline(prepared(steps.StandardScaler(), words=steps.TargetEncoder()), trees)


@pytest.mark.parametrize(
    ("method", "is_ensemble"), [("sigmoid", False), ("isotonic", True), ("sigmoid", True)]
)
def test_a_monotone_column_stays_provable_when_calibrated(method, is_ensemble, tmp_path):
    model = imported(
        source := CalibratedClassifierCV(monotone(), method=method, cv=2, ensemble=is_ensemble)
    )
    assert_agrees(model, source, awkward_rows(model), tmp_path)
    assert model.verify(increasing="debt", timeout=20).verdict == "proved"


@pytest.mark.parametrize("target", ["bad", "grade"])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_calibration_reads_scores_or_else_probabilities(method, target):
    xs, ys = LOANS[["age", "debt"]].to_numpy(), LOANS[target]
    inner = (
        LogisticRegression()
        if (method == "isotonic") == (target == "bad")
        else MLPClassifier(3, solver="lbfgs", tol=1, random_state=0)
    )
    source = CalibratedClassifierCV(FrozenEstimator(inner.fit(xs, ys)), method=method).fit(xs, ys)
    ours = np.exp(gf.from_sklearn(source).batch(xs + 0.01))
    np.testing.assert_allclose(
        ours / ours.sum(1)[:, None], source.predict_proba(xs + 0.01), 0, 1e-9
    )


def test_a_transformed_target_is_predicted_in_its_own_units(tmp_path):
    inner = make_pipeline(prepared(steps.MinMaxScaler(clip=True)), Ridge())
    source = TransformedTargetRegressor(inner, func=np.log1p, inverse_func=np.expm1)
    model = imported(source, "loss")
    assert_agrees(model, source, awkward_rows(model, -np.inf), tmp_path)
    assert model.verify(increasing="debt").verdict == "proved"


@pytest.mark.parametrize(("threshold", "label"), [(0.3, None), (0.7, "no")])
def test_a_probability_at_the_threshold_is_decided_as_the_source_does(threshold, label):
    trees = RandomForestClassifier(10, random_state=0)
    source = FixedThresholdClassifier(trees, threshold=threshold, pos_label=label)
    model, rows = (
        imported(source, inputs=NUMBERS),
        LOANS[NUMBERS].assign(age=LOANS.age.values[::-1]),
    )
    assert (source.predict_proba(rows)[:, 1] == 0.3).sum() > 5
    assert list(model.predict(rows)) == list(source.predict(rows))


def test_a_tuned_threshold_on_scores_is_kept():
    inner, options = make_pipeline(prepared(), LogisticRegression()), {"cv": 2, "thresholds": 9}
    source = TunedThresholdClassifierCV(
        inner, scoring="f1", response_method="decision_function", **options
    )
    data = LOANS.assign(bad=LOANS.bad.eq("yes").astype(int))
    assert list(imported(source, data=data).predict(data)) == list(source.predict(data[INPUTS]))
    assert list(source.predict(data[INPUTS])) != list(source.estimator_.predict(data[INPUTS]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t[["age"]].assign(ratio=t.debt * t.age), "combines columns"),
        (lambda t: t[["age"]] - t[["age"]].mean(), "combines columns or rows"),
        (lambda t: t.home.str.len().to_frame(), "computes with the text of column 'home'"),
    ],
)
def test_what_cannot_be_measured_is_refused(function, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        imported(make_pipeline(steps.FunctionTransformer(function), LogisticRegression()))
