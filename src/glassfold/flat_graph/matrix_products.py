"""A product of two matrices that both vary, as one node.

A graph is built with such a product unrolled, as products of numbers and their sums, so that no
other interpretation needs a rule for it. The solver fuses them again, since a linear inequality
then goes back through two products of matrices, and not through a value for each term.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.linear_maps import Total
from glassfold.flat_graph.operations import (
    AffineOp,
    Evaluated,
    GatherOp,
    LinearTerm,
    NonlinearOp,
    ProductOp,
)
from glassfold.flat_graph.relaxations import planes
from glassfold.ndarrays import Floats, Ints


def flat_blocks(blocks: Floats) -> Floats:
    return blocks.reshape(*blocks.shape[:-3], -1)


@final
@dataclass(frozen=True, eq=False)
class MatrixProductOp(NonlinearOp):
    """Multiplies each block of its first operand by the same block of its second."""

    blocks: int
    height: int  # of a block of the result
    terms: int
    width: int

    @property
    def work(self) -> int:
        return 2 * (30 + self.terms) * self.size

    def left(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], self.blocks, self.height, self.terms)

    def right(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], self.blocks, self.terms, self.width)

    def result(self, y: Floats) -> Floats:
        return y.reshape(*y.shape[:-1], self.blocks, self.height, self.width)

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return flat_blocks(self.left(xs[0]) @ self.right(xs[1]))

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield self.sources[0], None, flat_blocks(self.result(a) @ self.right(xs[1]).mT)
        yield self.sources[1], None, flat_blocks(self.left(xs[0]).mT @ self.result(a))

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        return self.gradient(a, [(b + x) / 2 for b, x in zip(baseline.xs, point.xs, strict=True)])

    def term_sizes(self, xs: Sequence[Box], rounding: Rounding) -> Floats:
        sizes = self.evaluate([rounding.size(x.magnitude) for x in xs])
        return sizes + self.terms * rounding.floor

    def share(self, rounding: Rounding) -> float:
        """Bound an output's rounding error, as a share of its `term_sizes`."""
        return rounding.share(self.terms + 2)

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        left, right = xs[0].mapped(self.left), xs[1].mapped(self.right)
        terms = planes.bound_product(left[..., None], right[..., None, :, :], rounding)
        total = terms.mapped(lambda end: flat_blocks(end.sum(-2)))
        sizes = self.term_sizes(xs, rounding)
        return rounding.checked(total.widened(self.share(rounding) * sizes), sizes)


def fuse_matrix_products(graph: FlatGraph) -> FlatGraph:
    """Return the graph with one node for each product of matrices that is unrolled in it."""
    if not (sums := _sums_of_products(graph)):
        return graph
    builder = GraphBuilder(graph.inputs, graph.dtype)
    ids, is_fused = list[Ints]([builder.inputs]), False
    for i, node in enumerate(graph.nodes[1:], 1):
        made = None
        if i in sums:
            product, terms = sums[i]
            made = _fused(builder, *(ids[source][terms] for source in product.sources))
            is_fused |= made is not None
        ids.append(
            builder.copy_node(node, [ids[s] for s in node.sources]) if made is None else made
        )
    return replace(graph, nodes=builder.graph(ids[-1]).nodes) if is_fused else graph


def _sums_of_products(graph: FlatGraph) -> dict[int, tuple[ProductOp, Ints]]:
    """Find the nodes that add up entries of a product. Return that product for each, and the
    places of the entries in it, as outputs × terms."""
    sums = {}
    for i, node in enumerate(graph.nodes):
        if isinstance(node, AffineOp) and isinstance(total := node.maps.exact, Total):
            source = graph.nodes[node.sources[0]]
            places: Ints = np.arange(source.size)
            if isinstance(gather := source, GatherOp) and len(gather.sources) == 1:
                source = graph.nodes[gather.sources[0]]
                places = gather.evaluate([np.arange(source.size)])  # type: ignore[list-item, assignment]
            is_plain = len(node.sources) == node.divisor == 1 and not node.bias.any()
            if is_plain and isinstance(source, ProductOp):
                sums[i] = source, places.reshape(len(total.weight), -1).T
    return sums


def _fused(builder: GraphBuilder, left: Ints, right: Ints) -> Ints | None:
    """Add one node for the inner products of `left[i]` and `right[i]`, if they make up blocks of
    one shape, in each of which several rows all meet several columns. Return its ids."""
    row, column = (np.unique(x, axis=0, return_inverse=True)[1].ravel() for x in (left, right))
    first_column = np.full(row.max() + 1, len(column))
    np.minimum.at(first_column, row, column)
    blocks, width = len(np.unique(first_column)), int(np.count_nonzero(row == 0))
    height, rest = divmod(len(row), blocks * width)
    if rest or min(height, width) < 2:
        return None
    order = np.lexsort((column, row, first_column[row])).reshape(blocks, height, width)
    if (row[order] != row[order[..., :1]]).any() or (column[order] != column[order[:, :1]]).any():
        return None
    node = MatrixProductOp((), len(row), blocks, height, left.shape[1], int(width))
    ids = np.empty(len(row), int)
    ids[order.ravel()] = builder.copy_node(node, [left[order[..., 0]], right[order[:, 0]].mT])
    return ids
