"""The operations of a flat graph. Each computes a vector from the earlier nodes in its `sources`.

Values and their bounds are rows × entries. The coefficients of a backward pass have one more axis
in front, with a place for each query (a linear function that is being bounded).
"""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, final

import numpy as np

from glassfold.flat_graph import sums
from glassfold.flat_graph.activations import ScalarFunction
from glassfold.flat_graph.boxes import DOUBLE, Box, Numbers, Rounding
from glassfold.flat_graph.linear_maps import Diagonal, IdentityMap, LinearMap, Matrix, Total
from glassfold.flat_graph.multipliers import max_multipliers, rescale, softmax_multipliers
from glassfold.flat_graph.relaxations import curves, log_softmax, planes
from glassfold.flat_graph.relaxations.axes import Axis
from glassfold.flat_graph.relaxations.planes import Relaxation
from glassfold.flat_graph.relaxations.scalings import RESCALING_TERMS, TERM_ROUNDINGS
from glassfold.ndarrays import Floats, Ints

Index = slice | Ints
LinearTerm = tuple[int, Index | None, Floats]  # coefficients on some entries of a source, or on all
_SPAN = Axis(1)
_FEW_TERMS = 8  # in a sum, which are not worth counting


class Evaluated(NamedTuple):
    """An operation's operands and its value, in one run of the graph."""

    xs: Sequence[Floats]
    y: Floats


@dataclass(frozen=True, eq=False)
class Step(abc.ABC):
    """A node that can be run and explained. A schedule's nodes need do no more."""

    sources: tuple[int, ...]
    size: int
    is_affine: ClassVar[bool] = False  # then its multipliers are the same at every point

    @abc.abstractmethod
    def run(self, xs: Sequence[Floats]) -> Floats:
        """Evaluate the node for a prediction, so that a row's result does not depend on its
        batch."""

    @abc.abstractmethod
    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        """Backpropagate DeepLIFT's multipliers `a` to the source nodes, through a linear map that
        takes the change in the operands to the change in the output. The baseline may have one row
        for all the points."""


class Operation(Step):
    is_forest: ClassVar[bool] = False

    @property
    def work(self) -> int:
        """The rough number of multiplications that CROWN needs to pass one linear function back
        through this node, for one row."""
        return 30 * self.size

    @abc.abstractmethod
    def evaluate(self, xs: Sequence[Floats]) -> Floats: ...

    def run(self, xs: Sequence[Floats]) -> Floats:
        return self.evaluate(xs)

    def _run_in_float64(self, xs: Sequence[Floats]) -> Floats:
        """Evaluate the node on contiguous float64 copies, so that NumPy always takes the same loop,
        and round the result back to the operands' dtype."""
        return self.evaluate([x.astype(DOUBLE, "C") for x in xs]).astype(xs[0].dtype, copy=False)

    @abc.abstractmethod
    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        """Given the gradient `a` with respect to this node's output, yield the gradient with
        respect to each node that it reads."""

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        """For an affine node they are the gradient."""
        return self.gradient(a, point.xs)

    @abc.abstractmethod
    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box: ...


@final
class InputOp(Operation):
    """The first node. Its operand is the graph's input itself."""

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return xs[0]

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield from ()

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return rounding.checked(xs[0])


@final
@dataclass(frozen=True, eq=False)
class ConstantOp(Operation):
    """A node that gives a constant array. It reads the graph's input only to count the rows."""

    values: Floats

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return np.broadcast_to(self.values.astype(xs[0].dtype), (*xs[0].shape[:-1], self.size))

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield from ()

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        y = self.evaluate([xs[0].lower])
        may_flush = (y != 0) & (abs(y) < rounding.tiny)
        return rounding.checked(Box(y, y).widened(may_flush * rounding.tiny))


class GatherPart(NamedTuple):
    """The indices of the entries that a gather node copies from one source node (`take`), and of
    their places in its output (`put`). Repeats of an index in `take` are adjacent."""

    take: Index
    put: Index
    distinct: Index  # the entries taken, once each
    runs: Ints | None  # where each of those starts in `take`, if any is taken twice


