"""Stand-ins for `jax` and `jax.numpy` that import them on first use.

Importing JAX takes longer than all of a table's answer, which is computed in NumPy. So the modules
on that path take `jax` and `jnp` from here, and use them only inside functions.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast

__all__ = ["is_jax_imported", "jax", "jit", "jnp", "when_jax_is_imported"]
F = TypeVar("F", bound=Callable[..., Any])
_lock, _imported, _waiting = threading.RLock(), threading.Event(), list[Callable[[], object]]()


def when_jax_is_imported(action: Callable[[], object]) -> None:
    """Call `action` as soon as anyone imports JAX, or now if that has happened."""
    with _lock:
        if not is_jax_imported():
            _waiting.append(action)
            return
    action()


def is_jax_imported() -> bool:
    return _imported.is_set()


def jit(function: F, **options: Any) -> F:
    """Like `jax.jit`, but import JAX only when the function is first called."""
    compiled = functools.cache(lambda: jax.jit(function, **options))
    return cast(F, functools.wraps(function)(lambda *given: compiled()(*given)))


class _Watcher:
    """An import hook that leaves JAX as it is, and runs the waiting actions once it is imported."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        specs = (finder.find_spec(name, *where) for finder in others)
        if name != "jax" or not (spec := next(filter(None, specs), None)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            with _lock:
                _imported.set()
            while _waiting:
                _waiting.pop()()

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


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

if sys.modules.get("jax"):
    _imported.set()
else:
    sys.meta_path.insert(0, _Watcher())
