"""The relaxations of a softmax and of a product of matrices, against dense sampling."""

import numpy as np
import pytest

import glassfold as gf
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.matrix_products import MatrixProductOp, fuse_matrix_products
from glassfold.flat_graph.operations import ProductOp, SoftmaxOp
from glassfold.verification.bounding.alpha_crown import (
    Effort,
    optimise_dual,
    output_box,
    tighten_bounds,
)
from glassfold.verification.clock import Clock
from glassfold.verification.graphs import GraphCache
from glassfold.verification.inputs import TypedRegion
from glassfold.verification.region import Region
from glassfold.verification.solver import deciding
from glassfold.verification.specifications import Specification

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the solver turns them off
INPUTS, HEADS, TOKENS, WIDTH = 6, 2, 4, 3
NO_LIMIT = Clock(np.inf)


def times(builder, left, right):
    return builder.sum(builder.multiply(left[..., None], right[..., None, :, :]), -2)


def attention(seed, dtype, is_log=False, is_causal=False):
    random, builder = np.random.default_rng(seed), GraphBuilder(INPUTS, dtype)
    weight = random.normal(size=(3 * HEADS * TOKENS * WIDTH, INPUTS)).astype(dtype) / 2
    queries, keys, values = builder.dense(builder.inputs, weight, None).reshape(
        3, HEADS, TOKENS, WIDTH
    )
    scores = times(builder, queries, keys.mT)
    if is_causal:
        scores = builder.scale(scores, 1.0, -1e9 * (1 - np.tri(TOKENS)))
    return builder.graph(times(builder, builder.softmax(scores, -1, is_log), values))


def box_and_points(seed, radius, dtype, count=4000):
    random = np.random.default_rng(seed)
    centre = random.normal(size=(1, INPUTS))
    box = Box(centre - radius, centre + radius).mapped(lambda end: end.astype(dtype).astype(float))
    shares = random.random((count, INPUTS))
    shares[::2] = shares[::2].round()
    return box, np.clip(box.between(shares), box.lower, box.upper).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("radius", [0, 1e-6, 0.02, 0.3, 4])
@pytest.mark.parametrize("kind", [{}, {"is_log": True}, {"is_causal": True}], ids=str)
def test_no_run_leaves_a_box_or_crosses_a_plane(kind, radius, dtype):
    for seed in range(3):
        graph, random = attention(seed, dtype, **kind), np.random.default_rng(seed)
        fused, (box, points) = fuse_matrix_products(graph), box_and_points(seed, radius, dtype)
        relaxed = tighten_bounds(fused, box, {}, Effort(inner_steps=seed), NO_LIMIT)
        values = fused.values(points)
        every_run = [
            *zip(values, relaxed.boxes, strict=True),
            (graph.predict(points), relaxed.boxes[-1]),
        ]
        assert all(((y.lower <= run) & (run <= y.upper)).all() for run, y in every_run)
        for i, node in enumerate(fused.nodes):
            if isinstance(node, SoftmaxOp | MatrixProductOp):
                a = random.normal(size=(40, 1, node.size)) + random.normal(size=(40, 1, 1))
                a[20:] *= random.random(a[20:].shape) < 2 / node.size
                envelope = relaxed.envelope(i)
                drawn = random.uniform(-0.5, 1.5, envelope.first_alphas(a).shape).clip(0, 1)
                for alphas in (None, drawn):
                    least, pulled = envelope.pull(a, alphas)
                    for on_x, source in zip(pulled, node.sources, strict=True):
                        least = least + on_x[:, 0] @ values[source].T
                    assert (least <= a[:, 0] @ values[i].T).all()


