"""How well one column alone predicts another, on rows that the prediction did not learn from."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from glassfold.ndarrays import Floats, Ints
from glassfold.review.validation.evidence import p_of, percent
from glassfold.tasks.metrics import area_under_roc
from glassfold.tasks.traits import Trait

MOST_ROWS = 20_000
_FOLDS, _MOST_BINS, _MOST_LEVELS, _FEWEST_ROWS = 5, 64, 1000, 30


class Association(NamedTuple):
    """The `strength` is 0 for guessing and 1 for certainty: of two classes it is 2 AUC − 1, and
    otherwise the share of the variance that is accounted for, of the classes or of the ranks."""

    column: str
    strength: float
    p: float
    is_auc: bool

    @property
    def in_words(self) -> str:
        if self.is_auc:
            return f"an AUC of {(1 + self.strength) / 2:.3f}"
        return f"{percent(self.strength)} of the variation accounted for"


def associations(traits: list[Trait], target: Trait) -> list[Association]:
    """The strongest first."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(target.values)))
    target = target.at(rows := rows[:MOST_ROWS])
    if len(rows) < _FEWEST_ROWS or not np.ptp(target.values):
        return []
    ys: np.ndarray
    if target.kind == "category":
        ys = _commonest(target.values.astype(int))
    else:
        ys = pd.Series(target.values).rank(pct=True).to_numpy()
    classes = int(ys.max()) + 1 if target.kind == "category" else 0
    found = (_association(trait.at(rows), ys, classes) for trait in traits)
    found = (own._replace(p=float(own.p)) for own in found)
    return sorted(found, key=lambda own: -own.strength)


def _commonest(codes: Ints) -> Ints:
    """Numbered from 0, with the rarest of very many as one."""
    _, codes, counts = np.unique(codes, return_inverse=True, return_counts=True)
    return np.minimum(np.argsort(np.argsort(-counts, kind="stable"))[codes], _MOST_LEVELS)


def _association(trait: Trait, ys: np.ndarray, classes: int) -> Association:
    count = len(ys)
    cuts = trait.cuts(min(_MOST_BINS, max(classes, math.isqrt(count))))
    bins, folds = _commonest(trait.binned(cuts)), np.arange(count) % _FOLDS
    if classes > 2:
        strength = _of_classes(bins, folds, ys, classes)
        return Association(trait.name, strength, p_of(math.sqrt(max(strength, 0) * count)), False)
    guesses = _means_elsewhere(bins, folds, ys.astype(float))
    if not classes:
        strength = float(1 - np.mean((ys - guesses) ** 2) / np.var(ys))
        return Association(trait.name, strength, p_of(math.sqrt(max(strength, 0) * count)), False)
    rare = int(ys.sum())
    pairs, auc = rare * (count - rare), area_under_roc(ys == 1, guesses, np.ones(count))
    p = p_of((auc - 0.5) / math.sqrt((count + 1) / (12 * pairs)))  # Mann and Whitney
    return Association(trait.name, 2 * auc - 1, p, True)


def _elsewhere(bins: Ints, folds: Ints, values: Floats) -> Floats:
    """For each row, the sum over its bin's rows in the other folds."""
    cells = bins * _FOLDS + folds
    return np.bincount(bins, values)[bins] - np.bincount(cells, values)[cells]


def _means_elsewhere(bins: Ints, folds: Ints, ys: Floats) -> Floats:
    counts = _elsewhere(bins, folds, np.ones(len(ys)))
    return np.where(counts > 0, _elsewhere(bins, folds, ys) / np.maximum(counts, 1), ys.mean())


def _of_classes(bins: Ints, folds: Ints, ys: Ints, classes: int) -> float:
    """Brier's skill score."""
    usual, error = np.bincount(ys) / len(ys), 0.0
    for held in (folds == fold for fold in range(_FOLDS)):
        counts = np.tile(1e-6 * usual, (bins.max() + 1, 1))
        np.add.at(counts, (bins[~held], ys[~held]), 1)
        chances = counts / counts.sum(axis=1, keepdims=True)
        error += np.sum(1 - 2 * chances[bins[held], ys[held]] + (chances**2).sum(1)[bins[held]])
    return float(1 - error / len(ys) / (1 - usual @ usual))
