"""The bounds on an ensemble's members hold at every point, and close in as boxes shrink."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.verification import specifications
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain, Variable
from glassfold.verification.guarantees.abduction import find_sufficient
from glassfold.verification.guarantees.bounds import ensembles, zonotopes
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Ball, Hull
from glassfold.verification.guarantees.bounds.metric import Metric
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.guarantees.descent import sample_points
from glassfold.verification.guarantees.nearest import NearestProblem, find_nearest

FOREVER = Clock(np.inf)
WHOLE = Variable.span(0, 7, is_whole=True)
MIXED = Domain((Variable.span(-2, 7), WHOLE, Variable.span(0, 1), *[Variable.among(range(4))] * 2))
LISTED = Domain((WHOLE, WHOLE, WHOLE, *MIXED.variables[3:]))
WIDTHS = [[(6,)], [(9, 7), (5, 8)], [(8, 8, 8), (12, 3, 8), (8, 8, 5)], [(6, 6, 6, 6)] * 2]


def ensemble(seed, widths, dtype=np.float32, last=None, offset=0.0):
    """Members on curves of three numbers and tables of two categories. An `offset` is added to each
    first layer and taken off in the next, which loses digits."""
    random, builder = np.random.default_rng(seed), GraphBuilder(5, dtype)

    def drawn(*shape):
        return random.normal(size=shape).astype(dtype)

    ramps = builder.scale(builder.inputs[:3, None], dtype(0.5), -np.arange(-1, 4, 0.5, dtype) / 2)
    parts = [builder.dense(x, drawn(3, 10), None) for x in builder.activate(ramps, "ramp")]
    parts += [builder.look_up(builder.inputs[[i]], drawn(4, 3).astype(float), 4)[0] for i in (3, 4)]
    outputs = []
    for member in widths:
        x, shift = random.permutation(np.concatenate(parts))[:13], offset
        for depth, width in enumerate((*member, 2)):
            weight = drawn(width, len(x)) / dtype(len(x) ** 0.5)
            bias = drawn(width) + (-shift * weight.sum(1) if depth == 1 else shift * (not depth))
            x = builder.dense(x, weight, bias.astype(dtype))
            x = builder.activate(x, "relu") if depth < len(member) else x
        outputs.append(x)
    y = builder.scale(builder.sum(np.array(outputs), 0, mean=True), drawn(2), drawn(2))
    graph = builder.graph(builder.activate(y, last) if last else y)

    def run(points):
        return graph.run(points.astype(dtype))[-1].astype(float)

    return EncodedNet(graph, np.arange(5), np.asarray, run)


def boxes(domain, random, count=24):
    """Boxes of all sizes, in which many variables are fixed."""
    whole = domain.box.mapped(lambda end: end.repeat(count, 0))
    first, second = domain.sample(whole, random), domain.sample(whole, random)
    second = np.where(random.random(first.shape) < np.linspace(0, 1, count)[:, None], second, first)
    return Box(np.minimum(first, second), np.maximum(first, second))


def floor_at(hull, bound, points):
    """The bound's value at a point of each box."""
    terms = (
        np.interp(x, xs[hull.owners == i], costs[hull.owners == i])
        for xs, costs, point in zip(hull.coordinates, bound.costs, points, strict=True)
        for i, x in enumerate(point)
    )
    return bound.constant + np.fromiter(terms, float).reshape(points.shape).sum(1)


def check_bounds(network, hull, random, is_inside=lambda points: np.ones(len(points), bool)):
    """Return how far the bound lies below the least value that was sampled in each box."""
    bounder, a = choose_bounder(hull.frontier), random.normal(size=(len(hull.homes), 2))
    assert isinstance(bounder, ensembles.EnsembleCrown)
    with np.errstate(all="ignore"):
        bound = bounder.over(hull, FOREVER).under(a)
    least = np.full(len(a), np.inf)
    for step in range(60):
        points = sample_points(hull, random) if step else bound.points
        points = np.where(random.random(points.shape) < step % 3 / 3, hull.homes, points)
        values = np.where(is_inside(points), np.vecdot(a, network.run(points)), np.inf)
        assert np.all(floor_at(hull, bound, points) <= values)
        least = np.minimum(least, values)
    return least - bound.constant - hull.lowest(bound.costs).sum(1)


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(
    ("dtype", "last", "offset"),
    [(np.float32, None, 0), (np.float64, "softplus", 0), (np.float32, "tanh", 1e4)],
)
def test_no_run_lies_below_a_bound(widths, dtype, last, offset, monkeypatch):
    monkeypatch.setattr(zonotopes, "_FOLLOWED", 4)
    monkeypatch.setattr(ensembles, "_IN_CACHE", 2**11)
    network, random = ensemble(len(widths), widths, dtype, last, offset), np.random.default_rng(0)
    gaps = check_bounds(network, Hull(Frontier(MIXED, network), boxes(MIXED, random)), random)
    assert np.isfinite(gaps).all()
    assert offset or gaps[0] < 1e-3  # a box of one point


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([None, "softplus", "sigmoid", "silu"]),
    st.sampled_from([0, 30, 1e3, 1e5, 1e7]),
)
def test_random_ensembles_keep_the_law_in_boxes_and_in_balls(seed, dtype, last, offset):
    random = np.random.default_rng(seed)
    widths = random.integers(1, 24, random.integers(1, 5, 2)).tolist()
    network, origin = ensemble(seed, widths, dtype, last, offset), MIXED.box.centre[0].round()
    metric = Metric(origin, np.array([2.0, 1, 0.3, 0, 0]), np.array([1.0, 0, 0, 0, 0]))
    hull = Hull(Frontier(MIXED, network, origin), boxes(MIXED, random, 8))
    check_bounds(network, hull, random)
    radii = metric(hull.cheapest(metric.of_slots(hull))) + random.uniform(0, 5, 8)
    ball = Ball(hull.frontier, hull.parts, metric.of_slots, radii)
    with np.errstate(all="ignore"):
        check_bounds(network, ball, random, lambda points: metric(points) <= radii)


