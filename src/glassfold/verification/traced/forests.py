"""Bounds a forest in JAX, by the least and the greatest leaf of each tree that a box reaches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.precision import DOUBLE, SINGLE
from glassfold.core.primitives.forest import Forest, as_indices, bins_of
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.forests.leaves import Leaves
from glassfold.flat_graph.forests.operation import ForestSum
from glassfold.flat_graph.forests.trees import Trees


def bound_forest(node: Forest, x: Box, rounding: Rounding) -> Box:
    """Bound a forest's outputs over each row's box. The bounds have a gradient in the leaves."""
    leaves, count = _numbered_leaves(node.trees), len(node.trees)
    values = node.values.astype(rounding.bounds)[as_indices(leaves.values)]
    is_reached = _reached(node.trees, leaves, x)[..., None]

    def greatest(of_leaves: jax.Array) -> jax.Array:
        best = jax.ops.segment_max(of_leaves, as_indices(leaves.trees), count)
        return node.total(best.swapaxes(0, 1))

    low, high = (greatest(jnp.where(is_reached, each, -np.inf)) for each in (-values, values))
    bias = node.bias.astype(rounding.bounds)[None]
    # A compiled maximum may drop NaN, but keeps infinity.
    size = greatest(jnp.where(jnp.isnan(values), np.inf, abs(values))) + abs(bias)
    size = jax.lax.stop_gradient(size)
    adding = Rounding(SINGLE, rounding.bounds) if node.sums_in_single else rounding
    error = adding.share(count + 4) * adding.size(size)
    return adding.checked(Box(bias - low, bias + high).widened(error), size)


@functools.lru_cache(4)
def _numbered_leaves(trees: Trees) -> Leaves:
    """Return the leaves that some input reaches, each with its number as its value."""
    return ForestSum(trees, np.arange(float(trees.leaf_count))[:, None], np.zeros(1), DOUBLE).leaves


def _reached(trees: Trees, leaves: Leaves, x: Box) -> jax.Array:
    """Tell, as leaves × rows, whether the box meets each of a leaf's conditions in some run of
    bins. A feature of which nothing is known may be any number, or missing."""
    if not trees.levels:
        return jnp.ones((len(leaves.trees), len(x.lower)), bool)
    is_lost = jnp.isnan(x.lower) | jnp.isnan(x.upper)
    first = bins_of(trees, jnp.where(is_lost, -np.inf, x.lower)).T
    last = bins_of(trees, jnp.where(is_lost, np.nan, x.upper)).T
    runs, owners = [], np.zeros(0, int)  # the leaf of each condition
    for i, each in leaves.conditions.items():
        narrowed = np.flatnonzero((each != leaves.axes[i].whole()[None]).any(1))
        conditions, starts, stops = leaves.axes[i].runs(each[narrowed])
        runs.append([len(owners) + conditions, np.full(len(starts), i), starts, stops])
        owners = np.append(owners, narrowed)
    of_runs, axes, lows, highs = map(as_indices, np.hstack(runs))
    meets = (lows[:, None] <= last[axes]) & (first[axes] < highs[:, None])
    is_met = jax.ops.segment_max(meets.astype(np.int8), of_runs, len(owners))
    return jax.ops.segment_min(is_met, as_indices(owners), len(leaves.trees)) > 0
