"""Rewrites pairwise interactions so that they keep an input monotone, even after rounding.

A monotone input is encoded by ramps `u`, which each rise from 0 to 1 over an equal step of its
shape function. With the other input's ramps `v`, a pair is trained as a bilinear form about their
means `m` and `n`: `Σ W (u − m)(v − n)`. The weights `W` have the positive part W⁺ and the negative
part −W⁻. The form equals a linear term plus a sum of products that all rise with `u`:

    Σ W⁺ u v + Σ W⁻ u (1 − v),   or if `v` must rise too,   Σ W⁺ u v − Σ W⁻ (1 − u)(1 − v).

The linear term is moved into the input's own shape function, and `W` is shrunk until that function
stays monotone.
"""

from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.layers.activations import activation
from glassfold.layers.shapes import concat, reduce
from glassfold.ndarrays import Floats
from glassfold.tasks.table.networks.embeddings import EmbeddingWeights, blockwise
from glassfold.tasks.table.networks.pairs import Grid, Pairs


@final
@dataclass(frozen=True)
class MonotonePairs:
    """Keeps an additive network monotone when a monotone input interacts with another input.

    It holds those pairs of inputs, with the monotone input first, and each single input's shape
    function. In its methods, `forms` has each pair's matrix of weights, as pairs × the second
    input's grid steps × the first input's.
    """

    grid: Grid
    pairs: Pairs
    shapes: EmbeddingWeights
    signs: Floats  # of each entry's slopes; 0 for a free one

    def shrink(self, forms: Floats) -> Floats:
        """Scale the interaction weights down until they cannot reverse any monotone input.

        `rewrite` subtracts the interactions' linear parts from each input's shape function, which
        must still be monotone afterwards.
        """
        rises = np.zeros(len(self.signs))
        rises[: len(self.shapes.slopes)] = np.abs(self.shapes.slopes.sum((1, 2)))
        budget = np.where(self.signs == 0, np.inf, rises / self.grid.size)[:, None]
        shares = np.minimum(1, budget / np.maximum(self._lines(forms), 1e-30))
        first, second = np.transpose(self.pairs)
        return forms * np.minimum(shares[first, None, :], shares[second, :, None])

    def rewrite(self, forms: Floats) -> tuple[Network, EmbeddingWeights]:
        """Rewrite the interactions as sums of products that stay monotone under float rounding.

        The products add a linear term in each input, which must be cancelled. Return the network of
        the products, and the inputs' shape functions with those terms subtracted. `forms` must have
        been through `shrink`.
        """
        (first, second), means, size = np.transpose(self.pairs), self.grid.means, self.grid.size
        both = np.zeros((len(forms), 2 * size, 2 * size))
        both[:, :size, :size], falling = np.maximum(forms, 0), np.maximum(-forms, 0)
        is_tied = (self.signs[second] != 0)[:, None, None]
        both[:, size:, :size], both[:, size:, size:] = falling * ~is_tied, -falling * is_tied
        form, usual = blockwise(both), np.hstack([means, 1 - means])
        at_means = np.einsum("pb,pba,pa->", usual[second], both, usual[first])

        def monotone_pairs(centred: Wire) -> Wire:
            ramps = activation("ramp")(centred + means)  # rounding must not take one below 0
            sides = concat(ramps, 1 - ramps)
            products = reduce("sum")(form(sides[first]) * sides[second])
            return reduce("sum")(products) - np.array([at_means])

        lines, ramps, numbers = self._lines(forms), self.grid.ramps, len(self.shapes.slopes)
        slopes = (
            self.shapes.slopes - np.einsum("nu,nub->nb", lines[:numbers], ramps.slopes)[:, None]
        )
        of_values = np.repeat(lines[numbers:], np.diff(self.grid.bins.firsts), axis=0)
        table = self.shapes.table - np.sum(of_values * ramps.table, axis=1, keepdims=True)
        slopes = np.where(self.signs[:numbers, None, None] * slopes < 0, 0, slopes)  # by rounding
        return graph(monotone_pairs).init(Array(*means.shape)), EmbeddingWeights(slopes, table)

    def _lines(self, forms: Floats) -> Floats:
        """Return the slopes of the linear terms that `rewrite` adds, as inputs × grid steps.

        They are the slopes of the rewritten interactions at the mean input.
        """
        lines, means = np.zeros_like(self.grid.means), self.grid.means
        for (i, j), form in zip(self.pairs, forms, strict=True):
            rising, falling = np.maximum(form, 0), np.maximum(-form, 0)
            lines[i] += means[j] @ rising + (1 - means[j]) @ falling
            lines[j] += rising @ means[i] + falling @ (abs(self.signs[j]) - means[i])
        return lines
