"""A forest's exact interventional Shapley values and interaction values, against a background.

A forest is a sum of leaves, and each leaf is a game of its own. The players that a row fails on the
leaf's path must be absent, and those that the baseline fails must be present, which fixes their
values (Lundberg et al., 2020). So a row matters only by its pattern of failures, and the background
only by how often it has each pattern, as in Woodelf (Nadel and Wettenstein, 2026).

A short path gets a table of all its patterns. A long one pairs the patterns that occur. Where rows
are many, those that answer a block of neighbouring tests alike are first merged into one.
"""

import functools
import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from glassfold.flat_graph.boxes import Numbers, namespace
from glassfold.flat_graph.forests.paths import KEY_BITS, Block, Paths, distinct_in_rows
from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Bools, Floats, Ints

_MANY_ROWS = 1024
_TABLE_ENTRIES = 2**19  # which allows a path of 8 players
_AT_ONCE, _MOST_LEAVES = 2**19, 256


def shapley_values(
    paths: Paths,
    values: Floats,
    xs: Floats,
    background: Floats,
    weights: Floats,
    *,
    order: int = 1,
    is_paired: bool = False,
) -> dict[tuple[int, ...], Floats]:
    """Return each row's Shapley values for its `weights · outputs`, by the players in order.

    With `order` 2, return the Shapley interaction index of each pair of players (Grabisch and
    Roubens, 1999). Those that share no path are left out, since theirs is 0. If `is_paired`, each
    row has its own row of the background.
    """
    trees, base = paths.trees, int(paths.owners.max()) + 1
    ours, theirs = paths.bins(xs), paths.bins(background)
    are_many = not is_paired and len(xs) + len(background) // 4 >= _MANY_ROWS
    longest = max(order, min(base, len(trees.levels)))
    size = _AT_ONCE // (len(xs) * math.comb(longest, order) + len(background) * longest)
    outputs, by_output = trees.outputs[trees.tree_of_nodes[trees.is_leaf]], weights.T.copy()
    totals: dict[int, Floats] = defaultdict(lambda: np.zeros(len(xs)))
    for block in paths.blocks(min(_MOST_LEAVES, max(1, size)), are_many):
        if block.players.shape[1] < order:
            continue
        keys, sums = _sums_by_players(block, order, base)
        answers, others = paths.go_right(block.tests, ours), paths.go_right(block.tests, theirs)
        its_values, firsts = values[block.leaves], outputs[block.leaves, None]
        if are_many and len(block.tests) <= KEY_BITS and np.all(firsts == firsts[0]):
            (answers, kinds), (others, their_kinds) = _merged(answers), _merged(others)
            shares = _shares(block, answers, others, np.bincount(their_kinds), order)
            for output, worth in enumerate(its_values.T, firsts.item(0)):
                scores = (sums * worth.repeat(shares.shape[2])) @ shares.reshape(len(shares), -1).T
                for key, of_kinds in zip(keys, scores, strict=True):
                    of_rows = of_kinds.take(kinds, mode="wrap")
                    totals[key] += of_rows if len(by_output) == 1 else of_rows * by_output[output]
            continue
        counts = None if is_paired else np.ones(len(background))
        shares = _shares(block, answers, others, counts, order)
        spread = np.zeros((len(firsts), len(by_output)))
        np.put_along_axis(spread, firsts + np.arange(values.shape[1])[None], its_values, 1)
        shares *= (spread.T if len(by_output) == 1 else weights @ spread.T)[:, :, None]
        for key, of_rows in zip(keys, sums @ shares.reshape(len(xs), -1).T, strict=True):
            totals[key] += of_rows
    scale = by_output[0] if len(by_output) == 1 else 1.0
    return {divmod(key, base)[-order:]: total * scale for key, total in totals.items()}


def by_player(
    paths: Paths,
    values: Floats,
    xs: Floats,
    background: Floats,
    weights: Floats,
    *,
    is_paired: bool = False,
) -> Floats:
    """Return the `shapley_values` of single players, as players × rows."""
    scores = np.zeros((paths.owners.max() + 1, len(xs)))
    found = shapley_values(paths, values, xs, background, weights, is_paired=is_paired)
    for (player,), of_rows in found.items():
        scores[player] = of_rows
    return scores


def multipliers(trees: Trees, values: Floats, b: Floats, x: Floats, a: Floats) -> Floats:
    """Return DeepLIFT's multipliers of each row's `a · outputs`: a feature's Shapley value against
    the row's baseline in `b`, over its change (Chen, Lundberg and Lee, 2022)."""
    paths, run = Paths(trees, np.arange(x.shape[1])), change(b, x)
    scores = np.ascontiguousarray(by_player(paths, values, x, b, a, is_paired=True).T)
    return (scores / np.where(run == 0, 1, run)).astype(a.dtype)


def change(b: Numbers, x: Numbers) -> Numbers:
    """Return `x − b`, where a change to or from a missing value (NaN) counts as 1."""
    xp = namespace(x)
    return xp.where(xp.isnan(b) | xp.isnan(x), 1, x - b)


def _merged(answers: Bools) -> tuple[Bools, Ints]:
    """Return the distinct columns of tests × rows, and which of them each row has."""
    bits = np.uint16(1) << np.arange(len(answers), dtype=np.uint16)[:, None]
    keys = np.bitwise_or.reduce(answers.view(np.uint8) * bits).astype(np.intp)
    is_seen, places = np.zeros(2 ** len(answers), bool), np.empty(2 ** len(answers), np.intp)
    is_seen[keys] = True
    seen = np.flatnonzero(is_seen)
    places[seen] = np.arange(len(seen))
    return seen.astype(np.uint16)[None] & bits > 0, places.take(keys, mode="wrap")


