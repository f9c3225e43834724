"""The regular grid that a series' dates lie on, and the calendar along it."""

from dataclasses import dataclass
from typing import Any, Literal, final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.errors import counted

Unit = Literal["second", "weekday", "month", "number"]
Ticks = NDArray[np.int64]

HOUR, DAY, WEEK, YEAR = 3600, 86400, 7 * 86400, 365.2425 * 86400
_CYCLES = {"day": DAY, "week": WEEK, "year": YEAR}
_MONDAY = np.datetime64("1970-01-05")


@final
@dataclass(frozen=True)
class Frequency:
    """Position p lies at `phase + p × step` units. Times are in seconds, or are plain numbers."""

    unit: Unit
    step: int
    phase: int
    offset: int = 0  # seconds into a weekday or a month; negative counts from the month's end

    def positions(self, times: Ticks) -> Ticks:
        """The nearest position to each time. `times` gives it back only if it is on the grid."""
        return (_ticks(self.unit, times) - self.phase + self.step // 2) // self.step

    def times(self, positions: Ticks) -> Ticks:
        ticks = self.phase + np.asarray(positions, np.int64) * self.step
        if self.unit == "weekday":
            return _seconds(np.busday_offset(_MONDAY, ticks)) + self.offset
        if self.unit == "month":
            start, end = (_seconds((ticks + i).astype("datetime64[M]")) for i in (0, 1))
            last_day = end - DAY + self.offset % DAY
            return np.minimum(start + self.offset, last_day) if self.offset >= 0 else last_day
        return ticks

    def spell(self, positions: Any) -> list[Any]:
        times = self.times(np.atleast_1d(positions))
        if self.unit == "number":
            return [int(time) for time in times]
        is_daily = self.seconds >= DAY and not (self.times(np.arange(1)) % DAY).any()
        texts = np.datetime_as_string(times.astype("datetime64[s]"), "D" if is_daily else "s")
        return [str(text) for text in texts]

    @property
    def seconds(self) -> float:
        return self.step * {"second": 1, "weekday": DAY, "month": YEAR / 12, "number": 0}[self.unit]

    @property
    def season(self) -> int | None:
        """The steps in the shortest cycle of the calendar that is longer than one step."""
        if self.unit == "number":
            return None
        if self.unit == "weekday":
            return 5
        steps = (period / self.seconds for period in _CYCLES.values())
        return next((round(n) for n in steps if n > 1.5 and abs(n - round(n)) < 0.2), None)

    def cycles(self, steps: int) -> list[str]:
        """The cycles that a series this long samples several times each, and goes round twice."""
        span = steps * self.seconds
        return [name for name, period in _CYCLES.items() if 2 * self.seconds < period < span / 1.9]

    @staticmethod
    def periods(cycles: tuple[str, ...]) -> list[float]:
        """In seconds."""
        return [_CYCLES[name] for name in cycles]

    def calendar(self, positions: Ticks, cycles: tuple[str, ...]) -> NDArray[np.float64]:
        """For each position, the sine and cosine of its phase in each cycle."""
        turns = self.times(positions)[:, None] / np.array(self.periods(cycles))[None]
        waves = np.stack([np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)], axis=-1)
        return waves.reshape(len(positions), 2 * len(cycles))

    def describe(self) -> str:
        size, unit = self.step, {"number": "step"}.get(self.unit, self.unit)
        larger = {
            "second": {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60},
            "month": {"year": 12},
        }
        for name, length in larger.get(self.unit, {}).items():
            if size % length == 0:
                size, unit = size // length, name
                break
        return f"every {unit}" if size == 1 else f"every {counted(size, unit)}"


def _seconds(dates: Any) -> Ticks:
    seconds: Ticks = dates.astype("datetime64[s]").astype(np.int64)
    return seconds


def _ticks(unit: Unit, times: Ticks) -> Ticks:
    dates = times.astype("datetime64[s]")
    if unit == "weekday":
        return np.busday_count(_MONDAY, dates.astype("datetime64[D]")).astype(np.int64)
    return dates.astype("datetime64[M]").astype(np.int64) if unit == "month" else times


def has_weekend(times: Ticks) -> bool:
    return not np.is_busday(times.astype("datetime64[s]").astype("datetime64[D]")).all()


def _commonest(values: Ticks) -> int:
    return int(pd.Series(values).mode().iloc[0])


def infer_frequency(times: Ticks, are_dates: bool) -> Frequency:
    """The grid with the commonest step between these sorted, distinct times."""
    usual, dates = _commonest(np.diff(times)), times.astype("datetime64[s]")
    unit: Unit = "second" if are_dates else "number"
    offset = 0
    if are_dates and usual >= 28 * DAY:
        months = dates.astype("datetime64[M]")
        into, before_end = (times - _seconds(months + np.timedelta64(n, "M")) for n in (0, 1))
        fits = {
            offset: np.mean(side == offset)
            for side in (into, before_end)
            for offset in [_commonest(side)]
        }
        if len(np.unique(months)) == len(times) and max(fits.values()) > 0.5:
            unit, offset = "month", max(fits, key=fits.__getitem__)
    elif are_dates and usual == DAY and np.ptp(times) > 2 * WEEK and not has_weekend(times):
        unit, offset = "weekday", _commonest(times % DAY)
    ticks = _ticks(unit, times)
    step = max(1, _commonest(np.diff(ticks)))
    return Frequency(unit, step, _commonest(ticks % step), offset)
