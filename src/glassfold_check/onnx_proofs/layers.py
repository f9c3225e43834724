"""A piecewise-linear network as a list of affine layers and ReLUs, each of which gives a vector.

Arrays have the entries of a layer last, and any number of axes before them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(eq=False)
class Layer:
    """The first layer, the input, is of this class itself."""

    sources: tuple[int, ...]  # the earlier layers that it reads
    size: int


class Relu(Layer):
    pass


@dataclass(eq=False)
class Take(Layer):
    """Copies some entries of its sources, which are laid end to end. It rounds nothing."""

    places: Array


@dataclass(eq=False)
class Affine(Layer):
    """Gives `weight` applied to the sum of its sources, plus `bias`."""

    weight: Array
    bias: Array
    roundings: ClassVar[int] = 4  # of one term: its weight, its product, a division or a factor

    def apply(self, weight: Array, x: Array) -> Array:
        return x * weight

    def transposed(self, a: Array) -> Array:
        """Return the `b` for which `a · apply(weight, x)` is `b · x`."""
        return a * self.weight

    @cached_property
    def bias_size(self) -> Array:
        return abs(self.bias)


class Add(Affine):
    """The sum of two layers. Its weight is 1, and its bias 0."""

    roundings = 0


@dataclass(eq=False)
class Scale(Affine):
    """Gives `(x − mean) · weight + shift`, in that arrangement or multiplied out."""

    mean: Array
    shift: Array
    roundings = 7  # in a batch norm, the weight comes of a sum, a root and a quotient

    @cached_property
    def bias_size(self) -> Array:
        return abs(self.shift) + abs(self.mean * self.weight)


class Dense(Affine):
    """Cuts a vector into rows, and multiplies each by a matrix of inputs × outputs."""

    def apply(self, weight: Array, x: Array) -> Array:
        return (x.reshape(-1, len(weight)) @ weight).reshape(*x.shape[:-1], -1)

    def transposed(self, a: Array) -> Array:
        return (a.reshape(-1, self.weight.shape[1]) @ self.weight.T).reshape(*a.shape[:-1], -1)


@dataclass(eq=False)
class Convolution(Affine):
    """Its weight is the window's axes × input channels × output channels. It gives pictures of
    the `shape` count × places × channels, and reads as many whose places are `places`."""

    shape: tuple[int, ...]
    places: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    def _padded(self, pictures: int) -> tuple[Array, Array]:
        """Return padded pictures of zeros, and the view of them that is not padding."""
        axes = [*zip(self.places, self.pads, strict=True)]
        whole = np.zeros((pictures, *(n + sum(pad) for n, pad in axes), self.weight.shape[-2]))
        return whole, whole[:, *(slice(pad[0], pad[0] + n) for n, pad in axes)]

    def _taps(self, padded: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield each position in the window, with the view of what it reads for every output."""
        window = self.weight.shape[:-2]
        for tap in itertools.product(*map(range, window)):
            axes = zip(tap, padded.shape[1:-1], window, self.strides, strict=True)
            yield tap, padded[:, *(slice(t, n - w + t + 1, step) for t, n, w, step in axes)]

    def apply(self, weight: Array, x: Array) -> Array:
        padded, inside = self._padded(x.size // x.shape[-1] * self.shape[0])
        inside[...] = x.reshape(inside.shape)
        windows = np.concatenate([read for _, read in self._taps(padded)], -1)
        y = windows.reshape(-1, windows.shape[-1]) @ weight.reshape(-1, weight.shape[-1])
        return y.reshape(*x.shape[:-1], -1)

    def transposed(self, a: Array) -> Array:
        padded, inside = self._padded(a.size // self.size * self.shape[0])
        rows = a.reshape(-1, self.weight.shape[-1])
        for tap, read in self._taps(padded):
            read += (rows @ self.weight[tap].T).reshape(read.shape)
        return inside.reshape(*a.shape[:-1], -1)


@dataclass(eq=False)
class Network:
    """Its last layer is its outputs. The source of each ReLU is an affine layer, which no other
    ReLU reads. The entries of those layers, end to end, are the *units*."""

    layers: list[Layer]
    dtype: np.dtype[Any]
    input_shapes: list[tuple[int, ...]]
    output_shapes: list[tuple[int, ...]]

    @property
    def inputs(self) -> int:
        return self.layers[0].size

    @property
    def outputs(self) -> int:
        return self.layers[-1].size

    @cached_property
    def entries(self) -> int:
        return sum(layer.size for layer in self.layers)

    @cached_property
    def units_of(self) -> dict[int, slice]:
        """For each layer that a ReLU reads, in order, its place among the units."""
        read = sorted(layer.sources[0] for layer in self.layers if isinstance(layer, Relu))
        ends = itertools.pairwise([0, *itertools.accumulate(self.layers[i].size for i in read)])
        return {i: slice(*pair) for i, pair in zip(read, ends, strict=True)}

    @cached_property
    def units(self) -> int:
        return sum(self.layers[i].size for i in self.units_of)
