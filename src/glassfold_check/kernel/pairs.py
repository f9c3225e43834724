"""Bounds a sum of products of two polylines, as an additive network has for a pair of columns.

Let each variable take one of the two slots around it at random, independently, and so that its mean
is its value. The mean of such a product is then the product itself. So a bound that holds at all
pairs of slots holds everywhere.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from glassfold_check.kernel.domains import Slots
from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import Floats, Ints
from glassfold_check.kernel.nodes import Polyline

if TYPE_CHECKING:
    from glassfold_check.kernel.parts import LowerBound

# For two variables, arrays of parts × slots × terms. The cost is the sum of the terms' products.
Factors: TypeAlias = dict[tuple[int, int], list[tuple[Floats, Floats]]]


class Pair(NamedTuple):
    """The entries of a product that multiply polylines of the same two variables."""

    variables: tuple[int, int]
    entries: Ints
    first: Floats  # vertices × entries
    second: Floats
    error: Floats  # how far the product of the computed factors may be from that of the polylines

    def add_to(self, bound: "LowerBound", a: Floats, slots: Callable[[int], Slots]) -> None:
        (v, w), is_used = self.variables, a.any()
        if is_used:
            first, second = slots(v).of(self.first) * a, slots(w).of(self.second)
            if v == w:
                bound.add(v, np.sum(first * second, axis=2, keepdims=True))
            else:
                bound.pairs.setdefault((v, w), []).append((first, second))


def pair_terms(graph: Graph, i: int) -> list[Pair]:
    """Group the entries of the product at node `i` whose factors are both in polylines."""
    groups = defaultdict(list)
    for entry, ids in enumerate(np.transpose(graph.nodes[i].operands).tolist()):
        nodes = [(graph.nodes[at := graph.node_of(x)], x - graph.starts[at]) for x in ids]
        polylines = [(node, at) for node, at in nodes if isinstance(node, Polyline)]
        if len(polylines) == 2:
            (p, in_p), (q, in_q) = sorted(polylines, key=lambda each: each[0].variable)
            groups[p, q].append((entry, in_p, in_q))
    return [_pair(graph, *both, *np.transpose(at)) for both, at in groups.items()]


def _pair(graph: Graph, p: Polyline, q: Polyline, entries: Ints, in_p: Ints, in_q: Ints) -> Pair:
    first, second = p.values[:, in_p], q.values[:, in_q]
    error = (p.size + p.allowance)[in_p] * q.allowance[in_q] + q.size[in_q] * p.allowance[in_p]
    error += graph.slack * p.size[in_p] * q.size[in_q]
    if p.variable == q.variable:  # a product of two lines is within this of its chord
        is_joined = graph.domain.variables[p.variable].joins(graph.domain.vertices[p.variable])
        bends = abs(np.diff(first, axis=0) * np.diff(second, axis=0))[is_joined[:-1]]
        error += bends.max(0, initial=0) / 4
    return Pair((p.variable, q.variable), entries, first, second, error)


def pair_costs(factors: list[tuple[Floats, Floats]], slots: slice = slice(None)) -> Floats:
    """Return a pair's cost, as parts × the first variable's slots × some of the second's."""
    return np.asarray(sum(first @ second[:, slots].mT for first, second in factors))
