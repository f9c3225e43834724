"""Splits a text file into rows and cells, detecting its delimiter.

Python's `csv` splits the first rows, and defines what a row is. Arrow splits each later passage
that it reads in the same way.
"""

import csv
import io
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, final

import pyarrow as pa

import glassfold.limits as limits
from glassfold.data.readers.cells import looks_numeric
from glassfold.data.readers.regular import split_regular
from glassfold.data.readers.sources import Passage, passages
from glassfold.data.writing import unescape
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, source_name

Record = tuple[int, list[str]]  # the line that a row ends on, and its cells
_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
SAMPLE_ROWS = 200  # the first rows, which always come one at a time
_FENCE = re.compile(r"```\w*\s*")  # around a table that was copied from Markdown
_SPACED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # the header of R's write.table


class Block(NamedTuple):
    """Many rows of one width, as columns."""

    columns: pa.RecordBatch
    records: Callable[[], Iterator[Record]]  # the same rows one at a time, with their lines


@final
class _Lines:
    """A file's lines, which are taken one at a time or by the rest of a passage."""

    def __init__(self, passages: Iterator[Passage], done: int = 0) -> None:
        self._passages, self.done = passages, done
        self._text, self._left = io.BytesIO(), 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        while not (line := self._text.readline()):
            self.put(next(self._passages))
        self.done, self._left = self.done + 1, self._left - 1
        return line.decode()

    def put(self, passage: Passage) -> None:
        self._text, self._left = io.BytesIO(passage.text), passage.lines

    def take(self) -> Passage | None:
        """Take the rest of this passage, or else the next one. Its lines are not yet `done`."""
        rest = self._text.read()
        return Passage(rest, self._left) if rest else next(self._passages, None)


def read_records(path: PathLike) -> tuple[Iterator[Record | Block], str]:
    """Return the non-empty rows and the delimiter, which is "" for a file of one column."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    lines = _Lines(passages(path))
    start = list(itertools.islice(lines, _SAMPLE_LINES))
    if start and start[0].lower().startswith("sep=") and len(start[0]) == 6:  # as Excel writes
        delimiter, start[0] = start[0][4], "\n"
    elif start and _SPACED_NAMES.fullmatch(start[0]):
        delimiter = " "
    else:
        fitness = {candidate: _score_delimiter(start, candidate) for candidate in _DELIMITERS}
        delimiter = max(fitness, key=fitness.__getitem__)
        delimiter = "" if _is_one_column(start, delimiter, fitness[delimiter][0]) else delimiter
    return _split_file(start, lines, delimiter, source_name(path)), delimiter


def _split_file(
    start: list[str], lines: _Lines, delimiter: str, source: str
) -> Iterator[Record | Block]:
    """Yield the rows of a file, whose `start` has been taken from its `lines`."""

    def again(text: bytes, before: int) -> Callable[[], Iterator[Record]]:
        own = _Lines(iter([Passage(text, 0)]), before)
        return lambda: _split_records(own, delimiter, source, lambda: own.done)

    def line() -> int:
        return lines.done - operator.length_hint(first)

    first, irregular_until = iter(start), 0
    records = _split_records(itertools.chain(first, lines), delimiter, source, line)
    for count, (number, cells) in enumerate(records, 1):
        width = len(cells)
        yield number, cells
        while count >= SAMPLE_ROWS and lines.done >= irregular_until and (passage := lines.take()):
            columns, rest = split_regular(passage, delimiter, width)
            if columns is not None and len(columns):
                yield Block(columns, again(passage.text[: -len(rest.text) or None], lines.done))
            lines.done += passage.lines - rest.lines
            lines.put(rest)
            irregular_until = lines.done + max(rest.lines, bool(rest.text))


def filled_width(row: list[str]) -> int:
    """Return the number of cells in a row, not counting the empty ones at its end."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _is_one_column(lines: list[str], delimiter: str, fitness: float) -> bool:
    """Tell whether a file has only one column.

    If the header is a single name, a line such as "1,5" is one number and not two cells.
    """
    name, *rest = [line.strip() for line in lines if line.strip()] or [""]
    is_lone = not any(candidate in name for candidate in _DELIMITERS)
    are_numbers = 2 * sum(map(looks_numeric, rest)) > len(rest)
    return is_lone and (not fitness or (delimiter == "," and are_numbers))


def _score_delimiter(lines: list[str], delimiter: str) -> tuple[float, bool, int]:
    """Score a delimiter by the share of rows that it splits into the same number of cells.

    The rest of the tuple breaks ties. The comma loses them, since it may be a decimal mark.
    """
    try:
        rows = filter(any, csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        widths = [len(row) for row in rows]
    except csv.Error:
        return 0, False, 0
    width, count = Counter([width for width in widths if width > 1] or [1]).most_common(1)[0]
    if widths and widths[0] == max(widths) > 1:  # the rows may leave off their empty last cells
        width, count = widths[0], len(widths) - widths.count(1)
    is_usual = width > 1 and (
        2 * count > len(widths) or (set(widths[-count:]) == {width} and count > 1)
    )
    if is_usual:
        return count / len(widths), delimiter != ",", width
    return 0, width > 1 and widths[0] > 1, delimiter == ","


def _split_records(
    lines: Iterable[str], delimiter: str, source: str, line_number: Callable[[], int]
) -> Iterator[Record]:
    delimiter = delimiter or "\0"
    row_lines: list[str] = []
    widths: set[int] = set()  # of the rows since the first of the widest
    widest = 0

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            is_ended = row_lines[-1].endswith("\n")
            if len(row_lines) > 1 or (not is_ended and row_lines[0].count('"') % 2):
                _check_quotes(row_lines, delimiter, line_number() - len(row_lines) + 1)
            may_be_escaped = len(row_lines) > 1 or "'" in row_lines[0]
            cells = list(map(str.strip, map(unescape, row) if may_be_escaped else row))
            # A line of only "" is one missing cell, and not a blank line.
            is_blank = not any(cells) and row_lines[-1].strip() != '""'
            if not is_blank and not _FENCE.fullmatch(row_lines[0]):
                if len(cells) not in widths:
                    if not is_ended and len(cells) < widest:
                        raise GlassfoldError(
                            f"{source} seems to be cut off: line {line_number()} stops after "
                            f"{len(cells)} of {widest} cells. If that row is complete, add a line "
                            "break after it."
                        )
                    if filled_width(cells) > widest:
                        widest, widths = filled_width(cells), set()
                    widths.add(len(cells))
                yield line_number(), cells
            row_lines.clear()
    except csv.Error as error:
        raise GlassfoldError(f"{source} is not a well-formed table: {error}.") from None


def _check_quotes(lines: list[str], delimiter: str, first: int) -> None:
    """Refuse an unclosed quote, which would swallow the following rows into one cell."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise csv.Error(f"the quote opened on line {first} is not closed at a cell's end") from None
