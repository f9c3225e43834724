"""Reads sentence pairs, one a line with a tab between them."""

import contextlib
import csv
import math
import re
import unicodedata
from typing import NamedTuple

from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.sources import read_lines
from glassfold.errors import GlassfoldError, counted

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\ufeff"))
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class SentencePair(NamedTuple):
    source: str
    target: str
    line: int


def tidy(text: str) -> str:
    """Normalise Unicode and spaces, and remove invisible characters."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def _parse_as_csv(lines: list[str], delimiter: str, least: int) -> dict[int, list[str]] | None:
    """Parse lines of sentence pairs as CSV, and return each row's cells by its line number.

    Return None if the quotes are malformed, or the rows have unequal, too few or too many cells.
    """
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, strict=True)
    with contextlib.suppress(csv.Error):
        rows = {reader.line_num: list(map(tidy, row)) or [""] for row in reader}  # noqa: B035
        widths = {len(row) for row in rows.values() if any(row)}
        most = 3 if delimiter != "\t" else math.inf  # a wider one is a table, and no pairs
        return rows if len(widths) == 1 and least <= min(widths) <= most else None
    return None


def _split_lines(lines: list[str], name: str, may_be_csv: bool, least: int) -> dict[int, list[str]]:
    """Split lines of sentence pairs at tabs, or as CSV if only that fits. Keys are line numbers."""
    tabs = {line.count("\t") for line in lines if line.strip()}
    ways = [("\t", 2)] if len(tabs) > 1 else [(";", 2), (",", least)] * (may_be_csv and tabs == {0})
    for delimiter, width in ways:
        if rows := _parse_as_csv(lines, delimiter, width):
            note(f"{name} was read as CSV, with {delimiter!r} between cells.")
            return rows
    return dict(enumerate(_split_at_tabs(lines, name), start=1))


def _split_at_tabs(lines: list[str], name: str) -> list[list[str]]:
    """Split lines into cells at tabs, and remove the quotes that a spreadsheet added.

    Quotes count as added if they surround every cell of the file, or a cell whose inner quotes are
    doubled. Any others are part of the text.
    """
    rows = [line.split("\t") for line in lines]
    filled = [cell for row in rows for cell in row if cell.strip()]
    is_all = len(filled) > 4 and all(map(_QUOTED.fullmatch, filled))

    def is_quoted(cell: str) -> bool:
        return bool(_QUOTED.fullmatch(cell)) and (is_all or '""' in cell[1:-1])

    if count := sum(map(is_quoted, filled)):
        note(
            f"Removed the quotes around {counted(count, 'cell')} of {name}, since a spreadsheet "
            "seems to have added them."
        )
    return [[tidy(c[1:-1].replace('""', '"') if is_quoted(c) else c) for c in row] for row in rows]


def read_sources(data: Data) -> tuple[list[str], str]:
    """Return the sentences to translate (each line up to any tab), and the file's name.

    A blank line is kept, as an empty string.
    """
    lines, name = read_lines(data)
    while lines and not lines[-1] and not isinstance(data, list | tuple):
        lines.pop()
    if not lines:
        raise GlassfoldError(f"{name} is empty: it holds no sentences to translate.")
    rows = _split_lines(lines, name, may_be_csv=name.lower().endswith(".csv"), least=1)
    return [source for source, *_ in rows.values()], name


def read_pairs(data: Data) -> tuple[list[SentencePair], str]:
    lines, name = read_lines(data)
    pairs, longer = [], []
    for number, cells in _split_lines(
        lines, name, may_be_csv=not isinstance(data, list | tuple), least=2
    ).items():
        if not any(cells):
            continue
        if len(cells) < 2:
            raise GlassfoldError(
                f"Line {number} of {name} has no tab. Each line must hold a source sentence, a tab "
                "and its translation."
            )
        source, target, *rest = cells
        pairs.append(SentencePair(source, target, number))
        longer += [number] * any(rest)
    if longer:
        note(
            f"{name} has {counted(len(longer), 'line')} with more than two columns, such as line "
            f"{longer[0]}. Only the first two were read."
        )
    if halves := [pair.line for pair in pairs if not (pair.source and pair.target)]:
        note(
            f"Left out {counted(len(halves), 'pair')} of {name} with an empty source or target "
            f"sentence, such as line {halves[0]}."
        )
    if len(halves) == len(pairs):
        raise GlassfoldError(
            f"{name} is empty: it holds no pairs of a sentence and its translation."
        )
    return [pair for pair in pairs if pair.source and pair.target], name
