"""Telling the user what was done to their data."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from glassfold.errors import GlassfoldWarning

_kept: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


def note(message: str) -> None:
    kept = _kept.get()
    if kept is not None:
        if message in kept:
            return
        kept.append(message)
    warn(message)


def warn(message: str) -> None:
    """Tells the user, and keeps no note."""
    warnings.warn(message, GlassfoldWarning, stacklevel=3)


@contextlib.contextmanager
def keeping_notes() -> Iterator[list[str]]:
    """Collects the notes of a block, and gives each of them once."""
    kept: list[str] = []
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)
