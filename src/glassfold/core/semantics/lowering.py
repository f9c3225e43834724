"""A term, at the lengths in hand, as a flat graph.

This is a walk of its own, since it unrolls what `core.semantics.walk` leaves to the compiler's
loops. A value has arrays of ids, with rows as their first axis. A sequence is a list of items, and
a tree is `Nodes`. The rows are the places of the maps around the value, so a map is one node.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, assert_never, cast, final

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold.core.combinators import (
    Chain,
    Combinator,
    Frozen,
    Graph,
    Map,
    Named,
    Parallel,
    Scan,
    TreeFold,
    Unfold,
    split_context,
    with_context,
)
from glassfold.core.paths import Key, Path
from glassfold.core.precision import Float
from glassfold.core.primitives import affine, matrices, nonlinear, routing, weighted, windows
from glassfold.core.primitives.families import Primitive, rule_for
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Tree, Type, atoms, has_fixed_size, map_atoms
from glassfold.core.values import Value, extent
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints


@final
@dataclass(frozen=True)
class Nodes:
    items: list[Value]
    children: Ints


def _items(container: list[Value] | Nodes) -> list[Value]:
    return container.items if isinstance(container, Nodes) else container


def _like(container: list[Value] | Nodes, items: list[Value]) -> Value:
    return Nodes(items, container.children) if isinstance(container, Nodes) else items


def _each(function: Callable[..., Ints], *values: Value) -> Value:
    """At each array of values that have one structure."""
    first = values[0]
    if isinstance(first, tuple):
        return tuple(_each(function, *parts) for parts in zip(*values, strict=True))
    if isinstance(first, list | Nodes):
        return _like(first, [_each(function, *at) for at in zip(*map(_items, values), strict=True)])
    return function(*values)


def unpadded(type_: Type, batch: Value) -> Value:
    """A batch of one example, in the form that this walk takes."""
    if isinstance(type_, tuple):
        return tuple(map(unpadded, type_, batch))
    if not isinstance(type_, Seq | Tree):
        return batch
    length = extent(batch)[1] if batch.lengths is None else int(batch.lengths[0])
    steps = (jax.tree.map(itemgetter((slice(None), i)), batch.values) for i in range(length))
    items = [unpadded(type_.item, step) for step in steps]
    return Nodes(items, np.asarray(batch.children[0])) if isinstance(type_, Tree) else items


@final
class Lowering:
    """Adds terms to a flat graph. It calls `check` before each primitive, which may stop it."""

    def __init__(self, builder: GraphBuilder, check: Callable[[], None] = lambda: None) -> None:
        self.builder, self.check = builder, check

    def walk(self, net: Network, x: Value, rows: int = 1, path: Path = ()) -> Value:
        def through(part: Network, key: Key, x: Value) -> Value:
            return self.walk(part, x, rows, (*path, key))

        match node := cast(Primitive | Combinator, net):
            case Primitive():
                self.check()
                return rule_for(RULES, node, path)(self, node, x, rows)
            case Named():
                return through(node.body, node.name, x)
            case Frozen():  # thawed once, since weights are shared by their node's identity
                _, body = self.builder.shared(("thawed", id(node)), lambda: (node, node.body))
                return through(body, "frozen", x)
            case Chain():
                for position, layer in enumerate(node.links):
                    x = through(layer, position, x)
                return x
            case Parallel():
                return tuple(through(lane, i, x[i]) for i, lane in enumerate(node.lanes))
            case Graph():
                wires = list(atoms(x))
                for box, pattern in node.steps:
                    given = map_atoms(wires.__getitem__, pattern)
                    wires += atoms(through(node.boxes[box], node.names[box], given))
                return map_atoms(wires.__getitem__, node.result)
            case Map():
                container, context = split_context(x)
                given = [with_context(item, context) for item in _items(container)]
                is_even = has_fixed_size(split_context(node.dom)[0].item)
                return _like(
                    container, self._mapped(node.each, given, is_even, rows, (*path, "each"))
                )
            case Scan():
                (state, items, *rest), outputs = x, []
                for item in items[:: -1 if node.reverse else 1]:
                    state, y = through(node.cell, "cell", (state, with_context(item, tuple(rest))))
                    outputs.append(y)
                return state, outputs[:: -1 if node.reverse else 1]
            case Unfold():
                (seed, context), outputs = (x[0], x[1:]) if node.has_context else (x, ()), []
                for _ in range(node.length):
                    seed, y = through(node.step, "step", with_context(seed, context))
                    outputs.append(y)
                return seed, outputs
            case TreeFold():
                (tree, context), states = split_context(x), list[Value]()
                for item, (left, right) in zip(tree.items, tree.children, strict=False):
                    if left < 0:
                        states.append(through(node.leaf, "leaf", with_context(item, context)))
                    else:
                        states.append(
                            through(node.node, "node", (states[left], states[right], *context))
                        )
                return Nodes(states, tree.children)
            case _:
                assert_never(node)

    def _mapped(
        self, net: Network, xs: list[Value], is_even: bool, rows: int, path: Path
    ) -> list[Value]:
        if not (xs and is_even):
            return [self.walk(net, x, rows, path) for x in xs]
        ys = self.walk(net, _each(lambda *parts: np.concatenate(parts), *xs), rows * len(xs), path)
        return [
            _each(lambda y, at=at: y[at : at + rows], ys) for at in range(0, rows * len(xs), rows)
        ]

    def weights(self, node: Primitive, *names: str) -> list[Any]:
        """As NumPy's arrays, and the same ones at each visit, so that the graph shares them."""

        def fetched() -> list[Any]:
            found = jax.tree.map(np.asarray, [getattr(node, name) for name in names])
            return _effective(node, *found) if isinstance(node, weighted.Dense) else found

        return self.builder.shared(("weights", id(node)), fetched)

    def filled(self, type_: Type, rows: int, number: float = 0) -> Value:
        """With one number at each array, and with no items."""

        def atom(part: Type) -> Value:
            if isinstance(part, Seq | Tree):
                return Nodes([], np.zeros((0, 2), int)) if isinstance(part, Tree) else []
            shape = part.shape if isinstance(part, Array) else ()
            return np.broadcast_to(self.builder.constant(number), (rows, *shape))

        return map_atoms(atom, type_)

    def across(self, node: Any, x: Value, rows: int, reduce: Callable[[Ints, int], Ints]) -> Ints:
        """Along an axis, or over time. An empty sequence gives zeros."""
        if node.axis is not None:
            return reduce(x, node.axis + 1)
        return reduce(np.stack(x), 0) if x else self.filled(node.cod, rows)


