"""The edges of a transformer (Elhage et al., 2021), and their names.

The embedding, each head and each MLP layer is a *source*, which adds to the residual stream. Each
query, key, value and MLP layer, and the logits, is an *input*, which reads the sum of the sources
before it. An edge is one term of one such sum. Scores and masks are matrices of sources × inputs.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.places import layer_name
from glassfold.layers.causal_transformer import EMBED, KEY, MLP, QUERY, VALUE
from glassfold.ndarrays import Bools, Ints

PORTS, LOGITS = (QUERY, KEY, VALUE), "logits"


class Node(NamedTuple):
    """A head, an MLP layer, the embedding (in layer −1) or the logits (after the last layer)."""

    name: str
    layer: int
    head: int | None = None


class Edge(NamedTuple):
    source: Node
    target: Node
    port: str | None  # of a head
    score: float

    @property
    def to(self) -> str:
        return self.target.name + (f".{self.port}" if self.port else "")


@final
@dataclass(frozen=True)
class Edges:
    """All the edges of a transformer with so many layers, and so many heads in each."""

    layers: int
    heads: int

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The sources in order, and then the logits."""
        nodes = [Node(EMBED, -1)]
        for layer in range(self.layers):
            nodes += [Node(layer_name(layer, "head", h), layer, h) for h in range(self.heads)]
            nodes.append(Node(layer_name(layer, MLP), layer))
        return [*nodes, Node(LOGITS, self.layers)]

    def sources_in(self, layer: int) -> tuple[slice, slice]:
        """Return where a layer's heads are among the sources, and where its MLP is."""
        return _two_runs(1 + layer * (self.heads + 1), self.heads)

    def inputs_in(self, layer: int) -> tuple[slice, slice]:
        """Return where a layer's queries, keys and values are among the inputs, and its MLP."""
        return _two_runs(layer * (3 * self.heads + 1), 3 * self.heads)

    @functools.cached_property
    def owners(self) -> Ints:
        """The node of each input."""
        layers = np.arange(1, len(self.nodes) - 1).reshape(self.layers, -1)
        return np.append(np.hstack([*[layers[:, :-1]] * 3, layers[:, -1:]]), len(self.nodes) - 1)

    @functools.cached_property
    def exists(self) -> Bools:
        """Whether each source comes before each input."""
        earlier = [node - (self.nodes[node].head or 0) for node in self.owners]
        return np.arange(len(self.nodes) - 1)[:, None] < np.array(earlier)

    def edge(self, source: int, into: int, score: float) -> Edge:
        target = self.nodes[self.owners[into]]
        port = None if target.head is None else PORTS[into % (3 * self.heads + 1) // self.heads]
        return Edge(self.nodes[source], target, port, float(score))


def _two_runs(first: int, count: int) -> tuple[slice, slice]:
    return slice(first, first + count), slice(first + count, first + count + 1)
