"""Builds the graph of a proof: one or two runs of a network, and the change between them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glassfold_check.kernel.graph import Graph, Node
from glassfold_check.kernel.intervals import EXACT, Bools, Ints
from glassfold_check.kernel.nodes import Activation, Affine, Max, Polyline, Product
from glassfold_check.reading import Unsupported
from glassfold_check.tables.changes import Change, MaxChange, RoundingChange
from glassfold_check.tables.combinations import combination
from glassfold_check.tables.first_layers import FirstLayers
from glassfold_check.tables.forests import Axis, Leaves, packed, unpacked


class Substitute(NamedTuple):
    """The `variable` of the graph that a run reads in place of one of the network's.

    In the proof of an order, that one says which step is taken. Then each of its vertices stands
    for one of the network's, which `rows` gives. From there until its next vertex, the network's
    variable lies between the vertices `lows` and `highs`.
    """

    variable: int
    rows: Ints | None = None
    lows: Ints | None = None
    highs: Ints | None = None


def _polylines(
    graph: Graph, first_layers: FirstLayers, ids: Ints, make: Callable[[int, Ints], Node]
) -> Ints:
    """Add a node for the values of each variable among some `ids` of the first layers."""
    made, owners = np.zeros(len(ids), int), first_layers.owners[ids]
    for variable in np.unique(owners).tolist():
        made[owners == variable] = graph.add(make(variable, ids[owners == variable]))
    return made


class Run:
    """A copy of a network in a graph. Calling it turns the network's ids into the graph's.

    A second run shares each value that reads none of its `substitutes` with the `earlier` one.
    """

    def __init__(
        self,
        graph: Graph,
        first_layers: FirstLayers,
        forests: Mapping[int, Leaves],
        substitutes: Mapping[int, Substitute],
        earlier: "Run | None" = None,
    ) -> None:
        self.graph, self.first_layers = graph, first_layers
        self.forests, self.substitutes = forests, substitutes
        net, self.varies = first_layers.net, np.asarray(first_layers.reads[[*substitutes]].any(0))
        known = np.full(len(net), -1) if earlier is None else earlier.ids
        self.ids: Ints = np.where(self.varies, -1, known)  # −1 until a value is in the graph
        self.ids[net.zero] = graph.zero
        computed = (net.nodes[i] for i in first_layers.body if i not in forests)
        read = np.concatenate([[net.zero], *(ids for node in computed for ids in node.operands)])
        self(read[first_layers.is_tabulated[read]])  # at once, so that a variable has one node
        for i in first_layers.body:
            node, known = net.nodes[i], self.ids[net.span(i)]
            if known.min() < 0:
                if i in forests:
                    made: Node = forests[i].on_axes(self.axes(i))
                else:
                    made = node.on(*map(self, node.operands))
                known[:] = np.where(known < 0, graph.add(made), known)

    def __call__(self, ids: Ints) -> Ints:
        if len(new := ids[self.ids[ids] < 0]):
            new = np.unique(new)
            self.ids[new] = _polylines(self.graph, self.first_layers, new, self.polyline)
        return self.ids[ids]

    def polyline(self, variable: int, ids: Ints) -> Polyline:
        read = self.substitutes.get(variable, Substitute(variable))
        values, errors = self.first_layers.at_vertices(variable, ids)
        values = np.ascontiguousarray(values if read.rows is None else values[read.rows])
        return Polyline((), EXACT, read.variable, values, errors)

    def axes(self, forest: int) -> dict[int, Axis]:
        """Return a forest's axes, by the values of the graph that this run reads for them."""
        axes, domain = {}, self.first_layers.domain
        for i, axis in self.forests[forest].axes.items():
            own = i if i < len(domain) else self(np.array([i])).item()
            read = self.substitutes.get(i, Substitute(own))
            if read.rows is not None:
                cells = axis.starts.searchsorted(domain.vertices[i], "right") - 1
                starts = self.graph.domain.vertices[i]
                axis = Axis(starts, cells[read.lows], cells[read.highs], axis.sets)
            axes[read.variable] = axis
        return axes


