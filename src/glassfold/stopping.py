"""Being told to stop. On SIGTERM, as a scheduler sends it, training leaves a checkpoint and all
else ends at once. Ctrl-C ends a command without unwinding it, after the clean-ups kept here."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

is_asked = threading.Event()
_trainers: list[object] = []
_clean_ups: dict[object, Callable[[], object]] = {}


class Stopped(BaseException):
    """This process, or another of its run, was told to stop."""


@contextlib.contextmanager
def on_request() -> Iterator[None]:
    def stop(*_: object) -> None:
        is_asked.set()
        if not _trainers:
            raise Stopped

    if threading.current_thread() is not threading.main_thread():  # no other may take a signal
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        is_asked.clear()


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    """For a block that itself looks at `is_asked`, often."""
    _trainers.append(None)
    try:
        yield
    finally:
        _trainers.pop()
    if is_asked.is_set():
        raise Stopped


@contextlib.contextmanager
def if_cut_short(clean_up: Callable[[], object]) -> Iterator[None]:
    """Have `clean_up` called if the process is ended in this block, where no `finally` runs.

    It may be called from another thread, so it must take no lock, as `print` does.
    """
    _clean_ups[key := object()] = clean_up
    try:
        yield
    finally:
        del _clean_ups[key]


def clean_up() -> None:
    """Call the clean-ups of all the blocks that are under way, the innermost first."""
    for function in reversed([*_clean_ups.values()]):
        with contextlib.suppress(OSError):
            function()
