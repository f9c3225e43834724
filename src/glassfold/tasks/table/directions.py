"""Finds which way a cell is wrong, for a reason: high, low, its category, or missing.

A number's side of the median would not do. It would call a middling income high, where the model
only ever wants more. So the model is asked, by putting typical values in the cell.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.core.semantics.running import run_many
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.readers.cells import Cells
from glassfold.data.schema.columns import CategoryColumn, Column
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import as_explained
from glassfold.tasks.subject import take_rows
from glassfold.tasks.table.layout import Layout

HIGH, LOW, CATEGORY, BLANK, RULE = "high", "low", "category", "missing", "rule"
_TRIED, _AT_ONCE = 8, 2048


class Cited(NamedTuple):
    """The cells that are given as reasons."""

    rows: Ints
    columns: Ints
    scores: Floats  # what each adds to its row's explained output


class Prober(NamedTuple):
    """Runs a network on a table's rows, with one cell of each set to a typical value."""

    layout: Layout
    net: Network
    typical: Value  # the stand-in rows
    xs: Value
    ys: Floats  # the network's outputs on `xs`
    explained: Ints  # the output that each row's reasons explain

    def directions(self, cited: Cited, cells: Sequence[Cells]) -> np.ndarray:
        """Return the direction of each cited cell."""
        found, is_number = (
            np.full(len(cited.rows), CATEGORY, object),
            np.zeros_like(cited.rows, bool),
        )
        for place in np.unique(cited.columns).tolist():
            column, at = self.layout.columns[place], np.flatnonzero(cited.columns == place)
            is_missing = _are_missing(column, cells[place])[cited.rows[at]]
            found[at[is_missing]] = BLANK
            is_number[at] = ~is_missing & (not isinstance(column, CategoryColumn))
        if is_number.any():
            found[is_number] = np.where(self._are_high(_select(cited, is_number)), HIGH, LOW)
        return found

    def _are_high(self, cited: Cited) -> Bools:
        """Tell which numbers are high, in that lower typical values would weaken the reason.

        One value towards the median is tried first, and settles the matter if it takes away half
        the score. Otherwise all are tried, and the side wins that weakens the reason more.
        """
        entries = np.searchsorted(self.layout.numeric, cited.columns)
        donors = self._donors()[entries]
        typical = self.typical[0][donors, entries[:, None]]
        own = self.xs[0][cited.rows, entries][:, None]
        is_below, is_above = typical < own, typical > own
        below, above = is_below.sum(1), is_above.sum(1)
        is_high = np.where(below == above, own[:, 0] > self._midpoints()[entries], below > above)
        unsure = np.flatnonzero((below > 0) & (above > 0))
        middle = np.where(is_high, below // 2, _TRIED - 1 - above // 2)[unsure]
        first = self._weakening(_select(cited, unsure), donors[unsure, middle])
        unsure = unsure[first < np.abs(cited.scores[unsure]) / 2]
        each = self._weakening(_select(cited, unsure.repeat(_TRIED)), donors[unsure].ravel())
        lead = np.sum(each.reshape(-1, _TRIED) * np.sign(own - typical)[unsure], axis=1)
        is_high[unsure] = np.where(lead == 0, is_high[unsure], lead > 0)
        return is_high

    def _midpoints(self) -> Floats:
        """The middle of each number's range, as it is encoded."""
        columns = (c for c in self.layout.columns if not isinstance(c, CategoryColumn))
        return np.array([sum(c.extent[:2]) / 2 - getattr(c, "origin", c.median) for c in columns])

    def _donors(self) -> Ints:
        """For each number, some stand-in rows that span its range, in rising order of its value."""
        entries, donors = np.column_stack(self.typical), []
        for entry, place in enumerate(self.layout.numeric):
            order = np.argsort(entries[:, entry], kind="stable")
            if getattr(self.layout.columns[place], "has_missing", False):
                is_given = entries[order, np.flatnonzero(self.layout.flat_owners == place)[-1]] == 0
                order = order[is_given] if is_given.any() else order
            donors.append(order[np.linspace(0, len(order) - 1, _TRIED).round().astype(int)])
        return np.array(donors)

    def _weakening(self, cited: Cited, donors: Ints) -> Floats:
        """Return how much each reason is weakened when its cell comes from that stand-in row."""
        # Batches as long as the table's own need nothing to be compiled anew.
        count, size = len(donors), min(len(self.ys), _AT_ONCE)
        changes = [np.zeros((0, self.ys.shape[1]))]
        for at in np.resize(np.arange(count), (-(-count // size), size)):
            xs, others = take_rows(self.xs, cited.rows[at]), take_rows(self.typical, donors[at])
            is_taken = cited.columns[at, None] == np.arange(len(self.layout.columns))[None]
            mixed = self.layout.mix(xs, others, is_taken)
            changes.append(self.ys[cited.rows[at]] - np.asarray(run_many(self.net, mixed)))
        falls = as_explained(np.concatenate(changes)[:count])
        return np.sign(cited.scores) * falls[np.arange(count), self.explained[cited.rows]]


def _select(cited: Cited, at: Ints | Bools) -> Cited:
    return Cited(cited.rows[at], cited.columns[at], cited.scores[at])


def _are_missing(column: Column, cells: Cells) -> Bools:
    return cells.keys() == "" if isinstance(column, CategoryColumn) else column.unrecognised(cells)
