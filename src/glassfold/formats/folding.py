"""Folds what is done to single columns into trees that read those columns as they are.

Proofs about a forest are exact only if nothing comes between it and the table. So each of its cuts
is pulled back through the preprocessing, to the very float64 at which a column changes side.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.weighted import vector_size
from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.core.wiring import graph
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import DecisionTree, Trees
from glassfold.formats.probing import BlackBox, find_cuts, with_turning_points
from glassfold.formats.shares import ColumnEffect
from glassfold.ndarrays import Floats, Ints

_MOST_CROSSINGS = 16  # of one cut, on average


class Staircase(NamedTuple):
    """A vector that depends on one feature, and changes only just past each of `cuts`."""

    feature: int
    cuts: Floats
    rows: Floats  # one more than there are cuts, and then one for a blank

    @staticmethod
    def of_numbers(feature: int, effect: ColumnEffect, missing: Floats) -> "Staircase":
        """Return a numeric column's effect without its slope. `missing` stands in for no blank."""
        blank = missing if effect.blank is None else effect.blank
        if effect.cuts is None:
            return Staircase(feature, np.zeros(0), np.vstack([np.zeros_like(blank), blank]))
        return Staircase(feature, effect.cuts, np.vstack([effect.rows, blank]))  # type: ignore[list-item]

    @staticmethod
    def of_codes(feature: int, rows: Floats) -> "Staircase":
        """Return the staircase that has these rows at 0, 1, 2 and so on."""
        return Staircase(feature, np.arange(len(rows) - 1) + 0.5, np.vstack([rows, rows[-1]]))


class ModelInputs(Protocol):
    """The form in which an imported model is given its columns."""

    @property
    def dom(self) -> Type: ...

    @property
    def largest(self) -> float:
        """The number above which a feature is a blank."""

    def features(self) -> Network:
        """Return the layer that gives trees a feature for each column."""

    def staircase(self, column: int, effect: ColumnEffect, missing: Floats) -> Staircase:
        """Return a column's effect, but for its slope, as a function of its feature. A cell that
        the source refuses gets the vector `missing`, if nothing else suits it."""

    def sum_of(self, effects: Sequence[ColumnEffect], constant: Floats) -> Network:
        """Return the layer that adds up `constant` and effects that have no cuts."""


def measure_crossings(read: BlackBox, probes: Floats, edges: Sequence[Floats]) -> ColumnEffect:
    """Find the values of a numeric column at which features made from it cross a forest's cuts.

    Args:
        read: From values of the column to rows of the features, with NaN where one is missing.
        probes: Values in order, all of which `read` takes, such as `probing.GRID`.
        edges: For each of the features, its cuts in order.

    Returns:
        An effect with those values as its `cuts`, and the features between them as its `rows`.
    """

    def bins(xs: Floats) -> Floats:
        pairs = zip(edges, read(xs).T, strict=True)
        return np.array([np.where(np.isnan(ys), -1, e.searchsorted(ys)) for e, ys in pairs]).T

    probes = with_turning_points(read, probes)
    guesses = [probes]
    for its_edges, ys in zip(edges, read(probes).T, strict=True):
        if np.array_equal(ys, probes):
            guesses += [its_edges, np.nextafter(its_edges, np.inf)]
        elif np.isfinite(ys).all() and np.all(np.diff(ys) >= 0):  # close, if it is a line
            guesses += [np.interp(its_edges, ys, probes) * (1 + 2.0**-46 * s) for s in (-1, 1)]
    most = _MOST_CROSSINGS * (sum(map(len, edges)) + 64)
    if (cuts := find_cuts(bins, np.concatenate(guesses).clip(*probes[[0, -1]]), most)) is None:
        raise GlassfoldError(
            "it crosses the trees' thresholds too often, as a sine or a remainder does. If it has "
            "only a few values, name it with --categorical"
        )
    return ColumnEffect(
        None, np.zeros(len(edges)), rows=read(np.append(cuts, probes[-1])), cuts=cuts
    )


def _flips(trees: Trees, splits: Ints, bins: Ints, missing: int) -> tuple[Ints, Ints]:
    """Return each pair of a split and a place in `bins` after which that split changes side."""
    is_set = trees.cut_counts[splits] != 1
    at, places = np.nonzero(np.diff(trees.goes_right(splits[is_set, None], bins[None])))
    flips = [(splits[is_set][at], places)]
    for missing_left in (False, True):
        group = splits[~is_set & (trees.missing_left[splits] == missing_left)]
        group = group[np.argsort(trees.cut_ranks[group])]
        passed = trees.cut_ranks[group].searchsorted(bins * ~(missing_left & (bins == missing)))
        counts, firsts = np.abs(np.diff(passed)), np.minimum(passed[:-1], passed[1:])
        places = np.repeat(np.arange(len(counts)), counts)
        offsets = firsts - np.cumsum(counts) + counts
        flips.append((group[offsets[places] + np.arange(len(places))], places))
    nodes, places = map(np.concatenate, zip(*flips, strict=True))
    return nodes, places


