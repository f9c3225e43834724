"""Intervals, and bounds on rounding.

Two kinds of rounding are allowed for. The network's is that of float32 or float64, with its sums in
any order. The checker's own is that of float64. Every result here is moved outward by more than
its rounding can have moved it inward, by the bounds of Higham's *Accuracy and Stability of
Numerical Algorithms*, chapter 3.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Floats: TypeAlias = np.ndarray[Any, Any]  # of float64
Ints: TypeAlias = np.ndarray[Any, Any]
Bools: TypeAlias = np.ndarray[Any, Any]

# The checker's own rounding in a short formula, as a share of its terms: 16 roundings of float64.
OWN_ERROR = 2.0**-49
TINY = 1e-300  # more than a short formula loses to underflow. It also keeps a divisor from 0


@dataclass(frozen=True, slots=True)
class Box:
    """A lower and an upper bound for each entry of an array."""

    lower: Floats
    upper: Floats

    def __getitem__(self, index: Any) -> "Box":
        return Box(self.lower[index], self.upper[index])

    @property
    def centre(self) -> Floats:
        return self.lower * 0.5 + self.upper * 0.5

    @property
    def radius(self) -> Floats:
        return self.upper * 0.5 - self.lower * 0.5

    @property
    def size(self) -> Floats:
        """The greatest absolute value."""
        return np.maximum(-self.lower, self.upper)

    def mapped(self, function: Callable[[Floats], Floats]) -> "Box":
        return Box(function(self.lower), function(self.upper))

    def widened(self, margin: Floats | float) -> "Box":
        return Box(self.lower - margin, self.upper + margin)

    def flushed(self, tiny: float) -> "Box":
        """Take in 0 wherever a number may be so small that it is flushed to 0."""
        lower = np.where(self.lower < tiny, np.minimum(self.lower, 0), self.lower)
        return Box(lower, np.where(self.upper > -tiny, np.maximum(self.upper, 0), self.upper))


def hull(*points: Floats) -> Box:
    """Return the least box that holds some points."""
    return Box(functools.reduce(np.minimum, points), functools.reduce(np.maximum, points))


class Rounding(NamedTuple):
    """How an operation rounds."""

    unit: float  # the greatest relative error of one rounding
    tiny: float  # a smaller number may be flushed to 0
    most: float  # a proof fails if a number may be larger, since it could overflow

    @staticmethod
    def of(dtype: Any) -> "Rounding":
        limits = np.finfo(dtype)
        return Rounding(
            float(limits.eps) / 2, float(limits.tiny), min(float(limits.max) / 4, EXACT.most)
        )

    def scaled(self, factor: float) -> "Rounding":
        """Allow for inner results that are up to `factor` times larger or smaller than the terms,
        as the sum in a mean is."""
        return self._replace(tiny=self.tiny * factor, most=self.most / factor)

    def share(self, roundings: Any) -> Any:
        """Bound the relative error after this many roundings, which is Higham's γ."""
        total = roundings * self.unit
        return total / (1 - 2 * total)

    def held(self, constants: Floats) -> Floats:
        """Return constants as the network holds them."""
        return constants.astype(np.float32).astype(float) if self.unit > 1e-9 else constants


EXACT = Rounding(0.0, TINY, 1e150)  # real arithmetic, for what the checker adds to a network
