"""Reads a forecast's training file, and splits it by time into training, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, final

import numpy as np
import pandas as pd

from glassfold.data.kinds import Data
from glassfold.data.notes import note, silence
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.calendars import infer_frequency
from glassfold.data.schema.columns import CategoryColumn, NumberColumn
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.inference import infer_column
from glassfold.data.schema.panels import Coding, Panel, build_panel
from glassfold.data.schema.placing import Name, RowPlacement, identify_series, of_series
from glassfold.data.schema.series import TimeColumn, read_series_values
from glassfold.data.schema.splits import TEST_SHARE
from glassfold.data.schema.zones import Stamps
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Ints

VALIDATION_SHARE = 0.2
FEWEST_STEPS = 20
_ENOUGH_ROWS = 2000  # in a part of many series

# A column is known up to the forecast origin, known in advance, or constant within a series.
Role = Literal["past", "known", "constant"]


class InputColumn(NamedTuple):
    role: Role
    coding: Coding = Coding()


@final
@dataclass(frozen=True)
class History:
    """A forecast's training series, and how many final steps are held out to validate and test.

    Each series ends at the last row in which the target has a value.
    """

    clock: TimeColumn
    frequency: Frequency
    naming: tuple[str, ...]  # the columns that name a series
    columns: dict[str, InputColumn]  # the target first, and then in the order of the roles
    panel: Panel
    validation_steps: int
    test_steps: int
    separate_test: Table | None

    @staticmethod
    def read(
        table: Table,
        target: str,
        time: str,
        test_data: Data | None,
        series: Sequence[str] = (),
        known: Sequence[str] = (),
        horizon: int = 1,
    ) -> "History":
        clock = TimeColumn.of(cells := table.column(time))
        naming, known = (tuple({table.column(n).name: 0 for n in ns}) for ns in (series, known))
        _check_distinct_columns(
            {"target": [target], "time": [clock.name], "series": naming, "known": known}
        )
        stamps, (owners, names) = clock.stamps(table), identify_series(table, naming)
        # Series may lie on different days of a week or a month, so the longest shows the grid.
        longest = Stamps(*(part[owners == np.bincount(owners).argmax()] for part in stamps))
        if len(np.unique(longest.utc(None))) < 2:
            each = " for each series" * bool(naming)
            raise GlassfoldError(
                f"{table.source} has only one date{each}, so it is not a time series. A forecast "
                "must have rows for many dates."
            )
        frequency = infer_frequency(longest, clock.are_dates, stamps.zone(cells.typed))
        # Another series may be open on more days than the longest.
        if naming and frequency.are_closed(frequency.on_clock(stamps)).any():
            frequency = infer_frequency(stamps, clock.are_dates, frequency.zone)
        times = frequency.on_clock(stamps)
        positions = frequency.positions(RowPlacement.of(table, times, frequency, naming).times)
        with silence():
            has_target = ~np.isnan(read_series_values(table.column(target)))
        starts = pd.Series(positions).groupby(owners).min().to_numpy()
        stops = starts.copy()
        np.maximum.at(stops, owners[has_target], positions[has_target] + 1)
        tested = None if test_data is None else read_table(test_data)
        if tested is not None:
            tested.require([clock.name, *naming])
            later = RowPlacement.of(
                tested, frequency.on_clock(clock.stamps(tested)), frequency, naming
            )
            stops = _stop_before_test(later, names, (starts, stops), frequency)
        kept = positions < stops[owners]
        if not kept.any() or has_target[kept].mean() < 0.5:
            raise GlassfoldError(
                f"A forecast needs numbers, but most cells of {target!r} have none. The target "
                "must be a numeric column."
            )
        lengths = (stops - starts)[stops > starts]
        test = _count_held_out_steps(lengths, TEST_SHARE, horizon, 2) if tested is None else 0
        validation = _count_held_out_steps(lengths - test, VALIDATION_SHARE, horizon, 4)
        is_training = positions < stops[owners] - test - validation
        if not is_training.any():
            raise horizon_error(horizon, lengths.max())
        columns = {target: InputColumn("past")} | _infer_inputs(
            table.rows(is_training), owners[is_training], (target, clock.name), naming, known
        )
        codings = {name: column.coding for name, column in columns.items()}
        panel = build_panel(table.rows(kept), times[kept], frequency, codings, naming)
        if (steps := sum(map(len, panel.values()))) < FEWEST_STEPS:
            raise GlassfoldError(
                f"{table.source} has {target!r} for {counted(steps, 'step')} of time, but a "
                f"forecast needs at least {FEWEST_STEPS} to train, validate and test on. Give a "
                "longer series."
            )
        return History(clock, frequency, naming, columns, panel, validation, test, tested)


def without_last(panel: Panel, steps: int) -> Panel:
    shortened = {name: series.before(series.stop - steps) for name, series in panel.items()}
    return {name: series for name, series in shortened.items() if len(series)}


def horizon_error(horizon: int, longest: int) -> GlassfoldError:
    return GlassfoldError(
        f"A horizon of {horizon} cannot be checked on series of at most "
        f"{counted(longest, 'step')}. Choose a shorter horizon, or give longer series."
    )


def _count_held_out_steps(lengths: Ints, share: float, horizon: int, most: int) -> int:
    """Return how many of each series' last steps to hold out for validation or testing.

    With several series, the count is at most `most` × `horizon`, unless that would hold out too few
    rows in all.
    """
    steps = max(0, round(share * float(np.median(lengths))))
    if len(lengths) == 1:
        return steps
    return max(horizon, min(steps, max(most * horizon, _ENOUGH_ROWS // len(lengths))))


def _check_distinct_columns(roles: dict[str, Sequence[str]]) -> None:
    taken: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if taken.setdefault(name, role) != role:
                raise GlassfoldError(
                    f"The {taken[name]} and the {role} must be different columns, but both are "
                    f"{name!r}."
                )


def _stop_before_test(
    tested: RowPlacement, names: list[Name], ends: tuple[Ints, Ints], frequency: Frequency
) -> Ints:
    """Return where each training series must end, so as not to overlap the test file's dates."""
    (owners, theirs, times, _), (starts, stops) = tested, ends
    spans = pd.Series(frequency.positions(times)).groupby(owners).agg(["min", "max"]).to_numpy()
    by_name = dict(zip(theirs, spans, strict=True))
    first, last = np.array([by_name.get(n, (s, s)) for n, s in zip(names, stops, strict=True)]).T
    clear = np.where((first < stops) & (last >= starts), np.maximum(first, starts), stops)
    if hidden := (stops - clear).sum():
        if (clear - starts).sum() < FEWEST_STEPS:
            raise GlassfoldError(
                "The test file covers the training file's dates, which leaves too few dates to "
                "train on. The test dates must come after the training dates."
            )
        i = int(np.argmax(clear < stops))
        (date,) = frequency.format_positions(first[i])
        note(
            f"The test file begins on {date}{of_series(names[i])}, so training leaves out "
            f"{counted(hidden, 'step')} of the training file, from that date on."
        )
    return clear