def lower_fixed_size(net: Network, dtype: Float) -> FlatGraph:
    """Lower a network whose input and output are arrays and tokens, which lie end to end."""
    shapes = [atom.shape if isinstance(atom, Array) else () for atom in atoms(net.dom)]
    builder = GraphBuilder(sum(map(math.prod, shapes)), dtype)
    ids = np.split(builder.inputs, np.cumsum([*map(math.prod, shapes)]))
    parts = (part.reshape(1, *shape) for part, shape in zip(ids, shapes, strict=False))
    y = Lowering(builder).walk(net, map_atoms(lambda _: next(parts), net.dom))
    return builder.graph(np.hstack([part.ravel() for part in atoms(y)]))


def _effective(node: weighted.Dense, weight: Floats, bias: Floats | None) -> list[Any]:
    if node.mutable is None or node.frozen is None:
        return [weight, bias]
    mutable, frozen = node.mutable.array, node.frozen.array.astype(weight.dtype)
    kept = None if bias is None else np.where(mutable[:, -1], bias, frozen[:, -1])
    return [np.where(mutable[:, :-1], weight, frozen[:, :-1]), kept]


def _conv(at: Lowering, node: weighted.Conv, x: Ints, rows: int) -> Ints:
    (kernel, bias), sliding = at.weights(node, "kernel", "bias"), node.sliding
    padding = sliding.padding
    if sliding.repeat_edge:
        x, padding = np.pad(x, [(0, 0), *padding, (0, 0)], "edge"), ((0, 0),) * len(padding)
    return at.builder.convolved(x, kernel, bias, sliding.stride, padding, node.groups)


