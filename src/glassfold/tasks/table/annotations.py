"""Adds intervals, reason codes, warning flags and id columns to a table's predictions."""

from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.values import Value
from glassfold.data.readers.cells import Cells
from glassfold.data.schema.targets import Classes, Target
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.features import MISSING
from glassfold.tasks.outputs import decisions, shortest_decimals
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Subject
from glassfold.tasks.table.intervals import ConformalIntervals
from glassfold.tasks.table.layout import Entries


def _extended(
    predictions: Predictions, details: dict[str, Any], columns: dict[str, Any]
) -> Predictions:
    return replace(
        predictions,
        _details={**predictions._details, **details},
        _after={**predictions._after, **columns},
    )


def with_intervals(
    predictions: Predictions,
    intervals: ConformalIntervals,
    xs: Value,
    ys: Floats,
    origin: float,
    coverage: float | None,
) -> Predictions:
    coverage = intervals.usual_coverage if coverage is None else float(coverage)
    lower, upper = (
        shortest_decimals(end, origin)
        for end in intervals.around(Entries.of(xs), ys[:, 0], coverage)
    )
    ends = {"lower": lower, "upper": upper}
    return _extended(predictions, ends | {"coverage": coverage}, ends)


def with_flags(predictions: Predictions, doubts: dict[str, Bools]) -> Predictions:
    flags: list[list[str]] = [[] for _ in range(len(predictions))]
    for name, where in doubts.items():
        for row in np.flatnonzero(where).tolist():
            flags[row].append(name)
    return _extended(
        predictions, {"flags": flags}, {"flags": ["; ".join(names) for names in flags]}
    )


def with_ids(predictions: Predictions, ids: dict[str, list[Any]]) -> Predictions:
    if not ids:
        return predictions
    taken = {"prediction", *predictions._after}
    columns = {name + " (id)" * (name in taken): values for name, values in ids.items()}
    rows = [dict(zip(ids, row, strict=True)) for row in zip(*ids.values(), strict=True)]
    return replace(predictions, _details={**predictions._details, "ids": rows}, _before=columns)


def with_reasons(
    predictions: Predictions,
    subject: Subject,
    target: Target,
    ys: Floats,
    cells: dict[str, Cells],
    most: int,
) -> Predictions:
    """Add each row's reason codes: the `most` columns with the largest attribution scores.

    For a quantity, scores of either sign count. For a class, only those count that support the
    decision, or that speak against the favourable class if one was named.
    """
    from glassfold.tasks.table.reason_scores import score_columns  # it loads the explainers

    if not isinstance(target, Classes):
        strengths = np.abs(scores := score_columns(subject, np.zeros(len(ys), int)))
    elif target.favourable is None:
        scores = strengths = score_columns(subject, decisions(target, ys))
    else:
        scores = strengths = -score_columns(subject, np.full(len(ys), target.favourable))
    rows, order = (
        np.arange(len(ys))[:, None],
        np.argsort(-strengths, axis=1, kind="stable")[:, :most],
    )
    is_reason, scores = strengths[rows, order] > 0, np.array(shortest_decimals(scores[rows, order]))
    names, values = np.full((2, *order.shape), "", object)
    for column, (name, column_cells) in enumerate(cells.items()):
        at = np.nonzero(is_reason & (order == column))
        names[at], values[at] = name, column_cells.at(at[0]).each(lambda text: str(text) or MISSING)
    parts = {"": names, " value": values, " score": np.where(is_reason, scores, np.nan)}
    columns = {
        f"reason {n + 1}{key}": part[:, n]
        for n in range(order.shape[1])
        for key, part in parts.items()
    }
    reasons = [
        [
            {"feature": name, "value": value, "score": score}
            for name, value, score in zip(*row, strict=True)
            if value
        ]
        for row in zip(names.tolist(), values.tolist(), scores.tolist(), strict=True)
    ]
    return _extended(predictions, {"reasons": reasons}, columns)
