"""The linear relaxation of a product of matrices.

Let dx and dy be how far two factors lie from the centres of their ranges, whose radii are r and s.
Their product is linear in them but for dx · dy, and for any tilt t from −1 to 1,

    t · (r · dy + s · dx) − r · s  ≤  dx · dy  ≤  t · (r · dy − s · dx) + r · s.

These are the mixtures of McCormick's planes. With no tilt, both bounds have the slopes of the
tangent at the centre, so the coefficients go back as a gradient does.
"""

from collections.abc import Sequence
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.matrix_products import MatrixProductOp, flat_blocks
from glassfold.ndarrays import Floats


@final
class MatrixProductEnvelope:
    """Each term of each sum has an α, and its tilt is 2α − 1."""

    def __init__(
        self, node: MatrixProductOp, xs: Sequence[Box], rounding: Rounding, slack: float
    ) -> None:
        self.node, self.centres, self.radii = node, [x.centre for x in xs], [x.radius for x in xs]
        error = (node.share(rounding) + 8 * slack) * node.term_sizes(xs, rounding)
        self.at_centre, self.gap = node.evaluate(self.centres), node.evaluate(self.radii) + error

    def first_alphas(self, a: Floats) -> Floats:
        return np.full((1, *a.shape[:-1], self.node.size * self.node.terms), 0.5)

    def _tilts(self, alphas: Floats) -> Floats:
        node = self.node
        shape = node.blocks, node.height, node.terms, node.width
        return 2 * alphas.reshape(*alphas.shape[1:-1], *shape) - 1

    def pull(self, a: Floats, alphas: Floats | None) -> tuple[Floats, Sequence[Floats]]:
        node, size = self.node, abs(a)
        constant = -np.vecdot(a, self.at_centre) - np.vecdot(size, self.gap)
        pulled = [on_x for _, _, on_x in node.gradient(a, self.centres)]
        if alphas is not None:
            tilts, r, s = self._tilts(alphas), node.left(self.radii[0]), node.right(self.radii[1])
            turns = (
                np.einsum("...ikj,...ij,...kj->...ik", tilts, node.result(size), s),
                np.einsum("...ikj,...ij,...ik->...kj", tilts, node.result(a), r),
            )
            for on_x, turn, centre in zip(pulled, turns, self.centres, strict=True):
                on_x += flat_blocks(turn)
                constant -= np.vecdot(flat_blocks(turn), centre)
        return constant, pulled

    def push(self, xs: Sequence[Floats], a: Floats, alphas: Floats) -> tuple[Floats, Floats]:
        node, sign = self.node, np.copysign(1, a)
        dx, dy = (x - centre for x, centre in zip(xs, self.centres, strict=True))
        r, s = node.left(self.radii[0])[..., None], node.right(self.radii[1])[..., None, :, :]
        turns = s * node.left(dx)[..., None]
        turns *= node.result(sign)[..., None, :]
        turns += r * node.right(dy)[..., None, :, :]
        y = node.evaluate([xs[0], self.centres[1]]) + node.evaluate([self.centres[0], dy])
        y += flat_blocks(np.einsum("...ikj,...ikj->...ij", self._tilts(alphas), turns))
        turns *= node.result(a)[..., None, :]
        return y - sign * self.gap, turns.reshape(alphas.shape)

    def costs(self, a: Floats, error: Floats) -> list[Floats]:
        """An output's loss is shared among its terms, in proportion to their gaps."""
        weights = np.array([2 * abs(a), abs(a) * (error / self.gap + 0.1)])
        losses = self.node.gradient(weights, self.radii)
        sizes = self.node.gradient(abs(a)[None], [*map(abs, self.centres)])
        return [
            np.concatenate([loss * radius, size])
            for (*_, loss), (*_, size), radius in zip(losses, sizes, self.radii, strict=True)
        ]