class Changes:
    """Adds the change in each value from one run to another, as ReluDiff does (Paulsen, Wang and
    Wang, 2020). If the two are one run, the changes are derivatives.

    Calling it turns the network's ids into those of their changes. A subclass says how the
    polylines and the forests change. The second run computes the *counterpart* of each value, which
    is the value itself unless two models are compared.
    """

    def __init__(
        self, first: Run, second: Run, varies: Bools, counterparts: Ints | None = None
    ) -> None:
        self.first, self.second = first, second
        self.graph, self.first_layers = first.graph, first.first_layers
        net = self.first_layers.net
        self.counterparts = np.arange(len(net)) if counterparts is None else counterparts
        self.ids = np.where(varies, -1, self.graph.zero)
        for i in self.first_layers.body:
            known = self.ids[net.span(i)]
            if known.min() < 0:
                known[:] = np.where(known < 0, self._change(i), known)

    def __call__(self, ids: Ints) -> Ints:
        if len(new := ids[self.ids[ids] < 0]):
            self.ids[np.unique(new)] = self.of_polylines(np.unique(new))
        return self.ids[ids]

    def subtracted(self, ids: Ints) -> Ints:
        after = self.second(self.counterparts[ids])
        return combination(self.graph, (1, after), (-1, self.first(ids)))

    def of_polylines(self, ids: Ints) -> Ints:
        return self.subtracted(ids)

    def of_forest(self, i: int) -> Leaves | None:
        return self.first.forests[i].change(self.first.axes(i), self.second.axes(i))

    def _change(self, i: int) -> Ints:
        net, graph = self.first_layers.net, self.graph
        ids, node = np.arange(*net.starts[i : i + 2]), net.nodes[i]
        other, zeros = net.nodes[at := net.node_of(self.counterparts[ids[0]])], 0 * ids + graph.zero
        if i in self.first.forests and other is node:
            return zeros if (leaves := self.of_forest(i)) is None else graph.add(leaves)
        is_whole = np.array_equal(self.counterparts[ids], np.arange(*net.starts[at : at + 2]))
        if not (is_whole and self._are_alike(node, other)):
            return self.subtracted(ids)
        xs, others = [*map(self.first, node.operands)], [*map(self.second, other.operands)]
        changes = [*map(self, node.operands)]
        if isinstance(node, Affine) and isinstance(other, Affine):
            terms = [Affine((changes[0],), EXACT, other.weight, other.bias - node.bias, 0)]
            if other is not node:
                terms.append(Affine((xs[0],), EXACT, other.weight - node.weight, 0 * node.bias, 0))
            made = [*map(graph.add, terms)]
        elif isinstance(node, Activation):
            made = [graph.add(Change((xs[0], others[0], changes[0]), EXACT, node.curve))]
        elif isinstance(node, Max):
            made = [graph.add(MaxChange((xs[0], others[0], *changes[1:]), EXACT, node.curve))]
        else:
            factors = (others[0], changes[1]), (changes[0], xs[1])
            made = [graph.add(Product(pair, EXACT)) for pair in factors]
        if node.rounding.unit or other.rounding.unit:
            both = self.first(ids), self.second(self.counterparts[ids])
            made.append(graph.add(RoundingChange((*both, *changes * (other is node)), EXACT)))
        return combination(graph, *((1, x) for x in made)) if made[1:] else made[0]

    def _are_alike(self, node: Node, other: Node) -> bool:
        """Tell whether two nodes differ only in their weights, and have a rule for their change."""
        if type(node) is not type(other) or not isinstance(
            node, Affine | Activation | Max | Product
        ):
            return False
        if isinstance(node, Product) and type(self) is Changes:
            return False  # products of polylines are bounded better as they are
        kinds = ((getattr(x, "curve", 0), np.shape(getattr(x, "weight", 0))) for x in (node, other))
        pairs = zip(node.operands, other.operands, strict=True)
        return len(set(kinds)) == 1 and all(
            np.array_equal(self.counterparts[x], y) for x, y in pairs
        )


class ModelChanges(Changes):
    """The changes from one model to another, on one input."""

    def of_polylines(self, ids: Ints) -> Ints:
        first_layers, others = self.first_layers, self.counterparts[ids]
        is_plain = first_layers.is_tabulated[others] & (
            first_layers.owners[others] == first_layers.owners[ids]
        )
        if not is_plain.all():
            return self.subtracted(ids)

        def difference(variable: int, ids: Ints) -> Polyline:
            old = self.first.polyline(variable, ids)
            new = self.first.polyline(variable, self.counterparts[ids])
            return replace(old, values=new.values - old.values, error=old.allowance + new.allowance)

        return _polylines(self.graph, first_layers, ids, difference)


class StepChanges(Changes):
    """The changes as one variable takes a step from a vertex to the next. The graph's variable says
    which step, and `lows` has that step's first vertex for each vertex of its own."""

    def __init__(self, first: Run, second: Run, variable: int, lows: Ints) -> None:
        # A slope is measured per length of its step, so that the steps are alike. The lengths have
        # a mean of 1, so the steps together may lose no more than before.
        lengths = np.diff(first.first_layers.domain.vertices[variable])
        is_slope = first is second and all(variable not in f.axes for f in first.forests.values())
        lengths = lengths + 0.01 * lengths.mean() if is_slope else np.ones(len(lengths))
        self.variable, self.lows, self.lengths = variable, lows, lengths / lengths.mean()
        super().__init__(first, second, first.varies)

    def of_polylines(self, ids: Ints) -> Ints:
        rises = (
            np.diff(self.first_layers.at_vertices(self.variable, ids)[0], axis=0)
            / self.lengths[:, None]
        )
        return self.graph.add(
            Polyline((), EXACT, self.variable, rises[self.lows], np.zeros(len(ids)))
        )

    def of_forest(self, i: int) -> Leaves | None:
        """Every cut is between two vertices. So a step stays in a cell c, or goes on to the next.
        Those are the cells 2c and 2c + 1 of a new axis."""
        forest, variable = self.first.forests[i], self.variable
        if self.first.varies[[*forest.axes.keys() - {variable}]].any():
            raise Unsupported("the column reaches a forest through a feature that is computed")
        axis, starts = forest.axes[variable], self.graph.domain.vertices[variable]
        cells = axis.starts.searchsorted(self.first_layers.domain.vertices[variable], "right") - 1
        steps = cells[self.lows] + cells[self.lows + 1]
        is_in = unpacked(axis.sets, len(axis.starts)).repeat(2, 1)
        ends = (Axis(starts, steps, steps, packed(side)) for side in (is_in[:, :-1], is_in[:, 1:]))
        return forest.change(*(self.first.axes(i) | {variable: end} for end in ends))


class ErrorChanges(Changes):
    """The changes from a run on one variable's polylines to the real one, which is only within
    their errors of them."""

    def of_polylines(self, ids: Ints) -> Ints:
        polyline = self.first.polyline(next(iter(self.first.substitutes)), ids)
        return self.graph.add(
            replace(polyline, values=0 * polyline.values, error=polyline.allowance)
        )

    def of_forest(self, i: int) -> None:
        return None
