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

# The priors' standard deviations. With few rows they keep the calibration near the identity.
_SPREAD_OF_LOG_SCALE, _SPREAD_OF_SHIFT = 0.5, 0.2


class TemperatureScaling(NamedTuple):
    """Calibrated logits are `scale · logits + shift`. The scale is positive, so order is kept."""

    scale: float
    shift: Floats
    loss: float  # the log loss after calibration


def fit_calibration(logits: Floats, ys: Ints, weights: Floats) -> TemperatureScaling:
    """Fit temperature scaling to the logits of rows that the network did not train on."""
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
    result = minimize(penalised, np.zeros(len(spreads)), jac=True, method="L-BFGS-B", bounds=limits)
    return TemperatureScaling(
        np.exp(result.x[0]), result.x[1:], result.fun - pull @ result.x**2 / 2
    )


def apply_calibration(net: Network, scaling: TemperatureScaling) -> Network:
    """Return the network with its logits calibrated, within its last layer if that is dense."""
    last = end.body if isinstance(end := net[-1], Named) else end
    if not isinstance(last, Dense) or last.bias is None or last.mutable is not None:
        return net >> Rescale(net.cod, Fixed(scaling.scale), Fixed(scaling.shift))
    weight, bias = scaling.scale * np.asarray(last.weight), scaling.scale * np.asarray(last.bias)
    weights = (as_weights(part, precision_of(last)) for part in (weight, bias + scaling.shift))
    changed = Dense(last.dom, last.double, last.units, *weights)  # type: ignore[arg-type]
    return net[:-1] >> rewrite(end, lambda _, node: changed if isinstance(node, Dense) else node)
