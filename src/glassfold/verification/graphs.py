"""Converts a network to flat graphs, and caches one for each sequence length or tree shape."""

import functools
from operator import itemgetter
from typing import NamedTuple, final

import numpy as np

from glassfold.core.batches.entries import flat, live_entries, over, unflat
from glassfold.core.precision import Float, computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.pytrees import leaves_of, map_leaves
from glassfold.core.semantics.lowering import Lowering, Nodes, items_of
from glassfold.core.semantics.running import forward_rule
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Tree, Type, has_fixed_size, map_atoms
from glassfold.core.values import Value, extent
from glassfold.deferred import jax
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools
from glassfold.verification.clock import Clock
from glassfold.verification.inputs import value_of

_MOST_KEPT = 64


class LoweredNetwork(NamedTuple):
    """A network converted to a flat graph, with the shape of its output (`frame`) and a mask of the
    output entries that are not padding. Inputs and outputs are padded as in a batch."""

    graph: FlatGraph
    frame: Value  # of the output
    live: Bools


@final
class GraphCache:
    def __init__(self, net: Network, dtype: Float) -> None:
        self.net, self.dtype = net, dtype
        self.kept: dict[object, LoweredNetwork] = {}
        self.shared: dict[object, object] = {}  # the weights, which all the graphs have in common

    def at(self, frame: Value, clock: Clock) -> LoweredNetwork:
        """Return the flat graph for inputs with the same sequence lengths and tree shapes as
        `frame`, which is a batch of one input."""
        shapes = tuple(leaf.shape for leaf in leaves_of(frame))
        key = shapes, structure(self.net.dom, frame).tobytes()
        if key not in self.kept:
            if len(self.kept) >= _MOST_KEPT:
                del self.kept[next(iter(self.kept))]
            self.kept[key] = self._lower(frame, clock)
        return self.kept[key]

    def _lower(self, frame: Value, clock: Clock) -> LoweredNetwork:
        net = self.net
        builder = GraphBuilder(flat(net.dom, frame).shape[1], self.dtype, self.shared)
        x = _unpad(net.dom, unflat(net.dom, frame, builder.inputs[None]))
        y, zero = Lowering(builder, clock.check).walk(net, x), builder.constant(0)
        batch = over(net.cod, lambda _, a: np.full(a.shape, zero), self._blank_output(frame))
        _write(net.cod, y, batch)
        ids = flat(net.cod, batch)
        return LoweredNetwork(
            builder.graph(ids), batch, np.broadcast_to(live_entries(net.cod, batch), ids.shape)[0]
        )

    def _blank_output(self, frame: Value) -> Value:
        """Return zeros shaped like the network's output on `frame`, without running or
        compiling."""
        net = self.net
        if has_fixed_size(net.cod):
            return blank(net.cod)
        with computing_in(self.dtype):
            x = value_of(net.dom, frame, flat(net.dom, frame).astype(self.dtype))
            run = functools.partial(walk, scope=Scope(forward_rule, Rows(1, self.dtype)))
            return map_leaves(lambda a: np.zeros(a.shape, int), jax.eval_shape(run, net, x))


def blank(type_: Type) -> Value:
    """Return a batch of one example, all zeros, of a type whose size is fixed."""
    return map_atoms(lambda t: np.zeros((1, *(t.shape if isinstance(t, Array) else ()))), type_)


def structure(type_: Type, batch: Value) -> np.ndarray:
    """Return a row of integers for each example that gives its sequence lengths and tree shapes."""
    rows = len(leaves_of(batch)[0])
    leaves = leaves_of(over(type_, lambda *_: None, batch))
    return np.hstack([np.zeros((rows, 1), int), *(np.reshape(leaf, (rows, -1)) for leaf in leaves)])


def _unpad(type_: Type, batch: Value) -> Value:
    """Strip the padding from a batch of one example, turning each sequence or tree into a list of
    its items, as the conversion to a flat graph needs."""
    if isinstance(type_, tuple):
        return tuple(map(_unpad, type_, batch))
    if not isinstance(type_, Seq | Tree):
        return batch
    length = extent(batch)[1] if batch.lengths is None else int(batch.lengths[0])
    steps = (map_leaves(itemgetter((slice(None), i)), batch.values) for i in range(length))
    items = [_unpad(type_.item, step) for step in steps]
    return Nodes(items, np.asarray(batch.children[0])) if isinstance(type_, Tree) else items


def _write(type_: Type, value: Value, batch: Value, at: tuple[int, ...] = (0,)) -> None:
    """Write an unpadded value into a padded batch at the index `at`. This is the inverse of
    `_unpad`."""
    if isinstance(type_, tuple):
        for parts in zip(type_, value, batch, strict=True):
            _write(*parts, at)
    elif isinstance(type_, Array | Token):
        batch[at] = value[0]
    else:
        items = items_of(value)
        if batch.lengths is not None:
            batch.lengths[at] = len(items)
        if isinstance(value, Nodes):
            batch.children[at][: len(items)] = value.children[: len(items)]
        for step, item in enumerate(items):
            _write(type_.item, item, batch.values, (*at, step))
