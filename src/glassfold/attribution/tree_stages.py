"""Cuts a network whose output comes from forests into three stages, to find its Shapley values.

They are the layers that make features, the forests, and a link to the output. The values are exact
if each feature is made from one player and the link is affine. Otherwise they still add up. A
feature that an earlier forest makes from several players is a player itself, whose value they share
equally. A link that bends scales the values by DeepLIFT's rules, from the forests' mean output over
the background.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import final

import numpy as np

from glassfold.core.primitives.forest import forests_in
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.direct import work_per_row
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.term import Network
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.operation import ForestOp
from glassfold.flat_graph.forests.paths import Paths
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


@final
@dataclass(frozen=True)
class TreeStages:
    features: FlatGraph  # from the input to those of all the forests, end to end
    forests: list[ForestOp]
    link: FlatGraph  # from their outputs, end to end
    teams: list[Ints]  # the distinct sets of players that the forests' features are made from
    owners: Ints  # for each of those features, its team

    @staticmethod
    def of(net: Network, groups: Ints) -> "TreeStages | None":
        """`groups` has the player of each input entry. Return None if there are no such stages."""
        if (stages := _cut(net)) is None:
            return None
        players, reads, graph = np.unique(groups), list[Bools](), stages[0]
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
        return TreeStages(*stages, teams, owners)

    @property
    def is_rescaled(self) -> bool:
        return any(isinstance(node, NonlinearOp) for node in self.link.nodes)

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

    @cached_property
    def paths(self) -> list[Paths]:
        """The paths of each forest, whose players are the teams."""
        owners = (self.owners[at] for at in self._inputs)
        return [Paths(node.forest.trees, o) for node, o in zip(self.forests, owners, strict=True)]

    def features_of(self, points: Floats) -> list[Floats]:
        """Return what each forest reads, given the network's flattened inputs."""
        features = self.features.predict(points.astype(self.features.dtype, copy=False))
        return [features[:, at] for at in self._inputs]

    def outputs(self, features: list[Floats]) -> Floats:
        return np.hstack([node.forest(x) for node, x in zip(self.forests, features, strict=True)])

    def mean_output(self, features: list[Floats]) -> Floats:
        """Return the mean of `outputs`, which is much quicker to find than that of each row."""
        means = []
        for node, paths, xs in zip(self.forests, self.paths, features, strict=True):
            terms, firsts = paths.frequencies(xs)[:, None], paths.trees.first_leaves
            means.append(
                node.forest.total(np.add.reduceat(node.forest.values * terms, firsts)[None])
            )
        return np.hstack(means) + np.hstack([node.forest.bias for node in self.forests])

    def weights(self, starts: list[Floats], ends: list[Floats], seeds: Floats) -> list[Floats]:
        """Return each forest's multipliers of `seeds · output`, given the link's values."""
        weights = self.link.multipliers(starts, ends, seeds)
        return [weights[:, at] for at in _end_to_end([node.size for node in self.forests])]

    @cached_property
    def _inputs(self) -> list[slice]:
        return _end_to_end([node.inputs for node in self.forests])


def _end_to_end(sizes: list[int]) -> list[slice]:
    return [slice(end - n, end) for n, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


@cache_per_network
def _cut(net: Network) -> tuple[FlatGraph, list[ForestOp], FlatGraph] | None:
    """Cut a network at its last forests, or return None if its output depends on anything else."""
    if not forests_in(net) or work_per_row(net) == np.inf:
        return None
    graph = lower_fixed_size(net, precision_of(net))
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
    return features, [*forests.values()], last.graph(after[max(later)])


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
