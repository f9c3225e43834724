"""The time column of a table, and one regular series of readings."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np
import pandas as pd

from glassfold.data.notes import note
from glassfold.data.readers.cells import FLAGS, Cells
from glassfold.data.readers.dates import day_first, local_dates, look_like_dates
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import are_flags, read_numbers
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.periods import are_week_numbers, as_dates
from glassfold.data.schema.zones import Stamps, seconds_of
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Floats

_RECENT = 5  # a reading is judged against the median of this many before it
_WILD_SPREADS = 2.0
_SERIALS = 25_569, 55_153  # the numbers that spreadsheets keep for 1970 and 2051


@final
@dataclass(frozen=True)
class Clock:
    """The time column, and how to read it."""

    name: str
    are_dates: bool
    day_first: bool | None
    has_week_numbers: bool = False  # whether 201505 is a year's fifth week, and not its May

    @staticmethod
    def of(cells: Cells) -> "Clock":
        has_weeks = are_week_numbers(cells)
        cells = as_dates(cells, has_weeks)
        are_dates = bool(look_like_dates(cells).any())
        return Clock(cells.name, are_dates, day_first(cells) if are_dates else None, has_weeks)

    def stamps(self, table: Table) -> Stamps:
        """Seconds since 1970; or whole numbers, if the column counts years or steps."""
        cells = table.column(self.name)
        if self.are_dates:
            cells = as_dates(cells, self.has_week_numbers)
            dates, ahead = local_dates(cells, self.day_first)
            unreadable, times = np.isnat(dates), seconds_of(dates)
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


def readings(cells: Cells, is_flag: bool | None = None) -> Floats:
    """Return a column's numbers. In a flag, each spelling of yes is 1 and each of no is 0.

    If it is not said whether the column is a flag, its cells decide.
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
    """Row i is at grid position `start + i`. NaN marks what is not known."""

    start: int
    values: Floats
    grid: Frequency | None = None  # which gives its dates, if the other series' does not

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
        """Rows at the end whose first column is blank are the future, and no history."""
        known = np.flatnonzero(~np.isnan(self.values[:, 0]))
        return self.before(self.start + (int(known[-1]) + 1 if len(known) else 0))

    def continues(self, earlier: "Series") -> bool:
        """Whether `earlier` reaches up to the step before this one's first."""
        return earlier.start < self.start <= earlier.stop

    def after(self, earlier: "Series") -> "Series":
        """Both as one series. Where both have a date, this one's row stands."""
        values = np.vstack([earlier.before(self.start).values, self.values])
        return Series(earlier.start, values, self.grid)

    def from_first_target(self) -> "Series":
        first = int(np.argmax(~np.isnan(self.values[:, 0])))
        return Series(self.start + first, self.values[first:], self.grid)

    def between(self, start: int, stop: int) -> Floats:
        """The rows at those positions, with NaN where the series has none."""
        rows = np.full((stop - start, self.values.shape[1]), np.nan)
        own = self.before(stop).values[max(0, start - self.start) :]
        rows[max(0, self.start - start) :][: len(own)] = own
        return rows


def wild_jump(column: Floats) -> float | None:
    """How far a reading may lie from the recent ones: twice the spread of the middle 90%.

    None for a column that seldom moves, such as a flag or rainfall, where any event would be wild.
    """
    low, lower, upper, high = np.nanquantile(column, [0.05, 0.25, 0.75, 0.95])
    return float(_WILD_SPREADS * (high - low)) if upper > lower else None


def jumps(column: Floats) -> Floats:
    """Return how far each reading lies from the median of the few before it, or NaN if unknown."""
    known, found = pd.Series(column).dropna(), np.full(len(column), np.nan)
    if len(known) >= _RECENT:
        recent = known.rolling(_RECENT).median().shift().fillna(known.iloc[:_RECENT].median())
        found[known.index] = (known - recent).abs()
    return found


def tamed(
    series: Series,
    column: int,
    limit: float,
    name: str | None,
    frequency: Frequency,
    keep_from: float,
) -> Series:
    """The series with a column's wild readings blanked, except from position `keep_from` on.

    With a `name` for the column, they are reported.
    """
    values = series.values.copy()
    wild = np.flatnonzero(jumps(values[:, column]) > limit)
    is_kept = series.start + wild >= keep_from
    for rows, action in [
        (wild[~is_kept], "replaced by the last sane one"),
        (wild[is_kept], "kept"),
    ]:
        if name and len(rows):
            dates = frequency.spell(series.start + rows[:4])
            shown = ", ".join(
                f"{values[row, column]:g} on {date}" for row, date in zip(rows, dates, strict=False)
            )
            more = ", …" * (len(rows) > 4)
            note(f"{name!r} has {counted(len(rows), 'wild reading')} ({shown}{more}), {action}.")
    values[wild[~is_kept], column] = np.nan
    return Series(series.start, values)
