"""No run of a network leaves its bounds: the law, and the networks that once broke it."""

import contextlib
import itertools
import math
import os
from unittest import mock

import jax
import numpy as np
import pytest
import reference
import terms
from forests import as_network, random_trees
from formats.test_onnx_export import rebuilt
from hazards import hazard
from hypothesis import given, note, settings
from stacks import stack

import glassfold as gf
from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.batches.padding import example
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.types import has_fixed_size
from glassfold.flat_graph import builder as building
from glassfold.flat_graph import live_channels
from glassfold.flat_graph.linear_maps import Matrix
from glassfold.flat_graph.operations import AffineOp
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.exporting.exporter import export_network
from glassfold.verification.bounding import alpha_crown, patches
from glassfold.verification.branch_and_bound import SearchTree
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain, Variable
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull
from glassfold.verification.guarantees.bounds.members import find_members
from glassfold.verification.guarantees.bounds.pairwise import choose_bounder
from glassfold.verification.inputs import TypedRegion, batch_of, entries_of, value_of
from glassfold.verification.solver import deciding
from glassfold.verification.solver.prover import Prover

pytestmark = pytest.mark.law
POINTS, TERMS = 32, int(os.environ.get("GLASSFOLD_TERMS", "250"))
QUICK_TERMS, STEPS = int(os.environ.get("GLASSFOLD_TERMS", "120")), 3
TURNS = itertools.cycle([False, True])
WAYS = itertools.cycle(itertools.product([False, True], [math.inf, -1], [False, True]))


def points(net, lower, upper, dtype):
    """A batch from the box, half of it corners."""
    placed, rows = (
        TypedRegion.of(gf.box(lower, upper), net.dom, np.dtype(dtype)),
        np.zeros(POINTS, int),
    )
    low, high = placed.region.inner.lower, placed.region.inner.upper
    shares = np.random.default_rng(0).random((POINTS, low.shape[1]))
    shares[::2] = shares[::2].round()
    entries = np.clip(low * (1 - shares) + high * shares, low, high).astype(dtype)
    return value_of(net.dom, placed.frame_of(rows), entries)


def runs(net, xs, dtype):
    """Each way to run a network that a proof covers, with its outputs."""
    few = [example(xs, row) for row in range(4)]
    yield "a call", [net(x) for x in few]
    yield "batch", (ys := net.batch(xs))
    if has_fixed_size((net.dom, net.cod)) and net.weight_count:  # as a table's network is run
        yield "the flat graph", direct_runner(net)(jax.tree.map(np.asarray, xs))
    with jax.enable_x64(dtype == np.float64):
        yield "vmap", jax.vmap(net)(xs)
        if next(TURNS):  # these two take the weights as constants, so each term is compiled anew
            yield "jit of vmap", jax.jit(jax.vmap(net))(xs)
        else:
            compiled = jax.jit(net)
            yield "jit", [compiled(jax.tree.map(lambda a, r=r: a[r], xs)) for r in range(POINTS)]
    if dtype == np.float32:
        with np.errstate(all="ignore"):
            if isinstance(net.dom, gf.Array):
                yield "float64", [reference.run(net, x.astype(float)) for x in few]
            content = export_network(net, lengths=True)
        if trial.can_run():
            yield "onnxruntime", rebuilt(ys, iter(trial.run(content, xs, as_written=True)), True)


@contextlib.contextmanager
def as_if_large():
    """Bound a small network in the ways that are kept for large ones."""
    with (
        mock.patch.multiple(alpha_crown, _LARGE=0, NARROW=math.inf),
        mock.patch.multiple(building, _SPARSE_SIZE=0, _SPARSE_SHARE=1),
        mock.patch.multiple(live_channels, _FEWEST_QUERIES=0, _FEWEST_WEIGHTS=0, _MOST_LIVE=0.9),
        mock.patch.multiple(patches, _NODE_OVERHEAD=0, _SETUP_QUERIES=0),
    ):
        yield


def other_ranges(net, lower, upper):
    """As a large network is bounded, in forward mode and with sparse matrices; and what branch and
    bound proves by splitting the input, and by splitting inside."""
    with as_if_large():
        found = gf.bounds(net, lower, upper)
    yield [entries_of(net.cod, end) for end in found]
    for narrow in (math.inf, -1):
        with mock.patch.object(deciding, "NARROW", narrow):
            yield gf.verify(net, gf.box(lower, upper), gf.in_range()).proved_range


def check(net, lower, upper, dtype, is_traced=False):
    """The share of the outputs that have a bound."""
    if is_traced:  # the bounds are then computed in the network's dtype, from constant weights
        with jax.enable_x64(dtype == np.float64):
            found = jax.jit(lambda *ends: gf.bounds(net, *ends))(lower, upper)
    else:
        found = gf.bounds(net, lower, upper)
    low, high = (entries_of(net.cod, end) for end in found)
    for least, most in () if is_traced else other_ranges(net, lower, upper):
        low, high = np.maximum(low, least), np.minimum(high, most)
    is_bounded = np.isfinite(low) | np.isfinite(high)
    for name, outputs in runs(net, points(net, lower, upper, dtype), dtype):
        batch = batch_of(net.cod, outputs)
        ys = flat(net.cod, batch)[live_entries(net.cod, batch)].reshape(-1, len(low))
        is_inside = (low <= ys) & (ys <= high)
        assert is_inside[:, is_bounded].all(), f"{name} escaped {low, high}: {ys[~is_inside][:3]}"
    return is_bounded.mean()


