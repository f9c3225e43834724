"""The clock of a proof that someone waits for."""

import contextlib
import functools
from collections.abc import Iterator

from glassfold.progress import progress_bar
from glassfold.verification.clock import Clock


@contextlib.contextmanager
def shown_clock(timeout: float, started: float | None = None) -> Iterator[Clock]:
    """In a terminal, a long proof gets a bar. `started` is from `time.monotonic`."""
    with contextlib.ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(progress_bar(None)))

        def show(share: float) -> None:
            done = int(1000 * share)
            bar()(done, 1000, f"{done / 1000:.1%} of the region is proved")

        clock = Clock(timeout, show)  # it checks the timeout
        if started is not None:
            clock.deadline = started + timeout
        yield clock
