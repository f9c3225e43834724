"""Rewrites a flat graph's operations into fewer and larger steps, for predictions.

Embeddings are read from tables, and only those entries that are used. Like operations side by
side, such as the layers of an ensemble's members, become one. Each number is still made from the
same operands by the same operation, so the graph's bounds hold for a schedule's results.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.flat_graph.boxes import Float
from glassfold.flat_graph.linear_maps import (
    Convolution,
    Diagonal,
    IdentityMap,
    LinearMap,
    Matrix,
    Total,
)
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.multipliers import secant
from glassfold.flat_graph.node_list import NodeList
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    Evaluated,
    GatherOp,
    LinearTerm,
    Operation,
    Step,
)
from glassfold.flat_graph.products import TALLEST
from glassfold.flat_graph.tabulating import Curves, FindPieces, ReadTables, find_curves
from glassfold.ndarrays import Floats, Ints

_FEW_ENTRIES = 4  # up to which one call for all the terms of a sum is quicker than one for each
_IN_CACHE, _IN_MEMORY = 2**18, 2**22  # entries of the widest step, for all the rows of a block


@functools.cache
def _keep_freed_memory() -> None:
    """Free one large array. From then on glibc reuses smaller ones, where it would otherwise hand
    each back to the system, and fault its pages in again for the next block."""
    np.empty(2**24, np.uint8)


def _picker(places: tuple[int, ...]) -> Callable[[list[Floats]], Sequence[Floats]]:
    """Return a function that picks these items of a list, with no loop in Python."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


