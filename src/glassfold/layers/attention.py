"""Attention: a softmax over time, and the sum of the values that it weighs."""

import math
from collections.abc import Callable
from typing import Any

from glassfold.core.combinators import Named
from glassfold.core.composition import named
from glassfold.core.term import Architecture, Network, Site
from glassfold.core.types import Array, Mismatch, Seq, Type, atoms
from glassfold.core.wiring import graph, trace
from glassfold.errors import whole_number
from glassfold.layers.activations import softmax, tanh
from glassfold.layers.dense import dense
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import flatten, reduce, reshape, zip_


def attention(units: int, *, weights: bool = False) -> Architecture:
    """Bahdanau's additive attention: `(query, memory) → Σ αⱼ hⱼ`, `α = softmax(vᵀ tanh(Ws + Uhⱼ))`.

    The memory is a sequence of vectors. It may be a sequence of pairs `(Uhⱼ, hⱼ)` instead, to
    work out the keys once for many queries. With `weights`, the result is `(context, α)`.
    An empty memory gives zeros.
    """
    ask, energy = dense(whole_number("units", units)), dense(1, bias=False)
    keys = map_(dense(units, bias=False))
    compare = map_(graph(lambda key, query: energy(tanh(key + query))))

    def scores(query: Any, given: Any, has_keys: bool) -> Any:
        return compare(given if has_keys else keys(given), ask(query))

    return _attending("attention", scores, weights)


def dot_attention(*, weights: bool = False) -> Architecture:
    """Scaled dot-product attention, `α = softmax(q · kⱼ / √n)`, with no weights of its own.

    The memory is a sequence of vectors, or of pairs `(key, value)`.
    """

    def similarity(key: Any, query: Any) -> Any:
        if key.type != query.type:
            raise Mismatch("a key and a query of one size", "Put a dense layer before one of them.")
        return flatten()(reduce("sum")(query * key)) / math.sqrt(key.type.size)

    compare = map_(graph(similarity))
    return _attending("dot_attention", lambda query, keys, _: compare(keys, query), weights)


def _attending(name: str, scores: Callable[[Any, Any, bool], Any], weights: bool) -> Architecture:
    keys_of, values_of = (map_(graph(lambda pair, i=i: pair[i])) for i in (0, 1))
    weigh = map_(graph(lambda weight, value: weight * value)) >> reduce("sum")

    def attend(query: Any, memory: Any) -> Any:
        has_keys = isinstance(memory.type.item, tuple)
        keys, values = (keys_of(memory), values_of(memory)) if has_keys else (memory, memory)
        alpha = softmax()(scores(query, keys, has_keys))
        context = weigh(zip_(alpha, values))
        return (context, alpha) if weights else context

    def build(dom: Type, site: Site) -> Network:
        match dom:
            case (Array(), Seq(Array() | (Array(), Array()) as item)) if all(
                len(part.shape) == 1 for part in atoms((dom[0], item))
            ):
                return Named(name, trace(attend, dom, site.at(name)))
        raise Mismatch("(query, Seq(value)) or (query, Seq((key, value))), all vectors")

    return Architecture(name, build)


def maxout(units: int, *, pieces: int = 2) -> Architecture:
    """A dense layer with `pieces` outputs for each unit, of which the unit takes the largest."""
    width = whole_number("units", units) * whole_number("pieces", pieces)
    return named("maxout", dense(width) >> reshape(units, pieces) >> reduce("max"))
