"""Notes that tell the user what was done to their data.

A note is raised as a `GlassfoldWarning`, which the command line prints, and is collected for the
model or the report that is being made. Code that treats some notes differently goes by their kind.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple, TypeAlias

from glassfold.errors import GlassfoldWarning

NoteKind: TypeAlias = Literal[
    "data",  # something in the data was repaired or is doubtful
    "choice",  # a choice was made for the user, and nothing is amiss, so there is no warning
    "left_out_column",  # it quotes no cell, so a report without rows may show it
    "overlap",  # test rows repeat training rows, which a report says in a finding of its own
]


class Note(NamedTuple):
    """One note. It writes any cell that it cites by `repr`, so that a model file can omit it."""

    text: str
    kind: NoteKind = "data"
    without_numbers: str | None = None  # if it cites a row's numbers, the text with "…" for them


_kept: contextvars.ContextVar[list[Note] | None] = contextvars.ContextVar("notes", default=None)
_muted = contextvars.ContextVar[tuple[NoteKind, ...]]("muted", default=("choice",))


def note(text: str, kind: NoteKind = "data", without_numbers: str | None = None) -> None:
    """Make a note. Within one block of `keeping_notes`, a repeat is dropped."""
    if (kept := _kept.get()) is not None:
        if any(text == earlier.text for earlier in kept):
            return
        kept.append(Note(text, kind, without_numbers))
    if kind not in _muted.get():
        warn(text)


def warn(message: str) -> None:
    """Warn the user, without keeping a note."""
    warnings.warn(message, GlassfoldWarning, stacklevel=3)


@contextlib.contextmanager
def keeping_notes() -> Iterator[list[Note]]:
    """Collect the notes that are made in this block."""
    kept: list[Note] = []
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


@contextlib.contextmanager
def muting(kind: NoteKind) -> Iterator[None]:
    """Keep the notes of this kind in this block, but raise no warning for them."""
    token = _muted.set((*_muted.get(), kind))
    try:
        yield
    finally:
        _muted.reset(token)


_Tallies = dict[object, tuple[int, Callable[[int], str]]]
_tallies: contextvars.ContextVar[_Tallies | None] = contextvars.ContextVar("tallies", default=None)


def tally(about: object, count: int, message: Callable[[int], str]) -> None:
    """Make a note that has a count. Within `adding_up`, counts `about` one thing are summed."""
    if (tallies := _tallies.get()) is None:
        note(message(count))
    else:
        before, first_message = tallies.get(about, (0, message))
        tallies[about] = before + count, first_message


@contextlib.contextmanager
def adding_up(expected: Collection[object] = ()) -> Iterator[None]:
    """Sum the tallies of this block, so that a file that is read in parts gives each note once.
    Those that are about something `expected` give none."""
    tallies: _Tallies = {}
    token = _tallies.set(tallies)
    try:
        yield
    finally:
        _tallies.reset(token)
    for about, (count, message) in tallies.items():
        if about not in expected:
            note(message(count))


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop the tallies of this block, in which cells are read for a second time."""
    token = _tallies.set({})
    try:
        yield
    finally:
        _tallies.reset(token)
