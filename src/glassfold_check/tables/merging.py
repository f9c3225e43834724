"""Tightens the bounds on a forest, for inputs that keep within a budget.

A leaf is dropped if no such input reaches it. Then two trees can become one small tree, with a
leaf for each pair of their leaves that is still reached (Chen et al., 2019). The certificate says
which trees to merge, and any choice leaves the forest's value as it was.
"""

from dataclasses import replace

import numpy as np

from glassfold_check.kernel.domains import Domain
from glassfold_check.kernel.intervals import Floats, Ints
from glassfold_check.reading import require
from glassfold_check.tables.forests import Leaves, Sets, packed, unpacked

_MOST_PAIRS, _MOST_ROUNDS = 2**20, 8


def _costs(domain: Domain, i: int, starts: Floats) -> Floats:
    """Return the least that a variable spends in each cell. A term is linear on a cell."""
    variable, term = domain.variables[i], domain.budgets[0].terms.get(i, np.zeros_like)
    stops = variable.down(np.append(np.nextafter(starts[1:], -np.inf), variable.stops[-1]))
    return np.minimum(term(starts), term(stops))


def _spent(ranked: list[tuple[Sets, Floats]]) -> Floats:
    """Return the least that reaches each leaf. Each variable's cells are in order of their costs,
    so that is the cost at the first bit that is set."""
    total: Floats = np.zeros(1)
    for sets, costs in ranked:
        bits = np.bitwise_count(~sets & sets - np.uint64(1)) + 64 * np.arange(len(sets))[:, None]
        total = total + costs[np.where(sets == 0, len(costs) - 1, bits).min(0)]
    return total


def _shared(sets: Sets, ours: Ints, theirs: Ints) -> Sets:
    return sets.take(ours, 1) & sets.take(theirs, 1)


def merged(forest: Leaves, domain: Domain, merges: Ints) -> Leaves:
    """Each row of `merges` has a round, a tree, and the tree that is merged into it."""
    limit, ranked = domain.budgets[0].limit * (1 + 1e-9), list[tuple[Sets, Floats]]()
    require(merges.dtype.kind == "i" and merges.shape[1:] == (3,), "its merges are malformed")
    leaves, spent = np.arange(len(forest.trees)), np.zeros(len(forest.trees))
    for i, axis in forest.axes.items():
        costs = _costs(domain, i, axis.starts) if i < len(domain) else 0 * axis.firsts
        order = np.argsort(costs)[: max(1, np.count_nonzero(costs <= limit))]
        sets = packed(unpacked(axis.at(leaves).sets, len(costs)).take(order, 1))
        ranked.append((sets, np.append(costs[order], np.inf)))
        kept = np.flatnonzero((spent := spent + _spent(ranked[-1:])) <= limit)
        leaves, spent = leaves[kept], spent[kept]
        ranked = [(sets.take(kept, 1), costs) for sets, costs in ranked]
    if not ranked or not len(leaves):
        return forest
    near, trees, size = forest.at(leaves), len(forest.firsts), forest.size
    for number in range(_MOST_ROUNDS):
        firsts, seconds = pairs = merges[merges[:, 0] == number, 1:].T.astype(int)
        is_valid = len(np.unique(pairs)) == pairs.size and np.isin(pairs, near.trees).all()
        if not (pairs.size and is_valid and np.all(near.outputs[firsts] == near.outputs[seconds])):
            continue
        ours, theirs = near.pairs(firsts, seconds, _MOST_PAIRS)
        is_near = _spent([(_shared(sets, ours, theirs), c) for sets, c in ranked]) <= limit
        alone = np.flatnonzero(~np.isin(near.trees, pairs))
        ours, theirs = np.append(ours[is_near], alone), np.append(theirs[is_near], alone)
        order = np.argsort(near.trees[ours], kind="stable")
        ours, theirs = ours[order], theirs[order]
        ranked = [(_shared(sets, ours, theirs), costs) for sets, costs in ranked]
        axes = {i: x._replace(sets=_shared(x.sets, ours, theirs)) for i, x in near.axes.items()}
        values = near.values[ours] + near.values[theirs] * (ours != theirs)[:, None]
        near = replace(near, axes=axes, trees=near.trees[ours], values=values)
    # If a tree lost all its leaves, then no input keeps within the budget, and any bound is right.
    return replace(near, error=near.error + trees * 2.0**-52 * size) if len(near.trees) else forest