@pytest.mark.parametrize("widths", WIDTHS[1:])
def test_inner_values_lie_in_their_bounds_in_a_ball_and_those_are_tighter_than_a_box_s(widths):
    network, random = ensemble(0, widths), np.random.default_rng(1)
    metric = Metric(np.array([3.0, 2, 5, 1, 2]), np.array([2.0, 1, 3, 0, 0]), np.zeros(5))
    frontier, parts = Frontier(LISTED, network, metric.origin), boxes(LISTED, random, 12)
    parts.lower[6:], parts.upper[6:] = LISTED.box.lower, LISTED.box.upper
    hull = Hull(frontier, parts)
    radii = metric(hull.cheapest(metric.of_slots(hull))) + random.uniform(0, 6, 12)
    ball, bounder = Ball(frontier, parts, metric.of_slots, radii), choose_bounder(frontier)
    with np.errstate(all="ignore"):
        check_bounds(network, ball, random, lambda points: metric(points) <= radii)
        (near,), (all_,) = (bounder.over(each, FOREVER).members.pieces for each in (ball, hull))
    relus = [n.sources[0] for n in frontier.body.nodes if hasattr(n, "function")]
    places = [(member, depth) for member, own in enumerate(widths) for depth in range(len(own))]
    for row, radius in enumerate(radii):
        points = LISTED.all_points(parts[[row]])
        values = frontier.body.values(frontier.at(points[metric(points) <= radius]))
        for node, (member, depth) in zip(relus, places, strict=True):
            box = near[2][depth].box[member, row, : values[node].shape[1]]
            assert np.all((box.lower <= values[node]) & (values[node] <= box.upper))
    assert near[2][0].box.radius[:, 6:].mean() < 0.8 * all_[2][0].box.radius[:, 6:].mean()


def test_a_network_that_may_overflow_or_has_another_shape_gets_the_general_bound():
    for network in ensemble(0, WIDTHS[1], offset=1e36), ensemble(0, [(4,), (4, 4)]):
        assert not choose_bounder(Frontier(MIXED, network)).is_quick


@pytest.mark.parametrize("seed", range(4))
def test_reasons_and_least_distances_are_those_of_brute_force(seed, monkeypatch):
    monkeypatch.setattr(NearestProblem, "try_nearest", lambda *_: 0.0)
    network, points = ensemble(seed, WIDTHS[2]), LISTED.all_points(LISTED.box)
    ys = network.run(points)[:, 0]
    point, limit = points[np.argsort(ys)[len(ys) // 20]], np.quantile(ys, 0.9 + 1e-5)
    claim, is_broken = specifications.score_between(np.array([1.0, 0]), -np.inf, limit), ys > limit
    features = [[i] for i in range(5)]
    found = find_sufficient(Frontier(LISTED, network), claim, point, features, Clock(60), 0)
    assert not is_broken[(points == point)[:, found.kept].all(1)].any()
    assert found.needed == found.kept
    for feature, witness in found.witnesses.items():
        assert network.run(witness[None])[0, 0] > limit
        assert [i for i in found.kept if witness[i] != point[i]] == [feature]

    metric = Metric(point, np.array([2.0, 1, 3, 0, 0]), np.zeros(5))
    nearest, least = find_nearest(LISTED, network, claim, metric, Clock(60), 0)
    truth = metric(points[is_broken]).min()
    assert 0.999 * truth <= least <= truth == pytest.approx(metric.at(nearest))
