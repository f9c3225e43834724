"""The flat graph's node for a forest: the sum of the leaf values that a row reaches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, Float, Rounding
from glassfold.flat_graph.forests.axes import Placement, grid_axes
from glassfold.flat_graph.forests.leaves import Leaves
from glassfold.flat_graph.forests.shapley import multipliers
from glassfold.flat_graph.forests.trees import Trees
from glassfold.flat_graph.operations import Evaluated, LinearTerm, Operation
from glassfold.ndarrays import Floats, Ints

_AT_ONCE = 2**17  # leaf values


@final
@dataclass(frozen=True, eq=False)
class ForestSum:
    """A forest with its leaf values, in float64. Tree `t` adds its leaf's row of `values` to the
    outputs from `trees.outputs[t]` on."""

    trees: Trees
    values: Floats  # leaves × the outputs of one tree
    bias: Floats
    dtype: Float  # of the network that it is a part of
    sums_in_single: bool = False  # whether the library that it came from adds in float32

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @cached_property
    def _by_output(self) -> list[tuple[slice, Ints]]:
        firsts = self.trees.outputs
        each = np.unique(firsts).tolist()
        return [(slice(at, at + self.width), np.flatnonzero(firsts == at)) for at in each]

    def total(self, of_trees: Floats) -> Floats:
        """Add up numbers of the shape rows × trees × outputs of a tree, into rows × outputs."""
        # Along the last axis, NumPy adds in the same order whatever the number of rows.
        if len(self.bias) == 1:
            return np.add.reduce(np.ascontiguousarray(of_trees[:, :, 0], float), 1, keepdims=True)
        sums = np.zeros((len(of_trees), len(self.bias)))
        for outputs, trees in self._by_output:
            some = of_trees if len(trees) == len(self.trees) else of_trees[:, trees]
            sums[:, outputs] += np.add.reduce(np.ascontiguousarray(some.swapaxes(1, 2)), 2)
        return sums

    def __call__(self, xs: Floats) -> Floats:
        if len(xs) > (step := max(1, _AT_ONCE // (len(self.trees) * self.width))):
            return np.concatenate([self(xs[at : at + step]) for at in range(0, len(xs), step)])
        return self.total(self.values.take(self.trees.leaves(xs), 0)) + self.bias

    @cached_property
    def leaves(self) -> Leaves:
        """The leaves on the forest's own grid, which has an axis for each feature that it reads,
        and a cell for each bin."""
        edges = self.trees.edges
        cells = [len(each) + 2 for each in edges.values()]
        placements = {f: Placement(i, np.arange(cells[i])) for i, f in enumerate(edges)}
        axes = grid_axes(cells, [(self.trees, placements)])
        return Leaves.of(self.trees, self.values, axes, placements)

    def cells_of(self, x: Box) -> Box:
        """Return the cells of the forest's own grid that each box of features touches. A feature
        of which nothing is known may be any number, or missing."""
        lower = np.where(np.isnan(x.lower) | np.isnan(x.upper), -np.inf, x.lower)
        ends = lower, np.where(np.isnan(x.lower), np.nan, x.upper)
        cells = np.zeros((2, len(lower), len(self.trees.edges)), int)
        for axis, feature in enumerate(self.trees.edges):
            cells[:, :, axis] = [self.trees.bins(feature, end[:, feature]) for end in ends]
        return Box(*cells)

    def interval(self, x: Box) -> Box:
        """Bound the outputs over each box of features, without allowing for rounding."""
        sums = self.leaves.interval(self.cells_of(x), len(self.bias))
        return sums.mapped(lambda end: end + self.bias[None])

    def equals(self, other: "ForestSum") -> bool:
        pairs = (self.values, other.values), (self.bias, other.bias)
        is_alike = (self.trees, self.dtype, self.sums_in_single) == (
            other.trees,
            other.dtype,
            other.sums_in_single,
        )
        return is_alike and all(np.array_equal(*pair) for pair in pairs)

    @cached_property
    def magnitude(self) -> Floats:
        """For each output, a bound on the sum of the sizes of its terms."""
        greatest = np.maximum.reduceat(abs(self.values), self.trees.first_leaves)
        return self.total(greatest[None])[0] + abs(self.bias)

    @cached_property
    def error(self) -> Floats:
        """For each output, a bound on the rounding of its sum, in any order."""
        rounding = Rounding(
            np.dtype(np.float32) if self.sums_in_single else self.dtype, np.dtype(float)
        )
        terms = int(np.bincount(self.trees.outputs).max()) * self.width
        return rounding.share(min(terms, len(self.trees)) + 4) * rounding.size(self.magnitude)


@final
@dataclass(frozen=True, eq=False)
class ForestOp(Operation):
    """A node that applies a forest to each run of `inputs` entries of its operand."""

    forest: ForestSum
    inputs: int
    is_forest = True

    @property
    def work(self) -> int:
        return 100 * len(self.forest.trees) * self.size // len(self.forest.bias)

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        ys = self.forest(xs[0].reshape(-1, self.inputs))
        return ys.reshape(*xs[0].shape[:-1], self.size).astype(xs[0].dtype, copy=False)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield from ()  # a forest is flat between its cuts

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        b, x = (v.reshape(-1, self.inputs) for v in np.broadcast_arrays(*baseline.xs, *point.xs))
        found = multipliers(self.forest.trees, self.forest.values, b, x, a.reshape(len(x), -1))
        yield self.sources[0], None, found.reshape(len(a), -1)

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        y = self.forest.interval(xs[0].mapped(lambda end: end.reshape(-1, self.inputs)))
        y = rounding.checked(y.widened(self.forest.error[None]), self.forest.magnitude[None])
        return y.mapped(lambda end: end.reshape(-1, self.size))


@final
@dataclass(frozen=True, eq=False)
class ForestDifferenceOp(Operation):
    """A node that gives a forest's output on its second operand minus that on its first."""

    run_once: ForestOp

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.run_once.evaluate(xs[1:]) - self.run_once.evaluate(xs[:1])

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield from ()

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        first, second = (self.run_once.interval([x], rounding) for x in xs)
        apart = Box(second.lower - first.upper, second.upper - first.lower)
        return apart.widened(1e-15 * apart.magnitude)
