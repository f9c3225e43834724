"""`gf.verify`, and training for proof."""

import jax
import numpy as np
import optax
import pytest
import terms

import glassfold as gf

SQUARE = gf.box([-1, -1], [1, 1])


@pytest.fixture(scope="module")
def small():
    """A network on a square, and its outputs on a fine grid there."""
    arch = gf.dense(12, "relu") >> gf.dense(12, "relu") >> gf.dense(2)
    net = terms.Maker(0).shaken(arch.init(gf.Array(2), dtype="float64")).astype("float32")
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 401)] * 2), -1).reshape(-1, 2)
    return net, grid, np.asarray(net.batch(grid, batch_size=2**15), float)


def test_splitting_proves_a_range_that_one_bound_cannot(small):
    net, _, ys = small
    low, high = ys.min(0) - 0.02, ys.max(0) + 0.02
    assert np.any(gf.bounds(net, [-1, -1], [1, 1])[1] > high)
    result = gf.verify(net, SQUARE, gf.in_range(low, high))
    assert (result.verdict, result.counterexample) == ("proved", None)
    (least, most), found = result.proved_range, result.found_range
    assert np.all((low <= least) & (least <= found[0]) & (found[1] <= most) & (most <= high))
    assert np.all((least <= ys.min(0)) & (ys.max(0) <= most))


def test_a_counterexample_lies_in_the_box_as_given_and_breaks_the_claim(small):
    net, _, ys = small
    x = gf.verify(net, SQUARE, gf.in_range(high=ys.max(0) - 0.01)).counterexample
    assert np.all(np.abs(x) <= 1) and np.any(net(x) > ys.max(0) - 0.01)
    lower, upper = np.array([0.1, 0.1]), np.array([0.1, 0.3])  # float32 has none of these
    x = gf.verify(net, gf.box(lower, upper), gf.in_range(1e3)).counterexample
    assert np.all((lower <= x) & (x <= upper))


def test_linear_constraints(small):
    net, _, ys = small
    most = (ys @ [2, -1]).max()
    assert gf.verify(net, SQUARE, gf.satisfies([2, -1], most + 0.03)).verdict == "proved"
    x = gf.verify(net, SQUARE, gf.satisfies([2, -1], most - 0.03)).counterexample
    assert np.asarray(net(x)) @ [2, -1] > most - 0.03


def test_each_example_keeps_its_class_exactly_when_the_grid_does(small):
    net, grid, ys = small
    level = np.median(ys[:, 0] - ys[:, 1])
    net = jax.tree.map(lambda w: w - np.float32([level, 0]) if w.shape == (2,) else w, net)
    lead = ys[:, 0] - ys[:, 1] - level
    xs = np.random.default_rng(0).uniform(-0.7, 0.7, (30, 2))
    near = [lead[np.abs(grid - x).max(1) <= 0.2] for x in xs]
    result = gf.verify(net, gf.around(xs, 0.2), gf.keeps_class())
    for leads, verdict in zip(near, result.verdicts, strict=True):
        if leads.min() < 0 < leads.max():
            assert verdict == "refuted"
        elif np.abs(leads).min() > 0.03:
            assert verdict == "proved"
    assert min(result.counts["proved"], result.counts["refuted"]) > 3
    assert all(net(x).argmax() != net(xs[i]).argmax() for i, x in result.counterexamples.items())


@pytest.mark.parametrize(("distance", "norm"), [("max", np.inf), ("sum", 1), ("euclidean", 2)])
def test_refinement_of_examples_gives_the_least_epsilon_and_the_rows_that_break_it(distance, norm):
    matrix = np.float32([[1, 2, 0], [3, -1, 1]])
    net, xs = gf.layer(matrix), np.random.default_rng(0).normal(size=(3, 2))
    errors = np.array([[0, 0], [0.5, -1], [0.1, 0]])
    corners = 0.1 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]) @ matrix[:, :2].T
    worst = np.linalg.norm(corners[None] - errors[:, None], norm, axis=2).max(1)
    targets, region = np.asarray(net.batch(xs)) + errors, gf.around(xs, 0.1)
    result = gf.verify(net, region, gf.refines(targets, 0.8, distance=distance))
    assert result.verdicts == ["proved", "refuted", "proved"] and list(result.counterexamples) == [
        1
    ]
    assert result.counterexample.shape == (2,)
    found, proved = result.least_epsilon
    assert found == pytest.approx(worst.max(), rel=1e-4) and worst.max() <= proved < 1.02 * found


