"""The regular grid that a series' dates lie on, and its calendar features."""

from dataclasses import dataclass
from typing import Any, Literal, final

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from glassfold.data.schema.zones import Stamps, Ticks, to_seconds, utc_offsets
from glassfold.errors import counted, in_prose
from glassfold.ndarrays import Bools, Floats

Unit = Literal["second", "weekday", "month", "number"]
Roll = Literal["forward", "backward"]

HOUR, DAY, WEEK, YEAR = 3600, 86400, 7 * 86400, 365.2425 * 86400
MONDAY_TO_FRIDAY = "1111100"
CYCLES = {"day": DAY, "week": WEEK, "year": YEAR}
_MONDAY = np.datetime64("1970-01-05")
_DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@final
@dataclass(frozen=True)
class Frequency:
    """The frequency of a time series: a regular grid of times, which are numbered consecutively.

    The grid repeats every `step` units, starting at `phase`. Each repeat has one time for each of
    `slots`, such as the opening hours of a day. Times are in seconds, or are plain numbers.
    """

    unit: Unit
    step: int
    phase: int
    offset: int = 0  # seconds that are added to each slot
    slots: tuple[int, ...] = (0,)  # seconds into the period; a negative one is a month's last day
    weekmask: str = MONDAY_TO_FRIDAY  # the working days, from Monday on
    roll: Roll | None = None  # where a day of the month goes if it is no working day
    zone: str | None = None
    is_local: bool = False  # whether the grid follows the zone's clocks when they change, or UTC

    def on_clock(self, stamps: Stamps) -> Ticks:
        """Convert timestamps to UTC or to local time, whichever the series is regular in.

        For local time, the timestamps are left as written if more of them then lie on the grid.
        """
        utc = stamps.utc(self.zone)
        if not self.is_local:
            return utc
        clocks = utc + utc_offsets(utc, self.zone), stamps.shown
        return min(clocks, key=lambda times: np.count_nonzero(self.are_off_grid(times)))

    def ticks(self, times: Ticks) -> Ticks:
        """Convert times to whole numbers of the grid's unit: seconds, working days or months."""
        dates = times.astype("M8[s]")
        if self.unit == "weekday":
            return np.busday_count(_MONDAY, dates.astype("M8[D]"), self.weekmask).astype(np.int64)
        return dates.astype("M8[M]").astype(np.int64) if self.unit == "month" else times

    def positions(self, times: Ticks) -> Ticks:
        """Return the grid position that is nearest to each time."""
        periods = (self.ticks(times) - self.phase + self.step // 2) // self.step
        if (count := len(self.slots)) == 1 and not self.roll:
            return periods
        around = np.unique([periods - 1, periods, periods + 1])
        near: Ticks = (count * around[:, None] + np.arange(count)[None]).ravel()
        grid = self.times(near)
        return near[np.searchsorted(grid[:-1] + grid[1:], 2 * times)]

    def times(self, positions: ArrayLike) -> Ticks:
        periods, slot = np.divmod(np.asarray(positions, np.int64), len(self.slots))
        ticks: Ticks = self.phase + periods * self.step
        into: Ticks = self.offset + np.array(self.slots)[slot]
        if self.unit == "weekday":
            return to_seconds(np.busday_offset(_MONDAY, ticks, "forward", self.weekmask)) + into
        if self.unit != "month":
            return ticks + into
        first, following = ((ticks + i).astype("M8[M]").astype("M8[D]") for i in (0, 1))
        last = following - np.timedelta64(1, "D")
        days = np.where(into < 0, last, np.minimum(first + (into // DAY).astype("m8[D]"), last))
        days = np.busday_offset(days, 0, self.roll, self.weekmask) if self.roll else days
        return to_seconds(days) + into % DAY

    def are_off_grid(self, times: Ticks) -> Bools:
        return np.asarray(self.times(self.positions(times)) != times)

    def are_closed(self, times: Ticks) -> Bools:
        """Tell which times fall on a day off, or outside the opening hours."""
        if self.unit == "weekday":
            return ~np.is_busday(times.astype("M8[s]").astype("M8[D]"), self.weekmask)
        shortest = np.diff(self.slots).min() if self.unit == "second" and self.slots[1:] else np.inf
        return np.asarray(2 * np.abs(self.times(self.positions(times)) - times) > shortest)

    def local_times(self, positions: ArrayLike) -> Ticks:
        times = self.times(positions)
        return times + utc_offsets(times, None if self.is_local else self.zone)

    def format_positions(self, positions: ArrayLike) -> list[Any]:
        """Format each grid position as a date, or as a local time with any known UTC offset."""
        times = self.times(np.atleast_1d(positions))
        if self.unit == "number":
            return [int(time) for time in times]
        is_daily = self.seconds >= DAY and not (self.times(range(len(self.slots))) % DAY).any()
        if self.zone and (not self.is_local or not (is_daily or self.zone[0] in "+-")):
            utc = Stamps(times, np.full(len(times), np.nan if self.is_local else 0)).utc(self.zone)
            dates = pd.DatetimeIndex(utc.astype("M8[s]"), tz="UTC").tz_convert(self.zone)
            return [date.isoformat() for date in dates]
        return list(
            map(str, np.datetime_as_string(times.astype("M8[s]"), "D" if is_daily else "s"))
        )

    @property
    def seconds(self) -> float:
        """The average length of a step, in seconds."""
        workday = WEEK / self.weekmask.count("1")
        unit = {"second": 1, "weekday": workday, "month": YEAR / 12, "number": 0}[self.unit]
        return self.step * unit / len(self.slots)

    @property
    def season(self) -> int | None:
        """The calendar's seasonal period in steps, such as 24 for hourly data or 7 for daily."""
        if self.unit == "number":
            return None
        if self.unit == "second" and self.slots[1:]:
            times = np.array(self.slots)
            hours, days = len(np.unique(times % DAY)), len(np.unique(times // DAY))
            return hours if hours > 1 and hours * days == len(times) else len(times)
        steps = (period / self.seconds for period in CYCLES.values())
        return next((round(n) for n in steps if n > 1.5 and abs(n - round(n)) < 0.2), None)

    def cycles(self, steps: int) -> list[str]:
        """Return the calendar cycles (day, week, year) that can be learnt from `steps` time steps.

        A cycle must be longer than two steps, and fit into the series about twice.
        """
        span = steps * self.seconds
        return [name for name, period in CYCLES.items() if 2 * self.seconds < period < span / 1.9]

    @staticmethod
    def periods(cycles: tuple[str, ...]) -> list[float]:
        """Return the length in seconds of each named calendar cycle: day, week or year."""
        return [CYCLES[name] for name in cycles]

    def calendar(self, positions: Ticks, cycles: tuple[str, ...]) -> Floats:
        """Return calendar features: the sine and cosine of each position's phase in each cycle."""
        turns = self.local_times(positions)[:, None] / np.array(self.periods(cycles))[None]
        waves = np.stack([np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)], axis=-1)
        return waves.reshape(len(positions), 2 * len(cycles))

    def describe(self) -> str:
        size, unit = self.step, {"number": "step"}.get(self.unit, self.unit)
        if unit == "weekday" and self.weekmask != MONDAY_TO_FRIDAY:
            days = in_prose([_DAY_NAMES[i] for i in range(7) if self.weekmask[i] == "1"])
            return f"every {days}" if size == 1 else f"every {size} working days ({days})"
        larger = {
            "second": {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60},
            "month": {"year": 12},
        }
        for name, length in larger.get(self.unit, {}).items():
            if size % length == 0:
                size, unit = size // length, name
                break
        every = f"every {unit}" if size == 1 else f"every {counted(size, unit)}"
        return f"at {len(self.slots)} set times {every}" if self.slots[1:] else every
