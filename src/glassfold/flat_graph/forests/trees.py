"""The splits of some decision trees as flat arrays, and the leaf that a row reaches in each."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.flat_graph.binning import Binning
from glassfold.flat_graph.boxes import DOUBLE
from glassfold.limits import SPLIT_TABLE_ENTRIES, check_limit
from glassfold.ndarrays import Bools, Floats, Ints

LEAF = -1
_AT_ONCE = 2**15  # pairs of a row and a tree, to stay in the processor's cache
_MASKS_AT_ONCE = 2**17  # likewise, where each pair takes less memory
_ROWS_FOR_MASKS, _MASK_WORK = 500, 2**25
_ROWS_A_CALL = 25  # that take as long to walk as a call takes to start


class DecisionTree(NamedTuple):
    """One tree, as a library stores it: arrays with an entry for each node, and the root first.

    A number goes left if it is at most the node's threshold. A node in `sets` has several
    thresholds, in order, and the side changes just past each of them.
    """

    left: Ints  # below 0 at a leaf
    right: Ints
    features: Ints
    thresholds: Floats
    missing_left: Bools
    values: Floats  # nodes, or nodes × outputs; only those of the leaves are read
    output: int = 0  # the first output that the tree adds to
    sets: Mapping[int, Floats] = MappingProxyType({})


class Routing(NamedTuple):
    """Tables that take a row one level down: it goes right at `node` if
    `sides[starts[node] + bins[columns[node]]]` is 1."""

    columns: Ints
    starts: Ints
    sides: Ints


@final
@dataclass(frozen=True, eq=False)
class Trees:
    """The splits of a forest, without its leaf values. Two are equal if their contents are.

    The nodes are listed tree by tree, and within a tree level by level, so their order says which
    are whose children. A split sends a number left if an even number of its cuts lie below it.
    That covers a threshold, which is one cut, and a set of category codes alike. NaN is missing,
    and so is any number above `largest`.
    """

    sizes: Ints  # by tree, its number of nodes
    outputs: Ints  # by tree, the first output that it adds to
    features: Ints  # by node; `LEAF` at a leaf
    missing_left: Bools  # by node
    cut_counts: Ints  # by node
    cuts: Floats  # of all the nodes, end to end, in float64
    largest: float = np.inf

    def __post_init__(self) -> None:
        counts = self.sizes, self.outputs, self.features, self.cut_counts
        nodes = self.features.size
        shapes = [a.shape for a in (*counts, self.missing_left, self.cuts)]
        if not (
            all(a.dtype.kind == "i" for a in counts)
            and (self.missing_left.dtype.name, self.cuts.dtype.name) == ("bool", "float64")
            and shapes == [(self.sizes.size,)] * 2 + [(nodes,)] * 3 + [(self.cut_counts.sum(),)]
            and self.sizes.min(initial=1) > 0 < self.sizes.sum() == nodes
            and min(self.outputs.min(), self.features.min() + 1, self.cut_counts.min()) >= 0
            and not self.cut_counts[self.is_leaf].any()
            and np.array_equal(2 * np.add.reduceat(~self.is_leaf, self.roots) + 1, self.sizes)
            and np.all((self.left > np.arange(nodes))[~self.is_leaf])
            and not np.isnan([*self.cuts[np.isnan(self.cuts)], self.largest]).any()
        ):
            raise GlassfoldError("The nodes of this forest do not form trees.")

    @staticmethod
    def of(trees: Sequence[DecisionTree], largest: float = np.inf) -> tuple["Trees", Floats]:
        """Return the splits of these trees, and their leaf values as leaves × outputs of a tree."""

        def joined(name: str, dtype: type) -> Any:
            return np.concatenate([np.asarray(getattr(tree, name), dtype) for tree in trees])

        sizes = np.array([len(tree.left) for tree in trees])
        firsts, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(trees)), sizes)
        children = np.column_stack([joined("left", int), joined("right", int)])
        is_leaf = children[:, 0] < 0
        is_lost = ((children < 0) | (children >= sizes[owners, None])).any(1) & ~is_leaf
        children += firsts[owners, None]
        levels, reached = [firsts], len(firsts)
        while len(splits := levels[-1][~is_leaf[levels[-1]]]):
            if (reached := reached + 2 * len(splits)) > len(owners) or is_lost[splits].any():
                raise GlassfoldError("The nodes of this forest do not form trees.")
            levels.append(children[splits].ravel())
        nodes = np.concatenate(levels)
        nodes = nodes[np.argsort(owners[nodes], kind="stable")]

        places = np.full(len(owners), -1)
        places[nodes] = np.arange(len(nodes))
        sets = {
            int(places[first + node]): cuts
            for first, tree in zip(firsts, trees, strict=True)
            for node, cuts in tree.sets.items()
            if places[first + node] >= 0
        }
        counts = 1 - is_leaf[nodes]
        counts[[*sets]] = [*map(len, sets.values())]
        cuts, ends = np.repeat(joined("thresholds", float)[nodes], counts), np.cumsum(counts)
        for node, its_cuts in sets.items():
            cuts[ends[node] - counts[node] : ends[node]] = its_cuts
        shape = Trees(
            np.bincount(owners[nodes]).astype(np.int32),
            np.array([tree.output for tree in trees], np.int32),
            np.where(is_leaf, LEAF, joined("features", int))[nodes].astype(np.int32),
            (joined("missing_left", bool) & ~is_leaf)[nodes],
            counts.astype(np.int32),
            cuts,
            largest,
        )
        return shape, joined("values", float).reshape(len(owners), -1)[nodes[is_leaf[nodes]]]

    @staticmethod
    def of_arrays(arrays: Mapping[str, Any]) -> "Trees":
        """Return the trees with these fields, as a file holds them: all as arrays."""
        return Trees(**{**arrays, "largest": float(arrays["largest"].item())})

    @cached_property
    def _digest(self) -> bytes:
        arrays = (np.asarray(getattr(self, field.name), float) for field in fields(self))
        return hashlib.blake2b(b"".join(a.tobytes() for a in arrays), digest_size=16).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trees) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"<Trees: {len(self):,}, with {self.leaf_count:,} leaves>"

    @cached_property
    def is_leaf(self) -> Bools:
        return self.features == LEAF

    @property
    def leaf_count(self) -> int:
        return (len(self.features) + len(self)) // 2

    @cached_property
    def roots(self) -> Ints:
        return np.cumsum(self.sizes, dtype=np.intp) - self.sizes

    @cached_property
    def tree_of_nodes(self) -> Ints:
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def leaf_numbers(self) -> Ints:
        """For each node that is a leaf, its row among the leaf values."""
        return np.cumsum(self.is_leaf) - 1

    @cached_property
    def left(self) -> Ints:
        """Each node's left child, which its right child follows. A leaf has itself."""
        splits_before = np.cumsum(~self.is_leaf) - 1
        children = 2 * splits_before + self.tree_of_nodes + 1
        return np.where(self.is_leaf, np.arange(len(children)), children)

    @cached_property
    def levels(self) -> list[Ints]:
        """The splits at each depth, from the roots down."""
        levels, nodes = [], self.roots
        while len(splits := nodes[~self.is_leaf[nodes]]):
            levels.append(splits)
            nodes = (self.left[splits, None] + np.arange(2)).ravel()
        return levels

    @cached_property
    def _ranked_cuts(self) -> tuple[dict[int, Floats], Ints]:
        features, ranks = np.repeat(self.features, self.cut_counts), np.zeros(len(self.cuts), int)
        read = np.unique(self.features[~self.is_leaf]).tolist()
        edges: dict[int, Floats] = {feature: np.zeros(0) for feature in read}
        order = np.argsort(features, kind="stable")
        for feature, at in zip(edges, np.split(order, features[order].searchsorted([*edges]))[1:]):  # noqa: B905
            edges[feature], ranks[at] = np.unique(self.cuts[at], return_inverse=True)
        return edges, ranks

    @property
    def edges(self) -> dict[int, Floats]:
        """For each feature that the trees read, all its distinct cuts, in order."""
        return self._ranked_cuts[0]

    def bins(self, feature: int, xs: Floats) -> Ints:
        """Return how many of a feature's `edges` lie below each number. A missing number gets the
        bin after all the others."""
        edges, xs = self.edges[feature], xs.astype(float, copy=False)
        return np.where(xs <= self.largest, edges.searchsorted(xs), len(edges) + 1)

    def all_bins(self, xs: Floats) -> Ints:
        """Return the `bins` of some rows, with a column for each feature in `edges`."""
        return self._binning(xs.take(self._read, 1).astype(float, copy=False))

    @cached_property
    def cut_ranks(self) -> Ints:
        """For each split that has one cut, the last bin that goes left."""
        firsts = np.cumsum(self.cut_counts) - self.cut_counts
        return np.append(self._ranked_cuts[1], 0)[firsts]

    @cached_property
    def routing(self) -> Routing:
        """The tables of `goes_right`. All thresholds share one table of zeros and then ones, and
        start at different places in it. They read a second column of bins, in which a missing
        number is in the first, if missing numbers go left."""
        read, count = np.array([*self.edges], int), len(self.edges)
        slots = read.searchsorted(self.features)
        widths = np.array([*(len(edges) + 2 for edges in self.edges.values()), 2])
        most, is_set = int(widths.max()), ~self.is_leaf & (self.cut_counts != 1)
        lengths = np.where(is_set, widths[slots], 0)
        check_limit("The forest", int(lengths.sum()), SPLIT_TABLE_ENTRIES, "entries in its sets")
        ends = 2 * most + np.cumsum(lengths)
        starts = np.where(is_set, ends - lengths, (most - 1 - self.cut_ranks) * ~self.is_leaf)
        flips, of_sets = np.zeros(ends[-1], np.uint8), np.repeat(is_set, self.cut_counts)
        np.bitwise_xor.at(
            flips, (np.repeat(starts, self.cut_counts) + self._ranked_cuts[1] + 1)[of_sets], 1
        )
        flips[ends[is_set] - 1] = self.cut_counts[is_set] % 2  # so that the next starts at left
        sides = np.bitwise_xor.accumulate(flips)
        sides[most : 2 * most], sides[ends[is_set] - 1] = 1, ~self.missing_left[is_set]
        return Routing(slots + count * (self.missing_left & ~is_set), starts, sides)

    def goes_right(self, splits: Ints, bins: Ints) -> Bools:
        """Tell whether each split sends right a number in the given bin of the split's feature.
        The two arrays broadcast together."""
        counts = np.zeros(self.features.max() + 1, int)
        counts[[*self.edges]] = [*map(len, self.edges.values())]
        is_right = self.routing.sides[self.routing.starts[splits] + bins] > 0
        return np.where(bins > counts[self.features[splits]], ~self.missing_left[splits], is_right)

    def leaves(self, xs: Floats) -> Ints:
        """Return the number of the leaf that each row reaches in each tree, as rows × trees.

        The definition is a fold, in which a row takes at each level the child that its split
        chooses. For many rows and small trees, tables give the same leaves sooner.
        """
        bins = self.all_bins(xs)
        has_masks = self._has_masks(len(xs))
        find, most = (self._look_up, _MASKS_AT_ONCE) if has_masks else (self._descend, _AT_ONCE)
        if len(xs) <= (step := max(1, most // len(self))):
            return find(bins)
        return np.concatenate([find(bins[at : at + step]) for at in range(0, len(xs), step)])

    @cached_property
    def _read(self) -> Ints:
        return np.array([*self.edges] or [0])

    @cached_property
    def _binning(self) -> Binning:
        """Each feature's edges and then `largest`, past which a number is missing."""
        edges = [*self.edges.values()] or [np.zeros(0)]
        return Binning([np.append(e, np.inf).clip(max=self.largest) for e in edges], DOUBLE)

    def _has_masks(self, rows: int) -> bool:
        """Tell whether to use `_masks`, which are made once walking has cost about as much."""
        walked = vars(self)["_walked"] = vars(self).get("_walked", 0) + rows + _ROWS_A_CALL
        return walked >= _ROWS_FOR_MASKS and self._masks is not None

    @cached_property
    def first_leaves(self) -> Ints:
        return (self.roots + np.arange(len(self))) // 2

    @cached_property
    def _masks(self) -> tuple[np.ndarray, Ints] | None:
        """For each feature, bin and tree, a bit for each leaf that a number in that bin can reach,
        as in QuickScorer (Lucchese et al., 2015); and each feature's first row in that table. There
        are none if they would not save time."""
        counts = np.bincount(self.features + 1)[1:][[*self.edges]]
        work = counts @ [len(edges) + 2 for edges in self.edges.values()]
        leaves = int(self.sizes.max() + 1) // 2
        if leaves > 64 or work > _MASK_WORK or not 0 < len(self.edges) <= 16 * len(self.levels):
            return None
        dtype = np.min_scalar_type(2**leaves - 1)
        places = self.leaf_numbers - self.first_leaves[self.tree_of_nodes]
        below = dtype.type(1) << (places * self.is_leaf).astype(dtype)
        for splits in reversed(self.levels):
            below[splits] = below[self.left[splits]] | below[self.left[splits] + 1]
        tables = []
        for feature, edges in self.edges.items():
            splits, bins = np.flatnonzero(self.features == feature), np.arange(len(edges) + 2)
            lefts, is_right = self.left[splits], self.goes_right(splits[None], bins[:, None])
            lost = np.where(is_right, below[None, lefts], below[None, lefts + 1])
            trees, firsts = np.unique(self.tree_of_nodes[splits], return_index=True)
            tables.append(np.tile(below[self.roots], (len(bins), 1)))
            tables[-1][:, trees] ^= np.bitwise_or.reduceat(lost, firsts, axis=1)
        return np.concatenate(tables), np.cumsum([0, *map(len, tables[:-1])])[None]

    def _look_up(self, bins: Ints) -> Ints:
        assert self._masks is not None
        masks, firsts = self._masks
        rows = (bins + firsts).T
        if rows.size * len(self) <= _AT_ONCE:
            reached = np.bitwise_and.reduce(masks.take(rows, 0))
        else:
            reached = masks.take(rows[0], 0)
            for of_feature in rows[1:]:
                reached &= masks.take(of_feature, 0)
        reached -= 1
        return np.bitwise_count(reached) + self.first_leaves

    def _descend(self, bins: Ints) -> Ints:
        columns, starts, sides = self.routing
        lasts = np.array([len(edges) for edges in self.edges.values()] or [0])
        bins = np.hstack([bins, bins * (lasts[None] >= bins)])
        rows = np.repeat(np.arange(0, bins.size, bins.shape[1]), len(self))
        reached = nodes = np.tile(self.roots, len(bins))
        moving: Ints | slice = slice(None)
        for depth in range(len(self.levels)):
            if depth > 5 and depth % 3 == 0:  # in deep trees, most rows have arrived
                reached[moving] = nodes
                moving = np.flatnonzero(~self.is_leaf.take(reached))
                nodes, rows = reached[moving], moving // len(self) * bins.shape[1]
            at = starts.take(nodes) + bins.take(rows + columns.take(nodes))
            nodes = self.left.take(nodes) + sides.take(at)
        reached[moving] = nodes
        return self.leaf_numbers.take(reached).reshape(len(bins), len(self))
