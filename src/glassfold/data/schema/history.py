"""A split by time: training first, then validation, then test."""

from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.calendars import infer_frequency
from glassfold.data.schema.columns import CategoryColumn, NumberColumn
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.inference import infer_column
from glassfold.data.schema.series import Clock, Series, readings, regular
from glassfold.data.schema.splits import TEST_SHARE
from glassfold.errors import GlassfoldError, counted

VALIDATION_SHARE = 0.2
FEWEST_STEPS = 20


@final
@dataclass(frozen=True)
class History:
    """The training file as a series, where its parts begin, and the test file if there is one."""

    clock: Clock
    frequency: Frequency
    names: list[str]
    series: Series
    validation_start: int
    test_start: int
    separate_test: Series | None

    @staticmethod
    def read(table: Table, target: str, time: str, test_data: Data | None) -> "History":
        cells = table.column(time)
        clock = Clock.of(cells)
        if clock.name == target:
            raise GlassfoldError("The target and the time must be different columns.")
        stamps = clock.stamps(table)
        if len(np.unique(stamps.utc(None))) < 2:
            raise GlassfoldError(f"{table.source} has only one date, so it is no series.")
        frequency = infer_frequency(stamps, clock.are_dates, stamps.zone(cells.typed))
        times = frequency.on_clock(stamps)
        positions = frequency.positions(times)
        start, stop = int(positions.min()), int(positions.max()) + 1
        if test_data is None:
            test_start = stop - round(TEST_SHARE * (stop - start))
        else:
            tested = read_table(test_data)
            test_times = frequency.on_clock(clock.stamps(tested))
            test_start = stop = _clear_of(start, stop, frequency.positions(test_times), frequency)
        validation_start = test_start - round(VALIDATION_SHARE * (test_start - start))
        names = _reading_names(table.rows(positions < validation_start), target, clock.name)
        kept = positions < stop
        series = regular(table.rows(kept), times[kept], frequency, names).up_to_last_target()
        if (
            len(series) < FEWEST_STEPS
            or series.stop < test_start - (test_start - validation_start) / 2
        ):
            raise GlassfoldError(
                f"{table.source} has {target!r} for {counted(len(series), 'step')}. Training, "
                f"validating and testing needs at least {FEWEST_STEPS}, up to its last date."
            )
        test = None
        if test_data is not None:
            tested.require(names)
            test = regular(tested, test_times, frequency, names)
        test_start = min(test_start, series.stop)
        return History(clock, frequency, names, series, validation_start, test_start, test)


def _clear_of(start: int, stop: int, tested: np.ndarray, frequency: Frequency) -> int:
    """Where training must stop, so as to see none of the test file's dates."""
    first = int(tested.min())
    if first >= stop or tested.max() < start:
        return stop
    if first - start < FEWEST_STEPS:
        raise GlassfoldError(
            "The test file covers the training file's dates. It must come after them."
        )
    note(
        f"The test file begins on {frequency.spell(first)[0]}, so training does not see "
        f"{counted(stop - first, 'step')} of its own file from there on."
    )
    return first


def _reading_names(training: Table, target: str, time: str) -> list[str]:
    if not len(training) or np.isnan(readings(training.column(target))).mean() > 0.5:
        raise GlassfoldError(f"A forecast needs numbers, and most of {target!r} is not.")
    names = [target]
    for name in (name for name in training.names if name not in (target, time)):
        column = infer_column(training.column(name))
        if isinstance(column, NumberColumn) or (
            isinstance(column, CategoryColumn) and column.is_flag
        ):
            names.append(name)
        else:
            reason = (
                column if isinstance(column, str) else "a forecast reads only numbers and flags"
            )
            note(f"Left out column {name!r}: {reason}.")
    return names
