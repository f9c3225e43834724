"""The cone of some entries of a node: the part of a flat graph that they depend on.

In a convolutional network that is their receptive field in each layer. The cone is a flat graph
itself, whose convolutions are cropped, so whatever works on a graph works on it for much less.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.linear_maps import Convolution, Diagonal, IdentityMap, Sizes, Total
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineMaps,
    AffineOp,
    ConstantOp,
    GatherOp,
    MaxOp,
    Operation,
    ProductOp,
)
from glassfold.ndarrays import Bools, Ints


class Crop(NamedTuple):
    """A node that is cut down to some of its entries."""

    node: Operation
    entries: Ints  # in order, and perhaps more than were asked for
    reads: Ints | None = None  # the entries of each source that it takes, or None for all

    @property
    def work(self) -> int:
        return self.node.work * len(self.entries) // self.node.size


class Cone(NamedTuple):
    graph: FlatGraph
    origins: dict[int, tuple[int, Ints]]  # by node, but for gathers: the original and its entries


def crops(graph: FlatGraph, last: int, entries: Ints) -> dict[int, Crop]:
    """Cut down each node that these entries of node `last` depend on, from there to the input."""
    is_read, found = {last: _mask(graph.nodes[last].size, entries)}, {}
    for i in range(last, -1, -1):
        if i not in is_read or not is_read[i].any():
            continue
        node = graph.nodes[i]
        found[i] = crop = _crop(node, np.flatnonzero(is_read[i]))
        for k, source in enumerate(node.sources):
            reads = crop.reads
            if isinstance(node, GatherOp):
                take, put, *_ = node.parts[k]
                reads = np.r_[take][is_read[i][put]]
            if source not in is_read:
                is_read[source] = np.zeros(graph.nodes[source].size, bool)
            is_read[source][slice(None) if reads is None else reads] = True
    return found


def cone_of(graph: FlatGraph, last: int, entries: Ints) -> Cone:
    """Return the graph whose outputs are these entries of node `last`, and whose inputs are only
    those that they depend on. The graph must look up no token."""
    found = crops(graph, last, entries)
    builder = GraphBuilder(len(found[0].entries), graph.dtype)
    ids, origins = dict[int, Ints](), {0: (0, found[0].entries)}

    def ids_of(i: int) -> Ints:
        return ids[i] if i in ids else np.full(graph.nodes[i].size, -1)

    for i, (node, kept, reads) in reversed(found.items()):
        operands = [ids_of(s) if reads is None else ids_of(s)[reads] for s in node.sources]
        made = builder.copy_node(node, operands) if i else builder.inputs
        if isinstance(node, GatherOp):
            ids[i] = made
        else:
            ids[i], origins[len(builder.nodes) - 1] = ids_of(i), (i, kept)
            ids[i][kept] = made
    # Each node was cut down to what is read, so none is dropped here, and they keep their places.
    return Cone(builder.graph(ids[last][entries]), origins)


def places(graph: FlatGraph) -> dict[int, Ints]:
    """Tell where each entry lies in the picture, as axes × entries, for each node that is a
    convolution or follows one entry by entry. A pool takes the place of its window's corner."""
    found = dict[int, Ints]()
    for i, node in enumerate(graph.nodes):
        known = [found[source] for source in node.sources if source in found]
        if isinstance(node, AffineOp) and (shape := _picture(node)):
            found[i] = np.indices(shape, np.int32)[:-1].reshape(len(shape) - 1, node.size)
        elif known and isinstance(node, GatherOp):
            found[i] = np.zeros((len(known[0]), node.size), np.int32)
            for source, (take, put, *_) in zip(node.sources, node.parts, strict=True):
                if len(found.get(source, ())) == len(known[0]):
                    found[i][:, put] = found[source][:, take]
        elif known and (_is_entrywise(node) or _chunks(node)):
            found[i] = known[-1][:, : node.size]
    return found


