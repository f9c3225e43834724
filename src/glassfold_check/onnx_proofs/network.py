"""A piecewise-linear network as a graph of affine layers and ReLUs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import OWN_ERROR, Floats, Ints, Rounding
from glassfold_check.kernel.nodes import Activation, Affine


class Dense(Affine):
    """Multiplies each row of its operand by one matrix."""


class Add(Affine):
    """Adds each pair of entries of its operand."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(Affine):
    """Gives `(x − mean) · weight + shift`, in that arrangement or multiplied out."""

    mean: Floats
    shift: Floats

    @cached_property
    def constant_error(self) -> Floats:
        product = abs(self.mean * self.weight.ravel())
        size = product + abs(self.shift) * (product > 0)
        return super().constant_error + (self.rounding.share(self.roundings + 2) + OWN_ERROR) * size


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Affine):
    """Its weight is the window's axes × input channels × output channels. It gives pictures of
    the `shape` count × places × channels, and reads as many whose places are `places`."""

    shape: tuple[int, ...]
    places: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    def _padded(self, pictures: int) -> tuple[Floats, Floats]:
        """Return padded pictures of zeros, and the view of them that is not padding."""
        axes = [*zip(self.places, self.pads, strict=True)]
        whole = np.zeros((pictures, *(n + sum(pad) for n, pad in axes), self.weight.shape[-2]))
        return whole, whole[:, *(slice(pad[0], pad[0] + n) for n, pad in axes)]

    def _taps(self, padded: Floats) -> Iterator[tuple[tuple[int, ...], Floats]]:
        """Yield each position in the window, with the view of what it reads for every output."""
        window = self.weight.shape[:-2]
        for tap in itertools.product(*map(range, window)):
            axes = zip(tap, padded.shape[1:-1], window, self.strides, strict=True)
            yield tap, padded[:, *(slice(t, n - w + t + 1, step) for t, n, w, step in axes)]

    def apply(self, weight: Floats, x: Floats) -> Floats:
        padded, inside = self._padded(x.size // x.shape[-1] * self.shape[0])
        inside[...] = x.reshape(inside.shape)
        y = sum(read.reshape(-1, read.shape[-1]) @ weight[tap] for tap, read in self._taps(padded))
        return np.reshape(y, (*x.shape[:-1], -1))

    def transposed(self, weight: Floats, a: Floats) -> Floats:
        padded, inside = self._padded(a.size // len(self) * self.shape[0])
        rows = a.reshape(-1, weight.shape[-1])
        for tap, read in self._taps(padded):
            read += (rows @ weight[tap].T).reshape(read.shape)
        return inside.reshape(*a.shape[:-1], -1)


class Tensor(NamedTuple):
    """An input or an output of a network."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Network:
    """Each layer of ReLUs reads the whole of one affine layer, which no other such layer reads.
    The entries of those affine layers, end to end, are the *units*."""

    graph: Graph
    output_ids: Ints
    dtype: np.dtype[Any]
    input_tensors: list[Tensor]
    output_tensors: list[Tensor]

    @property
    def inputs(self) -> int:
        return len(self.graph.domain)

    @property
    def outputs(self) -> int:
        return len(self.output_ids)

    @cached_property
    def sources(self) -> dict[int, int]:
        """For each layer of ReLUs, the layer that it reads."""
        nodes = enumerate(self.graph.nodes)
        return {i: self.graph.node_of(x.operands[0][0]) for i, x in nodes if type(x) is Activation}

    @cached_property
    def units_of(self) -> dict[int, slice]:
        """For each layer that ReLUs read, in order, its place among the units."""
        read = sorted(self.sources.values())
        ends = itertools.accumulate((len(self.graph.nodes[i]) for i in read), initial=0)
        return {i: slice(*pair) for i, pair in zip(read, itertools.pairwise(ends), strict=True)}

    @cached_property
    def entries(self) -> Ints:
        """The ids of the inputs, and then of the units."""
        return np.r_[: self.inputs, *map(self.graph.span, self.units_of)]

    def in_float64(self) -> "Network":
        """Return the network with so little rounding that it stands for exact arithmetic."""
        graph = Graph(self.graph.domain, Rounding.of(np.float64))
        for node in self.graph.nodes[1:]:
            graph.add(replace(node, rounding=graph.nodes[0].rounding))
        return replace(self, graph=graph, dtype=np.dtype(np.float64))