@pytest.mark.parametrize("is_log", [False, True])
def test_going_forward_gives_the_value_and_the_gradient_of_the_bound(is_log):
    graph = fuse_matrix_products(attention(0, np.float64, is_log))
    (box, points), random = box_and_points(0, 0.1, np.float64, 5), np.random.default_rng(0)
    relaxed, values = tighten_bounds(graph, box, {}, Effort(), NO_LIMIT), graph.values(points)
    for i, node in enumerate(graph.nodes):
        if isinstance(node, SoftmaxOp | MatrixProductOp):
            envelope, a = relaxed.envelope(i), random.normal(size=(5, 1, node.size))
            xs, alphas = [values[s][:, None] for s in node.sources], envelope.first_alphas(a)

            def bound(alphas, envelope=envelope, a=a, xs=xs):
                constant, pulled = envelope.pull(a, alphas)
                return constant + sum(map(np.vecdot, pulled, xs))

            y, gradient = envelope.push(xs, a, alphas)
            np.testing.assert_allclose(np.vecdot(a, y), bound(alphas), atol=1e-7)
            if alphas.size:  # a step the way that the gradient points mostly raises the bound
                assert (bound(alphas + 1e-4 * np.sign(gradient)) - bound(alphas)).sum() > 0


def test_probabilities_add_up_to_one_and_ignore_a_common_shift():
    builder = GraphBuilder(4, np.float32)
    logits = builder.dense(builder.inputs, np.c_[0.05 * np.eye(3), np.full(3, 10.0)], None)
    graph = builder.graph(builder.softmax(logits, 0))
    box = Box(-np.ones((1, 4)), np.ones((1, 4)))
    y = output_box(graph, box, {}, Effort(), NO_LIMIT)
    least, most = 1 / (1 + 2 * np.exp([0.1, -0.1]))
    assert np.all((least - 0.002 < y.lower) & (y.lower <= least))
    assert np.all((most <= y.upper) & (y.upper < most + 0.002))
    relaxed = tighten_bounds(graph, box, {}, Effort(), NO_LIMIT)
    total = relaxed.crown(relaxed.query(len(graph.nodes) - 1, np.ones((1, 1, 3)))).least
    assert 0.999 < total.item() <= 1


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_attention_of_a_term_is_fused_and_computes_the_same(is_causal):
    net = gf.self_attention(2, causal=is_causal).init(gf.Seq(gf.Array(4)))
    x = np.random.default_rng(0).normal(size=(3, 4))
    placed = TypedRegion.of(gf.box(x, x), net.dom, np.dtype(float))
    graph = GraphCache(net, np.dtype(float)).at(placed.frame, NO_LIMIT).graph
    fused, points = fuse_matrix_products(graph), placed.region.examples
    assert not any(isinstance(node, ProductOp) for node in fused.nodes)
    a = np.arange(graph.outputs, dtype=float)[None]
    np.testing.assert_allclose(fused.evaluate(points), graph.evaluate(points))
    np.testing.assert_allclose(*(g.gradient(g.values(points), a) for g in (fused, graph)))


def test_sums_of_products_that_make_no_matrix_are_left_alone():
    builder = GraphBuilder(12, np.float32)
    left, right = builder.inputs.reshape(2, 3, 2)
    pairs = builder.multiply(left[[0, 0, 1, 1, 2, 2]], right[[0, 1, 0, 2, 0, 1]])
    graph = builder.graph(builder.sum(pairs, 1))
    assert fuse_matrix_products(graph) is graph


def test_splitting_inner_values_narrows_the_range_of_attention(monkeypatch):
    monkeypatch.setattr(deciding, "NARROW", -1)
    graph = attention(1, np.float32)
    box, points = box_and_points(1, 0.15, np.float32)
    least, a = graph.evaluate(points)[:, 0].min(), np.eye(1, graph.outputs)[None]
    relaxed = tighten_bounds(fuse_matrix_products(graph), box, {}, Effort(inner_steps=5), NO_LIMIT)
    unsplit = optimise_dual(relaxed, relaxed.query(len(relaxed.boxes) - 1, a), 40).least.item()
    claim = Specification(a, np.array([[-(0.8 * unsplit + 0.2 * least)]]), np.zeros(1))
    region = Region.of_entries(box, box, graph.dtype)
    assert deciding.decide(graph, region, claim, graph.evaluate, Clock(60), 0).verdict == "proved"
