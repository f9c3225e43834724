"""Finds a forest's Shapley values against one background, in the quickest of three ways."""

from functools import cached_property
from typing import final

from glassfold.flat_graph.forests.operation import ForestSum
from glassfold.flat_graph.forests.paths import DEEPEST_KEYED, Paths
from glassfold.flat_graph.forests.shapley import by_player
from glassfold.flat_graph.forests.shapley_tables import ShapleyTables
from glassfold.flat_graph.forests.shapley_walk import ShapleyWalk
from glassfold.ndarrays import Floats

_FEW_LEAVES, _FEW_ROWS = 2**12, 128
_NOISE = 2**-40  # of a forest's largest output: a value below this is only rounding


@final
class ForestGame:
    """Keeps what it has worked out between calls. Threads may share it."""

    def __init__(self, paths: Paths, forest: ForestSum, background: Floats) -> None:
        self.whole, self.noise = (
            _Leaves(paths, forest.values, background),
            _NOISE * forest.magnitude,
        )

    def __call__(self, xs: Floats, weights: Floats, is_tabulated: bool = True) -> Floats:
        """Return each row's values for its `weights · outputs`, as players × rows.

        Tables take as long to make as a few thousand rows take without them.
        """
        if self.whole.is_deep or len(self.whole.background) > _FEW_ROWS or not is_tabulated:
            scores = self.whole(xs, weights)
        else:
            tables, rest = self._tabulated
            scores = tables(xs, weights)
            if len(rest.paths.leaves):
                scores += rest(xs, weights)
        scores[abs(scores) <= (abs(weights) * self.noise).sum(1)] = 0
        return scores

    @cached_property
    def _tabulated(self) -> tuple[ShapleyTables, "_Leaves"]:
        paths, values, background = self.whole.paths, self.whole.values, self.whole.background
        tables = ShapleyTables(paths, values, background)
        return tables, _Leaves(paths.without(tables.leaves), values, background)


@final
class _Leaves:
    """Leaves with no tables. They are walked if they are many and deep, or if the rows are few."""

    def __init__(self, paths: Paths, values: Floats, background: Floats) -> None:
        self.paths, self.values, self.background = paths, values, background
        self.can_walk, depths = ShapleyWalk.fits(paths, background), paths.depths[paths.leaves]
        self.is_deep = self.can_walk and len(depths) > _FEW_LEAVES and depths.mean() > DEEPEST_KEYED

    def __call__(self, xs: Floats, weights: Floats) -> Floats:
        if self.is_deep or (self.can_walk and len(xs) <= _FEW_ROWS):
            return self._walk(xs, weights)
        return by_player(self.paths, self.values, xs, self.background, weights)

    @cached_property
    def _walk(self) -> ShapleyWalk:
        return ShapleyWalk(self.paths, self.values, self.background)
