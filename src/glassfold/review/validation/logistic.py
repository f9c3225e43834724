"""Fits a logistic regression on one or two numbers. Importing scikit-learn's takes seconds."""

from typing import NamedTuple

import numpy as np
import scipy

from glassfold.ndarrays import Bools, Floats

_PENALTY = 0.01  # on the slopes, which keeps them finite if the classes can be separated
_MOST_STEPS, _TOLERANCE = 200, 1e-10


class Logistic(NamedTuple):
    slopes: Floats
    chances: Floats  # of each row's event


def fit_logistic(xs: Floats, events: Bools, weights: Floats) -> Logistic:
    """Minimise the log loss by Newton's method, halving any step that does not lower it."""
    design = np.vstack([xs.T, np.ones(len(xs))])
    penalties, signs = np.append(np.full(xs.shape[1], _PENALTY), 0), np.where(events, 1, -1)

    def loss(at: Floats) -> float:
        return float(
            penalties @ at**2 / 2 - weights @ scipy.special.log_expit(signs * (at @ design))
        )

    least = loss(best := np.zeros(len(design)))
    for _ in range(_MOST_STEPS):
        chances = scipy.special.expit(best @ design)
        gradient = design @ (weights * (chances - events)) + penalties * best
        hessian = (design * (weights * chances * (1 - chances))[None]) @ design.T
        step = np.linalg.lstsq(hessian + np.diag(penalties), gradient)[0]
        if gradient @ step < _TOLERANCE * least:
            break
        while (tried := loss(best - step)) > least:
            step /= 2
        best, least = best - step, tried
    return Logistic(best[:-1], chances)
