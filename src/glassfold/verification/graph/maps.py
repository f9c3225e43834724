"""The linear maps of a bound graph. Each acts on the last axis, whatever axes lead it."""

import abc
import functools
import itertools
import math
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glassfold.ndarrays import Floats

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Map(abc.ABC):
    weight: Floats

    @abc.abstractmethod
    def apply(self, x: Floats) -> Floats: ...

    @abc.abstractmethod
    def transposed(self, a: Floats) -> Floats: ...


@final
class Identity(Map):
    def apply(self, x: Floats) -> Floats:
        return x

    transposed = apply  # type: ignore[assignment]


@final
class Diagonal(Map):
    def apply(self, x: Floats) -> Floats:
        return x * self.weight

    transposed = apply  # type: ignore[assignment]


@final
class Total(Map):
    """The sum of equal parts that lie end to end. `weight` has the same number for each."""

    def apply(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], len(self.weight), -1).sum(-2) * self.weight[0]

    def transposed(self, a: Floats) -> Floats:
        return np.tile(a * self.weight[0], len(self.weight))


@final
class Matrix(Map):
    """The same matrix on each run of entries that is as long as its rows."""

    def apply(self, x: Floats) -> Floats:
        return (x.reshape(-1, self.weight.shape[1]) @ self.weight.T).reshape(*x.shape[:-1], -1)

    def transposed(self, a: Floats) -> Floats:
        return (a.reshape(-1, len(self.weight)) @ self.weight).reshape(*a.shape[:-1], -1)


@final
@dataclass(frozen=True, eq=False)
class Convolution(Map):
    """`weight` is groups × window… × inputs × outputs, with the channels of one group."""

    places: Sizes
    stride: Sizes
    padding: Padding

    @functools.cached_property
    def counts(self) -> Sizes:
        axes = zip(self.places, self.padding, self.weight.shape[1:-2], self.stride, strict=True)
        return tuple((n + sum(pad) - size) // stride + 1 for n, pad, size, stride in axes)

    def apply(self, x: Floats) -> Floats:
        groups, *_, inputs, _ = self.weight.shape
        pictures = x.reshape(-1, *self.places, groups, inputs)
        y = _slid(pictures, self.weight, self.stride, self.padding)
        return y.reshape(*x.shape[:-1], -1)

    def transposed(self, a: Floats) -> Floats:
        """A convolution too, of stride 1, whose outputs are the places within one stride."""
        groups, *_, inputs, outputs = self.weight.shape
        rank, kernel = len(self.places), self._flipped
        margins = tuple((size - 1, size - 1) for size in kernel.shape[1:-2])
        blocks = _slid(a.reshape(-1, *self.counts, groups, outputs), kernel, (1,) * rank, margins)
        counts = blocks.shape[1 : rank + 1]
        blocks = blocks.reshape(-1, *counts, groups, *self.stride, inputs)
        woven = itertools.chain(*((axis + 1, rank + axis + 2) for axis in range(rank)))
        whole = blocks.transpose(0, *woven, rank + 1, -1)
        whole = whole.reshape(len(whole), *np.multiply(counts, self.stride), -1)
        kept = [slice(pad[0], pad[0] + n) for pad, n in zip(self.padding, self.places, strict=True)]
        whole = whole[(slice(None), *kept)]
        unread = [(0, n - has) for n, has in zip(self.places, whole.shape[1:-1], strict=True)]
        return _padded(whole, tuple(unread)).reshape(*a.shape[:-1], -1)

    @functools.cached_property
    def _flipped(self) -> Floats:
        groups, *window, inputs, outputs = self.weight.shape
        spans = [-(-size // stride) for size, stride in zip(window, self.stride, strict=True)]
        missing = np.multiply(spans, self.stride) - window
        taps = _padded(self.weight, tuple((0, int(n)) for n in missing))
        pairs = itertools.chain(*zip(spans, self.stride, strict=True))
        steps = range(1, 2 * len(spans), 2)
        taps = np.flip(taps.reshape(groups, *pairs, inputs, outputs), tuple(steps))
        taps = taps.transpose(0, *steps, -1, *(axis + 1 for axis in steps), -2)
        return np.ascontiguousarray(taps.reshape(groups, *spans, outputs, -1))


def _padded(x: Floats, padding: Padding) -> Floats:
    """With zeros around the axes after the first."""
    if not any(map(any, padding)):
        return x
    sizes = x.shape[1 : len(padding) + 1]
    grown = (n + sum(pad) for n, pad in zip(sizes, padding, strict=True))
    whole = np.zeros((len(x), *grown, *x.shape[len(padding) + 1 :]), x.dtype)
    inside = (slice(pad[0], pad[0] + n) for n, pad in zip(sizes, padding, strict=True))
    whole[(slice(None), *inside)] = x
    return whole


def _slid(x: Floats, kernel: Floats, stride: Sizes, padding: Padding) -> Floats:
    """Windows times a matrix: rows × places… × groups × channels, in and out."""
    (groups, *window, _, outputs), axes = kernel.shape, tuple(range(1, len(stride) + 1))
    views = sliding_window_view(_padded(x, padding), window, axes)  # type: ignore[call-overload]
    views = views[(slice(None), *(slice(None, None, step) for step in stride))]
    lead = views.shape[: len(stride) + 1]
    taps = range(len(lead) + 2, views.ndim)
    windows = views.transpose(len(lead), 0, *axes, *taps, len(lead) + 1)
    y = windows.reshape(groups, math.prod(lead), -1) @ kernel.reshape(groups, -1, outputs)
    return y.swapaxes(0, 1).reshape(*lead, groups, outputs)
