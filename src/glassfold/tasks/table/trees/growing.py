"""Grows boosted trees and extra trees for one output, and scores them on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
from scipy.special import logit
from sklearn import ensemble

from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.networks.bagging import Fold
from glassfold.tasks.table.trees.binning import Binned

_FIRST_ROUNDS, _PATIENCE = 40, 1.3  # boosting stops this many times past its best round
_WORK, _FEWEST_AFFORDED = 3 * 10**9, 120  # cells times rounds; and rounds, however many the cells
_MOST_LEAVES = 64
_PRIOR_SHARE = 0.1  # of a leaf's probability, which keeps its log-odds finite
RATE, FEATURES, LEAVES, LEAF, L2, XF, XL = 0.08, 0.4, None, None, 1.0, 1.0, None


class Grown(NamedTuple):
    """Some trees whose sum, with `bias`, is a quantity or the log-odds of a class."""

    trees: list[DecisionTree]
    bias: float
    held_out: Floats  # the sums for the held-out rows of each fold in turn, by trees without them


@final
@dataclass(frozen=True)
class Grower:
    """Grows trees for one output. Each fold's trees are scored on the rows that it holds out, and
    then trees are grown on all the rows. Without `refits`, the last fold's are kept instead."""

    binned: Binned
    ys: Floats  # a quantity, or whether each row is of the class
    is_class: bool
    weights: Floats
    folds: Sequence[Fold]
    refits: bool
    directions: Ints  # by feature: 1 if the output must rise with it, −1 if it must fall, or 0
    seed: int

    @property
    def _held(self) -> Ints:
        return np.concatenate([fold.held for fold in self.folds])

    def boost(self, most: int) -> Grown:
        """Boost for at most so many rounds, and stop where the held-out loss is least."""
        if any(not np.ptp(self.ys[fold.learnt]) for fold in self.folds):
            return self._constant()
        rows, held = len(self.ys), self._held
        kinds = ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier

        def booster(rounds: int) -> Any:
            return kinds[self.is_class](
                learning_rate=RATE,
                max_iter=rounds,
                max_leaf_nodes=LEAVES or int(np.clip(np.sqrt(rows) / 4, 6, 48)),
                min_samples_leaf=LEAF or int(np.clip(np.sqrt(rows) / 4, 5, 20)),
                l2_regularization=L2,
                max_features=FEATURES,
                monotonic_cst=self.directions,
                early_stopping=False,
                warm_start=True,
                random_state=self.seed % 2**32,
            )

        def stages(fitted: Any, xs: Floats) -> Floats:
            each = fitted.staged_decision_function if self.is_class else fitted.staged_predict
            return np.array([*each(xs)]).reshape(-1, len(xs))

        most = min(most, max(_FEWEST_AFFORDED, _WORK // self.binned.bins.size))
        boosters, rounds = [booster(1) for _ in self.folds], min(_FIRST_ROUNDS + rows // 300, most)
        while True:
            tried = []
            for each, fold in zip(boosters, self.folds, strict=True):
                binned = self._fit(each.set_params(max_iter=rounds), fold.learnt)
                tried.append(stages(each, binned.at(fold.held)))
            zs, ys = np.hstack(tried), self.ys[held]
            losses = np.logaddexp(0, zs) - ys * zs if self.is_class else (zs - ys) ** 2
            best = 1 + int(np.argmin(losses @ self.weights[held]))
            if rounds == most or rounds >= _PATIENCE * best + 10:
                break
            rounds = min(most, int(1.6 * rounds))
        if self.refits:
            binned = self._fit(each := booster(best), np.arange(rows))
        trees, bias = binned.trees_of(each)
        return Grown(trees[:best], bias, zs[best - 1])

    def average(self, count: int) -> Grown:
        """Average so many extremely randomised trees (Geurts, Ernst and Wehenkel, 2006).

        For a class it is the leaves' log-odds that are averaged, so that the result is a sum.
        """
        prior = np.average(self.ys, weights=self.weights).clip(1e-6, 1 - 1e-6)
        link: Callable[[Floats], Floats] = lambda means: means  # noqa: E731
        if self.is_class:
            link = lambda means: logit(means + _PRIOR_SHARE * (prior - means))  # noqa: E731
        forest = ensemble.ExtraTreesRegressor(
            count,
            min_samples_leaf=XL or (5 if self.is_class else 3),
            max_leaf_nodes=_MOST_LEAVES,
            max_features=XF,
            monotonic_cst=self.directions if self.directions.any() else None,
            random_state=self.seed % 2**32,
        )
        zs = []
        for fold in self.folds:
            xs = (binned := self._fit(forest, fold.learnt, -1)).at(fold.held, -1)
            zs.append(np.mean([link(tree.predict(xs, False)) for tree in forest], axis=0))
        if self.refits:
            binned = self._fit(forest, np.arange(len(self.ys)), -1)
        trees, _ = binned.trees_of(forest, -1)
        trees = [tree._replace(values=link(tree.values * count) / count) for tree in trees]
        return Grown(trees, 0.0, np.concatenate(zs))

    def _fit(self, estimator: Any, rows: Ints, blank: float = np.nan) -> Binned:
        binned, weights = self.binned.ordered(self.ys, self.weights, rows), self.weights[rows]
        estimator.fit(binned.at(rows, blank), self.ys[rows], weights if np.ptp(weights) else None)
        return binned

    def _constant(self) -> Grown:
        mean = np.average(self.ys, weights=self.weights)
        bias = float(logit(mean.clip(1e-6, 1 - 1e-6)) if self.is_class else mean)
        none, zero = np.array([-1]), np.zeros(1)
        stump = DecisionTree(none, none, none, zero, zero > 0, zero)
        return Grown([stump], bias, np.full(len(self._held), bias))
