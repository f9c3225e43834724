"""What XLA is told: how to compile the programs whose speed matters, and what to leave alone."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.values import Value, is_traced
from glassfold.files import processor_features

F = TypeVar("F", bound=Callable[..., Any])
# By the widest vectors that the processor has: what was measured to be faster than XLA's defaults.
_WISHES: dict[str, dict[str, Any]] = {
    "avx512f": {"xla_cpu_prefer_vector_width": 512},
    # There, the older kernels multiply narrow matrices twice as fast.
    "avx2": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"},
}


@functools.cache
def compiler_options() -> dict[str, Any] | None:
    """The wishes for this processor, if this XLA knows them."""
    features = processor_features()
    wishes = next((each for name, each in _WISHES.items() if name in features), None)
    if jax.default_backend() != "cpu" or wishes is None:
        return None
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(compiler_options=wishes)
    except Exception:
        return None
    return wishes


def sealed(value: Value) -> Value:
    """The same value, stored in memory, with the compiler unable to see how it was made.

    XLA otherwise merges the constants of neighbouring operations, and computes a value again for
    each of its uses, with other roundings. No bound covers that. On a CPU an optimisation barrier
    stops only the first, so the value goes through a branch, whose condition the barrier hides.
    """
    return jax.tree.map(lambda a: _sealed(a) if a.dtype.kind == "f" else a, value)


@jax.custom_jvp
def _sealed(x: jax.Array) -> jax.Array:
    always = jax.lax.optimization_barrier(np.True_)
    stored: jax.Array = jax.lax.cond(always, lambda x: x, jnp.zeros_like, x)
    return stored


_sealed.defjvp(lambda primals, tangents: (*primals, *tangents))  # training keeps its fused loops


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
