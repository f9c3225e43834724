"""A slice is weak where the model is wrong about it, and not where its rows are merely hard."""

import numpy as np
import pytest
import scipy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from glassfold.data.schema.targets import Classes
from glassfold.review.validation.logistic import fit_logistic
from glassfold.review.validation.slices import find_slices
from glassfold.review.validation.weak_slices import find_weak_slices
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import outcomes

UNEVEN = Classes("default", ("no", "yes"), threshold=0.2, costs=(1, 4))
NAMES = ["pay", "late", "town", "age"]


def smooth(xs):
    return scipy.special.expit(-2 - 1.5 * xs[:, 0] + 0.8 * xs[:, 1])


def in_town(chance):
    return lambda xs: np.where(xs[:, 2] == 2, chance(smooth(xs)), smooth(xs))


NOISY, RISKIER = in_town(lambda p: 0.4 + 0.2 * p), in_town(lambda p: 3 * p / (1 + 2 * p))


def search(model, truth, seed=0, count=3000, weigh=None):
    """Return the weak slices, the columns, the model's chances and the labels."""
    random = np.random.default_rng(seed)
    columns = [random.normal(size=count), random.poisson(0.7, count)]
    xs = np.column_stack([*columns, random.integers(4, size=count), random.integers(18, 80, count)])
    ys, weights = (random.random(count) < truth(xs)).astype(int), None
    if weigh:  # a sample that holds fewer of some rows, and weighs them to make up for it
        is_kept = random.random(count) < 1 / weigh(xs, ys)
        xs, ys, weights = xs[is_kept], ys[is_kept], weigh(xs, ys)[is_kept]
    features = [*map(FeatureValues, NAMES, xs.T)]
    features[2] = FeatureValues("town", xs[:, 2], "category", tuple("abcd"))

    def swap(rows, others, columns):
        chances = model(np.where(np.isin(NAMES, columns)[None], xs[others], xs[rows]))
        return np.c_[1 - chances, chances]

    seen = outcomes(UNEVEN, scipy.special.logit(model(xs))[:, None] * [[0, 1]], ys)
    return find_weak_slices(features, seen, weights, swap), features, seen


def test_a_calibrated_model_with_an_uneven_threshold_has_no_weak_slice():
    runs = [search(smooth, smooth, seed) for seed in range(20)]
    assert sum(bool(found) for found, *_ in runs) <= 1
    _, features, seen = runs[0]
    assert find_slices(features, seen.is_mistake)  # though its mistakes do gather


def test_a_model_that_is_off_everywhere_has_no_weak_slice():
    for truth in (lambda xs: smooth(xs) ** 0.5, lambda xs: 0.2 + 0.6 * smooth(xs)):
        assert search(smooth, truth)[0] == []


def test_a_slice_whose_risk_is_understated_is_named_with_its_figures():
    (found,), features, seen = search(smooth, RISKIER)
    inside, (_, chances, ys, _) = features[2].values == 2, seen.classes
    assert (found.where, found.rows, found.measure) == (
        "town is 'c'",
        inside.sum(),
        "chance of 'yes'",
    )
    assert (found.found.value, found.expected) == pytest.approx(
        (ys[inside].mean(), chances[inside, 1].mean())
    )


def test_a_slice_whose_risk_is_overstated_is_named():
    (found,), *_ = search(RISKIER, smooth)
    assert (found.where, found.measure) == ("town is 'c'", "chance of 'no'")


def test_noisy_labels_are_found_whether_or_not_the_model_learnt_them():
    first, *_ = search(smooth, NOISY)[0]
    assert first.where.startswith("town is 'c'") and first.finding.severity == "medium"
    (found,), features, seen = search(NOISY, NOISY)
    inside, (_, chances, ys, _) = features[2].values == 2, seen.classes
    areas = (roc_auc_score(ys[rows], chances[rows, 1]) for rows in (inside, ~inside))
    assert found.finding.columns == ["town"]
    assert "the AUC is {:.2f}, against {:.2f}".format(*areas) in found.finding.message


def test_weights_that_undo_a_biased_sample_give_no_slice():
    def weigh(xs, ys):
        return np.where((xs[:, 2] == 2) & (ys == 0), 5.0, 1.0)

    assert search(smooth, smooth, count=8000, weigh=weigh)[0] == []
    assert search(smooth, RISKIER, count=8000, weigh=weigh)[0][0].where == "town is 'c'"


@pytest.mark.parametrize(("noise", "offset"), [(1, 0), (0, 0), (1, -7), (30, 2)])
def test_the_logistic_regression_is_scikit_learns(noise, offset):
    random = np.random.default_rng(0)
    xs, weights = 3 * random.normal(size=(500, 2)), random.lognormal(size=500)
    events = xs @ [1, -0.5] + offset + noise * random.logistic(size=500) > 0
    theirs = LogisticRegression(C=100, solver="newton-cholesky", tol=1e-12).fit(xs, events, weights)
    ours = fit_logistic(xs, events, weights)
    assert ours.slopes == pytest.approx(theirs.coef_[0], rel=1e-4)
    assert ours.chances == pytest.approx(theirs.predict_proba(xs)[:, 1], abs=1e-4)
