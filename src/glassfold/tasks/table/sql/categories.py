"""Finds a cell's category in SQL.

SQL lowers a cell's case and tidies its spaces, and looks the result up among texts that the column
itself has read. A cell that is not found is an unknown category only if no other rule of `predict`
could match it. Otherwise its row gets no answer.
"""

import functools
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from glassfold.data.notes import silence
from glassfold.data.readers.cells import FLAGS, MISSING, text_key
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.columns import LARGEST, CategoryColumn
from glassfold.data.writing import unescape
from glassfold.tasks.table.sql.cells import Reading, as_number
from glassfold.tasks.table.sql.query import Query, case

_REFUSED = "-1"  # any other code is twice the token, plus 1 if the cell is flagged
_MOST_QUICK = 64  # spellings that are tried before a cell is normalised
_REPLACED_AT_ONCE = 12
_SPACES = "\t\n\r\xa0"
# Latin, Greek, Cyrillic, Hebrew, Arabic, punctuation, kana, Han and Hangul, with no combining mark.
# So each of their characters is normalised on its own.
_ALPHABETS = (
    *((0xA1, 0x24F), (0x386, 0x3CE), (0x400, 0x481), (0x5D0, 0x5EA), (0x621, 0x64A)),
    *((0x1E00, 0x1EFF), (0x2010, 0x2023), (0x20AC, 0x20AC), (0x3041, 0x3096), (0x30A1, 0x30FC)),
)
_IDEOGRAPHS = (0x4E00, 0x9FFF), (0xAC00, 0xD7A3)  # normalising changes none of these


def read_category(query: Query, column: CategoryColumn) -> Reading:
    dialect, cell = query.dialect, query.cell(column.name)
    unknown = _REFUSED if column.is_incomplete else str(2 * len(column.levels) + 1)
    blank, no, yes = _codes(column, [None, False, True])
    text = dialect.as_text(cell)
    if column.matching == "number":
        x = as_number(query, cell, True)
        is_number = f"({dialect.is_number(cell)} OR abs({x}) <= {query.number(LARGEST)})"
    else:
        is_number = dialect.is_number(cell)
        x = query.let(case([(is_number, dialect.as_number(cell, True))]))
    known = _floats([*column.levels, *column.rare, "0", "1"])
    by_value = _search(query, column, x, known, query.number)
    not_finite = case([(f"{text} IN ('NaN', 'nan', '-nan')", blank)], _REFUSED)
    is_finite = f"abs({x}) <= {query.number(LARGEST)}"
    by_value = case([(is_finite, f"COALESCE({by_value}, {unknown})")], not_finite)
    by_truth = case([(f"{text} = 'true'", yes)], no)
    typed = [
        (f"{cell} IS NULL", blank),
        (is_number, by_value),
        (dialect.is_boolean(cell), by_truth),
    ]
    text = query.let(text)
    if column.matching == "exact":
        spelt = _search(query, column, text, ["", *column.levels, *column.rare], query.text)
        code = query.let(case(typed, f"COALESCE({spelt}, {unknown})"))
    else:
        usual = _search(query, column, text, column.names[:_MOST_QUICK], query.text)
        found = query.let(case(typed, usual))
        rest = _by_key(query, column, case([(f"{found} IS NULL", text)]), unknown)
        code = query.let(f"COALESCE({found}, {rest})")
    token = case([(f"{code} < 0", "0")], f"{code} >> 1")
    return Reading([], [token], f"({code} & 1) = 1", f"{code} < 0")


def _floats(texts: Iterable[str]) -> Iterable[float]:
    for text in texts:
        try:
            number = float(text)
        except ValueError:
            continue
        if abs(number) <= LARGEST:
            yield number


def _codes(column: CategoryColumn, values: Sequence[Any]) -> list[str]:
    """Return the code of each of these cells, as the column reads it in a DataFrame."""
    are_numbers = all(isinstance(value, float) for value in values)
    frame = pd.DataFrame({"cells": pd.Series(values, dtype=float if are_numbers else object)})
    with silence():
        cells = read_table(frame).column("cells")
        places, is_flagged = column.places(cells), column.unrecognised(cells)
        is_refused = column.is_incomplete & (places < 0) & ~cells.blank()
    codes = 2 * column.tokens_at(places) + is_flagged
    return [_REFUSED if no else str(code) for code, no in zip(codes, is_refused, strict=True)]


def _search(
    query: Query, column: CategoryColumn, value: str, keys: Iterable[Any], spell: Callable[..., str]
) -> str:
    held = sorted({key for key in keys if not isinstance(key, str) or query.dialect.can_hold(key)})
    codes = _codes(column, held) if held else []
    return query.by_key(value, [*zip(map(spell, held), codes, strict=True)])


def _by_key(query: Query, column: CategoryColumn, text: str, unknown: str) -> str:
    """Give the code of a text in any spelling, by the rules of `CategoryColumn.key_of`."""
    dialect, levels = query.dialect, [*column.levels, *column.rare]
    keys = {*MISSING, *levels, *map(unescape, levels), *(FLAGS if column.is_flag else ())}
    letters = set("".join(keys) + string.printable)
    replaced = [(space, " ") for space in _SPACES]
    replaced += [(old, new) for old, new in _foldings().items() if letters.issuperset(new)]
    replaced += [("İ", text_key("İ"))]  # DuckDB would lower it to a plain i
    replaced += [("  ", " ")] * 3
    for count, (old, new) in enumerate(replaced):
        text = text if count % _REPLACED_AT_ONCE else query.let(text)
        text = f"replace({text}, {query.text(old)}, {query.text(new)})"
    key = query.let(dialect.as_text(f"lower(trim({text}))"))
    whole = f"rtrim({key}, '0')"
    stem = f"substr({whole}, 1, length({whole}) - 1)"
    unsigned = case([(dialect.fits(key, "-*"), f"substr({stem}, 2)")], stem)
    is_whole = f"{dialect.fits(key, '*0')} AND {dialect.fits(whole, '*[0-9][.,]')}"
    is_whole += f" AND ltrim({unsigned}, '0123456789') = ''"
    key = query.let(dialect.as_text(case([(is_whole, stem)], key)))
    found = _search(query, column, key, [*keys, *(f"{level}." for level in levels)], query.text)
    doubts = [f"*[^{_plain_characters()}]*", "*  *", "*[.][.]"]
    doubts += ["*[0-9]*"] * (column.matching == "number")
    return f"COALESCE({found}, {case([(dialect.fits(key, *doubts), _REFUSED)], unknown)})"


@functools.cache
def _foldings() -> dict[str, str]:
    """Map each capital letter that is not ASCII, and a few small ones, to its normal form."""
    letters = (chr(code) for first, last in _ALPHABETS for code in range(first, last + 1))
    changed = {each: text_key(each) for each in letters if text_key(each) != each}
    return {old: new for old, new in changed.items() if new == old.lower() or old in "ßς"}


@functools.cache
def _plain_characters() -> str:
    """List, as ranges, the characters that `_by_key` normalises as `predict` does."""
    ranges = [[0x20, 0x7E], *map(list, _IDEOGRAPHS)]
    for code in (code for first, last in _ALPHABETS for code in range(first, last + 1)):
        if text_key(chr(code)) == chr(code) or chr(code) in _foldings():
            if ranges[-1][1] == code - 1:
                ranges[-1][1] = code
            else:
                ranges.append([code, code])
    return "".join(f"{chr(first)}-{chr(last)}" for first, last in ranges)
