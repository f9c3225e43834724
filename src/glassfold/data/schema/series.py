"""Reads a table's time column, and holds one regularly spaced series."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np
import pandas as pd

from glassfold.data.notes import note
from glassfold.data.readers.cells import FLAGS, Cells
from glassfold.data.readers.dates import infer_day_first, look_like_dates, parse_local_dates
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import are_flags, read_numbers
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.periods import are_week_numbers, as_dates
from glassfold.data.schema.zones import Stamps, to_seconds
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Floats

_RECENT = 5  # a reading is judged against the median of this many before it
_OUTLIER_SPREADS = 2.0
_SERIALS = 25_569, 55_153  # the numbers that spreadsheets keep for 1970 and 2051


@final
@dataclass(frozen=True)
class TimeColumn:
    """A table's time column, and how to read it."""

    name: str
    are_dates: bool
    day_first: bool | None
    has_week_numbers: bool = False  # whether 201505 is a year's fifth week, and not its May

    @staticmethod
    def of(cells: Cells) -> "TimeColumn":
        has_weeks = are_week_numbers(cells)
        cells = as_dates(cells, has_weeks)
        are_dates = bool(look_like_dates(cells).any())
        return TimeColumn(
            cells.name, are_dates, infer_day_first(cells) if are_dates else None, has_weeks
        )

    def stamps(self, table: Table) -> Stamps:
        """Return each row's time, as seconds since 1970 or as a count such as a year."""
        cells = table.column(self.name)
        if self.are_dates:
            cells = as_dates(cells, self.has_week_numbers)
            dates, ahead = parse_local_dates(cells, self.day_first)
            unreadable, times = np.isnat(dates), to_seconds(dates)
            if len(np.unique(dates)) > 1.5 * len(np.unique(times)):
                raise GlassfoldError(
                    f"The times of {table.source} are less than a second apart, which is "
                    "glassfold's limit. Number the rows, and use that column as the time."
                )
        else:
            numbers, ahead = cells.numbers(), np.full(len(table), np.nan)
            unreadable = ~(numbers % 1 == 0) | (np.abs(numbers) > 2**53)
            times = np.where(unreadable, 0, numbers).astype(np.int64)
            if _SERIALS[0] < numbers.min() and numbers.max() < _SERIALS[1]:
                note(
                    f"The time column {cells.name!r} of {table.source} may hold a spreadsheet's "
                    "day numbers. If so, format them as dates and save it again."
                )
        if unreadable.any():
            wanted = "a date" if self.are_dates else "a date or a whole number"
            raise GlassfoldError(
                f"The time column {cells.name!r} of {table.source} needs {wanted} in every row, "
                f"but has {cells.example(unreadable)}."
            )
        return Stamps(times, ahead)


def read_series_values(cells: Cells, is_flag: bool | None = None) -> Floats:
    """Parse a column of a time series as numbers. In a yes/no column, yes is 1 and no is 0.

    `is_flag` says whether it is a yes/no column. If None, that is inferred from the cells.
    """
    keys, are_numbers = cells.keys(), cells.are_numbers()
    if is_flag is None:
        is_flag = set(keys) <= {"", *FLAGS} and (are_flags(keys) or not are_numbers.any())
    if not is_flag:
        return read_numbers(cells)
    values = np.array([{"yes": 1, "no": 0}.get(FLAGS.get(key, ""), np.nan) for key in keys], float)
    if len(others := np.flatnonzero(np.isnan(values) & (keys != ""))):
        values[others] = read_numbers(cells.at(others))
    return values


@final
@dataclass(frozen=True)
class Series:
    """A regularly spaced series. Row i is at grid position `start + i`, and NaN means unknown."""

    start: int
    values: Floats
    grid: Frequency | None = None  # its own grid of dates, if not the one that the series share

    def __len__(self) -> int:
        return len(self.values)

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def before(self, position: int) -> "Series":
        return replace(self, values=self.values[: max(0, position - self.start)])

    def last(self, rows: int) -> "Series":
        return Series(max(self.start, self.stop - rows), self.values[-rows:], self.grid)

    def up_to_last_target(self) -> "Series":
        """Drop the last rows whose target, the first column, is blank: they are the future."""
        known = np.flatnonzero(~np.isnan(self.values[:, 0]))
        return self.before(self.start + (int(known[-1]) + 1 if len(known) else 0))

    def continues(self, earlier: "Series") -> bool:
        """Tell whether this series starts within `earlier` or right after it, leaving no gap."""
        return earlier.start < self.start <= earlier.stop

    def after(self, earlier: "Series") -> "Series":
        """Append this series to `earlier`, whose rows are dropped from this series' start on."""
        values = np.vstack([earlier.before(self.start).values, self.values])
        return Series(earlier.start, values, self.grid)

    def from_first_target(self) -> "Series":
        first = int(np.argmax(~np.isnan(self.values[:, 0])))
        return Series(self.start + first, self.values[first:], self.grid)

    def between(self, start: int, stop: int) -> Floats:
        """Return the rows from position `start` to `stop`, with NaN where the series has none."""
        rows = np.full((stop - start, self.values.shape[1]), np.nan)
        present = self.before(stop).values[max(0, start - self.start) :]
        rows[max(0, self.start - start) :][: len(present)] = present
        return rows


def outlier_threshold(column: Floats) -> float | None:
    """Return the size of jump above which a value of a time series counts as an outlier.

    The threshold is twice the range of the middle 90% of the values. It is None for a column that
    seldom changes, such as rainfall, in which every change would count as an outlier.
    """
    low, lower, upper, high = np.nanquantile(column, [0.05, 0.25, 0.75, 0.95])
    return float(_OUTLIER_SPREADS * (high - low)) if upper > lower else None


def measure_jumps(column: Floats) -> Floats:
    """Return each value's distance from the median of the few before it, or NaN if unknown."""
    known, distances = pd.Series(column).dropna(), np.full(len(column), np.nan)
    if len(known) >= _RECENT:
        recent = known.rolling(_RECENT).median().shift().fillna(known.iloc[:_RECENT].median())
        distances[known.index] = (known - recent).abs()
    return distances


def remove_outliers(
    series: Series,
    column: int,
    limit: float,
    name: str | None,
    frequency: Frequency,
    keep_from: float,
) -> Series:
    """Return the series with a column's outliers set to NaN, except from position `keep_from` on.

    An outlier is a value that differs by more than `limit` from the median of the few before it. If
    the column's `name` is given, the user is warned.
    """
    values = series.values.copy()
    outliers = np.flatnonzero(measure_jumps(values[:, column]) > limit)
    is_kept = series.start + outliers >= keep_from
    for rows, action in [
        (outliers[~is_kept], "replaced by the last normal value"),
        (outliers[is_kept], "kept"),
    ]:
        if name and len(rows):
            dates = frequency.format_positions(series.start + rows[:4])
            count, more = counted(len(rows), "outlier"), ", …" * (len(rows) > 4)
            cited = (f"{values[row, column]:g} on {d}" for row, d in zip(rows, dates, strict=False))
            text, redacted = (
                f"{name!r} has {count} ({', '.join(shown)}{more}), {action}."
                for shown in (cited, (f"… on {date}" for date in dates))
            )
            note(text, without_numbers=redacted)
    values[outliers[~is_kept], column] = np.nan
    return Series(series.start, values)
