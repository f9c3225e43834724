"""Products of matrices in which a row's result is the same, bit for bit, in any batch.

BLAS chooses the order of a sum by the shapes of the matrices and by the entry's place in the
result, and not by the numbers. So rows are multiplied only in tiles of a few fixed heights. Before
a shape of weights is first used, random rows are tried at every place of each tile, and the
quickest tiling is kept in which all the places agree.
"""

import functools
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.flat_graph.boxes import Float
from glassfold.ndarrays import Floats

TALLEST = 192  # rows, which every height divides


class Tiling(NamedTuple):
    """The heights of the tiles, from the least. In all but the first, the weights get at least
    `margin` columns of zeros on each side, for kernels that add in another order at the edges."""

    heights: tuple[int, ...]
    margin: int = 0


TILINGS = (
    Tiling((2, 24, TALLEST)),
    Tiling((2, 24, TALLEST), 8),
    Tiling((4, 24, TALLEST)),
    Tiling((16, TALLEST)),
    *(Tiling((height,)) for height in (16, 8, 4, 1)),
)


@final
class TiledProduct:
    """Multiplies each group of a row's entries by its own matrix. `weights` is groups × inputs ×
    outputs. With no `tiling`, NumPy's own loops are used in place of BLAS."""

    def __init__(self, weights: Floats, tiling: Tiling | None) -> None:
        groups, inputs, outputs = weights.shape
        self._tiling, margin = tiling, tiling.margin if tiling else 0
        self._real = slice(margin, margin + outputs)
        width = outputs + 2 * margin + (margin and -outputs % margin)
        self._padded = np.zeros((groups, inputs, width), weights.dtype)
        self._weights = self._padded[..., self._real]
        self._weights[:] = weights

    @staticmethod
    def of(weights: Floats) -> "TiledProduct":
        groups, inputs, outputs = weights.shape
        return TiledProduct(weights, choose_tiling(min(groups, 2), inputs, outputs, weights.dtype))

    def __call__(self, x: Floats) -> Floats:
        """Take rows × (groups · inputs) to rows × groups × outputs."""
        rows, (groups, inputs, _) = len(x), self._weights.shape
        if self._tiling is None:
            columns = x.reshape(rows, groups, inputs, 1)
            y = columns[:, :, 0] * self._weights[:, 0]
            for i in range(1, inputs):
                y += columns[:, :, i] * self._weights[:, i]
            return y
        height = least = self._tiling.heights[0]
        if rows == 1:  # one tile of copies, in the fewest calls
            copies = x.reshape(groups, 1, inputs).repeat(least, 1)
            return np.matmul(copies, self._weights)[None, :, 0]
        for taller in self._tiling.heights[1:]:
            height = taller if 3 * rows > taller else height
        if rows % height:
            x, given = np.zeros((rows + -rows % height, x.shape[1]), x.dtype), x
            x[:rows] = given
        weights = self._weights if height == least else self._padded
        y = np.empty((len(x), groups, weights.shape[2]), x.dtype)
        np.matmul(
            np.ascontiguousarray(x).reshape(-1, height, groups, inputs).swapaxes(1, 2),
            weights,
            out=y.reshape(-1, height, *y.shape[1:]).swapaxes(1, 2),
        )
        return y[:rows] if height == least else y[:rows, :, self._real]


@functools.cache
def choose_tiling(groups: int, inputs: int, outputs: int, dtype: Float) -> Tiling | None:
    """Return the first tiling in which this BLAS gives a row the same result at every place."""
    random = np.random.default_rng(0)
    weights = random.random((groups, inputs, outputs), dtype) - 0.5
    # Two orders of a short sum often agree by chance, and a small product is quick to try.
    trials = random.random((4 if inputs * outputs > 2**10 else 32, groups * inputs), dtype) - 0.5

    def agrees(tiling: Tiling) -> bool:
        product = TiledProduct(weights, tiling)
        return all(
            (product(row[None].repeat(height, 0)) == alone).all()
            for row in trials
            for alone in product(row[None])
            for height in tiling.heights
        )

    with one_blas_thread:
        return next(filter(agrees, TILINGS), None)
