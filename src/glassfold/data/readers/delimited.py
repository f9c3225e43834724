"""The rows of a text file, cut at whichever delimiter suits it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import glassfold.limits as limits
from glassfold.data.readers.cells import looks_numeric
from glassfold.data.readers.sources import written_lines
from glassfold.data.writing import unescape
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, source_name

Record = tuple[int, list[str]]  # the line that a row ends on, and its cells
_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_FENCE = re.compile(r"```\w*\s*")  # around a table that was copied from Markdown
_SPACED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # the header of R's write.table


def records_of(path: PathLike) -> tuple[Iterator[Record], str]:
    """The rows that hold anything, and the delimiter; "" for a file of one column."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    lines = written_lines(path)
    start = list(itertools.islice(lines, _SAMPLE_LINES))
    if start and start[0].lower().startswith("sep=") and len(start[0]) == 6:  # as Excel writes
        delimiter, start[0] = start[0][4], "\n"
    elif start and _SPACED_NAMES.fullmatch(start[0]):
        delimiter = " "
    else:
        fitness = {candidate: _fitness(start, candidate) for candidate in _DELIMITERS}
        delimiter = max(fitness, key=fitness.__getitem__)
        delimiter = "" if _is_one_column(start, delimiter, fitness[delimiter][0]) else delimiter
    records = _records(itertools.chain(start, lines), delimiter or "\0", source_name(path))
    return records, delimiter


def filled_width(row: list[str]) -> int:
    """Count the cells up to the last that holds anything."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _is_one_column(lines: list[str], delimiter: str, fitness: float) -> bool:
    """Under a lone name, "1,5" is a number and not two cells."""
    name, *rest = [line.strip() for line in lines if line.strip()] or [""]
    is_lone = not any(candidate in name for candidate in _DELIMITERS)
    are_numbers = 2 * sum(map(looks_numeric, rest)) > len(rest)
    return is_lone and (not fitness or (delimiter == "," and are_numbers))


def _fitness(lines: list[str], delimiter: str) -> tuple[float, bool, int]:
    """How many of the first rows this delimiter cuts into one same number of cells, above 1. In a
    tie the comma loses, since it may be a decimal mark."""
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


def _records(lines: Iterable[str], delimiter: str, source: str) -> Iterator[Record]:
    read: list[str] = []
    widths: set[int] = set()  # of the rows since the first of the widest
    widest = 0

    def noted() -> Iterator[str]:
        for line in lines:
            read.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            is_ended = read[-1].endswith("\n")
            if len(read) > 1 or (not is_ended and read[0].count('"') % 2):
                _check_quotes(read, delimiter, reader.line_num - len(read) + 1)
            may_be_escaped = len(read) > 1 or "'" in read[0]
            cells = list(map(str.strip, map(unescape, row) if may_be_escaped else row))
            is_blank = not any(cells) and read[-1].strip() != '""'  # that is a lone missing cell
            if not is_blank and not _FENCE.fullmatch(read[0]):
                if len(cells) not in widths:
                    if not is_ended and len(cells) < widest:
                        raise GlassfoldError(
                            f"{source} seems to be cut off: line {reader.line_num} stops after "
                            f"{len(cells)} of {widest} cells. If that row is whole, end its line."
                        )
                    if filled_width(cells) > widest:
                        widest, widths = filled_width(cells), set()
                    widths.add(len(cells))
                yield reader.line_num, cells
            read.clear()
    except csv.Error as error:
        raise GlassfoldError(f"{source} is not a well-formed table: {error}.") from None


def _check_quotes(lines: list[str], delimiter: str, first: int) -> None:
    """A stray quote would take the rows after it into one cell, and so lose them."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise csv.Error(f"the quote opened on line {first} is not closed at a cell's end") from None
