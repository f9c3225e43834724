"""Rewrites a transformer's attention so that each head has its own inputs and its own output.

A dense layer for all the heads becomes one for each, which is a convolution of size 1 in groups.
"""

from typing import NamedTuple

from glassfold.core.combinators import Graph, Map
from glassfold.core.composition import in_series, named
from glassfold.core.primitives.routing import AsArray, Reshape
from glassfold.core.primitives.weighted import Conv, Dense
from glassfold.core.primitives.windows import Sliding
from glassfold.core.term import Architecture, Network, Term
from glassfold.core.types import Array, Seq, expect_array, expect_seq
from glassfold.core.wiring import Wire, graph
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError
from glassfold.layers.causal_transformer import (
    ATTENTION,
    HEADS,
    KEY,
    MLP,
    NORM,
    OUTPUT,
    PATTERN,
    QUERY,
    VALUE,
    blocks_of,
)
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import as_sequence, concat, reshape, zip_
from glassfold.layers.transformer import matmul


class Layer(NamedTuple):
    """The parts of one layer of a language model."""

    norm: Network  # before attention
    heads: Network
    output: Network
    mlp: Network

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of heads, and the size of each."""
        return _item(self.heads).shape

    @property
    def width(self) -> int:
        return _item(self.output).size


def layers_of(net: Network) -> list[Layer]:
    """Return the parts of each layer, or raise an error if the network has others as well."""
    blocks = blocks_of(net)
    if blocks and len(blocks) + 3 == len(net) and all(_is_plain(block.body) for block in blocks):
        parts = ((block.body.parts[ATTENTION], block.body.parts[MLP]) for block in blocks)
        return [Layer(a[NORM], a[HEADS], a[OUTPUT], mlp) for a, mlp in parts]
    raise GlassfoldError(
        "A circuit is found in a language model as it was imported. This one has been changed, as "
        "by gf.patch."
    )


def _is_plain(block: Network) -> bool:
    """Tell whether a layer only adds its attention and then its MLP, with no patch in attention."""
    if not (isinstance(block, Graph) and len(block.steps) == 6 and ATTENTION in block.names):
        return False
    attention = block.parts[ATTENTION]
    if [part.label for part in attention] != [NORM, HEADS, OUTPUT]:
        return False
    match attention[OUTPUT]:
        case Map(each=each) if [type(part) for part in each] == [Reshape, Dense]:
            adds = (box for name, box in block.parts.items() if name not in (ATTENTION, MLP))
            return all(len(part) == 1 for add in adds for part in (add, *add.parts.values()))
    return False


def split_norm(layer: Layer) -> Architecture:
    """Normalise each of the 3 × heads rows that a layer's queries, keys and values read."""
    stack = Architecture("as_array", lambda dom, _: AsArray(dom, 3 * layer.shape[0]))
    return named(NORM, map_(as_sequence() >> layer.norm >> stack))


def split_projections(layer: Layer) -> Network:
    """Return the network from those rows, once normalised, to the queries, keys and values."""
    count = layer.shape[0]
    query, key, value = (
        _split_projection(layer.heads.parts[name], count, port * count)
        for port, name in enumerate((QUERY, KEY, VALUE))
    )
    rows = Seq(Array(3 * count, layer.width))
    return graph(lambda xs: (query(xs), key(xs), value(xs))).init(rows)


def _split_projection(projection: Network, heads: int, first: int) -> Architecture:
    """Make one projection read a row for each head, starting at row `first`.

    Heads that share their keys and values get a copy each. So the projection runs once for the
    first heads of all the groups, once for the second, and so on.
    """
    linear, *rest = projection.layers
    groups, size = _item(linear).shape
    dense, members = _dense_in(linear), heads // groups
    apart = _side_by_side(dense.weight.reshape(groups, size, -1), dense.bias, dense.double)

    def for_member(member: int) -> Architecture:
        read = graph(lambda x: apart(x[first + member : first + heads : members]))
        return in_series(map_(read), *rest, map_(graph(lambda y: y[member::members])))

    if members == 1:
        return for_member(0)
    each, join = [*map(for_member, range(members))], map_(concat >> reshape(heads, size))
    return graph(lambda xs: join(zip_(*(member(xs) for member in each))))


def split_heads(layer: Layer) -> Architecture:
    """Return the layer's `heads`, reading a row of their own for each query, key and value."""
    pattern = layer.heads.parts[PATTERN]

    def attend(query: Wire, key: Wire, value: Wire) -> Wire:
        return matmul(pattern(query, key), value)

    return split_norm(layer) >> named("projections", split_projections(layer)) >> graph(attend)


def split_output(layer: Layer) -> Term:
    """Return the map from the heads' values to what each adds to the stream, less the bias."""
    dense = _dense_in(layer.output)
    weights = dense.weight.reshape(layer.width, *layer.shape).swapaxes(0, 1)
    return map_(_side_by_side(weights, None, dense.double))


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
