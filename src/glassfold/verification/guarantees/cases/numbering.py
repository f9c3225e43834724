"""Value numbering (Cocke, 1970) over a domain: values that are always equal get one number.

Two values are equal if the same operation computes them from equal operands. Three kinds are
compared by what they give instead: a value with only one possibility, an exact function of one
variable, and a small decision tree on such functions. Each value also gets an interval.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.forests.operation import ForestOp
from glassfold.flat_graph.linear_maps import Diagonal, IdentityMap
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    GatherOp,
    MaxOp,
    Operation,
    ProductOp,
    SoftmaxOp,
)
from glassfold.flat_graph.relaxations.scalings import RESCALING_TERMS
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.cells import CellGrid, Reading, is_exact, is_sum
from glassfold.verification.guarantees.bounds.encoded import NO_OWNER, EncodedNet

MOST_CELLS = 2**15  # of a tree that is tabulated
Numbers = dict[Hashable, int]  # shared by the networks that are compared


class Table(NamedTuple):
    """A function that is constant on each cell of a grid over a few variables."""

    starts: Mapping[int, Floats]  # for each of its variables in order, where each cell starts
    values: Floats  # with an axis for each variable

    @property
    def contents(self) -> Hashable:
        return *self.starts, *(each.tobytes() for each in (*self.starts.values(), self.values))

    def on(self, starts: Mapping[int, Floats]) -> Floats:
        """Return its values on a finer grid, with an axis of length 1 for each other variable."""
        cells = (own.searchsorted(starts[i], "right") - 1 for i, own in self.starts.items())
        shape = [len(each) if i in self.starts else 1 for i, each in starts.items()]
        return self.values[np.ix_(*cells)].reshape(shape)


class _OfOneVariable(NamedTuple):
    """A node whose entries are each an exact function of one variable. On an interval of that
    variable, an entry is either constant or a copy of an input."""

    owners: Ints
    at_ends: Floats  # the ends of its variable's intervals × entries
    copied: Ints  # the number of the input that it copies, or 0


def exact_scalings(node: Operation) -> Bools:
    """Tell which entries of a node only multiply by a power of two, which rounds nothing."""
    if not isinstance(node, AffineOp) or not isinstance(node.maps.exact, Diagonal):
        return np.zeros(node.size, bool)
    is_power = abs(np.frexp(node.maps.exact.weight)[0]) == 0.5
    return is_power & (node.bias == 0) & (node.terms == RESCALING_TERMS)


@final
class NumberedNet:
    """A network on a domain, with a number and an interval for each entry of each node.

    `tables` has the small trees by number. `contenders` has, for each maximum, the numbers of the
    operands that may be the greatest.
    """

    def __init__(self, domain: Domain, network: EncodedNet, known: Numbers, clock: Clock) -> None:
        self.domain, self.network, self.graph, self._known = domain, network, network.graph, known
        self.numbers, self.boxes = list[Ints](), list[Box]()
        self.tables, self.contenders = dict[int, Table](), dict[int, list[int]]()
        self._exact = dict[int, _OfOneVariable]()
        ends = [variable.ends for variable in domain.variables]
        rows = np.arange(max(map(len, ends)))
        self._ends = np.column_stack([each.take(rows, mode="clip") for each in ends])
        spans = (
            np.append(v.starts, v.stops)[np.tile(v.starts < v.stops, 2)] for v in domain.variables
        )
        self._is_on_span = np.column_stack([*map(np.isin, self._ends.T, spans)])
        with np.errstate(all="ignore"):
            for i, node in enumerate(self.graph.nodes):
                clock.check()
                numbers, box = self._visit(i, node)
                is_fixed = (box.lower == box.upper)[0]
                numbers[is_fixed] = self._numbered(box.lower[0, is_fixed].tolist())
                self.numbers.append(numbers)
                self.boxes.append(box)

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each number, the first node and entry that computes it."""
        places = dict[int, tuple[int, int]]()
        for i, numbers in reversed([*enumerate(self.numbers)]):
            places.update((number, (i, entry)) for entry, number in enumerate(numbers.tolist()))
        return places

    def interval(self, number: int) -> tuple[float, float]:
        node, entry = self.places[number]
        return float(self.boxes[node].lower[0, entry]), float(self.boxes[node].upper[0, entry])

    def _numbered(self, keys: Iterable[Hashable]) -> Ints:
        known = self._known
        return np.array([known.setdefault(key, len(known) + 1) for key in keys], int)

    def _visit(self, i: int, node: Operation) -> tuple[Ints, Box]:
        if exact := self._as_exact(i, node):
            self._exact[i], values = exact, exact.at_ends.astype(float)
            contents = map(bytes, values.T.copy() + 0.0)  # which turns −0 into 0
            keys = zip(exact.owners.tolist(), exact.copied.tolist(), contents, strict=True)
            box = Box(values.min(0)[None], values.max(0)[None])
            return self._numbered(keys), self.graph.rounding.checked(box)
        xs, boxes = [self.numbers[s] for s in node.sources], [self.boxes[s] for s in node.sources]
        box = node.interval(boxes, self.graph.rounding)
        if isinstance(node, GatherOp):
            return node.evaluate(xs), box  # type: ignore[arg-type, return-value]
        if isinstance(node, MaxOp):
            return self._number_maxima(node, xs[0], boxes[0]), box
        if isinstance(node, ForestOp) and (tables := self._tabulate(node)):
            numbers = self._numbered(table.contents for table in tables)
            self.tables.update(zip(numbers.tolist(), tables, strict=True))
            ranges = np.array([(table.values.min(), table.values.max()) for table in tables])
            return numbers, Box(*ranges.T[:, None])
        if (is_scaled := exact_scalings(node)).any():
            ends = np.sort([node.evaluate([end]) for end in (boxes[0].lower, boxes[0].upper)], 0)
            box = box.cut(Box(*np.where(is_scaled, ends, np.nan)))
        return self._number_results(i, node, xs), box

    def _as_exact(self, i: int, node: Operation) -> _OfOneVariable | None:
        if not i:
            entries, owners = self.network.encode(self._ends), self.network.owners
            on_spans = np.where(self._is_on_span[:, owners], entries, 0).T.copy()
            keys = ((self.graph.dtype, bytes(each)) for each in on_spans)
            copied = self._numbered(keys) * (np.ptp(on_spans, axis=1) > 0) * ~self.graph.is_token
            return _OfOneVariable(owners, entries.astype(self.graph.dtype), copied)
        if not is_exact(self.graph, node) or not set(node.sources) <= self._exact.keys():
            return None
        xs = [self._exact[source] for source in node.sources]
        at_ends, none = node.run([x.at_ends for x in xs]), np.zeros(node.size, int)
        if isinstance(node, GatherOp):
            gathered: Any = [node.evaluate(each) for each in zip(*xs, strict=True)]
            return _OfOneVariable(*gathered)
        if isinstance(node, LookupOp):
            return _OfOneVariable(
                xs[0].owners.repeat(node.size // len(node.entries)), at_ends, none
            )
        if not is_sum(node):
            return _OfOneVariable(none + NO_OWNER, at_ends, none)
        owners = np.maximum(*(x.owners for x in xs))
        is_own = [(x.owners == owners) | (np.ptp(x.at_ends, axis=0) == 0) for x in xs]
        is_zero = [~(self._is_on_span[:, owners] & (x.at_ends != 0)).any(0) for x in xs]
        if not (np.all(is_own) and np.any(is_zero, 0).all()):
            return None
        return _OfOneVariable(owners, at_ends, np.where(is_zero[0], xs[1].copied, xs[0].copied))

    def _number_maxima(self, node: MaxOp, operands: Ints, box: Box) -> Ints:
        """Number each maximum by the operands that may win. If only one may, it is that one."""
        lower, upper = (node.to_parts(end)[0].T for end in (box.lower, box.upper))
        may_win = ~(upper <= lower.max(1, keepdims=True))
        may_win[np.arange(node.size), lower.argmax(1)] = True
        numbers = []
        for each, is_kept in zip(node.to_parts(operands).T, may_win, strict=True):  # type: ignore[arg-type]
            first, *others = kept = [*dict.fromkeys(each[is_kept].tolist())]
            numbers.append(int(self._numbered([("max", *kept)])[0]) if others else first)
            if others:
                self.contenders[numbers[-1]] = kept
        return np.array(numbers)

    def _tabulate(self, node: ForestOp) -> list[Table]:
        """Return a table for each output of a lone tree on few cells, which adds nothing up."""
        forest, (source,) = node.forest, node.sources
        is_lone = len(forest.trees) == 1 and not forest.bias.any() and node.size == forest.width
        if not is_lone or source not in self._exact:
            return []
        owners = np.maximum(self._exact[source].owners, 0).tolist()
        readings = [Reading(forest, f, source, f, owners[f]) for f in forest.trees.edges]
        grid = CellGrid(self.domain, self.network, [*self._exact], readings)
        starts = {i: each for i, each in enumerate(grid.starts) if len(each) > 1}
        if math.prod(shape := [*map(len, starts.values())]) > MOST_CELLS:
            return []
        cells = dict(
            zip(starts, np.indices(shape).reshape(len(shape), math.prod(shape)), strict=True)
        )
        xs = np.zeros((math.prod(shape), node.inputs))
        for reading, features in zip(readings, grid.features(grid.starts), strict=True):
            xs[:, reading.feature] = features[cells.get(reading.variable, 0)]
        ys = forest(xs).astype(self.graph.dtype).astype(float)
        return [_without_idle_variables(Table(starts, y.reshape(shape))) for y in ys.T]

    def _number_results(self, i: int, node: Operation, xs: list[Ints]) -> Ints:
        """Number a node's entries by its operation, its weights and its operands."""
        kind: list[Hashable] = [type(node), self.graph.dtype]
        if isinstance(node, AffineOp):
            weights = node.maps.exact
            kind += [
                type(weights),
                node.terms,
                *(getattr(weights, f.name) for f in fields(weights)[1:]),
            ]
            if isinstance(weights, Diagonal | IdentityMap):
                xs = [*xs, np.broadcast_to(weights.weight, node.size), node.bias]
                return self._number_entrywise(kind, xs)
            kind += [weights.weight.shape, weights.weight.tobytes(), node.bias.tobytes()]
        elif isinstance(node, ActivationOp | ProductOp):
            return self._number_entrywise([*kind, id(getattr(node, "function", None))], xs)
        elif isinstance(node, ForestOp):
            forest = node.forest
            kind += [forest.trees, forest.values.tobytes(), forest.bias.tobytes()]
            xs = [xs[0].reshape(-1, node.inputs)[:, [*forest.trees.edges]]]
        elif isinstance(node, SoftmaxOp):
            kind += [node.span, node.is_log]
        elif not isinstance(node, ConstantOp):
            kind += [self, i]
        (whole,) = self._numbered([(*kind, *(x.tobytes() for x in xs))]).tolist()
        return self._numbered(("entry", whole, entry) for entry in range(node.size))

    def _number_entrywise(self, kind: list[Hashable], xs: list[Ints]) -> Ints:
        (operation,) = self._numbered([tuple(kind)]).tolist()
        each = zip(*(x.tolist() for x in xs), strict=True)
        return self._numbered(("each", operation, *operands) for operands in each)


def _without_idle_variables(table: Table) -> Table:
    is_read = [bool(np.ptp(table.values, axis=i).any()) for i in range(table.values.ndim)]
    starts = {
        i: each for (i, each), read in zip(table.starts.items(), is_read, strict=True) if read
    }
    return Table(
        starts, np.asarray(table.values[tuple(slice(None) if read else 0 for read in is_read)])
    )
