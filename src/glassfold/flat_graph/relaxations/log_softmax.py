"""Interval bounds on a softmax, and linear bounds on its log-probabilities."""

from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import Box, Numbers, Rounding, namespace, stop_gradient
from glassfold.flat_graph.relaxations.axes import Axis

_ABSENT = -1e30  # as a logit. Minus infinity would breed NaN.
_UNDERFLOW = 800  # the exponential of minus this is 0 even in float64


def logsumexp(axis: Axis, logits: Numbers) -> Numbers:
    xp, logits = namespace(logits), axis.masked(logits, _ABSENT)
    top = stop_gradient(logits.max(axis.position, keepdims=True), logits)
    return top + xp.log(xp.exp(logits - top).sum(axis.position, keepdims=True))


def _others(axis: Axis, logits: Numbers) -> Numbers:
    """Return, for each logit, the log-sum-exp of all the other logits. For the largest logit the
    others are summed afresh, since subtracting it from the total would lose precision."""
    xp, is_top, whole = namespace(logits), axis.winner(logits), logsumexp(axis, logits)
    share = xp.where(is_top, 0, xp.exp(axis.masked(logits, _ABSENT) - whole))
    rest = logsumexp(axis, xp.where(is_top, _ABSENT, logits))
    return xp.where(is_top, rest, whole + xp.log1p(-xp.minimum(share, 0.75)))


def largest(axis: Axis, x: Box) -> Numbers:
    return x.xp.broadcast_to(x.magnitude.max(axis.position, keepdims=True), x.lower.shape)


def log_error(axis: Axis, x: Box, rounding: Rounding) -> Numbers:
    """Bound the error of a computed log-probability, and the relative error of a probability."""
    count, size = x.lower.shape[axis.position], largest(axis, x)
    error = 2 * rounding.share(count + 32) + rounding.share(12) * size
    return x.xp.where(size < -_ABSENT / 16, error, np.nan)


def log_range(axis: Axis, x: Box, rounding: Rounding) -> Box:
    """Bound the log-softmax over a box of logits. An entry is least when its logit is at its lower
    bound and all others are at their upper bounds, and greatest in the opposite case."""
    lower = -FUNCTIONS["softplus"](_others(axis, x.upper) - x.lower)
    upper = -FUNCTIONS["softplus"](_others(axis, x.lower) - x.upper)
    return Box(lower, upper).widened(log_error(axis, x, rounding))


def without_hidden(axis: Axis, x: Box) -> tuple[Axis, Box]:
    """Mark as padding each logit that is far below another throughout the box `x`, as a masked
    attention score is. Its probability underflows to 0, so its size should not inflate the bounds
    on the other logits' rounding errors."""
    top = axis.masked(x.lower, -np.inf).max(axis.position, keepdims=True)
    is_seen = ~(x.upper < top - _UNDERFLOW)
    axis = Axis(axis.position, is_seen if axis.live is None else is_seen & axis.live)
    return axis, axis.masked(x)


def image(axis: Axis, x: Box, is_log: bool, rounding: Rounding) -> Box:
    if is_log:
        return axis.masked(log_range(axis, x, rounding))
    seen, x = without_hidden(axis, x)
    return axis.masked(exponential(seen, log_range(seen, x, rounding), rounding))


def exponential(axis: Axis, logs: Box, rounding: Rounding) -> Box:
    """Bound the probabilities, given bounds on their logarithms that allow for rounding."""
    xp, most = logs.xp, 1 + rounding.share(logs.lower.shape[axis.position] + 32)
    y = axis.masked(Box(xp.exp(logs.lower), xp.exp(xp.minimum(logs.upper, 1))))
    return Box(xp.maximum(y.lower - rounding.tiny, 0), xp.minimum(y.upper + rounding.tiny, most))


class Tangent(NamedTuple):
    """Log-softmax is `x − weights · x + level`, less a number from 0 to `excess` that all entries
    share. A computed entry is within `error` of that."""

    weights: Numbers  # the probabilities at the centre of the box
    logs: Numbers  # and their logarithms
    level: Numbers
    excess: Numbers
    error: Numbers

    @property
    def rest(self) -> Box:
        return Box(self.level - self.excess, self.level).widened(self.error)


def tangent(axis: Axis, x: Box, rounding: Rounding) -> Tangent:
    """Linearise log-softmax at the centre of a box of logits.

    Log-sum-exp is convex, so it lies above its tangent at the centre. The gap is limited by
    Hoeffding's lemma, and by how much log-sum-exp rises from the centre to the box's upper corner.
    """

    def mean(values: Numbers) -> Numbers:
        return (p * values).sum(axis.position, keepdims=True)

    xp, whole, widest = x.xp, logsumexp(axis, x.centre), x.radius.max(axis.position, keepdims=True)
    p = axis.masked(xp.exp(axis.masked(x.centre, _ABSENT) - whole))
    excess = xp.minimum(xp.square(widest) / 2, logsumexp(axis, x.upper) - whole + mean(x.radius))
    level = mean(x.centre) - whole
    # The weights are rounded too, each by a share as large as the error of a log-probability.
    error = log_error(axis, x, rounding)
    error += log_error(axis, x, Rounding(rounding.bounds, rounding.bounds)) * widest
    return Tangent(p, x.centre - whole, level, excess, error)
