"""Claims about two inputs or two networks, and the bounds on derivatives and differences."""

import jax
import numpy as np
import pytest
import terms
from hypothesis import given
from scipy.special import expit

import glassfold as gf
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.differences import are_near, side_by_side
from glassfold.flat_graph.relaxations.curves import bound_slope
from glassfold.verification.bounding.alpha_crown import Effort, output_box
from glassfold.verification.clock import Clock
from glassfold.verification.domain import ABSENT, Domain, Variable
from glassfold.verification.graphs import GraphCache
from glassfold.verification.guarantees.bounds.derivative_graphs import DerivativeGraph
from glassfold.verification.guarantees.bounds.derivatives import least_slope
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.lower_bounds import relax_over
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.inputs import TypedRegion
from glassfold.verification.specifications import within

FOREVER = Clock(np.inf)
COVERING = pytest.mark.parametrize("seed", terms.covering_seeds(saveable=True))


def lowered(case, net=None, radius=0.3):
    """The graph, a box around the example, and points of it."""
    placed = TypedRegion.of(gf.around([case.x], radius), case.net.dom, DOUBLE)
    graph, box = (
        GraphCache(net or case.net, DOUBLE).at(placed.frame, FOREVER).graph,
        placed.region.boxes,
    )
    box = Box(box.lower, np.where(graph.is_token, box.lower, box.upper))
    return graph, box, box.between(np.random.default_rng(0).random((200, graph.inputs)))


def frontier_of(graph, box):
    domain = Domain(tuple(map(Variable.span, box.lower[0], box.upper[0])))
    return Frontier(domain, EncodedNet(graph, np.arange(graph.inputs), np.asarray, graph.evaluate))


def check_slopes(case):
    graph, box, points = lowered(case)
    frontier = frontier_of(graph, box)
    graph, points, hull = frontier.body, frontier.at(points), Hull(frontier, box, is_exact=True)
    way = case.maker.random.normal(size=(1, graph.inputs))
    a = case.maker.random.normal(size=graph.outputs)
    with np.errstate(all="ignore"):
        (loose,) = least_slope(relax_over(hull, Effort(), FOREVER), Box(way, way), a)
        (least,) = DerivativeGraph(graph).least_slope(hull, Box(way, way), a, FOREVER)
    slopes = graph.gradient(graph.values(points), np.tile(a, (len(points), 1))) @ way[0]
    assert -np.inf < min(loose, least) or graph.steps  # a jump has no slope
    assert max(loose, least) <= slopes.min() + 1e-9


def check_differences(case):
    random = case.maker.random
    other = jax.tree.map(lambda w: w * (1 + 0.01 * random.normal(size=w.shape)), case.net)
    (first, box, points), (second, *_) = lowered(case), lowered(case, other)
    assert are_near(first, second)
    builder = GraphBuilder(first.inputs, DOUBLE)
    graph = builder.graph(side_by_side(builder, (first, second), (builder.inputs,) * 2)[2])
    differences = second.evaluate(points) - first.evaluate(points)
    np.testing.assert_allclose(graph.evaluate(points), differences, atol=1e-9)
    with np.errstate(all="ignore"):
        bounds = output_box(graph, box, {}, Effort(inner_steps=2, steps=8), FOREVER)
    assert np.all((bounds.lower <= differences) & (differences <= bounds.upper))


def check_frontier(case):
    graph, box, points = lowered(case, radius=1.5)
    frontier, ys = frontier_of(graph, box), graph.evaluate(points)
    np.testing.assert_allclose(frontier.outputs(points), ys, 1e-7, 1e-9)
    a, hull = case.maker.random.normal(size=(1, graph.outputs)), Hull(frontier, box)
    with np.errstate(all="ignore"):
        floor = choose_bounder(frontier).over(hull, FOREVER).under(a)
    assert -np.inf < floor.constant + hull.lowest(floor.costs).sum() <= (ys @ a[0]).min()


CHECKS = pytest.mark.parametrize("check", [check_slopes, check_differences, check_frontier])


@COVERING
@CHECKS
def test_each_node_keeps_the_law(check, seed):
    with jax.enable_x64(True):
        check(terms.case(seed, saveable=True))


