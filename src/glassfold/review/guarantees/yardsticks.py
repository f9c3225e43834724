"""What a counterfactual needs to know of each column: its usual spread, a round step for it, and
which way it helps overall. All come from the typical rows that a model stores."""

from typing import NamedTuple

import numpy as np

from glassfold.data.schema.columns import DAY
from glassfold.ndarrays import Floats
from glassfold.review.guarantees.goals import Goal
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Space
from glassfold.verification.domain import ABSENT
from glassfold.verification.guarantees.descent import along

_STEPS_IN_A_SPREAD = 10  # at least
_ROWS_SWEPT, _VALUES_SWEPT, _COLUMNS_AT_ONCE = 64, 8, 16
_CLEAR_TREND = 0.2  # the mean correlation between a column's rank and the prediction


class Yardsticks(NamedTuple):
    """These have an entry for each field of a space."""

    spreads: Floats  # 0 for a category, and ∞ for a field that is not shown
    steps: Floats  # 0 where there is none
    directions: Floats  # 1 where a rise helps overall, −1 where a fall does, and otherwise 0


def yardsticks(model: ProofModel, space: Space, goal: Goal) -> Yardsticks:
    typical = model.space(None, None)
    spreads, steps, directions = (
        np.full(len(space.fields), np.inf),
        *np.zeros((2, len(space.fields))),
    )
    for places in space.columns.values():
        spreads[places] = _spread(space.fields[places[0]], typical.rows[:, places])
    # The series of a forecast may differ in size, and its lags may well pull different ways.
    if isinstance(model.task, Tabular):
        shown = [place for (place,) in space.columns.values()]
        steps[shown] = [_step(space.fields[i], spreads[i]) for i in shown]
        ordered = [i for i in shown if space.fields[i].has_order_at(space.rows[0, i])]
        for start in range(0, len(ordered), _COLUMNS_AT_ONCE):
            some = ordered[start : start + _COLUMNS_AT_ONCE]
            directions[some] = _directions(model, typical, goal, some)
    return Yardsticks(spreads, steps, directions)


def _spread(field: Field, typical: Floats) -> float:
    """Return a column's standard deviation, or its range if its typical values are all the same.
    It is at least 1 for whole numbers, and has two digits, so that it can be quoted."""
    if not field.scale:
        return 0.0
    values = typical[typical != ABSENT]
    spread = values.std() if len(np.unique(values)) > 1 else field.scale
    return float(f"{max(spread, field.variable.is_whole):.2g}")


def _step(field: Field, spread: float) -> float:
    """Return the largest round amount that is small beside a column's spread. A date moves by whole
    days, and a time by days, hours or minutes."""
    if not (most := spread / _STEPS_IN_A_SPREAD):
        return 0.0
    if field.seconds:
        sizes = [seconds / field.seconds for seconds in (60, 3600, DAY)]
    else:
        sizes = [float(f"{digit}e{int(np.floor(np.log10(most)))}") for digit in (1, 5)]
    fitting = [size for size in sizes if size <= most * (1 + 1e-9)]
    return max([float(field.variable.is_whole), *fitting])


def _directions(model: ProofModel, typical: Space, goal: Goal, places: list[int]) -> Floats:
    """Sweep each column over its typical values, in some typical rows, and return which way it
    brings the goal nearer. It is 0 if that differs from row to row, or along the sweep."""
    rows = typical.rows[:_ROWS_SWEPT]
    sweeps = [_swept_values(typical.fields[i], typical.rows[:, i]) for i in places]
    points = [along(rows, i, values) for i, values in zip(places, sweeps, strict=True)]
    directions = np.zeros(len(places))
    if not any(map(len, points)):
        return directions
    network = model.encoded_net(typical.encoders[0], goal.decides)
    gains = -goal.shortfall(network.run(typical.domain.tied(np.vstack(points))))
    for i, each in enumerate(np.split(gains, np.cumsum([*map(len, points)])[:-1])):
        if len(each):
            trend = _mean_correlation(each.reshape(len(rows), -1))
            directions[i] = np.sign(trend) * (abs(trend) >= _CLEAR_TREND)
    return directions


def _swept_values(field: Field, typical: Floats) -> Floats:
    """Return a few of a column's typical values, in order, or none if they have no order."""
    values = np.unique(typical[field.present.holds(typical)])
    if len(values) < 2:
        values = field.present.ends
    if len(values) < 2 or (field.labels and not field.is_flag):
        return values[:0]
    return values[np.unique(np.linspace(0, len(values) - 1, _VALUES_SWEPT).round().astype(int))]


def _mean_correlation(curves: Floats) -> float:
    """Return the correlation of a curve with its own index, averaged over the curves that vary."""
    ranks = np.arange(curves.shape[1]) - (curves.shape[1] - 1) / 2
    curves = curves[np.ptp(curves, axis=1) > 0]
    centred = curves - curves.mean(1, keepdims=True)
    each = centred @ ranks / (np.linalg.norm(centred, axis=1) * np.linalg.norm(ranks))
    return float(each.mean()) if len(each) else 0.0
