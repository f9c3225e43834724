"""Backtests: forecasts made from several past dates (forecast origins), and their errors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.data.schema.placing import Name, format_series_name
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.forecast.origins import Origins, SeriesStack

MOST_FORECASTS = 500_000
_FEWEST_ORIGINS, _WORST = 256, 5


def thin_origins(origins: Origins, most: int = MOST_FORECASTS) -> Origins:
    """Subsample the forecast origins, so that about `most` values are forecast in all.

    Each series keeps its first origin, and evenly spaced ones after it.
    """
    wanted = max(_FEWEST_ORIGINS, most // origins.layout.horizon)
    if len(origins) <= wanted:
        return origins
    ranks = pd.Series(origins.owners).groupby(origins.owners).cumcount().to_numpy()
    # A step that is no whole number does not meet the same point of a season each time.
    step = len(origins) / wanted + (np.sqrt(5) - 2)
    return origins[ranks % step < 1]


def keep_whole_horizons(scored: Origins) -> Origins:
    """Drop the forecast origins that are too near their series' end to score every step ahead.

    Each series keeps its first origin even so.
    """
    positions = pd.Series(scored.positions).groupby(scored.owners)
    last = np.maximum(
        positions.transform("max") + 1 - scored.layout.horizon, positions.transform("min")
    )
    return scored[scored.positions <= np.asarray(last)]


def naive_errors(stack: SeriesStack, stops: np.ndarray | None = None) -> list[float | None]:
    """Return each series' mean absolute error under the seasonal naive forecast, to scale MASE.

    Only the steps before the series' position in `stops` count. A constant series gives None.
    """
    scales = []
    for owner, length in enumerate((stack.stops if stops is None else stops) - stack.starts):
        ys = stack.targets(owner, filled=False)[:length]
        lag = next((season for season in stack.layout.seasons[:1] if season < length), 1)
        changes = np.abs(ys[lag:] - ys[:-lag])
        changes = changes[~np.isnan(changes)]
        scales.append(float(changes.mean()) if changes.any() else None)
    return scales


@final
@dataclass(frozen=True, eq=False)
class BacktestScorer:
    """Scores forecasts as in the M4 competition (Makridakis et al., 2020).

    sMAPE and MASE are taken for each series, and then averaged. RMSE and coverage are over all the
    forecasts.
    """

    naive: Mapping[Name, float | None]
    is_non_negative: bool
    is_squared: bool = False  # whether the mean is forecast, and not the median

    def sums(self, origins: Origins, guesses: Floats, held: Bools | None = None) -> "ErrorSums":
        """Sum the forecast errors by series and step. The `origins` must be sorted by series.

        `held` marks the true values that lay within their prediction intervals.
        """
        zero, truths = origins.layout.readings[0].origin, origins.truths()
        guesses = np.maximum(guesses, 0) if self.is_non_negative else guesses
        is_known = ~np.isnan(truths)
        errors = np.where(is_known, np.abs(guesses - truths), 0)
        sizes = np.abs(guesses + zero) + np.abs(truths + zero)
        by_kind = {"count": is_known, "smape": 200 * errors / np.where(errors > 0, sizes, 1)}
        by_kind |= {"absolute": errors, "squared": errors**2}
        by_kind |= {} if held is None else {"held": held & is_known}
        owners, firsts = np.unique(origins.owners, return_index=True)
        names = [origins.stack.names[owner] for owner in owners]
        totals = {
            key: np.add.reduceat(values.astype(float), firsts) for key, values in by_kind.items()
        }
        return ErrorSums(names, np.array([self.naive.get(name) for name in names], float), totals)

    def overall(self, origins: Origins, guesses: Floats) -> float:
        """Return one error score for these forecasts, for model selection. Lower is better."""
        sums = self.sums(origins, guesses)
        scores = sums.scores()
        if self.is_squared and "mase" in scores:  # a count's variance grows with its mean
            squares, counts = (sums.totals[key].sum(1) for key in ("squared", "count"))
            return float(np.nanmean(squares / np.maximum(counts, 1) / sums.naive))
        return float(np.sqrt(scores["smape"] * scores.get("mase", scores["smape"])))


@final
@dataclass(frozen=True, eq=False)
class ErrorSums:
    """A backtest's summed errors: for each kind of error, an array of series × steps ahead."""

    names: list[Name]
    naive: Floats
    totals: dict[str, Floats]

    def scores(self, series: Any = slice(None), steps: Any = slice(None)) -> dict[str, float]:
        sums = {key: total[series, steps].sum(1) for key, total in self.totals.items()}
        counts = np.where(sums["count"] > 0, sums["count"], np.nan)
        scaled = sums["absolute"] / counts / self.naive[series]
        scores = {"smape": np.nanmean(sums["smape"] / counts)}
        scores |= {"mase": np.nanmean(scaled)} if np.isfinite(scaled).any() else {}
        scores |= {"rmse": np.sqrt(sums["squared"].sum() / np.nansum(counts))}
        scores |= {"coverage": sums["held"].sum() / np.nansum(counts)} if "held" in sums else {}
        return {metric: float(score) for metric, score in scores.items()}

    def by_step(self) -> list[dict[str, float]]:
        steps = np.flatnonzero(self.totals["count"].any(0)).tolist()
        return [{"step": i + 1, **self.scores(steps=slice(i, i + 1))} for i in steps]

    def worst(self) -> list[int]:
        """Return the indices of the series with the highest MASE. Those with no MASE rank last."""
        means = self.totals["absolute"].sum(1) / np.maximum(self.totals["count"].sum(1), 1)
        return np.argsort(-means / self.naive, kind="stable")[:_WORST].tolist()

    def worst_series(self) -> list[dict[str, Any]]:
        named = (i for i in self.worst() if self.names[i])
        return [
            {"series": format_series_name(self.names[i]), **self.scores(slice(i, i + 1))}
            for i in named
        ]
