"""Rewrites a transformer's attention so that each head has its own inputs and its own output.

A dense layer for all the heads becomes one for each, which is a convolution of size 1 in groups.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, final

from glassfold.circuits.edges import PORTS, Edges
from glassfold.core.composition import in_series, named
from glassfold.core.paths import PATCH
from glassfold.core.primitives.routing import AsArray
from glassfold.core.primitives.weighted import Conv, Dense
from glassfold.core.primitives.windows import Sliding
from glassfold.core.recursion import nodes
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Seq, expect_array, expect_seq
from glassfold.core.wiring import graph
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError
from glassfold.layers.causal_transformer import (
    ATTENTION,
    HEADS,
    MLP,
    NORM,
    OUTPUT,
    PATTERN,
    blocks_of,
)
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import as_sequence, concat, reshape, zip_
from glassfold.layers.transformer import matmul


class Layer(NamedTuple):
    """The parts of one layer of a language model, and its attention split by head.

    Split attention reads an `Array(3 × heads, width)` at each position: a copy of the residual
    stream for each query, then for each key, and then for each value.
    """

    norm: Network  # before attention
    heads: Network
    output: Network
    mlp: Network
    split_projections: tuple[Network, ...]  # from normalised copies to queries, keys and values
    split_heads: Network  # from the copies to what `heads` gives
    split_output: Network  # from that to what each head adds to the stream, less the bias


@final
@dataclass(frozen=True, eq=False)
class SplitModel:
    """A language model, with each of its layers split by head."""

    net: Network
    layers: list[Layer]

    @staticmethod
    def of(net: Network) -> "SplitModel":
        blocks = [block.body for block in blocks_of(net)]
        if len(blocks) + 3 != len(net) or any(PATCH in path for path, _ in nodes(net)):
            raise GlassfoldError(
                "A circuit is found in a language model as it was imported. The layers of this one "
                "have been changed, as by gf.patch."
            )
        return SplitModel(net, [*map(_split, blocks)])

    @functools.cached_property
    def edges(self) -> Edges:
        return Edges(len(self.layers), _item(self.layers[0].heads).shape[0])


def _split(block: Network) -> Layer:
    norm, heads, output = (block.parts[ATTENTION][name] for name in (NORM, HEADS, OUTPUT))
    (count, size), width, pattern = _item(heads).shape, _item(output).size, heads.parts[PATTERN]
    projections = tuple(
        _split_projection(heads.parts[port], count).init(Seq(Array(count, width))) for port in PORTS
    )
    stack = Architecture("as_array", lambda dom, _: AsArray(dom, count))
    each_norm = named(NORM, map_(as_sequence() >> norm >> stack))
    query, key, value = (
        map_(graph(lambda x, at=port * count: x[at : at + count])) >> each_norm >> projection
        for port, projection in enumerate(projections)
    )
    attend = graph(lambda xs: matmul(pattern(query(xs), key(xs)), value(xs)))
    split_heads = attend.init(Seq(Array(3 * count, width)))
    dense = _dense_in(output)
    by_head = dense.weight.reshape(width, count, size).swapaxes(0, 1)
    split_output = map_(_side_by_side(by_head, None, dense.double)).init(heads.cod)
    return Layer(norm, heads, output, block.parts[MLP], projections, split_heads, split_output)


def _split_projection(projection: Network, heads: int) -> Architecture:
    """Make one projection read a row for each head.

    Heads that share their keys and values get a copy each. So the projection runs once for the
    first heads of all the groups, once for the second, and so on.
    """
    linear, *rest = projection.layers
    groups, size = _item(linear).shape
    dense, members = _dense_in(linear), heads // groups
    apart = _side_by_side(dense.weight.reshape(groups, size, -1), dense.bias, dense.double)

    def for_member(member: int) -> Architecture:
        read = graph(lambda x: apart(x[member::members]))
        return in_series(map_(read), *rest, map_(graph(lambda y: y[member::members])))

    if members == 1:
        return for_member(0)
    each, join = [*map(for_member, range(members))], map_(concat >> reshape(heads, size))
    return graph(lambda xs: join(zip_(*(member(xs) for member in each))))


def _side_by_side(weights: jax.Array, bias: jax.Array | None, double: bool) -> Network:
    """Return the network that multiplies each row of its input by its own matrix in `weights`."""
    count, units, inputs = weights.shape
    kernel, point = weights.reshape(-1, 1, inputs), Sliding((1,), (1,), ((0, 0),))
    conv = Conv(Array(1, count * inputs), double, count * units, point, count, kernel, bias)
    return (reshape(1, -1) >> conv >> reshape(count, units)).init(Array(count, inputs))


def _dense_in(mapped: Network) -> Dense:
    return next(part for part in mapped.parts["each"] if isinstance(part, Dense))


def _item(net: Network) -> Array:
    return expect_array(expect_seq(net.cod).item)
