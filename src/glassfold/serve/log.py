"""The log of decisions: a line of JSON for each request that was answered."""

import contextlib
import datetime
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glassfold.data.notes import warn
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, source_name, unzipped
from glassfold.serve import documents

VERSION = 1
_START = b'{"log_version":'
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


def line_of(
    route: str, request: dict[str, Any], answer: dict[str, Any], reading: dict[str, str]
) -> bytes:
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    entry = {"log_version": VERSION, "time": time, "route": route, **reading}
    return documents.written(entry | {"request": request, "answer": answer}) + b"\n"


class DecisionLog:
    """A file to add lines to. It is opened for each, so that it may be moved away at any time."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self._is_torn = False  # whether the file ends in half a line, as after a power cut
        try:
            self.append(b"")
            with self.path.open("rb") as file:
                if not _START.startswith(start := file.read(len(_START))):
                    raise GlassfoldError(f"{path} is not a log of decisions. Name another file.")
                file.seek(-len(start[:1]), os.SEEK_END)
                self._is_torn = file.read() not in (b"", b"\n")
        except OSError as error:
            raise GlassfoldError(f"Cannot write {path}: {error.strerror}.") from None
        if os.name == "posix" and self.path.stat().st_mode & 0o007:
            warn(f"Every user can open {path}, which will hold your rows. Run chmod 600 on it.")

    def append(self, line: bytes) -> None:
        """Add a whole line, or raise an OSError."""
        line, done = b"\n" * self._is_torn + line, 0
        file = os.open(self.path, _FLAGS, 0o600)
        try:
            while done < len(line):
                done += os.write(file, line[done:])
            self._is_torn = False
        except OSError:
            if done:
                was_torn, self._is_torn = self._is_torn, True
                os.ftruncate(file, os.lseek(file, 0, os.SEEK_CUR) - done)
                self._is_torn = was_torn
            raise
        finally:
            os.close(file)

    def sync(self) -> None:
        """Wait until what was added is on the disk."""
        with contextlib.suppress(OSError), self.path.open("r+b") as file:
            os.fsync(file.fileno())


def entries(path: PathLike) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line's number and its entry, which is None if the line is damaged."""
    with unzipped(path) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield number, _entry(line, f"Line {number} of {source_name(path)}")


def _entry(line: bytes, place: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match entry:
        case {"log_version": int(version)} if version > VERSION:
            raise GlassfoldError(f"{place} is from a newer glassfold. Upgrade glassfold.")
        case {"log_version": int(), "request": dict(), "answer": {"predictions": list()}}:
            return dict(entry)
    return None
