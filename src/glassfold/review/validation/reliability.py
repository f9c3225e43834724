"""Whether stated chances and intervals hold, and what other thresholds would decide."""

from typing import NamedTuple

import numpy as np

from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.errors import counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.validation.evidence import (
    Estimate,
    Finding,
    is_beyond_chance,
    p_of_count,
    percent,
    worth,
)

_BINS, _ROWS_PER_BIN, _LEAST_GAP, _LARGE_GAP, _LEAST_SHORTFALL = 10, 20, 0.05, 0.15, 0.03
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Bin(NamedTuple):
    stated: float
    happened: Estimate


class Calibration(NamedTuple):
    event: str  # what the chances are of
    bins: list[Bin]  # of about equal size, by the stated chance
    overall: Bin


def calibration(
    target: Classes, chances: Floats, truths: Ints, weights: Floats | None
) -> Calibration:
    """Of two classes, for the positive one; of more, for the likeliest."""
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
        return Bin(float(np.average(stated[rows], weights=weights[rows])), share)

    return Calibration(event, [bin_of(bins == own) for own in np.unique(bins)], bin_of(bins >= 0))


def _p(own: Bin) -> float:
    rows = round(own.happened.rows)
    return p_of_count(round(own.happened.value * rows), rows, own.stated)


def calibration_findings(own: Calibration) -> list[Finding]:
    def gap(one: Bin) -> float:
        return abs(one.stated - one.happened.value)

    each = [own.overall, *own.bins]
    off = [one for one in each if gap(one) >= _LEAST_GAP and is_beyond_chance(_p(one), len(each))]
    if not off:
        return []
    worst = max(off, key=gap)
    which = (
        "Over all the rows" if worst is own.overall else "In the group of rows that is furthest off"
    )
    said = (
        f"The model's stated chances are off. {which}, it puts the chance of {own.event} at "
        f"{percent(worst.stated)} on average, and that came true for "
        f"{percent(worst.happened.value)}."
    )
    return [Finding("calibration", [], said, "medium" if gap(worst) >= _LARGE_GAP else "low")]


class Threshold(NamedTuple):
    """The weight of each cell of the confusion matrix, where an average row has a weight of 1."""

    value: float
    is_chosen: bool
    true_positives: float
    false_positives: float
    false_negatives: float
    true_negatives: float


def thresholds(
    target: Classes, chances: Floats, truths: Ints, picks: Ints, weights: Floats | None
) -> list[Threshold]:
    if target.outputs > 2 or (positive := target.positive_class) is None:
        return []
    chosen, is_so = target.threshold or 0.5, truths == positive

    def at(value: float) -> Threshold:
        is_said = picks == positive if value == chosen else chances[:, positive] > value
        counts = np.bincount(np.where(truths == UNSEEN, 4, 2 * ~is_said + ~is_so), weights, 4)[
            :4
        ].tolist()
        return Threshold(value, value == chosen, *counts)

    return [*map(at, sorted({*_THRESHOLDS, chosen}))]


class Coverage(NamedTuple):
    promised: float
    held: Estimate
    independent: int  # how many independent rows they are worth
    width: float  # the median

    @staticmethod
    def of(
        truths: Floats, lower: Floats, upper: Floats, promised: float, is_series: bool
    ) -> "Coverage":
        is_held = (lower <= truths) & (truths <= upper)
        held, rows = (
            Estimate.of(is_held),
            max(1, round(len(truths) * worth(is_held * 1.0, is_series))),
        )
        assert held is not None
        return Coverage(promised, held, rows, float(np.median(upper - lower)))


def coverage_findings(own: Coverage) -> list[Finding]:
    shortfall = own.promised - own.held.value
    p = p_of_count(round(own.held.value * own.independent), own.independent, own.promised)
    if shortfall < _LEAST_SHORTFALL or not is_beyond_chance(p):
        return []
    said = (
        f"The model's {percent(own.promised)} intervals are too narrow: they held the truth in "
        f"{percent(own.held.value)} of {counted(round(own.held.rows), 'row')}."
    )
    return [Finding("calibration", [], said, "medium" if shortfall >= _LARGE_GAP else "low")]
