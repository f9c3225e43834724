"""`jax.jit` for the programs whose speed matters."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from glassfold.core.values import is_traced

F = TypeVar("F", bound=Callable[..., Any])
# On a CPU, XLA's older kernels multiply narrow matrices twice as fast as its default ones.
_WISHES = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


@functools.cache
def compiler_options() -> dict[str, str] | None:
    """The wishes, if this XLA knows them."""
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(compiler_options=dict(_WISHES))
    except Exception:
        return None
    return _WISHES


def is_staging() -> bool:
    """Whether this runs inside a `jax.jit`, where even an operation on constants is recorded."""
    return isinstance(jax.lax.neg(np.float32(0)), jax.core.Tracer)


def program(**options: Any) -> Callable[[F], F]:
    """As `jax.jit` with these options. Only an outermost program can instruct the compiler."""

    def decorate(function: F) -> F:
        @functools.cache
        def jitted(is_outermost: bool) -> Any:
            wishes = compiler_options() if is_outermost else None
            return jax.jit(function, compiler_options=wishes, **options)

        @functools.wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            return jitted(not (is_staging() or is_traced((given, named))))(*given, **named)

        return cast(F, call)

    return decorate
