"""The flat graph (a network as a list of NumPy operations), with its forward and backward
passes."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast, final

import numpy as np

from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.flat_graph.boxes import Float, Rounding
from glassfold.flat_graph.exact_ends import keeps_ties
from glassfold.flat_graph.linear_maps import Diagonal
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    Evaluated,
    GatherOp,
    LinearTerm,
    MaxOp,
    NonlinearOp,
    Operation,
    SoftmaxOp,
    is_relu,
)
from glassfold.ndarrays import Bools, Floats

if TYPE_CHECKING:
    from glassfold.flat_graph.schedule import Schedule


class Site(NamedTuple):
    """A node whose intermediate bounds the verifier stores, tightens and branches on. It is the
    input, a step function, or a pre-activation: a node that a nonlinear one reads, perhaps through
    copies and activations."""

    entries: slice  # among those of all the sites
    is_kinked: bool  # only ReLUs read it, so only the unstable entries matter
    is_loose: bool  # back-substitution may do better here than intervals


@final
@dataclass(frozen=True, eq=False)
class FlatGraph:
    """A network as a list of operations. The first is the input, and the last is the output."""

    nodes: tuple[Operation, ...]
    rounding: Rounding
    inputs_are_free: bool = True  # whether each varies on its own, so that a box says all
    has_exact_ends: bool = True  # whether bounds may decide ties, which no certificate records

    @property
    def dtype(self) -> Float:
        return self.rounding.network

    @property
    def inputs(self) -> int:
        return self.nodes[0].size

    @property
    def outputs(self) -> int:
        return self.nodes[-1].size

    @functools.cached_property
    def entries(self) -> int:
        return sum(node.size for node in self.nodes)

    @functools.cached_property
    def widest(self) -> int:
        return max(node.size for node in self.nodes)

    @functools.cached_property
    def work_before(self) -> list[int]:
        """For each node, the multiplications needed to back-substitute one linear function (as
        CROWN does) from that node to the input."""
        return list(itertools.accumulate(node.work for node in self.nodes))

    @property
    def work(self) -> int:
        return self.work_before[-1]

    @functools.cached_property
    def last_reads(self) -> list[int]:
        """For each node, the index of the last node that reads it, or the node count if none
        does."""
        last = {source: i for i, node in enumerate(self.nodes) for source in node.sources}
        return [last.get(i, len(self.nodes)) for i in range(len(self.nodes))]

    @functools.cached_property
    def sites(self) -> dict[int, Site]:
        is_kinked: dict[int, bool] = {}
        for i, node in reversed(list(enumerate(self.nodes))):
            if isinstance(node, SoftmaxOp):  # its relaxation rests on its own bounds
                is_kinked[i] = False
            if isinstance(node, NonlinearOp) or (isinstance(node, GatherOp) and i in is_kinked):
                only_relus = (
                    is_kinked[i]
                    if isinstance(node, GatherOp)
                    else is_relu(node) and i not in is_kinked
                )
                for source in node.sources:
                    is_kinked[source] = only_relus and is_kinked.get(source, True)
        sites, start, independent = {}, 0, self._independent()
        for i, node in enumerate(self.nodes):
            if i in self.steps:
                sites[i] = Site(slice(start, start := start + node.size), False, False)
            elif not i or (
                i in is_kinked and not isinstance(node, GatherOp | ActivationOp | ConstantOp)
            ):
                is_loose = not independent.issuperset(node.sources) or len(node.sources) > 1
                entries = slice(start, start := start + node.size)
                sites[i] = Site(entries, is_kinked.get(i, False), is_loose)
        return sites

    @functools.cached_property
    def steps(self) -> dict[int, ActivationOp]:
        """The nodes that are step functions, by their places."""
        each = enumerate(self.nodes)
        return {i: n for i, n in each if isinstance(n, ActivationOp) and n.function.is_step}

    @functools.cached_property
    def before_ties(self) -> set[int]:
        """The nodes whose exact ends may decide a tie, in an output or in a step function."""
        found = {len(self.nodes) - 1, *self.steps} if self.has_exact_ends else set()
        for i in range(len(self.nodes) - 1, 0, -1):
            if i in found and keeps_ties(self.nodes[i]):
                found.update(self.nodes[i].sources)
        return found

    def _independent(self) -> set[int]:
        """Find the nodes whose entries vary independently, so that a box describes them exactly."""
        independent = {0} if self.inputs_are_free else set()
        for i, node in enumerate(self.nodes):
            is_entrywise = (
                isinstance(node, ConstantOp | ActivationOp)
                or (isinstance(node, GatherOp) and all(part.runs is None for part in node.parts))
                or (isinstance(node, AffineOp) and isinstance(node.maps.exact, Diagonal))
            )
            varying = [s for s in node.sources if not isinstance(self.nodes[s], ConstantOp)]
            if is_entrywise and len(varying) <= 1 and independent.issuperset(varying):
                independent.add(i)
        return independent

    @functools.cached_property
    def work_of_sites(self) -> int:
        """The multiplications that CROWN needs to tighten all the graph's intermediate bounds."""
        loose = (i for i, site in self.sites.items() if site.is_loose)
        return sum(2 * self.nodes[i].size * self.work_before[i] for i in loose)

    @functools.cached_property
    def is_token(self) -> Bools:
        """A mask of the input's entries that are token ids, for an embedding or a one-hot
        vector."""
        read = [node.entries for node in self.nodes if isinstance(node, LookupOp)]
        return np.isin(np.arange(self.inputs), np.concatenate([[-1], *read]))

    @functools.cached_property
    def is_smooth(self) -> bool:
        """Whether the graph has any nonlinear operation other than a ReLU."""
        bent = (node for node in self.nodes if isinstance(node, NonlinearOp))
        return any(len(node.sources) > 1 or not is_relu(node) for node in bent)

    @property
    def has_forests(self) -> bool:
        return any(node.is_forest for node in self.nodes)

    @property
    def is_piecewise_linear(self) -> bool:
        """Whether the graph is continuous, and linear between its kinks."""
        bent = (n for n in self.nodes if isinstance(n, NonlinearOp) and not isinstance(n, MaxOp))
        return all(isinstance(node, ActivationOp) and node.function.kinks for node in bent)

    @property
    def site_entries(self) -> int:
        return next(reversed(self.sites.values())).entries.stop

    def values(self, points: Floats) -> list[Floats]:
        values = [points]
        with np.errstate(all="ignore"):
            for node in self.nodes[1:]:
                values.append(node.evaluate([values[source] for source in node.sources]))
        return values

    def evaluate(self, points: Floats) -> Floats:
        """Return the network's outputs at these inputs. Float64 inputs are computed in float64, and
        others in the network's dtype."""
        return self.values(points)[-1]

    def run(self, points: Floats) -> list[Floats]:
        """Return every node's value, computed so that a row's result does not depend on its
        batch."""
        values = [points]
        with one_blas_thread, np.errstate(all="ignore"):  # an overflow shows in the result
            for node in self.nodes[1:]:
                values.append(node.run([values[source] for source in node.sources]))
        return values

    @functools.cached_property
    def schedule(self) -> "Schedule":
        from glassfold.flat_graph.schedule import make_schedule  # a proof starts without it

        return make_schedule(self.nodes, self.dtype)

    @functools.cached_property
    def scheduled(self) -> "FlatGraph":
        """The schedule's steps as a graph, which can only `run` and give `multipliers`. A row gets
        the same bits of both in any batch."""
        return FlatGraph(cast(tuple[Operation, ...], self.schedule.steps), self.rounding)

    def predict(self, points: Floats) -> Floats:
        """Return the outputs for any number of rows, in the network's dtype. A row gets the same
        bits in any batch."""
        return self.schedule(points)

    def gradient(
        self, values: list[Floats], a: Floats, slopes: Mapping[int, Floats] | None = None
    ) -> Floats:
        """Return the gradient of `a · output` with respect to the graph's input, given every node's
        value. `slopes` stand in for the derivatives of some activations, by node."""

        def step(i: int, node: Operation, a: Floats) -> Iterator[LinearTerm]:
            if slopes and i in slopes:
                return iter([(node.sources[0], None, a * slopes[i])])
            return node.gradient(a, [values[source] for source in node.sources])

        return self._backward(a, step)

    def multipliers(self, baseline: list[Floats], point: list[Floats], a: Floats) -> Floats:
        """Return DeepLIFT's multipliers of `a · output` with respect to the input, given every
        node's value at the baseline and at the point to explain."""

        def step(i: int, node: Operation, a: Floats) -> Iterator[LinearTerm]:
            both = (Evaluated([run[s] for s in node.sources], run[i]) for run in (baseline, point))
            return node.multipliers(a, *both)

        with one_blas_thread, np.errstate(all="ignore"):
            return self._backward(a, step)

    def _backward(
        self, a: Floats, step: Callable[[int, Operation, Floats], Iterator[LinearTerm]]
    ) -> Floats:
        pending = Coefficients(self, [(len(self.nodes) - 1, None, a)])
        for i, node, on_node in pending:
            if not i:
                return on_node
            pending.add(step(i, node, on_node))
        return np.zeros((*a.shape[:-1], self.inputs), a.dtype)


@final
class Coefficients:
    """The work list of a backward pass: the gradients or CROWN coefficients that have reached each
    node. Iterating removes and yields them, last node first, and more may be added meanwhile."""

    def __init__(self, graph: FlatGraph, first: Iterable[LinearTerm]) -> None:
        self.nodes, self.on, self.order = graph.nodes, dict[int, Floats](), list[int]()
        self.owned: set[int] = set()  # the arrays that nothing else refers to
        self.add(first)

    def add(self, pulled: Iterable[LinearTerm]) -> None:
        for i, entries, a in pulled:
            if i not in self.on:
                heapq.heappush(self.order, -i)
                if entries is None:
                    self.on[i] = a
                    continue
                self.on[i] = np.zeros((*a.shape[:-1], self.nodes[i].size), a.dtype)
            elif i not in self.owned:
                self.on[i] = self.on[i].copy()
            self.owned.add(i)
            self.on[i][..., slice(None) if entries is None else entries] += a

    def __iter__(self) -> Iterator[tuple[int, Operation, Floats]]:
        while self.order:
            i = -heapq.heappop(self.order)
            yield i, self.nodes[i], self.on.pop(i)
