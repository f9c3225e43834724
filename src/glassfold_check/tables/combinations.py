"""The sums and maxima by which a claim compares a network's outputs."""

from dataclasses import dataclass

import numpy as np

from glassfold_check.kernel.graph import Graph, Image
from glassfold_check.kernel.intervals import EXACT, OWN_ERROR, Box, Ints, hull
from glassfold_check.kernel.nodes import Affine, Max
from glassfold_check.kernel.parts import Parts


@dataclass(frozen=True, eq=False)
class Combination(Affine):
    """A short sum in real arithmetic. Each of its ends is widened only by the size of its own
    terms, since the other end may be huge."""

    def image(self, xs: list[Box], parts: Parts) -> Image:
        terms = xs[0].mapped(lambda end: end.reshape(len(end), len(self), -1) * self.weight[0])
        terms, y = hull(terms.lower, terms.upper), []
        is_copy = self.weight.size == 1 and self.weight.item() == 1 and not self.bias.any()
        for end, outward in (terms.lower, -OWN_ERROR), (terms.upper, OWN_ERROR):
            margin = outward * (abs(end).sum(2) + abs(self.bias)) * (not is_copy)
            y.append(end.sum(2) + self.bias + margin)
        return Image(Box(*y), 0.0, terms.size.sum(2) + abs(self.bias))


def combination(graph: Graph, *terms: tuple[float, Ints], bias: float = 0.0) -> Ints:
    """Add a node for a sum of multiples of some values, in real arithmetic."""
    ids, weight = np.column_stack([x for _, x in terms]), np.array([[[c for c, _ in terms]]], float)
    return graph.add(Combination((ids.ravel(),), EXACT, weight, np.full(len(ids), bias)))


def greatest(graph: Graph, values: list[Ints], like: Max) -> Ints:
    """Add nodes for the maximum of some values, or for their log-sum-exp."""
    first, *others = values
    for other in others:
        first = graph.add(like.on(combination(graph, (1, first), (-1, other)), first, other))
    return first
