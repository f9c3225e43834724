"""Bounds on a network's directional derivative, in exact arithmetic, for proofs of monotonicity.

Intervals on each node's derivative go forward beside those on its value, with the positive and the
negative weights kept apart, so that a sign that follows from the weights' signs is never lost. Then
a linear inequality on the derivatives goes backward, as CROWN's does on the values.
"""

import numpy as np

from glassfold.flat_graph.boxes import Box, hull
from glassfold.flat_graph.forests.operation import ForestOp
from glassfold.flat_graph.graph import Coefficients
from glassfold.flat_graph.linear_maps import IdentityMap
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    GatherOp,
    LinearTerm,
    MaxOp,
    Operation,
    ProductOp,
    SoftmaxOp,
    join_parts,
)
from glassfold.flat_graph.relaxations import curves, planes
from glassfold.ndarrays import Floats
from glassfold.verification.bounding.crown import Query, RelaxedGraph

_JUMP = 1e150


def _times(a: Box, b: Box) -> Box:
    return hull(*(x * y for x in (a.lower, a.upper) for y in (b.lower, b.upper)))


def _plus(*boxes: Box) -> Box:
    return Box(sum(box.lower for box in boxes), sum(box.upper for box in boxes))


def _greatest_of_the_others(parts: Floats) -> Floats:
    ranked = np.sort(parts, axis=-2)
    return np.where(parts == ranked[:, -1:], ranked[:, -2:-1], ranked[:, -1:])


def _forest_tangent(node: ForestOp, x: Box, dx: Box) -> Box:
    """Return 0 for a forest whose moving features cross no cut. A jump outweighs any slope."""
    forest, features = node.forest, x.mapped(lambda end: end.reshape(-1, node.inputs))
    cells, moves = forest.cells_of(features), dx.magnitude.reshape(-1, node.inputs) != 0
    may_jump = (moves[:, [*forest.trees.edges]] & (cells.lower < cells.upper)).any(1)
    steepest = np.repeat(_JUMP * may_jump, len(forest.bias)).reshape(-1, node.size)
    return Box(-steepest, steepest)


def bound_tangent(node: Operation, xs: list[Box], y: Box, dxs: list[Box]) -> Box:
    """Bound a node's derivative, from the bounds on its operands, on it, and on their own."""
    if isinstance(node, GatherOp):
        return Box(node.evaluate([x.lower for x in dxs]), node.evaluate([x.upper for x in dxs]))
    dx = dxs[0]
    if isinstance(node, ConstantOp):
        return y.mapped(np.zeros_like)
    if isinstance(node, LookupOp):  # a token that moves at all may make any jump
        moves = np.repeat(dx.magnitude > 0, node.size // len(node.entries), axis=-1)
        jump = 2 * y.radius * (moves & (y.radius > 2 * np.finfo(np.float32).tiny))
        return Box(-jump, jump)
    if isinstance(node, ForestOp):
        return _forest_tangent(node, xs[0], dx)
    if isinstance(node, AffineOp):
        dx = _plus(*dxs)
        if isinstance(node.maps.exact, IdentityMap):
            return dx
        rising, falling = (each.apply for each in node.maps.exact.by_sign)
        return Box(rising(dx.lower) + falling(dx.upper), rising(dx.upper) + falling(dx.lower))
    if isinstance(node, ActivationOp):
        return _times(curves.bound_slope(node.function, xs[0]), dx)
    if isinstance(node, ProductOp):
        return _plus(_times(xs[0], dxs[1]), _times(xs[1], dx))
    assert isinstance(node, MaxOp | SoftmaxOp)
    dx = dx.mapped(node.to_parts)
    if isinstance(node, MaxOp):
        x = xs[0].mapped(node.to_parts)
        has_lost = x.upper < x.lower.max(-2, keepdims=True)
        lower, upper = np.where(has_lost, np.inf, dx.lower), np.where(has_lost, -np.inf, dx.upper)
        return Box(lower.min(-2), upper.max(-2))
    if node.span == 1:
        return y.mapped(lambda end: 0 * end)
    # A log-probability moves by 1 − p times its own change less a mean of the others'.
    leads = Box(
        dx.lower - _greatest_of_the_others(dx.upper), dx.upper + _greatest_of_the_others(-dx.lower)
    ).mapped(join_parts)
    p = y.mapped(lambda end: np.clip(np.exp(end) if node.is_log else end, 0, 1))
    of_logs = _times(Box(1 - p.upper, 1 - p.lower), leads)
    return of_logs if node.is_log else _times(p, of_logs)


def tangents(relaxed: RelaxedGraph, direction: Box) -> list[Box]:
    """Bound each node's directional derivative, for input directions in a box."""
    by_node = [direction]
    for i, node in list(enumerate(relaxed.graph.nodes))[1:]:
        relaxed.clock.check()
        dxs = [by_node[source] for source in node.sources]
        is_unknown = np.isnan(relaxed.boxes[i].lower)
        dy = bound_tangent(node, relaxed.operands(i), relaxed.boxes[i], dxs)
        by_node.append(dy.mapped(lambda end, lost=is_unknown: np.where(lost, np.nan, end)))
    return by_node


def _least(a: Floats, box: Box) -> Floats:
    return np.vecdot(a, box.corner(a))


def least_slope(relaxed: RelaxedGraph, direction: Box, coefficients: Floats) -> Floats:
    """Bound the directional derivative of `coefficients · output` from below, for each row."""
    graph, moves = relaxed.graph, tangents(relaxed, direction)
    last, a = len(graph.nodes) - 1, np.tile(coefficients, (len(direction.lower), 1))
    forward, least = _least(a, moves[last]), np.zeros(len(a))
    if (forward >= 0).all():
        return forward
    pending, on_values = Coefficients(graph, [(last, None, a)]), list[LinearTerm]()
    for i, node, a in pending:
        if isinstance(node, GatherOp | AffineOp):
            pending.add(node.gradient(a))
        elif isinstance(node, ActivationOp):
            slopes = curves.bound_slope(node.function, relaxed.operands(i)[0])
            (below, above), height = planes.relax_scaling(slopes, moves[node.sources[0]])
            pending.add([(node.sources[0], None, a * np.where(a > 0, below, above))])
            least -= np.vecdot(abs(a), height)
        elif isinstance(node, ProductOp):
            # With one factor's change at its middle, a term is linear in the other's value.
            for moved, other in (node.sources, node.sources[::-1]):
                on_values.append((other, None, (a * moves[moved].centre)[None]))
                least -= np.vecdot(abs(a) * moves[moved].radius, relaxed.boxes[other].magnitude)
        else:
            least += _least(a, moves[i])
    if on_values:
        (i, _, first), *others = on_values
        least += relaxed.crown(Query(i, first, others=others)).least[0]
    return np.nan_to_num(np.fmax(forward, least), nan=-np.inf, neginf=-np.inf)
