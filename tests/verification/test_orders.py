"""The bounds on slopes that prove an order, against slopes at many points."""

import itertools

import jax
import numpy as np
import pytest
import terms
from hypothesis import given
from stacks import stack

import glassfold as gf
from glassfold.core.precision import DOUBLE
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.verification.bounding.alpha_crown import Effort
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain, Variable
from glassfold.verification.graphs import GraphCache
from glassfold.verification.guarantees.bounds.derivative_graphs import (
    ActivationTangentOp,
    DerivativeGraph,
)
from glassfold.verification.guarantees.bounds.derivatives import least_slope
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.lower_bounds import relax_over
from glassfold.verification.guarantees.bounds.members import find_members
from glassfold.verification.guarantees.ensemble_orders import EnsembleOrderProblem, pull_scores
from glassfold.verification.inputs import TypedRegion

FOREVER = Clock(np.inf)


def frontier_of(graph, variables):
    network = EncodedNet(graph, np.arange(graph.inputs), np.asarray, graph.evaluate)
    return Frontier(Domain(tuple(variables)), network)


@pytest.mark.parametrize("name", [name for name, f in FUNCTIONS.items() if not f.is_step])
def test_an_activations_tangent_lies_between_its_planes(name):
    random, node = np.random.default_rng(0), ActivationTangentOp((0, 1), 300, FUNCTIONS[name])
    ends = random.normal(0, 2, (2, 1, 300)) + random.normal(size=(2, 2, 1, 300)) * np.geomspace(
        1e-3, 3, 300
    )
    if name in terms.POSITIVE_ONLY:
        ends[:, 0] = abs(ends[:, 0])
    x, t = boxes = [*map(Box, *np.sort(ends, 0))]
    xs, ts = x.between(np.linspace(1e-9, 1 - 1e-9, 401)[:, None]), [[t.lower], [t.upper]]
    ys, rounding = node.evaluate([xs, ts := np.array(ts)[:, 0]]), Rounding(DOUBLE, DOUBLE)
    box, relaxation = node.interval(boxes, rounding), node.relaxation(boxes, rounding)
    assert np.all((box.lower <= ys) & (ys <= box.upper))
    for alpha in relaxation.start, *relaxation.others():
        (below, above, _), offset, size = relaxation.planes(alpha)
        assert np.all(below[0] * xs + below[1] * ts + offset.lower <= ys + 1e-13 * size)
        assert np.all(above[0] * xs + above[1] * ts + offset.upper >= ys - 1e-13 * size)


def bounds_and_least(net, lower, upper, random):
    """The bounds by chords and by the derivative's graph, and the least slope that is seen."""
    placed = TypedRegion.of(gf.box(lower, upper), net.dom, DOUBLE)
    graph, box = GraphCache(net, DOUBLE).at(placed.frame, FOREVER).graph, placed.region.boxes
    box = Box(box.lower, np.where(graph.is_token, box.lower, box.upper))
    frontier = frontier_of(graph, map(Variable.span, box.lower[0], box.upper[0]))
    body, hull = frontier.body, Hull(frontier, box, is_exact=True)
    way, a = random.normal(size=(1, body.inputs)), random.normal(size=body.outputs)
    shares = random.uniform(-0.5, 1.5, (500, graph.inputs)).clip(1e-9, 1 - 1e-9)
    values = body.values(frontier.at(box.between(shares)))
    slopes = body.gradient(values, np.tile(a, (len(shares), 1))) @ way[0]
    # Leaning the other way keeps the chords from proving enough, which would end the work.
    way, slopes = (-way, -slopes) if slopes.min() > 0 else (way, slopes)
    with np.errstate(all="ignore"):
        (loose,) = least_slope(relax_over(hull, Effort(), FOREVER), Box(way, way), a)
        (tight,) = DerivativeGraph(body).least_slope(hull, Box(way, way), a, FOREVER)
    return loose, tight, slopes.min()


