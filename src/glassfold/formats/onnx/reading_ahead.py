"""Reads an ONNX file in a second process, while the command's own imports the solver.

Most of an easy query's time is imports, and threads cannot import side by side. The helper lowers
the file, and then runs it in onnxruntime on request. At any doubt it just ends, and leaves the
command to read the file itself and say what is wrong.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from glassfold.cores import thread_count
from glassfold.files import PathLike
from glassfold.ndarrays import Floats

if TYPE_CHECKING:
    from glassfold.flat_graph.graph import FlatGraph

_MOST_RUNS = 64  # for more, onnxruntime is worth loading in the command's own process
Named = list[tuple[tuple[int, ...], str]]  # some tensors' shapes and names


class Helper(NamedTuple):
    requests: BinaryIO
    answers: BinaryIO
    lock: "threading.Lock"

    def lowered(self) -> "tuple[FlatGraph, Named, Named] | None":
        """Wait for the file's flat graph, inputs and outputs. None if the helper has ended."""
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.load(self.answers)
        return None

    def run(self, entries: Floats) -> Floats | None:
        """Run the file in onnxruntime. Return None if the helper has ended."""
        with self.lock, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            _send(entries, self.requests)
            return pickle.load(self.answers)
        return None


_helpers: dict[str, Helper] = {}  # by the file's path


def take_helper(path: PathLike) -> Helper | None:
    return _helpers.pop(os.fspath(path), None)


@contextlib.contextmanager
def reading_ahead(path: Path) -> Iterator[None]:
    """Start a helper for an ordinary file, where a fork is safe and has a core to run on."""
    child = None
    if sys.platform == "linux" and thread_count() > 1 and os.path.isfile(path):  # noqa: PTH113
        with contextlib.suppress(OSError):  # there may be no room for a process
            child = _start(path)
    try:
        yield
    finally:
        if child:
            with contextlib.suppress(OSError):  # where SIGCHLD is ignored, it is reaped already
                if not os.waitpid(child, os.WNOHANG)[0]:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


def _start(path: Path) -> int:
    (asked, asking), (answered, answering) = os.pipe(), os.pipe()
    child = os.fork()
    for unused in (asked, answering) if child else (asking, answered):
        os.close(unused)
    if not child:
        try:
            _help(path, os.fdopen(asked, "rb"), os.fdopen(answering, "wb"))
        finally:
            os._exit(0)
    ends = os.fdopen(asking, "wb", buffering=0), os.fdopen(answered, "rb")
    _helpers[os.fspath(path)] = Helper(*ends, threading.Lock())
    return child


def _help(path: Path, requests: BinaryIO, answers: BinaryIO) -> None:
    from glassfold.formats.onnx import lowering, runtime
    from glassfold.formats.onnx.importing.protobuf import read_model

    if (lowered := lowering.lower_model(model := read_model(path))) is None:
        return
    graph, *shapes = lowered
    _send((graph, *runtime.with_names(model, *shapes)), answers)
    (run := runtime.runner(model))(np.zeros(graph.inputs))  # so that it is ready when asked
    for _ in range(_MOST_RUNS):
        if (outputs := run(pickle.load(requests))) is None:
            return
        _send(outputs, answers)


def _send(value: object, pipe: BinaryIO) -> None:
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()
