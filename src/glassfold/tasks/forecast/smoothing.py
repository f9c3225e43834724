"""The exponential smoothing baseline: statsmodels' additive Holt-Winters with a damped trend."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.forecast.origins import Origins, SeriesStack

_FEWEST_STEPS, _MOST_STEPS, _MOST_SEASONS = 10, 200, 8  # to fit to
_RATES = "smoothing_level", "smoothing_trend", "damping_trend", "smoothing_seasonal"
# The rates, and then the level, the trend and any season before some step. Empty if none fits.
Smoother = tuple[float, ...]


class _States(NamedTuple):
    """The Holt-Winters level and trend before each step, and the seasonal effect on that step."""

    level: Floats
    trend: Floats
    season: Floats  # empty if there is none


def forecast_by_smoothing(origins: Origins, saved: Mapping[int, Smoother]) -> Floats:
    """Forecast by exponential smoothing from each origin. The origins must be sorted by series.

    Each series is fitted on the steps before its first origin. If `saved` has fitted parameters for
    its index, those are used instead, from the series' first step.
    """
    layout, forecasts = origins.layout, []
    owners, firsts = np.unique(origins.owners, return_index=True)
    with _quietly():
        for owner, lengths in zip(owners, np.split(origins.lengths, firsts[1:]), strict=True):
            ys, season = _targets(origins.stack, owner)
            forecasts.append(
                _holt_winters(ys, lengths, season, layout.horizon, saved.get(owner, ()))
            )
    return np.vstack(forecasts)


def smoother_for_last(stack: SeriesStack, owner: int, steps: int) -> Smoother:
    """Fit Holt-Winters to series number `owner`, and return its smoothing parameters and state.

    The state (level, trend and season) is taken `steps` steps before the series ends. It summarises
    the earlier steps, which a model file does not keep.
    """
    ys, season = _targets(stack, owner)
    ys = ys[-max(_most_steps(season), steps) :]
    with _quietly():
        if (first := len(ys) - steps) <= 0 or not (smoother := _fit(ys, season)):
            return ()
        states, period = _run(smoother, ys), len(smoother) - len(_RATES) - 2
    state = [states.level[first], states.trend[first], *states.season[first : first + period]]
    return (*smoother[: len(_RATES)], *map(float, state)) if np.isfinite(state).all() else ()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):  # it may not converge
        yield


def _targets(stack: SeriesStack, owner: int) -> tuple[Floats, int]:
    return stack.targets(owner) - stack.layout.readings[0].origin, (*stack.layout.seasons, 1)[0]


def _most_steps(season: int) -> int:
    return max(_MOST_STEPS, _MOST_SEASONS * season)


def _holt_winters(
    ys: Floats, lengths: Ints, season: int, horizon: int, saved: Smoother = ()
) -> Floats:
    first = 0 if saved else max(0, lengths[0] - _most_steps(season))
    ys, lengths, ahead = ys[first : lengths[-1]], lengths - first, np.arange(horizon)
    naive = np.repeat(ys[lengths - 1, None], horizon, axis=1)
    if not (smoother := saved or _fit(ys[: lengths[0]], season)):
        return naive
    states, at = _run(smoother, ys), lengths[:, None]
    forecasts = states.level[at] + np.cumsum(smoother[2] ** (ahead + 1))[None] * states.trend[at]
    if len(states.season):
        forecasts += states.season[at + ahead[None] % season]
    return np.where(np.isfinite(forecasts), forecasts, naive)


def _model(ys: Floats, season: int, **initial: Any) -> Any:
    from statsmodels.tsa.holtwinters import ExponentialSmoothing  # slow to import

    seasonal = {"seasonal": "add", "seasonal_periods": season} if season > 1 else {}
    return ExponentialSmoothing(ys, trend="add", damped_trend=True, **seasonal, **initial)


def _fit(ys: Floats, season: int) -> Smoother:
    if len(ys) < _FEWEST_STEPS or not (scale := ys.std()):
        return ()
    season = season if len(ys) >= max(2 * season, season + 10) else 1
    model = _model(ys / scale, season, initialization_method="heuristic")
    fitted = model.fit(use_brute=False).params
    rates = np.nan_to_num([fitted[name] for name in _RATES])  # no season has no rate
    state = np.hstack([fitted["initial_level"], fitted["initial_trend"], fitted["initial_seasons"]])
    return tuple(np.append(rates, scale * state).tolist())


def _run(smoother: Smoother, ys: Floats) -> _States:
    level, trend, *season = smoother[len(_RATES) :]
    initial: dict[str, Any] = {"initial_level": level, "initial_trend": trend}
    initial |= {"initial_seasonal": season} if season else {}
    rates = dict(zip(_RATES[: 3 + bool(season)], smoother, strict=False))
    model = _model(ys, len(season), initialization_method="known", **initial)
    fitted = model.fit(**rates, optimized=False)
    seasons = np.append(season, fitted.season) if season else np.zeros(0)
    return _States(np.append(level, fitted.level), np.append(trend, fitted.trend), seasons)
