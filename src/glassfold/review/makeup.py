"""Says what a model is made of: a network, decision trees, or a blend of the two."""

import re
from collections.abc import Sequence

import jax

from glassfold.core.combinators import Frozen
from glassfold.core.primitives.forest import Forest
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.errors import counted, listed
from glassfold.tasks.protocol import Task
from glassfold.tasks.table.steps import Step, base_of
from glassfold.tasks.table.task import TableTask


def base_and_steps(task: Task, net: Network) -> tuple[Network, tuple[Step, ...]]:
    """Split a network into its base and the steps after it, which keep a model's claims."""
    steps = task.steps if isinstance(task, TableTask) else ()
    return base_of(net, steps), steps


def describe_steps(steps: Sequence[Step]) -> list[list[str]]:
    """Return each step's name, and what it does."""
    limit = "holds the output to a floor or a cap"
    return [
        [step.name, f"changes the effect of {listed(step.columns)}" if step.columns else limit]
        for step in steps
    ]


def describe_makeup(task: Task, net: Network) -> str:
    """Return a phrase that says what kind of model this is, and how large."""
    base, steps = base_and_steps(task, net)
    after = f". Its output then goes through {counted(len(steps), 'step')}, to keep its claims"
    return _describe_base(base) + after * bool(steps)


def _describe_base(net: Network) -> str:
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
    inputs, (net, _) = task.describe_inputs(), base_and_steps(task, net)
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
