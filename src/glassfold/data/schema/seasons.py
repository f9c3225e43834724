"""Detects the seasonal periods of time series: the lags at which their values differ least."""

from collections.abc import Iterable

import numpy as np

from glassfold.data.schema.frequency import CYCLES, Frequency
from glassfold.ndarrays import Floats

LONGEST = 1000
_MOST_SERIES, _MOST_STEPS = 300, 20_000


def detect_seasons(
    series: Iterable[Floats], frequency: Frequency, given: int | None
) -> tuple[int, ...]:
    """Return the series' seasonal periods in steps: none, one, or a short one and a longer one.

    A `given` period is always kept. The calendar's period, such as 7 for daily data, is kept unless
    the series clearly repeat at a period that is not a multiple of it.
    """
    gaps, pairs = _variogram(sorted(series, key=len)[-_MOST_SERIES:])
    season, detected = given or frequency.season, _first_dip(gaps, pairs)
    if detected and frequency.seconds:  # a long season is found only to within a few steps
        steps = (period / frequency.seconds for period in CYCLES.values())
        detected = next((round(n) for n in steps if abs(detected - n) < 0.03 * n), detected)
    if detected and not given and (not season or (detected % season and detected < 20 * season)):
        season = detected
    if not season or season == 1:
        return ()
    for lag in range(2 * season, len(gaps) - season, season):
        dip = 1 - gaps[lag] / max(min(gaps[lag - season], gaps[lag + season]), 1e-9)
        if min(gaps[lag - season], gaps[lag + season]) > 1e-6 and dip > _chance_depth(
            lag, pairs[lag]
        ):
            return season, lag
    return (season, detected) if detected and detected > season and not given else (season,)


def _variogram(series: list[Floats]) -> tuple[Floats, Floats]:
    """Return the variogram: the mean squared difference of values that lie each lag apart.

    The series are detrended and standardised first. Each lag's count of pairs is returned too.
    """
    lags = min(3 * LONGEST // 2, len(series[-1]) // 2) + 1
    squares, pairs = np.zeros(lags), np.zeros(lags)
    for values in (one[-_MOST_STEPS:] for one in series if np.isfinite(one).sum() > 3):
        is_known, steps = np.isfinite(values), np.arange(len(values))
        x = np.clip(values[is_known], *np.quantile(values[is_known], [0.005, 0.995]))
        spread = x.std()
        x = x - np.polyval(np.polyfit(steps[is_known], x - x.mean(), 1), steps[is_known]) - x.mean()
        if x.std() <= 1e-6 * spread or not spread:
            continue
        full = np.zeros(len(values))
        full[is_known] = x / x.std()
        size, covered = 2 * len(values), slice(min(lags, len(values) // 2 + 1))
        mask, value, square = np.fft.rfft([is_known, full, full**2], size)
        squares[covered] += (
            2 * np.fft.irfft((mask.conj() * square).real - abs(value) ** 2, size)[covered]
        )
        pairs[covered] += np.fft.irfft(abs(mask) ** 2, size)[covered].round()
    return squares / np.maximum(pairs, 1), np.maximum(pairs, 1)


def _chance_depth(lag: int, pairs: float) -> float:
    """Return how deep a dip in the variogram could be at this lag by chance, with no season."""
    return max(0.08, 4.5 / np.sqrt(pairs), 1.3 * np.sqrt(lag / pairs))


def _first_dip(gaps: Floats, pairs: Floats) -> int | None:
    depths = {}
    for lag in range(2, 2 * (len(gaps) - 1) // 3 + 1):
        around = gaps[lag - lag // 2 : lag + lag // 2 + 1]
        if gaps[lag] == around.min() < around.mean():
            depths[lag] = 1 - gaps[lag] / around.mean()
    clear = {lag: depth for lag, depth in depths.items() if depth > _chance_depth(lag, pairs[lag])}
    return next((lag for lag, depth in clear.items() if depth > 0.7 * max(clear.values())), None)