def _batch_norm(at: Lowering, node: weighted.BatchNorm, x: Ints, rows: int) -> Ints:
    scale, shift = at.weights(node, "scale", "shift")
    return at.builder.normalised(
        x, node.mean.array, node.variance.array, scale, shift, node.epsilon
    )


def _softmax(at: Lowering, node: nonlinear.Softmax, x: Value, rows: int) -> Value:
    if node.axis is not None:
        return at.builder.softmax(x, node.axis + 1, node.log)
    return list(at.builder.softmax(np.stack(x), 0, node.log)) if x else []


def _slid(at: Lowering, sliding: windows.Sliding, x: Ints) -> Ints:
    """From rows × places… × channels to rows × windows… × span × channels."""
    widths, axes = [(0, 0), *sliding.padding, (0, 0)], tuple(range(1, x.ndim - 1))
    if sliding.repeat_edge:
        x = np.pad(x, widths, "edge")
    else:
        x = np.pad(x, widths, constant_values=int(at.builder.constant(0)))
    views = sliding_window_view(x, sliding.size, axes)
    views = views[(slice(None), *(slice(None, None, step) for step in sliding.stride))]
    return views.reshape(*views.shape[: x.ndim], -1).swapaxes(-1, -2)


def _windows(at: Lowering, node: windows.Windows, x: list[Ints], rows: int) -> list[Ints]:
    if not x or node.sliding.count(0, len(x)) < 1:
        return []
    found = _slid(at, node.sliding, np.stack(x, 1).reshape(rows, len(x), -1))
    return list(found.reshape(*found.shape[:3], *x[0].shape[1:]).swapaxes(0, 1))


def _broadcast(at: Lowering, node: routing.Broadcast, x: Ints, rows: int) -> Ints:
    x = x.reshape(rows, *[1] * (len(node.shape) + 1 - x.ndim), *x.shape[1:])
    return np.broadcast_to(x, (rows, *node.shape))


def _as_array(at: Lowering, node: routing.AsArray, x: list[Ints], rows: int) -> Ints:
    return np.stack(x, 1) if len(x) == node.length else at.filled(node.cod, rows, np.nan)


def _scale_shift(at: Lowering, node: weighted.ScaleShift, x: Ints, rows: int) -> Ints:
    scale, shift = at.weights(node, "scale", "shift")
    return at.builder.scaled(x, 1.0 if scale is None else scale, 0.0 if shift is None else shift)


def _transpose(at: Lowering, node: matrices.Transpose, x: Value, rows: int) -> Value:
    if node.order is None:
        return [list(column) for column in zip(*x, strict=False)]
    return x.transpose(0, *(axis + 1 for axis in node.order))


def _matmul(at: Lowering, node: matrices.MatMul, x: Value, rows: int) -> Value:
    """Write a product of matrices as products of numbers, and sums of those."""
    (left, right), multiplied, summed = x, at.builder.multiplied, at.builder.summed
    if not isinstance(left, list):
        return summed(multiplied(left[..., None], right[..., None, :, :]), -2)
    dom, cod = cast(Any, node.dom), cast(Seq, node.cod)
    if not (left and right):
        return [at.filled(cod.item, rows) for _ in left]
    if not isinstance(dom[0].item, Seq):  # each query's score for each key
        scores = summed(multiplied(np.stack(left)[:, None], np.stack(right)[None]), -1)
        return [list(of_query) for of_query in scores]

    def mixture(weights: list[Ints]) -> Ints:
        if not (count := min(len(weights), len(right))):
            return at.filled(cod.item, rows)
        return summed(multiplied(np.stack(weights[:count])[..., None], np.stack(right[:count])), 0)

    return list(map(mixture, left))


