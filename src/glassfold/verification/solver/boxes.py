"""A region as the verifier sees it: rows of entries, each row a box of its own."""

from dataclasses import dataclass, field
from typing import final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import DOUBLE, Box, Float, end_to_end, rounded
from glassfold.flat_graph.lookup import Sets
from glassfold.ndarrays import Bools, Floats, Ints


@final
@dataclass(frozen=True, eq=False)
class Boxes:
    outer: Box  # holds the region, in the network's dtype
    inner: Box  # lies within it, or is as near as the dtype can come
    exact: Box  # in float64; counterexamples keep within it
    centres: Floats
    is_whole: Bools  # rows × entries. A token is whole, and so is whatever has a set
    sets: Sets = field(default_factory=dict)
    originals: Ints | None = None  # rows × entries: the entry that each is a copy of, or itself

    @staticmethod
    def between(
        outer: Box,
        exact: Box,
        dtype: Float,
        centres: Floats | None = None,
        is_whole: Bools | None = None,
        sets: Sets | None = None,
        originals: Ints | None = None,
    ) -> "Boxes":
        """The region's true ends lie between those of `outer` and those of `exact`."""
        is_whole = np.broadcast_to(False if is_whole is None else is_whole, outer.lower.shape)
        outer, exact = (narrowed(box, is_whole, sets or {}) for box in (outer, exact))
        if np.any(is_empty := (outer.lower > outer.upper) & is_whole):
            raise GlassfoldError(
                f"The box is empty: entry {np.argwhere(is_empty)[0, 1]} has no value between its "
                "ends that it may take."
            )
        first, last = rounded(exact.lower, dtype, 1), rounded(exact.upper, dtype, -1)
        with np.errstate(over="ignore"):
            nearest = exact.centre.astype(dtype)
            middles = nearest if centres is None else centres.astype(dtype)
        inner = Box(first, last).mapped(lambda end: np.where(first <= last, end, nearest))
        middles = np.where(is_whole, np.clip(middles, inner.lower, inner.upper), middles)
        middles = narrowed(Box(middles, middles), is_whole, sets or {}).upper
        outer = Box(rounded(outer.lower, dtype, -1), rounded(outer.upper, dtype, 1))
        return Boxes(outer, inner, exact, middles, is_whole, sets or {}, originals)

    def __len__(self) -> int:
        return len(self.centres)

    def beside(self, other: "Boxes") -> "Boxes":
        """Each row, followed by the other's entries."""
        pairs = (self.outer, other.outer), (self.inner, other.inner), (self.exact, other.exact)
        centres = np.hstack([self.centres, other.centres])
        is_whole = np.hstack([self.is_whole, other.is_whole])
        outer, inner, exact = map(end_to_end, pairs)
        return Boxes(outer, inner, exact, centres, is_whole, self.sets)

    def narrowed(self, box: Box, rows: Ints) -> Box:
        return narrowed(box, self.is_whole[rows], self.sets)

    def allowed(self, points: Floats, rows: Ints) -> Floats:
        """Near each point, an input of the network's dtype that lies in its row's region."""
        inner = self.inner[rows]
        points = np.minimum(np.maximum(points, inner.lower), inner.upper).astype(inner.lower.dtype)
        points = np.where(np.isnan(points), inner.lower, points)
        return self.snapped(points, rows)

    def snapped(self, points: Floats, rows: Ints) -> Floats:
        """Whole entries go down to a value that they may take."""
        return self.narrowed(Box(points, points), rows).upper

    def as_given(self, row: int, entries: Floats) -> Floats:
        """An input that lies in the region as that was given. So where no number of the network's
        dtype does, it is float64."""
        inside = np.clip(entries.astype(DOUBLE), self.exact.lower[row], self.exact.upper[row])
        given = entries if np.array_equal(inside, entries) else inside
        return given if self.originals is None else given[self.originals[row]]


def narrowed(box: Box, is_whole: Bools, sets: Sets) -> Box:
    """With the ends of whole entries moved inward, to values that they may take."""
    if not is_whole.any():
        return box
    lower = np.ceil(box.lower, out=box.lower.copy(), where=is_whole)
    upper = np.floor(box.upper, out=box.upper.copy(), where=is_whole)
    for entry, values in sets.items():
        lower[:, entry] = np.append(values, np.inf)[values.searchsorted(lower[:, entry])]
        upper[:, entry] = np.append(-np.inf, values)[values.searchsorted(upper[:, entry], "right")]
    return Box(lower, upper)
