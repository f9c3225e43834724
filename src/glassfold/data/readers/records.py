"""Holds a few rows as Python's own values, since making a table would outlast predicting them."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.data.kinds import Data
from glassfold.data.readers.frames import as_written, keeping_digits
from glassfold.data.readers.tables import Table, read_table

MOST_RECORDS = 1000


@final
@dataclass(frozen=True)
class Records:
    """The cells of a short list of dicts, or of a short DataFrame."""

    keys: tuple[Hashable, ...]
    columns: Sequence[Sequence[Any]]
    frame: pd.DataFrame | None = None

    @staticmethod
    def of(data: Data) -> "Records | None":
        """Return the records, or None if the data is anything else."""
        if not isinstance(data, list | tuple | pd.DataFrame) or not 0 < len(data) <= MOST_RECORDS:
            return None
        records = _of_frame(data) if isinstance(data, pd.DataFrame) else _of_dicts(data)
        return records if records and records.keys else None

    def table(self, positions: Iterable[int]) -> Table:
        """Return a table of only these columns."""
        if self.frame is not None:
            return read_table(self.frame.iloc[:, list(positions)])
        columns = {self.keys[at]: [*map(as_written, self.columns[at])] for at in positions}
        return read_table(keeping_digits(pd.DataFrame(columns), columns.__getitem__))


def _of_dicts(rows: Sequence[Any]) -> Records | None:
    if not all(isinstance(row, dict | Mapping) for row in rows):
        return None
    keys = tuple(rows[0])
    if all(tuple(row) == keys for row in rows[1:]):
        return Records(keys, [*zip(*(row.values() for row in rows), strict=True)])
    keys = tuple(dict.fromkeys(itertools.chain.from_iterable(rows)))
    return Records(keys, [[row.get(key, math.nan) for row in rows] for key in keys])


def _of_frame(frame: pd.DataFrame) -> Records | None:
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):  # it may count as a column
        return None
    # The public way makes a Series of each column, which takes longer than the prediction.
    arrays = getattr(frame, "_iter_column_arrays", lambda: (c.array for _, c in frame.items()))
    return Records(tuple(frame.columns.tolist()), [*map(_values_of, arrays())], frame)


def _values_of(array: Any) -> list[Any]:
    if isinstance(array, pd.arrays.ArrowExtensionArray) and array.dtype.type is str:
        return array.__arrow_array__().to_pylist()
    if array.dtype.kind == "f" and getattr(array.dtype, "itemsize", 8) == 4:
        return (
            [*array.astype(np.float32)]
            if isinstance(array, np.ndarray)
            else [*array.to_numpy(np.float32, na_value=np.nan)]
        )
    return array.tolist()
