"""The distribution monad."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import glassfold as gf

Dist = gf.Dist
outcomes = st.integers(0, 4)
dists = st.lists(st.tuples(outcomes, st.floats(1e-30, 10)), min_size=1, max_size=6).map(Dist)
kernels = st.lists(dists, min_size=5, max_size=5).map(lambda table: table.__getitem__)
DIE = Dist(dict.fromkeys(range(1, 7), 1))
many = settings(max_examples=100)


@many
@given(outcomes, dists, kernels, kernels)
def test_the_monad_laws(x, m, f, g):
    assert Dist.unit(x).bind(f) == f(x)
    assert m.bind(Dist.unit) == m
    assert m.bind(f).bind(g) == m.bind(lambda x: f(x).bind(g))


@many
@given(dists, kernels)
def test_map_is_a_functor_and_bind_is_the_law_of_total_probability(m, f):
    assert m.map(lambda x: x) == m
    assert m.map(lambda x: x // 2).map(str) == m.bind(lambda x: Dist.unit(str(x // 2)))
    for y in range(5):
        expected = sum(p * f(x).probability(y) for x, p in m.items())
        assert m.bind(f).probability(y) == pytest.approx(expected, rel=1e-9, abs=0)


def test_equality_can_fail():
    assert Dist({1: 1, 2: 1}) != Dist({1: 1, 2: 1.000001}) != Dist({1: 1, 3: 1})


def test_equal_outcomes_merge_even_as_lists_and_arrays():
    assert DIE.map(lambda n: n % 2) == Dist({0: 1, 1: 1})
    assert len(DIE.map(lambda n: (np.array([n % 3]), [0]))) == 3
    assert DIE.map(lambda n: np.array([n, 1])).expectation() == pytest.approx([3.5, 1])


def test_conditioning_is_bayes_rule():
    ill = Dist({True: 1, False: 99}).condition(lambda is_ill: 0.9 if is_ill else 0.05)
    assert ill.probability(True) == pytest.approx(0.9 / (0.9 + 99 * 0.05))
    assert DIE.condition(lambda n: n > 4) == Dist({5: 1, 6: 1})


def test_probabilities_too_small_for_a_float_survive():
    run = Dist.unit(0)
    for _ in range(200):
        run = run.bind(lambda n: Dist({n + 1: 1e-5, -1: 1 - 1e-5}) if n >= 0 else Dist.unit(-1))
    assert run.log_probability(200) == pytest.approx(200 * math.log(1e-5))
    assert run.condition(lambda n: n > 0) == Dist.unit(200)


def test_samples_follow_the_probabilities_and_the_seed():
    dist = Dist({"a": 5, "b": 3, "c": 2})
    counts = Counter(dist.sample(5000))
    assert chisquare([counts[x] for x in "abc"], [2500, 1500, 1000]).pvalue > 0.001
    assert dist.sample(20, seed=1) == dist.sample(20, seed=1) != dist.sample(20, seed=2)
    assert [x for x, _ in dist.most_likely(2)] == ["a", "b"]


def test_the_unfold_is_its_recursive_definition():
    def step(n):
        return (
            Dist({None: 1, ("a", n - 1): 2, ("a", n - 2): 3, ("b", n - 1): 4})
            if n > 0
            else Dist.unit(None)
        )

    def unfold_m(n):
        return step(n).bind(
            lambda move: (
                unfold_m(move[1]).map(lambda rest: (move[0], *rest)) if move else Dist.unit(())
            )
        )

    assert Dist.unfold(step, 5) == unfold_m(5)


@pytest.mark.parametrize(
    "action",
    [
        lambda: Dist({}),
        lambda: Dist({1: 0}),
        lambda: Dist({1: -1, 2: 2}),
        lambda: Dist({1: math.nan}),
        lambda: Dist.from_logs({1: math.nan}),
        lambda: DIE.condition(lambda n: n > 6),
        lambda: DIE.bind(lambda n: n),
        lambda: Dist.unfold(lambda n: DIE.map(lambda face: (face, n)), 0, most=1000),
        lambda: Dist.unfold(lambda n: Dist.unit((n, n)), 0, most=50),
    ],
)
def test_what_is_no_finite_distribution_is_refused(action):
    with pytest.raises(gf.GlassfoldError):
        action()
