"""How programs are compiled: with a network's constants as arguments, and its values sealed."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.values import Fixed, Value, is_traced
from glassfold.files import processor_features

K = TypeVar("K")
T = TypeVar("T")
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
    return jax.lax.cond(always, lambda x: x, jnp.zeros_like, x)


_sealed.defjvp(lambda primals, tangents: (*primals, *tangents))  # training keeps its fused loops


def is_staging() -> bool:
    """Whether this runs inside a `jax.jit`, where even an operation on constants is recorded."""
    return isinstance(jax.lax.neg(np.float32(0)), jax.core.Tracer)


@final
@jax.tree_util.register_static
@dataclass(frozen=True)
class Slot:
    """Stands in a term for the constant at this position of a list."""

    position: int


def _swapped(kind: type[K], change: Callable[[K], object], value: T) -> T:
    parts, structure = jax.tree.flatten(value, is_leaf=lambda part: isinstance(part, kind))
    if not any(isinstance(part, kind) for part in parts):
        return value
    changed = (change(part) if isinstance(part, kind) else part for part in parts)
    return cast(T, jax.tree.unflatten(structure, changed))


def hollowed(value: T, constants: list[Fixed]) -> T:
    """The value with a slot for each of its constants. Those that are new join `constants`."""
    positions = {id(constant): position for position, constant in enumerate(constants)}

    def slot(constant: Fixed) -> Slot:
        if positions.setdefault(id(constant), len(constants)) == len(constants):
            constants.append(constant)
        return Slot(positions[id(constant)])

    return _swapped(Fixed, slot, value)


def filled(value: T, constants: list[Fixed]) -> T:
    """The inverse of `hollowed`."""
    return _swapped(Slot, lambda slot: constants[slot.position], value)


def program(*static: str, donate: str | None = None, tune: bool = False) -> Callable[[F], F]:
    """`jax.jit` for a function of networks, with the arguments that are `static` or donated.

    A network's constants go in as arguments, so one program serves every network of a shape.
    `tune` asks for the compiler's options that suit this processor, as only an outermost program
    can.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        def whole(arrays: list[jax.Array], /, **given: object) -> object:
            constants = [Fixed(array) for array in arrays]
            return hollowed(function(**filled(given, constants)), constants)

        whole.__name__ = whole.__qualname__ = function.__name__

        @functools.cache
        def jitted(is_tuned: bool) -> Callable[..., object]:
            wishes = compiler_options() if is_tuned else None
            return jax.jit(
                whole, static_argnames=static, donate_argnames=donate, compiler_options=wishes
            )

        @functools.wraps(function)
        def call(*unnamed: object, **named: object) -> object:
            constants: list[Fixed] = []
            given = hollowed(dict(signature.bind(*unnamed, **named).arguments), constants)
            run = jitted(tune and not (is_staging() or is_traced(given)))
            # A constant may overflow float32. Where warnings are errors, JAX crashes on that one.
            with np.errstate(over="ignore"):
                result = run([constant.array for constant in constants], **given)
            return filled(result, constants) if constants else result

        return cast(F, call)

    return decorate
