"""Proves an order for an ensemble of ReLU networks, on all its members at once.

An output never falls if no *step* lowers it, from one value of the variable to the next. Over a
step, a ReLU's change is that of its input times a secant's slope. For a count or a flag that says
more than a derivative can, since a step cannot be split.

The first layer's range is exact. Later layers take intervals, which lose little in members that
were trained to be sparse. Arrays here are members × boxes × units.
"""

import functools
import itertools
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import Coefficients, FlatGraph
from glassfold.flat_graph.operations import ActivationOp, AffineOp, GatherOp
from glassfold.flat_graph.relaxations import curves
from glassfold.flat_graph.relaxations.planes import relax_scaling
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.bounds.members import Members
from glassfold.verification.guarantees.monotonicity import MonotoneProblem, rises_of
from glassfold.verification.guarantees.problems import Bound

_UNITS_AT_ONCE = 2**15
_UNCANCELLED = 0.5  # the share of the paths' weight, from which intervals lose little
_TRIED_EVERY = 4  # batches. Running a box's centre takes as long as bounding the box


def suits_intervals(members: Members) -> bool:
    """Tell whether few of the paths from a first layer's unit to an output cancel."""
    weights = [layer.weight for layer in members.layers]
    signed, unsigned = (functools.reduce(np.matmul, each) for each in (weights, map(abs, weights)))
    return bool(abs(signed).sum() >= _UNCANCELLED * unsigned.sum())


def pull_scores(tail: FlatGraph, scores: Floats) -> Floats | None:
    """Return `a` such that the score falls only if `a · the tail's input` does, and by no more.

    That is None unless the tail is linear, but for rising functions of its one last value.
    """
    pending = Coefficients(tail, [(len(tail.nodes) - 1, None, scores[None])])
    for i, node, a in pending:
        if not i:
            return a[0]
        if isinstance(node, AffineOp | GatherOp):
            pending.add(node.gradient(a))
        elif isinstance(node, ActivationOp):
            everywhere = Box(*np.array([[-1.0], [1.0]]) * tail.rounding.most)
            slope = curves.bound_slope(node.function, everywhere)
            if node.size > 1 or pending.on or not 0 <= slope.lower <= slope.upper < np.inf:
                return None
            pending.add([(node.sources[0], None, a * slope.upper)])
    return None


def _secant(a: Floats, b: Floats) -> Floats:
    """Return ReLU's slope between two points. It rises with each of them."""
    top = np.maximum(np.maximum(a, b), 0)
    return top / (top - np.minimum(np.minimum(a, b), 0) + 1e-300)


def _through(x: Box, signed: tuple[Floats, Floats]) -> Box:
    """Multiply by a matrix's positive and negative weights apart, so that no sign is lost."""
    up, down = signed
    return Box(x.lower @ up + x.upper @ down, x.upper @ up + x.lower @ down)


class _Units(NamedTuple):
    """The bounds on one layer's ReLUs."""

    inputs: Box  # over both ends of the steps
    slopes: Box
    changes: Box  # of the inputs


