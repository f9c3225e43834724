"""Turns a table with a row for each date and series into a panel of regular time series.

Each repair, such as filling a gap, is reported to the user, and none uses later values.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from glassfold.data.notes import note
from glassfold.data.readers.cells import Cells
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import CategoryColumn
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.placing import Name, RowPlacement, of_series
from glassfold.data.schema.series import Series, read_series_values
from glassfold.data.schema.zones import Ticks
from glassfold.errors import GlassfoldError, counted, in_prose
from glassfold.ndarrays import Bools, Floats, Ints

Panel: TypeAlias = dict[Name, Series]
_MOST_SUSPECTS = 8  # columns whose combinations are tried as the name of a series


class Coding(NamedTuple):
    """How the cells of a forecast's column are read: as numbers, as yes or no, or as categories."""

    category: CategoryColumn | None = None  # None for a number or a flag
    is_flag: bool | None = None  # None if the cells are to show it

    def numbers(self, cells: Cells) -> Floats:
        """Return the cells' numbers, or their category indices, with NaN for a blank."""
        if self.category is None:
            return read_series_values(cells, self.is_flag)
        is_missing = (cells.keys() == "") & ("" not in self.category.levels)
        codes = np.full(len(is_missing), np.nan)
        codes[~is_missing] = self.category.encode(cells.at(np.flatnonzero(~is_missing)))[1][0]
        return codes


def build_panel(
    table: Table,
    times: Ticks,
    frequency: Frequency,
    columns: Mapping[str, Coding | None],
    naming: Sequence[str] = (),
) -> Panel:
    """Split a table into regular time series, with repeated dates averaged and NaN in the gaps.

    The first of `columns` is the target. A category is stored as its index, and a column that the
    table lacks is all NaN.
    """
    owners, names, times, grids = RowPlacement.of(table, times, frequency, naming)
    is_open = _check_against_grid(table, times, frequency)
    table, times, (owners, kept) = (
        table.rows(is_open),
        times[is_open],
        pd.factorize(owners[is_open]),
    )
    names, positions = [names[i] for i in kept], frequency.positions(times)
    if pd.Series(times).groupby(owners).diff().lt(0).any():
        note(f"The rows of {table.source} were not in order of time, and were sorted.")
    codings = {name: coding or Coding() for name, coding in columns.items()}
    cells = {
        name: np.full(len(table), np.nan)
        if not table.matches(name)
        else coding.numbers(table.column(name))
        for name, coding in codings.items()
    }
    groups = pd.DataFrame(cells).groupby([owners, positions])
    merged = groups.agg({name: "first" if c.category else "mean" for name, c in codings.items()})
    owner, position = (merged.index.get_level_values(i).to_numpy() for i in (0, 1))
    values, is_repeated = merged.to_numpy(float), groups.size().to_numpy() > 1

    def list_dates(where: Bools) -> str:
        first = np.flatnonzero(where)[:4]
        dates = zip(frequency.format_positions(position[first]), owner[first], strict=True)
        shown = ", ".join(f"{date}{of_series(names[i])}" for date, i in dates)
        return f"{counted(where.sum(), 'date')} ({shown}{', …' * int(where.sum() > 4)})"

    if is_repeated.any():
        others = [name for name in table.names if name not in (*naming, next(iter(columns)))]
        flags = " ".join(
            f"--series {n!r}" for n in _suggest_series_columns(table, others, owners, positions)
        )
        if is_repeated.mean() > 0.5:
            remedy = f"To forecast them all, train with {flags}{' too' * bool(naming)}."
            raise GlassfoldError(
                f"Most dates of {table.source} occur more than once"
                f"{f' for one {in_prose(naming)}' if naming else ''}, so it holds several series. "
                + (remedy if flags else "Name the column that tells them apart with --series.")
            )
        hint = f" If they are of different series, train with {flags}." * bool(flags)
        note(
            f"{table.source} repeats {list_dates(is_repeated)}: the rows of each date were "
            f"averaged.{hint}"
        )
    firsts = owner.searchsorted(np.arange(len(names) + 1))
    starts, stops = position[firsts[:-1]], position[firsts[1:] - 1] + 1
    has_target = pd.Series(~np.isnan(values[::-1, 0]))
    is_past = has_target.groupby(owner[::-1]).cummax().to_numpy()[::-1]
    _check_gaps(table.source, frequency, names, owner, position, is_past)
    for name, is_blank in zip(columns, (np.isnan(values) & is_past[:, None]).T, strict=True):
        if is_blank.any():
            done = "the last reading was carried forward"
            note(f"{name!r} of {table.source} is missing on {list_dates(is_blank)}: {done}.")
    edges = np.cumsum([0, *(stops - starts)])
    grid = np.full((edges[-1], len(columns)), np.nan)
    grid[edges[owner] + position - starts[owner]] = values
    parts = zip(names, starts.tolist(), np.split(grid, edges[1:-1]), strict=True)
    return {name: Series(start, rows, grids.get(name)) for name, start, rows in parts}


