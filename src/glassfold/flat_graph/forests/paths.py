"""The paths to a forest's leaves, in blocks, and which conditions on each path a row fails."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Bools, Floats, Ints

KEY_BITS = 16  # the tests of a block whose rows are sorted into kinds
DEEPEST_KEYED = 12  # a longer path leaves too few bits for its neighbours
_STEPS_AT_ONCE, _BITS_AT_ONCE = 2**19, 2**26


def distinct_in_rows(matrix: Any, filler: int) -> tuple[Any, Ints]:
    """Return each row's distinct entries, padded with `filler`, and each entry's place there."""
    order, rows = matrix.argsort(1, kind="stable"), np.arange(len(matrix))[:, None]
    at = order + rows * matrix.shape[1]
    ordered, ranks = matrix.take(at), np.zeros(matrix.shape, np.intp)
    np.cumsum(ordered[:, 1:] != ordered[:, :-1], axis=1, out=ranks[:, 1:])
    distinct = np.full((len(matrix), ranks[:, -1].max() + 1), filler, matrix.dtype)
    places = np.empty(matrix.size, np.intp)
    distinct.ravel()[ranks + rows * distinct.shape[1]], places[at] = ordered, ranks
    return distinct, places.reshape(matrix.shape)


class Block(NamedTuple):
    """Some leaves with their paths. A path has a slot for each player whose features it reads."""

    leaves: Ints
    tests: Ints  # the distinct ones on these paths, as nodes
    steps: Ints  # leaves × steps: positions among `tests`. A short path repeats a step
    is_right: Bools  # leaves × steps
    slots: Ints  # leaves × steps
    players: Ints  # leaves × slots, in order, and then −1

    def failures(self, go_right: Bools) -> Any:
        """Given tests × rows, return leaves × rows, with a bit for each slot that the row fails."""
        dtype = np.min_scalar_type(2 ** self.players.shape[1] - 1)  # past 64, Python's integers
        bits = np.ones((), dtype) << self.slots.T.astype(dtype)
        is_wrong = go_right[self.steps.T] != self.is_right.T[:, :, None]
        return np.bitwise_or.reduce(is_wrong.view(np.uint8) * bits[:, :, None])


@final
class Paths:
    """Lists the paths of a forest in which feature `i` belongs to the player `owners[i]`."""

    def __init__(self, trees: Trees, owners: Ints) -> None:
        self.trees, self.owners = trees, owners
        count = len(trees.features)
        self.parents, self.depths = np.arange(count), np.zeros(count, int)
        below, before = np.ones(count, int), np.zeros(count, int)
        for splits in reversed(trees.levels):
            below[splits] = below[trees.left[splits]] + below[trees.left[splits] + 1]
        before[trees.roots] = np.cumsum(below[trees.roots]) - below[trees.roots]
        for depth, splits in enumerate(trees.levels, 1):
            left = trees.left[splits]
            before[left], before[left + 1] = before[splits], before[splits] + below[left]
            self.parents[[left, left + 1]], self.depths[[left, left + 1]] = splits, depth
        leaves = np.flatnonzero(trees.is_leaf & (self.depths > 0))
        self.leaves = leaves[before[leaves].argsort()]  # from left to right: neighbours share tests

    def without(self, leaves: Sequence[int]) -> "Paths":
        """Return the paths to all but the leaves with these numbers."""
        rest = copy.copy(self)
        rest.leaves = self.leaves[~np.isin(self.trees.leaf_numbers[self.leaves], leaves)]
        return rest

    @cached_property
    def _tests(self) -> Ints:
        """For each split, the first that sends every number the same way."""
        trees, (columns, starts, sides) = self.trees, self.trees.routing
        keys, firsts = starts.astype(np.int64), dict[bytes, int]()
        for node in np.flatnonzero(~trees.is_leaf & (trees.cut_counts != 1)).tolist():
            table = sides[starts[node] :][: len(trees.edges[trees.features[node]]) + 2]
            keys[node] = len(sides) + firsts.setdefault(table.tobytes(), len(firsts))
        keys = np.where(trees.is_leaf, -1, keys * (columns.max() + 1) + columns)
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        return first[which]

    def bins(self, xs: Floats) -> Ints:
        """Return the rows' bins as `Routing` reads them, as columns × rows, in a small type."""
        edges = self.trees.edges
        most = max(map(len, edges.values()), default=0) + 1
        bins = np.empty((2, len(edges), len(xs)), np.min_scalar_type(most))
        for slot, feature in enumerate(edges):
            bins[0, slot] = its_bins = self.trees.bins(feature, xs[:, feature])
            bins[1, slot] = its_bins * (its_bins <= len(edges[feature]))
        return bins.reshape(-1, len(xs))

    def go_right(self, tests: Ints, bins: Ints) -> Bools:
        """Tell whether each of these splits sends each row right, as tests × rows."""
        columns, starts, sides = self.trees.routing
        read = bins[columns[tests]]
        answers = read > self.trees.cut_ranks[tests, None].astype(bins.dtype)
        if len(sets := np.flatnonzero(self.trees.cut_counts[tests] != 1)):
            answers[sets] = sides.take(starts[tests[sets], None] + read[sets]).view(bool)
        return answers

    def frequencies(self, xs: Floats) -> Floats:
        """Return the share of the rows that reach each leaf. A set of rows is a string of bits."""
        trees, bins, counts = self.trees, self.bins(xs), np.zeros(self.trees.leaf_count)
        tests, which = np.unique(self._tests[~trees.is_leaf], return_inverse=True)
        places, step = np.cumsum(~trees.is_leaf) - 1, max(8, _BITS_AT_ONCE // len(self.depths))
        for some in np.split(bins, range(step, len(xs), step), axis=1):
            answers = np.packbits(self.go_right(tests, some), axis=1)
            reach = np.empty((len(self.depths), answers.shape[1]), np.uint8)
            reach[trees.roots] = np.packbits(np.ones((1, some.shape[1]), bool), axis=1)
            for splits in trees.levels:
                right = (here := reach[splits]) & answers[which[places[splits]]]
                reach[trees.left[splits]], reach[trees.left[splits] + 1] = here ^ right, right
            counts += np.bitwise_count(reach[trees.is_leaf]).sum(1, dtype=np.uint32)
        return counts / len(xs)

    def blocks(self, size: int, are_keyed: bool) -> Iterator[Block]:
        """Yield the leaves in blocks of `size`. If `are_keyed`, those with short paths come in
        blocks that have at most `KEY_BITS` tests instead."""
        is_keyed = are_keyed & (self.depths[self.leaves] <= DEEPEST_KEYED)
        most = max(1, _STEPS_AT_ONCE // max(1, len(self.trees.levels)))
        for keyed in (True, False):
            leaves = self.leaves[is_keyed == keyed]
            for start in range(0, len(leaves), most):
                yield from self._cut(leaves[start : start + most], None if keyed else size)

    def _cut(self, leaves: Ints, size: int | None) -> Iterator[Block]:
        trees, depths, upward = self.trees, self.depths[leaves], [leaves]
        for _ in range(depths.max() - 1):
            last = upward[-1]
            upward.append(np.where(self.depths[last] > 1, self.parents[last], last))
        splits = self.parents[nodes := np.column_stack(upward)]
        tests, is_right = self._tests[splits], nodes != trees.left[splits]
        players, slots = distinct_in_rows(self.owners[trees.features[splits]], -1)
        counts, outputs = slots.max(1) + 1, trees.outputs[trees.tree_of_nodes[leaves]]
        starts = _keyed_starts(tests, outputs) if size is None else range(0, len(leaves), size)
        for at in map(slice, starts, [*starts[1:], None]):
            steps = at, slice(depths[at].max())
            distinct = np.unique(tests[steps])
            places, its_players = (
                distinct.searchsorted(tests[steps]),
                players[at, : counts[at].max()],
            )
            numbers = trees.leaf_numbers[leaves[at]]
            yield Block(numbers, distinct, places, is_right[steps], slots[steps], its_players)


def _keyed_starts(tests: Ints, outputs: Ints) -> list[int]:
    """Cut paths into runs that have at most `KEY_BITS` tests and add to the same outputs."""
    starts, held, last = [], set[int](), None
    for i, (path, output) in enumerate(zip(tests.tolist(), outputs.tolist(), strict=True)):
        held.update(path)
        if len(held) > KEY_BITS or output != last:
            starts.append(i)
            held, last = set(path), output
    return starts
