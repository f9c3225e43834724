"""Activations and softmax."""

from collections.abc import Callable
from typing import Any, TypeAlias

from glassfold.core.combinators import Named, chain
from glassfold.core.composition import identity
from glassfold.core.primitives.families import axis_of
from glassfold.core.primitives.nonlinear import Custom, Pointwise, Softmax
from glassfold.core.term import Architecture, BuildSite, Network, place
from glassfold.core.types import Type
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError, choose
from glassfold.flat_graph.activations import FUNCTIONS

Activation: TypeAlias = "str | Architecture | Callable[[Any], Any] | None"


def activation(function: Activation) -> Architecture:
    """Apply an activation to each number. Give its name, an architecture or a Python function.

    Args:
        function: What to apply. The names include "relu", "leaky_relu", "elu", "gelu", "silu",
            "softplus", "sigmoid", "tanh", "erf", "ramp" (clipping to [0, 1]), "abs", "square",
            "sqrt", "reciprocal", "exp", "log", "sin" and "cos", and the steps "sign", "floor",
            "ceil", "round" and "trunc", which pass no gradient; "softmax" and "log_softmax" stand
            for `gf.softmax`; and None, "identity" and "linear" do nothing. A Python function must
            be one that JAX can differentiate. It runs and trains like any other, but a network that
            holds one cannot be saved or bounded: wire it with `gf.graph` for that.

    Returns:
        An architecture whose output has the shape of its input. One that was given comes back as it
        is.

    Example:
        >>> net = gf.activation("ramp").init(gf.Array(3))
        >>> net([-1.0, 0.5, 2.0]).tolist()
        [0.0, 0.5, 1.0]
    """
    if isinstance(function, Architecture):
        return function
    if callable(function):
        from glassfold.core.primitives.jax_functions import ACTIVATIONS

        if names := [name for name, known in ACTIVATIONS.items() if known is function]:
            return activation(names[0])
        _check_scalar_function(function)
        return Architecture("activation", lambda dom, _: Custom(dom, function))
    if function in (None, "identity", "linear"):
        return identity()
    if function in ("softmax", "log_softmax"):
        return softmax(log=function == "log_softmax")
    choose("activation", function, {**FUNCTIONS, "softmax": None, "identity": None})
    return Architecture(str(function), lambda dom, _: Pointwise(dom, str(function)))


def _check_scalar_function(function: Callable[[Any], Any]) -> None:
    try:
        jax.eval_shape(jax.grad(function), jnp.float32(0))
    except Exception as error:
        raise GlassfoldError(
            "An activation must take one number to one number, and be written with jax.numpy. "
            f"Differentiating the function given failed: {str(error).splitlines()[0]}"
        ) from error


def softmax(*, axis: int | None = None, log: bool = False) -> Architecture:
    """Compute `exp(xᵢ) / Σ exp(xⱼ)` along an axis: by default an Array's last, or a Seq's time.

    The cross-entropy losses take logits, so a network to be trained with one should not end in
    this.

    Args:
        axis: The axis of an Array along which the results sum to 1, counted in one example.
        log: Whether to give the logarithms of the probabilities.

    Returns:
        An architecture without weights, whose output has the type of its input.

    Example:
        >>> net = gf.softmax().init(gf.Array(2))
        >>> [round(p, 3) for p in net(np.log([1.0, 3.0])).tolist()]
        [0.25, 0.75]
    """

    def build(dom: Type, _: BuildSite) -> Network:
        return Softmax(dom, axis_of(dom, axis), log)

    return Architecture("softmax", build)


def activated(name: str, linear: Network, function: Architecture, site: BuildSite) -> Network:
    """Join a linear part and its activation into one named layer."""
    body = chain(linear, place(function, linear.cod, site.at(name).at(len(linear))))
    return Named(name, body) if len(body) > 1 else body


relu, sigmoid, tanh = activation("relu"), activation("sigmoid"), activation("tanh")