@pytest.mark.parametrize(
    ("dtype", "is_plain", "is_traced", "share", "each"),
    [
        *[(np.float32, True, False, 0.18, 12)] * 4,  # apart, so that the cores share them
        (np.float64, True, False, 0.18, 12),
        (np.float32, False, False, 0.09, 12),
        (np.float32, True, True, 0.02, 1),
    ],
    ids=[*["float32"] * 4, "float64", "any input", "bounded inside jit"],
)
def test_no_run_leaves_the_bounds(dtype, is_plain, is_traced, share, each, record_property):
    """On a `share` of the terms, `each` of which have one shape."""
    bounded = []

    @settings(max_examples=math.ceil(share * TERMS / each))
    @given(terms.seeds)
    def law(shape):
        for numbers in range(each):
            note(f"hazard({shape}, {numbers}, np.{dtype.__name__}, {is_plain})")
            bounded.append(check(*hazard(shape, numbers, dtype, is_plain), dtype, is_traced))

    law()
    record_property("terms", len(bounded))
    assert np.mean(bounded) > 0.5  # no bound at all would be sound too


def in_the_worst_order(node, xs):
    """Run a node, but add each sum's terms in turn, from the greatest down."""
    if not isinstance(node, AffineOp) or not isinstance(node.maps.exact, Matrix):
        return node.evaluate(xs)
    weight = node.maps.native.weight
    products = xs[0].reshape(len(xs[0]), -1, 1, weight.shape[1]) * weight
    totals = np.cumsum(-np.sort(-products), -1)[..., -1]
    return totals.reshape(len(totals), -1) + node.native_bias


def inner_runs(graph, entries):
    """Each way to run a flat graph, with the values of all its nodes."""
    yield "a prediction", graph.run(entries)
    yield "float64", graph.values(entries.astype(float))
    values = [entries]
    for node in graph.nodes[1:]:
        values.append(in_the_worst_order(node, [values[source] for source in node.sources]))
    yield "the worst order", values