@CHECKS
@given(terms.cases(saveable=True))
def test_random_terms_keep_the_law(check, case):
    with jax.enable_x64(True):
        check(case)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_secant_s_slope_is_among_an_activation_s_slopes(name):
    random, least = np.random.default_rng(0), 0.1 if name in terms.POSITIVE_ONLY else -6
    lower, first, second, upper = np.sort(random.uniform(least, 6, (4, 2000)), axis=0)
    slopes = bound_slope(FUNCTIONS[name], Box(lower, upper))
    secants = (FUNCTIONS[name](second) - FUNCTIONS[name](first)) / (second - first)
    assert np.all((slopes.lower - 1e-7 <= secants) & (secants <= slopes.upper + 1e-7))


@pytest.mark.parametrize("name", terms.STEPS)
def test_a_jump_is_no_flat_stretch(name):
    step = gf.activation(name)
    saw = gf.graph(lambda x: 0.1 * x - step(x)).init(gf.Array(1))
    stairs = step.init(gf.Array(1))
    across, between = gf.box([-1.2], [1.2]), gf.box([0.1], [0.4])
    assert gf.verify(saw, across, gf.increasing(0), timeout=2).verdict == "refuted"
    assert gf.verify(saw, between, gf.increasing(0), timeout=2).verdict == "proved"
    assert gf.verify(stairs, across, gf.increasing(0), timeout=2).verdict == "proved"
    assert gf.verify(stairs, across, gf.ignores(0), timeout=2).verdict == "refuted"


def test_a_domain_s_parts_are_narrowed_counted_and_listed():
    ages = Variable.span(1, 4, is_whole=True).including(2.5).joined(Variable.among([ABSENT]))
    domain = Domain((ages, Variable.among([0, 3, 7])))
    part = domain.narrow(Box(np.array([[1.2, 1.0]]), np.array([[np.inf, 9.0]])))
    assert domain.counts(part) == 10
    expected = [[age, colour] for age in (2, 2.5, 3, 4, ABSENT) for colour in (3, 7)]
    assert domain.all_points(part).tolist() == expected
    drawn = domain.sample(part[np.zeros(500, int)], np.random.default_rng(0))
    assert np.unique(drawn, axis=0).tolist() == expected


def perceptron(seed, activation="relu", outputs=1):
    layers = gf.dense(6, activation) >> gf.dense(6, activation) >> gf.dense(outputs)
    return layers.init(gf.Array(2), seed=seed)


AXIS = np.linspace(-1, 1, 201, dtype=np.float32)
FINE = np.stack(np.meshgrid(AXIS, AXIS, indexing="ij"), -1).reshape(-1, 2)
SQUARE = gf.box([-1, -1], [1, 1])


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_verdicts_on_order_are_those_of_a_fine_grid(activation):
    seen = set()
    for seed in range(8):
        net = perceptron(seed, activation)
        net = jax.tree.map(lambda w, by=seed / 10: w + by, net)  # so that some keep the order
        rises = np.diff(np.reshape(net.batch(FINE), (201, 201)), axis=0)
        for claim, sign in (gf.increasing(0), 1), (gf.decreasing(0), -1):
            found = gf.verify(net, SQUARE, claim, timeout=3)
            seen.add(found.verdict)
            assert (found.verdict == "refuted") or (sign * rises).min() > -1e-6
            assert (found.verdict == "proved") or (sign * rises).min() < 1e-5
            if found.verdict == "refuted":
                lower, higher = found.counterexample_pair
                assert lower[0] < higher[0]
                assert lower[1] == higher[1]
                assert sign * net(lower) > sign * net(higher)
    assert {"proved", "refuted"} <= seen


@pytest.mark.parametrize("seed", range(3))
def test_the_greatest_effect_is_that_of_a_fine_grid(seed):
    net = perceptron(seed)
    effect = np.ptp(np.reshape(net.batch(FINE), (201, 201)), axis=1).max()
    found = gf.verify(net, SQUARE, gf.ignores(1, 1.05 * effect))
    assert found.verdict == "proved"
    assert found.least_epsilon[0] <= 1.02 * effect
    assert effect <= found.least_epsilon[1]
    first, second = gf.verify(net, SQUARE, gf.ignores(1, 0.95 * effect)).counterexample_pair
    assert first[0] == second[0]
    assert abs(net(first) - net(second)) > 0.95 * effect


