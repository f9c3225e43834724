"""Builds a flat graph, one operation at a time.

Every scalar that the graph computes has an integer id, and the builder's methods take and return
arrays of ids. So reshaping, slicing and transposing are plain NumPy indexing, and add no node.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast, final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.flat_graph.boxes import DOUBLE, Float, Rounding
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.linear_maps import (
    Convolution,
    Diagonal,
    IdentityMap,
    LinearMap,
    Matrix,
    Padding,
    Sizes,
    Sparse,
    Total,
)
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.node_list import NodeList
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineMaps,
    AffineOp,
    ConstantOp,
    GatherOp,
    ImputeOp,
    MaxOp,
    Operation,
    ProductOp,
    SoftmaxOp,
)
from glassfold.flat_graph.relaxations import scalings
from glassfold.limits import GRAPH_ENTRIES, GRAPH_NODES, check_limit
from glassfold.ndarrays import Floats, Ints

if TYPE_CHECKING:
    from glassfold.flat_graph.forests.operation import ForestSum

_SPARSE_SIZE, _SPARSE_SHARE = 2**16, 0.02  # the fewest entries, and the most that are not 0


@final
class GraphBuilder(NodeList[Operation]):
    """Builds a flat graph. Several graphs of one network can reuse the same weight arrays, if their
    builders are given the same `shared` dict."""

    def __init__(self, inputs: int, dtype: Float, shared: dict[object, Any] | None = None) -> None:
        super().__init__(inputs)
        self.rounding = Rounding(np.dtype(dtype), DOUBLE)
        self._shared = {} if shared is None else shared

    def graph(self, outputs: Ints) -> FlatGraph:
        """Return the finished graph, without the nodes that the outputs do not depend on."""
        return FlatGraph(self._needed_for(outputs), self.rounding)

    def constant(self, values: ArrayLike) -> Ints:
        with np.errstate(over="ignore"):
            held = np.asarray(values, self.rounding.network).astype(DOUBLE)
        distinct, which = np.unique(held, return_inverse=True)
        made = self._once(
            distinct.tobytes(), lambda: self._add(ConstantOp((0,), len(distinct), distinct))
        )
        return made[which.reshape(held.shape)]

    def dense(self, x: Ints, weight: Floats, bias: Floats | None) -> Ints:
        """Add a dense layer on the last axis. `weight` is outputs × inputs."""

        def made() -> tuple[Floats, AffineMaps, int]:
            counts = np.count_nonzero(weight, axis=1)
            if weight.size < _SPARSE_SIZE or counts.sum() > _SPARSE_SHARE * weight.size:
                return weight, self.maps(Matrix(weight)), weight.shape[1]
            return weight, self.maps(Sparse(weight)), int(counts.max())  # adding 0 rounds nothing

        _, maps, terms = self.shared(id(weight), made)
        return self._affine([x], (*x.shape[:-1], len(weight)), maps, bias, terms)

    def convolve(
        self,
        x: Ints,
        kernel: Floats,
        bias: Floats | None,
        stride: Sizes,
        padding: Padding,
        groups: int,
    ) -> Ints:
        """Add a convolution. `x` is batch × spatial axes × channels, and `kernel` is output
        channels × window axes × input channels per group."""
        places, channels = x.shape[1:-1], len(kernel)
        # A stride past the end reads the first window only, as one to the end does.
        stride = tuple(min(s, n + sum(p)) for s, n, p in zip(stride, places, padding, strict=True))

        def made() -> tuple[Floats, AffineMaps]:
            weight = np.moveaxis(kernel.reshape(groups, -1, *kernel.shape[1:]), 1, -1)
            return kernel, self.maps(Convolution(weight, places, stride, tuple(padding)))

        maps = self.shared((id(kernel), places, stride, repr(padding), groups), made)[1]
        shape = len(x), *maps.exact.counts, channels
        return self._affine([x], shape, maps, bias, kernel.size // channels)

    def scale(self, x: Ints, scale: ArrayLike, shift: ArrayLike) -> Ints:
        """Add a node that computes `x · scale + shift`, with the three arrays broadcast
        together."""
        with np.errstate(all="ignore"):
            constants = scalings.rescaling(np.asarray(scale), np.asarray(shift), self.rounding)
        return self._diagonal(x, constants, scale, shift)

    def times(self, x: Ints, factor: ArrayLike) -> Ints:
        """Add a product by a constant that the network's dtype holds. It is charged one rounding,
        so no schedule may rearrange it."""
        ids = self.scale(x, factor, 0.0)
        self.nodes[-1] = replace(cast(AffineOp, self.nodes[-1]), only_multiplies=True)
        return ids

    def normalise(
        self, x: Ints, mean: Floats, variance: Floats, scale: Floats, shift: Floats, epsilon: float
    ) -> Ints:
        """Add a batch norm, with the channels on the last axis."""
        with np.errstate(all="ignore"):
            constants = scalings.normalising((mean, variance, scale, shift), epsilon, self.rounding)
        return self._diagonal(x, constants, constants.gain, constants.bias)

    def add(self, xs: Sequence[Ints]) -> Ints:
        def add(*xs: Ints) -> Ints:
            maps = AffineMaps(*[IdentityMap(np.ones(1))] * 3)
            return self._affine(xs, xs[0].shape, maps, None, len(xs))

        return self._entrywise(add, *xs)

    def sum(self, x: Ints, axis: int, mean: bool = False) -> Ints:
        parts = np.moveaxis(x, axis, 0)
        divisor = len(parts) if mean else 1
        maps = self.maps(Total(np.full(len(parts), 1 / divisor)))
        return self._affine([parts], parts.shape[1:], maps, None, len(parts), divisor)

    def activate(self, x: Ints, function: str) -> Ints:
        return self._entrywise(
            lambda x: self._add(ActivationOp((self._operand(x),), x.size, FUNCTIONS[function])), x
        )

    def impute(self, x: Ints, fill: Floats) -> Ints:
        return self._entrywise(
            lambda x, fill: self._add(ImputeOp((self._operand(x),), x.size, fill)), x, fill
        )

    def multiply(self, gate: Ints, signal: Ints) -> Ints:
        def multiply(*xs: Ints) -> Ints:
            return self._add(ProductOp(tuple(map(self._operand, xs)), xs[0].size))

        return self._entrywise(multiply, gate, signal)

    def greatest(self, x: Ints, axis: int) -> Ints:
        parts = np.moveaxis(x, axis, 0)
        node = MaxOp((self._operand(parts),), parts[0].size, len(parts))
        return self._add(node).reshape(parts.shape[1:])

    def softmax(self, x: Ints, axis: int, is_log: bool = False) -> Ints:
        parts = np.moveaxis(x, axis, 0)
        node = SoftmaxOp((self._operand(parts),), x.size, len(parts), is_log)
        return np.moveaxis(self._add(node).reshape(parts.shape), 0, axis)

    def look_up(self, tokens: Ints, table: Floats | None, count: int) -> Ints:
        """Add an embedding lookup of each token id, or with no `table`, a one-hot encoding."""
        units = count if table is None else table.shape[1]
        node = LookupOp((self._operand(tokens),), tokens.size * units, table, count, tokens.ravel())
        return self._add(node).reshape(*tokens.shape, units)

    def add_trees(self, x: Ints, forest: "ForestSum") -> Ints:
        """Add a forest, which reads the last axis."""
        from glassfold.flat_graph.forests.operation import ForestOp  # slow to import

        shape = *x.shape[:-1], len(forest.bias)
        node = ForestOp((self._operand(x),), math.prod(shape), forest, x.shape[-1])
        return self._add(node).reshape(shape)

    def copy_node(self, node: Operation, operands: Sequence[Ints]) -> Ints:
        """Add a copy of another graph's node that reads these operands, and return its output
        ids."""
        if isinstance(node, GatherOp):
            return node.evaluate(operands)  # type: ignore[arg-type, return-value]
        if isinstance(node, ConstantOp):
            return self._add(node)
        if isinstance(node, LookupOp):
            node = replace(node, entries=operands[0])
        return self._add(replace(node, sources=tuple(map(self._operand, operands))))

    def copy_graph(self, graph: FlatGraph, inputs: Ints) -> list[Ints]:
        """Add a copy of another graph that reads these inputs, and return each node's output
        ids."""
        ids = [inputs]
        for node in graph.nodes[1:]:
            ids.append(self.copy_node(node, [ids[source] for source in node.sources]))
        return ids

    def shared(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _add(self, node: Operation) -> Ints:
        what = "At these lengths, the network"
        check_limit(what, len(self.nodes) + 1, GRAPH_NODES, "operations to bound")
        check_limit(
            what, self.starts[-1] + node.size, GRAPH_ENTRIES, "intermediate values to bound"
        )
        return super()._add(node)

    def maps(self, map_: LinearMap) -> AffineMaps:
        with np.errstate(all="ignore"):
            exact = map_.weight.astype(DOUBLE, "C")
            sizes = self.rounding.size(exact)
            if isinstance(map_, Sparse):
                sizes[exact == 0] = 0
            weights = exact, sizes, exact.astype(self.rounding.network)
        return AffineMaps(*(replace(map_, weight=weight) for weight in weights))

    def _affine(
        self,
        xs: Sequence[Ints],
        shape: Sizes,
        maps: AffineMaps,
        bias: Floats | None,
        terms: int,
        divisor: int = 1,
        bias_size: Floats | None = None,
        native_bias: Floats | None = None,
    ) -> Ints:
        flat = np.broadcast_to(np.asarray(0 if bias is None else bias, DOUBLE), shape).ravel()
        sizes = self.rounding.size(flat) if bias_size is None else bias_size
        share = self.rounding.share(terms + scalings.TERM_ROUNDINGS)
        sources = tuple(map(self._operand, xs))
        with np.errstate(over="ignore"):
            native = flat.astype(self.rounding.network) if native_bias is None else native_bias
        node = AffineOp(sources, math.prod(shape), maps, flat, native, sizes, terms, share, divisor)
        return self._add(node).reshape(shape)

    def _diagonal(self, x: Ints, constants: scalings.DiagonalConstants, *given: ArrayLike) -> Ints:
        """Add a rescaling. Its `constants` are for bounds, so they are NaN if they are near
        overflow. Predictions use the `given` gain and bias."""

        def scale(x: Ints, gain: Floats, gain_size: Floats, bias: Floats, *rest: Floats) -> Ints:
            with np.errstate(over="ignore"):
                own_gain, own_bias = (part.astype(self.rounding.network) for part in rest[1:])
            maps = AffineMaps(Diagonal(gain), Diagonal(gain_size), Diagonal(own_gain))
            return self._affine([x], x.shape, maps, bias, constants.terms, 1, rest[0], own_bias)

        return self._entrywise(scale, x, *constants[:4], *given)

    def _entrywise(self, make: Callable[..., Ints], *operands: Any) -> Ints:
        """Broadcast the operands, add the elementwise node that `make` builds from them, and return
        its output ids. Entries are put in the order of the first operand's ids, so that a
        transposed operand needs no extra node to reorder it."""
        spread = np.broadcast_arrays(*operands)
        order = np.argsort(spread[0], axis=None, kind="stable")
        ids = np.empty(len(order), int)
        ids[order] = make(*(operand.ravel()[order] for operand in spread))
        return ids.reshape(spread[0].shape)
