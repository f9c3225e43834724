"""Compute in float64 without changing JAX's global setting, and never truncate silently."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from glassfold.core.forking import is_forked, refuse_if_forked
from glassfold.core.pytrees import is_traced, leaves_of, map_leaves
from glassfold.core.values import Numeric, Value
from glassfold.deferred import is_jax_imported, jax, jnp
from glassfold.errors import GlassfoldError

Float = np.dtype[Any]
SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")


def check_float(dtype: DTypeLike) -> Float:
    of_jax = (jnp.float32, jnp.float64) if is_jax_imported() else ()
    if dtype not in (SINGLE, DOUBLE, np.float32, np.float64, *of_jax):
        raise GlassfoldError(f"The dtype must be float32 or float64, not {dtype}.")
    return np.dtype(dtype)


def x64_is_on() -> bool:
    return is_jax_imported() and bool(jax.dtypes.canonicalize_dtype(DOUBLE) == DOUBLE)


def widest(values: Value) -> Float:
    """Return float64 if any of these arrays has that type, and otherwise float32."""
    leaves = leaves_of(values)
    return DOUBLE if any(getattr(leaf, "dtype", SINGLE) == DOUBLE for leaf in leaves) else SINGLE


@contextlib.contextmanager
def computing_in(dtype: Float, *operands: object) -> Iterator[None]:
    """Enable JAX's float64 in the block if `dtype` needs it, or raise if that is too late.

    It is too late if `operands` are already being traced in float32, as inside `jax.jit`. All work
    for JAX begins here, so this also raises in a process that was forked after JAX started.
    """
    refuse_if_forked()
    if dtype == SINGLE or x64_is_on():
        yield
    elif is_traced(operands):
        raise GlassfoldError(
            "This network is float64, and JAX would cut it to float32 inside jit, grad or vmap. "
            'Put that code in `with jax.enable_x64(True):`, or use net.astype("float32").'
        )
    else:
        with jax.enable_x64(True):
            yield


def _has_jax() -> bool:
    return is_jax_imported() and not is_forked()


def to_caller(result: Value) -> Value:
    """Return a result as JAX arrays. They are NumPy's if JAX is not in use here, or would cut
    float64 to float32."""

    def convert(leaf: Numeric) -> Numeric:
        if (leaf.dtype == DOUBLE and not x64_is_on()) or not _has_jax():
            return np.asarray(leaf)
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)

    return map_leaves(convert, result)


def as_weights(values: ArrayLike, dtype: Float) -> jax.Array:
    """Convert values to a network's weights of this dtype: a JAX array, if JAX is in use here."""
    if not _has_jax():
        return cast(jax.Array, np.array(values, dtype))
    with computing_in(dtype, values):
        if isinstance(values, jax.Array) and values.dtype == dtype:
            return values
        if is_traced(values):
            return jnp.asarray(values).astype(dtype)
        # A copy that is still under way at a fork would never end in the new process.
        return jax.device_put(np.array(values, dtype)).block_until_ready()
