"""A table from a file or a DataFrame, with its cells not yet interpreted."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import pandas as pd

import glassfold.limits as limits
from glassfold.data import workbooks
from glassfold.data.cells import Cells, decimal_mark, name_key
from glassfold.data.conventions import conventions
from glassfold.data.delimited import records_of
from glassfold.data.headers import named_rows
from glassfold.data.sources import first_block, is_path, source_name
from glassfold.errors import GlassfoldError, counted, listed, unknown
from glassfold.files import PathLike

PART_CELLS = 2**18  # of a table that is read a part at a time


@final
@dataclass(frozen=True)
class Table:
    """Each column is numbers, dates or stripped text. The index counts data rows from 1."""

    frame: pd.DataFrame
    source: str
    decimal: str | None  # the mark that the file uses for decimals, if it shows which
    marks: Mapping[str, str]  # the same, of each column that shows its own
    has_header: bool

    def __len__(self) -> int:
        return len(self.frame)

    def rows(self, positions: Any) -> "Table":
        return replace(self, frame=self.frame.iloc[positions])

    def matches(self, name: str) -> list[str]:
        names = list(self.frame.columns)
        return [name] if name in names else [n for n in names if name_key(n) == name_key(name)]

    def column(self, name: str) -> Cells:
        """The column with this name, in any letter case and spacing."""
        found = self.matches(name)
        if len(found) != 1:
            raise unknown(f"column of {self.source} named", name, self.frame.columns)
        return Cells(
            found[0], self.frame[found[0]], self.source, self.marks.get(found[0], self.decimal)
        )

    def require(self, names: list[str]) -> None:
        absent = [name for name in names if not self.matches(name)]
        if absent:
            raise GlassfoldError(
                f"{self.source} lacks {counted(len(absent), 'column')} that the model needs: "
                f"{listed(absent)}. It has {listed(self.frame.columns)}."
            )


def read_table(data: Any) -> Table:
    (table,) = [data] if isinstance(data, Table) else read_parts(data, None)
    return table


def read_parts(data: Any, cells: int | None = PART_CELLS) -> Iterator[Table]:
    """The table in parts of about so many cells, so that a large file need not fit in memory."""
    if isinstance(data, pd.DataFrame):
        frames, source, usual, has_header = iter([_from_frame(data)]), "the DataFrame", ".", True
    elif is_path(data):
        (frames, usual, has_header), source = _from_file(data, cells), source_name(data)
    else:
        raise GlassfoldError(f"A table is a path or a DataFrame, not {type(data).__name__}.")
    done, marks, said = 0, dict[str, str](), conventions().decimal
    for frame in (frame for frame in frames if not frame.empty):
        if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
            raise GlassfoldError(f"{source} has several columns named {listed(repeated)}.")
        frame.index = pd.RangeIndex(done + 1, (done := done + len(frame)) + 1)
        for name in frame.columns:
            if name not in marks and (mark := decimal_mark(frame[name])):
                marks[name] = mark
        shown = set(marks.values())
        decimal = said or (shown.pop() if len(shown) == 1 else usual or None)
        yield Table(frame, source, decimal, dict(marks), has_header)
    if not done:
        raise GlassfoldError(f"The table in {source} is empty: it has no data rows.")


def _from_file(path: PathLike, cells: int | None) -> tuple[Iterator[pd.DataFrame], str, bool]:
    """The parts; the decimal mark that this kind of file suggests; whether it has a header."""
    start, source = first_block(path), source_name(path)
    if start.startswith(workbooks.PARQUET):
        return map(_from_frame, workbooks.parquet_frames(path, cells and cells // 16)), ".", True
    if start.startswith(workbooks.OLD_EXCEL):
        raise GlassfoldError(
            f"{source} is an old or encrypted Excel file. Save it as .xlsx or CSV."
        )
    records, delimiter = (
        (workbooks.sheet_records(path), ",")
        if start.startswith(workbooks.EXCEL)
        else records_of(path)
    )
    names, has_header, rows = named_rows(records, source)

    def frames() -> Iterator[pd.DataFrame]:
        while part := list(itertools.islice(rows, cells and max(1, cells // len(names)))):
            yield pd.DataFrame(part, columns=names, dtype=object)

    return frames(), "." * (delimiter == ","), has_header


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    limits.check_limit("The table", frame.shape[1], limits.COLUMNS, "columns")

    def plain(column: "pd.Series[Any]") -> Any:
        if column.dtype == np.float32:  # as it is printed, and so as a CSV would have it
            return column.to_numpy().astype(str).astype(float)
        if column.dtype.kind in "iuf":
            return column.to_numpy(float, na_value=np.nan)
        texts = (
            "" if gone else str(x).strip() for x, gone in zip(column, column.isna(), strict=True)
        )
        return pd.Series(list(texts), dtype=object)

    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if isinstance(frame.index, pd.DatetimeIndex) and named:
        frame = frame.reset_index()
    columns = pd.DataFrame({i: plain(frame.iloc[:, i]) for i in range(frame.shape[1])})
    return columns.set_axis([str(name).strip() for name in frame.columns], axis=1)
