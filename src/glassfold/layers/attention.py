"""Attention: a softmax over time, and the sum of the values that it weighs.

The scores are additive (Bahdanau, Cho and Bengio, 2015) or dot products (Vaswani et al., 2017).
"""

import math
from collections.abc import Callable
from typing import Any

from glassfold.core.combinators import Named
from glassfold.core.composition import named
from glassfold.core.term import Architecture, BuildSite, Network
from glassfold.core.types import Array, Mismatch, Seq, Type, atoms
from glassfold.core.wiring import Wire, Wires, graph, trace
from glassfold.errors import whole_number
from glassfold.layers.activations import softmax, tanh
from glassfold.layers.dense import dense
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import flatten, reduce, reshape, zip_


def attention(units: int, *, weights: bool = False) -> Architecture:
    """Additive attention computes `Σ αⱼ hⱼ` over a memory, with `α = softmax(vᵀ tanh(Ws + Uhⱼ))`.

    It follows Bahdanau, Cho and Bengio, 2015. The query `s` is a vector, and the memory is a
    sequence of vectors `hⱼ`. It may be a sequence of pairs `(Uhⱼ, hⱼ)` instead, to work out the
    keys once for many queries. An empty memory gives zeros.

    Args:
        units: The size of `Ws` and of `Uhⱼ`, in which the query and the keys are compared.
        weights: Whether the result is `(context, α)`, with a weight for each step of the memory.

    Returns:
        An architecture from `(query, memory)` to the context, a vector of the size of `hⱼ`.

    Example:
        >>> query, memory = gf.Array(4), gf.Seq(gf.Array(6))
        >>> gf.attention(8, weights=True).init((query, memory)).cod
        (Array(6), Seq(Array(1)))
    """
    ask, energy = dense(whole_number("units", units)), dense(1, bias=False)
    keys = map_(dense(units, bias=False))
    compare = map_(graph(lambda key, query: energy(tanh(key + query))))

    def scores(query: Wire, given: Wire, has_keys: bool) -> Wire:
        return compare(given if has_keys else keys(given), ask(query))

    return _attention_layer("attention", scores, weights)


def dot_attention(*, weights: bool = False) -> Architecture:
    """Scaled dot-product attention, `α = softmax(q · kⱼ / √n)`, with no weights of its own.

    It follows Vaswani et al., 2017. The memory is a sequence of vectors, or of pairs
    `(key, value)`. The query and each key are vectors of the same size, n.

    Args:
        weights: Whether the result is `(context, α)`, with a weight for each step of the memory.

    Returns:
        An architecture from `(query, memory)` to the context: the sum of the values, weighed by α.

    Example:
        >>> net = gf.dot_attention().init((gf.Array(2), gf.Seq(gf.Array(2))))
        >>> context = net([9.0, 0.0], [[1.0, 5.0], [-1.0, 7.0]])  # the query matches the first
        >>> [round(number, 2) for number in context.tolist()]
        [1.0, 5.0]
    """

    def similarity(key: Any, query: Wire) -> Wire:
        if key.type != query.type:
            raise Mismatch("a key and a query of one size", "Put a dense layer before one of them.")
        return flatten()(reduce("sum")(query * key)) / math.sqrt(key.type.size)

    compare = map_(graph(similarity))
    return _attention_layer("dot_attention", lambda query, keys, _: compare(keys, query), weights)


def _attention_layer(
    name: str, scores: Callable[[Wire, Wire, bool], Wire], weights: bool
) -> Architecture:
    """Build an attention layer from the function that scores each key against the query."""
    keys_of, values_of = (map_(graph(lambda pair, i=i: pair[i])) for i in (0, 1))
    weigh = map_(graph(lambda weight, value: weight * value)) >> reduce("sum")

    def attend(query: Wire, memory: Any) -> Wires:
        has_keys = isinstance(memory.type.item, tuple)
        keys, values = (keys_of(memory), values_of(memory)) if has_keys else (memory, memory)
        alpha = softmax()(scores(query, keys, has_keys))
        context = weigh(zip_(alpha, values))
        return (context, alpha) if weights else context

    def build(dom: Type, site: BuildSite) -> Network:
        match dom:
            case (Array(), Seq(Array() | (Array(), Array()) as item)) if all(
                len(part.shape) == 1 for part in atoms((dom[0], item))
            ):
                return Named(name, trace(attend, dom, site.at(name)))
        raise Mismatch("(query, Seq(value)) or (query, Seq((key, value))), all vectors")

    return Architecture(name, build)


def maxout(units: int, *, pieces: int = 2) -> Architecture:
    """A dense layer with `pieces` outputs for each unit, of which the unit takes the largest.

    It follows Goodfellow et al., 2013.

    Args:
        units: The number of outputs.
        pieces: The number of linear functions that each output is the largest of.

    Returns:
        An architecture from a vector, or a tuple of vectors, to `Array(units)`.

    Example:
        >>> net = gf.maxout(4, pieces=3).init(gf.Array(5))
        >>> net.cod, net.weight_count  # 4 × 3 × (5 + 1)
        (Array(4), 72)
    """
    width = whole_number("units", units) * whole_number("pieces", pieces)
    return named("maxout", dense(width) >> reshape(units, pieces) >> reduce("max"))
