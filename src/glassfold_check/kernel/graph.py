"""A computation as a list of nodes, each of which computes a vector from earlier values.

Every number that is computed has an *id*. A node names its operands by arrays of ids, so a reshape
or a slice is only indexing. The first ids are those of the variables.
"""

import bisect
import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from glassfold_check.kernel.domains import Domain
from glassfold_check.kernel.intervals import Bools, Box, Floats, Ints, Rounding
from glassfold_check.reading import Unsupported

if TYPE_CHECKING:
    from glassfold_check.kernel.parts import Parts

MOST_VALUES = 2**22


class Image(NamedTuple):
    """What a node computes from some intervals of its operands, as parts × entries. A computed
    value y is within `error + share·|y|` of the exact result of its computed operands."""

    box: Box  # holds every value that is computed
    error: Floats | float = 0.0
    size: Floats | float = 0.0  # the sum of the absolute values of its terms
    share: Floats | None = None


class Planes(NamedTuple):
    """The bounds `Σ below·x + low ≤ y ≤ Σ above·x + high`, with a slope for each operand `x`.
    Each array is parts × entries. A slope may also be parts × queries × entries."""

    below: list[Floats]
    above: list[Floats]
    low: Floats
    high: Floats


@dataclass(frozen=True, eq=False)
class Node:
    """An operation. Unless a subclass says otherwise, each entry is computed from the same entry
    of each operand, and a backward pass knows nothing of the node but its interval."""

    operands: tuple[Ints, ...]
    rounding: Rounding

    def __len__(self) -> int:
        return len(self.operands[0])

    def image(self, xs: list[Box], parts: "Parts") -> Image:
        """Bound the computed result, given the intervals of the operands."""
        raise NotImplementedError

    def planes(self, xs: list[Box], slopes: Floats | None) -> Planes | None:
        """Bound the exact result. `slopes` may give the lower plane's slope, and any will do."""
        return None

    def loose(self, xs: list[Box]) -> list[tuple[Ints, Bools]]:
        """Return the operands whose intervals the planes depend on, and at which entries."""
        return []

    def reads(self, xs: list[Bools]) -> Bools:
        """Tell which variables each entry depends on, as variables × entries, given the same of
        each operand."""
        return functools.reduce(np.logical_or, xs)

    def on(self, *operands: Ints) -> Self:
        """Return the same operation on other operands."""
        return replace(self, operands=operands)


@dataclass(frozen=True, eq=False)
class Input(Node):
    """The variables, and after them the constant 0."""

    count: int

    def __len__(self) -> int:
        return self.count + 1


class Route(NamedTuple):
    """The entries of an operand that come from one node, and which of that node's they are."""

    node: int
    places: Ints | slice
    entries: Ints | slice
    has_repeats: bool


def as_slice(indices: Ints) -> Ints | slice:
    """Turn consecutive indices into a slice, which copies nothing."""
    is_run = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    is_run = is_run and (len(indices) < 3 or (indices[1:] > indices[:-1]).all())
    return slice(indices[0], indices[-1] + 1) if is_run else indices


class Graph:
    """Nodes in the order in which they are computed. `zero` is the id of the constant 0."""

    def __init__(self, domain: Domain, rounding: Rounding) -> None:
        self.domain, self.zero = domain, len(domain)
        self.nodes: list[Node] = [Input((), rounding, len(domain))]
        self.starts = [0, len(domain) + 1]  # the first id of each node, and then the next id
        self.operand_count = 0
        self._depths = [0]
        self.once: Any = functools.cache(lambda make, i: make(self, i))  # for a fact about a node
        self.sources = functools.cache(self._sources)
        self.routes = functools.cache(lambda i: [*map(self.route, self.nodes[i].operands)])

    def __len__(self) -> int:
        return self.starts[-1]

    def add(self, node: Node) -> Ints:
        self.operand_count += sum(map(len, node.operands))
        if len(self) + len(node) > MOST_VALUES or self.operand_count > 4 * MOST_VALUES:
            raise Unsupported("the network is too large")
        self.nodes.append(node)
        self.starts.append(len(self) + len(node))
        return np.arange(*self.starts[-2:])

    @property
    def depths(self) -> list[int]:
        """The most nonlinear nodes on any path to each node, with itself."""
        for i in range(len(self._depths), len(self.nodes)):
            before = max((self._depths[node] for node in self.read_by(i)), default=0)
            self._depths.append(before + (type(self.nodes[i]).planes is not Node.planes))
        return self._depths

    def span(self, i: int) -> slice:
        """Return the ids of a node's values."""
        return slice(*self.starts[i : i + 2])

    def node_of(self, value: int) -> int:
        return bisect.bisect_right(self.starts, value) - 1

    def _sources(self, i: int) -> list[Ints | slice]:
        return [*map(as_slice, self.nodes[i].operands)]

    def read_by(self, i: int) -> set[int]:
        """Return the nodes that a node's operands come from."""
        return {node for ids in self.nodes[i].operands for node in self.nodes_of(ids)}

    def nodes_of(self, ids: Ints) -> set[int]:
        if len(ids) <= 16:  # then NumPy is the slower
            return {self.node_of(value) for value in ids.tolist()}
        return set((np.searchsorted(self.starts, ids, "right") - 1).tolist())

    def route(self, ids: Ints) -> list[Route]:
        """Say where some ids come from. The constant 0 is left out."""
        nodes = np.where(ids == self.zero, -1, np.searchsorted(self.starts, ids, "right") - 1)
        routes = []
        for node in sorted(set(nodes.tolist()) - {-1}):
            places = np.flatnonzero(nodes == node)
            entries = ids[places] - self.starts[node]
            has_repeats = len(set(entries.tolist())) < len(entries)
            routes.append(Route(node, as_slice(places), as_slice(entries), has_repeats))
        return routes

    @property
    def slack(self) -> float:
        """Bound the rounding of a backward pass, as a share of its terms. No sum in it has more
        terms than the graph has values, and a term passes through only a few such sums. A value's
        coefficient also has a term for each time that it is an operand."""
        return (8 * (len(self) + 64) + self.operand_count) * 2.0**-53
