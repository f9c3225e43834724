"""Finds the ends of an interval that no rounding can pass, so that a tie such as `−relu(x) ≤ 0`
is decided, and so is a step function of whole numbers.

Rounding to nearest never reverses an order. So a sum or a product, however it is computed, is most
extreme at a corner of its operands' boxes. If no operation rounds at that corner, its exact value
there bounds every run.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.linear_maps import Diagonal, IdentityMap, LinearMap
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    GatherOp,
    MaxOp,
    Operation,
    ProductOp,
)
from glassfold.flat_graph.relaxations.scalings import RESCALING_TERMS
from glassfold.ndarrays import Bools, Floats

# A number is *short* if it is a multiple of 1/16. Sums of their products are exact in float32
# while the terms' sizes add up to less than 2²⁴ / 16².
_GRID, _MOST = 16, 2**16
_NEAR = 1e-2  # no rounding allowance that matters is a greater share of a box


def is_short(x: Floats) -> Bools:
    return np.rint(x * _GRID) == x * _GRID


def keeps_ties(node: Operation) -> bool:
    """Tell whether exact ends of a node's operands may give it exact ends too."""
    if isinstance(node, AffineOp):
        return bool(is_short(node.bias).all())
    if isinstance(node, ActivationOp):
        return node.function.is_exact
    return isinstance(node, GatherOp | MaxOp | ProductOp)


def sharpened(node: Operation, xs: Sequence[Box], y: Box, rounding: Rounding) -> Box:
    """Take the rounding allowance off each end of a node's interval `y` that needs none."""
    if isinstance(node, ProductOp):
        return y.cut(_of_product(xs[0], xs[1], rounding))
    if not isinstance(node, AffineOp):
        return y
    if isinstance(node.maps.exact, Diagonal) and node.terms != RESCALING_TERMS:
        return y  # a batch norm is not computed from its gain and its bias
    if not (are_short := _are_short(node.maps.exact) and node.divisor == 1):
        # Then only terms that are all 0 are exact, which is seldom worth finding out.
        gaps = np.minimum(abs(y.lower - node.bias), abs(y.upper - node.bias))
        if not (gaps <= _NEAR * rounding.size(y.magnitude)).any():
            return y
    flipped = [Box(x.upper, x.lower) for x in xs]
    return y.cut(Box(*(_at_corner(node, ends, are_short, rounding) for ends in (xs, flipped))))


@functools.lru_cache(256)
def _are_short(weights: LinearMap) -> bool:
    return bool(is_short(weights.weight).all())


def _at_corner(node: AffineOp, xs: Sequence[Box], are_short: bool, rounding: Rounding) -> Floats:
    """Return an affine node's value where the positive weights meet the lower ends of `xs` and the
    negative ones the upper ends, or NaN if that may be rounded."""
    weights = node.maps.exact
    rising, falling = weights.by_sign

    def marks(ends: list[Floats]) -> Floats:
        """Stack the sum of some ends, of their sizes, and a count of those that may round."""
        rounds = (~is_short(end) if are_short else end != 0 for end in ends)
        return np.array([sum(ends), sum(map(abs, ends)), sum(rounds)], float)

    lows, highs = marks([x.lower for x in xs]), marks([x.upper for x in xs])
    if not are_short:  # a tiny weight must not hide a term
        rising, falling = (replace(w, weight=np.sign(w.weight)) for w in (rising, falling))
    up = rising.apply(lows)
    down = 0 * up if isinstance(weights, IdentityMap) else falling.apply(highs)
    value, (size, roundings) = up[0] + down[0] + node.bias, up[1:] - down[1:]
    is_held = _is_normal(node.bias, rounding) & (node.bias == node.native_bias)
    is_small = is_short(node.bias) & (size + abs(node.bias) < _MOST)
    is_exact = (roundings == 0) & np.where(size == 0, is_held, is_small)
    if isinstance(weights, Diagonal) and are_short:  # a change of sign
        is_exact |= (abs(weights.weight) == 1) & (node.bias == 0) & _is_normal(value, rounding)
    return np.where(is_exact, value, np.nan)


def _is_normal(x: Floats, rounding: Rounding) -> Bools:
    return (x == 0) | (abs(x) >= rounding.tiny)


def _of_product(first: Box, second: Box, rounding: Rounding) -> Box:
    a, b = np.array([first.lower, first.upper])[:, None], np.array([second.lower, second.upper])
    corners = a * b
    is_exact = (a == 0) | (b == 0) | (is_short(a) & is_short(b) & (abs(corners) < _MOST))
    is_exact |= ((abs(a) == 1) | (abs(b) == 1)) & _is_normal(corners, rounding)
    error = np.where(is_exact, 0, rounding.share(1) * rounding.size(corners))
    return Box((corners - error).min((0, 1)), (corners + error).max((0, 1)))
