"""Scores many rows of one network against one background, in NumPy, on its flat graph.

A scorer keeps all that does not depend on the rows. Each row of its matrix `readouts` weighs the
network's outputs, and it is told for each row which of those sums to explain. It takes the
flattened inputs, and gives rows × players, in float64.
"""

import functools
from collections.abc import Callable
from typing import final

import numpy as np

from glassfold.attribution.tree_stages import TreeStages
from glassfold.flat_graph.forests.shapley import shapley_values
from glassfold.flat_graph.forests.shapley_tables import ShapleyTables
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints

_ENTRIES_AT_ONCE = 2**20  # of all the graph's nodes, since a backward pass needs them all
_NOISE = 2**-40  # of a forest's largest output: a score below this is only rounding


@final
class DeepLiftScorer:
    """DeepLIFT's scores, averaged over some baselines, of a graph that reads `prepare(points)`.

    `owners` has the player of each of its inputs.
    """

    def __init__(
        self,
        graph: FlatGraph,
        baselines: Floats,
        owners: Ints,
        readouts: Floats,
        prepare: Callable[[Floats], Floats] = np.asarray,
    ) -> None:
        self.graph, self.readouts, self.prepare = graph, readouts, prepare
        self.before = graph.run(baselines.astype(graph.dtype))
        self.baseline_output = self.before[-1].mean(0, dtype=float)
        self.firsts = np.flatnonzero(np.diff(owners, prepend=-1))  # of each player's runs of inputs
        self.owners, self.players = owners[self.firsts], int(owners.max()) + 1

    def __call__(self, points: Floats, explained: Ints) -> Floats:
        step = max(1, _ENTRIES_AT_ONCE // (self.graph.entries * len(self.before[0])))
        scores = np.zeros((len(points), self.players))
        for start in range(0, len(points), step):
            at = slice(start, start + step)
            of_runs = np.add.reduceat(self._of_inputs(points[at], explained[at]), self.firsts, 1)
            np.add.at(scores[at].T, self.owners, of_runs.T)
        return scores

    def _of_inputs(self, points: Floats, explained: Ints) -> Floats:
        before, count = self.before, len(self.before[0])
        after = self.graph.run(self.prepare(points).astype(self.graph.dtype, copy=False))
        if count > 1:  # a row for each pair of a point and a baseline
            before = [np.tile(values, (len(points), 1)) for values in before]
            after, explained = (
                [values.repeat(count, 0) for values in after],
                explained.repeat(count),
            )
        multipliers = self.graph.multipliers(before, after, self.readouts[explained])
        scores = multipliers * (after[0] - before[0])
        return scores if count == 1 else scores.reshape(len(points), count, -1).mean(1)


@final
class TreeScorer:
    """The Shapley values of a network's forests, scaled and shared as its `stages` say."""

    def __init__(
        self, stages: TreeStages, background: Floats, players: int, readouts: Floats
    ) -> None:
        self.stages, self.players, self.readouts = stages, players, readouts
        self.background = stages.features_of(background)
        self.before = stages.link.values(stages.mean_output(self.background))
        self.baseline_output = self.before[-1][0]
        self.slopes = (
            None if stages.is_rescaled else stages.weights(self.before, self.before, readouts)
        )
        pairs = [(t, player) for t, team in enumerate(stages.teams) for player in team.tolist()]
        self.teams, self.members = np.array(pairs, np.intp).reshape(-1, 2).T
        self.team_sizes = np.bincount(self.teams)[self.teams, None]

    def __call__(self, points: Floats, explained: Ints, is_tabulated: bool = True) -> Floats:
        """Tables take as long to make as a few thousand rows take without them."""
        stages, features = self.stages, self.stages.features_of(points)
        of_teams, noise = np.zeros((len(stages.teams), len(points))), np.zeros(len(points))
        for i, (xs, weights) in enumerate(
            zip(features, self._weights(features, explained), strict=True)
        ):
            forest = stages.forests[i].forest
            noise += _NOISE * abs(weights) @ forest.magnitude
            if is_tabulated:
                found = self._tables[i](xs, weights)
                of_teams[: len(found)] += found
                continue
            given = stages.paths[i], forest.values, xs, self.background[i], weights
            for (team,), of_rows in shapley_values(*given).items():
                of_teams[team] += of_rows
        of_teams[abs(of_teams) <= noise] = 0
        scores = np.zeros((self.players, len(points)))
        np.add.at(scores, self.members, of_teams[self.teams] / self.team_sizes)
        return scores.T

    def _weights(self, features: list[Floats], explained: Ints) -> list[Floats]:
        if self.slopes is not None:
            return [each[explained] for each in self.slopes]
        before = [values.repeat(len(explained), 0) for values in self.before]
        after = self.stages.link.values(self.stages.outputs(features))
        return self.stages.weights(before, after, self.readouts[explained])

    @functools.cached_property
    def _tables(self) -> list[ShapleyTables]:
        each = zip(self.stages.paths, self.stages.forests, self.background, strict=True)
        return [ShapleyTables(paths, node.forest.values, xs) for paths, node, xs in each]
