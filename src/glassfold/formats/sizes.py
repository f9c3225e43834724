"""The limits on the size of a network that is written to a file or read from one."""

import math
from typing import Any

import numpy as np

import glassfold.limits as limits
from glassfold.core.combinators import Graph, Unfold
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.weighted import Conv
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Tree, Type, atoms
from glassfold.flat_graph.forests.trees import Trees


def check_size(net: Network, what: str) -> None:
    """Refuse a network that is too large or too deeply nested. `what` names it in the message.

    A few bytes of a file can describe a network that no machine could run.
    """

    def count_nodes(node: Network, depth: int) -> int:
        limits.check_limit(what, depth, limits.TERM_DEPTH, "levels of parts within parts")
        inner = [count_nodes(part, depth + 1) for part in node.parts.values()]
        inner = [inner[box] for box, _ in node.steps] if isinstance(node, Graph) else inner
        entries = max(_entries(node.dom), _entries(node.cod))
        if isinstance(node, Conv):  # its windows are laid side by side
            entries = max(entries, entries // node.channels * node.kernel.size // node.channels)
        if isinstance(node, Forest):  # a row holds a leaf of each tree
            entries = max(entries, len(node.trees) * node.values.shape[1])
            levels = _deepest(node.trees)
            limits.check_limit(what, levels, limits.SPLIT_LEVELS, "levels of splits in one tree")
        if isinstance(node, Unfold):
            limits.check_limit(what, node.length, limits.STEPS, "steps in one unfold")
        limits.check_limit(what, entries, limits.ARRAY_ENTRIES, "numbers in one value")
        limits.check_limit(what, 1 + sum(inner), limits.TERM_NODES, "parts")
        return 1 + sum(inner)

    count_nodes(net, 0)


def _deepest(trees: Trees) -> int:
    """Return the most splits above any leaf, by pointer doubling, which is quick at any depth."""
    above, depths = np.arange(len(trees.features)), np.ones(len(trees.features), int)
    depths[trees.roots] = 0
    above[depths > 0] = np.repeat(np.flatnonzero(~trees.is_leaf), 2)
    while (further := depths[above]).any():
        above, depths = above[above], depths + further
    return int(depths.max())


def _entries(type_: Type) -> int:
    """Return the size of the largest array in this type. A token counts as its one-hot vector."""

    def of(atom: Any) -> int:
        if isinstance(atom, Seq | Tree):
            return _entries(atom.item)
        return atom.count if isinstance(atom, Token) else math.prod(Array(*atom.shape).shape)

    return max(map(of, atoms(type_)), default=0)
