"""A plain multilayer perceptron on standardised numbers and one-hot categories."""

from glassfold.core.term import Architecture
from glassfold.layers.dense import dense, dropout
from glassfold.tasks.recipe import Recipe


def mlp(outputs: int) -> Architecture:
    hidden = dense(128, "silu") >> dropout(0.3)
    return hidden >> hidden >> dense(outputs)


RECIPE = Recipe(
    rate=1e-3, weight_decay=0.1, batch_size=128, epochs=100, fewest_steps=3000, patience=10
)
