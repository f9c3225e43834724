"""The flat graph is the term, and bounds on it agree with those that JAX computes."""

import jax
import numpy as np
import pytest
import terms
from hypothesis import given

import glassfold as gf
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.core.recursion import nodes
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.linear_maps import Sparse
from glassfold.verification import bounds
from glassfold.verification.bounding import alpha_crown
from glassfold.verification.clock import Clock
from glassfold.verification.graphs import GraphCache
from glassfold.verification.inputs import TypedRegion, entries_of
from glassfold.verification.traced import bounds as traced

COVERING = pytest.mark.parametrize("seed", terms.covering_seeds(saveable=True))


def check_runs(case):
    net, graphs = case.net, GraphCache(case.net, DOUBLE)
    for x in case.xs:
        placed = TypedRegion.of(gf.box(x, x), net.dom, DOUBLE)
        graph, _, live = graphs.at(placed.frame, Clock(np.inf))
        values = graph.values(point := placed.region.examples)
        terms.assert_close(values[-1][0, live], entries_of(net.cod, net(x)), 1e-9)

        way = case.maker.random.normal(size=point.shape) * ~placed.region.domain.is_whole
        a = case.maker.random.normal(size=values[-1].shape) * live
        ahead, behind = (net(placed.example(0, (point + h * way)[0])) for h in (1e-7, -1e-7))
        slope = a[0, live] @ (entries_of(net.cod, ahead) - entries_of(net.cod, behind)) / 2e-7
        assert np.sum(graph.gradient(values, a) * way) == pytest.approx(slope, 1e-4, 1e-5)


@COVERING
def test_the_graph_runs_as_the_term_does_at_every_node(seed):
    check_runs(terms.case(seed, saveable=True))


@given(terms.cases(saveable=True))
def test_the_graph_runs_as_the_term_does(case):
    check_runs(case)


def both_paths(case, method, radius):
    net = case.net
    ends = [terms.shifted(net.dom, case.x, sign * radius) for sign in (-1, 1)]
    with jax.enable_x64(True):
        by_jax = jax.jit(lambda net: gf.bounds(net, *ends, method=method))(net)
    return gf.bounds(net, *ends, method=method), by_jax


@given(terms.cases(saveable=True))
def test_the_two_paths_give_the_same_intervals(case):
    for ours, theirs in zip(*both_paths(case, "interval", 0.1), strict=True):
        terms.assert_close(*(entries_of(case.net.cod, end) for end in (ours, theirs)), 1e-8)


@terms.few
@given(terms.cases(saveable=True).filter(lambda case: len(list(nodes(case.net))) <= 30))
def test_the_two_paths_give_the_same_back_substitution(case):
    """Before any ascent, where they take different steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(bounds.METHODS, "linear", alpha_crown.Effort())
        patch.setattr(traced, "EFFORT", traced.Budget(steps=0))
        found = both_paths(case, "linear", 0.01)
    (low, high), theirs = ([entries_of(case.net.cod, end) for end in box] for box in found)
    assert np.all(np.abs([low, high] - np.array(theirs)) <= 0.01 * (high - low) + 1e-8)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_numpy_and_jax_have_the_same_activations(name, x64):
    xs = np.random.default_rng(0).normal(size=200) * 4
    xs = np.abs(xs) if name in terms.POSITIVE_ONLY else xs
    for function in (FUNCTIONS[name], FUNCTIONS[name].derivative):
        terms.assert_close(function(xs), function(jax.numpy.asarray(xs)), 1e-12)


def test_a_convolution_stays_one():
    """As a matrix, the second would have 4 × 10⁹ entries."""
    arch = gf.conv(16, (3, 3), "relu") >> gf.conv(16, (3, 3)) >> gf.flatten() >> gf.dense(1)
    net, x = arch.init(gf.Array(68, 68, 1)), np.zeros((68, 68, 1))
    low, high = gf.bounds(net, x, x + 0.01)
    outer = gf.bounds(net, x, x + 0.01, method="interval")
    assert outer[0] < low <= net(x + 0.005) <= high < outer[1]


def test_forward_mode_closes_in_where_back_substitution_cannot_be_afforded(monkeypatch):
    """A tenth of the box leaves far less than a tenth of the slack, which intervals cannot do."""
    monkeypatch.setitem(bounds.METHODS, "linear", alpha_crown.Effort(work=1))
    layer, x = gf.dense(300, "relu"), np.array([0.3, -0.6])
    net = (layer >> layer >> layer >> layer >> gf.dense(1)).init(gf.Array(2))

    def slack(radius):
        grid = x + radius * (np.indices((9, 9)).reshape(2, -1).T / 4 - 1)
        (low, high), ys = gf.bounds(net, x - radius, x + radius), net.batch(grid)
        assert low <= ys.min() and ys.max() <= high
        return np.ptp([low, high]) - np.ptp(ys)

    assert slack(0.01) < slack(0.1) / 30
    with_it = slack(0.01)
    monkeypatch.setattr(alpha_crown, "NARROW", 0)
    assert with_it < slack(0.01) / 10


def test_a_sparse_matrix_is_the_matrix():
    random = np.random.default_rng(0)
    weight = random.normal(size=(300, 400)) * (random.random((300, 400)) < 0.01)
    builder = GraphBuilder(800, DOUBLE)
    graph = builder.graph(builder.dense(builder.inputs.reshape(2, 400), weight, None))
    assert isinstance(graph.nodes[-1].maps.exact, Sparse)
    x, a = random.normal(size=(3, 2, 400)), random.normal(size=(3, 2, 300))
    values = graph.values(x.reshape(3, -1))
    terms.assert_close(values[-1], (x @ weight.T).reshape(3, -1), 1e-12)
    terms.assert_close(graph.gradient(values, a.reshape(3, -1)), (a @ weight).reshape(3, -1), 1e-12)
    x[0, 0, 7] = np.nan
    assert np.array_equal(np.isnan(graph.evaluate(x.reshape(3, -1))).sum(1), [300, 0, 0])


def test_a_verifier_lowers_once_for_each_length_and_compiles_nothing(monkeypatch):
    verifier = gf.Verifier((gf.fold(gf.rnn(3)) >> gf.dense(1)).init(gf.Seq(gf.Array(2))))
    made, graph = [], GraphBuilder.graph
    monkeypatch.setattr(GraphBuilder, "graph", lambda *given: made.append(1) or graph(*given))
    with jax.no_tracing():
        for length in (2, 3, 2, 3):
            x = np.full((length, 2), len(made), float)
            assert verifier.verify(gf.box(x, x + 0.1), gf.in_range(-9, 9)).verdict == "proved"
    assert len(made) == 2


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("glassfold.flat_graph.builder.GRAPH_NODES", 50)
    net, x = gf.fold(gf.rnn(3)).init(gf.Seq(gf.Array(2))), np.zeros((100, 2))
    with pytest.raises(gf.GlassfoldError, match="over 50 operations to bound"):
        gf.bounds(net, x, x)