def toward_extremes(graph, entries, box, live):
    """Move half of the points downhill or uphill, each for one of the outputs."""
    moved, rows = entries[: POINTS // 2], np.arange(POINTS // 2)
    a = np.zeros((len(rows), graph.outputs), entries.dtype)
    a[rows, np.resize(np.flatnonzero(live).repeat(2), len(rows))] = (-1) ** rows
    for length in np.geomspace(2, 0.05, 6):
        way = np.sign(np.nan_to_num(graph.gradient(graph.values(moved), a)))
        moved = np.clip(moved - length * way * box.radius, box.lower, box.upper).astype(a.dtype)
    return np.vstack([moved, entries[POINTS // 2 :]])


@contextlib.contextmanager
def by_bounds_alone(narrow):
    """Make a proof split the input or split inside, refute nothing, and stop after a few steps."""
    turns, step = itertools.count(), SearchTree.step
    with (
        mock.patch.object(deciding, "NARROW", narrow),
        mock.patch.object(SearchTree, "step", lambda *given: next(turns) < STEPS and step(*given)),
        mock.patch.multiple(Prover, search_all=mock.Mock(), _confirm=mock.Mock()),
    ):
        yield


def least_over_a_domain(graph, box):
    """Bound the first output as a table model's is, if the network is an ensemble of ReLUs."""
    domain = Domain(tuple(map(Variable.span, box.lower[0], box.upper[0])))
    frontier = Frontier(domain, EncodedNet.of_entries(graph, domain, graph.evaluate))
    if graph.has_forests or not find_members(frontier):
        return -np.inf
    bounds = choose_bounder(frontier).over(hull := Hull(frontier, box), Clock(math.inf))
    bound = bounds.under(np.eye(1, graph.outputs))
    return (bound.constant + hull.lowest(bound.costs).sum(1))[0]


def check_without_compiling(net, lower, upper, dtype):
    """The share of the outputs that have a bound."""
    placed = TypedRegion.of(region := gf.box(lower, upper), net.dom, np.dtype(dtype))
    verifier, (is_large, narrow, asks_range) = gf.Verifier(net), next(WAYS)
    verifier._graphs.dtype = np.dtype(dtype)  # a term with no weights has none of its own
    with as_if_large() if is_large else contextlib.nullcontext(), np.errstate(all="ignore"):
        graph, _, live = verifier._graphs.at(placed.frame, forever := Clock(math.inf))
        entries = flat(net.dom, points(net, lower, upper, dtype)).astype(dtype)
        entries = toward_extremes(graph, entries, placed.region.inner, live)
        outputs = {"the schedule": graph.predict(entries)[:, live]}
        if dtype == np.float32 and trial.can_run() and isinstance(net.dom, gf.Array):
            (ys,) = trial.run(export_network(net), entries.reshape(-1, *net.dom.shape), True)
            outputs["onnxruntime"] = ys.reshape(POINTS, -1)

        box, effort = placed.region.outer.mapped(np.float64), alpha_crown.Effort(inner_steps=2)
        boxes = alpha_crown.tighten_bounds(graph, box, {}, effort, forever).boxes
        for name, values in inner_runs(graph, entries):
            outputs[name] = values[-1][:, live]
            for i, (ys, own) in enumerate(zip(values, boxes, strict=True)):
                is_inside = (own.lower <= ys) & (ys <= own.upper) | np.isnan(own.magnitude)
                assert is_inside.all(), f"{name} escaped at node {i}"

        low, high = (entries_of(net.cod, end) for end in verifier.bounds(lower, upper))
        if isinstance(net.dom, gf.Array):
            low[0] = max(low[0], least_over_a_domain(graph, box))
        # Where only rounding could decide a forest's cell, one run does.
        covered = [outputs["the schedule"]] if graph.has_forests else [*outputs.values()]
        with by_bounds_alone(narrow):
            if asks_range:
                least, most = verifier.verify(region, gf.in_range()).proved_range
                low, high = np.maximum(low, least), np.minimum(high, most)
            elif np.isfinite(most := float(np.max(covered, (0, 1))[0])):
                just_false = gf.satisfies(np.eye(len(low))[0], np.nextafter(most, -np.inf))
                assert verifier.verify(region, just_false).verdict != "proved"
    is_bounded = np.isfinite(low) | np.isfinite(high)
    for name, ys in outputs.items():
        assert ((low <= ys) & (ys <= high))[:, is_bounded].all(), f"{name} escaped {low, high}"
    return is_bounded.mean()


@pytest.mark.parametrize("family", ["hazards", "stacks"] * 2)
def test_no_run_leaves_any_bound_without_compiling(family, record_property):
    """The same law for every inner value too, on the runs that are quick to make."""
    bounded = []

    @settings(max_examples=math.ceil(QUICK_TERMS / 4 / 5))
    @given(terms.seeds)
    def law(first):
        for seed, dtype in enumerate([*[np.float32] * 4, np.float64], first):
            is_plain = seed % 7 > 0
            given = (seed, 0, dtype, is_plain, True) if family == "hazards" else (seed, dtype)
            note(f"{family}: {given}")
            case = (hazard if family == "hazards" else stack)(*given)
            bounded.append(check_without_compiling(*case, dtype))

    law()
    record_property("terms", len(bounded))
    assert np.mean(bounded) > 0.5


def merged_sums(x):
    z = x - 3000.0
    return gf.relu(z + 0.3) - gf.relu(z)


def rounded_twice(x):
    z = (p := x[:2] * x[2:]) - 2500.0
    return gf.layer(np.eye(2, 3, dtype="f"))(z) - z + p * 1e-13


def small_variance(size):
    norm = gf.batch_norm(epsilon=1e-45).init(gf.Array(size))
    return gf.with_statistics(norm, {terms.spell(()): (np.zeros(size), np.full(size, 1e-42))})


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("layers", "size", "low", "high"),
    [
        (gf.graph(merged_sums), 1, 3000.5, 3001),
        (gf.graph(lambda x: x * 1e-24 * 1e-24 * 1e30), 1, 1e35, 2e35),
        (gf.graph(rounded_twice), 4, 49.95, 50.05),
        (gf.graph(lambda x: x * 1e40), 1, 1e-10, 2e-10),
        (gf.reduce("mean"), 64, 1e37, 2e37),
        (small_variance(2), 2, 1, 2),
    ],
    ids=["sums", "factors", "two roundings", "a huge constant", "a mean", "a flushed variance"],
)
def test_what_a_compiler_or_an_overflow_could_break(layers, size, low, high, is_traced):
    ends = [np.full(size, end, np.float32) for end in (low, high)]
    for _ in range(2):
        check(layers.init(gf.Array(size)), *ends, np.float32, is_traced)


def test_a_forests_cell_is_decided_by_the_call_that_users_make():
    """Here the compiled call gives a little more than the flat graph does."""
    random = np.random.default_rng(0)
    forest = as_network(random_trees(random, 1, 4, 3, cuts=np.arange(1.0, 8)), 1, np.ones(4))
    net = (forest >> gf.dense(200) >> gf.dense(200) >> gf.batch_norm()).init(gf.Array(1))
    net = net.astype(np.float32)
    ys = np.asarray(net(x := np.zeros(1, np.float32)), float)
    graph = gf.Verifier(net)._graph()
    at = (ys - np.maximum(graph.predict(x[None]), graph.evaluate(x[None]))).argmax()
    just_false = gf.satisfies(np.eye(200)[at], np.nextafter(ys[at], -np.inf))
    assert gf.verify(net, gf.box(x, x), just_false, timeout=5).verdict != "proved"
