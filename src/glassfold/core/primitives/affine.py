"""The affine primitives that do arithmetic without weights."""

import functools
import operator
from typing import final

import numpy as np

from glassfold.core import types
from glassfold.core.primitives.families import (
    ElementwiseAffine,
    Lookup,
    Move,
    Rows,
    Summing,
    without_axis,
)
from glassfold.core.primitives.weighted import rows_of, token_count
from glassfold.core.pytrees import static
from glassfold.core.types import Array, Mismatch, Seq, Token, Type
from glassfold.core.values import Fixed, Numeric, Padded, Value, lengths_of
from glassfold.deferred import jax, jnp


@final
class Zeros(Move):
    """A layer that takes no input and gives zeros of its output type `cod`.

    It supplies the initial state of a recurrent network.
    """

    kind = "zeros"
    cod: Type = static()

    def apply(self, x: Value, rows: Rows) -> Value:
        def zeros(atom: Array | Token) -> jax.Array:
            if isinstance(atom, Token):
                return jnp.zeros(rows.count, jnp.int32)
            return jnp.zeros((rows.count, *atom.shape), rows.dtype)

        return types.map_atoms(zeros, self.cod)


@final
class Tokens(Move):
    """Gives a fixed sequence of tokens from no input."""

    kind = "tokens"
    token: Token = static()
    sentence: Fixed

    @property
    def cod(self) -> Type:
        return Seq(self.token)

    def apply(self, x: Value, rows: Rows) -> Value:
        return Padded(jnp.tile(self.sentence.array.astype(np.int32), (rows.count, 1)))


@final
class Rescale(ElementwiseAffine):
    """Computes `scale · x + shift`, with constants that training leaves alone."""

    kind = "rescale"
    scale: Fixed
    shift: Fixed

    @property
    def cod(self) -> Type:
        shape = types.expect_array(self.dom).shape
        for constant in (self.scale.array.shape, self.shift.array.shape):
            if joint_shape(shape, constant) != shape:
                raise Mismatch(f"an Array that constants of shape {constant} broadcast to")
        return self.dom

    def apply(self, x: Value, rows: Rows) -> Value:
        return x * self.scale.like(x) + self.shift.like(x)


def joint_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape that these shapes broadcast to, or None if they do not."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


@final
class Add(Summing):
    kind = "add"

    @property
    def cod(self) -> Type:
        return common_array(self.dom)

    def apply(self, x: Value, rows: Rows) -> Value:
        return functools.reduce(operator.add, x)


def common_array(dom: Type) -> Array:
    first, *others = types.expect_arrays(dom)
    if any(other != first for other in others):
        raise Mismatch("Arrays of the same shape")
    return first


@final
class Sum(Summing):
    """The sum or mean along an axis, or over time. An empty sequence gives zeros."""

    kind = "sum"
    axis: int | None = static()
    mean: bool = static()

    @property
    def cod(self) -> Type:
        return without_axis(self.dom, self.axis)

    @property
    def label(self) -> str:
        return "mean" if self.mean else "sum"

    def apply(self, x: Value, rows: Rows) -> Value:
        if self.axis is not None:
            return x.mean(self.axis + 1) if self.mean else x.sum(self.axis + 1)
        total = x.values.sum(1)
        counts = jnp.maximum(lengths_of(x), 1).astype(total.dtype)
        return total / counts.reshape(-1, *[1] * (total.ndim - 1)) if self.mean else total


@final
class OneHot(Lookup):
    kind = "one_hot"

    @property
    def cod(self) -> Type:
        return Array(token_count(self.dom))

    def apply(self, x: Value, rows: Rows) -> Value:
        count = token_count(self.dom)
        in_range = ((x >= 0) & (x < count))[:, None]
        return jnp.where(in_range, jax.nn.one_hot(x, count, dtype=rows.dtype), np.nan)


@final
class Mask(Lookup):
    """An attention mask: a token gives (0, 1) if `on[token]` is true, and otherwise (1, 0).

    A mask only says where to look. So attribution uses the input's mask for the baseline too,
    unless the baseline has tokens of its own.
    """

    kind = "mask"
    on: Fixed

    @property
    def cod(self) -> Type:
        if self.on.array.shape != (token_count(self.dom),):
            raise Mismatch(Token(self.on.array.size))
        return Array(2)

    @property
    def table(self) -> Numeric:
        on = self.on.array.astype(np.float32)[:, None]
        return on * np.array([[-1, 1]], on.dtype) + np.array([[1, 0]], on.dtype)

    def apply(self, x: Value, rows: Rows) -> Value:
        return rows_of(jnp.asarray(self.table), x).astype(rows.dtype)


@final
class Impute(Move):
    """Replaces missing values (NaN) by `fill`. Other numbers, and bounds, pass unchanged."""

    kind = "impute"
    fill: Fixed

    @property
    def cod(self) -> Type:
        if types.expect_array(self.dom).shape != self.fill.array.shape:
            raise Mismatch(Array(*self.fill.array.shape))
        return self.dom

    def apply(self, x: Value, rows: Rows) -> Value:
        return jnp.where(jnp.isnan(x), self.fill.like(x), x)


@final
class Dropout(Move):
    """Zeroes each number with probability `rate`, in training only.

    If `whole` is true, the entire array is either zeroed or kept.
    """

    kind = "dropout"
    rate: float = static()
    whole: bool = static()

    @property
    def cod(self) -> Type:
        return types.expect_array(self.dom)

    def apply(self, x: Value, rows: Rows) -> Value:
        return x