def _columns(x: Floats, at: Index) -> Floats:
    return x[:, at] if type(at) is slice else x.take(at, 1)


@final
@dataclass(frozen=True, eq=False)
class GatherOp(Operation):
    """A node that selects, reorders and concatenates entries of other nodes."""

    parts: tuple[GatherPart, ...]
    is_affine = True

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        y = np.empty((*xs[0].shape[:-1], self.size), xs[0].dtype)
        for part, x in zip(self.parts, xs, strict=True):
            y[..., part.put] = x[..., part.take]
        return y

    def run(self, xs: Sequence[Floats]) -> Floats:
        takes, order = self._copies
        if len(takes) == 1:
            y = _columns(xs[0], takes[0])
        else:
            y = np.concatenate([*map(_columns, xs, takes)], 1)
        return y if order is None else y.take(order, 1)

    @cached_property
    def _copies(self) -> tuple[list[Index], Ints | None]:
        """What to take from each source, and how to order all that, if it is not in order."""
        takes = [
            take if isinstance(put, slice) else np.r_[take][put.argsort()]
            for take, put, *_ in self.parts
        ]
        places = np.concatenate([np.sort(np.r_[part.put]) for part in self.parts])
        return takes, None if np.all(places[1:] > places[:-1]) else places.argsort()

    def gradient(self, a: Floats, xs: Sequence[Floats] = ()) -> Iterator[LinearTerm]:
        for source, (_, put, distinct, runs) in zip(self.sources, self.parts, strict=True):
            on_part = a[..., put]
            yield source, distinct, on_part if runs is None else np.add.reduceat(on_part, runs, -1)

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return Box(self.evaluate([x.lower for x in xs]), self.evaluate([x.upper for x in xs]))


@final
@dataclass(frozen=True, eq=False)
class ImputeOp(Operation):
    """A node that puts `fill` in place of each NaN. A graph that is only bounded has none, since no
    bound is claimed where a NaN may arise."""

    fill: Floats

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return np.where(np.isnan(xs[0]), self.fill.astype(xs[0].dtype), xs[0])

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield self.sources[0], None, np.where(np.isnan(xs[0]), 0, a)

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return xs[0]


class AffineMaps(NamedTuple):
    exact: LinearMap  # in float64
    absolute: LinearMap  # with the magnitude of each weight
    native: LinearMap  # in the network's dtype, which is quicker to search in


