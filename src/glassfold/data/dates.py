"""Dates as people write them. Day and month are never guessed."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.data.cells import Cells
from glassfold.data.conventions import conventions
from glassfold.data.notes import note
from glassfold.errors import GlassfoldError

Dates = NDArray[np.datetime64]

_TIME = r"(?P<time>(?:[T ,]+\d{1,2}:\d\d.*)?)"
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)" + _TIME)
_YEAR_MONTH = re.compile(r"(\d{4})[-/](\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)" + _TIME)
_MONTH_NAME = re.compile(
    r"(?i)(?:[a-z]+,? )?(?:\d\d?(?:st|nd|rd|th)?[ .-]+)?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct"
    r"|nov|dec)[a-z]*[ .,-]+(?:\d\d?(?:st|nd|rd|th)?[ ,]+)?(?:\d{4}|(?<=[a-z]-)\d\d)" + _TIME
)


def looks_like_date(text: str) -> bool:
    return any(form.fullmatch(text) for form in (_YEAR_FIRST, _YEAR_MONTH, _YEAR_LAST, _MONTH_NAME))


def look_like_dates(cells: Cells) -> NDArray[np.bool_]:
    return cells.each(looks_like_date, bool)


def day_first(cells: Cells, otherwise: bool | None = None) -> bool | None:
    """Whether dates such as 03/04/2020 have the day first; None if there are no such dates."""
    found = [match for match in map(_YEAR_LAST.fullmatch, set(cells.texts())) if match]
    firsts, seconds = ([int(match[i]) for match in found] for i in (1, 2))
    if not found:
        return otherwise
    if (said := conventions().day_first) is not None:
        if max(seconds if said else firsts) > 12:
            raise GlassfoldError(
                f"Column {cells.name!r} of {cells.source} has dates that are not as --dates says."
            )
        return said
    if (max(firsts) > 12) != (max(seconds) > 12):
        return max(firsts) > 12
    if max(firsts) <= 12 and firsts == seconds:
        return otherwise
    if max(firsts) <= 12 and otherwise is not None:
        note(
            f"The dates in column {cells.name!r} of {cells.source} were read with the "
            f"{'day' if otherwise else 'month'} first, as in training. --dates changes that."
        )
        return otherwise
    problem, remedy = "in both orders", "Write them as year-month-day"
    if max(firsts) <= 12:
        problem = "that could have the day or the month first"
        remedy += ", or say --dates day-first or --dates month-first"
    raise GlassfoldError(
        f"Column {cells.name!r} of {cells.source} has dates {problem}, such as "
        f"{min(match[0] for match in found)!r}. {remedy}."
    )


def read_dates(cells: Cells, known_order: bool | None = None) -> Dates:
    """NaT where a cell is no date. A time with a zone is converted to UTC."""
    is_day_first = day_first(cells, known_order)
    texts = pd.Series(cells.each(lambda text: _year_first(text, is_day_first)), dtype=object)
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    rest = dates.isna() & (texts != "")
    dates[rest] = _parse_freely(texts[rest])
    result: Dates = dates.dt.tz_localize(None).to_numpy("datetime64[us]")
    return result


def _parse_freely(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    return pd.to_datetime(texts, format="mixed", errors="coerce", utc=True).dt.as_unit("us")


def _year_first(text: str, is_day_first: bool | None) -> str:
    if match := _YEAR_MONTH.fullmatch(text):
        year, month, day, time = match[1], match[2], "1", ""
    elif match := _YEAR_FIRST.fullmatch(text):
        year, month, day, time = match.groups()
    elif match := _YEAR_LAST.fullmatch(text):
        first, second, year, time = match.groups()
        day, month = (first, second) if is_day_first else (second, first)
        year = year if len(year) == 4 else ("19" if int(year) >= 69 else "20") + year
    else:
        # "Jan-20" is a month of 2020, as spreadsheets write it, and not a day of this year.
        text = re.sub(r"^([A-Za-z]+)-(\d\d)$", r"1-\1-\2", text)
        return text if _MONTH_NAME.fullmatch(text) else ""
    return f"{year}-{month:0>2}-{day:0>2}{time}" if 1 <= int(month) <= 12 else ""
