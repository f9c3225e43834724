"""Cuts a network in two, at the point (the *frontier*) where it first mixes its input variables.

Before the frontier, each value is a piecewise-linear function of one variable, or a table of its
categories. So it is known exactly from its *vertices*, the breakpoints of those functions, and a
linear function of the frontier is least at a vertex of each variable. A forest that reads the
variables is known exactly too, from its leaves, so its outputs also lie on the frontier. The rest
is the *body*.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.operation import ForestOp
from glassfold.flat_graph.graph import Coefficients, FlatGraph
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    GatherOp,
    NonlinearOp,
    Operation,
)
from glassfold.flat_graph.rounding_errors import carried_error
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain, Variable, to_keys
from glassfold.verification.guarantees.bounds.encoded import NO_OWNER, EncodedNet
from glassfold.verification.guarantees.bounds.forests import DomainForests

_MOST_VERTICES = 1024  # of a number; the body starts at the node that would bring more
_ENTRIES_AT_ONCE = 2**22


def _owners_of(node: Operation, xs: list[Ints]) -> Ints | None:
    """Return, for each entry of the node, the index of the one input variable that it depends on.
    `xs` has those indices for the node's operands. Return None if an entry depends on several
    variables, or the node is not piecewise linear."""
    if isinstance(node, ConstantOp):
        return np.full(node.size, NO_OWNER)
    if isinstance(node, GatherOp):
        return node.evaluate(xs)  # type: ignore[arg-type, return-value]
    if isinstance(node, LookupOp):
        return np.repeat(xs[0], node.size // len(xs[0]))
    if isinstance(node, ActivationOp):
        return xs[0] if node.function.kinks else None
    if not isinstance(node, AffineOp):
        return None
    # The terms of an entry have one owner if the owners' numbers have no variance.
    reads = replace(node.maps.exact, weight=1.0 * (node.maps.exact.weight != 0))
    moments = sum((x != NO_OWNER) * np.array([x**0, x, x**2], float) for x in xs)
    count, total, squares = reads.apply(np.asarray(moments))
    owners = np.rint(total / np.maximum(count, 1))
    is_one = np.array_equal(total, count * owners) and np.array_equal(squares, count * owners**2)
    return np.where(count > 0, owners, NO_OWNER).astype(int) if is_one else None


def find_separable(
    network: EncodedNet, admits: Callable[[Mapping[int, Ints]], bool] = lambda _: True
) -> dict[int, Ints]:
    """Find the nodes whose entries are each a piecewise-linear function of one input variable, and
    map each such node to its entries' variables. After each node is added, `admits` is called with
    the mapping so far, and the node is removed if it returns False."""
    nodes = {0: network.owners}
    for i, node in enumerate(network.graph.nodes):
        if i and all(source in nodes for source in node.sources):
            owners = _owners_of(node, [nodes[source] for source in node.sources])
            if owners is not None:
                nodes[i] = owners
                if not admits(nodes):
                    del nodes[i]
    return nodes


def _values(network: EncodedNet, nodes: Mapping[int, Ints], points: Floats) -> dict[int, Floats]:
    values = {0: network.encode(points)}
    for i, node in ((i, network.graph.nodes[i]) for i in nodes if i):
        values[i] = node.evaluate([values[source] for source in node.sources])
    return values


def _stack_vertices(columns: list[Floats], rows: Ints) -> Floats:
    """Return a matrix with a column for each variable, whose row k holds each variable's breakpoint
    number `rows[k]`. A variable with too few breakpoints repeats its last. One run on these rows
    evaluates the per-variable layers at many breakpoints of every variable."""
    return np.column_stack([column[np.minimum(rows, len(column) - 1)] for column in columns])


def _has_points_between(variable: Variable, vertices: Floats) -> Bools:
    """Tell for each breakpoint whether the variable can take a value between it and the next
    one."""
    interval = variable.starts.searchsorted(vertices, "right")
    return np.append((np.diff(interval) == 0) & (np.diff(vertices) > variable.is_whole), False)


def _with_kinks(
    domain: Domain,
    network: EncodedNet,
    nodes: Mapping[int, Ints],
    vertices: list[Floats],
    kink: float,
) -> list[Floats]:
    """Return each variable's breakpoints (`vertices`), plus the new ones that an activation causes.
    The activation is the last of `nodes`, and bends where its input equals `kink`."""
    last, pairs = max(nodes), list(zip(domain.variables, vertices, strict=True))
    rows = np.arange(max([2, *(len(column) for variable, column in pairs if variable.has_spans)]))
    points, owners = _stack_vertices(vertices, rows), nodes[last]
    is_open = _stack_vertices([_has_points_between(*pair) for pair in pairs], rows)[:-1, owners]  # type: ignore[misc]
    heights = _values(network, nodes, points)[network.graph.nodes[last].sources[0]] - kink
    # One ramp ends within rounding of where the next begins.
    signs = np.sign(heights) * (abs(heights) > 4 * np.finfo(network.graph.dtype).eps * kink)
    row, entry = np.nonzero(is_open.astype(bool) & (signs[:-1] * signs[1:] < 0))
    ends = Box(points[row, owners[entry]], points[row + 1, owners[entry]])
    crossings = ends.between(heights[row, entry] / (heights[row, entry] - heights[row + 1, entry]))
    extended = list(vertices)
    for owner in np.unique(owners[entry]).tolist():
        added = np.clip(crossings, ends.lower, ends.upper)[owners[entry] == owner]
        if domain.variables[owner].is_whole:
            added = np.append(np.floor(added + 1e-9), np.ceil(added - 1e-9))
        extended[owner] = np.union1d(extended[owner], added)
    return extended


@final
class Frontier:
    """A network cut into per-variable piecewise-linear functions, and the `body` that mixes them.

    `vertices` lists each variable's breakpoints, including any given as `marks`. `tables` holds
    each variable's function values there, as breakpoints × entries of the body's input. What the
    network computes is within `error` of their linear interpolation. The body's last inputs, at
    `of_forests`, are the outputs of the `forests`.
    """

    def __init__(
        self,
        domain: Domain,
        network: EncodedNet,
        marks: Floats | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.domain, self.network, self._clock = domain, network, clock or Clock(np.inf)
        self.vertices = [variable.ends for variable in domain.variables]
        for i, variable in enumerate(domain.variables):
            if marks is not None and variable.holds(marks[i]):
                self.vertices[i] = np.union1d(self.vertices[i], marks[i])
        with np.errstate(all="ignore"):
            nodes = find_separable(network, self._add_kinks)
            graph, self.forests = network.graph, DomainForests(domain, network, nodes)
            self.needed = needed = _needed(graph, {*nodes, *self.forests.nodes})
            cut = [i for i in nodes if i in needed]
            owners = np.maximum(np.concatenate([np.zeros(0, int), *(nodes[i] for i in cut)]), 0)
            order = np.argsort(owners, kind="stable")
            self.of_forests = slice(len(order), len(order) + self.forests.size)
            places = np.append(np.argsort(order), np.arange(len(order), self.of_forests.stop))
            self.owners = owners[order]
            self.body = _body(graph, needed, [*cut, *self.forests.nodes], places)
            firsts = self.owners.searchsorted(np.arange(len(domain) + 1)).tolist()
            self.entries = list(map(slice, firsts, firsts[1:]))
            self.tables, error = self._tabulate(nodes, cut, order)
        self.error = np.append(error, self.forests.error)
        self._index()

    def _index(self) -> None:
        self.coordinates = np.concatenate(self.vertices)
        self.firsts = np.cumsum([0, *map(len, self.vertices)])
        variables = np.repeat(np.arange(len(self.vertices)), np.diff(self.firsts))
        self._keys = to_keys(variables, self.coordinates)
        # Whether each variable reaches the body in any way but through a forest.
        self.is_smooth = np.array([np.any(table != table[:1]) for table in self.tables])

    def with_copy(self, variable: int) -> "Frontier":
        """Return the same network with one more input variable, which it ignores and which has the
        same allowed values as `variable`. One point can then hold two values of `variable`."""
        twin, run, vertices = copy.copy(self), self.network.run, self.vertices[variable]
        twin.domain = self.domain.with_copies([variable])[0]
        twin.network = self.network._replace(run=lambda points: run(points[:, :-1]))
        twin.vertices, twin.entries = [*self.vertices, vertices], [*self.entries, slice(0, 0)]
        twin.tables = [*self.tables, np.zeros((len(vertices), 0))]
        twin._index()
        return twin

    def _add_kinks(self, nodes: Mapping[int, Ints]) -> bool:
        """If the last of `nodes` is an activation, add the input values at which it bends to each
        variable's breakpoints. Return False, and add none, if a variable would get too many."""
        self._clock.check()
        node, vertices = self.network.graph.nodes[max(nodes)], self.vertices
        for kink in node.function.kinks if isinstance(node, ActivationOp) else ():
            vertices = _with_kinks(self.domain, self.network, nodes, vertices, kink)
            pairs = zip(vertices, self.vertices, strict=True)
            if any(len(new) > max(len(old), _MOST_VERTICES) for new, old in pairs):
                return False
        self.vertices = vertices
        return True

    def _segments(self, entries: int) -> Iterator[tuple[Ints, Box]]:
        """Yield, in batches, the intervals between consecutive breakpoints of each variable: the
        indices of the breakpoints, and boxes from each to the next. An interval has zero width if
        the variable can take no value inside it."""
        pairs = zip(self.domain.variables, self.vertices, strict=True)
        nexts = [xs[np.arange(len(xs)) + _has_points_between(v, xs)] for v, xs in pairs]
        count, each = max(map(len, self.vertices)), max(1, _ENTRIES_AT_ONCE // entries)
        for rows in np.split(np.arange(count), range(each, count, each)):
            self._clock.check()
            yield rows, Box(_stack_vertices(self.vertices, rows), _stack_vertices(nexts, rows))

    def _tabulate(
        self, nodes: Mapping[int, Ints], cut: list[int], order: Ints
    ) -> tuple[list[Floats], Floats]:
        if not cut:
            return [np.zeros((len(vertices), 0)) for vertices in self.vertices], np.zeros(0)
        blocks, error = [list[Floats]() for _ in self.vertices], np.zeros(len(order))
        for rows, ends in self._segments(sum(map(len, nodes.values()))):
            first, last = (_values(self.network, nodes, end) for end in (ends.lower, ends.upper))
            errors = _errors(self.network.graph, first, last)
            error = np.maximum(error, np.hstack([errors[i].max(0) for i in cut])[order])
            values = np.hstack([first[i] for i in cut])[:, order]
            for block, vertices, entries in zip(blocks, self.vertices, self.entries, strict=True):
                block.append(values[rows < len(vertices), entries])
        return list(map(np.vstack, blocks)), error

    def located(self, points: Floats, variables: Ints | None = None) -> tuple[Ints, Floats]:
        """Locate each coordinate of these points among its variable's breakpoints. Return the index
        of the last breakpoint at or below it, and the fraction of the way from there to the
        next. If given, `variables` says whose each coordinate is."""
        variables = np.arange(len(self.domain)) if variables is None else variables
        at = self._keys.searchsorted(to_keys(variables, points), "right") - 1
        rises, gaps = points - self.coordinates[at], np.diff(self.coordinates, append=0)[at]
        return at, np.divide(rises, gaps, np.zeros(points.shape), where=rises > 0)

    def at(self, points: Floats) -> Floats:
        """Return the input of the rest of the network, `body`, at these points."""
        tabulated = self.interpolated(points)
        return np.hstack([tabulated, self.forests.at(points)]) if self.forests else tabulated

    def interpolated(self, points: Floats) -> Floats:
        """Evaluate the network's per-variable layers at these points, from their `tables`."""
        if not len(self.owners):
            return np.zeros((len(points), 0))
        at, shares = self.located(points)
        at, values = at - self.firsts[None, :-1], np.empty((len(points), len(self.owners)))
        for i, is_between in enumerate(shares.max(0, initial=0) > 0):
            table, entries = self.tables[i], self.entries[i]
            values[:, entries] = table[at[:, i]]
            if is_between:
                share = shares[:, i, None]
                values[:, entries] *= 1 - share
                values[:, entries] += share * table.take(at[:, i] + 1, 0, mode="clip")
        return values

    def outputs(self, points: Floats) -> Floats:
        """Return the network's outputs at these points, computed in float64."""
        if not len(points):
            return np.zeros((0, self.body.outputs))
        each = max(1, _ENTRIES_AT_ONCE // 4 // self.body.entries)
        pieces = np.split(points, range(each, len(points), each))
        return np.vstack([self.body.evaluate(self.at(piece)) for piece in pieces])

    def grid(self, variable: int, count: int = 32) -> Floats:
        """Return values at which to try a variable: its breakpoints, both ends of its cells in any
        forest, and `count` evenly spread ones."""
        alone, cells = Domain((self.domain.variables[variable],)), self.forests.grid
        ranks = np.linspace(0, alone.ranks(alone.box.upper)[0], count)
        even = alone.snap(alone.at_ranks(ranks), alone.box)[:, 0]
        kept = slice(None, None, -(-len(cells.starts[variable]) // _MOST_VERTICES))
        ends = cells.starts[variable][kept], cells.stops[variable][kept]
        return np.unique(np.hstack([self.vertices[variable], even, *ends]))

    def cut_points(self, parts: Box) -> Floats:
        """Return where to split each variable in each box if nothing better is known: after its
        middle cell in the forests, or else at its middle breakpoint, or else halfway. It is NaN
        where no split can matter."""
        cuts = np.full(parts.lower.shape, np.nan)
        if not self.is_stepwise or self.domain.ties:
            first, (last, beyond) = self.located(parts.lower)[0] + 1, self.located(parts.upper)
            last = last - (beyond == 0)
            middles = self.coordinates.take((first + last) // 2, mode="clip")
            parents = [parent for tie in self.domain.ties for parent in tie.parents]
            at = parents if self.is_stepwise else slice(None)
            cuts[:, at] = np.where(first <= last, middles, parts.centre)[:, at]
        if self.forests:
            middles, count = self.forests.middles(parts), len(self.forests.grid.starts)
            cuts[:, :count] = np.where(np.isnan(middles), cuts[:, :count], middles)
        return cuts

    @cached_property
    def is_stepwise(self) -> bool:
        """Whether the output depends on the variables through forests alone."""
        return bool(self.forests) and not self.is_smooth.any()

    @cached_property
    def magnitude(self) -> Floats:
        return np.hstack([*(abs(table).max(0) for table in self.tables), self.forests.magnitude])

    @cached_property
    def influence(self) -> Floats:
        """A rough measure of how much each output of the per-variable layers can move the network's
        output: the sum, over all paths between them, of the product of the absolute weights."""
        body = self.body
        pending = Coefficients(body, [(len(body.nodes) - 1, None, np.ones(body.outputs))])
        for i, node, a in pending:
            if not i:
                return np.nan_to_num(a)
            if isinstance(node, AffineOp):
                pending.add((s, None, node.maps.absolute.transposed(a)) for s in node.sources)
            elif isinstance(node, GatherOp):
                pending.add(node.gradient(a))
            elif isinstance(node, NonlinearOp):
                pending.add((source, None, node.spread(a)) for source in node.sources)
            elif isinstance(node, ForestOp):
                is_read = np.isin(np.arange(node.inputs), node.forest.trees.features)
                on_runs = a.reshape(-1, len(node.forest.bias)).sum(1)
                pending.add([(node.sources[0], None, np.outer(on_runs, is_read).ravel())])
        return np.ones(body.inputs)


def _needed(graph: FlatGraph, known: Collection[int]) -> set[int]:
    """Return the nodes from which the output is computed, as far back as the `known` ones."""
    needed = {len(graph.nodes) - 1}
    for i in reversed(range(len(graph.nodes))):
        needed.update(graph.nodes[i].sources if i in needed and i not in known else ())
    return needed


def _body(graph: FlatGraph, needed: Collection[int], cut: list[int], places: Ints) -> FlatGraph:
    builder = GraphBuilder(len(places), graph.dtype)
    sizes = np.cumsum([graph.nodes[i].size for i in cut])
    ids = dict(zip(cut, np.split(places, sizes[:-1]), strict=True))
    for i, node in enumerate(graph.nodes):
        if i in needed and i not in ids:
            ids[i] = builder.copy_node(node, [ids[source] for source in node.sources])
    return replace(builder.graph(ids[len(graph.nodes) - 1]), inputs_are_free=False)


def _errors(
    graph: FlatGraph, first: Mapping[int, Floats], last: Mapping[int, Floats]
) -> dict[int, Floats]:
    """Bound, for each node, how far its computed value may lie from the straight line between its
    values at the `first` and `last` end of a segment of the inputs."""
    errors, boxes, rounding = dict[int, Floats](), dict[int, Box](), graph.rounding
    for i in first:
        node, box = graph.nodes[i], Box(*np.sort([first[i], last[i]], axis=0))
        if i:
            xs = [boxes[source] for source in node.sources]
            errors[i] = carried_error(node, xs, [errors[s] for s in node.sources], rounding)
        else:
            errors[i] = rounding.share(1) * rounding.size(box.magnitude)
        for kink in node.function.kinks if isinstance(node, ActivationOp) else ():
            low, high = np.sort([first[node.sources[0]], last[node.sources[0]]], axis=0)
            errors[i] = errors[i] + 2 * np.minimum(kink - low, high - kink).clip(0)
        boxes[i] = rounding.checked(box.widened(errors[i]))
        errors[i] = np.where(np.isnan(boxes[i].lower), np.nan, errors[i])
    return errors
