"""The ROC curve and the metrics that come from it, of rows that may be read a block at a time."""

from typing import final

import numpy as np

from glassfold.ndarrays import Bools, Floats


@final
class Roc:
    """Counts the weight of the positive and the negative rows at and between some thresholds.

    The curve is exact if every positive row's rank is a threshold. Otherwise the rows between two
    thresholds count as tied.
    """

    def __init__(self, thresholds: Floats) -> None:
        self._thresholds = np.append(np.unique(thresholds), np.inf)
        self._weights = np.zeros((2 * len(self._thresholds), 2))

    def add(self, truth: Bools, ranks: Floats, weights: Floats) -> None:
        order = np.argsort(ranks)  # searching is far quicker in order
        ranks = ranks[order]
        following = self._thresholds.searchsorted(ranks)
        places = 2 * following + (self._thresholds[following] == ranks)
        np.add.at(self._weights.reshape(-1), 2 * places + truth[order], weights[order])

    def curve(self) -> tuple[Floats, Floats]:
        """Return the weighted true and false positives at each threshold, from 0."""
        negative, positive = self._weights[::-1].T
        is_used = (positive > 0) | (negative > 0)
        return np.append(0, positive[is_used].cumsum()), np.append(0, negative[is_used].cumsum())


def area(hits: Floats, alarms: Floats) -> float:
    return float(np.trapezoid(hits / hits[-1], alarms / alarms[-1]))


def kolmogorov_smirnov(hits: Floats, alarms: Floats) -> float:
    return float(np.abs(hits / hits[-1] - alarms / alarms[-1]).max())


def average_precision(hits: Floats, alarms: Floats) -> float:
    return float(np.diff(hits) @ (hits[1:] / (hits + alarms)[1:]) / hits[-1])


def area_under_roc(truth: Bools, ranks: Floats, weights: Floats) -> float:
    """The bootstrap needs a thousand areas, and scikit-learn's input checks would dominate."""
    roc = Roc(ranks[truth])
    roc.add(truth, ranks, weights)
    return area(*roc.curve())
