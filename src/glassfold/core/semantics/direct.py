"""A point goes forward in NumPy, where that is quicker than compiling would be.

A network without loops is a straight line of steps. As in the compiled run, each primitive rounds
on its own, so the same bounds hold. A product of matrices is rounded from float64: in float32, BLAS
rounds a row differently by its place in the batch, and then equal rows get unequal answers.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, final

import jax
import numpy as np

from glassfold.core.combinators import Chain, Frozen, Graph, Named, Parallel
from glassfold.core.precision import SINGLE
from glassfold.core.primitives import affine, routing
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.nonlinear import Pointwise, Product
from glassfold.core.primitives.weighted import Conv, Dense, Embedding
from glassfold.core.recursion import nodes, once_for_each_network
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Array, Token, atoms, map_atoms
from glassfold.core.values import Fixed, Value, is_traced

Function: TypeAlias = Callable[..., np.ndarray]
MOST_WORK = 2**32  # multiplications, which take about as long as compiling does
_ENTRIES_AT_ONCE = 2**18  # of the widest wire, to stay in the processor's cache
_MOST_WEIGHTS = 2**22  # since they are copied
_STEP_COST = 8  # of one entry of a wire, in multiplications


def _rounded(function: Function) -> Function:
    return lambda x: function(x.astype(float)).astype(SINGLE)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def normal_cdf(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr  # slow to import

    return ndtr(x)


ACTIVATIONS: dict[str, Function] = {
    "relu": lambda x: np.maximum(x, 0),
    "ramp": lambda x: np.minimum(np.maximum(x, 0), 1),
    "abs": np.abs,
    "square": np.square,
    "exp": _rounded(np.exp),
    "log": _rounded(np.log),
    "tanh": _rounded(np.tanh),
    "sigmoid": _rounded(sigmoid),
    "softplus": _rounded(lambda x: np.logaddexp(x, 0)),
    "silu": _rounded(lambda x: x * sigmoid(x)),
    "gelu": _rounded(lambda x: x * normal_cdf(x)),
}


def _plus(y: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return y if bias is None else np.add(y, bias, out=y)


def _floats(array: Any) -> Any:
    return None if array is None else np.asarray(array, SINGLE)


def dense_weights(node: Dense) -> tuple[np.ndarray, np.ndarray | None]:
    weight, bias = _floats(node.weight), _floats(node.bias)
    if node.mutable is None or node.frozen is None:
        return weight, bias
    mutable, frozen = node.mutable.array, _floats(node.frozen.array)
    bias = None if bias is None else np.where(mutable[:, -1], bias, frozen[:, -1])
    return np.where(mutable[:, :-1], weight, frozen[:, :-1]), bias


def _dense(node: Dense) -> Function:
    weight, bias = dense_weights(node)
    matrix = weight.T.astype(float)
    return lambda x: _plus(x.astype(float) @ matrix, bias).astype(SINGLE)


def blocks_of(node: Conv) -> np.ndarray | None:
    """Groups × outputs × inputs, if it is a dense map of each group at a single place."""
    sliding, is_one_place = node.sliding, node.dom.size == node.dom.shape[-1]  # type: ignore[union-attr]
    if not is_one_place or set(sliding.size) != {1} or any(map(any, sliding.padding)):
        return None
    return _floats(node.kernel).reshape(node.groups, -1, node.kernel.shape[-1])


def blockwise(x: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Rows × groups × outputs."""
    return (x.reshape(len(x), len(blocks), -1).swapaxes(0, 1) @ blocks.swapaxes(1, 2)).swapaxes(
        0, 1
    )


def _conv(node: Conv) -> Function | None:
    if (blocks := blocks_of(node)) is None:
        return None
    bias, shape = _floats(node.bias), node.cod.shape  # type: ignore[union-attr]
    wide = blocks.astype(float)
    return lambda x: _plus(blockwise(x.astype(float), wide).reshape(len(x), *shape), bias).astype(
        SINGLE
    )


def _embedding(node: Embedding) -> Function:
    table = _floats(node.table)
    return lambda tokens: table.take(tokens, axis=0)


def _one_hot(node: affine.OneHot) -> Function:
    values = np.arange(node.cod.size)  # type: ignore[union-attr]
    return lambda tokens: (tokens[:, None] == values).astype(SINGLE)


def _rescale(node: affine.Rescale) -> Function:
    scale, shift = _floats(node.scale.array), _floats(node.shift.array)
    return lambda x: _plus(x * scale, shift)


