"""Shapley values of a network whose output comes from forests, against a whole background."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.backward import Attribution
from glassfold.attribution.direct import chosen_outputs
from glassfold.attribution.problem import Batch, Problem, leaf_count
from glassfold.attribution.tree_stages import TreeStages
from glassfold.core.batches.entries import flat, unflat
from glassfold.core.batches.packing import size
from glassfold.core.types import has_fixed_size
from glassfold.flat_graph.forests.shapley import shapley_values
from glassfold.ndarrays import Floats, Ints


class _Ends(NamedTuple):
    chosen: Ints
    output: Floats
    baseline_output: Floats


@final
@dataclass(frozen=True)
class TreeShapley:
    """Explains all the rows of a problem at once, from the leaves of its network's forests."""

    problem: Problem
    stages: TreeStages
    groups: Ints  # for each entry of the input, its player

    @staticmethod
    def of(problem: Problem) -> "TreeShapley | None":
        """Return None if the problem does not have that form."""
        if not (leaf_count(problem.net) and has_fixed_size(dom := problem.net.dom)):
            return None
        against = flat(dom, problem.against)
        entries = np.arange(against.shape[1])[None]
        given = entries if problem.groups is None else flat(dom, problem.groups)
        if given.min() < 0 or np.ptp(given, axis=0).any():
            return None
        stages = TreeStages.of(problem.net, groups := given[0].astype(int))
        if stages is None or np.any(against[:, stages.features.is_token] < 0):
            return None
        return TreeShapley(problem, stages, groups)

    def attribution(self, batch: Batch) -> Attribution:
        """Score the batch that holds all the rows. A player's entries share its score evenly."""
        ends, values = self._values(1)
        scores = np.zeros((self.groups.size, len(self.problem)))
        for (player,), of_rows in values:
            entries = self.groups == player
            scores[entries] += of_rows / entries.sum()
        dom = self.problem.net.dom
        scores, variance = (
            unflat(dom, batch.x, each.T) for each in (scores, np.zeros_like(scores))
        )
        return Attribution(scores, *ends, variance=variance)

    def interactions(self) -> dict[tuple[int, ...], Floats]:
        """Return each row's Shapley interaction value, for the pairs of players that have any."""
        totals: dict[tuple[int, ...], Floats] = {}
        for pair, of_rows in self._values(2)[1]:
            if pair[0] != pair[1]:
                totals[pair] = totals.get(pair, 0) + of_rows
        return totals

    def _values(self, order: int) -> tuple[_Ends, Iterator[tuple[tuple[int, ...], Floats]]]:
        problem, stages = self.problem, self.stages
        is_paired = not problem.is_background and size(problem.against) > 1
        xs, others = (
            stages.features_of(flat(problem.net.dom, store))
            for store in (problem.xs, problem.against)
        )
        ys, before = (
            stages.outputs(xs),
            (stages.outputs if is_paired else stages.mean_output)(others),
        )
        starts, ends = stages.link.values(np.broadcast_to(before, ys.shape)), stages.link.values(ys)
        index, seed = chosen_outputs(problem.index, ends[-1])
        weights = stages.weights(starts, ends, seed)

        def shares() -> Iterator[tuple[tuple[int, ...], Floats]]:
            parts = zip(stages.forests, stages.paths, xs, others, weights, strict=True)
            for node, paths, *given in parts:
                found = shapley_values(
                    paths, node.forest.values, *given, order=order, is_paired=is_paired
                )
                for teams, of_rows in found.items():
                    members = [*itertools.product(*(stages.teams[team].tolist() for team in teams))]
                    yield from ((tuple(sorted(each)), of_rows / len(members)) for each in members)

        rows = np.arange(len(ys))
        return _Ends(index, ends[-1][rows, index], starts[-1][rows, index]), shares()
