"""Training mode, in which dropout is random and batch norm uses the batch's statistics."""

from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.packing import pack, size
from glassfold.core.batches.padding import stacked, take
from glassfold.core.combinators import Frozen
from glassfold.core.paths import Path, spell
from glassfold.core.precision import Float, computing_in, to_caller
from glassfold.core.primitives.affine import Dropout
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.weighted import BatchNorm
from glassfold.core.recursion import nodes, rewrite
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import dtype_for, forward_rule
from glassfold.core.semantics.tuning import recomputing, tune_network
from glassfold.core.semantics.walk import Preparation, Scope, no_preparation, walk
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Value, select

# The running mean and variance of each batch norm, by its place.
Statistics: TypeAlias = dict[str, tuple[Any, Any]]


def training_mode(
    net: Network, xs: Value, key: jax.Array, statistics: Statistics | None = None
) -> tuple[Value, Statistics]:
    """Run a batch in training mode, and return its outputs and the new running statistics.

    This is for a training loop of your own: dropout is active, and batch norm uses the batch's own
    statistics. Pass the statistics on from step to step, and at the end put them into the network
    with `gf.with_statistics`.

    Args:
        net: The network.
        xs: A batch of inputs: a list, stacked arrays or `gf.Padded` sequences.
        key: A JAX random key, for dropout. Give a new one at each step.
        statistics: Those that the last step gave. By default they are the network's own.

    Returns:
        A pair `(outputs, statistics)`. The statistics are a dict from the place of each batch norm
        to its running mean and variance.

    Example:
        >>> import jax
        >>> net = gf.batch_norm().init(gf.Array(1))
        >>> ys, statistics = gf.training_mode(net, [[8.0], [12.0]], jax.random.key(0))
        >>> [round(y, 3) for y in ys[:, 0].tolist()]
        [-1.0, 1.0]
        >>> [round(float(mean[0]), 3) for mean, _ in statistics.values()]  # 0.1 of the way to 10
        [1.0]
    """
    dtype = dtype_for(net, xs)
    with computing_in(dtype, net, xs, key):
        store = pack(net.dom, xs, dtype)
        x = take(store, np.arange(size(store), dtype=np.int32))
        statistics = statistics_of(net, dtype) if statistics is None else statistics
        ys, statistics = _compiled(net, x, key, statistics, size(store), dtype)
    return to_caller(stacked(ys)), to_caller(statistics)


@program("count", "dtype")
def _compiled(
    net: Network, x: Value, key: jax.Array, statistics: Statistics, count: int, dtype: Float
) -> tuple[Value, Statistics]:
    return run_training(net, x, Rows(count, dtype), key, statistics)


def run_training(
    net: Network,
    x: Value,
    rows: Rows,
    key: jax.Array,
    statistics: Statistics,
    before_loop: Preparation = no_preparation,
) -> tuple[Value, Statistics]:
    """Run a packed batch in training mode, and return its outputs and the new statistics."""
    scope = Scope(_training_rule, rows, key, each_step=recomputing, before_loop=before_loop)
    y = walk(tune_network(net), x, scope)
    return y, {
        place: _update_statistics(statistics[place], scope.notes[place], norm.momentum)
        for place, norm in _batch_norms(net).items()
    }


def run_inference(net: Network, x: Value, rows: Rows, statistics: Statistics) -> Value:
    """Run in inference mode with batch-norm statistics passed in, to avoid recompiling."""

    def rule(node: Primitive, x: Value, scope: Scope) -> Value:
        if isinstance(node, BatchNorm) and not scope.is_frozen:
            return node.normalise(x, *statistics[spell(scope.path)])
        return forward_rule(node, x, scope)

    return walk(tune_network(net), x, Scope(rule, rows))


def _training_rule(node: Primitive, x: Value, scope: Scope) -> Value:
    if scope.is_frozen:
        return forward_rule(node, x, scope)
    if isinstance(node, Dropout) and node.rate:
        shape = (len(x),) + (1,) * (x.ndim - 1) if node.whole else x.shape
        kept = jax.random.bernoulli(scope.fresh_key(), np.float32(1 - node.rate), shape)
        return jnp.where(kept, x / (1 - node.rate), 0)
    if isinstance(node, BatchNorm):
        live, axes = scope.rows.live, tuple(range(x.ndim - 1))
        rows = jnp.asarray(len(x) if live is None else live.sum(), x.dtype)
        count = rows * (x[0].size // x.shape[-1])
        mean = select(live, x).sum(axes) / jnp.maximum(count, 1)
        deviation = select(live, x - jnp.broadcast_to(mean, x.shape))
        variance = jnp.square(deviation).sum(axes) / jnp.maximum(count, 1)
        scope.note(jax.lax.stop_gradient((count, mean, variance)))
        return node.normalise(x, mean, variance)
    return forward_rule(node, x, scope)


def _update_statistics(
    running: tuple[jax.Array, jax.Array],
    visits: tuple[jax.Array, jax.Array, jax.Array],
    momentum: float,
) -> tuple[jax.Array, jax.Array]:
    """Move a batch norm's running mean and variance toward those of the current batch.

    If the layer ran several times on the batch, the statistics of those calls are pooled.
    """
    counts, means, variances = visits
    total, counts = counts.sum(), counts[:, None]
    mean = (counts * means).sum(0) / jnp.maximum(total, 1)
    spread = (counts * (variances + jnp.square(means - mean[None]))).sum(0)
    unbiased = spread / jnp.maximum(total - 1, 1)
    rate = jnp.where(total > 1, momentum, 0).astype(mean.dtype)  # one value has no variance
    return running[0] + rate * (mean - running[0]), running[1] + rate * (unbiased - running[1])


def _batch_norms(net: Network) -> dict[str, BatchNorm]:
    """Return the batch norms that are not frozen, keyed by their paths in the network."""
    frozen = [path for path, node in nodes(net) if isinstance(node, Frozen)]
    return {
        spell(path): node
        for path, node in nodes(net)
        if isinstance(node, BatchNorm) and not any(path[: len(part)] == part for part in frozen)
    }


def statistics_of(net: Network, dtype: Float) -> Statistics:
    """Return the running mean and variance of each batch norm that is not frozen."""
    return {
        place: (norm.mean.array.astype(dtype), norm.variance.array.astype(dtype))
        for place, norm in _batch_norms(net).items()
    }


def with_statistics(net: Network, statistics: Statistics) -> Network:
    """Return the network with these running statistics in its batch norms.

    Args:
        net: The network, with its trained weights.
        statistics: The running means and variances, as the last call of `gf.training_mode` gave
            them.

    Returns:
        A network with the same weights, whose batch norms standardise by these statistics.

    Example:
        >>> import jax
        >>> net = gf.batch_norm(momentum=1.0).init(gf.Array(1))
        >>> _, statistics = gf.training_mode(net, [[8.0], [10.0], [12.0]], jax.random.key(0))
        >>> round(float(gf.with_statistics(net, statistics)([16.0])[0]), 3)  # (16 − 10) / 2
        3.0
    """

    changing = _batch_norms(net)

    def set_statistics(path: Path, node: Network) -> Network:
        if not isinstance(node, BatchNorm) or spell(path) not in changing:
            return node
        mean, variance = (Fixed(np.asarray(a, np.float64)) for a in statistics[spell(path)])
        return replace(node, mean=mean, variance=variance)

    return rewrite(net, set_statistics) if statistics else net