def _step(at: Lowering, node: routing.ItemAt, x: list[Value], rows: int) -> Value:
    return x[node.position] if node.position < len(x) else at.filled(node.cod, rows)


def _positions(at: Lowering, node: routing.Positions, x: list[Value], rows: int) -> Value:
    if len(x) > node.count:
        raise GlassfoldError(f"This network reads up to {node.count:,} steps, not {len(x):,}.")
    return [np.broadcast_to(at.builder.constant(step), rows) for step in range(len(x))]


RULES: dict[type, Callable[[Lowering, Any, Any, int], Value]] = {
    weighted.Dense: lambda at, node, x, _: at.builder.dense(x, *at.weights(node, "weight", "bias")),
    weighted.Conv: _conv,
    weighted.BatchNorm: _batch_norm,
    weighted.Embedding: lambda at, node, x, _: at.builder.looked_up(
        x, at.weights(node, "table")[0], node.dom.count
    ),
    weighted.ScaleShift: _scale_shift,
    affine.Mask: lambda at, node, x, _: at.builder.looked_up(x, node.table, node.dom.count),
    affine.OneHot: lambda at, node, x, _: at.builder.looked_up(x, None, node.dom.count),
    affine.Rescale: lambda at, node, x, _: at.builder.scaled(x, node.scale.array, node.shift.array),
    affine.Add: lambda at, node, x, _: at.builder.added(x),
    affine.Sum: lambda at, node, x, rows: at.across(
        node, x, rows, lambda x, axis: at.builder.summed(x, axis, node.mean)
    ),
    nonlinear.Pointwise: lambda at, node, x, _: at.builder.activated(x, node.function),
    nonlinear.Product: lambda at, node, x, _: at.builder.multiplied(*x),
    nonlinear.Max: lambda at, node, x, rows: at.across(node, x, rows, at.builder.greatest),
    nonlinear.Softmax: _softmax,
    affine.Zeros: lambda at, node, x, rows: at.filled(node.cod, rows),
    affine.Tokens: lambda at, node, x, rows: list(
        at.builder.constant(np.tile(node.sentence.array, (rows, 1)).T)
    ),
    affine.Dropout: lambda at, node, x, _: x,
    affine.Impute: lambda at, node, x, _: x,
    matrices.MatMul: _matmul,
    matrices.Transpose: _transpose,
    routing.ItemAt: _step,
    routing.Positions: _positions,
    routing.Concat: lambda at, node, x, _: np.concatenate(x, node.axis + 1),
    routing.Take: lambda at, node, x, _: np.take(x, node.positions.array, node.axis + 1),
    routing.Reshape: lambda at, node, x, rows: x.reshape(rows, *node.shape),
    routing.Broadcast: _broadcast,
    routing.AsSeq: lambda at, node, x, _: list(x.swapaxes(0, 1)),
    routing.AsArray: _as_array,
    routing.Zip: lambda at, node, x, _: list(zip(*x, strict=False)),
    routing.Root: lambda at, node, x, rows: x.items[-1] if x.items else at.filled(node.cod, rows),
    windows.Patches: lambda at, node, x, _: _slid(at, node.sliding, x),
    windows.Windows: _windows,
}


def write(type_: Type, value: Value, batch: Value, at: tuple[int, ...] = (0,)) -> None:
    """The inverse of `unpadded`: puts a value into its place in a padded batch."""
    if isinstance(type_, tuple):
        for parts in zip(type_, value, batch, strict=True):
            write(*parts, at)
    elif isinstance(type_, Array | Token):
        batch[at] = value[0]
    else:
        items = _items(value)
        if batch.lengths is not None:
            batch.lengths[at] = len(items)
        if isinstance(value, Nodes):
            batch.children[at][: len(items)] = value.children[: len(items)]
        for step, item in enumerate(items):
            write(type_.item, item, batch.values, (*at, step))
