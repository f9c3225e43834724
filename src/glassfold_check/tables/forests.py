"""Bounds a forest by the leaves that a part can reach.

A forest's cuts divide each variable into *cells*, in which no tree changes. A leaf has a set of
cells for each variable, and is reached if every variable is in its set. So a tree's value is at
least that of its least leaf whose sets all meet the part. The change in a tree between two runs is
bounded in the same way, with a leaf for each pair of leaves that the runs can reach together.

A feature that is computed from others, as by another forest, counts as a variable of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, reduce
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from glassfold_check.kernel.domains import Variable
from glassfold_check.kernel.graph import Image, Node
from glassfold_check.kernel.intervals import OWN_ERROR, Bools, Box, Floats, Ints, Rounding
from glassfold_check.kernel.nodes import Affine
from glassfold_check.reading import Unsupported, require
from glassfold_check.tables.terms import Encoded, Forest, Net

if TYPE_CHECKING:
    from glassfold_check.kernel.parts import Parts

Sets: TypeAlias = np.ndarray  # of cells, as bits: words × leaves
Feature: TypeAlias = tuple[int | None, Callable[[Floats], Floats]]  # a function of one variable
_MOST_PAIRS, _AT_ONCE, _MASK_BYTES, _DEEPEST_FEATURE = 2**24, 2**15, 2**26, 8


def packed(is_in: Bools) -> Sets:
    """Turn leaves × cells into sets."""
    padded = np.zeros((len(is_in), -(-is_in.shape[1] // 64) * 64), bool)
    padded[:, : is_in.shape[1]] = is_in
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

    def at(self, leaves: Ints) -> "Axis":
        return self._replace(sets=self.sets.take(leaves, 1))


def _pieces(count: int, most: int) -> list[slice]:
    return [slice(at, at + max(1, most)) for at in range(0, count, max(1, most))]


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

    @cached_property
    def _adding(self) -> Floats:
        outputs = self.outputs[self.trees[self.firsts], None] + np.arange(self.values.shape[1])
        return 1.0 * (outputs.reshape(-1, 1) == np.arange(len(self)))

    def total(self, of_trees: Floats) -> Floats:
        """Add up parts × trees × the outputs of one tree."""
        return of_trees.reshape(len(of_trees), -1) @ self._adding

    @cached_property
    def size(self) -> Floats:
        """Bound the sum of the absolute values of the trees."""
        return self.total(np.maximum.reduceat(abs(self.values), self.firsts)[None])[0]

    def _totals(self, masks: list[Sets]) -> Floats:
        """Add up the least leaves and the greatest, and bound the sizes of each sum's terms. A tree
        that has no leaf left gives an infinite or undefined sum."""
        each = [*map(Ranking.extremes, self.rankings, masks)]
        ends = [np.stack(x, -1) if x[1:] else x[0] for x in zip(*each, strict=True)]
        totals = [*map(self.total, ends)]
        sizes = (self.total(abs(x)) if self.is_change else self.size + 0 * totals[0] for x in ends)
        return np.array([*totals, *sizes])

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        words, totals = self.rankings[0].words * len(self.rankings), list[Floats]()
        for some in _pieces(len(parts), 32 * _AT_ONCE // words):
            masks = [ranking.reached(parts.box[some]) for ranking in self.rankings]
            for rows in _pieces(len(masks[0]), _AT_ONCE // words):
                totals.append(self._totals([each[rows] for each in masks]))
        least, most, below, above = found = np.hstack(totals)
        is_empty = ~np.isfinite(least).all(1)
        found[:, is_empty] = 0
        least[is_empty], most[is_empty] = 1 + 2 * self.error, -1 - 2 * self.error
        # If no tree changes, then the two runs add the same numbers, and round alike.
        error = self.error * (below + above > 0 if self.is_change else 1)
        is_copied = len(self.firsts) == 1 and not self.bias.any() and not self.is_change
        own = (OWN_ERROR + len(self.firsts) * 2.0**-52) * (not is_copied)
        lower = least + self.bias - error - own * (below + abs(self.bias))
        return Image(Box(lower, most + self.bias + error + own * (above + abs(self.bias))), error)

    def on_axes(self, axes: dict[int, Axis]) -> "Leaves":
        """Return the forest as a run reads it. If that changes nothing, its rankings are kept."""
        is_same = all(axes.get(i) is axis for i, axis in self.axes.items())
        return self if is_same else replace(self, axes=axes)

    def at(self, leaves: Ints) -> "Leaves":
        axes = {i: axis.at(leaves) for i, axis in self.axes.items()}
        return replace(self, axes=axes, trees=self.trees[leaves], values=self.values[leaves])

    def change(self, before: dict[int, Axis], after: dict[int, Axis]) -> "Leaves | None":
        """Return the change between two runs that read these axes. It is None if no tree changes.
        A variable that both runs read must have the same cells in both."""
        is_read = np.zeros(len(self.trees), bool)  # whether a leaf's tree can tell the runs apart
        for runs in (before, after), (after, before):
            for i, axis in runs[0].items():
                if axis is not runs[1].get(i):
                    is_read |= (axis.sets != axis.at(self.firsts[self.trees]).sets).any(0)
        trees = np.unique(self.trees[is_read])
        old, new = self.pairs(trees, trees)
        for i in sorted(before.keys() & after.keys(), key=lambda i: len(before[i].sets)):
            meets = np.zeros(len(old), bool)
            for first, second in zip(before[i].sets, after[i].sets, strict=True):
                meets |= (first.take(old) & second.take(new)) != 0
            kept = np.flatnonzero(meets)
            old, new = old.take(kept), new.take(kept)
        axes = {i: axis.at(old) for i, axis in before.items()}
        for i, axis in after.items():
            sets = axis.at(new).sets
            axes[i] = axis._replace(sets=sets & axes[i].sets if i in axes else sets)
        values, zeros = self.values[new] - self.values[old], 0 * self.bias
        changed = replace(self, axes=axes, trees=self.trees[old], values=values, bias=zeros)
        return replace(changed, error=2 * self.error, is_change=True) if len(old) else None


class Ranking:
    """Finds the leaves that a box reaches, with a bit for each, as QuickScorer does (Lucchese et
    al., 2015). Each tree has whole words, in which its leaves are in the order of their values."""

    def __init__(self, leaves: Leaves, values: Floats) -> None:
        counts = np.diff(leaves.firsts, append=len(values))
        self.bits = bits = 16 if counts.max() <= 16 else 32 if counts.max() <= 32 else 64
        lengths = -(-counts // bits)
        self.axes, self.firsts, self.words = leaves.axes, lengths.cumsum() - lengths, lengths.sum()
        self.places = np.empty(len(values), int)  # each leaf's bit
        ranks = np.arange(len(values)) + (bits * self.firsts - leaves.firsts).repeat(counts)
        self.places[np.lexsort((values, leaves.trees))] = ranks
        # A word's values stand between those that it gives if none of its bits is set.
        self.values = np.tile([-np.inf] + [np.inf] * (bits + 1), self.words)
        self.values[self.places // bits * (bits + 2) + self.places % bits + 1] = values
        self._leaves = np.full(bits * self.words, -1)  # at each bit
        self._leaves[self.places] = np.arange(len(values))
        self.all = self._mask(self._leaves >= 0)
        self._word = cache(lambda variable, k: self.axes[variable].sets[k].take(self._leaves))
        self._window = lru_cache(max(2, _MASK_BYTES // self.all.nbytes))(self._leaves_in)

    def _mask(self, is_in: Bools) -> Sets:
        return np.packbits(is_in, bitorder="little").view(f"<u{self.bits // 8}")

    def _leaves_in(self, variable: int, first: int, count: int) -> Sets:
        """Return the leaves that allow any of `count` cells from the `first` on."""
        wanted, words = (2**count - 1) << first, range(first // 64, (first + count - 1) // 64 + 1)
        held = (self._word(variable, k) & np.uint64(wanted >> 64 * k & 2**64 - 1) for k in words)
        return self._mask(reduce(np.bitwise_or, held) != 0)

    def _leaves_from(self, variable: int, first: int, last: int) -> Sets:
        """A range of cells is two windows whose length is a power of 2, so that few masks are ever
        needed."""
        count = 2 ** ((last - first + 1).bit_length() - 1)
        return self._window(variable, first, count) | self._window(
            variable, last + 1 - count, count
        )

    def reached(self, inputs: Box) -> Sets:
        """Return boxes × words."""
        masks = np.tile(self.all, (len(inputs.lower), 1))
        for i, axis in self.axes.items():
            first, last = axis.cells(inputs[:, i])
            keys = first * 2**31 + last
            if np.all(keys == keys[0]):
                if first[0] > 0 or last[0] < axis.lasts[-1]:
                    masks &= self._leaves_from(i, int(first[0]), int(last[0]))
                continue
            distinct, which = np.unique(keys, return_inverse=True)
            table = [self._leaves_from(i, *divmod(key, 2**31)) for key in distinct.tolist()]
            masks &= np.array(table).take(which, 0)
        return masks

    def extremes(self, masks: Sets) -> tuple[Floats, Floats]:
        """Return each tree's least and greatest leaf in each mask, as masks × trees."""
        starts, filled = (self.bits + 2) * np.arange(self.words), masks.copy()
        for doubling in range(self.bits.bit_length() - 1):
            filled |= filled >> 2**doubling
        least = self.values.take(np.bitwise_count(~masks & masks - 1) + (starts + 1))
        most = self.values.take(np.bitwise_count(filled) + starts)
        if len(self.firsts) == self.words:
            return least, most
        return np.minimum.reduceat(least, self.firsts, 1), np.maximum.reduceat(most, self.firsts, 1)


