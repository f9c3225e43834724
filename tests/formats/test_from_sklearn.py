"""Estimators and pipelines of scikit-learn, beside their own predictions."""

import warnings

import numpy as np
import pytest
from samples import customers
from scipy.special import softmax
from sklearn import ensemble, linear_model, svm
from sklearn import preprocessing as steps
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from terms import assert_close

import glassfold as gf

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 4)) * [1, 10, 1, 1] + [0, 50, 0, 0]
X[:, 3] = RANDOM.choice([1, 2, 5], 90)
TWO, THREE, AMOUNT = X[:, 0] > 0, np.digitize(X[:, 0], [-0.5, 0.5]), np.exp(X[:, 0])
BLANKS = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)
SMALL = {"hidden_layer_sizes": (5, 4), "max_iter": 5, "random_state": 0}


def fitted(estimator, xs, ys):
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(xs, ys)


class Doubling(steps.StandardScaler):
    def transform(self, xs):
        return 2 * xs


def coded(*before):
    codes = make_pipeline(*before, steps.OneHotEncoder(drop="first", handle_unknown="ignore"))
    numbers = make_pipeline(SimpleImputer(add_indicator=True), steps.RobustScaler())
    return make_column_transformer((codes, [3]), (numbers, slice(2)))


@pytest.mark.parametrize(
    ("estimator", "xs", "ys"),
    [
        (MLPClassifier(**SMALL), X, TWO),
        (MLPClassifier(activation="logistic", **SMALL), X, THREE),
        (MLPRegressor(activation="tanh", **SMALL), X, X[:, :2]),
        (linear_model.LogisticRegression(fit_intercept=False), X, THREE),
        (linear_model.SGDClassifier("log_loss", alpha=10, random_state=0), X, THREE),
        (linear_model.PoissonRegressor(), X, AMOUNT),
        (GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2]}), X, AMOUNT),
        (make_pipeline(steps.StandardScaler(), linear_model.Lasso(0.01)), X + 1e9, AMOUNT),
        (
            make_pipeline(steps.MinMaxScaler(), PCA(3), SelectKBest(k=2), MLPClassifier(**SMALL)),
            X,
            TWO,
        ),
        (make_pipeline(coded(), linear_model.LogisticRegression()), BLANKS, THREE),
        (
            make_pipeline(coded(SimpleImputer(strategy="most_frequent")), MLPRegressor(**SMALL)),
            BLANKS,
            AMOUNT,
        ),
        (make_pipeline(coded(), ensemble.RandomForestRegressor(3, random_state=0)), BLANKS, AMOUNT),
        (make_pipeline(steps.KBinsDiscretizer(3), linear_model.LogisticRegression()), X, THREE),
        (
            make_pipeline(
                steps.RobustScaler(), steps.QuantileTransformer(n_quantiles=9), linear_model.Ridge()
            ),
            X + 0.1,
            AMOUNT,
        ),
        (
            ensemble.HistGradientBoostingClassifier(max_iter=3, categorical_features=[3]),
            BLANKS,
            TWO,
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_estimator_gives_what_it_did(estimator, xs, ys):
    net, new = gf.from_sklearn(fitted(estimator, xs, ys)), np.vstack([xs, xs[:2] * [1, 1, 1, 3]])
    with warnings.catch_warnings(action="ignore"):
        if is_classifier(estimator):
            assert_close(softmax(net.batch(new), 1), estimator.predict_proba(new), 1e-6)
        else:
            assert_close(net.batch(new), estimator.predict(new), 1e-6)


def test_a_classifier_without_probabilities_gives_its_scores():
    estimator = fitted(svm.LinearSVC(), X, TWO)
    assert_close(gf.from_sklearn(estimator).batch(X)[:, 1], estimator.decision_function(X))


def test_words_are_tokens_and_the_preparation_is_frozen():
    data = customers()
    words = steps.OneHotEncoder(handle_unknown="ignore"), ["colour"]
    columns = make_column_transformer(words, ("passthrough", ["spend"]))
    estimator = fitted(
        make_pipeline(columns, MLPClassifier(**SMALL)), data[["colour", "spend"]], data.churn
    )
    net, rows = gf.from_sklearn(estimator), data[["colour", "spend"]][:3]
    rows = rows.assign(colour=["red", "blue", "green"])
    found = net.batch((rows[["spend"]].to_numpy(), np.array([1, 0, 3])))
    assert_close(softmax(found, 1), estimator.predict_proba(rows))
    assert net.dom == (gf.Array(1), gf.Token(4)) and net[0].kind == "frozen"


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (svm.SVC(), "the model is a SVC"),
        (make_pipeline(steps.Normalizer(), svm.LinearSVC()), "Normalizer"),
        (make_pipeline(steps.FunctionTransformer(np.sin), svm.LinearSVC()), "ufunc 'sin'"),
        (make_pipeline(Doubling(), svm.LinearSVC()), "Doubling reads. Give both"),
        (FixedThresholdClassifier(svm.LinearSVC()), "no decision threshold"),
        (linear_model.SGDClassifier("modified_huber", random_state=0), "do not follow"),
    ],
)
def test_what_a_network_cannot_say_is_refused(estimator, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_sklearn(fitted(estimator, X, TWO))


def test_an_estimator_must_be_fitted():
    with pytest.raises(gf.GlassfoldError, match="not fitted"):
        gf.from_sklearn(linear_model.Ridge())
