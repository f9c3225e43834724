"""Reads Universal Binary JSON (ubjson.org), in which XGBoost saves its models."""

import io
from typing import Any

import numpy as np

_TYPES = {b"i": "i1", b"U": "u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(raw: bytes) -> Any:
    """Return the document in these bytes. An array of one type of number is NumPy's."""
    stream = io.BytesIO(raw)

    def take(count: int) -> bytes:
        if not 0 <= count <= len(raw) - stream.tell():
            raise ValueError("it ends too soon")
        return stream.read(count)

    def skips(marker: bytes) -> bool:
        return raw.startswith(marker, stream.tell()) and bool(take(1))

    def numbers(marker: bytes, count: int) -> Any:
        dtype = np.dtype(_TYPES[marker])
        return np.frombuffer(take(count * dtype.itemsize), dtype)

    def length() -> int:
        return int.from_bytes(take(np.dtype(_TYPES[take(1)]).itemsize))

    def value() -> Any:
        if (marker := take(1)) not in b"[{":
            if marker in b"SC":
                return take(length() if marker == b"S" else 1).decode()
            return _CONSTANTS[marker] if marker in _CONSTANTS else numbers(marker, 1).item()
        typed = take(1) if marker == b"[" and skips(b"$") else None
        count = length() if skips(b"#") else None
        if typed and count is not None:
            return numbers(typed, count)
        items, end = list[Any](), b"]" if marker == b"[" else b"}"
        while not skips(end) if count is None else len(items) < count:
            items.append(value() if marker == b"[" else (take(length()).decode(), value()))
        return items if marker == b"[" else dict(items)

    return value()
