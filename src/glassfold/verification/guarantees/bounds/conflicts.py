"""Lower bounds on a sum of trees over boxes, and the splits that raise them most.

The bound is the sum of each tree's least leaf that the box reaches. It is exact when those leaves
have a point in common, so a box is split where they conflict. The likeliest cuts are tried out
first, as in strong branching (Applegate et al., 1995). That also bounds both halves of each.
"""

from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.forests.ranking import Masks, Ranking
from glassfold.ndarrays import Floats, Ints

_AXES_TRIED = 3
_VOTE_BITS, _CELL_BITS = 16, 24
_INSIDE = 2**60  # the vote of the box itself, which outweighs those of all the leaves


class Trial(NamedTuple):
    """Lower bounds over some boxes of cells, and over the halves that a few cuts make of each."""

    least: Floats
    best: Box  # boxes × axes: the first and the last of the cells that most least leaves allow
    axes: Ints  # boxes × cuts; −1 where there is no cut to try
    cuts: Ints  # the last cell of the lower half
    halves: Floats  # 2 × boxes × cuts
    conflicts: Floats  # roughly what the axis of each cut adds to the bound, once it is settled
    pulls: Floats  # boxes × axes: roughly what the bound would gain if the axis stayed at `homes`


@final
class TreeSum:
    """Bounds the sum of the scores of a ranking's trees from below."""

    def __init__(self, ranking: Ranking) -> None:
        self.ranking = ranking
        sizes = np.array([ranking.axes[i].cells + 1 for i in ranking.read], int)
        # Each axis has a slot for all the votes that it got, and then one for each cell.
        self._totals, self._slots = np.cumsum(sizes) - sizes, int(sizes.sum()) + 1
        self._cells = np.append(np.arange(self._slots - 1) - np.repeat(self._totals, sizes) - 1, 0)

    @property
    def width(self) -> int:
        return max(1, min(self.ranking.width, 2**18 // self._slots))

    @cached_property
    def _votes(self) -> Any:
        """A sparse matrix, leaves × slots, whose running sums are 1 in the cells that a leaf
        allows."""
        from scipy.sparse import csr_array  # slow to import

        ranking, parts = self.ranking, []
        for i, total in zip(ranking.read.tolist(), self._totals, strict=True):
            bits, conditions = ranking.conditions_of(i)
            owners, starts, stops = ranking.axes[i].runs(conditions)
            leaves = np.append(bits, bits[owners])
            for ends, sign in (
                (np.append(0 * bits - 1, starts), 1),
                (np.append(0 * bits, stops), -1),
            ):
                parts.append([np.full(len(ends), sign), leaves, total + 1 + ends])
        signs, *at = np.hstack(parts)
        return csr_array((signs, tuple(at)), (ranking.words * ranking.bits, self._slots))

    def __call__(self, cells: Box, homes: Ints) -> Trial:
        """Bound the sum over each box of cells. `homes` has a cell of each box, for the `pulls`."""
        if not len(self.ranking.read):
            none = np.zeros((len(homes), 2 * _AXES_TRIED), int)
            halves = np.full((2, *none.shape), self.ranking.constant)
            return Trial(halves[0, :, 0], cells, none - 1, none, halves, 0.0 * none, 0.0 * homes)
        pieces = [slice(at, at + self.width) for at in range(0, len(homes), self.width)]
        trials = [self._trial(cells[piece], homes[piece]) for piece in pieces]
        least, best, *rest = zip(*trials, strict=True)
        ends = np.hstack([[box.lower, box.upper] for box in best])
        return Trial(np.hstack(least), Box(*ends), *(np.concatenate(part, -2) for part in rest))

    def _trial(self, cells: Box, homes: Ints) -> Trial:
        ranking, read = self.ranking, self.ranking.read
        masks, rows = ranking.reached(cells), np.arange(len(cells.lower))[:, None]
        bits, scores, seconds = ranking.best_two(masks)
        least, inside = scores.sum(1) + ranking.constant, cells[:, read]
        best, pulls = cells.mapped(np.copy), np.zeros(homes.shape)
        liked, conflicts, pulls[:, read] = self._count_votes(
            inside, homes[:, read], bits, seconds - scores
        )
        best.lower[:, read], best.upper[:, read] = liked.lower, liked.upper

        is_narrower = (liked.lower > inside.lower) | (liked.upper < inside.upper)
        urgency = np.where(is_narrower | (conflicts > 0), conflicts, -1)
        chosen = np.argsort(-urgency, axis=1)[:, np.arange(_AXES_TRIED) % len(read)]
        liked, inside, conflicts = liked[rows, chosen], inside[rows, chosen], urgency[rows, chosen]
        cuts = np.array([liked.lower - 1, liked.upper])
        is_inside = (inside.lower <= cuts) & (cuts < inside.upper)
        middles = (inside.lower + inside.upper) // 2
        # Where an end of the best cells is the box's own, another cut takes its turn.
        halfway = np.array([liked.upper + inside.upper, liked.lower + inside.lower - 2]) // 2
        cuts = np.where(is_inside, cuts, np.where(is_inside[::-1], halfway, middles))
        cuts = np.hstack(np.clip(cuts, inside.lower, np.maximum(inside.upper - 1, inside.lower)))
        axes, conflicts = np.tile(read[chosen], 2), np.tile(conflicts, 2)
        ends = cells[rows, axes]
        halves = [
            self._least_within(masks, axes, ends.lower, cuts),
            self._least_within(masks, axes, np.minimum(cuts + 1, ends.upper), ends.upper),
        ]
        return Trial(
            least, best, np.where(conflicts < 0, -1, axes), cuts, np.array(halves), conflicts, pulls
        )

    def _count_votes(
        self, cells: Box, homes: Ints, bits: Ints, regrets: Floats
    ) -> tuple[Box, Floats, Floats]:
        """Let each tree's least leaf vote for the cells that it allows, with the weight of what is
        lost without that leaf. Return the first and the last cell with most votes on each axis, the
        weight of the leaves that do not allow such a cell, and its lead over the cell `homes`."""
        from scipy.sparse import csr_array

        is_open = regrets < np.inf
        regrets = np.where(is_open, regrets, 0)
        unit = regrets.max(1, keepdims=True) / 2**_VOTE_BITS + 1e-300
        weights = ((regrets / unit).astype(np.int64) + 1)[is_open] << _CELL_BITS
        starts = np.append(0, np.cumsum(is_open.sum(1)))
        ballots = csr_array((weights, bits[is_open], starts), (len(bits), self._votes.shape[0]))
        votes, rows = (ballots @ self._votes).toarray(), np.arange(len(bits))[:, None]
        votes[rows, self._totals + 1 + cells.lower] += _INSIDE
        votes[rows, self._totals + 2 + cells.upper] -= _INSIDE
        np.cumsum(votes, axis=1, out=votes)
        # A cell's number rides in the low bits, so that one maximum finds both it and its votes.
        lasts = np.maximum.reduceat(votes + self._cells[None], self._totals, axis=1)
        firsts = np.maximum.reduceat(votes - self._cells[None], self._totals, axis=1)
        most = lasts >> _CELL_BITS << _CELL_BITS
        against = (votes[:, self._totals] - (most - _INSIDE)) >> _CELL_BITS
        leads = (most - votes[rows, self._totals + 1 + homes]) >> _CELL_BITS
        return Box(most - firsts, lasts - most), against * unit, leads * unit

    def _least_within(self, masks: Masks, axes: Ints, low: Ints, high: Ints) -> Floats:
        table, rows = self.ranking.rows_for(axes, low, high)
        least = np.empty(axes.shape)
        for k in range(axes.shape[1]):
            narrowed = masks & table.take(rows[0, :, k], 0) & table.take(rows[1, :, k], 0)
            least[:, k] = self.ranking.least(narrowed).sum(1)
        return least + self.ranking.constant
