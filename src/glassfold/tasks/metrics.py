"""How good a network's outputs are, as the usual scores of classes and of quantities."""

from typing import Any

import numpy as np

from glassfold.data.schema.targets import UNSEEN, Classes, Target
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import decisions, finite, probabilities

CALIBRATION_BINS = 10
_LEAST_CHANCE = 1e-15  # so that one certain mistake does not make the log loss infinite


def metrics(
    target: Target, outputs: Floats, ys: np.ndarray, main_only: bool, weights: Floats | None = None
) -> dict[str, float]:
    """The first is the one that decides whether the network beats a baseline. One that has no
    meaning for these rows is left out."""
    outputs, weights = finite(outputs), np.ones(len(ys)) if weights is None else weights
    if isinstance(target, Classes):
        scores = _of_classes(target, outputs, ys, main_only, weights / weights.sum())
    else:
        scores = _of_quantity(outputs[:, 0], ys, weights / weights.sum())
    return {name: float(score) for name, score in scores.items()}


def _of_quantity(guesses: Floats, ys: Floats, shares: Floats) -> dict[str, Any]:
    squared, variance = shares @ (guesses - ys) ** 2, shares @ (ys - shares @ ys) ** 2
    scores = {"rmse": np.sqrt(squared), "mae": shares @ np.abs(guesses - ys)}
    return scores | ({"r2": 1 - squared / variance} if np.ptp(ys) else {})


def _of_classes(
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
    scores |= _of_chances(chances, ys, shares / shares.sum())
    if positive in present and len(present) > 1:
        truth, said = ys == positive, picks == positive
        found, alarms = _roc(truth, ranks[:, positive], shares)
        scores["average_precision"] = (
            np.diff(found) @ (found[1:] / (found + alarms)[1:]) / found[-1]
        )
        scores["precision"] = _share(truth[said], shares[said])
        scores["recall"] = _share(said[truth], shares[truth])
    if target.costs is not None:
        costs = np.where(picks == positive, *target.costs) * (picks != ys)
        scores["cost"] = np.average(costs, weights=shares)
    return scores


def _roc(truth: Bools, ranks: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """The true and the false positives at each threshold, from none. The bootstrap asks for this
    a thousand times, and scikit-learn's checks of its input take far longer than it does."""
    _, places = np.unique(-ranks, return_inverse=True)
    found, alarms = (
        np.append(0, np.bincount(places, shares * own).cumsum()) for own in (truth, ~truth)
    )
    return found, alarms


def area_under_roc(truth: Bools, ranks: Floats, shares: Floats) -> float:
    found, alarms = _roc(truth, ranks, shares)
    return float(np.trapezoid(found / found[-1], alarms / alarms[-1]))


def _share(where: Bools, shares: Floats) -> float:
    """0 of no rows, as scikit-learn has it."""
    return np.average(where, weights=shares / shares.max()) if len(where) else 0.0


def _of_chances(chances: Floats, ys: Ints, shares: Floats) -> dict[str, float]:
    """Of two classes the second is scored for calibration, and of more the likeliest."""
    rows, is_binary = np.arange(len(ys)), chances.shape[1] == 2
    own, stated = chances[rows, ys], np.ones_like(ys) if is_binary else chances.argmax(axis=1)
    said = chances[rows, stated]
    bins = np.minimum(said * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    squares = np.square(chances).sum(axis=1) - own**2 + (1 - own) ** 2
    return {
        "log_loss": -shares @ np.log(np.maximum(own, _LEAST_CHANCE)),
        "brier": shares @ squares / (1 + is_binary),
        "calibration_error": np.abs(np.bincount(bins, shares * (said - (stated == ys)))).sum(),
    }
