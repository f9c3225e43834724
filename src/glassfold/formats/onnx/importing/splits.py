"""Turns the nodes of ONNX's tree operators into the splits of a forest."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from glassfold.flat_graph.forests.trees import LEAF, Trees
from glassfold.formats.onnx.importing.views import UnsupportedGraph
from glassfold.ndarrays import Bools, Floats, Ints

MODES = *(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")), "LEAF"
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, AT_LEAF = range(len(MODES))
_MOST_COPIES = 4  # of the file's nodes, once each has one parent


class Comparisons(NamedTuple):
    """The nodes of all an operator's trees, which name their children by place in these arrays."""

    roots: Ints
    modes: Ints
    features: Ints
    thresholds: Floats
    if_true: Ints
    if_false: Ints
    missing_true: Bools
    members: dict[int, Floats]  # for each node that tests membership, its numbers

    def cuts(self, node: int) -> Floats:
        """Return the numbers just past which a node's answer changes."""
        at, mode = np.unique(self.members.get(node, self.thresholds[node])), self.modes[node]
        if mode in (LEQ, GT):
            return at
        return just_below(at) if mode in (LT, GTE) else np.sort(np.append(just_below(at), at))

    def holds(self, node: int, xs: Floats) -> Bools:
        is_odd = self.cuts(node).searchsorted(xs) % 2 == 1
        holds = is_odd != (self.modes[node] in (LEQ, LT, NEQ))
        return np.where(np.isnan(xs), self.missing_true[node] or self.modes[node] == NEQ, holds)

    def as_one_split(self, node: int) -> tuple[Floats, Ints, bool]:
        """Return the cuts, the two children and whether NaN goes left, for the longest chain of
        comparisons from this node that reads one feature and has two ways out. A set of
        categories is written as such a chain."""
        chain, exits, length = list[int](), set[int](), 1
        feature = self.features[node]
        while self.modes[node] != AT_LEAF and self.features[node] == feature:
            exits.add(self.if_true[node])
            if len(exits) > 2 or len(chain) > len(self.modes):
                break
            chain.append(node)
            node = self.if_false[node]
            length = len(chain) if len(exits | {node}) <= 2 else length
        cuts = np.unique(np.concatenate([*map(self.cuts, chain[:length])]))
        xs, reached = np.append(cuts, [np.inf, np.nan]), self.if_false[chain[length - 1]]
        for link in reversed(chain[:length]):
            reached = np.where(self.holds(link, xs), self.if_true[link], reached)
        is_left = reached == reached[0]
        children = np.array([reached[0], reached[is_left.argmin()]])
        return cuts[np.diff(is_left[:-1])], children, is_left[-1]


def just_below(xs: ArrayLike) -> Floats:
    return np.nextafter(np.asarray(xs, float), -np.inf)


def splits_of(nodes: Comparisons) -> tuple[Trees, Ints]:
    """Return the trees, each adding to the first output, and the node behind each of the leaves."""
    modes, is_leaf = nodes.modes, nodes.modes == AT_LEAF
    children = np.column_stack([nodes.if_true, nodes.if_false])
    named = np.append(nodes.roots, children[~is_leaf])
    if not 0 <= named.min() <= named.max() < len(modes):
        raise UnsupportedGraph("its trees name a node that they do not have")
    is_shared = np.bincount(named, minlength=len(modes)) > 1
    is_set = ~is_leaf & ((modes >= EQ) | is_shared[nodes.if_true * ~is_leaf])
    is_swapped = np.isin(modes, (GTE, GT))
    children[is_swapped] = children[is_swapped, ::-1]
    missing_left, sets = (nodes.missing_true != is_swapped) & ~is_leaf, dict[int, Floats]()

    levels, owners, total = [nodes.roots], [np.arange(len(nodes.roots))], 0
    while len(splits := levels[-1][~is_leaf[levels[-1]]]):
        if (total := total + 2 * len(splits)) > _MOST_COPIES * len(modes):
            raise UnsupportedGraph("its nodes do not form trees")
        for node in splits[is_set[splits]].tolist():
            sets[node], children[node], missing_left[node] = nodes.as_one_split(node)
        owners.append(np.repeat(owners[-1][~is_leaf[levels[-1]]], 2))
        levels.append(children[splits].ravel())
    order = np.concatenate(levels)[np.argsort(np.concatenate(owners), kind="stable")]

    counts = 1 - is_leaf
    counts[[*sets]] = [*map(len, sets.values())]
    cuts = np.where(np.isin(modes, (LT, GTE)), just_below(nodes.thresholds), nodes.thresholds)
    cuts, ends = np.repeat(cuts[order], counts[order]), np.cumsum(counts[order])
    for at in np.flatnonzero(is_set[order]):
        cuts[ends[at] - counts[order[at]] : ends[at]] = sets[order[at]]
    if nodes.features[~is_leaf].min(initial=0) < 0 or np.isnan(cuts).any():
        raise UnsupportedGraph("a node has a negative feature, or NaN as its threshold")
    trees = Trees(
        np.bincount(np.concatenate(owners)).astype(np.int32),
        np.zeros(len(nodes.roots), np.int32),
        np.where(is_leaf, LEAF, nodes.features)[order].astype(np.int32),
        missing_left[order],
        counts[order].astype(np.int32),
        cuts,
    )
    return trees, order[is_leaf[order]]
