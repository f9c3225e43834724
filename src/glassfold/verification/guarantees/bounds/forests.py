"""The forests that read a domain's variables directly, as functions of the domain's cells."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE, Box, Float, end_to_end
from glassfold.flat_graph.forests.axes import Placement, Placements, grid_axes
from glassfold.flat_graph.forests.leaves import Leaves, concatenate_leaves
from glassfold.flat_graph.forests.merging import merge_trees
from glassfold.flat_graph.forests.operation import ForestDifferenceOp, ForestOp, ForestSum
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import GatherOp
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.cells import CellGrid, Reading, exact_nodes
from glassfold.verification.guarantees.bounds.conflicts import TreeSum, Trial
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.forest_cuts import Branching, ForestBound

_KEPT_SUMS = 32


class _Block(NamedTuple):
    """A node of the graph: one run of a forest, or the difference between two runs."""

    forest: ForestSum
    runs: list[Placements]

    def stepping(self, variable: int) -> "_Block":
        """Return the difference between this forest in a variable's next cell and in its own."""
        (run,) = self.runs
        moved = {f: bins for f, (axis, bins) in run.items() if axis == variable}
        nexts = {f: Placement(variable, np.append(bins[1:], bins[-1])) for f, bins in moved.items()}
        return _Block(self.forest, [run, {**run, **nexts}])


class _Derived(NamedTuple):
    """An axis of the grid whose coordinate is a forest's output, which another forest reads."""

    source: int  # a block
    output: int
    reader: ForestSum
    feature: int
    parents: tuple[int, ...]  # the variables that the output depends on
    reads: tuple[object, ...]  # where each feature lies that the output's trees read


def distinct_rows(matrix: Floats) -> tuple[list[tuple[float, ...]], Ints]:
    """Return a matrix's distinct rows, which must be few, and which of them each row is."""
    distinct, which = list[tuple[float, ...]](), np.full(len(matrix), -1)
    while len(left := np.flatnonzero(which < 0)):
        which[(matrix == matrix[left[:1]]).all(1)] = len(distinct)
        distinct.append(tuple(matrix[left[0]].tolist()))
    return distinct, which


def _origins(graph: FlatGraph, node: int) -> Ints:
    """Return, for each entry of a node, the node that computes it and its entry there."""
    size, operation = graph.nodes[node].size, graph.nodes[node]
    if not isinstance(operation, GatherOp):
        return np.array([np.full(size, node), np.arange(size)])
    return operation.evaluate([_origins(graph, s) for s in operation.sources])  # type: ignore[misc, return-value]


def _readable(graph: FlatGraph, exact: list[int]) -> Iterator[tuple[int, ForestSum, list[Ints]]]:
    """Yield each node that runs a forest on `exact` nodes and on earlier forests alone, with the
    origins of the features in each of its runs."""
    known = set(exact)
    for i, node in enumerate(graph.nodes):
        once = node.run_once if isinstance(node, ForestDifferenceOp) else node
        if isinstance(once, ForestOp) and once.size == len(once.forest.bias):
            origins = [_origins(graph, source) for source in node.sources]
            read = [*once.forest.trees.edges]
            if all(known.issuperset(each[0, read].tolist()) for each in origins):
                known.update([i] * (once is node))
                yield i, once.forest, origins


