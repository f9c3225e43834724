"""From a path to bytes and text, whatever the compression, encoding and line ends."""

import codecs
import gzip
import re
import zlib
from typing import Any

from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, read_bytes

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_unzipped(path: PathLike) -> bytes:
    raw = read_bytes(path)
    try:
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error):
        raise GlassfoldError(f"{path} is a damaged gzip file.") from None


def read_text(path: PathLike) -> str:
    raw = read_unzipped(path)
    for encoding in _likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return re.sub(r"\r+\n?", _line_end, text).lstrip("\ufeff").rstrip("\x1a")
    raise GlassfoldError(f"{path} is not a text file. Save it as plain text or CSV, in UTF-8.")


def read_lines(data: Any) -> tuple[list[str], str]:
    """The lines of a file or of a list, and what to call their source."""
    if isinstance(data, list | tuple):
        as_lines = ("\t".join(map(str, x)) if isinstance(x, tuple | list) else str(x) for x in data)
        return list(as_lines), "the list"
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        return read_text(data).split("\n"), str(data)
    raise GlassfoldError(f"Expected a path or a list of lines, not {type(data).__name__}.")


def _line_end(match: re.Match[str]) -> str:
    return "\n" if match[0].endswith("\n") else "\n" * len(match[0])


def _likely_encodings(raw: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return [encoding]
    start = raw[:4096]
    for encoding, high_bytes in [("utf-16-le", start[1::2]), ("utf-16-be", start[::2])]:
        if high_bytes.count(0) > 0.6 * len(high_bytes):
            return [encoding]
    return ["utf-8", "cp1252"]
