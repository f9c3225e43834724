"""Lists the points of a domain that are nearest to a metric's origin."""

import numpy as np

from glassfold.ndarrays import Floats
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


def nearest_points(
    domain: Domain, metric: Metric, radius: float, most: int
) -> tuple[Floats, Floats, float]:
    """List up to `most` points that are nearer than `radius`, the nearest first. Return them, their
    distances, and a distance below which no point of the domain was left out."""
    points, distances, changes = metric.origin[None], np.zeros(1), np.zeros(1)
    for i in np.flatnonzero(~domain.is_tied).tolist():
        variable, origin = domain.variables[i], metric.origin[i]
        values = _nearest_values(variable, origin, most)
        if not variable.is_whole:  # fractions cannot be listed, so the list stops short of them
            spans = np.array(variable[:2])[:, variable.starts < variable.stops]
            inner = np.clip(origin, *spans)
            radius = metric.each(inner[:, None], np.array([i])).min(initial=radius)
        costs = metric.each(values[:, None], np.array([i]))[:, 0]
        # The k-th nearest value needs only the most / k nearest points, and one to mark the end.
        order = np.argsort(costs, kind="stable")
        values, costs = values[order], costs[order]
        is_open = changes < metric.most_changes
        groups = (np.arange(len(points)), costs == 0), (np.flatnonzero(is_open), costs > 0)
        olds, news = [], []
        for rows, is_used in groups:
            counts = np.minimum(len(rows), most // np.arange(1, is_used.sum() + 1) + 1)
            olds.append(rows[np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)])
            news.append(np.repeat(np.flatnonzero(is_used), counts))
        old, new = np.concatenate(olds), np.concatenate(news)
        order = np.argsort(totals := distances[old] + costs[new], kind="stable")
        radius = totals[order[most:]].min(initial=radius)
        kept = order[totals[order] < radius]
        points, distances = points[old[kept]], totals[kept]
        points[:, i], changes = values[new[kept]], changes[old[kept]] + (costs[new[kept]] > 0)
    return domain.tied(points), distances, float(radius)
