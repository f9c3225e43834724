"""Reads embeddings from tables: a token's vector, and a number's on its straight piece.

A number's embedding is a weighted sum of ramps. Those before the number are 1 and those after it
are 0, so the sum is a running total of weights from a table, plus one ramp times its weight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.binning import Binning
from glassfold.flat_graph.linear_maps import Convolution, Diagonal
from glassfold.flat_graph.multipliers import secant
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    Evaluated,
    GatherOp,
    LinearTerm,
    Operation,
    Step,
)
from glassfold.ndarrays import Floats, Ints

_LONG_AXIS = 32  # NumPy is slow to broadcast along a shorter one


class Curve(NamedTuple):
    """A piecewise-linear embedding of one number. Piece `i` is
    `heights[i] + slopes[i] · ramp((x − starts[i]) · gains[i])`."""

    starts: Floats
    gains: Floats
    heights: Floats  # pieces × units
    slopes: Floats


class Curves(NamedTuple):
    """A node that embeds some `entries` of the node `source`, each by a curve."""

    source: int
    entries: Ints
    curves: list[Curve]


def find_curves(nodes: Sequence[Operation], at: int, readers: Ints) -> Curves | None:
    """Return a node's curves, if it is a blockwise sum of ramps that nothing else reads.

    `readers` has the number of nodes that read each node.
    """
    chain = [nodes[at]]
    while len(chain) < 5 and len(chain[-1].sources) == 1:
        chain.append(nodes[chain[-1].sources[0]])
    match chain:
        case [
            AffineOp(maps=(_, _, Convolution(is_blockwise=True, weight=weights))) as total,
            ActivationOp(function=function) as ramped,
            AffineOp(
                maps=(Diagonal(weight=exact), _, Diagonal(weight=gains)), only_multiplies=False
            ) as scaled,
            AffineOp(maps=(Diagonal(weight=ones), _, _)) as shifted,
            GatherOp(sources=(source,)) as spread,
        ] if function.name == "ramp" and np.all(ones == 1) and not scaled.bias.any():
            groups, ramps, units = len(weights), *weights.shape[-2:]
        case _:
            return None
    if readers[[*total.sources, *ramped.sources]].max() > 1:
        return None
    read = spread.evaluate([np.arange(nodes[source].size, dtype=float)]).astype(int)
    if total.size != groups * units or np.ptp(read.reshape(groups, ramps), axis=1).any():
        return None
    # Proofs take a product by a power of two to be exact. Any other has room for these roundings.
    least = np.where(np.frexp(exact)[0] == 0.5, 1, 1 - np.finfo(weights.dtype).eps)
    parts = (-shifted.native_bias, gains, least, weights, total.native_bias)
    each = zip(*(part.reshape(groups, -1) for part in parts), strict=True)
    curves = [curve for constants in each if (curve := _curve(*constants))]
    return Curves(source, read[::ramps], curves) if len(curves) == groups else None


def _curve(
    starts: Floats, gains: Floats, least: Floats, weights: Floats, bias: Floats
) -> Curve | None:
    """Tabulate one number's ramps, if each has risen to `least` where the next starts."""
    weights = weights.reshape(len(starts), -1)
    is_used = np.count_nonzero(weights, axis=1) > 0
    is_used[is_used.argmax()] = True
    starts, gains, least, weights = (part[is_used] for part in (starts, gains, least, weights))
    are_apart = np.all(np.diff(starts) * gains[:-1] >= least[:-1])
    # Added in turn, in the network's precision, so that each piece ends where the next starts.
    heights = np.cumsum(np.vstack([bias, weights[:-1]]), 0)
    are_finite = all(np.isfinite(part).all() for part in (starts, gains, heights, weights))
    is_curve = are_apart and are_finite and np.all(gains > 0)
    return Curve(starts, gains, heights, weights) if is_curve else None


@final
@dataclass(frozen=True, eq=False)
class FindPieces(Step):
    """Gives each number's piece of its curve, and then how far along that piece each one is."""

    curves: Sequence[Curve]

    @cached_property
    def _tables(self) -> tuple[Binning, Ints, Floats, Floats]:
        starts, gains, *_ = zip(*self.curves, strict=True)
        binning = Binning([each[1:] for each in starts], starts[0].dtype)
        return binning, _firsts(starts), np.concatenate(starts), np.concatenate(gains)

    def run(self, xs: Sequence[Floats]) -> Floats:
        binning, firsts, starts, gains = self._tables
        pieces = binning(x := np.ascontiguousarray(xs[0]))
        at = pieces + firsts
        along = (x - starts.take(at)) * gains.take(at)
        return np.concatenate([pieces, along.clip(0, 1)], 1, dtype=x.dtype)

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        of_pieces, of_shares = np.hsplit(a * (point.y - baseline.y), 2)
        yield self.sources[0], None, secant(of_pieces + of_shares, point.xs[0] - baseline.xs[0])


@final
@dataclass(frozen=True, eq=False)
class ReadTables(Step):
    """Gives runs of entries, each of which is a row of `heights`, plus a share of that of `slopes`.

    The operands have the row within each variable's table, and its share if there are slopes.
    """

    variables: Ints | None  # by run, unless the runs take the variables in turn
    firsts: Ints  # 1 × runs: the first row of its table
    heights: Floats
    slopes: Floats | None

    def run(self, xs: Sequence[Floats]) -> Floats:
        rows = self._by_run(xs[0].astype(np.intp))
        rows += self.firsts
        y = self.heights.take(rows, 0)
        if self.slopes is not None:
            rises, shares, width = self.slopes.take(rows, 0), xs[1][..., None], y.shape[2]
            is_short = 1 < width < _LONG_AXIS
            rises *= self._by_run(shares.repeat(width, 2) if is_short else shares)
            y += rises
        return y.reshape(len(y), self.size)

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        """Credit all of a variable's effect to its row, or if that is the same, to its share."""
        rises = (a * (point.y - baseline.y)).reshape(len(a), self.firsts.size, -1).sum(2)
        if self.variables is not None:
            rises, of_runs = np.zeros_like(point.xs[0]), rises
            np.add.at(rises.T, self.variables, of_runs.T)
        for source, b, x in zip(self.sources, baseline.xs, point.xs, strict=True):
            yield source, None, secant(rises, x - b)
            rises = rises * (x == b)

    def _by_run(self, by_variable: Any) -> Any:
        return by_variable if self.variables is None else by_variable.take(self.variables, 1)


def _firsts(tables: Sequence[Floats]) -> Ints:
    return np.cumsum([0, *map(len, tables[:-1])])[None]
