"""Columns of results, held compactly until a list, a DataFrame or text is asked for.

In an array, NaN is a blank, and a float32 stands for the shortest decimal that reads back as it.
"""

import abc
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from glassfold.ndarrays import Bools, Floats, Ints

BLANK = -1  # the code of a row with no value
_FEW = 64  # numbers, which NumPy spells sooner than Arrow is called


class Compact(abc.ABC):
    """A column whose Python values are made on request."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def to_list(self) -> list[Any]: ...

    def to_pandas(self) -> Any:
        return as_pandas(self.to_list())


Results: TypeAlias = Sequence[Any] | np.ndarray | pa.Array | Compact


def as_list(column: Results) -> list[Any]:
    """Return a new list of Python values, with None for each blank row."""
    if isinstance(column, Compact):
        return column.to_list()
    if not isinstance(column, np.ndarray):
        return column.to_pylist() if isinstance(column, pa.Array) else list(column)
    values: list[Any] = widened(column).tolist()
    if column.dtype.kind == "f" and (is_blank := np.isnan(column)).any():
        for row in np.flatnonzero(is_blank.reshape(len(column), -1)[:, 0]).tolist():
            values[row] = None
    return values


def as_pandas(column: Results) -> Any:
    """Return what a DataFrame takes as a column."""
    if isinstance(column, Compact):
        return column.to_pandas()
    if isinstance(column, np.ndarray):
        return widened(column)
    if isinstance(column, pa.Array):
        return column.to_pandas().array
    if None in column and any(isinstance(value, int) for value in column):
        return pd.array(list(column))  # or the label 1 would become 1.0
    return column


def widened(numbers: np.ndarray) -> Floats:
    """Return float32 as float64, without the digits that it never had. Leave any other array.

    >>> widened(np.float32([0.1])).tolist()
    [0.1]
    """
    if numbers.dtype != np.float32:
        return numbers
    if numbers.size <= _FEW:
        return np.array([float(str(x)) for x in numbers.flat]).reshape(numbers.shape)
    texts = pa.array(numbers.ravel()).cast(pa.string())
    return np.array(texts.cast(pa.float64())).reshape(numbers.shape)


@final
@dataclass(frozen=True)
class Coded(Compact):
    """A column of few distinct values: each row's code is an index into them, or is `BLANK`."""

    codes: Ints
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.codes)

    def to_list(self) -> list[Any]:
        found = list(map([*self.values, None].__getitem__, self.codes.tolist()))
        are_lists = len(self.values) and isinstance(self.values[0], list)
        return [each and list(each) for each in found] if are_lists else found  # no two share one

    def to_pandas(self) -> Any:
        values = [*self.values, *[None] * bool(np.any(self.codes == BLANK))]
        return pd.Series(as_pandas(values)).array.take(self.codes)


@final
@dataclass(frozen=True)
class Marked(Compact):
    """For each row, the names that are marked in it: as a list, or in a table as one text."""

    names: Sequence[str]
    is_marked: Bools  # rows × names

    def __len__(self) -> int:
        return len(self.is_marked)

    def to_list(self) -> list[list[str]]:
        lists: list[list[str]] = [[] for _ in range(len(self))]
        rows, places = self.is_marked.nonzero()
        for row, place in zip(rows.tolist(), places.tolist(), strict=True):
            lists[row].append(self.names[place])
        return lists

    def to_pandas(self) -> Any:
        return as_pandas(self.joined())

    def joined(self) -> pa.Array:
        rows, places = np.divmod(np.flatnonzero(self.is_marked), len(self.names))
        ends = np.bincount(rows + 1, minlength=len(self) + 1).cumsum()
        return pc.binary_join(
            pa.LargeListArray.from_arrays(ends, as_arrow(self.names).take(places)),
            pa.scalar("; ", pa.large_string()),
        )


def as_arrow(texts: Sequence[str] | np.ndarray) -> pa.Array:
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError:  # as in the name of a file that is not in UTF-8
        return pa.array([t.encode(errors="backslashreplace") for t in texts], pa.large_string())


@final
@dataclass(frozen=True)
class Dicts(Compact):
    """For each row, a dict of its value in each of several columns."""

    columns: Mapping[str, Results]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def to_list(self) -> list[dict[str, Any]]:
        rows = zip(*map(as_list, self.columns.values()), strict=True)
        return [dict(zip(self.columns, row, strict=True)) for row in rows]


@final
@dataclass(frozen=True)
class Lists(Compact):
    """For each row, a list. `items` has as many places for each row, and `counts` are in use."""

    items: Results
    counts: Ints

    def __len__(self) -> int:
        return len(self.counts)

    def to_list(self) -> list[list[Any]]:
        items, width = as_list(self.items), len(self.items) // len(self)
        counts = enumerate(self.counts.tolist())
        return [items[row * width : row * width + count] for row, count in counts]


@final
@dataclass(frozen=True)
class Chained(Compact):
    """Several columns, end to end."""

    parts: Sequence[Results]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def to_list(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(as_list, self.parts)))

    def to_pandas(self) -> Any:
        return pd.concat([pd.Series(as_pandas(part)) for part in self.parts]).array
