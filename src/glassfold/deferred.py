"""Stand-ins for `jax` and `jax.numpy` that import them on first use.

Importing JAX takes longer than all of a table's answer, which is computed in NumPy. So the modules
on that path take `jax` and `jnp` from here, and use them only inside functions.
"""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import wrapt

__all__ = ["is_jax_imported", "jax", "jit", "jnp", "when_jax_is_imported"]
F = TypeVar("F", bound=Callable[..., Any])
_imported = threading.Event()


def when_jax_is_imported(action: Callable[[], object]) -> None:
    """Call `action` as soon as anyone imports JAX, or now if that has happened."""
    wrapt.register_post_import_hook(lambda _: action(), "jax")


def is_jax_imported() -> bool:
    return _imported.is_set()


def jit(function: F, **options: Any) -> F:
    """Like `jax.jit`, but import JAX only when the function is first called."""
    compiled = functools.cache(lambda: jax.jit(function, **options))
    return cast(F, functools.wraps(function)(lambda *given: compiled()(*given)))


class _IsJaxArray(type):
    def __instancecheck__(cls, value: object) -> bool:
        return is_jax_imported() and isinstance(value, importlib.import_module("jax").Array)


class _DeferredModule:
    def __init__(self, name: str, **known: object) -> None:
        vars(self).update(known, __name__=name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__") and not is_jax_imported():  # as when doctest looks it over
            raise AttributeError(attribute)
        return getattr(importlib.import_module(vars(self)["__name__"]), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
else:
    # Annotations and `isinstance` name `jax.Array`, and neither needs JAX.
    jax = _DeferredModule("jax", Array=_IsJaxArray("Array", (), {}))
    jnp = _DeferredModule("jax.numpy")

when_jax_is_imported(_imported.set)
