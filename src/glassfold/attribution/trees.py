"""Shapley values of a network whose output comes from forests, against a whole background.

Such a network has three stages: layers that make features, the forests, and a link to the output.
The values are exact if each feature is made from one player and the link is affine. Otherwise they
still add up. A feature that an earlier forest makes from several players is a player itself, whose
value they share equally. A link that bends scales the values by DeepLIFT's rules, from the forests'
mean output over the background.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.backward import Attribution
from glassfold.attribution.direct import chosen_outputs
from glassfold.attribution.problem import Batch, Problem, leaf_count
from glassfold.core.batches.entries import flat, unflat
from glassfold.core.batches.packing import size
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.direct import work_per_row
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.semantics.running import dtype_for
from glassfold.core.term import Network
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.operation import ForestOp, ForestSum
from glassfold.flat_graph.forests.paths import Paths
from glassfold.flat_graph.forests.shapley import shapley_values
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    GatherOp,
    NonlinearOp,
    Operation,
    ProductOp,
)
from glassfold.ndarrays import Bools, Floats, Ints


class _Stages(NamedTuple):
    features: FlatGraph  # from the input to those of all the forests, end to end
    forests: list[ForestOp]
    link: FlatGraph  # from their outputs, end to end


@cache_per_network
def _stages(net: Network) -> _Stages | None:
    """Cut a network at its last forests, or return None if its output depends on anything else."""
    if not leaf_count(net) or work_per_row(net) == np.inf:
        return None
    graph = lower_fixed_size(net, dtype_for(net, None))
    later, forests = {len(graph.nodes) - 1}, dict[int, ForestOp]()
    for i, node in reversed([*enumerate(graph.nodes)]):
        if i in later and isinstance(node, ForestOp):
            forests[i] = node
        elif i in later and not isinstance(node, ConstantOp):
            later.update(node.sources)
    if 0 in later or not forests or any(f.size != len(f.forest.bias) for f in forests.values()):
        return None
    ends = np.cumsum([forest.size for forest in forests.values()])
    first, last = GraphBuilder(graph.inputs, graph.dtype), GraphBuilder(ends[-1], graph.dtype)
    before = first.copy_graph(graph, first.inputs)
    after: dict[int, Ints] = dict(zip(forests, np.split(last.inputs, ends[:-1]), strict=True))
    for i in sorted(later - forests.keys()):
        after[i] = last.copy_node(
            graph.nodes[i], [after.get(s, ends) for s in graph.nodes[i].sources]
        )
    features = first.graph(np.hstack([before[forest.sources[0]] for forest in forests.values()]))
    return _Stages(features, [*forests.values()], last.graph(after[max(later)]))


def _dependence(node: Operation, sources: list[Bools]) -> Bools:
    """Tell which players each entry of a node depends on, as players × entries."""
    match node:
        case GatherOp():
            return node.evaluate(sources)  # type: ignore[arg-type, return-value]
        case ConstantOp():
            return np.zeros((len(sources[0]), node.size), bool)
        case LookupOp():
            return sources[0].repeat(node.size // sources[0].shape[1], 1)
        case ActivationOp() | ProductOp():
            return np.any(sources, 0)
        case AffineOp():
            sizes = replace(node.maps.exact, weight=1.0 * (node.maps.exact.weight != 0))
            return sizes.apply(1.0 * np.any(sources, 0)) > 0
        case ForestOp(forest=forest, inputs=inputs):
            trees, reads = forest.trees, np.zeros((inputs, len(forest.bias)), np.float32)
            firsts = trees.outputs[trees.tree_of_nodes[~trees.is_leaf], None]
            reads[trees.features[~trees.is_leaf, None], firsts + np.arange(forest.width)[None]] = 1
            return (sources[0].reshape(-1, inputs) @ reads > 0).reshape(-1, node.size)
    return np.hstack(sources).any(1, keepdims=True).repeat(node.size, 1)


def _mean(forest: ForestSum, xs: Floats) -> Floats:
    """Return a forest's mean output, which is much quicker to find than that of each row."""
    trees = forest.trees
    terms = forest.values * Paths(trees, np.arange(xs.shape[1])).frequencies(xs)[:, None]
    return (
        forest.total(np.add.reduceat(terms, (trees.roots + np.arange(len(trees))) // 2)[None])[0]
        + forest.bias
    )


class _Ends(NamedTuple):
    chosen: Ints
    output: Floats
    baseline_output: Floats


@final
@dataclass(frozen=True)
class TreeShapley:
    """Explains all the rows of a problem at once, from the leaves of its network's forests."""

    problem: Problem
    stages: _Stages
    groups: Ints  # for each entry of the input, its player
    teams: list[Ints]  # the distinct sets of players that the forests' features are made from
    owners: Ints  # for each of those features, its team

    @staticmethod
    def of(problem: Problem) -> "TreeShapley | None":
        """Return None if the problem does not have that form."""
        if (stages := _stages(problem.net)) is None:
            return None
        dom, graph = problem.net.dom, stages.features
        given = (
            np.arange(graph.inputs)[None] if problem.groups is None else flat(dom, problem.groups)
        )
        has_absent = np.any(flat(dom, problem.against)[:, graph.is_token] < 0)
        if has_absent or given.min() < 0 or np.ptp(given, axis=0).any():
            return None
        groups = given[0].astype(int)
        players, reads = np.unique(groups), list[Bools]()
        for node in graph.nodes:
            sources = [reads[source] for source in node.sources]
            reads.append(_dependence(node, sources) if reads else players[:, None] == groups[None])
        known = dict[bytes, int]()
        owners = np.array([known.setdefault(each.tobytes(), len(known)) for each in reads[-1].T])
        teams = [players[np.frombuffer(each, bool)] for each in known]
        # Equal shares suit a feature that crosses a few columns, but not a stage that sums up all.
        is_stacked = any(isinstance(node, ForestOp) for node in graph.nodes)
        alone = {team[0] for team in teams if len(team) == 1 and is_stacked}
        if not all(len(team) < 2 or alone.issuperset(team) for team in teams):
            return None
        return TreeShapley(problem, stages, groups, teams, owners)

    @property
    def is_rescaled(self) -> bool:
        return any(isinstance(node, NonlinearOp) for node in self.stages.link.nodes)

    @property
    def is_shared(self) -> bool:
        return max(map(len, self.teams)) > 1

    @property
    def is_exact(self) -> bool:
        return not (self.is_rescaled or self.is_shared)

    def describe(self) -> str:
        """Say in plain words what the scores are."""
        verb = "are" if self.is_exact else "start from"
        sentences = [f"The trees' scores {verb} their exact Shapley values."]
        if self.is_shared:
            sentences.append(
                "A feature that the model makes from several columns counts as one, and those "
                "columns share its score equally."
            )
        if self.is_rescaled:
            sentences.append(
                "The output is a curve of what the trees give, so the scores are rescaled to add "
                "up to it, and the baseline's output is that curve at the trees' mean."
            )
        return " ".join(sentences)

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
        problem, (graph, forests, link) = self.problem, self.stages
        is_paired = not problem.is_background and size(problem.against) > 1
        cuts = np.cumsum([forest.inputs for forest in forests])[:-1]
        xs, others = (
            np.split(graph.predict(flat(problem.net.dom, store).astype(problem.dtype)), cuts, 1)
            for store in (problem.xs, problem.against)
        )

        def outputs(how: Callable[[ForestSum, Floats], Floats], given: list[Floats]) -> Floats:
            return np.hstack([how(node.forest, x) for node, x in zip(forests, given, strict=True)])

        ys = outputs(ForestSum.__call__, xs)
        before = np.broadcast_to(
            outputs(ForestSum.__call__ if is_paired else _mean, others), ys.shape
        )
        starts, ends = link.values(before), link.values(ys)
        index, seed = chosen_outputs(problem.index, ends[-1])
        cuts_after = np.cumsum([forest.size for forest in forests])[:-1]
        weights = np.split(link.multipliers(starts, ends, seed), cuts_after, 1)

        def shares() -> Iterator[tuple[tuple[int, ...], Floats]]:
            parts = zip(forests, xs, others, weights, np.split(self.owners, cuts), strict=True)
            for node, x, other, its_weights, owners in parts:
                given = node.forest.trees, node.forest.values, x, other, its_weights, owners
                found = shapley_values(*given, order=order, is_paired=is_paired)
                for teams, of_rows in found.items():
                    members = [*itertools.product(*(self.teams[team].tolist() for team in teams))]
                    yield from ((tuple(sorted(each)), of_rows / len(members)) for each in members)

        rows = np.arange(len(ys))
        return _Ends(index, ends[-1][rows, index], starts[-1][rows, index]), shares()