def _picture(node: AffineOp) -> Sizes | None:
    if not isinstance(conv := node.maps.exact, Convolution):
        return None
    shape = *conv.counts, len(conv.weight) * conv.weight.shape[-1]
    return shape if math.prod(shape) == node.size else None


def _is_entrywise(node: Operation) -> bool:
    if isinstance(node, AffineOp):
        return isinstance(node.maps.exact, IdentityMap | Diagonal)
    return type(node) in (ActivationOp, ProductOp)


def _chunks(node: Operation) -> int:
    """Return how many chunks of its operand a pool combines, or 0 for any other node."""
    if isinstance(node, AffineOp) and isinstance(node.maps.exact, Total):
        return len(node.maps.exact.weight)
    return node.span if isinstance(node, MaxOp) else 0


def _mask(size: int, entries: Ints) -> Bools:
    mask = np.zeros(size, bool)
    mask[entries] = True
    return mask


def _crop(node: Operation, entries: Ints) -> Crop:
    """Cut a node down to these entries or a few more. One of another kind is kept whole."""
    if not node.sources or isinstance(node, GatherOp):
        return Crop(node, entries)
    if isinstance(node, ConstantOp):  # it reads one input, to count the rows
        return Crop(node, np.arange(node.size), np.zeros(1, int))
    changes, reads = dict[str, Any](), entries
    if isinstance(node, AffineOp) and (shape := _picture(node)):
        changes["maps"], entries, reads = _crop_convolution(node.maps, shape, entries)
    elif chunks := _chunks(node):
        reads = (node.size * np.arange(chunks)[:, None] + entries).ravel()
    elif not _is_entrywise(node):
        return Crop(node, np.arange(node.size))
    if isinstance(node, AffineOp):
        changes |= {n: getattr(node, n)[entries] for n in ("bias", "native_bias", "bias_size")}
        if isinstance(node.maps.exact, Diagonal):
            changes["maps"] = AffineMaps(*(Diagonal(each.weight[entries]) for each in node.maps))
    return Crop(replace(node, size=len(entries), **changes), entries, reads)


def _crop_convolution(
    maps: AffineMaps, shape: Sizes, entries: Ints
) -> tuple[AffineMaps, Ints, Ints]:
    """Crop a convolution to the box around some of its outputs. Return it with the entries that it
    gives and those that it reads."""
    conv = maps.exact
    assert isinstance(conv, Convolution)
    given, read, padding = list[Ints](), list[Ints](), []
    where = np.unravel_index(entries, shape)[:-1]
    axes = zip(where, conv.places, conv.weight.shape[1:-2], conv.stride, conv.padding, strict=True)
    for at, size, window, stride, (before, _) in axes:
        first, last = int(at.min()), int(at.max())
        start, stop = first * stride - before, last * stride - before + window
        if stop <= 0 or start >= size:  # nothing but padding is read, and a picture cannot be empty
            return maps, np.arange(math.prod(shape)), np.arange(_inputs(conv))
        given.append(np.arange(first, last + 1))
        read.append(np.arange(max(start, 0), min(stop, size)))
        padding.append((max(-start, 0), max(stop - size, 0)))
    cropped = (each.cropped(tuple(map(len, read)), tuple(padding)) for each in maps)  # type: ignore[attr-defined]
    channels = _inputs(conv) // math.prod(conv.places)
    return AffineMaps(*cropped), _box(given, shape), _box(read, (*conv.places, channels))


def _inputs(conv: Convolution) -> int:
    return math.prod(conv.places) * len(conv.weight) * conv.weight.shape[-2]


def _box(where: list[Ints], shape: Sizes) -> Ints:
    """Return the entries of a picture that lie at these places along each axis."""
    entries = np.zeros(1, int)
    for at, size in zip([*where, np.arange(shape[-1])], shape, strict=True):
        entries = (entries[:, None] * size + at).ravel()
    return entries
