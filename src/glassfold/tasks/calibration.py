"""Temperature scaling with a bias for each class (Platt, 1999; Guo et al., 2017)."""

from typing import NamedTuple

import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.precision import as_weights
from glassfold.core.primitives.affine import Rescale
from glassfold.core.primitives.weighted import Dense, precision_of
from glassfold.core.recursion import rewrite
from glassfold.core.term import Network
from glassfold.core.values import Fixed
from glassfold.ndarrays import Floats, Ints

# How far from no change a calibration is expected to be. With few rows it stays near that.
_SPREAD_OF_LOG_SCALE, _SPREAD_OF_SHIFT = 0.5, 0.2


class Calibration(NamedTuple):
    """Calibrated logits are `scale · logits + shift`. The scale is positive, so order is kept."""

    scale: float
    shift: Floats
    loss: float  # the log loss that is left


def calibration(logits: Floats, ys: Ints, weights: Floats) -> Calibration:
    """For the logits of rows that the network did not train on."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    logits, rows, shares = logits.astype(float), np.arange(len(ys)), weights / weights.sum()
    spreads = np.array([_SPREAD_OF_LOG_SCALE] + [_SPREAD_OF_SHIFT] * logits.shape[1])
    pull = 1 / (spreads**2 * len(ys))

    def penalised(at: Floats) -> tuple[float, Floats]:
        scaled = np.exp(at[0]) * logits
        logs = log_softmax(scaled + at[None, 1:], axis=1)
        erosion = np.exp(logs) * shares[:, None]
        erosion[rows, ys] -= shares
        gradient = np.append(np.vdot(erosion, scaled), erosion.sum(0))
        return pull @ at**2 / 2 - shares @ logs[rows, ys], pull * at + gradient

    limits = [(-10, 10)] * len(spreads)
    found = minimize(penalised, np.zeros(len(spreads)), jac=True, method="L-BFGS-B", bounds=limits)
    return Calibration(np.exp(found.x[0]), found.x[1:], found.fun - pull @ found.x**2 / 2)


def calibrated(net: Network, found: Calibration) -> Network:
    """A plain dense layer at the end takes the calibration in, so the network keeps its layers."""
    last = end.body if isinstance(end := net[-1], Named) else end
    if not isinstance(last, Dense) or last.bias is None or last.mutable is not None:
        return net >> Rescale(net.cod, Fixed(found.scale), Fixed(found.shift))
    weight, bias = found.scale * np.asarray(last.weight), found.scale * np.asarray(last.bias)
    weights = (as_weights(part, precision_of(last)) for part in (weight, bias + found.shift))
    changed = Dense(last.dom, last.double, last.units, *weights)  # type: ignore[arg-type]
    return net[:-1] >> rewrite(end, lambda _, node: changed if isinstance(node, Dense) else node)
