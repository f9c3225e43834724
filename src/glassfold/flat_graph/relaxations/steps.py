"""Linear bounds on the step functions, such as sign and floor."""

from glassfold.flat_graph.activations import ScalarFunction
from glassfold.flat_graph.boxes import Box, Numbers, Rounding

Line = tuple[Numbers, Numbers]  # a slope and an intercept
_GENTLE = 1e-3  # a line that would climb within less than this share of the box is left flat


def sloping_lines(f: ScalarFunction, x: Box, y: Box, rounding: Rounding) -> tuple[Line, Line]:
    """Return a line below a step function and one above it, for inputs in `x` and values in `y`.
    They hold too if an input next to 0 is flushed to it."""
    xp, rise, tiny = x.xp, y.upper - y.lower, rounding.tiny
    if f.shifts is not None:  # the stairs run along the diagonal
        slope, shifts = xp.where(rise > 0, xp.ones_like(rise), 0), Box(*f.shifts).widened(tiny)
        lower = xp.where(rise > 0, shifts.lower, y.lower)
        return (slope, lower), (slope, xp.where(rise > 0, shifts.upper, y.upper))

    def climb(run: Numbers) -> Numbers:
        is_long = run > _GENTLE * x.magnitude + rounding.floor
        return xp.where(is_long, rise / xp.where(is_long, run, 1), 0)

    below, above = climb(x.upper), climb(-x.lower)
    return (below, y.lower - below * tiny), (above, y.upper + above * tiny)
