"""The transformer of a language model, in which each position reads only those up to itself.

GPT-2 (Radford et al., 2019) and Llama (Touvron et al., 2023) are both this chain, from a sequence
of tokens to the logits of the token after each:

    embed >> layer_0 >> layer_1 >> … >> final_norm >> unembed

A layer adds its `attention`, and then its `mlp`, to the residual stream. Those are
`norm >> heads >> output` and `norm >> neurons >> output`. Every named value is a sequence.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glassfold.core.combinators import Frozen, Graph, Named
from glassfold.core.composition import in_series, named
from glassfold.core.precision import SINGLE, as_weights
from glassfold.core.primitives.affine import Add, Tokens
from glassfold.core.primitives.routing import Broadcast, Positions
from glassfold.core.primitives.weighted import Embedding, token_count
from glassfold.core.recursion import nodes
from glassfold.core.term import Architecture, Network, Term
from glassfold.core.types import Array, Seq, Token
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, graph
from glassfold.layers.activations import activation, relu, softmax
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import concat, flatten, reduce, reshape, zip_
from glassfold.layers.transformer import MASKED_SCORE, matmul
from glassfold.ndarrays import Floats

EMBED, LAYER, FINAL_NORM, UNEMBED = "embed", "layer_", "final_norm", "unembed"
ATTENTION, MLP, NORM, OUTPUT = "attention", "mlp", "norm", "output"
HEADS, NEURONS = "heads", "neurons"
QUERY, KEY, VALUE, PATTERN, CAUSAL_MASK = "query", "key", "value", "pattern", "causal_mask"
END_TOKENS = "end_tokens"

_add = map_(Architecture("add", lambda dom, _: Add(dom)))


class Attention(NamedTuple):
    """The settings of one layer's attention."""

    heads: int
    groups: int  # of heads that share their keys and values (Ainslie et al., 2023)
    scale: float  # of the queries
    window: int | None = None  # how many positions a query sees, counting its own
    frequencies: Floats | None = None  # of rotary positions, one for each pair of a head's numbers


def positions(count: int) -> Architecture:
    """Give each step of a sequence its position, as a `Token(count)`."""
    return Architecture("positions", lambda dom, _: Positions(dom, count))


def position_numbers(count: int) -> Architecture:
    """Give each of up to `count` steps its position as a number, in an `Array(1)`."""
    table = as_weights(np.arange(count)[:, None], SINGLE)
    return named(
        "positions", positions(count) >> map_(Frozen.of(Embedding(Token(count), False, 1, table)))
    )


def rms_norm(epsilon: float, learnt: Term) -> Architecture:
    """Divide a vector by its root mean square, and apply `learnt` (Zhang and Sennrich, 2019)."""

    def normalise(x: Wire) -> Wire:
        return x / activation("sqrt")(reshape(1)(reduce("mean")(x**2)) + epsilon)

    return named("rms_norm", graph(normalise) >> learnt)


def gated(gate: Term, signal: Term) -> Architecture:
    """Multiply two functions of one vector, as in a gated linear unit (Shazeer, 2020)."""
    return graph(lambda x: gate(x) * signal(x))


def _rotary(frequencies: Floats, times: Architecture) -> Architecture:
    """Turn each pair of a head's numbers by an angle that grows with position (Su et al., 2021).

    A number of the first half is paired with the one at the same place in the second half.
    """
    cos, sin = activation("cos"), activation("sin")

    def rotate(x: Wire, time: Wire) -> Wire:
        angles, (a, b) = time * frequencies, x.split(2)
        c, s = cos(angles), sin(angles)
        return concat(c * a - s * b, c * b + s * a)

    turn = map_(graph(rotate))
    return named("rotary", graph(lambda xs: turn(zip_(xs, times(xs)))))


def _causal_mask(window: int | None, times: Architecture) -> Architecture:
    """Hide from each query the scores of later keys, and of keys before its window."""

    def hide(key: tuple[Wire, Wire], now: Wire) -> Wire:
        score, then = key
        ahead = then - now
        outside = relu(ahead - 0.5)
        if window is not None:
            outside += relu(0.5 - window - ahead)
        return score + MASKED_SCORE * outside

    keys = map_(graph(hide))
    queries = map_(graph(lambda scores, now: keys(zip_(scores, times(scores)), now)))
    return named(CAUSAL_MASK, graph(lambda scores: queries(zip_(scores, times(scores)))))


