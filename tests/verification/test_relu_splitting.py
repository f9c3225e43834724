"""Splitting ReLUs, against the exact minimum from linear programs."""

import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.operations import NonlinearOp
from glassfold.verification.bounding import condensed as condensing
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.bounding.condensed import Condensed
from glassfold.verification.bounding.split_relus import (
    bound_splits,
    has_only_relus,
    unstable_layers,
)
from glassfold.verification.bounding.unstable_units import Round, tighten_units
from glassfold.verification.branch_and_bound import branch_and_bound
from glassfold.verification.clock import Clock, on_all_cores
from glassfold.verification.region import Region
from glassfold.verification.solver import deciding
from glassfold.verification.solver.prover import Prover
from glassfold.verification.solver.relu_splitting import relu_trees
from glassfold.verification.specifications import Specification

INPUTS, KINDS = 14, ("relu", "leaky_relu", "abs")
SEEDS = pytest.mark.parametrize("seed", range(6))


def network(seed, units=3):
    """Return a random network with a skip connection and two outputs, and a box of its inputs."""
    random, builder = np.random.default_rng(seed), GraphBuilder(INPUTS, np.dtype("float32"))

    def dense(x, count):
        weight = random.normal(size=(count, x.size)) / np.sqrt(x.size)
        return builder.dense(x, weight.astype("f"), random.normal(size=count).astype("f") / 4)

    first = builder.activate(dense(builder.inputs, units), KINDS[seed % 3])
    second = builder.activate(dense(np.append(first, builder.inputs[:4]), units), "relu")
    third = builder.activate(builder.add([first, dense(second, units)]), KINDS[seed // 2 % 3])
    radius = 0.5 * (np.arange(INPUTS) != 2)
    centre = np.round(random.normal(size=(1, INPUTS)) * 16) / 64
    return builder.graph(dense(third, 2)), Box(centre - radius, centre + radius), random


def exact_least(graph, box, goal):
    """Minimise `goal · output` by a linear program for each pattern of the ReLUs' signs."""
    relus = [i for i, node in enumerate(graph.nodes) if isinstance(node, NonlinearOp)]
    basis, ends = np.vstack([np.zeros(INPUTS), np.eye(INPUTS)]), np.c_[box.lower[0], box.upper[0]]

    def least(values, rows):
        if len(values) == len(graph.nodes):
            y = values[-1] @ goal
            return linprog(y[1:] - y[0], *rows, bounds=ends).fun + y[0]
        node = graph.nodes[len(values)]
        xs = [values[source] for source in node.sources]
        if len(values) not in relus:
            return least([*values, node.evaluate(xs)], rows)
        found = [np.inf]
        for signs in map(np.array, itertools.product((-1, 1), repeat=node.size)):
            z = xs[0] * signs
            more = np.vstack([rows[0], (z[0] - z[1:]).T]), np.append(rows[1], z[0])
            if linprog(np.zeros(INPUTS), *more, bounds=ends).success:
                slopes = np.where(signs > 0, 1, node.function.left_slope)
                found.append(least([*values, xs[0] * slopes], more))
        return min(found)

    return least([basis], (np.zeros((0, INPUTS)), np.zeros(0)))


def relaxed_of(graph, box):
    with np.errstate(all="ignore"):
        relaxed = tighten_bounds(graph, box, {}, Effort(), Clock(60))
    return relaxed, unstable_layers(relaxed, {})


def runs_in(graph, box, random):
    shares = np.clip(random.normal(0.5, 1, (4000, INPUTS)), 0, 1)
    return graph.run(box.between(shares).astype(np.float32))


def prover_of(graph, box, coefficients, needed, violates=lambda *_: False):
    region = Region.of_entries(box, box, graph.dtype)
    claim = Specification(coefficients, np.zeros(coefficients.shape[:2]), np.array(needed))
    return Prover([(graph, np.arange(len(region)))], region, claim, violates, Clock(60), 0)


def split_only(prover):
    """Run this strategy alone, with no counterexample to end it early."""
    prover.try_points = lambda *_: None
    with on_all_cores():
        trees = relu_trees(prover)
        branch_and_bound(trees, prover.clock, spare_steps=0)
    return trees


@SEEDS
def test_any_slopes_and_multipliers_bound_the_runs_that_have_those_signs(seed, monkeypatch):
    monkeypatch.setattr(condensing, "_BLOCK", 4)
    graph, box, random = network(seed, 8)
    (relaxed, layers), values = relaxed_of(graph, box), runs_in(graph, box, random)
    signs = np.sign(np.hstack([values[layer.site][:, layer.entries] for layer in layers]))
    phases = (signs[:64] * (random.random(signs[:64].shape) < 0.2)).astype("f")
    goal, parameters = np.array([[1.0, -1]]), random.random(phases.shape).astype("f")
    condensed = Condensed(relaxed, layers, goal)
    seeds = condensed.seeds(np.full(64, condensed.units))
    is_inside = (phases[:, None] * signs >= 0).all(-1)
    seen = np.where(is_inside, values[-1] @ goal[0], np.inf).min(1)
    query, found = relaxed.query(len(graph.nodes) - 1, np.tile(goal, (64, 1, 1))), []
    for steps in 0, 20:
        ascent = condensed.ascend(seeds, phases.T.copy(), parameters.T.copy(), steps)
        found.append(least := bound_splits(relaxed, layers, query, phases, ascent.parameters.T))
        assert np.all(least <= seen)
        assert least == pytest.approx(ascent.least, abs=1e-3), "the estimate is close"
    assert np.mean(seen - found[1]) < 0.7 * np.mean(seen - found[0])


@SEEDS
def test_tightened_units_hold_every_run(seed):
    graph, box, random = network(seed, 8)
    relaxed, layers = relaxed_of(graph, box)
    tight = tighten_units(relaxed, Condensed(relaxed, layers, np.eye(2)), Round(1, 4, 1e9))
    assert tight.known.radius.sum() < relaxed.known.radius.sum()
    for bound, value in zip(tight.boxes, runs_in(graph, box, random), strict=True):
        assert np.all((bound.lower <= value) & (value <= bound.upper))


@SEEDS
def test_a_claim_is_proved_just_below_the_exact_minimum_and_not_above(seed):
    graph, box, _ = network(seed, 3 if seed == 1 else 2)
    least = exact_least(graph, box, goal := np.array([1.0, -1]))
    true, false = (prover_of(graph, box, goal[None, None], [least + d]) for d in (-0.02, 1e-4))
    assert split_only(false) and false.proved[0, 0] <= least
    assert deciding.solve(true).verdict == "proved", "the general strategy takes what is given up"


def test_each_part_may_be_proved_by_another_margin_and_each_row_has_its_own_tree():
    builder, weight = GraphBuilder(INPUTS, np.dtype("float32")), np.ones((2, INPUTS)) * [[1], [-1]]
    hidden = builder.activate(builder.dense(builder.inputs, weight, None), "relu")
    graph = builder.graph(builder.dense(hidden, -np.eye(2), None))
    box = Box(-np.ones((2, INPUTS)) * [[1], [2]], np.ones((2, INPUTS)))
    # One of the two units is always 0, but either may be large.
    prover = prover_of(graph, box, np.eye(2)[None], [-0.01])
    assert len(split_only(prover)) == 2 and prover.is_proved.all()


def test_a_wider_network_is_decided_either_way():
    graph, box, _ = network(0, 12)
    goal = np.array([1.0, -1])
    prover = prover_of(graph, box, goal[None, None], [-1e9])
    prover.search(graph, *np.zeros((2, 64), int), prover.region.inner[[0] * 64], 100)
    true, false = (
        prover_of(graph, box, goal[None, None], prover.found[0] + d) for d in (-0.05, 0.01)
    )
    (tree,) = split_only(true)
    assert true.is_proved.all() and tree.bounded.sum() > 10
    assert deciding.solve(false).verdict == "refuted"


def test_other_networks_are_left_to_the_general_strategy():
    builder = GraphBuilder(2, np.dtype("float32"))
    x = builder.dense(builder.inputs, np.eye(2), None)
    relu = builder.activate(x, "relu")
    assert has_only_relus(builder.graph(relu))
    others = (
        x,
        builder.activate(builder.inputs, "relu"),
        builder.activate(x, "tanh"),
        builder.activate(relu, "abs"),
        builder.add([relu, builder.activate(x, "abs")]),
        builder.activate(x[:1], "relu"),
    )
    assert not any(has_only_relus(builder.graph(y)) for y in others)
