"""Loss transformation and erosion transformation (Jacobs and Sprunger, sections 3 and 4).

A loss goes backward through a network, and so does its derivative, the erosion.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, final

import numpy as np

from glassfold.core.batches.padding import padded_as, resize_array
from glassfold.core.losses import (
    Loss,
    LossLike,
    TypedPredicate,
    as_arrays,
    as_loss,
    without_integers,
)
from glassfold.core.precision import Float, computing_in
from glassfold.core.pytrees import is_traced
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.running import dtype_for, forward, from_row, to_row
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Tree, Type, atoms
from glassfold.core.values import Numeric, Padded, TreeValue, Value, lengths_of
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError

Erosion: TypeAlias = Callable[[Value], Value]


def pull_erosion(net: Network, erosion: Erosion) -> Erosion:
    """Pull an erosion (a function from a value to a gradient there) back through a network.

    This is `net <<< erosion`. The erosion need not be the gradient of any loss.

    For one layer this is Jacobs and Sprunger's equation (8):
    `x ↦ (E(⟦T, α⟧(x)) ⊙ α'(T(x, 1))) · [T]`. In general it is `x ↦ E(net(x)) · J(x)`, where J is
    the network's Jacobian.

    Args:
        net: The network to carry the erosion back through.
        erosion: The function E, from an output of the network to a value of the same shape, such as
            `loss.erosion`.

    Returns:
        A function from an input `x` to a value shaped like it. A token has no derivative, so it
        stands in the result as it stood in `x`.

    Example:
        >>> pulled = gf.pull_erosion(gf.layer([[2.0, 1.0]]), lambda y: y - 4)
        >>> pulled([3.0]).tolist()  # (7 − 4) × 2
        [6.0]
    """

    def pulled(x: Value) -> Value:
        x = state_of(net, x)
        with computing_in(dtype_for(net, x), net, x):
            at_output = erosion(net(x))
        return padded_as(x, pull_back(net, x, at_output)[1])

    return pulled


def pull_back(net: Network, x: Value, erosion: Value) -> tuple[Network, Value]:
    """Return the gradients for the weights and for `x`, given the gradient at the output."""
    dtype, exact = dtype_for(net, x), is_traced((net, x, erosion))
    problem = f"A gradient (erosion) must be shaped like the network's output, {net.cod}."
    with computing_in(dtype, net, x, erosion):
        row = to_row(net.dom, x, dtype, exact)
        try:
            at_output = to_row(net.cod, erosion, dtype, exact)
        except GlassfoldError as error:
            raise GlassfoldError(f"{problem} {error}") from None
        gradient, at_input, lengths_agree = _pull_back(net, row, at_output, dtype)
    if not is_traced(lengths_agree) and not lengths_agree:
        raise GlassfoldError(f"{problem} The one given has a different length from the output.")
    return gradient, from_row(at_input)


@program("dtype")
def _pull_back(
    net: Network, x: Value, erosion: Value, dtype: Float
) -> tuple[Network, Value, jax.Array]:
    y, pull = jax.vjp(lambda net, x: forward(net, x, 1, dtype), net, x)
    gradient, at_input = pull(_cotangent(y, erosion))
    agreements = [
        (lengths_of(output) == lengths_of(given)).all()
        for output, given in zip(atoms(y), atoms(erosion), strict=True)
        if isinstance(output, Padded | TreeValue)
    ]
    return gradient, without_integers(at_input, x), jnp.array([True, *agreements]).all()


def _cotangent(y: Value, erosion: Value) -> Value:
    """Pad a gradient to the shapes of the output `y`, as the cotangent that `jax.vjp` needs."""
    if isinstance(y, tuple):
        return tuple(map(_cotangent, y, erosion))
    if isinstance(y, Padded | TreeValue):
        blank = jax.tree.map(_no_derivative, replace(y, values=None))
        return replace(blank, values=_cotangent(y.values, erosion.values))
    return resize_array(erosion, y.shape) if y.dtype.kind == "f" else _no_derivative(y)


def _no_derivative(integers: jax.Array) -> np.ndarray:
    return np.zeros(integers.shape, jax.dtypes.float0)


@final
class _Pulled(TypedPredicate):
    """The loss `x ↦ loss(net(x))` on a network's input."""

    net: Network
    loss: Loss

    def __call__(self, x: Value) -> Numeric:
        return self.loss(self.net(x))

    def state(self, given: Value) -> tuple[Value, Float]:
        return state_of(self.net, given), dtype_for(self.net, given)


def pull_loss(net: Network, loss: LossLike) -> Loss:
    """Return the loss `x ↦ loss(net(x))`: `net << loss` (Jacobs and Sprunger, Definition 3.1)."""
    return Loss(_Pulled(net, as_loss(loss)))


def pulled_parts(loss: Loss) -> tuple[Network, Loss] | None:
    """Return the `net` and the `loss` of `net << loss`, or None for any other loss."""
    pulled = loss.function
    return (pulled.net, pulled.loss) if isinstance(pulled, _Pulled) else None


def state_of(net: Network, x: Value) -> Value:
    """Convert an input to a pytree of arrays, with floats wherever the type has real numbers."""
    return _convert_to_type(net.dom, x, dtype_for(net, x))


def _convert_to_type(type_: Type, x: Value, dtype: Float) -> Value:
    if isinstance(x, Padded | TreeValue) and isinstance(type_, Seq | Tree):
        x = as_arrays(x)
        return replace(x, values=_convert_to_type(type_.item, x.values, dtype))
    if isinstance(type_, Seq | Tree):
        is_listed = isinstance(x, list) and not isinstance(type_.item, Array | Token)
        if is_listed:
            return [_convert_to_type(type_.item, item, dtype) for item in x]
        return _convert_to_type(type_.item, x, dtype)
    if isinstance(type_, tuple):
        if not isinstance(x, tuple | list) or len(x) != len(type_):
            raise GlassfoldError(
                f"Expected a tuple {type_}, with one value for each of those types, but the "
                f"{type(x).__name__} given does not fit."
            )
        return tuple(_convert_to_type(*pair, dtype) for pair in zip(type_, x, strict=True))
    if is_traced(x):
        return jnp.asarray(x)
    try:
        return np.asarray(x, dtype if isinstance(type_, Array) else None)
    except (TypeError, ValueError):
        raise GlassfoldError(
            f"Expected {type_}, but the value given is not a rectangular array of numbers."
        ) from None
