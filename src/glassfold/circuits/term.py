"""A circuit as a network, which reads a prompt and its baseline and gives logits.

It runs the model on the baseline, and beside that stream it carries how far each source has
*changed* from its value there. An input reads the baseline's stream, plus the changes of the
sources that have an edge to it. With all edges that is the model, and with none the baseline run.

Edges are constant matrices, so all layers have one shape and compile once.
"""

import numpy as np

from glassfold.circuits.splitting import Layer, SplitModel
from glassfold.core.composition import in_series, named
from glassfold.core.primitives.affine import Mask, Rescale, Tokens, Zeros
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Seq, Token, expect_array, expect_seq
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, Wires, graph, record
from glassfold.layers.causal_transformer import blocks_of
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import flatten, reshape, zip_
from glassfold.layers.transformer import matmul
from glassfold.ndarrays import Bools, Ints

_add = map_(graph(lambda a, b: a + b))
_change = map_(graph(lambda new, old: new - old))


def circuit_network(model: SplitModel, mask: Bools) -> Network:
    """Return the network that has only the edges in `mask`: `(prompt, baseline) → logits`."""
    net, edges = model.net, model.edges
    # Only the sources that an edge reads take room. The embedding always does.
    carried = np.union1d(np.flatnonzero(mask.any(1)), [0])
    reads, writes = mask[carried].T, np.eye(len(mask), dtype=bool)[carried]
    embed, start = net[0], map_(reshape(1, -1) >> _times(writes[:, :1]))

    def embeddings(prompt: Wire, baseline: Wire) -> Wires:
        stream = embed(baseline)
        return stream, start(_change(zip_(embed(prompt), stream)))

    layers = []
    for number, (block, layer) in enumerate(zip(blocks_of(net), model.layers, strict=True)):
        into, out_of = edges.inputs_in(number), edges.sources_in(number)
        patched = _patched(layer, [reads[at] for at in into], [writes[:, at] for at in out_of])
        layers.append(named(block.label, patched))
    first = named(embed.label, graph(lambda prompt, baseline: embeddings(prompt, baseline)))
    last = named("into_logits", zip_ >> _read(reads[-1:]) >> map_(flatten()))
    return in_series(first, *layers, last, net[-2:]).init((net.dom, net.dom))


def with_baseline(circuit: Network, baseline: Ints, longest: int) -> Network:
    """Fix a circuit's baseline, so that it is a language model of up to `longest` tokens.

    The tokens after the baseline's end follow both the prompt and the baseline.
    """
    embed, count = circuit[0], len(baseline)
    fixed = Tokens((), Token(_vocabulary(circuit)), Fixed(np.pad(baseline, (0, longest - count))))
    flags = Tokens((), Token(2), Fixed((np.arange(longest) < count).astype(np.int32)))
    second, flag = map_(graph(lambda _, token: token)), Mask(Token(2), Fixed(np.arange(2) == 1))
    choose = map_(graph(lambda a, b, token: flag(token)[1] * a + flag(token)[0] * b))

    def embeddings(xs: Wire) -> Wires:
        both = zip(embed(xs, second(zip_(xs, record(fixed, ((),))))), embed(xs, xs), strict=True)
        return tuple(choose(zip_(a, b, record(flags, ((),)))) for a, b in both)

    first = named(embed.label, graph(lambda xs: embeddings(xs)))
    return (first >> circuit[1:]).init(Seq(fixed.token))


def _vocabulary(circuit: Network) -> int:
    return expect_array(expect_seq(circuit.cod).item).size


def _patched(layer: Layer, reads: list[Bools], writes: list[Bools]) -> Architecture:
    """Return a layer on `(stream, changes)`. The matrices are its heads', and then its MLP's."""
    norm, baseline_heads, output, mlp = layer.norm, layer.heads, layer.output, layer.mlp
    heads, by_head = layer.split_heads, layer.split_output
    into_heads, into_mlp = _read(reads[0]), _read(reads[1]) >> map_(flatten())
    out_of_heads, out_of_mlp = _write(writes[0]), _write(writes[1])

    def step(stream: Wire, changes: Wire) -> Wires:
        mixed = baseline_heads(norm(stream))
        change = _change(zip_(heads(into_heads(zip_(stream, changes))), mixed))
        changes = out_of_heads(zip_(changes, by_head(change)))
        stream = _add(zip_(stream, output(mixed)))
        fed = mlp(stream)
        change = _change(zip_(mlp(into_mlp(zip_(stream, changes))), fed))
        return _add(zip_(stream, fed)), out_of_mlp(zip_(changes, change))

    return graph(lambda stream, changes: step(stream, changes))


def _read(matrix: Bools) -> Architecture:
    """Give each of some inputs the stream, plus the changes that its row of `matrix` picks."""
    edges = _times(matrix)
    return map_(graph(lambda stream, changes: edges(changes) + stream))


def _write(matrix: Bools) -> Architecture:
    """Put some sources' changes in their rows among all the changes."""
    place = reshape(matrix.shape[1], -1) >> _times(matrix)
    return map_(graph(lambda changes, new: changes + place(new)))


def _times(matrix: Bools) -> Architecture:
    """Multiply an array by this constant matrix, from the left."""
    shape = Array(*matrix.shape)
    constant = Zeros((), shape) >> Rescale(shape, Fixed(np.ones(())), Fixed(matrix.astype(float)))
    return graph(lambda x: matmul(record(constant, ((),)), x))
