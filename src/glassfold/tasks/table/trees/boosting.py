"""Gradient boosting for one output (Friedman, 2001), with two kinds of scikit-learn's trees."""

import abc
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, final

import numpy as np
import sklearn
from scipy.special import expit, logit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.tree import ExtraTreeRegressor

from glassfold.data.anonymity import FEWEST_HOLDERS
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.networks.bagging import Fold
from glassfold.tasks.table.trees.binning import Binned

_MOST_RATE = 0.25
_SUBSAMPLE = 0.7  # the share of the rows that each extra tree learns from
_LEAST_CURVATURE = 0.02  # of the log loss, so that a sure row cannot make a step huge


class Output(NamedTuple):
    """What one sum of trees is to learn: a quantity, or the log-odds of a class."""

    binned: Binned
    ys: Floats  # the quantity, or 1 for a row of the class and 0 for any other
    is_class: bool
    weights: Floats
    directions: Ints  # by feature: 1 if the sum must rise with it, −1 if it must fall, or 0
    seed: int

    def constant(self, rows: Ints) -> float:
        mean = np.average(self.ys[rows], weights=self.weights[rows])
        return float(logit(mean.clip(1e-6, 1 - 1e-6)) if self.is_class else mean)

    def loss(self, zs: Floats, rows: Ints) -> float:
        ys = self.ys[rows]
        losses = np.logaddexp(0, zs) - ys * zs if self.is_class else (zs - ys) ** 2
        return float(losses @ self.weights[rows])


class Booster(abc.ABC):
    """Boosting on some rows, which grows its trees only as they are asked for.

    If the `most` rounds are fewer than `usual_rounds`, the learning rate is raised to suit.
    """

    usual_rounds: ClassVar[int]
    usual_rate: ClassVar[float]

    def __init__(self, output: Output, rows: Ints, most: int) -> None:
        self.output, self.rows, self.most = output, rows, most
        self.rate = min(_MOST_RATE, self.usual_rate * math.sqrt(self.usual_rounds / most))
        self.binned = output.binned.ordered(output.ys, output.weights, rows)

    @abc.abstractmethod
    def sums(self, held: Ints) -> Iterator[Floats]:
        """Yield the trees' sum for these rows after each round."""

    @abc.abstractmethod
    def trees(self, count: int) -> tuple[list[DecisionTree], float]:
        """Return the first trees, and the constant that they are added to."""


@final
class HistogramBooster(Booster):
    """Boosts trees that take the best cut of some of the features, as LightGBM's do."""

    usual_rounds, usual_rate = 300, 0.08

    def __init__(self, output: Output, rows: Ints, most: int) -> None:
        super().__init__(output, rows, most)
        kind = HistGradientBoostingClassifier if output.is_class else HistGradientBoostingRegressor
        size, self._grown = int(math.sqrt(len(output.ys)) / 4), 0
        self._estimator = kind(
            learning_rate=self.rate,
            max_leaf_nodes=min(max(size, 10), 48),
            min_samples_leaf=min(max(size, 5), 20),
            l2_regularization=1.0,
            max_features=0.4,
            monotonic_cst=output.directions,
            early_stopping=False,
            warm_start=True,
            random_state=output.seed % 2**32,
        )

    def _grow(self, count: int) -> None:
        if count > self._grown:
            ys, weights, self._grown = self.output.ys, self.output.weights[self.rows], count
            given = self.binned.at(self.rows), ys[self.rows], weights if np.ptp(weights) else None
            self._estimator.set_params(max_iter=count).fit(*given)

    def sums(self, held: Ints) -> Iterator[Floats]:
        estimator, xs = self._estimator, self.binned.at(held)
        stages = getattr(estimator, "staged_decision_function", estimator.staged_predict)
        while (done := self._grown) < self.most:
            # Each call of `fit` starts by binning the rows again, so a call grows many trees.
            self._grow(min(self.most, max(40 + len(self.rows) // 300, int(1.6 * done))))
            yield from (sums.ravel() for sums in itertools.islice(stages(xs), done, None))

    def trees(self, count: int) -> tuple[list[DecisionTree], float]:
        self._grow(count)
        trees, bias = self.binned.trees_of(self._estimator)
        return trees[:count], bias


@final
class ExtraTreeBooster(Booster):
    """Boosts extremely randomised trees (Geurts, Ernst and Wehenkel, 2006), by Newton's method.

    Their cuts are drawn at random, so their sum is smoother, which pays if the rows are few.
    """

    usual_rounds, usual_rate = 250, 0.055

    def __init__(self, output: Output, rows: Ints, most: int) -> None:
        super().__init__(output, rows, most)
        self._xs, self._bias = self.binned.at(np.arange(len(output.ys)), -1), output.constant(rows)
        self._zs, self._fitted = np.full(len(output.ys), self._bias), list[Any]()
        self._random = np.random.RandomState(output.seed % 2**32)

    def _grow(self) -> None:
        output, count = self.output, math.ceil(_SUBSAMPLE * len(self.rows))
        means = self._zs[rows := self._random.permutation(self.rows)[:count]]
        curvatures = np.ones(count)
        if output.is_class:
            curvatures = (means := expit(means)) * (1 - means) + _LEAST_CURVATURE
        tree = ExtraTreeRegressor(
            max_leaf_nodes=16,
            min_samples_leaf=FEWEST_HOLDERS,
            monotonic_cst=output.directions if output.directions.any() else None,
            random_state=self._random,
        )
        steps = self.rate * (output.ys[rows] - means) / curvatures
        with sklearn.config_context(skip_parameter_validation=True):
            tree.fit(self._xs[rows], steps, curvatures * output.weights[rows], check_input=False)
        self._zs += tree.predict(self._xs, check_input=False)
        self._fitted.append(tree)

    def sums(self, held: Ints) -> Iterator[Floats]:
        while len(self._fitted) < self.most:
            self._grow()
            yield self._zs[held]

    def trees(self, count: int) -> tuple[list[DecisionTree], float]:
        while len(self._fitted) < count:
            self._grow()
        return [self.binned.trees_of(tree, -1)[0][0] for tree in self._fitted[:count]], self._bias


def boost(
    kind: type[Booster], output: Output, folds: Sequence[Fold], most: int, refits: bool
) -> tuple[list[DecisionTree], float, Floats]:
    """Boost on each fold for at most so many rounds, and stop where the held-out loss is least.

    Return trees, their constant, and the sums for each fold's held-out rows. The trees are grown
    again on all the rows if `refits` is set, and are otherwise those of the first fold.
    """
    held = np.concatenate([fold.held for fold in folds])
    if not all(np.ptp(output.ys[fold.learnt]) for fold in folds):
        bias, none, zero = output.constant(folds[0].learnt), np.array([-1]), np.zeros(1)
        leaf = DecisionTree(none, none, none, zero, zero > 0, zero)
        return [leaf], bias, np.full(len(held), bias)
    boosters = [kind(output, fold.learnt, most) for fold in folds]
    stages = (booster.sums(fold.held) for booster, fold in zip(boosters, folds, strict=True))
    least, best, kept = math.inf, 1, np.zeros(len(held))
    for rounds, each in enumerate(zip(*stages, strict=True), 1):
        if (loss := output.loss(zs := np.concatenate(each), held)) < least:
            least, best, kept = loss, rounds, zs
        if rounds >= 1.3 * best + 15:
            break
    last = kind(output, np.arange(len(output.ys)), most) if refits else boosters[0]
    return *last.trees(best), kept
