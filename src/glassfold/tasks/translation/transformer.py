"""The transformer as an encoder–decoder (Vaswani et al., 2017).

The decoder's state has a fixed size, so its self-attention covers only the last `WINDOW` steps,
whose keys and values the state caches. Its cross-attention covers the whole source.
"""

import math

from glassfold.core.composition import identity
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.routing import Concat
from glassfold.core.term import Architecture
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, Wires, graph, record
from glassfold.layers.activations import relu, softmax
from glassfold.layers.dense import dense, dropout, embedding
from glassfold.layers.encoder_decoder import encoder_decoder
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import concat, flatten, reduce, reshape, zip_
from glassfold.layers.transformer import MASKED_SCORE, layer_norm, sinusoids, transformer

WINDOW = 8


def translator(width: int, heads: int, layers: int, rate: float) -> Architecture:
    """Build a transformer with `layers` encoder layers and one decoder layer.

    The shallow decoder follows Kasai et al. (2021). `rate` is the dropout rate.
    """
    noise = dropout(rate) if rate else identity()
    embed, in_heads = embedding(width, scale=0.7) >> noise, reshape(heads, -1)
    read = map_(embed) >> transformer(layers, heads=heads, hidden=2 * width, dropout=rate)
    keys, values = (map_(dense(width) >> in_heads) for _ in range(2))
    # Each step's key and value, and a 1 that tells it from a place that is still empty.
    state = Array(), Array(WINDOW, heads, 2 * width // heads + 1)

    def encoder(source: Wire) -> Wires:
        states = read(source)
        return record(Zeros((), state), ((),)), (keys(states), values(states))

    scale = 1 / math.sqrt(width // heads)
    to_qkv = layer_norm() >> dense(3 * width) >> in_heads
    ask = layer_norm() >> dense(width) >> in_heads
    from_earlier, from_source = (flatten() >> dense(width) >> noise for _ in range(2))
    feed_forward = layer_norm() >> dense(2 * width, "gelu") >> dense(width) >> noise
    compare = map_(graph(lambda key, query: reduce("sum")(key * query)))
    weigh = map_(graph(lambda weight, value: reshape(heads, 1)(weight) * value)) >> reduce("sum")
    overall = map_(reduce("mean") >> flatten())

    def recalled(query: Wire, cache: Wire) -> Wire:
        size = width // heads
        scores = reduce("sum")(cache[..., :size] * query) * scale + MASKED_SCORE * relu(
            0.5 - cache[..., -1]
        )
        weights = reshape(WINDOW, heads, 1)(softmax(axis=0)(scores))
        return reduce("sum", axis=0)(weights * cache[..., size:-1])

    def decoder(before: tuple[Wire, Wire], given: tuple[Wire, tuple[Wire, Wire]]) -> Wires:
        (time, cache), (word, (keys, values)) = before, given
        x = word + sinusoids(time, width)
        query, key, value = to_qkv(x).split(3)
        newest = reshape(1, heads, -1)(
            concat(key, value, record(Zeros((), Array(heads, 1)), ((),)) + 1)
        )
        cache = Concat((newest.type, (older := cache[:-1]).type), 0)(newest, older)
        x = x + from_earlier(recalled(query, cache))
        alpha = softmax()(compare(keys, ask(x) * scale))
        x = x + from_source(weigh(zip_(alpha, values)))
        return (time + 1, cache), (x + feed_forward(x), overall(alpha))

    return encoder_decoder(graph(encoder), embed, graph(decoder), layer_norm())
