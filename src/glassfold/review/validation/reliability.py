"""Checks that probabilities and intervals are calibrated, and tabulates bands and thresholds."""

from typing import NamedTuple

import numpy as np

from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.errors import counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.validation.evidence import (
    Estimate,
    Finding,
    binomial_p_value,
    effective_sample_ratio,
    is_beyond_chance,
    percent,
)

LEAST_GAP, LARGE_GAP = 0.05, 0.15  # between a stated chance and how often the event happens
_BINS, _ROWS_PER_BIN, _LEAST_SHORTFALL = 10, 20, 0.03
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Bin(NamedTuple):
    stated: float
    happened: Estimate
    rows: int
    weight: float
    ends: tuple[float, float]  # its least and greatest stated chance


class ScoreBand(NamedTuple):
    """A bin, with the shares of all the events and non-events that lie in it or above it."""

    bin: Bin
    events: float
    others: float


class Calibration(NamedTuple):
    event: str  # what the chances are of
    bins: list[Bin]  # of about equal size, by the stated chance
    overall: Bin

    @property
    def bands(self) -> list[ScoreBand]:
        """The bins from the highest chance down, or none if the event always or never happened."""
        bins = self.bins[::-1]
        shares, weights = np.array([(one.happened.value, one.weight) for one in bins]).T
        events, others = (np.cumsum(each * weights) for each in (shares, 1 - shares))
        if not (events[-1] and others[-1]):
            return []
        return [*map(ScoreBand, bins, events / events[-1], others / others[-1])]


def measure_calibration(
    target: Classes, chances: Floats, truths: Ints, weights: Floats | None
) -> Calibration:
    """Compare predicted probabilities with observed frequencies, in bins (a reliability diagram).

    With two classes the probability is the positive class's, and otherwise the likeliest class's.
    """
    if target.outputs == 2 and (positive := target.positive_class) is not None:
        stated, happened, event = (
            chances[:, positive],
            truths == positive,
            repr(target.labels[positive]),
        )
    else:
        stated, happened, event = chances.max(1), truths == chances.argmax(1), "being right"
    weights = np.ones(len(stated)) if weights is None else weights
    count = int(np.clip(len(stated) // _ROWS_PER_BIN, 1, _BINS))
    bins = np.quantile(stated, np.linspace(0, 1, count + 1)[1:-1]).searchsorted(stated)

    def bin_of(rows: Bools) -> Bin:
        share = Estimate.of(happened[rows], weights[rows])
        assert share is not None
        mean = float(np.average(stated[rows], weights=weights[rows]))
        ends = float(stated[rows].min()), float(stated[rows].max())
        return Bin(mean, share, int(rows.sum()), float(weights[rows].sum()), ends)

    return Calibration(
        event, [bin_of(bins == index) for index in np.unique(bins)], bin_of(bins >= 0)
    )


def _p(group: Bin) -> float:
    rows = round(group.happened.rows)
    return binomial_p_value(round(group.happened.value * rows), rows, group.stated)


def calibration_findings(calibration: Calibration) -> list[Finding]:
    def gap(one: Bin) -> float:
        return abs(one.stated - one.happened.value)

    each = [calibration.overall, *calibration.bins]
    off = [one for one in each if gap(one) >= LEAST_GAP and is_beyond_chance(_p(one), len(each))]
    if not off:
        return []
    worst = max(off, key=gap)
    which = (
        "Over all the rows"
        if worst is calibration.overall
        else "In the group of rows that is furthest off"
    )
    message = (
        f"The model's stated chances are off. {which}, it puts the chance of {calibration.event} "
        f"at {percent(worst.stated)} on average, and that came true for "
        f"{percent(worst.happened.value)}."
    )
    return [Finding("calibration", [], message, "medium" if gap(worst) >= LARGE_GAP else "low")]


class Threshold(NamedTuple):
    """The confusion matrix at one decision threshold.

    Each count is a sum of row weights, which are scaled to a mean of 1.
    """

    value: float
    is_chosen: bool
    true_positives: float
    false_positives: float
    false_negatives: float
    true_negatives: float


def tabulate_thresholds(
    target: Classes, chances: Floats, truths: Ints, picks: Ints, weights: Floats | None
) -> list[Threshold]:
    if target.outputs > 2 or (positive := target.positive_class) is None:
        return []
    chosen, is_positive = target.threshold or 0.5, truths == positive

    def at(value: float) -> Threshold:
        is_predicted = picks == positive if value == chosen else chances[:, positive] > value
        counts = np.bincount(
            np.where(truths == UNSEEN, 4, 2 * ~is_predicted + ~is_positive), weights, 4
        )[:4].tolist()
        return Threshold(value, value == chosen, *counts)

    return [*map(at, sorted({*_THRESHOLDS, chosen}))]


class Coverage(NamedTuple):
    promised: float
    held: Estimate
    independent: int  # the effective sample size
    width: float  # the median

    @staticmethod
    def of(
        truths: Floats, lower: Floats, upper: Floats, promised: float, is_series: bool
    ) -> "Coverage":
        is_held = (lower <= truths) & (truths <= upper)
        held, rows = (
            Estimate.of(is_held),
            max(1, round(len(truths) * effective_sample_ratio(is_held * 1.0, is_series))),
        )
        assert held is not None
        return Coverage(promised, held, rows, float(np.median(upper - lower)))


def coverage_findings(coverage: Coverage) -> list[Finding]:
    shortfall = coverage.promised - coverage.held.value
    p = binomial_p_value(
        round(coverage.held.value * coverage.independent), coverage.independent, coverage.promised
    )
    if shortfall < _LEAST_SHORTFALL or not is_beyond_chance(p):
        return []
    message = (
        f"The model's {percent(coverage.promised)} intervals are too narrow: they held the truth "
        f"in {percent(coverage.held.value)} of {counted(round(coverage.held.rows), 'row')}."
    )
    return [Finding("calibration", [], message, "medium" if shortfall >= LARGE_GAP else "low")]
