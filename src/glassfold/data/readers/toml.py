"""Reads a TOML file that is a list of tables, and keeps their lines for error messages."""

import contextlib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from glassfold.data.conventions import assuming, conventions
from glassfold.data.readers.sources import is_path, lines_of
from glassfold.errors import GlassfoldError, unknown
from glassfold.files import PathLike, read_unzipped, source_name

# A file's path, or the list of dictionaries that it would hold.
Entries = PathLike | Sequence[Mapping[str, Any]]
_MOST_BYTES = 1_000_000
_KEY = re.compile(r"""\s*["']?([\w-]+)["']?\s*=""")


@dataclass(frozen=True)
class Entry:
    """One `[[table]]` of a file, and where it stands."""

    values: Mapping[str, Any]
    place: str
    place_of_key: Mapping[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def blamed(self, key: str = "") -> Iterator[None]:
        """Put the key's line, or else the table's, before any error raised in this context."""
        try:
            yield
        except GlassfoldError as error:
            raise GlassfoldError(f"{self.place_of_key.get(key, self.place)}: {error}") from None


def read_entries(source: Entries, kind: str, keys: Iterable[str]) -> list[Entry]:
    """Read the `[[kind]]` tables of a file, which may have only these keys."""
    entries = _from_file(source, kind) if is_path(source) else _from_list(source, kind)
    known = list(keys)
    for entry in entries:
        for key in entry.values:
            if key not in known:
                with entry.blamed(key):
                    raise unknown(f"{kind} key", key, known)
    return entries


def _from_list(tables: object, kind: str) -> list[Entry]:
    if not isinstance(tables, list | tuple) or not all(isinstance(t, Mapping) for t in tables):
        raise GlassfoldError(f"Give the {kind}s as a TOML file's path or a list of dictionaries.")
    return [Entry(table, f"{kind.capitalize()} {n}") for n, table in enumerate(tables, 1)]


def _from_file(path: PathLike, kind: str) -> list[Entry]:
    name = source_name(path)
    lines = _read_lines(path)
    document = _parse(lines, name, kind)
    for key in (key for key in document if key != kind):
        written = rf"""\s*["']?{re.escape(key)}\b"""
        patterns = rf"\s*\[+{written}", written  # as a heading, or else as a key
        found = (n for p in patterns for n, line in enumerate(lines, 1) if re.match(p, line))
        number = next(found, 1)
        raise GlassfoldError(
            f"{name}, line {number}: {key!r} is not part of any {kind}. "
            f"Start each {kind} with the line [[{kind}]]."
        )
    tables = document.get(kind, [])
    tables = tables if isinstance(tables, list) else [tables]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise GlassfoldError(f"{name} has no {kind}. Start each with the line [[{kind}]].")
    header = re.compile(rf"""\s*\[\[?\s*["']?{kind}["']?\s*\]""")
    starts = [n for n, line in enumerate(lines, 1) if header.match(line)]
    if len(starts) != len(tables):  # They are written inline.
        return [Entry(table, f"{name}, {kind} {n}") for n, table in enumerate(tables, 1)]
    entries = []
    for table, start, end in zip(tables, starts, [*starts[1:], len(lines) + 1], strict=True):
        keys = ((_KEY.match(lines[n - 1]), n) for n in range(start + 1, end))
        places = {key[1]: f"{name}, line {n}" for key, n in keys if key}
        entries.append(Entry(table, f"{name}, line {start}", places))
    return entries


def _read_lines(path: PathLike) -> list[str]:
    """TOML is UTF-8, so a file that is valid as such is read so, whatever --encoding says."""
    raw = read_unzipped(path, _MOST_BYTES)
    is_utf8 = b"\0" not in raw and raw.decode(errors="replace").encode() == raw
    with assuming(encoding="utf-8" if is_utf8 else conventions().encoding):
        return list(lines_of(path))


def _parse(lines: list[str], name: str, kind: str) -> dict[str, Any]:
    try:
        return tomllib.loads("".join(lines))
    except RecursionError:
        raise GlassfoldError(f"{name} has brackets that are nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        found = re.search(r" \(at line (\d+), column \d+\)", str(error))
        number = min(int(found[1]), len(lines)) if found else len(lines)
        cause = str(error).split(" (at ")[0]
        advice = _advice(cause, lines[number - 1], kind)
        raise GlassfoldError(f"{name}, line {number} is not TOML: {cause}. {advice}") from None
    except ValueError:
        raise GlassfoldError(f"{name} has a number with too many digits.") from None


def _advice(cause: str, line: str, kind: str) -> str:
    unquoted = re.sub(r'"[^"]*"', "", line)
    if re.search("[“”‘’„]", unquoted):  # noqa: RUF001
        return 'Use straight quotes ("), not curly ones.'
    if "\xa0" in unquoted:
        return "The line has a no-break space. Type it again with plain spaces."
    if line.lstrip().startswith("```"):
        return "Remove the lines of backticks, which come from a page of Markdown."
    if re.match(r"\s*\[", line):
        return f"Start each {kind} with the line [[{kind}]], in double brackets."
    if "overwrite" in cause:
        return f"A key is given twice. If a new {kind} begins here, put [[{kind}]] before it."
    if "Unclosed array" in cause:
        return "A comma or a closing bracket is missing, on this line or the one before."
    if "\\" in line:
        return "Write a backslash twice, or put the text in single quotes."
    if re.search(r"=\s*-?\d+,\d", unquoted):
        return "Write a number with a decimal point, as in 0.5."
    return 'Write key = "text", key = 0.5 or key = ["one", "two"].'
