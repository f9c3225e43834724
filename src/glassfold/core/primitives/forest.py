"""The forest primitive. A decision tree is a fold over its splits, and a forest sums some."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.precision import DOUBLE, Float, as_weights
from glassfold.core.primitives.families import Rows
from glassfold.core.primitives.weighted import Weighted, add_bias, vector_size
from glassfold.core.types import Array, Mismatch, Type
from glassfold.core.values import Value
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
    trees: Trees = eqx.field(static=True)
    values: jax.Array  # leaves × the outputs of one tree
    bias: jax.Array
    # Whether the library that it came from adds in float32, which proofs then allow for.
    sums_in_single: bool = eqx.field(static=True, default=False)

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
        return Forest(Array(inputs), bool(dtype == DOUBLE), trees, *weights, sums_in_single)

    def __check_init__(self) -> None:
        if self.trees.features.max() >= vector_size(self.dom):
            raise Mismatch(f"an Array of at least {self.trees.features.max() + 1} features")
        if not (
            (self.values.ndim, self.bias.ndim) == (2, 1)
            and len(self.values) == self.trees.leaf_count
            and 0 < self.values.shape[1] <= len(self.bias) - self.trees.outputs.max()
        ):
            raise GlassfoldError("The leaf values of this forest do not fit its trees.")

    @property
    def cod(self) -> Type:
        return Array(len(self.bias))

    def apply(self, x: Value, rows: Rows) -> Value:
        def leaves(xs: Floats) -> np.ndarray:
            reached = self.trees.leaves(np.asarray(xs).reshape(-1, xs.shape[-1]))
            return reached.reshape(*xs.shape[:-1], len(self.trees)).astype(np.int32)

        # NumPy finds the leaves, so every interpretation splits a number in the same way.
        shape = jax.ShapeDtypeStruct((len(x), len(self.trees)), np.int32)
        reached = jax.pure_callback(
            leaves, shape, jax.lax.stop_gradient(x), vmap_method="expand_dims"
        )
        outputs = (
            self.trees.outputs[:, None] + np.arange(self.values.shape[1], dtype=np.int32)[None]
        )
        sums = jnp.zeros((len(x), len(self.bias)), x.dtype)
        return add_bias(sums.at[:, outputs].add(self.values.astype(x.dtype)[reached]), self.bias)
