"""Adds intervals, warning flags and id columns to a table's predictions."""

from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.values import Value
from glassfold.ndarrays import Bools, Floats
from glassfold.tasks.outputs import shortest_decimals
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.table.intervals import ConformalIntervals
from glassfold.tasks.table.layout import Entries


def extended(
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
    return extended(predictions, ends | {"coverage": coverage}, ends)


def with_flags(predictions: Predictions, doubts: dict[str, Bools]) -> Predictions:
    flags: list[list[str]] = [[] for _ in range(len(predictions))]
    for name, where in doubts.items():
        for row in np.flatnonzero(where).tolist():
            flags[row].append(name)
    return extended(predictions, {"flags": flags}, {"flags": ["; ".join(names) for names in flags]})


def with_ids(predictions: Predictions, ids: dict[str, list[Any]]) -> Predictions:
    if not ids:
        return predictions
    taken = {"prediction", *predictions._after}
    columns = {name + " (id)" * (name in taken): values for name, values in ids.items()}
    rows = [dict(zip(ids, row, strict=True)) for row in zip(*ids.values(), strict=True)]
    return replace(predictions, _details={**predictions._details, "ids": rows}, _before=columns)
