"""A table as CSV in which text stays text."""

import functools
import re

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def inert(cell: object) -> object:
    """With an apostrophe in front, if a spreadsheet would run it as a formula.

    >>> inert("=1+1"), inert("-5"), inert("a=b")
    ("'=1+1", '-5', 'a=b')
    """
    is_live = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_live else cell


def as_csv(table: pd.DataFrame, header: bool = True) -> str:
    once = functools.lru_cache(1024, typed=True)(inert)
    safe = table.apply(lambda column: column if column.dtype.kind in "fiub" else column.map(once))
    # With this line end, a cell that holds either character is quoted.
    text: str = safe.rename(columns=inert).to_csv(index=False, header=header, lineterminator="\r\n")
    return text.replace("\r\n", "\n")
