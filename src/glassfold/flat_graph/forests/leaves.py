"""A forest as a list of leaves, each with its value and the cells of the grid that lead to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.forests.axes import Conditions, GridAxis, Placements
from glassfold.flat_graph.forests.ranking import Ranking
from glassfold.flat_graph.forests.trees import Trees
from glassfold.limits import LEAF_CONDITION_BYTES, check_limit
from glassfold.ndarrays import Bools, Floats, Ints

_MOST_PAIRS = 2**20  # past that, each run is bounded alone


@final
@dataclass(frozen=True, eq=False)
class Leaves:
    """The leaves of some trees, in the order of their trees. In every cell of the grid, exactly one
    leaf of each tree applies, and adds its `values` to the outputs from its `outputs` on."""

    axes: Sequence[GridAxis]
    conditions: dict[int, Conditions]  # for each axis that some leaf depends on
    trees: Ints
    outputs: Ints
    values: Floats

    @staticmethod
    def of(
        trees: Trees, values: Floats, axes: Sequence[GridAxis], placements: Placements
    ) -> "Leaves":
        """Return those leaves of a forest that some cell of the grid reaches."""
        conditions = _conditions(trees, axes, placements)
        nodes = np.flatnonzero(trees.is_leaf)
        nodes = nodes[are_met(axes, {i: each[nodes] for i, each in conditions.items()}, nodes)]
        kept = {i: each[nodes] for i, each in conditions.items() if axes[i].cells > 1}
        owners = trees.tree_of_nodes[nodes]
        return Leaves(axes, kept, owners, trees.outputs[owners], values[trees.leaf_numbers[nodes]])

    @staticmethod
    def of_difference(
        trees: Trees, values: Floats, axes: Sequence[GridAxis], runs: tuple[Placements, Placements]
    ) -> "Leaves":
        """Return the leaves of one forest's second run minus its first, where the two place some
        features differently.

        Each tree is paired with itself, so that what the two runs share cancels exactly. A leaf is
        then a pair of leaves that some cell reaches, or a subtree in which the runs cannot part.
        """
        first, second = (_conditions(trees, axes, placements) for placements in runs)
        may_part = _reading_below(trees, [f for f in runs[0] if not _is_same(*runs, f)])
        pairs, done = np.tile(trees.roots[may_part[trees.roots]], (2, 1)), [np.zeros((2, 0), int)]

        def shared(pairs: Ints) -> dict[int, Conditions]:
            both = {i: second[i][pairs[1]] for i in second}
            for i, each in first.items():
                mine = each[pairs[0]]
                both[i] = axes[i].intersect(mine, both[i]) if i in both else mine
            return both

        while pairs.size:
            is_same = pairs[0] == pairs[1]
            is_done = trees.is_leaf[pairs].all(0) | (is_same & ~may_part[pairs[0]])
            done.append(pairs[:, is_done])
            pairs = pairs[:, ~is_done]
            # A leaf's `left` is itself, and only a split has a second child.
            ways = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])[:, None]
            is_real = ~(trees.is_leaf[pairs][..., None] & (ways > 0)).any(0)
            pairs = (trees.left[pairs][..., None] + ways)[:, is_real]
            if pairs.shape[1] + sum(each.shape[1] for each in done) > _MOST_PAIRS:
                before, after = (Leaves.of(trees, values, axes, run) for run in runs)
                return concatenate_leaves([replace(before, values=-before.values), after])
            pairs = pairs[:, are_met(axes, shared(pairs), pairs[0])]
        pairs = np.hstack(done)
        pairs = pairs[:, np.argsort(pairs[0], kind="stable")]
        before_values, after_values = values[trees.leaf_numbers[pairs]]
        kept = {i: each for i, each in shared(pairs).items() if axes[i].cells > 1}
        owners = trees.tree_of_nodes[pairs[0]]
        return Leaves(axes, kept, owners, trees.outputs[owners], after_values - before_values)

    @staticmethod
    def none(axes: Sequence[GridAxis]) -> "Leaves":
        return Leaves(axes, {}, np.zeros(0, int), np.zeros(0, int), np.zeros((0, 1)))

    def within(self, distances: Sequence[Floats], radius: float) -> "Leaves":
        """Return the leaves that lie within a radius, where each axis adds the `distances` of its
        cells. In cells beyond the radius, a tree may then have no leaf."""
        total = np.zeros(len(self.trees))
        for i, of_cells in enumerate(distances):
            if i not in self.conditions:
                total += of_cells.min()
                continue
            owners, starts, stops = self.axes[i].runs(self.conditions[i])
            order, least = np.argsort(-starts, kind="stable"), np.full(len(total), np.inf)
            ends = np.column_stack([starts, stops])[order].ravel()
            nearest = np.minimum.reduceat(np.append(of_cells, np.inf), ends)[::2]
            np.minimum.at(least, owners[order], nearest)
            total += least
        return self.at(np.flatnonzero(total <= radius * (1 + 1e-9)))

    def at(self, leaves: Ints) -> "Leaves":
        conditions = {i: each.take(leaves, 0) for i, each in self.conditions.items()}
        return Leaves(
            self.axes, conditions, self.trees[leaves], self.outputs[leaves], self.values[leaves]
        )

    def scores(self, coefficients: Floats) -> Floats:
        """Return what each leaf adds to `coefficients · outputs`."""
        outputs = self.outputs[:, None] + np.arange(self.values.shape[1])[None]
        return np.vecdot(self.values, coefficients[outputs])

    def ranked(self, scores: Floats) -> Ranking:
        return Ranking(self.axes, self.conditions, self.trees, scores)

    @cached_property
    def _rankings(self) -> list[Ranking]:
        return [self.ranked(column) for column in self.values.T]

    def interval(self, cells: Box, count: int) -> Box:
        """Bound each of `count` outputs over each box of cells, by the sums of each tree's least
        and greatest leaf that the box reaches. Rounding is not allowed for."""
        ends = np.zeros((2, len(cells.lower), count))
        for column, ranking in enumerate(self._rankings):
            outputs = self.outputs + column
            ends += np.bincount(
                outputs[ranking.settled], self.values[ranking.settled, column], count
            )
            of_trees = outputs[ranking.first_leaves]
            order = np.argsort(of_trees, kind="stable")
            added, firsts = np.unique(of_trees[order], return_index=True)
            for piece in ranking.batches(len(cells.lower)):
                reached = ranking.reached(cells[piece])
                both = np.array([ranking.least(reached), ranking.greatest(reached)])
                both = both if len(added) == 1 else both[..., order]
                ends[:, piece, added] += np.add.reduceat(both, firsts, -1)
        return Box(*ends)

    def are_constant(self, cells: Box, is_zero: bool = False) -> Bools:
        """Tell in which boxes of cells each tree has only one value, which must be 0 if
        `is_zero`."""
        is_constant = np.ones(len(cells.lower), bool)
        for ranking, values in zip(self._rankings, self.values.T, strict=True):
            is_constant &= not (is_zero and values[ranking.settled].any())
            for piece in ranking.batches(len(cells.lower)):
                least = ranking.least(reached := ranking.reached(cells[piece]))
                is_constant[piece] &= (least == ranking.greatest(reached)).all(1)
                is_constant[piece] &= ~(is_zero & least.any(1))
        return is_constant


def concatenate_leaves(parts: Sequence[Leaves]) -> Leaves:
    """Return the leaves of the sum of some forests on one grid, whose values have one width."""
    axes, starts = parts[0].axes, np.cumsum([0, *(p.trees.max(initial=0) + 1 for p in parts)])

    def along(i: int, part: Leaves) -> Conditions:
        if i in part.conditions:
            return part.conditions[i]
        return np.tile(axes[i].whole(), (len(part.trees), 1))

    read = sorted({i for part in parts for i in part.conditions})
    return Leaves(
        axes,
        {i: np.concatenate([along(i, part) for part in parts]) for i in read},
        np.concatenate([part.trees + start for part, start in zip(parts, starts, strict=False)]),
        np.concatenate([part.outputs for part in parts]),
        np.concatenate([part.values for part in parts]),
    )


def _conditions(
    trees: Trees, axes: Sequence[GridAxis], placements: Placements
) -> dict[int, Conditions]:
    """Return, for each axis that the trees read, the cells that lead to each node."""
    own, read = dict[int, Conditions](), {axis for axis, _ in placements.values()}
    size = len(trees.features) * sum(axes[i].whole().nbytes for i in read)
    check_limit("For a proof, this forest", size, LEAF_CONDITION_BYTES, "bytes of conditions")
    for feature, (i, bins) in placements.items():
        if i not in own:
            own[i] = np.tile(axes[i].whole(), (len(trees.features), 1))
        splits: Ints = np.flatnonzero(trees.features == feature)
        lefts = trees.left[splits]
        own[i][lefts], own[i][lefts + 1] = axes[i].sides(trees, splits, bins)
    for level in trees.levels[1:]:
        children = (trees.left[level, None] + np.arange(2)).ravel()
        parents = np.repeat(level, 2)
        for i, each in own.items():
            each[children] = axes[i].intersect(each.take(children, 0), each.take(parents, 0))
    return own


def are_met(axes: Sequence[GridAxis], conditions: dict[int, Conditions], nodes: Ints) -> Bools:
    is_met = np.ones(len(nodes), bool)
    for i, each in conditions.items():
        is_met &= ~axes[i].is_empty(each)
    return is_met


def _is_same(first: Placements, second: Placements, feature: int) -> bool:
    one, other = first[feature], second[feature]
    return one.axis == other.axis and np.array_equal(one.bins, other.bins)


def _reading_below(trees: Trees, features: Sequence[int]) -> Bools:
    """Tell for each node whether it, or any split below it, reads one of these features."""
    reads = np.isin(trees.features, features)
    for splits in reversed(trees.levels):
        reads[splits] |= reads[trees.left[splits]] | reads[trees.left[splits] + 1]
    return reads
