"""Bounds a forest in JAX, by the least and the greatest leaf of each tree that a box reaches."""

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.precision import SINGLE
from glassfold.core.primitives.forest import Forest, ancestors, as_indices, bins_of
from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.forests.trees import Trees


def bound_forest(node: Forest, x: Box, rounding: Rounding) -> Box:
    """Bound a forest's outputs over each row's box. The bounds have a gradient in the leaves."""
    trees, values = node.trees, node.values.astype(rounding.bounds)[:, None]
    is_reached = _reached(trees, x)[as_indices(np.flatnonzero(trees.is_leaf)), :, None]

    def greatest(of_leaves: jax.Array) -> jax.Array:
        owners = as_indices(trees.tree_of_nodes[trees.is_leaf])
        best = jax.ops.segment_max(of_leaves, owners, len(trees), indices_are_sorted=True)
        return node.total(best.swapaxes(0, 1))

    low, high = (greatest(jnp.where(is_reached, each, -np.inf)) for each in (-values, values))
    bias = node.bias.astype(rounding.bounds)[None]
    # A compiled maximum may drop NaN, but keeps infinity.
    size = greatest(jnp.where(jnp.isnan(values), np.inf, abs(values))) + abs(bias)
    size = jax.lax.stop_gradient(size)
    adding = Rounding(SINGLE, rounding.bounds) if node.sums_in_single else rounding
    error = adding.share(len(trees) + 4) * adding.size(size)
    return adding.checked(Box(bias - low, bias + high).widened(error), size)


def _reached(trees: Trees, x: Box) -> jax.Array:
    """Tell, as nodes × rows, whether each split above a node sends some of the box toward it."""
    is_reached = jnp.ones((len(trees.features), len(x.lower)), bool)
    if not trees.levels:
        return is_reached
    splits = np.flatnonzero(~trees.is_leaf)
    for side, is_taken in enumerate(_sides_taken(trees, splits, x)):
        is_reached = is_reached.at[as_indices(trees.left[splits] + side)].set(is_taken)
    for above in ancestors(trees):
        is_reached &= is_reached[as_indices(above)]
    return is_reached


def _sides_taken(trees: Trees, splits: np.ndarray, x: Box) -> tuple[jax.Array, jax.Array]:
    """Tell, as splits × rows, whether some of the box goes left, and whether some goes right. A
    feature of which nothing is known may be any number, or missing."""
    is_lost = jnp.isnan(x.lower) | jnp.isnan(x.upper)
    ends = jnp.where(is_lost, -np.inf, x.lower), jnp.where(is_lost, np.inf, x.upper)
    (first, is_missing), (last, may_miss) = (bins_of(trees, end) for end in ends)
    may_miss |= is_lost[:, as_indices([*trees.edges])]
    slots = as_indices(trees.routing.columns[splits] % len(trees.edges))
    first, last, is_missing, may_miss = (a.T[slots] for a in (first, last, is_missing, may_miss))
    before = as_indices(np.cumsum(np.append(0, trees.routing.sides)))
    starts = as_indices(trees.routing.starts[splits, None])
    rights = before[starts + last + 1] - before[starts + first]
    missing_left = trees.missing_left[splits, None]
    return (
        (~is_missing & (rights <= last - first)) | (may_miss & missing_left),
        (~is_missing & (rights > 0)) | (may_miss & ~missing_left),
    )
