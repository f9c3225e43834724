"""Scores every edge in one pass of DeepLIFT, and patches edges in the runs that the pass recorded.

An edge's score is its source's change from the baseline, times the multiplier at its input. That is
edge attribution patching (Syed, Rager and Conmy, 2023) with multipliers in place of gradients. So
the scores of the edges into a part add up to those of the edges out of it.
"""

import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.next_tokens import Tap, pull_back, score_tokens, values_from_states
from glassfold.attribution.visits import visits
from glassfold.circuits.batches import Batch
from glassfold.circuits.edges import PORTS
from glassfold.circuits.splitting import Layer, SplitModel
from glassfold.core.precision import computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.compiling import Flat, program
from glassfold.core.semantics.probe import AFTER, BEFORE
from glassfold.core.semantics.running import forward_rule
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.semantics.xla_options import for_gradients
from glassfold.core.term import Network
from glassfold.core.values import Padded, Value
from glassfold.deferred import jax, jnp
from glassfold.layers.causal_transformer import ATTENTION, HEADS, MLP, blocks_of
from glassfold.ndarrays import Bools, Floats

_TOKENS_AT_ONCE = 64


class _LayerTaps(NamedTuple):
    stream: Any  # as the layer reads it
    projections: Any  # a tuple of three
    heads: Any
    mlp_input: Any
    mlp: Any


@final
class Pass:
    """One pass of DeepLIFT over a batch, which records what each part of each layer read and gave.

    `output` and `baseline_output` are the measured numbers of the two runs.
    """

    def __init__(self, model: SplitModel, batch: Batch) -> None:
        self._model, self.batch, places = model, batch, _places(model.net)
        runs = score_tokens(
            model.net, batch.x, batch.baseline, batch.target, places=jax.tree.leaves(places)
        )
        self.output, self.baseline_output = runs.output, runs.baseline_output
        self._layers, self._last = jax.tree.map(runs.inner.__getitem__, places)
        # With a copy of the stream for each head, arrays are large, and fresh memory is slow.
        count, length = batch.x.shape
        size = math.ceil(count / math.ceil(count * length / _TOKENS_AT_ONCE))
        firsts = (min(first, count - size) for first in range(0, count, size))
        self._chunks = [slice(first, first + size) for first in firsts]

    def scores(self) -> Floats:
        """Return each edge's score, summed over the rows."""
        edges, changes = self._model.edges, self._changes_so_far()
        scores, flat = np.zeros(edges.exists.shape), changes.reshape(len(changes), -1)
        multipliers = np.empty((len(PORTS), edges.heads, *changes.shape[1:]), changes.dtype)
        for layer, taps, (heads, mlp), (into_heads, into_mlp) in self._each_layer():
            parts, stream = (_flat(layer.norm), [*map(_flat, layer.split_projections)]), taps.stream
            given = stream.baseline, stream.point, [tap.multiplier for tap in taps.projections]
            for rows in self._chunks:
                with computing_in(changes.dtype):
                    found = _at_copies(*parts, *jax.tree.map(itemgetter(rows), given))
                for port, each in enumerate(found):
                    multipliers[port, :, rows] = each
            at_copies = multipliers.reshape(-1, flat.shape[1])
            scores[: heads.start, into_heads] = (at_copies @ flat[: heads.start].T).T
            self._by_head(layer, _change(taps.heads), changes[heads])
            scores[: mlp.start, into_mlp.start] = flat[: mlp.start] @ _multiplier(taps.mlp_input)
            changes[mlp] = _change(taps.mlp)
        scores[:, -1] = flat @ _multiplier(self._last)
        return scores

    def patched(self, mask: Bools) -> Floats:
        """Return each row's measured number if edges outside `mask` carry the baseline's values.

        This is what `circuit_network` computes. It is quicker, since the baseline's run is known
        and a part that no edge reads is left out.
        """
        changes, is_read = self._changes_so_far(), mask.any(1)

        def read(inputs: slice, tap: Tap, rows: slice = slice(None)) -> Floats:
            copies = np.repeat(tap.baseline.values[rows, :, None], mask[:, inputs].shape[1], 2)
            for source, copy in np.argwhere(mask[:, inputs]):
                copies[:, :, copy] += changes[source, rows]
            return copies

        for layer, taps, (heads, mlp), (into_heads, into_mlp) in self._each_layer():
            if is_read[heads].any():
                change = np.empty_like(at_baseline := taps.heads.baseline.values)
                for rows in self._chunks:
                    mixed = _run(layer.split_heads, read(into_heads, taps.stream, rows))
                    change[rows] = mixed - at_baseline[rows]
                self._by_head(layer, change, changes[heads])
            if is_read[mlp].any():
                fed = _run(layer.mlp, read(into_mlp, taps.mlp_input)[:, :, 0])
                changes[mlp] = fed - taps.mlp.baseline.values
        net = self._model.net
        last = _run(net[-2], read(slice(-1, None), self._last)[:, :, 0])
        return values_from_states(net, Padded(last), self.batch.target)

    def _by_head(self, layer: Layer, change: Floats, out: Floats) -> None:
        """Write what this change in the heads' values adds to the stream, head by head."""
        for rows in self._chunks:
            out[:, rows] = np.moveaxis(_run(layer.split_output, change[rows]), 2, 0)

    def _changes_so_far(self) -> Floats:
        """Return room for each source's change, as sources × rows × tokens × width."""
        embedding = _change(self._layers[0].stream)
        changes = np.empty((len(self._model.edges.exists), *embedding.shape), embedding.dtype)
        changes[0] = embedding
        return changes

    def _each_layer(self) -> Iterator[tuple[Any, ...]]:
        edges = self._model.edges
        for number, both in enumerate(zip(self._model.layers, self._layers, strict=True)):
            yield *both, edges.sources_in(number), edges.inputs_in(number)


