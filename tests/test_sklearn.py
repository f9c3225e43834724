import pickle

import numpy as np
import pytest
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
