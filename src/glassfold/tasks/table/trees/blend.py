"""Blends two kinds of boosted trees and perhaps an ensemble of networks, with weights that are
fitted to their held-out predictions. This is stacking (Wolpert, 1992; Breiman, 1996)."""

import functools

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from glassfold.core.composition import named
from glassfold.core.primitives.affine import Rescale
from glassfold.core.values import Fixed
from glassfold.core.wiring import graph
from glassfold.data.schema.targets import Classes
from glassfold.ndarrays import Floats
from glassfold.progress import Show
from glassfold.tasks.calibration import fit_calibration
from glassfold.tasks.table.networks.bagging import TrainedEnsemble
from glassfold.tasks.table.trees.boosting import Booster, ExtraTreeBooster, HistogramBooster
from glassfold.tasks.table.trees.forests import FEW_CLASSES, TWO_LOGITS, Part, TableTrees

_ROUNDS_AN_EPOCH = 10
_MOST_FOR_EXTRA = 80_000  # cells times outputs. Past this, extra trees cost more than they gain
_SHARE = 1.5  # the ensemble's usual weight, over that of one kind of trees
_SPREAD = 0.15  # the standard deviation of a weight's prior
_LEAST_WEIGHT = 0.05
_MOST_RATIO = 4


def train_forest(trees: TableTrees, epochs: int | None, show: Show) -> TrainedEnsemble:
    """Train a blend of trees alone."""
    parts = _grow(trees, epochs, show)
    _, part = _stack(trees, parts, np.ones(len(parts)))
    held_out = _as_outputs(trees, part.held_out), trees.held
    return TrainedEnsemble(trees.network(part), None, held_out, [], [])


def blend(
    ensemble: TrainedEnsemble, trees: TableTrees, is_positive: bool, epochs: int | None, show: Show
) -> TrainedEnsemble:
    """Return the weighted sum of an ensemble and some trees, without any part of little weight.

    If the ensemble's predictions are always positive, so that ratios matter, trees are left out too
    unless every held-out prediction of theirs is within a small factor of the ensemble's.
    """
    outputs, places = ensemble.held_out[0], ensemble.held_out[1].searchsorted(trees.held)
    zs = (np.diff(outputs) if trees.target.outputs == 2 else outputs)[places]
    parts = _grow(trees, epochs, show) if trees.units <= FEW_CLASSES else []
    if is_positive:
        low, high = zs / _MOST_RATIO, zs * _MOST_RATIO
        parts = [part for part in parts if np.all((low < part.held_out) & (part.held_out < high))]
    if not parts:
        return ensemble
    network = Part([], np.zeros(trees.units), zs)
    (weight, *_), part = _stack(trees, [network, *parts], np.array([_SHARE] + [1] * len(parts)))
    if not part.trees:
        return ensemble
    net, held_out = trees.network(part), (_as_outputs(trees, part.held_out), trees.held)
    if not weight:
        return TrainedEnsemble(net, None, held_out, ensemble.history, [])
    weighted = ensemble.net >> Rescale(net.cod, Fixed(weight), Fixed(0.0))
    smooth, steps, ambiguity = named("network", weighted), named("trees", net), ensemble.ambiguity
    return ensemble._replace(
        net=graph(lambda row: smooth(row) + steps(row)).init(net.dom),
        held_out=held_out,
        ambiguity=ambiguity and (lambda at: weight**2 * ambiguity(places[at])),
    )


def _grow(trees: TableTrees, epochs: int | None, show: Show) -> list[Part]:
    kinds: list[type[Booster]] = [HistogramBooster]
    if trees.cells * trees.units <= _MOST_FOR_EXTRA and trees.units <= FEW_CLASSES:
        kinds.append(ExtraTreeBooster)
    return [trees.boost(kind, show, epochs and _ROUNDS_AN_EPOCH * epochs) for kind in kinds]


def _as_outputs(trees: TableTrees, zs: Floats) -> Floats:
    return zs * TWO_LOGITS[None] if trees.target.outputs == 2 else zs


def _stack(trees: TableTrees, parts: list[Part], shares: Floats) -> tuple[list[float], Part]:
    """Return a factor for each part, and the sum of the parts times their factors. For classes, the
    parts are calibrated before they are weighed, and so is their sum."""
    ys, weights = trees.rows.ys[trees.held], trees.weights[trees.held]
    each = np.array([_as_outputs(trees, part.held_out) for part in parts])
    shift: Floats = np.zeros(trees.units)
    if isinstance(trees.target, Classes):
        fits = [fit_calibration(logits, ys, weights) for logits in each]
        scales, shifts = np.array([f.scale for f in fits]), np.array([f.shift for f in fits])
        mixture = choose_weights(
            each * scales[:, None, None] + shifts[:, None], ys, weights, shares
        )
        scale, shift, _ = fit_calibration(np.tensordot(mixture * scales, each, 1), ys, weights)
        factors, shift = scale * mixture * scales, np.diff(shift) if trees.units == 1 else shift
    else:
        factors = choose_weights(each, ys, weights, shares)
    kept = (part.times(factor) for part, factor in zip(parts, factors, strict=True) if factor)
    return factors.tolist(), functools.reduce(Part.plus, kept, Part([], shift, shift[None]))


def choose_weights(each: Floats, ys: np.ndarray, weights: Floats, shares: Floats) -> Floats:
    """Return the most probable weights of some predictors, which are positive or 0 and add up to 1.

    `each` is predictors × rows × outputs, where one output is a quantity and more are logits. The
    prior pulls the weights towards `shares`, so few rows move them little.
    """
    count, usual = weights.sum() ** 2 / (weights @ weights), np.divide(shares, np.sum(shares))

    def loss(mixture: Floats) -> float:
        zs = np.tensordot(mixture, each, 1)
        if zs.shape[1] == 1:
            fit = np.log(np.average((zs[:, 0] - ys) ** 2, weights=weights) + 1e-300) / 2
        else:
            fit = -np.average(log_softmax(zs, axis=1)[np.arange(len(ys)), ys], weights=weights)
        return float(fit + np.sum((mixture - usual) ** 2) / (2 * _SPREAD**2 * count))

    whole, limits = {"type": "eq", "fun": lambda w: w.sum() - 1}, [(0, 1)] * len(each)
    found = minimize(loss, usual, method="SLSQP", bounds=limits, constraints=whole, tol=1e-9).x
    found = np.where(found < _LEAST_WEIGHT, 0, found)
    return found / found.sum()
