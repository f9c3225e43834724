"""The node for an embedding or a one-hot encoding of token ids, with exact bounds over sets of
ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.multipliers import secant
from glassfold.flat_graph.operations import Evaluated, LinearTerm, Operation
from glassfold.ndarrays import Floats, Ints

Sets: TypeAlias = Mapping[int, Ints]  # the values that each input entry may take, in order


@final
@dataclass(frozen=True, eq=False)
class LookupOp(Operation):
    table: Floats | None  # None for one-hot vectors
    count: int
    entries: Ints  # for each token, the entry of the input that it is a copy of, if any

    def vectors(self, tokens: Floats | Ints) -> Floats:
        rows = np.nan_to_num(tokens).astype(int)
        if self.table is None:
            return (rows[..., None] == np.arange(self.count)).astype(float)
        return self.table[rows].astype(float)

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.vectors(xs[0]).reshape(*xs[0].shape[:-1], -1).astype(xs[0].dtype, copy=False)

    def run(self, xs: Sequence[Floats]) -> Floats:
        if self.table is None:
            is_hot = xs[0][..., None] == np.arange(self.count, dtype=xs[0].dtype)
            return is_hot.reshape(len(is_hot), self.size).astype(xs[0].dtype)
        rows = self.table.take(xs[0].astype(np.intp), 0)
        return rows.reshape(len(rows), -1).astype(xs[0].dtype, copy=False)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield from ()

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        """Credit a change of token with all that the change in its vector does."""
        run = point.xs[0] - baseline.xs[0]
        rise = (a * (point.y - baseline.y)).reshape(*run.shape, -1).sum(-1)
        yield self.sources[0], None, secant(rise, run)

    def _choices(self, x: Box, sets: Sets) -> Iterator[tuple[Ints, int, Ints]]:
        """Yield the token ids to choose from, wherever the box `x` does not fix a token. Each item
        is the rows that share a range of ids, the token's position, and the ids in that range.
        `sets` may restrict the ids at a position."""
        for place in np.flatnonzero((x.lower < x.upper).any(0)).tolist():
            ends = np.stack([x.lower[:, place], x.upper[:, place]], 1).astype(int)
            for first, last in np.unique(ends[ends[:, 0] < ends[:, 1]], axis=0):
                tokens = np.arange(first, last + 1)
                tokens = np.intersect1d(tokens, sets.get(int(self.entries[place]), tokens))
                if len(tokens):
                    yield np.flatnonzero((ends == (first, last)).all(1)), place, tokens

    def interval(self, xs: Sequence[Box], rounding: Rounding, sets: Sets | None = None) -> Box:
        lower = self.vectors(xs[0].lower)
        upper = lower.copy()
        for rows, place, tokens in self._choices(xs[0], sets or {}):
            if self.table is None:
                upper[rows, place] = np.isin(np.arange(self.count), tokens)
                lower[rows, place] = upper[rows, place] * (len(tokens) == 1)
            else:
                lower[rows, place] = self.table[tokens].min(0)
                upper[rows, place] = self.table[tokens].max(0)
        y = Box(lower, upper).mapped(lambda end: end.reshape(len(end), -1))
        return y if self.table is None else rounding.checked(y.widened(rounding.tiny))

    def cheapest(self, a: Floats, x: Box, sets: Sets) -> Floats:
        """Return the embeddings that minimise `a · embedding`, among the token ids that the box `x`
        and `sets` allow."""
        a = a.reshape(*a.shape[:2], len(self.entries), -1)
        chosen = np.tile(x.lower, (len(a), 1, 1))
        for rows, place, tokens in self._choices(x, sets):
            on_token = a[:, rows, place]
            costs = on_token[..., tokens] if self.table is None else on_token @ self.table[tokens].T
            chosen[:, rows, place] = tokens[costs.argmin(-1)]
        return self.evaluate([chosen])
