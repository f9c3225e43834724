"""A table from a delimited file or a DataFrame, with its cells not yet interpreted."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.data.cells import Cells, decimal_mark, key, looks_numeric
from glassfold.data.notes import note
from glassfold.data.sources import read_text
from glassfold.errors import GlassfoldError, counted, listed, unknown
from glassfold.files import PathLike

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200


@final
@dataclass(frozen=True)
class Table:
    """Each column is numbers, dates or stripped text. The index counts data rows from 1."""

    frame: pd.DataFrame
    source: str
    decimal: str | None  # the mark that the file uses for decimals, if it shows which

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
        return Cells(found[0], self.frame[found[0]], self.source, self.decimal)

    def require(self, names: list[str]) -> None:
        absent = [name for name in names if not self.matches(name)]
        if absent:
            raise GlassfoldError(
                f"{self.source} lacks {counted(len(absent), 'column')} that the model needs: "
                f"{listed(absent)}. It has {listed(self.frame.columns)}."
            )


def name_key(name: str) -> str:
    return key(str(name).replace("_", " "))


def read_table(data: Any, only_numbers: bool = False) -> Table:
    """A file of `only_numbers` needs no header."""
    if isinstance(data, pd.DataFrame):
        frame, source, delimiter = _from_frame(data), "the DataFrame", ","
    elif isinstance(data, str) or hasattr(data, "__fspath__"):
        (frame, delimiter), source = _from_file(data, only_numbers), str(data)
    else:
        raise GlassfoldError(f"A table is a path or a DataFrame, not {type(data).__name__}.")
    if frame.empty:
        raise GlassfoldError(f"The table in {source} is empty: it has no data rows.")
    repeated = [name for name, count in Counter(frame.columns).items() if count > 1]
    if repeated:
        raise GlassfoldError(f"{source} has several columns named {listed(repeated)}.")
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    marks = {decimal_mark(frame[name]) for name in frame.columns} - {None}
    decimal = marks.pop() if len(marks) == 1 else "." if delimiter == "," else None
    return Table(frame, source, decimal)


def _from_frame(frame: pd.DataFrame) -> pd.DataFrame:
    def plain(column: "pd.Series[Any]") -> Any:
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


def _from_file(path: PathLike, only_numbers: bool) -> tuple[pd.DataFrame, str]:
    text = read_text(path)
    delimiter = max(_DELIMITERS, key=lambda candidate: _fitness(text, candidate))
    try:
        records = list(_records(text, delimiter))
    except csv.Error as error:
        raise GlassfoldError(f"{path} is not a well-formed table: {error}.") from None
    if not records:
        raise GlassfoldError(f"The table in {path} is empty: the file has no rows.")
    first = records[0][1][: _filled_width(records[0][1])]
    if only_numbers and 2 * sum(map(looks_numeric, first)) > len(first):
        if len(first) > 1 and first == [str(i) for i in range(len(first))]:
            note(f"The first row of {path} only numbers the columns, so it was taken as a header.")
            del records[0]
        records.insert(0, (0, [f"column {i + 1}" for i in range(len(first))]))
    (_, header), *body = _from_header(records, path)
    width = max(_filled_width(row) for _, row in [(0, header), *body[:_SAMPLE_ROWS]])
    width = min(width, len(header)) if width > _filled_width(header) else _filled_width(header)
    for line, row in body:
        if len(row) < width or any(row[width:]):
            raise GlassfoldError(
                f"Line {line} of {path} has {counted(len(row), 'cell')}, but the header has "
                f"{width}. Each row needs them all; a cell with {delimiter!r} needs quotes."
            )
    names = [name or f"column {i + 1}" for i, name in enumerate(header[:width])]
    frame = pd.DataFrame([row[:width] for _, row in body], columns=names, dtype=object)
    return frame, delimiter


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line it ends on."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines, done = list(io.StringIO(text)), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if reader.line_num > done + 1:
            _check_quotes(lines[done : reader.line_num], delimiter, done + 1)
        cells, done = [cell.strip() for cell in row], reader.line_num
        if any(cells) or lines[done - 1].strip() == '""':  # the missing cell of a one-column table
            yield done, cells


def _check_quotes(lines: list[str], delimiter: str, first: int) -> None:
    """A stray quote would take the rows after it into one cell, and so lose them."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise csv.Error(f"the quote opened on line {first} is not closed at a cell's end") from None


def _fitness(text: str, delimiter: str) -> tuple[float, int]:
    """How many of the first rows this delimiter cuts into one same number of cells, above 1."""
    start = text[:1_000_000]
    reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
    try:
        widths = [len(row) for row in itertools.islice(filter(any, reader), _SAMPLE_ROWS)]
    except csv.Error:
        return 0, 0
    width, count = Counter(widths).most_common(1)[0] if widths else (1, 0)
    return (count / len(widths), width) if width > 1 and count > len(widths) / 2 else (0, 0)


def _filled_width(row: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _from_header(
    records: list[tuple[int, list[str]]], path: PathLike
) -> list[tuple[int, list[str]]]:
    """The rows from the header on: a title above it fills only a cell or two."""
    widths = Counter(_filled_width(row) for _, row in records[:_SAMPLE_ROWS])
    usual = max(widths, key=lambda width: (widths[width], width))
    start = next(
        i for i, (_, row) in enumerate(records) if _filled_width(row) >= min(usual, usual // 2 + 1)
    )
    if start:
        note(f"Skipped {counted(start, 'line')} above the header of {path}.")
    header, rows = records[start][1], [row for _, row in records[start + 1 : _SAMPLE_ROWS]]
    recurs = any(name and row[i : i + 1] == [name] for row in rows for i, name in enumerate(header))
    numbers = [name for name in header if looks_numeric(name)]
    counts_up = (
        all(name.isdigit() for name in numbers)
        and len(set(numbers)) > 2
        and all(int(later) > int(earlier) for earlier, later in itertools.pairwise(numbers))
    )
    if numbers and not counts_up and (recurs or len(numbers) >= len(header) - 1):
        raise GlassfoldError(
            f"{path} seems to have no header: its first row is {listed(header, most=4)}. "
            "Add a first line that names the columns."
        )
    return records[start:]