def _feature(net: Net, value: int, dtype: type, depth: int = 0) -> Feature | None:
    """Return a feature as a function of one variable, if it is made by steps that every run rounds
    alike, and that never fall: copies, lookups, constants and sums of two numbers."""
    node, entry = net.nodes[i := net.node_of(value)], value - net.starts[i]
    if value == net.zero:
        return None, np.zeros_like
    if isinstance(node, Encoded):
        return node.variable, lambda x: node.function(x)[:, entry].astype(dtype)
    if isinstance(node, Affine) and depth < _DEEPEST_FEATURE:
        weights = node.transposed(node.weight, 1.0 * (np.arange(len(node)) == entry))
        read = np.flatnonzero((weights != 0) & (node.operands[0] != net.zero))
        operands = node.operands[0][read][:2].tolist()
        terms = [*filter(None, (_feature(net, x, dtype, depth + 1) for x in operands))]
        if len(terms) < len(read):
            return None
        variables, bias = {i for i, _ in terms if i is not None}, dtype(node.bias[entry])

        def total(x: Floats) -> Floats:
            return sum((f(x) for _, f in terms), np.full(len(x), bias))

        if np.all(weights[read] == 1) and len(terms) + (bias != 0) <= 2 and len(variables) <= 1:
            return min(variables, default=None), total
    return None


