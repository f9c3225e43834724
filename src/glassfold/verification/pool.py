"""Storage for the open subproblems of branch and bound, as a table with a row for each."""

from collections.abc import Hashable
from typing import TypeAlias, final

import numpy as np

from glassfold.ndarrays import Bools, Ints

Subproblems: TypeAlias = dict[Hashable, np.ndarray]  # by column, an array with a row for each


def select(parts: Subproblems, rows: Ints | Bools | slice) -> Subproblems:
    return {name: column[rows] for name, column in parts.items()}


def concatenate(first: Subproblems, *others: Subproblems) -> Subproblems:
    return {name: np.concatenate([parts[name] for parts in (first, *others)]) for name in first}


@final
class Pool:
    """A table of subproblems whose freed rows (slots) are reused. A subproblem that is added
    without some column gets zeros in it."""

    def __init__(self) -> None:
        self.columns: Subproblems = {}
        self.is_used = np.zeros(0, bool)

    @property
    def slots(self) -> Ints:
        return np.flatnonzero(self.is_used)

    @property
    def bytes(self) -> int:
        return int(self.is_used.sum()) * sum(c[:1].nbytes for c in self.columns.values())

    def add(self, parts: Subproblems) -> None:
        count = len(next(iter(parts.values())))
        if len(free := np.flatnonzero(~self.is_used)) < count:
            more = max(count, len(self.is_used) // 2)
            self.is_used = _grow(self.is_used, more)
            for name, column in self.columns.items():
                self.columns[name] = _grow(column, more)
            free = np.flatnonzero(~self.is_used)
        for name in parts.keys() - self.columns.keys():
            self.columns[name] = _grow(parts[name][:0], len(self.is_used))
        self.is_used[free[:count]] = True
        for name, column in self.columns.items():
            column[free[:count]] = parts.get(name, 0)

    def remove(self, slots: Ints) -> None:
        self.is_used[slots] = False


def _grow(column: np.ndarray, more: int) -> np.ndarray:
    grown = np.zeros((len(column) + more, *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown
