"""Time zones. Times are in seconds since 1970, in UTC or as a local clock shows them."""

import zoneinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from glassfold.ndarrays import Floats

Ticks = NDArray[np.int64]


class Stamps(NamedTuple):
    """Times as they are written, and each one's offset from UTC in seconds (NaN if not given)."""

    shown: Ticks
    ahead: Floats

    def utc(self, zone: str | None) -> Ticks:
        """Convert the times to UTC. A time with no offset is taken to be in `zone`."""
        usual = utc_offsets(self.shown - utc_offsets(self.shown, zone), zone)
        return self.shown - np.where(np.isnan(self.ahead), usual, self.ahead).astype(np.int64)

    def zone(self, typed: pd.Series | None) -> str | None:
        """Infer the time zone of these times, or return None if they show none.

        The zone in the dtype of the data frame column `typed` comes first. Next is a zone whose
        daylight saving matches the times' UTC offsets. Last is the latest offset, such as "+01:00".
        """
        names = zoneinfo.available_timezones() - {"UTC"} if np.isfinite(self.ahead).any() else ()
        if typed is not None and (named := str(getattr(typed.dtype, "tz", None))) in names:
            return named
        offsets = pd.Series(self.ahead, self.utc(None)).dropna().sort_index()
        if not offsets.any():
            return None
        edges = offsets[(offsets != offsets.shift()) | (offsets != offsets.shift(-1))]
        for name in sorted(names) if offsets.nunique() > 1 else []:
            if np.array_equal(utc_offsets(edges.index, name), edges):
                return name
        hours, minutes = divmod(int(abs(offsets.iloc[-1])) // 60, 60)
        return f"{'-' if offsets.iloc[-1] < 0 else '+'}{hours:02}:{minutes:02}"


def utc_offsets(times: ArrayLike, zone: str | None) -> Ticks:
    """Return the zone's offset from UTC, in seconds, at each of these UTC times."""
    utc = np.asarray(times, np.int64)
    if zone is None:
        return np.zeros_like(utc)
    clocks = pd.DatetimeIndex(utc.astype("M8[s]"), tz="UTC").tz_convert(zone).tz_localize(None)
    return to_seconds(clocks.to_numpy()) - utc


def to_seconds(dates: np.ndarray) -> Ticks:
    return dates.astype("M8[s]").astype(np.int64)
