"""Twins: subproblems of different clauses that have the same box.

Most of the work on a part of the input is to bound its inner values, which no clause changes. So
twins share those bounds. They are all split as the hardest of them asks, and so stay twins.
"""

from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints


class Twins(NamedTuple):
    firsts: Ints  # of each group of twins, its first subproblem
    groups: Ints  # by subproblem

    @staticmethod
    def of(boxes: Box) -> "Twins":
        numbers: dict[bytes, int] = {}
        ends = np.hstack([boxes.lower, boxes.upper])
        groups = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in ends])
        return Twins(np.unique(groups, return_index=True)[1], groups)

    def hardest(self, excess: Floats) -> Ints:
        """Return for each subproblem its twin whose bound has the least `excess`."""
        order = np.lexsort((excess, self.groups))
        return order[self.groups[order].searchsorted(self.groups)]

    def are_several(self, is_open: Bools) -> Bools:
        """Tell for each subproblem whether it is open, and so is one of its twins."""
        return is_open & (np.bincount(self.groups, is_open)[self.groups] > 1)
