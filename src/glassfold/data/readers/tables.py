"""A table from a file or a DataFrame, with its cells not yet interpreted."""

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
from glassfold.data.readers.cells import Cells, Held, Stored, Writing, name_key
from glassfold.data.readers.delimited import records_of
from glassfold.data.readers.headers import named_rows
from glassfold.data.readers.packed import Packed
from glassfold.data.readers.sources import first_block, is_path, reading_shown
from glassfold.errors import GlassfoldError, counted, listed, require_extra, unknown
from glassfold.files import PathLike, source_name

Keeping: TypeAlias = Callable[[pd.Series], Held]
PART_CELLS = 2**18  # of a table that is read a part at a time


@final
@dataclass(frozen=True)
class Table:
    """Some of the rows that were read. Each column is numbers or stripped text."""

    index: pd.Index  # the number of each row, counted from 1 among the data rows
    source: str
    has_header: bool
    writing: Writing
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
        """With other rows of the same table, in their order there."""
        return replace(self, index=self.index.union(other.index))

    def matches(self, name: str) -> list[str]:
        names = self.writing.columns
        return [name] if name in names else [n for n in names if name_key(n) == name_key(name)]

    def column(self, name: str) -> Cells:
        """The column with this name, in any letter case and spacing."""
        found = self.matches(name)
        if len(found) != 1:
            raise unknown(f"column of {self.source} named", name, self.names)
        held = self.writing.held(found[0], self.index)
        return Cells(
            found[0], held, self.index, self.source, self.writing, self.typed, is_as_read=True
        )

    def require(self, names: list[str]) -> None:
        absent = [name for name in names if not self.matches(name)]
        if absent:
            raise GlassfoldError(
                f"{self.source} lacks {counted(len(absent), 'column')} that the model needs: "
                f"{listed(absent)}. It has {listed(self.names)}."
            )


def read_table(data: Data) -> Table:
    """A text file is gathered from its parts, each packed as soon as it is read."""
    parts: list[Table] = []
    with reading_shown():
        for part in read_parts(data, is_whole=True):
            parts.append(part)
            # So that the memory of small parts is used again, and not left behind in the end.
            if len(parts) > 8 and 4 * (part.index[-1] - len(parts[0])) > len(parts[0]):
                parts = [_gathered(parts)]
    return _gathered(parts)


def _gathered(parts: list[Table]) -> Table:
    first, index = parts[0], pd.RangeIndex(1, sum(map(len, parts)) + 1)
    if len(parts) == 1:
        return first
    columns = {
        name: _joined([part.writing.columns.pop(name) for part in parts]) for name in first.names
    }
    return replace(first, index=index, writing=Writing(columns, index, first.writing.delimiter))


def _joined(parts: list[Any]) -> Held:
    return Packed.joined(parts) if isinstance(parts[0], Packed) else np.concatenate(parts)


def as_pandas(data: Data) -> Any:
    """Another library's data frame, or a list of records, as a data frame of pandas. Anything else
    is left as it is."""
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
    """A list of texts as a table of one column. Anything else is left as it is."""
    is_listed = isinstance(data, list | tuple | pd.Series) or getattr(data, "ndim", 0) == 1
    if not is_listed or any(isinstance(row, Mapping) for row in data):  # type: ignore[union-attr]
        return data
    index = data.index if isinstance(data, pd.Series) else None
    return pd.DataFrame({name: list(data)}, index, dtype=object)  # type: ignore[arg-type]


def read_parts(data: Data, cells: int = PART_CELLS, is_whole: bool = False) -> Iterator[Table]:
    """The table in parts of about so many cells, so that a large file need not fit in memory.

    If it `is_whole`, only a file of text comes in parts."""
    if isinstance(data, Table):
        yield data
        return
    if isinstance(data := as_pandas(data), pd.DataFrame):
        is_dated = isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex)
        is_dated = is_dated and data.index.name is not None
        frames = iter([data.reset_index() if is_dated and data.index.name not in data else data])
        source, delimiter, has_header = "the DataFrame", None, True
        kept: Keeping = _plain
    elif is_path(data):
        frames, kept, delimiter, has_header = _from_file(data, cells, is_whole)
        source = source_name(data)
    else:
        raise GlassfoldError(
            f"A table is a path or a DataFrame, not {type(data).__name__}. A list will do if it "
            "holds a dict for each row."
        )
    done, earlier = 0, dict[tuple[str, str], Any]()
    for frame in (frame for frame in frames if not frame.empty):
        limits.check_limit(source, frame.shape[1], limits.COLUMNS, "columns")
        names = [str(name).strip() for name in frame.columns]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise GlassfoldError(f"{source} has several columns named {listed(repeated)}.")
        rows = pd.RangeIndex(done + 1, (done := done + len(frame)) + 1)
        frame = frame.set_axis(names, axis=1).set_axis(rows)
        columns = {str(name): kept(column) for name, column in frame.items()}
        writing = Writing(columns, rows, "," if delimiter is None else delimiter, earlier)
        yield Table(rows, source, has_header, writing, frame if delimiter is None else None)
    if not done:
        raise GlassfoldError(f"The table in {source} is empty: it has no data rows.")


def _from_file(
    path: PathLike, cells: int, is_whole: bool
) -> tuple[Iterator[pd.DataFrame], Keeping, str | None, bool]:
    """The parts; how to keep their columns; the delimiter, or None if the parts have dtypes; and
    whether it has a header."""
    start, source = first_block(path), source_name(path)
    if start.startswith(workbooks.PARQUET):
        rows_at_once = None if is_whole else max(1, cells // 16)
        return workbooks.parquet_frames(path, rows_at_once), _plain, None, True
    if start.startswith(workbooks.OLD_EXCEL):
        raise GlassfoldError(
            f"{source} is an old or encrypted Excel file. Save it as .xlsx or CSV."
        )
    is_excel = start.startswith(workbooks.EXCEL)
    records, delimiter = (workbooks.sheet_records(path), ",") if is_excel else records_of(path)
    names, has_header, rows = named_rows(records, source)

    def frames() -> Iterator[pd.DataFrame]:
        while part := list(itertools.islice(rows, max(1, cells // len(names)))):
            yield pd.DataFrame(part, columns=names, dtype=object)

    # A workbook's numbers must stay `Stored`.
    return frames(), _packed if is_whole and not is_excel else _as_they_are, delimiter, has_header


def _as_they_are(column: pd.Series) -> np.ndarray:
    return column.to_numpy()


def _packed(column: pd.Series) -> Packed:
    return Packed.of(column.to_numpy())


def _plain(column: pd.Series) -> np.ndarray:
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
        return Stored(cell)
    return (
        cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    ).strip()
