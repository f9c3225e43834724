import pickle

import numpy as np
import pandas as pd
import pytest
from samples import customers
from sklearn.datasets import load_diabetes, load_iris
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import glassfold as gf
from glassfold.sklearn import Classifier, Regressor


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(
        kind(gf.dense(8, "tanh"), epochs=30, learning_rate=0.03), on_skip=None
    )
    skipped = {result["check_name"] for result in results if result["status"] != "passed"}
    assert len(results) > 45 and skipped <= {"check_array_api_input"}


def test_a_search_over_architectures_in_a_pipeline_survives_pickling():
    xs, ys = load_iris(return_X_y=True, as_frame=True)
    layer = gf.dense(4, "tanh")
    tied = gf.graph(lambda x: layer(layer(x)))
    grid = {"classifier__architecture": [gf.dense(1, "relu") >> gf.dropout(0.95), tied]}
    pipeline = make_pipeline(
        SimpleImputer().set_output(transform="pandas"), Classifier(learning_rate=0.01)
    )
    search = GridSearchCV(pipeline, grid, cv=2).fit(xs, ys.astype(str))
    again = pickle.loads(pickle.dumps(search))
    assert search.best_index_ == 1 and search.best_score_ > 0.9
    assert np.array_equal(again.predict_proba(xs), search.predict_proba(xs))
    best = again.best_estimator_.fit(xs, ys.astype(str))[-1]
    assert best.net_ == search.best_estimator_[-1].net_ and best.net_.weight_count == 20 + 15
    assert list(best.feature_names_in_) == list(xs.columns)


def test_the_network_takes_raw_features_and_gives_the_targets_units():
    xs, ys = load_diabetes(return_X_y=True, scaled=False)
    regressor = Regressor().fit(xs[:350], ys[:350])
    assert regressor.score(xs[350:], ys[350:]) > 0.4
    e = gf.explain(regressor.net_, xs[0], baseline=xs.mean(0))
    assert e.output == pytest.approx(regressor.predict(xs[:1])[0], rel=1e-4)


@pytest.mark.parametrize("constant", [[0.1], [0.3, 0.1 + 0.2], [1e9 + 0.1]])
def test_the_network_agrees_with_predict_when_a_column_is_constant(constant):
    xs = np.column_stack([np.linspace(-1, 1, 60), np.resize(constant, 60)])
    regressor = Regressor(gf.dense(1), epochs=2).fit(xs, xs[:, 0])
    np.testing.assert_allclose(regressor.net_.batch(xs)[:, 0], regressor.predict(xs), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "kind"), [(bool, "b"), ("boolean", "b"), ("Int64", "i"), ("category", "b")]
)
def test_predictions_have_the_labels_type(dtype, kind):
    xs = np.linspace(-1, 1, 60)[:, None]
    ys = pd.Series(xs[:, 0] < 0).astype(dtype)
    classifier = Classifier(gf.dense(2), epochs=100, learning_rate=0.1).fit(xs, ys)
    assert classifier.predict(xs).dtype.kind == kind and classifier.score(xs, ys) > 0.9


def test_categorical_codes_are_categories():
    random = np.random.default_rng(0)
    shop, means = random.integers(60, size=900), random.normal(size=60)
    xs = pd.DataFrame({"shop": pd.Categorical(1000 + 3 * shop), "noise": random.normal(size=900)})
    regressor = Regressor(gf.dense(1), learning_rate=0.01).fit(xs[:700], means[shop][:700])
    predicted = regressor.predict(xs[700:])
    assert np.std(predicted - means[shop][700:]) < 0.1
    raw = xs[700:].to_numpy(float)
    np.testing.assert_allclose(regressor.net_.batch(raw)[:, 0], predicted, atol=1e-4)


def test_weights_count_and_one_of_zero_leaves_its_row_out():
    xs, ys = np.zeros((300, 1)), np.arange(300) % 3 * 10.0
    regressor = Regressor(gf.dense(1), batch_size=50).fit(xs, ys, np.resize([3, 1, 0], 300))
    assert regressor.predict(xs[:1]) == pytest.approx(2.5, abs=0.1)


@pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
def test_a_mixed_frame_gets_the_blend_with_its_options():
    data, fresh = customers(400), customers(100, 1)
    xs, ys = (
        data[["spend", "colour", "member", "age", "joined"]],
        data["churn"].map({"left": "a", "stayed": "A"}),
    )
    classifier = Classifier(epochs=30, protected=2, positive="a", threshold=0.01)
    classifier.fit(xs, ys, sample_weight=np.resize([1, 2], 400))
    again, rows = pickle.loads(pickle.dumps(classifier)), fresh[xs.columns]
    chances = again.predict_proba(rows)
    assert list(again.classes_) == ["A", "a"] and again.net_ == classifier.model_.net
    assert np.mean((chances[:, 1] > 0.5) == (fresh["churn"] == "left")) > 0.9
    assert np.array_equal(again.predict(rows) == "a", chances[:, 1] > 0.01)
    assert np.array_equal(again.predict_proba(rows.assign(member="?")), chances)
    assert hasattr(Classifier(epochs=1).fit(xs, ys), "model_")


@pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
def test_an_array_with_gaps_gets_a_monotone_additive_model():
    xs = np.column_stack([np.arange(200.0), np.resize([1, 2, np.nan], 200)])
    ys = 1e9 + np.sin(xs[:, 0] / 20) + xs[:, 0] / 40
    regressor = Regressor("additive", increasing=[0]).fit(xs, ys)
    assert np.diff(regressor.predict(xs[::3])).min() >= 0 and regressor.score(xs, ys) > 0.9
    with pytest.raises(ValueError, match="Did you mean 'x0'"):
        regressor.set_params(increasing="x00").fit(xs, ys)
