"""Writes a table as CSV that reads back unchanged, with formulas escaped (CSV injection)."""

import functools
import re

import pandas as pd

# Apostrophes before a formula are escaped too, so that reading can take exactly one away.
_FORMULA = re.compile(r"[\s']*[=+\-@\uff1d\uff0b\uff0d\uff20\t\r\n]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _needs_escape(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    >>> escape("=1+1"), escape("-5"), escape("a=b"), escape("'+ve")
    ("'=1+1", '-5', 'a=b', "''+ve")
    """
    return f"'{text}" if _needs_escape(text) else text


def unescape(text: str) -> str:
    """Take away the apostrophe that `escape` adds, and no other.

    >>> unescape("'=1+1"), unescape("'tis"), unescape("''+ve")
    ('=1+1', "'tis", "'+ve")
    """
    return text[1:] if text.startswith("'") and _needs_escape(text[1:]) else text


def _escape_cell(cell: object) -> object:
    return escape(cell) if isinstance(cell, str) else cell


def as_csv(table: pd.DataFrame, header: bool = True) -> str:
    once = functools.lru_cache(1024, typed=True)(_escape_cell)
    safe = table.apply(lambda column: column if column.dtype.kind in "fiub" else column.map(once))
    # With this line end, a cell that holds either character is quoted.
    text: str = safe.rename(columns=once).to_csv(index=False, header=header, lineterminator="\r\n")
    return text.replace("\r\n", "\n")
