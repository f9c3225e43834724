"""Bounds a directional derivative by α-CROWN on its own graph (Zhang et al., 2019, RecurJac; Shi et
al., 2022).

That graph is the network's, followed by a *tangent* for each node. So back-substitution tightens
each inner tangent too, and a curved activation's slope is bounded by lines in its input, which lets
the slopes of different units cancel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import final

import numpy as np

from glassfold.flat_graph.activations import ScalarFunction
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.differences import with_bias
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.linear_maps import IdentityMap
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineMaps,
    AffineOp,
    EntrywiseOp,
    GatherOp,
    LinearTerm,
    Operation,
    ProductOp,
)
from glassfold.flat_graph.relaxations import curves, planes
from glassfold.flat_graph.relaxations.planes import Alpha, Planes, Relaxation, Slopes
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.alpha_crown import Effort, optimise_dual, tighten_bounds
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.bounds.derivatives import bound_tangent, least_slope
from glassfold.verification.guarantees.bounds.hull import Hull

_CELLS = np.linspace(0, 1, 13)[:, None, None]  # of an interval, in each of which a slope is bounded
_ASCENT_STEPS = 4


def slope_lines(f: ScalarFunction, x: Box) -> tuple[Box, Floats, Box]:
    """Return bounds on `f'(x)`, a tilt, and bounds on `f'(x) − tilt · x`."""
    marks = x.between(_CELLS)
    marks[-1] = x.upper
    cells = Box(marks[:-1], marks[1:])
    slopes, run = curves.bound_slope(f, cells), cells.centre[-1] - cells.centre[0]
    tilt = (slopes.centre[-1] - slopes.centre[0]) / np.where(run > 0, run, np.inf)
    lower, upper = (
        slopes.lower - tilt * cells.corner(-tilt),
        slopes.upper - tilt * cells.corner(tilt),
    )
    return Box(slopes.lower.min(0), slopes.upper.max(0)), tilt, Box(lower.min(0), upper.max(0))


@final
class ActivationTangentOp(EntrywiseOp):
    """Computes `f'(x) · t`, from an activation's input `x` and its tangent `t`."""

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.function.derivative(xs[0]) * xs[1]

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        raise NotImplementedError("A tangent is only bounded.")

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return planes.bound_product(curves.bound_slope(self.function, xs[0]), xs[1], rounding)

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        """Blend the chords, which hold for any slope in its interval, with McCormick's planes, in
        which the slope is replaced by its lines."""
        (x, t), none = xs, np.zeros_like(xs[0].lower)
        if self.function.kinks:  # a line follows a jump in the slope too poorly to help
            slopes = curves.bound_slope(self.function, x)
        else:
            slopes, tilt, rest = slope_lines(self.function, x)
        (below, above), height = planes.relax_scaling(slopes, t)
        size = 3 * slopes.magnitude * t.magnitude
        chords = Planes(Slopes((none, below), (none, above)), Box(-height, height), size)
        if self.function.kinks:
            return Relaxation(lambda _: chords)
        product = planes.relax_product(slopes, t, rounding)
        size = size + 3 * t.magnitude * (rest.magnitude + abs(tilt) * x.magnitude)

        def mixed(alpha: Alpha) -> Planes:
            is_tilted, corner = alpha
            ((down, under), (up, over), _), offset, _ = product.planes((corner, corner))
            lower = offset.lower + down * rest.corner(down)
            upper = offset.upper + up * rest.corner(-up)
            both = Slopes(
                (is_tilted * down * tilt, np.where(is_tilted, under, below)),
                (is_tilted * up * tilt, np.where(is_tilted, over, above)),
            )
            return Planes(both, Box(*np.where(is_tilted, [lower, upper], [-height, height])), size)

        start = rest.radius < slopes.radius / 2, 0.5
        return Relaxation(mixed, start, others=lambda: [(False, 0), (True, 0), (True, 1)])


class _IntervalOp(Operation):
    """A node of which only the interval is known."""

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        raise NotImplementedError("A tangent is only bounded.")

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        raise NotImplementedError("A tangent is only bounded.")


@final
@dataclass(frozen=True, eq=False)
class _DirectionOp(_IntervalOp):
    box: Box

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return self.box


@final
@dataclass(frozen=True, eq=False)
class _OtherTangentOp(_IntervalOp):
    """Its operands are the `node`, the node's operands, and their tangents."""

    node: Operation

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        (y, *rest), count = xs, len(self.node.sources)
        return bound_tangent(self.node, rest[:count], y, rest[count:])


@final
class DerivativeGraph:
    def __init__(self, graph: FlatGraph) -> None:
        self.graph, self.added = graph, list[Operation]()
        tangents = [len(graph.nodes)]  # the direction, which is put there for each bound
        for i, node in list(enumerate(graph.nodes))[1:]:
            tangents.append(self._tangent(i, node, tuple(tangents[s] for s in node.sources)))

    def _add(self, node: Operation) -> int:
        self.added.append(node)
        return len(self.graph.nodes) + len(self.added)

    def _tangent(self, i: int, node: Operation, ts: tuple[int, ...]) -> int:
        zeros = np.zeros(node.size)
        if isinstance(node, GatherOp):
            return self._add(replace(node, sources=ts))
        if isinstance(node, AffineOp):
            return self._add(replace(with_bias(node, zeros), sources=ts))
        if isinstance(node, ActivationOp) and not node.function.is_step:
            return self._add(ActivationTangentOp((*node.sources, *ts), node.size, node.function))
        if isinstance(node, ProductOp):
            pairs = zip(node.sources, ts[::-1], strict=True)
            both = tuple(self._add(ProductOp(pair, node.size)) for pair in pairs)
            maps, share = AffineMaps(*[IdentityMap(np.ones(1))] * 3), self.graph.rounding.share(8)
            return self._add(AffineOp(both, node.size, maps, zeros, zeros, zeros, 2, share))
        return self._add(_OtherTangentOp((i, *node.sources, *ts), node.size, node))

    def least_slope(self, hull: Hull, direction: Box, coefficients: Floats, clock: Clock) -> Floats:
        """Bound the directional derivative of `coefficients · output` from below, in each of the
        hull's boxes."""
        own, given = self.graph.nodes, _DirectionOp((0,), self.graph.inputs, direction)
        graph = replace(self.graph, nodes=(*own, given, *self.added))
        relaxed = tighten_bounds(graph, hull.box, {}, Effort(), clock, hull)
        # Only intervals keep a slope of exactly 0, and they gain from the tighter values.
        values = RelaxedGraph(self.graph, {}, clock, hull, relaxed.boxes[: len(own)])
        least = least_slope(values, direction, coefficients)
        if (least >= 0).all():
            return least
        query = relaxed.query(len(graph.nodes) - 1, np.tile(coefficients, (1, len(least), 1)))
        found = optimise_dual(relaxed, query, _ASCENT_STEPS, lambda low: bool(low.min() >= 0)).least
        return np.where(np.isnan(values.boxes[-1].lower).any(1), least, np.fmax(least, found[0]))
