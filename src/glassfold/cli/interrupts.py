"""Ctrl-C ends a command at once.

Python's own way, raising KeyboardInterrupt, does not do here. It waits for a compilation to end,
it is lost if it lands in a callback of the garbage collector, and the exit that follows can crash
while XLA's threads are still at work.
"""

import os
import signal
import socket
import threading
from typing import NoReturn

import glassfold.stopping as stopping

INTERRUPTED = 130
_ending = threading.RLock()


def end_now(status: int) -> NoReturn:
    """Run the registered clean-ups, and end the process without waiting for any thread."""
    with _ending:
        try:
            stopping.clean_up()
        finally:
            os._exit(status)


def end_on_interrupt() -> None:
    """Make SIGINT end the process with status 130, unless the process was started ignoring it."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        # A handler runs only in the main thread, which may be inside a long native call.
        with reader, writer:
            while signal.SIGINT not in reader.recv(64):
                pass
            end_now(INTERRUPTED)

    signal.signal(signal.SIGINT, lambda *_: end_now(INTERRUPTED))
    signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=watch, daemon=True).start()
