"""The networks of the translation task, and how long they train."""

import numpy as np

from glassfold.core.composition import identity
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.recursion import nodes
from glassfold.core.term import Architecture, Network
from glassfold.core.wiring import graph
from glassfold.layers.dense import embedding
from glassfold.layers.encoder_decoder import bahdanau, encoder_decoder
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import concat, reduce
from glassfold.tasks.architectures import Maker
from glassfold.tasks.recipe import Recipe
from glassfold.tasks.translation.transformer import translator

UNITS = 128
# The default epochs make about this many products of a weight and a token, whatever the data.
_WORK = 5e12
_MANY_PAIRS = 20_000
LINEAR_RECIPE = Recipe(rate=1e-2, weight_decay=0.0, batch_size=128, epochs=1, fewest_steps=300)


def named_networks(pairs: int) -> dict[str, Maker]:
    """Return the built-in translation networks by name, for training on `pairs` sentence pairs.

    A large set gets few epochs, and so needs no dropout. A small vocabulary, such as an alphabet,
    gets a narrow embedding.
    """

    rate = 0.0 if pairs > _MANY_PAIRS else 0.1

    def maker(kind: str | None) -> Maker:
        return lambda tokens: bahdanau(
            UNITS, embedding=32 if tokens <= 64 else 64, attention=kind, dropout=rate
        )

    recurrent = {"attention": maker("additive"), "dot-attention": maker("dot"), "gru": maker(None)}
    return recurrent | {"transformer": lambda _: translator(UNITS, 4, 2, rate)}


def linear() -> Architecture:
    """Build the linear baseline, from the mean source embedding and the previous output token."""
    shares = map_(embedding(32)) >> reduce("mean")
    encoder = graph(lambda source: ((), shares(source)))
    return encoder_decoder(encoder, embedding(32), graph(lambda s, x: (s, concat(x))), identity())


def recipe_for(net: Network, pairs: int, tokens: int) -> Recipe:
    looked_up = sum(node.weight_count for _, node in nodes(net) if isinstance(node, Embedding))
    epochs = round(_WORK / ((tokens + pairs) * max(1, net.weight_count - looked_up)))
    batch_size, epochs = 128 if pairs > _MANY_PAIRS else 32, int(np.clip(epochs, 1, 15))
    return Recipe(
        rate=4e-3,
        weight_decay=0.05,
        batch_size=batch_size,
        epochs=epochs,
        fewest_steps=600,
        clip=1.0,
        is_flat=True,
    )
