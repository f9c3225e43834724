"""Separates a file's header from its data rows, skipping titles, units and totals."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TypeAlias, cast

import pyarrow as pa
import pyarrow.compute as pc

import glassfold.limits as limits
from glassfold.data.conventions import conventions
from glassfold.data.notes import note
from glassfold.data.readers.cells import (
    category_key,
    is_blank,
    looks_numeric,
    name_key,
    parse_number,
)
from glassfold.data.readers.dates import looks_like_date
from glassfold.data.readers.delimited import SAMPLE_ROWS, Block, Record, filled_width
from glassfold.errors import GlassfoldError, counted, listed

Rows: TypeAlias = list[str] | pa.RecordBatch  # one row, or many as columns
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?")


def split_header(
    records: Iterator[Record | Block], source: str
) -> tuple[list[str], bool, Iterator[Rows]]:
    """Return the column names, whether the file had a header, and the data rows."""
    sample = cast(list[Record], list(itertools.islice(records, SAMPLE_ROWS)))
    if not sample:
        raise GlassfoldError(f"The table in {source} is empty: the file has no rows.")
    if _lacks_cell_for_row_names([row for _, row in sample]):
        note(
            f"The header of {source} has one cell fewer than its rows, as R writes it. So the "
            "first cell of each row was taken as the row's name."
        )
        sample[0][1].insert(0, "")
    else:
        sample = _skip_title(sample, source)
    first, *others = (row for _, row in sample)
    has_header = _is_header(first, others, source)
    cells = len(first) if has_header else _cells_without_header([first, *others])
    width = min(max(map(filled_width, [first, *others])), cells)
    limits.check_limit(source, width, limits.COLUMNS, "columns")
    names = _choose_names(first[:width] if has_header else None, width, cells, source)
    if has_header and _are_units(others):
        note(
            f"Skipped line {sample[1][0]} of {source}, which seems to give units: "
            f"{listed(filter(None, others[0]), 4)}."
        )
        del sample[1]
    whole = [row for _, row in sample[has_header:] if len(row) >= len(names)]
    rows = _pad_rows(itertools.chain(sample[has_header:], records), names, whole, source)
    return names, has_header, _skip_total(rows, source)


def _lacks_cell_for_row_names(rows: list[list[str]]) -> bool:
    """Tell whether each row begins with a row name, for which the header has no cell."""
    header, *body = rows
    if conventions().header is False or {len(row) for row in body} != {len(header) + 1}:
        return False
    if not all(header) or any(map(_is_value, header)):
        return False
    row_names = [row[0] for row in body]
    are_counted = row_names == [str(n + 1) for n in range(len(body))]
    if not any(row[-1] for row in body):  # each row ends in a delimiter
        return False
    if are_counted or len(header) == 1 or len(body) == 1:
        return are_counted
    are_names = all(name.isdigit() or (name and not looks_numeric(name)) for name in row_names)
    if not are_names or len(set(row_names)) < len(body):
        return False
    # Under a title with a comma in it, the next row is the header. Here it must be data.
    columns = list(zip(*body, strict=True))
    is_alike = any(_is_value(top) or top in rest for top, *rest in columns)
    return is_alike and not _has_name_above_values(body[0], body[1:])


def _cells_without_header(rows: list[list[str]]) -> int:
    """Return the number of columns of a file with no header, whose first row may be short."""
    widest = max(map(len, rows))
    return widest if sum(len(row) == widest for row in rows) > len(rows) / 4 else len(rows[0])


def _skip_title(records: list[Record], source: str) -> list[Record]:
    """Drop the title lines above a table: those whose few cells do not reach across it."""
    widths = Counter(filled_width(row) for _, row in records)
    usual = max(widths, key=lambda width: (widths[width] * (width > 1), width))
    if 2 * widths[1] > len(records) and len(records[0][1]) >= usual:
        return records

    def is_title(row: list[str]) -> bool:
        is_short = len(row) < usual or (usual > 2 and sum(map(bool, row)) == 1)
        return filled_width(row) < usual and (is_short or filled_width(row) <= usual // 2)

    start = next(i for i, (_, row) in enumerate(records) if not is_title(row))
    start += _is_group_header([row[:usual] for _, row in records[start:]])
    # Unless a header follows, a line of several cells is no title, but a header or a row itself.
    first, *others = (row for _, row in records[start:])
    if start and not _is_header(first, others, source):
        while start and sum(map(bool, above := records[start - 1][1])) > 1:
            if conventions().header is False and not any(map(_is_value, above)):
                break
            start -= 1
    if start:
        note(f"Skipped {counted(start, 'line')} above the table in {source}.")
    return records[start:]


def _is_group_header(rows: list[list[str]]) -> bool:
    """Tell whether the first row only titles groups of columns, above the real header.

    Such a row has gaps, which a spreadsheet's merged cells leave.
    """
    if len(rows) < 7 or all(rows[0][1:]) or any(map(_is_value, rows[0] + rows[1])):
        return False
    columns = zip(*rows[2:], strict=False)
    return all(map(category_key, rows[1])) and any(all(map(_is_value, c)) for c in columns)


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or looks_like_date(cell)


def _are_mostly_values(cells: Collection[str]) -> bool:
    return 2 * sum(count for cell, count in Counter(cells).items() if _is_value(cell)) > len(cells)


def _has_name_above_values(first: list[str], rows: list[list[str]]) -> bool:
    """Tell whether the first row has a word above a column of numbers or dates, like a header."""
    columns = map(set, itertools.zip_longest(*rows, fillvalue=""))
    return any(
        category_key(name)
        and not _is_value(name)
        and name not in cells
        and _are_mostly_values(cells)
        for name, cells in zip(first, columns, strict=False)
    )


def _is_header(first: list[str], rows: list[list[str]], source: str) -> bool:
    options, keys = conventions(), set(map(name_key, first))
    known = set(map(name_key, options.columns or options.trained_on))
    if options.header is not None:
        return options.header
    if options.columns or (known & keys and options.had_header):
        return 2 * len(known & keys) > len(known) or not options.columns
    values = [cell for cell in first if _is_value(cell)]
    if len(values) > 1 and [*filter(None, first)] == [str(i) for i in range(len(values))]:
        note(f"The first row of {source} only numbers the columns, so it was taken as a header.")
        return True
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    pairs = [(name, set(cells)) for name, cells in zip(first, columns, strict=False) if name]
    recurs = sum(name in cells for name, cells in pairs)
    if _has_name_above_values(first, rows) or not (
        values or (recurs > 1 and 2 * recurs > len(pairs))
    ):
        return True
    years = [int(cell) for cell in values if cell.isascii() and cell.isdigit() and len(cell) < 9]
    if (
        len(years) == len(values) > 2
        and not recurs
        and set(map(int.__sub__, years[1:], years)) == {1}
    ):
        raise GlassfoldError(
            f"The first row of {source} could be column names or data: {listed(first, most=4)}. "
            "Say which with --header or --no-header."
        )
    return False


def _choose_names(header: list[str] | None, width: int, cells: int, source: str) -> list[str]:
    options, numbered = conventions(), [f"column {i + 1}" for i in range(width)]
    if header is not None and not options.columns:
        return [name or number for name, number in zip(header, numbered, strict=True)]
    if options.columns:
        if not width <= len(options.columns) <= cells:
            raise GlassfoldError(
                f"{source} has {counted(width, 'column')}, but --columns names "
                f"{len(options.columns)}. Give exactly one name for each column."
            )
        return list(options.columns)
    if not options.trained_on:
        note(
            f"{source} has no header, so its columns are named 'column 1' and so on. To name them, "
            "give --columns."
        )
        return numbered
    if not width <= len(options.trained_on) <= cells:
        raise GlassfoldError(
            f"{source} has no header, and {counted(width, 'column')} where the training file had "
            f"{len(options.trained_on)}. Name them with --columns, from "
            f"{listed(options.trained_on, 25)}."
        )
    if options.had_header:
        note(f"{source} has no header, so its columns were taken in the training file's order.")
    return list(options.trained_on)


def _are_units(rows: list[list[str]]) -> bool:
    """Tell whether the first row below the header gives units, such as "kg", or is only dashes."""
    if len(rows) > 1 and len(rows[0]) > 1 and not "".join(rows[0]).strip("-–—"):
        return True
    columns = [(cells[0], [*filter(None, cells[1:])]) for cells in zip(*rows, strict=False)]
    columns = [(top, filled) for top, filled in columns if len(filled) >= 5]
    if any(_is_value(top) and _are_mostly_values(filled) for top, filled in columns):
        return False
    if any(not is_blank(top) and top in filled for top, filled in columns):
        return False  # it shares a category with other rows, so it is one of them
    over_numbers = [top for top, filled in columns if _are_mostly_values(filled)]
    blanks = ("-", "none", "unknown", "missing")
    words = [cell for cell in over_numbers if category_key(cell) and cell.lower() not in blanks]
    return len(words) > 1


def _pad_rows(
    records: Iterator[Record | Block], names: list[str], whole: list[list[str]], source: str
) -> Iterator[Rows]:
    """Yield each row, padded with empty cells to the number of columns.

    `whole` is a sample of complete rows. A short row is refused if its cells do not fit the types
    that their columns have in that sample, since it may lack a cell in the middle.
    """
    width, short, first_short, kinds = len(names), 0, 0, None
    for record in _fit_blocks(records, width):
        if not isinstance(record, tuple):
            yield record
            continue
        line, row = record
        if len(row) == width:
            yield row
            continue
        problem = f"Line {line} of {source} has {counted(len(row), 'cell')}, but the table has"
        if any(row[width:]):
            raise GlassfoldError(
                f"{problem} {width} columns. A cell that contains the delimiter must be in double "
                "quotes."
            )
        if len(row) < width:
            kinds = kinds or [_is_value_column(cells) for cells in zip(*whole, strict=False)]
            for name, cell, kind in zip(names, row, kinds, strict=False):
                if kind is not None and _is_value(cell) != kind and not is_blank(cell):
                    raise GlassfoldError(
                        f"{problem} {width} columns, and {cell[:40]!r} is unlike the rest of "
                        f"column {name!r}. A cell seems to be missing from the middle of the row: "
                        "add an empty cell in its place."
                    )
            short, first_short = short + 1, first_short or line
        yield row[:width] + [""] * (width - len(row))
    if short:
        note(
            f"{source} has {counted(short, 'row')} with fewer than {width} cells, such as line "
            f"{first_short}. The last cells were taken as empty."
        )


def _fit_blocks(records: Iterator[Record | Block], width: int) -> Iterator[Record | pa.RecordBatch]:
    """Drop the empty columns beyond `width`. A block that still does not fit comes row by row."""
    for record in records:
        if not isinstance(record, Block):
            yield record
        elif record.columns.num_columns < width or any(
            pc.max(pc.binary_length(extra)).as_py() for extra in record.columns.columns[width:]
        ):
            yield from record.records()
        else:
            yield record.columns.select(range(width))


def _is_value_column(cells: Collection[str]) -> bool | None:
    """Return True if most cells are numbers or dates, False if none is, and None if unclear."""
    filled = [cell for cell in cells if not is_blank(cell)]
    if _are_mostly_values(filled):
        return True
    return False if len(filled) >= 5 and not any(map(_is_value, filled)) else None


def _skip_total(rows: Iterator[Rows], source: str) -> Iterator[Rows]:
    """Yield the rows, but drop a last row of totals, unless "Total" also begins an earlier row."""
    last, is_category, above = None, False, list[list[str]]()
    for row in _last_row_alone(rows):
        if last is not None:
            is_category = is_category or _has_total(last)
            if (room := SAMPLE_ROWS - len(above)) > 0:
                above += [last] if isinstance(last, list) else _as_lists(last[:room])
            yield last
        last = row
    if last is None:
        return
    if not is_category and _has_total(last) and _is_total_row(last, above):
        note(f"Skipped the last row of {source}, {last[0]!r}, which sums up the others.")
    else:
        yield last


def _last_row_alone(rows: Iterator[Rows]) -> Iterator[Rows]:
    last = None
    for row in rows:
        if last is not None:
            yield last
        last = row
    if isinstance(last, pa.RecordBatch):
        yield from [last[:-1], *_as_lists(last[-1:])]
    elif last is not None:
        yield last


def _as_lists(rows: pa.RecordBatch) -> list[list[str]]:
    return [*map(list, zip(*(column.to_pylist() for column in rows.columns), strict=True))]


def _has_total(rows: Rows) -> bool:
    if isinstance(rows, list):
        return bool(_TOTAL.fullmatch(rows[0]))
    return pc.match_substring_regex(rows.column(0), f"^(?:{_TOTAL.pattern})$").true_count > 0


def _is_total_row(last: list[str], above: list[list[str]]) -> bool:
    """Tell whether the last row sums up the rows above it.

    In a short table "average" may be a category that occurs once, so there the row must leave a gap
    where the others have none, or hold a column's sum or mean.
    """
    rest = [cell for cell in last[1:] if cell]
    if not rest or not above or not all(map(looks_numeric, rest)):
        return False
    first, *columns = zip(*above, strict=True)
    if len(above) == SAMPLE_ROWS or _is_value_column(first):
        return True
    return any(
        _is_sum_or_mean(cell, cells) if cell else _is_value_column(cells) is False and all(cells)
        for cell, cells in zip(last[1:], columns, strict=True)
    )


def _is_sum_or_mean(cell: str, cells: Collection[str]) -> bool:
    for given, *numbers in zip(*map(parse_number, [cell, *cells]), strict=True):  # by either mark
        known = [number for number in numbers if not math.isnan(number)]
        candidates = [sum(known), sum(known) / len(known)] if len(set(known)) > 1 else []
        if any(math.isclose(given, each, rel_tol=0.005) for each in candidates):
            return True
    return False
