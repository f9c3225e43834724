"""The allowance for rounding a sum, against sums that are built to round as badly as any can."""

import functools
import math
import operator

import numpy as np
import pytest

import glassfold as gf
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.clock import Clock
from glassfold.verification.solver import deciding, splitting

TERMS, FLOAT = 1024, np.dtype(np.float32)
ROUNDS_UP = 2.0**-24 * (1 + 2.0**-10)  # added to 1, it counts twice


def summed(how, weights):
    builder = GraphBuilder(TERMS, FLOAT)
    if how == "dense":
        y = builder.dense(builder.inputs, weights[None], None)
    elif how == "convolution":
        x, kernel = builder.inputs.reshape(1, 4, -1), weights.reshape(1, 4, -1)
        y = builder.convolve(x, kernel, None, (1,), ((0, 0),), 1)
    else:
        y = builder.sum(builder.inputs[:, None], 0)
    return builder.graph(y.ravel())


@pytest.mark.parametrize("last", [0, -1], ids=["one sign", "cancelling"])
@pytest.mark.parametrize(
    ("how", "zeros"),
    [(how, zeros) for how in ("dense", "convolution") for zeros in (None, "operands", "weights")]
    + [("sum", None), ("sum", "operands")],
)
def test_the_worst_order_takes_nearly_all_of_the_allowance(how, zeros, last):
    x, weights = np.full(TERMS, ROUNDS_UP, FLOAT), np.ones(TERMS, FLOAT)
    if zeros:
        (x if zeros == "operands" else weights)[1::2] = 0
    x[0], x[-2] = 1, last
    error = float(np.cumsum(x * weights)[-1]) - (exact := math.fsum(x * weights))

    point = Box(*[x[None].astype(float)] * 2)
    relaxed = tighten_bounds(summed(how, weights), point, {}, Effort(work=0), Clock(math.inf))
    query = relaxed.query(len(relaxed.boxes) - 1, -np.ones((1, 1, 1)))
    for most in relaxed.boxes[-1].upper, -relaxed.crown(query).least:
        assert error <= most.item() - exact < 1.03 * error


def test_a_deep_and_wide_network_is_proved_near_a_point():
    """Charging every term's size for every addition would leave about ±0.0005."""
    layer, x = gf.dense(512, "relu"), np.linspace(-1, 1, 8, dtype=FLOAT)
    net = (layer >> layer >> layer >> gf.dense(1)).init(gf.Array(8))
    claim = gf.in_range((y := float(net(x)[0])) - 2e-4, y + 2e-4)
    assert gf.verify(net, gf.box(x, x), claim).verdict == "proved"


def test_a_network_that_swamps_its_intervals_gets_inner_bounds_before_any_split(monkeypatch):
    """The budgets are cut, so that a small network stands for a large one."""
    monkeypatch.setattr(splitting, "_BY_INPUTS", Effort(work=1, steps=1))
    monkeypatch.setattr(deciding, "_TOO_LARGE_FOR_EACH_SPLIT", 0)
    layers, x = functools.reduce(operator.rshift, [gf.dense(64, "relu")] * 12), np.ones(2, FLOAT)
    net = (layers >> gf.dense(1)).init(gf.Array(2))
    y, region = float(net(x)[0]), gf.box(x, x + 1e-6)
    claim = gf.satisfies([1], y + 0.01 * abs(y))
    assert gf.verify(net, region, claim).verdict == "proved"
    monkeypatch.setattr(deciding, "_TOO_LARGE_FOR_EACH_SPLIT", math.inf)
    assert gf.verify(net, region, claim, timeout=1).verdict == "unknown"