@cache_per_network
def _places(net: Network) -> tuple[list[_LayerTaps], str]:
    """Return the places to record in each layer, and that of the stream after the last."""
    trails = {visit.path: visit.trail for visit in visits(net)}
    layers = []
    for number, block in enumerate(blocks_of(net), 1):
        heads = number, block.name, ATTENTION, 1, HEADS
        projections = tuple(trails[*heads, port] + AFTER for port in PORTS)
        stream, mlp = trails[number,] + BEFORE, trails[number, block.name, MLP]
        layers.append(
            _LayerTaps(stream, projections, trails[heads] + AFTER, mlp + BEFORE, mlp + AFTER)
        )
    return layers, trails[len(net) - 2,] + BEFORE


def _change(tap: Tap) -> Floats:
    return tap.point.values - tap.baseline.values


def _multiplier(tap: Tap) -> Floats:
    return tap.multiplier.values.ravel()


_flat = cache_per_network(Flat.of)


@program(tune=lambda **_: for_gradients())
def _at_copies(
    norm: Flat, projections: list[Flat], baseline: Padded, x: Padded, multipliers: list[Padded]
) -> list[jax.Array]:
    """Carry multipliers from the queries, keys and values to each one's own copy of the stream."""
    (*places, width), found = x.values.shape, []
    for projection, back in zip(projections, multipliers, strict=True):
        # A projection is linear, so its multipliers are the same at any input.
        zeros = Padded(jnp.zeros((*places, back.values.shape[2], width), x.values.dtype))
        (normalised,) = pull_back(
            projection.whole(), zeros, zeros, Padded(back.values[None])
        ).values
        by_head = Padded(jnp.moveaxis(normalised, 2, 0))
        found.append(pull_back(norm.whole(), baseline, x, by_head).values)
    return found


def _run(part: Network, x: Floats) -> Floats:
    with computing_in(x.dtype):
        return np.asarray(_compiled(_flat(part), x))


@program(tune=lambda **_: for_gradients())
def _compiled(part: Flat, x: jax.Array) -> Value:
    return walk(part.whole(), Padded(x), Scope(forward_rule, Rows(len(x), x.dtype))).values