def _repeat_rows(times: int) -> Architecture:
    def repeat(x: Wire) -> Wire:
        rows, width = x.shape
        apart = reshape(rows, 1, width)(x)
        return reshape(-1, width)(Broadcast(apart.type, (rows, times, width))(apart))

    return graph(repeat)


def attention_heads(
    projections: Sequence[Term], settings: Attention, times: Architecture
) -> Architecture:
    """Return causal self-attention up to its output layer: `Seq(Array(d)) → Seq(Array(heads, n))`.

    `projections` give the queries, keys and values, and `times` numbers the positions.
    """
    heads, groups, scale, window, frequencies = settings
    turn = [] if frequencies is None else [_rotary(frequencies, times)]
    share = [map_(_repeat_rows(heads // groups))] * (groups < heads)
    q, k, v = (
        map_(in_series(projection, reshape(count, -1)))
        for projection, count in zip(projections, (heads, groups, groups), strict=True)
    )
    query = in_series(q, *turn, map_(graph(lambda x: x * scale)))
    key, value = in_series(k, *turn, *share), in_series(v, *share)
    pattern = matmul >> _causal_mask(window, times) >> map_(softmax())
    # A graph names its parts after their variables.
    return named(HEADS, graph(lambda xs: matmul(pattern(query(xs), key(xs)), value(xs))))


def block(
    norms: Sequence[Term], heads: Architecture, neurons: Term, outputs: Sequence[Term]
) -> Architecture:
    """Return one layer. The first norm and output are attention's, and the second the MLP's."""
    first, second = (named(NORM, map_(norm)) for norm in norms)
    attention = first >> heads >> named(OUTPUT, map_(flatten() >> outputs[0]))
    mlp = second >> named(NEURONS, map_(neurons)) >> named(OUTPUT, map_(outputs[1]))

    def layer(xs: Wire) -> Wire:
        xs = _add(zip_(xs, attention(xs)))
        return _add(zip_(xs, mlp(xs)))

    return graph(lambda xs: layer(xs))


def embedding(words: Network, places: Network | None, ends: Sequence[int]) -> Network:
    """Return the layer that looks up each token's vector, and adds its position's if there are any.

    It also holds the tokens that end a text, which no step reads, for `gf.decode` to stop at.
    """
    tokens, token = map_(words), words.dom
    assert isinstance(token, Token)
    if places is None:
        embed = graph(lambda xs: tokens(xs))
    else:
        position = positions(token_count(places.dom)) >> map_(places)
        embed = graph(lambda xs: _add(zip_(tokens(xs), position(xs))))
    body = embed.init(Seq(token))
    assert isinstance(body, Graph)
    if not ends:
        return body
    held = Tokens((), token, Fixed(np.array(ends, np.int32)))
    return replace(body, boxes=(*body.boxes, held), names=(*body.names, END_TOKENS))


def causal_transformer(
    embed: Network, blocks: Sequence[Architecture], norm: Term, unembed: Term
) -> Network:
    """Join the parts of a language model, and name them."""
    layers = (named(f"{LAYER}{number}", each) for number, each in enumerate(blocks))
    last = named(FINAL_NORM, map_(norm)), named(UNEMBED, map_(unembed))
    return in_series(named(EMBED, embed), *layers, *last).init()


def is_language_model(net: Network) -> bool:
    """Tell whether a network gives, at each token of a sequence, a logit for each kind of token."""
    match net.dom, net.cod:
        case Seq(Token(count)), Seq(Array(shape)):
            return shape == (count,)
    return False


def blocks_of(net: Network) -> list[Named]:
    """Return the layers `layer_0`, `layer_1` and so on."""
    layers = (layer for layer in net.layers if isinstance(layer, Named))
    return [layer for layer in layers if layer.name.removeprefix(LAYER).isdigit()]


def end_tokens(net: Network) -> tuple[int, ...]:
    """Return the tokens that end a language model's text. There may be none."""
    held = (n for path, n in nodes(net) if path[-1:] == (END_TOKENS,) and isinstance(n, Tokens))
    return next((tuple(node.sentence.array.tolist()) for node in held), ())


def context_length(net: Network) -> int | None:
    """Return the most tokens that a network has positions for, or None if it has no limit."""
    return min((node.count for _, node in nodes(net) if isinstance(node, Positions)), default=None)
