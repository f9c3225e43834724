"""Converts a data frame's columns to cells: floats, or stripped text."""

import contextlib
import decimal
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from glassfold.data.coded import widened
from glassfold.data.readers.cells import CellValues, NumberText
from glassfold.data.readers.texts import Texts, stripped

_EXACT_BELOW = 2**53  # where floats stop holding every integer
_WORTH_ARROW = 64  # rows; fewer are converted sooner one at a time


def keeping_digits(frame: pd.DataFrame, values_of: Callable[[Any], list[Any]]) -> pd.DataFrame:
    """Restore the long integers, such as ids, that pandas rounded to floats because of a blank.

    `values_of` gives a column's values as they were before the frame was made.
    """
    for name, column in frame.select_dtypes(float).items():
        if column.hasnans and (column.abs() >= _EXACT_BELOW).any():
            values = pd.Series(values_of(name), frame.index, object)
            if pd.api.types.infer_dtype(values) == "integer":
                frame[name] = values
    return frame


def as_written(cell: object) -> object:
    """Return a float32 as its shortest decimal, to which pandas would otherwise add digits."""
    return float(str(cell)) if type(cell) is np.float32 else cell


def cell_values(column: pd.Series) -> CellValues:
    if column.dtype.kind in "iuf":
        return _floats(column)
    if len(column) < _WORTH_ARROW:
        return _each_text(column)
    if isinstance(column.dtype, np.dtypes.DateTime64DType):
        with contextlib.suppress(pa.ArrowInvalid):  # a fraction of a second is printed otherwise
            seconds = pa.array(column).cast(pa.timestamp("s"))
            return Texts(seconds.cast(pa.string()).fill_null(""))
    if column.dtype.kind in "bMm" or isinstance(column.dtype, pd.CategoricalDtype):
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        examples = np.empty(len(distinct), int)
        examples[codes] = np.arange(len(column))
        texts = _each_text(column.iloc[examples])
        held = _in_arrow(texts)
        return texts[codes] if held is None else Texts(held.take(codes))
    if getattr(column.dtype, "storage", None) == "pyarrow" and column.dtype.type is str:
        pieces = pa.table([column], ["x"])[0].cast(pa.large_string()).fill_null("")
        return Texts(stripped(pieces.combine_chunks()))
    given = column.to_numpy(object)
    held = _in_arrow(np.where(pd.isna(given), "", given))
    return _each_text(column) if held is None else Texts(stripped(held))


def _floats(column: pd.Series) -> np.ndarray:
    values = column.to_numpy(float, na_value=np.nan)
    is_single = column.dtype.kind == "f" and getattr(column.dtype, "itemsize", 8) == 4
    return widened(values.astype(np.float32)) if is_single else values  # as a CSV would have it


def _in_arrow(cells: np.ndarray) -> pa.Array | None:
    """Return the cells as Arrow's strings, or None unless they are all ordinary, valid text."""
    try:
        return pa.array(cells, pa.large_string()) if set(map(type, cells)) == {str} else None
    except UnicodeError:
        return None


def _each_text(column: pd.Series) -> np.ndarray:
    held = column.to_numpy(object)
    cells = zip(held, pd.isna(held), strict=True)
    return np.array(["" if gone else cell_text(x) for x, gone in cells], object)


def cell_text(cell: object) -> str:
    if isinstance(cell, float | np.floating | decimal.Decimal):
        return NumberText(cell)
    return (
        cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    ).strip()
