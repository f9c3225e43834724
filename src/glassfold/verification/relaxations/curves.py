"""The shape of each activation, from which its range and the lines around it follow."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.ndarrays import Floats
from glassfold.verification.boxes import Box, Numbers, Rounding, held_still, hull, namespace
from glassfold.verification.relaxations.derivatives import derivative, value

CONVEX, STRAIGHT, CONCAVE = 1, 0, -1
ROUNDINGS = 16  # an activation's error, in roundings of its `Curve.scale`
_HALVINGS, _GRID = 30, np.linspace(0, 1, 8)


@final
@dataclass(frozen=True)
class Curve:
    """`pieces` says how a function bends before, between and after its `joints`."""

    joints: tuple[float, ...]
    pieces: tuple[int, ...]
    # The size of its error, from |x| and |f(x)|; None if it is exact.
    scale: Callable[[Numbers, Numbers], Numbers] | None
    turn: float | None = None  # where it is least, if it falls and then rises
    is_positive: bool = False  # even as it is computed
    is_defined: Callable[[Box], Numbers] | None = None
    # Where a concave piece has a slope, if a formula says so. A convex one has it at minus that.
    touch: Callable[[Numbers], Numbers] | None = None
    phase: float | None = None  # of a wave, which is sin(x + phase) and has no end of pieces


def _relative(x: Numbers, y: Numbers) -> Numbers:
    return y


def _absolute(x: Numbers, y: Numbers) -> Numbers:
    return 1 + y


def _gated(x: Numbers, y: Numbers) -> Numbers:
    return 1 + x + y


def _tanh_touch(slope: Numbers) -> Numbers:
    xp = namespace(slope)
    return xp.arccosh(1 / xp.sqrt(xp.clip(slope, 1e-30, 1)))


# The slope left of 0. To the right it is 1.
RELU_LIKE = {"relu": 0.0, "leaky_relu": 0.01, "abs": -1.0}
_S_SHAPED, _DIPPED, _SILU_JOINT = (CONVEX, CONCAVE), (CONCAVE, CONVEX, CONCAVE), 2.3993572805154675
CURVES = {
    "relu": Curve((0.0,), (STRAIGHT, STRAIGHT), None),
    "leaky_relu": Curve((0.0,), (STRAIGHT, STRAIGHT), _relative),
    "elu": Curve((0.0,), (CONVEX, STRAIGHT), _absolute),
    "gelu": Curve((-math.sqrt(2), math.sqrt(2)), _DIPPED, _gated, -0.7517915246935645),
    "silu": Curve((-_SILU_JOINT, _SILU_JOINT), _DIPPED, _gated, -1.2784645427610738),
    "softplus": Curve((), (CONVEX,), _absolute),
    "sigmoid": Curve((0.0,), _S_SHAPED, _absolute, touch=lambda m: 2 * _tanh_touch(4 * m)),
    "tanh": Curve((0.0,), _S_SHAPED, _absolute, touch=_tanh_touch),
    "erf": Curve((0.0,), _S_SHAPED, _absolute),
    "ramp": Curve((0.0, 0.5, 1.0), (STRAIGHT,) * 4, None),  # the slope is read off at 0.5
    "abs": Curve((0.0,), (STRAIGHT, STRAIGHT), None, 0.0),
    "square": Curve((), (CONVEX,), _relative, 0.0, is_positive=True, touch=lambda m: -m / 2),
    "sqrt": Curve((), (CONCAVE,), _relative, is_positive=True),
    "reciprocal": Curve(
        (0.0,), (CONCAVE, CONVEX), _relative, is_defined=lambda x: (x.lower > 0) | (x.upper < 0)
    ),
    "exp": Curve(
        (),
        (CONVEX,),
        lambda x, y: (1 + namespace(x).minimum(x, 800)) * y,
        is_positive=True,
        touch=lambda m: -namespace(m).log(namespace(m).maximum(m, 0)),
    ),
    "log": Curve((), (CONCAVE,), _absolute),
    "sin": Curve((), (), _gated, phase=0.0),
    "cos": Curve((), (), _gated, phase=math.pi / 2),
}


def _image(name: str, x: Box) -> Box:
    curve, xp = CURVES[name], x.xp
    if curve.phase is not None:
        return _offsets(name, x, *[xp.zeros_like(x.lower)] * 2)
    first, last = value(name, x.lower), value(name, x.upper)
    if curve.turn is not None:
        return hull(first, last, value(name, xp.clip(curve.turn, x.lower, x.upper)))
    if (is_defined := curve.is_defined) is None:
        return Box(first, last)
    return hull(first, last).mapped(lambda end: xp.where(is_defined(x), end, np.nan))


def error(name: str, x: Box, rounding: Rounding) -> Numbers:
    """How far the computed function may lie from the true one, anywhere in the box."""
    scale = CURVES[name].scale
    if scale is None:
        return x.xp.zeros_like(x.lower)
    return rounding.share(ROUNDINGS) * rounding.size(scale(x.magnitude, _image(name, x).magnitude))


def image(name: str, x: Box, rounding: Rounding) -> Box:
    if CURVES[name].scale is None:
        return _image(name, x)
    y = _image(name, x).widened(error(name, x, rounding))
    return rounding.checked(
        Box(x.xp.maximum(y.lower, 0), y.upper) if CURVES[name].is_positive else y
    )


def steepness(name: str, x: Box) -> Box:
    """The slopes that a function has in a box. Within a piece, its slope only rises or falls."""
    curve = CURVES[name]
    if curve.phase is not None:
        turned = _image("cos" if name == "sin" else "sin", x)
        return turned if name == "sin" else Box(-turned.upper, -turned.lower)
    marks = [x.lower, *(x.xp.clip(joint, x.lower, x.upper) for joint in curve.joints), x.upper]
    middles = [a / 2 + b / 2 for a, b in itertools.pairwise(marks)]
    # At a kink the derivative is that of one side only, so a straight piece is read in its middle.
    points = middles if set(curve.pieces) == {STRAIGHT} else marks + middles
    slopes, y = hull(*(derivative(name, at) for at in points)), _image(name, x)
    return slopes.mapped(lambda end: x.xp.where(x.xp.isnan(y.magnitude), np.nan, end))


def _stacked(values: ArrayLike, like: Numbers) -> Floats:
    """Constants along a new first axis, to broadcast against `like[None]`."""
    return np.reshape(values, (-1,) + (1,) * like.ndim).astype(like.dtype)


class Lines(NamedTuple):
    """Three lines on one side of a curve, by rising slope. Any mixture of them is one too."""

    slopes: Numbers
    offsets: Numbers
    knot: Numbers  # the alpha of the second
    start: Numbers  # the alpha to start from

    def at(self, alpha: Numbers) -> tuple[Numbers, Numbers]:
        where, is_early = namespace(self.slopes).where, alpha < self.knot
        share = where(is_early, alpha / self.knot, (alpha - self.knot) / (1 - self.knot))

        def mixed(three: Numbers) -> Numbers:
            first, last = (where(is_early, three[i], three[i + 1]) for i in (0, 1))
            return first + share * (last - first)

        return mixed(self.slopes), mixed(self.offsets)


class Surrounded(NamedTuple):
    below: Lines
    above: Lines
    size: Numbers  # of the terms of any of these inequalities


def surrounded(name: str, x: Box, rounding: Rounding) -> Surrounded:
    """Lines below and above the function, true or computed."""
    (span, usual), xp = _slopes(name, x), x.xp
    start = (usual - span.lower) / xp.where(span.radius > 0, span.upper - span.lower, 1)
    knot = xp.where(abs(start - 0.5) < 0.45, start, 0.5)
    slopes = xp.stack([span.lower, span.between(knot), span.upper], 1)
    offsets = _offsets(name, x[None], slopes[0], slopes[1])
    margin = error(name, x, rounding)
    # The error of the function's derivative decides where a line is thought to touch it.
    size = image(name, x, rounding).magnitude + margin / rounding.share(1)
    return Surrounded(
        Lines(slopes[0], offsets.lower - margin[None], knot[0], start[0]),
        Lines(slopes[1], offsets.upper + margin[None], knot[1], start[1]),
        size + (1 + 2 * abs(slopes).max((0, 1))) * x.magnitude,
    )


def _slopes(name: str, x: Box) -> tuple[Box, Numbers]:
    """For the line below and the line above: the slopes worth trying, and the one to start with.

    The line that is closest at a point follows the lowest, or highest, chord across that point.
    If that chord joins the two ends, no other slope is better anywhere. That point is not the
    centre, but nearer the end where the bound will be tested.
    """
    curve, width, xp = CURVES[name], x.upper - x.lower, x.xp
    inset = x.widened(-width / 1024)  # so that a corner at an end does not count
    marks = [xp.clip(joint, inset.lower, inset.upper) for joint in curve.joints]
    steepness = derivative(name, xp.stack([inset.lower, inset.upper, *marks]))
    values = value(name, x.lower[None] + _stacked(_GRID, width) * width[None])
    rises, heights = xp.tensordot(_CHORDS.astype(width.dtype), values, 1)
    heights *= _stacked([1, -1], heights[0])
    best, epsilon = heights.argmin(1, keepdims=True), float(np.finfo(width.dtype).eps)
    is_wide = (width > 64 * epsilon * x.magnitude)[None]
    rise = xp.take_along_axis(rises, best, 1)[:, 0]
    usual = xp.where(is_wide, rise / xp.where(is_wide, width[None], 1), steepness[:1])
    is_free = heights[:, 0] - heights.min(1) > 16 * epsilon * abs(values).max(0, keepdims=True)
    least, most = steepness.min(0, keepdims=True), steepness.max(0, keepdims=True)
    span = Box(xp.minimum(least, usual), xp.maximum(most, usual))
    return span.mapped(lambda end: xp.where(is_free, end, usual)), usual


def _chords(point: float) -> Floats:
    """The rise and the height at `point` of each chord across it, as weights on the grid's
    values. The first chord joins the two ends."""
    pairs = itertools.product(np.flatnonzero(point > _GRID), np.flatnonzero(point < _GRID)[::-1])
    left, right = np.array([*pairs]).T
    picks = np.eye(len(_GRID))
    rise = (picks[right] - picks[left]) / (_GRID[right] - _GRID[left])[:, None]
    return np.stack([rise, picks[left] + rise * (point - _GRID[left])[:, None]])


_CHORDS = np.stack([_chords(0.3), _chords(0.7)], 1)


def _offsets(name: str, x: Box, below: Numbers, above: Numbers) -> Box:
    """The least of `f(x) − below · x` and the greatest of `f(x) − above · x`, for any slopes.

    Each lies at the end of a piece, or where a piece that bends toward the line has its slope.
    """
    curve, xp = CURVES[name], namespace(x.lower, below)
    marks = [x.lower, *(xp.clip(joint, x.lower, x.upper) for joint in curve.joints), x.upper]
    values = [value(name, mark) for mark in marks]
    lows, highs = (
        [y - m * at for at, y in zip(marks, values, strict=True)] for m in (below, above)
    )
    if curve.phase is not None:
        for found, bend, slope in (lows, CONVEX, below), (highs, CONCAVE, above):
            found += [value(name, at) - slope * at for at in _crests(x, curve.phase, bend, slope)]
    if bent := [i for i, bend in enumerate(curve.pieces) if bend]:
        bends = [curve.pieces[i] for i in bent]
        slope = xp.stack([below if bend == CONVEX else above for bend in bends])
        piece = Box(*(xp.stack([marks[i + side] for i in bent]) for side in (0, 1)))
        signs = _stacked(bends, below)
        touch = piece.between(_touching(name, signs, *held_still((piece, slope), slope)))
        # Such a piece stays behind its tangent, so a point that is found roughly costs little.
        excess = signs * (derivative(name, touch) - slope)
        missed = held_still(excess * (touch - piece.corner(excess)), slope)
        for bend, gap, miss in zip(bends, value(name, touch) - slope * touch, missed, strict=True):
            (lows if bend == CONVEX else highs).append(gap - bend * miss)
    return Box(functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs))


def _touching(name: str, bend: Numbers, piece: Box, slope: Numbers) -> Numbers:
    """The share of the way along a piece at which the function has the slope."""
    xp, width = namespace(slope), piece.upper - piece.lower
    if (touch := CURVES[name].touch) is not None:
        return xp.clip((-bend * touch(slope) - piece.lower) / xp.where(width > 0, width, 1), 0, 1)

    def halved(bracket: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        share, step = bracket
        is_past = bend * (derivative(name, piece.lower + share * width) - slope) > 0
        return xp.where(is_past, share - step, share + step), step / 2

    middle = xp.full_like(slope, 0.5), xp.asarray(0.25, slope.dtype)
    if xp is np:
        return functools.reduce(lambda bracket, _: halved(bracket), range(_HALVINGS), middle)[0]
    import jax

    return jax.lax.fori_loop(0, _HALVINGS, lambda _, bracket: halved(bracket), middle)[0]


def _crests(x: Box, phase: float, bend: int, slope: Numbers) -> list[Numbers]:
    """The first and the last point of the box where a wave has the slope, and bends that way.
    The points between them are evenly spaced, so none lies further from a line than both."""
    xp, period = namespace(x.lower, slope), 2 * math.pi
    one = held_still(-bend * xp.arccos(xp.clip(slope, -1, 1)) - phase, slope)
    turns = xp.ceil((x.lower - one) / period), xp.floor((x.upper - one) / period)
    return [xp.clip(one + period * turn, x.lower, x.upper) for turn in turns]
