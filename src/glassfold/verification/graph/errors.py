"""How far a node's computed value may lie from its true one."""

from collections.abc import Sequence

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.verification.boxes import Box, Rounding
from glassfold.verification.graph.nodes import Activation, Affine, Gather, Node, Product
from glassfold.verification.relaxations import curves


def own_error(node: Node, xs: Sequence[Box], rounding: Rounding) -> Floats:
    """Of an affine node, an activation or a product; or of a table's entry, which may be flushed."""
    if isinstance(node, Affine):
        sizes = node.term_sizes(xs, rounding)
        return np.where(sizes * node.divisor < rounding.most, node.share * sizes, np.nan)
    if isinstance(node, Activation):
        return curves.error(node.function, xs[0], rounding)
    if isinstance(node, Product):
        return rounding.share(1) * rounding.size(xs[0].magnitude * xs[1].magnitude)
    return np.full((len(xs[0].lower), node.size), rounding.tiny)


def carried_error(
    node: Node, xs: Sequence[Box], errors: Sequence[Floats], rounding: Rounding
) -> Floats:
    """With what the `errors` of its operands become. The boxes hold both values of each operand."""
    if isinstance(node, Gather):
        return node.evaluate(errors)
    carried: Floats | float = 0.0
    if isinstance(node, Affine):
        carried = node.maps.absolute.apply(sum(errors[1:], errors[0]))
    elif isinstance(node, Activation):
        carried = curves.steepness(node.function, xs[0]).magnitude * errors[0]
    elif isinstance(node, Product):
        carried = xs[0].magnitude * errors[1] + xs[1].magnitude * errors[0]
    return carried * (1 + 1e-9) + own_error(node, xs, rounding)