@final
class DomainForests:
    """The forests of a network that read its variables directly, or read other such forests.

    Their grid has an axis for each variable, and then one for each forest's output that another
    reads. `nodes` lists them in the graph, and arrays here have all their outputs end to end.
    """

    def __init__(self, domain: Domain, network: EncodedNet, separable: Mapping[int, Ints]) -> None:
        graph, self._count = network.graph, len(domain)
        self._network, exact = network, exact_nodes(graph, separable)
        found = [*_readable(graph, exact)]
        self.nodes = [i for i, _, _ in found]
        # If set before any bound: the cells' distances, and the radius that bounds are to cover.
        self.ball: tuple[list[Floats], float] | None = None
        self.merges: list[Ints] = []  # by round, the trees that were last merged for that ball
        self._blocks, self._derived = list[_Block](), list[_Derived]()
        self._ends = np.cumsum([0, *(graph.nodes[i].size for i in self.nodes)])
        self.size = int(self._ends[-1])
        readings = {
            (forest, feature, node, entry): None
            for _, forest, origins in found
            for each in origins
            for feature in forest.trees.edges
            for node, entry in [each[:, feature].tolist()]
            if node in exact
        }
        listed = [Reading(*key, max(0, int(separable[key[2]][key[3]]))) for key in readings]
        self.grid = CellGrid(domain, network, exact, listed)
        pairs = zip(listed, self.grid.bins, strict=True)
        placed = {reading[:4]: Placement(reading.variable, bins) for reading, bins in pairs}
        for _, forest, origins in found:
            runs = [self._place(forest, each, placed) for each in origins]
            self._blocks.append(_Block(forest, runs))
        cells = [*map(len, self.grid.starts)]
        cells += [len(each.reader.trees.edges[each.feature]) + 2 for each in self._derived]
        self._cell_counts = cells
        self._firsts = np.cumsum([0, *cells[: self._count]])[:-1]
        self._starts, self._stops = map(np.concatenate, (self.grid.starts, self.grid.stops))
        self._leaves = functools.cache(self._list_leaves)
        self._sums = functools.lru_cache(_KEPT_SUMS)(self._sum)
        sums = [(forest, len(runs)) for forest, runs in self._blocks]
        self.error = np.hstack([[], *(runs * forest.error for forest, runs in sums)])
        self._biases = np.hstack([[], *((runs == 1) * forest.bias for forest, runs in sums)])
        self.magnitude = np.hstack([[], *(runs * forest.magnitude for forest, runs in sums)])
        self.error[~(self.magnitude < graph.rounding.most)] = np.nan

    def __bool__(self) -> bool:
        return bool(self.nodes)

    def _place(
        self, forest: ForestSum, origins: Ints, placed: Mapping[Any, Placement]
    ) -> Placements:
        placements, known = {}, {self._name(each): i for i, each in enumerate(self._derived)}
        for feature, edges in forest.trees.edges.items():
            node, entry = origins[:, feature].tolist()
            if node not in self.nodes:
                placements[feature] = placed[forest, feature, node, entry]
                continue
            source = self.nodes.index(node)
            derived = _Derived(source, entry, forest, feature, *self._inputs_of(source, entry))
            if known.setdefault(self._name(derived), len(self._derived)) == len(self._derived):
                self._derived.append(derived)
            axis = self._count + known[self._name(derived)]
            placements[feature] = Placement(axis, np.arange(len(edges) + 2))
        return placements

    def _name(self, derived: _Derived) -> tuple[object, ...]:
        """Two runs of one forest share an output's axis if its trees read the same in both."""
        return self._blocks[derived.source].forest, *derived[1:]

    def _inputs_of(self, block: int, output: int) -> tuple[tuple[int, ...], tuple[object, ...]]:
        forest, (run,) = self._blocks[block]
        trees = forest.trees
        adds = np.flatnonzero((trees.outputs <= output) & (output < trees.outputs + forest.width))
        each = (trees.features[trees.roots[t] :][: trees.sizes[t]] for t in adds)
        features = np.unique(np.concatenate([[-1], *each]))[1:].tolist()
        parents = sorted({v for f in features for v in self._variables_of(run[f].axis)})
        return tuple(parents), tuple((run[f].axis, run[f].bins.tobytes()) for f in features)

    def _variables_of(self, axis: int) -> tuple[int, ...]:
        return (axis,) if axis < self._count else self._derived[axis - self._count].parents

    def _list_leaves(self, block: int, stepping: int | None = None) -> Leaves:
        """Return a block's leaves. With a variable that is `stepping`, they give in each cell how
        the outputs change from that cell of the variable to its next."""
        blocks = [each if stepping is None else each.stepping(stepping) for each in self._blocks]
        each_run = ((forest.trees, run) for forest, runs in blocks for run in runs)
        (forest, runs), axes = blocks[block], grid_axes(self._cell_counts, each_run)
        if len(runs) > 1:
            return Leaves.of_difference(forest.trees, forest.values, axes, (runs[0], runs[1]))
        leaves = Leaves.of(forest.trees, forest.values, axes, runs[0])
        return leaves.within(*self.ball) if self.ball else leaves

    def _interval(self, block: int, cells: Box) -> Box:
        forest, runs = self._blocks[block]
        sums = self._leaves(block).interval(cells, len(forest.bias))
        return sums.mapped(lambda end: end + forest.bias[None] * (len(runs) == 1))

    def cells_of(self, parts: Box) -> Box:
        """Return the first and the last cell that each box touches, on every axis."""
        cells = parts.mapped(self.grid.cells_of)
        if not self._derived:
            return cells
        cells = cells.mapped(lambda end: np.pad(end, [(0, 0), (0, len(self._derived))]))
        interval = functools.cache(lambda source: self._interval(source, cells))
        for axis, (source, output, reader, feature, *_) in enumerate(self._derived, self._count):
            ends = interval(source)[:, output].widened(self.error[self._ends[source] + output])
            cells.lower[:, axis] = reader.trees.bins(feature, np.fmax(ends.lower, -np.inf))
            cells.upper[:, axis] = reader.trees.bins(feature, ends.upper)
        return cells

    def interval(self, parts: Box) -> Box:
        """Bound the outputs over each box. Rounding may move them by `error` more."""
        if not self:
            return parts[:, :0]
        cells = self.cells_of(parts)
        return end_to_end([self._interval(block, cells) for block in range(len(self.nodes))])

    def at(self, points: Floats) -> Floats:
        """Return the outputs at these points, in float64."""
        nodes, entries = self._network.graph.nodes, self._network.encode(points[:, : self._count])
        forests = {i: forest for i, (forest, _) in zip(self.nodes, self._blocks, strict=True)}

        @functools.cache
        def value(i: int, dtype: Float) -> Floats:
            if i and i not in forests:
                return nodes[i].run([value(source, dtype) for source in nodes[i].sources])
            return (run(forests[i], nodes[i].sources[0]) if i else entries).astype(dtype)

        @functools.cache
        def run(forest: ForestSum, source: int) -> Floats:
            return forest(value(source, forest.dtype))

        each = (
            [run(forest, source) for source in nodes[i].sources] for i, forest in forests.items()
        )
        return np.hstack([ys[1] - ys[0] if len(ys) > 1 else ys[0] for ys in each])

    def are_constant(self, parts: Box, only_differences: bool = False) -> Bools:
        """Tell in which boxes every tree has one value, so that not even rounding varies. With
        `only_differences`, tell where every tree has the same value in both of two runs."""
        cells, is_constant = self.cells_of(parts), np.ones(len(parts.lower), bool)
        for block, (_, runs) in enumerate(self._blocks):
            if len(runs) > 1 or not only_differences:
                is_constant &= self._leaves(block).are_constant(cells, only_differences)
        return is_constant

    @property
    def allow_for_another_sum(self) -> bool:
        """Whether `error` also covers a source library that rounds more than the network does."""
        return any(forest.sums_in_single and forest.dtype == DOUBLE for forest, _ in self._blocks)

    @property
    def most_leaves(self) -> int:
        return max(
            (int(forest.trees.sizes.max() + 1) // 2 for forest, _ in self._blocks), default=0
        )

    def are_compared(self, read: Collection[int]) -> bool:
        """Tell whether each forest among the nodes `read` is one of two runs whose difference has
        a node too."""
        nodes, runs = self._network.graph.nodes, dict[int, set[tuple[ForestSum, int]]]()
        for i, (forest, _) in zip(self.nodes, self._blocks, strict=True):
            runs[i] = {(forest, source) for source in nodes[i].sources}
        compared = {run for i in runs if len(nodes[i].sources) > 1 for run in runs[i]}
        return all(runs[i] <= compared for i in runs if i in read)

    def _sum(self, coefficients: tuple[float, ...], stepping: int | None) -> TreeSum:
        parts = []
        for block, a in enumerate(np.split(np.array(coefficients), self._ends[1:-1])):
            if a.any():
                leaves = self._leaves(block, stepping)
                parts.append(replace(leaves, values=leaves.scores(a)[:, None]))
        leaves = concatenate_leaves(parts or [Leaves.none(grid_axes(self._cell_counts, []))])
        if ball := self.ball:  # its trees are small, and many read the same few variables
            leaves, self.merges = merge_trees(leaves, lambda each: each.within(*ball))
        return TreeSum(leaves.ranked(leaves.values[:, 0]))

    def bound(
        self, parts: Box, a: Floats, homes: Floats | None = None, stepping: int | None = None
    ) -> ForestBound:
        """Bound `a · outputs` from below over each box, without allowing for rounding. With a
        variable that is `stepping`, bound its change from any cell of that variable to the next.
        `homes` has a point of each box, from which the `pulls` are measured."""
        cells = self.cells_of(parts)
        if stepping is not None:
            cells = self._steps(cells, stepping)
        home_cells, count = cells.lower.copy(), self._count
        if homes is not None:
            home_cells[:, :count] = self.grid.cells_of(homes)
        trial = self._sums(tuple(a.tolist()), stepping)(cells, home_cells)
        both = trial.halves.min(0).max(1, where=trial.axes >= 0, initial=-np.inf)
        least = np.maximum(trial.least, both)
        first, last = (
            self._firsts[None] + end[:, :count] for end in (trial.best.lower, trial.best.upper)
        )
        best = Box(self._starts[first], self._stops[last]).cut(parts[:, :count])
        return ForestBound(
            least + (stepping is None) * a @ self._biases,
            best,
            self._branching(trial, least, cells),
        )

    def bound_each(self, parts: Box, a: Floats, homes: Floats) -> ForestBound:
        """Bound `a · outputs` from below, with a row of coefficients for each box."""
        distinct, which = distinct_rows(a)
        if len(distinct) == 1:
            return self.bound(parts, a[0], homes)
        groups = (which == i for i in range(len(distinct)))
        each = [self.bound(parts[rows], a[rows][0], homes[rows]) for rows in groups]
        back = np.argsort(np.argsort(which, kind="stable"))
        least, best, branchings = zip(*each, strict=True)
        ends = np.hstack([[box.lower, box.upper] for box in best])
        joined = (np.concatenate(part, -2)[..., back, :] for part in zip(*branchings, strict=True))
        return ForestBound(np.hstack(least)[back], Box(*ends[:, back]), Branching(*joined))

    @staticmethod
    def _steps(cells: Box, variable: int) -> Box:
        """Return the cells from which the variable can step to the next without leaving the box."""
        upper = cells.upper.copy()
        upper[:, variable] = np.maximum(upper[:, variable] - 1, cells.lower[:, variable])
        return Box(cells.lower, upper)

    def jumps(self, parts: Box, variable: int) -> Box:
        """Bound how the outputs change as a variable steps from a cell of each box to the next."""
        cells, jumps = self.cells_of(parts), list[Box]()
        steps = self._steps(cells, variable)
        for block, (forest, (run,)) in enumerate(self._blocks):
            own = self._leaves(block, variable).interval(steps, len(forest.bias))
            # If a forest that this one reads may jump too, anything within the box may follow.
            read = (
                self._derived[p.axis - self._count] for p in run.values() if p.axis >= self._count
            )
            moves = [jumps[each.source].magnitude[:, each.output] > 0 for each in read]
            if np.any(moves):
                width = np.any(moves, 0)[:, None] * 2 * self._interval(block, cells).radius
                own = own.widened(width)
            jumps.append(own)
        return end_to_end(jumps)

    def passes_on(self, variable: int) -> bool:
        """Tell whether the variable reaches a forest by way of another."""
        return any(variable in each.parents for each in self._derived)

    def _branching(self, trial: Trial, least: Floats, cells: Box) -> Branching:
        variables, rises = trial.axes.copy(), trial.halves - trial.least[:, None]
        gains = np.sqrt((rises + 0.02 * trial.conflicts).prod(0)) + 1e-30
        is_own = (variables >= 0) & (variables < self._count)
        for row, k in np.argwhere(variables >= self._count).tolist():
            parents = np.array(self._variables_of(variables[row, k]), int)
            widths = np.append(cells.upper[row, parents] - cells.lower[row, parents], 0.5)
            variables[row, k] = np.append(parents, -1)[widths.argmax()]
        at = np.where(is_own, self._firsts[variables] + trial.cuts, 0)
        stops = np.where(is_own, self._stops[at], np.nan)
        starts = np.where(is_own, self._starts.take(at + 1, mode="clip"), np.nan)
        rises = np.where(is_own, np.maximum(trial.halves - least[:, None], 0), 0)
        is_best = np.where(trial.axes >= 0, trial.halves.min(0), -np.inf) == least[:, None]
        lifts = np.where(
            is_best & (least > trial.least)[:, None], (least - trial.least)[:, None], 0
        )
        pulls = trial.pulls[:, : self._count]
        return Branching(variables, stops, starts, rises, lifts, gains, pulls)

    def middles(self, parts: Box) -> Floats:
        """Return the last value of each variable's middle cell in each box, or NaN if the box has
        only one of its cells."""
        lower, upper = self.grid.cells_of(parts.lower), self.grid.cells_of(parts.upper)
        return np.where(lower < upper, self._stops[self._firsts + (lower + upper) // 2], np.nan)

    def cell_around(self, points: Floats) -> Box:
        at = self._firsts + self.grid.cells_of(points)
        return Box(self._starts[at], self._stops[at])
