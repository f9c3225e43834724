"""DeepLIFT's multipliers of the nonlinear operations, on NumPy's arrays or on JAX's.

In each function, `b` is an operand at the baseline and `x` is the same at the point explained.
"""

from typing import Protocol

import numpy as np

from glassfold.flat_graph.boxes import Numbers, namespace
from glassfold.ndarrays import Floats


class ReducedAxis(Protocol):
    """The axis that a maximum or a softmax works along, which may have padding."""

    def masked(self, values: Numbers, /) -> Numbers: ...

    def spread(self, reduced: Numbers, /) -> Numbers: ...

    def winner(self, values: Numbers, /) -> Numbers: ...


def rescale(derivative: Numbers, b: Numbers, x: Numbers, fb: Numbers, fx: Numbers) -> Numbers:
    """Return DeepLIFT's Rescale multiplier of an activation: its slope from the baseline `(b, fb)`
    to `(x, fx)`. Where those points are within rounding of each other, use the derivative at
    `x`."""
    xp, epsilon, run, rise = namespace(x), float(np.finfo(x.dtype).eps), x - b, fx - fb
    slope = xp.where(xp.isfinite(derivative), derivative, 0)
    fits = abs(slope * run - rise) <= 4 * epsilon * (abs(fx) + abs(fb))
    is_tangent = fits | (abs(run) <= 16 * epsilon * abs(x))
    return xp.where(is_tangent, slope, rise / xp.where(is_tangent, 1, run))


def secant(rise: Floats, run: Floats) -> Floats:
    """Return the multiplier of a table's lookup, which changes only where its operand does."""
    return rise / np.where(run == 0, np.inf, run)


def max_multipliers(axis: ReducedAxis, b: Numbers, x: Numbers, rise: Numbers) -> Numbers:
    """Return DeepLIFT's multipliers of a maximum that changed by `rise` from the baseline `b` to
    `x`.

    All the credit goes to the largest entry of `x` if the maximum rose, and of `b` if it fell. That
    entry moved at least as far as the maximum did, so its multiplier lies in [0, 1].
    """
    xp, rise, run = namespace(x), axis.spread(rise), x - b
    winner = xp.where(rise >= 0, axis.winner(x), axis.winner(b))
    return xp.where(winner, xp.where(run == 0, 1, rise / xp.where(run == 0, 1, run)), 0)


def softmax_multipliers(
    axis: ReducedAxis, position: int, before: Numbers, after: Numbers
) -> tuple[Numbers, Numbers]:
    """Return the factors of a softmax's DeepLIFT multipliers, from its log-probabilities at the
    baseline (`before`) and at the point to explain (`after`).

    They are the logarithmic mean m of each pair of probabilities, and m / Σm. Then `Δpᵢ = mᵢ·Δlog
    pᵢ`, and since `ΣΔp = 0`, `Δlog pᵢ = Δxᵢ − Σⱼ mⱼΔxⱼ / Σⱼ mⱼ`.
    """
    xp, gap = namespace(after), axis.masked(abs(after - before))
    shrink = xp.where(gap == 0, 1, -xp.expm1(-gap) / xp.where(gap == 0, 1, gap))
    mean = axis.masked(xp.exp(xp.maximum(before, after)) * shrink)
    total = mean.sum(position, keepdims=True)
    return mean, mean / xp.where(total == 0, 1, total)
