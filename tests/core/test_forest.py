"""The forest primitive, compiled and in NumPy: at its cuts, on missing numbers, and in training."""

import itertools
import pickle

import jax
import numpy as np
import optax
import pytest
from forests import CUTS, as_network, random_tree, random_trees, run_trees
from terms import assert_close, numbers

import glassfold as gf
from glassfold.core.primitives.affine import Impute
from glassfold.core.primitives.forest import Forest
from glassfold.core.values import Fixed
from glassfold.flat_graph.forests.trees import Trees

RANDOM = np.random.default_rng(0)
TREES = [random_tree(RANDOM, 4, 3) for _ in range(12)]
FOREST = as_network(TREES, 3, [0.5], "float32")
XS = RANDOM.normal(size=(64, 3)).astype(np.float32)
BLANKS = np.where(RANDOM.random(XS.shape) < 0.2, np.nan, XS)


def by_loops(trees, bias, xs):
    return np.array([run_trees(trees, bias, x.astype(float)) for x in xs])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_way_to_run_splits_a_number_as_the_definition_does(dtype):
    """At cuts that float32 lacks, at subnormal ones, and one float either side of each."""
    random, cuts = np.random.default_rng(1), np.array([-1e300, -0.1, -5e-324, 0, 1e-42, 0.1, 3e38])
    trees = random_trees(random, 2, 2, count=30, depth=4, cuts=cuts)
    with np.errstate(over="ignore"):
        near = cuts.astype(dtype)
    sides = [np.nextafter(near, dtype(toward)) for toward in (-np.inf, np.inf)]
    xs = random.choice(np.hstack([near, *sides, dtype([np.nan, np.inf, -0.0])]), (300, 2))
    net, expected = as_network(trees, 2, [1, 2], dtype), by_loops(trees, [1, 2], xs)
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    assert_close(net.batch(xs), expected, tolerance)
    assert_close(gf.map(net).init(gf.Seq(net.dom))(xs), expected, tolerance)
    with jax.enable_x64(dtype == np.float64):
        assert_close(jax.jit(jax.vmap(net))(xs), expected, tolerance)


def test_a_number_above_the_largest_is_missing_when_compiled():
    net = Forest.of(3, *Trees.of(TREES, largest=1.1), [0.5], np.dtype("float32"))
    expected = by_loops(TREES, [0.5], np.where(XS > 1.1, np.nan, XS))
    assert_close(jax.jit(net.batch)(XS), expected, 1e-5)


def test_a_forest_without_splits_is_a_constant():
    net = as_network([random_tree(RANDOM, 0, 1)], 1, [2], "float32")
    x, y = np.ones(1, np.float32), numbers(net.values)[0] + 2
    assert_close(jax.jit(lambda x: (net(x), gf.bounds(net, -x, x)))(x), [y] * 3, 1e-4)


def test_the_gradient_counts_the_rows_in_each_leaf_and_is_zero_in_the_input():
    on_net, on_xs = jax.grad(lambda net, xs: net.batch(xs).sum(), (0, 1))(FOREST, BLANKS)
    counts = np.bincount(FOREST.trees.leaves(BLANKS).ravel(), minlength=len(FOREST.values))
    assert numbers(on_net).tolist() == [*counts, len(XS)] and not on_xs.any()


def test_a_step_of_backprop_moves_only_the_leaves_that_were_reached():
    x, y = BLANKS[np.isnan(BLANKS).any(1)][0], np.zeros(1, np.float32)
    moved = gf.backprop(FOREST, x, gf.squared_error(y, rate=0.01))
    step = np.zeros(len(FOREST.values))
    step[FOREST.trees.leaves(x[None])] = -0.01 * run_trees(TREES, [0.5], x)[0]
    assert_close(moved.values - FOREST.values, step, 1e-5)


def test_fit_recovers_the_leaves_from_inputs_with_missing_numbers():
    ys, blank = by_loops(TREES, [0.5], BLANKS), jax.tree.map(np.zeros_like, FOREST)
    net = gf.fit(blank, BLANKS, ys, loss="mse", epochs=300, optimizer=optax.adam(0.1)).net
    assert net.trees == FOREST.trees and np.abs(net.batch(BLANKS) - ys).mean() < 0.1 * ys.std()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_between_networks_the_gradient_stops_at_the_splits(is_frozen):
    middle = gf.frozen(FOREST) if is_frozen else FOREST
    net = (gf.dense(3) >> middle >> gf.dense(1)).init(gf.Array(3))
    trained = gf.fit(net, XS, XS[:, :1], loss="mse", epochs=3).net
    assert [trained[i] == net[i] for i in range(3)] == [True, is_frozen, False]


def test_fit_refuses_missing_numbers_only_where_they_would_reach_the_output():
    filled = Impute(gf.Array(3), Fixed(np.zeros(3))) >> gf.dense(1)
    gf.fit(filled.init(gf.Array(3)), BLANKS, XS[:, :1], loss="mse", epochs=1)
    blend = gf.graph(lambda x: FOREST(x) + gf.dense(1)(x)).init(gf.Array(3))
    with pytest.raises(gf.GlassfoldError, match="hold NaN"):
        gf.fit(blend, BLANKS, XS[:, :1], loss="mse", epochs=1)


def test_traced_bounds_are_the_sums_of_each_tree_s_extremes_in_the_box():
    net = Forest.of(3, *Trees.of(TREES, largest=1.7), [0.5], np.dtype("float32"))
    xs, radii = XS[:24], np.float32(np.random.default_rng(2).choice([0, 0.1, 1], (24, 3)))
    found = jax.vmap(lambda x, r: gf.bounds(net, x - r, x + r))(xs, radii)
    for x, radius, *ends in zip(xs, radii, *found, strict=True):
        tried = np.clip(np.r_[-9, CUTS + 0.01, 9][:, None], x - radius, x + radius)
        cells = np.array([*itertools.product(*map(np.unique, tried.T))])
        each = [by_loops([tree], [0], np.where(cells > 1.7, np.nan, cells)) for tree in TREES]
        assert_close(ends, [0.5 + sum(map(end, each)) for end in (np.min, np.max)], 1e-4)


def test_certified_training_narrows_a_forest_s_bounds():
    def width(**options):
        ys = by_loops(TREES, [0.5], XS)
        net = gf.fit(
            FOREST, XS, ys, loss="mse", epochs=100, optimizer=optax.adam(0.03), **options
        ).net
        return np.mean([np.ptp(numbers(gf.bounds(net, x - 0.5, x + 0.5))) for x in XS[:16]])

    assert width(radius=0.5, proof_weight=1.0) < 0.7 * width()


def test_it_survives_a_pickle_and_a_change_of_precision():
    double = FOREST.astype("float64")
    assert pickle.loads(pickle.dumps(double)) == double and double.astype("float32") == FOREST
    assert numbers(double.batch(BLANKS)) == pytest.approx(numbers(FOREST.batch(BLANKS)), 1e-4)


def test_an_outline_and_a_diagram_count_the_trees_and_the_leaves():
    diagram = gf.draw(gf.named("trees", FOREST >> gf.sigmoid).init(gf.Array(3)))
    counts = f"12 trees, {sum(np.sum(tree.left < 0) for tree in TREES)} leaves"
    assert counts in diagram.text and counts in diagram.svg
