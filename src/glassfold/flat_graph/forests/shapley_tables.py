"""A forest's exact Shapley values against one small background, tabulated once for every row.

Neighbouring leaves share most of their path, so a few bits say all that matters about a row to a
whole run of them: one for each player on the shared part, and one for each other test. The run's
values are tabulated for every such key, and a row's are a sum of one entry from each table.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.forests.paths import Block, Paths
from glassfold.flat_graph.forests.shapley import values_of_players
from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Floats, Ints

_RUN_BITS, _MOST_BITS = 10, 14  # of a key: for several leaves, and for one with a long path
_MOST_BYTES, _MOST_LEAVES = 2**27, 2**15
_BUNDLE = 16  # tables of one player and output, which are read and added up in one step
_ROWS_AT_ONCE, _AT_ONCE = 4096, 2**16  # to stay in the processor's caches


class _Run(NamedTuple):
    """Some leaves of a block. A step is twice a test's position, plus 1 if the path goes right."""

    block: Block
    at: slice
    shared: dict[int, int]  # the steps that all take, each with its player's bit of the key
    others: dict[int, int]  # the other tests, each with its bit, which is set to go right

    @property
    def bits(self) -> int:
        return len({*self.shared.values()}) + len(self.others)

    def on_keys(self) -> Block:
        """Return the leaves as a block whose tests are the bits of the key."""
        leaves, _, tests, is_right, slots, players = self.block
        steps = (2 * tests[self.at] + is_right[self.at]).tolist()
        bits = [[self.shared.get(s, self.others.get(s // 2)) for s in path] for path in steps]
        sides = [[s % 2 == 1 and s not in self.shared for s in path] for path in steps]
        tested, slots = np.arange(self.bits), slots[self.at]
        players = players[self.at, : slots.max() + 1]
        return Block(leaves[self.at], tested, np.array(bits), np.array(sides), slots, players)


@final
class ShapleyTables:
    """Gives what `by_player` does, for the `leaves` whose tables fit in memory."""

    def __init__(self, paths: Paths, values: Floats, background: Floats) -> None:
        self.values, trees = values, paths.trees
        self.shape = int(trees.outputs.max()) + values.shape[1], int(paths.owners.max()) + 1
        runs, self.trees = _affordable_runs(paths, values.shape[1]), trees
        self.leaves = [leaf for run in runs for leaf in run.block.leaves[run.at].tolist()]
        self.first_bins = np.cumsum([0, *(len(edges) + 2 for edges in trees.edges.values())])
        self.key_parts = _key_parts(trees, runs, self.first_bins)
        self._tabulate(runs, self._keys(background))

    def __call__(self, xs: Floats, weights: Floats) -> Floats:
        """Return each row's Shapley values for its `weights · outputs`, as players × rows."""
        scores = np.zeros((self.shape[1], len(xs)))
        step = max(1, min(_ROWS_AT_ONCE, 64 * _AT_ONCE // (len(self.runs) + math.prod(self.shape))))
        for start in range(0, len(xs) if len(self.runs) else 0, step):
            totals, at = self._totals(xs[start : start + step]), slice(start, start + step)
            for output, of_output in enumerate(totals):
                scores[:, at] += of_output * weights[at, output]
        return scores

    def _keys(self, xs: Floats) -> Ints:
        """Return each row's key in each run, as runs × rows."""
        bins = (self.trees.all_bins(xs) + self.first_bins[:-1]).T
        keys = np.empty((self.key_parts.shape[1], len(xs)), np.uint16)
        step = max(1, 8 * _AT_ONCE // max(1, len(bins) * len(keys)))
        for at in range(0, len(xs), step):
            parts = self.key_parts.take(bins[:, at : at + step], 0)
            keys[:, at : at + step] = np.bitwise_or.reduce(parts).T
        return keys

    def _totals(self, xs: Floats) -> Floats:
        """Add up what the tables give, as outputs × players × rows."""
        keys, sums = self._keys(xs), np.empty((len(self.runs), len(xs)))
        step = max(1, _AT_ONCE // (_BUNDLE * len(xs)))
        for start in range(0, len(sums), step):
            at = slice(start, start + step)
            places = keys.take(self.runs[at], 0) + self.starts[at, :, None]
            self.entries.take(places, mode="wrap").sum(1, out=sums[at])
        totals = np.zeros((math.prod(self.shape), len(xs)))
        totals[self.targets] = np.add.reduceat(sums, self.first_bundles)
        return totals.reshape(*self.shape, len(xs))

    def _tabulate(self, runs: list[_Run], background: Ints) -> None:
        """Lay the tables end to end, after one of zeros, and bundle them by output and player."""
        trees, (_, players), width = self.trees, self.shape, self.values.shape[1]
        outputs = trees.outputs[trees.tree_of_nodes[trees.is_leaf]]
        # Multiples of this add up exactly, so a row's sum does not depend on the order of adding.
        most = 4 * np.maximum.reduceat(abs(self.values).max(1), trees.first_leaves).sum()
        unit = np.spacing(max(most, 1e-200))
        self.entries = np.zeros(2**_MOST_BITS + sum(_entries(run, width) for run in runs))
        end, tables = 2**_MOST_BITS, list[tuple[int, int, int]]()
        for number, (run, theirs) in enumerate(zip(runs, background, strict=True)):
            block = run.on_keys()
            its_players, table = _table(block, self.values[block.leaves] / unit, theirs)
            self.entries[end : end + table.size] = np.rint(table.ravel()) * unit
            targets = (outputs[block.leaves[0]] + np.arange(width))[:, None] * players + its_players
            starts = range(end, end := end + table.size, 2**run.bits)
            tables += [
                (t, number, s) for t, s in zip(targets.ravel().tolist(), starts, strict=True)
            ]
        targets, *its_places = np.array(sorted(tables), np.intp).reshape(-1, 3).T
        self.targets, firsts, counts = np.unique(targets, return_index=True, return_counts=True)
        bundles = -(-counts // _BUNDLE)
        self.first_bundles = np.cumsum(bundles) - bundles
        padded = np.zeros((2, bundles.sum() * _BUNDLE), np.intp)
        shifts = np.repeat(self.first_bundles * _BUNDLE - firsts, counts)
        padded[:, np.arange(len(targets)) + shifts] = its_places
        self.runs, self.starts = padded.reshape(2, -1, _BUNDLE)


def _affordable_runs(paths: Paths, width: int) -> list[_Run]:
    """Return the runs that fit in memory, with those first that take least for each leaf."""
    if (count := len(paths.leaves)) > _MOST_LEAVES:
        return []
    blocks, bins = [*paths.blocks(count, False)], sum(map(len, paths.trees.edges.values()))
    for bits in (_RUN_BITS, _RUN_BITS - 2):
        runs = [r for block in blocks for r in _runs(paths, block, bits) if r.bits <= _MOST_BITS]
        sizes = np.array([8 * _entries(run, width) + 2 * bins for run in runs])
        if sizes.sum() <= _MOST_BYTES:
            return runs
    order = np.argsort(sizes / [run.at.stop - run.at.start for run in runs], kind="stable")
    return [runs[i] for i in order[sizes[order].cumsum() <= _MOST_BYTES]]


def _entries(run: _Run, width: int) -> int:
    return len({*run.block.players[run.at].ravel().tolist()} - {-1}) * width << run.bits


def _runs(paths: Paths, block: Block, bits: int) -> Iterator[_Run]:
    """Cut a block into runs of leaves that add to the same outputs, with keys of at most so many
    bits. A leaf that needs more is a run by itself."""
    trees = paths.trees
    player_of = paths.owners[trees.features[block.tests]].repeat(2).tolist()
    outputs = trees.outputs[trees.tree_of_nodes[trees.is_leaf][block.leaves]].tolist()
    each = [set(path) for path in (2 * block.steps + block.is_right).tolist()]
    start = 0
    while start < len(each):
        shared, others, end = each[start], set[int](), start + 1
        while end < len(each) and outputs[end] == outputs[start]:
            fewer, more = shared & each[end], others | {s // 2 for s in shared ^ each[end]}
            if len({player_of[step] for step in fewer}) + len(more) > bits:
                break
            shared, others, end = fewer, more, end + 1
        players = sorted({player_of[step] for step in shared})
        of_steps = {step: players.index(player_of[step]) for step in shared}
        of_tests = {test: bit for bit, test in enumerate(sorted(others), len(players))}
        yield _Run(block, slice(start, start := end), of_steps, of_tests)


def _key_parts(trees: Trees, runs: list[_Run], first_bins: Ints) -> Ints:
    """Return the bits of each run's key that a number sets, for each bin of each feature."""
    steps = [
        (run.block.tests[step // 2], step % 2, bit, number)
        for number, run in enumerate(runs)
        for step, bit in [*run.shared.items(), *((2 * t, b) for t, b in run.others.items())]
    ]
    tests, is_right, bits, numbers = np.array(steps, np.intp).reshape(-1, 4).T
    parts = np.zeros((first_bins[-1], len(runs)), np.uint16)
    for feature, of_feature in zip(trees.edges, np.split(parts, first_bins[1:]), strict=False):
        if len(at := np.flatnonzero(trees.features[tests] == feature)):
            fails = trees.goes_right(tests[at], np.arange(len(of_feature))[:, None]) != is_right[at]
            its_runs, firsts = np.unique(numbers[at], return_index=True)
            of_feature[:, its_runs] = np.bitwise_or.reduceat(fails << bits[at], firsts, 1)
    return parts


def _table(block: Block, values: Floats, background: Ints) -> tuple[Ints, Floats]:
    """Return a run's players, and their Shapley values as outputs × players × keys.

    A player that a row of the background fails gains by being present. Those that the explained
    row fails share the loss equally, since the values add up to the change in the leaf's worth.
    """
    count, slots = block.players.shape
    ours = block.failures(np.arange(2 ** len(block.tests)) >> block.tests[:, None] & 1 == 1)
    theirs, patterns = ours[:, background, None], np.arange(2**slots, dtype=ours.dtype)
    is_absent, weights = _patterns(slots)
    gains = weights.take(np.bitwise_count(theirs[:, :, 0]), 0) * (theirs & patterns == 0)
    gains = is_absent[:, theirs[:, :, 0]].swapaxes(0, 1) @ gains
    losses = gains.sum(1) + (theirs == 0).sum(1)
    shares = gains - is_absent * (losses / np.maximum(np.bitwise_count(patterns), 1))[:, None]
    on_keys = np.array([each.take(at, 1) for each, at in zip(shares, ours, strict=True)])
    players = np.unique(block.players[block.players >= 0])
    sums = (players[:, None, None] == block.players) * values.T[:, None, :, None] / len(background)
    return players, sums.reshape(-1, count * slots) @ on_keys.reshape(count * slots, -1)


@functools.cache
def _patterns(slots: int) -> tuple[Floats, Floats]:
    """Return the bits of each pattern of absent players, and the value of a present player, by
    how many are present and by that pattern."""
    is_absent = np.arange(2**slots) >> np.arange(slots)[:, None] & 1
    return is_absent.astype(float), values_of_players(slots)[0].take(is_absent.sum(0), 1)
