"""Sentence pairs, one a line with a tab between them, and sentences as tokens and back."""

import contextlib
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd

from glassfold.data.notes import note
from glassfold.data.sources import is_path, read_lines
from glassfold.data.splits import split
from glassfold.data.words import Vocabulary
from glassfold.errors import GlassfoldError, choose, counted
from glassfold.limits import SENTENCE_TOKENS, check_limit

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\ufeff"))
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_WORD = re.compile(r" ?(?:\w+(?:['’-]\w+)*|\S)")


class Pair(NamedTuple):
    source: str
    target: str
    line: int


def tidy(text: str) -> str:
    """In one Unicode form, with plain single spaces and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def _as_saved(lines: list[str], delimiter: str, least: int) -> dict[int, list[str]] | None:
    """The rows, if the lines are a spreadsheet's: well quoted, and equally wide."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, strict=True)
    with contextlib.suppress(csv.Error):
        rows = {reader.line_num: list(map(tidy, row)) or [""] for row in reader}  # noqa: B035
        widths = {len(row) for row in rows.values() if any(row)}
        return rows if len(widths) == 1 and min(widths) >= least else None
    return None


def _rows(lines: list[str], name: str, may_be_csv: bool, least: int) -> dict[int, list[str]]:
    """The cells, by line number. Tabs part them, unless only a spreadsheet's way makes sense."""
    tabs = {line.count("\t") for line in lines if line.strip()}
    ways = [("\t", 2)] if len(tabs) > 1 else [(";", 2), (",", least)] * (may_be_csv and tabs == {0})
    for delimiter, width in ways:
        if rows := _as_saved(lines, delimiter, width):
            note(f"{name} was read as a spreadsheet saves it, with {delimiter!r} between cells.")
            return rows
    return dict(enumerate(_between_tabs(lines, name), start=1))


def _between_tabs(lines: list[str], name: str) -> list[list[str]]:
    """A quote is text, unless a spreadsheet clearly put it there: round every cell of the file, or
    round a cell whose own quotes are doubled."""
    rows = [line.split("\t") for line in lines]
    filled = [cell for row in rows for cell in row if cell.strip()]
    is_all = len(filled) > 4 and all(map(_QUOTED.fullmatch, filled))

    def is_quoted(cell: str) -> bool:
        return bool(_QUOTED.fullmatch(cell)) and (is_all or '""' in cell[1:-1])

    if count := sum(map(is_quoted, filled)):
        note(f"Took a spreadsheet's quotes off {counted(count, 'cell')} of {name}.")
    return [[tidy(c[1:-1].replace('""', '"') if is_quoted(c) else c) for c in row] for row in rows]


def read_sources(data: Any) -> tuple[list[str], str]:
    """What stands before any tab, on every line: a blank line is an empty source."""
    lines, name = read_lines(data)
    while lines and not lines[-1] and not isinstance(data, list | tuple):
        lines.pop()
    if not lines:
        raise GlassfoldError(f"{name} is empty: it holds no sources.")
    rows = _rows(lines, name, may_be_csv=name.lower().endswith(".csv"), least=1)
    return [source for source, *_ in rows.values()], name


def read_pairs(data: Any) -> tuple[list[Pair], str]:
    lines, name = read_lines(data)
    pairs, longer = [], []
    for number, cells in _rows(lines, name, may_be_csv=is_path(data), least=2).items():
        if not any(cells):
            continue
        if len(cells) < 2:
            raise GlassfoldError(
                f"Line {number} of {name} has no tab. Each line is a source, a tab and its target."
            )
        source, target, *rest = cells
        pairs.append(Pair(source, target, number))
        longer += [number] * any(rest)
    if longer:
        note(
            f"{name} has {counted(len(longer), 'line')} with more than two columns, such as line "
            f"{longer[0]}. Only the first two were read."
        )
    if halves := [pair.line for pair in pairs if not (pair.source and pair.target)]:
        note(
            f"Left out {counted(len(halves), 'pair')} of {name} with an empty side, such as line "
            f"{halves[0]}."
        )
    if len(halves) == len(pairs):
        raise GlassfoldError(f"{name} is empty: it holds no pairs.")
    return [pair for pair in pairs if pair.source and pair.target], name


def pieces(text: str, unit: str) -> list[str]:
    """Characters; or words and marks, each with the space before it so that they join up again.

    >>> pieces("Geht's, Tom?", "word")
    [" Geht's", ',', ' Tom', '?']
    """
    return _WORD.findall(" " + text) if choose("kind of token", unit, _IS_WORD) else list(text)


_IS_WORD = {"char": False, "word": True}


@final
@dataclass(frozen=True)
class Language:
    """One side's tokens. A source's words are folded to lower case, since none is written back."""

    unit: str
    is_source: bool
    vocabulary: Vocabulary

    @staticmethod
    def of(texts: Iterable[str], unit: str, is_source: bool, most: int) -> "Language":
        """Among many words, those seen once stay unknown, so that the unknown token is learnt."""
        blank = Language(unit, is_source, Vocabulary(()))
        counts = Counter(piece for text in texts for piece in blank.pieces(text))
        least = 2 if len(counts) > 1000 else 1
        ranked = sorted((p for p in counts if counts[p] >= least), key=lambda p: (-counts[p], p))
        return Language(unit, is_source, Vocabulary(tuple(ranked[:most])))

    def pieces(self, text: str) -> list[str]:
        cut = pieces(text, self.unit)
        check_limit(f"The sentence that begins {text[:40]!r}", len(cut), SENTENCE_TOKENS, "tokens")
        if self.is_source and self.unit == "word":
            return [piece.strip().casefold().replace("’", "'") for piece in cut]
        return cut

    def bare(self, pieces: list[str]) -> list[str]:
        """Tokens as they are shown and compared: words without their spaces."""
        return [piece.strip() for piece in pieces] if self.unit == "word" else pieces

    def describe(self) -> str:
        known = counted(len(self.vocabulary.words), "word" if self.unit == "word" else "character")
        return f"{'source' if self.is_source else 'target'} text, with {known} known"


def split_pairs(data: Any, validation: Any, test: Any, unit: str, seed: int) -> list[list[Pair]]:
    """Training, validation and test pairs. Sources with the same tokens stay on one side."""
    pairs, name = read_pairs(data)
    cut = Language(unit, True, Vocabulary(())).pieces
    given = {1: validation, 2: test}
    own = {part: read_pairs(file)[0] for part, file in given.items() if file is not None}
    held_out = {tuple(cut(pair.source)) for part in own.values() for pair in part}
    keyed = [(key, pair) for pair in pairs if (key := tuple(cut(pair.source))) not in held_out]
    if not keyed:
        raise GlassfoldError(
            f"Every source of {name} is held out too, so none is left to train on."
        )
    if shared := len(pairs) - len(keyed):
        note(f"Left out {counted(shared, 'pair')} of {name} with a source that is also held out.")
    groups, distinct = pd.factorize(pd.Series([key for key, _ in keyed]))
    sides = split(len(distinct), None, seed, test=2 not in own, validation=1 not in own)
    parts = [[keyed[i][1] for i in np.flatnonzero(np.isin(groups, side))] for side in sides]
    return [own.get(part, parts[part]) for part in range(3)]
