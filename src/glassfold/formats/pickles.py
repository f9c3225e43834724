"""Pickles that outlast a change of layout: they import nothing but the package `glassfold`.

A record is pickled as in the model file, by its tag and its fields. Unlike a file's, it is not
checked, so that a gradient or a stack of networks can be pickled too.
"""

import copyreg
import difflib
import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import fields
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle

from glassfold.core.combinators import Frozen
from glassfold.core.forking import home_process
from glassfold.core.primitives.nonlinear import Custom
from glassfold.core.term import Architecture, restore_fields
from glassfold.core.types import Array
from glassfold.core.values import Fixed
from glassfold.errors import GlassfoldError
from glassfold.formats import term_json
from glassfold.formats.migrations import FORMAT, Record, migrated

_TERMS = {**term_json.RECORDS, "Array": Array, "Fixed": Fixed, "custom": Custom}
_RECORDS: dict[str, type] = {}


def pickle_by_tag(records: Mapping[str, type]) -> None:
    _RECORDS.update(records)
    for tag, kind in records.items():
        copyreg.pickle(kind, lambda value, tag=tag: _reduced(value, tag))  # type: ignore[misc]


def _reduced(value: Any, tag: str) -> tuple[Any, tuple[Record, int]]:
    if isinstance(value, Frozen):
        return _unpickle, ({"is": tag, "body": value.body}, FORMAT)
    names = ["array"] if isinstance(value, Fixed) else [field.name for field in fields(value)]
    return _unpickle, ({"is": tag} | {name: getattr(value, name) for name in names}, FORMAT)


def _unpickle(record: Record, version: int) -> object:
    if version > FORMAT:
        raise GlassfoldError("This pickle is from a newer glassfold. Upgrade glassfold.")
    home_process()  # unpickling the weights has started JAX
    parts = migrated(record, version)
    if (kind := _RECORDS[parts.pop("is")]) is Fixed:
        return Fixed(parts["array"])
    if kind is Frozen:
        return Frozen.of(parts["body"])
    value: object = object.__new__(kind)
    restore_fields(value, parts)
    return value


def _find(name: str, last_seen: str) -> object:
    """The class or function of this name, in the module most like the one it was last seen in."""
    if classes := [kind for tag, kind in _TERMS.items() if tag.title().replace("_", "") == name]:
        return classes[0]
    found = {
        path: vars(module)[name]
        for path, module in [*sys.modules.items()]
        if path.startswith("glassfold.") and callable(vars(module).get(name))
    }
    nearest = difflib.get_close_matches(last_seen, found, 1, cutoff=0)
    return found[nearest[0]] if nearest else _gone


def _gone(*_: object, **__: object) -> NoReturn:
    raise GlassfoldError("This architecture was pickled by another glassfold. Build it again.")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """An Architecture holds closures, which only cloudpickle can write. One pickle takes all the
    architectures inside, so that a layer used twice stays one layer."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Architecture):
            return object.__new__, (Architecture,), vars(value)
        if isinstance(value, type | FunctionType):
            name, module = value.__qualname__, value.__module__ or ""
            if module.startswith("glassfold.") and _find(name, module) is value:
                return _find, (name, module)
        return super().reducer_override(value)


def _reduced_architecture(architecture: Architecture) -> tuple[Any, tuple[bytes]]:
    _Pickler(file := io.BytesIO()).dump(architecture)
    return pickle.loads, (file.getvalue(),)


_unpickle.__module__ = _find.__module__ = "glassfold"  # which hands them out
pickle_by_tag(_TERMS)
copyreg.pickle(Architecture, _reduced_architecture)
