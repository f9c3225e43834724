"""Explanations of networks that have forests, against Shapley's formula written out in full."""

import numpy as np
import pytest
from forests import CUTS, as_network, random_tree, random_trees, run_trees
from games import brute_force

import glassfold as gf
from glassfold.attribution.problem import Problem
from glassfold.attribution.trees import TreeShapley
from glassfold.flat_graph.forests import shapley
from glassfold.flat_graph.forests.trees import DecisionTree

VALUES = np.concatenate([CUTS, CUTS + 0.25, [np.nan, np.nan]])


def by_group(scores, groups):
    return np.bincount(groups, scores)[np.unique(groups)]


def drawn(seed, features=5, depth=4):
    random = np.random.default_rng(seed)
    outputs = int(random.integers(1, 4))
    trees, bias = random_trees(random, features, outputs, 3, depth), random.normal(size=outputs)
    xs, background = (random.choice(VALUES, (count, features)) for count in (3, 4))
    return random, trees, bias, as_network(trees, features, bias), xs, background


@pytest.mark.parametrize("many_rows", [0, 10**9], ids=["merged rows", "every row"])
@pytest.mark.parametrize("table_entries", [0, 2**19], ids=["patterns that occur", "all patterns"])
def test_values_and_interactions_equal_brute_force(monkeypatch, many_rows, table_entries):
    monkeypatch.setattr(shapley, "_MANY_ROWS", many_rows)
    monkeypatch.setattr(shapley, "_TABLE_ENTRIES", table_entries)
    for seed in range(12):
        random, trees, bias, net, xs, background = drawn(seed, depth=2 + seed % 5)
        groups = random.integers(6, size=5) if seed % 2 else np.arange(5)
        how = {"background": background, "groups": groups}
        e = gf.explain(net, xs, "shapley", batch=True, **how)
        pairs = TreeShapley.of(Problem.of(net, xs, **how)).interactions()
        assert abs(e.residual).max() < 1e-12 and not e.standard_error.any()
        for row, x in enumerate(xs):
            at = run_trees(trees, bias, x).argmax()
            game = lambda x: run_trees(trees, bias, x)[at], x, background, groups  # noqa: B023
            expected = [*brute_force(*game).values()]
            assert by_group(e.scores[row], groups) == pytest.approx(expected, abs=1e-12)
            for pair, value in brute_force(*game, order=2).items():
                assert pairs.get(pair, np.zeros(3))[row] == pytest.approx(value, abs=1e-12)


def test_each_row_may_have_its_own_baseline_and_deeplift_agrees():
    for seed in range(3):
        _, trees, bias, net, xs, background = drawn(seed)
        baselines = background[: len(xs)]
        for method in ("shapley", "deeplift"):
            for given in (xs, baselines), np.nan_to_num([xs, baselines]):  # the walk, and NumPy
                e = gf.explain(net, given[0], method, given[1], 0, batch=True)
                for scores, x, b in zip(e.scores, *given, strict=True):
                    expected = brute_force(lambda x: run_trees(trees, bias, x)[0], x, [b], range(5))  # noqa: B023
                    assert scores == pytest.approx([*expected.values()], abs=1e-12)


def test_trees_that_never_split_score_nothing():
    net = as_network([random_tree(np.random.default_rng(0), 0, 2)], 2, [1.0])
    e = gf.explain(net, np.ones(2), "shapley", background=np.zeros((3, 2)))
    assert not e.scores.any() and e.output == e.baseline_output != 1


