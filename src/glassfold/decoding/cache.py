"""Runs a causal network a few positions at a time, with a cache of keys and values.

The step is derived from the network itself. Only three things in it carry anything from one
position to a later one: attention's products, positions and scans. Each is made to resume where it
stopped, and the rest runs as it always does. So a patched network needs nothing of its own.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.combinators import Chain, Frozen, Graph, Map, Named, Parallel, Scan
from glassfold.core.paths import PATCH
from glassfold.core.precision import Float
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.routing import Positions, Zip
from glassfold.core.primitives.weighted import Dense
from glassfold.core.pytrees import static
from glassfold.core.recursion import nodes
from glassfold.core.semantics.compiling import Flat
from glassfold.core.semantics.tuning import dense_on_few_rows
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms, has_fixed_size, split_context
from glassfold.core.values import Padded, Value, lengths_of, live_places, select
from glassfold.decoding.heads import Attention, with_attention_joined
from glassfold.layers.causal_transformer import CAUSAL_MASK, PATTERN


class LooksAhead(Exception):
    """Raised for a network in which a position may depend on a later one."""


@final
class Resumed(Primitive):
    """Stands for a part that reads earlier positions, in a network that `advance` runs."""

    kind = "resumed"
    part: Network
    cod: Type = static()

    def apply(self, x: Value, rows: Rows) -> Value:
        raise AssertionError("only `advance` has this part's memory")


class Memory(NamedTuple):
    """What a network keeps of the positions that it has read, in the order of its calls."""

    caches: list[jax.Array]  # keys or values, as rows × heads × positions × numbers
    states: list[Value]  # of scans


def resumable(net: Network, is_masked: bool = False) -> Network:
    """Mark the parts of a network that read earlier positions, or raise `LooksAhead`."""
    match net:
        case Positions():
            return Resumed(net.dom, net, net.cod)
        case MatMul() if net.is_of_steps and is_masked:
            return Resumed(net.dom, net, net.cod)
        case Attention() if is_masked:
            return Resumed(net.dom, replace(net, weigh=resumable(net.weigh)), net.cod)
        case Graph():
            paths = [path for path, _ in nodes(net)]
            if any(PATTERN in path and PATCH in path for path in paths):  # it may undo the mask
                raise LooksAhead
            is_masked = any(CAUSAL_MASK in path for path in paths)
            net = with_attention_joined(net)
            boxes = [*net.boxes]
            for number in {box for box, _ in net.steps}:
                if _is_running_scan(net, number):
                    boxes[number] = Resumed(boxes[number].dom, boxes[number], boxes[number].cod)
                else:
                    boxes[number] = resumable(boxes[number], is_masked)
            return net.with_parts(*boxes)
        case Frozen():
            return resumable(net.body, is_masked)
        case Chain() | Named() | Parallel():
            return net.with_parts(*(resumable(part, is_masked) for part in net.parts.values()))
        case Map() if has_fixed_size(split_context(net.dom)[1]):
            return net
    if isinstance(net, Zip) or has_fixed_size((net.dom, net.cod)):
        return net
    raise LooksAhead


def _is_running_scan(graph: Graph, number: int) -> bool:
    """Tell whether a graph's box is a forward scan whose last state nothing reads."""
    scan = graph.boxes[number]
    if not isinstance(scan, Scan) or scan.reverse or not has_fixed_size(scan.dom[2:]):
        return False
    read = set(atoms((graph.result, *(pattern for _, pattern in graph.steps))))
    wire, width = len([*atoms(graph.dom)]), len([*atoms(scan.dom[0])])
    for box, _ in graph.steps:
        if box == number and read.intersection(range(wire, wire + width)):
            return False
        wire += len([*atoms(graph.boxes[box].cod)])
    return True


def _resumed_calls(net: Network) -> Iterator[Any]:
    if isinstance(net, Resumed):
        yield net.part
    elif not isinstance(net, Map):
        steps = isinstance(net, Graph) and [net.boxes[box] for box, _ in net.steps]
        for part in steps or net.parts.values():
            yield from _resumed_calls(part)


