"""How programs are compiled: with a network's constants as arguments, and its values sealed."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.values import Fixed, Value, is_traced
from glassfold.files import processor_features

K = TypeVar("K")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Options: TypeAlias = dict[str, Any]
# What XLA leaves to its newer kernels. Their convolution takes up to twice as long as the older.
_NEWER_KERNELS = "xla_cpu_experimental_ynn_fusion_type"
_SUMS, _PRODUCTS = "LIBRARY_FUSION_TYPE_REDUCE", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
# By the widest vectors that the processor has: what was measured to be faster than XLA's defaults.
_WISHES: dict[str, Options] = {
    "avx512f": {"xla_cpu_prefer_vector_width": 512, _NEWER_KERNELS: f"{_SUMS},{_PRODUCTS}"},
    "avx2": {_NEWER_KERNELS: _SUMS},  # there, the older multiply narrow matrices twice as fast
}


@functools.cache
def for_gradients() -> Options | None:
    features = processor_features()
    return _if_known(next((each for name, each in _WISHES.items() if name in features), None))


@functools.cache
def for_short_runs() -> Options | None:
    """The older code generator compiles in half the time, and its steps take a fifth longer."""
    if (usual := for_gradients()) is None or jax.__version_info__ >= (0, 11):
        return usual
    return _if_known(usual | {"xla_cpu_use_fusion_emitters": False}) or usual


@functools.cache
def for_convolutions() -> Options | None:
    is_measured = "avx2" in processor_features()
    return _if_known({_NEWER_KERNELS: f"{_SUMS},{_PRODUCTS}"} if is_measured else None)


def _if_known(wishes: Options | None) -> Options | None:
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


@final
@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["leaves", "constants"], meta_fields=["shape"]
)
@dataclass(frozen=True)
class Flat:
    """A term taken apart beforehand. A program would do that several times at each call."""

    leaves: list[jax.Array]
    constants: list[np.ndarray]
    shape: Any

    @staticmethod
    def of(term: object) -> "Flat":
        constants: list[Fixed] = []
        leaves, shape = jax.tree.flatten(hollowed(term, constants))
        return Flat(leaves, [constant.array for constant in constants], shape)

    def whole(self) -> Any:
        return filled(jax.tree.unflatten(self.shape, self.leaves), [*map(Fixed, self.constants)])


def program(
    *static: str, donate: str | None = None, tune: Callable[[], Options | None] | None = None
) -> Callable[[F], F]:
    """`jax.jit` for a function of networks, with the arguments that are `static` or donated.

    A network's constants go in as arguments, so one program serves every network of a shape.
    `tune` gives options for the compiler, which only an outermost program can have.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        def whole(arrays: list[jax.Array], /, **given: object) -> object:
            constants = [Fixed(array) for array in arrays]
            return hollowed(function(**filled(given, constants)), constants)

        whole.__name__ = whole.__qualname__ = function.__name__

        @functools.cache
        def jitted(is_tuned: bool) -> Callable[..., object]:
            wishes = tune() if tune and is_tuned else None
            return jax.jit(
                whole, static_argnames=static, donate_argnames=donate, compiler_options=wishes
            )

        @functools.wraps(function)
        def call(*unnamed: object, **named: object) -> object:
            constants: list[Fixed] = []
            given = hollowed(dict(signature.bind(*unnamed, **named).arguments), constants)
            run = jitted(tune is not None and not (is_staging() or is_traced(given)))
            # A constant may overflow float32. Where warnings are errors, JAX crashes on that one.
            with np.errstate(over="ignore"):
                result = run([constant.array for constant in constants], **given)
            return filled(result, constants) if constants else result

        return cast(F, call)

    return decorate
