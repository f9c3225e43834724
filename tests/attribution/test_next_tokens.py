"""The pass through a language model agrees with `gf.explain` and `gf.inspect` on the whole term."""

import numpy as np
import pytest
from scipy.special import log_softmax

import glassfold as gf
from glassfold.attribution import stagewise
from glassfold.attribution.next_tokens import TokenTarget, pull_back, score_tokens, target_values
from glassfold.attribution.visits import visits
from glassfold.core.paths import spell
from glassfold.core.semantics.probe import AFTER, BEFORE

WORDS = 11
X = np.array([[1, 4, 2, 9, 3], [7, 7, 5, 0, 8]])
BASELINE = np.array([[1, 6, -1, 9, 10], [2, 7, 3, 1, 8]])
TARGET = TokenTarget([[3, 4], [4, 0]], [[3, 6], [2, 0]], [[1.0, 1.0], [1.0, 0.0]])


@pytest.fixture(scope="module")
def net():
    blocks = gf.transformer(1, heads=2, causal=True, positions=False).init(gf.Seq(gf.Array(8)))
    layers = gf.map(gf.embedding(8)) >> blocks["transformer"] >> gf.map(gf.dense(WORDS))
    return layers.init(gf.Seq(gf.Token(WORDS)))


def test_the_scores_are_those_of_the_whole_term(net):
    runs = score_tokens(net, X, BASELINE, TARGET)
    whole = (net >> gf.map(gf.softmax(log=True))).init()
    each = gf.explain(
        whole,
        [*X[[0, 0, 1]]],
        baseline=[*BASELINE[[0, 0, 1]]],
        output=[(3, 3), (4, 6), (4, 2)],
        batch=True,
    )
    by_row = np.array([[1, 1, 0], [0, 0, 1]])
    np.testing.assert_allclose(runs.scores, by_row @ np.array(each.scores), atol=1e-5)
    np.testing.assert_allclose(runs.output, by_row @ each.output, atol=1e-5)
    np.testing.assert_allclose(runs.baseline_output, by_row @ each.baseline_output, atol=1e-5)
    np.testing.assert_allclose(target_values(net, X, TARGET), runs.output, atol=1e-5)


@pytest.mark.parametrize("logits", [False, True])
def test_one_token_against_another_needs_no_softmax(net, logits):
    target = TokenTarget([[4, 4]] * 2, [[3, 6], [2, 0]], [[1, -1]] * 2, logits)
    assert not target.needs_softmax and TARGET.needs_softmax
    runs = score_tokens(net, X, BASELINE, target)
    last = log_softmax(np.asarray(net.batch(X))[:, 4], axis=1)
    np.testing.assert_allclose(runs.output, last[[0, 1], [3, 2]] - last[[0, 1], [6, 0]], atol=1e-5)
    np.testing.assert_allclose(runs.scores.sum(1), runs.output - runs.baseline_output, atol=1e-5)


def test_inner_values_are_those_of_inspect_whether_kept_or_computed_again(net, monkeypatch):
    gelus = [visit for visit in visits(net) if visit.node.label == "gelu"]
    second = next(visit for visit in visits(net) if visit.path == (2,))
    places = [second.trail + BEFORE, *(visit.trail + AFTER for visit in gelus)]
    target = TokenTarget([[4]] * 2, [[6]] * 2, [[1.0]] * 2, logits=True)
    kept = score_tokens(net, X, BASELINE, target, places=places)
    monkeypatch.setattr(stagewise, "MOST_KEPT", 0)
    again = score_tokens(net, X, BASELINE, target, places=places)
    inside = gf.inspect(net, X[0], baseline=BASELINE[0], output=(4, 6))
    for place, path in zip(places, [(1,), *(visit.path for visit in gelus)], strict=True):
        expected = inside[spell(path)]
        for tap in (kept.inner[place], again.inner[place]):
            np.testing.assert_allclose(tap.point.values[0], expected.state, atol=1e-5)
            np.testing.assert_allclose(tap.relevance.values[0], expected.relevance, atol=1e-5)


def test_multipliers_go_back_through_a_part_as_in_the_whole_pass(net):
    trail = next(visit.trail for visit in visits(net) if visit.path == (2,))
    runs = score_tokens(net, X, BASELINE, TARGET, places=[trail + BEFORE, trail + AFTER])
    before, after = runs.inner[trail + BEFORE], runs.inner[trail + AFTER]
    both = gf.Padded(np.stack([after.multiplier.values, -2 * after.multiplier.values]))
    found = pull_back(net[2], before.baseline, before.point, both).values
    expected = np.multiply.outer([1, -2], before.multiplier.values)
    np.testing.assert_allclose(found, expected, atol=1e-5)
