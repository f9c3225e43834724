"""Works on the parts of a long table in a few threads, since NumPy and Arrow release the GIL."""

import contextvars
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from glassfold.cores import thread_count
from glassfold.data.notes import Postponed, postponing_notes
from glassfold.progress import showing_progress

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the function's result for each item, while other threads work on the next few.

    Results, notes and errors come in the order of the items. The items themselves are made in
    the caller's thread, so that is the place for any work that depends on earlier ones.

    >>> list(map_in_threads(abs, range(-2, 3)))
    [2, 1, 0, 1, 2]
    """
    failure: list[Exception] = []
    rest = _until_failure(items, failure)
    first = deque(itertools.islice(rest, 2))
    if len(first) < 2:
        yield from map(function, first)
    else:  # a list would keep its items until the end
        yield from _in_pool(function, itertools.chain((first.popleft() for _ in range(2)), rest))
    if failure:
        raise failure.pop()


def _until_failure(items: Iterable[T], failure: list[Exception]) -> Iterator[T]:
    """Yield the items, and keep any error for when those before it have been dealt with."""
    try:
        yield from items
    except Exception as error:
        failure.append(error)


def _in_pool(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    def work(item: T) -> tuple[R, Postponed]:
        with postponing_notes() as notes, showing_progress(False):
            return function(item), notes

    def oldest() -> R:
        result, notes = pending.popleft().result()
        notes.make()
        return result

    threads = thread_count()
    pending: deque[Future[tuple[R, Postponed]]] = deque()
    pool = ThreadPoolExecutor(threads, "glassfold")  # a lasting one would not survive a fork
    try:
        for item in items:
            pending.append(pool.submit(contextvars.copy_context().run, work, item))
            if len(pending) > threads:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(wait=not pending, cancel_futures=True)
