"""Telling the user what was done to their data."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator

from glassfold.errors import GlassfoldWarning

_kept: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


def note(message: str) -> None:
    kept = _kept.get()
    if kept is not None:
        if message in kept:
            return
        kept.append(message)
    warn(message)


def remark(message: str) -> None:
    """Keeps a note of a choice that was made, and does not warn: nothing is amiss."""
    if (kept := _kept.get()) is not None and message not in kept:
        kept.append(message)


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


_Tallies = dict[object, tuple[int, Callable[[int], str]]]
_tallies: contextvars.ContextVar[_Tallies | None] = contextvars.ContextVar("tallies", default=None)


def tally(about: object, count: int, message: Callable[[int], str]) -> None:
    """A note with a count in it. While a file is read in parts, the counts add up to one note."""
    if (tallies := _tallies.get()) is None:
        note(message(count))
    else:
        before, first_message = tallies.get(about, (0, message))
        tallies[about] = before + count, first_message


@contextlib.contextmanager
def adding_up() -> Iterator[None]:
    tallies: _Tallies = {}
    token = _tallies.set(tallies)
    try:
        yield
    finally:
        _tallies.reset(token)
    for count, message in tallies.values():
        note(message(count))


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """For reading cells a second time: what is tallied in the block is dropped."""
    token = _tallies.set({})
    try:
        yield
    finally:
        _tallies.reset(token)
