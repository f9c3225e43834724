"""Reads a path as bytes or lines, handling compression, encoding and line ends."""

import codecs
import contextlib
import io
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard, final

import chardet

import glassfold.limits as limits
from glassfold.data.conventions import conventions
from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError
from glassfold.files import BLOCK, PathLike, blocks, source_name, unzipped
from glassfold.progress import Show, long_work

# These can be told apart with certainty. Among the other code pages it would be a guess.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_ENOUGH_ASCII = 4096  # bytes, to tell UTF-16 by its zeros
# Cyrillic, Greek, Arabic or Chinese comes out of Windows-1252 as runs that no Western word has.
_OTHER_SCRIPT = re.compile(r"([¡-ÿ])(?!\1{3})[¡-ÿ]{3}")
_LINES_AT_ONCE = 1000
_show: ContextVar[Show | None] = ContextVar("show", default=None)


def is_path(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike)


def first_block(path: PathLike) -> bytes:
    return next(blocks(path), b"")


def _detect_encoding(path: PathLike) -> str:
    start = first_block(path)[:_ENOUGH_ASCII]
    sample = next((block for block in blocks(path) if not block.isascii()), start)
    detected = chardet.detect(sample, max_bytes=BLOCK, include_encodings=_ENCODINGS)
    return detected["encoding"] or "utf-8"


@contextlib.contextmanager
def reading_progress() -> Iterator[None]:
    """Show a progress bar for any long file that is read inside this context."""
    with long_work() as show:
        token = _show.set(show)
        try:
            yield
        finally:
            _show.reset(token)


def lines_of(path: PathLike) -> Iterator[str]:
    """Yield each line, always ending in "\\n"."""
    return (line.removesuffix("\n") + "\n" for line in written_lines(path))


def written_lines(path: PathLike) -> Iterator[str]:
    """Yield a text file's lines, with any line ending as a newline. The last may have none."""
    name, most = source_name(path), limits.LINE_CHARACTERS
    encoding = conventions().encoding or _detect_encoding(path)
    is_assumed = not conventions().encoding and codecs.lookup(encoding).name == "cp1252"
    with unzipped(path) as content, io.TextIOWrapper(content, encoding) as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, most + 1), ""), 1):
                if "\0" in line:
                    raise GlassfoldError(
                        f"{name} is not a text file: line {number} has a NUL byte. Save it as "
                        "plain text or CSV."
                    )
                if is_assumed and _OTHER_SCRIPT.search(line):
                    raise GlassfoldError(
                        f"{name} is not in UTF-8, and line {number} makes no sense in "
                        "Windows-1252. Save it in UTF-8, or name its encoding with --encoding, "
                        "such as cp1251 or gbk."
                    )
                limits.check_limit(f"A line of {name}", len(line), most, "characters")
                if not number % _LINES_AT_ONCE and (show := _show.get()):
                    file = content.fileno()
                    done, size = os.lseek(file, 0, os.SEEK_CUR), os.fstat(file).st_size
                    show(done, size, f"reading line {number:,}")
                yield line.strip("\ufeff\x1a\n") + "\n" * line.endswith("\n")
        except UnicodeError:
            raise GlassfoldError(
                f"{name} is not a text file in {encoding}. Save it as plain text or CSV in "
                "UTF-8, or name its encoding with --encoding."
            ) from None


def read_text(path: PathLike) -> str:
    return "".join(lines_of(path))


@final
@dataclass(frozen=True)
class LoadedLines:
    """The lines of a file, kept so that it need not be read again."""

    lines: list[str]
    source: str

    @staticmethod
    def of(data: Data) -> Data:
        return LoadedLines(*read_lines(data)) if is_path(data) else data

    @property
    def shape(self) -> tuple[int]:
        return (len(self.lines),)


def read_lines(data: Data) -> tuple[list[str], str]:
    """Return the lines of a file or a list, and a name for their source."""
    if isinstance(data, LoadedLines):
        return list(data.lines), data.source
    if isinstance(data, list | tuple):
        as_lines = ("\t".join(map(str, x)) if isinstance(x, tuple | list) else str(x) for x in data)
        return list(as_lines), "the list"
    if is_path(data):
        return [line[:-1] for line in lines_of(data)], source_name(data)
    raise GlassfoldError(
        f"The text must be given as a path or a list of lines, not {type(data).__name__}."
    )
