"""Finds the bin of each number of a table, in all its columns at once."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Float
from glassfold.ndarrays import Floats, Ints

_FEW_NUMBERS = 512
_CELLS, _FAR = 1024, 1e30


class _Scale(NamedTuple):
    """Cuts each column's range into cells of one width."""

    low: Floats
    gain: Floats

    def cells(self, xs: Floats) -> Ints:
        """Number the cells, column after column. In spite of rounding, a greater number is never in
        an earlier cell, and NaN is in the last."""
        with np.errstate(all="ignore"):
            places = xs - self.low
            places *= self.gain
        np.fmin(places, _CELLS - 1, out=places)
        cells = places.clip(0, _CELLS - 1, out=places).astype(np.intp)
        cells += np.arange(0, _CELLS * len(self.low), _CELLS)
        return cells


@final
class Binning:
    """Counts the edges that lie below each number, as `searchsorted` does, but sooner.

    `edges` has each column's, in order. NaN lies above them all.
    """

    def __init__(self, edges: Sequence[Floats], dtype: Float) -> None:
        self._counts = np.array([*map(len, edges)])
        self._edges = np.full((len(edges), self._counts.max() + 1), np.inf, dtype)
        for row, each in zip(self._edges, edges, strict=True):
            row[: len(each)] = each
        self._is_past_end = np.arange(self._edges.shape[1]) >= self._counts[:, None]

    def __call__(self, xs: Floats) -> Ints:
        """Take rows × columns of numbers to their bins."""
        if xs.size <= _FEW_NUMBERS:  # two searches serve all the columns
            distinct, keys, first_keys, firsts = self._ranks
            return keys.searchsorted(distinct.searchsorted(xs) + first_keys) - firsts
        # The edges in earlier cells are below a number, so only its own cell's are bisected.
        scale, firsts, steps = self._index
        edges, at = self._edges.ravel(), firsts.take(scale.cells(xs))
        lasts = np.arange(0, edges.size, self._edges.shape[1]) + self._counts
        for step in steps:
            tried = np.minimum(at + (step - 1), lasts) if step > 1 else at
            is_past = ~(xs <= edges.take(tried, mode="clip"))
            at += is_past * step if step > 1 else is_past
        np.minimum(at, lasts, out=at)
        at -= lasts - self._counts
        return at

    @cached_property
    def _ranks(self) -> tuple[Floats, Ints, Ints, Ints]:
        """All the distinct edges; a key for each edge, by its column and then its rank among those;
        and each column's least key and first edge."""
        distinct, ranks = np.unique(self._edges[~self._is_past_end], return_inverse=True)
        first_keys = (len(distinct) + 1) * np.arange(len(self._counts))
        firsts = self._counts.cumsum() - self._counts
        return distinct, ranks + first_keys.repeat(self._counts), first_keys[None], firsts[None]

    @cached_property
    def _index(self) -> tuple[_Scale, Ints, list[int]]:
        """The cells, each one's first edge, and the steps of a bisection of the fullest."""
        is_near = abs(self._edges) < _FAR
        low = self._edges.min(1, where=is_near, initial=_FAR)
        span = self._edges.max(1, where=is_near, initial=-_FAR) - low
        scale = _Scale(low, (_CELLS - 2) / np.where(span > 1 / _FAR, span, 1))
        cells = scale.cells(self._edges.T).T[~self._is_past_end]
        counts = np.bincount(cells, minlength=_CELLS * len(low)).reshape(-1, _CELLS)
        firsts = counts.cumsum(1) - counts + self._edges.shape[1] * np.arange(len(low))[:, None]
        return scale, firsts.ravel(), [2**i for i in range(int(counts.max()).bit_length())][::-1]
