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
    """A message that tells the user what was done to their data.

    Its text must quote any cell by `repr`, so that the cell can be left out of a model file.
    """

    text: str
    kind: NoteKind = "data"
    without_numbers: str | None = None  # if it cites a row's numbers, the text with "…" for them


_kept: contextvars.ContextVar[list[Note] | None] = contextvars.ContextVar("notes", default=None)
_muted = contextvars.ContextVar[tuple[NoteKind, ...]]("muted", default=("choice",))
_held: contextvars.ContextVar[list[Note] | None] = contextvars.ContextVar("held", default=None)


def note(text: str, kind: NoteKind = "data", without_numbers: str | None = None) -> None:
    """Tell the user what was done to their data, by a warning that is also kept as a `Note`.

    Within one `keeping_notes` block, a repeated note is dropped.
    """
    if (kept := _kept.get()) is not None:
        if any(text == earlier.text for earlier in kept):
            return
        kept.append(Note(text, kind, without_numbers))
    if kind in _muted.get():
        return
    if (held := _held.get()) is None:
        warn(text)
    else:
        held.append(Note(text, kind, without_numbers))


def warn(message: str) -> None:
    """Issue a `GlassfoldWarning` that is not kept in the model's or the report's notes."""
    warnings.warn(message, GlassfoldWarning, stacklevel=3)


@contextlib.contextmanager
def keeping_notes() -> Iterator[list[Note]]:
    """Collect in a list the notes (warnings about the data) made within this `with` block."""
    kept: list[Note] = []
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


@contextlib.contextmanager
def holding_notes() -> Iterator[list[Note]]:
    """Put in a list the notes that this block would raise as warnings, and raise none of them.

    Unlike `warnings.catch_warnings`, it does not affect other threads.
    """
    held: list[Note] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


@contextlib.contextmanager
def muting(kind: NoteKind) -> Iterator[None]:
    """Suppress the warnings for one kind of note in this block. The notes are still collected."""
    token = _muted.set((*_muted.get(), kind))
    try:
        yield
    finally:
        _muted.reset(token)


_Tallies = dict[object, tuple[int, Callable[[int], str]]]
_tallies: contextvars.ContextVar[_Tallies | None] = contextvars.ContextVar("tallies", default=None)


def tally(about: object, count: int, message: Callable[[int], str]) -> None:
    """Warn the user of a count, such as the number of unreadable cells, in the words of `message`.

    Within an `adding_up` block, counts with the same `about` key are summed into one note.
    """
    if (tallies := _tallies.get()) is None:
        note(message(count))
    else:
        before, first_message = tallies.get(about, (0, message))
        tallies[about] = before + count, first_message


@contextlib.contextmanager
def adding_up(expected: Collection[object] = ()) -> Iterator[None]:
    """Sum the counts given to `tally` in this block, and make one note for each key at its end.

    A file that is read in parts then gives each note once. Keys in `expected` give no note.
    """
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
    """Suppress the warnings that count odd cells, within a block that reads cells a second time."""
    token = _tallies.set({})
    try:
        yield
    finally:
        _tallies.reset(token)


class Postponed(NamedTuple):
    """Notes and tallies that are yet to be made."""

    notes: list[Note]
    tallies: _Tallies

    def make(self) -> None:
        for each in self.notes:
            note(*each)
        for about, (count, message) in self.tallies.items():
            tally(about, count, message)

    def __bool__(self) -> bool:
        return bool(self.notes or self.tallies)


@contextlib.contextmanager
def postponing_notes() -> Iterator[Postponed]:
    """Make no note or tally in this block, but collect them, to be made after it."""
    tallies: _Tallies = {}
    token = _tallies.set(tallies)
    try:
        with keeping_notes() as notes, holding_notes():
            yield Postponed(notes, tallies)
    finally:
        _tallies.reset(token)