@final
@dataclass(frozen=True, eq=False)
class AffineOp(Operation):
    """A node that adds up its operands, and applies a linear map and a bias. `terms` is how many
    numbers are summed for each output entry."""

    maps: AffineMaps
    bias: Floats
    native_bias: Floats  # in the network's dtype
    bias_size: Floats
    terms: int
    share: float  # the most that an output may round, relative to the magnitude of its terms
    divisor: int = 1  # the sum is so much larger before it is divided
    only_multiplies: bool = False  # whether every run is one product by a constant, and no more
    is_affine = True

    @property
    def work(self) -> int:
        return (30 + self.terms) * self.size

    @property
    def is_dense(self) -> bool:
        """Whether it multiplies its one whole operand by a matrix."""
        weights = self.maps.exact
        is_whole = isinstance(weights, Matrix) and len(weights.weight) == self.size
        return is_whole and len(self.sources) == 1

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        x = sum(xs[1:], xs[0])
        return self._map(x).apply(x) + self.bias.astype(x.dtype, copy=False)

    def run(self, xs: Sequence[Floats]) -> Floats:
        x = sum(xs[1:], xs[0])
        if x.dtype == self.native_bias.dtype:
            return self.maps.native.run(x, self.native_bias)
        return self._map(x).run(x, self.bias.astype(x.dtype))

    def gradient(self, a: Floats, xs: Sequence[Floats] = ()) -> Iterator[LinearTerm]:
        pulled = self._map(a).transposed(a)
        return ((source, None, pulled) for source in self.sources)

    def _map(self, x: Floats) -> LinearMap:
        return self.maps.exact if x.dtype == DOUBLE else self.maps.native

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        """Bound the output by interval arithmetic: `W · centre ± |W| · radius`, widened by the
        worst rounding error of any order of summation."""
        centre = self.evaluate([x.centre for x in xs])
        of_terms, of_sum = self.error_shares(xs, rounding)
        reaches = [x.radius + of_terms * rounding.size(x.magnitude) for x in xs]
        radius = self.maps.absolute.apply(sum(reaches[1:], reaches[0]))
        radius += of_terms * self.bias_size
        largest = radius * (self.divisor / of_terms)
        radius += of_sum * (rounding.size(centre) + radius)
        return rounding.checked(Box(centre - radius, centre + radius), largest)

    def error_shares(self, xs: Sequence[Box], rounding: Rounding) -> tuple[Numbers, Numbers]:
        """Bound an output's rounding error as a share of its `term_sizes`, plus a share of its own
        size. Each is a number, or rows × 1."""
        if (roundings := self._roundings) is None:
            return self.share, 0.0
        of_a_term, additions = roundings
        if additions > _FEW_TERMS and len(xs) == 1:
            is_live = (xs[0].lower != 0) | (xs[0].upper != 0)
            additions = np.minimum(additions, sums.most_operands(self.maps.exact, is_live))
        return rounding.sum_shares(self.terms, of_a_term, additions)

    @cached_property
    def _roundings(self) -> tuple[int, Numbers] | None:
        """How often each term may round, and how many additions. It is None for a rescaling, which
        a runtime may arrange in other ways than as a sum."""
        weights = self.maps.exact
        if self.only_multiplies:
            return 1, 0
        if isinstance(weights, Diagonal):
            is_shift = self.terms == RESCALING_TERMS and np.all(abs(weights.weight) == 1)
            return (1, 1) if is_shift else None
        if isinstance(weights, IdentityMap | Total) and self.divisor == 1:
            return 1, self.terms
        return TERM_ROUNDINGS, min(self.terms, sums.most_weights(weights))

    def error(self, xs: Sequence[Box], y: Box, rounding: Rounding, slack: float = 0.0) -> Floats:
        """Bound each output's rounding error, if the output lies in `y`. `slack` is a further
        share of the terms' sizes."""
        of_terms, of_sum = self.error_shares(xs, rounding)
        of_its_terms = (of_terms + slack) * self.term_sizes(xs, rounding)
        return of_its_terms + of_sum * rounding.size(y.magnitude)

    def term_sizes(self, xs: Sequence[Box], rounding: Rounding) -> Floats:
        """Bound `|W| · |x| + |bias|`, to which each output's rounding error is proportional."""
        sizes = [rounding.size(x.magnitude) for x in xs]
        return self.maps.absolute.apply(sum(sizes[1:], sizes[0])) + self.bias_size


class NonlinearOp(Operation):
    """A nonlinear operation, which the verifier replaces by linear lower and upper bounds."""

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        """Return planes for each output entry. A softmax and a product of matrices have none, since
        the verifier relaxes all their entries together."""
        raise NotImplementedError

    def spread(self, a: Floats) -> Floats:
        """Copy each output entry's coefficient to the operand entries that it depends on."""
        return a

    def collect(self, terms: Floats) -> Floats:
        """Given a number for each operand entry, return for each output entry the sum over the
        operand entries that it depends on. This is the transpose of `spread`."""
        return terms


@dataclass(frozen=True, eq=False)
class EntrywiseOp(NonlinearOp):
    function: ScalarFunction


@final
class ActivationOp(EntrywiseOp):
    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.function(xs[0])

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield self.sources[0], None, a * self.function.derivative(xs[0])

    def run(self, xs: Sequence[Floats]) -> Floats:
        if limits := self.function.limits:
            return xs[0].clip(*limits)  # on many rows, quicker than `maximum`
        return self.evaluate(xs) if self.function.is_exact else self._run_in_float64(xs)

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        (b,), (x,) = baseline.xs, point.xs
        if self.function.is_exact:  # then no slope between two points is spoilt by rounding
            slope = point.y - baseline.y
            slope /= (run := x - b)
            if not run.all():
                np.copyto(slope, self.function.derivative(x), where=run == 0)
        else:
            slope = rescale(self.function.derivative(x), b, x, baseline.y, point.y)
        yield self.sources[0], None, a * slope

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return curves.image(self.function, xs[0], rounding)

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.relax_activation(self.function, xs[0], rounding)


