"""Bounds the difference between two similar networks, by tracking it from layer to layer.

Subtracting separate bounds on the two outputs gives a wide range, however alike the networks are.
So as in ReluDiff (Paulsen, Wang and Wang, 2020), each pair of matching nodes gets a third for their
difference. An affine pair gives `W'·Δx + (W' − W)·x`, and an activation scales the difference by
one of its slopes.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding, hull
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.operation import ForestDifferenceOp, ForestOp
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    EntrywiseOp,
    GatherOp,
    LinearTerm,
    Operation,
    ProductOp,
)
from glassfold.flat_graph.relaxations import curves, planes
from glassfold.flat_graph.relaxations.planes import Alpha, Planes, Relaxation, Slopes
from glassfold.flat_graph.rounding_errors import local_error
from glassfold.ndarrays import Floats, Ints

_NEAR = 0.5  # weights that differ by more than this share of their size have nothing to cancel


@final
@dataclass(frozen=True, eq=False)
class RoundingDifferenceOp(Operation):
    """A node that accounts for rounding in the difference between a `pair` of matching nodes of two
    networks. It evaluates to 0, but its interval covers both nodes' rounding errors. Its operands
    are those of the first node and then those of the second."""

    pair: tuple[Operation, Operation]

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return np.zeros((*xs[0].shape[:-1], self.size), xs[0].dtype)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield from ()

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        half, (first, second) = len(xs) // 2, self.pair
        error = local_error(first, xs[:half], rounding) + local_error(second, xs[half:], rounding)
        return Box(-error, error)


@final
class ActivationDifferenceOp(EntrywiseOp):
    """Computes the difference `f(z') − f(z)` between two networks' activations, from the operands
    `z`, `z'` and `z' − z`."""

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.function(xs[1]) - self.function(xs[0])

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        for source, x, sign in zip(self.sources, xs, (-1, 1), strict=False):
            yield source, None, sign * a * self.function.derivative(x)

    def _slopes(self, xs: Sequence[Box], rounding: Rounding) -> tuple[Box, Floats]:
        """Return bounds on the activation's slope between the two networks' pre-activations `z` and
        `z'`, and a bound on the rounding error of `f(z') − f(z)`."""
        between = hull(xs[0].lower, xs[0].upper, xs[1].lower, xs[1].upper)
        slopes = curves.bound_slope(self.function, between)
        error = 2 * curves.error(self.function, between, rounding)
        return slopes.widened(1e-14 * (1 + slopes.magnitude)), error

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        slopes, error = self._slopes(xs, rounding)
        first, second = (curves.image(self.function, x, rounding) for x in xs[:2])
        apart = Box(second.lower - first.upper, second.upper - first.lower)
        apart = apart.widened(1e-15 * apart.magnitude)
        return apart.cut(planes.bound_product(slopes, xs[2], rounding).widened(error))

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        """Return linear bounds on `f(z') − f(z)`. They blend two relaxations: one in terms of `z' −
        z`, and one that relaxes `f(z')` and `f(z)` separately."""
        slopes, error = self._slopes(xs, rounding)
        (below, above), height = planes.relax_scaling(slopes, xs[2])
        each = [planes.relax_activation(self.function, x, rounding) for x in xs[:2]]
        first, second = (side.planes(side.start) for side in each)
        gaps = [side.gaps()[0] for side in each]
        is_known = np.isfinite(height + error)  # it is not, with a pole between the two
        below, above, height = (np.where(is_known, a, 0) for a in (below, above, height + error))
        size = first.size + second.size + 3 * (abs(below) + abs(above)) * xs[2].magnitude

        def mixed(alpha: Alpha) -> Planes:
            apart, (down, up, _), (under, over, _) = alpha[0], first.slopes, second.slopes
            near = 1 - apart
            lower = apart * (second.offset.lower - first.offset.upper) - near * height
            upper = apart * (second.offset.upper - first.offset.lower) + near * height
            both = Slopes(
                (-apart * up[0], apart * under[0], near * below),
                (-apart * down[0], apart * over[0], near * above),
            )
            return Planes(both, Box(lower, upper), size)

        gap = 2 * height + (above - below) * xs[2].centre
        start = 1.0 * ((gaps[0] + gaps[1] < gap) | ~is_known)
        least = np.where(start, gaps[0] + gaps[1], gap)
        by_operand = *(np.minimum(side_gap, least) for side_gap in gaps), 2 * height * (1 - start)
        other = np.where(is_known, 1 - start, 1)
        return Relaxation(mixed, (start,), lambda: by_operand, lambda: [(other,)])


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return np.array_equal(one, other)  # type: ignore[arg-type]


def _are_alike(one: Operation, other: Operation) -> bool:
    """Tell whether two operations differ only in their weights."""
    if (type(one), one.sources, one.size) != (type(other), other.sources, other.size):
        return False
    if isinstance(one, AffineOp) and isinstance(other, AffineOp):
        first, second = one.maps.exact, other.maps.exact
        if (type(first), first.weight.shape) != (type(second), second.weight.shape):
            return False
        return all(getattr(first, f.name) == getattr(second, f.name) for f in fields(first)[1:])
    return all(
        _is_same(getattr(one, name, None), getattr(other, name, None))
        for name in ("parts", "function", "count")
    )


def are_near(first: FlatGraph, second: FlatGraph) -> bool:
    """Tell whether two graphs match in shape, with weights close enough for ReluDiff to help."""
    if len(first.nodes) != len(second.nodes) or not all(map(_are_alike, first.nodes, second.nodes)):
        return False
    weights = (
        (one.maps.exact.weight, other.maps.exact.weight)
        for one, other in zip(first.nodes, second.nodes, strict=True)
        if isinstance(one, AffineOp) and isinstance(other, AffineOp)
    )
    return all(abs(a - b).sum() <= _NEAR * abs(a).sum() for a, b in weights)


def side_by_side(
    builder: GraphBuilder,
    graphs: tuple[FlatGraph, FlatGraph],
    inputs: tuple[Ints, Ints],
    plain: Collection[int] | None = (),
    change: Ints | None = None,
) -> tuple[Ints, Ints, Ints]:
    """Add both graphs to the builder, and return the ids of their outputs and of second − first.

    The difference is tracked through each pair of nodes, except that those listed in `plain` are
    simply subtracted. If `plain` is None, only the outputs are subtracted, so the graphs need not
    match. `change` is the second input less the first, if the builder has that already.
    """
    first, second = (builder.copy_graph(*each) for each in zip(graphs, inputs, strict=True))
    if plain is None:
        return first[-1], second[-1], _subtract(builder, first[-1], second[-1])
    differences: list[Ints] = []
    for i, (one, other) in enumerate(zip(*(graph.nodes for graph in graphs), strict=True)):
        xs, others, deltas = ([ids[s] for s in one.sources] for ids in (first, second, differences))
        delta = None
        if not i and np.array_equal(*inputs):
            delta = builder.constant(np.zeros(one.size))
        elif not i:
            delta = change
        elif i not in plain:
            is_shared = np.array_equal(*inputs)
            delta = _difference(builder, (one, other), xs, others, deltas, is_shared)
        differences.append(_subtract(builder, first[i], second[i]) if delta is None else delta)
    return first[-1], second[-1], differences[-1]


def _subtract(builder: GraphBuilder, first: Ints, second: Ints) -> Ints:
    return builder.add([second, builder.scale(first, -1.0, 0.0)])


def with_bias(node: AffineOp, bias: Floats) -> AffineOp:
    with np.errstate(over="ignore"):
        native = bias.astype(node.native_bias.dtype)
    return replace(node, bias=bias, native_bias=native, bias_size=abs(bias))


def _difference(
    builder: GraphBuilder,
    pair: tuple[Operation, Operation],
    xs: list[Ints],
    others: list[Ints],
    deltas: list[Ints],
    is_shared: bool,
) -> Ints | None:
    """Add nodes that compute the difference of two matching nodes from their operands' differences
    (`deltas`). Return None if plain subtraction gives bounds as tight. `is_shared` says that both
    graphs read the same input."""
    one, other = pair
    if isinstance(one, GatherOp):
        return builder.copy_node(one, deltas)
    if isinstance(one, ActivationOp):
        return builder.copy_node(
            ActivationDifferenceOp((), one.size, one.function), [*xs, *others, *deltas]
        )
    if isinstance(one, ForestOp) and isinstance(other, ForestOp):
        node = ForestDifferenceOp((), one.size, one)
        return builder.copy_node(node, [*xs, *others]) if one.forest.equals(other.forest) else None
    if isinstance(one, LookupOp) and isinstance(other, LookupOp):
        is_token = (one.entries < len(builder.inputs)).all()
        if one.table is None or other.table is None or not (is_shared and is_token):
            return None
        terms = [builder.copy_node(replace(one, table=other.table.astype(float) - one.table), xs)]
    elif isinstance(one, AffineOp) and isinstance(other, AffineOp):
        zeros, bias = np.zeros(one.size), other.bias - one.bias
        terms = [builder.copy_node(with_bias(other, zeros), deltas)]
        change = other.maps.exact.weight - one.maps.exact.weight
        if change.any():
            maps = builder.maps(replace(one.maps.exact, weight=change))
            terms.append(builder.copy_node(with_bias(replace(one, maps=maps), bias), xs))
        elif bias.any():
            terms[0] = builder.scale(terms[0], 1.0, bias)
    elif isinstance(one, ProductOp):
        terms = [builder.multiply(others[0], deltas[1]), builder.multiply(xs[1], deltas[0])]
    else:
        return None
    return builder.add(
        [*terms, builder.copy_node(RoundingDifferenceOp((), one.size, pair), [*xs, *others])]
    )
