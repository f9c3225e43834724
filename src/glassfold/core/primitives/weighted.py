"""The affine primitives that hold trainable weights."""

from dataclasses import fields, replace
from typing import final

import numpy as np

from glassfold.core.paths import Path
from glassfold.core.precision import DOUBLE, Float, as_weights, computing_in, to_caller, widest
from glassfold.core.primitives.families import ElementwiseAffine, Lookup, Primitive, Rows, Summing
from glassfold.core.primitives.windows import Sliding
from glassfold.core.pytrees import static
from glassfold.core.recursion import cache_per_network, nodes, rewrite
from glassfold.core.term import Network
from glassfold.core.types import (
    Array,
    Mismatch,
    Token,
    Type,
    array_hint,
    expect_array,
    flatten_hint,
)
from glassfold.core.values import Fixed, Numeric, Value
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools


class Weighted(Primitive):
    """A primitive with trainable weights."""

    # Whether the weights are float64. They cannot show it, since JAX truncates them on their way
    # into jit unless x64 is on.
    double: bool = static()


def _check_shape(what: str, array: Numeric | None, *shape: int) -> None:
    if array is not None and array.shape != shape:
        raise GlassfoldError(f"The {what} has shape {array.shape}, but must have {shape}.")


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)


def vector_size(dom: Type) -> int:
    if isinstance(dom, Array) and len(dom.shape) != 1:
        raise Mismatch(Array(dom.size), flatten_hint(dom))
    if not isinstance(dom, Array):
        raise Mismatch("an Array with one axis", array_hint(dom))
    return dom.size


@final
class Dense(Weighted, Summing):
    """The linear part of a dense layer, `x ↦ T(x, 1)`, with `T = [weight | bias]`.

    Entries of T where `mutable` is false are read from the constant `frozen`. No optimiser can
    change them, since an optimiser sees only pytree leaves.
    """

    kind = "dense"
    units: int = static()
    weight: jax.Array
    bias: jax.Array | None
    mutable: Fixed | None = None
    frozen: Fixed | None = None

    def __check_init__(self) -> None:
        inputs = vector_size(self.dom)
        _check_shape("weight", self.weight, self.units, inputs)
        _check_shape("bias", self.bias, self.units)
        for fixed in filter(None, (self.mutable, self.frozen)):
            _check_shape("mask", fixed.array, self.units, inputs + 1)

    @property
    def cod(self) -> Type:
        return Array(self.units)

    def effective(self) -> tuple[jax.Array, jax.Array | None]:
        """Return the weight and the bias, with their frozen entries in place."""
        if self.mutable is None or self.frozen is None:
            return self.weight, self.bias
        mutable, frozen = self.mutable.array, self.frozen.array.astype(self.weight.dtype)
        weight = jnp.where(mutable[:, :-1], self.weight, frozen[:, :-1])
        bias = None if self.bias is None else jnp.where(mutable[:, -1], self.bias, frozen[:, -1])
        return weight, bias

    def apply(self, x: Value, rows: Rows) -> Value:
        weight, bias = self.effective()
        # The highest precision, or a GPU would round the operands to TF32.
        return add_bias(
            jnp.einsum("rn,kn->rk", x, weight.astype(x.dtype), precision="highest"), bias
        )

    def matrix(self) -> Numeric:
        with computing_in(precision_of(self), self):
            weight, bias = self.effective()
            bias = jnp.zeros(self.units, weight.dtype) if bias is None else bias
            matrix = jnp.concatenate([weight, bias[:, None]], axis=1)
        return to_caller(matrix)

    def mutable_entries(self) -> Bools:
        everything = np.ones((self.units, vector_size(self.dom) + 1), bool)
        everything[:, -1] = self.bias is not None
        return everything if self.mutable is None else self.mutable.array


@final
class Conv(Weighted, Summing):
    """A convolution: one dense map on every window. `kernel` is out × window… × (in / groups)."""

    kind = "conv"
    channels: int = static()
    sliding: Sliding = static()
    groups: int = static()
    kernel: jax.Array
    bias: jax.Array | None

    def __check_init__(self) -> None:
        per_group = expect_array(self.dom).shape[-1] // self.groups
        _check_shape("kernel", self.kernel, self.channels, *self.sliding.size, per_group)
        _check_shape("bias", self.bias, self.channels)

    @property
    def cod(self) -> Type:
        places = self.sliding.places(self.dom)
        if expect_array(self.dom).shape[-1] % self.groups or self.channels % self.groups:
            raise Mismatch(f"channels, in and out, that divide into {self.groups} groups")
        return Array(*places, self.channels)

    def apply(self, x: Value, rows: Rows) -> Value:
        from glassfold.core.primitives.correlation import correlate  # it imports JAX

        return add_bias(correlate(x, self.kernel.astype(x.dtype), self.sliding), self.bias)


