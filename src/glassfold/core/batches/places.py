"""Gather chosen steps or nodes of each example, such as a tree's leaves, and scatter them back."""

from typing import NamedTuple

from glassfold.core.values import Value, select, with_capacity
from glassfold.deferred import jax, jnp


def take_from_rows(values: Value, positions: jax.Array) -> Value:
    """Return `values[row, positions[row]]` for each row of a batch."""
    row = jax.lax.broadcasted_iota(jnp.int32, positions.shape, 0)
    return jax.tree.map(lambda a: a.at[row, positions].get(mode="clip"), values)


class Places(NamedTuple):
    """A selection of sequence steps or tree nodes in each row of a batch, such as the leaves."""

    wanted: jax.Array  # rows × capacity
    ranks: jax.Array  # of each wanted place, among those in its row
    positions: jax.Array  # rows × most
    live: jax.Array  # whether the row has that many

    @staticmethod
    def where(wanted: jax.Array, most: int) -> "Places":
        ranks = jnp.cumsum(wanted, axis=1, dtype=jnp.int32) - 1
        row, place = jnp.indices(wanted.shape, jnp.int32)
        blank = jnp.zeros((len(wanted), most), jnp.int32)
        positions = blank.at[row, jnp.where(wanted, ranks, most)].set(place, mode="drop")
        live = jnp.arange(most, dtype=jnp.int32)[None] <= ranks[:, -1:]
        return Places(wanted, ranks, positions, live)

    @property
    def most(self) -> int:
        return self.positions.shape[1]

    def gathered(self, values: Value) -> Value:
        return take_from_rows(values, self.positions)

    def scattered(self, values: Value) -> Value:
        """Put gathered values back at the selected steps or nodes, with zeros elsewhere."""
        return select(
            self.wanted, take_from_rows(with_capacity(values, max(1, self.most)), self.ranks)
        )
