"""Deep trees' exact Shapley values against one small background, from only the leaves that count.

A leaf counts for a row of the background only if no player on its path is failed both by that row
and by the explained one. In a fully grown tree, nine leaves in ten count for none. So each row
walks down with a bit for each row of the background that still counts, and stops when none does.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.forests.paths import Paths
from glassfold.flat_graph.forests.shapley import values_of_players
from glassfold.ndarrays import Floats, Ints

_WORD = 64  # bits, which hold a set of players or of the background's rows
_NODES_AT_ONCE, _PAIRS_AT_ONCE = 2**16, 2**21  # of trees, and of a node and a row
_BITS_OF_BYTES = np.arange(256) >> np.arange(8)[:, None] & 1


class _Visits(NamedTuple):
    """Some pairs of a row and a node."""

    rows: Ints
    nodes: Ints
    failed: Any  # the players that the row fails on the way there
    counting: Any  # the rows of the background that fail none of those

    def at(self, places: Ints) -> "_Visits":
        return _Visits(*(each.take(places) for each in self))


@final
class ShapleyWalk:
    """Gives what `by_player` does."""

    @staticmethod
    def fits(paths: Paths, background: Floats) -> bool:
        return bool(len(paths.leaves) and paths.owners.max() < _WORD >= len(background))

    def __init__(self, paths: Paths, values: Floats, background: Floats) -> None:
        self.paths, self.count, trees = paths, len(background), paths.trees
        self.values, leaves = np.zeros_like(values), trees.leaf_numbers[paths.leaves]
        self.values[leaves], self.players = values[leaves], int(paths.owners.max()) + 1
        roots = trees.roots[np.unique(trees.tree_of_nodes[paths.leaves])]
        self.groups = np.split(roots, np.flatnonzero(np.diff(roots // _NODES_AT_ONCE)) + 1)
        self.outputs = trees.outputs[trees.tree_of_nodes[trees.is_leaf]]
        of_players, of_rows = (np.min_scalar_type(2**n - 1) for n in (self.players, self.count))
        self.bits = np.ones((), of_players) << paths.owners.astype(of_players)[trees.features]
        # For each leaf, the players that each row of the background fails. For each node, the rows
        # that meet all the conditions so far on the player of its parent's split.
        self.failed = np.zeros((trees.leaf_count, self.count), of_players)
        self.passing = np.zeros(len(trees.features), of_rows)
        bins, each = paths.bins(background), 1 << np.arange(self.count, dtype=of_rows)
        for splits in self.groups:
            failed = np.zeros((len(splits), self.count), of_players)
            while len(splits):
                is_wrong = paths.go_right(splits, bins) != np.array([False, True])[:, None, None]
                failed = failed | is_wrong * (bits := self.bits[splits, None])
                nodes = trees.left[splits] + np.arange(2)[:, None]
                self.passing[nodes] = np.bitwise_or.reduce((failed & bits == 0) * each, 2)
                is_leaf = trees.is_leaf[nodes]
                self.failed[trees.leaf_numbers[nodes[is_leaf]]] = failed[is_leaf]
                splits, failed = nodes[~is_leaf], failed[~is_leaf]

    def __call__(self, xs: Floats, weights: Floats) -> Floats:
        """Return each row's Shapley values for its `weights · outputs`, as players × rows."""
        nodes = min(len(self.passing), max(_NODES_AT_ONCE, int(self.paths.trees.sizes.max())))
        bins, step = self.paths.bins(xs).T.copy(), max(1, _PAIRS_AT_ONCE // nodes)
        scores = np.empty((len(xs), 8 * self.bits.itemsize))
        for at in (slice(start, start + step) for start in range(0, len(xs), step)):
            sums = np.zeros((len(bins[at]), self.bits.itemsize, 256))
            for roots in self.groups:
                self._credit(sums, self._reach(roots, bins[at]), weights[at])
            scores[at] = (sums[:, :, None] * _BITS_OF_BYTES).sum(3).reshape(len(sums), -1)
        return scores.T[: self.players] / self.count

    def _reach(self, roots: Ints, bins: Ints) -> _Visits:
        """Return the visits to the leaves that count, in these trees."""
        rows = np.arange(len(bins)).repeat(len(roots))
        all_rows = np.full(len(rows), 2**self.count - 1, self.passing.dtype)
        here = _Visits(
            rows, np.tile(roots, len(bins)), np.zeros_like(rows, self.bits.dtype), all_rows
        )
        return _Visits(*map(np.concatenate, zip(*self._levels(here, bins), strict=True)))

    def _levels(self, here: _Visits, bins: Ints) -> Iterator[_Visits]:
        trees, (columns, starts, sides) = self.paths.trees, self.paths.trees.routing
        while len(here.rows):
            rows, nodes, failed, counting = here
            read = bins.take(rows * bins.shape[1] + columns.take(nodes))
            left, is_right = trees.left.take(nodes), sides.take(starts.take(nodes) + read)
            taken, other, bits = left + is_right, left + (is_right ^ 1), self.bits.take(nodes)
            is_free = failed & bits == 0  # then the row's own side excludes nothing more
            below = _Visits(
                np.concatenate([rows, rows]),
                np.concatenate([taken, other]),
                np.concatenate([failed, failed | bits]),
                np.concatenate(
                    [
                        counting & (self.passing.take(taken) | counting * is_free),
                        counting & self.passing.take(other),
                    ]
                ),
            )
            counts, is_leaf = below.counting != 0, trees.is_leaf.take(below.nodes)
            yield below.at(np.flatnonzero(counts & is_leaf))
            here = below.at(np.flatnonzero(counts & ~is_leaf))

    def _credit(self, sums: Floats, visits: _Visits, weights: Floats) -> None:
        """Add the leaves' values to `sums`, by row and by each byte of a set of players."""
        leaves, width = self.paths.trees.leaf_numbers.take(visits.nodes), self.values.shape[1]
        firsts = visits.rows * weights.shape[1] + self.outputs.take(leaves)
        worth: Any = sum(self.values[leaves, i] * weights.take(firsts + i) for i in range(width))
        is_counting = np.unpackbits(_bytes(visits.counting), bitorder="little").view(bool)
        which, others = np.divmod(np.flatnonzero(is_counting), 8 * visits.counting.itemsize)
        theirs = self.failed.take(leaves.take(which) * self.count + others)
        gains, losses = values_of_players(self.players)
        sizes = np.bitwise_count(visits.failed).astype(np.intp).take(which)
        sizes += np.bitwise_count(theirs) * np.intp(len(gains))
        lost = np.bincount(which, losses.take(sizes), len(leaves)) * worth
        gained = gains.take(sizes) * worth.take(which)
        firsts = visits.rows * 256
        for starts, sets, amounts in (
            (firsts, visits.failed, lost),
            (firsts.take(which), theirs, gained),
        ):
            for i, byte in enumerate(_bytes(sets).reshape(len(sets), -1).T):
                sums[:, i] += np.bincount(starts + byte, amounts, 256 * len(sums)).reshape(-1, 256)


def _bytes(words: Any) -> Any:
    """Return the bytes of some words, from the least significant."""
    return words.astype(words.dtype.newbyteorder("<"), copy=False).view(np.uint8)
