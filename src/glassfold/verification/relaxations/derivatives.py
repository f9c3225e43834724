"""Each named activation and its derivative, on NumPy's arrays or on JAX's."""

import math
from collections.abc import Callable

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.verification.boxes import Numbers, namespace


def _erf(x: Floats) -> Floats:
    from scipy.special import erf

    return erf(x)


def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _normal_below(x: Floats) -> Floats:
    return 0.5 + 0.5 * _erf(x * math.sqrt(0.5))


def _step(is_on: Numbers, like: Floats) -> Floats:
    return is_on.astype(like.dtype)


Function = Callable[[Floats], Floats]
IN_NUMPY: dict[str, tuple[Function, Function]] = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: _step(x > 0, x)),
    "leaky_relu": (lambda x: np.maximum(x, 0.01 * x), lambda x: 0.01 + 0.99 * _step(x >= 0, x)),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(np.minimum(x, 0))),
    "gelu": (
        lambda x: x * _normal_below(x),
        lambda x: _normal_below(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "silu": (lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "softplus": (lambda x: np.logaddexp(x, 0), _sigmoid),
    "sigmoid": (_sigmoid, lambda x: (y := _sigmoid(x)) * (1 - y)),
    "tanh": (np.tanh, lambda x: 1 - np.square(np.tanh(x))),
    "erf": (_erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "ramp": (lambda x: np.clip(x, 0, 1), lambda x: _step((x > 0) & (x < 1), x)),
    "abs": (np.abs, np.sign),
    "square": (np.square, lambda x: 2 * x),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "reciprocal": (np.reciprocal, lambda x: -np.square(1 / x)),
    "exp": (np.exp, np.exp),
    "log": (np.log, np.reciprocal),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
}


def value(name: str, x: Numbers) -> Numbers:
    if namespace(x) is np:
        return IN_NUMPY[name][0](x)
    from glassfold.core.primitives.nonlinear import ACTIVATIONS

    return ACTIVATIONS[name](x)


def derivative(name: str, x: Numbers) -> Numbers:
    if (xp := namespace(x)) is np:
        return IN_NUMPY[name][1](x)
    import jax

    return jax.jvp(lambda x: value(name, x), (x,), (xp.ones_like(x),))[1]
