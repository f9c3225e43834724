"""Compile functions of networks, so that networks of one shape share a program."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast, final

import numpy as np

from glassfold.core.pytrees import Leafless, Pytree, is_traced, static
from glassfold.core.recursion import cache_per_network
from glassfold.core.semantics.xla_options import Options
from glassfold.core.values import Fixed, Value
from glassfold.deferred import jax, jnp

K = TypeVar("K")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def sealed(value: Value) -> Value:
    """Return the same value, but stored in memory, so that the compiler cannot fuse across it.

    XLA otherwise merges the constants of neighbouring operations, and computes a value again for
    each of its uses, with other roundings. The verifier's bounds on rounding do not cover that. On
    a CPU an optimisation barrier stops only the merging, so the value goes through a branch, whose
    condition the barrier hides.
    """
    return jax.tree.map(lambda a: _sealer()(a) if a.dtype.kind == "f" else a, value)


@functools.cache
def _sealer() -> Callable[[jax.Array], jax.Array]:
    @jax.custom_jvp
    def seal(x: jax.Array) -> jax.Array:
        always = jax.lax.optimization_barrier(np.True_)
        return jax.lax.cond(always, lambda x: x, jnp.zeros_like, x)

    seal.defjvp(lambda primals, tangents: (*primals, *tangents))  # training keeps its fused loops
    return seal


def is_staging() -> bool:
    """Return whether this runs inside `jax.jit`, where even operations on constants are traced."""
    return isinstance(jax.lax.neg(np.float32(0)), jax.core.Tracer)


@final
@dataclass(frozen=True)
class Slot(Leafless):
    """A placeholder for a network's constant array, which is kept at `position` in a list."""

    position: int


def _replace_all(kind: type[K], change: Callable[[K], object], value: T) -> T:
    parts, structure = jax.tree.flatten(value, is_leaf=lambda part: isinstance(part, kind))
    if not any(isinstance(part, kind) for part in parts):
        return value
    changed = (change(part) if isinstance(part, kind) else part for part in parts)
    return cast(T, jax.tree.unflatten(structure, changed))


def without_constants(value: T, constants: list[Fixed]) -> T:
    """Move the constant arrays of a pytree into the list `constants`, leaving placeholders.

    A constant that is already in the list is not added again.
    """
    positions = {id(constant): position for position, constant in enumerate(constants)}

    def slot(constant: Fixed) -> Slot:
        if positions.setdefault(id(constant), len(constants)) == len(constants):
            constants.append(constant)
        return Slot(positions[id(constant)])

    return _replace_all(Fixed, slot, value)


def with_constants(value: T, constants: list[Fixed]) -> T:
    """Replace a pytree's placeholders by its constant arrays, undoing `without_constants`."""
    return _replace_all(Slot, lambda slot: constants[slot.position], value)


@final
class Flat(Pytree):
    """A network's pytree, flattened once so that a compiled call need not do it each time."""

    leaves: list[jax.Array]
    constants: list[np.ndarray]
    shape: Any = static()

    @staticmethod
    def of(term: object) -> "Flat":
        constants: list[Fixed] = []
        leaves, shape = jax.tree.flatten(without_constants(term, constants))
        return Flat(leaves, [constant.array for constant in constants], shape)

    def whole(self) -> Any:
        return with_constants(
            jax.tree.unflatten(self.shape, self.leaves), [*map(Fixed, self.constants)]
        )


flat_of = cache_per_network(Flat.of)


def program(
    *static: str, donate: str | None = None, tune: Callable[..., Options] | None = None
) -> Callable[[F], F]:
    """Return a decorator like `jax.jit`, for functions that take networks.

    `static` and `donate` name arguments, as for `jax.jit`. A network's constant arrays go in as
    arguments, so networks of one shape share a compiled program. `tune` gets the function's
    arguments by name, and returns options for XLA, which are ignored inside another compiled call.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        def whole(arrays: list[jax.Array], /, **given: object) -> object:
            constants = [Fixed(array) for array in arrays]
            return without_constants(function(**with_constants(given, constants)), constants)

        whole.__name__ = whole.__qualname__ = function.__name__

        @functools.cache
        def jitted(options: Options) -> Callable[..., object]:
            compiler_options = dict(options) or None
            return jax.jit(
                whole,
                static_argnames=static,
                donate_argnames=donate,
                compiler_options=compiler_options,
            )

        @functools.wraps(function)
        def call(*unnamed: object, **named: object) -> object:
            constants: list[Fixed] = []
            given = without_constants(dict(signature.bind(*unnamed, **named).arguments), constants)
            options = () if tune is None or is_staging() or is_traced(given) else tune(**given)
            run = jitted(options)
            # A constant may overflow float32. Where warnings are errors, JAX crashes on that one.
            with np.errstate(over="ignore"):
                result = run([constant.array for constant in constants], **given)
            return with_constants(result, constants) if constants else result

        return cast(F, call)

    return decorate
