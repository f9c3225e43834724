"""Forward-mode LiRPA (Xu et al., 2020), also called symbolic interval analysis (Wang et al., 2018).

Each value is bounded by two linear functions of the inputs that vary. That is looser than CROWN,
but bounds a whole layer for the price of two forward passes for each such input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.operations import AffineOp, GatherOp
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.bounding.envelopes import Envelope

_TINY = float(np.finfo(float).tiny)  # covers what the coefficients lose to underflow


class Form(NamedTuple):
    """Lower and upper bounds on a node, `centre ± radius`, that are linear in the inputs that vary.

    Both arrays are (1 + those inputs) × rows × entries: a constant, and then a coefficient for each
    input, which is scaled to run from −1 to 1. In this module, `share` is a float64 coefficient's
    rounding error, as a fraction of the magnitude of its terms.
    """

    centre: Floats
    radius: Floats

    @staticmethod
    def of(box: Box, free: Ints, share: float, is_input: bool) -> "Form":
        centre, radius = np.zeros((2, 1 + len(free), *box.lower.shape))
        centre[0], radius[0] = box.centre, box.radius
        if is_input:
            slots, rows = np.indices(free.shape)
            centre[1 + slots, rows, free], radius[0, rows, free] = box.radius[rows, free], 0
        radius[0] += share * box.magnitude + _TINY
        return Form(centre, radius)

    @property
    def size(self) -> Floats:
        return abs(self.centre).sum(0) + abs(self.radius).sum(0)

    def concretise(self, share: float) -> Box:
        lower, upper = self.centre - self.radius, self.centre + self.radius
        ends = lower[0] - abs(lower[1:]).sum(0), upper[0] + abs(upper[1:]).sum(0)
        return Box(*ends).widened(share * self.size + _TINY)


def through_gather(node: GatherOp, xs: Sequence[Form]) -> Form:
    return Form(*(node.evaluate(side) for side in zip(*xs, strict=True)))


def through_affine(node: AffineOp, xs: Sequence[Form], error: Floats, share: float) -> Form:
    """Carry forward-mode linear bounds through an affine node, which may round by `error`."""
    centre, radius = (np.sum(side, 0) for side in zip(*xs, strict=True))
    for x in xs:
        radius[0] += share * x.size + _TINY
    centre, radius = node.maps.exact.apply(centre), node.maps.absolute.apply(radius)
    centre[0] += node.bias
    radius[0] += error + _TINY
    return Form(centre, radius)


def through_relaxation(envelope: Envelope, xs: Sequence[Form], share: float) -> Form:
    """Carry forward-mode linear bounds through a nonlinear node, using its starting relaxation. The
    sign of each slope selects the operand's lower or upper bound."""
    (slopes, offsets), collect = envelope.start, envelope.node.collect
    lower, upper, size = np.zeros(1), np.zeros(1), abs(offsets).sum(0)
    for below, above, x in zip(*slopes, xs, strict=True):
        lower = lower + collect(below * x.centre - abs(below) * x.radius)
        upper = upper + collect(above * x.centre + abs(above) * x.radius)
        size = size + collect((abs(below) + abs(above)) * x.size)
    lower[0] += offsets[0]
    upper[0] += offsets[1]
    centre, radius = lower / 2 + upper / 2, upper / 2 - lower / 2
    radius[0] += share * size + _TINY
    return Form(centre, radius)
