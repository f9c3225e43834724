"""Makes a counterexample easier to read: nearer to a typical point, and with fewer digits."""

from collections.abc import Callable, Iterable

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats
from glassfold.verification.domain import ABSENT, Domain
from glassfold.verification.guarantees.descent import along

Test = Callable[[Floats], Bools]
_SHARES = np.linspace(0, 1, 9)


def _first_kept(domain: Domain, point: Floats, variable: int, values: Floats, test: Test) -> Floats:
    tried = domain.tied(along(point[None], variable, values))
    return np.vstack([tried[test(tried)], point])[0]


def move_toward(
    domain: Domain, root: Box, point: Floats, typical: Floats, may_move: Bools, test: Test
) -> Floats:
    """Move a counterexample toward the nearest of the `typical` points, one variable at a time, as
    far as `test` still accepts it."""
    gaps = abs(domain.ranks(typical) - domain.ranks(point[None])) / domain.sizes(root)
    nearest = gaps.sum(1).argmin()
    anchor, order = typical[nearest], np.argsort(-gaps[nearest])
    for variable in np.tile(order[may_move[order] & ~domain.is_tied[order]], 2).tolist():
        ends = anchor[variable], point[variable]
        is_number = domain.variables[variable].has_spans and ABSENT not in ends
        values = ends[0] + _SHARES[: None if is_number else 1] * (ends[1] - ends[0])
        values = domain.snap(along(point[None], variable, values), root)[:, variable]
        point = _first_kept(domain, point, variable, values, test)
    return point


def round_digits(
    domain: Domain, root: Box, point: Floats, variables: Iterable[int], test: Test
) -> Floats:
    for i in variables:
        variable, value = domain.variables[i], point[i]
        if variable.has_spans and not variable.is_whole and 0 < abs(value) < ABSENT:
            first = -int(np.floor(np.log10(abs(value)))) + 1
            near = [
                round(float(value) + way * 10.0**-places, places)
                for places in range(first, first + 9)
                for way in (0, -0.5, 0.5)
            ]
            values = np.array(near)
            is_inside = (root.lower[0, i] <= values) & (values <= root.upper[0, i])
            if len(values := values[is_inside & variable.holds(values)]):
                point = _first_kept(domain, point, i, values, test)
    return point
