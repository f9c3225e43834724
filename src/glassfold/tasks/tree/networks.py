"""The networks of the tree task, and how they are trained."""

from glassfold.core.term import Architecture
from glassfold.layers.dense import dense, dropout, embedding
from glassfold.layers.recurrent import recursive, tree_lstm
from glassfold.layers.schemes import map_, tree_fold
from glassfold.tasks.architectures import Maker
from glassfold.tasks.recipe import Recipe

UNITS, EMBEDDING = 128, 64
RECIPE = Recipe(
    3e-3, weight_decay=0.01, batch_size=25, epochs=14, fewest_steps=600, patience=3, average=0.998
)


def named_networks() -> dict[str, Maker]:
    words = embedding(EMBEDDING) >> dropout(0.5)

    def maker(leaf: Architecture, node: Architecture) -> Maker:
        states = tree_fold(words >> leaf, node, every_node=True)
        return lambda outputs: states >> map_(dropout(0.3) >> dense(outputs))

    return {"tree-lstm": maker(*tree_lstm(UNITS)), "recursive": maker(*recursive(UNITS))}
