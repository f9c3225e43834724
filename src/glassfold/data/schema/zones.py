"""Time zones. Times are in seconds since 1970, in UTC or as a local clock shows them."""

import zoneinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from glassfold.ndarrays import Floats

Ticks = NDArray[np.int64]


class Stamps(NamedTuple):
    """Times as they are written, and how many seconds each is ahead of UTC: NaN if it is unsaid."""

    shown: Ticks
    ahead: Floats

    def utc(self, zone: str | None) -> Ticks:
        """A time with no offset of its own is taken to be in `zone`."""
        usual = ahead_of_utc(self.shown - ahead_of_utc(self.shown, zone), zone)
        return self.shown - np.where(np.isnan(self.ahead), usual, self.ahead).astype(np.int64)

    def zone(self, typed: pd.Series | None) -> str | None:
        """The zone that a frame's column names; or one that changes its clocks as these offsets
        do; or else the latest offset, as "+01:00"."""
        names = zoneinfo.available_timezones() - {"UTC"} if np.isfinite(self.ahead).any() else ()
        if typed is not None and (named := str(getattr(typed.dtype, "tz", None))) in names:
            return named
        said = pd.Series(self.ahead, self.utc(None)).dropna().sort_index()
        if not said.any():
            return None
        edges = said[(said != said.shift()) | (said != said.shift(-1))]
        for name in sorted(names) if said.nunique() > 1 else []:
            if np.array_equal(ahead_of_utc(edges.index, name), edges):
                return name
        hours, minutes = divmod(int(abs(said.iloc[-1])) // 60, 60)
        return f"{'-' if said.iloc[-1] < 0 else '+'}{hours:02}:{minutes:02}"


def ahead_of_utc(times: ArrayLike, zone: str | None) -> Ticks:
    """By how many seconds the zone's clocks are ahead at these times, which are in UTC."""
    utc = np.asarray(times, np.int64)
    if zone is None:
        return np.zeros_like(utc)
    clocks = pd.DatetimeIndex(utc.astype("M8[s]"), tz="UTC").tz_convert(zone).tz_localize(None)
    return seconds_of(clocks.to_numpy()) - utc


def seconds_of(dates: np.ndarray) -> Ticks:
    return dates.astype("M8[s]").astype(np.int64)