def test_refinement_of_another_network(small):
    net, grid, ys = small
    coarse = jax.tree.map(lambda w: (w * 8).round() / 8, net)
    worst = np.abs(np.asarray(coarse.batch(grid, batch_size=2**15)) - ys).max()
    result = gf.verify(coarse, SQUARE, gf.refines(net))
    assert result.verdict is None and worst <= result.least_epsilon[1] < 1.1 * worst
    assert gf.verify(coarse, SQUARE, gf.refines(net, 1.1 * worst)).verdict == "proved"
    assert gf.verify(coarse, SQUARE, gf.refines(net, 0.9 * worst)).verdict == "refuted"


def test_sequences_of_tokens_are_split_until_every_sentence_is_covered():
    net = (
        gf.map(gf.embedding(2, scale=2) >> gf.dense(3, "relu")) >> gf.reduce("sum") >> gf.dense(1)
    ).init(gf.Seq(gf.Token(4)))
    most = float(net.batch(np.array([[a, 2, b] for a in range(4) for b in range(4)])).max())
    region = gf.box([0, 2, 0], [3, 2, 3])
    assert gf.verify(net, region, gf.in_range(high=most + 1e-3)).verdict == "proved"
    x = gf.verify(net, region, gf.in_range(high=most - 1e-3)).counterexample
    assert len(x) == 3 and x[1] == 2 and net(x)[0] > most - 1e-3


def test_a_wide_input_is_split_at_its_relus():
    net = (gf.dense(10, "relu") >> gf.dense(6, "relu") >> gf.dense(1)).init(gf.Array(20), seed=2)
    region = gf.box(-np.ones(20), np.ones(20))
    result = gf.verify(net, region, gf.in_range())
    found, root = result.found_range[1][0], gf.bounds(net, -np.ones(20), np.ones(20))[1][0]
    assert root > 1.05 * found and found <= result.proved_range[1][0] < 1.05 * found


def test_what_rounding_could_decide_is_unknown_and_time_is_kept(small):
    net, x = small[0], np.float32([0.5, 0.25])
    assert (
        gf.verify(net, gf.box(x, x), gf.in_range(net(x) - 1e-7, net(x) + 1e-7)).verdict == "unknown"
    )
    assert (
        gf.verify(net, SQUARE, gf.in_range(high=small[2].max(0) + 0.02), timeout=1e-9).verdict
        == "unknown"
    )
    assert gf.verify(net >> gf.relu.init(net.cod), SQUARE, gf.in_range(0)).verdict == "proved"


def test_training_with_a_radius_makes_a_classifier_provable():
    random = np.random.default_rng(0)
    ys = random.integers(2, size=400)
    # One robust input, and many that are faint but together more telling.
    xs = np.column_stack(
        [
            2.0 * ys - 1 + random.normal(0, 0.2, 400),
            0.2 * (ys[:, None] - 0.5) + random.normal(0, 0.1, (400, 60)),
        ]
    )
    net = (gf.dense(16, "relu") >> gf.dense(16, "relu") >> gf.dense(2)).init(gf.Array(61))

    def proved(**options):
        trained = gf.fit(net, xs, ys, optimizer=optax.adam(1e-2), epochs=20, **options).net
        return gf.verify(trained, gf.around(xs[:50], 0.3), gf.keeps_class(ys[:50])).counts["proved"]

    assert proved() < 10 and proved(radius=0.3) >= 48
