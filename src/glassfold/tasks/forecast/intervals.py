"""Sizes forecast intervals by split conformal prediction (Lei et al., 2018) on backtests."""

import math
from dataclasses import replace

import numpy as np
import scipy

from glassfold.core.term import Network
from glassfold.ndarrays import Floats
from glassfold.tasks.forecast.networks.linear import sample_origins
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.scaling import TargetScaling
from glassfold.tasks.forecast.windowed import COVERAGE, Windowed

_ORIGINS_CUT_SHORT = 512


def calibrate_intervals(task: Windowed, net: Network, origins: Origins) -> Windowed:
    """Return the task with the half-width of its prediction interval fitted for each step ahead.

    The widths never shrink further ahead. Short series get wider intervals, by a factor that is
    measured by forecasting from only the last steps of longer ones.
    """

    def errors_at(subset: Origins) -> Floats:
        scaling = task.scaling or TargetScaling(None)
        errors = np.abs(scaling.forward(subset.forecasts(net)) - scaling.forward(subset.truths()))
        return errors if task.scaling is None else errors / scaling.units_at(subset)[:, None]

    errors = errors_at(origins)
    counts = np.maximum(np.isfinite(errors).sum(0), 1e-9)
    margins = scipy.optimize.isotonic_regression(
        [*map(_conformal_margin, errors.T)], weights=counts
    ).x
    widenings, usual = [], max(1, int(min(task.window, np.quantile(origins.lengths, 0.25))))
    edges = {task.needed, *(2**n for n in range(usual.bit_length())), *task.layout.seasons}
    for length in sorted(n for n in edges if task.needed <= n < usual and margins.any()):
        short = replace(sample_origins(origins, _ORIGINS_CUT_SHORT, 0), most=length)
        factor = _conformal_margin(
            (errors_at(short) / np.maximum(margins, margins[-1] / 1e3)[None]).ravel()
        )
        widenings.append((length, max(1.0, factor)))
    widenings += [(usual, 1.0)] * bool(widenings)
    return replace(task, margins=tuple(margins.tolist()), widenings=tuple(widenings))


def _conformal_margin(errors: Floats) -> float:
    """Return the conformal quantile of past errors, which bounds a new error at rate `COVERAGE`.

    With fewer than nine errors even the largest is exceeded too often. The result is then at least
    Student's prediction interval, which is exact for normal errors around zero.
    """
    if not (count := len(known := np.sort(errors[~np.isnan(errors)]))):
        return 0.0
    if (rank := math.ceil(COVERAGE * (count + 1))) <= count:
        return float(known[rank - 1])
    student = scipy.special.stdtrit(count, (1 + COVERAGE) / 2) * np.sqrt(np.mean(known**2))
    return float(max(known[-1], student))
