"""How many threads to share work among."""

import os

_MOST_THREADS = 4  # each holds its work in memory, and more would mostly wait for the others


def thread_count() -> int:
    """Return the number of cores that this process may use, but no more than four."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
