"""From a path to bytes and lines. Libraries see to the compression, the encoding and line ends."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, TypeGuard, cast

import chardet

import glassfold.limits as limits
from glassfold.data.conventions import conventions
from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, opened, source_name

_BLOCK = 2**20
# These can be told apart with certainty. Among the other code pages it would be a guess.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def is_path(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike)


class _LimitedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        zipped = cast(BinaryIO, self.fileobj).tell()
        if self.tell() > max(limits.GZIP_GRACE, limits.GZIP_RATIO * zipped):
            raise GlassfoldError(
                f"{self.name} unzips to over {limits.GZIP_RATIO} times its size, which is "
                "glassfold's limit. If it is honest, unzip it first."
            )
        return super().read(size)

    read1 = read


@contextlib.contextmanager
def _unzipped(path: PathLike) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    with opened(path) as file:
        is_zipped = file.peek(2).startswith(b"\x1f\x8b")
        try:
            yield _LimitedGzip(source_name(path), "rb", fileobj=file) if is_zipped else file
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise GlassfoldError(f"{source_name(path)} is a damaged gzip file.") from None


def _blocks(path: PathLike) -> Iterator[bytes]:
    with _unzipped(path) as content:
        yield from iter(partial(content.read, _BLOCK), b"")


def first_block(path: PathLike) -> bytes:
    return next(_blocks(path), b"")


def read_unzipped(path: PathLike) -> bytes:
    whole = io.BytesIO()
    with opened(path, most=limits.FILE_BYTES):
        for block in _blocks(path):
            limits.check_limit(source_name(path), whole.tell(), limits.FILE_BYTES, "bytes")
            whole.write(block)
    return whole.getvalue()


def _encoding(path: PathLike) -> str:
    sample = next((block for block in _blocks(path) if not block.isascii()), first_block(path))
    found = chardet.detect(sample, max_bytes=_BLOCK, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def lines_of(path: PathLike) -> Iterator[str]:
    """Each line, with "\\n" as its end."""
    name, most = source_name(path), limits.LINE_CHARACTERS
    encoding = conventions().encoding or _encoding(path)
    with _unzipped(path) as content, io.TextIOWrapper(content, encoding) as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, most + 1), ""), 1):
                if "\0" in line:
                    raise GlassfoldError(f"{name} is not a text file: line {number} has a NUL.")
                limits.check_limit(f"A line of {name}", len(line), most, "characters")
                yield line.strip("\ufeff\x1a\n") + "\n"
        except UnicodeError:
            raise GlassfoldError(
                f"{name} is not a text file in {encoding}. Save it as plain text or CSV in "
                "UTF-8, or name its encoding with --encoding."
            ) from None


def read_text(path: PathLike) -> str:
    return "".join(lines_of(path))


def read_lines(data: Data) -> tuple[list[str], str]:
    """The lines of a file or of a list, and what to call their source."""
    if isinstance(data, list | tuple):
        as_lines = ("\t".join(map(str, x)) if isinstance(x, tuple | list) else str(x) for x in data)
        return list(as_lines), "the list"
    if is_path(data):
        return [line[:-1] for line in lines_of(data)], source_name(data)
    raise GlassfoldError(f"Expected a path or a list of lines, not {type(data).__name__}.")
