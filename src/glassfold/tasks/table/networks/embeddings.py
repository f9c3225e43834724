"""The embedding layer of the ensemble and of the additive network: a vector for each input.

A token (category index) looks its vector up in a table. A numeric column's vector is piecewise
linear: a weighted sum of ramps, which each rise from 0 to 1 across one bin (Gorishniy, Rubachev and
Babenko, 2022). Past the last bin every ramp is flat, so a network never extrapolates beyond the
training range.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, final

import jax
import numpy as np

from glassfold.core.combinators import Named
from glassfold.core.precision import SINGLE, as_weights
from glassfold.core.primitives.routing import AsArray
from glassfold.core.primitives.weighted import Conv, Embedding
from glassfold.core.primitives.windows import Sliding
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Type
from glassfold.core.wiring import Wire, graph
from glassfold.data.anonymity import microaggregate
from glassfold.layers.activations import activation
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import concat, flatten, reshape
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.preprocessing import preprocessing
from glassfold.tasks.table.layout import Entries

_WIDE_GAP = 1 / 8  # of a column's range


class EmbeddingWeights(NamedTuple):
    slopes: Floats  # numbers × units × bins
    table: Floats  # the values of all the tokens, end to end, × units


def _anonymise_interior(column: Floats) -> Floats:
    """Blur a column's rare values for privacy, by `microaggregate`, but keep its extremes.

    The model stores the least and the greatest value anyway, as the column's range.
    """
    is_inside, blurred = (column.min() < column) & (column < column.max()), column.copy()
    blurred[is_inside] = microaggregate(column[is_inside])
    return blurred[~np.isnan(blurred)]


def choose_knots(column: Floats, bins: int) -> Floats:
    """Return values that cut a column into bins of about equal counts.

    A common value counts for one bin at most, and a wide gap, as before an outlier, is one bin.
    """
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= bins + 1:
        return values
    most = len(column) / bins
    for _ in range(30):
        most = np.minimum(counts, most).sum() / bins
    shares = np.minimum(counts, most)
    ends = np.cumsum(shares)
    gaps = np.flatnonzero(np.diff(values) > _WIDE_GAP * np.ptp(values))
    count = max(bins + 1 - 2 * len(gaps), 2)
    even = np.searchsorted(ends, np.linspace(shares[0] / 2, ends[-1] - shares[-1] / 2, count))
    return values[np.unique(np.concatenate([even, gaps, gaps + 1]))]


def blockwise(weights: Floats, bias: Floats | None = None) -> Network:
    """Build a separate dense map for each row of a matrix. `weights` is rows × outputs × inputs."""
    rows, outputs, inputs = weights.shape
    kernel = as_weights(weights.reshape(-1, 1, inputs), SINGLE)
    shift = None if bias is None else as_weights(bias.ravel(), SINGLE)
    one_place = Sliding((1,), (1,), ((0, 0),))
    grouped = Conv(Array(1, rows * inputs), False, rows * outputs, one_place, rows, kernel, shift)
    body = reshape(1, -1) >> grouped >> reshape(rows, outputs)
    return Named("blockwise", body.init(Array(rows, inputs)))


def ramps(starts: Floats, widths: Floats) -> Network:
    """Build the piecewise-linear encoding: how far each number is through each bin, from 0 to 1."""

    def ramps(x: Wire) -> Wire:
        return activation("ramp")((reshape(-1, 1)(x) - starts) / widths)

    return preprocessing(graph(ramps)).init(Array(len(starts)))


def lookup(table: Floats) -> Network:
    return Embedding(Token(len(table)), False, table.shape[1], as_weights(table, SINGLE))


@final
@dataclass(frozen=True)
class Bins:
    """The training rows' bins for each numeric input, and counts for each categorical one."""

    knots: list[Floats]  # of each number
    means: Floats  # of each ramp: numbers × bins, with zeros past a number's own bins
    counts: list[Ints]  # for each token, how many rows have each of its values

    @staticmethod
    def of(entries: Entries, sizes: list[int], bins: int) -> "Bins":
        """Fit the bins to training rows. `sizes` has each categorical input's number of values."""
        columns = [*map(np.sort, entries.numbers.T)]  # which makes all that follows far quicker
        blurred = map(_anonymise_interior, columns)  # the model file keeps the knots
        knots = [choose_knots(column, bins).astype(float) for column in blurred]
        # A round number of bins, so that similar tables share their compiled programs.
        means = np.zeros((len(knots), 8 * math.ceil((max([2, *map(len, knots)]) - 1) / 8)))
        for mean, edges, column in zip(means, knots, columns, strict=True):
            full, part = np.divmod(np.interp(column, edges, np.arange(len(edges))), 1)
            rows, parts = (np.bincount(full.astype(int), w, len(edges)) for w in (None, part))
            mean[: len(edges) - 1] = 1 + (parts - np.cumsum(rows))[:-1] / len(column)
        counts = [np.bincount(t, minlength=n) for t, n in zip(entries.tokens.T, sizes, strict=True)]
        return Bins(knots, means, [*counts])

    @cached_property
    def are_real(self) -> Floats:
        """A mask of numeric inputs × bins: 1 for a bin that the input has, and 0 for padding."""
        bin_counts = np.array([len(knots) - 1 for knots in self.knots]).reshape(-1, 1)
        return 1.0 * (np.arange(self.means.shape[1])[None] < bin_counts)

    @cached_property
    def firsts(self) -> Ints:
        """Each categorical input's first row in the embedding table, then the table's end."""
        return np.cumsum([0, *map(len, self.counts)])

    @property
    def entries(self) -> int:
        return len(self.knots) + len(self.counts)

    def packed(self, entries: Entries) -> tuple[np.ndarray, ...]:
        """Convert encoded rows to the input of the embedding layer that `learner` builds.

        Category indices are shifted, since all categorical inputs share one embedding table there.
        """
        parts = entries.numbers, (entries.tokens + self.firsts[:-1]).astype(np.int32)
        return tuple(part for part in parts if part.shape[1])

    def learner(self, weights: EmbeddingWeights) -> Network:
        """Build the embedding layer in the form that is trained.

        All categorical inputs share one lookup, which is much faster than one each. A numeric
        column's bin encodings are centred, so that changing one slope does not shift the whole
        curve.
        """
        parts, tokens, units = [], len(self.counts), weights.table.shape[1]
        if self.knots:
            parts.append(
                self._ramps >> graph(lambda x: x - self.means) >> blockwise(weights.slopes)
            )
        if tokens:
            parts.append(map_(lookup(weights.table)) >> AsArray(Seq(Array(units)), tokens))

        def embeddings(*given: Wire) -> Wire:
            flat = tuple(flatten()(part(x)) for part, x in zip(parts, given, strict=True))
            return reshape(-1, units)(concat(flat))

        tokens_type = [Seq(Token(len(weights.table)))] if tokens else []
        return graph(embeddings).init((*self._numbers_type, *tokens_type))

    def learnt(self, learner: Network) -> EmbeddingWeights:
        """Extract the embedding weights from a trained layer that `learner` built."""
        leaves, units = [*map(np.asarray, jax.tree.leaves(learner))], learner.cod.shape[1]  # type: ignore[union-attr]
        slopes = leaves[0] if self.knots else np.zeros(0)
        table = leaves[-1] if self.counts else np.zeros((0, units))
        return EmbeddingWeights(slopes.reshape(len(self.knots), units, self.means.shape[1]), table)

    def network(self, weights: EmbeddingWeights) -> tuple[Network, Floats]:
        """Build the embedding layer in its saved form, and return its training mean too.

        It maps `(numbers, token, …)` to inputs × units. A category that training never saw gets the
        mean embedding.
        """
        units = weights.table.shape[1]
        average, lookups = np.zeros((self.entries, units), np.float32), []
        tables = np.split(weights.table, self.firsts[1:-1]) if self.counts else []
        for i, (table, counts) in enumerate(zip(tables, self.counts, strict=True), len(self.knots)):
            average[i] = counts @ table / counts.sum()
            lookups.append(lookup(np.where(counts[:, None] > 0, table, average[i])))
        bias = -np.einsum("nub,nb->nu", weights.slopes, self.means)
        numbers = (
            [self._ramps >> blockwise(weights.slopes, bias) >> flatten()] if self.knots else []
        )

        def embeddings(*given: Wire) -> Wire:
            parts = tuple(part(x) for part, x in zip(numbers + lookups, given, strict=True))
            return reshape(-1, units)(concat(parts))

        dom = (*self._numbers_type, *(each.dom for each in lookups))
        return graph(embeddings).init(dom), average

    @property
    def _numbers_type(self) -> list[Type]:
        return [Array(len(self.knots))] if self.knots else []

    @cached_property
    def _ramps(self) -> Network:
        starts, widths = np.zeros_like(self.means), np.ones_like(self.means)
        for i, knots in enumerate(self.knots):
            starts[i, : len(knots) - 1], widths[i, : len(knots) - 1] = knots[:-1], np.diff(knots)
        return ramps(starts, widths)

    def rates(self, units: int, gain: float) -> EmbeddingWeights:
        """Return the relative learning rate of each embedding weight.

        A numeric column's embedding sums one slope for each bin, so the more bins it has, the lower
        each slope's rate. A rare category has a low rate too, or it would overfit its rows.
        """
        slopes = gain * self.are_real / np.sqrt(np.maximum(self.are_real.sum(1, keepdims=True), 1))
        counts = np.concatenate([[], *self.counts])
        table = counts / (counts + RARE)
        return EmbeddingWeights(
            np.repeat(slopes[:, None], units, 1), np.repeat(table[:, None], units, 1)
        )


RARE = 20  # a value with this many rows learns at half the rate
