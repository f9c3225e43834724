"""The distance by which a counterfactual is measured."""

from typing import NamedTuple

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.domain import ABSENT
from glassfold.verification.guarantees.bounds.hull import Hull

CHARGE, SURCHARGE = 1.0, 10.0


class Metric(NamedTuple):
    """A distance from the point `origin`, which is a sum over the variables that change.

    Each adds `CHARGE`, and its change divided by its scale. A change of category (a scale of 0), or
    to or from a missing value, has the size 1. A change against the variable's direction adds
    `SURCHARGE` too. A variable whose scale is ∞ is not counted, and a point with more than
    `most_changes` is infinitely far.

    Each term is concave on either side of the origin. So it is never below its interpolation
    between breakpoints, if the origin is one of them, and the lower bounds rely on that.
    """

    origin: Floats
    scales: Floats
    directions: Floats  # 1 where a variable should only rise, −1 only fall, and otherwise 0
    most_changes: float = np.inf

    def each(self, coordinates: Floats, variables: Ints | slice = slice(None)) -> Floats:
        origin, scales = self.origin[None, variables], self.scales[None, variables]
        is_number = (scales > 0) & (coordinates != ABSENT) & (origin != ABSENT)
        sizes = np.where(is_number, abs(coordinates - origin) / np.where(is_number, scales, 1), 1)
        sizes += CHARGE + SURCHARGE * self.is_against(coordinates, variables)
        return np.where((coordinates != origin) & (scales < np.inf), sizes, 0)

    def is_against(self, coordinates: Floats, variables: Ints | slice = slice(None)) -> Bools:
        origin, directions = self.origin[None, variables], self.directions[None, variables]
        is_present = (coordinates != ABSENT) & (origin != ABSENT)
        return is_present & ((coordinates - origin) * directions < 0)

    def __call__(self, points: Floats) -> Floats:
        each = self.each(points)
        return np.where(self.changes_left(each) < 0, np.inf, each.sum(1))

    def at(self, point: Floats) -> float:
        return float(self(point[None])[0])

    def of_slots(self, hull: Hull) -> Floats:
        return self.each(hull.coordinates, hull.owners)

    def changes_left(self, terms: Floats) -> Floats:
        """Return how many more variables may change, given each one's term of the distance."""
        return self.most_changes - np.count_nonzero(terms, axis=-1)
