"""The networks of the text task, and how they are trained."""

from glassfold.core.term import Architecture
from glassfold.core.wiring import graph
from glassfold.layers.convolution import conv
from glassfold.layers.dense import dense, dropout, embedding
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import reduce
from glassfold.layers.transformer import transformer
from glassfold.tasks.architectures import Maker, sequence_readers
from glassfold.tasks.recipe import Recipe

UNITS, MOST_ATTENDED = 32, 256
RECIPE = Recipe(
    rate=2e-3, weight_decay=0.01, batch_size=64, epochs=40, fewest_steps=2000, patience=4
)


def named_networks() -> dict[str, Maker]:
    words = map_(embedding(UNITS, scale=0.01) >> dropout(0.5, whole=True))
    loud = map_(graph(lambda word: 10 * word))  # or the positions would drown the words
    readers = {
        "bag": reduce("mean"),
        "cnn": conv(2 * UNITS, 3, "relu", padding="same") >> reduce("max"),
        **sequence_readers(UNITS),
        "transformer": loud >> transformer(1, heads=2, dropout=0.1) >> reduce("mean"),
    }

    def maker(reader: Architecture) -> Maker:
        return lambda outputs: words >> reader >> dropout(0.3) >> dense(outputs)

    return {name: maker(reader) for name, reader in readers.items()}
