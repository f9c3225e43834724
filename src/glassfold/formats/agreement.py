"""A network beside what it was imported from or exported to, on the same inputs."""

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
    source: str  # the program that it was compared with
    difference: float | None  # None if that could not be run
    inputs: str = "made-up inputs"
    hindrance: str = "it is not installed"

    @staticmethod
    def of(source: str, found: Any, expected: Any, inputs: str = "made-up inputs") -> "Agreement":
        """A network that gives other results than its source is refused."""
        ours, theirs = ([*map(_unhidden, jax.tree.leaves(side))] for side in (found, expected))
        difference = largest_difference(ours, theirs) if len(ours) == len(theirs) else np.inf
        largest = max(np.abs(own[np.isfinite(own)]).max(initial=1) for own in theirs)
        if not difference <= _TOLERANCE * largest:
            how = f"by {difference:.2g}" if np.isfinite(difference) else "in its shape, or by NaN"
            raise GlassfoldError(
                f"On {inputs} the imported network differs from {source} {how}, so it was refused."
            )
        return Agreement(source, difference, inputs)

    def __str__(self) -> str:
        if self.difference is None:
            return f"The import was not checked against {self.source}: {self.hindrance}."
        gap = f"the largest difference is {self.difference:.2g}"
        return f"Against {self.source}, on {self.inputs}, {gap}."


def _unhidden(ys: Numeric) -> Floats:
    """An import writes a very low number where its source writes minus infinity."""
    return np.where(np.asarray(ys, float) < MASKED_SCORE / 2, -np.inf, ys)


def largest_difference(found: Sequence[Numeric], expected: Sequence[Numeric]) -> float:
    """Infinite where the shapes differ, or where only one side is NaN."""

    def gap(one: Floats, other: Floats) -> float:
        if np.shape(one) != np.shape(other):
            return np.inf
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf)
        return float(np.where(is_same, 0, gaps).max(initial=0))

    return max(
        gap(np.asarray(a, float), np.asarray(b, float))
        for a, b in zip(found, expected, strict=False)
    )
