"""Intervals and linear bounds for an activation, derived from its curvature."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from glassfold.flat_graph.activations import CONCAVE, CONVEX, FUNCTIONS, STRAIGHT, ScalarFunction
from glassfold.flat_graph.boxes import Box, Numbers, Rounding, hull, namespace, stop_gradient
from glassfold.ndarrays import Floats

_HALVINGS, _GRID = 30, np.linspace(0, 1, 8)


def _image(f: ScalarFunction, x: Box) -> Box:
    xp = x.xp
    if f.phase is not None:
        return _offsets(f, x, *[xp.zeros_like(x.lower)] * 2)
    first, last = f(x.lower), f(x.upper)
    if f.minimum_at is not None:
        return hull(first, last, f(xp.clip(f.minimum_at, x.lower, x.upper)))
    if (is_continuous := f.is_continuous_on(x)) is None:
        return Box(first, last)
    return hull(first, last).mapped(lambda end: xp.where(is_continuous, end, np.nan))


def error(f: ScalarFunction, x: Box, rounding: Rounding) -> Numbers:
    """Bound the rounding error of computing the activation `f`, at any input in the box."""
    if f.is_exact:
        return x.xp.zeros_like(x.lower)
    scale = f.error_scale(x.magnitude, _image(f, x).magnitude)
    return rounding.share(f.roundings) * rounding.size(scale)


def image(f: ScalarFunction, x: Box, rounding: Rounding) -> Box:
    if f.is_step:  # a number next to 0 may be flushed to it
        lower = x.xp.where((x.lower > 0) & (x.lower < rounding.tiny), 0, x.lower)
        x = Box(lower, x.xp.where((x.upper < 0) & (x.upper > -rounding.tiny), 0, x.upper))
    if f.is_exact:
        return _image(f, x)
    y = _image(f, x).widened(error(f, x, rounding))
    return rounding.checked(Box(x.xp.maximum(y.lower, 0), y.upper) if f.is_nonnegative else y)


def bound_slope(f: ScalarFunction, x: Box) -> Box:
    """Bound an activation's derivative over a box. The derivative is monotone between changes of
    curvature, so only a few points need checking. A jump has an infinite slope."""
    if f.is_step:
        rise = f(x.upper) - f(x.lower)
        return Box(0 * rise, x.xp.where(rise > 0, np.inf, rise))
    if f.phase is not None:
        turned = _image(FUNCTIONS["cos" if f.name == "sin" else "sin"], x)
        return turned if f.name == "sin" else Box(-turned.upper, -turned.lower)
    marks = [x.lower, *(x.xp.clip(joint, x.lower, x.upper) for joint in f.joints), x.upper]
    middles = [a / 2 + b / 2 for a, b in itertools.pairwise(marks)]
    # At a kink the derivative is that of one side only, so a straight piece is read in its middle.
    points = middles if set(f.pieces) == {STRAIGHT} else marks + middles
    slopes, y = hull(*(f.derivative(at) for at in points)), _image(f, x)
    return slopes.mapped(lambda end: x.xp.where(x.xp.isnan(y.magnitude), np.nan, end))


def _stacked(values: ArrayLike, like: Numbers) -> Floats:
    """Reshape a list of numbers to (n, 1, …, 1), so that it broadcasts against `like[None]`."""
    return np.reshape(values, (-1,) + (1,) * like.ndim).astype(like.dtype)


class Lines(NamedTuple):
    """Three lines, in order of slope, that all lie below an activation or all lie above it. A
    parameter α from 0 to 1 interpolates between them, and always gives a valid bound."""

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


class CurveBounds(NamedTuple):
    below: Lines
    above: Lines
    size: Numbers  # of the terms of any of these inequalities


def bound_curve(f: ScalarFunction, x: Box, rounding: Rounding) -> CurveBounds:
    """Return linear lower and upper bounds on an activation over a box, allowing for rounding."""
    (span, usual), xp = _slopes(f, x), x.xp
    start = (usual - span.lower) / xp.where(span.radius > 0, span.upper - span.lower, 1)
    knot = xp.where(abs(start - 0.5) < 0.45, start, 0.5)
    slopes = xp.stack([span.lower, span.between(knot), span.upper], 1)
    offsets = _offsets(f, x[None], slopes[0], slopes[1])
    margin = error(f, x, rounding)
    # The error of the function's derivative decides where a line is thought to touch it.
    size = image(f, x, rounding).magnitude + margin / rounding.share(1)
    # A power's derivative may be far below 1. It errs only by a share of itself or by underflow.
    unit = float(np.finfo(span.lower.dtype).tiny) ** 0.5 if f.error == "relative" else 1
    return CurveBounds(
        Lines(slopes[0], offsets.lower - margin[None], knot[0], start[0]),
        Lines(slopes[1], offsets.upper + margin[None], knot[1], start[1]),
        size + (unit + 2 * abs(slopes).max((0, 1))) * x.magnitude,
    )


def _slopes(f: ScalarFunction, x: Box) -> tuple[Box, Numbers]:
    """Return the range of slopes to try for an activation's lower and upper linear bounds, and the
    starting slope of each bound.

    The tightest lower (upper) bound at a point is parallel to the lowest (highest) chord across
    that point. If that chord joins the box's two ends, its slope is best everywhere, and no other
    is tried. The point is off centre, toward the end of the box where the bound will be tested.
    """
    width, xp = x.upper - x.lower, x.xp
    inset = x.widened(-width / 1024)  # so that a corner at an end does not count
    marks = [xp.clip(joint, inset.lower, inset.upper) for joint in f.joints]
    slopes = f.derivative(xp.stack([inset.lower, inset.upper, *marks]))
    values = f(x.lower[None] + _stacked(_GRID, width) * width[None])
    rises, heights = xp.tensordot(_CHORDS.astype(width.dtype), values, 1)
    heights *= _stacked([1, -1], heights[0])
    best, epsilon = heights.argmin(1, keepdims=True), float(np.finfo(width.dtype).eps)
    is_wide = (width > 64 * epsilon * x.magnitude)[None]
    rise = xp.take_along_axis(rises, best, 1)[:, 0]
    usual = xp.where(is_wide, rise / xp.where(is_wide, width[None], 1), slopes[:1])
    is_free = heights[:, 0] - heights.min(1) > 16 * epsilon * abs(values).max(0, keepdims=True)
    least, most = slopes.min(0, keepdims=True), slopes.max(0, keepdims=True)
    span = Box(xp.minimum(least, usual), xp.maximum(most, usual))
    return span.mapped(lambda end: xp.where(is_free, end, usual)), usual


def _chords(point: float) -> Floats:
    """Return weights that turn a function's values on `_GRID` into the slope, and the height at
    `point`, of each chord that spans `point`. The first chord joins the grid's two ends."""
    pairs = itertools.product(np.flatnonzero(point > _GRID), np.flatnonzero(point < _GRID)[::-1])
    left, right = np.array([*pairs]).T
    picks = np.eye(len(_GRID))
    rise = (picks[right] - picks[left]) / (_GRID[right] - _GRID[left])[:, None]
    return np.stack([rise, picks[left] + rise * (point - _GRID[left])[:, None]])