def features_of(net: Net, i: int) -> dict[int, Feature]:
    """Return each feature that a forest reads, as a function of a variable or of its own value."""
    forest = net.nodes[i]
    assert isinstance(forest, Forest)
    read, ids = np.unique(forest.splits[0][forest.splits[0] >= 0]), forest.operands[0].tolist()
    return {f: _feature(net, ids[f], forest.dtype) or (ids[f], np.asarray) for f in read.tolist()}


def _first_past(variable: Variable, feature: Callable[[Floats], Floats], cuts: Floats) -> Floats:
    """Find in each span the first value whose feature is above each cut, by halving the floats.
    Before that, try where it would be if the feature only rounded the value."""

    def flipped(bits: Ints) -> Ints:  # between a float's bits and its rank among the floats
        return np.where(bits < 0, -(2**63) - bits, bits)

    starts, stops = (x[variable.starts < variable.stops] for x in (variable.starts, variable.stops))
    if not len(starts):
        return starts
    firsts = feature(starts)
    span, cut = np.nonzero((firsts[:, None] <= cuts) & (cuts < feature(stops)[:, None]))
    low, high = flipped(starts[span].view(np.int64)), flipped(stops[span].view(np.int64))
    near = (cuts := cuts[cut]).astype(firsts.dtype)
    other = np.nextafter(near, np.where(near > cuts, -np.inf, np.inf).astype(near.dtype))
    guess = flipped((near.astype(float) / 2 + other / 2).view(np.int64))
    guesses = [guess - 1, guess + 1, guess]
    while np.any(low + 1 < high):
        middle = guesses.pop() if guesses else (low >> 1) + (high >> 1) + (low & high & 1)
        middle = np.minimum(np.maximum(middle, low), high)
        is_past = feature(flipped(middle).view(float)) > cuts
        low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
    return variable.up(flipped(high).view(float))


def _levels(features: Ints, sizes: Ints) -> tuple[Ints, list[Ints]]:
    """Return each split's left child, which the right one follows, and the nodes at each depth."""
    trees, roots = np.arange(len(sizes)).repeat(sizes), np.cumsum(sizes) - sizes
    ranks: Ints = np.cumsum(features >= 0) - (features >= 0)  # of each split
    lefts, levels = roots[trees] + 2 * (ranks - ranks[roots[trees]]) + 1, [roots]
    while len(parents := levels[-1][features[levels[-1]] >= 0]):
        if np.any(lefts[parents] <= parents) or np.any(trees[lefts[parents] + 1] != trees[parents]):
            break
        levels.append((lefts[parents, None] + [0, 1]).ravel())
    if len(parents) or sizes.min() < 1 or sum(map(len, levels)) != len(features):
        raise Unsupported("a forest's nodes do not form trees")
    return lefts, levels


