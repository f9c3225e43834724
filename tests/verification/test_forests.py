"""Every verdict about a small forest, alone or inside a network, against brute force."""

import itertools

import numpy as np
import pytest
from forests import CUTS, as_network, random_tree, random_trees, run_trees
from hypothesis import given
from hypothesis import strategies as st

import glassfold as gf
from glassfold.flat_graph.forests.trees import DecisionTree

FEATURES = 3
SEEDS = st.integers(0, 2**32 - 1)


class Case:
    """A forest and a box, with the forest's value in every cell of the box."""

    def __init__(self, seed, outputs=None, dtype=None):
        self.random = random = np.random.default_rng(seed)
        self.outputs = outputs or int(random.integers(1, 4))
        sizes = {"count": random.integers(1, 9), "depth": random.integers(1, 8)}
        self.trees = random_trees(random, FEATURES, self.outputs, **sizes)
        self.bias, dtype = random.normal(size=self.outputs), dtype or random.choice(["f4", "f8"])
        self.net = as_network(self.trees, FEATURES, self.bias, dtype)
        lower, upper = np.sort(random.choice(np.arange(-8, 9) / 4, (2, FEATURES)), axis=0)
        self.whole = [2] * int(random.random() < 0.3 and np.ceil(lower[2]) <= upper[2])
        self.box = gf.box(lower, upper, whole=self.whole)
        self.axes = [
            np.arange(low, high + 0.1, 0.25) for low, high in zip(lower, upper, strict=True)
        ]
        for i in self.whole:
            self.axes[i] = self.axes[i][self.axes[i] % 1 == 0]
        self.points = np.array([*itertools.product(*self.axes)])
        self.ys = self.run(self.trees)

    def run(self, trees):
        ys = [run_trees(trees, self.bias, x) for x in self.points]
        return np.reshape(ys, (*map(len, self.axes), -1))

    def verify(self, claim, net=None):
        return gf.verify(net or self.net, self.box, claim, timeout=20)

    def check_range(self, net, ys):
        low, high = ys.min((0, 1, 2)), ys.max((0, 1, 2))
        gap = 1e-3 * (1 + abs(ys).max())
        assert self.verify(gf.in_range(low - gap, high + gap), net).verdict == "proved"
        for ends in (low + gap, np.inf), (-np.inf, high - gap):
            result = self.verify(gf.in_range(*ends), net)
            y = np.asarray(net(result.counterexample))
            assert result.verdict == "refuted" and np.any((y < ends[0]) | (y > ends[1]))
            assert np.all(
                (result.proved_range[0] <= low + 1e-9) & (high - 1e-9 <= result.proved_range[1])
            )

    def check_orders(self, net, scores, output):
        for entry, sign in itertools.product(range(FEATURES), (1, -1)):
            claim = (gf.increasing if sign > 0 else gf.decreasing)(entry, output=output)
            holds = np.all(sign * np.diff(scores, axis=entry) >= 0)
            assert self.verify(claim, net).verdict == ("proved" if holds else "refuted")


@given(SEEDS)
def test_ranges_equal_brute_force(seed):
    case = Case(seed)
    case.check_range(case.net, case.ys)


@given(SEEDS)
def test_orders_equal_brute_force(seed):
    case = Case(seed, dtype="f8")
    case.check_orders(case.net, case.ys[..., 0], 0)


@given(SEEDS)
def test_effects_equal_brute_force(seed):
    case = Case(seed)
    for entries in (0,), (1,), (0, 2):
        most = np.ptp(case.ys, axis=entries).max()
        result = case.verify(gf.ignores(entries, within=most + 1e-3 * (most > 0)))
        assert result.verdict == "proved"
        assert result.least_epsilon == pytest.approx((most, most), rel=0.02, abs=1e-3)
        if most:
            assert case.verify(gf.ignores(entries, within=most * 0.999)).verdict == "refuted"


@given(SEEDS)
def test_classes_equal_brute_force(seed):
    case = Case(seed, outputs=3)
    classes = case.ys.argmax(-1)
    label = int(classes.flat[0])
    verdict = "proved" if np.all(classes == label) else "refuted"
    assert case.verify(gf.keeps_class(label)).verdict == verdict
    for entry in range(FEATURES):
        verdict = "refuted" if np.ptp(classes, axis=entry).any() else "proved"
        assert case.verify(gf.ignores(entry, only_class=True)).verdict == verdict


@given(SEEDS)
def test_two_forests_differ_as_brute_force_says(seed):
    case = Case(seed, outputs=1, dtype="f8")
    others = random_trees(case.random, FEATURES, 1) if seed % 2 else case.trees[::2]
    other, most = as_network(others, FEATURES, case.bias), abs(case.run(others) - case.ys).max()
    assert case.verify(gf.refines(other, most + 1e-3)).verdict == "proved"
    if most > 1e-3:
        assert case.verify(gf.refines(other, most - 1e-3)).verdict == "refuted"


@given(SEEDS)
def test_a_link_after_a_forest_keeps_its_verdicts(seed):
    case = Case(seed, outputs=1, dtype="f8")
    net = (case.net >> gf.tanh >> gf.activation("exp")).init()
    case.check_range(net, np.exp(np.tanh(case.ys)))
    case.check_orders(net, case.ys[..., 0], 0)


