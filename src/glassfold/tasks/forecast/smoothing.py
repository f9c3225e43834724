"""The exponential smoothing baseline: statsmodels' additive Holt-Winters with a damped trend."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.forecast.origins import Origins

_FEWEST_STEPS, _MOST_STEPS, _MOST_SEASONS = 10, 200, 8  # to fit to


def smoothed(origins: Origins) -> Floats:
    """Each series is fitted before its first origin. The origins are in order."""
    layout, found = origins.layout, []
    owners, firsts = np.unique(origins.owners, return_index=True)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):  # it may not converge
        for owner, lengths in zip(owners, np.split(origins.lengths, firsts[1:]), strict=True):
            ys = origins.stack.targets(owner) - layout.readings[0].origin
            found.append(_holt_winters(ys, lengths, (*layout.seasons, 1)[0], layout.horizon))
    return np.vstack(found)


def _holt_winters(ys: Floats, lengths: Ints, season: int, horizon: int) -> Floats:
    from statsmodels.tsa.holtwinters import ExponentialSmoothing  # slow to import

    first = max(0, lengths[0] - max(_MOST_STEPS, _MOST_SEASONS * season))
    ys, lengths, ahead = ys[first : lengths[-1]], lengths - first, np.arange(horizon)
    naive = np.repeat(ys[lengths - 1, None], horizon, axis=1)
    if lengths[0] < _FEWEST_STEPS or not (scale := ys[: lengths[0]].std()):
        return naive
    ys, is_seasonal = ys / scale, season > 1 and int(lengths[0]) >= max(2 * season, season + 10)
    form = {"trend": "add", "damped_trend": True, "seasonal": "add" if is_seasonal else None}
    form |= {"seasonal_periods": season} if is_seasonal else {}
    model = ExponentialSmoothing(ys[: lengths[0]], **form, initialization_method="heuristic")
    fitted = model.fit(use_brute=False).params
    starts = ["initial_level", "initial_trend"]
    rates = ["smoothing_level", "smoothing_trend", "damping_trend"]
    initial = {name: fitted[name] for name in starts}
    initial |= {"initial_seasonal": fitted["initial_seasons"]} if is_seasonal else {}
    states = ExponentialSmoothing(ys, **form, initialization_method="known", **initial).fit(
        **{name: fitted[name] for name in rates + ["smoothing_seasonal"] * is_seasonal},
        optimized=False,
    )
    damping, last = np.cumsum(fitted["damping_trend"] ** (ahead + 1)), lengths[:, None] - 1
    found = states.level[last] + damping[None] * states.trend[last]
    if is_seasonal:
        found += states.season[last + 1 - season + ahead[None] % season]
    return np.where(np.isfinite(found), scale * found, naive)
