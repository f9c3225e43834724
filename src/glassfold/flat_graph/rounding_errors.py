"""Bounds on how far a node's computed value may lie from its exact one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.linear_maps import Diagonal
from glassfold.flat_graph.operations import ActivationOp, AffineOp, GatherOp, Operation, ProductOp
from glassfold.flat_graph.relaxations import curves
from glassfold.flat_graph.relaxations.scalings import RESCALING_TERMS, TERM_ROUNDINGS
from glassfold.ndarrays import Floats


def _affine_error(node: AffineOp, xs: Sequence[Box], rounding: Rounding) -> Floats:
    """Bound an affine node's rounding error, counting only the terms that can round. This is
    tighter than the general bound, `node.share`, which matters because a steep piecewise-linear
    encoding after the node magnifies any overestimate."""
    sizes, weights = node.term_sizes(xs, rounding), node.maps.exact
    if not isinstance(weights, Diagonal):  # adding 0 rounds nothing
        reads = replace(weights, weight=1.0 * (weights.weight != 0))
        terms = np.minimum(len(xs) * reads.apply(np.ones((1, xs[0].lower.shape[1]))), node.terms)
        error = node.share * sizes * (terms + TERM_ROUNDINGS) / (node.terms + TERM_ROUNDINGS)
    elif node.terms == RESCALING_TERMS and np.all(weights.weight == 1):  # one sum, of a constant
        bias, held = node.bias[None], node.bias[None].astype(rounding.network)
        sums = xs[0].mapped(lambda end: end + bias).magnitude + abs(bias - held)
        error = abs(bias - held) + rounding.share(1) * (sums + 3 * rounding.floor)
    else:
        error = node.share * sizes
    return np.where(sizes * node.divisor < rounding.most, error, np.nan)


def local_error(node: Operation, xs: Sequence[Box], rounding: Rounding) -> Floats:
    """Bound the rounding error that a node itself adds, if its operands are exact. A node that does
    no arithmetic is charged only for flushing a subnormal number to zero."""
    if isinstance(node, AffineOp):
        return _affine_error(node, xs, rounding)
    if isinstance(node, ActivationOp):
        return curves.error(node.function, xs[0], rounding)
    if isinstance(node, ProductOp):
        return rounding.share(1) * rounding.size(xs[0].magnitude * xs[1].magnitude)
    return np.full((len(xs[0].lower), node.size), rounding.tiny)


def carried_error(
    node: Operation, xs: Sequence[Box], errors: Sequence[Floats], rounding: Rounding
) -> Floats:
    """Bound a node's total rounding error: its own, plus what its operands' `errors` cause. The
    boxes `xs` must contain both the exact and the computed operands."""
    if isinstance(node, GatherOp):
        return node.evaluate(errors)
    carried: Floats | float = 0.0
    if isinstance(node, AffineOp):
        carried = node.maps.absolute.apply(sum(errors[1:], errors[0]))
    elif isinstance(node, ActivationOp):
        carried = curves.bound_slope(node.function, xs[0]).magnitude * errors[0]
    elif isinstance(node, ProductOp):
        carried = xs[0].magnitude * errors[1] + xs[1].magnitude * errors[0]
    return carried * (1 + 1e-9) + local_error(node, xs, rounding)