@given(SEEDS)
def test_a_forest_that_reads_another_keeps_its_verdicts(seed):
    case = Case(seed, outputs=1, dtype="f8")
    inner = [random_tree(case.random, 3, FEATURES, output=i) for i in range(2)]
    inner = [tree._replace(values=np.round(tree.values) + 0.25) for tree in inner]
    outer = random_trees(case.random, FEATURES + 2, 1)
    first, second = as_network(inner, FEATURES, np.zeros(2)), as_network(outer, FEATURES + 2, [0])
    net = gf.graph(lambda x: second(gf.concat(x, first(x)))).init(first.dom)
    ys = [run_trees(outer, [0], np.append(x, run_trees(inner, [0, 0], x))) for x in case.points]
    ys = np.reshape(ys, case.ys.shape)
    case.check_range(net, ys)
    case.check_orders(net, ys[..., 0], 0)
    most = np.ptp(ys, axis=1).max()
    assert case.verify(gf.ignores(1, within=most + 1e-3), net).verdict == "proved"


@given(SEEDS)
def test_a_blend_with_a_network_is_never_contradicted(seed):
    case = Case(seed, outputs=1, dtype="f4")
    layers = gf.dense(4, "relu") >> gf.dense(1)
    smooth = layers.init(case.net.dom, seed=seed)
    before = gf.dense(FEATURES).init(case.net.dom, seed=seed)
    shares = case.random.random((4000, FEATURES))
    low, high = case.points[0], case.points[-1]
    xs = np.vstack([case.points, low + shares * (high - low)])
    xs[:, case.whole] = np.round(xs[:, case.whole])
    blend = gf.graph(lambda x: smooth(x) + case.net(x)).init(case.net.dom)
    for net in blend, before >> case.net:
        ys = np.asarray(net.batch(xs))
        result = gf.verify(net, case.box, gf.in_range(), timeout=0.5)
        assert result.proved_range[0] <= ys.min() and ys.max() <= result.proved_range[1]
        for entry in range(FEATURES):
            moved = np.where(np.arange(FEATURES) == entry, np.maximum(xs, xs[::-1]), xs)
            rises = np.asarray(net.batch(moved)) - ys
            if gf.verify(net, case.box, gf.increasing(entry), timeout=0.3).verdict == "proved":
                assert rises.min() > -1e-5
            effect = gf.verify(net, case.box, gf.ignores(entry, within=np.inf), timeout=0.3)
            assert abs(rises).max() <= effect.least_epsilon[1]


def stump(cut, low, high):
    children = np.array([[1, -1, -1], [2, -1, -1]])
    rest = np.zeros(3, int), np.full(3, cut), np.zeros(3, bool), np.array([0, low, high])
    return DecisionTree(*children, *rest)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("cut", [0.1, -3.3, 0.0, 1e-30, 12345.678])
def test_a_dip_one_float_wide_is_found(cut, dtype):
    first = np.array(cut, dtype)
    after = np.nextafter(first, np.array(np.inf, dtype)) if cut else 1e-30
    net = as_network([stump(float(first), 0, -1), stump(float(after), 0, 1)], 1, [0.0], dtype)
    box = gf.box([-1e5], [1e5])
    result = gf.verify(net, box, gf.in_range(low=-0.5))
    assert result.verdict == "refuted" and net(result.counterexample)[0] == -1
    assert gf.verify(net, box, gf.increasing(0)).verdict == "refuted"
    assert gf.verify(net, gf.box([-1e5], [float(first)]), gf.in_range(low=-0.5)).verdict == "proved"


def test_a_slope_does_not_hide_a_fall_at_a_cut():
    forest = as_network([stump(0.3, 0, -1e-3)], 1, [0.0])
    net = gf.graph(lambda x: 1000 * x + forest(x)).init(forest.dom)
    assert gf.verify(net, gf.box([0], [1]), gf.increasing(0)).verdict == "refuted"
    assert gf.verify(net, gf.box([0.4], [1]), gf.increasing(0)).verdict == "proved"


def test_each_example_gets_its_own_verdict():
    case = Case(5, outputs=3, dtype="f8")
    xs = case.random.choice(CUTS + 0.125, (30, FEATURES))
    steps = np.array([*itertools.product((-0.2, 0, 0.2), repeat=FEATURES)])
    classes = [{run_trees(case.trees, case.bias, y).argmax() for y in x + steps} for x in xs]
    expected = ["proved" if len(each) == 1 else "refuted" for each in classes]
    assert gf.verify(case.net, gf.around(xs, 0.2), gf.keeps_class()).verdicts == expected
    assert len(set(expected)) == 2


def test_one_forest_that_is_read_in_two_ways_is_not_confused_with_itself():
    inner = as_network([stump(0.5, 0, 1)], 2, [0.0])
    outer = as_network([stump(0.5, 0, 1)], 1, [0.0])
    swapped = gf.graph(lambda x: outer(inner(x)) - outer(inner(x[[1, 0]]))).init(inner.dom)
    square = gf.box([0, 0], [1, 1])
    assert gf.verify(swapped, square, gf.in_range(low=-0.5)).verdict == "refuted"
    pair, level = (
        as_network([stump(0.5, 0, 1)], 2, [0.0, 0.0]),
        as_network([stump(9, 0, 1)], 2, [0, 0]),
    )
    both = gf.graph(lambda x: level(y := pair(x)) + gf.softmax()(y)).init(pair.dom)
    assert gf.verify(both, square, gf.ignores(0, within=0.01)).verdict == "refuted"
