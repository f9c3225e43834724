"""Which of a file's rows name the columns, and which are data."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator

import glassfold.limits as limits
from glassfold.data.conventions import conventions
from glassfold.data.notes import note
from glassfold.data.readers.cells import category_key, looks_numeric, name_key
from glassfold.data.readers.dates import looks_like_date
from glassfold.data.readers.delimited import Record
from glassfold.errors import GlassfoldError, counted, listed

_SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|average|mean):?")


def named_rows(
    records: Iterator[Record], source: str
) -> tuple[list[str], bool, Iterator[list[str]]]:
    """The names, whether the file gave them itself, and the data rows."""
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    if not sample:
        raise GlassfoldError(f"The table in {source} is empty: the file has no rows.")
    sample = _below_the_title(sample, source)
    first, *others = (row for _, row in sample)
    has_header = _is_header(first, others, source)
    width = max(map(_filled_width, [first, *others]))
    width = max(_filled_width(first), min(width, len(first)))
    limits.check_limit(source, width, limits.COLUMNS, "columns")
    names = _names(first[:width] if has_header else None, width, len(first), source)
    if has_header and _are_units(others):
        note(
            f"Skipped line {sample[1][0]} of {source}, which seems to give units: "
            f"{listed(filter(None, others[0]), 4)}."
        )
        del sample[1]
    rows = _checked(itertools.chain(sample[has_header:], records), len(names), source)
    return names, has_header, _without_total(rows, source)


def _filled_width(row: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _below_the_title(records: list[Record], source: str) -> list[Record]:
    """A title fills one cell, or a few that do not reach across the table."""
    widths = Counter(_filled_width(row) for _, row in records)
    usual = max(widths, key=lambda width: (widths[width] * (width > 1), width))
    if 2 * widths[1] > len(records) and len(records[0][1]) >= usual:
        return records

    def is_title(row: list[str]) -> bool:
        is_short = len(row) < usual or (usual > 2 and sum(map(bool, row)) == 1)
        return _filled_width(row) < usual and (is_short or _filled_width(row) <= usual // 2)

    start = next(i for i, (_, row) in enumerate(records) if not is_title(row))
    start += _names_groups([row[:usual] for _, row in records[start:]])
    if start:
        note(f"Skipped {counted(start, 'line')} above the table in {source}.")
    return records[start:]


def _names_groups(rows: list[list[str]]) -> bool:
    """Whether the first row has gaps, as merged cells leave, and the second is a whole header."""
    if len(rows) < 7 or all(rows[0][1:]) or any(map(_is_value, rows[0] + rows[1])):
        return False
    columns = zip(*rows[2:], strict=False)
    return all(map(category_key, rows[1])) and any(all(map(_is_value, c)) for c in columns)


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or looks_like_date(cell)


def _mostly_values(cells: Collection[str]) -> bool:
    return 2 * sum(count for cell, count in Counter(cells).items() if _is_value(cell)) > len(cells)


def _is_header(first: list[str], rows: list[list[str]], source: str) -> bool:
    said, keys = conventions(), set(map(name_key, first))
    known = set(map(name_key, said.columns or said.trained_on))
    if said.header is not None:
        return said.header
    if said.columns or (known & keys and said.had_header):
        return 2 * len(known & keys) > len(known) or not said.columns
    values = [cell for cell in first if _is_value(cell)]
    if len(values) > 1 and [*filter(None, first)] == [str(i) for i in range(len(values))]:
        note(f"The first row of {source} only numbers the columns, so it was taken as a header.")
        return True
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    pairs = [(name, set(cells)) for name, cells in zip(first, columns, strict=False) if name]
    recurs = sum(name in cells for name, cells in pairs)
    # A word above a column of numbers or dates is its name.
    heads_values = any(
        category_key(name) and not _is_value(name) and name not in cells and _mostly_values(cells)
        for name, cells in pairs
    )
    if heads_values or not (values or (recurs > 1 and 2 * recurs > len(pairs))):
        return True
    years = [int(cell) for cell in values if cell.isascii() and cell.isdigit() and len(cell) < 9]
    if (
        len(years) == len(values) > 2
        and not recurs
        and set(map(int.__sub__, years[1:], years)) == {1}
    ):
        raise GlassfoldError(
            f"The first row of {source} could be names or data: {listed(first, most=4)}. Say which "
            "with --header or --no-header."
        )
    return False


def _names(header: list[str] | None, width: int, cells: int, source: str) -> list[str]:
    said, numbered = conventions(), [f"column {i + 1}" for i in range(width)]
    if header is not None and not said.columns:
        return [name or number for name, number in zip(header, numbered, strict=True)]
    if said.columns:
        if not width <= len(said.columns) <= cells:
            raise GlassfoldError(
                f"{source} has {counted(width, 'column')}, but --columns names {len(said.columns)}."
            )
        return list(said.columns)
    if not said.trained_on:
        note(
            f"{source} has no header, so its columns are named 'column 1' and so on. "
            "--columns names them."
        )
        return numbered
    if not width <= len(said.trained_on) <= cells:
        raise GlassfoldError(
            f"{source} has no header, and {counted(width, 'column')} where the training file had "
            f"{len(said.trained_on)}. Name them with --columns, from {listed(said.trained_on, 25)}."
        )
    if said.had_header:
        note(f"{source} has no header, so its columns were taken in the training file's order.")
    return list(said.trained_on)


def _are_units(rows: list[list[str]]) -> bool:
    """Whether the first row has a word, or nothing, over each of several columns of numbers; or
    only dashes."""
    if len(rows) > 1 and len(rows[0]) > 1 and not "".join(rows[0]).strip("-–—"):
        return True
    columns = [(cells[0], [*filter(None, cells[1:])]) for cells in zip(*rows, strict=False)]
    columns = [(top, filled) for top, filled in columns if len(filled) >= 5]
    if any(_is_value(top) and _mostly_values(filled) for top, filled in columns):
        return False
    over_numbers = [top for top, filled in columns if _mostly_values(filled)]
    blanks = ("-", "none", "unknown", "missing")
    words = [cell for cell in over_numbers if category_key(cell) and cell.lower() not in blanks]
    return len(words) > 1


def _checked(records: Iterator[Record], width: int, source: str) -> Iterator[list[str]]:
    for line, row in records:
        if len(row) != width and (len(row) < width or any(row[width:])):
            raise GlassfoldError(
                f"Line {line} of {source} has {counted(len(row), 'cell')}, but the table has "
                f"{width} columns. Each row needs them all; a cell with a delimiter needs quotes."
            )
        yield row[:width]


def _without_total(rows: Iterator[list[str]], source: str) -> Iterator[list[str]]:
    """A last row that begins with "Total", unless that is one of its column's categories."""
    last, is_category = None, False
    for row in rows:
        if last is not None:
            is_category = is_category or bool(_TOTAL.fullmatch(last[0]))
            yield last
        last = row
    if last is None:
        return
    rest = [cell for cell in last[1:] if cell]
    if not is_category and _TOTAL.fullmatch(last[0]) and rest and all(map(looks_numeric, rest)):
        note(f"Skipped the last row of {source}, {last[0]!r}, which sums up the others.")
    else:
        yield last
