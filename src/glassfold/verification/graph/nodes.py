"""The nodes of a bound graph. A node's value is a flat array, and its `sources` come before it.

Points and boxes are rows × entries. Coefficients have one more axis in front, of queries.
"""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification.boxes import DOUBLE, Box, Rounding
from glassfold.verification.graph.maps import Map
from glassfold.verification.relaxations import curves, log_softmax, planes
from glassfold.verification.relaxations.axes import Axis
from glassfold.verification.relaxations.derivatives import derivative, value
from glassfold.verification.relaxations.planes import Relaxation

Index = slice | Ints
Pulled = tuple[int, Index | None, Floats]  # coefficients on some entries of a source, or on all
_SPAN = Axis(1)


@dataclass(frozen=True, eq=False)
class Node(abc.ABC):
    sources: tuple[int, ...]
    size: int

    @property
    def work(self) -> int:
        """Roughly what one query costs for one row, in multiplications."""
        return 30 * self.size

    @abc.abstractmethod
    def evaluate(self, xs: Sequence[Floats]) -> Floats: ...

    @abc.abstractmethod
    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        """The coefficients `a` on the value, carried back through its tangent at `xs`."""

    @abc.abstractmethod
    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box: ...


@final
class Input(Node):
    """The first node. Its operand is the graph's input itself."""

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return xs[0]

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        yield from ()

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return rounding.checked(xs[0])


@final
@dataclass(frozen=True, eq=False)
class Constant(Node):
    """Its source is the input, which says only how many rows there are."""

    values: Floats

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return np.broadcast_to(self.values.astype(xs[0].dtype), (*xs[0].shape[:-1], self.size))

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        yield from ()

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        y = self.evaluate([xs[0].lower])
        may_flush = (y != 0) & (abs(y) < rounding.tiny)
        return rounding.checked(Box(y, y).widened(may_flush * rounding.tiny))


class Part(NamedTuple):
    """What a `Gather` copies from one source. An entry that it takes twice is taken in a run."""

    take: Index
    put: Index
    distinct: Index  # the entries taken, once each
    runs: Ints | None  # where each of those starts in `take`, if any is taken twice


@final
@dataclass(frozen=True, eq=False)
class Gather(Node):
    """Entries of other nodes, copied into place."""

    parts: tuple[Part, ...]

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        y = np.empty((*xs[0].shape[:-1], self.size), xs[0].dtype)
        for part, x in zip(self.parts, xs, strict=True):
            y[..., part.put] = x[..., part.take]
        return y

    def gradient(self, a: Floats, xs: Sequence[Floats] = ()) -> Iterator[Pulled]:
        for source, (_, put, distinct, runs) in zip(self.sources, self.parts, strict=True):
            own = a[..., put]
            yield source, distinct, own if runs is None else np.add.reduceat(own, runs, -1)

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return Box(self.evaluate([x.lower for x in xs]), self.evaluate([x.upper for x in xs]))


class Maps(NamedTuple):
    exact: Map  # in float64
    absolute: Map  # with the size of each weight
    native: Map  # in the network's dtype, which is quicker to search in


@final
@dataclass(frozen=True, eq=False)
class Affine(Node):
    """`map(the sum of the sources) + bias`, where each output is a sum of so many `terms`."""

    maps: Maps
    bias: Floats
    bias_size: Floats
    terms: int
    share: float  # the error of an output, as a share of the size of its terms
    divisor: int = 1  # the sum is so much larger before it is divided

    @property
    def work(self) -> int:
        return (30 + self.terms) * self.size

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        x = sum(xs[1:], xs[0])
        return self._map(x).apply(x) + self.bias.astype(x.dtype, copy=False)

    def gradient(self, a: Floats, xs: Sequence[Floats] = ()) -> Iterator[Pulled]:
        pulled = self._map(a).transposed(a)
        return ((source, None, pulled) for source in self.sources)

    def _map(self, x: Floats) -> Map:
        return self.maps.exact if x.dtype == DOUBLE else self.maps.native

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        """`W · centre ± |W| · radius`, widened by what any order of summation can lose."""
        centre = self.evaluate([x.centre for x in xs])
        reaches = [x.radius + self.share * rounding.size(x.magnitude) for x in xs]
        radius = self.maps.absolute.apply(sum(reaches[1:], reaches[0]))
        radius += self.share * self.bias_size
        largest = radius * (self.divisor / self.share)
        return rounding.checked(Box(centre - radius, centre + radius), largest)

    def term_sizes(self, xs: Sequence[Box], rounding: Rounding) -> Floats:
        """For each output, the sum of the sizes of its terms, at most."""
        sizes = [rounding.size(x.magnitude) for x in xs]
        return self.maps.absolute.apply(sum(sizes[1:], sizes[0])) + self.bias_size


class Nonlinear(Node):
    """Its planes have a slope for each entry of each operand."""

    @abc.abstractmethod
    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation: ...

    def spread(self, a: Floats) -> Floats:
        """From the entries of the value to those of an operand that each depends on."""
        return a

    def collected(self, terms: Floats) -> Floats:
        """The transpose of `spread`."""
        return terms


@dataclass(frozen=True, eq=False)
class Entrywise(Nonlinear):
    function: str  # an activation's name


@final
class Activation(Entrywise):
    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return value(self.function, xs[0])

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        yield self.sources[0], None, a * derivative(self.function, xs[0])

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return curves.image(self.function, xs[0], rounding)

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.pointwise(self.function, xs[0], rounding)


def is_relu(node: Node) -> bool:
    """Whether it is linear on each side of 0, so that splitting there makes it exact."""
    return isinstance(node, Entrywise) and node.function in curves.RELU_LIKE


@final
class Product(Nonlinear):
    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return xs[0] * xs[1]

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        return ((source, None, a * x) for source, x in zip(self.sources, xs[::-1], strict=True))

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return planes.product_image(xs[0], xs[1], rounding)

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.mccormick(xs[0], xs[1], rounding)


@dataclass(frozen=True, eq=False)
class Across(Nonlinear):
    """Its operand is `span` equal parts, end to end, and it works across them."""

    span: int

    @property
    def work(self) -> int:
        return 30 * self.size * (self.span if isinstance(self, Max) else 3)

    def parted(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], self.span, -1)


def joined(parts: Floats) -> Floats:
    return parts.reshape(*parts.shape[:-2], -1)


@final
class Max(Across):
    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.parted(xs[0]).max(-2)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        yield self.sources[0], None, self.spread(a) * joined(_SPAN.winner(self.parted(xs[0])))

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return xs[0].mapped(lambda end: self.evaluate([end]))

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.maximum(_SPAN, xs[0].mapped(self.parted))

    def spread(self, a: Floats) -> Floats:
        return np.tile(a, self.span)

    def collected(self, terms: Floats) -> Floats:
        return self.parted(terms).sum(-2)


@final
@dataclass(frozen=True, eq=False)
class Softmax(Across):
    is_log: bool

    def _logs(self, x: Floats) -> Floats:
        return self.parted(x) - log_softmax.total(_SPAN, self.parted(x))

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        logs = joined(self._logs(xs[0]))
        return logs if self.is_log else np.exp(logs)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[Pulled]:
        p = np.exp(self._logs(xs[0]))
        on_logs = self.parted(a) * (1 if self.is_log else p)
        yield self.sources[0], None, joined(on_logs - p * on_logs.sum(-2, keepdims=True))

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        x = xs[0].mapped(self.parted)
        return log_softmax.image(_SPAN, x, self.is_log, rounding).mapped(joined)

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.softmax(_SPAN, xs[0].mapped(self.parted), self.is_log, rounding)
