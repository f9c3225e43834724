"""Finds out whether the installed library can be given a file of its own."""

import contextlib
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_SECONDS = 120


def if_installed(package: str, run: T) -> T | None:
    return run if importlib.util.find_spec(package) else None


class LibraryFile(NamedTuple):
    """A model's file, as its library would be given it."""

    package: str
    content: bytes
    opening: str  # Python that loads the file at `path`

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.json")).write_bytes(self.content)
            yield path

    def hindrance(self) -> str | None:
        """Return why the library cannot load the file, or None if it can.

        Another process tries first, since these libraries crash on some files, even on those of
        their own earlier versions.
        """
        program = (
            "import pathlib, sys\n"
            "path, sys.path = pathlib.Path(sys.argv[1]), sys.argv[2:]\n"
            "sys.modules['sklearn'] = None\n"  # which is slow to import, and not needed
            f"import {self.package}\n{self.opening}"
        )
        with self.on_disk() as path, contextlib.suppress(OSError, subprocess.SubprocessError):
            command = [sys.executable, "-P", "-c", program, str(path), *map(str, sys.path)]
            subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS)
            return None
        return "the installed version cannot open this file"
