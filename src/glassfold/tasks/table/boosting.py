"""scikit-learn's histogram gradient boosting, kept as plain arrays so that it needs no pickle."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.core.values import Fixed
from glassfold.data.schema.targets import Classes, Target
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.layout import Entries

_MOST_CATEGORIES = 255  # that scikit-learn takes. The rarest share the last
_MOST_TREES = 5000  # it grows one for each class in each round
_AT_ONCE = 2**18  # pairs of a row and a tree
_LEAF = _NO_SET = -1


def rank_categories(entries: Entries, sizes: list[int]) -> Floats:
    """Rank the categories of each categorical input by frequency, as inputs × categories.

    A category that no row has gets NaN.
    """
    codes = np.full((len(sizes), max(sizes, default=0)), np.nan, np.float32)
    for ranks, tokens in zip(codes, entries.tokens.T, strict=True):
        counts = np.bincount(tokens)
        ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        ranks[ranked] = np.minimum(np.arange(len(ranked)), _MOST_CATEGORIES - 1)
    return codes


def design_matrix(entries: Entries, codes: Floats) -> Floats:
    """Return the trees' input matrix: the categorical columns as `codes`, then the numeric ones.

    The categories come first, so that scikit-learn does not recode them.
    """
    return np.hstack([codes[np.arange(len(codes))[None], entries.tokens], entries.numbers])


@final
@dataclass(frozen=True)
class Trees:
    """A fitted ensemble of boosted trees, as flat arrays."""

    codes: Fixed
    start: Fixed  # the initial prediction of each output
    roots: Fixed  # rounds × outputs
    nodes: Fixed  # each has its column, its two children, its set, and whether NaN goes left
    numbers: Fixed  # a leaf's value, or the greatest number that goes left
    sets: Fixed  # the categories that go left, as bits

    def __post_init__(self) -> None:
        column, left, right, *_ = self.nodes.array.T
        if np.any((column != _LEAF) & (np.minimum(left, right) <= np.arange(len(column)))):
            raise ValueError("a tree has a cycle")

    @staticmethod
    def of(fitted: Any, codes: Floats) -> "Trees":
        trees = [tree for round_ in fitted._predictors for tree in round_]
        each, sizes = np.concatenate([t.nodes for t in trees]), [len(t.nodes) for t in trees]
        sets = [np.zeros((1, 8), np.uint32), *(tree.raw_left_cat_bitsets for tree in trees)]
        roots = np.cumsum([0, *sizes[:-1]])
        first_node, first_set = (
            np.repeat(a, sizes) for a in (roots, np.cumsum([*map(len, sets)])[:-1])
        )
        nodes = [
            np.where(each["is_leaf"], _LEAF, each["feature_idx"]),
            each["left"] + first_node,
            each["right"] + first_node,
            np.where(each["is_categorical"], each["bitset_idx"] + first_set, _NO_SET),
            each["missing_go_to_left"],
        ]
        return Trees(
            Fixed(codes),
            Fixed(np.ravel(fitted._baseline_prediction)),
            Fixed(roots.reshape(len(fitted._predictors), -1)),
            Fixed(np.column_stack(nodes).astype(np.int32)),
            Fixed(np.where(each["is_leaf"], each["value"], each["num_threshold"])),
            Fixed(np.concatenate(sets)),
        )

    def __call__(self, entries: Entries) -> Floats:
        """Return the sums of the trees, before any link function, as rows × outputs."""
        xs, step = (
            design_matrix(entries, self.codes.array),
            max(1, _AT_ONCE // self.roots.array.size),
        )
        leaves = (self._leaves(xs[at : at + step]) for at in range(0, len(xs), step))
        return (
            np.concatenate([self.numbers.array[each].sum(1) for each in leaves]) + self.start.array
        )

    def _leaves(self, xs: Floats) -> Ints:
        column, left, right, set_, takes_nan = self.nodes.array.T
        at, trees = np.tile(self.roots.array.ravel(), len(xs)), self.roots.array.size
        moving = np.flatnonzero(column[at] != _LEAF)
        while len(moving):
            node = at[moving]
            x = xs[moving // trees, column[node]]
            goes_left = x <= self.numbers.array[node]
            if len(by_set := np.flatnonzero(set_[node] != _NO_SET)):
                set_node, code = node[by_set], np.nan_to_num(x[by_set]).astype(np.uint32)
                is_in = self.sets.array[set_[set_node], code // 32] >> (code % 32) & 1
                goes_left[by_set] = np.where(np.isnan(x[by_set]), takes_nan[set_node], is_in)
            at[moving] = node = np.where(goes_left, left[node], right[node])
            moving = moving[column[node] != _LEAF]
        return at.reshape(len(xs), *self.roots.array.shape)


def on_one_core() -> AbstractContextManager[object]:
    """Limit OpenMP to one thread. Its threads spin, which is very slow on a busy machine."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "openmp")


