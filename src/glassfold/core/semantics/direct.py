"""Running a network on its flat graph, in NumPy: a table model's always, and any other if
compiling would take longer.

That is the graph that proofs are made on, so what is run is what is proved.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, final

import numpy as np

import glassfold.flat_graph.schedule  # noqa: F401  # now, as a fork must not interrupt an import
from glassfold.core.combinators import Chain, Frozen, Graph, Named, Parallel
from glassfold.core.primitives import affine, routing
from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.nonlinear import Max, Pointwise, Product, Softmax
from glassfold.core.primitives.weighted import Conv, Dense, Embedding, precision_of
from glassfold.core.pytrees import is_traced, leaves_of
from glassfold.core.recursion import cache_per_network, nodes
from glassfold.core.semantics.lowering import lower_fixed_size
from glassfold.core.term import Network
from glassfold.core.types import Array, Token, Type, atoms, map_atoms
from glassfold.core.values import Fixed, Value
from glassfold.flat_graph.graph import FlatGraph

MOST_WORK = 2**32  # multiplications, which take about as long as compiling does
_MOST_NUMBERS = 2**22  # weights, or inner values, since the graph holds a copy or an id of each
_ENTRY_COST = 8  # of one inner value, in multiplications
# Loops would be unrolled, and windows copied, so those are left to the compiler.
KINDS = (
    *(Chain, Parallel, Graph, Named, Frozen, Dense, Conv, Embedding),
    *(Pointwise, Product, Max, Softmax, Forest),
    *(affine.OneHot, affine.Rescale, affine.Add, affine.Sum, affine.Dropout, affine.Zeros),
    *(routing.Take, routing.Reshape, routing.Broadcast, routing.Concat),
)


@cache_per_network
def work_per_row(net: Network) -> float:
    """Estimate the multiplications needed to run one example in NumPy, without compiling.

    The result is infinite if the network cannot be run in that way, or is too large.
    """
    leaves = leaves_of(net, is_leaf=lambda part: isinstance(part, Fixed))
    if is_traced([leaf.array if isinstance(leaf, Fixed) else leaf for leaf in leaves]):
        return np.inf
    inputs, outputs = list(atoms(net.dom)), list(atoms(net.cod))
    is_flat = all(isinstance(atom, Array | Token) for atom in inputs)
    if not (inputs and outputs and is_flat and all(isinstance(atom, Array) for atom in outputs)):
        return np.inf
    if not all(_runs_directly(node) for _, node in nodes(net)):
        return np.inf
    primitives: list[Any] = [node for _, node in nodes(net) if isinstance(node, Primitive)]
    entries = sum(node.cod.size for node in primitives)
    # A row reads few of a forest's leaves, and NumPy finds them about as fast as XLA.
    weights = [node for node in primitives if not isinstance(node, Forest)]
    products = sum(node.weight_count for node in weights if not isinstance(node, Embedding))
    is_large = max(entries, sum(node.weight_count for node in weights)) > _MOST_NUMBERS
    if len(weights) < len(primitives) and not products and not is_large:
        return 0
    return np.inf if is_large else 1 + products + _ENTRY_COST * entries


def _runs_directly(node: Any) -> bool:
    if isinstance(node, Conv):  # only one that is a dense layer for each group of channels
        is_one_place = node.dom.size == node.dom.shape[-1]  # type: ignore[union-attr]
        return is_one_place and set(node.sliding.size) == {1} and not np.any(node.sliding.padding)
    return isinstance(node, KINDS) and (type(node) is not affine.Zeros or type(node.cod) is Array)


@final
@dataclass(frozen=True)
class DirectRunner:
    """Runs a network on batches of any size in NumPy, by its flat graph (a plain list of
    operations). A row gets the same bits in any batch, and on any thread."""

    graph: FlatGraph
    cod: Type

    def __call__(self, xs: Value) -> Value:
        parts = [*atoms(xs)]
        count = len(parts[0])
        rows = [part.reshape(count, math.prod(part.shape[1:])) for part in parts]
        ys = self.graph.predict(np.concatenate(rows, 1, dtype=self.graph.dtype))
        if isinstance(self.cod, Array):
            return ys.reshape(count, *self.cod.shape)
        columns = iter(np.split(ys, self._ends, axis=1))
        return map_atoms(lambda atom: next(columns).reshape(count, *atom.shape), self.cod)

    @functools.cached_property
    def _ends(self) -> list[int]:
        return np.cumsum([atom.size for atom in atoms(self.cod)]).tolist()


@cache_per_network
def direct_runner(net: Network) -> DirectRunner:
    return DirectRunner(lower_fixed_size(net, precision_of(net)), net.cod)
