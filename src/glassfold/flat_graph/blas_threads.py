"""Keeps BLAS on one thread while any of ours is using it."""

import functools
import os
import sys
import threading
from typing import Any, final

from threadpoolctl import ThreadpoolController

_LIMITS = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"
_starts_alone = threading.Event()


def start_with_one_thread() -> None:
    """If NumPy is yet to be imported, give BLAS one thread for good, so that nothing need look for
    its libraries."""
    if "numpy" not in sys.modules:
        os.environ.update(dict.fromkeys(_LIMITS, "1"))
        _starts_alone.set()


@functools.cache
def _libraries() -> list[Any]:
    if _starts_alone.is_set():
        return []
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, count: int) -> None:
    # From 3.8, threadpoolctl's public call does nothing but in the first thread that made it.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@final
class _OneThread:
    """A context that several threads may be in. The last to leave restores the user's setting.

    BLAS's own threads would compete with ours, and change how a product rounds.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, dict[Any, int]()

    def __enter__(self) -> None:
        libraries = _libraries()
        with self._lock:
            self._users += 1
            for library in libraries:  # on each entry, since some keep a setting for each thread
                if (count := library.get_num_threads()) != 1:
                    self._before.setdefault(library, count)
                    _set_threads(library, 1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._before and not self._users:
                _set_threads(*self._before.popitem())

    def forget_other_threads(self) -> None:
        self._lock, self._users = threading.Lock(), 0


one_blas_thread = _OneThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=one_blas_thread.forget_other_threads)
