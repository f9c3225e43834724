"""The shape of each activation, from which its range and the lines around it follow."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.nonlinear import ACTIVATIONS, Pointwise
from glassfold.core.values import Numeric, select
from glassfold.ndarrays import Floats
from glassfold.verification.boxes import Box, Rounding, hull

CONVEX, STRAIGHT, CONCAVE = 1, 0, -1
ROUNDINGS = 16  # an activation's error, in roundings of its `Curve.scale`
_HALVINGS, _GRID = 26, np.linspace(0, 1, 8)


@final
@dataclass(frozen=True)
class Curve:
    """`pieces` says how a function bends before, between and after its `joints`."""

    joints: tuple[float, ...]
    pieces: tuple[int, ...]
    # The size of its error, from |x| and |f(x)|; None if it is exact.
    scale: Callable[[jax.Array, jax.Array], jax.Array] | None
    turn: float | None = None  # where it is least, if it falls and then rises
    is_positive: bool = False  # even as it is computed
    is_defined: Callable[[Box], jax.Array] | None = None


def _relative(x: jax.Array, y: jax.Array) -> jax.Array:
    return y


def _absolute(x: jax.Array, y: jax.Array) -> jax.Array:
    return 1 + y


def _gated(x: jax.Array, y: jax.Array) -> jax.Array:
    return 1 + x + y


_S_SHAPED = Curve((0.0,), (CONVEX, CONCAVE), _absolute)
# The slope left of 0. To the right it is 1.
RELU_LIKE = {"relu": 0.0, "leaky_relu": 0.01, "abs": -1.0}
_DIPPED, _SILU_JOINT = (CONCAVE, CONVEX, CONCAVE), 2.3993572805154675
CURVES = {
    "relu": Curve((0.0,), (STRAIGHT, STRAIGHT), None),
    "leaky_relu": Curve((0.0,), (STRAIGHT, STRAIGHT), _relative),
    "elu": Curve((0.0,), (CONVEX, STRAIGHT), _absolute),
    "gelu": Curve((-math.sqrt(2), math.sqrt(2)), _DIPPED, _gated, -0.7517915246935645),
    "silu": Curve((-_SILU_JOINT, _SILU_JOINT), _DIPPED, _gated, -1.2784645427610738),
    "softplus": Curve((), (CONVEX,), _absolute),
    "sigmoid": _S_SHAPED,
    "tanh": _S_SHAPED,
    "erf": _S_SHAPED,
    "ramp": Curve((0.0, 0.5, 1.0), (STRAIGHT,) * 4, None),  # the slope is read off at 0.5
    "abs": Curve((0.0,), (STRAIGHT, STRAIGHT), None, 0.0),
    "square": Curve((), (CONVEX,), _relative, 0.0, is_positive=True),
    "sqrt": Curve((), (CONCAVE,), _relative, is_positive=True),
    "reciprocal": Curve(
        (0.0,), (CONCAVE, CONVEX), _relative, is_defined=lambda x: (x.lower > 0) | (x.upper < 0)
    ),
    "exp": Curve((), (CONVEX,), lambda x, y: (1 + jnp.minimum(x, 800)) * y, is_positive=True),
    "log": Curve((), (CONCAVE,), _absolute),
}


def is_relu_like(node: Primitive) -> bool:
    """Whether it is linear on each side of 0, so that splitting there makes it exact."""
    return isinstance(node, Pointwise) and node.function in RELU_LIKE


def _image(name: str, x: Box) -> Box:
    curve, f = CURVES[name], ACTIVATIONS[name]
    if curve.turn is not None:
        return hull(f(x.lower), f(x.upper), f(jnp.clip(curve.turn, x.lower, x.upper)))
    if curve.is_defined is None:
        return Box(f(x.lower), f(x.upper))
    both = hull(f(x.lower), f(x.upper))
    return Box(*(jnp.where(curve.is_defined(x), end, np.nan) for end in (both.lower, both.upper)))


def error(name: str, x: Box, rounding: Rounding) -> jax.Array:
    """How far the computed function may lie from the true one, anywhere in the box."""
    scale = CURVES[name].scale
    if scale is None:
        return jnp.zeros_like(x.lower)
    return rounding.share(ROUNDINGS) * rounding.size(scale(x.magnitude, _image(name, x).magnitude))


def image(name: str, x: Box, rounding: Rounding) -> Box:
    if CURVES[name].scale is None:
        return _image(name, x)
    y = _image(name, x).widened(error(name, x, rounding))
    return rounding.checked(
        Box(jnp.maximum(y.lower, 0), y.upper) if CURVES[name].is_positive else y
    )


def _derivative(name: str, x: jax.Array) -> jax.Array:
    return jax.jvp(ACTIVATIONS[name], (x,), (jnp.ones_like(x),))[1]


def _stacked(values: ArrayLike, like: jax.Array) -> jax.Array:
    """Constants along a new first axis, to broadcast against `like[None]`."""
    return jnp.asarray(np.reshape(values, (-1,) + (1,) * like.ndim), like.dtype)


class Lines(NamedTuple):
    """Three lines on one side of a curve, by rising slope. Any mixture of them is one too."""

    slopes: jax.Array
    offsets: jax.Array
    knot: jax.Array  # the alpha of the second
    start: jax.Array  # the alpha to start from

    def at(self, alpha: Numeric) -> tuple[jax.Array, jax.Array]:
        is_early = alpha < self.knot
        share = jnp.where(is_early, alpha / self.knot, (alpha - self.knot) / (1 - self.knot))

        def mixed(three: jax.Array) -> jax.Array:
            first, last = (jnp.where(is_early, three[i], three[i + 1]) for i in (0, 1))
            return first + share * (last - first)

        return mixed(self.slopes), mixed(self.offsets)


class Surrounded(NamedTuple):
    below: Lines
    above: Lines
    size: jax.Array  # of the terms of any of these inequalities


@functools.partial(jax.jit, static_argnums=(0, 2))
def surrounded(name: str, x: Box, rounding: Rounding) -> Surrounded:
    """Lines below and above the function, true or computed."""
    span, usual = _slopes(name, x)
    start = (usual - span.lower) / jnp.where(span.radius > 0, span.upper - span.lower, 1)
    knot = jnp.where(jnp.abs(start - 0.5) < 0.45, start, 0.5)
    slopes = jnp.stack([span.lower, span.lower + knot * (span.upper - span.lower), span.upper], 1)
    offsets = _offsets(name, Box(x.lower[None], x.upper[None]), *slopes)
    margin = error(name, x, rounding)
    # The error of the function's derivative decides where a line is thought to touch it.
    size = image(name, x, rounding).magnitude + margin / rounding.share(1)
    return Surrounded(
        Lines(slopes[0], offsets.lower - margin[None], knot[0], start[0]),
        Lines(slopes[1], offsets.upper + margin[None], knot[1], start[1]),
        size + (1 + 2 * jnp.abs(slopes).max((0, 1))) * x.magnitude,
    )


def _slopes(name: str, x: Box) -> tuple[Box, jax.Array]:
    """For the line below and the line above: the slopes worth trying, and the one to start with.

    The line that is closest at a point follows the lowest, or highest, chord across that point.
    If that chord joins the two ends, no other slope is better anywhere. That point is not the
    centre, but nearer the end where the bound will be tested.
    """
    curve, width = CURVES[name], x.upper - x.lower
    inset = x.widened(-width / 1024)  # so that a corner at an end does not count
    marks = [jnp.clip(joint, inset.lower, inset.upper) for joint in curve.joints]
    steepness = _derivative(name, jnp.stack([inset.lower, inset.upper, *marks]))
    values = ACTIVATIONS[name](x.lower[None] + _stacked(_GRID, width) * width[None])
    chords = np.stack([_chords(0.3), _chords(0.7)], 1).astype(width.dtype)
    rises, heights = jnp.tensordot(chords, values, 1, precision="highest")
    heights *= _stacked([1, -1], heights[0])
    best, epsilon = heights.argmin(1, keepdims=True), float(np.finfo(width.dtype).eps)
    is_wide = (width > 64 * epsilon * x.magnitude)[None]
    rise = jnp.take_along_axis(rises, best, 1)[:, 0]
    usual = jnp.where(is_wide, rise / jnp.where(is_wide, width[None], 1), steepness[:1])
    is_free = heights[:, 0] - heights.min(1) > 16 * epsilon * jnp.abs(values).max(0, keepdims=True)
    least, most = steepness.min(0, keepdims=True), steepness.max(0, keepdims=True)
    span = Box(jnp.minimum(least, usual), jnp.maximum(most, usual))
    return select(is_free, span, Box(usual, usual)), usual


def _chords(point: float) -> Floats:
    """The rise and the height at `point` of each chord across it, as weights on the grid's
    values. The first chord joins the two ends."""
    pairs = itertools.product(np.flatnonzero(point > _GRID), np.flatnonzero(point < _GRID)[::-1])
    left, right = np.array([*pairs]).T
    picks = np.eye(len(_GRID))
    rise = (picks[right] - picks[left]) / (_GRID[right] - _GRID[left])[:, None]
    return np.stack([rise, picks[left] + rise * (point - _GRID[left])[:, None]])


def _offsets(name: str, x: Box, below: jax.Array, above: jax.Array) -> Box:
    """The least of `f(x) − below · x` and the greatest of `f(x) − above · x`, for any slopes.

    Each lies at the end of a piece, or where a piece that bends toward the line has its slope.
    """
    curve, f = CURVES[name], ACTIVATIONS[name]
    marks = [x.lower, *(jnp.clip(joint, x.lower, x.upper) for joint in curve.joints), x.upper]
    lows, highs = ([f(mark) - slope * mark for mark in marks] for slope in (below, above))
    if bent := [i for i, bend in enumerate(curve.pieces) if bend]:
        bends = [curve.pieces[i] for i in bent]
        slope = jnp.stack([below if bend == CONVEX else above for bend in bends])
        start, stop = (jnp.stack([marks[i + side] for i in bent]) for side in (0, 1))
        known = jax.lax.stop_gradient((start, stop, slope))
        touch = start + _touching(name, _stacked(bends, below), *known) * (stop - start)
        missed = jnp.abs(_derivative(name, touch) - slope) * (stop - start) / 2**_HALVINGS
        for bend, gap, miss in zip(bends, f(touch) - slope * touch, missed, strict=True):
            (lows if bend == CONVEX else highs).append(gap - bend * miss)
    return Box(functools.reduce(jnp.minimum, lows), functools.reduce(jnp.maximum, highs))


def _touching(
    name: str, bend: jax.Array, start: jax.Array, stop: jax.Array, slope: jax.Array
) -> jax.Array:
    """By bisection, the share of the way along a piece at which the function has the slope."""

    def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        share, step = bracket
        is_past = bend * (_derivative(name, start + share * (stop - start)) - slope) > 0
        return jnp.where(is_past, share - step, share + step), step / 2

    middle = jnp.full_like(slope, 0.5), jnp.asarray(0.25, start.dtype)
    return jax.lax.fori_loop(0, _HALVINGS, halve, middle)[0]
