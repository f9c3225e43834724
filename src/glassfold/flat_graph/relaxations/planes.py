"""Linear relaxations: a linear lower and upper bound ("planes") on each nonlinear operation.

    below · x + offset.lower  ≤  y  ≤  above · x + offset.upper

holds for the true y and for any computed one. As in α-CROWN (Xu et al., 2021), an α from 0 to 1
picks each plane from a family. Every α is sound, so they can be optimised freely.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, final

from glassfold.flat_graph.activations import FUNCTIONS, ScalarFunction
from glassfold.flat_graph.boxes import Box, Numbers, Rounding, hull, namespace
from glassfold.flat_graph.relaxations import curves, log_softmax, steps
from glassfold.flat_graph.relaxations.axes import Axis

Alpha = tuple[Numbers, ...]  # for each plane that has a choice


class Slopes(NamedTuple):
    """The coefficients on each operand in an operation's linear lower and upper bounds. For a
    softmax, they multiply the logits `x` minus their weighted mean, `x − weights · x`."""

    below: tuple[Numbers, ...]
    above: tuple[Numbers, ...]
    weights: Numbers = None


class Planes(NamedTuple):
    """A linear lower bound and a linear upper bound on an operation."""

    slopes: Slopes
    offset: Box
    size: Numbers  # bounds the terms at any α, and so scales the coefficients' rounding error


@final
@dataclass(frozen=True)
class Relaxation:
    """A family of linear lower and upper bounds on an operation. The parameters α, which α-CROWN
    optimises, pick one pair of bounds."""

    planes: Callable[[Alpha], Planes]
    start: Alpha = ()
    gaps: Callable[[], tuple[Numbers, ...]] = tuple  # by operand: what a tighter box could save
    others: Callable[[], list[Alpha]] = list  # with the start, their mixtures span the family


def relax_activation(f: ScalarFunction, x: Box, rounding: Rounding) -> Relaxation:
    if f.left_slope is not None:
        return relax_relu(f, x, rounding)
    if f.is_step:
        return relax_step(f, x, curves.image(f, x, rounding), rounding)
    return relax_curve(curves.bound_curve(f, x, rounding), x)


def relax_curve(curve: curves.CurveBounds, x: Box) -> Relaxation:
    under, above, size = curve

    def planes(alpha: Alpha) -> Planes:
        (down, lower), (up, upper) = under.at(alpha[0]), above.at(alpha[1])
        return Planes(Slopes((down,), (up,)), Box(lower, upper), size)

    def gaps() -> tuple[Numbers, ...]:
        (down, lower), (up, upper) = under.at(under.start), above.at(above.start)
        return ((up - down) * x.centre + upper - lower,)

    return Relaxation(planes, (under.start, above.start), gaps, lambda: [(0, 0), (1, 1)])


def relax_relu(f: ScalarFunction, x: Box, rounding: Rounding) -> Relaxation:
    """Return linear bounds on a ReLU over a box. Where its input may have either sign, the upper
    bound is the chord, and the lower bound is a line through 0."""
    xp, left, is_unstable = x.xp, f.left_slope or 0.0, (x.lower < 0) & (x.upper > 0)
    width = xp.where(is_unstable, x.upper - x.lower, 1)
    rightward = xp.where(is_unstable, x.upper / width, x.upper > 0)
    chord = left + (1 - left) * rightward
    height = (left - 1) * rightward * xp.minimum(x.lower, 0)
    is_flat = (x.upper <= 0) & (left == 0)  # then it has no terms, however large a mask scales it
    error, size = curves.error(f, x, rounding), 3 * x.magnitude * (~is_flat).astype(width.dtype)
    offset, start = Box(-error, height + error), (x.upper > -x.lower).astype(height.dtype)

    def planes(alpha: Alpha) -> Planes:
        below = xp.where(is_unstable, left + (1 - left) * alpha[0], chord)
        return Planes(Slopes((below,), (chord,)), offset, size)

    return Relaxation(planes, (start,), lambda: (height,), lambda: [(1 - start,)])


def relax_step(f: ScalarFunction, x: Box, y: Box, rounding: Rounding) -> Relaxation:
    """Return linear bounds on a step function whose value is in `y`. Each blends an end of `y`
    with a sloping line, and starts as the closer of the two in the middle of `x`."""
    (down, lower), (up, upper) = steps.sloping_lines(f, x, y, rounding)
    size = y.magnitude + (down + up) * (1 + x.magnitude)

    def planes(alpha: Alpha) -> Planes:
        offset = Box(Box(y.lower, lower).between(alpha[0]), Box(y.upper, upper).between(alpha[1]))
        return Planes(Slopes((alpha[0] * down,), (alpha[1] * up,)), offset, size)

    is_closer = down * x.centre + lower > y.lower, up * x.centre + upper < y.upper
    start = tuple(each.astype(size.dtype) for each in is_closer)
    other = 1 - start[0], 1 - start[1]
    return Relaxation(
        planes, start, lambda: ((y.upper > y.lower).astype(size.dtype),), lambda: [other]
    )


def bound_product(gate: Box, signal: Box, rounding: Rounding) -> Box:
    y = hull(*(g * s for g in (gate.lower, gate.upper) for s in (signal.lower, signal.upper)))
    return rounding.checked(y.widened(rounding.share(1) * rounding.size(y.magnitude)))


def relax_scaling(slopes: Box, x: Box) -> tuple[tuple[Numbers, Numbers], Numbers]:
    """Return linear bounds on `s · x`, for any factor `s` within `slopes`. The result is `(below,
    above), height`, such that `below · x − height ≤ s · x ≤ above · x + height`."""
    xp, is_unstable = x.xp, (x.lower < 0) & (x.upper > 0)
    width = xp.where(is_unstable, x.upper - x.lower, 1)
    rightward = xp.where(is_unstable, x.upper / width, x.upper > 0)
    height = 2 * slopes.radius * rightward * xp.maximum(-x.lower, 0)
    return (slopes.between(1 - rightward), slopes.between(rightward)), height


def relax_product(g: Box, s: Box, rounding: Rounding) -> Relaxation:
    """Return linear bounds on the product `g · s`, by McCormick's envelope. Each bound blends the
    tangent planes at two opposite corners of the box."""
    size = rounding.size(g.magnitude * s.magnitude)

    def planes(alpha: Alpha) -> Planes:
        down, up = alpha
        below = s.between(down), g.between(down)
        above = s.between(1 - up), g.between(up)
        lower = -Box(g.lower * s.lower, g.upper * s.upper).between(down)
        upper = -Box(g.lower * s.upper, g.upper * s.lower).between(up)
        offset = Box(lower, upper).widened(rounding.share(1) * size)
        return Planes(Slopes(below, above), offset, 3 * size)

    # At the least gate the signal's slope is least, so errors fade.
    start = (namespace(size).zeros_like(size),) * 2
    return Relaxation(planes, start, lambda: (2 * g.radius * s.radius,) * 2, lambda: [(1, 1)])


def relax_max(axis: Axis, x: Box) -> Relaxation:
    """Return linear bounds on a maximum. The lower is a weighted mean of the two entries likeliest
    to be largest. The upper is `τ + Σ relu(xᵢ − τ)` for a threshold τ, with each ReLU replaced by
    its chord."""
    xp, floor, first = x.xp, axis.greatest(x.lower), axis.winner(x.centre)
    second = axis.winner(xp.where(first, x.lower.min(axis.position, keepdims=True), x.centre))
    rival = axis.greatest(xp.where(axis.winner(x.upper), axis.spread(floor), x.upper))
    thresholds, is_contested = Box(floor, xp.maximum(floor, rival)), rival > floor
    width = xp.where(x.upper > x.lower, x.upper - x.lower, 1)
    size = 4 * axis.masked(x.magnitude).sum(axis.position)

    def planes(alpha: Alpha) -> Planes:
        share = axis.spread(xp.where(is_contested, alpha[0], xp.zeros_like(floor)))
        below = xp.where(first, 1 - share, 0) + xp.where(second, share, 0)
        threshold = xp.maximum(thresholds.between(alpha[1]), floor)
        above = axis.masked(xp.maximum(x.upper - axis.spread(threshold), 0) / width)
        offset = Box(xp.zeros_like(floor), threshold - (above * x.lower).sum(axis.position))
        return Planes(Slopes((below,), (above,)), offset, size)

    def gaps() -> tuple[Numbers, ...]:
        overlap = xp.minimum(x.upper, axis.spread(rival)) - axis.spread(floor)
        return (axis.masked(xp.maximum(overlap, 0)),)

    start = xp.zeros_like(floor), xp.full_like(floor, 0.5)
    return Relaxation(planes, start, gaps, lambda: [(1, 0), (0, 1)])


def relax_softmax(axis: Axis, x: Box, is_log: bool, rounding: Rounding) -> Relaxation:
    """Return linear bounds on each entry of a softmax, by composing those of log-softmax and of
    `exp`. They serve JAX's bounds; a flat graph's softmax has a `SoftmaxEnvelope`."""
    axis, x = (axis, x) if is_log else log_softmax.without_hidden(axis, x)
    tangent, xp = log_softmax.tangent(axis, x, rounding), x.xp
    weights, rest = tangent.weights, tangent.rest
    size, ones = 1 + 4 * log_softmax.largest(axis, x), axis.masked(xp.ones_like(x.lower))
    if is_log:
        whole = Planes(Slopes((ones,), (ones,), weights), axis.masked(rest), size)
        return Relaxation(lambda _: whole, (), lambda: (x.radius,))
    logs = axis.masked(log_softmax.log_range(axis, x, rounding))
    curve = curves.bound_curve(FUNCTIONS["exp"], logs, rounding)
    steepest = xp.maximum(abs(curve.below.slopes), abs(curve.above.slopes)).max(0)
    exponential = relax_curve(curve, logs)

    def planes(alpha: Alpha) -> Planes:
        lines = exponential.planes(alpha)
        (below,), (above,), _ = lines.slopes
        lower = lines.offset.lower + below * rest.corner(below)
        upper = lines.offset.upper + above * rest.corner(-above)
        slopes = Slopes((below * ones,), (above * ones,), weights)
        return Planes(slopes, axis.masked(Box(lower, upper)), lines.size + steepest * size)

    return Relaxation(planes, exponential.start, lambda: (x.radius,), exponential.others)
