"""The scorers that keep their work between calls, against brute force and against JAX's rules."""

import numpy as np
import pytest
from forests import CUTS, random_tree, random_trees, run_trees
from games import brute_force

import glassfold as gf
from glassfold.attribution.scorers import DeepLiftScorer
from glassfold.core.semantics.direct import direct_runner
from glassfold.flat_graph.forests import game, shapley_tables, shapley_walk
from glassfold.flat_graph.forests.game import ForestGame
from glassfold.flat_graph.forests.operation import ForestSum
from glassfold.flat_graph.forests.paths import Paths
from glassfold.flat_graph.forests.shapley import by_player
from glassfold.flat_graph.forests.trees import DecisionTree, Trees
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.networks.embeddings import Bins, EmbeddingWeights

VALUES = np.concatenate([CUTS, CUTS + 0.25, [np.nan, np.nan]])
WAYS = {
    "tables": [],
    "tables of one leaf": [(shapley_tables, "_RUN_BITS", 0)],
    "tables and a walk": [(shapley_tables, "_MOST_BYTES", 2000)],
    "tables and patterns": [(shapley_tables, "_MOST_BITS", 3), (game, "_FEW_ROWS", 0)],
    "a walk": [(shapley_tables, "_MOST_LEAVES", 0), (shapley_walk, "_NODES_AT_ONCE", 16)],
}


def game_of(trees, outputs, owners, background):
    splits, values = Trees.of(trees)
    forest = ForestSum(splits, values, np.zeros(outputs), np.dtype(float))
    return ForestGame(Paths(splits, owners), forest, background)


@pytest.mark.parametrize("way", WAYS)
def test_a_forests_values_equal_brute_force(monkeypatch, way):
    for change in WAYS[way]:
        monkeypatch.setattr(*change)
    for seed in range(10):
        random = np.random.default_rng(seed)
        outputs, owners = 1 + seed % 3, random.integers(6, size=5) if seed % 2 else np.arange(5)
        trees = random_trees(random, 5, outputs, 3, seed % 7)
        xs, background = (random.choice(VALUES, (count, 5)) for count in (2, 3))
        weights = random.normal(size=(2, outputs))
        found = game_of(trees, outputs, owners, background)(xs, weights)
        for scores, x, weight in zip(found.T, xs, weights, strict=True):
            worth = lambda x: weight @ run_trees(trees, np.zeros(outputs), x)  # noqa: B023, E731
            expected = brute_force(worth, x, background, owners)
            assert scores[np.unique(owners)] == pytest.approx([*expected.values()], abs=1e-12)


@pytest.mark.parametrize(("depth", "features"), [(7, 30), (7, 70), (15, 12), (15, 40)])
def test_a_row_gets_the_same_bits_alone_and_in_any_batch(monkeypatch, depth, features):
    monkeypatch.setattr(shapley_tables, "_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(game, "_FEW_LEAVES", 100)
    random, owners = np.random.default_rng(1), np.arange(features)
    trees = [random_tree(random, depth, features) for _ in range(20 // depth)]
    xs, background = (random.choice(VALUES, (count, features)) for count in (150, 32))
    played, weights = game_of(trees, 1, owners, background), random.normal(size=(150, 1))
    scores, (splits, values) = played(xs, weights), Trees.of(trees)
    assert played.whole.is_deep == (depth > 7)
    for at in (slice(0, 1), slice(149, 150), slice(60, 71)):
        assert np.array_equal(played(xs[at], weights[at]), scores[:, at])
    expected = by_player(Paths(splits, owners), values, xs[:9], background, weights[:9])
    assert scores[:, :9] == pytest.approx(expected, abs=1e-11) and expected.any()


@pytest.mark.parametrize("is_tabulated", [True, False])
def test_a_split_that_changes_nothing_scores_exactly_zero(is_tabulated):
    """Both sides of the root hold the same tree, so rounding must not make it a reason."""
    left, features = np.array([1, 3, 5, -1, -1, -1, -1]), np.array([0, 1, 1, 0, 0, 0, 0])
    values = np.array([0, 0, 0, 0.1, 0.7, 0.1, 0.7])
    tree = DecisionTree(left, left + 1, features, np.zeros(7), left < 0, values)
    xs, background = np.random.default_rng(0).normal(size=(2, 31, 2))
    scores = game_of([tree], 1, np.arange(2), background)(xs, np.ones((31, 1)), is_tabulated)
    assert not scores[0].any() and scores[1].all()


def table_network(random):
    """It has curves, tables and one-hot vectors, members side by side, a product and a sum."""
    numbers = random.normal(size=(300, 2)).astype("f4")
    tokens = random.integers(3, size=(300, 2)).astype("i4")
    bins = Bins.of(Entries(numbers, tokens), [3, 3], 5)
    weights = random.normal(size=(2, 4, bins.means.shape[1])) * bins.are_real[:, None]
    embed, average = bins.network(EmbeddingWeights(weights, random.normal(size=(6, 4))))

    def members(x):
        a, b = (gf.dense(5, "relu")(gf.flatten()(half)) for half in x.split(2))
        return gf.dense(2)(gf.tanh(a) * b) + gf.reduce("sum")(x[:2])

    rest = gf.graph(members).init(embed.cod)
    whole = gf.graph(lambda row: rest(embed(row)) + gf.dense(2)(gf.one_hot()(row[1])))
    return whole.init(embed.dom), embed, rest, average, (numbers, *tokens.T)


def test_deeplift_on_the_schedule_equals_the_compiled_rules_in_any_batch():
    whole, embed, rest, average, xs = table_network(np.random.default_rng(0))
    points, outputs = np.column_stack(xs).astype("f4"), np.arange(300) % 2
    graph, first, second = (direct_runner(net).graph for net in (whole, embed, rest))
    how = {"output": outputs, "batch": True}
    of_inputs = gf.explain(whole, xs, background=tuple(x[:3] for x in xs), **how).scores
    of_embeddings = gf.explain(rest, embed.batch(xs), baseline=average, **how).scores
    plain = DeepLiftScorer(graph, points[:3], np.arange(4), np.eye(2))
    embedded = DeepLiftScorer(second, average.reshape(1, -1), np.arange(16) // 4, np.eye(2), first)
    for scorer, expected in (plain, np.column_stack(of_inputs)), (embedded, of_embeddings.sum(2)):
        scores = scorer(points, outputs)
        assert scores == pytest.approx(expected, abs=2e-5) and scores.any(0).all()
        for at in (slice(7, 8), slice(250, 290)):
            assert np.array_equal(scorer(points[at], outputs[at]), scores[at])