def _sum(node: affine.Sum) -> Function | None:
    reduce: Any = np.mean if node.mean else np.sum
    return None if node.axis is None else functools.partial(reduce, axis=node.axis + 1)


def _take(node: routing.Take) -> Function:
    positions = node.positions.array
    is_run = np.all(np.diff(positions) == 1)
    own = slice(positions[0], positions[-1] + 1) if is_run else positions
    return operator.itemgetter((*[slice(None)] * (node.axis + 1), own))


def _reshape(node: routing.Reshape) -> Function:
    shape = node.shape
    return lambda x: x.reshape(len(x), *shape)


def _broadcast(node: routing.Broadcast) -> Function:
    shape, own = node.shape, node.dom.shape  # type: ignore[union-attr]
    ranked = (-1, *[1] * (len(shape) - len(own)), *own)
    return lambda x: np.broadcast_to(x.reshape(ranked), (len(x), *shape))


def _concat(node: routing.Concat) -> Function:
    axis = node.axis + 1
    return lambda *parts: np.concatenate(parts, axis)


# A rule gives None where it does not apply. What it gives must not hold the node.
RULES: dict[type, Callable[[Any], Function | None]] = {
    Dense: _dense,
    Conv: _conv,
    Embedding: _embedding,
    Pointwise: lambda node: ACTIVATIONS.get(node.function),
    Product: lambda node: np.multiply,
    affine.OneHot: _one_hot,
    affine.Rescale: _rescale,
    affine.Add: lambda node: lambda *terms: functools.reduce(np.add, terms),
    affine.Sum: _sum,
    affine.Dropout: lambda node: lambda x: x,
    routing.Take: _take,
    routing.Reshape: _reshape,
    routing.Broadcast: _broadcast,
    routing.Concat: _concat,
}


class Step(NamedTuple):
    function: Function
    reads: tuple[int, ...]  # wires. The inputs are the first, and then each step gives one


@final
@dataclass(frozen=True)
class Line:
    steps: list[Step]
    result: Value  # its wires
    work: int  # for each example
    widest: int

    def wires(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        wires = list(inputs)
        with np.errstate(all="ignore"):  # an overflow shows in the result, as when compiled
            for function, reads in self.steps:
                wires.append(function(*[wires[i] for i in reads]))
        return wires

    def __call__(self, xs: Value) -> Value:
        inputs, most = list(atoms(xs)), max(1, _ENTRIES_AT_ONCE // self.widest)
        starts = range(0, len(inputs[0]), most)
        parts = (self.wires([own[at : at + most] for own in inputs]) for at in starts)
        kept = [{wire: wires[wire] for wire in atoms(self.result)} for wires in parts]
        return map_atoms(lambda wire: np.concatenate([own[wire] for own in kept]), self.result)


def lined_up(net: Network) -> tuple[list[tuple[Primitive, tuple[int, ...]]], Value] | None:
    """Its primitives in order, each with the wires that it reads; and the wires of its result."""
    kinds = (Chain, Parallel, Graph, Named, Frozen, *RULES)
    inputs = list(atoms(net.dom))
    if not inputs or not all(isinstance(atom, Array | Token) for atom in inputs):
        return None
    if not all(isinstance(node, kinds) for _, node in nodes(net)):
        return None
    found, numbers = [], iter(range(len(inputs)))

    def record(node: Primitive, wires: Value, _: Scope) -> int:
        found.append((node, tuple(atoms(wires))))
        return len(inputs) + len(found) - 1

    return found, walk(
        net, map_atoms(lambda _: next(numbers), net.dom), Scope(record, Rows(1, SINGLE))
    )


@once_for_each_network
def line_of(net: Network) -> Line | None:
    """None if some part has no rule, or the network is large or is being traced."""
    constants = jax.tree.leaves(net, is_leaf=lambda part: isinstance(part, Fixed))
    arrays = [own.array if isinstance(own, Fixed) else own for own in constants]
    if net.weight_count > _MOST_WEIGHTS or is_traced(arrays) or (lined := lined_up(net)) is None:
        return None
    with np.errstate(over="ignore"):
        steps = [Step(RULES[type(node)](node), reads) for node, reads in lined[0]]  # type: ignore[arg-type]
    if any(step.function is None for step in steps):
        return None
    widths = [1, *(node.cod.size for node, _ in lined[0])]  # type: ignore[union-attr]
    products = sum(node.weight_count for node, _ in lined[0] if not isinstance(node, Embedding))
    return Line(steps, lined[1], products + _STEP_COST * sum(widths), max(widths))
