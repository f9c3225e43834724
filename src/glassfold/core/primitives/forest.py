"""The forest primitive. A decision tree is a fold over its splits, and a forest sums some."""

from typing import final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.weighted import Weighted, add_bias, vector_size
from glassfold.core.pytrees import static
from glassfold.core.recursion import nodes
from glassfold.core.term import Network
from glassfold.core.types import Array, Mismatch, Type
from glassfold.core.values import Value
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Floats


@final
class Forest(Weighted):
    """Adds up `bias` and the leaf that the input reaches in each of some decision trees.

    The leaf values are the weights, and the splits are fixed. So the output's gradient is 0 in the
    input, and 1 in each leaf that was reached. NaN is a missing value, which each split sends one
    way.
    """

    kind = "forest"
    units: int = static()
    trees: Trees = static()
    values: jax.Array  # leaves × the outputs of one tree
    bias: jax.Array
    # Whether the library that it came from adds in float32, which proofs then allow for.
    sums_in_single: bool = static(default=False)

    @staticmethod
    def of(
        inputs: int,
        trees: Trees,
        values: Floats,
        bias: Floats,
        dtype: Float = DOUBLE,
        sums_in_single: bool = False,
    ) -> "Forest":
        weights = as_weights(values, dtype), as_weights(bias, dtype)
        is_double = bool(dtype == DOUBLE)
        return Forest(Array(inputs), is_double, len(bias), trees, *weights, sums_in_single)

    def __check_init__(self) -> None:
        if (least := int(self.trees.features.max()) + 1) > vector_size(self.dom):
            raise Mismatch(f"an Array of at least {least} features")
        if not (
            (self.values.ndim, self.bias.shape) == (2, (self.units,))
            and len(self.values) == self.trees.leaf_count
            and 0 < self.values.shape[1] <= self.units - int(self.trees.outputs.max())
        ):
            raise GlassfoldError("The leaf values of this forest do not fit its trees.")

    @property
    def cod(self) -> Type:
        return Array(self.units)

    def apply(self, x: Value, rows: Rows) -> Value:
        return add_bias(self.total(self.values.astype(x.dtype)[_leaves(self.trees, x)]), self.bias)

    def total(self, of_trees: jax.Array) -> jax.Array:
        """Add up numbers of the shape rows × trees × outputs of a tree, into rows × outputs."""
        firsts, width = self.trees.outputs, self.values.shape[1]
        if width == self.units:
            return of_trees.sum(1)
        sums = jnp.zeros((len(of_trees), self.units), of_trees.dtype)
        return sums.at[:, firsts[:, None] + np.arange(width, dtype=np.int32)[None]].add(of_trees)


def forests_in(net: Network) -> list[Forest]:
    return [node for _, node in nodes(net) if isinstance(node, Forest)]


def _leaves(trees: Trees, x: jax.Array) -> jax.Array:
    """Compute `Trees.leaves` in JAX, from the same tables."""
    reached = jnp.broadcast_to(as_indices(trees.roots), (len(x), len(trees)))
    if trees.levels:
        columns, starts, left = map(as_indices, (*trees.routing[:2], trees.left))
        sides, bins = jnp.asarray(trees.routing.sides), bins_of(trees, x)
        counts = as_indices([[*map(len, trees.edges.values())]])
        bins = jnp.hstack([bins, jnp.where(bins > counts, 0, bins)])

        def descend(_: int, reached: jax.Array) -> jax.Array:
            its_bins = jnp.take_along_axis(bins, columns[reached], 1, mode="clip")
            return left[reached] + sides[starts[reached] + its_bins].astype(np.int32)

        reached = jax.lax.fori_loop(0, len(trees.levels), descend, reached)
    return as_indices(trees.leaf_numbers)[reached]


def bins_of(trees: Trees, x: jax.Array) -> jax.Array:
    """Compute `Trees.bins` in JAX by binary search, for all the features that the trees read."""
    counts = np.array([*map(len, trees.edges.values())])
    cuts = np.concatenate([*trees.edges.values(), [trees.largest]])
    with np.errstate(over="ignore", under="ignore"):  # rounded down, a cut splits numbers as before
        near = cuts.astype(x.dtype)
        near = np.where(near > cuts, np.nextafter(near, x.dtype.type(-np.inf)), near)
    x = jax.lax.stop_gradient(x)[:, as_indices([*trees.edges])]
    edges, numbers = _ordered(jnp.asarray(near)), _ordered(x)
    before, most = as_indices([np.cumsum(counts) - counts - 1]), as_indices([counts])

    def narrow(bins: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        further = bins + step
        return jnp.where(
            (further <= most) & (edges[before + further] < numbers), further, bins
        ), None

    steps = as_indices(2 ** np.arange(int(counts.max()).bit_length())[::-1])
    bins = jax.lax.scan(narrow, jnp.zeros(x.shape, np.int32), steps)[0]
    return jnp.where(jnp.isnan(x) | (numbers > edges[-1]), most + 1, bins)


def _ordered(x: jax.Array) -> jax.Array:
    """Map floats to integers in the same order, since XLA compares a subnormal float as 0."""
    bits = jax.lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


def as_indices(numbers: ArrayLike) -> jax.Array:
    return jnp.asarray(np.asarray(numbers, np.int32))
