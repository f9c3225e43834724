"""The affine primitives that only move numbers about."""

from typing import final

import numpy as np

from glassfold.core.primitives.affine import joint_shape
from glassfold.core.primitives.families import Move, Rows, without_axis
from glassfold.core.pytrees import static
from glassfold.core.types import (
    Array,
    Mismatch,
    Seq,
    Token,
    Tree,
    Type,
    expect_array,
    expect_arrays,
    expect_seq,
)
from glassfold.core.values import (
    Fixed,
    Padded,
    Value,
    extent,
    lengths_of,
    live_places,
    select,
    with_capacity,
)
from glassfold.deferred import jax, jnp


def _with_axis_size(shape: tuple[int, ...], axis: int, size: int) -> Array:
    return Array(*shape[:axis], size, *shape[axis + 1 :])


@final
class Concat(Move):
    kind = "concat"
    axis: int = static()

    @property
    def cod(self) -> Type:
        shapes = [expect_array(part, self.axis + 1).shape for part in expect_arrays(self.dom)]
        if len({_with_axis_size(shape, self.axis, 1) for shape in shapes}) > 1:
            raise Mismatch(f"Arrays whose shapes differ only on axis {self.axis}")
        return _with_axis_size(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))

    def apply(self, x: Value, rows: Rows) -> Value:
        return jnp.concatenate(x, self.axis + 1)


@final
class Take(Move):
    """Selects the entries at `positions` along an axis: a slice, or any other selection."""

    kind = "take"
    positions: Fixed = static()
    axis: int = static()

    @property
    def cod(self) -> Type:
        shape, positions = expect_array(self.dom, self.axis + 1).shape, self.positions.array
        if not positions.size or positions.min() < 0 or positions.max() >= shape[self.axis]:
            raise Mismatch(f"an Array that has the positions asked for on axis {self.axis}")
        return _with_axis_size(shape, self.axis, positions.size)

    def apply(self, x: Value, rows: Rows) -> Value:
        positions = self.positions.array
        if np.all(np.diff(positions) == 1):
            start, stop = int(positions[0]), int(positions[-1]) + 1
            return jax.lax.slice_in_dim(x, start, stop, axis=self.axis + 1)
        return jnp.take(x, positions.astype(np.int32), self.axis + 1, mode="clip")


@final
class Reshape(Move):
    kind = "reshape"
    shape: tuple[int, ...] = static()

    @property
    def cod(self) -> Type:
        cod = Array(*self.shape)
        if expect_array(self.dom).size != cod.size:
            raise Mismatch(f"an Array of {cod.size} numbers")
        return cod

    def apply(self, x: Value, rows: Rows) -> Value:
        return x.reshape(rows.count, *self.shape)


@final
class Broadcast(Move):
    kind = "broadcast"
    shape: tuple[int, ...] = static()

    @property
    def cod(self) -> Type:
        if joint_shape(expect_array(self.dom).shape, self.shape) != self.shape:
            raise Mismatch(f"an Array that broadcasts to {self.shape}")
        return Array(*self.shape)

    def apply(self, x: Value, rows: Rows) -> Value:
        x = x.reshape(rows.count, *[1] * (len(self.shape) + 1 - x.ndim), *x.shape[1:])
        return jnp.broadcast_to(x, (rows.count, *self.shape))


@final
class AsSeq(Move):
    """Reads an array's first axis as time: `Array(n, …) → Seq(Array(…))`."""

    kind = "as_seq"

    @property
    def cod(self) -> Type:
        return Seq(Array(*expect_array(self.dom, least_rank=1).shape[1:]))

    def apply(self, x: Value, rows: Rows) -> Value:
        return Padded(x)


@final
class AsArray(Move):
    """Stacks a sequence of exactly `length` arrays into one array. Another length gives NaN."""

    kind = "as_array"
    length: int = static()

    @property
    def cod(self) -> Type:
        return Array(self.length, *without_axis(self.dom, None).shape)

    def apply(self, x: Value, rows: Rows) -> Value:
        values = with_capacity(x.values, self.length)
        if x.lengths is None and extent(x)[1] == self.length:
            return values
        return select(lengths_of(x) == self.length, values, jnp.full_like(values, np.nan))


@final
class Zip(Move):
    """Zips sequences into one sequence of tuples, as long as the shortest."""

    kind = "zip"

    @property
    def cod(self) -> Type:
        parts = self.dom if isinstance(self.dom, tuple) else ()
        items = tuple(part.item for part in parts if isinstance(part, Seq))
        if not parts or len(items) < len(parts):
            raise Mismatch("a tuple of Seqs")
        return Seq(items)

    def apply(self, x: Value, rows: Rows) -> Value:
        capacity = min(extent(part)[1] for part in x)
        values = with_capacity(tuple(part.values for part in x), capacity)
        if all(part.lengths is None for part in x):
            return Padded(values)
        lengths = jnp.stack([lengths_of(part) for part in x]).min(0)
        return Padded(select(live_places(Padded(values, lengths)), values), lengths)


@final
class ItemAt(Move):
    """Takes the item at one position of a sequence. A sequence that is too short gives zeros.

    If `count` is given, the item gets the type `Token(count)`. A later embedding gives NaN for a
    token outside that range.
    """

    kind = "step"
    position: int = static()
    count: int | None = static(default=None)

    @property
    def cod(self) -> Type:
        item = expect_seq(self.dom).item
        return Token(self.count) if self.count and isinstance(item, Token) else item

    def apply(self, x: Value, rows: Rows) -> Value:
        values = with_capacity(x.values, max(extent(x)[1], self.position + 1))
        return jax.tree.map(lambda leaf: leaf[:, self.position], values)


@final
class Positions(Move):
    """Gives each step's position in a sequence as a `Token(count)`.

    A later embedding gives NaN for a position of `count` or more.
    """

    kind = "positions"
    count: int = static()

    @property
    def cod(self) -> Type:
        expect_seq(self.dom)
        return Seq(Token(self.count))

    def apply(self, x: Value, rows: Rows) -> Value:
        places = jax.lax.broadcasted_iota(jnp.int32, extent(x), 1)
        return Padded(select(live_places(x), places), x.lengths)


@final
class Root(Move):
    """Takes the item at a tree's root."""

    kind = "root"

    @property
    def cod(self) -> Type:
        if not isinstance(self.dom, Tree):
            raise Mismatch("a Tree")
        return self.dom.item

    def apply(self, x: Value, rows: Rows) -> Value:
        row, last = jnp.arange(rows.count, dtype=jnp.int32), jnp.maximum(lengths_of(x) - 1, 0)
        return jax.tree.map(lambda leaf: leaf[row, last], x.values)
