"""The operations of a graph. Each bounds its result by an interval, and most also by planes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from glassfold_check.kernel.curves import CURVES, Curve
from glassfold_check.kernel.graph import Image, Node, Planes
from glassfold_check.kernel.intervals import OWN_ERROR, TINY, Bools, Box, Floats, Ints, hull
from glassfold_check.reading import Unsupported

if TYPE_CHECKING:
    from glassfold_check.kernel.parts import Parts

_CURVE_ROUNDINGS = 16  # of an activation that is not exact
ENTRYWISE, MATRIX = 3, 6  # how often a product rounds before it is added, in each kind of layer


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """Cuts its operand into rows, and gives `weight · row + bias` for each. `weight` is rows ×
    outputs × inputs, or has one matrix for all the rows."""

    weight: Floats
    bias: Floats
    roundings: int = MATRIX

    def __len__(self) -> int:
        return len(self.bias)

    def apply(self, weight: Floats, x: Floats) -> Floats:
        rows = x.reshape(-1, len(weight), weight.shape[2])
        if weight.shape[2] == 1:
            return (rows * weight[:, :, 0]).reshape(*x.shape[:-1], -1)
        return (rows.swapaxes(0, 1) @ weight.mT).swapaxes(0, 1).reshape(*x.shape[:-1], -1)

    def transposed(self, weight: Floats, a: Floats) -> Floats:
        return self.apply(weight.mT, a)

    @cached_property
    def sizes(self) -> Floats:
        return abs(self.weight)

    @cached_property
    def is_used(self) -> Floats:
        """1 for each weight that is not 0."""
        return np.sign(self.sizes)

    @cached_property
    def terms(self) -> Floats:
        """How many products each entry adds up. Adding 0 rounds nothing."""
        terms = self.apply(self.is_used, np.ones(len(self.operands[0])))
        if terms.max() > 2**20:
            raise Unsupported("a sum has too many terms")
        return terms

    @cached_property
    def _only_doubles(self) -> bool:
        """Whether it is no matrix, and every weight is a power of two, so no product rounds."""
        if self.roundings > ENTRYWISE:
            return False
        is_power = (np.frexp(self.sizes)[0] == 0.5) & (self.sizes > 1e-30)
        return bool(np.all(is_power | (self.sizes == 0)))

    @cached_property
    def constant_error(self) -> Floats:
        """The rounding of the bias, and a flush to 0 of each operand, product and sum."""
        flushes = self.apply(self.sizes, np.ones(len(self.operands[0]))) + 2 * self.terms + 1
        return abs(self.bias - self.rounding.held(self.bias)) + 2 * self.rounding.tiny * flushes

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        """Each addition errs by at most one rounding of its result. In any order, no partial sum
        is larger than all the positive terms or all the negative ones, which is at most the mean of
        the terms' `size` and the size of the whole sum."""
        (x,), rounding, most_terms = xs, self.rounding, self.terms.max()
        if self._only_doubles and most_terms <= 1 and not self.bias.any():
            y = hull(self.apply(self.weight, x.lower), self.apply(self.weight, x.upper))
            small = rounding.tiny * (1 + self.sizes.max())
            return Image(y.flushed(small), small, y.size)
        x_size, centre = x.size, self.apply(self.weight, x.centre) + self.bias
        radius, products = self.apply(self.sizes, x.radius), self.apply(self.sizes, x_size)
        size, share = products + abs(self.bias), None
        error = self.constant_error + (OWN_ERROR + 2.0**-52 * self.terms) * size
        if rounding.unit:
            if not self._only_doubles:  # a weight may be flushed to 0 too
                error += rounding.share(self.roundings) * products
                error += rounding.tiny * x_size.sum(1, keepdims=True)
            live = self.apply(self.is_used, np.sign(x_size)) if most_terms > 2 else self.terms
            additions = np.maximum(live - (self.bias == 0), 0)
            growth = 1 / (1 - 1.5 * (most_terms + 1) * rounding.unit)  # errors are rounded too
            share = np.where(additions > 1, additions / 2, additions) * (rounding.unit * growth)
            error = growth * error + (additions > 1) * share * size
            radius += share * (abs(centre) + radius + error) / (1 - share)
        elif not self.bias.any():
            error *= x_size.any(1, keepdims=True)  # so a change of exactly 0 stays so
        radius += error
        return Image(Box(centre - radius, centre + radius), error, size, share)

    def reads(self, xs: list[Bools]) -> Bools:
        return self.apply(self.is_used, 1.0 * xs[0]) > 0


def _lines(curve: Curve, x: Box, slopes: Floats | None) -> Planes:
    """Bound a curve by two lines. Each is parallel to the chord or to the tangent at the middle,
    whichever is closer there."""
    if curve is CURVES["relu"]:  # the same, in closed form
        top, bottom = np.maximum(x.upper, 0), np.maximum(-x.lower, 0)
        above, below = top / np.maximum(top + bottom, TINY), 1.0 * (top > bottom)
        if slopes is not None:
            below = np.where(np.isnan(slopes), below, slopes.clip(0, 1))
        high = np.maximum(above * bottom, (1 - above) * top) * (1 + OWN_ERROR)
        return Planes([below], [above], np.zeros(top.shape), high)
    middle, width = x.centre, x.upper - x.lower
    tangent, rise = curve.slope(middle), curve.value(x.upper) - curve.value(x.lower)
    chord = np.divide(rise, width, tangent.copy(), where=width > 1e-9 * x.size)
    chord = chord if curve.has_slope_at else chord.clip(-2, 2)
    given = [] if slopes is None else [np.where(np.isnan(slopes), tangent, slopes)]
    first, second, *third = curve.offsets(x, [chord, tangent, *given])
    lead = (tangent - chord) * middle
    is_higher, is_lower = second.lower + lead >= first.lower, second.upper + lead < first.upper
    below, low = np.where(is_higher, [tangent, second.lower], [chord, first.lower])
    above, high = np.where(is_lower, [tangent, second.upper], [chord, first.upper])
    if slopes is not None:
        below, low = np.where(np.isnan(slopes), [below, low], [slopes, third[0].lower])
    return Planes([below], [above], low, high)


