"""Finds which way a cell is wrong, for a reason: high, low, its category, or missing.

A number's side of the median would not do. It would call a middling income high, where the model
only ever wants more. So the model is asked, by putting typical values in the cell.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.running import run_many
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.readers.cells import Cells
from glassfold.data.schema.columns import CategoryColumn, DateColumn, NumberColumn
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import as_explained
from glassfold.tasks.subject import take_rows
from glassfold.tasks.table.layout import Layout

HIGH, LOW, CATEGORY, BLANK, RULE = "high", "low", "category", "missing", "rule"
_TRIED, _AT_ONCE = 8, 256


@cache_per_network
def _known_curves(net: Network) -> dict[tuple[int, bytes], Floats]:
    return {}


class Prober(NamedTuple):
    """Runs a network on a table's rows, with one cell of each set to typical values."""

    layout: Layout
    net: Network
    typical: Value  # the stand-in rows
    xs: Value
    explained: Ints  # the output that each row's reasons explain
    regional: Sequence[str] = ()  # columns whose effect a claim changes in some rows only

    def directions(self, place: int, cells: Cells, rows: Ints, scores: Floats) -> np.ndarray:
        """Return the direction of one column in these rows, where it has these scores."""
        column = self.layout.columns[place]
        if isinstance(column, CategoryColumn):
            return np.where(cells.keys()[rows] == "", BLANK, CATEGORY)
        is_given, found = ~column.unrecognised(cells)[rows], np.full(len(rows), BLANK, object)
        is_high = self._are_high(place, column, rows[is_given], scores[is_given])
        found[is_given] = np.where(is_high, HIGH, LOW)
        return found

    def _are_high(
        self, place: int, column: NumberColumn | DateColumn, rows: Ints, scores: Floats
    ) -> Bools:
        """Tell which numbers are high, in that lower values weaken the reason more than higher do.

        The column's partial dependence answers if it accounts for half the score, or agrees with
        the number's side of the median. Otherwise other columns matter, so the row itself is run.
        """
        entry, donors = self.layout.numeric.index(place), self._donors(place, column)
        typical, own = self.typical[0][donors, entry], self.xs[0][rows, entry]
        sides = np.sign(own[:, None] - typical[None])
        centre = sum(column.extent[:2]) / 2 - getattr(column, "origin", column.median)
        is_high = np.where(sides.sum(1) == 0, own > centre, sides.sum(1) > 0)
        is_between = (typical[0] < own) & (own < typical[-1])

        curves, outputs = self._curves(place, donors), self.explained[rows]
        at_own = np.column_stack([np.interp(own, typical, curve) for curve in curves.T])
        falls = at_own[np.arange(len(rows)), outputs, None] - curves.T[outputs]
        weakening = np.sign(scores)[:, None] * falls
        by_curve = _lower_side_wins(weakening, sides, is_high)
        is_unsure = (by_curve != is_high) & (weakening.mean(1) < np.abs(scores) / 2)
        is_unsure = is_between & (is_unsure | (column.name in self.regional))
        is_high = np.where(is_between, by_curve, is_high)
        if len(at := np.flatnonzero(is_unsure)):
            weakening = np.sign(scores[at])[:, None] * self._falls(place, rows[at], donors)
            is_high[at] = _lower_side_wins(weakening, sides[at], is_high[at])
        return is_high

    def _donors(self, place: int, column: NumberColumn | DateColumn) -> Ints:
        """Return some stand-in rows that span a number's range, in rising order of its value."""
        entries = np.column_stack(self.typical)[:, self.layout.flat_owners == place]
        order = np.argsort(entries[:, 0], kind="stable")
        if column.has_missing and (is_given := entries[order, -1] == 0).any():
            order = order[is_given]
        return order[np.linspace(0, len(order) - 1, _TRIED).round().astype(int)]

    def _curves(self, place: int, donors: Ints) -> Floats:
        """Return the mean outputs of the stand-in rows with each donor's cell: donors × outputs."""
        known, key = _known_curves(self.net), (place, self.typical[0].tobytes())
        if key not in known:
            rows = np.tile(np.arange(len(self.typical[0])), _TRIED)
            each = donors.repeat(len(self.typical[0]))
            ys = self._run(take_rows(self.typical, rows), place, each)
            known[key] = ys.reshape(_TRIED, -1, ys.shape[1]).mean(1)
        return known[key]

    def _falls(self, place: int, rows: Ints, donors: Ints) -> Floats:
        """Return how far each row's output falls with each donor's cell: rows × donors."""
        tried = np.tile(np.append(-1, donors), len(rows))
        rows = rows.repeat(1 + _TRIED)
        # Batches of the one size that the curves have need nothing more to be compiled.
        batches = np.resize(np.arange(len(rows)), (-(-len(rows) // _AT_ONCE), _AT_ONCE))
        each = [self._run(take_rows(self.xs, rows[at]), place, tried[at]) for at in batches]
        ys = np.concatenate(each)[np.arange(len(rows)), self.explained[rows]]
        ys = ys.reshape(-1, 1 + _TRIED)
        return ys[:, :1] - ys[:, 1:]

    def _run(self, xs: Value, place: int, donors: Ints) -> Floats:
        """Run rows with one cell taken from a stand-in row each, or kept where the donor is −1."""
        is_taken = (donors >= 0)[:, None] & (np.arange(len(self.layout.columns)) == place)[None]
        mixed = self.layout.mix(xs, take_rows(self.typical, donors), is_taken)
        return as_explained(np.asarray(run_many(self.net, mixed), float))


def _lower_side_wins(weakening: Floats, sides: Floats, if_equal: Bools) -> Bools:
    lead = np.sum(weakening * sides, axis=1)
    return np.where(lead == 0, if_equal, lead > 0)
