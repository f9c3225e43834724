"""Scores many rows of one network against one background, in NumPy, on its flat graph.

A scorer keeps all that does not depend on the rows. Each row of its matrix `readouts` weighs the
network's outputs, and it is told for each row which of those sums to explain. It takes the
flattened inputs, and gives rows × players, in float64.
"""

from dataclasses import replace
from typing import Any, final

import numpy as np

from glassfold.attribution.tree_stages import TreeStages
from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.game import ForestGame
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import GatherOp, InputOp
from glassfold.flat_graph.products import TALLEST
from glassfold.ndarrays import Floats, Ints

_ENTRIES_AT_ONCE = 2**21  # of all the graph's nodes, since a backward pass needs them all


@final
class DeepLiftScorer:
    """A graph's DeepLIFT scores, averaged over some baselines. `owners` has each input's player.

    If there is a graph that `embeds` the rows, then `graph` reads its output.
    """

    def __init__(
        self,
        graph: FlatGraph,
        baselines: Floats,
        owners: Ints,
        readouts: Floats,
        embeds: FlatGraph | None = None,
    ) -> None:
        self.players = int(owners.max()) + 1
        if embeds is not None:
            embeds, graph, read = _with_own_inputs(embeds, graph)
            baselines, owners = baselines[:, read], owners[read]
        self.embeds, (self.graph, end) = embeds, _without_affine_end(graph.scheduled)
        self.before = self.graph.run(baselines.astype(graph.dtype, "C"))
        self.baseline_output = end.run(self.before[-1])[-1].mean(0, dtype=float)
        anywhere = end.run(self.before[-1][:1])
        self.readouts = end.multipliers(anywhere, anywhere, readouts.astype(graph.dtype))
        pairs = _ENTRIES_AT_ONCE // self.graph.entries
        self.step = max(1, (pairs // TALLEST * TALLEST or pairs) // len(baselines))
        rows = np.arange(self.step).repeat(len(baselines))
        self.places = rows[:, None] * self.players + owners  # of a block's scores, in their sums

    def __call__(self, points: Floats, explained: Ints) -> Floats:
        scores = np.empty((len(points), self.players))
        with one_blas_thread:
            for at in range(0, len(points), self.step):
                rows = slice(at, at + self.step)
                of_inputs = self._of_inputs(points[rows], explained[rows])
                places, sums = self.places[: len(of_inputs)].ravel(), scores[rows].reshape(-1)
                sums[:] = np.bincount(places, of_inputs.ravel(), len(sums))
        return scores / len(self.before[0])

    def _of_inputs(self, points: Floats, explained: Ints) -> Floats:
        """Score the graph's inputs, with a row for each pair of a point and a baseline."""
        inputs = self.embeds.predict(points) if self.embeds else points.astype(self.graph.dtype)
        before, after = self.before, self.graph.run(inputs)
        if (count := len(before[0])) > 1:
            before = [np.tile(values, (len(points), 1)) for values in before]
            after = [values.repeat(count, 0) for values in after]
        seeds = self.readouts[explained.repeat(count)]
        return self.graph.multipliers(before, after, seeds) * (after[0] - before[0])


def _without_affine_end(graph: FlatGraph) -> tuple[FlatGraph, FlatGraph]:
    """Cut off a graph's last run of affine steps, whose multipliers need be found only once."""
    nodes, last = graph.nodes, len(graph.nodes) - 1
    while nodes[last].is_affine and nodes[last].sources == (last - 1,):
        last -= 1
    end = (replace(node, sources=(i,)) for i, node in enumerate(nodes[last + 1 :]))
    return replace(graph, nodes=nodes[: last + 1]), replace(
        graph, nodes=(InputOp((), nodes[last].size), *end)
    )


def _with_own_inputs(first: FlatGraph, second: FlatGraph) -> tuple[FlatGraph, FlatGraph, Ints]:
    """Join two graphs anew, so that the first gives just what the second picks from its input, in
    that order. Also return the places of those entries. This saves copying them, both ways."""
    whole, readers = np.arange(second.inputs), [n for n in second.nodes if 0 in n.sources]
    if not all(isinstance(node, GatherOp) and node.sources == (0,) for node in readers):
        return first, second, whole
    picked: list[Any] = [node.evaluate([whole]) for node in readers]  # type: ignore[list-item]
    read = np.concatenate(picked or [whole])
    early, late = GraphBuilder(first.inputs, first.dtype), GraphBuilder(len(read), second.dtype)
    ids: list[Ints] = [late.inputs]
    own = iter(np.split(late.inputs, np.cumsum([*map(len, picked)], dtype=int)))
    for node in second.nodes[1:]:
        operands = [ids[source] for source in node.sources]
        ids.append(next(own) if 0 in node.sources else late.copy_node(node, operands))
    return early.graph(early.copy_graph(first, early.inputs)[-1][read]), late.graph(ids[-1]), read


@final
class TreeScorer:
    """The Shapley values of a network's forests, scaled and shared as its `stages` say."""

    def __init__(
        self, stages: TreeStages, background: Floats, players: int, readouts: Floats
    ) -> None:
        self.stages, self.players, self.readouts = stages, players, readouts
        features = stages.features_of(background)
        each = zip(stages.paths, stages.forests, features, strict=True)
        self.games = [ForestGame(paths, node.forest, xs) for paths, node, xs in each]
        self.before = stages.link.values(stages.mean_output(features))
        self.baseline_output = self.before[-1][0]
        self.slopes = None  # the weights of each forest's outputs, if every row has the same
        if not stages.is_rescaled:
            self.slopes = stages.weights(self.before, self.before, readouts)
        pairs = [(t, player) for t, team in enumerate(stages.teams) for player in team.tolist()]
        self.teams, self.members = np.array(pairs, np.intp).reshape(-1, 2).T
        self.team_sizes = np.bincount(self.teams)[self.teams, None]

    def __call__(self, points: Floats, explained: Ints, is_tabulated: bool = True) -> Floats:
        stages, features = self.stages, self.stages.features_of(points)
        of_teams = np.zeros((len(stages.teams), len(points)))
        each = zip(self.games, features, self._weights(features, explained), strict=True)
        for game, xs, weights in each:
            with one_blas_thread:  # BLAS would wait for ever for threads that a fork has stopped
                found = game(xs, weights, is_tabulated)
            of_teams[: len(found)] += found
        scores = np.zeros((self.players, len(points)))
        np.add.at(scores, self.members, of_teams[self.teams] / self.team_sizes)
        return scores.T

    def _weights(self, features: list[Floats], explained: Ints) -> list[Floats]:
        if self.slopes is not None:
            return [each[explained] for each in self.slopes]
        before = [values.repeat(len(explained), 0) for values in self.before]
        after = self.stages.link.values(self.stages.outputs(features))
        return self.stages.weights(before, after, self.readouts[explained])