def pull_back(
    forest: Forest, sources: Mapping[int, Staircase | int], inputs: int, largest: float
) -> Forest:
    """Return a forest that gives the same outputs from the features that `forest`'s were made of.

    Args:
        forest: The trees.
        sources: For each feature that they read, its value as a function of a new feature, or the
            number of the new feature that equals it.
        inputs: The number of new features.
        largest: The number above which a new feature is missing.
    """
    trees = forest.trees
    features, missing_left = trees.features.copy(), trees.missing_left.copy()
    is_swapped, owners = (
        np.zeros(len(features), bool),
        np.repeat(range(len(features)), trees.cut_counts),
    )
    nodes, cuts = [owners[:0]], [trees.cuts[:0]]
    for feature, edges in trees.edges.items():
        source, splits = sources[feature], np.flatnonzero(trees.features == feature)
        if not isinstance(source, Staircase):
            features[splits], is_kept = source, trees.features[owners] == feature
            nodes, cuts = [*nodes, owners[is_kept]], [*cuts, trees.cuts[is_kept]]
            continue
        bins = trees.bins(feature, source.rows)
        features[splits], is_swapped[splits] = source.feature, trees.goes_right(splits, bins[0])
        missing_left[splits] = trees.goes_right(splits, bins[-1]) == is_swapped[splits]
        flipping, places = _flips(trees, splits, bins[:-1], len(edges) + 1)
        nodes, cuts = [*nodes, flipping], [*cuts, source.cuts[places]]
    of_cuts, all_cuts = np.concatenate(nodes), np.concatenate(cuts)
    all_cuts = all_cuts[np.lexsort([all_cuts, of_cuts])]
    counts = np.bincount(of_cuts, minlength=len(features))
    firsts = np.cumsum(counts) - counts
    thresholds = np.where(counts > 0, np.append(all_cuts, 0)[firsts], largest)
    left = np.where(trees.is_leaf, -1, trees.left - trees.roots[trees.tree_of_nodes])
    arrays = left + is_swapped, left + 1 - is_swapped, features, thresholds, missing_left
    rebuilt = []
    for root, size, output in zip(trees.roots, trees.sizes, trees.outputs, strict=True):
        span = slice(root, root + size)
        sets = {
            node: all_cuts[firsts[root + node] :][: counts[root + node]]
            for node in np.flatnonzero(counts[span] > 1).tolist()
        }
        parts = (array[span] for array in (*arrays, trees.leaf_numbers))
        rebuilt.append(DecisionTree(*parts, output, sets))  # type: ignore[call-arg,arg-type]
    pulled, leaves = Trees.of(rebuilt, largest)
    values, bias = np.asarray(forest.values)[leaves[:, 0].astype(int)], np.asarray(forest.bias)
    return Forest.of(inputs, pulled, values, bias, DOUBLE, forest.sums_in_single)


def _tree_of(stairs: Staircase, largest: float) -> DecisionTree:
    """Return a balanced tree that gives a staircase's rows. Its root sets blanks apart."""
    is_real = np.diff(stairs.rows[:-1], axis=0).any(1)
    cuts, rows = stairs.cuts[is_real], stairs.rows[np.append(is_real, [True, True])]
    spans, nodes = [(0, len(cuts)), (len(cuts) + 1,) * 2], [(1, largest, 0)]
    for low, high in spans:  # of rows; the list grows as its spans are halved
        middle = (low + high) // 2
        nodes.append((len(spans) + 1, cuts[middle], 0) if low < high else (-1, 0.0, low))
        spans += [(low, middle), (middle + 1, high)] * (low < high)
    left, thresholds, places = map(np.array, zip(*nodes, strict=True))
    features = np.full(len(left), stairs.feature)
    return DecisionTree(left, left + 1, features, thresholds, features < 0, rows[places])


def forest_of_staircases(
    staircases: Sequence[Staircase], constant: Floats, inputs: int, largest: float = np.inf
) -> Forest:
    """Return the forest that adds up `constant` and some staircases, with a tree for each."""
    trees, values = Trees.of([_tree_of(each, largest) for each in staircases], largest)
    return Forest.of(inputs, trees, values, constant)


def sum_of_effects(
    inputs: ModelInputs, effects: Sequence[ColumnEffect], constant: Floats
) -> Network:
    """Return the network that adds up `constant` and each column's effect.

    If some effect has cuts, all but the slopes are a forest. So a scorecard is only that.
    """
    if all(effect.cuts is None for effect in effects):
        return inputs.sum_of(effects, constant)
    zero, features = 0 * constant, inputs.features()
    staircases = [inputs.staircase(i, effect, zero) for i, effect in enumerate(effects)]
    count = vector_size(features.cod)
    trees = features >> forest_of_staircases(staircases, constant, count, inputs.largest)
    if not any(effect.slope is not None and effect.slope.any() for effect in effects):
        return trees
    slopes = [e.mapped(np.zeros_like)._replace(slope=e.slope, cuts=None) for e in effects]
    lines = inputs.sum_of(slopes, zero)
    return graph(lambda row: trees(row) + lines(row)).init(inputs.dom, dtype=DOUBLE)
