"""Explains a weighted sum of a network's outputs, with other weights for each row.

An entity's tags, an answer's two ends and a similarity are all such sums. The weights are a second
input that belongs to no feature, so every method explains the sum as it would any other output.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from glassfold.core.combinators import Chain, Parallel, chain
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.large import stages
from glassfold.core.term import Network
from glassfold.core.types import Seq
from glassfold.core.values import Value
from glassfold.core.wiring import graph
from glassfold.data.readers.tables import Table
from glassfold.data.schema.word_spans import NO_WORD
from glassfold.drawing.pictures import Picture
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import flatten, reduce, zip_
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.subject import Outputs, Subject

dot = graph(lambda weights, values: flatten()(reduce("sum")(weights * values)))


class Readout(NamedTuple):
    """What is explained of one row."""

    x: Value
    groups: Value  # the word of each entry of `x`
    weights: Floats  # shaped like the network's output
    picture: Picture
    meaning: str


def layers_of(net: Network) -> list[Network]:
    """Split a large network into the stages that are compiled apart. Leave a small one whole."""
    return [stage for _, stage in stages(net)] or [net]


@cache_per_network
def _weighted_sum(net: Network) -> Network:
    """Return the network `(weights, x) ↦ Σ weights · net(x)`, in the same stages as `net`."""
    carried = chain(*(Parallel((Chain((), net.cod), layer)) for layer in layers_of(net)))
    total = zip_ >> map_(dot) >> reduce("sum") if isinstance(net.cod, Seq) else dot
    return (carried >> total).init()


def readout_subject(
    net: Network,
    table: Table,
    readouts: Callable[[Collection[int]], list[Readout]],
    meaning: str,
    baseline: str,
) -> Subject:
    """Prepare to explain each row's readout of `net`. `meaning` names them all, in a ranking."""

    def inputs(rows: Ints) -> tuple[Value, Value]:
        found = readouts(rows)
        groups = [(np.full(each.weights.shape, NO_WORD), each.groups) for each in found]
        return [(each.weights, each.x) for each in found], groups

    return Subject(
        Outputs(_weighted_sum(net), [meaning]),
        table.index.to_numpy(),
        inputs,
        lambda row: readouts([row])[0].picture,
        baseline,
        meaning=lambda row: readouts([row])[0].meaning,
    )


def log_odds_weights(chosen: int, count: int) -> Floats:
    """Return the weights that give one of `count` logits less the mean of the others.

    Adding one number to all the logits changes no prediction, so it must change no score.
    """
    return np.where(np.arange(count) == chosen, 1, -1 / max(1, count - 1))


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:59]}…")
