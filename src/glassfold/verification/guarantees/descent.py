"""Searches a domain for a counterexample, by many local searches side by side.

This is PGD's counterpart for categorical and piecewise-linear inputs. A step moves some variables
toward the breakpoints that the gradient favours, or toward values drawn at random, and is kept if
it lowers the loss.
"""

from collections.abc import Callable

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.hull import Hull


def sample_points(hull: Hull, random: np.random.Generator) -> Floats:
    """Draw a random point from each of the hull's boxes. About half the coordinates are put at
    breakpoints of the network's per-variable functions, where extremes tend to lie."""
    domain, parts = hull.frontier.domain, hull.parts
    counts = np.diff(hull.starts, append=len(hull.owners))
    slots = hull.starts[None] + random.integers(counts, size=parts.lower.shape)
    vertices, is_even = np.take_along_axis(hull.coordinates, slots, 1), random.random(slots.shape)
    return domain.tied(np.where(is_even < 0.5, domain.sample(parts, random), vertices))


def descend(
    hull: Hull,
    points: Floats,
    loss: Callable[[Floats], Floats],
    downhill: Callable[[Floats], Floats],
    steps: int,
    random: np.random.Generator,
    clock: Clock,
) -> Floats:
    """Lower the `loss` from each starting point by local search within its box, and return the
    final points. `downhill` maps each point to one to move toward, chosen by the gradient."""
    domain, parts, (count, width) = hull.frontier.domain, hull.parts, points.shape
    is_free, least = (parts.lower < parts.upper) & ~domain.is_tied[None], loss(points)
    for step in range(steps):
        if clock.is_up:
            break
        targets = sample_points(hull, random) if step % 2 else downhill(points)
        turns = np.where(is_free & (targets != points), random.random((count, width)), 2)
        rate = random.random((count, 1)) ** 2 * (2 / width if step % 2 else 1 - step / steps)
        moves = turns <= np.maximum(rate, turns.min(1, keepdims=True)).clip(None, 1)
        # Long steps find the corners, and short ones a narrow valley.
        lengths = 10 ** random.uniform(-3, 3, (count, 1)).clip(None, 0)
        near = np.where(lengths == 1, targets, points + lengths * (targets - points))
        tried = np.where(moves, domain.snap(near, parts, targets > points), points)
        losses = loss(tried := domain.tied(tried))
        points, least = np.where((losses < least)[:, None], tried, points), np.fmin(losses, least)
    return points


def along(points: Floats, variable: int, values: Floats) -> Floats:
    """Return a copy of each point for each of the `values`, with `variable` set to that value."""
    repeated = np.repeat(points, len(values), 0)
    repeated[:, variable] = np.tile(values, len(points))
    return repeated
