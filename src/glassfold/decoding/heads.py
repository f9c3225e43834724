"""A rewrite that runs attention one head at a time, so that its scores stay in the CPU's cache.

It is for attention whose heads lie side by side on an axis. On a long prompt it is over twice as
fast.
"""

from dataclasses import replace
from typing import Any, final

import jax
import jax.numpy as jnp

from glassfold.core.combinators import Graph, chain
from glassfold.core.primitives.affine import Add, Rescale
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.nonlinear import Pointwise, Softmax
from glassfold.core.primitives.routing import Broadcast, Positions, Zip
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.pytrees import static
from glassfold.core.recursion import nodes
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Type, atoms
from glassfold.core.values import Padded, Value, extent

_FEW_PAIRS = 2**12  # of queries and keys: the scores of all the heads then fit at once


@final
class Attention(Primitive):
    """Computes `weigh(Q·Kᵀ)·V`, where `weigh` treats every head alike."""

    kind = "attention"
    scores: MatMul
    weigh: Network
    cod: Type = static()

    def apply(self, x: Value, rows: Rows) -> Value:
        return self.by_head(x, Scope(lambda node, x, scope: node.apply(x, scope.rows), rows))

    def by_head(self, x: tuple[Padded, Padded, Padded], scope: Scope) -> Padded:
        def attend(x: tuple[Padded, ...], scope: Scope) -> Padded:
            weights = walk(self.weigh, self.scores.apply(x[:2], scope.rows), scope)
            # P·V with the heads first, as the cache has them. `MatMul` would transpose all of it.
            p = jnp.moveaxis(weights.values.values, (1, 2), (-2, -1))
            mixed = jnp.matmul(p, jnp.moveaxis(x[2].values, 1, -2), precision="highest")
            return Padded(jnp.moveaxis(mixed, -2, 1), x[0].lengths)

        def for_one_head(node: Primitive, x: Value, inner: Scope) -> Value:
            """Run a primitive of `weigh` on values that lack their one axis."""
            y = x if isinstance(node, Broadcast) else scope.rule(node, x, inner)
            return y[:, 0] if isinstance(node, Embedding) else y

        def head(ones: list[jax.Array]) -> jax.Array:
            given = tuple(Padded(one, each.lengths) for one, each in zip(ones, x, strict=True))
            return attend(given, replace(scope, rule=for_one_head)).values

        if (queries := extent(x[0])[1]) == 1 or queries * extent(x[1])[1] <= _FEW_PAIRS:
            return attend(x, scope)
        mixed = jax.lax.map(head, [jnp.moveaxis(each.values, 2, 0) for each in x])
        return Padded(jnp.moveaxis(mixed, 0, 2), x[0].lengths)


def with_attention_joined(graph: Graph) -> Graph:
    """Replace the steps of a graph that weigh keys and then mix values by one `Attention`."""
    read = [*atoms((graph.result, *(pattern for _, pattern in graph.steps)))]
    wire, patterns = len([*atoms(graph.dom)]), dict[int, Any]()
    boxes: list[Any] = [*graph.boxes]
    steps: list[Any] = [*graph.steps]
    if len({box for box, _ in steps}) < len(steps):
        return graph
    for number, (box, given) in enumerate(steps):
        if _is_pattern(boxes[box]) and read.count(wire) == 1:
            patterns[wire] = box, given
        elif isinstance(boxes[box], MatMul) and given[0] in patterns:
            (weights, values), (earlier, (_, keys)) = given, patterns[given[0]]
            (scores, *weigh), cod = boxes[earlier].layers, boxes[box].cod
            boxes[earlier] = Graph((), (), (), 0, scores.dom, scores.dom[0])  # gives the queries
            boxes[box] = Attention((*scores.dom, cod), scores, chain(*weigh, dom=scores.cod), cod)
            steps[number] = box, (weights, keys, values)
        wire += len([*atoms(graph.boxes[box].cod)])
    return replace(graph, boxes=tuple(boxes), steps=tuple(steps))


def _is_pattern(net: Network) -> bool:
    """Tell whether a network scores queries against keys, and then treats every head alike."""
    match net.layers, net.cod:
        case (MatMul(dom=(Seq(Array((_, _))), _)), *rest), Seq(Seq(Array((_,)))):
            inner = (node for layer in rest for _, node in nodes(layer))
            return all(_treats_heads_alike(node) for node in inner if isinstance(node, Primitive))
    return False


def _treats_heads_alike(node: Primitive) -> bool:
    match node:
        case Rescale():
            return node.scale.array.ndim == node.shift.array.ndim == 0
        case Embedding():
            return node.units == 1
        case Softmax():
            return node.axis is None
        case Broadcast():
            return node.dom == Array(1) and len(node.shape) == 1
    return isinstance(node, Add | Pointwise | Positions | Zip)
