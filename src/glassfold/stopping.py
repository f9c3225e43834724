"""SIGTERM, as a scheduler sends it: training leaves a checkpoint, and all else ends at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator

is_asked = threading.Event()
_trainers: list[object] = []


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
