"""Translates a network into a flat graph (a list of operations), for inputs of given lengths.

This is a separate traversal, since it unrolls what `core.semantics.walk` leaves to the compiler's
loops. A value has arrays of ids, with rows as their first axis. A sequence is a list of items, and
a tree is `Nodes`. Inside a `gf.map`, each step or tree node is one row, so the graph holds the
mapped network only once.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold.core.paths import Key, Path, spell
from glassfold.core.types import (
    Array,
    Seq,
    Tree,
    Type,
    atoms,
    map_atoms,
    split_context,
    with_context,
)
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Float
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.forests.operation import ForestSum
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints

Node: TypeAlias = Any  # a network, or a record with the same fields
Value: TypeAlias = Any


@final
@dataclass(frozen=True)
class Nodes:
    items: list[Value]
    children: Ints


def items_of(container: list[Value] | Nodes) -> list[Value]:
    return container.items if isinstance(container, Nodes) else container


def _like(container: list[Value] | Nodes, items: list[Value]) -> Value:
    return Nodes(items, container.children) if isinstance(container, Nodes) else items


def _each(function: Callable[..., Ints], *values: Value) -> Value:
    """Map a function over the corresponding arrays of several values that share a structure."""
    first = values[0]
    if isinstance(first, tuple):
        return tuple(_each(function, *parts) for parts in zip(*values, strict=True))
    if isinstance(first, list | Nodes):
        return _like(
            first, [_each(function, *at) for at in zip(*map(items_of, values), strict=True)]
        )
    return function(*values)


def _layout(value: Value) -> Hashable:
    """Return a key that is equal for two values of one type if their lengths and trees are."""
    if isinstance(value, Nodes):
        return value.children.tobytes(), _layout(value.items)
    return tuple(map(_layout, value)) if isinstance(value, tuple | list) else None


@final
class Lowering:
    """Translates networks into the operations of a flat graph.

    It calls `check` before each primitive, so that the caller can stop it by raising an error.
    A graph that is only to be bounded needs no node that `imputes`.
    """

    def __init__(
        self, builder: GraphBuilder, check: Callable[[], None] = lambda: None, imputes: bool = False
    ) -> None:
        self.builder, self.check, self.imputes = builder, check, imputes

    def walk(self, node: Node, x: Value, rows: int = 1, path: Path = ()) -> Value:
        def through(part: Node, key: Key, x: Value) -> Value:
            return self.walk(part, x, rows, (*path, key))

        match node.kind:
            case kind if kind in RULES:
                self.check()
                return RULES[kind](self, node, x, rows)
            case "named":
                return through(node.body, node.name, x)
            case "frozen":  # thawed once, since weights are shared by their node's identity
                _, body = self.builder.shared(("thawed", id(node)), lambda: (node, node.body))
                return through(body, "frozen", x)
            case "chain":
                for position, layer in enumerate(node.links):
                    x = through(layer, position, x)
                return x
            case "parallel":
                return tuple(through(lane, i, x[i]) for i, lane in enumerate(node.lanes))
            case "graph":
                wires = list(atoms(x))
                for box, pattern in node.steps:
                    given = map_atoms(wires.__getitem__, pattern)
                    wires += atoms(through(node.boxes[box], node.names[box], given))
                return map_atoms(wires.__getitem__, node.result)
            case "map":
                container, context = split_context(x)
                given = [with_context(item, context) for item in items_of(container)]
                return _like(container, self._map(node.each, given, rows, (*path, "each")))
            case "scan":
                (state, items, *rest), outputs = x, []
                for item in items[:: -1 if node.reverse else 1]:
                    state, y = through(node.cell, "cell", (state, with_context(item, tuple(rest))))
                    outputs.append(y)
                return state, outputs[:: -1 if node.reverse else 1]
            case "unfold":
                (seed, context), outputs = (x[0], x[1:]) if node.has_context else (x, ()), []
                for _ in range(node.length):
                    seed, y = through(node.step, "step", with_context(seed, context))
                    outputs.append(y)
                return seed, outputs
            case "tree_fold":
                (tree, context), states = split_context(x), list[Value]()
                for item, (left, right) in zip(tree.items, tree.children, strict=False):
                    if left < 0:
                        states.append(through(node.leaf, "leaf", with_context(item, context)))
                    else:
                        states.append(
                            through(node.node, "node", (states[left], states[right], *context))
                        )
                return Nodes(states, tree.children)
        raise GlassfoldError(
            f"There is no rule here for {node.kind}, at {spell(path)}. That layer cannot be "
            "translated into basic operations, so replace it with built-in layers."
        )

    def _map(self, net: Node, xs: list[Value], rows: int, path: Path) -> list[Value]:
        if len({*map(_layout, xs)}) != 1:
            return [self.walk(net, x, rows, path) for x in xs]
        ys = self.walk(net, _each(lambda *parts: np.concatenate(parts), *xs), rows * len(xs), path)
        return [
            _each(lambda y, at=at: y[at : at + rows], ys) for at in range(0, rows * len(xs), rows)
        ]

    def weights(self, node: Node, *names: str) -> list[Any]:
        """Return a node's weights in NumPy: the same arrays each time, so the graph shares them."""

        def fetch() -> list[Any]:
            fields = (getattr(node, name) for name in names)
            arrays = [None if field is None else np.asarray(field) for field in fields]
            return _effective(node, *arrays) if node.kind == "dense" else arrays

        return self.builder.shared(("weights", id(node)), fetch)

    def fill(self, type_: Type, rows: int, number: float = 0) -> Value:
        """Return a value of this type whose arrays hold `number`. Sequences and trees are empty."""

        def atom(part: Type) -> Value:
            if isinstance(part, Seq | Tree):
                return Nodes([], np.zeros((0, 2), int)) if isinstance(part, Tree) else []
            shape = part.shape if isinstance(part, Array) else ()
            return np.broadcast_to(self.builder.constant(number), (rows, *shape))

        return map_atoms(atom, type_)

    def across(self, node: Node, x: Value, rows: int, reduce: Callable[[Ints, int], Ints]) -> Ints:
        """Apply `reduce`, such as a sum, to `x` along the layer's axis, or over a sequence's steps.

        An empty sequence gives zeros.
        """
        if node.axis is not None:
            return reduce(x, node.axis + 1)
        return reduce(np.stack(x), 0) if x else self.fill(node.cod, rows)


