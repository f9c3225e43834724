"""Finds the members of an ensemble in a network: ReLU networks that share only their inputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import ActivationOp, AffineOp, ConstantOp, GatherOp, Operation
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.guarantees.bounds.frontier import Frontier

_MOST_TABULATED = 2**23  # vertices × units of the first layers
_HEADROOM = 1e-6  # the share of the largest float that a value may reach, over the whole domain


class Layer(NamedTuple):
    """One dense layer of every member. Narrower members are padded with zeros."""

    weight: Floats  # members × inputs × outputs
    bias: Floats  # members × 1 × outputs
    native: Floats  # the weights in the network's dtype
    sizes: Floats  # of the weights
    bias_size: Floats
    share: float  # an output's rounding error, relative to the size of its terms

    def error(self, sizes: Floats) -> Floats:
        """Bound the rounding error of each output, for inputs of these sizes."""
        return self.share * (sizes @ self.sizes + self.bias_size)


class Members(NamedTuple):
    """ReLU networks of one depth that read the frontier, and the `tail` that combines them.

    The first layers' outputs are `bias` plus a curve in each variable, to within `error`. `table`
    has those curves at the frontier's vertices. The tail reads the members' outputs, and then the
    forests'.
    """

    table: Floats  # members × vertices × units
    bias: Floats  # members × 1 × units
    error: Floats
    layers: list[Layer]  # the others, each of which follows a ReLU
    tail: FlatGraph


class _Chain(NamedTuple):
    reads: Ints  # entries of the frontier
    layers: list[AffineOp]
    nodes: list[int]


def _is_dense(node: Operation) -> bool:
    return isinstance(node, AffineOp) and node.is_dense


def _chains(body: FlatGraph) -> Iterator[_Chain]:
    """Yield each run of dense layers, with ReLUs between them, whose inner values nothing else
    reads."""
    nodes, counts = body.nodes, Counter(s for node in body.nodes for s in node.sources)
    reader = {s: i for i, node in enumerate(nodes) for s in node.sources if counts[s] == 1}
    copies = {0: np.arange(body.inputs)}
    for i, node in enumerate(nodes):
        if not i or not copies.keys() >= set(node.sources):
            continue
        if isinstance(node, GatherOp):
            copies[i] = node.evaluate([copies[s] for s in node.sources])  # type: ignore[assignment, misc]
        run = [i]
        while _is_dense(node) and reader.get(run[-1]) in reader:
            relu, dense = nodes[at := reader[run[-1]]], reader[at]
            is_relu = isinstance(relu, ActivationOp) and relu.function.name == "relu"
            if not (is_relu and _is_dense(nodes[dense])):
                break
            run += [at, dense]
        if len(run) > 1:
            yield _Chain(copies[node.sources[0]], [cast(AffineOp, nodes[k]) for k in run[::2]], run)


def _stacked(arrays: Sequence[Floats]) -> Floats:
    stack = np.zeros((len(arrays), *np.max([each.shape for each in arrays], axis=0)))
    for padded, each in zip(stack, arrays, strict=True):
        padded[: len(each), : each.shape[1]] = each
    return stack


def _layer(nodes: Sequence[AffineOp], body: FlatGraph) -> Layer:
    weight = _stacked([node.maps.exact.weight.T for node in nodes])
    return Layer(
        weight,
        _stacked([node.bias[None] for node in nodes]),
        weight.astype(body.dtype),
        _stacked([node.maps.absolute.weight.T for node in nodes]),
        _stacked([node.bias_size[None] for node in nodes]),
        body.rounding.share(weight.shape[1] + 8),
    )


def _tail(frontier: Frontier, chains: list[_Chain]) -> FlatGraph | None:
    """Return what follows the members, if it only adds them and the forests, and applies smooth
    functions."""
    body, width = frontier.body, max(chain.layers[-1].size for chain in chains)
    count = len(chains) * width
    builder = GraphBuilder(count + frontier.forests.size, body.dtype)
    ids = {0: np.append(np.full(len(frontier.owners), -1), builder.inputs[count:])}
    ids |= {c.nodes[-1]: k * width + np.arange(c.layers[-1].size) for k, c in enumerate(chains)}
    inner = {i for chain in chains for i in chain.nodes}
    for i, node in enumerate(body.nodes):
        if i and i not in inner:
            operands = [ids[source] for source in node.sources]
            is_smooth = isinstance(node, ActivationOp) and not node.function.kinks
            if not isinstance(node, GatherOp | ConstantOp) and (
                not (is_smooth or isinstance(node, AffineOp)) or np.hstack(operands).min() < 0
            ):
                return None
            ids[i] = builder.copy_node(node, operands)
    outputs = ids[len(body.nodes) - 1]
    return replace(builder.graph(outputs), inputs_are_free=False) if outputs.min() >= 0 else None


def find_members(frontier: Frontier) -> Members | None:
    """Return the frontier's body as an ensemble, or None if it is none, or may overflow."""
    body, rounding = frontier.body, frontier.body.rounding
    chains = [each for each in _chains(body) if each.reads.max() < len(frontier.owners)]
    units = sum(chain.layers[0].size for chain in chains)
    if len({len(chain.layers) for chain in chains}) != 1:
        return None
    if units * len(frontier.coordinates) > _MOST_TABULATED or not (tail := _tail(frontier, chains)):
        return None
    first, *layers = (_layer(each, body) for each in zip(*(c.layers for c in chains), strict=True))
    table = np.zeros((len(chains), len(frontier.coordinates), first.bias.shape[2]))
    for member, weight, (reads, *_) in zip(table, first.weight, chains, strict=True):
        for i, (values, entries) in enumerate(zip(frontier.tables, frontier.entries, strict=True)):
            own = np.flatnonzero(frontier.owners[reads] == i)
            rows = slice(*frontier.firsts[i : i + 2])
            member[rows] = values[:, reads[own] - entries.start] @ weight[own]
    errors, sizes = (
        _stacked([values[None, chain.reads] for chain in chains])
        for values in (frontier.error, rounding.size(frontier.magnitude + frontier.error))
    )
    # This covers the table's own rounding, and its interpolation in the network's dtype.
    slack = rounding.share(24) + 4 * rounding.coefficient_share(body.entries)
    error = first.error(sizes) + errors @ first.sizes
    error += slack * (sizes @ first.sizes + first.bias_size)
    for layer in (first, *layers):
        if not (sizes := sizes @ layer.sizes + layer.bias_size).max() < _HEADROOM * rounding.most:
            return None
    return Members(table, first.bias, error, layers, tail)
