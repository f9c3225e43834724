"""The time limit of a proof, and the cores that share its work."""

import contextlib
import copy
import functools
import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any, TypeVar, final

import numpy as np

from glassfold.cores import thread_count
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.limits import DefaultTimeout
from glassfold.progress import progress_bar

S = TypeVar("S")
T = TypeVar("T")
_LARGE_BLOCK = 30 * 2**20
_QUIET = 1.0  # the seconds before progress is first shown
# Threads take turns at Python's own work, so more than a few gain nothing.
CORES = thread_count()


class OutOfTime(Exception):
    """Raised when time runs out during a step. What was known before the step still holds."""


@final
class Clock:
    """A time limit that starts when it is made. `progress` is called now and then with the fraction
    of the input region that is proved so far."""

    def __init__(self, timeout: float, progress: Callable[[float], None] | None = None) -> None:
        if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
            raise GlassfoldError(
                f"The timeout must be a number of seconds above 0, not {timeout!r}."
            )
        self.timeout: float = float(timeout)
        self.deadline: float = monotonic() + self.timeout
        self.progress: Callable[[float], None] | None = progress
        self.is_chosen: bool = not isinstance(timeout, DefaultTimeout)
        self._next_report: float = monotonic() + _QUIET

    @property
    def left(self) -> float:
        return self.deadline - monotonic()

    @property
    def is_up(self) -> bool:
        return monotonic() >= self.deadline

    def restart(self) -> None:
        self.deadline = monotonic() + self.timeout

    def share(self, of_what_is_left: float, is_chosen: bool = True) -> "Clock":
        """Return a clock with this fraction of the remaining time. If `is_chosen` is false, its
        limit is treated as a default timeout, which a proof need not use up, and not as the
        user's."""
        shared = copy.copy(self)
        shared.deadline -= (1 - of_what_is_left) * max(self.left, 0)
        shared.is_chosen &= is_chosen
        return shared

    def check(self) -> None:
        if self.is_up:
            raise OutOfTime

    def report(self, share: Callable[[], float]) -> None:
        if self.progress is not None and monotonic() > self._next_report:
            self._next_report = monotonic() + 0.2
            self.progress(share())


@contextlib.contextmanager
def progress_clock(
    timeout: float, wanted: bool | None = None, started: float | None = None
) -> Iterator[Clock]:
    """Yield a clock that shows a proof's progress bar, by default only in a terminal. If given,
    `started` is the `time.monotonic()` from which the timeout counts."""
    with contextlib.ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(progress_bar(wanted)))

        def show(share: float) -> None:
            done = int(1000 * share)
            bar()(done, 1000, f"{done / 1000:.1%} of the region is proved")

        clock = Clock(timeout, show)
        if started is not None:
            clock.deadline = started + timeout
        yield clock


_local = threading.local()


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """Give `parallel_map` a thread pool, and limit BLAS, whose threads would get in its way."""
    # Once glibc has freed one large block, it keeps smaller ones for reuse, and does not ask the
    # system for fresh pages at each step. That saves about a sixth of the time.
    np.empty(_LARGE_BLOCK, np.uint8)
    with one_blas_thread, contextlib.ExitStack() as stack, np.errstate(all="ignore"):

        @functools.cache
        def pool() -> Any:
            from concurrent.futures import ThreadPoolExecutor  # an easy proof does without it

            quiet = functools.partial(np.seterr, all="ignore")
            return stack.enter_context(ThreadPoolExecutor(CORES, initializer=quiet))

        _local.pool = pool
        try:
            yield
        finally:
            del _local.pool


def parallel_map(function: Callable[[S], T], pieces: Sequence[S]) -> Iterator[T]:
    """Map a function over the thread pool, a few pieces at a time. Nested calls run serially."""
    pool = getattr(_local, "pool", None)
    if pool is None or len(pieces) == 1:
        yield from map(function, pieces)
        return
    for start in range(0, len(pieces), 4 * CORES):
        yield from pool().map(function, pieces[start : start + 4 * CORES])


def split_range(count: int, most: float, fewest: float | None = None) -> list[slice]:
    """Split `range(count)` into nearly equal slices of at most `most` items. The number of slices
    is rounded up to a multiple of the CPU cores, if each core would get at least `fewest` items."""
    pieces = -(-count // max(1, int(most)))
    if count >= CORES * max(1, most / 4 if fewest is None else fewest):
        pieces = min(count, -(-pieces // CORES) * CORES)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]
