"""A node's relaxation as CROWN uses it: coefficients go back through it, and a point forward.

Each query mixes its own planes. Its `alphas` say, for each entry, how far to turn from the starting
planes toward each of the others. They are at least 0 and add up to at most 1.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.verification.graph.nodes import Across, Nonlinear, joined
from glassfold.verification.relaxations.planes import Planes, Relaxation

BELOW, ABOVE = 0, 1


class Plane(NamedTuple):
    """One plane, or the change from one to another."""

    side: int
    slopes: tuple[Floats, ...]
    offset: Floats | None


def _flat(values: Floats) -> Floats:
    return values.reshape(len(values), -1)


def _sides(planes: Planes) -> tuple[Plane, Plane]:
    (below, above, _), offset, _ = planes
    return (
        Plane(BELOW, tuple(map(_flat, below)), _flat(offset.lower)),
        Plane(ABOVE, tuple(map(_flat, above)), _flat(offset.upper)),
    )


@final
class Envelope:
    def __init__(self, node: Nonlinear, relaxation: Relaxation, own_share: float) -> None:
        self.node, self.relaxation = node, relaxation
        self.first = relaxation.planes(relaxation.start)
        charged = self.first.offset.widened(own_share * self.first.size)
        self.start = _sides(self.first._replace(offset=charged))

    @functools.cached_property
    def turns(self) -> list[list[Plane]]:
        """For each of the other planes, how it differs on the sides where it does."""
        found = []
        for alpha in self.relaxation.others():
            found.append(own := list[Plane]())
            for old, new in zip(
                _sides(self.first), _sides(self.relaxation.planes(alpha)), strict=True
            ):
                slopes = tuple(map(np.subtract, new.slopes, old.slopes))
                offset = np.subtract(new.offset, old.offset)
                if offset.any() or any(map(np.any, slopes)):
                    own.append(Plane(new.side, slopes, offset if offset.any() else None))
        return found

    def pull(self, a: Floats, alphas: Floats | None) -> tuple[Floats, list[Floats]]:
        """The constant that `a` leaves behind, and its coefficients on the operands. A positive
        coefficient takes the plane below, and a negative one the plane above."""
        by_side = np.maximum(a, 0), np.minimum(a, 0)
        terms = [(by_side[plane.side], plane) for plane in self.start]
        if alphas is not None:
            for alpha, turn in zip(alphas, self.turns, strict=True):
                terms += [(by_side[plane.side] * alpha, plane) for plane in turn]
        constant = sum(np.vecdot(c, plane.offset) for c, plane in terms if plane.offset is not None)
        pulled = [self.node.spread(terms[0][0]) * slope for slope in self.start[0].slopes]
        for c, plane in terms[1:]:
            for total, slope in zip(pulled, plane.slopes, strict=True):
                total += self.node.spread(c) * slope
        if (weights := self.first.slopes.weights) is not None:
            assert isinstance(self.node, Across)
            pulled[0] -= joined(weights * self.node.parted(pulled[0]).sum(-2, keepdims=True))
        return constant, pulled  # type: ignore[return-value]

    def push(self, xs: Sequence[Floats], a: Floats, alphas: Floats) -> tuple[Floats, Floats]:
        """The height at `xs` of the planes that `a` takes, and the bound's gradient in the alphas."""
        if (weights := self.first.slopes.weights) is not None:
            assert isinstance(self.node, Across)
            parts = self.node.parted(xs[0])
            xs = [joined(parts - (weights * parts).sum(-2, keepdims=True))]

        def height(plane: Plane) -> Floats:
            terms = plane.slopes[0] * xs[0]
            for slope, x in zip(plane.slopes[1:], xs[1:], strict=True):
                terms += slope * x
            terms = self.node.collected(terms)
            return terms if plane.offset is None else terms + plane.offset

        is_above = a < 0
        y, gradient = np.where(is_above, *map(height, self.start[::-1])), np.zeros_like(alphas)
        for alpha, turn, own in zip(alphas, self.turns, gradient, strict=True):
            for plane in turn:
                own += height(plane) * (is_above if plane.side == ABOVE else ~is_above)
            y += alpha * own
        return y, gradient * a

    def gaps(self) -> list[Floats]:
        return [_flat(gap) for gap in self.relaxation.gaps()]
