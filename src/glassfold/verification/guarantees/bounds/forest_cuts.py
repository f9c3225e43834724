"""A lower bound on some forests over boxes of a domain, with the cuts that would raise it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints


class Branching(NamedTuple):
    """A few cuts of each of some boxes, with how much a lower bound rises in each half."""

    variables: Ints  # boxes × cuts; −1 where there is none
    stops: Floats  # the lower half's last value, or NaN if any cut of the variable will do
    starts: Floats  # the upper half's first value
    rises: Floats  # 2 × boxes × cuts
    lifts: Floats  # what the bound owes to a cut, if it is that of the cut's worse half
    gains: Floats
    pulls: Floats  # boxes × variables: roughly how much of the bound needs each to leave its home

    def clipped(self, box: Box, room: Floats) -> Box:
        """Cut off each half in which the bound rises by more than `room`."""
        lower, upper = box.lower.copy(), box.upper.copy()
        at = np.nonzero(self.rises[0] > room[:, None])
        np.maximum.at(lower, (at[0], self.variables[at]), self.starts[at])
        at = np.nonzero(self.rises[1] > room[:, None])
        np.minimum.at(upper, (at[0], self.variables[at]), self.stops[at])
        return Box(lower, upper)

    def scaled(self, factors: Floats, is_exact: Bools) -> "Branching":
        """Return the branching of a multiple of the bound. Where that is not exact, the rises
        cannot be relied on, and become 0."""
        factors, trusted = factors[:, None], (factors * is_exact)[:, None]
        hints = self._replace(gains=self.gains * factors + 1e-30, pulls=self.pulls * factors)
        return hints._replace(rises=self.rises * trusted, lifts=self.lifts * trusted)

    def above(self, gained: Floats) -> "Branching":
        """Return the branching of a bound that is so much higher than this one's."""
        lifts = self.lifts * (gained[:, None] <= 0)
        return self._replace(rises=np.fmax(self.rises - gained[:, None], 0), lifts=lifts)

    def by_variable(self, box: Box) -> tuple[Floats, Floats, Floats]:
        """Return each variable's best cut within the box: its gain, its place, and the rises in its
        halves. Where there is none, they are 0, NaN and 0."""
        rows = np.arange(len(self.gains))
        gains, cuts = np.zeros(box.lower.shape), np.full(box.lower.shape, np.nan)
        rises = np.zeros((2, *gains.shape))
        for k, variables in enumerate(self.variables.T):
            ends = box[rows, variables]
            is_outside = (self.stops[:, k] < ends.lower) | (self.starts[:, k] > ends.upper)
            is_better = (variables >= 0) & ~is_outside & (self.gains[:, k] > gains[rows, variables])
            at = rows[is_better], variables[is_better]
            gains[at], cuts[at] = self.gains[is_better, k], self.stops[is_better, k]
            rises[:, *at] = self.rises[:, is_better, k]
        return gains, cuts, rises


class Grounds(NamedTuple):
    """What the bound on each of some boxes rests on, for a certificate. Each box is clipped from
    `before` to `after`. The bound is `uncut` on all of it, and `cut` on both sides of one cut."""

    before: Box
    after: Box
    uncut: Floats | float = -np.inf
    cut: Floats | float = -np.inf
    variables: Ints | int = -1
    stops: Floats | float = np.nan

    def with_bound(self, least: Floats, each: Sequence[Branching], weights: Floats) -> "Grounds":
        """Add a bound that is that of the margin with the most weight. Each has a branching."""
        rows = np.arange(len(least))
        tried = np.array([(x.lifts, x.variables, x.stops) for x in each])[
            weights.argmax(0), :, rows
        ]
        lifts, variables, stops = tried[rows, :, tried[:, 0].argmax(1)].T
        cut = least - lifts * np.isnan(stops)
        return Grounds(self.before, self.after, least - lifts, cut, variables.astype(int), stops)


class ForestBound(NamedTuple):
    least: Floats
    best: Box  # for each variable, the values that the most trees' least leaves allow
    branching: Branching
