"""The linear maps of a flat graph's affine nodes. Each acts on the last axis of an array."""

import abc
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast, final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from glassfold.flat_graph.products import TiledProduct
from glassfold.ndarrays import Floats

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class LinearMap(abc.ABC):
    weight: Floats

    @abc.abstractmethod
    def apply(self, x: Floats) -> Floats: ...

    @abc.abstractmethod
    def transposed(self, a: Floats) -> Floats: ...

    @functools.cached_property
    def by_sign(self) -> tuple["LinearMap", "LinearMap"]:
        """The map of the positive weights alone, and that of the negative ones."""
        rising, falling = np.maximum(self.weight, 0), np.minimum(self.weight, 0)
        return replace(self, weight=rising), replace(self, weight=falling)

    def run(self, x: Floats, bias: Floats) -> Floats:
        """Apply the map to some rows and add a bias, so that a row's result does not depend on its
        batch."""
        return self.apply(x) + bias

    def run_transposed(self, a: Floats) -> Floats:
        """Apply the transpose to some rows, likewise."""
        return self.transposed(a)


@final
class IdentityMap(LinearMap):
    def apply(self, x: Floats) -> Floats:
        return x

    transposed = apply  # type: ignore[assignment]


@final
class Diagonal(LinearMap):
    def apply(self, x: Floats) -> Floats:
        return x * self.weight

    transposed = apply  # type: ignore[assignment]


@final
class Total(LinearMap):
    """Cuts a vector into equal chunks, and gives their elementwise sum or mean. `weight` repeats
    one factor, 1 or 1 / chunks, once for each chunk."""

    def apply(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], len(self.weight), -1).sum(-2) * self.weight[0]

    def transposed(self, a: Floats) -> Floats:
        return np.tile(a * self.weight[0], len(self.weight))

    def run(self, x: Floats, bias: Floats) -> Floats:
        terms = x.reshape(len(x), len(self.weight), -1).swapaxes(1, 2)
        return self.of_runs(terms) + bias

    def of_runs(self, terms: Floats) -> Floats:
        """Return the result for some rows in which the terms of each sum are side by side."""
        sums = self._product(terms.reshape(-1, len(self.weight)))
        return sums.reshape(len(terms), -1) * self.weight[0]

    @functools.cached_property
    def _product(self) -> TiledProduct:
        return TiledProduct.of(np.ones_like(self.weight)[None, :, None])


class Matrix(LinearMap):
    """A dense layer's linear map. It cuts a vector into chunks as long as a row of `weight`, and
    multiplies each chunk by that matrix."""

    def apply(self, x: Floats) -> Floats:
        return (x.reshape(-1, self.weight.shape[1]) @ self.weight.T).reshape(*x.shape[:-1], -1)

    def transposed(self, a: Floats) -> Floats:
        return (a.reshape(-1, len(self.weight)) @ self.weight).reshape(*a.shape[:-1], -1)

    def run(self, x: Floats, bias: Floats) -> Floats:
        return _with_bias(self._product(x.reshape(-1, self.weight.shape[1])), bias)

    @functools.cached_property
    def _product(self) -> TiledProduct:
        return TiledProduct.of(self.weight.T[None])

    def run_transposed(self, a: Floats) -> Floats:
        return self._transpose(a.reshape(-1, len(self.weight))).reshape(len(a), -1)

    @functools.cached_property
    def _transpose(self) -> TiledProduct:
        return TiledProduct.of(self.weight[None])


def _with_bias(y: Floats, bias: Floats) -> Floats:
    """Add a bias to chunks × groups × outputs, and give each row's chunks end to end."""
    y = np.ascontiguousarray(y).reshape(-1, bias.size)
    y += bias
    return y


@final
class Sparse(Matrix):
    """A matrix that is nearly all zeros."""

    @functools.cached_property
    def _nonzero(self) -> Any:
        from scipy.sparse import csr_array  # slow to import, and seldom needed

        return csr_array(self.weight)

    def apply(self, x: Floats) -> Floats:
        """Multiply by the sparse matrix. As in a dense product, 0 times ∞ or NaN gives NaN."""
        runs = x.reshape(-1, self.weight.shape[1])
        y = (self._nonzero @ runs.T).T + (0 * runs).sum(1, keepdims=True)
        return y.reshape(*x.shape[:-1], -1)

    def transposed(self, a: Floats) -> Floats:
        runs = a.reshape(-1, len(self.weight))
        return np.ascontiguousarray((self._nonzero.T @ runs.T).T).reshape(*a.shape[:-1], -1)

    run, run_transposed = LinearMap.run, LinearMap.run_transposed  # SciPy adds terms in turn


