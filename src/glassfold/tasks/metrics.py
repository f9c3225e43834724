"""The usual metrics of classification and regression, computed a block of rows at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from glassfold.data.schema.targets import UNSEEN, Classes, Target
from glassfold.data.spooling import LongArray, blocks_of
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.outputs import check_finite, decisions, probabilities
from glassfold.tasks.roc import Roc, area, average_precision, kolmogorov_smirnov

CALIBRATION_BINS = 10
MOST_THRESHOLDS = 1_000_000  # of the ROC curves of all the classes together
_LEAST_CHANCE = 1e-15  # so that one certain mistake does not make the log loss infinite

# Goes through the rows, yielding the outputs, the targets and the weights of each block.
_Blocks: TypeAlias = Callable[[], Iterable[tuple[Floats, Any, Floats]]]


def metrics(
    target: Target,
    outputs: LongArray,
    ys: LongArray,
    main_only: bool,
    weights: LongArray | None = None,
) -> dict[str, float]:
    """Compute the metrics by name, leaving out any that is undefined for these rows.

    The first decides whether the network beats a baseline.
    """

    def blocks() -> Iterator[tuple[Floats, Any, Floats]]:
        for rows in blocks_of(len(ys), target.outputs):
            truths = ys[rows]
            shares = np.ones(len(truths)) if weights is None else weights[rows]
            yield check_finite(outputs[rows]), truths, shares

    if isinstance(target, Classes):
        scores = _classification_metrics(target, blocks, main_only)
    else:
        scores = _regression_metrics(blocks)
    return {name: float(score) for name, score in scores.items()}


def _add_up(sums_of: Callable[..., dict[str, Any]], blocks: _Blocks) -> dict[str, Any]:
    totals: dict[str, Any] = defaultdict(float)
    for block in blocks():
        for name, value in sums_of(*block).items():
            totals[name] += value
    return totals


def _regression_metrics(blocks: _Blocks) -> dict[str, Any]:
    first = next(ys[0] for _, ys, _ in blocks())

    def sums_of(outputs: Floats, ys: Floats, weights: Floats) -> dict[str, Any]:
        errors = outputs[:, 0] - ys
        return {
            "weight": weights.sum(),
            "squared": weights @ errors**2,
            "absolute": weights @ np.abs(errors),
            "ys": weights @ ys,
            "unlike_the_first": np.count_nonzero(ys != first),
        }

    sums = _add_up(sums_of, blocks)
    weight = sums["weight"]
    scores = {"rmse": np.sqrt(sums["squared"] / weight), "mae": sums["absolute"] / weight}
    if not sums["unlike_the_first"]:
        return scores
    variation = sum(weights @ (ys - sums["ys"] / weight) ** 2 for _, ys, weights in blocks())
    return scores | {"r2": 1 - sums["squared"] / variation}


def _classification_metrics(target: Classes, blocks: _Blocks, main_only: bool) -> dict[str, float]:
    sums = _add_up(functools.partial(_class_sums, target, main_only), blocks)
    scores = {"accuracy": sums["right"] / sums["weight"]}
    present, positive = np.flatnonzero(sums["counts"]).tolist(), target.positive_class
    if not present or (main_only and target.outputs > 2):
        return scores
    known, ranks_positive = sums["by_class"].sum(), positive in present and len(present) > 1
    if len(present) > 1:
        averaged = present[1:] if target.outputs == 2 else present
        ranked = {*averaged, *[positive] * (ranks_positive and not main_only)}
        curves = _roc_curves(blocks, sorted(ranked), sums["counts"], sums["by_class"])
        auc = {"auc": float(np.mean([area(*curves[c]) for c in averaged]))}
        scores = auc | scores if target.outputs == 2 else scores | auc
    if main_only:
        return scores
    scores |= {name: sums[name] / known for name in ("log_loss", "brier")}
    scores["calibration_error"] = np.abs(sums["calibration_gaps"]).sum() / known
    if positive is not None and ranks_positive:
        if target.outputs == 2:
            scores["gini"] = 2 * scores["auc"] - 1
            scores["ks"] = kolmogorov_smirnov(*curves[positive])
        scores["average_precision"] = average_precision(*curves[positive])
        scores["precision"] = sums["hits"] and sums["hits"] / (sums["hits"] + sums["alarms"])
        scores["recall"] = sums["hits"] / (sums["hits"] + sums["misses"])
    if target.costs is not None:
        scores["cost"] = sums["cost"] / known
    return scores


def _class_sums(
    target: Classes, main_only: bool, logits: Floats, ys: Ints, weights: Floats
) -> dict[str, Any]:
    """Return the weighted sums behind the metrics. Only accuracy counts a class that is new."""
    picks = decisions(target, logits)
    sums = {"weight": weights.sum(), "right": weights[picks == ys].sum()}
    logits, ys, weights, picks = _of_known_classes(logits, ys, weights, picks)
    sums["counts"] = np.bincount(ys, None, target.outputs)
    sums["by_class"] = np.bincount(ys, weights, target.outputs)
    if main_only or not len(ys):
        return sums
    truth, predicted = ys == target.positive_class, picks == target.positive_class
    sums["hits"] = weights[truth & predicted].sum()
    sums["alarms"] = weights[~truth & predicted].sum()
    sums["misses"] = weights[truth & ~predicted].sum()
    if target.costs is not None:
        sums["cost"] = weights @ (np.where(predicted, *target.costs) * (picks != ys))
    return sums | _probability_sums(probabilities(logits), ys, weights)


def _of_known_classes(logits: Floats, ys: Ints, *others: Any) -> tuple[Any, ...]:
    known = slice(None) if np.all(ys != UNSEEN) else ys != UNSEEN
    return tuple(each[known] for each in (logits, ys, *others))


def _probability_sums(chances: Floats, ys: Ints, weights: Floats) -> dict[str, Any]:
    """Return the sums behind the log loss, the Brier score and the expected calibration error.

    The calibration error is measured on the second class's probability if there are two classes,
    and otherwise on the probability of each row's likeliest class.
    """
    rows, is_binary = np.arange(len(ys)), chances.shape[1] == 2
    of_truth, stated = chances[rows, ys], np.ones_like(ys) if is_binary else chances.argmax(axis=1)
    confidence = chances[rows, stated]
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    squares = np.einsum("ij,ij->i", chances, chances) - of_truth**2 + (1 - of_truth) ** 2
    gaps = weights * (confidence - (stated == ys))
    return {
        "log_loss": -weights @ np.log(np.maximum(of_truth, _LEAST_CHANCE)),
        "brier": weights @ squares / (1 + is_binary),
        "calibration_gaps": np.bincount(bins, gaps, CALIBRATION_BINS),
    }


def _roc_curves(
    blocks: _Blocks, classes: list[Any], counts: Ints, totals: Floats
) -> dict[int, tuple[Floats, Floats]]:
    """Return the ROC curves of some classes, given every class's count of rows and total weight.

    A class's thresholds are the ranks of its own rows, which makes its curve exact. If those are
    too many, they are the ranks of rows that are drawn in proportion to their weights.
    """

    def ranked() -> Iterator[tuple[Floats, Ints, Floats]]:
        for logits, ys, weights in (_of_known_classes(*block) for block in blocks()):
            if len(ys) and logits.shape[1] > 2:
                yield probabilities(logits), ys, weights
            elif len(ys):  # log-odds rank the rows that probabilities of 1.0 would tie
                odds = logits[:, 1] - logits[:, 0]
                yield np.column_stack([-odds, odds]), ys, weights

    most = MOST_THRESHOLDS // len(classes) if counts.sum() > MOST_THRESHOLDS else np.inf
    thresholds: dict[int, list[Floats]] = {c: [] for c in classes}
    random = np.random.default_rng(0)
    for ranks, ys, weights in ranked():
        for c in classes:
            rows = np.flatnonzero(ys == c)
            if counts[c] > most:
                rows = rows[random.random(len(rows)) * totals[c] < most * weights[rows]]
            thresholds[c].append(ranks[rows, c])
    rocs = {c: Roc(np.concatenate(each)) for c, each in thresholds.items()}
    for ranks, ys, weights in ranked():
        for c, roc in rocs.items():
            roc.add(ys == c, ranks[:, c], weights)
    return {c: roc.curve() for c, roc in rocs.items()}
