"""Infers a time series' frequency, as the regular grid of times that fits its dates best."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from glassfold.data.schema.frequency import DAY, MONDAY_TO_FRIDAY, WEEK, YEAR, Frequency, Roll
from glassfold.data.schema.zones import Stamps, Ticks

_OFF_GRID_COST = 4  # a row off the grid weighs as much as this many gaps
_RARE = 0.1  # a time of the day or week is no slot if it has this share of the commonest's rows
# Days after the first of the month, where -1 is the last. The likeliest come first, to win ties.
_MONTH_DAYS = tuple(dict.fromkeys([-1, 0, 14, 7, 21, *range(30)]))


def infer_frequency(stamps: Stamps, are_dates: bool, zone: str | None = None) -> Frequency:
    if not are_dates:
        return _fit_step(Frequency("number", 1, 0), np.unique(stamps.shown))
    utc, local = np.unique(stamps.utc(zone)), np.unique(stamps.shown)
    # Until the clocks change, both fit. Hours then run on evenly, and days keep their time of day.
    is_even = _fit_step(Frequency("second", 1, 0), utc).step < DAY
    costs = {
        replace(grid, zone=zone, is_local=is_local): (
            _repair_cost(grid, times),
            is_local == (is_even and not grid.slots[1:]),
        )
        for is_local, times in [(False, utc), (True, local)]
        if len(times) > 1
        for grid in _candidate_grids(times)
    }
    return min(costs, key=costs.__getitem__)


def _repair_cost(grid: Frequency, times: Ticks) -> int:
    """Return how badly a candidate frequency (a regular grid of times) fits a series' times.

    The cost counts gaps, rows off the grid, and irregularities of the grid, such as skipping
    weekends. So an interruption that is seen only once is taken as a gap in the data.
    """
    gaps = np.count_nonzero(np.diff(grid.positions(times)) > 1)
    steps = np.diff(grid.times(range(len(grid.slots) + 7)))
    breaks = bool(grid.roll) if grid.unit == "month" else len(np.unique(steps)) - 1
    return int(gaps + _OFF_GRID_COST * np.count_nonzero(grid.are_off_grid(times)) + breaks)


def _candidate_grids(times: Ticks) -> Iterator[Frequency]:
    """Yield the frequencies (regular time grids) that the times might follow, simplest first."""
    usual, offset = float(np.median(np.diff(times))), _commonest(times % DAY)
    days = _frequent_values((times // DAY + 3) % 7)  # 1970 began on a Thursday
    weekmask = "".join("01"[day in days] for day in range(7)) if days else MONDAY_TO_FRIDAY
    if usual > WEEK:
        monthly, slots = Frequency("month", 1, 0, offset), max(1, round(YEAR / 12 / usual))
        yield _fit_days_of_month(monthly, times, slots)
        rolls: list[Roll] = ["forward", "backward"]
        for mask in dict.fromkeys([MONDAY_TO_FRIDAY, weekmask]):
            for roll in rolls:
                yield _fit_days_of_month(replace(monthly, weekmask=mask, roll=roll), times, slots)
    yield _fit_step(Frequency("second", 1, 0), times)
    if DAY <= usual < 4 * WEEK and 1 < len(days) < 7:
        yield _fit_step(Frequency("weekday", 1, 0, offset, weekmask=weekmask), times)
    hours = _frequent_values(times % DAY)
    same_hours = tuple(sorted((day - 3) % 7 * DAY + hour for day in days for hour in hours))
    for period, period_slots in [
        (DAY, hours),
        (WEEK, same_hours),
        (WEEK, _frequent_values(times % WEEK)),
    ]:
        if len(period_slots) > 1:
            yield Frequency("second", period, 0, slots=period_slots)


def _fit_days_of_month(monthly: Frequency, times: Ticks, count: int) -> Frequency:
    """Return the monthly grid on those `count` days of the month that match the most times."""
    hits = {day: ~replace(monthly, slots=(day * DAY,)).are_off_grid(times) for day in _MONTH_DAYS}
    days, left = set[int](), np.ones(len(times), bool)
    for _ in range(count):
        days.add(best := max(hits, key=lambda day: np.count_nonzero(hits[day] & left)))
        left &= ~hits[best]
    grid = replace(monthly, slots=tuple(day * DAY for day in sorted(days, key=lambda d: d % 31)))
    return _fit_step(grid, times) if len(days) == 1 else grid


def _fit_step(grid: Frequency, times: Ticks) -> Frequency:
    """Return the time grid with the step and phase that are commonest among the times.

    The given `grid` must have a step of one unit.
    """
    ticks = grid.positions(times)
    step = max(1, _commonest(np.diff(ticks)))
    return replace(grid, step=step, phase=_commonest(ticks % step))


def _commonest(values: Ticks) -> int:
    return int(pd.Series(values).mode().iloc[0])


def _frequent_values(values: Ticks) -> tuple[int, ...]:
    distinct, counts = np.unique(values, return_counts=True)
    return tuple(distinct[counts > max(1, _RARE * counts.max())].tolist())
