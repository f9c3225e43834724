"""`gf.bounds`: its laws over random terms, and the cases that other tools get wrong."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import terms
from hypothesis import given
from terms import numbers

import glassfold as gf
from glassfold.attribution.problem import has_steps
from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.precision import DOUBLE, SINGLE
from glassfold.core.primitives.families import Move, Primitive
from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.semantics import lowering
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.operations import ActivationOp
from glassfold.flat_graph.relaxations import curves, planes
from glassfold.formats.term_json import NODES
from glassfold.verification.clock import Clock
from glassfold.verification.graphs import GraphCache
from glassfold.verification.inputs import TypedRegion, batch_of, entries_of, value_of
from glassfold.verification.solver import pgd
from glassfold.verification.traced import ibp, relaxations

RADII = (0, 1e-6, 1e-3, 0.1, 1, 100)


def reached(net, lower, upper, dtype):
    """The least and greatest outputs over samples, corners, and a search on each entry."""
    placed, random = TypedRegion.of(gf.box(lower, upper), net.dom, dtype), np.random.default_rng(0)
    rows, clock = np.zeros(64, int), Clock(np.inf)
    box, (graph, _, live) = (
        placed.region.inner[rows],
        GraphCache(net, dtype).at(placed.frame, clock),
    )
    shares = random.random(box.lower.shape)
    shares[::2] = shares[::2].round()
    units = np.eye(len(live))[np.resize(np.flatnonzero(live).repeat(2), 64)]
    aims = (units * np.resize([1, -1], (64, 1)))[:, None], np.zeros((64, 1))
    worst = pgd.attack(graph, box, aims, placed.region.domain, 40, random, clock)[1]
    found = []
    for entries in (placed.region.nearest_inputs(box.between(shares), rows), worst):
        ys = batch_of(net.cod, net.batch(value_of(net.dom, placed.frame_of(rows), entries)))
        found.append(flat(net.cod, ys)[live_entries(net.cod, ys)].reshape(64, -1))
    return np.fmin.reduce(np.vstack(found)), np.fmax.reduce(np.vstack(found))


def check_laws(case, dtype):
    net, widths = case.net.astype(dtype), []
    for radius in RADII:
        lower, upper = (terms.shifted(net.dom, case.x, sign * radius) for sign in (-1, 1))
        least, most = reached(net, lower, upper, dtype)
        low, high = (entries_of(net.cod, y) for y in gf.bounds(net, lower, upper))
        outer = [entries_of(net.cod, y) for y in gf.bounds(net, lower, upper, method="interval")]
        assert not np.any((low > least) | (most > high)), f"escaped at radius {radius}"
        assert np.all((outer[0] <= low) & (high <= outer[1]))
        widths.append(np.max((high - low) / (1 + np.abs(least)), initial=0))
    assert widths[0] < (1e-9 if dtype == DOUBLE else 1e-2)
    assert widths[1] - widths[0] <= 0.01 * widths[2] + 1e-9
    if "forest" not in terms.kinds(net) and not has_steps(net):  # a jump does not shrink with a box
        assert widths[2] <= 0.1 * widths[3] + widths[1]


@pytest.mark.parametrize("seed", terms.covering_seeds(saveable=True))
def test_nothing_escapes_on_terms_that_cover_every_node(seed):
    check_laws(terms.case(seed, saveable=True), SINGLE)


@given(terms.cases(saveable=True))
def test_nothing_escapes_and_the_bounds_shrink_with_the_box(case):
    check_laws(case, DOUBLE)


def test_a_broken_relaxation_is_caught(monkeypatch):
    def without_the_chord(*arguments):
        found = honest(*arguments)
        flat_ = lambda alpha: (p := found.planes(alpha))._replace(offset=Box(*[p.offset.lower] * 2))  # noqa: E731
        return dataclasses.replace(found, planes=flat_)

    honest = ActivationOp.relaxation
    monkeypatch.setattr(ActivationOp, "relaxation", without_the_chord)
    net = (gf.dense(7, "relu") >> gf.dense(3)).init(gf.Array(2))
    with pytest.raises(AssertionError, match="escaped"):
        check_laws(terms.Case(net, [np.zeros(2)], None), DOUBLE)


def test_every_primitive_and_activation_has_its_rules():
    def leaves(kind):
        return [leaf for sub in kind.__subclasses__() for leaf in leaves(sub)] or [kind]

    # A product of matrices is bounded as the term that defines it.
    for primitive in set(leaves(Primitive)) & set(NODES.values()) - {MatMul}:
        assert issubclass(primitive, tuple(ibp.RULES))
        assert issubclass(primitive, (Move, *relaxations.RULES))
        assert primitive.kind in lowering.RULES
    assert FUNCTIONS.keys() == ACTIVATIONS.keys()


@pytest.mark.parametrize("compiled", [jax.jit, lambda function: function], ids=["JAX", "NumPy"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_lies_between_its_lines_as_float32_computes_it(name, compiled, x64):
    random = np.random.default_rng(0)
    centre = random.normal(size=400) * 10.0 ** random.uniform(-3, 1.5, 400)
    radius = 10.0 ** random.uniform(-7, 1.5, 400) * (np.arange(400) > 20)
    ends = np.float32([centre - radius, centre + radius])
    ends = np.sort(np.abs(ends), 0) if name in terms.POSITIVE_ONLY else ends
    xs = np.clip(np.linspace(*ends, 500, dtype=np.float32), *ends)
    alphas = [*random.random((2, 400)).round(1)]

    @compiled
    @np.errstate(all="ignore")
    def around(box):
        rounding = Rounding(SINGLE, DOUBLE)
        found = planes.relax_activation(FUNCTIONS[name], box, rounding).planes(alphas)
        offset = found.offset.widened(1e-14 * found.size)  # less than any inequality allows
        below, above = (s[0][None] * xs for s in (found.slopes.below, found.slopes.above))
        return (
            curves.image(FUNCTIONS[name], box, rounding),
            below + offset.lower[None],
            above + offset.upper[None],
        )

    image, below, above = jax.device_get(around(Box(*ends.astype(float))))
    known = np.isfinite(image.lower)
    assert known.mean() > 0.95
    for points in (xs, xs.astype(float)):
        ys = np.asarray(jax.jit(ACTIVATIONS[name])(points))
        assert np.all(((image.lower <= ys) & (ys <= image.upper))[:, known])
        assert np.all(((below <= ys) & (ys <= above))[:, known])


def test_on_an_affine_term_the_bounds_are_exact(x64):
    cell = gf.rnn(3, None)
    arch = gf.conv(2, 2, padding="same") >> gf.map(gf.batch_norm()) >> gf.fold(cell) >> gf.dense(2)
    net = terms.Maker(0).shaken(arch.init(gf.Seq(gf.Array(2)), dtype="float64"))
    x, radius = np.random.default_rng(0).random((2, 5, 2))
    reach = np.sum(np.abs(jax.jacobian(net)(x)) * radius[None], (1, 2))
    terms.assert_close(
        gf.bounds(net, x - radius, x + radius), (net(x) - reach, net(x) + reach), 1e-9
    )


def test_a_token_ranges_over_a_set():
    net = (gf.embedding(3) >> gf.dense(4) >> gf.dense(1)).init(gf.Token(6))
    ys = net.batch(np.arange(1, 5))
    terms.assert_close(gf.bounds(net, 1, 4), (ys.min(), ys.max()), 1e-5)


@pytest.mark.parametrize("method", ["interval", "linear"])
def test_the_gradient_in_the_weights_agrees_with_finite_differences(method, x64):
    arch = gf.fold(gf.rnn(2, "relu")) >> gf.graph(lambda x: x * gf.tanh(x)) >> gf.reduce("sum")
    net = terms.Maker(1).shaken(arch.init(gf.Seq(gf.Array(2)), dtype="float64"))
    x, random = np.random.default_rng(0).normal(size=(3, 2)), np.random.default_rng(1)

    @jax.jit
    @jax.value_and_grad
    def width(net):
        low, high = gf.bounds(net, x - 0.3, x + 0.3, method=method)
        return high - low

    way = jax.tree.map(lambda w: random.normal(size=w.shape), net)
    ahead, behind = (
        width(jax.tree.map(lambda w, d, h=h: w + h * d, net, way))[0] for h in (1e-7, -1e-7)
    )
    slope = numbers(width(net)[1]) @ numbers(way)
    assert abs(slope) > 1e-3
    assert slope == pytest.approx(float(ahead - behind) / 2e-7, rel=1e-5)


@pytest.fixture(scope="module")
def wide():
    return (gf.dense(64, "relu") >> gf.dense(64, "relu") >> gf.dense(3)).init(gf.Array(300), seed=1)


@pytest.mark.parametrize(
    "radius", [0.0, 1e-4, np.resize([0, 1e-4], 300)], ids=["point", "tiny", "some"]
)
def test_float32_stays_inside_in_any_order_of_summation(wide, radius):
    random = np.random.default_rng(0)
    x = random.normal(size=300).astype(np.float32)
    lower, upper = np.float32(x - radius), np.float32(x + radius)
    low, high = gf.bounds(wide, lower, upper)
    assert np.all((low < high) & (high - low < 0.02))
    for corner in np.where(random.random((20, 300)) < 0.5, lower, upper):
        y = corner
        for i, layer in enumerate(wide):
            summands = np.asarray(layer.transition) * np.append(y, np.float32(1))
            y = random.permuted(summands, axis=1).cumsum(1, np.float32)[:, -1]
            y = np.maximum(y, 0) if i < 2 else y
        for result in (y, wide(corner)):
            assert np.all((low <= result) & (result <= high))


def test_cancellation_is_covered():
    net = gf.layer(np.float32([[1, 1, -1, 0]]))
    x = np.float32([1e8, 1, 1e8])  # 1 in real arithmetic, and 0 from left to right
    low, high = gf.bounds(net, x, x)
    assert low[0] <= 0 and high[0] >= 1


def test_a_box_rounds_outward():
    boxes = TypedRegion.of(gf.box([0.1, 1e-42], [0.3, 1e-42]), gf.Array(2), SINGLE).region
    outer, inner = (np.float64(jax.tree.leaves(box))[:, 0] for box in (boxes.outer, boxes.inner))
    assert outer[0, 0] < 0.1 < inner[0, 0] and inner[1, 0] < 0.3 < outer[1, 0]
    assert outer[0, 1] == 0 and outer[1, 1] >= np.finfo(np.float32).tiny


@pytest.mark.parametrize("weight", [np.nan, 1e30])
def test_nan_and_overflow_give_no_bound_and_no_proof(wide, weight):
    broken, x = jax.tree.map(lambda w: w * weight, wide), np.ones(300)
    low, high = gf.bounds(broken, x - 1e-4, x + 1e-4)
    assert np.all(low == -np.inf) and np.all(high == np.inf)
    assert gf.verify(broken, gf.box(x, x + 1e-4), gf.in_range()).verdict == "unknown"


@pytest.mark.parametrize("name", ["log", "sqrt", "reciprocal"])
def test_a_pole_is_not_hidden_by_what_follows(name):
    net = (gf.activation(name) >> gf.relu >> gf.reduce("max") >> gf.tanh).init(gf.Array(2))
    assert numbers(gf.bounds(net, [-1.0, 1], [1.0, 2], method="interval")).tolist() == [
        -np.inf,
        np.inf,
    ]


def test_inside_a_float32_trace_the_bounds_hold_too(wide):
    x = np.random.default_rng(0).normal(size=300).astype(np.float32)
    low, high = jax.jit(lambda net: gf.bounds(net, x - 0.01, x + 0.01))(wide)
    least, most = reached(wide, x - 0.01, x + 0.01, SINGLE)
    assert np.all((low <= least) & (most <= high) & (high - low < 3 * (most - least)))


def test_the_delhi_lstm_is_bounded_more_closely_than_by_auto_lirpa(shared):
    net = gf.from_onnx(shared / "cases" / "delhi_lstm.onnx")
    case = json.loads((shared / "cases" / "delhi_lstm.json").read_text())
    x, radius = np.array(case["input"]), np.array(case["radius"])
    ends = x - radius, x + radius
    terms.assert_close(gf.bounds(net, *ends, method="interval"), (26.92, 39.33), 2e-4)
    terms.assert_close(reached(net, *ends, SINGLE), (31.40, 33.09), 3e-4)
    low, high = numbers(gf.bounds(net, *ends))
    assert low < 31.4 and high > 33.09 and high - low < 4.75


@pytest.mark.parametrize(
    ("net", "lower", "upper", "message"),
    [
        (gf.activation(jnp.sinh).init(gf.Array(1)), [0], [1], "Python code"),
        (gf.relu.init(gf.Array(1)), [2], [1], "empty"),
        (gf.relu.init(gf.Array(1)), [0], [np.inf], "finite"),
        (gf.map(gf.relu).init(gf.Seq(gf.Array())), [0.0], [1.0, 1], "same lengths"),
    ],
)
def test_what_cannot_be_bounded_is_refused(net, lower, upper, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.bounds(net, lower, upper)
