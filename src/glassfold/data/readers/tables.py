"""Reads a table from a file or a DataFrame, without yet interpreting its cells."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd
import pyarrow as pa

import glassfold.limits as limits
from glassfold.data.kinds import Data
from glassfold.data.readers import workbooks
from glassfold.data.readers.cells import Cells, CellStore, CellValues, name_key
from glassfold.data.readers.delimited import read_records
from glassfold.data.readers.frames import as_written, cell_values, keeping_digits
from glassfold.data.readers.headers import Rows, split_header
from glassfold.data.readers.sources import first_block, is_path, reading_progress
from glassfold.data.readers.texts import Texts
from glassfold.errors import GlassfoldError, counted, listed, unknown
from glassfold.files import PathLike, source_name

PART_CELLS = 2**20  # of a table that is read a part at a time
_PART_BYTES = 2**25  # at which a part of long texts ends sooner
_ROW_CELLS = 2**16  # of the rows that come one at a time, and are gathered as columns


@final
@dataclass(frozen=True)
class Table:
    """A table, or a selection of its rows. Each column holds numbers or stripped text."""

    index: pd.Index  # the number of each row, counted from 1 among the data rows
    source: str
    has_header: bool
    writing: CellStore
    typed: pd.DataFrame | None  # the same cells, if they came with dtypes
    read_from: Data | None = None  # if these are all its rows, so that they can stand for it

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.names)

    @property
    def names(self) -> list[str]:
        return list(self.writing.columns)

    def rows(self, positions: np.ndarray) -> "Table":
        return replace(self, index=self.index[positions], read_from=None)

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
        return Cells(matches[0], held, self.index, self.source, self.writing, self.typed)

    def require(self, names: list[str]) -> None:
        absent = [name for name in names if not self.matches(name)]
        if absent:
            raise GlassfoldError(
                f"{self.source} lacks {counted(len(absent), 'column')} that the model needs: "
                f"{listed(absent)}. It has {listed(self.names)}."
            )


def read_table(data: Data) -> Table:
    with reading_progress():
        (table,) = read_parts(data, is_whole=True)
    return table if table is data else replace(table, read_from=data)


def release_freed_cells() -> None:
    """Give the memory of freed tables back to the system. Arrow would keep it for itself."""
    pa.default_memory_pool().release_unused()


def as_given(data: Data) -> Data:
    """Return the file or the frame that a whole table was read from. Leave anything else."""
    return data.read_from if isinstance(data, Table) and data.read_from is not None else data


def as_pandas(data: Data) -> Any:
    """Convert another library's data frame, or a list of dicts, to pandas. Leave anything else."""
    if isinstance(data, pd.DataFrame | Table) or is_path(data):
        return data
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        frame = pd.DataFrame([{key: as_written(x) for key, x in row.items()} for row in data])
        return keeping_digits(frame, lambda key: [row.get(key) for row in data]) if data else data
    import narwhals.stable.v2 as nw

    other = nw.from_native(data, pass_through=True)
    if not isinstance(other, nw.DataFrame | nw.LazyFrame):
        return data
    whole = other.collect() if isinstance(other, nw.LazyFrame) else other
    return keeping_digits(whole.to_pandas(), lambda name: whole[name].to_list())


def as_column(data: Data, name: str) -> Data:
    """Convert a list of texts to a table of one column. Leave anything else as it is."""
    is_listed = isinstance(data, list | tuple | pd.Series) or getattr(data, "ndim", 0) == 1
    if not is_listed or any(isinstance(row, Mapping) for row in data):  # type: ignore[union-attr]
        return data
    index = data.index if isinstance(data, pd.Series) else None
    return pd.DataFrame({name: list(data)}, index, dtype=object)  # type: ignore[arg-type]


class _Part(NamedTuple):
    names: list[str]
    columns: Iterator[CellValues]  # made once the names have been checked
    rows: int
    typed: pd.DataFrame | None = None

    @staticmethod
    def of(frame: pd.DataFrame) -> "_Part":
        names = [str(name).strip() for name in frame.columns]
        return _Part(names, (cell_values(column) for _, column in frame.items()), len(frame), frame)


