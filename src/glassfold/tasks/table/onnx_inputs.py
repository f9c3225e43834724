"""A table's preprocessing of its columns, as ONNX nodes.

Raw numbers come in as float64, since one far from zero loses its digits in float32.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from glassfold.core.values import Value
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.formats.onnx.exporting.tensors import DOUBLE, WHOLE, OnnxTensor
from glassfold.ndarrays import Floats

if TYPE_CHECKING:
    from glassfold.formats.onnx.exporting.builder import OnnxBuilder

_OUTPUTS = ("logits", "probabilities", "prediction")


def input_name(column: Column) -> str:
    return column.name + " (input)" * (column.name in _OUTPUTS or "/" in column.name)


def described(column: Column) -> dict[str, Any]:
    if isinstance(column, CategoryColumn):
        metadata = {"column": column.name, "kind": "category", "levels": [*column.levels, None]}
        return metadata if column.matching == "loose" else metadata | {"matching": column.matching}
    return {"column": column.name, "kind": "date" if isinstance(column, DateColumn) else "number"}


def trial_inputs(columns: Sequence[Column], numbers: Floats) -> dict[str, np.ndarray]:
    """Make raw column values to test an ONNX export, from encoded `numbers`, with some missing."""
    encoded, rows, raw = iter(np.transpose(numbers)), np.arange(len(numbers)), {}
    for column in columns:
        if isinstance(column, CategoryColumn):
            raw[column.name] = rows % len(column.levels)
            continue
        values = next(encoded) + (
            column.median if isinstance(column, DateColumn) else column.origin
        )
        values = np.round(values * 24) / 24 if isinstance(column, DateColumn) else values
        raw[column.name] = np.where(column.has_missing & (rows % 5 == 1), np.nan, values)
    return raw


def as_table(columns: Sequence[Column], raw: dict[str, np.ndarray]) -> Table:
    def cells(column: Column, values: np.ndarray) -> Any:
        if isinstance(column, CategoryColumn):
            return [column.levels[level] for level in values]
        is_date = isinstance(column, DateColumn)
        return pd.to_datetime(np.round(values * 86_400), unit="s") if is_date else values

    return read_table(pd.DataFrame({c.name: cells(c, raw[c.name]) for c in columns}))


def from_columns(g: "OnnxBuilder", columns: Sequence[Column]) -> Value:
    numbers, tokens = [], []
    for column in columns:
        if isinstance(column, CategoryColumn):
            tokens.append(g.input(input_name(column), (), WHOLE).name)
            continue
        raw = g.input(input_name(column), (), DOUBLE)
        missing = g.IsNaN(raw)
        filled = g.Where(missing, np.float64(column.median), raw)
        origin = column.median if isinstance(column, DateColumn) else column.origin
        numbers.append(g.Unsqueeze(g.as_float(g.Sub(filled, np.float64(origin))), [1]))
        if isinstance(column, DateColumn):
            tokens += _calendar(g, filled)[: 2 + column.has_hours]
        tokens += [g.Cast(missing, to=WHOLE)] if column.has_missing else []
    joined = [OnnxTensor(g.Concat(*numbers, axis=1), (len(numbers),))] if numbers else []
    return (*joined, *(OnnxTensor(token, (), WHOLE) for token in tokens))


def _calendar(g: "OnnxBuilder", days: str) -> list[str]:
    """Add ONNX nodes that compute the month, weekday and hour from days since 1970.

    They count from 1 March of the year 0, so that no number is negative.
    """
    seconds = g.Add(g.Cast(g.Round(g.Mul(days, np.float64(86_400))), to=WHOLE), 719_468 * 86_400)
    day = g.Div(seconds, 86_400)
    of_era = g.Mod(day, 146_097)  # the calendar repeats every 400 years
    leap_days = g.Add(g.Sub(g.Div(of_era, 1460), g.Div(of_era, 36_524)), g.Div(of_era, 146_096))
    year = g.Div(g.Sub(of_era, leap_days), 365)
    of_year = g.Sub(of_era, g.Sub(g.Add(g.Mul(year, 365), g.Div(year, 4)), g.Div(year, 100)))
    from_march = g.Div(g.Add(g.Mul(of_year, 5), 2), 153)
    month, weekday = g.Mod(g.Add(from_march, 2), 12), g.Mod(g.Add(day, 2), 7)
    return [month, weekday, g.Mod(g.Div(seconds, 3600), 24)]
