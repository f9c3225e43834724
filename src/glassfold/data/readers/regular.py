"""Splits regular lines into columns with Arrow, wherever it reads them as Python's `csv` does."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from glassfold.data.readers.sources import Passage
from glassfold.data.readers.texts import stripped
from glassfold.data.writing import unescape

_NO_DELIMITER = "\x1f"  # for a file of one column: a line that has it is not regular
_QUOTE, _NEWLINE = b'"\n'


def split_regular(
    passage: Passage, delimiter: str, width: int
) -> tuple[pa.RecordBatch | None, Passage]:
    """Return a passage's whole rows as stripped columns, and what is left of it.

    All of it is left unless each row has `width` cells, and each quote is around a cell.
    """
    text, delimiter = passage.text, delimiter or _NO_DELIMITER
    has_fence = b"`" in text and b"```" in text
    if has_fence or delimiter in ' "' or not delimiter.isascii():
        return None, passage
    end = _end_of_rows(text, ord(delimiter))
    rest = Passage(text[end:], text.count(b"\n", end))
    if not end or (rows := _split(memoryview(text)[:end], delimiter, width, b'"' in text)) is None:
        return None, passage
    # Spaces, quotes, apostrophes and all bytes beyond ASCII are counted, and so are the newlines.
    unusual = np.count_nonzero(np.frombuffer(text, np.int8, end) <= ord("'"))
    if unusual > len(rows):
        columns = [_tidy(column, b"'" in text) for column in rows.columns]
        if any(column is None for column in columns):
            return None, passage
        rows = pa.record_batch(columns, rows.schema.names)
    filled = _without_blank_rows(rows)
    # In a file of one column, a line of only "" is a missing cell, and not a blank line.
    return (None, passage) if width == 1 and len(filled) < len(rows) else (filled, rest)


def _end_of_rows(text: bytes, delimiter: int) -> int:
    """Return where the last whole row ends, or 0 if a quote neither opens nor closes a cell."""
    if b'"' not in text:
        return text.rfind(b"\n") + 1
    characters = np.frombuffer(text, np.uint8)
    quotes, ends = np.flatnonzero(characters == _QUOTE), np.flatnonzero(characters == _NEWLINE)
    end = int(ends[quotes.searchsorted(ends) % 2 == 0].max(initial=-1)) + 1
    opening, closing = quotes[quotes < end].reshape(-1, 2).T
    beside = characters[np.append(opening[opening > 0] - 1, closing + 1)]
    return end if np.all((beside == delimiter) | (beside == _QUOTE) | (beside == _NEWLINE)) else 0


def _split(text: memoryview, delimiter: str, width: int, has_quotes: bool) -> pa.RecordBatch | None:
    # Arrow gets a copy: its threads would abort the process if they freed Python's bytes at exit.
    copy, names = pa.allocate_buffer(len(text)), [*map(str, range(width))]
    np.copyto(np.frombuffer(copy, np.uint8), np.frombuffer(text, np.uint8))
    try:
        table = csv.read_csv(
            pa.BufferReader(copy),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException:
        return None
    return table.combine_chunks().to_batches()[0]


def _tidy(column: pa.Array, has_apostrophes: bool) -> pa.Array | None:
    """Strip the cells, and take away the apostrophes that escape formulas.

    Return None if one follows a space, since it then matters whether the cell was in quotes.
    """
    bare = stripped(column)
    if not has_apostrophes or not (count := pc.starts_with(bare, "'").true_count):
        return bare
    if pc.starts_with(column, "'").true_count < count:
        return None
    coded = column.dictionary_encode()
    texts = [unescape(text).strip() for text in coded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(coded.indices)


def _without_blank_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
    is_filled = np.zeros(len(rows), bool)
    for place in range(rows.num_columns):
        is_filled |= pc.binary_length(rows.column(place)).to_numpy() > 0
        if is_filled.all():
            return rows
    return rows.filter(pa.array(is_filled))
