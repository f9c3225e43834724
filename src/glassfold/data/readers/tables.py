"""Reads a table from a file or a DataFrame, without yet interpreting its cells."""

import decimal
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, final

import numpy as np
import pandas as pd

import glassfold.limits as limits
from glassfold.data.kinds import Data
from glassfold.data.readers import workbooks
from glassfold.data.readers.cells import Cells, CellStore, CellValues, NumberText, name_key
from glassfold.data.readers.delimited import read_records
from glassfold.data.readers.headers import split_header
from glassfold.data.readers.packed import Packed
from glassfold.data.readers.sources import first_block, is_path, reading_progress
from glassfold.errors import GlassfoldError, counted, listed, require_extra, unknown
from glassfold.files import PathLike, source_name

ColumnConverter: TypeAlias = Callable[[pd.Series], CellValues]
PART_CELLS = 2**18  # of a table that is read a part at a time


@final
@dataclass(frozen=True)
class Table:
    """A table, or a selection of its rows. Each column holds numbers or stripped text."""

    index: pd.Index  # the number of each row, counted from 1 among the data rows
    source: str
    has_header: bool
    writing: CellStore
    typed: pd.DataFrame | None  # the same cells, if they came with dtypes

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.names)

    @property
    def names(self) -> list[str]:
        return list(self.writing.columns)

    def rows(self, positions: np.ndarray) -> "Table":
        return replace(self, index=self.index[positions])

    def merged(self, other: "Table") -> "Table":
        """Return these rows together with `other` rows of the same table, in the table's order."""
        return replace(self, index=self.index.union(other.index))

    def matches(self, name: str) -> list[str]:
        names = self.writing.columns
        return [name] if name in names else [n for n in names if name_key(n) == name_key(name)]

    def column(self, name: str) -> Cells:
        """Return the column with this name, ignoring letter case and spacing."""
        matches = self.matches(name)
        if len(matches) != 1:
            raise unknown(f"column of {self.source} named", name, self.names)
        held = self.writing.held(matches[0], self.index)
        return Cells(
            matches[0], held, self.index, self.source, self.writing, self.typed, is_as_read=True
        )

    def require(self, names: list[str]) -> None:
        absent = [name for name in names if not self.matches(name)]
        if absent:
            raise GlassfoldError(
                f"{self.source} lacks {counted(len(absent), 'column')} that the model needs: "
                f"{listed(absent)}. It has {listed(self.names)}."
            )


def read_table(data: Data) -> Table:
    """Read a whole table. A text file is read and packed in parts, to save memory."""
    parts: list[Table] = []
    with reading_progress():
        for part in read_parts(data, is_whole=True):
            parts.append(part)
            # Merge now and then, so that the memory of the small parts is reused.
            if len(parts) > 8 and 4 * (part.index[-1] - len(parts[0])) > len(parts[0]):
                parts = [_concatenate_tables(parts)]
    return _concatenate_tables(parts)


def _concatenate_tables(parts: list[Table]) -> Table:
    first, index = parts[0], pd.RangeIndex(1, sum(map(len, parts)) + 1)
    if len(parts) == 1:
        return first
    columns = {
        name: _concatenate_columns([part.writing.columns.pop(name) for part in parts])
        for name in first.names
    }
    return replace(first, index=index, writing=CellStore(columns, index, first.writing.delimiter))


def _concatenate_columns(parts: list[Any]) -> CellValues:
    return Packed.joined(parts) if isinstance(parts[0], Packed) else np.concatenate(parts)


def as_pandas(data: Data) -> Any:
    """Convert another library's data frame, or a list of dicts, to pandas. Leave anything else."""
    if isinstance(data, pd.DataFrame | Table) or is_path(data):
        return data
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return pd.DataFrame([dict(row) for row in data]) if data else data
    import narwhals.stable.v2 as nw

    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        return data
    require_extra("pyarrow", "parquet")
    return (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).to_pandas()


def as_column(data: Data, name: str) -> Data:
    """Convert a list of texts to a table of one column. Leave anything else as it is."""
    is_listed = isinstance(data, list | tuple | pd.Series) or getattr(data, "ndim", 0) == 1
    if not is_listed or any(isinstance(row, Mapping) for row in data):  # type: ignore[union-attr]
        return data
    index = data.index if isinstance(data, pd.Series) else None
    return pd.DataFrame({name: list(data)}, index, dtype=object)  # type: ignore[arg-type]


