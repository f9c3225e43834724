"""Applies a nonlinear node's linear relaxation, backward to CROWN's coefficients or forward to a
point.

Each function being bounded has its own blend of the node's linear bounds ("planes"). Its `alphas`
give, for each entry, the weight of each alternative to the starting bounds. They are at least 0,
and add up to at most 1.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.operations import NonlinearOp, is_relu
from glassfold.flat_graph.relaxations.planes import Planes, Relaxation
from glassfold.ndarrays import Floats

_EPSILON = float(np.finfo(float).eps)


class Stack(NamedTuple):
    """The slopes and intercepts of several linear bounds on a node, or of the differences between
    such bounds, stacked along the first axis."""

    slopes: Floats  # planes × operands × rows × entries
    offsets: Floats  # planes × rows × entries

    @staticmethod
    def of(planes: Planes) -> "Stack":
        """Stack a node's linear lower bound and its linear upper bound, in that order."""
        (below, above, _), offset, _ = planes
        slopes, offsets = np.array([below, above]), np.array([offset.lower, offset.upper])
        return Stack(
            slopes.reshape(*slopes.shape[:3], -1), offsets.reshape(2, len(offset.lower), -1)
        )


@final
class Envelope:
    def __init__(self, node: NonlinearOp, relaxation: Relaxation, slack: float) -> None:
        self.node, self.relaxation = node, relaxation
        self.first = relaxation.planes(relaxation.start)
        charged = self.first.offset.widened(slack * self.first.size)
        self.start = Stack.of(self.first._replace(offset=charged))

    def first_alphas(self, a: Floats) -> Floats:
        return np.zeros((len(self.relaxation.others()), *a.shape))

    @functools.cached_property
    def _choices(self) -> tuple[Stack, int]:
        """The linear bounds that the parameters α blend: the node's starting bounds, and each
        alternative minus those. The integer is 1 if only the lower bound has alternatives, as for a
        ReLU, and otherwise 2."""
        first = Stack.of(self.first)
        others = [Stack.of(self.relaxation.planes(alpha)) for alpha in self.relaxation.others()]
        turns = [Stack(*map(np.subtract, other, first)) for other in others]
        sides = 1 + any(part[1].any() for turn in turns for part in turn)
        parts = zip(self.start, *((part[:sides] for part in turn) for turn in turns), strict=True)
        return Stack(*map(np.concatenate, parts)), sides

    def pull(self, a: Floats, alphas: Floats | None) -> tuple[Floats, Floats]:
        """Back-substitute the coefficients `a` through the node, and return a constant and each
        operand's coefficients. A positive coefficient uses the linear lower bound, and a negative
        one the upper."""
        planes, sides = (self.start, 0) if alphas is None else self._choices
        shares = np.empty((len(planes.offsets), *a.shape))
        np.subtract(a, np.maximum(a, 0, out=shares[0]), out=shares[1])
        if alphas is not None:
            turned = shares[2:].reshape(len(alphas), sides, *a.shape)
            np.multiply(alphas[:, None], shares[:sides], out=turned)
        constant = np.vecdot(shares, planes.offsets[:, None]).sum(0)
        return constant, np.einsum("pqrn,porn->oqrn", self.node.spread(shares), planes.slopes)

    def push(self, xs: Sequence[Floats], a: Floats, alphas: Floats) -> tuple[Floats, Floats]:
        """Evaluate the node's linear relaxation at the operands `xs`, using the lower or upper
        bound as the sign of `a` selects. Return that value, and the gradient of `a · value` in
        `alphas`."""
        planes, sides = self._choices
        terms = planes.slopes[:, 0, None] * xs[0]
        for operand in range(1, len(xs)):
            terms += planes.slopes[:, operand, None] * xs[operand]
        heights, is_above = self.node.collect(terms) + planes.offsets[:, None], a < 0
        if sides == 2:
            heights = heights[::2] + is_above * (heights[1::2] - heights[::2])
            y, turns = heights[0], heights[1:]
        else:
            y, turns = heights[0] + is_above * (heights[1] - heights[0]), heights[2:] * ~is_above
        return y + np.einsum("kqrn,kqrn->qrn", alphas, turns), turns * a

    def costs(self, a: Floats, error: Floats) -> list[Floats]:
        """Score each operand's entries for branching, as `branching.split_costs` describes. `error`
        is how far each output is from the node's function at the relaxed problem's solution. A ReLU
        loses most under its chord, which is used where the coefficient is negative."""
        spread = self.node.spread
        weight = spread(np.maximum(-a, a / 4) if is_relu(self.node) else abs(a)) + _EPSILON
        gaps = (gap.reshape(len(gap), -1) for gap in self.relaxation.gaps())
        error, size = spread(error), spread(abs(a))
        return [np.array([g * weight, (error + g / 20) * (g > 0) * weight, size]) for g in gaps]
