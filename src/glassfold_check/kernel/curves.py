"""The activation functions, with their ranges, their slopes and the lines that bound them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold_check.kernel.intervals import OWN_ERROR, TINY, Box, Floats, hull

_SAMPLES = 16
STEEPEST = 1.1  # of every curve that has a finite `bend`


class Curve(NamedTuple):
    """A function of one number. It is either piecewise linear, or smooth with |f″| ≤ `bend`."""

    value: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    turns: tuple[float, ...] = ()  # the kinks, or else where the slope is 0
    bend: float = 0.0
    inflections: tuple[float, ...] = ()  # of a smooth curve: where f″ is 0
    is_exact: bool = False  # whether computing it rounds nothing
    # Of a convex or concave curve whose `bend` is infinite: the point that has a given slope.
    has_slope_at: Callable[[Floats], Floats] | None = None
    is_monotone: bool = False  # although it has turns

    def _points(self, x: Box, inner: tuple[Floats | float, ...]) -> list[Floats]:
        return [x.lower, x.upper, *(np.minimum(np.maximum(x.lower, at), x.upper) for at in inner)]

    def image(self, x: Box) -> Box:
        y = hull(*map(self.value, self._points(x, () if self.is_monotone else self.turns)))
        return y if self.is_exact else y.widened(OWN_ERROR * (1 + y.size))

    def slopes(self, x: Box) -> Box:
        """Bound the slope between any two different points of each interval."""
        if self.bend:
            slopes = hull(*map(self.slope, self._points(x, self.inflections)))
            return slopes.widened(OWN_ERROR * np.maximum(1, slopes.size))
        edges = [self.turns[0] - 2, *self.turns, self.turns[-1] + 2]
        pieces = self.slope(np.add(edges[:-1], edges[1:]) / 2)
        first = sum(1 * (x.lower >= kink) for kink in self.turns)
        last = np.maximum(first, sum(1 * (x.upper > kink) for kink in self.turns))
        return hull(pieces[first], pieces[(first + last) // 2], pieces[last])  # there are up to 3

    def offsets(self, x: Box, slopes: list[Floats]) -> list[Box]:
        """Bound `f(x) − slope · x` over each interval, for each of the slopes.

        A piecewise-linear function is extreme at an end or at a kink. A smooth one is sampled, and
        between samples that are h apart it is within `bend · h² / 8` of their chord. A convex or
        concave one is extreme at an end, or where it has that slope.
        """
        if self.has_slope_at:
            each = ((slope, self._points(x, (self.has_slope_at(slope),))) for slope in slopes)
            found = [hull(*(self.value(at) - slope * at for at in xs)) for slope, xs in each]
            sizes = (1 + self.image(x).size + abs(slope) * x.size for slope in slopes)
            return [box.widened(OWN_ERROR * size) for box, size in zip(found, sizes, strict=True)]
        if self.bend:
            shares = np.linspace(0, 1, _SAMPLES + 1).tolist()
            points = [x.lower * (1 - share) + x.upper * share for share in shares]
            step = 2 * x.radius / _SAMPLES + OWN_ERROR * x.size
            margin = np.minimum(self.bend * step**2 / 8, STEEPEST * step) + OWN_ERROR
        else:
            points, margin = self._points(x, self.turns), np.zeros(1)
        values = [*map(self.value, points)]
        return [
            hull(*(y - slope * at for at, y in zip(points, values, strict=True))).widened(
                margin + OWN_ERROR * (STEEPEST + abs(slope)) * x.size
            )
            for slope in slopes
        ]


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-np.maximum(x, -700)))


def _silu_slope(x: Floats) -> Floats:
    return sigmoid(x) * (1 + np.maximum(x, -700) * sigmoid(-x))


_SILU_LEAST, _SILU_STEEPEST = -1.278464542761074, 2.399357280515468
CURVES = {
    "relu": Curve(
        lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0), (0,), is_exact=True, is_monotone=True
    ),
    "abs": Curve(np.abs, lambda x: 2.0 * (x > 0) - 1, (0,), is_exact=True),
    "ramp": Curve(
        lambda x: x.clip(0, 1),
        lambda x: 1.0 * (x > 0) * (x < 1),
        (0, 1),
        is_exact=True,
        is_monotone=True,
    ),
    "leaky_relu": Curve(
        lambda x: np.maximum(x, 0.01 * x), lambda x: np.where(x > 0, 1, 0.01), (0,)
    ),
    "sigmoid": Curve(sigmoid, lambda x: sigmoid(x) * sigmoid(-x), (), 0.1, (0,)),
    "tanh": Curve(np.tanh, lambda x: 1 - np.tanh(x) ** 2, (), 0.77, (0,)),
    "exp": Curve(np.exp, np.exp, (), np.inf, has_slope_at=lambda m: np.log(m.clip(0))),
    "log": Curve(np.log, np.reciprocal, (), np.inf, has_slope_at=lambda m: 1 / m.clip(TINY)),
    "square": Curve(np.square, lambda x: 2 * x, (0,), np.inf, has_slope_at=lambda m: m / 2),
    "softplus": Curve(lambda x: np.logaddexp(0, x), sigmoid, (), 0.25),
    "silu": Curve(
        lambda x: x * sigmoid(x),
        _silu_slope,
        (_SILU_LEAST,),
        0.5,
        (-_SILU_STEEPEST, _SILU_STEEPEST),
    ),
}