@final
class Embedding(Weighted, Lookup):
    """Maps token i to row i of the trainable matrix `table`."""

    kind = "embedding"
    units: int = static()
    table: jax.Array

    def __check_init__(self) -> None:
        _check_shape("table", self.table, token_count(self.dom), self.units)

    @property
    def cod(self) -> Type:
        return Array(self.units)

    def apply(self, x: Value, rows: Rows) -> Value:
        return rows_of(self.table, x).astype(rows.dtype)


def rows_of(table: jax.Array, tokens: jax.Array) -> jax.Array:
    # Inside jit a token cannot be refused, so one out of range gives NaN and not a neighbour.
    return table.at[tokens].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)


def token_count(dom: Type) -> int:
    if not isinstance(dom, Token):
        raise Mismatch("a Token", "" if isinstance(dom, Array) else array_hint(dom))
    return dom.count


@final
class ScaleShift(Weighted, ElementwiseAffine):
    """Computes a trained `scale · x + shift` on the last axes: the last step of layer norm."""

    kind = "scale_shift"
    scale: jax.Array | None
    shift: jax.Array | None

    def __check_init__(self) -> None:
        shape = expect_array(self.dom).shape
        for array in (self.scale, self.shift):
            if array is not None:
                _check_shape("scale or shift", array, *shape[max(0, len(shape) - array.ndim) :])

    @property
    def cod(self) -> Type:
        return expect_array(self.dom)

    def apply(self, x: Value, rows: Rows) -> Value:
        if self.scale is not None:
            x = x * jnp.broadcast_to(self.scale.astype(x.dtype), x.shape)
        return add_bias(x, self.shift)


@final
class BatchNorm(Weighted, ElementwiseAffine):
    """Computes `scale · (x − mean) / √(variance + epsilon) + shift` on each channel."""

    kind = "batch_norm"
    scale: jax.Array
    shift: jax.Array
    mean: Fixed
    variance: Fixed
    momentum: float = static()
    epsilon: float = static()

    def __check_init__(self) -> None:
        for array in (self.scale, self.shift, self.mean.array, self.variance.array):
            _check_shape("batch norm", array, expect_array(self.dom).shape[-1])

    @property
    def cod(self) -> Type:
        return expect_array(self.dom, least_rank=1)

    def apply(self, x: Value, rows: Rows) -> Value:
        mean, variance = (fixed.array.astype(x.dtype) for fixed in (self.mean, self.variance))
        return self.normalise(x, mean, variance)

    def normalise(self, x: jax.Array, mean: Numeric, variance: Numeric) -> jax.Array:
        gain = self.scale.astype(x.dtype) / jnp.sqrt(variance + self.epsilon)
        centred = x - jnp.broadcast_to(mean, x.shape)
        return add_bias(centred * jnp.broadcast_to(gain, x.shape), self.shift)


def _declares_double(node: Network) -> bool:
    if isinstance(node, Weighted):
        return node.double
    return any(map(_declares_double, node.parts.values()))


@cache_per_network
def precision_of(net: Network) -> Float:
    """Return the dtype that a network computes in, which is the widest among its weights."""
    return DOUBLE if _declares_double(net) else widest(net)


def convert_weights(net: Network, dtype: Float) -> Network:
    """Return the network with its weights converted to this dtype."""

    def convert(_: Path, node: Network) -> Network:
        if not isinstance(node, Weighted):
            return node
        weights = {
            field.name: as_weights(value, dtype)
            for field in fields(node)
            if isinstance(value := getattr(node, field.name), jax.Array | np.ndarray)
        }
        is_same = all(weight is getattr(node, name) for name, weight in weights.items())
        if is_same and node.double == (dtype == DOUBLE):
            return node
        return replace(node, double=bool(dtype == DOUBLE), **weights)  # type: ignore[arg-type]

    return rewrite(net, convert)


def sole_dense(net: Network) -> Dense:
    layers = [node for _, node in nodes(net) if isinstance(node, Dense)]
    if len(layers) != 1:
        raise GlassfoldError(
            "This needs a network with exactly one dense layer to take the weight matrix "
            f"(transition) from, but {net.label} has {len(layers)}. Pick one, as in net[0] or "
            'net["name"].'
        )
    return layers[0]
