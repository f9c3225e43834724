"""Finds which way a cell is wrong, for a reason: high, low, its category, or missing.

A number's side of the median would not do. It would call a middling income high, where the model
only ever wants more. So the model is asked, by putting typical values in the cell.
"""

from typing import final

import numpy as np

from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.data.schema.columns import CategoryColumn
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import as_explained
from glassfold.tasks.table.explainable import Explainable
from glassfold.tasks.table.step_scores import before_rules

DIRECTIONS = HIGH, LOW, CATEGORY, BLANK, RULE = "high", "low", "category", "missing", "rule"
_TRIED, _CELLS_AT_ONCE = 8, 2**14
_ENTRIES_AT_ONCE = 2**17  # of the rows in which values are tried


@final
class Prober:
    """Runs a network on a table's flattened rows, with one number of each set to typical values.

    A floor or a cap makes the output flat, so the network is run without them.
    """

    def __init__(self, task: Explainable, net: Network) -> None:
        layout, graph = task.layout, direct_runner(before_rules(net, task.steps)).graph
        self.run, self.owners, count = graph.predict, layout.flat_owners, len(layout.columns)
        self.stand_ins = np.hstack(task.stand_ins).astype(graph.dtype)
        regional = {name for step in task.steps for name in step.columns}
        self.is_regional = np.isin(layout.names, [*regional])  # a claim changes it in some rows
        # By column: a number's entry, some stand-in rows that span its range, and their numbers.
        self.entries, self.donors = np.zeros(count, int), np.zeros((count, _TRIED), int)
        self.centres = np.zeros(count, graph.dtype)
        for entry, place in enumerate(layout.numeric):
            column = layout.columns[place]
            assert not isinstance(column, CategoryColumn)
            self.entries[place], self.donors[place] = entry, self._donors(place, column.has_missing)
            origin = getattr(column, "origin", column.median)
            self.centres[place] = sum(column.extent[:2]) / 2 - origin
        self.typical = self.stand_ins[self.donors, self.entries[:, None]]
        # Made on first use. Threads that make one at the same time write the same numbers.
        self.curves = np.zeros((count, task.target.outputs, _TRIED))
        self.has_curve = np.zeros(count, bool)

    def are_high(
        self, points: Floats, rows: Ints, places: Ints, outputs: Ints, scores: Floats
    ) -> Bools:
        """Tell which cells are high, in that lower values weaken the reason more than higher do.

        Each cell is a number, with its row, its column, the output explained and its score. The
        column's partial dependence answers if it accounts for half the score, or agrees with the
        number's side of the median. Otherwise other columns matter, so the row itself is run.
        """
        if len(rows) > _CELLS_AT_ONCE:
            cells = (np.array_split(each, 2) for each in (rows, places, outputs, scores))
            return np.concatenate(
                [self.are_high(points, *half) for half in zip(*cells, strict=True)]
            )
        typical, own = self.typical[places], points[rows, self.entries[places]]
        sides = np.sign(own[:, None] - typical)
        lead = sides.sum(1)
        is_high = np.where(lead == 0, own > self.centres[places], lead > 0)
        if not len(at := np.flatnonzero((typical[:, 0] < own) & (own < typical[:, -1]))):
            return is_high
        rows, places, outputs = rows[at], places[at], outputs[at]
        scores, sides = scores[at], sides[at]
        curves, signs = self._curves(places)[places, outputs], np.sign(scores)[:, None]
        weakening = signs * (_interpolate(own[at], typical[at], curves)[:, None] - curves)
        found = _lower_side_wins(weakening, sides, is_high[at])
        is_unsure = (found != is_high[at]) & (weakening.sum(1) < abs(scores) * (_TRIED / 2))
        unsure = np.flatnonzero(is_unsure | self.is_regional[places])
        step = max(1, _ENTRIES_AT_ONCE // points.shape[1])
        for some in (unsure[start : start + step] for start in range(0, len(unsure), step)):
            falls = self._falls(points[rows[some]], places[some], outputs[some])
            found[some] = _lower_side_wins(signs[some] * falls, sides[some], found[some])
        is_high[at] = found
        return is_high

    def _donors(self, place: int, has_missing: bool) -> Ints:
        """Return some stand-in rows that span a number's range, in rising order of its value."""
        entries = self.stand_ins[:, self.owners == place]
        order = np.argsort(entries[:, 0], kind="stable")
        if has_missing and (is_given := entries[order, -1] == 0).any():
            order = order[is_given]
        return order[np.linspace(0, len(order) - 1, _TRIED).round().astype(int)]

    def _curves(self, places: Ints) -> Floats:
        """Return the mean outputs of the stand-in rows with each donor's cell, as columns ×
        outputs × donors. At least these columns are filled in."""
        for place in {*places[~self.has_curve[places]].tolist()}:
            mixed = self._mixed(self.stand_ins, np.full(len(self.stand_ins), place))
            self.curves[place] = self._outputs(mixed).mean(0).T
            self.has_curve[place] = True
        return self.curves

    def _falls(self, points: Floats, places: Ints, outputs: Ints) -> Floats:
        """Return how far each row's output falls with each donor's cell: rows × donors."""
        tried = np.concatenate([points[:, None], self._mixed(points, places)], 1)
        ys = self._outputs(tried)[np.arange(len(points)), :, outputs]
        return ys[:, :1] - ys[:, 1:]

    def _mixed(self, points: Floats, places: Ints) -> Floats:
        """Return each row with one cell from each of its donors: rows × donors × entries."""
        is_taken = self.owners == places[:, None, None]
        return np.where(is_taken, self.stand_ins[self.donors[places]], points[:, None])

    def _outputs(self, points: Floats) -> Floats:
        ys = self.run(points.reshape(-1, points.shape[2])).astype(float)
        return as_explained(ys).reshape(*points.shape[:2], -1)


def _interpolate(x: Floats, knots: Floats, heights: Floats) -> Floats:
    """Read each row's piecewise-linear curve at a number that lies strictly inside its knots."""
    ends = (knots > x[:, None]).argmax(1) + np.arange(0, knots.size, knots.shape[1])
    start, height = knots.take(ends - 1).astype(float), heights.take(ends - 1)
    return (heights.take(ends) - height) / (knots.take(ends) - start) * (x - start) + height


def _lower_side_wins(weakening: Floats, sides: Floats, if_equal: Bools) -> Bools:
    lead = (weakening * sides).sum(1)
    return np.where(lead == 0, if_equal, lead > 0)