@final
class Stage:
    """A network, or some of its layers, made ready to read its input in pieces."""

    def __init__(self, net: Network) -> None:
        marked = resumable(net)
        calls = [*_resumed_calls(marked)]
        flat = Flat.of(marked)
        constants = [jnp.asarray(each) for each in flat.constants]  # or each call would copy them
        self._flat = Flat(flat.leaves, constants, _first_equal(flat.shape))  # type: ignore[arg-type]
        products = (call for call in calls if isinstance(call, MatMul | Attention))
        self._items = [factor.item.shape for call in products for factor in call.dom[1:]]  # type: ignore[index, union-attr]
        self._states = tuple(call.dom[0] for call in calls if isinstance(call, Scan))

    @property
    def cached_numbers(self) -> int:
        """How many numbers the cache holds for each position."""
        return sum(int(np.prod(shape)) for shape in self._items)

    def empty(self, rows: int, capacity: int, dtype: Float) -> Memory:
        shapes = tuple((rows, *side, capacity, size) for *side, size in self._items)
        return _empty(shapes, self._states, Rows(rows, dtype))

    def advance(
        self, x: Value, memory: Memory, read: jax.Array | np.ndarray, dtype: Float
    ) -> tuple[Value, Memory]:
        """Run the positions `x`, which follow so many `read` in each row. It uses `memory` up."""
        return _advance(self._flat, x, memory, read, dtype)


@functools.lru_cache(maxsize=64)
def _first_equal(shape: Any) -> Any:
    """Return one object for equal structures, so that a call need not compare them in depth."""
    return shape


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(shapes: tuple[tuple[int, ...], ...], states: Type, rows: Rows) -> Memory:
    caches = [jnp.zeros(shape, rows.dtype) for shape in shapes]
    return Memory(caches, [*Zeros((), states).apply((), rows)])


@functools.partial(jax.jit, static_argnums=1)
def enlarged(memory: Memory, capacity: int) -> Memory:
    """Return a memory whose caches have room for `capacity` positions."""

    def pad(cache: jax.Array) -> jax.Array:
        return jnp.pad(
            cache, [*[(0, 0)] * (cache.ndim - 2), (0, capacity - cache.shape[-2]), (0, 0)]
        )

    return Memory([*map(pad, memory.caches)], memory.states)


# A plain `jit`, since this is called for each layer of each token. The caches change in place.
@functools.partial(jax.jit, static_argnames="dtype", donate_argnames="memory")
def _advance(
    net: Flat, x: Value, memory: Memory, read: jax.Array, dtype: Float
) -> tuple[Value, Memory]:
    caches, states, new = iter(memory.caches), iter(memory.states), Memory([], [])

    def so_far(x: Padded) -> Padded:
        new.caches.append(_written(next(caches), x, read))
        return Padded(jnp.moveaxis(new.caches[-1], -2, 1), read + lengths_of(x))

    def rule(node: Primitive, x: Value, scope: Scope) -> Value:
        match part := node.part if isinstance(node, Resumed) else None:
            case Positions():
                places = part.apply(x, scope.rows)
                return replace(places, values=select(live_places(x), places.values + read[:, None]))
            case MatMul():  # the second factor is the keys or the values
                return part.apply((x[0], so_far(x[1])), scope.rows)
            case Attention():
                return part.by_head((x[0], so_far(x[1]), so_far(x[2])), scope)
            case Scan():
                state, ys = walk(part, (select(read == 0, x[0], next(states)), *x[1:]), scope)
                new.states.append(state)
                return state, ys
        return (
            dense_on_few_rows(node, x, scope.rows)
            if isinstance(node, Dense)
            else node.apply(x, scope.rows)
        )

    return walk(net.whole(), x, Scope(rule, Rows(len(read), dtype))), new


def _written(cache: jax.Array, x: Padded, read: jax.Array) -> jax.Array:
    """Write each row's new keys or values after those that it has. Padding writes zeros."""
    # An index for each head keeps this a scatter. For a plain slice, XLA would copy the cache.
    row, step, *head = jnp.indices(x.values.shape[:-1], jnp.int32)
    return cache.at[row, *head, read[row] + step].set(x.values, mode="drop", unique_indices=True)