def is_relu(node: Operation) -> bool:
    """Tell whether a node is a ReLU, a leaky ReLU or abs, which are linear on each side of 0."""
    return isinstance(node, EntrywiseOp) and node.function.left_slope is not None


@final
class ProductOp(NonlinearOp):
    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return xs[0] * xs[1]

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        return ((source, None, a * x) for source, x in zip(self.sources, xs[::-1], strict=True))

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        """Return a product's DeepLIFT multipliers: its gradient halfway between the baseline and
        the point. That credits each factor with its Shapley value."""
        return self.gradient(a, [(b + x) / 2 for b, x in zip(baseline.xs, point.xs, strict=True)])

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return planes.bound_product(xs[0], xs[1], rounding)

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.relax_product(xs[0], xs[1], rounding)


@dataclass(frozen=True, eq=False)
class AcrossOp(NonlinearOp):
    """A maximum or a softmax. Its operand is cut into `span` equal chunks, and it combines the
    entries that have the same position in each chunk."""

    span: int

    @property
    def work(self) -> int:
        return 30 * self.size * (self.span if isinstance(self, MaxOp) else 3)

    def to_parts(self, x: Floats) -> Floats:
        return x.reshape(*x.shape[:-1], self.span, -1)


def join_parts(parts: Floats) -> Floats:
    return parts.reshape(*parts.shape[:-2], -1)


@final
class MaxOp(AcrossOp):
    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        return self.to_parts(xs[0]).max(-2)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        yield self.sources[0], None, self.spread(a) * join_parts(_SPAN.winner(self.to_parts(xs[0])))

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        b, x = self.to_parts(baseline.xs[0]), self.to_parts(point.xs[0])
        shares = max_multipliers(_SPAN, b, x, point.y - baseline.y)
        yield self.sources[0], None, self.spread(a) * join_parts(shares)

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        return xs[0].mapped(lambda end: self.evaluate([end]))

    def relaxation(self, xs: Sequence[Box], rounding: Rounding) -> Relaxation:
        return planes.relax_max(_SPAN, xs[0].mapped(self.to_parts))

    def spread(self, a: Floats) -> Floats:
        return np.tile(a, self.span)

    def collect(self, terms: Floats) -> Floats:
        return self.to_parts(terms).sum(-2)


@final
@dataclass(frozen=True, eq=False)
class SoftmaxOp(AcrossOp):
    is_log: bool

    def _logs(self, x: Floats) -> Floats:
        return self.to_parts(x) - log_softmax.logsumexp(_SPAN, self.to_parts(x))

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        logs = join_parts(self._logs(xs[0]))
        return logs if self.is_log else np.exp(logs)

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        return self._pull(a, p := np.exp(self._logs(xs[0])), p)

    def _pull(self, a: Floats, p: Floats, shares: Floats) -> Iterator[LinearTerm]:
        on_logs = self.to_parts(a) * (1 if self.is_log else p)
        yield self.sources[0], None, join_parts(on_logs - shares * on_logs.sum(-2, keepdims=True))

    def run(self, xs: Sequence[Floats]) -> Floats:
        return self._run_in_float64(xs)

    def multipliers(self, a: Floats, baseline: Evaluated, point: Evaluated) -> Iterator[LinearTerm]:
        logs = self._logs(baseline.xs[0]), self._logs(point.xs[0])
        return self._pull(a, *softmax_multipliers(_SPAN, _SPAN.position, *logs))

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        x = xs[0].mapped(self.to_parts)
        return log_softmax.image(_SPAN, x, self.is_log, rounding).mapped(join_parts)
