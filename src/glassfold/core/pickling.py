"""An Architecture holds closures, which only cloudpickle can write."""

import io
import pickle
from typing import Any

import cloudpickle

from glassfold.core.term import Architecture


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """One pickle for all the architectures inside, so that a layer used twice stays one layer."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Architecture):
            return object.__new__, (Architecture,), vars(value)
        return super().reducer_override(value)


def reduced(architecture: Architecture) -> tuple[Any, tuple[bytes]]:
    _Pickler(file := io.BytesIO()).dump(architecture)
    return pickle.loads, (file.getvalue(),)
