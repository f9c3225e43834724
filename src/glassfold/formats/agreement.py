"""Compares a network's outputs with those of the model it was imported from or exported to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from glassfold.core.values import Numeric
from glassfold.errors import GlassfoldError
from glassfold.layers.transformer import MASKED_SCORE
from glassfold.ndarrays import Floats

_TOLERANCE = 1e-3  # of the largest output, or of 1: far above rounding, and below any misreading


class Agreement(NamedTuple):
    """How closely an imported network matched its source, or why the two could not be compared."""

    source: str  # the program that the network was compared with
    difference: float | None  # None if that could not be run
    inputs: str = "made-up inputs"
    hindrance: str = "it is not installed"

    @staticmethod
    def of(source: str, actual: Any, expected: Any, inputs: str = "made-up inputs") -> "Agreement":
        """Compare the network's outputs with the source's, and refuse the import if they differ."""
        ours, theirs = ([*map(_unhidden, jax.tree.leaves(side))] for side in (actual, expected))
        difference = largest_difference(ours, theirs) if len(ours) == len(theirs) else np.inf
        largest = max(np.abs(y[np.isfinite(y)]).max(initial=1) for y in theirs)
        if not difference <= _TOLERANCE * largest:
            how = f"by {difference:.2g}" if np.isfinite(difference) else "in its shape, or by NaN"
            raise GlassfoldError(
                f"On {inputs} the imported network differs from {source} {how}, so it was refused. "
                "glassfold does not reproduce something that this model does."
            )
        return Agreement(source, difference, inputs)

    def __str__(self) -> str:
        if self.difference is None:
            return f"The import was not checked against {self.source}: {self.hindrance}."
        gap = f"the largest difference is {self.difference:.2g}"
        return f"Against {self.source}, on {self.inputs}, {gap}."


def _unhidden(ys: Numeric) -> Floats:
    """Replace the very low numbers that stand for masked attention scores by minus infinity."""
    return np.where(np.asarray(ys, float) < MASKED_SCORE / 2, -np.inf, ys)


def largest_difference(actual: Sequence[Numeric], expected: Sequence[Numeric]) -> float:
    """Return the largest absolute difference between two lists of arrays.

    It is infinite if their shapes differ, or if only one side is NaN somewhere.
    """

    def gap(one: Floats, other: Floats) -> float:
        if np.shape(one) != np.shape(other):
            return np.inf
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf)
        return float(np.where(is_same, 0, gaps).max(initial=0))

    return max(
        gap(np.asarray(a, float), np.asarray(b, float))
        for a, b in zip(actual, expected, strict=False)
    )
