"""Boxes (an interval for each entry of an array), and bounds on floating-point rounding error.

NaN in a box means that nothing is known: the network itself may give NaN or overflow there.
A box holds NumPy's arrays or JAX's, and this module works on either without importing JAX.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np

Numbers: TypeAlias = Any  # an array of NumPy or of JAX
Float: TypeAlias = np.dtype[Any]
DOUBLE = np.dtype("float64")


def namespace(*arrays: Numbers) -> Any:
    """Return `numpy`, or `jax.numpy` if any of the arrays is JAX's."""
    for array in arrays:
        if not isinstance(array, np.ndarray | np.generic | float | int):
            return array.__array_namespace__()
    return np


def stop_gradient(value: Any, like: Numbers) -> Any:
    """Return `value` with its gradient stopped if `like` is a JAX array, and otherwise
    unchanged."""
    if namespace(like) is np:
        return value
    import jax

    return jax.lax.stop_gradient(value)


@final
@dataclass(frozen=True, eq=False, slots=True)
class Box:
    """A lower and an upper bound for each entry of an array. An entry that is a token id may be any
    id between its two bounds."""

    lower: Numbers
    upper: Numbers

    def __getitem__(self, index: Any) -> "Box":
        return Box(self.lower[index], self.upper[index])

    @property
    def xp(self) -> Any:
        return namespace(self.lower, self.upper)

    @property
    def centre(self) -> Numbers:
        return self.lower * 0.5 + self.upper * 0.5

    @property
    def radius(self) -> Numbers:
        return self.upper * 0.5 - self.lower * 0.5

    @property
    def magnitude(self) -> Numbers:
        return self.xp.maximum(-self.lower, self.upper)

    def is_wide(self, dtype: Float) -> Numbers:
        """Tell which intervals are more than one number, rounded outward to the dtype."""
        return self.upper - self.lower > 2 * float(np.finfo(dtype).eps) * self.magnitude

    def mapped(self, function: Any) -> "Box":
        return Box(function(self.lower), function(self.upper))

    def widened(self, margin: Numbers) -> "Box":
        return Box(self.lower - margin, self.upper + margin)

    def cut(self, other: "Box") -> "Box":
        """Intersect two boxes. A NaN bound in `other` is ignored, and a NaN bound in this box
        stays."""
        where = namespace(self.lower, other.lower).where
        return Box(
            where(other.lower > self.lower, other.lower, self.lower),
            where(other.upper < self.upper, other.upper, self.upper),
        )

    def corner(self, coefficients: Numbers) -> Numbers:
        """Return the corner that minimises `coefficients · x`."""
        return namespace(coefficients, self.lower).where(coefficients >= 0, self.lower, self.upper)

    def between(self, share: Numbers) -> Numbers:
        return self.lower + share * (self.upper - self.lower)


def hull(*points: Numbers) -> Box:
    xp = namespace(*points)
    return Box(functools.reduce(xp.minimum, points), functools.reduce(xp.maximum, points))


def end_to_end(boxes: Sequence[Box]) -> Box:
    return Box(np.hstack([box.lower for box in boxes]), np.hstack([box.upper for box in boxes]))


def least_over(box: Box, coefficients: Numbers) -> Numbers:
    """Return a lower bound on `coefficients · x` for all `x` in the box, along the last axis. It
    allows for rounding, unless at most one term is not 0 and its coefficient is ±1."""
    xp, corner = namespace(coefficients, box.lower), box.corner(coefficients)
    terms = xp.where(coefficients == 0, 0, coefficients * corner)
    is_used = (coefficients != 0) & (corner != 0)
    is_exact = xp.where(is_used, 1 + (abs(coefficients) != 1), 0).sum(-1) <= 1
    error = gamma(terms.shape[-1] + 2, terms.dtype) * abs(terms).sum(-1)
    error += terms.shape[-1] * float(np.finfo(terms.dtype).tiny)
    least = terms.sum(-1) - xp.where(is_exact, 0, error)
    return xp.where(xp.isnan(least), -np.inf, least)


def round_toward(x: Numbers, dtype: Float, direction: int) -> Numbers:
    """Round `x` to the dtype, up if `direction` is 1 and down if it is −1, skipping subnormals,
    which may be flushed to 0."""
    xp, tiny = namespace(x), float(np.finfo(dtype).tiny)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        near = x.astype(dtype)
        if x.dtype != dtype:
            fixed = stop_gradient(near, x)
            step = xp.nextafter(fixed, np.array(direction * np.inf, dtype)) - fixed
            near = xp.where((direction * (x - near) > 0) & xp.isfinite(step), near + step, near)
        flushed = xp.where(direction * x > 0, direction * tiny, 0).astype(dtype)
        return xp.where((abs(near) < tiny) & (x != 0), flushed, near)


@functools.cache
def gamma(roundings: int, dtype: Float) -> float:
    """Bound the relative error of a result after this many floating-point roundings, in any order.

    This is Higham's γ, enlarged so that it still holds when the error bound is itself rounded.
    """
    total = roundings * float(np.finfo(dtype).eps) / 2
    return total / (1 - 3 * total) if total < 0.25 else math.nan


@final
@dataclass(frozen=True)
class Rounding:
    """The dtype that the network computes in, and the one that its bounds are computed in."""

    network: Float
    bounds: Float

    def share(self, roundings: int) -> float:
        """Bound the rounding error of a sum, as a fraction of the total magnitude of its terms. The
        network rounds `roundings` times in the sum; the verifier's own rounding is covered too."""
        return gamma(roundings, self.network) + gamma(roundings + 6, self.bounds)

    def sum_shares(self, terms: int, of_a_term: int, additions: Numbers) -> tuple[Numbers, Numbers]:
        """Bound the rounding error of a sum in any order, as a share of its terms' total magnitude
        plus a share of its own. Each term rounds `of_a_term` times, and only so many `additions`
        have two operands other than 0.

        An addition errs by a share of its result. No partial sum passes the total of the terms of
        one sign, which is at most the mean of those two magnitudes.
        """
        half, worst = additions * (gamma(1, self.network) / 2), self.share(terms + 6)
        others = gamma(of_a_term, self.network) + gamma(terms + 12, self.bounds)
        return others + half * (1 + 3 * worst), half

    def coefficient_share(self, numbers: int) -> float:
        """Bound the relative rounding error of CROWN's coefficients and sums. `numbers` is how many
        scalars the network computes, which limits the terms in any such sum."""
        return 8 * gamma(numbers + 64, self.bounds)

    @functools.cached_property
    def tiny(self) -> float:
        """The smallest normal float of the network's dtype. Smaller ones may be flushed to zero."""
        return float(np.finfo(self.network).tiny)

    @functools.cached_property
    def floor(self) -> float:
        return 2 * self.tiny / float(np.finfo(self.network).eps)

    @functools.cached_property
    def most(self) -> float:
        return float(np.finfo(self.network).max) / 4

    def size(self, x: Numbers) -> Numbers:
        """Return `|x|` plus a tiny constant, so that an error bound proportional to the result also
        covers subnormal numbers being flushed to zero."""
        return abs(x) + self.floor

    def checked(self, box: Box, largest: Numbers = 0) -> Box:
        """Return the box with NaN (no bound) wherever the network may overflow, in the value itself
        or in the `largest` intermediate result that leads to it."""
        is_safe = (box.magnitude < self.most) & (largest < self.most)
        if (xp := namespace(is_safe)) is np and is_safe.all():
            return box
        return box.mapped(lambda end: xp.where(is_safe, end, np.nan))