def _infer_inputs(
    training: Table, owners: Ints, used: Sequence[str], naming: Sequence[str], known: Sequence[str]
) -> dict[str, InputColumn]:
    inputs, count = {}, len(np.unique(owners))
    for name in (name for name in training.names if name not in used):
        if name in naming and len(naming) == 1:
            continue
        cells = training.column(name)
        role: Role = "known" if name in known else "past"
        if naming and name not in known:
            filled = ~cells.blank()
            changes = pd.Series(cells.keys()[filled]).groupby(owners[filled]).nunique()
            role = "past" if changes.gt(1).any() else "constant"
        column = infer_column(cells, role == "past", "categorical" if name in naming else None)
        if isinstance(column, NumberColumn) or (
            isinstance(column, CategoryColumn) and column.is_flag
        ):
            inputs[name] = InputColumn(role, Coding(is_flag=isinstance(column, CategoryColumn)))
        elif not isinstance(column, CategoryColumn) or role == "past":
            reason = (
                "a forecast reads only numbers and yes/no columns, and categories whose future "
                "values are known"
            )
            note(
                f"Left out column {name!r}: {column if isinstance(column, str) else reason}.",
                "left_out_column",
            )
        elif role == "known" or len(column.levels) + len(column.rare) < count:
            inputs[name] = InputColumn(role, Coding(column))
        elif name not in naming:
            note(
                f"Left out column {name!r}: each series has a value of its own, so the column only "
                "names the series.",
                "left_out_column",
            )
    order = "past", "known", "constant"
    return dict(sorted(inputs.items(), key=lambda pair: order.index(pair[1].role)))