@final
class Schedule:
    """Runs some steps on a block of rows at a time. The first step is the input."""

    def __init__(self, steps: Sequence[Step], dtype: Float) -> None:
        self.steps, self.dtype, widest = steps, dtype, max(step.size for step in steps)
        tiles = max(1, round(_IN_CACHE / (widest * TALLEST)))
        self._block = max(1, min(tiles * TALLEST, _IN_MEMORY // widest))
        last = {source: i for i, step in enumerate(steps) for source in step.sources}
        self._calls = [
            (step.run, _picker(step.sources), {s for s in step.sources if last[s] == i})
            for i, step in enumerate(steps[1:], 1)
        ]

    def __call__(self, points: Floats) -> Floats:
        ys = np.empty((len(points), self.steps[-1].size), self.dtype)
        if len(points) > TALLEST:
            _keep_freed_memory()
        with one_blas_thread, np.errstate(all="ignore"):  # an overflow shows in the result
            for at in range(0, len(points), self._block):
                ys[at : at + self._block] = self._run(points[at : at + self._block])
        return ys

    def _run(self, points: Floats) -> Any:
        values: list[Any] = [np.ascontiguousarray(points, self.dtype)]
        for run, pick, finished in self._calls:
            values.append(run(pick(values)))
            for source in finished:  # fresh memory would cost more than the arithmetic
                values[source] = None
        return values[-1]


@final
@dataclass(frozen=True, eq=False)
class _Affine(Step):
    map: LinearMap
    bias: Floats
    is_affine = True

    def run(self, xs: Sequence[Floats]) -> Floats:
        return self.map.run(sum(xs[1:], xs[0]), self.bias)

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        pulled = self.map.run_transposed(a)
        return ((source, None, pulled) for source in self.sources)


@final
@dataclass(frozen=True, eq=False)
class _Scale(Step):
    """A rescaling, without a gain of 1 or a bias of 0."""

    gain: Floats | None
    bias: Floats | None
    is_affine = True

    def run(self, xs: Sequence[Floats]) -> Floats:
        y = xs[0] if self.gain is None else xs[0] * self.gain
        return y if self.bias is None else y + self.bias

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        yield self.sources[0], None, a if self.gain is None else a * self.gain


@final
@dataclass(frozen=True, eq=False)
class _Sums(Step):
    """Adds up each run of its operand's entries."""

    total: Total
    is_affine = True

    def run(self, xs: Sequence[Floats]) -> Floats:
        return self.total.of_runs(xs[0])

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        yield self.sources[0], None, (a * self.total.weight[0]).repeat(len(self.total.weight), 1)


@final
class _AddInTurn(Step):
    """Adds up the chunks of its operand, from the first to the last."""

    is_affine = True

    def run(self, xs: Sequence[Floats]) -> Floats:
        return np.add.accumulate(xs[0].reshape(len(xs[0]), -1, self.size), 1)[:, -1]

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        yield self.sources[0], None, np.hstack([a] * (point.xs[0].shape[1] // self.size))


@final
@dataclass(frozen=True, eq=False)
class _AreEqual(Step):
    """Gives 1 where its operand equals `values`, and 0 elsewhere."""

    values: Floats

    def run(self, xs: Sequence[Floats]) -> Floats:
        return (xs[0] == self.values).astype(self.values.dtype)

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        rise, run = point.y - baseline.y, point.xs[0] - baseline.xs[0]
        yield self.sources[0], None, a * secant(rise, run)


class _Embedding(NamedTuple):
    """A vector that is a row of `heights`, plus a share of the same row of any `slopes`."""

    row: int  # an id
    share: int  # an id
    heights: Floats
    slopes: Floats | None = None


def _only_adds(node: Operation) -> bool:
    is_sum = isinstance(node, AffineOp) and isinstance(node.maps.native, IdentityMap)
    return is_sum and not node.native_bias.any()  # type: ignore[attr-defined]


def _are_equal(one: Any, other: Any) -> bool:
    """Tell whether two operations, or parts of them, are equal in all but their sources."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if is_dataclass(one):
        names = (field.name for field in fields(one) if field.name != "sources")
        return all(_are_equal(getattr(one, name), getattr(other, name)) for name in names)
    return np.array_equal(one, other)


def make_schedule(nodes: Sequence[Operation], dtype: Float) -> Schedule:
    with np.errstate(all="ignore"):
        return Schedule(_Scheduler(nodes, dtype).steps(), dtype)


@final
class _Scheduler(NodeList[Step]):
    """Gives each entry of the graph an id among the steps' results. An embedding's entries have
    negative ids, and get a step only when they are read."""

    def __init__(self, graph: Sequence[Operation], dtype: Float) -> None:
        super().__init__(graph[0].size)
        self._graph, self._dtype = graph, dtype
        self._ids: dict[int, Ints] = {0: self.inputs}
        self._embeddings, self._ends = list[_Embedding](), [0]
        readers = np.bincount([s for node in graph for s in node.sources], minlength=len(graph))
        self._curves = {
            i: curves for i in range(len(graph)) if (curves := find_curves(graph, i, readers))
        }
        self._terms = dict[int, tuple[int, ...]]()  # of each series of additions, ((a + b) + c)…
        for i, node in enumerate(graph):
            if _only_adds(node):
                first, *rest = node.sources
                earlier = self._terms.get(first) if readers[first] == 1 else None
                self._terms[i] = *(earlier or [first]), *rest

    def steps(self) -> tuple[Step, ...]:
        for level in self._levels():
            alike, twins = dict[Hashable, list[int]](), self._twins(level)
            for i in level:
                if i not in twins:
                    alike.setdefault(self._kind(i), []).append(i)
            for group in alike.values():
                ids, ends = self._visit(group), [0]
                for i in group:
                    ends.append(ends[-1] + self._graph[i].size)
                    self._ids[i] = ids[ends[-2] : ends[-1]]
            self._ids.update((i, self._ids[twin]) for i, twin in twins.items())
        return self._needed_for(self._ids[len(self._graph) - 1])

    def _sources(self, i: int) -> tuple[int, ...]:
        if i in self._curves:
            return (self._curves[i].source,)
        return self._terms.get(i, self._graph[i].sources)

    def _levels(self) -> list[list[int]]:
        """Group the nodes that the output needs, so that each reads only earlier groups."""
        needed = {len(self._graph) - 1}
        for i in reversed(range(len(self._graph))):
            needed.update(self._sources(i) if i in needed else ())
        depths = {0: (0, 0)}  # a copy takes no time, so it does not put a node out of step
        for i in sorted(needed - {0}):
            depth, copies = max(depths[source] for source in self._sources(i))
            is_copy = isinstance(self._graph[i], GatherOp)
            depths[i] = (depth, copies + 1) if is_copy else (depth + 1, 0)
        order = sorted(depths, key=depths.__getitem__)[1:]
        return [[*level] for _, level in itertools.groupby(order, depths.__getitem__)]

    def _twins(self, level: list[int]) -> dict[int, int]:
        """Map each node that repeats an earlier one's work to that one. A model that keeps claims
        may hold several copies of its embeddings and its trees."""
        twins, seen = dict[int, int](), dict[Hashable, list[tuple[int, object]]]()
        for i in level:
            node = self._curves.get(i) or self._graph[i]
            earlier = seen.setdefault(tuple(self._ids[s].tobytes() for s in self._sources(i)), [])
            if isinstance(node, GatherOp):  # it makes no step
                continue
            work = node[1:] if isinstance(node, Curves) else node
            if twin := next((j for j, other in earlier if _are_equal(work, other)), None):
                twins[i] = twin
            else:
                earlier.append((i, work))
        return twins

    def _kind(self, i: int) -> Hashable:
        """Return a key that is equal for the nodes of a level that become one step."""
        match node := self._graph[i]:
            case AffineOp(sources=(_,), maps=(_, _, Matrix(weight=weight) as map_)):
                is_plain = type(map_) is Matrix and len(weight) == node.size
                return weight.shape if is_plain else i
            case ActivationOp(sources=(source,)):
                return node.function, self._owner(int(self._ids[source][0]))
            case LookupOp(table=None):
                return "one-hot"
        return i

    def _visit(self, group: list[int]) -> Ints:
        """Add the step for some nodes of one kind, and return the ids of all their entries."""
        nodes: list[Any] = [self._graph[i] for i in group]
        each = ([self._ids[source] for source in self._sources(i)] for i in group)
        xs, size = [*map(np.concatenate, zip(*each, strict=True))], sum(n.size for n in nodes)
        if curves := self._curves.get(group[0]):
            return self._embed_numbers(curves, xs[0][curves.entries])
        match node := nodes[0]:
            case GatherOp():
                return node.evaluate(xs)  # type: ignore[return-value]
            case LookupOp(table=None):
                counts = [n.count for n in nodes for _ in n.entries]
                values = np.concatenate([np.arange(count, dtype=self._dtype) for count in counts])
                return self._add(_AreEqual((self._operand(xs[0].repeat(counts)),), size, values))
            case LookupOp(table=np.ndarray() as table):
                tokens = self._computed(xs[0]).tolist()
                return self._embed([_Embedding(token, token, table) for token in tokens])
            case AffineOp() if len(self._terms.get(group[0], ())) > 2 and size <= _FEW_ENTRIES:
                return self._add(_AddInTurn((self._operand(np.concatenate(xs)),), size))
            case AffineOp():
                return self._add(self._affine(nodes, xs))
        return self._add(replace(node, sources=tuple(map(self._operand, xs)), size=size))

    def _affine(self, nodes: list[AffineOp], xs: list[Ints]) -> Step:
        map_ = nodes[0].maps.native
        bias = np.concatenate([node.native_bias for node in nodes])[None]
        if isinstance(map_, Total) and len(xs) == 1 and not bias.any():
            return _Sums((self._operand(xs[0].reshape(len(map_.weight), -1).T),), bias.size, map_)
        if isinstance(map_, Diagonal) and len(xs) == 1:
            gain = None if np.all(map_.weight == 1) else map_.weight[None]
            return _Scale((self._operand(xs[0]),), bias.size, gain, bias if bias.any() else None)
        if len(nodes) > 1:
            blocks = np.stack([node.maps.native.weight.T for node in nodes])
            map_ = Convolution(blocks[:, None], (1,), (1,), ((0, 0),))
        return _Affine(tuple(map(self._operand, xs)), bias.size, map_, bias)

    def _embed_numbers(self, found: Curves, x: Ints) -> Ints:
        ids = self._add(FindPieces((self._operand(x),), 2 * len(x), found.curves))
        each = zip(*ids.reshape(2, -1).tolist(), found.curves, strict=True)
        return self._embed([_Embedding(i, j, c.heights, c.slopes) for i, j, c in each])

    def _embed(self, embeddings: list[_Embedding]) -> Ints:
        start = self._ends[-1]
        for embedding in embeddings:
            self._embeddings.append(embedding)
            self._ends.append(self._ends[-1] + embedding.heights.shape[1])
        return ~np.arange(start, self._ends[-1])

    def _operand(self, x: Ints) -> int:
        return super()._operand(self._computed(x))

    def _computed(self, x: Ints) -> Ints:
        """Return these ids, with those of a step's results in place of any embedding's."""
        ids = x.flatten()
        if len(entries := ~ids[ids < 0]):
            ids[ids < 0] = self._once(entries.tobytes(), lambda: self._add(self._read(entries)))
        return ids

    def _read(self, entries: Ints) -> Step:
        """Return a step that gives these entries of the embeddings. It copies runs of one length,
        which is the greatest that keeps each run within one embedding."""
        owners = np.searchsorted(self._ends, entries, "right") - 1
        width = math.gcd(len(owners), *(np.flatnonzero(np.diff(owners)) + 1).tolist())
        units = (entries - np.take(self._ends, owners)).reshape(-1, width)
        runs = [self._embeddings[i] for i in owners[::width]]
        is_curved = any(run.slopes is not None for run in runs)
        places, firsts, heights, slopes, count = dict[Hashable, int](), [], [], [], 0
        for run, own in zip(runs, units, strict=True):
            firsts.append(places.setdefault((id(run.heights), own.tobytes()), count))
            if firsts[-1] == count:
                heights.append(run.heights.take(own, 1))
                slopes.append(None if run.slopes is None else run.slopes.take(own, 1))
                count += len(run.heights)
        rows, chosen, variables = np.unique([run.row for run in runs], True, True)
        sources, rises = [self._operand(rows)], None
        if is_curved:  # a token has no slope, so its id will do as a share
            sources.append(self._operand(np.array([runs[i].share for i in chosen])))
            pairs = zip(heights, slopes, strict=True)
            rises = np.concatenate(
                [np.zeros_like(h) if s is None else s for h, s in pairs], dtype=self._dtype
            )
        table = np.concatenate(heights, dtype=self._dtype)
        order = None if np.array_equal(variables, np.arange(len(rows))) else variables
        return ReadTables(tuple(sources), len(entries), order, np.array([firsts]), table, rises)