def lower_fixed_size(net: Node, dtype: Float) -> FlatGraph:
    """Return the flat graph of a network that takes and gives only arrays and tokens.

    The graph's input and output are those values, flattened and concatenated.
    """
    shapes = [atom.shape if isinstance(atom, Array) else () for atom in atoms(net.dom)]
    builder = GraphBuilder(sum(map(math.prod, shapes)), dtype)
    ids = np.split(builder.inputs, np.cumsum([*map(math.prod, shapes)]))
    parts = (part.reshape(1, *shape) for part, shape in zip(ids, shapes, strict=False))
    y = Lowering(builder, imputes=True).walk(net, map_atoms(lambda _: next(parts), net.dom))
    return builder.graph(np.hstack([part.ravel() for part in atoms(y)]))


def _effective(node: Node, weight: Any, bias: Floats | None) -> list[Any]:
    if node.mutable is None or node.frozen is None:
        return [weight, bias]
    mutable, frozen = node.mutable.array, node.frozen.array.astype(weight.dtype)
    kept = None if bias is None else np.where(mutable[:, -1], bias, frozen[:, -1])
    return [np.where(mutable[:, :-1], weight, frozen[:, :-1]), kept]


def _conv(at: Lowering, node: Node, x: Ints, rows: int) -> Ints:
    (kernel, bias), sliding = at.weights(node, "kernel", "bias"), node.sliding
    padding = sliding.padding
    if sliding.repeat_edge:
        x, padding = np.pad(x, [(0, 0), *padding, (0, 0)], "edge"), ((0, 0),) * len(padding)
    return at.builder.convolve(x, kernel, bias, sliding.stride, padding, node.groups)


def _batch_norm(at: Lowering, node: Node, x: Ints, rows: int) -> Ints:
    scale, shift = at.weights(node, "scale", "shift")
    return at.builder.normalise(x, node.mean.array, node.variance.array, scale, shift, node.epsilon)


def _forest(at: Lowering, node: Node, x: Ints, rows: int) -> Ints:
    def made() -> ForestSum:
        values, bias = (array.astype(float) for array in at.weights(node, "values", "bias"))
        return ForestSum(node.trees, values, bias, at.builder.rounding.network, node.sums_in_single)

    return at.builder.add_trees(x, at.builder.shared(("forest", id(node)), made))


def _softmax(at: Lowering, node: Node, x: Value, rows: int) -> Value:
    if node.axis is not None:
        return at.builder.softmax(x, node.axis + 1, node.log)
    return list(at.builder.softmax(np.stack(x), 0, node.log)) if x else []


def _slide(at: Lowering, sliding: Node, x: Ints) -> Ints:
    """Cut a channels-last batch into windows: rows × windows… × window entries × channels."""
    widths, axes = [(0, 0), *sliding.padding, (0, 0)], tuple(range(1, x.ndim - 1))
    if sliding.repeat_edge:
        x = np.pad(x, widths, "edge")
    else:
        x = np.pad(x, widths, constant_values=int(at.builder.constant(0)))
    views = sliding_window_view(x, sliding.size, axes)
    views = views[(slice(None), *(slice(None, None, step) for step in sliding.stride))]
    return views.reshape(*views.shape[: x.ndim], -1).swapaxes(-1, -2)


def _windows(at: Lowering, node: Node, x: list[Ints], rows: int) -> list[Ints]:
    if not x or node.sliding.count(0, len(x)) < 1:
        return []
    windows = _slide(at, node.sliding, np.stack(x, 1).reshape(rows, len(x), -1))
    return list(windows.reshape(*windows.shape[:3], *x[0].shape[1:]).swapaxes(0, 1))


