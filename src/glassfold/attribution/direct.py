"""DeepLIFT in NumPy, along a network's straight line of steps: for few rows, uncompiled."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from glassfold.attribution.backward import Attribution
from glassfold.attribution.blends import LARGEST
from glassfold.core.precision import SINGLE, Float
from glassfold.core.primitives import affine, routing
from glassfold.core.primitives.nonlinear import Pointwise, Product
from glassfold.core.primitives.weighted import Conv, Dense
from glassfold.core.semantics import direct
from glassfold.core.semantics.running import direct_line
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Value
from glassfold.ndarrays import Ints

# From a node, the multipliers of its output, and its inputs and output at the baseline and at the
# point, to the multipliers of each input.
Ends: TypeAlias = Sequence[np.ndarray]
Rule: TypeAlias = Callable[[Any, np.ndarray, Ends, Ends], Sequence[np.ndarray]]
_MOST_ROWS, _PASSES, _EPSILON = 8, 3, np.finfo(SINGLE).eps
_SLOPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "relu": lambda x, y: x > 0,
    "ramp": lambda x, y: (x > 0) * np.heaviside(1 - x, 0.5),
    "abs": lambda x, y: np.where(x >= 0, 1, -1),
    "square": lambda x, y: 2 * x,
    "exp": lambda x, y: y,
    "log": lambda x, y: 1 / x,
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "softplus": lambda x, y: direct.sigmoid(x),
    "silu": lambda x, y: y + direct.sigmoid(x) * (1 - y),
    "gelu": lambda x, y: direct.normal_cdf(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
}


def _rescale(node: Pointwise, back: np.ndarray, baseline: Ends, point: Ends) -> list[np.ndarray]:
    """As in `deeplift._rescale`."""
    (b, fb), (x, fx) = baseline, point
    run, rise = x - b, fx - fb
    slope = np.nan_to_num(_SLOPES[node.function](x, fx).astype(SINGLE), posinf=0, neginf=0)
    fits = np.abs(slope * run - rise) <= 4 * _EPSILON * (np.abs(fx) + np.abs(fb))
    return [back * np.where(fits | (np.abs(run) <= 16 * _EPSILON * np.abs(x)), slope, rise / run)]


def _conv(node: Conv, back: np.ndarray, _: Ends, point: Ends) -> list[np.ndarray]:
    blocks: Any = direct.blocks_of(node)
    return [direct.blockwise(back, blocks.swapaxes(1, 2)).reshape(point[0].shape)]


def _sum(node: affine.Sum, back: np.ndarray, _: Ends, point: Ends) -> list[np.ndarray]:
    shape, axis = point[0].shape, (node.axis or 0) + 1
    return [np.broadcast_to(np.expand_dims(back / (shape[axis] if node.mean else 1), axis), shape)]


def _take(node: routing.Take, back: np.ndarray, _: Ends, point: Ends) -> list[np.ndarray]:
    whole = np.zeros_like(point[0])
    np.add.at(
        whole.swapaxes(0, node.axis + 1), node.positions.array, back.swapaxes(0, node.axis + 1)
    )
    return [whole]


def _broadcast(node: routing.Broadcast, back: np.ndarray, _: Ends, point: Ends) -> list[np.ndarray]:
    ranked = (len(back), *[1] * (back.ndim - point[0].ndim), *point[0].shape[1:])
    spread = tuple(axis for axis, size in enumerate(ranked) if size != back.shape[axis])
    return [back.sum(spread).reshape(point[0].shape)]


def _concat(node: routing.Concat, back: np.ndarray, _: Ends, point: Ends) -> list[np.ndarray]:
    ends = np.cumsum([part.shape[node.axis + 1] for part in point[:-2]], dtype=int)
    return np.split(back, ends, node.axis + 1)


RULES: dict[type, Rule] = {
    Dense: lambda node, back, b, x: [back @ direct.dense_weights(node)[0]],
    Conv: _conv,
    Pointwise: _rescale,
    Product: lambda node, back, b, x: [back * (b[i] + x[i]) / 2 for i in (1, 0)],
    affine.Rescale: lambda node, back, b, x: [back * node.scale.array.astype(SINGLE)],
    affine.Add: lambda node, back, b, x: [back] * (len(x) - 1),
    affine.Sum: _sum,
    affine.Dropout: lambda node, back, b, x: [back],
    routing.Take: _take,
    routing.Reshape: lambda node, back, b, x: [back.reshape(x[0].shape)],
    routing.Broadcast: _broadcast,
    routing.Concat: _concat,
}


def deeplift(
    net: Network, x: Value, baseline: Value, index: Ints, dtype: Float
) -> Attribution | None:
    """None unless the network is from an array to an array, and the rows are few."""
    fits = isinstance(net.dom, Array) and isinstance(net.cod, Array) and len(index) <= _MOST_ROWS
    if not fits or not (line := direct_line(net, (x, baseline), _PASSES * len(index), dtype)):
        return None
    before, after = (line.wires([np.asarray(own, SINGLE)]) for own in (baseline, x))
    rows, ys = np.arange(len(index)), after[line.result].reshape(len(index), -1)
    index = np.where(
        index == LARGEST, ys.argmax(1), np.where(index < 0, index + ys.shape[1], index)
    )
    index = np.where((index >= 0) & (index < ys.shape[1]), index, -1)
    seed = (np.arange(ys.shape[1]) == index[:, None]).astype(SINGLE)
    multipliers = {line.result: seed.reshape(after[line.result].shape)}
    steps, _ = direct.lined_up(net) or ([], None)
    with np.errstate(all="ignore"):
        for wire, (node, reads) in reversed([*enumerate(steps, 1)]):
            if wire in multipliers:
                ends = ([side[i] for i in (*reads, wire)] for side in (before, after))
                backs = RULES[type(node)](node, multipliers.pop(wire), *ends)
                for read, back in zip(reads, backs, strict=True):
                    multipliers[read] = multipliers.get(read, 0) + back
        scores = multipliers[0] * (after[0] - before[0])
    return Attribution(
        scores, index, ys[rows, index], before[line.result].reshape(ys.shape)[rows, index]
    )