@final
class EnsembleOrderProblem(MonotoneProblem):
    """`on_tail` is what `pull_scores` gives."""

    attack_ratio = 0.1

    def __init__(
        self,
        frontier: Frontier,
        variable: int,
        scores: Floats,
        roots: Box,
        members: Members,
        on_tail: Floats,
    ) -> None:
        super().__init__(frontier, variable, scores, roots)
        self.members, self._turns = members, itertools.count()
        self.width = max(1, _UNITS_AT_ONCE // members.bias.size)
        last = members.layers[-1].bias
        self._on_outputs = on_tail[: last.size].reshape(last.shape)
        self._sizes = [abs(layer.weight) for layer in members.layers]
        self._signed = [(np.maximum(w, 0), np.minimum(w, 0)) for w, *_ in members.layers]
        self._alone = Domain((frontier.domain.variables[variable],))
        self._table = table = np.ascontiguousarray(members.table.swapaxes(0, 1))
        self._arcs = np.append(0, np.linalg.norm(np.diff(table, axis=0), axis=(1, 2)).cumsum())
        # Segments differ far more in steepness than in direction, so the two are kept apart.
        rises = rises_of(table[slice(*frontier.firsts[variable : variable + 2])])
        lengths = np.linalg.norm(rises, axis=(1, 2)) * self.directions.any(1)
        self._ways = rises / np.where(lengths > 0, lengths, np.inf)[:, None, None]
        self._steepness = lengths / np.diff(frontier.vertices[variable])

    def _ranges(self, variable: int, ends: Box) -> tuple[Box, Ints]:
        """Return the range of a variable's curves over each distinct one of some intervals, as
        intervals × members × units, and which of those each given one is."""
        frontier = self.frontier
        distinct, which = np.unique(ends.lower + 1j * ends.upper, return_inverse=True)
        at, shares = frontier.located(np.array([distinct.real, distinct.imag]), np.array(variable))
        pieces = Box(self._table[at], self._table[at + (shares > 0)])
        first, last = pieces.between(shares[..., None, None])
        lower, upper = np.minimum(first, last), np.maximum(first, last)
        for i, (start, stop) in enumerate(at.T.tolist()):
            if len(inside := self._table[start + 1 : stop + 1]):
                np.minimum(lower[i], inside.min(0), out=lower[i])
                np.maximum(upper[i], inside.max(0), out=upper[i])
        return Box(lower, upper), which

    def _first_layer(self, ranges: list[tuple[Box, Ints]], stepped: list[Box]) -> Box:
        """Bound the first layer with the ordered variable in each of the `stepped` intervals."""
        others = [each for i, each in enumerate(ranges) if i != self.ordered]
        own = [self._ranges(self.ordered, ends) for ends in stepped]

        def end(side: str) -> Floats:
            rest = sum((getattr(box, side)[at] for box, at in others), self.members.bias[:, 0])
            return np.array([(rest + getattr(box, side)[at]).swapaxes(0, 1) for box, at in own])

        return Box(end("lower"), end("upper"))

    def _forward(self, inputs: Box, changes: Box) -> tuple[list[_Units], Box]:
        """Bound each hidden layer, and then the outputs' changes. `inputs` has the first layer at
        the steps' starts and then at their ends, or at both at once."""
        found = []
        for layer, signed in zip(self.members.layers, self._signed, strict=True):
            slopes = inputs.mapped(lambda end: _secant(end[0], end[-1]))
            found.append(_Units(Box(inputs.lower.min(0), inputs.upper.max(0)), slopes, changes))
            lower = np.minimum(slopes.lower * changes.lower, slopes.upper * changes.lower)
            upper = np.maximum(slopes.lower * changes.upper, slopes.upper * changes.upper)
            changes = _through(Box(lower, upper), signed)
            active = inputs.mapped(lambda end: np.maximum(end, 0))
            inputs = _through(active, signed).mapped(functools.partial(np.add, layer.bias))
        return found, changes

    def _backward(self, layers: list[_Units]) -> tuple[Floats, Floats]:
        """Return coefficients on the first layer's changes and a constant, which bound the score's
        change from below."""
        a, constant = self._on_outputs, 0.0
        for layer, (_, slopes, changes) in [*zip(self.members.layers, layers, strict=True)][::-1]:
            a = a @ layer.weight.mT
            (below, above), height = relax_scaling(slopes, changes)
            constant -= np.vecdot(abs(a), height).sum(0)
            a = a * np.where(a > 0, below, above)
        return a, np.asarray(constant)

    def _gains(self, layers: list[_Units], ranges: list[tuple[Box, Ints]]) -> Floats:
        """Share out what the unstable ReLUs lose, among the variables that widen their inputs.
        Those that are nearly always on count most, since a split may settle them."""
        paths, on_widths = abs(self._on_outputs), 0 * self._on_outputs
        for sizes, (inputs, slopes, changes) in zip(self._sizes[::-1], layers[::-1], strict=True):
            paths, chord = paths @ sizes.mT, _secant(inputs.lower, inputs.upper)
            losses = paths * changes.magnitude * (slopes.upper - slopes.lower) * chord
            on_widths = losses / (inputs.upper - inputs.lower + 1e-300) + on_widths @ sizes.mT
            on_widths *= chord
            paths = paths * slopes.upper
        by_box = on_widths.swapaxes(0, 1).reshape(len(ranges[0][1]), -1)
        widths = ((box.upper - box.lower).reshape(len(box.lower), -1)[at] for box, at in ranges)
        gains = np.column_stack([np.vecdot(by_box, each) for each in widths])
        gains[:, self.ordered] += np.vecdot(paths, changes.radius).sum(0)
        return gains

    def _cuts(self, parts: Box) -> Floats:
        """Return where each variable's curves have gone half of their way through each box."""
        frontier, arcs = self.frontier, self._arcs
        places = (np.add(*frontier.located(end)) for end in (parts.lower, parts.upper))
        middles = np.mean([np.interp(at, np.arange(len(arcs)), arcs) for at in places], 0)
        cuts, variable = np.interp(middles, arcs, frontier.coordinates), self.ordered
        # A sliver of another segment would bring in the whole of its direction.
        vertices, ends = frontier.vertices[variable][None], parts[:, [variable]]
        is_inner = (ends.lower < vertices) & (vertices < ends.upper)
        nearest = np.where(is_inner, abs(vertices - cuts[:, [variable]]), np.inf).argmin(1)
        cuts[:, variable] = np.where(is_inner.any(1), vertices[0, nearest], cuts[:, variable])
        return cuts

    def _ways_in(self, is_met: Bools) -> Box:
        """Bound the first layer's change along the segments that each box meets."""
        distinct, which = np.unique(is_met, axis=0, return_inverse=True)
        met = [self._ways[row] if row.any() else 0 * self._table[:1] for row in distinct]
        ends = ([end(ways, 0) for ways in met] for end in (np.min, np.max))
        return Box(*(np.stack(each, 1)[:, which] for each in ends))

    def bound(self, parts: Box, clauses: Ints, enough: Floats, clock: Clock) -> Bound:
        clock.check()
        variable, ends, alone = self.ordered, parts[:, [self.ordered]], self._alone
        is_met = self.segments_met(parts) & (self._steepness > 0)
        second = alone.snap(np.nextafter(ends.lower, np.inf), ends, is_up=True)[:, 0]
        last_but_one = alone.snap(np.nextafter(ends.upper, -np.inf), ends)[:, 0]
        stepped = [Box(ends.lower[:, 0], last_but_one), Box(second, ends.upper[:, 0])]
        if np.isinf(alone.counts(ends)).all():  # then nearly all steps are too short to matter
            stepped = [ends[:, 0]]
        ranges = [self._ranges(i, parts[:, i]) for i in range(len(self.domain))]
        layers, changes = self._forward(self._first_layer(ranges, stepped), self._ways_in(is_met))
        a, constant = self._backward(layers)
        # Only the intervals keep a change of exactly 0.
        forward = np.vecdot(self._on_outputs, changes.corner(self._on_outputs)).sum(0)
        backward = np.tensordot(a, self._ways, ([0, 2], [1, 2])) + constant[:, None]
        slopes = np.where(is_met, np.maximum(backward, forward[:, None]) * self._steepness, 0)

        cuts, points = self._cuts(parts), np.zeros((0, *parts.lower.shape))
        cuts[:, variable] = np.clip(cuts[:, variable], second, last_but_one)
        if slopes.size and not next(self._turns) % _TRIED_EVERY:
            points, worst = parts.centre, slopes.argmin(1)[:, None]
            points[:, [variable, -1]] = self.frontier.vertices[variable][worst + np.arange(2)]
            points = self.domain.snap(points, parts)[None]
        return Bound(slopes.min(1, initial=0), parts, self._gains(layers, ranges), points, cuts)
