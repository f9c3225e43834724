"""Measures how well one column alone predicts another, on held-out rows."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from glassfold.ndarrays import Floats, Ints
from glassfold.review.validation.evidence import normal_p_value, percent
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.roc import area_under_roc

MOST_ROWS = 20_000
_FOLDS, _MOST_BINS, _MOST_LEVELS, _FEWEST_ROWS = 5, 64, 1000, 30
_RANK_LEVELS = 32  # into which the test of significance cuts a number


class Association(NamedTuple):
    """How well one column predicts a target.

    The `strength` is 0 for guessing and 1 for certainty. For two classes it is 2 AUC − 1. For more
    it is the Brier skill score, and for a numeric target the share of its ranks' variance that the
    column explains.
    """

    column: str
    strength: float
    p: float
    is_auc: bool

    @property
    def in_words(self) -> str:
        if self.is_auc:
            return f"an AUC of {(1 + self.strength) / 2:.3f}"
        return f"{percent(self.strength)} of the variation accounted for"


def rank_associations(features: list[FeatureValues], target: FeatureValues) -> list[Association]:
    """Return how well each feature alone predicts the target, strongest first."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(target.values)))
    target = target.at(rows := rows[:MOST_ROWS])
    if len(rows) < _FEWEST_ROWS or not np.ptp(target.values):
        return []
    ys: np.ndarray
    if target.kind == "category":
        ys = _rank_by_frequency(target.values.astype(int))
    else:
        ys = pd.Series(target.values).rank(pct=True).to_numpy()
    classes = int(ys.max()) + 1 if target.kind == "category" else 0
    results = (_association(feature.at(rows), ys, classes) for feature in features)
    return sorted(results, key=lambda result: -result.strength)


def _rank_by_frequency(codes: Ints) -> Ints:
    """Renumber category codes, commonest first, merging the rarest if there are very many."""
    _, codes, counts = np.unique(codes, return_inverse=True, return_counts=True)
    return np.minimum(np.argsort(np.argsort(-counts, kind="stable"))[codes], _MOST_LEVELS)


def _association(feature: FeatureValues, ys: np.ndarray, classes: int) -> Association:
    count = len(ys)
    cuts = feature.cuts(min(_MOST_BINS, max(classes, math.isqrt(count))))
    bins, folds = _rank_by_frequency(feature.binned(cuts)), np.arange(count) % _FOLDS
    p = _p_of_no_association(bins, folds, ys, classes)
    if classes > 2:
        return Association(feature.name, _brier_skill(bins, folds, ys, classes), p, False)
    guesses = _out_of_fold_means(bins, folds, ys.astype(float))
    if not classes:
        strength = float(1 - np.mean((ys - guesses) ** 2) / np.var(ys))
        return Association(feature.name, strength, p, False)
    auc = area_under_roc(ys == 1, guesses, np.ones(count))
    return Association(feature.name, 2 * auc - 1, p, True)


def _p_of_no_association(bins: Ints, folds: Ints, ys: np.ndarray, classes: int) -> float:
    """Return a p-value for the hypothesis that a binned column does not predict the target.

    Each fold is predicted only from earlier folds (Dawid's prequential principle, 1984), since in
    cross-validation every coincidence would count twice. The agreement of predictions and targets
    is compared with all shuffles of those targets, by its first three moments (Hoeffding, 1951).
    """
    levels = ys.astype(int) if classes else (ys * _RANK_LEVELS).astype(int)
    earlier = np.zeros((bins.max() + 1, levels.max() + 1))
    agreement = variance = third_moment = 0.0
    for fold in range(_FOLDS):
        counts, rows = np.zeros_like(earlier), np.count_nonzero(folds == fold)
        np.add.at(counts, (bins[folds == fold], levels[folds == fold]), 1)
        if fold:
            by_bin, by_level = counts.sum(axis=1), counts.sum(axis=0)
            scores = _scores(earlier, is_ranked=not classes)
            scores -= by_bin @ scores / rows
            scores -= (scores @ by_level / rows)[:, None]
            agreement += float(np.sum(counts * scores))
            variance += by_bin @ scores**2 @ by_level / (rows - 1)
            third_moment += by_bin @ scores**3 @ by_level * rows / ((rows - 1) * (rows - 2))
        earlier += counts
    if variance < 1e-12:
        return 1.0
    z, skewness = agreement / math.sqrt(variance), third_moment / variance**1.5
    if skewness < 0.01:
        return float(normal_p_value(z))
    shape = 4 / skewness**2  # of the gamma distribution that has these moments
    return float(scipy.special.gammaincc(shape, max(shape + z * math.sqrt(shape), 0)))


def _scores(counts: Floats, is_ranked: bool) -> Floats:
    """Return how strongly each bin of a column predicts each class or rank of the target.

    `counts` and the result are bins × target values. For classes, a score is the class's smoothed
    share of the bin. For ranks, it is the bin's mean rank multiplied by the rank being scored.
    """
    usual = counts.sum(axis=0) / counts.sum()
    shares = (counts + usual[None]) / (counts.sum(axis=1, keepdims=True) + 1)
    ranks = np.arange(counts.shape[1])
    return np.outer(shares @ ranks, ranks) if is_ranked else shares


def _out_of_fold_sums(bins: Ints, folds: Ints, values: Floats) -> Floats:
    """Return, for each row, the sum of `values` over the rows in its bin but in other folds."""
    cells = bins * _FOLDS + folds
    return np.bincount(bins, values)[bins] - np.bincount(cells, values)[cells]


def _out_of_fold_means(bins: Ints, folds: Ints, ys: Floats) -> Floats:
    counts = _out_of_fold_sums(bins, folds, np.ones(len(ys)))
    return np.where(
        counts > 0, _out_of_fold_sums(bins, folds, ys) / np.maximum(counts, 1), ys.mean()
    )


def _brier_skill(bins: Ints, folds: Ints, ys: Ints, classes: int) -> float:
    """Return the cross-validated Brier skill score of predicting the class from the bin."""
    usual, error = np.bincount(ys) / len(ys), 0.0
    for held in (folds == fold for fold in range(_FOLDS)):
        counts = np.tile(1e-6 * usual, (bins.max() + 1, 1))
        np.add.at(counts, (bins[~held], ys[~held]), 1)
        chances = counts / counts.sum(axis=1, keepdims=True)
        error += np.sum(1 - 2 * chances[bins[held], ys[held]] + (chances**2).sum(1)[bins[held]])
    return float(1 - error / len(ys) / (1 - usual @ usual))
