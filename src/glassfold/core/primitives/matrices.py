"""The primitives of attention: the product of two matrices that both vary, and the transpose."""

from typing import final

from glassfold.core.primitives.families import Move, Primitive, Rows
from glassfold.core.pytrees import static
from glassfold.core.types import Array, Mismatch, Seq, Type, expect_array
from glassfold.core.values import (
    Padded,
    Value,
    extent,
    lengths_of,
    live_places,
    select,
    with_capacity,
)
from glassfold.deferred import jax, jnp


@final
class MatMul(Primitive):
    """Multiplies two matrices, in whichever of three forms its input's type allows.

        (Array(…, n, k), Array(…, k, m))       → Array(…, n, m)       A·B
        (Seq(Array(…, k)), Seq(Array(…, k)))   → Seq(Seq(Array(…)))   Q·Kᵀ, each step with each
        (Seq(Seq(Array(…))), Seq(Array(…, m))) → Seq(Array(…, m))     P·V

    The axes `…` hold matrices side by side. In P·V a row and V are read as far as the shorter.
    """

    kind = "matmul"

    @property
    def cod(self) -> Type:
        match self.dom:
            case (Array((*side, n, k)), Array((*other, inner, m))) if (side, k) == (other, inner):
                return Array(*side, n, m)
            case (Seq(Array((*side, _)) as query), Seq(key)) if query == key:
                return Seq(Seq(Array(*side)))
            case (Seq(Seq(Array(side))), Seq(Array((*other, _))) as values) if side == (*other,):
                return values
        raise Mismatch("a pair of matrices that can be multiplied")

    @property
    def is_of_steps(self) -> bool:
        """Whether this multiplies sequences, as attention does, and not plain arrays."""
        return isinstance(self.cod, Seq)

    def apply(self, x: Value, rows: Rows) -> Value:
        a, b = x
        if not isinstance(a, Padded):
            return jnp.matmul(a, b, precision="highest")
        if isinstance(a.values, Padded):
            shorter = min(a.values.values.shape[2], extent(b)[1])
            weights, values = a.values.values[:, :, :shorter], with_capacity(b.values, shorter)
            mixed = jnp.einsum("rts...,rs...m->rt...m", weights, values, precision="highest")
            return Padded(mixed, a.lengths)
        scores = jnp.einsum("rt...k,rs...k->rts...", a.values, b.values, precision="highest")
        return Padded(Padded(scores, _for_each_step(a, b.lengths)), a.lengths)


def _for_each_step(x: Padded, lengths: jax.Array | None) -> jax.Array | None:
    """Repeat each row's entry of `lengths` at every step of `x`, as the inner sequences' lengths.

    The result is rows × steps, with 0 at the steps of `x` that are padding.
    """
    if lengths is None:
        return None
    return select(live_places(x), jnp.broadcast_to(lengths[:, None], extent(x)))


@final
class Transpose(Move):
    """Puts an Array's axes in this `order`, or without one swaps the levels of `Seq(Seq(a))`.

    The swap is like `zip(*rows)`: its result is as long as the shortest row.
    """

    kind = "transpose"
    order: tuple[int, ...] | None = static()

    @property
    def cod(self) -> Type:
        if self.order is None:
            if not (isinstance(self.dom, Seq) and isinstance(self.dom.item, Seq)):
                raise Mismatch("a Seq of Seqs")
            return self.dom
        shape = expect_array(self.dom).shape
        if sorted(self.order) != [*range(len(shape))]:
            raise Mismatch(f"an Array whose axes can take the order {self.order}")
        return Array(*(shape[axis] for axis in self.order))

    def apply(self, x: Value, rows: Rows) -> Value:
        if self.order is not None:
            return x.transpose(0, *(axis + 1 for axis in self.order))
        inner, lengths = x.values, None
        values = jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), inner.values)
        if inner.lengths is not None or x.lengths is not None:
            widest = jnp.full(extent(x), extent(Padded(values))[1], jnp.int32)
            widths = widest if inner.lengths is None else inner.lengths
            lengths = select(lengths_of(x) > 0, select(live_places(x), widths, widest).min(1))
        columns = Padded(values, lengths)
        values = select(live_places(columns), values)
        return Padded(Padded(values, _for_each_step(columns, x.lengths)), lengths)
