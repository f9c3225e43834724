"""β-CROWN's bound on many subproblems that share one box's intermediate bounds, and differ only in
which unstable ReLUs were split at 0."""

from dataclasses import replace
from typing import NamedTuple, cast, final

import numpy as np

from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    GatherOp,
    NonlinearOp,
    is_relu,
)
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.crown import Query, RelaxedGraph
from glassfold.verification.bounding.envelopes import Envelope


class Layer(NamedTuple):
    """The unstable units of one ReLU node."""

    relu: int
    site: int  # the node that it reads
    entries: Ints
    units: slice  # among those of all the layers


def has_only_relus(graph: FlatGraph) -> bool:
    """Tell whether the graph is affine but for ReLUs, each on a pre-activation of its own."""
    others = [n for n in graph.nodes[1:] if not isinstance(n, AffineOp | GatherOp | ConstantOp)]
    if not all(isinstance(node, ActivationOp) and is_relu(node) for node in others):
        return False
    read = sorted(node.sources[0] for node in others)
    return bool(read) and [0, *read] == list(graph.sites)


def left_slope(graph: FlatGraph, layer: Layer) -> float:
    return cast(ActivationOp, graph.nodes[layer.relu]).function.left_slope or 0.0


def unstable_layers(relaxed: RelaxedGraph, unread: dict[int, Bools]) -> list[Layer]:
    """List the unstable units over one box of inputs, but for those that are marked as unread."""
    layers, count = [], 0
    for i, node in enumerate(relaxed.graph.nodes):
        if isinstance(node, NonlinearOp):
            box = relaxed.boxes[site := node.sources[0]][0]
            is_unstable = (box.lower < 0) & (box.upper > 0) & ~unread.get(site, np.False_)
            entries = np.flatnonzero(is_unstable)
            layers.append(Layer(i, site, entries, slice(count, count := count + len(entries))))
    return layers


def bound_splits(
    relaxed: RelaxedGraph, layers: list[Layer], query: Query, phases: Floats, parameters: Floats
) -> Floats:
    """Bound each query from below on its own subproblem of one box of inputs.

    `phases` is queries × units: 1 where a unit's pre-activation is at least 0, −1 where it is at
    most 0, and otherwise 0. A split unit's parameter is its multiplier, and another's its slope α.
    """
    envelopes: dict[int, object] = {layer.relu: relaxed.envelope(layer.relu) for layer in layers}
    others, constant = [], query.constant
    for layer in layers:
        if not len(layer.entries):
            continue
        signs, own = phases[:, layer.units], parameters[:, layer.units].astype(float)
        box = relaxed.boxes[layer.site][:, layer.entries]
        halves = box.cut(Box(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)))
        envelopes[layer.relu] = _SplitEnvelope(relaxed, layer, halves, np.clip(own, 0, 1))
        if signs.any():
            betas = -signs * np.maximum(own, 0)  # so each term is at most 0 on its subproblem
            others.append((layer.site, layer.entries, betas[:, None]))
            constant = constant - relaxed.slack * abs(betas) @ box.magnitude.T
    split = relaxed.with_envelopes(envelopes)
    return split.crown(query._replace(constant=constant, others=others)).least[:, 0]


@final
class _SplitEnvelope:
    """A ReLU's lines, where each query has its own box and lower slope for the unstable units."""

    def __init__(self, relaxed: RelaxedGraph, layer: Layer, box: Box, alphas: Floats) -> None:
        self.whole, self.entries = cast(Envelope, relaxed.envelope(layer.relu)), layer.entries
        node = replace(self.whole.node, size=len(self.entries))
        relaxation = replace(node.relaxation([box], relaxed.graph.rounding), start=(alphas,))
        self.own = Envelope(node, relaxation, relaxed.slack)

    def pull(self, a: Floats, _: None) -> tuple[Floats, Floats]:
        on_units, on_rest = a[..., self.entries], a.copy()
        on_rest[..., self.entries] = 0
        constant, pulled = self.whole.pull(on_rest, None)
        own_constant, own_pulled = self.own.pull(on_units.swapaxes(0, 1), None)
        pulled[..., self.entries] = own_pulled.swapaxes(1, 2)
        return constant + own_constant.T, pulled
