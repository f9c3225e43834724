"""Ends of intervals that are charged no rounding, and steps, against dense sampling."""

import numpy as np
import pytest

from glassfold.flat_graph.boxes import DOUBLE, Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.clock import Clock

SINGLE = np.dtype("float32")
# Short numbers, others, some whose sums round, and some that may be flushed to 0.
NUMBERS = [0, 0, 0, 1, -1, 1, -1, 0.5, -2, 3, 0.0625, 0.1, -1 / 3, 4097, -(2**24), 1e-40, -1e-30]
ACTIVATIONS = ["relu", "relu", "abs", "ramp", "sign", "floor", "ceil", "round", "trunc"]


def random_graph(random):
    def numbers(*shape):
        return np.float32(random.choice(NUMBERS[: random.choice([8, 11, 17])], shape))

    builder = GraphBuilder(3, SINGLE)
    xs = [builder.inputs]
    for _ in range(random.integers(1, 5)):
        x, other = xs[-1], xs[random.integers(len(xs))][::-1]
        layers = [
            lambda x, _: builder.dense(x, numbers(3, 3), numbers(3)),
            lambda x, _: builder.scale(x, numbers(3), numbers(3)),
            lambda x, _: builder.activate(x, random.choice(ACTIVATIONS)),
            lambda x, _: builder.activate(x, random.choice(ACTIVATIONS)),
            lambda x, other: builder.add([x, other]),
            lambda x, other: builder.sum(np.array([x, other, x]), 0, random.random() < 0.5),
            builder.multiply,
        ]
        xs.append(layers[random.integers(len(layers))](x, other))
    return builder.graph(xs[-1]), np.sort(numbers(2, 3), 0)


def test_no_run_in_either_precision_passes_an_end_and_many_reach_one():
    random, reached = np.random.default_rng(0), 0
    for _ in range(600):
        graph, (low, high) = random_graph(random)
        box = Box(low[None].astype(DOUBLE), high[None].astype(DOUBLE))
        shares = random.random((200, 3))
        xs = np.where(shares < 0.5, low, high), low + shares * (high - low)
        xs = np.clip(np.float32(np.vstack(xs)), low, high)
        with np.errstate(all="ignore"):
            y = tighten_bounds(graph, box, {}, Effort(), Clock(60)).boxes[-1]
        for ys in graph.evaluate(xs), graph.predict(xs), graph.evaluate(xs.astype(DOUBLE)):
            assert not np.any((ys < y.lower) | (ys > y.upper))
        reached += np.sum(ys.min(0) == y.lower) + np.sum(ys.max(0) == y.upper)
    assert reached > 1200


@pytest.mark.parametrize(("name", "ends"), [("sign", (0, 1)), ("ceil", (0, 1)), ("floor", (0, 0))])
def test_a_number_that_may_be_flushed_may_give_a_step_s_value_at_0(name, ends):
    builder = GraphBuilder(1, SINGLE)
    graph, x = builder.graph(builder.activate(builder.inputs, name)), np.array([[1e-40]])
    y = tighten_bounds(graph, Box(x, x), {}, Effort(), Clock(60)).boxes[-1]
    assert (y.lower.item(), y.upper.item()) == ends
