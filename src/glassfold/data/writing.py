"""Writes a table as CSV that reads back unchanged, with formulas escaped (CSV injection)."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from glassfold.data.coded import BLANK, Chained, Coded, Marked, Results, as_arrow, as_list, widened

# Apostrophes before a formula are escaped too, so that reading can take exactly one away.
_FORMULA = re.compile(r"[\s']*[=+\-@\uff1d\uff0b\uff0d\uff20\t\r\n]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Most cells match this in Arrow, and so are seen to need no apostrophe and no quotes.
_PLAIN = r'^(-[0-9]+\.?[0-9]*|[\pL\pN][^",\r\n]*)$'
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_TEXT = pa.large_string()


def _needs_escape(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    >>> escape("=1+1"), escape("-5"), escape("a=b"), escape("'+ve")
    ("'=1+1", '-5', 'a=b', "''+ve")
    """
    return f"'{text}" if _needs_escape(text) else text


def unescape(text: str) -> str:
    """Take away the apostrophe that `escape` adds, and no other.

    >>> unescape("'=1+1"), unescape("'tis"), unescape("''+ve")
    ('=1+1', "'tis", "'+ve")
    """
    return text[1:] if text.startswith("'") and _needs_escape(text[1:]) else text


def as_csv(table: pd.DataFrame) -> str:
    columns = [_column_of(column) for _, column in table.items()]
    return (csv_header(table.columns) + csv_rows(columns)).decode()


def _column_of(column: pd.Series) -> Results:
    if column.dtype.kind == "M":  # pandas leaves out the times if all are midnight
        column = column.astype(str).where(column.notna())
    is_plain = isinstance(column.dtype, np.dtype)
    return column.to_numpy() if is_plain else column.to_numpy(object)


def csv_header(names: Iterable[object]) -> bytes:
    return csv_rows([[name] for name in names])


def csv_rows(columns: Iterable[Results]) -> bytes:
    """Return the columns as lines of CSV, in UTF-8."""
    if not (cells := [*map(_cells_of, columns)]) or not len(cells[0]):
        return b""
    if len(cells) == 1:  # an empty line would be no row
        cells = [pc.if_else(pc.equal(cells[0], ""), _text('""'), cells[0])]
    lines = pc.binary_join_element_wise(*cells, _text(","))
    whole = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), _text("\n"))
    return whole[0].as_buffer().to_pybytes() + b"\n"


def _cells_of(column: Results) -> pa.Array:
    """Return each value as it stands in the file."""
    if isinstance(column, Chained):
        return pa.concat_arrays([*map(_cells_of, column.parts)])
    if isinstance(column, Coded):
        codes = np.where(column.codes == BLANK, len(column.values), column.codes)
        return _cells_of([*column.values, None]).take(codes)
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return _spell_floats(column)
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        return pa.array(column).cast(_TEXT)
    if isinstance(column, Marked):
        column = column.joined()
    texts = column.cast(_TEXT) if isinstance(column, pa.Array) else _texts_of(column)
    return _changed(texts, pc.not_equal(texts, ""), _made_safe)


def _texts_of(column: Results) -> pa.Array:
    cells = column if isinstance(column, np.ndarray) else np.fromiter(as_list(column), object)
    if pd.api.types.infer_dtype(cells, skipna=False) != "string":
        return as_arrow([*map(str, np.where(pd.isna(cells), "", cells.astype(object)))])
    return as_arrow(cells)


def _spell_floats(numbers: np.ndarray) -> pa.Array:
    """Spell numbers as Python does. Arrow agrees, but for whole ones and when to use exponents."""
    sizes = np.abs(numbers)
    is_alike = (sizes > 1.1e-4) & (sizes < 1e9) & (numbers != np.floor(numbers))
    is_blank = np.isnan(numbers)
    texts = pa.array(numbers, mask=is_blank).cast(_TEXT).fill_null("")
    if not (is_other := ~is_alike & ~is_blank).any():
        return texts
    others = as_arrow([*map(repr, widened(numbers[is_other]).tolist())])
    return pc.replace_with_mask(texts, pa.array(is_other), others)


def _changed(texts: pa.Array, where: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if not where.true_count:
        return texts
    if not where.false_count:
        return change(texts)
    return pc.replace_with_mask(texts, where, change(texts.filter(where)))


def _made_safe(texts: pa.Array) -> pa.Array:
    def one_by_one(odd: pa.Array) -> pa.Array:
        distinct = odd.dictionary_encode()
        safe = [_quote(escape(text)) for text in distinct.dictionary.to_pylist()]
        return as_arrow(safe).take(distinct.indices)

    return _changed(texts, pc.invert(pc.match_substring_regex(texts, _PLAIN)), one_by_one)


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _text(text: str) -> pa.Scalar:
    return pa.scalar(text, _TEXT)
