"""Chooses an additive network's pairwise interactions, and the coarse grid they are learnt on."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, final

import numpy as np

from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.table.layout import Entries
from glassfold.tasks.table.networks.embeddings import Bins, EmbeddingWeights

Pairs: TypeAlias = tuple[tuple[int, int], ...]
_MOST_WORK = 2e8  # of the search, in residuals that are counted into cells
_FEWEST_ROWS = 2000
_FEW_PAIRS = 28


@final
@dataclass(frozen=True)
class Grid:
    """A coarse grid for pairwise interactions, which maps each input to a place from 0 to `size`.

    Each step of the grid has a ramp: a feature that rises from 0 to 1 across that step.
    """

    bins: Bins
    size: int
    marks: list[Floats]  # the place of each knot of a number, or of each value of a token

    @staticmethod
    def of(
        bins: Bins, shapes: EmbeddingWeights, size: int, along_shapes: Bools | None = None
    ) -> "Grid":
        """Divide each input's values into at most `size` steps, for learning interactions.

        Categories are sorted by their learnt effect in `shapes`, so that similar ones are
        neighbours. A numeric input marked in `along_shapes` is divided so that its shape function,
        which must be monotone, changes equally over each step.
        """
        marks: list[Floats] = []
        for i, knots in enumerate(bins.knots):
            if along_shapes is not None and along_shapes[i]:
                heights = np.cumsum([0, *shapes.slopes[i, -1, : len(knots) - 1]], dtype=float)
                marks.append(size * ((heights - heights.min()) / (np.ptp(heights) or 1)))
                continue
            kept = np.unique(np.linspace(0, len(knots) - 1, size + 1).round())
            marks.append(np.interp(np.arange(len(knots)), kept, np.arange(len(kept))))
        for counts, first in zip(bins.counts, bins.firsts, strict=False):
            order = np.argsort(shapes.table[first : first + len(counts), -1], kind="stable")
            order, places = order[counts[order] > 0], np.zeros(len(counts))
            shares = (np.cumsum(counts[order]) - counts[order] / 2) / counts.sum()
            places[order] = np.arange(len(order)) if len(order) <= size + 1 else size * shares
            marks.append(places)
        return Grid(bins, math.ceil(np.hstack([1, *marks]).max()), marks)

    def places(self, entries: Entries) -> Floats:
        """Return each input's coordinate on the grid, from 0 to `size`, as rows × inputs."""
        numbers = map(np.interp, entries.numbers.T, self.bins.knots, self.marks)
        tokens = map(np.take, self.marks[len(self.bins.knots) :], entries.tokens.T)
        return np.column_stack([each.astype(np.float32) for each in (*numbers, *tokens)])

    def _at_marks(self) -> list[Floats]:
        return [np.clip(marks[:, None] - np.arange(self.size)[None], 0, 1) for marks in self.marks]

    @property
    def are_real(self) -> Floats:
        return np.array([np.ptp(ramps, axis=0) > 0 for ramps in self._at_marks()], float)

    @property
    def _slopes(self) -> Floats:
        slopes = np.zeros((len(self.bins.knots), self.size, self.bins.means.shape[1]))
        for entry, ramps in zip(slopes, self._at_marks(), strict=False):
            entry[:, : len(ramps) - 1] = np.diff(ramps, axis=0).T
        return slopes

    @cached_property
    def means(self) -> Floats:
        """Each ramp's training mean, as inputs × steps. A ramp goes 0 to 1 over a grid step."""
        at_marks, count = self._at_marks(), len(self.bins.knots)
        tokens, firsts = (
            zip(self.bins.counts, at_marks[count:], strict=True),
            [ramps[0] for ramps in at_marks[:count]],
        )
        numbers = np.reshape(firsts, (count, self.size)) + np.einsum(
            "nub,nb->nu", self._slopes, self.bins.means
        )
        return np.vstack([numbers, *(counts @ ramps / counts.sum() for counts, ramps in tokens)])

    @property
    def ramps(self) -> EmbeddingWeights:
        """The embedding weights that encode each input as one feature for each grid step.

        Each feature rises from 0 to 1 across its step, and has its training mean subtracted.
        """
        centred = [
            ramps - mean[None] for ramps, mean in zip(self._at_marks(), self.means, strict=True)
        ]
        tables = centred[len(self.bins.knots) :]
        return EmbeddingWeights(self._slopes, np.vstack([np.zeros((0, self.size)), *tables]))


def strongest_pairs(places: Floats, residuals: Floats, may_pair: Bools, most: int) -> Pairs:
    """Return the pairs of inputs whose interaction best explains the residuals, strongest first.

    Like FAST (Lou et al., 2013), it sums residuals over a grid's cells and fits no model. A pair
    must beat chance on a coarse grid or a finer one. In a very wide table only the first columns
    are tried. `may_pair[i, j]` says whether input i may come first in a pair with input j.
    """
    room = _MOST_WORK / residuals.shape[1]
    entries = np.flatnonzero((may_pair | may_pair.T).any(0) & (np.ptp(places, axis=0) > 0))
    entries = entries[: int(np.sqrt(room / _FEWEST_ROWS))].tolist()
    rows = np.random.default_rng(0).permutation(len(places))[: int(room / (len(entries) + 1) ** 2)]
    errors, scaled = residuals[rows].T, places[rows].T / np.maximum(places.max(0), 1)[:, None]
    each = ((i, j) if may_pair[i, j] else (j, i) for i, j in itertools.combinations(entries, 2))
    tried = [pair for pair in each if may_pair[pair]]
    strengths: dict[tuple[int, int], float] = {}
    for size in (3, 8):
        cells = np.minimum(scaled * size, size - 1).astype(int)
        for i, j in tried:
            strength = _strength(cells[i] * size + cells[j], errors)
            strengths[i, j] = max(strength, strengths.get((i, j), 0))
    ranked = sorted(strengths, key=lambda pair: -strengths[pair])
    # The more pairs are tried, the stronger the best one looks by chance alone.
    least = np.clip(1.5 * np.log(max(len(tried), 1) / _FEW_PAIRS), 0, 3.5)
    return tuple(pair for pair in ranked[:most] if strengths[pair] > least)


def _strength(cells: np.ndarray, errors: Floats) -> float:
    """Score two inputs' interaction by a χ² statistic of the residuals summed in each grid cell.

    The score is in standard deviations above chance.
    """
    sums, squares = (np.array([np.bincount(cells, e) for e in x]) for x in (errors, errors**2))
    variances = squares + np.mean(errors**2, axis=1, keepdims=True) + 1e-30
    expected = squares / variances
    return float(np.sum(sums**2 / variances - expected) / np.sqrt(2 * np.sum(expected**2) + 1e-30))
