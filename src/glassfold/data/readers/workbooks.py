"""Reads tables from binary files: an Excel sheet as rows of text, and Parquet as data frames."""

import datetime
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow

import glassfold.limits as limits
from glassfold.data.conventions import conventions
from glassfold.data.notes import note
from glassfold.data.readers.cells import NumberText, plain_number
from glassfold.data.readers.delimited import Record
from glassfold.data.readers.frames import keeping_digits
from glassfold.errors import GlassfoldError, counted, listed, raise_if_ours, require_extra, unknown
from glassfold.files import PathLike, opened, read_unzipped, source_name

EXCEL, OLD_EXCEL, PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"
_PAGE_BUFFER = 2**16  # bytes, for each column
_FORMULA = re.compile(rb"<(\w+:)?f[\s>/]")
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')  # in a number format


def sheet_records(path: PathLike) -> Iterator[Record]:
    require_extra("openpyxl", "excel")
    import openpyxl

    raw, source = read_unzipped(path), source_name(path)
    try:
        archive = zipfile.ZipFile(io.BytesIO(raw))
        most = min(limits.FILE_BYTES, max(limits.GZIP_GRACE, limits.GZIP_RATIO * len(raw)))
        size = sum(part.file_size for part in archive.infolist())
        limits.check_limit(f"Unzipped, {source}", size, most, "bytes")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            sheet = _choose_sheet(book, source)
            rows = list(_rows(sheet, source))
            if any(_FORMULA.search(archive.read(name)) for name in archive.namelist()):
                formulas = openpyxl.load_workbook(io.BytesIO(raw), read_only=True)[sheet.title]
                is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
                _check_formulas(sheet, formulas, is_stale, source)
    except GlassfoldError:
        raise
    except Exception as error:  # a zip and an XML parser, each with faults of its own
        raise_if_ours(error)
        raise GlassfoldError(
            f"{source} is a zip file but no readable Excel workbook. Unzip it, or save it again."
        ) from error
    margin = min((next(i for i, x in enumerate(cells) if x) for _, cells in rows), default=0)
    width = max((len(cells) for _, cells in rows), default=0)
    return ((line, cells[margin:] + [""] * (width - len(cells))) for line, cells in rows)


def _choose_sheet(book: Any, source: str) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (wanted := conventions().sheet) is not None:
        if wanted not in sheets:
            raise unknown(f"sheet of {source} named", wanted, sheets)
        return sheets[wanted]
    filled = [
        name for name, s in sheets.items() if s.sheet_state == "visible" and any(_rows(s, source))
    ]
    wide = (n for n in filled if any(sum(map(bool, r)) > 1 for _, r in _rows(sheets[n], source)))
    if len(filled) > 1 and len(tables := list(wide)) == 1:
        note(f"Read sheet {tables[0]!r} of {source}, the only one with several columns.")
        return sheets[tables[0]]
    if len(filled) > 1:
        raise GlassfoldError(
            f"{source} has {counted(len(filled), 'sheet')}: {listed(filled)}. Choose with --sheet."
        )
    return sheets[filled[0]] if filled else book.worksheets[0]


def _cells(sheet: Any, source: str) -> Iterator[Any]:
    sheet.reset_dimensions()  # what a file says of its size may be wrong
    seen = 0
    for row in sheet.iter_rows():
        limits.check_limit(source, seen := seen + 1 + len(row), limits.SHEET_CELLS, "cells")
        yield row


def _rows(sheet: Any, source: str) -> Iterator[Record]:
    for line, row in enumerate(_cells(sheet, source), start=1):
        if any(texts := list(map(_text, row))):
            yield line, texts


def _check_formulas(sheet: Any, formulas: Any, is_stale: bool, source: str) -> None:
    """Refuse a sheet with formulas whose results were never computed.

    A workbook that a script wrote stores no result for a formula, or a placeholder of 0.
    """
    for rows in zip(_cells(sheet, source), _cells(formulas, source), strict=True):
        for cell, formula in zip(*rows, strict=True):
            is_unset = cell.value is None or (is_stale and cell.value == 0)
            if formula.data_type == "f" and cell.data_type == "n" and is_unset:
                raise GlassfoldError(
                    f"Cell {cell.coordinate} of {source} holds a formula with no stored value. "
                    "Open the file in a spreadsheet program, recalculate it and save it again."
                )


def _text(cell: Any) -> str:
    """Return an Excel cell as text. A percentage is as the sheet shows it, so 0.05 gives 5."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_percent = "%" in _LITERAL.sub("", cell.number_format or "")
        return NumberText(plain_number(float(f"{100 * value:.15g}" if is_percent else value)))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "#N/A" if cell.data_type == "e" else "" if value is None else str(value).strip()


def parquet_frames(path: PathLike, most: int | None) -> Iterator[pd.DataFrame]:
    """Yield a Parquet file whole, or in parts of at `most` so many cells."""
    from pyarrow import parquet

    try:
        with opened(path) as file:
            plain = file if file.read(4) == PARQUET else io.BytesIO(read_unzipped(path))
            # With a buffer, a long row group is read a page at a time.
            content = parquet.ParquetFile(plain, buffer_size=_PAGE_BUFFER, pre_buffer=False)
            if most is None:
                cells = content.metadata.num_rows * content.metadata.num_columns
                limits.check_limit(source_name(path), cells, limits.FILE_BYTES // 8, "cells")
                parts = [content.read()]
            else:
                rows = max(1, most // max(content.metadata.num_columns, 16))
                parts = content.iter_batches(rows, use_threads=False)
            stored, done = content.schema_arrow.pandas_metadata or {}, 0
            for part in parts:
                part.validate(full=True)  # its text stays in Arrow, so nothing else checks it
                frame = keeping_digits(part.to_pandas(), functools.partial(_values_in, part))
                yield _restore_pandas_metadata(frame, stored, done)
                done += part.num_rows
    except (pyarrow.ArrowException, ValueError, LookupError) as error:
        raise GlassfoldError(
            f"{source_name(path)} is a damaged Parquet file. Write it again, or use another copy."
        ) from error


def _values_in(part: Any, name: str) -> list[Any]:
    return part[str(name)].to_pylist()


def _restore_pandas_metadata(
    frame: pd.DataFrame, stored: dict[str, Any], first: int
) -> pd.DataFrame:
    """Restore the categorical dtypes and the index that pandas stored in a Parquet file.

    An unnamed index that only numbers the rows is not made a column.
    """
    for index in stored.get("index_columns", []):
        if isinstance(index, dict):  # a range, of which only the ends are stored
            numbers = index["start"] + index["step"] * pd.RangeIndex(first, first + len(frame))
            frame.index = numbers.rename(index["name"])
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    is_data = [level.name is not None or level.dtype.kind == "M" for level in levels]
    kept = [i for i, level in enumerate(levels) if is_data[i] and level.name not in frame]
    frame = frame.reset_index(kept) if kept else frame
    coded = (c["name"] for c in stored.get("columns", []) if c["pandas_type"] == "categorical")
    return frame.astype({name: "category" for name in coded if name in frame})
