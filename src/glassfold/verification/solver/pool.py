"""The open parts of branch and bound, as columns of arrays that have a slot for each part."""

from collections.abc import Hashable
from typing import TypeAlias, final

import numpy as np

from glassfold.ndarrays import Bools, Ints

Parts: TypeAlias = dict[Hashable, np.ndarray]  # by column, an array with a row for each part


def picked(parts: Parts, rows: Ints | Bools | slice) -> Parts:
    return {name: column[rows] for name, column in parts.items()}


def joined(first: Parts, second: Parts) -> Parts:
    return {name: np.concatenate([column, second[name]]) for name, column in first.items()}


@final
class Pool:
    """A column that a part does not have is zeros there."""

    def __init__(self) -> None:
        self.columns: Parts = {}
        self.is_used = np.zeros(0, bool)

    @property
    def slots(self) -> Ints:
        return np.flatnonzero(self.is_used)

    @property
    def bytes(self) -> int:
        return int(self.is_used.sum()) * sum(c[:1].nbytes for c in self.columns.values())

    def add(self, parts: Parts) -> None:
        count = len(next(iter(parts.values())))
        if len(free := np.flatnonzero(~self.is_used)) < count:
            more = max(count, len(self.is_used) // 2)
            self.is_used = _grown(self.is_used, more)
            for name, column in self.columns.items():
                self.columns[name] = _grown(column, more)
            free = np.flatnonzero(~self.is_used)
        for name in parts.keys() - self.columns.keys():
            self.columns[name] = _grown(parts[name][:0], len(self.is_used))
        self.is_used[free[:count]] = True
        for name, column in self.columns.items():
            column[free[:count]] = parts.get(name, 0)

    def take(self, slots: Ints) -> Parts:
        self.is_used[slots] = False
        return picked(self.columns, slots)


def _grown(column: np.ndarray, more: int) -> np.ndarray:
    grown = np.zeros((len(column) + more, *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown
