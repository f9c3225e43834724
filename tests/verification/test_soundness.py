"""No run of a network leaves its bounds: the law, and the networks that once broke it."""

import itertools
import math
import os
from unittest import mock

import jax
import numpy as np
import pytest
import reference
import terms
from formats.test_onnx_export import rebuilt
from hazards import hazard
from hypothesis import given, note, settings

import glassfold as gf
from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.batches.padding import example
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.types import has_fixed_size
from glassfold.flat_graph import builder as building
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.exporting.exporter import export_network
from glassfold.verification.bounding import alpha_crown
from glassfold.verification.inputs import TypedRegion, batch_of, entries_of, value_of
from glassfold.verification.solver import deciding

pytestmark = pytest.mark.law
POINTS, TERMS = 32, int(os.environ.get("GLASSFOLD_TERMS", "250"))
TURNS = itertools.cycle([False, True])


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


def other_ranges(net, lower, upper):
    """As a large network is bounded, in forward mode and with sparse matrices; and what branch and
    bound proves by splitting the input, and by splitting inside."""
    with (
        mock.patch.multiple(alpha_crown, _LARGE=0, NARROW=math.inf),
        mock.patch.multiple(building, _SPARSE_SIZE=0, _SPARSE_SHARE=1),
    ):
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