def _broadcast(at: Lowering, node: Node, x: Ints, rows: int) -> Ints:
    x = x.reshape(rows, *[1] * (len(node.shape) + 1 - x.ndim), *x.shape[1:])
    return np.broadcast_to(x, (rows, *node.shape))


def _as_array(at: Lowering, node: Node, x: list[Ints], rows: int) -> Ints:
    return np.stack(x, 1) if len(x) == node.length else at.fill(node.cod, rows, np.nan)


def _scale_shift(at: Lowering, node: Node, x: Ints, rows: int) -> Ints:
    scale, shift = at.weights(node, "scale", "shift")
    return at.builder.scale(x, 1.0 if scale is None else scale, 0.0 if shift is None else shift)


def _transpose(at: Lowering, node: Node, x: Value, rows: int) -> Value:
    if node.order is None:
        return [list(column) for column in zip(*x, strict=False)]
    return x.transpose(0, *(axis + 1 for axis in node.order))


def _matmul(at: Lowering, node: Node, x: Value, rows: int) -> Value:
    """Write a product of matrices as products of numbers, and sums of those."""
    (left, right), multiply, sum_over = x, at.builder.multiply, at.builder.sum
    if not isinstance(left, list):
        return sum_over(multiply(left[..., None], right[..., None, :, :]), -2)
    dom, cod = node.dom, node.cod
    if not (left and right):
        return [at.fill(cod.item, rows) for _ in left]
    if not isinstance(dom[0].item, Seq):  # each query's score for each key
        scores = sum_over(multiply(np.stack(left)[:, None], np.stack(right)[None]), -1)
        return [list(of_query) for of_query in scores]

    def mixture(weights: list[Ints]) -> Ints:
        if not (count := min(len(weights), len(right))):
            return at.fill(cod.item, rows)
        return sum_over(multiply(np.stack(weights[:count])[..., None], np.stack(right[:count])), 0)

    if len({len(weights) for weights in left}) == 1 and (count := min(len(left[0]), len(right))):
        weights = np.stack([np.stack(of_query[:count]) for of_query in left])
        return list(sum_over(multiply(weights[..., None], np.stack(right[:count])), 1))
    return list(map(mixture, left))


def _step(at: Lowering, node: Node, x: list[Value], rows: int) -> Value:
    return x[node.position] if node.position < len(x) else at.fill(node.cod, rows)


def _positions(at: Lowering, node: Node, x: list[Value], rows: int) -> Value:
    if len(x) > node.count:
        raise GlassfoldError(
            f"This network reads up to {node.count:,} steps, not {len(x):,}. Shorten the input "
            "sequence."
        )
    return [np.broadcast_to(at.builder.constant(step), rows) for step in range(len(x))]


RULES: dict[str, Callable[[Lowering, Any, Any, int], Value]] = {
    "dense": lambda at, node, x, _: at.builder.dense(x, *at.weights(node, "weight", "bias")),
    "conv": _conv,
    "batch_norm": _batch_norm,
    "embedding": lambda at, node, x, _: at.builder.look_up(
        x, at.weights(node, "table")[0], node.dom.count
    ),
    "scale_shift": _scale_shift,
    "forest": _forest,
    "mask": lambda at, node, x, _: at.builder.look_up(x, node.table, node.dom.count),
    "one_hot": lambda at, node, x, _: at.builder.look_up(x, None, node.dom.count),
    "rescale": lambda at, node, x, _: at.builder.scale(x, node.scale.array, node.shift.array),
    "add": lambda at, node, x, _: at.builder.add(x),
    "sum": lambda at, node, x, rows: at.across(
        node, x, rows, lambda x, axis: at.builder.sum(x, axis, node.mean)
    ),
    "pointwise": lambda at, node, x, _: at.builder.activate(x, node.function),
    "product": lambda at, node, x, _: at.builder.multiply(*x),
    "max": lambda at, node, x, rows: at.across(node, x, rows, at.builder.greatest),
    "softmax": _softmax,
    "zeros": lambda at, node, x, rows: at.fill(node.cod, rows),
    "tokens": lambda at, node, x, rows: list(
        at.builder.constant(np.tile(node.sentence.array, (rows, 1)).T)
    ),
    "dropout": lambda at, node, x, _: x,
    "impute": lambda at, node, x, _: at.builder.impute(x, node.fill.array) if at.imputes else x,
    "matmul": _matmul,
    "transpose": _transpose,
    "step": _step,
    "positions": _positions,
    "concat": lambda at, node, x, _: np.concatenate(x, node.axis + 1),
    "take": lambda at, node, x, _: np.take(x, node.positions.array, node.axis + 1),
    "reshape": lambda at, node, x, rows: x.reshape(rows, *node.shape),
    "broadcast": _broadcast,
    "as_seq": lambda at, node, x, _: list(x.swapaxes(0, 1)),
    "as_array": _as_array,
    "zip": lambda at, node, x, _: list(zip(*x, strict=False)),
    "root": lambda at, node, x, rows: x.items[-1] if x.items else at.fill(node.cod, rows),
    "patches": lambda at, node, x, _: _slide(at, node.sliding, x),
    "windows": _windows,
}
