"""Lists the points of a domain that are nearest to a metric's origin."""

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification.domain import ABSENT, Domain, Variable
from glassfold.verification.guarantees.bounds.metric import Metric


def _nearest_values(variable: Variable, origin: float, most: int) -> Floats:
    """Return at least the `most` nearest values on each side of the origin. Of an interval of
    fractions, return only the ends."""
    values = [variable.ends]
    for start, stop in zip(variable.starts, variable.stops, strict=True):
        if variable.is_whole and start < stop:
            middle = start if origin == ABSENT else np.clip(np.rint(origin), start, stop)
            values.append(np.clip(middle + np.arange(-most - 1, most + 2), start, stop))
    return np.unique(np.concatenate(values))


def _pairs(rows: Ints, values: Ints, most: int) -> Ints:
    """Pair rows with values, both sorted by distance, so as to include the `most` + 1 nearest
    pairs. For that, the k-th value needs only the first `most` / k rows, and one more."""
    counts = np.minimum(len(rows), most // np.arange(1, len(values) + 1) + 1)
    firsts = np.repeat(counts.cumsum() - counts, counts)
    return np.array([rows[np.arange(len(firsts)) - firsts], np.repeat(values, counts)])


def nearest_points(
    domain: Domain, metric: Metric, radius: float, most: int
) -> tuple[Floats, Floats, float]:
    """List up to `most` points that are nearer than `radius`, the nearest first. Return them, their
    distances, and a distance below which no point of the domain was left out.

    The variables are added one at a time, and only the nearest combinations so far are kept.
    """
    distances, changes, added = np.zeros(1), np.zeros(1), []
    for i in np.flatnonzero(~domain.is_tied).tolist():
        variable, origin = domain.variables[i], metric.origin[i]
        if not variable.is_whole:  # fractions cannot be listed, so the list stops short of them
            inner = np.clip(origin, variable.starts, variable.stops)[
                variable.starts < variable.stops
            ]
            radius = metric.each(inner[:, None], np.array([i])).min(initial=radius)
        values = _nearest_values(variable, origin, most)
        costs = metric.each(values[:, None], np.array([i]))[:, 0]
        order, is_open = np.argsort(costs), changes < metric.most_changes
        staying = _pairs(np.arange(len(changes)), order[costs[order] == 0], most)
        moving = _pairs(np.flatnonzero(is_open), order[costs[order] > 0], most)
        old, new = np.hstack([staying, moving])
        near = np.flatnonzero((totals := distances[old] + costs[new]) < radius)
        near = near[np.argsort(totals[near], kind="stable")]
        radius = totals[near[most:]].min(initial=radius)
        near = near[totals[near] < radius]
        distances, changes = totals[near], changes[old[near]] + (costs[new[near]] > 0)
        added.append((i, old[near], values[new[near]]))
    points, rows = np.zeros((len(distances), len(domain))), np.arange(len(distances))
    for i, parents, values in reversed(added):
        points[:, i], rows = values[rows], parents[rows]
    return domain.tied(points), distances, float(radius)