@given(terms.seeds)
def test_no_slope_is_below_its_bound(first):
    for seed in range(first, first + 3):
        *bounds, least = bounds_and_least(*stack(seed, np.float64), np.random.default_rng(seed))
        assert max(bounds) <= least + 1e-9 * (1 + abs(least)), seed


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "silu"])
def test_lines_on_the_slopes_close_most_of_the_gap_that_chords_leave(name):
    layer, random = gf.dense(32, name), np.random.default_rng(0)
    net = (layer >> layer >> layer >> gf.dense(1)).init(gf.Array(3), dtype="float64")
    net = jax.tree.map(lambda w: np.asarray(w) + random.normal(0, 0.1, w.shape), net)
    loose, tight, least = bounds_and_least(net, np.full(3, 0.3), np.full(3, 0.35), random)
    assert 0 <= least - tight < (least - loose) / 3


def ensemble(random, last, outputs):
    """Two members of unequal widths, on a bent embedding of three inputs."""

    def member(width):
        sizes = [9, width, width + 1, outputs]
        weights = [random.normal(size=(k, n + 1)) for n, k in itertools.pairwise(sizes)]
        *inner, top = (each * (random.random(each.shape) < 0.7) for each in weights)
        return gf.layer(inner[0], "relu") >> gf.layer(inner[1], "relu") >> gf.layer(top)

    def mean(x):
        bent = gf.concat(x, gf.relu(x - 1.5), gf.activation("abs")(x - 3.0))
        return last((first(bent) + second(bent)) / 2)

    first, second = member(5), member(3)
    return gf.graph(mean).init(gf.Array(3), dtype="float64")


@pytest.mark.parametrize("seed", range(12))
def test_no_step_of_an_ensemble_falls_by_more_than_its_bound(seed):
    random, is_whole, is_bent = np.random.default_rng(seed), seed % 2 == 0, seed % 3 == 0
    net = ensemble(random, gf.activation("softplus") if is_bent else lambda y: y, 2 - is_bent)
    graph, scores = gf.Verifier(net)._graph(), random.normal(size=2 - is_bent)
    variables = Variable.span(0, 5, is_whole), Variable.span(0, 5), Variable.among([0, 1, 4])
    frontier = frontier_of(graph, variables).with_copy(0)
    domain, members = frontier.domain, find_members(frontier)
    with np.errstate(over="ignore"):
        on_tail = pull_scores(members.tail, scores)
    problem = EnsembleOrderProblem(frontier, 0, scores, domain.box, members, on_tail)

    starts = domain.sample(domain.box[[0] * 200], random)
    widths = 10 ** random.uniform(-2, 1, starts.shape) + [is_whole, 0, 0, 0]
    parts = domain.narrow(Box(starts, np.minimum(starts + widths, 5))[:, [0, 1, 2, 0]])
    parts = parts[parts.lower[:, 0] < parts.upper[:, 0]]
    least = problem.bound(parts, None, None, FOREVER).least
    seen = np.zeros(len(least))
    for _ in range(100):
        one, other = problem.pairs(domain.sample(parts, random))
        rises = (graph.evaluate(other[:, :3]) - graph.evaluate(one[:, :3])) @ scores
        seen = np.minimum(seen, rises / np.maximum(other[:, 0] - one[:, 0], 1e-6))
    assert np.all(least <= seen + 1e-7)
    assert is_bent or np.mean(seen - least < 0.02 * abs(seen).max()) > 0.3


def test_a_count_keeps_an_order_that_its_fractions_break():
    """The output dips between 0 and 1, at a place that moves with the other input."""
    hidden = gf.layer([[1.0, 0, 0], [1, 0.1, -0.3], [1, 0.1, -0.5]], "relu")
    net = hidden >> gf.layer([[1.0, -3, 3, 0]])
    assert gf.verify(net, gf.box([0, 0], [3, 1]), gf.increasing(0)).verdict == "refuted"
    assert gf.verify(net, gf.box([0, 0], [3, 1], whole=[0]), gf.increasing(0)).verdict == "proved"
