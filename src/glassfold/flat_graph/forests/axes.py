"""The axes of the grid that a forest's cuts make of its input, and conditions along each.

An axis is cut into *cells*, within which no split changes its side. A *condition* is the set of
cells that the splits on the way to a node allow. Arrays of conditions have the nodes first.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, final

import numpy as np

from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Bools, Ints

Conditions: TypeAlias = np.ndarray


class Placement(NamedTuple):
    """Where one feature of a forest lies in the grid: its axis, and its bin in each cell."""

    axis: int
    bins: Ints


Placements: TypeAlias = Mapping[int, Placement]  # by feature


class Runs(NamedTuple):
    """Runs of consecutive cells, from `starts` up to but not including `stops`."""

    owners: Ints  # the condition that each is a part of
    starts: Ints
    stops: Ints


@dataclass(frozen=True)
class GridAxis(abc.ABC):
    cells: int

    @abc.abstractmethod
    def whole(self) -> Conditions:
        """Return the one condition that allows every cell."""

    @abc.abstractmethod
    def sides(self, trees: Trees, splits: Ints, bins: Ints) -> tuple[Conditions, Conditions]:
        """Return the cells that some splits on one feature send left, and those they send right."""

    @abc.abstractmethod
    def intersect(self, first: Conditions, second: Conditions) -> Conditions: ...

    @abc.abstractmethod
    def is_empty(self, conditions: Conditions) -> Bools: ...

    @abc.abstractmethod
    def overlaps(self, conditions: Conditions, low: int, high: int) -> Bools:
        """Tell which conditions allow some cell from `low` to `high`."""

    @abc.abstractmethod
    def runs(self, conditions: Conditions) -> Runs: ...


@final
class OrderedAxis(GridAxis):
    """An axis that only thresholds cut. A condition is a range of the cells before the last, and a
    flag for the last, which may be that of missing values: (−low, high, flag)."""

    def whole(self) -> Conditions:
        return np.array([0, self.cells - 2, 1], np.int32)

    def sides(self, trees: Trees, splits: Ints, bins: Ints) -> tuple[Conditions, Conditions]:
        going_left = bins[:-1].searchsorted(trees.cut_ranks[splits], "right")
        left, right = np.tile(self.whole(), (2, len(splits), 1))
        left[:, 1], right[:, 0] = going_left - 1, -going_left
        right[:, 2] = trees.goes_right(splits, bins[-1])
        left[:, 2] = 1 - right[:, 2]
        return left, right

    def intersect(self, first: Conditions, second: Conditions) -> Conditions:
        return np.minimum(first, second)

    def is_empty(self, conditions: Conditions) -> Bools:
        return (conditions[:, 0] + conditions[:, 1] < 0) & (conditions[:, 2] == 0)

    def overlaps(self, conditions: Conditions, low: int, high: int) -> Bools:
        negated, highs, flags = conditions.T
        in_range = np.minimum(negated, -low) + np.minimum(highs, high) >= 0
        return in_range | (flags > 0) if high == self.cells - 1 else in_range

    def runs(self, conditions: Conditions) -> Runs:
        negated, highs, flags = conditions.T
        ranged, flagged = np.flatnonzero(negated + highs >= 0), np.flatnonzero(flags)
        last = np.full(len(flagged), self.cells - 1)
        starts, stops = np.append(-negated[ranged], last), np.append(highs[ranged], last) + 1
        return Runs(np.append(ranged, flagged), starts, stops)


@final
class UnorderedAxis(GridAxis):
    """An axis whose splits may take any set of cells. A condition has a bit for each cell."""

    def _packed(self, members: Bools) -> Conditions:
        padded = np.zeros((*members.shape[:-1], -(-self.cells // 64) * 64), bool)
        padded[..., : self.cells] = members
        return np.packbits(padded, -1, bitorder="little").view(np.uint64)

    def whole(self) -> Conditions:
        return self._packed(np.ones(self.cells, bool))

    def sides(self, trees: Trees, splits: Ints, bins: Ints) -> tuple[Conditions, Conditions]:
        right = self._packed(trees.goes_right(splits[:, None], bins[None]))
        return right ^ self.whole()[None], right

    def intersect(self, first: Conditions, second: Conditions) -> Conditions:
        return first & second

    def is_empty(self, conditions: Conditions) -> Bools:
        return np.asarray(~conditions.any(1))

    def overlaps(self, conditions: Conditions, low: int, high: int) -> Bools:
        cells = np.arange(self.cells)
        wanted = self._packed((low <= cells) & (cells <= high))
        return np.any([conditions[:, i] & wanted[i] != 0 for i in np.flatnonzero(wanted)], axis=0)

    def runs(self, conditions: Conditions) -> Runs:
        as_bytes = np.ascontiguousarray(conditions).view(np.uint8)
        members = np.unpackbits(as_bytes, 1, self.cells, "little").view(np.int8)
        owners, ends = np.nonzero(np.diff(members, prepend=np.int8(0), append=np.int8(0)))
        return Runs(owners[::2], ends[::2], ends[1::2])


def grid_axes(cells: Sequence[int], forests: Iterable[tuple[Trees, Placements]]) -> list[GridAxis]:
    """Return axes with these numbers of cells, each of the kind that all these forests need."""
    unordered = set()
    for trees, placements in forests:
        with_sets = set(trees.features[~trees.is_leaf & (trees.cut_counts != 1)].tolist())
        for feature, (axis, bins) in placements.items():
            is_rising = np.all(np.diff(bins[:-1], append=len(trees.edges[feature])) >= 0)
            if feature in with_sets or not is_rising:
                unordered.add(axis)
    return [(UnorderedAxis if i in unordered else OrderedAxis)(n) for i, n in enumerate(cells)]
