"""Reads periods and compact dates in a time column, such as 2015Q1, 2015-W05 and 20150131."""

import datetime
import re
from dataclasses import replace

from glassfold.data.readers.cells import Cells

_YEAR, _MONTH = r"(?P<year>(?:1[89]|2[01])\d\d)", r"(?P<month>0[1-9]|1[0-2])"
_ANY_YEAR, _GAP = r"(?P<year>\d{4})", "[ /-]?"
_TIME = r"(?:[T ]?(?P<hour>[01]\d|2[0-3])(?::?(?P<minute>[0-5]\d)(?::?(?P<second>[0-5]\d))?)?)?"
_WHOLE = r"(?:\.0)?"  # as a column of floats is saved
_MONTH_NUMBER = re.compile(_YEAR + _MONTH + _WHOLE)
_WEEK_NUMBER = re.compile(_YEAR + r"(?P<week>0[1-9]|[1-4]\d|5[0-3])" + _WHOLE)
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        _YEAR + _MONTH + r"(?P<day>[0-3]\d)" + _TIME + _WHOLE,
        _ANY_YEAR + _GAP + "Q(?P<quarter>[1-4])",
        "Q(?P<quarter>[1-4])" + _GAP + _ANY_YEAR,
        _ANY_YEAR + _GAP + "[HS](?P<half>[12])",
        "[HS](?P<half>[12])" + _GAP + _ANY_YEAR,
        _ANY_YEAR + _GAP + r"M(?P<month>\d\d?)",
        _ANY_YEAR + _GAP + r"W(?P<week>\d\d?)(?:-?(?P<weekday>[1-7]))?",
        r"W(?P<week>\d\d?)[ /-]" + _ANY_YEAR,
        _ANY_YEAR + r"-(?P<month>\d\d)-(?P<day>\d\d)/\d{4}-\d\d-\d\d",  # a week of pandas
    )
]


def are_week_numbers(cells: Cells) -> bool:
    """Tell whether a column holds years with week numbers, as in 201552, and not with months."""
    matches = [_WEEK_NUMBER.fullmatch(text) for text in set(cells.texts()) - {""}]
    pairs = [(match["year"], int(match["week"])) for match in matches if match]
    if not pairs or len(pairs) < len(matches):
        return False
    return len({year for year, _ in pairs}) > 1 and max(week for _, week in pairs) > 12


def as_dates(cells: Cells, has_week_numbers: bool) -> Cells:
    """Rewrite each period, such as 2015Q1, as its first day, if all the cells share one format."""
    texts = set(cells.texts()) - {""}
    forms = [_WEEK_NUMBER if has_week_numbers else _MONTH_NUMBER, *_FORMS]
    form = next((form for form in forms if all(map(form.fullmatch, texts))), None)
    if form is None:
        return cells
    held = cells.each(lambda text: _first_day(match) if (match := form.fullmatch(text)) else text)
    return replace(cells, held=held)


def _first_day(match: re.Match[str]) -> str:
    """Return a period's first day, by ISO 8601 for weeks. An impossible period stays as written."""
    parts = {name: int(text) for name, text in match.groupdict().items() if text}
    if "quarter" in parts or "half" in parts:
        parts["month"] = 3 * parts["quarter"] - 2 if "quarter" in parts else 6 * parts["half"] - 5
    try:
        if "week" in parts:
            week = parts["year"], parts["week"], parts.get("weekday", 1)
            return str(datetime.date.fromisocalendar(*week))
        day = datetime.date(parts["year"], parts["month"], parts.get("day", 1))
    except ValueError:
        return match[0]
    hour, minute, second = (parts.get(name, 0) for name in ("hour", "minute", "second"))
    return f"{day} {hour:02}:{minute:02}:{second:02}"
