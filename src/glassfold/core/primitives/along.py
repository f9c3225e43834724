"""`Along` lets the same code for max and softmax work on an array's axis and over time."""

from typing import Any, final

import numpy as np

from glassfold.core.pytrees import Pytree, static
from glassfold.core.values import Padded, Value, live_places, select
from glassfold.deferred import jax, jnp


@final
class Along(Pytree):
    """The axis that a max or a softmax works along. For a time axis, it has the lengths too."""

    axis: int = static()
    is_time: bool = static()
    lengths: jax.Array | None = None

    @staticmethod
    def of(node: Any, x: Value) -> "Along":
        return Along(1, True, x.lengths) if node.axis is None else Along(node.axis + 1, False)

    def values(self, x: Value) -> Value:
        return x.values if self.is_time else x

    def like(self, values: Value) -> Value:
        return Padded(values, self.lengths) if self.is_time else values

    def masked(self, values: Value, padding: Value = None) -> Value:
        return select(live_places(Padded(values, self.lengths)), values, padding)

    def lowest_padding(self, x: Value) -> jax.Array:
        """Return the values of `x` with the lowest finite number as padding (−∞ would give NaN)."""
        values = self.values(x)
        return self.masked(values, jnp.full_like(values, np.finfo(values.dtype).min))

    def spread(self, reduced: jax.Array) -> jax.Array:
        return jnp.expand_dims(reduced, self.axis)

    def winner(self, x: Value) -> jax.Array:
        """Return a one-hot mask of the argmax along the axis, all false for an empty sequence."""
        values = self.lowest_padding(x)
        place = jax.lax.broadcasted_iota(jnp.int32, values.shape, self.axis)
        if values.shape[self.axis] == 2:  # as in pooling, where one comparison is much faster
            first, second = jnp.split(values, 2, self.axis)
            return self.masked((place == 1) == (second > first))
        return self.masked(place == self.spread(jax.lax.argmax(values, self.axis, jnp.int32)))
