"""From a path to bytes and lines, whatever the compression, encoding and line ends."""

import codecs
import contextlib
import functools
import gzip
import io
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import glassfold.limits as limits
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, existing

STANDARD_INPUT = "-"
_BLOCK = 2**20
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def source_name(path: PathLike) -> str:
    return "standard input" if os.fspath(path) == STANDARD_INPUT else str(path)


@functools.cache
def _spooled(pipe: Any) -> IO[bytes]:
    """A pipe can be read only once, and a command may need its data several times."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with (
        Path(pipe[0]).open("rb")
        if isinstance(pipe, tuple)
        else contextlib.nullcontext(pipe.buffer) as given
    ):
        shutil.copyfileobj(given, copy)
    return copy


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[IO[bytes]]:
    """The file as it is, from its start."""
    try:
        if os.fspath(path) == STANDARD_INPUT:
            if sys.stdin is None or sys.stdin.isatty():
                raise GlassfoldError("The name - means standard input, but nothing is piped in.")
            (copy := _spooled(sys.stdin)).seek(0)
            yield copy
        elif existing(path).is_dir():
            raise GlassfoldError(f"{path} is a folder, but a file is needed here.")
        elif Path(path).is_fifo():
            (copy := _spooled((os.fspath(path), Path(path).stat().st_ino))).seek(0)
            yield copy
        elif not Path(path).is_file():
            raise GlassfoldError(f"{path} is not an ordinary file.")
        else:
            with Path(path).open("rb") as file:
                yield file
    except OSError as error:
        raise GlassfoldError(
            f"Cannot read {source_name(path)}: {error.strerror or error}."
        ) from None


def blocks(path: PathLike) -> Iterator[bytes]:
    """The content, unzipped."""
    with opened(path) as file:
        is_zipped, total = file.read(2) == b"\x1f\x8b", 0
        file.seek(0)
        content = gzip.GzipFile(fileobj=file, mode="rb") if is_zipped else file
        try:
            while block := content.read(_BLOCK):
                if (total := total + len(block)) > max(
                    limits.GZIP_GRACE, limits.GZIP_RATIO * file.tell()
                ):
                    raise GlassfoldError(
                        f"{source_name(path)} unzips to over {limits.GZIP_RATIO} times its size, "
                        "which is glassfold's limit. If it is honest, unzip it first."
                    )
                yield block
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise GlassfoldError(f"{source_name(path)} is a damaged gzip file.") from None


def first_block(path: PathLike) -> bytes:
    with contextlib.closing(blocks(path)) as content:  # type: ignore[type-var]
        return next(content, b"")


def read_unzipped(path: PathLike) -> bytes:
    with opened(path) as file:
        limits.check_limit(source_name(path), file.seek(0, os.SEEK_END), limits.FILE_BYTES, "bytes")
    whole = io.BytesIO()
    for block in blocks(path):
        limits.check_limit(source_name(path), whole.tell(), limits.FILE_BYTES, "bytes")
        whole.write(block)
    return whole.getvalue()


def _decoded(path: PathLike, encoding: str) -> Iterator[str]:
    return codecs.iterdecode(blocks(path), encoding)


def _encoding(path: PathLike) -> str:
    """The first of the likely encodings in which the whole file is text."""
    start = first_block(path)[:4096]
    likely = [encoding for mark, encoding in _MARKS if start.startswith(mark)][:1]
    for encoding, high_bytes in [("utf-16-le", start[1::2]), ("utf-16-be", start[::2])]:
        # Whatever the script, line ends and delimiters have a zero byte, and on one side.
        if not likely and high_bytes.count(0) > max(0.02 * len(high_bytes), 0.8 * start.count(0)):
            likely = [encoding]
    for encoding in likely or ["utf-8", *["cp1252"] * (not start.startswith(codecs.BOM_UTF8))]:
        with contextlib.suppress(UnicodeError):
            if not any("\0" in text for text in _decoded(path, encoding)):
                return encoding
    raise GlassfoldError(
        f"{source_name(path)} is not a text file. Save it as plain text or CSV, in UTF-8."
    )


def lines_of(path: PathLike) -> Iterator[str]:
    """Each line with "\\n" as its end, a block at a time."""
    rest, is_first = "", True
    for text in _decoded(path, _encoding(path)):
        text, is_first = rest + (text.lstrip("\ufeff") if is_first else text), False
        whole = text.rstrip("\r")  # its "\n" may be in the next block
        *lines, rest = (
            whole.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        )
        rest += text[len(whole) :]
        limits.check_limit(
            f"A line of {source_name(path)}", len(rest), limits.LINE_CHARACTERS, "characters"
        )
        yield from (line + "\n" for line in lines)
    if rest.rstrip("\x1a"):
        yield rest.rstrip("\r\x1a") + "\n"


def read_text(path: PathLike) -> str:
    return "".join(lines_of(path))


def read_lines(data: Any) -> tuple[list[str], str]:
    """The lines of a file or of a list, and what to call their source."""
    if isinstance(data, list | tuple):
        as_lines = ("\t".join(map(str, x)) if isinstance(x, tuple | list) else str(x) for x in data)
        return list(as_lines), "the list"
    if is_path(data):
        return [line[:-1] for line in lines_of(data)], source_name(data)
    raise GlassfoldError(f"Expected a path or a list of lines, not {type(data).__name__}.")
