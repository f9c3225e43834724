"""Parses dates as people write them. The order of day and month is never guessed."""

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from glassfold.data.conventions import conventions
from glassfold.data.notes import note
from glassfold.data.readers.cells import Cells
from glassfold.data.readers.texts import Texts
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools, Floats, Ints

Dates = NDArray[np.datetime64]

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_NAME = rf"(?P<month>(?:{'|'.join(month[:3] for month in _MONTHS)})[a-z]*)"
_WEEKDAY, _DAY = r"(?:[a-z]+[.,]*\s+)?", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR, _GAP = r"(?P<year>\d{4}|\d\d)", r"[\s.,/-]+"
_FORMS = [
    re.compile(form + r"(?:[T\s,]+(?:at\s)?(?P<time>\d\d?(?::\d\d.*|\s?[ap]m)))?", re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]" + _YEAR,
        r"(?P<year>\d{4})[-/](?P<month>\d\d)",
        _WEEKDAY + _DAY + _GAP + _NAME + _GAP + _YEAR,
        _WEEKDAY + _NAME + _GAP + _DAY + _GAP + _YEAR,
        rf"(?P<year>\d{{4}}){_GAP}{_NAME}(?:{_GAP}{_DAY})?",
        # "Jan-20" is a month of 2020, as spreadsheets write it, and not a day of this year.
        _WEEKDAY + _NAME + _GAP + r"(?P<year>\d{4}|(?<=[a-z]-)\d\d)",
    )
]
_TIME = re.compile(
    r"(\d\d?)(?::([0-5]\d))?(?::([0-5]?\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m?\.?)?"
    r"\s*(z|utc|gmt)?\s*(?:([-+−])(\d\d?)(?::?([0-5]\d))?(?::(\d\d))?(?:\s*[a-z(\[].*)?)?",
    re.IGNORECASE,
)
_OUTWEIGHS = 20  # evidence counts if it has this many cells for each one against it
# The plain dates and times, of ISO 8601, which Arrow casts as `_parse_date` reads them.
_CLOCK, _OFFSET = r"(?:[01]\d|2[0-3]):[0-5]\d", r"Z|[-+](?:[01]\d|2[0-3]):[0-5]\d"
_ISO = (
    rf"^(?P<local>[1-9]\d{{3}}-\d\d-\d\d[T ]{_CLOCK}(?::[0-5]\d(?:\.\d{{1,6}})?)?)"
    rf"(?P<offset>{_OFFSET}|)$"
)
_PARSED = np.dtype([("date", "M8[us]"), ("offset", float), ("doubt", bool)])


class _Split(NamedTuple):
    """A column's times in ISO 8601, which may all differ and are read in bulk, and the others."""

    parsed: np.ndarray  # for every cell, although only those of ISO 8601 are filled in
    rows: Ints  # of the others
    others: Cells

    def each(self, function: Callable[[str], object], results: np.ndarray) -> np.ndarray:
        """Write the function's result for each of the other cells into `results`."""
        results[self.rows] = self.others.each(function, results.dtype)
        return results


def _split(cells: Cells) -> _Split:
    def work() -> _Split:
        parsed, is_iso = np.zeros(len(cells.index), _PARSED), np.zeros(len(cells.index), bool)
        if isinstance(cells.held, Texts):
            with contextlib.suppress(pa.ArrowInvalid):  # a day such as the 30th of February
                is_iso = _cast_times(cells.arrow(), parsed)
        return _Split(parsed, rows := np.flatnonzero(~is_iso), cells.at(rows))

    return cells.once(_Split, work)


def _cast_times(texts: pa.Array, parsed: np.ndarray) -> Bools:
    """Write the times in ISO 8601 into `parsed`, and tell which cells they are."""
    coded = texts.dictionary_encode()
    matches = pc.extract_regex(coded.dictionary, _ISO).take(coded.indices)
    is_iso = matches.is_valid().to_numpy(zero_copy_only=False)
    local, offsets = matches.drop_null().flatten()
    parsed["date"][is_iso] = local.cast(pa.timestamp("us")).to_numpy()
    zones = offsets.dictionary_encode()
    seconds = np.array([_parse_time(f"0:00{zone}")[1] for zone in zones.dictionary.to_pylist()])
    parsed["offset"][is_iso] = seconds[zones.indices.to_numpy()]
    return is_iso


def _match(text: str) -> re.Match[str] | None:
    return next((match for form in _FORMS if (match := form.fullmatch(text))), None)


def looks_like_date(text: str) -> bool:
    return _match(text) is not None


def finest_unit(text: str) -> str:
    """Return the precision of a written date as a NumPy unit: month, day or second.

    >>> [finest_unit(text) for text in ("March 2024", "3/3/2024", "2024-03-03 9am")]
    ['M', 'D', 's']
    """
    parts = match.groupdict() if (match := _match(text)) else {}
    return "s" if parts.get("time") else "D" if parts.get("day") or parts.get("first") else "M"


def look_like_dates(cells: Cells) -> Bools:
    """Tell which cells hold a valid calendar date. A time such as 18.00.00 is not one."""
    return _split(cells).each(_names_a_day, np.ones(len(cells.index), bool))


def _names_a_day(text: str) -> bool:
    return (match := _match(text)) is not None and bool(
        _parse_day(match, True) or _parse_day(match, False)
    )


