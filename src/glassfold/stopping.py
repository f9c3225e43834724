"""Stopping on a signal.

On SIGTERM, which job schedulers send, training writes a checkpoint first and anything else ends at
once. Ctrl-C ends a command without unwinding it, after calling the clean-ups registered here.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

is_requested = threading.Event()
_trainers: list[object] = []
_clean_ups: dict[object, Callable[[], object]] = {}


class Stopped(BaseException):
    """Raised when this process, or another in the same training run, is asked to stop."""


@contextlib.contextmanager
def handling_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `Stopped` within a block."""

    def stop(*_: object) -> None:
        is_requested.set()
        if not _trainers:
            raise Stopped

    if threading.current_thread() is not threading.main_thread():  # only it can handle signals
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        is_requested.clear()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delay `Stopped` until the end of a block, which must itself check `is_requested` often."""
    _trainers.append(None)
    try:
        yield
    finally:
        _trainers.pop()
    if is_requested.is_set():
        raise Stopped


@contextlib.contextmanager
def if_cut_short(clean_up: Callable[[], object]) -> Iterator[None]:
    """Register `clean_up` to be called if a signal ends the process during this block.

    No `finally` clause runs in that case. It may be called from another thread, so it must take no
    lock, which rules out `print`.
    """
    _clean_ups[key := object()] = clean_up
    try:
        yield
    finally:
        del _clean_ups[key]


def clean_up() -> None:
    """Call every clean-up function that `if_cut_short` has registered, the innermost first."""
    for function in reversed([*_clean_ups.values()]):
        with contextlib.suppress(OSError):
            function()
