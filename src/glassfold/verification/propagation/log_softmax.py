"""The logarithm of a softmax over a box: its range, and one plane that all its entries share."""

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.primitives.along import Along
from glassfold.verification.boxes import Box, Rounding

_ABSENT = -1e30  # as a logit. Minus infinity would breed NaN.


def _padded(along: Along, logits: jax.Array) -> jax.Array:
    return along.masked(logits, jnp.full_like(logits, _ABSENT))


def _total(along: Along, logits: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(_padded(along, logits), along.axis, keepdims=True)


def _others(along: Along, logits: jax.Array) -> jax.Array:
    """For each entry, the log-sum-exp of the others. Taking the greatest from the total would
    cancel, so its others are added up apart."""
    is_top, total = along.winner(along.like(logits)), _total(along, logits)
    share = jnp.where(is_top, 0, jnp.exp(_padded(along, logits) - total))
    rest = _total(along, jnp.where(is_top, _ABSENT, logits))
    return jnp.where(is_top, rest, total + jnp.log1p(-jnp.minimum(share, 0.75)))


def largest(along: Along, x: Box) -> jax.Array:
    return jnp.broadcast_to(x.magnitude.max(along.axis, keepdims=True), x.lower.shape)


def log_error(along: Along, x: Box, rounding: Rounding) -> jax.Array:
    """Of a computed log-probability; and of a probability, as a share of it."""
    count, size = x.lower.shape[along.axis], largest(along, x)
    error = 2 * rounding.share(count + 32) + rounding.share(12) * size
    return jnp.where(size < -_ABSENT / 16, error, np.nan)


def log_range(along: Along, x: Box, rounding: Rounding) -> Box:
    """An entry is least at its lower end with all others at their upper ends, and conversely."""
    lower = -jax.nn.softplus(_others(along, x.upper) - x.lower)
    upper = -jax.nn.softplus(_others(along, x.lower) - x.upper)
    return Box(lower, upper).widened(log_error(along, x, rounding))


def tangent(along: Along, x: Box, rounding: Rounding) -> tuple[jax.Array, Box]:
    """The weights p and the box that holds `log softmax(x) − (x − p · x)`.

    Log-sum-exp is convex, so it lies above its tangent at the centre: by no more than Hoeffding's
    lemma allows, and by no more than it rises to the upper corner.
    """

    def mean(values: jax.Array) -> jax.Array:
        return (p * values).sum(along.axis, keepdims=True)

    total = _total(along, x.centre)
    p = along.masked(jnp.exp(_padded(along, x.centre) - total))
    hoeffding = jnp.square(x.radius.max(along.axis, keepdims=True)) / 2
    excess = jnp.minimum(hoeffding, _total(along, x.upper) - total + mean(x.radius))
    level = mean(x.centre) - total
    # The weights are rounded too, each by a share as large as the error of a log-probability.
    error = log_error(along, x, rounding)
    own = Rounding(rounding.own, rounding.own)
    error += log_error(along, x, own) * x.radius.max(along.axis, keepdims=True)
    return p, Box(level - excess, level).widened(error)