def _possible_orders(text: str) -> tuple[bool, bool]:
    """Tell whether the first number of a date such as 03/04/2020 can be the day, and the month.

    Both are false if the order does not matter.
    """
    match = _FORMS[1].fullmatch(text)
    if not match or int(match["first"]) == int(match["second"]):
        return False, False
    return bool(_parse_day(match, True)), bool(_parse_day(match, False))


def infer_day_first(cells: Cells, otherwise: bool | None = None) -> bool | None:
    """Tell whether dates such as 03/04/2020 have the day first, or None if it does not matter.

    `otherwise` is the training file's order. Evidence against it that is too weak to overturn it is
    an error, so that no single cell changes how the others are read.
    """
    neither = np.zeros(len(cells.index), [("day", bool), ("month", bool)])
    orders = cells.once(_possible_orders, lambda: _split(cells).each(_possible_orders, neither))
    day, month, declared = orders["day"], orders["month"], conventions().day_first
    evidence, is_ambiguous = {True: day & ~month, False: month & ~day}, day & month
    votes = {first: int(np.count_nonzero(rows)) for first, rows in evidence.items()}
    total, column = int(np.count_nonzero(day | month)), f"{cells.name!r} of {cells.source}"
    order = votes[True] > votes[False]
    if declared is not None:
        if _OUTWEIGHS * votes[not declared] > total:
            odd = cells.example(evidence[not declared])
            raise GlassfoldError(
                f"Column {column} has dates that are not as --dates says: {odd}. Correct them, or "
                "give --dates the other order of day and month."
            )
        return declared
    if not total:
        return otherwise
    if not votes[order] and otherwise is not None:
        note(
            f"The dates in column {column} were read with the {'day' if otherwise else 'month'} "
            "first, as in training. If that is wrong, give the order with --dates."
        )
        return otherwise
    remedy = "Write them as year-month-day, or say --dates day-first or --dates month-first"
    if not votes[order]:
        problem = f"that could have the day or the month first, as {cells.example(is_ambiguous)}"
    elif votes[order] < _OUTWEIGHS * votes[not order]:
        problem = f"in both orders: {cells.example(evidence[not order])}, but "
        problem, remedy = problem + cells.example(evidence[order]), "Write them as year-month-day"
    elif (
        order == otherwise
        or total <= (2 if otherwise is None else 1)
        or (votes[order] > 1 and _OUTWEIGHS * votes[order] >= total)
    ):
        return order
    else:
        problem = (
            "that could have the day or the month first. Too few dates show the "
            f"{'day' if order else 'month'} first to settle it: {cells.example(evidence[order])}"
        )
    raise GlassfoldError(f"Column {column} has dates {problem}. {remedy}.")


def parse_local_dates(cells: Cells, known_order: bool | None = None) -> tuple[Dates, Floats]:
    """Return each cell's local time, and its offset from UTC in seconds (NaN if it has none)."""
    order, split = infer_day_first(cells, known_order), _split(cells)
    parsed = cells.once(
        (_parse_date, order),
        lambda: split.each(lambda text: _parse_date(text, order), split.parsed.copy()),
    )
    if parsed["doubt"].any():
        note(
            f"Column {cells.name!r} of {cells.source} has years of two digits, such as "
            f"{cells.example(parsed['doubt'])}. They were read as 1969 to 2068. "
            "Write all four digits if that is wrong."
        )
    return parsed["date"].copy(), parsed["offset"].copy()


def _parse_date(
    text: str, is_day_first: bool | None
) -> tuple[datetime.datetime | None, float, bool]:
    """Parse a date into its local time, its UTC offset, and whether its century is in doubt."""
    if (match := _match(text)) and (day := _parse_day(match, is_day_first)):
        seconds, offset = _parse_time(match["time"]) if match["time"] else (0, np.nan)
        if seconds < 86400 or (seconds == 86400 and day.year < datetime.MAXYEAR):
            is_doubtful = len(match["year"]) == 2 and day.year >= 2030
            return day + datetime.timedelta(seconds=seconds), offset, is_doubtful
    return None, np.nan, False


def _parse_day(match: re.Match[str], is_day_first: bool | None) -> datetime.datetime | None:
    parts, year = match.groupdict(), int(match["year"])
    day, month = parts.get("day") or "1", parts.get("month", "").lower()
    if "first" in parts:
        day, month = match.group("first", "second")[:: 1 if is_day_first else -1]
    if len(match["year"]) == 2:
        year += 1900 if year >= 69 else 2000
    named = (i for i, name in enumerate(_MONTHS, 1) if name.startswith(month))
    try:
        return datetime.datetime(year, int(month) if month.isdigit() else next(named, 0), int(day))
    except ValueError:
        return None


def _parse_time(text: str) -> tuple[float, float]:
    """Parse a time of day into seconds since midnight and a UTC offset, each NaN if unknown."""
    if not (match := _TIME.fullmatch(text)):
        return np.nan, np.nan
    hour, minute, second, half, zone, sign, hours, minutes, seconds = match.groups("")
    clock = int(hour) % 12 + 12 * (half in "pP") if half and int(hour) <= 12 else int(hour)
    offset = 3600 * int(hours or 0) + 60 * int(minutes or 0) + int(seconds or 0)
    if offset >= 86400 or (half in ("a", "A") and int(hour) > 12):
        return np.nan, np.nan
    into = 3600 * clock + 60 * int(minute or 0) + float(second.replace(",", ".") or 0)
    return into, offset if sign == "+" else -offset if sign or zone else np.nan
