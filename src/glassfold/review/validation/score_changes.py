"""Judges whether a score has got worse: on new rows since testing, or from one model to another."""

from typing import Any

import numpy as np
import scipy

from glassfold.ndarrays import Floats
from glassfold.review.evaluation import RATES, Evaluation, spelt, title_of
from glassfold.review.scores import FEWEST_ROWS
from glassfold.review.validation.evidence import Finding, Severity, grade, is_beyond_chance


def grade_loss(
    metric: str, before: float, after: float, error: float, ys: Any, comparisons: int = 1
) -> Severity | None:
    """Return how severe a score's worsening is, or None if it is slight or may be chance.

    `error` is the difference's standard error, as estimated on rows with the targets `ys`. The size
    is the share of the Gini that is lost, or the share by which the errors grow.
    """
    lost = (before - after) * (1 if metric in RATES else -1)
    whole = {"auc": before - 0.5, "accuracy": 1 - before}.get(metric, before)
    # An AUC is known only as well as its rarer class is.
    rows = np.bincount(ys[ys >= 0]).min() if metric == "auc" else len(ys)
    p = scipy.special.stdtr(rows - 1, -lost / max(error, 1e-12))
    return grade(lost / max(whole, 1e-12)) if is_beyond_chance(p, comparisons) else None


def decline_findings(
    tested: Evaluation, metrics: dict[str, float], draws: Floats, ys: Any
) -> list[Finding]:
    """Return a finding if the main score is worse than it was on the test rows.

    `draws` are its bootstrap resamples on the new rows, whose targets are `ys`. The test rows are
    gone, so their score is taken to vary as that of equally many new rows would.
    """
    tested, main = tested.unseen or tested, next(iter(metrics))
    if min(tested.rows, len(ys)) < FEWEST_ROWS or main not in tested.metrics:
        return []
    before, after = tested.metrics[main], metrics[main]
    error = np.nanstd(draws, ddof=1) * np.sqrt(1 + len(ys) / tested.rows)
    if not (severity := grade_loss(main, before, after, float(error), ys)):
        return []
    message = (
        f"The model's {title_of(main)} has {'fallen' if after < before else 'risen'} to "
        f"{spelt(main, after)}, from {spelt(main, before)} on its test rows."
    )
    return [Finding("performance", [], message, severity)]
