"""A row gets the same bits alone and in any batch, and those lie within the graph's bounds."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from forests import CUTS, random_trees, run_trees
from hypothesis import given, settings
from samples import notes
from terms import seeds
from threadpoolctl import threadpool_info, threadpool_limits

import glassfold as gf
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.flat_graph import products
from glassfold.flat_graph.binning import Binning
from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.operation import ForestOp, ForestSum
from glassfold.flat_graph.forests.trees import Trees
from glassfold.flat_graph.products import TiledProduct
from glassfold.flat_graph.rounding_errors import carried_error
from glassfold.flat_graph.tabulating import FindPieces
from glassfold.formats.onnx.importing.masks import apply_gate

RELEASED = Path(__file__).parents[1] / "released"
TABLES = sorted(RELEASED.glob("format-3/**/table*.gf"))
DTYPES = np.dtype("float32"), np.dtype("float64")
ROWS = 700
more = settings(max_examples=4 * settings().max_examples)


def embed(builder, x, starts, widths, weights):
    """Numbers' piecewise-linear embeddings, as a table's network has them."""
    shifted = builder.scale(x[:, None], 1.0, -starts)
    ramps = builder.activate(builder.scale(shifted, 1 / widths, 0.0), "ramp").reshape(1, 1, -1)
    kernel, bias = weights[..., 1:].reshape(-1, 1, starts.shape[1]), weights[..., 0].ravel()
    return builder.convolve(ramps, kernel, bias, (1,), ((0, 0),), len(x)).reshape(len(x), -1)


def random_table(random):
    """Return a graph with the parts that table networks have, and rows that are often at knots."""
    dtype, (numbers, tokens, members) = DTYPES[random.random() < 0.3], random.integers(1, 5, 3)
    builder, counts = GraphBuilder(numbers + tokens, dtype), random.integers(1, 9, tokens)
    x, ids = np.split(builder.inputs, [numbers])

    def draw(*shape):
        return random.normal(size=shape).astype(dtype)

    sizes = 10.0 ** random.integers(-3, 4, (2, numbers, 1))
    knots = (sizes[0] + sizes[1] * np.sort(draw(numbers, random.integers(3, 40)))).astype(dtype)
    starts, widths = knots[:, :-1].astype(float), np.maximum(np.diff(knots.astype(float)), 1e-9)
    widths *= random.choice([1, 1, 1, 0.5, 2])  # with gaps between the ramps, or overlaps
    units = members * random.integers(1, 9)
    weights = draw(numbers, units, knots.shape[1]) * (random.random(knots.shape[1]) < 0.9)
    tables = [draw(count, units) for count in counts]
    looked_up = map(builder.look_up, ids[:, None], tables, counts)
    embeddings = np.vstack([embed(builder, x, starts, widths, weights), *looked_up])
    hot = [builder.look_up(i, None, count) for i, count in zip(ids, counts, strict=True)]
    hidden, outputs = random.choice([1, 3, 32, 37, 128], 2), random.integers(1, 4)
    bend = random.choice(["relu", "relu", "silu", "tanh", "abs"])

    def member(y):
        for width in hidden:
            y = builder.activate(builder.dense(y, draw(width, len(y)) / 3, draw(width)), bend)
        return builder.dense(y, draw(outputs, len(y)), None)

    parts = [member(share.ravel()) for share in np.split(embeddings, members, 1)]
    pairs = builder.multiply(*embeddings[random.integers(len(embeddings), size=(2, 5))])
    extras = [
        member(np.hstack([builder.scale(x, 1 / sizes.sum(0).ravel(), draw(numbers)), *hot])),
        builder.sum(pairs, 0, True)[[0] * outputs],
        builder.greatest(embeddings, 0)[[-1] * outputs],
        builder.constant(draw(outputs)),
    ]
    trees = random_trees(random, numbers + tokens, outputs, 9, random.choice([3, 8]))
    forest = ForestSum(*Trees.of(trees), draw(outputs).astype(float), dtype)
    extras.append(builder.add_trees(builder.inputs, forest))
    parts += [extra for extra in extras if random.random() < 0.5]
    y = functools.reduce(lambda *both: builder.add(both), parts)
    y = builder.softmax(y, 0, True) if random.random() < 0.2 else y

    near = np.hstack([knots, np.nextafter(knots, np.inf), np.nextafter(knots, -np.inf)])
    values = np.hstack([near, sizes[0] + 2 * sizes[1] * draw(*near.shape)])
    columns = [*(random.choice(own, ROWS) for own in values)]
    columns += [random.integers(count, size=ROWS) for count in counts]
    return builder.graph(y), np.column_stack(columns).astype(dtype)


def assert_same_in_any_batch(graph, rows, random):
    whole = graph.predict(rows)
    sizes = [1, 1, 1, 2, 3, *random.integers(4, 30, 2), *random.integers(30, len(rows), 3)]
    batches = [random.integers(len(rows), size=size) for size in sizes]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda at: graph.predict(np.asfortranarray(rows[at])), batches)
        for at, ys in zip(batches, found, strict=True):
            assert ys.tobytes() == whole[at].tobytes()
    assert (
        graph.predict(np.tile(rows, (5, 1))[1:]).tobytes() == np.tile(whole, (5, 1))[1:].tobytes()
    )
    assert graph.predict(rows[:0]).shape == (0, graph.outputs) and np.isfinite(whole).all()


@more
@given(seeds)
def test_a_row_gets_the_same_bits_in_any_batch(seed):
    random = np.random.default_rng(seed)
    assert_same_in_any_batch(*random_table(random), random)


@more
@given(seeds)
def test_a_prediction_is_within_both_allowances_for_rounding(seed):
    graph, rows = random_table(np.random.default_rng(seed))
    ys, point = graph.predict(rows)[:100], rows[:100].astype(float)
    boxes, errors, exact = [Box(point, point)], [0 * point], graph.values(point)
    with np.errstate(all="ignore"):
        for node in graph.nodes[1:]:
            xs, carried = ([each[s] for s in node.sources] for each in (boxes, errors))
            boxes.append(node.interval(xs, graph.rounding))
            errors.append(carried_error(node, xs, carried, graph.rounding))
    assert np.all((boxes[-1].lower <= ys) & (ys <= boxes[-1].upper))
    kinds = {type(node).__name__ for node in graph.nodes}
    if graph.dtype == np.float32 and not kinds & {"ForestOp", "MaxOp", "SoftmaxOp"}:
        assert np.all(abs(ys - exact[-1]) <= errors[-1])  # the frontier's, which is tighter


@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_a_saved_model_gives_a_row_the_same_bits_in_any_batch(path):
    graph, random = direct_runner(gf.load(path)).graph, np.random.default_rng(0)
    rows = np.where(graph.is_token, 0, 30 * random.normal(size=(300, graph.inputs)))
    rows[:, graph.is_token] = random.integers(2, size=(300, graph.is_token.sum()))
    assert_same_in_any_batch(graph, rows.astype(graph.dtype), random)
    expected = graph.evaluate(rows.astype(graph.dtype).astype(float))
    np.testing.assert_allclose(graph.predict(rows), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["additive", "ensemble", "blend"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_trained_embedding_is_read_from_tables(name, dtype):
    net = gf.load(RELEASED / f"format-3/options/table-{name}.gf")
    steps = lower_fixed_size(net, dtype).schedule.steps
    assert sum(isinstance(step, FindPieces) for step in steps) == 1


def test_no_number_of_rows_sends_a_table_model_to_the_compiler(monkeypatch):
    monkeypatch.setattr("glassfold.core.semantics.direct.MOST_WORK", 0)
    monkeypatch.setattr("glassfold.core.semantics.running._run_many_compiled", None)
    for path in TABLES:
        with notes():
            assert len(gf.Model.load(path).predict(path.with_suffix(".csv")))


def test_a_branch_that_is_not_taken_may_be_nan():
    """As an imported `Where(x > 0, log x, 0)` is."""
    net = gf.graph(lambda x: apply_gate(x[:1], gf.activation("log")(x[1:]))).init(gf.Array(2))
    ys = direct_runner(net)(np.float32([[0, -1], [1, 1], [1, -1]]))
    np.testing.assert_array_equal(ys[:, 0], [0, 0, np.nan])


def test_copies_of_embeddings_and_trees_are_run_once():
    random, builder = np.random.default_rng(0), GraphBuilder(2, DTYPES[0])
    starts, weights = np.tile(np.arange(4.0), (2, 1)), random.normal(size=(2, 1, 5)).astype("f4")
    trees, parts = random_trees(random, 2, 1), []
    for shift in (0, 0, 1):
        parts += [*embed(builder, builder.inputs, starts, 1 + 0 * starts, weights + shift)]
        forest = ForestSum(*Trees.of(trees), np.full(1, shift), DTYPES[0])
        parts.append(builder.add_trees(builder.inputs, forest))
    graph, rows = builder.graph(np.hstack(parts)), random.normal(2, 2, (50, 2))
    kinds = [type(step) for step in graph.schedule.steps]
    assert kinds.count(FindPieces) == kinds.count(ForestOp) == 2
    np.testing.assert_allclose(graph.predict(rows), graph.evaluate(rows), atol=1e-5)


@more
@given(seeds)
def test_bins_are_those_of_searchsorted(seed):
    random = np.random.default_rng(seed)
    dtype, odd = DTYPES[seed % 2], [-np.inf, -3e38, -1e-35, 0, 1e-45, 1e-35, 2.0**103, np.inf]
    pool = np.r_[odd, random.normal(size=200), np.exp(9 * random.normal(size=50))].astype(dtype)
    pool = pool[: random.choice([8, 30, len(pool)])]
    edges = [np.sort(random.choice(pool, random.choice([0, 1, 5, 150]))) for _ in range(4)]
    near = np.nextafter(pool, np.inf), np.nextafter(pool, -np.inf), [np.nan] * 9
    xs = random.choice(np.concatenate([pool, *near], dtype=dtype), (9000, 4))
    expected = np.column_stack([*map(np.searchsorted, edges, xs.T)])
    for rows in (3, len(xs)):
        np.testing.assert_array_equal(Binning(edges, dtype)(xs[:rows]), expected[:rows])


def test_a_forest_gives_one_answer_before_and_after_it_makes_its_masks():
    random = np.random.default_rng(0)
    trees, xs = random_trees(random, 3, 1, 20), random.choice([*CUTS, np.nan, np.inf], (40, 3))
    forest = ForestSum(*Trees.of(trees), np.zeros(1), DTYPES[1])
    before, after = (np.vstack([forest(x[None]) for x in xs]) for _ in range(2))
    assert vars(forest.trees)["_masks"] and before.tobytes() == after.tobytes()
    np.testing.assert_allclose(after, [run_trees(trees, [0], x) for x in xs], atol=1e-12)


@pytest.mark.parametrize("tiling", [*products.TILINGS, None], ids=str)
def test_every_tiling_multiplies(tiling):
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(3, 5, 7)), random.normal(size=(211, 3, 5))
    for rows in (1, 9, 211):
        found = TiledProduct(weights, tiling)(x[:rows].reshape(rows, -1))
        np.testing.assert_allclose(found, np.einsum("rgi,gio->rgo", x[:rows], weights), atol=1e-12)


@pytest.mark.parametrize(("odd_row", "tallest"), [(191, 16), (9, 8), (1, 1)])
def test_a_tiling_is_refused_if_one_place_rounds_differently(odd_row, tallest, monkeypatch):
    def matmul(x, weights, out=None):
        terms, odd = x[..., None] * weights[:, None], slice(odd_row, odd_row + 1)
        terms[..., odd, :, :] = terms[..., odd, ::-1, :].copy()
        return np.positive(terms.cumsum(-2)[..., -1, :], out=out)

    monkeypatch.setattr(np, "matmul", matmul)
    assert products.choose_tiling.__wrapped__(1, 9, 2, DTYPES[0]).heights == (tallest,)


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}


def test_the_users_blas_threads_change_no_bit_and_are_given_back():
    random, builder = np.random.default_rng(0), GraphBuilder(300, DTYPES[0])
    graph = builder.graph(builder.dense(builder.inputs, random.normal(size=(250, 300)), None))
    rows = random.normal(size=(400, 300))
    with threadpool_limits(3, "blas"):
        before, ys = blas_threads(), graph.predict(rows)
        with one_blas_thread:
            assert graph.predict(rows).tobytes() == ys.tobytes() and blas_threads() <= {1}
        assert graph.predict(rows[7:8]).tobytes() == ys[7].tobytes() and blas_threads() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_predicts_though_another_thread_held_the_lock():
    graph, rows = random_table(np.random.default_rng(0))
    expected = graph.predict(rows).tobytes()
    with one_blas_thread._lock:
        if not (child := os.fork()):
            is_free = not one_blas_thread._lock.locked()
            os._exit(0 if is_free and graph.predict(rows).tobytes() == expected else 1)
    assert os.waitpid(child, 0)[1] == 0
