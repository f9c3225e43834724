"""Lower bounds on an ensemble of ReLU networks, by α-CROWN on all its members at once.

Arrays here are members × boxes × units.
"""

from itertools import pairwise
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE, Box, Float, end_to_end, least_over
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.bounding.crown import Centred
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.hull import Hull, LowerBound
from glassfold.verification.guarantees.bounds.lower_bounds import (
    Bounder,
    LowerBounds,
    with_forests,
    with_interval,
)
from glassfold.verification.guarantees.bounds.members import Members
from glassfold.verification.guarantees.bounds.zonotopes import (
    InnerBounds,
    Moves,
    chord_slope,
    inner_bounds,
)

_STEPS = 0.5, 0.375, 0.25, 0.25, 0.1875, 0.125, 0.0625  # of the ascent on the slopes
_MOST_BOXES, _UNITS_AT_ONCE, _SLOTS_AT_ONCE, _IN_CACHE = 128, 2**16, 2**17, 2**21


@final
class EnsembleCrown(Bounder):
    is_tight, is_quick = False, True

    def __init__(self, frontier: Frontier, members: Members) -> None:
        self.members, body = members, frontier.body
        self.tables = {dtype: members.table.astype(dtype) for dtype in (DOUBLE, body.dtype)}
        most = _UNITS_AT_ONCE // members.bias.size, _SLOTS_AT_ONCE // len(frontier.coordinates)
        self.width = max(1, min(_MOST_BOXES, *most))

    def over(self, hull: Hull, clock: Clock) -> LowerBounds:
        return _EnsembleBounds(_MemberBounds(self, hull, clock), clock)


class _Relus(NamedTuple):
    """The chords above one layer's ReLUs, and the rounding error of the layer that reads them."""

    slope: Floats
    height: Floats  # at 0
    error: Floats


class _Pass(NamedTuple):
    """The result of back-substitution."""

    constant: Floats
    costs: Floats  # boxes × slots
    on_relus: list[Floats]  # the coefficients on each layer's ReLUs


@final
class _MemberBounds:
    """The members' relaxations over some boxes."""

    def __init__(self, bounder: EnsembleCrown, hull: Hull, clock: Clock) -> None:
        self.hull, self.members, body = hull, bounder.members, hull.frontier.body
        self.dtype, self.slack = body.dtype, body.rounding.coefficient_share(body.entries)
        self.tables = {dtype: each.take(hull.vertices, 1) for dtype, each in bounder.tables.items()}
        centre, table = self._first_layer(hull.homes, DOUBLE), bounder.tables[self.dtype]
        rows = np.count_nonzero(np.diff(hull.coordinates), axis=1) - len(hull.starts) + 24
        pieces = rows.clip(8).cumsum() * self.members.bias.size // _IN_CACHE
        self.pieces = list[tuple[slice, Moves, list[InnerBounds]]]()
        for ends in pairwise(np.flatnonzero(np.diff(pieces, prepend=-1, append=-1)).tolist()):
            clock.check()
            moves = Moves(hull, boxes := slice(*ends), self.dtype)
            inner = inner_bounds(self.members, table, moves, centre[:, boxes], body.rounding)
            self.pieces.append((boxes, moves, inner))
        self.relus = list[_Relus]()
        for depth, layer in enumerate(self.members.layers):
            box = end_to_end([inner[depth].box for *_, inner in self.pieces])
            slope, sizes = chord_slope(box), body.rounding.size(np.maximum(box.upper, 0))
            own = self.slack * body.rounding.size(box.magnitude)  # the coefficients' rounding
            error = layer.error(sizes + own / layer.share) + self.slack * layer.bias_size
            self.relus.append(_Relus(slope, slope * np.maximum(-box.lower, 0) + own, error))
        self.magnitude = sizes @ layer.sizes + layer.bias_size + error  # of the outputs
        self.first_alphas = [relu.slope.round() for relu in self.relus]

    def _first_layer(self, points: Floats, dtype: Float) -> Floats:
        weights = self.hull.weights(points).astype(dtype)
        return weights @ self.tables[dtype] + self.members.bias.astype(dtype)

    def pull(self, a: Floats, alphas: list[Floats], relus: list[_Relus]) -> _Pass:
        """Carry coefficients on the members' outputs back to the variables, with the slopes
        `alphas` below the ReLUs. The result is a bound if the coefficients are float64."""
        members, constant, on_relus = self.members, np.zeros(a.shape[:2]), list[Floats]()
        for layer, relu, alpha in reversed([*zip(members.layers, relus, alphas, strict=True)]):
            constant += np.vecdot(a, layer.bias) - np.vecdot(abs(a), relu.error)
            on_relus.insert(0, a := a @ (layer.weight if a.dtype == DOUBLE else layer.native).mT)
            negative = np.minimum(a, 0)
            constant += np.vecdot(negative, relu.height)
            a = (a - negative) * alpha + negative * relu.slope
        constant += np.vecdot(a, members.bias) - np.vecdot(abs(a), members.error)
        costs = (a @ self.tables[a.dtype].mT).sum(0, float)
        return _Pass(constant.sum(0), self.hull.at_slots(costs[None])[0], on_relus)

    def best_alphas(self, a: Floats) -> list[Floats]:
        """Choose the slopes below the ReLUs by gradient ascent, in the network's dtype. The
        gradient is read off the relaxed members, at the point that attains the bound."""
        dtype, a = self.dtype, a.astype(self.dtype)
        relus = [_Relus(*(part.astype(dtype) for part in relu)) for relu in self.relus]
        alphas = [alpha.astype(dtype) for alpha in self.first_alphas]
        are_unstable = [((relu.slope > 0) & (relu.slope < 1)).astype(dtype) for relu in relus]
        trends = [np.zeros_like(alpha) for alpha in alphas]
        for length in _STEPS:
            _, costs, on_relus = self.pull(a, alphas, relus)
            z = self._first_layer(self.hull.lowest_point(costs), dtype)
            each = self.members.layers, relus, alphas, on_relus, trends, are_unstable
            for layer, relu, alpha, on_relu, trend, is_unstable in zip(*each, strict=True):
                above = relu.slope * z + relu.height
                relaxed = above + (on_relu > 0) * (alpha * z - above)
                trend *= 0.7
                trend += np.maximum(on_relu, 0) * z
                np.clip(alpha + length * is_unstable * np.sign(trend), 0, 1, out=alpha)
                z = relaxed @ layer.native + layer.bias.astype(dtype)
        return alphas

    def gains(self, on_relus: list[Floats]) -> Floats:
        """Share out what each ReLU's relaxation loses, among the variables that move its input.
        Halving a variable that has many values narrows its curves less, so it gains less."""
        gains = np.zeros(self.hull.parts.lower.shape)
        losses = [abs(a) * relu.height for a, relu in zip(on_relus, self.relus, strict=True)]
        for boxes, moves, inner in self.pieces:
            for loss, (_, widths) in zip(losses, inner, strict=True):
                shares = (loss[:, boxes] / (moves.of_box @ widths + 1e-20)).astype(self.dtype)
                own = np.vecdot(shares.take(moves.box, 1), widths).sum(0)
                gains[boxes.start + moves.box, moves.variable] += own
        return gains * (self.hull.frontier.domain.sizes(self.hull.parts).clip(2, 16) / 2) ** -0.7