def test_a_path_may_have_more_players_than_a_word_has_bits():
    """One leaf needs all of 70 features, so those that the baseline lacks share it equally."""
    count, nodes = 70, np.arange(141)
    left = np.where((nodes % 2 == 0) & (nodes < 2 * count), nodes + 1, -1)
    tree = DecisionTree(left, left + 1, nodes // 2, 0 * nodes, nodes < 0, 6.0 * (nodes == 140))
    background = np.ones((2, count))
    background[0, :], background[1, [3, 69]] = -1, -1
    e = gf.explain(
        as_network([tree], count, [0.0]), np.ones(count), "shapley", background=background
    )
    assert e.scores == pytest.approx((6 / count + 3 * (background[1] < 0)) / 2)


def test_many_rows_of_deep_trees_get_what_each_gets_alone():
    random = np.random.default_rng(0)
    net = as_network([random_tree(random, depth, 30) for depth in (3, 13)], 30, [0.0])
    xs, background = random.choice(VALUES, (1100, 30)), random.choice(VALUES, (6, 30))
    e = gf.explain(net, xs, "shapley", batch=True, background=background)
    alone = gf.explain(net, xs[[7] * 6], "shapley", background, batch=True)
    assert e.scores[7] == pytest.approx(alone.scores.mean(0), abs=1e-12)
    assert abs(e.residual).max() < 1e-12


def wide(random):
    return as_network(random_trees(random, 5, 1), 5, [0.0])


def dense(random, inputs, outputs):
    return gf.layer(random.normal(size=(outputs, inputs + 1))).init(dtype="float64")


@pytest.mark.parametrize(
    ("build", "is_exact"),
    [
        (
            lambda f, g, r: gf.graph(lambda x: 2 * f(gf.tanh(x)) - g(x[::-1])) >> dense(r, 1, 2),
            True,
        ),
        (lambda f, g, r: f >> gf.activation("exp"), False),
        (lambda f, g, r: gf.graph(lambda x: wide(r)(gf.concat(f(x), x))), False),
        (lambda f, g, r: dense(r, 4, 4) >> f >> dense(r, 1, 2), None),
        (lambda f, g, r: gf.graph(lambda x: f(x) + x[:1]), None),
    ],
    ids=["affine", "link", "stacked", "mixed inputs", "beside"],
)
def test_compositions_get_true_shapley_values_and_deeplift_adds_up(build, is_exact):
    random = np.random.default_rng(1)
    f, g = (as_network(random_trees(random, 4, 1), 4, [0.5]) for _ in range(2))
    net = build(f, g, random).init(gf.Array(4), dtype="float64")
    xs, background = random.normal(size=(9, 4)), random.normal(size=(2, 4))
    trees = TreeShapley.of(problem := Problem.of(net, xs, background=background, output=0))
    assert (trees and trees.stages.is_exact) is is_exact
    e = gf.explain(net, xs[0], "shapley", output=0, background=background)
    expected = brute_force(lambda x: float(net(x)[0]), xs[0], background, range(4))
    assert e.scores == pytest.approx([*expected.values()], abs=1e-12)
    walked, direct = (
        gf.explain(net, x, output=0, background=background, batch=True) for x in (xs, xs[:1])
    )
    gaps = np.asarray(net.batch(xs))[:, 0] - np.asarray(net.batch(background))[:, 0].mean()
    assert walked.scores.sum(1) == pytest.approx(gaps, abs=1e-10) and gaps.any()
    assert direct.scores[0] == pytest.approx(walked.scores[0], abs=1e-10)
    if trees:
        quick = trees.attribution(problem.first(len(xs)))
        assert quick.output == pytest.approx(np.asarray(net.batch(xs))[:, 0])
        assert quick.scores.sum(1) == pytest.approx(quick.output - quick.baseline_output, abs=1e-10)


def test_occlusion_and_the_checks_take_missing_values():
    random = np.random.default_rng(0)
    trees, background = random_trees(random, 5, 1, count=12), random.choice(VALUES, (2, 5))
    net, x, baseline = as_network(trees, 5, [0.0]), [1, 2, -2, 0, np.nan], [np.nan, -2, 2, 1, -1]
    without = [run_trees(trees, [0], np.where(at, baseline, x))[0] for at in np.eye(5, dtype=bool)]
    scores = gf.explain(net, x, "occlusion", baseline).scores
    assert scores == pytest.approx(run_trees(trees, [0], x) - without) and scores.any()
    many = np.random.default_rng(0).choice(VALUES, (64, 5))
    assert gf.check_explanations(net, many, "shapley", background=background).beats_random_order


@pytest.mark.parametrize("method", ["gradient", "gradient_x_input", "integrated_gradients", "lrp"])
def test_gradient_methods_refuse_a_forest_and_name_others(method):
    with pytest.raises(gf.GlassfoldError, match=r"nothing about a forest.*shapley, deeplift"):
        gf.explain(drawn(0)[3], np.zeros(5), method)


def test_deeplift_refuses_arithmetic_on_a_missing_value():
    net = (gf.graph(lambda x: 2 * x) >> drawn(0)[3]).init(gf.Array(5), dtype="float64")
    x = np.array([1, np.nan, 1, 1, 1])
    with pytest.raises(gf.GlassfoldError, match="arithmetic on a missing value"):
        gf.explain(net, x)
    assert abs(gf.explain(net, x, "shapley").residual) < 1e-12
