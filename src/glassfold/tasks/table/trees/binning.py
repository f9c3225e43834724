"""Puts features in bins for scikit-learn, and writes the trees that it grows on them as splits of
the features themselves. So every cut is the edge of a bin, which reveals no training row."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, final

import numpy as np

from glassfold.data.anonymity import microaggregate
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats.forests import scikit_learn
from glassfold.formats.forests.cuts import Categories
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.table.forest_inputs import LARGEST
from glassfold.tasks.table.networks.embeddings import choose_knots

_BLANK_BIN, _MOST_EDGES = 255, 250  # scikit-learn takes 255 bins
_MOST_SORTED = 100_000  # rows
_NEARLY_HALF = 0.4987654  # so that a cut between round numbers is not round, as a cell may be
_SMALLEST = 1e-30  # compiled code takes numbers much smaller than this for 0
_FEWEST_ROWS = 5  # of a category with a bin of its own
_PRIOR_ROWS = 10  # how far a category's mean is pulled towards that of all rows


def choose_edges(column: Floats) -> Floats:
    """Return float32 numbers that cut a column into bins. None is a value of the column, and each
    lies between two numbers that three rows hold or that are means of three."""
    present = column[column <= LARGEST]
    # At random, since every nth row of an hourly table has only some of the hours.
    chosen = np.random.default_rng(0).random(len(present)) * len(present) < _MOST_SORTED
    blurred = microaggregate(present[chosen])
    if len(values := np.unique(blurred[~np.isnan(blurred)])) < 2:
        return np.zeros(0)
    at = values.searchsorted(choose_knots(blurred, _MOST_EDGES)[:_MOST_EDGES])
    at = at[at < len(values) - 1]
    edges = values[at] + _NEARLY_HALF * (values[at + 1] - values[at])
    edges = np.copysign(np.maximum(np.abs(edges), 2 * _SMALLEST), edges).astype(np.float32)
    return np.setdiff1d(edges, present.astype(np.float32)).astype(float)


@final
@dataclass(frozen=True)
class Binned:
    """Rows of features, as the numbers of their bins."""

    bins: np.ndarray  # rows × features
    edges: dict[int, Floats]  # of each feature that is a number
    # For each other feature, the categories in order of their bins. All the rest share the one bin
    # that is marked by −1.
    orders: dict[int, Ints]

    @staticmethod
    def of(xs: Floats, categorical: Container[int]) -> "Binned":
        bins, edges, orders = np.empty(xs.shape, np.uint8), {}, {}
        for feature, column in enumerate(map(np.ascontiguousarray, xs.T)):
            if feature in categorical:
                counts = np.bincount(codes := column.astype(int))
                common = np.argsort(-counts, kind="stable")[:_MOST_EDGES]
                common = common[counts[common] >= _FEWEST_ROWS]
                places = np.full(len(counts), len(common))
                places[common] = np.arange(len(common))
                bins[:, feature], orders[feature] = places[codes], np.append(common, -1)
            else:
                edges[feature] = choose_edges(column)
                places = edges[feature].searchsorted(column)
                bins[:, feature] = np.where(column <= LARGEST, places, _BLANK_BIN)
        return Binned(bins, edges, orders)

    def ordered(self, ys: Floats, weights: Floats, rows: Ints) -> "Binned":
        """Put each feature's categories in order of their mean target in these rows. The best
        split of them into two sets is then a cut (Fisher, 1958)."""
        bins, orders, weights = self.bins.copy(), {}, weights[rows]
        excess = weights * (ys[rows] - np.average(ys[rows], weights=weights))
        for feature, order in self.orders.items():
            sums, counts = (
                np.bincount(bins[rows, feature], each, len(order)) for each in (excess, weights)
            )
            ranked = np.argsort(sums / (counts + _PRIOR_ROWS), kind="stable")
            bins[:, feature], orders[feature] = np.argsort(ranked)[bins[:, feature]], order[ranked]
        return replace(self, bins=bins, orders=orders)

    def at(self, rows: Ints, blank: float = np.nan) -> Floats:
        """Return the matrix that scikit-learn reads, with `blank` for a missing number."""
        return np.where((bins := self.bins[rows]) == _BLANK_BIN, np.float32(blank), bins)

    def trees_of(self, fitted: Any, blank: float = np.nan) -> tuple[list[DecisionTree], float]:
        """Return the trees and the bias of an estimator that was fitted to `at(rows, blank)`."""
        trees, bias = scikit_learn.trees_of(fitted)

        def restore(tree: DecisionTree) -> DecisionTree:
            features = tree.features.clip(0)
            last = np.floor(tree.thresholds.clip(-1, _BLANK_BIN)).astype(int)  # that goes left
            by_set = np.flatnonzero(self._is_categorical[features] & (tree.left >= 0)).tolist()
            return tree._replace(
                thresholds=self._cuts[features, last + 1],
                missing_left=(tree.missing_left > 0) | (blank < 0),
                sets={node: self._set_cuts(features[node], last[node]) for node in by_set},
            )

        return [*map(restore, trees)], bias

    @cached_property
    def _is_categorical(self) -> Bools:
        return np.isin(np.arange(self.bins.shape[1]), [*self.orders])

    @cached_property
    def _cuts(self) -> Floats:
        """For each number, the cut below each bin."""
        cuts = np.full((self.bins.shape[1], _BLANK_BIN + 2), np.inf)
        for feature, edges in self.edges.items():
            cuts[feature, : len(edges) + 1] = np.append(-np.inf, edges)
        return cuts

    @cached_property
    def _set_cuts(self) -> Callable[[int, int], Floats]:
        """For a feature and a bin, the cuts that send left the categories up to that bin."""
        orders = self.orders

        @cache
        def set_cuts(feature: int, last: int) -> Floats:
            goes_left, is_named = np.arange(len(orders[feature])) <= last, orders[feature] >= 0
            named = Categories.of(orders[feature][is_named])
            return named.cuts(goes_left[is_named], goes_left[~is_named].item())

        return set_cuts
