"""PGD, projected gradient descent (Madry et al., 2018): the search for a counterexample."""

from collections.abc import Callable

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.verification.boxes import Box
from glassfold.verification.clock import Clock
from glassfold.verification.graph.dag import Graph


def margins_at(ys: Floats, coefficients: Floats, constants: Floats) -> Floats:
    """Rows × margins. Infinite where the output is not finite, since that refutes nothing."""
    values = np.vecdot(coefficients, ys[:, None]) + constants
    return np.where(np.isfinite(ys).all(1, keepdims=True), values, np.inf)


def attack(
    graph: Graph,
    box: Box,
    start: Floats,
    clause: tuple[Floats, Floats],
    snapped: Callable[[Floats], Floats],
    steps: int,
    clock: Clock,
) -> tuple[Floats, Floats]:
    """For each row, the least value of its clause that is met, and the input there.

    A token has no gradient, so it stays as it starts. A whole number moves freely, and is `snapped`
    where the network is run.
    """
    x, trend, rows = start, np.zeros_like(start), np.arange(len(start))
    least, best, radius = np.full(len(start), np.inf), start.copy(), box.radius
    for length in np.geomspace(1, 0.01, steps).tolist():
        tried = snapped(x)
        values = graph.values(tried)
        margins = margins_at(values[-1], *clause)
        is_better = (found := margins.max(1)) < least
        least[is_better], best[is_better] = found[is_better], tried[is_better]
        if clock.is_up:
            break
        gradient = graph.gradient(values, clause[0][rows, margins.argmax(1)].astype(x.dtype))
        trend = 0.5 * trend + (gradient > 0) - (gradient < 0)
        x = np.minimum(np.maximum(x - length * radius * np.sign(trend), box.lower), box.upper)
    return least, best