def fit_trees(
    estimator: Any, xs: Floats, codes: Floats, ys: np.ndarray, weights: Floats | None
) -> Trees:
    """Fit a scikit-learn boosting estimator, and copy its trees into plain arrays.

    scikit-learn's tree arrays are private, so the copy's predictions are checked against its own.
    """
    estimator.set_params(categorical_features=np.arange(xs.shape[1]) < len(codes))
    with on_one_core():
        trees, some = Trees.of(estimator.fit(xs, ys, sample_weight=weights), codes), xs[:200]
        theirs = estimator._raw_predict(some)
    ours = trees.numbers.array[trees._leaves(some)].sum(1) + trees.start.array
    if not np.allclose(ours, theirs):
        raise RuntimeError("This scikit-learn keeps its trees in a way that glassfold cannot read.")
    return trees


def anonymise_thresholds(trees: Trees, entries: Entries) -> Trees:
    """Move each split threshold that equals a training value halfway to the next larger value.

    The training rows are split as before, and the model file no longer reveals that training value.
    """
    xs = design_matrix(entries, trees.codes.array)
    column, _, _, set_, _ = trees.nodes.array.T
    numbers, is_cut = trees.numbers.array.copy(), (column != _LEAF) & (set_ == _NO_SET)
    for place in np.unique(column[is_cut]):
        nodes = np.flatnonzero(is_cut & (column == place))
        values = np.unique(xs[~np.isnan(xs[:, place]), place]).astype(float)
        at = np.minimum(values.searchsorted(numbers[nodes]), len(values) - 2)
        halfway = (values[at] + values[at + 1]) / 2
        numbers[nodes] = np.where(values[at] == numbers[nodes], halfway, numbers[nodes])
    return replace(trees, numbers=Fixed(numbers))


def fit_baseline(
    target: Target,
    entries: Entries,
    sizes: list[int],
    ys: np.ndarray,
    weights: Floats | None,
    seed: int,
) -> Trees | None:
    """Fit boosting with scikit-learn's defaults. Return None if some class has no row."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    estimator = HistGradientBoostingRegressor(random_state=seed % 2**32)
    if isinstance(target, Classes):
        if not (fewest := np.bincount(ys, minlength=target.outputs).min()):
            return None
        stopping = "auto" if fewest > 1 else False  # it stops early on a stratified part
        estimator = HistGradientBoostingClassifier(
            max_iter=min(100, _MOST_TREES // target.outputs),
            early_stopping=stopping,
            random_state=seed % 2**32,
        )
    codes = rank_categories(entries, sizes)
    return fit_trees(estimator, design_matrix(entries, codes), codes, ys, weights)


def predict(trees: Trees, target: Target, entries: Entries) -> Floats:
    """Return the boosted trees' predictions as a network gives them: logits, or the quantity."""
    sums = trees(entries)
    return sums * [[-0.5, 0.5]] if target.outputs == 2 else sums
