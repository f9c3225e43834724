"""Cones and patches give what the whole graph gives."""

import numpy as np
import pytest
from scipy.signal import correlate

from glassfold.flat_graph import cones, live_channels
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.linear_maps import Convolution
from glassfold.verification.bounding import patches
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.clock import Clock

SEEDS = pytest.mark.parametrize("seed", range(4))


def residual_graph(seed):
    """Make a random network of residual blocks, strides, groups, padding, pools and gates."""
    random, size = np.random.default_rng(seed), (9 + seed % 3, 10)
    builder = GraphBuilder(2 * np.prod(size), np.dtype("float32"))

    def convolve(x, window=3, stride=1, padding=((1, 1), (1, 1)), groups=1):
        kernel = random.normal(size=(4, window, window, x.shape[-1] // groups)) / window
        return builder.convolve(x, kernel, random.normal(size=4), (stride,) * 2, padding, groups)

    x = np.moveaxis(builder.inputs.reshape(1, 2, *size), 1, -1)
    x = convolve(x, 2 + seed % 2, padding=tuple(map(tuple, random.integers(4, size=(2, 2)))))
    inner = builder.activate(convolve(x, groups=2), ("relu", "leaky_relu", "tanh")[seed % 3])
    x = builder.activate(builder.add([x, convolve(inner)]), "relu")
    x = np.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)], constant_values=builder.constant(0.5))
    if seed % 4:
        each = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2))[:, ::2, ::2]
        each = each.reshape(*each.shape[:4], 4)
        x = builder.greatest(each, -1) if seed % 4 == 1 else builder.sum(each, -1, mean=True)
    x = builder.scale(x, random.normal(size=4), random.normal(size=4))
    x = builder.add([x, convolve(builder.activate(convolve(x), "relu"))])
    x = builder.multiply(x, convolve(x)) if seed % 5 == 0 else x
    y = convolve(builder.activate(convolve(x, stride=2), "relu"), 1, padding=((0, 0), (0, 0)))
    return builder.graph(np.moveaxis(y, -1, 1)), random


