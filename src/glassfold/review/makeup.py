"""Says what a model is made of: a network, decision trees, or a blend of the two."""

import re

import jax

from glassfold.core.combinators import Frozen
from glassfold.core.primitives.forest import Forest
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.errors import counted
from glassfold.tasks.protocol import Task


def describe_makeup(net: Network) -> str:
    """Return a phrase that says what kind of model this is, and how large."""
    if not (forests := _fitted_forests(net)):
        return (
            f"a neural network: a formula with {counted(net.weight_count, 'weight')}, numbers that "
            "were adjusted until it fitted examples"
        )
    count = sum(len(forest.trees) for forest in forests)
    leaves = sum(forest.trees.leaf_count for forest in forests)
    trees = (
        f"{counted(count, 'decision tree')} with {leaves:,} leaves. Each tree asks questions about "
        "the inputs until it reaches a leaf, and the values of those leaves are added up"
    )
    if (network := _blended_network(net)) is None:
        return f"a forest of {trees}"
    return f"a blend of a neural network with {network.weight_count:,} weights, and of {trees}"


def describe_inputs(task: Task, net: Network) -> list[tuple[str, str]]:
    """Return each input's name and description. Trees never see what fills a blank number."""
    inputs = task.describe_inputs()
    if not _fitted_forests(net) or _blended_network(net) is not None:
        return inputs
    filled = re.compile(r", \S+ and a flag where missing")
    return [(name, filled.sub(", or missing", meaning)) for name, meaning in inputs]


def _fitted_forests(net: Network) -> list[Forest]:
    """Return the forests that are not frozen. A frozen one only prepares the inputs."""
    parts = jax.tree.leaves(net, is_leaf=lambda part: isinstance(part, Forest | Frozen))
    return [part for part in parts if isinstance(part, Forest)]


def _blended_network(net: Network) -> Network | None:
    return next((node for _, node in nodes(net) if node.label == "network"), None)
