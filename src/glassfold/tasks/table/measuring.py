"""Measures what each input of an additive function adds, and each pair, by running it.

An input is one number or one token of a table's encoded row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.core.values import Value
from glassfold.ndarrays import Floats, Ints

_ROWS_AT_ONCE = 2048


def embed_each(
    embed: Callable[[Value], Value], numbers: int, values: Sequence[np.ndarray]
) -> list[Floats]:
    """Return each input's embeddings at its own `values`. The first inputs are the numbers."""
    columns = [np.resize(each, max(map(len, values))) for each in values]
    vector = [np.column_stack(columns[:numbers])] if numbers else []
    embeddings = np.asarray(embed((*vector, *columns[numbers:])))
    return [embeddings[: len(each), i] for i, each in enumerate(values)]


@final
@dataclass(frozen=True)
class Effects:
    """What an additive function gains as its inputs move from a reference to some points."""

    run: Callable[[Floats], Floats]  # from rows × inputs × features to rows × outputs
    reference: Floats  # inputs × features
    points: Sequence[Floats]  # for each input: points × features

    def at_reference(self) -> Floats:
        return self.run(self.reference[None])[0]

    def alone(self, i: int) -> Floats:
        """Return what one input adds at each of its points, as points × outputs."""
        return self._gain({i: np.arange(len(self.points[i]))})

    def together(self, kept: Mapping[int, Ints]) -> Floats:
        """Return what two inputs add beyond what each adds alone, on the grid of their `kept`
        points, as the first's points × the second's × outputs."""
        grid = np.meshgrid(*kept.values(), indexing="ij")
        both = self._gain({i: at.ravel() for i, at in zip(kept, grid, strict=True)})
        first, second = (self._gain({i: at}) for i, at in kept.items())
        return both.reshape(*grid[0].shape, -1) - first[:, None] - second[None]

    def _gain(self, places: Mapping[int, Ints]) -> Floats:
        count, gains = len(next(iter(places.values()))), []
        for first in range(0, count, _ROWS_AT_ONCE):
            rows = np.repeat(self.reference[None], 1 + min(count - first, _ROWS_AT_ONCE), axis=0)
            for i, at in places.items():
                rows[1:, i] = self.points[i][at[first : first + _ROWS_AT_ONCE]]
            ys = self.run(rows)
            gains.append(ys[1:] - ys[0])
        return np.vstack(gains)