def test_a_dip_that_is_narrower_than_any_grid_is_not_proved_away():
    dip = gf.layer([[1.0, 0], [1, -0.3], [1, -0.30001]], "relu") >> gf.layer([[1.0, -9, 9, 0]])
    lower, higher = gf.verify(dip, gf.box([0], [1]), gf.increasing(0)).counterexample_pair
    assert dip(lower) > dip(higher)


def test_an_entry_that_no_path_carries_is_ignored_exactly():
    net = gf.layer([[1.0, 0, 0], [2, 0, 1]], "tanh") >> gf.dense(2)
    claims = gf.ignores(1), gf.ignores(0), gf.ignores(1, only_class=True)
    verdicts = [gf.verify(net.init(), SQUARE, claim).verdict for claim in claims]
    assert verdicts == ["proved", "refuted", "proved"]


def test_paths_that_cancel_only_in_exact_arithmetic_are_not_ignored():
    layers = [[1, 1e6], [1, 0]], [[1, 0, -1e6], [0, 1, 0]], [[1, -1, 1]]
    first, second, third = (gf.layer(np.array(own, np.float32), "relu") for own in layers)
    net = first >> second >> third
    assert np.ptp(net.batch(np.linspace(0, 1, 99)[:, None])) > 0.05
    assert gf.verify(net, gf.box([0], [1]), gf.ignores(0, 0.01), timeout=1).verdict != "proved"


def test_each_example_of_a_sequence_network_gets_a_verdict():
    net = (gf.map(gf.activation("abs")) >> gf.reduce("sum")).init(gf.Seq(gf.Array(1)))
    xs = [np.array([[2.0], [0.0]]), np.array([[0.1], [1.0], [1.0]]), np.array([[-3.0]])]
    found = gf.verify(net, gf.around(xs, 0.5), gf.increasing(0))
    assert found.verdicts == ["proved", "refuted", "refuted"]
    assert [len(x) for x in found.counterexample_pair] == [3, 3]


def test_two_networks_that_are_nearly_alike_are_bounded_by_their_difference():
    net = (gf.dense(32, "relu") >> gf.dense(32, "relu") >> gf.dense(1)).init(gf.Array(20))
    random, wide = np.random.default_rng(0), gf.box(-np.ones(20), np.ones(20))
    other = jax.tree.map(lambda w: w + 1e-4 * random.normal(size=w.shape).astype("f4"), net)
    low, high = gf.bounds(net, -np.ones(20), np.ones(20))
    for distance in "max", "sum", "euclidean":
        claim = gf.refines(other, float(high[0] - low[0]) / 100, distance=distance)
        assert gf.verify(net, wide, claim, timeout=20).verdict == "proved"


@pytest.mark.parametrize(
    ("region", "claim", "message"),
    [
        (SQUARE, lambda: gf.increasing(2), "numbered from 0 to 1"),
        (SQUARE, lambda: gf.increasing([]), "at least one entry"),
        (SQUARE, lambda: gf.increasing(0, output=1), "has 1 output"),
        (SQUARE, lambda: gf.ignores(0, -1), "at least 0"),
        (SQUARE, lambda: gf.ignores(0, only_class=True), "at least 2 numbers"),
        (gf.union(SQUARE, SQUARE), lambda: gf.ignores(0), "not a union"),
    ],
)
def test_a_claim_that_does_not_fit_is_refused(region, claim, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.verify(perceptron(0), region, claim())


def test_at_a_point_the_bound_on_a_probability_s_rise_is_that_rise():
    first, second = np.random.default_rng(0).normal(0, 4, (2, 5000))
    specification = within(np.ones((1, 1)), 0.1, is_symmetric=False, are_odds=True)
    ys = np.column_stack([first, second, second - first])
    for clause, sign in enumerate((1, -1)):
        found = specification.combined(specification.margins(ys, np.full(len(ys), clause)))
        np.testing.assert_allclose(-found, sign * (expit(second) - expit(first)), atol=1e-12)
