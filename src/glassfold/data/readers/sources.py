"""Reads a path as bytes or lines, handling compression, encoding and line ends."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeGuard, final

import numpy as np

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
_EDGES = "\ufeff\x1a"  # the byte order mark and the end mark of DOS, which joined files keep
_show: ContextVar[Show | None] = ContextVar("show", default=None)


def is_path(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike)


def first_block(path: PathLike) -> bytes:
    return next(blocks(path), b"")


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
    for passage in passages(path):
        yield from map(bytes.decode, passage.text.splitlines(keepends=True))


class Passage(NamedTuple):
    """Some whole lines of a text file, in UTF-8 and with any line ending as a newline."""

    text: bytes
    lines: int  # the number of its newlines


def passages(path: PathLike) -> Iterator[Passage]:
    """Yield a text file a block at a time. Its last line may have no newline."""
    name, done = source_name(path), 0
    with unzipped(path) as content:
        decoder = _Decoder(name, conventions().encoding)
        for text in _whole_lines(decoder.as_utf8(iter(partial(content.read, BLOCK), b""))):
            text = _tidy_lines(text)
            _check_lines(text, done, name, decoder.assumes_western)
            lines = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
            done += lines
            if show := _show.get():
                file = content.fileno()
                place, size = os.lseek(file, 0, os.SEEK_CUR), os.fstat(file).st_size
                show(place, size, f"reading line {done:,}")
            yield Passage(text, lines)


@final
@dataclass
class _Decoder:
    """Converts a file's blocks to UTF-8. Its encoding is detected where ASCII first stops."""

    name: str
    encoding: str | None
    assumes_western: bool = False

    def as_utf8(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        decoder = None
        try:
            for number, block in enumerate(blocks):
                is_plain = block.isascii() and (number > 0 or b"\0" not in block)
                if self.encoding is None and is_plain:
                    yield block
                    continue
                decoder = decoder or codecs.getincrementaldecoder(self._choose(block))()
                yield decoder.decode(block).encode()
            yield decoder.decode(b"", final=True).encode() if decoder else b""
        except UnicodeError:
            raise GlassfoldError(
                f"{self.name} is not a text file in {self.encoding}. Save it as plain text or CSV "
                "in UTF-8, or name its encoding with --encoding."
            ) from None

    def _choose(self, block: bytes) -> str:
        if self.encoding is None:
            self.encoding = _detect_encoding(block[:_ENOUGH_ASCII] if block.isascii() else block)
            self.assumes_western = codecs.lookup(self.encoding).name == "cp1252"
        return self.encoding


def _detect_encoding(sample: bytes) -> str:
    with contextlib.suppress(UnicodeError):
        if "\0" not in sample.decode():
            return "utf-8"
    import chardet  # it is slow to start, and most files do not need it

    detected = chardet.detect(sample, max_bytes=BLOCK, include_encodings=_ENCODINGS)
    return detected["encoding"] or "utf-8"


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Cut the blocks again at line ends, or within a line that is surely over the limit."""
    rest = bytearray()
    for block in blocks:
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if end or len(rest) > 4 * limits.LINE_CHARACTERS:
            yield b"".join([rest, memoryview(block)[:end]])
            rest.clear()
        rest += block[end:]
    if rest:
        yield bytes(rest)


def _tidy_lines(text: bytes) -> bytes:
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if any(edge[:1] in text and edge in text for edge in map(str.encode, _EDGES)):
        lines = text.decode(errors="ignore").split("\n")
        text = "\n".join(line.strip(_EDGES) for line in lines).encode()
    return text


def _check_lines(text: bytes, before: int, name: str, assumes_western: bool) -> None:
    if (place := text.find(b"\0")) >= 0:
        number = before + text.count(b"\n", 0, place) + 1
        raise GlassfoldError(
            f"{name} is not a text file: line {number} has a NUL byte. Save it as plain text or "
            "CSV."
        )
    if len(text) > (most := limits.LINE_CHARACTERS):
        lines = (line.decode(errors="ignore") for line in text.splitlines(keepends=True))
        limits.check_limit(f"A line of {name}", max(map(len, lines)), most, "characters")
    if assumes_western and (found := _OTHER_SCRIPT.search(text.decode())):
        number = before + found.string.count("\n", 0, found.start()) + 1
        raise GlassfoldError(
            f"{name} is not in UTF-8, and line {number} makes no sense in Windows-1252. Save it "
            "in UTF-8, or name its encoding with --encoding, such as cp1251 or gbk."
        )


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
