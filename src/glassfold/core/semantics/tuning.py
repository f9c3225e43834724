"""Rewrites that make a network faster, as measured, without changing what it computes.

They are applied inside a compiled program, so weights and gradients keep the user's own shape.
No rewrite adds or removes a layer of a chain, so a batch norm keeps its path.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import final

import numpy as np

from glassfold.core.combinators import (
    Chain,
    Graph,
    Map,
    Named,
    Parallel,
    Pattern,
    Scan,
    TreeFold,
    Unfold,
    chain,
)
from glassfold.core.paths import Path
from glassfold.core.primitives.families import Move, Rows, Summing
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.primitives.nonlinear import Max, Pointwise
from glassfold.core.primitives.routing import Reshape, Take
from glassfold.core.primitives.weighted import Conv, Dense, add_bias
from glassfold.core.primitives.windows import Patches
from glassfold.core.pytrees import static
from glassfold.core.recursion import cata, rewrite
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Type, expect_array
from glassfold.core.values import Value
from glassfold.deferred import jax, jnp

_FEW_ROWS = 32
_RISING = ("relu", "leaky_relu", "ramp")  # monotone even after rounding, which tanh is not


def tune_network(net: Network) -> Network:
    """Rewrite a network into a faster one that computes the same function."""

    def rewritten(node: Network, parts: object) -> Network:
        node = node.with_parts(*parts.values()) if parts else node  # type: ignore[attr-defined]
        for law in (pool_by_axes, pool_first, split_once, transpose_outside, head_by_head):
            node = law(node)
        return node

    return cata(rewritten, net)


def recomputing(step: Callable[..., Value]) -> Callable[..., Value]:
    """Make a loop's step store only its costly intermediate values for the backward pass.

    The other values are quicker to compute again than to store and fetch (`jax.checkpoint`).
    """
    costly = ("dot_general", "gather", "random_bits")
    return jax.checkpoint(step, prevent_cse=False, policy=lambda op, *_, **__: op.name in costly)


def pool_by_axes(node: Network) -> Network:
    """Rewrite max pooling as a maximum over each axis of the window in turn.

    That copies less data, and none if the windows cover the input without overlap.
    """
    match node.body.layers if isinstance(node, Named) else ():
        case (Patches(sliding=sliding), Max(axis=axis)) if axis == len(sliding.size):
            *places, channels = expect_array(node.dom).shape
            is_tiling = sliding.size == sliding.stride and not any(map(any, sliding.padding))
            if is_tiling and not any(n % k for n, k in zip(places, sliding.size, strict=True)):
                tiles = [m for n, k in zip(places, sliding.size, strict=True) for m in (n // k, k)]
                layers: list[Network] = [Reshape(node.dom, (*tiles, channels))]
                for inner in range(len(tiles) - 1, 0, -2):
                    layers.append(Max(layers[-1].cod, inner))
            else:
                layers, dom = [], node.dom
                for along in reversed(range(axis)):
                    lines = Patches(dom, sliding.along(along))
                    layers += [lines, Max(lines.cod, axis)]
                    dom = layers[-1].cod
            return replace(node, body=chain(*layers))  # type: ignore[call-arg]
    return node


def _is_pooling(node: Network) -> bool:
    layers = node.body.layers if isinstance(node, Named) else ()
    only_picks = all(isinstance(layer, Patches | Reshape | Max) for layer in layers)
    pads = any(isinstance(layer, Patches) and not layer.sliding.repeat_edge for layer in layers)
    return bool(layers) and only_picks and not pads


def pool_first(node: Network) -> Network:
    """Move max pooling before an increasing activation, which then works on far fewer numbers."""
    if not isinstance(node, Chain):
        return node
    links = list(node.links)
    for i in range(len(links) - 1):
        before, pooling = links[i : i + 2]
        *rest, last = (before.body if isinstance(before, Named) else before).layers or [before]
        is_plain = all(isinstance(layer, Conv) for layer in rest)
        if (
            is_plain
            and isinstance(last, Pointwise)
            and last.function in _RISING
            and _is_pooling(pooling)
        ):
            links[i] = Named("linear", chain(*rest, dom=before.dom))
            links[i + 1] = Named("pooled", chain(pooling, replace(last, dom=pooling.cod)))
    return Chain(tuple(links), node.dom)


@final
class Split(Move):
    """Splits an axis into consecutive pieces.

    It appears only in networks rewritten for speed, so it needs no rules for attribution or bounds.
    """

    kind = "split"
    sizes: tuple[int, ...] = static()
    axis: int = static()

    @property
    def cod(self) -> Type:
        shape, axis = expect_array(self.dom).shape, self.axis
        return tuple(Array(*shape[:axis], size, *shape[axis + 1 :]) for size in self.sizes)

    def apply(self, x: Value, rows: Rows) -> Value:
        return tuple(jax.lax.split(x, self.sizes, self.axis + 1))


def split_once(node: Network) -> Network:
    """Replace slices that partition one array, as an LSTM's gates do, by a single split.

    A split's gradient is one concatenation, whereas each slice's would be padded and added.
    """
    if not isinstance(node, Graph):
        return node
    boxes, names, steps = list(node.boxes), list(node.names), []

    def sliced(step: tuple[int, Pattern]) -> tuple[Pattern, int] | None:
        box = boxes[step[0]]
        return (step[1], box.axis) if isinstance(box, Take) else None

    for source, group in itertools.groupby(node.steps, sliced):
        run = list(group)
        takes = [box for index, _ in run if isinstance(box := boxes[index], Take)]
        if source is not None and len(takes) > 1:
            (wire, axis), dom = source, takes[0].dom
            pieces = [take.positions.array for take in takes]
            if np.array_equal(np.concatenate(pieces), range(expect_array(dom).shape[axis])):
                run = [(len(boxes), wire)]
                boxes.append(Split(dom, tuple(map(len, pieces)), axis))
                names.append(f"split of wire {wire}, box {len(boxes)}")
        steps += run
    return replace(node, boxes=tuple(boxes), names=tuple(names), steps=tuple(steps))


@final
class RowTimes(Summing):
    """A dense layer with its weights transposed, `x ↦ x · matrix + bias`, for speed."""

    kind = "row_times"
    units: int = static()  # the matrix cannot say, while it is frozen
    matrix: jax.Array
    bias: jax.Array | None

    @property
    def cod(self) -> Type:
        return Array(self.units)

    def apply(self, x: Value, rows: Rows) -> Value:
        return add_bias(jnp.matmul(x, self.matrix.astype(x.dtype), precision="highest"), self.bias)


def transpose_outside(node: Network) -> Network:
    """Transpose the weights of a loop's dense layers once, before the loop: `Wx = x · Wᵀ`.

    Only layers with more outputs than inputs are changed, so that each step adds to the weights'
    gradient along its longer axis. Frozen entries are filled in at the same time.
    """

    def transposed(_: Path, part: Network) -> Network:
        if not isinstance(part, Dense) or part.units <= part.weight.shape[1]:
            return part
        weight, bias = part.effective()
        return RowTimes(part.dom, part.units, weight.T, bias)

    return rewrite(node, transposed) if isinstance(node, Scan | Unfold | TreeFold) else node


def dense_on_few_rows(node: Dense, x: jax.Array, rows: Rows) -> jax.Array:
    """Apply a dense layer, as `(W · xᵀ)ᵀ` if there are few rows.

    XLA copies the second factor of a product into a layout of its own. With few rows, copying the
    weights would take longer than multiplying by them.
    """
    if not 1 < len(x) <= _FEW_ROWS:
        return node.apply(x, rows)
    weight, bias = node.effective()
    as_written: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
    columns = jnp.matmul(weight.astype(x.dtype), as_written(x.T), precision="highest")
    return add_bias(as_written(columns).T, bias)


def head_by_head(node: Network) -> Network:
    """Run attention heads one at a time, so that each head's scores stay in the CPU's cache.

    The map over the heads becomes a scan with no state.
    """
    if not (isinstance(node, Map) and isinstance(node.dom, Seq)) or node.weight_count:
        return node
    body = node.each.body if isinstance(node.each, Named) else node.each
    if not any(isinstance(part, MatMul) and part.is_of_steps for part in body.parts.values()):
        return node
    heads = Scan(Parallel((Chain((), ()), node.each)), False, ((), node.dom))
    return Graph((heads,), ("heads",), ((0, ((), 0)),), 1, node.dom, node.cod)
