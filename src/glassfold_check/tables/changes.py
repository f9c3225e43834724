"""The nodes that bound the change in a value between two runs of a network."""

from dataclasses import dataclass

import numpy as np

from glassfold_check.kernel.curves import CURVES, Curve
from glassfold_check.kernel.graph import Image, Node, Planes
from glassfold_check.kernel.intervals import OWN_ERROR, TINY, Bools, Box, Floats, Ints, hull
from glassfold_check.kernel.nodes import mixture
from glassfold_check.kernel.parts import Parts


@dataclass(frozen=True, eq=False)
class Change(Node):
    """The change in `f(z)` between two runs. By the mean value theorem it is `s·Δz`, for a slope s
    that f has between the two values of z. The operands are those two values, and Δz. If they are
    one value, this is the chain rule."""

    curve: Curve

    def slopes(self, z: Box, other: Box) -> Box:
        if self.curve is not CURVES["relu"]:
            return self.curve.slopes(hull(z.lower, z.upper, other.lower, other.upper))
        # ReLU is convex, so the slope between two points rises with each.
        lower, upper = (
            (top := np.maximum(np.maximum(a, b), 0)) / (top - np.minimum(np.minimum(a, b), 0))
            for a, b in ((z.lower, other.lower), (z.upper, other.upper))
        )
        is_on = np.minimum(z.lower, other.lower) >= 0
        upper = np.minimum(np.fmax(upper * (1 + OWN_ERROR), 0), 1)  # 0 / 0 is taken from the left
        return Box(np.where(is_on, upper, np.fmax(lower * (1 - OWN_ERROR), 0)), upper)

    def image(self, xs: list[Box], parts: Parts) -> Image:
        s, x = self.slopes(*xs[:2]), xs[2]
        y = hull(s.lower * x.lower, s.lower * x.upper, s.upper * x.lower, s.upper * x.upper)
        return Image(y.widened(OWN_ERROR * y.size), 0.0, y.size)

    def planes(self, xs: list[Box], slopes: Floats | None) -> Planes:
        """The least `s·Δz` is concave in Δz and the greatest is convex, so chords bound them."""
        s, x, zeros = self.slopes(*xs[:2]), xs[2], [np.zeros(xs[2].lower.shape)] * 2
        rise, fall = np.maximum(x.upper, 0), np.maximum(-x.lower, 0)
        share, spread = rise / np.maximum(rise + fall, TINY), s.upper - s.lower
        height = spread * share * fall + 2 * OWN_ERROR * s.size * x.size * (spread > 0)
        below, above = s.upper - share * spread, s.lower + share * spread
        return Planes([*zeros, below], [*zeros, above], -height, height)

    def loose(self, xs: list[Box]) -> list[tuple[Ints, Bools]]:
        s = self.slopes(*xs[:2])
        return [(self.operands[2], (s.lower < s.upper) & (xs[2].lower < xs[2].upper))]


@dataclass(frozen=True, eq=False)
class MaxChange(Change):
    """The change in `q + f(p − q)`, which is `s·Δp + (1 − s)·Δq`. The operands are the two values
    of `p − q`, then Δp and Δq."""

    def image(self, xs: list[Box], parts: Parts) -> Image:
        slopes, (p, q), ends = self.slopes(*xs[:2]), xs[2:], list[Floats]()
        for s in slopes.lower, slopes.upper:
            first, second = (hull(m * x.lower, m * x.upper) for m, x in ((s, p), (1 - s, q)))
            ends.append(
                first.lower + second.lower - OWN_ERROR * (abs(first.lower) + abs(second.lower))
            )
            ends.append(
                first.upper + second.upper + OWN_ERROR * (abs(first.upper) + abs(second.upper))
            )
        return Image(hull(*ends))

    def planes(self, xs: list[Box], slopes: Floats | None) -> Planes:
        p, q = xs[2:]
        lead = Box(p.lower - q.upper, p.upper - q.lower).widened(OWN_ERROR * (p.size + q.size))
        below, above, low, high = super().planes([*xs[:2], lead], None)
        return mixture(2, below[2], above[2], low, high, q)


@dataclass(frozen=True, eq=False)
class RoundingChange(Node):
    """What rounding adds to the change in a node between two runs. The operands are the node in
    each run, and then any changes in what it reads. If there are such and all are 0, it computes
    the same from the same, and adds nothing."""

    def image(self, xs: list[Box], parts: Parts) -> Image:
        error = (parts.errors[:, self.operands[0]] + parts.errors[:, self.operands[1]]) * (
            1 + OWN_ERROR
        )
        if xs[2:]:
            error *= np.any([x.size.any(1) for x in xs[2:]], axis=0)[:, None]
        return Image(Box(-error, error))
