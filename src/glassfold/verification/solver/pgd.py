"""PGD, projected gradient descent (Madry et al., 2018): the search for a counterexample."""

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain
from glassfold.verification.solver import surrogates


def margins_at(ys: Floats, coefficients: Floats, constants: Floats) -> Floats:
    """Return the margins `coefficients · y + constants` of each output, as rows × margins. An
    output that is not finite gets ∞, so that it never counts as a counterexample."""
    values = np.vecdot(coefficients, ys[:, None]) + constants
    return np.where(np.isfinite(ys).all(1, keepdims=True), values, np.inf)


def attack(
    graph: FlatGraph,
    box: Box,
    clause: tuple[Floats, Floats],
    domain: Domain,
    steps: int,
    random: np.random.Generator,
    clock: Clock,
) -> tuple[Floats, Floats]:
    """Search each box for a counterexample by PGD. Return the least value found for each row's
    `clause` (a condition of the claim, whose value is the greatest of some linear functions of the
    output), and the input that gave it.

    The search starts at the best of a few random points. A token has no gradient, so it stays as it
    starts. An integer entry moves continuously, and is rounded down when the network is run.
    """
    each, least, best = np.arange(len(box.lower)), np.full(len(box.lower), np.inf), box.lower.copy()
    logs, slopes = surrogates.in_logs(graph, *clause), None
    guide = logs or graph
    if graph.steps:
        pair = np.vstack([sample(box[:1], domain, random) for _ in range(2)])
        sharpness = 2 ** random.uniform(-1, 1, (len(each), 1)).astype(graph.dtype)
        slopes = surrogates.step_slopes(graph, domain.round_down(pair), sharpness)

    def evaluate(x: Floats) -> tuple[list[Floats], Floats]:
        values = guide.values(x := domain.round_down(x))
        margins = margins_at(values[-1], *clause)
        is_better = (value := margins.max(1)) < least
        least[is_better], best[is_better] = value[is_better], x[is_better]
        return values, margins

    for _ in range(steps // 4):
        evaluate(sample(box, domain, random))
        if clock.is_up:
            break
    # Long steps find the corners, and short ones a narrow valley, so each row draws a length.
    x, momentum = best.copy(), np.zeros_like(best)
    reach = box.radius * random.choice([1, 1, 0.1], (len(box.lower), 1)).astype(x.dtype)
    for length in np.geomspace(1, 0.01, steps).tolist():
        if clock.is_up:
            break
        values, margins = evaluate(x)
        a = clause[0][each, margins.argmax(1)].astype(x.dtype)
        gradient = guide.gradient(values, a, slopes(values) if slopes else None)
        momentum = 0.5 * momentum + (gradient > 0) - (gradient < 0)
        x = np.minimum(np.maximum(x - length * reach * np.sign(momentum), box.lower), box.upper)
    return margins_at(graph.evaluate(best), *clause).max(1) if logs else least, best


def sample(box: Box, domain: Domain, random: np.random.Generator) -> Floats:
    """Draw a random point in each box. Extremes often lie on a box's faces, so points are drawn
    from a larger box and clipped."""
    spill = random.random((len(box.lower), 1))
    shares = random.random(box.lower.shape) * (1 + 2 * spill) - spill
    points = box.lower + shares * (box.upper.astype(float) - box.lower + domain.is_whole)
    for entry, values in domain.sets.items():
        first, last = (values.searchsorted(end[:, entry]) for end in (box.lower, box.upper))
        points[:, entry] = values[random.integers(first, np.maximum(first, last), endpoint=True)]
    return np.minimum(np.maximum(points, box.lower), box.upper).astype(box.lower.dtype)
