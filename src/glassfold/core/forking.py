"""Support for a process that was forked after JAX had started, as a web server's workers are.

JAX's threads do not survive a fork, so there it would wait for them for ever. What runs in NumPy
is unaffected. A function that is `served_after_fork` runs in a fresh interpreter instead, and all
other work for JAX is refused.
"""

import contextlib
import functools
import io
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, ParamSpec, TypeVar, cast, final

import cloudpickle
import numpy as np

from glassfold.deferred import jax
from glassfold.errors import GlassfoldError

P = ParamSpec("P")
R = TypeVar("R")
_REMEDY = (
    "Load the model after the fork and not before it, or start processes with "
    'multiprocessing.get_context("spawn").'
)


def _unlock_cached_properties() -> None:
    """Python 3.11 has one lock for each `cached_property`, which another thread may have held."""
    ours = [m for name, m in list(sys.modules.items()) if m and name.startswith("glassfold.")]
    for kind in {each for m in ours for each in vars(m).values() if isinstance(each, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork") and sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_unlock_cached_properties)


@functools.cache
def home_process() -> int:
    """Return the id of the process in which glassfold first used JAX, to detect a later fork.

    The first call records the id, so it must be made when JAX is first used.
    """
    return os.getpid()


def is_forked() -> bool:
    return home_process() != os.getpid()


def refuse_if_forked() -> None:
    if is_forked():
        raise GlassfoldError(
            f"This needs JAX, which cannot run in a process forked after it started. {_REMEDY}"
        )


def served_after_fork(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function run in a fresh interpreter when it is called in a forked process.

    It must be at a module's top level, and its arguments and result must be picklable.
    """

    @functools.wraps(function)
    def call(*unnamed: P.args, **named: P.kwargs) -> R:
        if not is_forked():
            return function(*unnamed, **named)
        if jax.default_backend() != "cpu":  # reading the weights back from a GPU would crash
            refuse_if_forked()
        return cast(R, _server_of(os.getpid()).run(functools.partial(call, *unnamed, **named)))

    return call


@final
class _Server:
    """A Python subprocess that runs JAX calls for this forked process, and ends when it does."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, call: Callable[[], object]) -> object:
        request = cloudpickle.dumps(call)
        with self.lock:
            process = self.process = self.process or _start_server()
            try:
                _send(request, cast(IO[bytes], process.stdin))
                result, error = pickle.load(cast(IO[bytes], process.stdout))
            except BaseException as failure:
                self.process = None  # or the next call would get this one's answer
                process.kill()
                process.wait()
                if isinstance(failure, EOFError | BrokenPipeError | pickle.UnpicklingError):
                    raise GlassfoldError(
                        f"The process that runs JAX for this forked one has died. {_REMEDY}"
                    ) from failure
                raise
        if error is not None:
            raise error
        return result


@functools.cache
def _server_of(_process_id: int) -> _Server:
    return _Server()


def _start_server() -> subprocess.Popen[bytes]:
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the caller
    )


def _send(message: bytes, pipe: IO[bytes]) -> None:
    pipe.write(message)
    pipe.flush()


class _NumPyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes JAX's arrays as NumPy's, which a forked process can read."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return np.array, (np.asarray(value),)
        return super().reducer_override(value)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing else is printed among the answers
    with contextlib.suppress(EOFError, BrokenPipeError):  # the caller has ended
        while True:
            _NumPyPickler(answer := io.BytesIO()).dump(_outcome(pickle.load(sys.stdin.buffer)))
            _send(answer.getvalue(), answers)


def _outcome(call: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return call(), None
    except Exception as error:
        return None, error
