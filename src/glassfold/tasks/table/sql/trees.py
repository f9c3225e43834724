"""Writes a forest as a sum of CASE expressions, one for each tree."""

from collections.abc import Callable
from functools import cached_property
from typing import final

import numpy as np

from glassfold.flat_graph.forests.operation import ForestSum
from glassfold.tasks.table.sql.query import Query, case, joined

_FAR = 1e300  # past any feature. No literal is infinite
_MASK_BITS = 62


@final
class SqlForest:
    """`feature` gives the name of each value that the trees read."""

    def __init__(self, query: Query, forest: ForestSum, feature: Callable[[int], str]) -> None:
        self.query, self.forest, self.trees = query, forest, forest.trees
        self.features = {read: feature(read) for read in self.trees.edges}
        self._bins: dict[int, str] = {}

    def output(self, output: int) -> str:
        trees, terms = self.trees, []
        for root, first, start, size in zip(
            trees.roots, trees.outputs, trees.first_leaves, trees.sizes, strict=True
        ):
            if 0 <= (column := output - first) < self.forest.width:
                is_idle = not self.forest.values[start : start + (size + 1) // 2, column].any()
                terms += [] if is_idle else [self._subtree(root, column)]
        return joined("+", [*terms, self.query.number(self.forest.bias[output])])

    def _subtree(self, node: int, column: int) -> str:
        """Only the smaller side of a split is nested, since SQLite's parser has a short stack."""
        trees, results = self.trees, list[tuple[str, str]]()
        while not trees.is_leaf[node]:
            left, test = trees.left[node], self._goes_left(node)
            if self._nesting[left] <= self._nesting[left + 1]:
                results.append((test, self._subtree(left, column)))
                node = left + 1
            else:
                results.append((f"NOT {test}", self._subtree(left + 1, column)))
                node = left
        value = self.forest.values[trees.leaf_numbers[node], column]
        return case(results, self.query.number(value))

    @cached_property
    def _nesting(self) -> np.ndarray:
        """How deeply each subtree's expression nests, which is its Strahler number."""
        depths = np.zeros(len(self.trees.features), int)
        for splits in reversed(self.trees.levels):
            left, right = depths[self.trees.left[splits]], depths[self.trees.left[splits] + 1]
            depths[splits] = np.maximum(left, right) + (left == right)
        return depths

    def _goes_left(self, node: int) -> str:
        query, trees = self.query, self.trees
        x, edges = self.features[feature := int(trees.features[node])], trees.edges[feature]
        if trees.cut_counts[node] == 1:
            if trees.missing_left[node] and np.isfinite(trees.largest):
                is_present = query.is_at_most(x, trees.largest)
                x = query.let(case([(is_present, x)], query.number(-10 * _FAR)))
            return query.is_at_most(x, self._finite(edges[trees.cut_ranks[node]]))
        is_left = ~trees.goes_right(np.array([node]), np.arange(len(edges) + 2))
        if len(is_left) > _MASK_BITS:
            return f"{query.at(1.0 * is_left, self._bin(feature))} > 0"
        mask = sum(1 << int(bit) for bit in np.flatnonzero(is_left))
        return f"((CAST({mask} AS BIGINT) >> {self._bin(feature)}) & 1) = 1"

    def _bin(self, feature: int) -> str:
        if feature not in self._bins:
            cuts = [*map(self._finite, [*self.trees.edges[feature], np.inf])]
            bins = [*map(str, range(len(cuts) + 1))]
            value = self.query.by_range(self.features[feature], cuts, bins)
            self._bins[feature] = self.query.let(value)
        return self._bins[feature]

    def _finite(self, cut: float) -> float:
        """Return a cut that parts the numbers as this one does, and is below any missing one."""
        return float(np.clip(cut, -_FAR, min(self.trees.largest, _FAR)))
