"""Migrations, which turn the records of an older file or pickle into those of today's format.

A new field needs no migration if its default gives the old behaviour. Any other change raises
`FORMAT` and adds a step here, so that the rest of the code sees only today's records. A step uses
nothing else of glassfold, because it describes the old format, which never changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

FORMAT = 3

Record: TypeAlias = dict[str, Any]  # a value's fields, and under "is" the tag of its class
_DAY = 86_400  # seconds


def migrate(value: Any, version: int, task: str | None = None) -> Any:
    """Bring every record in a JSON value up to date, from the format `version`.

    `task` is the name of the model's task, if the records belong to a model.
    """
    if version == FORMAT:
        return value
    if isinstance(value, list):
        return [migrate(part, version, task) for part in value]
    if not isinstance(value, dict):
        return value
    record = {key: migrate(part, version, task) for key, part in value.items()}
    for older in range(version, FORMAT) if "is" in record else ():
        record = _STEPS[older](record, task)
    return record


def _mark_preprocessing(record: Record, task: str | None) -> Record:
    """Set `is_preprocessing` on the layer that rescales a model's inputs.

    Format 1 marked that layer only by its name.
    """
    names = {"table": "prepare", "image": "standardise", "forecast": "standardise"}
    if record["is"] == "named" and task in names and record["name"] == names[task]:
        return {**record, "is_preprocessing": True}
    return record


def _add_domains(record: Record, _: str | None) -> Record:
    """Add each input's domain (the values that proofs cover), which format 2 could leave out."""
    match record["is"]:
        case "category" if record["pools_rare"] and not record.get("rare"):
            return {**record, "has_unnamed": True}
        case "table":
            return {**record, "columns": infer_domains(record["columns"], record["stand_ins"])}
        case "forecast" if not record.get("domain"):
            return {**record, "domain": _infer_forecast_domain(record)}
    return record


def infer_domains(columns: Sequence[Any], stand_ins: Sequence[Any]) -> Any:
    """Fill in the training range of each numeric or date column that an old file stored without.

    The range is taken from `stand_ins`, the synthetic rows that a model keeps in place of its
    training data. They are encoded: first an array of all the numeric columns, and then an array
    for each column of integer codes.
    """
    result, numbers, tokens = [], 0, 0
    for column in columns:
        fields = _fields(column)
        if "levels" in fields:  # a category
            tokens += 1
        else:
            numbers += 1
            tokens += fields["has_missing"] + (2 + fields["has_hours"] if _is_date(fields) else 0)
            if fields.get("range") is None:
                values = np.array(stand_ins[0])[:, numbers - 1]
                if fields["has_missing"]:  # the column's last token flags the missing rows
                    values = values[np.ravel(stand_ins[tokens]) != 1]
                column = _replace(column, domain=_domain_around(fields, values))
        result.append(column)
    return result if isinstance(columns, list) else tuple(result)


def _domain_around(column: Record, inputs: np.ndarray) -> tuple[float, float, bool, bool]:
    """Return the smallest range that holds a numeric or date column's median and given values.

    `inputs` are those values, encoded as the network reads them. The result is the range's two
    ends, whether the values are whole numbers, and whether a value may be missing.
    """
    origin = column["median" if _is_date(column) else "origin"]
    shortest = inputs.astype(np.float32).astype(str).astype(float)  # without spurious digits
    values = np.append(shortest + origin, column["median"])
    ends, is_whole = np.array([values.min(), values.max()]), column.get("whole", False)
    if _is_date(column):
        is_whole = not column["has_hours"]
        ends = np.round(ends) if is_whole else np.round(ends * _DAY) / _DAY
    return float(ends[0]), float(ends[1]), is_whole, column["has_missing"]


def _is_date(column: Record) -> bool:
    return "has_hours" in column


def _infer_forecast_domain(forecast: Record) -> tuple[tuple[float, float, bool], ...]:
    """Return the range of each column of a forecasting model from an old file.

    That is the training range if the file has it, and otherwise the range of the stored last rows.
    """

    def extent(position: int, reading: Record) -> tuple[float, float, bool]:
        if reading.get("category") is not None:
            category = _fields(reading["category"])
            return 0, len(category["levels"]) + category["pools_rare"] - 1, True
        if reading.get("range") is not None:
            low, high = reading["range"]
            return low, high, reading.get("whole", False)
        remembered = [row[position] for row in forecast["memory"]]
        return min(remembered), max(remembered), False

    return tuple(extent(i, _fields(reading)) for i, reading in enumerate(forecast["readings"]))


def _fields(part: Any) -> Record:
    """Return the fields of a nested record, which is a dict in a file and an object in a pickle."""
    return part if isinstance(part, dict) else vars(part)


def _replace(part: Any, **changes: Any) -> Any:
    return part | changes if isinstance(part, dict) else replace(part, **changes)


# The step from each format to the next. It gets one record, and the name of the model's task.
_STEPS: dict[int, Callable[[Record, str | None], Record]] = {
    1: _mark_preprocessing,
    2: _add_domains,
}
