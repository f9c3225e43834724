"""Neural networks as typed terms of folds, unfolds and maps, for models that must be justified."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from glassfold._public import *  # noqa: F403
else:
    # Running a table's model needs only these names, and they need no JAX.
    _LIGHT = {"Model": "model.model", "reading": "data.conventions"}
    _LIGHT |= dict.fromkeys(["GlassfoldError", "GlassfoldWarning"], "errors")

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("glassfold")
        if name in ("_find", "_unpickle"):  # pickles call these, so they are here for good
            _importlib.import_module("glassfold.model.model")
            return getattr(_importlib.import_module("glassfold.formats.pickles"), name)
        if name in _LIGHT:
            return getattr(_importlib.import_module(f"glassfold.{_LIGHT[name]}"), name)
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module 'glassfold' has no attribute {name!r}")
        public = _importlib.import_module("glassfold._public")
        globals().update({key: getattr(public, key) for key in [*public.__all__, "__all__"]})
        if name not in globals():
            raise AttributeError(f"module 'glassfold' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
