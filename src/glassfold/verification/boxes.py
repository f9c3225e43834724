"""Boxes, and how far rounding can carry a result out of one.

NaN in a box means that nothing is known: the network itself may give NaN or overflow there.
"""

import math
from dataclasses import dataclass
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import over
from glassfold.core.precision import Float
from glassfold.core.types import Type
from glassfold.core.values import Numeric, Value


@final
class Box(eqx.Module):
    """All that lies between two arrays, entry by entry. Of tokens, all from one to the other."""

    lower: Any
    upper: Any

    @property
    def centre(self) -> Any:
        return self.lower / 2 + self.upper / 2

    @property
    def radius(self) -> Any:
        return self.upper / 2 - self.lower / 2

    @property
    def magnitude(self) -> jax.Array:
        return jnp.maximum(-self.lower, self.upper)

    def widened(self, margin: Numeric | float) -> "Box":
        return Box(self.lower - margin, self.upper + margin)

    def cut(self, other: "Box") -> "Box":
        """The intersection. A NaN in `other` cuts nothing, and one of this box's own stays."""
        return Box(
            jnp.where(other.lower > self.lower, other.lower, self.lower),
            jnp.where(other.upper < self.upper, other.upper, self.upper),
        )

    def corner(self, coefficients: jax.Array) -> jax.Array:
        """Where `coefficients · x` is least."""
        return jnp.where(coefficients >= 0, self.lower, self.upper)


def hull(*points: jax.Array) -> Box:
    return Box(jnp.stack(points).min(0), jnp.stack(points).max(0))


def boxed(type_: Type, lower: Value, upper: Value) -> Value:
    return over(type_, lambda _, *both: Box(*both), lower, upper)


def ends(type_: Type, value: Value) -> tuple[Value, Value]:
    return over(type_, lambda _, b: b.lower, value), over(type_, lambda _, b: b.upper, value)


def gamma(roundings: int, dtype: Float) -> float:
    """A bound on the relative error after so many roundings, in whatever order they come.

    This is Higham's γ, with room for the rounding of the margin that it is used in.
    """
    total = roundings * float(np.finfo(dtype).eps) / 2
    return total / (1 - 3 * total) if total < 0.25 else math.nan


@final
@dataclass(frozen=True)
class Rounding:
    """The dtype that the network computes in, and the one that its bounds are computed in."""

    network: Float
    own: Float

    def share(self, roundings: int) -> float:
        """The error of a result, and of its bounds, as a share of the size of its terms."""
        return gamma(roundings, self.network) + gamma(roundings + 6, self.own)

    @property
    def tiny(self) -> float:
        """Anything smaller may be flushed to zero."""
        return float(np.finfo(self.network).tiny)

    def size(self, x: jax.Array | float) -> jax.Array:
        """`|x|`, and so much more that any share of it covers a flush to zero."""
        return jnp.abs(x) + 2 * self.tiny / float(np.finfo(self.network).eps)

    def checked(self, box: Box, largest: jax.Array | float = 0) -> Box:
        """NaN where the result, or the `largest` number on the way to it, may overflow."""
        most = float(np.finfo(self.network).max) / 4
        is_safe = (box.magnitude < most) & (largest < most)
        return Box(jnp.where(is_safe, box.lower, np.nan), jnp.where(is_safe, box.upper, np.nan))
