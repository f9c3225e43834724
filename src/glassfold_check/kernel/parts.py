"""Bounds a graph's values over parts of a region: by intervals forward, and by planes backward.

A *run* is all that the graph computes on one input, with one way of rounding. A *part* is a set of
runs: those in which each value lies in an interval. Every method here only removes what no run of
the part does, so a part whose intervals become empty holds no run. It is then *closed*.

Parts are handled in batches, along the first axis of every array.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from glassfold_check.kernel.domains import Slots
from glassfold_check.kernel.graph import Graph, Planes, Route
from glassfold_check.kernel.intervals import OWN_ERROR, TINY, Bools, Box, Floats, Ints
from glassfold_check.kernel.nodes import Affine, Polyline, Product
from glassfold_check.kernel.pairs import Factors, pair_terms
from glassfold_check.kernel.tightening import tighten
from glassfold_check.reading import require

_MOST_TIGHTENED = 2**15  # values in one step, so that its time grows only as the graph does
_UNDERFLOW = 1e-160  # more than all that a pass can lose to underflow, on values below 1e150


@dataclass
class LowerBound:
    """A lower bound on some linear functions of the values, which are the *queries*. It is a
    constant, plus a cost for each variable, plus a cost for each of some pairs of variables."""

    constant: Floats  # parts × queries
    costs: dict[int, Floats] = field(default_factory=dict)  # parts × slots × queries
    pairs: Factors = field(default_factory=dict)

    def add(self, variable: int, costs: Floats) -> None:
        self.costs[variable] = costs + self.costs[variable] if variable in self.costs else costs

    @property
    def least(self) -> Floats:
        """The least value, if there are no pairs. Each cost is linear between its slots."""
        return sum((costs.min(1) for costs in self.costs.values()), self.constant)


class BackwardPass(NamedTuple):
    """A backward pass: its bound, and by node the coefficients that it met and the planes. A
    pass that is not kept has only the coefficients of the input."""

    bound: LowerBound
    coefficients: dict[int, Floats]
    planes: dict[int, Planes]


def _dot(a: Floats, x: Floats) -> Floats:
    """Multiply parts × queries × entries by parts × entries."""
    return (a @ x[..., None])[..., 0]


class Parts:
    """A batch of parts. `box` is parts × values. `tags` has a number for each part, which goes
    wherever the part goes: in a proof, that is its node of the tree."""

    def __init__(self, graph: Graph, box: Box, tags: Ints) -> None:
        self.graph, self.domain, self.box, self.tags = graph, graph.domain, box, tags
        self._known: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.tags)

    def __getitem__(self, chosen: Any) -> "Parts":
        return Parts(self.graph, self.box[chosen], self.tags[chosen])

    @property
    def inputs(self) -> Box:
        return self.box[:, : len(self.domain)]

    @cached_property
    def errors(self) -> Floats:
        """Each value's own rounding, once its node is computed."""
        return np.zeros(self.box.lower.shape)

    @cached_property
    def sizes(self) -> Floats:
        """The size of each value's terms, likewise."""
        return np.zeros(self.box.lower.shape)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def slots(self, variable: int) -> Slots:
        return self._once(variable, lambda: self.domain.slots(variable, self.box[:, variable]))

    def at_slots(self, polyline: Polyline) -> Floats:
        return self._once(polyline, lambda: self.slots(polyline.variable).of(polyline.values))

    def spending(self, budget: int) -> LowerBound:
        """Bound from below what an input spends, less the budget's limit. That is at most 0."""

        def made() -> LowerBound:
            terms, limit = self.domain.budgets[budget]
            spent = {i: term(self.domain.vertices[i])[:, None] for i, term in terms.items()}
            margin = self.graph.slack * (limit + sum(each.max() for each in spent.values()))
            costs = {i: self.slots(i).of(each) for i, each in spent.items()}
            return LowerBound(np.full((len(self), 1), -limit - margin), costs)

        return self._once(("budget", budget), made)

    def narrowed(self, inputs: Box) -> "Parts":
        """Return the parts that still hold an input, once their variables are cut to these ends."""
        inputs = self.domain.narrowed(inputs)
        is_open = (inputs.lower <= inputs.upper).all(1)
        parts = self[is_open]
        parts.inputs.lower[:], parts.inputs.upper[:] = inputs.lower[is_open], inputs.upper[is_open]
        return parts

    def clipped(self, bound: LowerBound, is_open: Bools | bool = True) -> "Parts":
        """Cut off the inputs at which a bound is above 0, for a quantity that is at most 0. The
        parts that are not open are dropped. A bound that has overflowed cuts off nothing."""
        least, inputs = bound.least[:, 0], self.inputs.mapped(np.copy)
        is_sound = np.isfinite(least)
        for i, costs in bound.costs.items():
            if costs.shape[1] > 1:
                heights = costs[..., 0] - costs.min(1) + np.minimum(least, 0)[:, None]
                heights[~(is_sound & np.isfinite(heights).all(1))] = 0
                points, is_real = self.slots(i).points, self.domain.variables[i].is_real
                inputs.lower[:, i] = _first_root(points, heights, is_real)
                inputs.upper[:, i] = -_first_root(-points[:, ::-1], heights[:, ::-1], is_real)
        inputs.lower[(is_sound & (least > 0)) | np.logical_not(is_open)] = np.inf
        return self.narrowed(inputs)

    def within_budgets(self) -> "Parts":
        """Cut off the inputs that are no values of the variables, or that spend too much."""
        parts = self.narrowed(self.inputs)
        for budget in range(len(self.domain.budgets)):
            parts = parts.clipped(parts.spending(budget)) if len(parts) else parts
        return parts

    def operands(self, i: int) -> list[Box]:
        return [self.box[:, ids] for ids in self.graph.sources(i)]

    def compute(self, i: int) -> None:
        """Narrow a node's intervals by those of its operands, and bound its rounding."""
        span = self.graph.span(i)
        box, image = self.box[:, span], self.graph.nodes[i].image(self.operands(i), self)
        np.fmax(box.lower, image.box.lower, out=box.lower)
        np.fmin(box.upper, image.box.upper, out=box.upper)
        self.errors[:, span], self.sizes[:, span] = image.error, image.size
        if image.share is not None:
            self.errors[:, span] += image.share * box.size

    def are_open(self) -> Bools:
        """Tell which parts may hold a run, once every node is computed. Nothing would be known of
        a run that overflows. Each node that can give more than it reads has given its size."""
        largest = np.maximum.reduceat(self.sizes.max(0), self.graph.starts[:-1])
        limits = [node.rounding.most for node in self.graph.nodes]
        require(np.all(largest < limits), "the network may overflow")
        return np.asarray(~(self.box.lower > self.box.upper).any(1))

    def forward(self, tightens: int = 0) -> Bools:
        """Compute every node, and tell which parts stay open. The operands of the first `tightens`
        nonlinear layers are bounded by backward passes too."""
        room = _MOST_TIGHTENED
        for i, node in enumerate(self.graph.nodes[1:], 1):
            if tightens > 0 and 0 < self.graph.depths[i] <= tightens:
                for ids, is_loose in node.loose(self.operands(i)):
                    if (room := room - len(ids)) >= 0:
                        tighten(self, ids, is_loose)
            self.compute(i)
        return self.are_open()

    def planes(self, i: int, slopes: Floats | None = None) -> Planes | None:
        """Return planes that hold for a node's computed value, despite a pass's own rounding."""
        if slopes is None and ("planes", i) in self._known:
            return self._known["planes", i]
        xs = self.operands(i)
        if (planes := self.graph.nodes[i].planes(xs, slopes)) is not None:
            error, sizes = self.errors[:, self.graph.span(i)] + TINY, [x.size for x in xs]
            down, up = (
                error + self.graph.slack * sum(map(np.multiply, map(abs, side), sizes), abs(offset))
                for side, offset in ((planes.below, planes.low), (planes.above, planes.high))
            )
            planes = planes._replace(low=planes.low - down, high=planes.high + up)
        if slopes is None:
            self._known["planes", i] = planes
        return planes

    def backward(
        self,
        routes: list[Route],
        a: Floats,
        slopes: Floats | None = None,
        planes_of: Callable[[int], Planes | None] | None = None,
    ) -> BackwardPass:
        """Bound `a · values` from below, where `a` is parts × queries × the values at `routes`.

        From the last node to the first, each is replaced by whichever of its planes makes the sum
        smaller. With `slopes`, which has one or NaN for every value, there is only one query. The
        pass is then kept, and products of two polylines are left as they are. `planes_of`
        may give a node other planes than its usual ones, or None to bound it by its intervals.
        """
        graph, pending, order = self.graph, dict[int, Floats](), list[int]()
        found = BackwardPass(LowerBound(np.full(a.shape[:2], -_UNDERFLOW)), {}, {})
        bound, constant = found.bound, found.bound.constant

        def through_polyline(i: int, a: Floats, entries: Ints | slice) -> None:
            node = cast(Polyline, graph.nodes[i])
            charge = node.allowance + graph.slack * node.size
            bound.constant -= abs(a) @ charge[entries]
            bound.add(node.variable, self.at_slots(node)[..., entries] @ a.mT)

        def send(routes: list[Route], a: Floats) -> None:
            """Add coefficients to those that wait at each node."""
            for node, places, entries, has_repeats in routes:
                size, some = len(graph.nodes[node]), a[..., places]
                if slopes is None and isinstance(graph.nodes[node], Polyline):
                    through_polyline(node, some, entries)  # which may have many other entries
                    continue
                if node not in pending:
                    heapq.heappush(order, -node)
                    if isinstance(entries, slice) and some.shape[2] == size:
                        pending[node] = some
                        continue
                total = pending[node].copy() if node in pending else np.zeros((*a.shape[:2], size))
                if has_repeats:
                    np.add.at(total.T, np.r_[entries], some.T)
                else:
                    total[..., entries] += some
                pending[node] = total

        send(routes, a)
        while order:
            i = -heapq.heappop(order)
            node, span, a = graph.nodes[i], graph.span(i), pending.pop(i)
            if slopes is not None or not i:
                if not a.any():
                    continue
                found.coefficients[i] = a
            charge = self.errors[:, span] + graph.slack * self.sizes[:, span]
            if isinstance(node, Affine):
                constant += a @ node.bias - _dot(abs(a), charge)
                send(graph.routes(i)[0], node.transposed(node.weight, a))
                continue
            if isinstance(node, Polyline):
                through_polyline(i, a, slice(None))
                continue
            if isinstance(node, Product) and slopes is not None:
                found.coefficients[i] = a = a.copy()
                for pair in graph.once(pair_terms, i):
                    on_pair, a[..., pair.entries] = a[..., pair.entries], 0
                    constant -= _dot(abs(on_pair), charge[:, pair.entries] + pair.error)
                    pair.add_to(bound, on_pair, self.slots)
            own = None if slopes is None or np.isnan(slopes[:, span]).all() else slopes[:, span]
            if planes := planes_of(i) if planes_of else self.planes(i, own):
                found.planes[i], rising, falling = planes, np.maximum(a, 0), np.minimum(a, 0)
                constant += _dot(rising, planes.low) + _dot(falling, planes.high)
                for to, below, above in zip(
                    graph.routes(i), planes.below, planes.above, strict=True
                ):
                    if below.any() or above.any():
                        below = below if below.ndim == 3 else below[:, None]
                        send(to, rising * below + falling * above[:, None])
            else:
                constant += self.least_in_box(span, a)
        return found

    def least_in_box(self, ids: Ints | slice, a: Floats) -> Floats:
        """Bound `a · values` from below by the values' intervals alone."""
        box = self.box[:, ids].mapped(lambda end: end[:, None])
        terms = a * np.where(a > 0, box.lower, box.upper)
        return terms.sum(2) - self.graph.slack * abs(terms).sum(2)


def _first_root(points: Floats, heights: Floats, is_real: bool) -> Floats:
    """Return a point before which a piecewise-linear function is above 0. It must reach 0."""
    rows, inner = np.arange(len(points)), (heights <= 0).argmax(1)
    outer = np.maximum(inner - 1, 0)
    first, last, top = points[rows, outer], points[rows, inner], heights[rows, outer]
    share = np.divide(top, top - heights[rows, inner], np.zeros(len(rows)), where=inner > 0)
    root = first + share * (last - first) - OWN_ERROR * (abs(first) + abs(last))
    past = first if is_real else np.nextafter(first, last)
    return np.maximum(root, past)
