"""The networks of the image task, and how they are trained."""

from dataclasses import replace

from glassfold.core.composition import identity
from glassfold.core.term import Architecture
from glassfold.layers.activations import relu
from glassfold.layers.convolution import conv, max_pool
from glassfold.layers.dense import dense, dropout
from glassfold.layers.shapes import flatten
from glassfold.tasks.recipe import Recipe

RECIPE = Recipe(rate=2e-3, weight_decay=0.05, batch_size=128, epochs=12, fewest_steps=400)
PROOF_RECIPE = replace(
    RECIPE, weight_decay=0.0, rate=3e-3, epochs=14, fewest_steps=2000, clip=10.0, proof_weight=1.0
)


def mlp(outputs: int) -> Architecture:
    return flatten() >> dense(384, "relu") >> dropout(0.2) >> dense(128, "relu") >> dense(outputs)


def cnn(outputs: int, side: int) -> Architecture:
    """Build a CNN that convolves and pools until the picture is under 8 pixels a side.

    Pooling before the ReLU halves its work.
    """
    blocks, channels = identity(), 16
    while side >= 8:
        size, padding = (5, "valid") if side >= 12 else (3, "same")
        blocks >>= conv(channels, size, padding=padding) >> max_pool(2) >> relu
        side, channels = (side - 4 * (size == 5)) // 2, min(2 * channels, 64)
    return (
        blocks >> flatten() >> dropout(0.2) >> dense(256, "relu") >> dropout(0.3) >> dense(outputs)
    )


def strided(outputs: int, side: int) -> Architecture:
    """Build a CNN that is easy to verify: no pooling, and few layers, since each loosens bounds."""
    blocks, channels = identity(), 16
    while side >= 8:
        blocks >>= conv(channels, 4, "relu", stride=2, padding=1)
        side, channels = side // 2, min(2 * channels, 64)
    return blocks >> flatten() >> dense(128, "relu") >> dense(outputs)