def _suggest_series_columns(
    table: Table, others: list[str], owners: Ints, positions: Ints
) -> tuple[str, ...]:
    """Suggest columns for `--series`: the fewest that tell apart the rows that share a date."""
    codes = {name: pd.factorize(table.column(name).values)[0] for name in others}
    suspects = sorted(others, key=lambda name: codes[name].max())[:_MOST_SUSPECTS]
    for size in (1, 2, 3):
        counts = {}
        for names in itertools.combinations(suspects, size):
            rows = pd.DataFrame(dict(enumerate([owners, *map(codes.get, names)])))
            count = len(rows.drop_duplicates())
            if 3 * count <= len(rows) and not rows.assign(at=positions).duplicated().any():
                counts[names] = count
        if counts:
            return tuple(sorted(min(counts, key=counts.__getitem__), key=others.index))
    return ()


def _check_gaps(
    source: str, frequency: Frequency, names: list[Name], owner: Ints, at: Ints, is_past: Bools
) -> None:
    missing = (np.diff(at) - 1) * (np.diff(owner) == 0)
    if not len(breaks := np.flatnonzero(missing)):
        return
    ends = (frequency.format_positions([at[i] + 1, at[i + 1] - 1]) for i in breaks[:4])
    shown = ", ".join(
        (f"{a}" if a == b else f"{a} to {b}") + of_series(names[owner[i]])
        for (a, b), i in zip(ends, breaks, strict=False)
    )
    problem = (
        f"{source} has a row {frequency.describe()}, but {counted(len(breaks), 'gap')} with "
        f"{counted(missing.sum(), 'step')} missing: {shown}{', …' * (len(breaks) > 4)}"
    )
    zeros = (" If a missing row means zero, add that row with a 0.") * (len(names) > 1)
    if missing.sum() > len(at) + 10:
        raise GlassfoldError(
            f"{problem}. More steps are missing than the file has rows, which is too much to "
            f"fill.{zeros}"
        )
    if is_past[breaks + 1].any():
        done = "The last reading was carried forward, and those steps are not predicted or scored."
        note(f"{problem}. {done}{zeros}")


def _check_against_grid(table: Table, times: Ticks, frequency: Frequency) -> Bools:
    """Warn of rows whose times are off the regular grid, and return a mask of the rows to keep.

    Too many such rows are an error. A row from a day off is dropped, since no step of the grid is
    near enough to move it to.
    """
    astray, closed = frequency.are_off_grid(times), frequency.are_closed(times)
    for odd, most, action in [
        (closed, 0.2, "left out"),
        (astray & ~closed, 0.6, ("moved to the nearest regular time")),
    ]:
        if odd.any():
            problem = (
                f"{table.source} should have a row {frequency.describe()}, but has "
                f"{counted(odd.sum(), 'row')} between those times, such as row "
                f"{table.index[int(np.argmax(odd))]}"
            )
            if np.mean(odd) > most:
                raise GlassfoldError(f"{problem}. Resample the data to regular times.")
            note(f"{problem}. Each was {action}.")
    return ~closed