def _sides(forest: Forest, nodes: Ints, cuts: Floats, values: Floats) -> tuple[Sets, Sets]:
    """Return the cells that some splits send left and right, given their feature in each cell. A
    split sends a value right if that is above an odd number of its cuts."""
    _, _, _, counts, _, missing_left, largest = forest.splits
    edges, ranks = np.unique(cuts, return_inverse=True)
    sets = packed(np.vstack([edges[:, None] < values, values <= largest, ~(values <= largest)]))
    present, missing = sets[:, -2:-1], sets[:, -1:]
    odd = np.bitwise_xor.accumulate(sets.take(np.append(0, ranks), 1), axis=1)
    odd = odd.take(np.append(0, np.cumsum(counts[nodes])), 1)
    left = present & ~(odd[:, 1:] ^ odd[:, :-1]) | missing * (missing_left[nodes] != 0)
    return left, left ^ (present | missing)


def leaves_of(net: Net, node: int) -> Leaves:
    """List a forest's leaves, with the cells of each."""
    forest, functions = net.nodes[node], net.once(features_of, node)
    assert isinstance(forest, Forest)
    features, sizes, outputs, counts, cuts, _, largest = forest.splits
    (lefts, levels), of_cuts = _levels(features, sizes), features.repeat(counts)
    places = np.empty(len(features), int)  # of each node, when they are put in order of depth
    places[np.concatenate(levels)] = np.arange(len(features))
    spans = np.cumsum([*map(len, levels)])
    parents = [places[level[features[level] >= 0]].repeat(2) for level in levels]
    axes, leaves = dict[int, Axis](), np.flatnonzero(features < 0)
    require(len(leaves) == len(forest.values), "a forest has the wrong number of values")
    for i in sorted({variable or 0 for variable, _ in functions.values()}):
        own = {f: function for f, (owner, function) in functions.items() if (owner or 0) == i}
        its_cuts = {f: cuts[of_cuts == f].astype(float) for f in own}
        edges = {f: np.union1d(its_cuts[f], largest) for f in own}
        if i < len(net.domain):
            variable = net.domain.variables[i]
            found = [variable.starts, *(_first_past(variable, own[f], edges[f]) for f in own)]
        else:
            found = [np.array([-np.inf]), *(np.nextafter(each, np.inf) for each in edges.values())]
        starts = np.unique(np.concatenate(found))
        size = len(starts) * (len(features) / 8 + max(map(len, edges.values())))
        require(size <= 2**29, "a forest has too many cells")
        sets = packed(np.ones((1, len(starts)), bool)).repeat(len(features), 1)
        for f, function in own.items():
            nodes, values = np.flatnonzero(features == f), function(starts).astype(float)
            at = places[lefts[nodes]]
            sets[:, at], sets[:, at + 1] = _sides(forest, nodes, its_cuts[f], values)
        for start, stop, above in zip(spans, spans[1:], parents, strict=False):
            sets[:, start:stop] &= sets.take(above, 1)
        cells = np.arange(len(starts))
        axes[i] = Axis(starts, cells, cells, sets.take(places[leaves], 1))
    trees, zeros = np.arange(len(sizes)).repeat(sizes)[leaves], 0 * forest.bias
    listed = Leaves((), forest.rounding, axes, trees, forest.values, outputs, forest.bias, zeros)
    is_live = np.all([np.ones(len(leaves)), *(axis.sets.any(0) for axis in axes.values())], 0)
    listed = replace(listed, error=_error(forest, listed))
    return listed if is_live.all() else listed.at(np.flatnonzero(is_live))


def _error(forest: Forest, leaves: Leaves) -> Floats:
    """Bound the rounding of a forest's sum, in any order, and in float32 if its source adds so."""
    is_single = forest.sums_in_single and forest.rounding.unit > 0
    rounding = Rounding.of(np.float32) if is_single else forest.rounding
    size = leaves.size + abs(forest.bias)
    terms = leaves.total(np.ones((1, len(leaves.firsts), leaves.values.shape[1])))[0]
    if not size.max() < rounding.most:
        raise Unsupported("the forest may overflow")
    is_normal = np.all((forest.values == 0) | (abs(forest.values) > rounding.tiny))
    is_copied = len(leaves.firsts) == 1 and not forest.bias.any() and is_normal and not is_single
    return (rounding.share(terms + 4) * size + 2 * (terms + 1) * rounding.tiny) * (not is_copied)
