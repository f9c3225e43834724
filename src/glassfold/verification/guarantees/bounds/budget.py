"""Where to split a box, in the search for a forest's nearest counterfactual."""

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Floats
from glassfold.verification.domain import ABSENT, Domain
from glassfold.verification.guarantees.bounds.hull import Ball
from glassfold.verification.guarantees.bounds.metric import Metric

_EAGERNESS = 2.0  # how much cuts that use up distance are favoured over those at conflicts


def nearest_in(domain: Domain, metric: Metric, box: Box) -> Floats:
    """Return the domain's point in each box that is nearest to the metric's origin. The box's last
    value is tried too, since a blank may be nearer than any number."""
    origin = metric.origin[None]
    tried = np.array([domain.snap(origin, box), domain.snap(origin, box, True), box.upper])
    return np.take_along_axis(tried, np.argmin([*map(metric.each, tried)], axis=0)[None], 0)[0]


def affordable_moves(
    ball: Ball, metric: Metric, ends: Box, pulls: Floats, room: Floats
) -> tuple[Floats, Floats, Floats]:
    """Find cuts for the boxes whose least leaves, all together, are too far away.

    Those leaves lie at `ends.upper`, and each box's nearest point is `ends.lower`. A cut halfway
    between takes some of its variable's `pulls` from the near half, and in the far half less
    distance is left for the others. A variable that may still stay as it is gets its cut at once,
    since any change is charged. Return each cut's gain and place, and a point to try: it makes
    the moves that pull most for their distance, while they fit in the `room`.
    """
    nearest: Floats = ends.lower
    wanted: Floats = ends.upper
    forests = ball.frontier.forests
    costs = metric.each(wanted) - metric.each(nearest)
    shares = (costs / room[:, None]).clip(0, 1) * (costs.sum(1) > room)[:, None]
    is_leaving = (metric.each(nearest) == 0) & (costs > 0)
    left = metric.changes_left(metric.each(nearest))[:, None]
    is_over = is_leaving & (is_leaving.sum(1, keepdims=True) > left)
    shares = np.maximum(shares, is_over / left.clip(1))
    others = np.sum(pulls * (shares > 0), axis=1, keepdims=True) - pulls
    gains = _EAGERNESS * np.sqrt(pulls * others.clip(0) * shares)

    is_number = (metric.scales[None] > 0) & (np.maximum(nearest, wanted) != ABSENT) & ~is_leaving
    middle, goal = map(forests.cell_around, (np.where(is_number, ends.centre, nearest), wanted))
    upward = np.minimum(middle.upper, np.nextafter(goal.lower, -np.inf))
    downward = np.maximum(np.nextafter(middle.lower, -np.inf), goal.upper)

    order, is_made = np.argsort(-pulls / (costs + 1e-300), axis=1), np.zeros(costs.shape, bool)
    fits = np.cumsum(np.take_along_axis(costs, order, 1), axis=1) <= room[:, None]
    fits &= np.cumsum(np.take_along_axis(is_leaving, order, 1), axis=1) <= left
    np.put_along_axis(is_made, order, fits, 1)
    cuts = np.select([wanted > nearest, wanted <= nearest], [upward, downward])
    return gains, cuts, np.where(is_made, wanted, nearest)
