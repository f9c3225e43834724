"""The usual metrics of classification and regression."""

from typing import Any

import numpy as np

from glassfold.data.schema.targets import UNSEEN, Classes, Target
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import check_finite, decisions, probabilities

CALIBRATION_BINS = 10
_LEAST_CHANCE = 1e-15  # so that one certain mistake does not make the log loss infinite


def metrics(
    target: Target, outputs: Floats, ys: np.ndarray, main_only: bool, weights: Floats | None = None
) -> dict[str, float]:
    """Compute the metrics by name, leaving out any that is undefined for these rows.

    The first decides whether the network beats a baseline.
    """
    outputs, weights = check_finite(outputs), np.ones(len(ys)) if weights is None else weights
    if isinstance(target, Classes):
        scores = _classification_metrics(target, outputs, ys, main_only, weights / weights.sum())
    else:
        scores = _regression_metrics(outputs[:, 0], ys, weights / weights.sum())
    return {name: float(score) for name, score in scores.items()}


def _regression_metrics(guesses: Floats, ys: Floats, shares: Floats) -> dict[str, Any]:
    squared, variance = shares @ (guesses - ys) ** 2, shares @ (ys - shares @ ys) ** 2
    scores = {"rmse": np.sqrt(squared), "mae": shares @ np.abs(guesses - ys)}
    return scores | ({"r2": 1 - squared / variance} if np.ptp(ys) else {})


def _classification_metrics(
    target: Classes, logits: Floats, ys: Ints, main_only: bool, shares: Floats
) -> dict[str, float]:
    picks, known = decisions(target, logits), ys != UNSEEN
    scores = {"accuracy": _share(picks == ys, shares)}
    if not known.any() or (main_only and target.outputs > 2):
        return scores
    logits, ys, picks, shares = (each[known] for each in (logits, ys, picks, shares))
    chances, present, positive = probabilities(logits), np.unique(ys), target.positive_class
    # Log-odds rank the rows that probabilities of 1.0 would tie.
    ranks = np.diff(logits) * [[-1, 1]] if target.outputs == 2 else chances
    if len(present) > 1:
        each = present[1:] if target.outputs == 2 else present
        areas = (area_under_roc(ys == c, ranks[:, c], shares) for c in each)
        auc = {"auc": float(np.mean(list(areas)))}
        scores = auc | scores if target.outputs == 2 else scores | auc
    if main_only:
        return scores
    scores |= _probability_metrics(chances, ys, shares / shares.sum())
    if positive in present and len(present) > 1:
        truth, predicted = ys == positive, picks == positive
        hits, alarms = _roc(truth, ranks[:, positive], shares)
        if target.outputs == 2:
            scores["gini"] = 2 * scores["auc"] - 1
            scores["ks"] = np.abs(hits / hits[-1] - alarms / alarms[-1]).max()
        scores["average_precision"] = np.diff(hits) @ (hits[1:] / (hits + alarms)[1:]) / hits[-1]
        scores["precision"] = _share(truth[predicted], shares[predicted])
        scores["recall"] = _share(predicted[truth], shares[truth])
    if target.costs is not None:
        costs = np.where(picks == positive, *target.costs) * (picks != ys)
        scores["cost"] = np.average(costs, weights=shares)
    return scores


def _roc(truth: Bools, ranks: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Return the weighted true and false positives at each threshold of the ROC curve, from 0.

    The bootstrap calls this a thousand times, and scikit-learn's input checks would dominate.
    """
    _, places = np.unique(-ranks, return_inverse=True)
    hits, alarms = (
        np.append(0, np.bincount(places, shares * mask).cumsum()) for mask in (truth, ~truth)
    )
    return hits, alarms


def area_under_roc(truth: Bools, ranks: Floats, shares: Floats) -> float:
    hits, alarms = _roc(truth, ranks, shares)
    return float(np.trapezoid(hits / hits[-1], alarms / alarms[-1]))


def _share(where: Bools, shares: Floats) -> float:
    """Return the weighted share of true values, or 0 for no rows, as scikit-learn does."""
    return np.average(where, weights=shares / shares.max()) if len(where) else 0.0


def _probability_metrics(chances: Floats, ys: Ints, shares: Floats) -> dict[str, float]:
    """Return the log loss, the Brier score and the expected calibration error.

    The calibration error is measured on the second class's probability if there are two classes,
    and otherwise on the probability of each row's likeliest class.
    """
    rows, is_binary = np.arange(len(ys)), chances.shape[1] == 2
    of_truth, stated = chances[rows, ys], np.ones_like(ys) if is_binary else chances.argmax(axis=1)
    confidence = chances[rows, stated]
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    squares = np.square(chances).sum(axis=1) - of_truth**2 + (1 - of_truth) ** 2
    return {
        "log_loss": -shares @ np.log(np.maximum(of_truth, _LEAST_CHANCE)),
        "brier": shares @ squares / (1 + is_binary),
        "calibration_error": np.abs(
            np.bincount(bins, shares * (confidence - (stated == ys)))
        ).sum(),
    }