def _sums_by_players(block: Block, order: int, base: int) -> tuple[list[int], Floats]:
    """Number the sets of players on a block's paths, with the matrix that sums their slots."""
    players = block.players[:, _subsets(block.players.shape[1], order)].reshape(-1, order)
    numbers = np.where(players[:, -1] < 0, -1, players @ base ** np.arange(order)[::-1])
    keys = np.unique(numbers[numbers >= 0])
    return keys.tolist(), (keys[:, None] == numbers[None]).astype(float)


def _shares(block: Block, answers: Bools, others: Bools, counts: Any, order: int) -> Floats:
    """Return the values of leaves that are worth 1, as rows × leaves × sets of slots.

    `counts` says how often each of the `others` is in the background. With None they are paired.
    """
    ours, theirs, slots = block.failures(answers), block.failures(others), block.players.shape[1]
    leaves, sets = np.arange(len(ours))[:, None], math.comb(slots, order)
    if counts is None:
        shares, at = np.zeros((*ours.T.shape, sets)), np.nonzero((ours & theirs == 0).T)
        shares[at] = _values(ours.T[at], theirs.T[at], slots, order)
        return shares

    def frequencies(places: Ints, size: int) -> Any:
        each = np.tile(counts / counts.sum(), len(ours))
        return np.bincount((leaves * size + places).ravel(), each, len(ours) * size).reshape(
            -1, size
        )

    if 4**slots * sets <= min(_TABLE_ENTRIES, 256 * ours.shape[1] * theirs.shape[1]):
        table, places = frequencies(theirs, 2**slots) @ _all_values(slots, order), ours
    else:
        (ours, places), (theirs, its_places) = (
            distinct_in_rows(v, 2**slots - 1) for v in (ours, theirs)
        )
        table = _paired_up(ours, theirs, frequencies(its_places, theirs.shape[1]), slots, order)
    table = table.reshape(len(ours), -1, sets)
    return table.reshape(-1, sets).take((leaves * table.shape[1] + places).T, 0)


def _paired_up(ours: Ints, theirs: Ints, frequencies: Floats, slots: int, order: int) -> Floats:
    """Average the values of each of our patterns over theirs. All are given by leaf."""
    table = np.zeros((ours.size, math.comb(slots, order)))
    leaves = np.arange(len(ours)).repeat(ours.shape[1])
    step = max(1, 8 * _AT_ONCE // (theirs.shape[1] * table.shape[1]))
    for start in range(0, ours.size, step):
        patterns, its_leaves = ours.ravel()[start : start + step], leaves[start : start + step]
        is_reached = patterns[:, None] & theirs[its_leaves] == 0
        mine, other = np.divmod(np.flatnonzero(is_reached), theirs.shape[1])
        at, firsts = (
            its_leaves[mine] * theirs.shape[1] + other,
            np.flatnonzero(np.diff(mine, prepend=-1)),
        )
        terms = (
            _values(patterns[mine], theirs.take(at), slots, order).T * frequencies.take(at)[None]
        )
        table[start + mine[firsts]] = np.add.reduceat(terms, firsts, 1).T
    return table


def _values(ours: Ints, theirs: Ints, slots: int, order: int) -> Floats:
    """Return the values in the games where `ours` must be absent and `theirs` present, as games ×
    sets of slots. No slot is in both."""
    shifts, weights = np.arange(slots).astype(ours.dtype)[:, None], _weights(slots, order)
    absent, present = ((v[None] >> shifts & 1).astype(np.uint8) for v in (ours, theirs))
    roles = (absent + present * (order + 1))[_subsets(slots, order).T].sum(0, dtype=np.uint8)
    sizes = present.sum(0, dtype=np.int32) * (slots + 1) + absent.sum(0, dtype=np.int32)
    return weights.take(sizes[None] * weights.shape[2] + roles).T


@functools.lru_cache(64)
def values_of_players(slots: int) -> tuple[Floats, Floats]:
    """Tabulate the value of a player that must be present, and of one that must be absent, by how
    many must be present and how many absent."""
    weights = _weights(slots, 1)
    return weights[..., 2].copy(), weights[..., 1].copy()


@functools.lru_cache(64)
def _weights(slots: int, order: int) -> Floats:
    """Tabulate a set's value, by how many players must be present and absent, and then by how
    many of each the set holds. It is 0 if the set holds any other."""
    weights = np.zeros((slots + 1, slots + 1, order + 1, order + 1))
    for out in range(order + 1):
        for more_in, more_out in itertools.product(range(slots + 1 - order), repeat=2):
            if (more := more_in + more_out) + order <= slots:
                weight = (-1) ** out / ((more + 1) * math.comb(more, more_in))
                weights[order - out + more_in, out + more_out, order - out, out] = weight
    return weights.reshape(slots + 1, slots + 1, -1)


@functools.cache
def _all_values(slots: int, order: int) -> Floats:
    """Tabulate `_values` as their pattern × (our pattern × sets of slots)."""
    theirs, ours = np.divmod(np.arange(4**slots), 2**slots)
    table, is_reached = np.zeros((4**slots, math.comb(slots, order))), ours & theirs == 0
    table[is_reached] = _values(ours[is_reached], theirs[is_reached], slots, order)
    return table.reshape(2**slots, -1)


@functools.lru_cache(64)
def _subsets(slots: int, order: int) -> Ints:
    return np.array([*itertools.combinations(range(slots), order)])
