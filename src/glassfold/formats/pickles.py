"""Pickling that survives a change of glassfold's layout, since it names no private module.

A network or a model is pickled as the model file stores it: each record as a tag and its fields.
Unlike a file's records, these are not checked, so that a gradient or a stack of networks can be
pickled too. An architecture is pickled as code, which finds glassfold's functions through `_find`.
"""

import copyreg
import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import fields
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from glassfold.core.combinators import Frozen
from glassfold.core.forking import home_process
from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.nonlinear import Custom
from glassfold.core.primitives.weighted import Weighted
from glassfold.core.term import Architecture, restore_fields
from glassfold.core.types import Array
from glassfold.core.values import Fixed
from glassfold.deferred import is_jax_imported, jax
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import Trees
from glassfold.formats import term_json
from glassfold.formats.migrations import FORMAT, Record, migrate
from glassfold.formats.pickled_names import look_up

CLASSES: dict[str, Callable[[], type]] = {}  # by tag; a call may import the class's module
# By tag, a migration that builds networks, as the steps in `migrations` may not.
UPGRADES: dict[str, Callable[[Record], Record]] = {}


def pickle_by_tag(classes: Mapping[str, type]) -> None:
    """Make `pickle` store each class under its tag (its key in `classes`), not its module path."""
    for tag, kind in classes.items():
        CLASSES[tag] = lambda kind=kind: kind  # type: ignore[misc]
        copyreg.pickle(kind, lambda value, tag=tag: (_unpickle, (to_record(value, tag), FORMAT)))  # type: ignore[misc]


def to_record(value: Any, tag: str) -> Record:
    """Return a dict of a value's fields, with its class's tag under "is". It does not recurse."""
    if isinstance(value, Frozen):
        return {"is": tag, "body": value.body}
    if isinstance(value, tuple):
        return {"is": tag} | value._asdict()  # type: ignore[attr-defined]
    names = ["array"] if isinstance(value, Fixed) else [field.name for field in fields(value)]
    return {"is": tag} | {name: _as_plain(getattr(value, name)) for name in names}


def _as_plain(value: object) -> object:
    """Turn a named tuple into a plain one, since a pickle would name the module of its class. Turn
    float64 weights into NumPy's, since JAX would load its own arrays as float32."""
    if isinstance(value, jax.Array) and value.dtype == DOUBLE:
        return np.asarray(value)
    return tuple(value) if isinstance(value, tuple) else value


def from_record(record: Record) -> Any:
    """Return the value that a record of today's format describes, without checking its fields."""
    parts = dict(record)
    if (kind := CLASSES[parts.pop("is")]()) is Fixed:
        return Fixed(parts["array"])
    if kind is Frozen:
        return Frozen.of(parts["body"])
    if issubclass(kind, tuple):
        return kind(**parts)
    if issubclass(kind, Weighted) and is_jax_imported():
        doubles = (k for k, v in parts.items() if isinstance(v, np.ndarray) and v.dtype == DOUBLE)
        parts |= {name: as_weights(parts[name], DOUBLE) for name in doubles}
    value: object = object.__new__(kind)
    restore_fields(value, parts)
    return value


def _unpickle(record: Record, version: int) -> object:
    """Rebuild a value from its record in format `version`. Stored pickles call this by name."""
    if version > FORMAT:
        raise GlassfoldError("This pickle is from a newer glassfold. Upgrade glassfold.")
    if any(isinstance(part, jax.Array) for part in record.values()):
        home_process()  # unpickling them has started JAX
    return from_record(UPGRADES.get(record["is"], dict)(migrate(record, version)))


def _find(name: str, module: str) -> object:
    """Return a function or class that an architecture uses. Stored pickles call this by name.

    One that is gone fails only when it is called, so that a fitted estimator still predicts.
    """
    return look_up(module, name) or _refuse_to_build


def _refuse_to_build(*_: object, **__: object) -> NoReturn:
    raise GlassfoldError(
        "This architecture was pickled by another glassfold version, and uses a function that "
        "this version lacks. Build it again from your code."
    )


class _ArchitecturePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an architecture with its closures, which only cloudpickle can write.

    The architectures inside it go into the same pickle, so that a layer used twice stays one layer.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Architecture):
            return object.__new__, (Architecture,), vars(value)
        if isinstance(value, type | FunctionType):
            name, module = value.__qualname__, value.__module__ or ""
            is_top_level = module.startswith("glassfold.") and name.isidentifier()
            if is_top_level and look_up(module, name) is value:
                return _find, (name, module)
        return super().reducer_override(value)


def _reduce_architecture(architecture: Architecture) -> tuple[Any, tuple[bytes]]:
    _ArchitecturePickler(file := io.BytesIO()).dump(architecture)
    return pickle.loads, (file.getvalue(),)


_unpickle.__module__ = _find.__module__ = "glassfold"  # so that pickles name only the package
pickle_by_tag({**term_json.RECORDS, "Array": Array, "Fixed": Fixed, "custom": Custom})
pickle_by_tag({"splits": Trees})
copyreg.pickle(Architecture, _reduce_architecture)
