"""Reads numbers and dates in SQL, as `predict` reads those of a DataFrame.

People write them in more ways than SQL can follow. A cell that is not written plainly, and is not
clearly missing either, leaves its row without an answer.
"""

from typing import NamedTuple

import numpy as np

from glassfold.data.readers.decimals import COMMA
from glassfold.data.schema.columns import DAY, LARGEST, DateColumn, Extent, NumberColumn
from glassfold.tasks.table.sql.query import Query, case, joined

_FINITE = 1.79e308
_PLAIN_WORDS = "*[^ -/:-~–—]*"  # a text that does not fit has no digit of any script
_TWO = "[0-9][0-9]"
_DATE = f"[12][0-9]{_TWO}-[01][0-9]-[0-3][0-9]"
_TIME = "[ T][0-2][0-9]:[0-5][0-9]"


class Reading(NamedTuple):
    """A column as the network reads it, and conditions that say what is wrong with its cell."""

    numbers: list[str]
    tokens: list[str]
    is_flagged: str
    is_refused: str


def as_number(query: Query, cell: str, may_be_any_type: bool, has_point: bool = True) -> str:
    """Give a cell's number: NULL if it has none, and one that is too large if SQL cannot tell."""
    dialect = query.dialect
    text = f"trim({dialect.as_text(cell)})"
    is_plain = dialect.is_plain_number(text)
    is_plain += "" if has_point else f" AND NOT {dialect.fits(text, '*[.]*')}"
    cases = [(dialect.is_number(cell), dialect.as_number(cell, may_be_any_type))]
    cases += [(is_plain, dialect.as_number(text, True))]
    cases += [(dialect.fits(text, _PLAIN_WORDS), query.number(2 * LARGEST))]
    return query.let(case(cases))


def read_number(query: Query, column: NumberColumn) -> Reading:
    x = as_number(query, query.cell(column.name), False, column.decimal != COMMA)
    value = query.let(case([(f"abs({x}) <= {query.number(LARGEST)}", x)]))
    is_large = f"abs({x}) > {query.number(LARGEST)} AND abs({x}) < {query.number(_FINITE)}"
    number = f"COALESCE({value}, {query.number(column.median)})"
    number += f" - {query.number(column.origin)}" * bool(column.origin)
    tokens = [_is_missing(value)] * column.has_missing
    return Reading([number], tokens, _is_outside(query, value, column.extent), is_large)


def _is_missing(value: str) -> str:
    return case([(f"{value} IS NULL", "1")], "0")


def _is_outside(query: Query, value: str, extent: Extent) -> str:
    low, high = map(query.number, np.clip([extent.low, extent.high], -LARGEST, LARGEST))
    tests = [f"{value} IS NULL", f"{value} < {low}", f"{value} > {high}"]
    return joined("OR", tests + [f"{value} <> floor({value})"] * extent.is_whole)


def read_date(query: Query, column: DateColumn) -> Reading:
    """Read a date or a time in ISO 8601, which is also how engines write their own."""
    dialect, number = query.dialect, query.number
    text = query.let(f"trim({dialect.as_text(query.cell(column.name))})")
    days = query.let(f"{query.to_multiple(f'{_days(query, text, column.zone)} * {DAY}')} / {DAY}")
    filled = query.let(f"COALESCE({days}, {number(column.median)})")
    seconds = query.let(query.to_multiple(f"{filled} * {DAY}"))
    day = query.let(f"CAST(floor({seconds} / {DAY}) AS INTEGER)")
    weekday = f"CAST({day} + 3 - 7 * floor(({day} + 3) / {number(7)}) AS INTEGER)"
    hour = f"CAST(floor({seconds} / 3600) - 24 * {day} AS INTEGER)"
    tokens = [f"{dialect.month(day)} - 1", weekday, *[hour] * column.has_hours]
    tokens += [_is_missing(days)] * column.has_missing
    is_refused = f"{days} IS NULL AND {dialect.fits(text, _PLAIN_WORDS)}"
    is_flagged = _is_outside(query, days, column.extent)
    return Reading([f"{filled} - {number(column.median)}"], tokens, is_flagged, is_refused)


def _days(query: Query, text: str, zone: str | None) -> str:
    """Give the days since 1970, or NULL. Only UTC can be reached from a time with an offset."""
    dialect, number = query.dialect, query.number

    def digits(of: str, start: int) -> str:
        return f"CAST('0' || substr({of}, {start}, 2) AS INTEGER)"

    is_whole = dialect.fits(text, _DATE, _DATE + _TIME, f"{_DATE}{_TIME}:[0-5][0-9]*")
    has_month = f"substr({text}, 6, 2) BETWEEN '01' AND '12' AND substr({text}, 12, 2) < '24'"
    date = query.let(case([(f"{is_whole} AND {has_month}", text)]))
    rest = f"substr({date}, 20)"
    after_point = f"ltrim(substr({date}, 21), '0123456789')"
    ahead = query.let(case([(dialect.fits(rest, "[.][0-9]*"), after_point)], rest))
    fraction = f"'0' || substr({rest}, 1, length({rest}) - length({ahead}))"
    offsets = [(f"{ahead} = ''", "0")]
    if zone in (None, "UTC"):
        sign = case([(f"substr({ahead}, 1, 1) = '-'", "-60")], "60")
        offset = f"{sign} * (60 * {digits(ahead, 2)} + {digits(ahead, 5)})"
        forms = "[-+][01][0-9]", "[-+][01][0-9]:[0-5][0-9]"
        offsets += [(f"{ahead} = 'Z'", "0"), (dialect.fits(ahead, *forms), offset)]
    day = query.let(f"{dialect.first_day(f'substr({date}, 1, 7)')} + {digits(date, 9)} - 1")
    clock = f"3600 * {digits(date, 12)} + 60 * {digits(date, 15)} + {digits(date, 18)}"
    seconds = f"{number(DAY)} * {day} + {clock} - {case(offsets)}"
    millionths = query.to_multiple(f"{number(1e6)} * {dialect.as_number(f'({fraction})', True)}")
    days = f"({number(1e6)} * ({seconds}) + {millionths}) / {number(1e6 * DAY)}"
    return query.let(case([(f"{dialect.month(day)} = {digits(date, 6)}", days)]))
