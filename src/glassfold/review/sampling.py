"""Draws a uniform sample of rows that arrive in parts, however they are cut."""

from typing import Any, final

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.tasks.subject import take_rows


@final
class Sample:
    """Keeps the rows that drew the least lots. A row is a place in nested tuples of arrays.

    >>> sample = Sample(2)
    >>> sample.add(np.array([0.9, 0.3]), np.array(["a", "b"]))
    >>> sample.add(np.array([0.1, 0.5]), np.array(["c", "d"]))
    >>> sample.rows().tolist()
    ['b', 'c']
    """

    def __init__(self, most: int) -> None:
        self._most, self._limit = most, np.inf
        self._pieces: list[tuple[Floats, Any]] = []

    def wants(self, lots: Floats) -> np.ndarray:
        """Return the positions of the rows that may yet be in the sample."""
        return least(lots, self._most, self._limit)

    def add(self, lots: Floats, rows: Any) -> None:
        self._pieces.append(take_rows((lots, rows), self.wants(lots)))
        if sum(len(lots) for lots, _ in self._pieces) > 2 * self._most:
            self._limit = self.drawn()[0].max()

    def drawn(self) -> tuple[Floats, Any]:
        """Return the sample's lots and its rows, in the order in which they came."""
        if len(self._pieces) > 1:
            joined = _concatenate(self._pieces)
            self._pieces = [take_rows(joined, least(joined[0], self._most))]
        return self._pieces[0]

    def rows(self) -> Any:
        return self.drawn()[1]


def least(lots: Floats, most: int, limit: float = np.inf) -> np.ndarray:
    """Return in order the positions of the `most` least lots, among those under the limit."""
    kept = np.flatnonzero(lots < limit)
    return kept if len(kept) <= most else np.sort(kept[np.argpartition(lots[kept], most)[:most]])


def _concatenate(pieces: Any) -> Any:
    if isinstance(pieces[0], tuple):
        return tuple(map(_concatenate, zip(*pieces, strict=True)))
    return None if pieces[0] is None else np.concatenate(pieces)
