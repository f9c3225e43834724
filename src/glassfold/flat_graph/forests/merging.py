"""Merges small trees into larger ones with the same sum (Chen et al., 2019).

A merged tree has a leaf for each pair of leaves that some cell reaches together. Its least leaf in
a box is a tighter bound than the sum of the two trees' own, which may lie in different cells.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from glassfold.flat_graph.forests.leaves import Leaves, are_met, concatenate_leaves
from glassfold.ndarrays import Ints

_MOST_LEAVES, _MOST_PAIRS, _ROUNDS = 64, 512, 5
_MOST_TREES = 3000  # since every two are compared


def merge_trees(leaves: Leaves, prune: Callable[[Leaves], Leaves]) -> tuple[Leaves, list[Ints]]:
    """Merge the trees that read the same axes, in pairs and again in pairs, while they stay small.
    Each leaf has one value. `prune` drops the leaves that do not matter.

    Also return each round's pairs. A merged tree there has the number of the first of its pair.
    """
    names, rounds = np.unique(leaves.trees), list[Ints]()
    for _ in range(_ROUNDS):
        _, starts, counts = np.unique(leaves.trees, return_index=True, return_counts=True)
        if not len(pairs := _alike_trees(leaves, starts, counts)):
            break
        sizes = counts[pairs].prod(1)
        which = np.repeat(np.arange(len(pairs)), sizes)
        places = np.arange(len(which)) - (np.cumsum(sizes) - sizes)[which]
        both = starts[pairs[which]].T + np.divmod(places, counts[pairs[which, 1]])
        first, second = map(leaves.at, both)
        shared = {
            i: leaves.axes[i].intersect(each, second.conditions[i])
            for i, each in first.conditions.items()
        }
        merged = replace(first, conditions=shared, trees=which, values=first.values + second.values)
        merged = prune(merged.at(np.flatnonzero(are_met(leaves.axes, shared, which))))
        is_kept = np.isin(
            np.bincount(merged.trees, minlength=len(pairs)), range(1, _MOST_LEAVES + 1)
        )
        is_left = ~np.isin(np.arange(len(starts)), pairs[is_kept])
        rest = leaves.at(np.flatnonzero(np.repeat(is_left, counts)))
        leaves = concatenate_leaves([merged.at(np.flatnonzero(is_kept[merged.trees])), rest])
        rounds.append(names[pairs[is_kept]])
        names = np.append(rounds[-1][:, 0], names[is_left])
    return leaves, rounds


def _alike_trees(leaves: Leaves, starts: Ints, counts: Ints) -> Ints:
    """Pair off the trees, those first whose leaves depend on the most similar axes."""
    if not leaves.conditions or len(counts) > _MOST_TREES:
        return np.zeros((0, 2), int)
    depends = [(each != leaves.axes[i].whole()).any(1) for i, each in leaves.conditions.items()]
    profiles = np.add.reduceat(np.array(depends, np.float32), starts, axis=1)
    profiles /= np.linalg.norm(profiles, axis=0) + 1e-30
    likeness = np.triu(profiles.T @ profiles, 1) * (np.outer(counts, counts) <= _MOST_PAIRS)
    likeness += likeness.T
    pairs, trees = [np.zeros((0, 2), int)], np.arange(len(counts))
    while likeness.any():  # two trees that are each other's best match are a pair
        best = likeness.argmax(1)
        firsts = np.flatnonzero((best[best] == trees) & (trees < best) & likeness.any(1))
        pairs.append(np.column_stack([firsts, best[firsts]]))
        likeness[pairs[-1]] = likeness[:, pairs[-1]] = 0
    return np.vstack(pairs)
