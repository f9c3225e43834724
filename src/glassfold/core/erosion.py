"""Erosion transformation: the derivative of a loss, carried backward through a network."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batching import resized
from glassfold.core.compiling import program
from glassfold.core.losses import state_of, without_integers
from glassfold.core.precision import Float, computing_in
from glassfold.core.running import dtype_for, forward, one_row, only_example
from glassfold.core.term import Network
from glassfold.core.types import atoms
from glassfold.core.values import Padded, TreeValue, Value, is_traced, lengths_of
from glassfold.errors import GlassfoldError

Erosion: TypeAlias = Callable[[Value], Value]


def pull_erosion(net: Network, erosion: Erosion) -> Erosion:
    """`net <<< erosion`, for any function, be it a gradient or not.

    For one layer this is equation (8): `x ↦ (E(⟦T, α⟧(x)) ⊙ α'(T(x, 1))) · [T]`. In general it
    is `x ↦ E(net(x)) · J(x)`, where J is the network's Jacobian. A token has no derivative, so
    it stands in the result as it stood in `x`.
    """

    def pulled(x: Value) -> Value:
        x = state_of(net, x)
        with computing_in(dtype_for(net, x), net, x):
            at_output = erosion(net(x))
        return _padded_like(x, pull_back(net, x, at_output)[1])

    return pulled


def pull_back(net: Network, x: Value, erosion: Value) -> tuple[Network, Value]:
    """From the erosion at the output: the gradient in the weights, and the erosion at `x`."""
    dtype, exact = dtype_for(net, x), is_traced((net, x, erosion))
    problem = f"An erosion must be shaped like the network's output, {net.cod}."
    with computing_in(dtype, net, x, erosion):
        row = one_row(net.dom, x, dtype, exact)
        try:
            at_output = one_row(net.cod, erosion, dtype, exact)
        except GlassfoldError as error:
            raise GlassfoldError(f"{problem} {error}") from None
        gradient, at_input, lengths_agree = _pull_back(net, row, at_output, dtype)
    if not is_traced(lengths_agree) and not lengths_agree:
        raise GlassfoldError(f"{problem} This one has another length.")
    return gradient, only_example(at_input)


@program("dtype")
def _pull_back(net: Network, x: Value, erosion: Value, dtype: Float) -> tuple[Network, Value, Any]:
    y, pull = jax.vjp(lambda net, x: forward(net, x, 1, dtype), net, x)
    gradient, at_input = pull(_cotangent(y, erosion))
    agreements = [
        (lengths_of(output) == lengths_of(given)).all()
        for output, given in zip(atoms(y), atoms(erosion), strict=True)
        if isinstance(output, Padded | TreeValue)
    ]
    return gradient, without_integers(at_input, x), jnp.array([True, *agreements]).all()


def _cotangent(y: Value, erosion: Value) -> Value:
    """The erosion at the capacities of the output, with no derivative for its integers."""
    if isinstance(y, tuple):
        return tuple(map(_cotangent, y, erosion))
    if isinstance(y, Padded | TreeValue):
        blank = jax.tree.map(_no_derivative, replace(y, values=None))
        return replace(blank, values=_cotangent(y.values, erosion.values))
    return resized(erosion, y.shape) if y.dtype.kind == "f" else _no_derivative(y)


def _no_derivative(integers: Any) -> Any:
    return np.zeros(integers.shape, jax.dtypes.float0)


def _padded_like(x: Value, erosion: Value) -> Value:
    if isinstance(x, tuple):
        return tuple(map(_padded_like, x, erosion))
    if not isinstance(x, Padded) or isinstance(erosion, Padded | list):
        return erosion
    return replace(x, values=jax.tree.map(lambda a, e: resized(e, a.shape), x.values, erosion))
