"""Single steps of a pipeline, measured as black boxes, beside the steps themselves."""

import numpy as np
import pytest
from sklearn import preprocessing
from sklearn.preprocessing import FunctionTransformer, PowerTransformer, QuantileTransformer

import glassfold as gf
from glassfold.formats.estimators.steps import inverse_layers, step_layers
from glassfold.formats.probing import GRID, find_cuts, with_turning_points

RANDOM = np.random.default_rng(0)
X = np.c_[RANDOM.lognormal(3, 0.7, 200).round(2), RANDOM.integers(18, 30, 200)]


def assert_same(layers, function, xs):
    net = gf.graph(lambda x: layers(x)).init(gf.Array(xs.shape[1]), dtype=np.float64)
    np.testing.assert_allclose(net.batch(xs), function(xs), 1e-9, 1e-8)


@pytest.mark.parametrize(
    "step",
    [
        FunctionTransformer(lambda x: np.log10(x + 10)),
        FunctionTransformer(lambda x: np.cbrt(np.clip(x, 19, 50.5))),
        preprocessing.SplineTransformer(extrapolation="linear", knots="quantile"),
        PowerTransformer("box-cox"),
        QuantileTransformer(n_quantiles=40),
        QuantileTransformer(n_quantiles=40, output_distribution="normal"),
    ],
    ids=["log", "clipped root", "splines", "box-cox", "quantiles", "normal"],
)
def test_a_step_agrees_at_its_knots_and_far_beyond_them(step):
    xs = np.vstack([X, np.nextafter(X, 0), X + 1e-8, X * 1.01, X * 1e-9, X * 1e9])
    assert_same(step_layers(step.fit(X), X), step.transform, xs)


@pytest.mark.parametrize(
    "step", [PowerTransformer(), QuantileTransformer(n_quantiles=40, output_distribution="normal")]
)
def test_a_step_is_undone(step):
    ys = step.fit_transform(X[:, :1] - 15)
    assert_same(inverse_layers(step, ys), step.inverse_transform, np.vstack([ys, ys / 3]))


def test_both_sides_of_a_narrow_peak_are_found():
    def bump(xs):
        return -((xs[:, None] - 5.3) ** 2)

    cuts = find_cuts(lambda xs: bump(xs) > -1e-8, with_turning_points(bump, GRID), 10)
    assert cuts == pytest.approx([5.3 - 1e-4, 5.3 + 1e-4], abs=1e-12)
    assert [*(bump(np.r_[cuts, np.nextafter(cuts, 9)]) > -1e-8)] == [False, True, True, False]