_CHORDS = np.stack([_chords(0.3), _chords(0.7)], 1)


def _offsets(f: ScalarFunction, x: Box, below: Numbers, above: Numbers) -> Box:
    """Return the intercepts that make lines of the slopes `below` and `above` enclose `f` on the
    box.

    They are the minimum of `f(x) − below · x` and the maximum of `f(x) − above · x`. Each lies at
    an end of a convex or concave piece of `f`, or where the line is tangent to such a piece.
    """
    xp = namespace(x.lower, below)
    marks = [x.lower, *(xp.clip(joint, x.lower, x.upper) for joint in f.joints), x.upper]
    values = [f(mark) for mark in marks]
    lows, highs = (
        [y - m * at for at, y in zip(marks, values, strict=True)] for m in (below, above)
    )
    if f.phase is not None:
        for extremes, bend, slope in (lows, CONVEX, below), (highs, CONCAVE, above):
            extremes += [f(at) - slope * at for at in _crests(x, f.phase, bend, slope)]
    if bent := [i for i, bend in enumerate(f.pieces) if bend]:
        bends = [f.pieces[i] for i in bent]
        slope = xp.stack([below if bend == CONVEX else above for bend in bends])
        piece = Box(*(xp.stack([marks[i + side] for i in bent]) for side in (0, 1)))
        signs = _stacked(bends, below)
        touch = piece.between(_tangent_point(f, signs, *stop_gradient((piece, slope), slope)))
        # Such a piece stays behind its tangent, so a point that is found roughly costs little.
        excess = signs * (f.derivative(touch) - slope)
        missed = stop_gradient(excess * (touch - piece.corner(excess)), slope)
        for bend, gap, miss in zip(bends, f(touch) - slope * touch, missed, strict=True):
            (lows if bend == CONVEX else highs).append(gap - bend * miss)
    return Box(functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs))


def _tangent_point(f: ScalarFunction, bend: Numbers, piece: Box, slope: Numbers) -> Numbers:
    """Find where `f` has the given slope within an interval on which it is convex or concave. The
    result is a fraction of the way along that interval, `piece`."""
    xp, width = namespace(slope), piece.upper - piece.lower
    if (point := f.point_with_slope(slope)) is not None:
        return xp.clip((-bend * point - piece.lower) / xp.where(width > 0, width, 1), 0, 1)

    def bisect(bracket: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        share, step = bracket
        is_past = bend * (f.derivative(piece.lower + share * width) - slope) > 0
        return xp.where(is_past, share - step, share + step), step / 2

    middle = xp.full_like(slope, 0.5), xp.asarray(0.25, slope.dtype)
    if xp is np:
        return functools.reduce(lambda bracket, _: bisect(bracket), range(_HALVINGS), middle)[0]
    import jax

    return jax.lax.fori_loop(0, _HALVINGS, lambda _, bracket: bisect(bracket), middle)[0]


def _crests(x: Box, phase: float, bend: int, slope: Numbers) -> list[Numbers]:
    """Find the first and last point in the box where `sin(x + phase)` has this slope and is convex
    or concave, as `bend` says. Such points recur every 2π, so the gap between the sine and a line
    of that slope is most extreme at one of these two."""
    xp, period = namespace(x.lower, slope), 2 * math.pi
    one = stop_gradient(-bend * xp.arccos(xp.clip(slope, -1, 1)) - phase, slope)
    turns = xp.ceil((x.lower - one) / period), xp.floor((x.upper - one) / period)
    return [xp.clip(one + period * turn, x.lower, x.upper) for turn in turns]
