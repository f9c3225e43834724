"""The global linear forecast: one ridge regression for all series.

It is quick to fit, so its backtests also choose the window's length and the target's transform.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glassfold.ndarrays import Floats
from glassfold.tasks.forecast.backtests import BacktestScorer, thin_origins
from glassfold.tasks.forecast.layout import WindowLayout
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.scaling import TargetScaling

_MOST_ROWS, _MOST_SCORED = 30_000, 200_000  # origins to fit on, and forecasts to choose by
_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100)  # as shares of a column's mean sum of squares
_MULTIPLES, _LONG = (1, 2, 3, 6, 12), 600
_JUMP = 10  # a horizon is weighted down if its mean jump is over this many error units
_MIN_IMPROVEMENT = 1.005  # a longer window or a logarithm must win by this factor


class LinearFit(NamedTuple):
    layout: WindowLayout
    scaling: TargetScaling
    weights: Floats  # horizon × window


class WeightedExamples(NamedTuple):
    """The target's transformed past windows and future values, with a weight for each error.

    A future value that is unknown has the weight 0.
    """

    history: Floats
    ys: Floats
    weights: Floats

    @staticmethod
    def of(origins: Origins, history: Floats, scaling: TargetScaling) -> "WeightedExamples":
        history, ys = scaling.forward(history), scaling.forward(origins.truths())
        is_known, units = ~np.isnan(ys), scaling.units(history, origins.lengths, origins.layout.lag)
        ys = np.where(is_known, ys, history[:, -1:])
        jump = np.abs(ys - history[:, -1:]).mean(1) / _JUMP
        return WeightedExamples(history, ys, is_known / np.maximum(units, jump)[:, None])


def candidate_windows(layout: WindowLayout, longest: int) -> list[int]:
    """Return the window lengths to try: whole seasons that cover the horizon and fit the series."""
    season = max([1, *(length for length in layout.seasons if 2 * length <= longest)])
    least = season * -(-max(layout.horizon, layout.window, season + 1) // season)
    tried = {n * least for n in _MULTIPLES} | {n * season for n in _MULTIPLES[:3]}
    fitting = sorted(n for n in tried if least <= n <= min(_LONG, 0.8 * longest))
    return fitting or [max(layout.window, min(least, longest // 2))]


def sample_origins(origins: Origins, most: int, seed: int) -> Origins:
    return origins[np.sort(np.random.default_rng(seed).permutation(len(origins))[:most])]


def select_linear(
    training: Origins,
    validation: Origins,
    windows: Sequence[int],
    shifts: Sequence[float | None],
    errors: BacktestScorer,
    seed: int,
) -> LinearFit:
    """Fit ridge regressions for each window and transform, and return the best on validation."""
    best, least = None, np.inf
    training = sample_origins(training, _MOST_ROWS, seed)
    validation = thin_origins(validation, _MOST_SCORED)
    for shift in shifts:
        for window in windows:
            layout = replace(training.layout, window=window)
            train, held = training.under(layout), validation.under(layout)
            scaling = TargetScaling.fitted(
                shift, 1 + errors.is_squared, sample_origins(train, 2000, seed)
            )
            history = scaling.forward(held.history())
            level = history.mean(1, keepdims=True)
            score, weights = min(
                (
                    (errors.overall(held, scaling.backward(level + (history - level) @ w.T)), w)
                    for w in _fit_ridges(train, scaling)
                ),
                key=lambda pair: pair[0],
            )
            if best is None or _MIN_IMPROVEMENT * score < least:
                best, least = LinearFit(layout, scaling, weights), score
    assert best is not None
    return best


def seasonal_naive(layout: WindowLayout, lag: int) -> np.ndarray:
    """Return the window index that the seasonal naive forecast copies for each step ahead."""
    return layout.window - lag + np.arange(layout.horizon) % lag


def _fit_ridges(origins: Origins, scaling: TargetScaling) -> Iterator[Floats]:
    """Yield ridge regression weights for each penalty and each of two priors.

    One prior shrinks the forecast to the window's mean, the other to the seasonal naive forecast.
    """
    layout = origins.layout
    is_whole = np.concatenate([~np.isnan(part.truths()[:, -1]) for part in origins.in_parts()])
    gram, cross = np.zeros((layout.window,) * 2), np.zeros((layout.window, layout.horizon))
    for part in (origins[is_whole] if is_whole.any() else origins).in_parts():
        history, ys, weights = WeightedExamples.of(part, part.history(), scaling)
        level, weight = history.mean(1, keepdims=True), weights[:, :1]
        xs, ys = (history - level) * weight, (ys - level) * weight
        gram += xs.T @ xs
        cross += xs.T @ ys
    values, vectors = np.linalg.eigh(gram)
    naive = np.eye(layout.window)[:, seasonal_naive(layout, layout.lag)]
    for prior in (0 * naive, naive):
        projected = vectors.T @ (cross - gram @ prior)
        for penalty in _PENALTIES:
            shrunk = projected / (values + penalty * values.mean() + 1e-12)[:, None]
            yield (prior + vectors @ shrunk).T