def _is_bent(curve: Curve, x: Box) -> Bools:
    if curve.bend:
        return x.lower < x.upper
    return np.any([(x.lower < kink) & (kink < x.upper) for kink in curve.turns], axis=0)


@dataclass(frozen=True, eq=False)
class Activation(Node):
    """Applies a curve to each entry."""

    curve: Curve

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        y = self.curve.image(xs[0])
        if self.curve.is_exact:
            return Image(y.flushed(self.rounding.tiny), self.rounding.tiny)
        scale = 1 + y.size + (xs[0].size if self.curve is CURVES["silu"] else 0)
        scale *= 1 + xs[0].size if self.curve is CURVES["exp"] else 1
        error = (self.rounding.share(_CURVE_ROUNDINGS) + OWN_ERROR) * scale
        return Image(y.widened(error), error, y.size)

    def planes(self, xs: list[Box], slopes: Floats | None) -> Planes:
        return _lines(self.curve, xs[0], slopes)

    def loose(self, xs: list[Box]) -> list[tuple[Ints, Bools]]:
        return [(self.operands[0], _is_bent(self.curve, xs[0]))]


@dataclass(frozen=True, eq=False)
class Max(Node):
    """Gives `q + f(p − q)`, from the operands `p − q`, `p` and `q`. With ReLU that is the greater
    of p and q, and with softplus their log-sum-exp. A split of `p − q` at 0 is a proof by cases."""

    curve: Curve

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        lead, p, q = xs
        if self.curve.bend:
            y = Box(np.logaddexp(p.lower, q.lower), np.logaddexp(p.upper, q.upper))
            return Image(y.widened(OWN_ERROR * (1 + y.size)))
        upper = np.where(lead.upper <= 0, q.upper, np.maximum(p.upper, q.upper))
        y = Box(np.maximum(p.lower, q.lower), np.where(lead.lower >= 0, p.upper, upper))
        return Image(y.flushed(self.rounding.tiny), self.rounding.tiny)

    def planes(self, xs: list[Box], slopes: Floats | None) -> Planes:
        (below,), (above,), low, high = _lines(self.curve, xs[0], slopes)
        return mixture(1, below, above, low, high, xs[2])

    def loose(self, xs: list[Box]) -> list[tuple[Ints, Bools]]:
        return [(self.operands[0], _is_bent(self.curve, xs[0]))]


def mixture(unused: int, below: Floats, above: Floats, low: Floats, high: Floats, q: Box) -> Planes:
    """Return the planes `m·p + (1 − m)·q + offset`, for a node whose last operands are p and q."""
    zeros, margin = [np.zeros(below.shape)] * unused, OWN_ERROR * q.size
    low, high = low - margin * abs(1 - below), high + margin * abs(1 - above)
    return Planes([*zeros, below, 1 - below], [*zeros, above, 1 - above], low, high)


@dataclass(frozen=True, eq=False)
class Product(Node):
    """Multiplies its two operands, entry by entry."""

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        p, q = xs
        y = hull(p.lower * q.lower, p.lower * q.upper, p.upper * q.lower, p.upper * q.upper)
        flushes = self.rounding.tiny * (1 + p.size + q.size) * (p.size != 0) * (q.size != 0)
        error = (self.rounding.share(1) + OWN_ERROR) * y.size + flushes
        return Image(y.widened(error), error, y.size)

    def planes(self, xs: list[Box], slopes: Floats | None) -> Planes:
        """A product of two differences from the centres is at most the product of the radii."""
        p, q = xs
        middle, height = -p.centre * q.centre, p.radius * q.radius + OWN_ERROR * p.size * q.size
        return Planes([q.centre, p.centre], [q.centre, p.centre], middle - height, middle + height)

    def loose(self, xs: list[Box]) -> list[tuple[Ints, Bools]]:
        both_vary = (xs[0].lower < xs[0].upper) & (xs[1].lower < xs[1].upper)
        return [(operand, both_vary) for operand in self.operands]


@dataclass(frozen=True, eq=False)
class Polyline(Node):
    """Functions of one variable. Each is within `error` of the straight lines that join its
    `values` at the variable's vertices."""

    variable: int
    values: Floats  # vertices × entries
    error: Floats

    def __len__(self) -> int:
        return self.values.shape[1]

    @cached_property
    def size(self) -> Floats:
        return abs(self.values).max(0)

    @cached_property
    def allowance(self) -> Floats:
        """The error, with that of interpolating."""
        return self.error + OWN_ERROR * self.size

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        values = parts.at_slots(self)
        y = Box(values.min(1), values.max(1)) if values.shape[1] > 1 else hull(values[:, 0])
        return Image(y.widened(self.allowance), self.allowance, self.size)