@final
@dataclass(frozen=True, eq=False)
class Convolution(LinearMap):
    """A convolution, whose `weight` is groups × window axes × a group's input channels × its output
    channels."""

    places: Sizes
    stride: Sizes
    padding: Padding

    @functools.cached_property
    def counts(self) -> Sizes:
        axes = zip(self.places, self.padding, self.weight.shape[1:-2], self.stride, strict=True)
        return tuple((n + sum(pad) - size) // stride + 1 for n, pad, size, stride in axes)

    @functools.cached_property
    def is_blockwise(self) -> bool:
        """Whether it only multiplies each group of channels by a matrix."""
        return math.prod((*self.places, *self.counts, *self.weight.shape[1:-2])) == 1 and not any(
            map(any, self.padding)
        )

    def cropped(self, places: Sizes, padding: Padding) -> "Convolution":
        """Return the same convolution on a picture of another size."""
        if (places, padding) not in self._crops:
            self._crops[places, padding] = replace(self, places=places, padding=padding)
        return self._crops[places, padding]

    @functools.cached_property
    def _crops(self) -> dict[tuple[Sizes, Padding], "Convolution"]:
        return {}

    def _windows(self, x: Floats) -> Floats:
        groups, *window, inputs, _ = self.weight.shape
        pictures = _zero_pad(x.reshape(-1, *self.places, groups, inputs), self.padding)
        return _unroll(pictures, window, self.stride)

    @property
    def _kernel(self) -> Floats:
        return self.weight.reshape(len(self.weight), -1, self.weight.shape[-1])

    @functools.cached_property
    def _product(self) -> TiledProduct:
        return TiledProduct.of(self._kernel)

    def apply(self, x: Floats) -> Floats:
        return (self._windows(x) @ self._kernel).swapaxes(0, 1).reshape(*x.shape[:-1], -1)

    def run(self, x: Floats, bias: Floats) -> Floats:
        windows = x if self.is_blockwise else self._windows(x).swapaxes(0, 1)
        width = self.weight.size // self.weight.shape[-1]
        return _with_bias(self._product(windows.reshape(-1, width)), bias)

    def run_transposed(self, a: Floats) -> Floats:
        if not self.is_blockwise:
            return self.transposed(a)
        width = len(self.weight) * self.weight.shape[-1]
        return self._transpose(a.reshape(-1, width)).reshape(len(a), -1)

    @functools.cached_property
    def _transpose(self) -> TiledProduct:
        return TiledProduct.of(self._kernel.swapaxes(1, 2))

    def transposed(self, a: Floats) -> Floats:
        """Apply the transposed convolution. The input positions are grouped into blocks of one
        stride each, so that it is a convolution of stride 1 from the outputs to the blocks."""
        pictures = a.reshape(-1, *self.counts, *self._taps.shape[-3:-1])
        blocks = self._gathered(pictures) if self._gathering else self._scattered(pictures)
        counts, rank = blocks.shape[2:-1], len(self.places)
        blocks = blocks.reshape(*blocks.shape[:-1], *self.stride, -1)
        woven = itertools.chain(*((axis + 2, axis + rank + 2) for axis in range(rank)))
        whole = blocks.transpose(1, *woven, 0, -1)
        whole = whole.reshape(len(pictures), *map(operator.mul, counts, self.stride), -1)
        starts = (pad[0] % step for pad, step in zip(self.padding, self.stride, strict=True))
        whole = whole[:, *(slice(s, s + n) for s, n in zip(starts, self.places, strict=True))]
        unread = [(0, n - has) for n, has in zip(self.places, whole.shape[1:-1], strict=True)]
        return _zero_pad(whole, tuple(unread)).reshape(*a.shape[:-1], -1)

    @functools.cached_property
    def _blocks(self) -> list[range]:
        """Along each axis, the blocks that hold inputs, counted from the start of the padding."""
        axes = zip(self.places, self.padding, self.stride, strict=True)
        return [range(pad[0] // step, -(-(pad[0] + n) // step)) for n, pad, step in axes]

    @functools.cached_property
    def _gathering(self) -> tuple[Padding, Floats] | None:
        """The padding and the kernel with which each block can read its window of outputs, in one
        product. None if the windows would be mostly padding."""
        (*spans, groups, _, block), rank = self._taps.shape, len(self.places)
        axes = zip(self._blocks, spans, self.counts, strict=True)
        padding = tuple((span - 1 - at.start, at.stop - count) for at, span, count in axes)
        if np.min(padding) < 0 or math.prod(map(len, self._blocks)) > 1.6 * math.prod(self.counts):
            return None
        flipped = np.flip(self._taps, tuple(range(rank)))
        return padding, np.moveaxis(flipped, rank, 0).reshape(groups, -1, block)

    def _gathered(self, pictures: Floats) -> Floats:
        padding, kernel = cast(tuple[Padding, Floats], self._gathering)
        windows = _unroll(_zero_pad(pictures, padding), self._taps.shape[:-3], (1,) * len(padding))
        return (windows @ kernel).reshape(len(kernel), len(pictures), *map(len, self._blocks), -1)

    def _scattered(self, pictures: Floats) -> Floats:
        """Let each part of the kernel add to a slice of the blocks."""
        *spans, groups, outputs, block = self._taps.shape
        by_group = pictures.reshape(-1, groups, outputs).swapaxes(0, 1)
        counts = [count + span - 1 for count, span in zip(self.counts, spans, strict=True)]
        blocks = np.zeros((groups, len(pictures), *counts, block), pictures.dtype)
        for tap in itertools.product(*map(range, spans)):
            reached = blocks[:, :, *map(slice, tap, map(operator.add, tap, self.counts))]
            reached += (by_group @ self._taps[tap]).reshape(reached.shape)
        return blocks[:, :, *(slice(at.start, None) for at in self._blocks)]

    @functools.cached_property
    def _taps(self) -> Floats:
        """The kernel cut into blocks of one stride each, for the transposed convolution. Its shape
        is blocks along each window axis × groups × output channels × inputs in one block."""
        groups, *window, inputs, outputs = self.weight.shape
        spans = [-(-size // stride) for size, stride in zip(window, self.stride, strict=True)]
        missing = np.multiply(spans, self.stride) - window
        taps = _zero_pad(self.weight, tuple((0, int(n)) for n in missing))
        pairs = itertools.chain(*zip(spans, self.stride, strict=True))
        steps = range(1, 2 * len(spans), 2)
        taps = taps.reshape(groups, *pairs, inputs, outputs)
        taps = taps.transpose(*steps, 0, -1, *(axis + 1 for axis in steps), -2)
        return np.ascontiguousarray(taps.reshape(*spans, groups, outputs, -1))


def _unroll(pictures: Floats, window: Sequence[int], stride: Sizes) -> Floats:
    """Unroll the windows (im2col) of rows × spatial axes × groups × channels. The result is groups
    × the windows of all rows × a window's entries."""
    (rows, *places, groups, channels), (row, *steps, group, channel) = (
        pictures.shape,
        pictures.strides,
    )
    counts = [(n - size) // step + 1 for n, size, step in zip(places, window, stride, strict=True)]
    strides = group, row, *map(operator.mul, steps, stride), *steps, channel
    views = as_strided(
        pictures, (groups, rows, *counts, *window, channels), strides, writeable=False
    )
    return views.reshape(groups, -1, math.prod(window) * channels)


def _zero_pad(x: Floats, padding: Padding) -> Floats:
    """Pad the axes after the first with zeros."""
    if not any(map(any, padding)):
        return x
    sizes = x.shape[1 : len(padding) + 1]
    grown = (n + sum(pad) for n, pad in zip(sizes, padding, strict=True))
    whole = np.zeros((len(x), *grown, *x.shape[len(padding) + 1 :]), x.dtype)
    inside = (slice(pad[0], pad[0] + n) for n, pad in zip(sizes, padding, strict=True))
    whole[(slice(None), *inside)] = x
    return whole
