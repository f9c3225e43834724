"""Activations and softmax."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from glassfold.core.combinators import Named, chain
from glassfold.core.composition import identity
from glassfold.core.primitives.base import axis_of
from glassfold.core.primitives.nonlinear import ACTIVATIONS, Custom, Pointwise, Softmax
from glassfold.core.term import Architecture, Network, Site, place
from glassfold.core.types import Type
from glassfold.errors import GlassfoldError, choose

Activation: TypeAlias = "str | Architecture | Callable[[Any], Any] | None"


def activation(function: Activation) -> Architecture:
    """A function `ℝ → ℝ` on each number: a name, an architecture, or a Python function.

    A Python function must be one that JAX can differentiate. It runs and trains like any other,
    but a network that holds one cannot be saved: wire it with `gf.graph` for that.
    """
    if isinstance(function, Architecture):
        return function
    function = next((name for name, known in ACTIVATIONS.items() if known is function), function)
    if callable(function):
        _check_scalar_function(function)
        return Architecture("activation", lambda dom, _: Custom(dom, function))
    if function in (None, "identity", "linear"):
        return identity()
    if function in ("softmax", "log_softmax"):
        return softmax(log=function == "log_softmax")
    choose("activation", function, {**ACTIVATIONS, "softmax": None, "identity": None})
    return Architecture(str(function), lambda dom, _: Pointwise(dom, str(function)))


def _check_scalar_function(function: Callable[[Any], Any]) -> None:
    try:
        jax.eval_shape(jax.grad(function), jnp.float32(0))
    except Exception as error:
        raise GlassfoldError(
            "An activation takes one number to one number, and is written with jax.numpy. "
            f"Differentiating this one failed: {str(error).splitlines()[0]}"
        ) from error


def softmax(*, axis: int | None = None, log: bool = False) -> Architecture:
    """`exp(xᵢ) / Σ exp(xⱼ)` along an axis: by default the last of an Array, or time of a Seq."""

    def build(dom: Type, _: Site) -> Network:
        return Softmax(dom, axis_of(dom, axis), log)

    return Architecture("softmax", build)


def activated(name: str, linear: Network, function: Architecture, site: Site) -> Network:
    """A linear part and its activation as one layer."""
    body = chain(linear, place(function, linear.cod, site.at(name).at(len(linear))))
    return Named(name, body) if len(body) > 1 else body


relu, sigmoid, tanh = activation("relu"), activation("sigmoid"), activation("tanh")
