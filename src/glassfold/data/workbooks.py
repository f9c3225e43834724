"""Tables in binary files: an Excel sheet as rows of text, and Parquet as frames."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import pandas as pd

import glassfold.limits as limits
from glassfold.data.cells import plain_number
from glassfold.data.conventions import conventions
from glassfold.data.delimited import Record
from glassfold.data.sources import opened, read_unzipped, source_name
from glassfold.errors import GlassfoldError, counted, listed, require_extra, unknown
from glassfold.files import PathLike

EXCEL, OLD_EXCEL, PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"


def sheet_records(path: PathLike) -> Iterator[Record]:
    require_extra("openpyxl", "excel")
    import openpyxl

    raw, source = read_unzipped(path), source_name(path)
    try:
        parts = zipfile.ZipFile(io.BytesIO(raw)).infolist()
        most = min(limits.FILE_BYTES, max(limits.GZIP_GRACE, limits.GZIP_RATIO * len(raw)))
        limits.check_limit(
            f"Unzipped, {source}", sum(part.file_size for part in parts), most, "bytes"
        )
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            rows = list(_rows(_chosen_sheet(book, source), source))
    except GlassfoldError:
        raise
    except Exception as error:  # a zip and an XML parser, each with faults of its own
        raise GlassfoldError(
            f"{source} is a zip file but no readable Excel workbook. Unzip it, or save it again."
        ) from error
    width = max((len(cells) for _, cells in rows), default=0)
    return ((line, cells + [""] * (width - len(cells))) for line, cells in rows)


def _chosen_sheet(book: Any, source: str) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (wanted := conventions().sheet) is not None:
        if wanted not in sheets:
            raise unknown(f"sheet of {source} named", wanted, sheets)
        return sheets[wanted]
    filled = [
        name for name, s in sheets.items() if s.sheet_state == "visible" and any(_rows(s, source))
    ]
    if len(filled) > 1:
        raise GlassfoldError(
            f"{source} has {counted(len(filled), 'sheet')}: {listed(filled)}. Choose with --sheet."
        )
    return sheets[filled[0]] if filled else book.worksheets[0]


def _rows(sheet: Any, source: str) -> Iterator[Record]:
    sheet.reset_dimensions()  # what a file says of its size may be wrong
    seen = 0
    for line, row in enumerate(sheet.iter_rows(), start=1):
        limits.check_limit(source, seen := seen + 1 + len(row), limits.SHEET_CELLS, "cells")
        if any(cells := [_text(cell.value, cell.number_format) for cell in row]):
            yield line, cells


def _text(value: Any, number_format: str | None) -> str:
    """A percentage is as the sheet shows it, and as its CSV would have it."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return plain_number(
            float(f"{100 * value:.15g}") if "%" in (number_format or "") else float(value)
        )
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value).strip()


def parquet_frames(path: PathLike, rows: int | None) -> Iterator[pd.DataFrame]:
    require_extra("pyarrow", "parquet")
    import pyarrow
    from pyarrow import parquet

    try:
        with opened(path) as file:
            content = parquet.ParquetFile(
                file if file.read(4) == PARQUET else io.BytesIO(read_unzipped(path))
            )
            if rows is None:
                cells = content.metadata.num_rows * content.metadata.num_columns
                limits.check_limit(source_name(path), cells, limits.FILE_BYTES // 8, "cells")
            for part in [content.read()] if rows is None else content.iter_batches(rows):
                yield part.to_pandas()
    except (pyarrow.ArrowException, ValueError, LookupError) as error:
        raise GlassfoldError(f"{source_name(path)} is a damaged Parquet file.") from error