@pytest.mark.parametrize("seed", range(36))
def test_a_convolution_is_scipys_and_its_transpose_is_that_of_its_matrix(seed, monkeypatch):
    random, rank, groups = np.random.default_rng(seed), 1 + seed % 3, 1 + seed % 2
    window, stride = (tuple(random.integers(1, 4, rank).tolist()) for _ in range(2))
    places = tuple((window + random.integers(0, 12 // rank, rank)).tolist())
    padding = tuple(map(tuple, random.integers(0, 1 + seed % 4, (rank, 2)).tolist()))
    weight = random.normal(size=(groups, *window, 2, 3))
    conv, x = Convolution(weight, places, stride, padding), random.normal(size=(*places, groups, 2))
    last = correlate(np.pad(x[..., -1, :], [*padding, (0, 0)]), weight[-1, ..., -1], "valid")
    wanted = last[*(slice(None, None, step) for step in stride)].ravel()
    assert conv.apply(x.ravel())[3 * groups - 1 :: 3 * groups] == pytest.approx(wanted)
    matrix = conv.apply(np.eye(x.size))
    a = random.normal(size=(2, 3, matrix.shape[1]))
    assert conv.transposed(a) == pytest.approx(a @ matrix.T)

    monkeypatch.setattr(live_channels, "_FEWEST_WEIGHTS", 0)
    a, is_live = random.normal(size=(6, 2, matrix.shape[1])), random.random(x.size) < 0.25
    for each in a, a * (random.random(a.shape[-1]) < 0.25):
        pulled = live_channels.transposed(conv, each, lambda: is_live)
        assert pulled[..., is_live] == pytest.approx(each @ matrix[is_live].T)


@pytest.mark.parametrize("padding", [(1, 1), (0, 2), (0, 0)])
def test_skipping_dead_units_changes_no_bound(padding, monkeypatch):
    random, builder = np.random.default_rng(0), GraphBuilder(7 * 8 * 3, np.dtype("float32"))
    x = builder.inputs.reshape(1, 7, 8, 3)
    for _ in range(3):
        kernel = random.normal(size=(6, 3, 3, x.shape[-1])) / 5
        z = builder.convolve(x, kernel, np.full(6, -1.0), (1, 1), (padding, (1, 1)), 1)
        kernel = random.normal(size=(4, 3, 3, 6))
        x = builder.convolve(
            builder.activate(z, "relu"), kernel, None, (1, 1), ((1, 1), padding), 1
        )
    graph = builder.graph(x)
    dense, used = bounds_of(graph, box := box_in(graph, random, 1)).known, set()
    monkeypatch.setattr(live_channels, "_FEWEST_WEIGHTS", 0)
    for name in "_from_live_outputs", "_to_live_inputs":
        way = getattr(live_channels, name)
        monkeypatch.setattr(live_channels, name, lambda *x, way=way: used.add(way) or way(*x))
    sparse = bounds_of(graph, box).known
    assert len(used) == 2
    assert sparse.lower == pytest.approx(dense.lower) and sparse.upper == pytest.approx(dense.upper)


@SEEDS
def test_a_cone_computes_its_entries_from_fewer_inputs(seed):
    graph, random = residual_graph(seed)
    values, shares = graph.values(random.normal(size=(3, graph.inputs))), []
    for i in [*graph.sites][1:]:
        for count in 1, 5:
            entries = random.choice(graph.nodes[i].size, count, replace=False)
            cone, origins = cones.cone_of(graph, i, entries)
            own = cone.values(values[0][:, origins[0][1]])
            assert own[-1] == pytest.approx(values[i][:, entries])
            for j, (original, kept) in origins.items():
                assert own[j] == pytest.approx(values[original][:, kept])
            shares.append(cone.inputs / graph.inputs)
    assert min(shares) < 0.5


def bounds_of(graph, box, outputs=None):
    with np.errstate(all="ignore"):
        return tighten_bounds(graph, box, {}, Effort(), Clock(60), outputs=outputs)


def box_in(graph, random, rows):
    centre = random.normal(size=(rows, graph.inputs))
    return Box(centre - 0.05, centre + 0.05)


@SEEDS
def test_patches_bound_as_the_whole_graph_does_and_hold_every_run(seed, monkeypatch):
    graph, random = residual_graph(seed)
    box = box_in(graph, random, 1 + seed % 2)
    loose = bounds_of(graph, box)
    for i in [i for i, site in graph.sites.items() if site.is_loose]:
        # Start again from a loose box. Every entry of it is tightened, but for a dead unit's lower.
        tight, loose.boxes[i] = loose.boxes[i], loose.boxes[i].widened(10.0)
        size, rows = graph.nodes[i].size, len(box.lower)
        a = np.repeat(np.eye(size)[:, None], rows, 1)
        least, negated = (loose.crown(loose.query(i, s * a)).least.T for s in (1, -1))
        wanted = loose.boxes[i].cut(Box(least, -negated))
        got = patches.tighten(loose, i, np.array_split(np.arange(size), 5), np.inf)
        assert got.upper == pytest.approx(wanted.upper, 1e-7, 1e-7)
        assert got.lower[got.upper > 0] == pytest.approx(wanted.lower[got.upper > 0], 1e-7, 1e-7)
        loose.boxes[i] = tight

    monkeypatch.setattr(patches, "_NODE_OVERHEAD", 4e4)
    graph = residual_graph(seed)[0]
    used, tighten = [], patches.tighten
    monkeypatch.setattr(patches, "tighten", lambda *args: used.append(1) or tighten(*args))
    tiled = bounds_of(graph, box)
    assert used
    shares = random.integers(2, size=(200, 1, graph.inputs))
    points = box.widened(-1e-6).between(shares).astype(np.float32).reshape(-1, graph.inputs)
    for bound, value in zip(tiled.boxes, graph.run(points), strict=True):
        value = value.reshape(200, *bound.lower.shape)
        assert np.all((bound.lower <= value) & (value <= bound.upper))


@pytest.mark.parametrize("seed", [0, 3])
def test_units_that_an_output_does_not_read_are_left_and_its_bound_is_as_good(seed):
    graph, random = residual_graph(seed)
    box, last = box_in(graph, random, 1), len(graph.nodes) - 1
    whole, part = bounds_of(graph, box), bounds_of(graph, box, np.array([0]))
    assert (part.known.radius > whole.known.radius + 0.1).any()
    a = np.eye(graph.outputs)[:1, None]
    least = [each.crown(each.query(last, a)).least for each in (whole, part)]
    assert least[1] == pytest.approx(least[0], 1e-6)
