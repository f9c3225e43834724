"""Progress bars, on standard error."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from glassfold.stopping import if_cut_short

T = TypeVar("T")
R = TypeVar("R")
Show: TypeAlias = Callable[[int, int | None, str], None]  # what is done, of how much, and a caption
_DELAY = 2.0  # seconds
_SHOW_CURSOR = b"\x1b[?25h\n"  # which a bar hides
_wanted: ContextVar[bool | None] = ContextVar("wanted", default=None)


@contextlib.contextmanager
def showing_progress(wanted: bool | None) -> Iterator[None]:
    """Set whether progress bars show by default within a block."""
    token = _wanted.set(_wanted.get() if wanted is None else wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def _is_shown(wanted: bool | None = None) -> bool:
    """Return whether to show a bar. By default one shows in a terminal or a notebook."""
    if wanted is None and (wanted := _wanted.get()) is None:
        return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return wanted


@contextlib.contextmanager
def progress_bar(wanted: bool | None, is_kept: bool = True) -> Iterator[Show]:
    """Show a progress bar during a block, and yield the function that updates it."""
    if not _is_shown(wanted):
        yield lambda *_: None
        return

    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    times = TimeElapsedColumn(), TextColumn("left:"), TimeRemainingColumn()
    columns, console = (BarColumn(), *times, TextColumn("{task.description}")), Console(stderr=True)
    with (
        if_cut_short(lambda: console.is_terminal and os.write(2, _SHOW_CURSOR)),
        Progress(*columns, console=console, redirect_stdout=False, transient=not is_kept) as bar,
    ):
        task = bar.add_task("compiling", total=None)
        yield lambda done, total, caption: bar.update(
            task, completed=done, total=total, description=caption
        )


@contextlib.contextmanager
def long_work(is_long: bool = False) -> Iterator[Show]:
    """Show a temporary progress bar once a block has run for a while, or at once if `is_long`.

    Work inside the block gets no bars of its own.
    """
    wanted, due = _is_shown(), time.monotonic() + (0 if is_long else _DELAY)
    with contextlib.ExitStack() as stack, showing_progress(False):
        bar = functools.cache(lambda: stack.enter_context(progress_bar(wanted, is_kept=False)))

        def show(done: int, total: int | None, caption: str) -> None:
            if time.monotonic() >= due:
                bar()(done, total, caption)

        yield show


def map_with_progress(function: Callable[[T], R], items: Sequence[T], caption: str) -> list[R]:
    """Apply a function to each item, with a progress bar if that takes long."""
    results = []
    with long_work() as show:
        for done, item in enumerate(items):
            show(done, len(items), caption)
            results.append(function(item))
    return results
