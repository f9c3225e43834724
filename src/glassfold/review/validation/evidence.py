"""Defines a report's findings, and the significance tests and interval estimates behind them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, final

import numpy as np
import scipy  # its `special` is loaded on first use, and its `stats` would take a second

from glassfold.ndarrays import Floats

ALPHA = 0.01  # each check's chance of a false finding, over all its comparisons
_MIN_EFFECTIVE_ROWS = 30  # of a series, however autocorrelated it is
_Z_95 = 1.959963984540054
Severity: TypeAlias = Literal["high", "medium", "low"]
SEVERITIES: tuple[Severity, ...] = ("high", "medium", "low")
# The least size of a change that is high, medium and low. The first two are credit scoring's usual
# limits for a population stability index, and serve for a relative change too.
LARGE_CHANGE, MODERATE_CHANGE, LEAST_CHANGE = 0.25, 0.1, 0.01


@final
@dataclass(frozen=True)
class Finding:
    kind: str
    columns: list[str]
    message: str
    severity: Severity

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def as_dicts(findings: list[Finding]) -> list[dict[str, Any]]:
    return [finding.to_dict() for finding in worst_first(findings)]


def describe_findings(findings: Iterable[dict[str, Any]]) -> str:
    return "\n".join(f"{finding['severity']}: {finding['message']}" for finding in findings)


def grade(size: float) -> Severity | None:
    """Return the severity of a change that is beyond chance.

    >>> [grade(size) for size in (0.001, 0.09, 0.1, 0.3)]
    [None, 'low', 'medium', 'high']
    """
    steps = zip(SEVERITIES, (LARGE_CHANGE, MODERATE_CHANGE, LEAST_CHANGE), strict=True)
    return next((severity for severity, least in steps if size >= least), None)


def is_beyond_chance(p: Any, comparisons: float = 1) -> Any:
    """Tell whether a p-value is significant after Bonferroni's correction."""
    return p * comparisons < ALPHA


def normal_p_value(z: Any) -> Any:
    """Return the one-sided p-value of a z-score."""
    return scipy.special.ndtr(-z)


def binomial_p_value(count: int, rows: int, chance: float) -> float:
    """Return the exact two-sided p-value of `count` events in `rows` trials."""
    at_least = scipy.special.bdtrc(count - 1, rows, chance) if count else 1.0
    return 2 * min(scipy.special.bdtr(count, rows, chance), at_least)


def fisher_p_value(high: tuple[float, float], low: tuple[float, float]) -> float:
    """Return the one-sided p-value that one share exceeds another. Each comes with its rows."""
    (ones, rows), (more, others) = ((round(share * n), round(n)) for share, n in (high, low))
    return hypergeometric_tail(ones, rows + others, ones + more, rows)


def hypergeometric_tail(least: int, rows: int, marked: int, drawn: int) -> float:
    """Return the chance that at least `least` of the rows drawn at random are marked ones."""

    def log_ways(count: int, chosen: Any) -> Any:
        return -np.log(count + 1) - scipy.special.betaln(count - chosen + 1, chosen + 1)

    hits = np.arange(max(least, 0, drawn + marked - rows), min(marked, drawn) + 1)
    ways = log_ways(marked, hits) + log_ways(rows - marked, drawn - hits)
    return min(1.0, float(np.exp(ways - log_ways(rows, drawn)).sum()))


def wilson_interval(share: Any, rows: Any, z: float = _Z_95) -> tuple[Any, Any]:
    spread = z**2 / rows
    middle = (share + spread / 2) / (1 + spread)
    half = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return np.maximum(middle - half, 0), np.minimum(middle + half, 1)


class Estimate(NamedTuple):
    """A mean with its 95% interval. With weights, `rows` is Kish's effective sample size."""

    value: float
    low: float
    high: float
    rows: float
    error: float  # the standard error

    @staticmethod
    def of(values: np.ndarray, weights: Floats | None = None) -> "Estimate | None":
        """Estimate the mean of numbers, or the share of booleans. Return None if there are none."""
        if not len(values):
            return None
        weights = np.ones(len(values)) if weights is None else weights
        rows, mean = weights.sum() ** 2 / (weights @ weights), np.average(values, weights=weights)
        variance = np.average((values - mean) ** 2, weights=weights)
        error = math.sqrt(variance / (rows - 1)) if rows > 1.01 else math.inf
        half = error * scipy.special.stdtrit(max(rows - 1, 1), 0.975)
        low, high = (
            wilson_interval(mean, rows) if values.dtype == bool else (mean - half, mean + half)
        )
        return Estimate(*map(float, (mean, low, high, rows, error)))


def effective_sample_ratio(values: Floats, is_series: bool) -> float:
    """Return how many independent rows each row is worth: under 1 in an autocorrelated series."""
    if not is_series or len(present := values[~np.isnan(values)]) < 3 or not np.ptp(present):
        return 1.0
    centred = present - present.mean()
    correlation = max(0.0, float(centred[1:] @ centred[:-1] / (centred @ centred)))
    return min(1.0, max((1 - correlation) / (1 + correlation), _MIN_EFFECTIVE_ROWS / len(present)))


def percent(share: float) -> str:
    """Format a share as a percentage, with enough digits to tell it from 0% and 100%.

    >>> [percent(share) for share in (0, 0.00004, 0.034, 0.5, 0.9996, 1)]
    ['0%', '0.004%', '3.4%', '50%', '99.96%', '100%']
    """
    rest = min(abs(share), abs(1 - share))
    digits = 0 if not 0 < rest < 0.0995 else max(1, -math.floor(math.log10(100 * rest)))
    return f"{share:.{min(digits, 6)}%}".replace("-", "−")
