"""Finds each row's series, and its step on the time grid, in a table of many series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from glassfold.data.readers.tables import Table
from glassfold.data.schema.frequency import DAY, Frequency
from glassfold.data.schema.zones import Ticks
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints

Name: TypeAlias = tuple[str, ...]  # a series' cell in each naming column; () for a lone series


def format_series_name(name: Name) -> str:
    return "/".join(name)


def of_series(name: Name) -> str:
    """Return " of series 'name'" to follow a date in a message, or "" for a single series."""
    return f" of series {format_series_name(name)!r}" if name else ""


def identify_series(table: Table, naming: Sequence[str]) -> tuple[Ints, list[Name]]:
    """Return each row's series number, and the series' names in order of first occurrence."""
    if not naming:
        return np.zeros(len(table), int), [()]
    texts = []
    for cells in map(table.column, naming):
        typed = cells.typed
        is_whole = typed is not None and typed.dtype.kind in "iu"  # a float may not hold them
        texts.append(typed.astype(str).to_numpy(object) if is_whole else cells.texts())  # type: ignore[union-attr]
        if (is_blank := (texts[-1] == "") | cells.values.isna().to_numpy()).any():
            raise GlassfoldError(
                f"Column {cells.name!r} names the series, but is blank in row "
                f"{table.index[int(is_blank.argmax())]} of {table.source}. Every row must name its "
                "series."
            )
    owners, names = pd.MultiIndex.from_arrays(texts).factorize()
    return owners, list(names)


class RowPlacement(NamedTuple):
    """Which series each row of a table belongs to (`owners`), and each row's time (`times`).

    One series may be offset from the others, such as weekly on Fridays when the rest are on
    Mondays. Its frequency is then kept in `grids`, and its `times` are shifted to match the others.
    """

    owners: Ints
    names: list[Name]
    times: Ticks
    grids: dict[Name, Frequency]

    @staticmethod
    def of(
        table: Table, times: Ticks, frequency: Frequency, naming: Sequence[str]
    ) -> "RowPlacement":
        (owners, names), times, grids = identify_series(table, naming), times.copy(), {}
        if naming and (astray := np.unique(owners[frequency.are_off_grid(times)])).size:
            rows = pd.Series(owners).groupby(owners).indices
            for owner in astray.tolist():
                if (grid := _shift_grid(frequency, series_times := times[rows[owner]])) is not None:
                    grids[names[owner]] = grid
                    times[rows[owner]] = frequency.times(grid.positions(series_times))
        return RowPlacement(owners, names, times, grids)


def _shift_grid(common: Frequency, times: Ticks) -> Frequency | None:
    """Return the shared time grid, shifted to fit one series' times, or None if no shift fits."""
    if common.slots[1:] or common.roll or common.unit == "weekday":
        return None
    grid = replace(common, phase=int(common.ticks(times)[0] % common.step))
    grids = [grid]
    if common.unit == "month":
        days = (times - times.astype("M8[s]").astype("M8[M]").astype("M8[s]").astype(int)) // DAY
        grids = [replace(grid, slots=(day * DAY,)) for day in (-1, int(days.max()))]
    return next((candidate for candidate in grids if not candidate.are_off_grid(times).any()), None)
