"""Finds each tree's least and greatest leaf that a box reaches, with one bit for each leaf.

As in QuickScorer (Lucchese et al., 2015), each axis has a mask of the leaves that a range of its
cells allows, and a box reaches those that are in the masks of all axes. A tree's leaves are in the
order of their scores, so its least is the first bit that is set.
"""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.forests.axes import Conditions, GridAxis, OrderedAxis
from glassfold.ndarrays import Floats, Ints

Masks: TypeAlias = np.ndarray  # … × words, with a bit for each leaf
_KEPT_BYTES, _WORDS_AT_ONCE = 2**28, 2**15
_CELL_BITS = 24


@final
class Ranking:
    """The leaves of some trees, sorted within each tree by a score.

    A tree whose leaves all have one score is left out: `settled` has one leaf of each such tree,
    and `constant` is the sum of their scores. `first_leaves` has one of each other tree.
    """

    def __init__(
        self,
        axes: Sequence[GridAxis],
        conditions: Mapping[int, Conditions],
        trees: Ints,
        scores: Floats,
    ) -> None:
        order = np.lexsort((scores, trees))
        starts = np.flatnonzero(np.diff(trees, prepend=-1))
        counts = np.diff(starts, append=len(trees))
        varies = scores[order[starts]] < scores[order[starts + counts - 1]]
        self.settled, self.first_leaves = order[starts[~varies]], order[starts[varies]]
        self.constant = float(scores[self.settled].sum())
        order, counts = order[np.repeat(varies, counts)], counts[varies]

        self.bits = next(n for n in (16, 32, 64) if n == 64 or n >= counts.max(initial=0))
        self.dtype, lengths = np.dtype(f"<u{self.bits // 8}"), -(-counts // self.bits)
        self.words, self._first_words = int(lengths.sum()), np.cumsum(lengths) - lengths
        shifts = self.bits * self._first_words - (np.cumsum(counts) - counts)
        places = np.arange(len(order)) + np.repeat(shifts, counts)
        # A place with no leaf holds a copy of any leaf, whose bit is never set.
        leaves = np.zeros(self.words * self.bits, int)
        leaves[places], self._is_leaf = order, np.zeros(len(leaves), bool)
        self._is_leaf[places] = True
        self.axes, self._conditions = axes, dict[int, Conditions]()
        for i, each in conditions.items():
            if np.any((kept := each.take(leaves, 0)) != axes[i].whole()[None]):
                self._conditions[i] = np.asfortranarray(kept)
        self.read = np.array([*self._conditions], int)  # the axes that matter
        self._lasts = np.array([axis.cells - 1 for axis in axes])
        self._is_ordered = np.array([isinstance(axis, OrderedAxis) for axis in axes])

        # After each word's scores comes what a word with no bit set gives.
        in_words = scores[leaves].reshape(self.words, self.bits)
        self._rising = np.column_stack([in_words, np.full(self.words, np.inf)]).ravel()
        self._falling = np.column_stack([np.full(self.words, -np.inf), in_words]).ravel()
        self._offsets = np.arange(self.words) * (self.bits + 1)
        self._lock, self._keys, self._rows = threading.Lock(), np.array([-1]), np.zeros(1, int)
        self._table: Masks = self._packed(self._is_leaf)[None]

    @property
    def width(self) -> int:
        """How many boxes to take at once, to stay in the processor's cache."""
        return max(1, _WORDS_AT_ONCE // max(1, self.words))

    def batches(self, count: int) -> list[slice]:
        return [slice(at, at + self.width) for at in range(0, count * bool(self.words), self.width)]

    def _packed(self, flags: np.ndarray) -> Masks:
        return np.packbits(flags & self._is_leaf, bitorder="little").view(self.dtype)

    def _find(self, keys: Ints) -> tuple[Masks, Ints]:
        """Return the table of masks, and each key's row in it. A mask is made on first use."""
        with self._lock:
            at = self._keys.searchsorted(keys, "right") - 1
            if len(new := np.unique(keys[self._keys[at] != keys])):
                if len(self._keys) * self._table[0].nbytes > _KEPT_BYTES:
                    self._keys, self._rows, new = self._keys[:1], self._rows[:1], np.unique(keys)
                    self._table = self._table[:1]
                self._add_masks(new)
                at = self._keys.searchsorted(keys)
            return self._table, self._rows[at]

    def _add_masks(self, keys: Ints) -> None:
        used = len(self._keys)
        if used + len(keys) > len(self._table):
            self._table = np.resize(self._table, (used + max(used, len(keys)), self.words))
        for row, key in enumerate(keys.tolist(), used):
            (i, low), high = divmod(key >> _CELL_BITS, 2**_CELL_BITS), key % 2**_CELL_BITS
            self._table[row] = self._packed(self.axes[i].overlaps(self._conditions[i], low, high))
        at = self._keys.searchsorted(keys)
        self._rows = np.insert(self._rows, at, used + np.arange(len(keys)))
        self._keys = np.insert(self._keys, at, keys)

    def rows_for(self, axes: Ints, low: Ints, high: Ints) -> tuple[Masks, Ints]:
        """Return a table of masks, and two of its rows for each range of cells. The leaves in both
        are those that the range allows. On an ordered axis each row speaks of one end, so that few
        masks are ever needed."""
        lasts, is_ordered = self._lasts[axes], self._is_ordered[axes]
        start = (axes << _CELL_BITS) + low << _CELL_BITS
        from_low = start + np.where(is_ordered, np.maximum(high, lasts - 1), high)
        to_high = np.where(is_ordered, axes << 2 * _CELL_BITS, start) + high
        return self._find(np.array([from_low, to_high]))

    def reached(self, cells: Box) -> Masks:
        """Return the leaves that each box of cells reaches."""
        low, high = cells.lower[:, self.read], cells.upper[:, self.read]
        table, rows = self.rows_for(self.read[None], low, high)
        rows = rows.swapaxes(1, 2)
        is_shared = (rows == rows[..., :1]).all(2)
        is_repeat = np.array([np.zeros(len(self.read), bool), (rows[0] == rows[1]).all(1)])
        shared = np.bitwise_and.reduce(table[[0, *rows[is_shared][:, 0]]])
        masks = np.tile(shared, (len(low), 1))
        for each in rows[~is_shared & ~is_repeat]:
            masks &= table.take(each, 0)
        return masks

    def _by_tree(self, choose: Any, of_words: np.ndarray) -> np.ndarray:
        if len(self._first_words) == self.words:
            return of_words
        return choose.reduceat(of_words, self._first_words, -1)

    def _first_bits(self, masks: Masks) -> Ints:
        """Return the place among the scores of each word's first leaf."""
        return np.bitwise_count(~masks & masks - self.dtype.type(1)) + self._offsets

    def least(self, masks: Masks) -> Floats:
        """Return the least score in each tree, among the leaves in the masks."""
        return self._by_tree(np.minimum, self._rising.take(self._first_bits(masks)))

    def greatest(self, masks: Masks) -> Floats:
        """Return the greatest score in each tree, among the leaves in the masks."""
        filled = masks.copy()
        for doubling in range(self.bits.bit_length() - 1):
            filled |= filled >> self.dtype.type(2**doubling)
        return self._by_tree(
            np.maximum, self._falling.take(np.bitwise_count(filled) + self._offsets)
        )

    def best_two(self, masks: Masks) -> tuple[Ints, Floats, Floats]:
        """Return the bit of each tree's least leaf, its score, and the score of the next leaf,
        which is infinite if there is no other."""
        places = self._first_bits(masks)
        if len(self._first_words) == self.words:
            others = masks & masks - self.dtype.type(1)
        else:
            first = self._by_tree(np.minimum, np.where(masks > 0, places, len(self._rising) - 1))
            is_first = places == first[:, self._tree_of_words]
            places, others = first, masks & masks - is_first.astype(self.dtype)
        return places - places // (self.bits + 1), self._rising.take(places), self.least(others)

    @cached_property
    def _tree_of_words(self) -> Ints:
        return self._first_words.searchsorted(np.arange(self.words), "right") - 1

    def conditions_of(self, axis: int) -> tuple[Ints, Conditions]:
        """Return the bits of the leaves that depend on an axis, and their conditions along it."""
        conditions = self._conditions[axis]
        is_limited = (conditions != self.axes[axis].whole()[None]).any(1)
        bits = np.flatnonzero(is_limited & self._is_leaf)
        return bits, conditions[bits]