def read_parts(data: Data, cells: int = PART_CELLS, is_whole: bool = False) -> Iterator[Table]:
    """Yield the table in parts of about `cells` cells, so that a file need not fit in memory.

    Threads may interpret the parts in any order. A data frame is one part, and so is a file with
    `is_whole`.
    """
    if isinstance(data, Table):
        yield data
        return
    if isinstance(data := as_pandas(data), pd.DataFrame):
        is_dated = isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex)
        is_dated = is_dated and data.index.name is not None
        frame = data.reset_index() if is_dated and data.index.name not in data else data
        parts, source, delimiter, has_header = iter([_Part.of(frame)]), "the DataFrame", ",", True
    elif is_path(data):
        parts, delimiter, has_header = _from_file(data, None if is_whole else cells)
        source = source_name(data)
    else:
        raise GlassfoldError(
            f"A table must be a path or a DataFrame, not {type(data).__name__}. A list will do if "
            "it holds a dict for each row."
        )
    done, earlier = 0, dict[tuple[str, str], Any]()
    before: tuple[weakref.ref[CellStore], ...] = ()
    for names, values, count, typed in (part for part in parts if part.rows and part.names):
        limits.check_limit(source, len(names), limits.COLUMNS, "columns")
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise GlassfoldError(
                f"{source} has several columns named {listed(repeated)}. Give each column a "
                "different name."
            )
        rows = pd.RangeIndex(done + 1, (done := done + count) + 1)
        typed = None if typed is None else typed.set_axis(names, axis=1).set_axis(rows)
        columns = dict(zip(names, values, strict=True))
        writing = CellStore(columns, rows, delimiter, earlier, before=before)
        before = (*(part for part in before if part() is not None), weakref.ref(writing))
        yield Table(rows, source, has_header, writing, typed)
    if not done:
        raise GlassfoldError(f"The table in {source} is empty: it has no data rows.")


def _from_file(path: PathLike, cells: int | None) -> tuple[Iterator[_Part], str, bool]:
    """Open a table file, to be read whole or in parts of so many `cells`.

    Return the parts, the delimiter (a comma unless it is a text file), and whether it has a header.
    """
    start, source = first_block(path), source_name(path)
    if start.startswith(workbooks.PARQUET):
        return map(_Part.of, workbooks.parquet_frames(path, cells)), ",", True
    if start.startswith(workbooks.OLD_EXCEL):
        raise GlassfoldError(
            f"{source} is an old or encrypted Excel file. Save it as .xlsx or CSV."
        )
    is_excel = start.startswith(workbooks.EXCEL)
    records, delimiter = (workbooks.sheet_records(path), ",") if is_excel else read_records(path)
    names, has_header, rows = split_header(records, source)
    names, most = [name.strip() for name in names], cells and max(1, cells // len(names))
    parts = _sheet_parts(rows, names, most) if is_excel else _text_parts(rows, names, most)
    return parts, delimiter, has_header


def _sheet_parts(rows: Iterator[Rows], names: list[str], most: int | None) -> Iterator[_Part]:
    """Yield a sheet's parts as Python's strings, since its numbers must stay `NumberText`."""
    while part := list(itertools.islice(rows, most)):
        yield _Part(names, iter(np.array(part, object).T), len(part))


def _text_parts(rows: Iterator[Rows], names: list[str], most: int | None) -> Iterator[_Part]:
    """Yield a text file's parts of at `most` so many rows, or else the whole of it."""
    batches = _as_batches(rows, len(names))
    parts = _cut_parts(batches, most or max(1, PART_CELLS // len(names)))
    if most is not None:
        yield from (_Part(names, map(Texts, part), len(part[0])) for part in parts)
    elif columns := [*map(list, zip(*parts, strict=True))]:
        count = sum(map(len, columns[0]))
        # Each column's pieces are let go as it is joined, so that the file is not held twice.
        yield _Part(names, (Texts.joined(columns.pop(0)) for _ in names), count)


def _as_batches(rows: Iterator[Rows], width: int) -> Iterator[pa.RecordBatch]:
    for kind, run in itertools.groupby(rows, type):
        if kind is not list:
            yield from run
        while kind is list and (some := [*itertools.islice(run, max(1, _ROW_CELLS // width))]):
            columns = [pa.array(cells, pa.string()) for cells in zip(*some, strict=True)]
            yield pa.record_batch(columns, [*map(str, range(width))])


def _cut_parts(batches: Iterator[pa.RecordBatch], most: int) -> Iterator[list[pa.Array]]:
    """Regroup the batches into columns of `most` rows, or fewer if their texts are long."""

    def joined(pieces: list[pa.RecordBatch]) -> list[pa.Array]:
        return [column.chunk(0) for column in pa.Table.from_batches(pieces).combine_chunks()]

    pieces, rows, size = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        while len(batch):
            pieces.append(piece := batch[: most - rows])
            batch, rows, size = batch[len(piece) :], rows + len(piece), size + piece.nbytes
            if rows == most or size > _PART_BYTES:
                yield joined(pieces)
                pieces, rows, size = [], 0, 0
    if pieces:
        yield joined(pieces)
