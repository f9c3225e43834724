"""Sliding windows over the spatial axes of an array, and over time."""

import math
from dataclasses import dataclass
from typing import final

from glassfold.core.primitives.families import Move, Rows
from glassfold.core.pytrees import static
from glassfold.core.types import Array, Mismatch, Seq, Type, array_hint, expect_array
from glassfold.core.values import Padded, Value, extent, live_places, select, with_capacity
from glassfold.deferred import jax, jnp


@final
@dataclass(frozen=True)
class Sliding:
    """The size, the stride and the padding (before and after) of a sliding window, on each axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    repeat_edge: bool = False  # pad with the nearest value, which leaves a maximum as it is

    def __post_init__(self) -> None:
        axes = zip(self.size, self.stride, self.padding, strict=True)
        if any(
            min(size, stride) < 1 or min(before, after) < 0
            for size, stride, (before, after) in axes
        ):
            raise ValueError(
                "a window's size and stride must be at least 1, and its padding at least 0"
            )

    def along(self, axis: int) -> "Sliding":
        """Return a copy that slides along `axis` only, with a size of 1 on the other axes."""
        axes = enumerate(zip(self.size, self.stride, self.padding, strict=True))
        size, stride, padding = zip(
            *(settings if i == axis else (1, 1, (0, 0)) for i, settings in axes), strict=True
        )
        return Sliding(size, stride, padding, self.repeat_edge)

    def count(self, axis: int, length: int) -> int:
        return (length + sum(self.padding[axis]) - self.size[axis]) // self.stride[axis] + 1

    def places(self, dom: Type) -> tuple[int, ...]:
        rank = len(self.size)
        if not isinstance(dom, Array) or len(dom.shape) != rank + 1:
            raise Mismatch(f"an Array with {rank + 1} axes, the channels last", array_hint(dom))
        counts = tuple(self.count(axis, length) for axis, length in enumerate(dom.shape[:-1]))
        if min(counts) < 1:
            raise Mismatch(f"room for a window of {' × '.join(map(str, self.size))}")
        return counts

    def windows(self, x: jax.Array) -> jax.Array:
        """Cut a channels-last batch into windows: rows × windows… × window entries × channels."""
        rank, channels = len(self.size), x.shape[-1]
        counts = [self.count(axis, length) for axis, length in enumerate(x.shape[1:-1])]
        if any(map(any, self.padding)):
            mode = "edge" if self.repeat_edge else "constant"
            x = jnp.pad(x, [(0, 0), *self.padding, (0, 0)], mode)
        if self.size == self.stride:  # windows that tile need only a reshape
            x = x[(slice(None), *(slice(n * k) for n, k in zip(counts, self.size, strict=True)))]
            tiles = [n for pair in zip(counts, self.size, strict=True) for n in pair]
            order = [0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1]
            x = x.reshape(len(x), *tiles, channels).transpose(order)
        else:  # one axis at a time, so that most copying is of long runs
            for axis in reversed(range(rank)):
                stride, count = min(self.stride[axis], x.shape[axis + 1]), counts[axis]
                # With the steps within a stride on an axis of their own, no slice has gaps.
                strides = count + (self.size[axis] - 1) // stride
                ends = [
                    (0, strides * stride - n if i == axis + 1 else 0, 0)
                    for i, n in enumerate(x.shape)
                ]
                x = jax.lax.pad(x, jnp.zeros((), x.dtype), ends)
                x = x.reshape(*x.shape[: axis + 1], strides, stride, *x.shape[axis + 2 :])
                lead = (slice(None),) * (axis + 1)
                shifted = [
                    x[(*lead, slice(start // stride, start // stride + count), start % stride)]
                    for start in range(self.size[axis])
                ]
                x = jnp.concatenate(shifted, axis=-1)
        return x.reshape(len(x), *counts, math.prod(self.size), channels)


@final
class Patches(Move):
    """Cuts an array, such as an image, into flattened sliding windows.

    Its type is `Array(positions…, channels) → Array(windows…, window entries, channels)`.
    """

    kind = "patches"
    sliding: Sliding = static()

    @property
    def cod(self) -> Type:
        places = self.sliding.places(self.dom)
        return Array(*places, math.prod(self.sliding.size), expect_array(self.dom).shape[-1])

    def apply(self, x: Value, rows: Rows) -> Value:
        return self.sliding.windows(x)


@final
class Windows(Move):
    """Cuts a sequence into windows of `size` steps. A shorter sequence gives no windows."""

    kind = "windows"
    sliding: Sliding = static()

    @property
    def cod(self) -> Type:
        if not (isinstance(self.dom, Seq) and isinstance(self.dom.item, Array)):
            raise Mismatch("a Seq of Arrays")
        (size,) = self.sliding.size
        return Seq(Array(size, *self.dom.item.shape))

    def apply(self, x: Value, rows: Rows) -> Value:
        (size,) = self.sliding.size
        (stride,) = self.sliding.stride
        (padding,) = self.sliding.padding
        lengths, capacity = x.lengths, extent(x)[1]
        if lengths is None and self.sliding.count(0, capacity) < 1:
            lengths = jnp.full(rows.count, capacity, jnp.int32)
        values = with_capacity(x.values, max(capacity, size - sum(padding)))
        windows = self.sliding.windows(values.reshape(*values.shape[:2], -1))
        windows = windows.reshape(*windows.shape[:3], *values.shape[2:])
        if lengths is None:
            return Padded(windows)
        counts = jnp.maximum((lengths + sum(padding) - size) // stride + 1, 0)
        counts = jnp.where(lengths > 0, counts, 0)
        return Padded(select(live_places(Padded(windows, counts)), windows), counts)
