"""Adds intervals, reasons, warning flags and id columns to a table's predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.data.coded import Coded, Dicts, Lists, Marked, Results
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.outputs import as_printed
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.table.intervals import ConformalIntervals
from glassfold.tasks.table.layout import Entries


def extended(
    predictions: Predictions, details: dict[str, Any], columns: dict[str, Any]
) -> Predictions:
    old = predictions  # `replace` would take a twentieth of one record's time
    return Predictions(
        old._values,
        {**old._details, **details},
        old._before,
        {**old._after, **columns},
        old._index,
        old._fans,
        old._undecided,
    )


def with_intervals(
    predictions: Predictions,
    intervals: ConformalIntervals,
    entries: Entries,
    ys: Floats,
    origin: float,
    coverage: float | None,
) -> Predictions:
    coverage = intervals.usual_coverage if coverage is None else float(coverage)
    lower, upper = (
        as_printed(end, origin)
        for end in intervals.around(entries, ys[:, 0].astype(float), coverage)
    )
    ends = {"lower": lower, "upper": upper}
    return extended(predictions, ends | {"coverage": coverage}, ends)


def with_reasons(
    predictions: Predictions, fields: Mapping[str, np.ndarray | Coded], counts: Ints
) -> Predictions:
    """Add the reasons as a list for each row, and as columns for each rank.

    Each field is rows × ranks. Of each row only the first `counts` are reasons.
    """
    slots = fields["score"].shape[1]  # type: ignore[union-attr]
    is_used = np.arange(slots) < counts[:, None]
    items, ranked = dict[str, Results](), dict[str, Sequence[Results]]()
    for key, field in fields.items():
        if isinstance(field, Coded):
            items[key], values = Coded(field.codes.ravel(), field.values), [*field.values, ""]
            codes = np.where(is_used, field.codes, len(field.values))
            ranked[key] = [Coded(each, values) for each in codes.T]
        else:
            items[key] = field.ravel()
            ranked[key] = [*np.where(is_used, field, np.nan if key == "score" else "").T]
    columns = {
        f"reason {rank + 1} {key}".removesuffix(" feature"): each[rank]
        for rank in range(slots)
        for key, each in ranked.items()
        if key != "group"
    }
    return extended(predictions, {"reasons": Lists(Dicts(items), counts)}, columns)


def with_flags(predictions: Predictions, names: Sequence[str], is_flagged: Bools) -> Predictions:
    """Add the names of each row's flagged cells, given as a mask of rows × names."""
    flags = {"flags": Marked(names, is_flagged)}
    return extended(predictions, flags, flags)


def with_ids(predictions: Predictions, ids: Mapping[str, Results]) -> Predictions:
    if not ids:
        return predictions
    taken = {"prediction", *predictions._after}
    columns = {name + " (id)" * (name in taken): values for name, values in ids.items()}
    details = {**predictions._details, "ids": Dicts(ids)}
    return replace(predictions, _details=details, _before=columns)