@final
class _EnsembleBounds(LowerBounds):
    """Carries a linear function back through the ensemble's tail, and then through its members."""

    def __init__(self, members: _MemberBounds, clock: Clock) -> None:
        self.members, self.hull, hull = members, members.hull, members.hull
        most = np.hstack(members.magnitude)
        self.of_members, self.of_forests = slice(most.shape[1]), slice(most.shape[1], None)
        self.forest_error = hull.error[hull.frontier.of_forests]
        box = end_to_end([Box(-most, most), hull.forest_box.widened(self.forest_error)])
        self.box, self.rounding = box, Centred(0 * box.lower, members.slack * box.magnitude)
        self.tail = tighten_bounds(members.members.tail, box, {}, Effort(), clock, self)
        self.tail.shape = self.rounding  # so that a later bound leaves out its terms in the input

    def _on_members(self, a: Floats) -> Floats:
        count = len(self.members.magnitude)
        return a[:, self.of_members].reshape(len(a), count, -1).swapaxes(0, 1)

    def least(self, a: Floats) -> Floats:
        """Bound linear functions of the tail's input from below, for its inner values."""
        members, on_forests = self.members, a[..., self.of_forests]
        passes = (members.pull(self._on_members(q), members.first_alphas, members.relus) for q in a)
        least = np.array(
            [constant + self.hull.lowest(costs).sum(1) for constant, costs, _ in passes]
        )
        least += np.vecdot(on_forests, self.box[:, self.of_forests].corner(on_forests))
        return least + self.rounding.least(a)

    def corner(self, a: Floats) -> Floats:
        return self.box.corner(a)

    def under(self, coefficients: Floats, tilt: Floats | None = None) -> LowerBound:
        hull, members, tail = self.hull, self.members, self.tail
        outer = tail.crown(tail.query(len(tail.boxes) - 1, coefficients[None]))
        (a,), (constant,) = outer.concretised[0], outer.least
        on_members, on_forests = self._on_members(a), a[:, self.of_forests]
        inner = members.pull(on_members, members.best_alphas(on_members), members.relus)
        constant = constant + inner.constant - abs(on_forests) @ self.forest_error
        is_finite = np.isfinite(constant + inner.costs.sum(1))
        costs = np.where(is_finite[:, None], inner.costs, 0)
        points = hull.cheapest(costs if tilt is None else costs + tilt)
        gains = members.gains(inner.on_relus)
        bound = LowerBound(np.where(is_finite, constant, -np.inf), costs, gains, points)
        if hull.frontier.forests:
            bound = with_forests(hull, bound, on_forests, is_fixed=False)
        if tilt is not None:
            return bound
        return with_interval(hull, bound, least_over(tail.boxes[-1], coefficients[None])[0])
