"""Cuts a domain into the cells within which a network's forests are constant."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.boxes import DOUBLE, round_toward
from glassfold.flat_graph.forests.operation import ForestSum
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.linear_maps import Diagonal, IdentityMap
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import AffineOp, ConstantOp, GatherOp, Operation
from glassfold.flat_graph.relaxations.scalings import RESCALING_TERMS
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.domain import Domain, Variable
from glassfold.verification.guarantees.bounds.encoded import EncodedNet


class Reading(NamedTuple):
    """One feature of a forest, which is an entry of a node that depends on one variable alone."""

    forest: ForestSum
    feature: int
    node: int
    entry: int
    variable: int


def is_sum(node: Operation) -> bool:
    """Tell whether a node adds two operands, entry by entry."""
    is_plain = isinstance(node, AffineOp) and isinstance(node.maps.exact, IdentityMap)
    return is_plain and len(node.sources) == 2


def is_exact(graph: FlatGraph, node: Operation) -> bool:
    """Tell whether every run rounds a node in the same way, and it never falls as an operand rises.
    That is so of copies, lookups, sums of two numbers, and constants, also if added to zeros."""
    if isinstance(node, AffineOp) and isinstance(node.maps.exact, Diagonal):
        source = graph.nodes[node.sources[0]]
        source = graph.nodes[source.sources[0]] if _only_repeats(source) else source
        is_zero = isinstance(source, ConstantOp) and not source.values.any()
        return is_zero and node.terms == RESCALING_TERMS
    return isinstance(node, GatherOp | LookupOp | ConstantOp) or is_sum(node)


def _only_repeats(node: Operation) -> bool:
    return isinstance(node, GatherOp) and len(node.sources) == 1


def exact_nodes(graph: FlatGraph, separable: Mapping[int, Ints]) -> list[int]:
    """Return those of the `separable` nodes that are computed by exact steps alone."""
    exact = [0]
    for i in separable:
        node = graph.nodes[i]
        if is_exact(graph, node) and set(node.sources) <= set(exact):
            exact.append(i)
    return exact


@final
class CellGrid:
    """For each variable, the ranges of its values that no split of some forests tells apart.

    `starts` and `stops` have the least and the greatest value of each cell, and `bins` has each
    reading's bin in each cell of its variable. The ends are found by running the network's own
    first steps, so they are exact, however those round.
    """

    def __init__(
        self, domain: Domain, network: EncodedNet, exact: list[int], readings: Sequence[Reading]
    ) -> None:
        self._domain, self._network, self._readings = domain, network, readings
        self._corner = domain.box.lower
        self._nodes = {reading.node for reading in readings}
        for i in reversed(exact):
            self._nodes.update(network.graph.nodes[i].sources if i in self._nodes else ())
        variables = domain.variables
        firsts = self.features([each.starts for each in variables])
        lasts = self.features([each.stops for each in variables])
        jumps = self._find_jumps([*map(self._crossings, readings, firsts, lasts)])
        starts = [np.union1d(v.starts, its) for v, its in zip(variables, jumps, strict=True)]
        features = zip(readings, self.features(starts), strict=True)
        bins = [reading.forest.trees.bins(reading.feature, xs) for reading, xs in features]
        is_new = [np.arange(len(each)) == 0 for each in starts]
        for reading, its_bins in zip(readings, bins, strict=True):
            is_new[reading.variable][1:] |= np.diff(its_bins) != 0
        self.starts = [each[kept] for each, kept in zip(starts, is_new, strict=True)]
        self.stops = [*map(_stops, variables, self.starts)]
        self.bins = [its[is_new[r.variable]] for r, its in zip(readings, bins, strict=True)]

    def features(self, values: Sequence[Floats]) -> list[Floats]:
        """Return what each reading gives at each of its variable's `values`."""
        graph, points = self._network.graph, self._corner.repeat(max(map(len, values)), 0)
        for column, its_values in zip(points.T, values, strict=True):
            column[: len(its_values)] = its_values
        entries, runs = self._network.encode(points), {}
        for dtype in {reading.forest.dtype for reading in self._readings}:  # two models may differ
            runs[dtype] = nodes = {0: entries.astype(dtype)}
            for i in sorted(self._nodes - {0}):
                nodes[i] = graph.nodes[i].run([nodes[source] for source in graph.nodes[i].sources])
        each = self._readings
        return [runs[r.forest.dtype][r.node][: len(values[r.variable]), r.entry] for r in each]

    def _crossings(self, reading: Reading, firsts: Floats, lasts: Floats) -> Floats:
        """Return the cuts that a feature passes within an interval of its variable, with the ends
        of that interval and a guess at the last value before the cut: 4 × crossings."""
        variable, trees = self._domain.variables[reading.variable], reading.forest.trees
        cuts = np.append(trees.edges[reading.feature], trees.largest)[None]
        spans = np.flatnonzero(variable.starts < variable.stops)
        at, cut = np.nonzero((firsts[spans, None] <= cuts) & (cuts < lasts[spans, None]))
        at, cuts, dtype = spans[at], cuts[0, cut], reading.forest.dtype
        below = round_toward(cuts, dtype, -1)
        middles = below.astype(float) / 2 + np.nextafter(below, dtype.type(np.inf)) / 2
        starts = variable.starts[at]
        guesses = np.where(starts.astype(dtype) == firsts[at], 0, starts - firsts[at])
        guesses += cuts if dtype == DOUBLE else middles
        return np.array([cuts, starts, variable.stops[at], guesses])

    def _find_jumps(self, crossings: list[Floats]) -> list[Floats]:
        """Return for each variable the least value past each cut, found by bisection."""
        cuts, lows, highs, guesses = np.hstack([np.zeros((4, 0)), *crossings])
        counts = [each.shape[1] for each in crossings]
        owners = np.repeat([reading.variable for reading in self._readings], counts).astype(int)
        groups = [np.flatnonzero(owners == i) for i in range(len(self._domain))]
        places = np.zeros(len(cuts), int)
        for group in groups:
            places[group] = np.arange(len(group))
        by_reading, is_whole = (
            np.split(places, np.cumsum(counts)[:-1]),
            self._domain.is_whole[owners],
        )

        def step(xs: Floats, direction: int) -> Floats:
            # Past 2⁵³, the next whole number is the next float.
            is_counted = is_whole & (abs(xs) < 2**53)
            return np.where(is_counted, xs + direction, np.nextafter(xs, direction * np.inf))

        guesses = np.where(is_whole, np.floor(guesses), guesses)
        waiting = [guesses, step(guesses, 1), step(guesses, -1)]
        while np.any(step(lows, 1) < highs):
            tried = waiting.pop(0) if waiting else _halfway(lows, highs, is_whole)
            tried = np.clip(tried, lows, highs)
            features = self.features([tried[group] for group in groups])
            is_past = np.concatenate([*map(np.take, features, by_reading)]) > cuts
            lows, highs = np.where(is_past, lows, tried), np.where(is_past, tried, highs)
        return [highs[group] for group in groups]

    def cells_of(self, points: Floats) -> Ints:
        """Return the cell of each coordinate of these points."""
        cells = np.zeros((len(self.starts), len(points)), int)
        for i, starts in enumerate(self.starts):
            if len(starts) > 1:
                cells[i] = starts[1:].searchsorted(points[:, i], "right")
        return cells.T


def _halfway(lows: Floats, highs: Floats, is_whole: np.ndarray) -> Floats:
    """Return the middle one of the floats, or of the whole numbers, between two ends."""
    ends = np.array([lows, highs])
    ranks = abs(ends).view(np.int64) * np.where(ends < 0, -1, 1)
    middles = (ranks[0] >> 1) + (ranks[1] >> 1) + (ranks[0] & ranks[1] & 1)
    floats = np.copysign(abs(middles).view(float), middles)
    return np.where(is_whole, np.floor(lows / 2 + highs / 2), floats)


def _stops(variable: Variable, starts: Floats) -> Floats:
    """Return the variable's last value before each next one of the `starts`."""
    alone = Domain((variable,))
    before = np.append(np.nextafter(starts[1:], -np.inf), variable.stops[-1])
    return alone.snap(before[:, None], alone.box)[:, 0]
