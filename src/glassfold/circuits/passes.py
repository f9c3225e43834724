"""Scores every edge in one pass of DeepLIFT, and patches edges in the runs that the pass recorded.

An edge's score is its source's change from the baseline, times the multiplier at its input. That is
edge attribution patching (Syed, Rager and Conmy, 2023) with multipliers in place of gradients. So
the scores of the edges into a part add up to those of the edges out of it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.next_tokens import Tap, pull_back, score_tokens, values_from_states
from glassfold.attribution.visits import visits
from glassfold.circuits.batches import Batch, chunk_size
from glassfold.circuits.edges import PORTS
from glassfold.circuits.splitting import Layer, SplitModel
from glassfold.core.precision import computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.compiling import Flat, flat_of, program
from glassfold.core.semantics.probe import AFTER, BEFORE
from glassfold.core.semantics.running import forward_rule
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.semantics.xla_options import for_gradients
from glassfold.core.term import Network
from glassfold.core.values import Padded, Value
from glassfold.cores import thread_count
from glassfold.deferred import jax, jnp
from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.layers.causal_transformer import ATTENTION, HEADS, MLP, blocks_of
from glassfold.ndarrays import Bools, Floats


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
        self._net, self.batch, places = model.net, batch, _places(model.net)
        given = batch.x, batch.baseline, batch.target
        runs = score_tokens(model.net, *given, places=jax.tree.leaves(places))
        self.output, self.baseline_output = runs.output, runs.baseline_output
        taps, size = jax.tree.map(runs.inner.__getitem__, places), chunk_size(batch.x.shape[1])
        self._chunks = [
            _Chunk(model, *jax.tree.map(itemgetter(slice(first, first + size)), taps))
            for first in range(0, len(batch.x), size)
        ]

    def scores(self) -> Floats:
        """Return each edge's score, summed over the rows."""
        return np.sum(self._in_threads(_Chunk.scores), 0)

    def patched(self, mask: Bools) -> Floats:
        """Return each row's measured number if edges outside `mask` carry the baseline's values.

        This is what `circuit_network` computes. It is quicker, since the baseline's run is known
        and a part that no edge reads is left out.
        """
        states = np.concatenate(self._in_threads(lambda chunk: chunk.patched(mask)))
        return values_from_states(self._net, Padded(states), self.batch.target)

    def _in_threads(self, work: Callable[["_Chunk"], Floats]) -> list[Floats]:
        with one_blas_thread, ThreadPoolExecutor(thread_count(), "glassfold") as pool:
            return list(pool.map(work, self._chunks))


@final
class _Chunk:
    """The recorded values of a few rows."""

    def __init__(self, model: SplitModel, layers: list[_LayerTaps], last: Tap) -> None:
        self._model, self._layers, self._last = model, layers, last

    def scores(self) -> Floats:
        scores, changes = np.zeros(self._model.edges.exists.shape), self._changes_so_far()
        flat = changes.reshape(len(changes), -1)
        for layer, taps, (heads, mlp), (into_heads, into_mlp) in self._each_layer():
            parts, stream = (
                (flat_of(layer.norm), [*map(flat_of, layer.split_projections)]),
                taps.stream,
            )
            back = [tap.multiplier for tap in taps.projections]
            with computing_in(changes.dtype):
                multipliers = np.asarray(_at_copies(*parts, stream.baseline, stream.point, back))
            scores[: heads.start, into_heads] = flat[: heads.start] @ multipliers.T
            changes[heads] = _by_head(layer, _change(taps.heads))
            scores[: mlp.start, into_mlp.start] = flat[: mlp.start] @ _multiplier(taps.mlp_input)
            changes[mlp] = _change(taps.mlp)
        scores[:, -1] = flat @ _multiplier(self._last)
        return scores

    def patched(self, mask: Bools) -> Floats:
        """Return what the model's last layer reads, in the circuit."""
        changes = self._changes_so_far()

        def read(inputs: slice, tap: Tap) -> Floats:
            copies = np.repeat(tap.baseline.values[:, :, None], mask[:, inputs].shape[1], 2)
            for source, copy in np.argwhere(mask[:, inputs]):
                copies[:, :, copy] += changes[source]
            return copies

        for layer, taps, (heads, mlp), (into_heads, into_mlp) in self._each_layer():
            if mask[heads].any():
                mixed = _run(layer.split_heads, read(into_heads, taps.stream))
                changes[heads] = _by_head(layer, mixed - taps.heads.baseline.values)
            if mask[mlp].any():
                fed = _run(layer.mlp, read(into_mlp, taps.mlp_input)[:, :, 0])
                changes[mlp] = fed - taps.mlp.baseline.values
        return _run(self._model.net[-2], read(slice(-1, None), self._last)[:, :, 0])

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


def _by_head(layer: Layer, change: Floats) -> Floats:
    """Return what this change in the heads' values adds to the stream, head by head."""
    return np.moveaxis(_run(layer.split_output, change), 2, 0)


def _multiplier(tap: Tap) -> Floats:
    return tap.multiplier.values.ravel()


@program(tune=lambda **_: for_gradients())
def _at_copies(
    norm: Flat, projections: list[Flat], baseline: Padded, x: Padded, multipliers: list[Padded]
) -> jax.Array:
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
    return jnp.concatenate(found).reshape(-1, x.values.size)


def _run(part: Network, x: Floats) -> Floats:
    with computing_in(x.dtype):
        return np.asarray(_compiled(flat_of(part), x))


@program(tune=lambda **_: for_gradients())
def _compiled(part: Flat, x: Value) -> Value:
    return walk(part.whole(), Padded(x), Scope(forward_rule, Rows(len(x), x.dtype))).values