def read_parts(data: Data, cells: int = PART_CELLS, is_whole: bool = False) -> Iterator[Table]:
    """Yield the table in parts of about `cells` cells, so that a file need not fit in memory.

    With `is_whole` the caller will keep every part, and only a text file is split.
    """
    if isinstance(data, Table):
        yield data
        return
    if isinstance(data := as_pandas(data), pd.DataFrame):
        is_dated = isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex)
        is_dated = is_dated and data.index.name is not None
        frames = iter([data.reset_index() if is_dated and data.index.name not in data else data])
        source, delimiter, has_header = "the DataFrame", None, True
        convert: ColumnConverter = _to_floats_or_text
    elif is_path(data):
        frames, convert, delimiter, has_header = _from_file(data, cells, is_whole)
        source = source_name(data)
    else:
        raise GlassfoldError(
            f"A table must be a path or a DataFrame, not {type(data).__name__}. A list will do if "
            "it holds a dict for each row."
        )
    done, earlier = 0, dict[tuple[str, str], Any]()
    for frame in (frame for frame in frames if not frame.empty):
        limits.check_limit(source, frame.shape[1], limits.COLUMNS, "columns")
        names = [str(name).strip() for name in frame.columns]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise GlassfoldError(
                f"{source} has several columns named {listed(repeated)}. Give each column a "
                "different name."
            )
        rows = pd.RangeIndex(done + 1, (done := done + len(frame)) + 1)
        frame = frame.set_axis(names, axis=1).set_axis(rows)
        columns = {str(name): convert(column) for name, column in frame.items()}
        writing = CellStore(columns, rows, "," if delimiter is None else delimiter, earlier)
        yield Table(rows, source, has_header, writing, frame if delimiter is None else None)
    if not done:
        raise GlassfoldError(f"The table in {source} is empty: it has no data rows.")


def _from_file(
    path: PathLike, cells: int, is_whole: bool
) -> tuple[Iterator[pd.DataFrame], ColumnConverter, str | None, bool]:
    """Open a table file, to be read in parts.

    Return the parts as data frames, a function that converts a column to cells, the delimiter (None
    for a file with typed columns, such as Parquet), and whether the file has a header.
    """
    start, source = first_block(path), source_name(path)
    if start.startswith(workbooks.PARQUET):
        rows_at_once = None if is_whole else max(1, cells // 16)
        return workbooks.parquet_frames(path, rows_at_once), _to_floats_or_text, None, True
    if start.startswith(workbooks.OLD_EXCEL):
        raise GlassfoldError(
            f"{source} is an old or encrypted Excel file. Save it as .xlsx or CSV."
        )
    is_excel = start.startswith(workbooks.EXCEL)
    records, delimiter = (workbooks.sheet_records(path), ",") if is_excel else read_records(path)
    names, has_header, rows = split_header(records, source)

    def frames() -> Iterator[pd.DataFrame]:
        while part := list(itertools.islice(rows, max(1, cells // len(names)))):
            yield pd.DataFrame(part, columns=names, dtype=object)

    # A workbook is not packed, since its numbers must stay `NumberText`.
    return frames(), _pack if is_whole and not is_excel else _to_array, delimiter, has_header


def _to_array(column: pd.Series) -> np.ndarray:
    return column.to_numpy()


def _pack(column: pd.Series) -> Packed:
    return Packed.of(column.to_numpy())


def _to_floats_or_text(column: pd.Series) -> np.ndarray:
    if column.dtype.kind not in "iuf":
        held = column.to_numpy(object)
        cells = zip(held, pd.isna(held), strict=True)
        return np.array(["" if gone else _text(x) for x, gone in cells], object)
    values = column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind == "f" and getattr(column.dtype, "itemsize", 8) == 4:
        values = values.astype(np.float32).astype(str).astype(float)  # as a CSV would have it
    return values


def _text(cell: object) -> str:
    if isinstance(cell, float | np.floating | decimal.Decimal):
        return NumberText(cell)
    return (
        cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    ).strip()
