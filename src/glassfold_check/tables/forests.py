"""Bounds a forest by the leaves that a part can reach.

A forest's cuts divide each variable into *cells*, in which no tree changes. A leaf has a set of
cells for each variable, and is reached if every variable is in its set. So a tree's value is at
least that of its least leaf whose sets all meet the part. The change in a tree between two runs is
bounded in the same way, with a leaf for each pair of leaves that the runs can reach together.

A feature that is computed from others, as by another forest, counts as a variable of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from glassfold_check.kernel.domains import Variable
from glassfold_check.kernel.graph import Image, Node
from glassfold_check.kernel.intervals import OWN_ERROR, Bools, Box, Floats, Ints, Rounding
from glassfold_check.kernel.nodes import Affine
from glassfold_check.reading import Unsupported
from glassfold_check.tables.terms import Encoded, Forest, Net

if TYPE_CHECKING:
    from glassfold_check.kernel.parts import Parts

Sets: TypeAlias = np.ndarray  # of cells, as bits: words × leaves
Feature: TypeAlias = tuple[int | None, Callable[[Floats], Floats]]  # a function of one variable
_MOST_PAIRS, _AT_ONCE, _MASK_BYTES = 2**24, 2**16, 2**26


def packed(is_in: Bools) -> Sets:
    """Turn leaves × cells into sets."""
    padded = np.pad(is_in, [(0, 0), (0, -is_in.shape[1] % 64)])
    return np.ascontiguousarray(np.packbits(padded, 1, "little").view("<u8").T)


def unpacked(sets: Sets, cells: int) -> Bools:
    return np.unpackbits(np.ascontiguousarray(sets.T).view(np.uint8), 1, cells, "little") != 0


class Axis(NamedTuple):
    """The leaves' sets for one variable. From each of `starts` to the next, the variable is in the
    cells from `firsts` to `lasts`."""

    starts: Floats
    firsts: Ints
    lasts: Ints
    sets: Sets

    def cells(self, ends: Box) -> tuple[Ints, Ints]:
        first, last = (self.starts.searchsorted(x, "right") - 1 for x in (ends.lower, ends.upper))
        return self.firsts[first], self.lasts[last]


@dataclass(frozen=True, eq=False)
class Leaves(Node):
    """A forest, or the change in one. Each of `values` is a leaf's, in order of tree."""

    axes: dict[int, Axis]  # by the id of a variable, or of a feature that is computed
    trees: Ints  # of each leaf
    values: Floats  # leaves × the outputs of one tree
    outputs: Ints  # the first that each tree adds to
    bias: Floats
    error: Floats  # the rounding of the network's sum
    is_change: bool = False

    def __len__(self) -> int:
        return len(self.bias)

    @cached_property
    def firsts(self) -> Ints:
        """The first leaf of each tree."""
        return np.flatnonzero(np.diff(self.trees, prepend=-1))

    @cached_property
    def rankings(self) -> list["Ranking"]:
        return [Ranking(self, values) for values in self.values.T]

    def pairs(self, firsts: Ints, seconds: Ints, most: int = _MOST_PAIRS) -> tuple[Ints, Ints]:
        """Pair each leaf of each of some trees with each leaf of another tree."""
        counts = np.bincount(self.trees, minlength=len(self.outputs))
        starts, sizes = counts.cumsum() - counts, counts[firsts] * counts[seconds]
        if sizes.sum() > most:
            raise Unsupported("the forest's trees have too many leaves to take them in pairs")
        pair = np.arange(len(sizes)).repeat(sizes)
        ranks = np.divmod(
            np.arange(len(pair)) - (sizes.cumsum() - sizes)[pair], counts[seconds][pair]
        )
        return starts[firsts][pair] + ranks[0], starts[seconds][pair] + ranks[1]

    def total(self, of_trees: Floats) -> Floats:
        """Add up parts × trees × the outputs of one tree."""
        outputs = self.outputs[self.trees[self.firsts], None] + np.arange(self.values.shape[1])
        return of_trees.reshape(len(of_trees), -1) @ (
            outputs.reshape(-1, 1) == np.arange(len(self))
        )

    def _extremes(self, inputs: Box) -> Floats:
        least, most = np.stack([ranking.extremes(inputs) for ranking in self.rankings], -1)
        is_empty = (least > most).any((1, 2))  # some tree has no leaf there
        least[is_empty] = most[is_empty] = 0
        totals = np.array([self.total(x) for x in (least, most, abs(least), abs(most))])
        totals[0, is_empty], totals[1, is_empty] = 1 + 2 * self.error, -1 - 2 * self.error
        return totals

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        each = max(1, _AT_ONCE // (self.rankings[0].words * len(self.rankings)))
        some = (parts.box[at : at + each] for at in range(0, len(parts), each))
        least, most, below, above = np.hstack([*map(self._extremes, some)])
        # If no tree changes, then the two runs add the same numbers, and round alike.
        error = self.error * (below + above > 0 if self.is_change else 1)
        is_copied = len(self.firsts) == 1 and not self.bias.any() and not self.is_change
        own = (OWN_ERROR + len(self.firsts) * 2.0**-52) * (not is_copied)
        lower = least + self.bias - error - own * (below + abs(self.bias))
        return Image(Box(lower, most + self.bias + error + own * (above + abs(self.bias))), error)

    def at(self, leaves: Ints | Bools) -> "Leaves":
        axes = {i: axis._replace(sets=axis.sets[:, leaves]) for i, axis in self.axes.items()}
        return replace(self, axes=axes, trees=self.trees[leaves], values=self.values[leaves])

    def change(self, before: dict[int, Axis], after: dict[int, Axis]) -> "Leaves | None":
        """Return the change between two runs that read these axes. It is None if no tree changes.
        A variable that both runs read must have the same cells in both."""
        is_read = np.zeros(len(self.trees), bool)  # whether a leaf's tree can tell the runs apart
        for runs in (before, after), (after, before):
            for i, axis in runs[0].items():
                if axis is not runs[1].get(i):
                    is_read |= (axis.sets != axis.sets[:, self.firsts[self.trees]]).any(0)
        trees = np.unique(self.trees[is_read])
        old, new = self.pairs(trees, trees)
        for i in before.keys() & after.keys():
            meets = np.zeros(len(old), bool)
            for first, second in zip(before[i].sets, after[i].sets, strict=True):
                meets |= (first[old] & second[new]) != 0
            old, new = old[meets], new[meets]
        axes = {i: axis._replace(sets=axis.sets[:, old]) for i, axis in before.items()}
        for i, axis in after.items():
            axes[i] = axis._replace(
                sets=axis.sets[:, new] & (axes[i].sets if i in axes else ~np.uint64(0))
            )
        values, zeros = self.values[new] - self.values[old], 0 * self.bias
        changed = replace(self, axes=axes, trees=self.trees[old], values=values, bias=zeros)
        return replace(changed, error=2 * self.error, is_change=True) if len(old) else None


class Ranking:
    """Finds the leaves that a box reaches, with a bit for each, as QuickScorer does (Lucchese et
    al., 2015). Each tree has whole words, in which its leaves are in the order of their values."""

    def __init__(self, leaves: Leaves, values: Floats) -> None:
        counts = np.diff(leaves.firsts, append=len(values))
        lengths = -(-counts // 64)
        self.axes, self.firsts, self.words = leaves.axes, lengths.cumsum() - lengths, lengths.sum()
        self.places = np.empty(len(values), int)  # each leaf's bit
        ranks = np.arange(len(values)) + (64 * self.firsts - leaves.firsts).repeat(counts)
        self.places[np.lexsort((values, leaves.trees))] = ranks
        # A word's values stand between those that it gives if none of its bits is set.
        self.values = np.tile([-np.inf] + [np.inf] * 65, self.words)
        self.values[self.places // 64 * 66 + self.places % 64 + 1] = values
        self.all = self._mask(np.ones(len(values), bool))
        self._window = lru_cache(max(2, _MASK_BYTES // self.all.nbytes))(self._leaves_in)

    def _mask(self, is_in: Bools) -> Sets:
        bits = np.zeros(64 * self.words, bool)
        bits[self.places] = is_in
        return np.packbits(bits, bitorder="little").view("<u8")

    def _leaves_in(self, variable: int, first: int, count: int) -> Sets:
        """Return the leaves that allow any of `count` cells from the `first` on."""
        sets, wanted = self.axes[variable].sets, (2**count - 1) << first
        words = range(first // 64, (first + count - 1) // 64 + 1)
        held = (sets[k] & np.uint64(wanted >> 64 * k & 2**64 - 1) for k in words)
        return self._mask(reduce(np.bitwise_or, held) != 0)

    def reached(self, inputs: Box) -> Sets:
        """Return boxes × words. A range of cells is two windows whose length is a power of 2, so
        that few masks are ever needed."""
        masks = np.tile(self.all, (len(inputs.lower), 1))
        for i, axis in self.axes.items():
            first, last = axis.cells(inputs[:, i])
            count = 2 ** (np.frexp(last - first + 1)[1].astype(int) - 1)
            keys = np.array([first, last + 1 - count]) * 2**31 + count
            distinct, which = np.unique(keys, return_inverse=True)
            table = np.array([self._window(i, *divmod(key, 2**31)) for key in distinct.tolist()])
            masks &= table[which[0]] | table[which[1]]
        return masks

    def extremes(self, inputs: Box) -> Floats:
        """Return each tree's least and greatest leaf that each box reaches: 2 × boxes × trees."""
        masks, one, starts = self.reached(inputs), np.uint64(1), 66 * np.arange(self.words)
        lowest = np.bitwise_count(~masks & masks - one) + starts + 1
        # With no two bits side by side, rounding to a float cannot reach the next power of 2.
        highest = np.frexp((masks & ~(masks >> one)).astype(float))[1] + starts
        least, most = self.values[lowest], self.values[highest]
        if len(self.firsts) == self.words:
            return np.array([least, most])
        return np.array(
            [np.minimum.reduceat(least, self.firsts, 1), np.maximum.reduceat(most, self.firsts, 1)]
        )


def _feature(net: Net, value: int, dtype: type) -> Feature | None:
    """Return a feature as a function of one variable, if it is made by steps that every run rounds
    alike, and that never fall: copies, lookups, constants and sums of two numbers."""
    node, entry = net.nodes[i := net.node_of(value)], value - net.starts[i]
    if value == net.zero:
        return None, np.zeros_like
    if isinstance(node, Encoded):
        return node.variable, lambda x: node.function(x)[:, entry].astype(dtype)
    if isinstance(node, Affine):
        weights = node.transposed(node.weight, 1.0 * (np.arange(len(node)) == entry))
        read = np.flatnonzero((weights != 0) & (node.operands[0] != net.zero))
        terms = [
            *filter(None, (_feature(net, x, dtype) for x in node.operands[0][read][:2].tolist()))
        ]
        if len(terms) < len(read):
            return None
        variables, bias = {i for i, _ in terms if i is not None}, dtype(node.bias[entry])

        def total(x: Floats) -> Floats:
            return sum((f(x) for _, f in terms), np.full(len(x), bias))

        if np.all(weights[read] == 1) and len(terms) + (bias != 0) <= 2 and len(variables) <= 1:
            return min(variables, default=None), total
    return None


def features_of(net: Net, forest: Forest) -> dict[int, Feature]:
    """Return each feature that a forest reads, as a function of a variable or of its own value."""
    read, ids = np.unique(forest.splits[0][forest.splits[0] >= 0]), forest.operands[0].tolist()
    return {f: _feature(net, ids[f], forest.dtype) or (ids[f], np.asarray) for f in read.tolist()}


def _first_past(variable: Variable, feature: Callable[[Floats], Floats], cuts: Floats) -> Floats:
    """Find in each span the first value whose feature is above each cut, by halving the floats."""

    def flipped(bits: Ints) -> Ints:  # between a float's bits and its rank among the floats
        return np.where(bits < 0, np.iinfo(np.int64).min - bits, bits)

    starts, stops = (x[variable.starts < variable.stops] for x in (variable.starts, variable.stops))
    span, cut = np.nonzero((feature(starts)[:, None] <= cuts) & (cuts < feature(stops)[:, None]))
    low, high = flipped(starts[span].view(np.int64)), flipped(stops[span].view(np.int64))
    while np.any(low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_past = feature(flipped(middle).view(float)) > cuts[cut]
        low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
    return variable.up(flipped(high).view(float))


def leaves_of(net: Net, forest: Forest) -> Leaves:
    """List a forest's leaves, with the cells of each."""
    features, sizes, outputs, counts, cuts, missing_left, largest = forest.splits
    cuts, of_cuts = cuts.astype(float), features.repeat(counts)
    functions = features_of(net, forest)
    trees, roots = np.arange(len(sizes)).repeat(sizes), np.cumsum(sizes) - sizes
    ranks: Ints = np.cumsum(features >= 0) - (features >= 0)  # of each split
    lefts, levels = roots[trees] + 2 * (ranks - ranks[roots[trees]]) + 1, [roots]
    while len(parents := levels[-1][features[levels[-1]] >= 0]):
        if np.any(lefts[parents] <= parents) or np.any(trees[lefts[parents] + 1] != trees[parents]):
            raise Unsupported("a forest's nodes do not form trees")
        levels[-1:] = parents, np.append(lefts[parents], lefts[parents] + 1)
    axes, is_leaf = dict[int, Axis](), features < 0
    for i in sorted({variable or 0 for variable, _ in functions.values()}):
        own = {f: function for f, (owner, function) in functions.items() if (owner or 0) == i}
        edges = {f: np.union1d(cuts[of_cuts == f], largest) for f in own}
        if i < len(net.domain):
            variable = net.domain.variables[i]
            found = [variable.starts, *(_first_past(variable, own[f], edges[f]) for f in own)]
        else:
            found = [np.array([-np.inf]), *(np.nextafter(each, np.inf) for each in edges.values())]
        starts = np.unique(np.concatenate(found))
        sets = packed(np.ones((1, len(starts)), bool)).repeat(len(features), 1)
        for f, function in own.items():
            nodes, values = np.flatnonzero(features == f), function(starts).astype(float)
            is_odd = np.logical_xor.accumulate(cuts[of_cuts == f, None] < values, axis=0)
            is_odd = np.vstack([np.zeros(len(values), bool), is_odd])[
                np.cumsum([0, *counts[nodes]])
            ]
            goes_left = np.where(
                values <= largest, is_odd[1:] == is_odd[:-1], missing_left[nodes, None]
            )
            sets[:, lefts[nodes]], sets[:, lefts[nodes] + 1] = packed(goes_left), packed(~goes_left)
        for parents in levels[:-1]:
            sets[:, lefts[parents]] &= sets[:, parents]
            sets[:, lefts[parents] + 1] &= sets[:, parents]
        axes[i] = Axis(starts, np.arange(len(starts)), np.arange(len(starts)), sets[:, is_leaf])
    is_live = np.all([np.ones(is_leaf.sum()), *(axis.sets.any(0) for axis in axes.values())], 0)
    axes = {i: axis._replace(sets=axis.sets[:, is_live]) for i, axis in axes.items()}
    given = trees[is_leaf][is_live], forest.values[is_live], outputs, forest.bias, 0 * forest.bias
    leaves = Leaves((), forest.rounding, axes, *given)
    return replace(leaves, error=_error(forest, leaves))


def _error(forest: Forest, leaves: Leaves) -> Floats:
    """Bound the rounding of a forest's sum, in any order, and in float32 if its source adds so."""
    is_single = forest.sums_in_single and forest.rounding.unit > 0
    rounding = Rounding.of(np.float32) if is_single else forest.rounding
    greatest = np.maximum.reduceat(abs(forest.values), leaves.firsts)[None]
    size, terms = leaves.total(greatest)[0] + abs(forest.bias), leaves.total(greatest * 0 + 1)[0]
    if not size.max() < rounding.most:
        raise Unsupported("the forest may overflow")
    is_normal = np.all((forest.values == 0) | (abs(forest.values) > rounding.tiny))
    is_copied = len(leaves.firsts) == 1 and not forest.bias.any() and is_normal and not is_single
    return (rounding.share(terms + 4) * size + 2 * (terms + 1) * rounding.tiny) * (not is_copied)
