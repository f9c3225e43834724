"""Interprets the cells of a column as missing values, numbers, flags, dates or categories."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, TypeAlias, final

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from glassfold.data.conventions import conventions
from glassfold.data.readers.decimals import COMMA, OTHER, POINT, Votes, infer_decimal_mark
from glassfold.data.readers.packed import Packed, is_varied
from glassfold.data.writing import unescape
from glassfold.errors import GlassfoldError, in_prose
from glassfold.ndarrays import Bools, Floats, Ints

CellValues: TypeAlias = np.ndarray | Packed  # floats, or stripped text
_ERROR_VALUES = (  # of spreadsheets, in English, German and French
    "#n/a #null! #value! #div/0! #ref! #num! #name? #spill! #calc! #field! #blocked! #connect! "
    "#busy! #unknown! #python! #timeout! #external! #getting_data #error! "
    "#nv #wert! #zahl! #bezug! #valeur! #nombre! #nom?"
)
MISSING = frozenset(
    ["", "?", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", *_ERROR_VALUES.split()]
) | {f"err:{code}" for code in range(501, 541)}
# These can be real categories, so they mean missing only among numbers and dates.
_NO_VALUE = MISSING | {"-", "--", "–", "—", ".", "none", "nil", "missing", "unknown"}
FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "on"], "yes"),
    **dict.fromkeys(["0", "false", "f", "no", "n", "off"], "no"),
}

_MIN_CELLS_TO_FACTORISE = 8
_CURRENCY = r"(?:us|[acr])?[$€£¥₹₩₽₺₪¢]|usd|eur|gbp|chf|jpy|inr|cad|aud|kr\.?|zł"
_DECORATION = re.compile(rf"^([-+]?)\s*(?:{_CURRENCY})\s*|\s*(?:{_CURRENCY}|%)$")
_PLAIN = re.compile(r"-?(?:0\.\d+|\d+(?:\.(?!\d{3}$)\d+)?)", re.ASCII)  # most numbers: a short cut
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|{lakhs}\d+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other, lakhs in [(".", ",", r"[1-9]\d?(?:,\d\d)+,\d{3}|"), (",", ".", "")]
}


def text_key(text: str) -> str:
    """Normalise case, spacing and Unicode form, so that texts differing only in those are equal."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def name_key(name: str) -> str:
    return text_key(unescape(str(name)).replace("_", " "))


def _strip_decoration(text: str) -> str:
    """Remove currency and percent signs, and write a negative number with a leading minus."""
    text = text_key(text).replace("−", "-")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    text = _DECORATION.sub(lambda match: match[1] or "", text)
    return f"-{text[:-1]}" if text.endswith("-") else text  # as accounting systems export


class NumberText(str):
    """The text of a cell that its file stored as a number, so that "." is its decimal mark."""


def parse_number(text: str) -> tuple[float, float]:
    """Parse a number twice: with a decimal point, and with a decimal comma. A failure gives NaN."""
    if isinstance(text, NumberText):
        return float(text), float(text)
    if _PLAIN.fullmatch(text):
        return float(text), np.nan if POINT in text else float(text)
    bare = _strip_decoration(text)
    point, comma = (
        float(re.sub(f"[{OTHER[mark]} '’]", "", bare).replace(COMMA, POINT))
        if pattern.fullmatch(bare)
        else np.nan
        for mark, pattern in _NUMBER_PATTERNS.items()
    )
    return point, comma


def _parse_numbers(texts: np.ndarray) -> tuple[Floats, Floats]:
    both = np.fromiter(map(parse_number, texts), (float, 2), len(texts))
    point, comma = np.where(np.isfinite(both), both, np.nan).T
    return point, comma


def looks_numeric(text: str) -> bool:
    return not all(map(math.isnan, parse_number(text)))


def is_blank(text: str) -> bool:
    """Tell whether the text means that a number or a date is missing."""
    return text_key(text) in _NO_VALUE


def plain_number(value: float) -> str:
    return "" if np.isnan(value) else str(int(value)) if value.is_integer() else repr(float(value))


@final
@dataclass(frozen=True)
class CellStore:
    """The cells of one chunk of a table, and the decimal marks and date orders found in them."""

    columns: dict[str, CellValues] = field(default_factory=dict)
    index: pd.Index = field(default_factory=lambda: pd.RangeIndex(0))  # consecutive row numbers
    delimiter: str = COMMA  # a comma if the source is no text file: that suggests points
    # The format decided for each column and flag. All the parts of a file share it.
    earlier: dict[tuple[str, str], Any] = field(default_factory=dict)
    marks: dict[str, str | None] = field(default_factory=dict)
    votes: list[Votes] = field(default_factory=list)  # of all the columns, once they are counted
    # Each column's numbers under either decimal mark: for each cell, or each word if it is packed.
    readings: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)

    def positions(self, index: pd.Index) -> Ints:
        return index.to_numpy() - self.index[0]

    def held(self, name: str, index: pd.Index) -> CellValues:
        column = self.columns[name]
        return column if index.equals(self.index) else column[self.positions(index)]


@final
@dataclass(frozen=True)
class Cells:
    """The cells of one column, with methods that interpret them."""

    name: str
    held: CellValues
    index: pd.Index  # each cell's row number
    source: str
    writing: CellStore = field(default_factory=CellStore)
    frame: pd.DataFrame | None = None  # their source, if it had dtypes
    is_as_read: bool = False  # whether the values are still those of `writing`

    @staticmethod
    def of(name: str, texts: Sequence[str], source: str) -> "Cells":
        return Cells(name, np.array(texts, object), pd.RangeIndex(1, len(texts) + 1), source)

    @property
    def _is_text(self) -> bool:
        return isinstance(self.held, Packed) or self.held.dtype.kind != "f"

    @property
    def values(self) -> pd.Series:
        held = self.texts() if isinstance(self.held, Packed) else self.held
        return pd.Series(held, self.index, held.dtype, self.name)

    @cached_property
    def typed(self) -> pd.Series | None:
        """The cells with their original dtype, or None unless they came from a data frame."""
        return None if self.frame is None else self.frame[self.name].loc[self.index]

    @property
    def is_categorical(self) -> bool:
        return self.typed is not None and isinstance(self.typed.dtype, pd.CategoricalDtype)

    def at(self, positions: Ints) -> "Cells":
        return replace(self, held=self.held[positions], index=self.index[positions], frame=None)

    def each(self, function: Callable[[str], object], dtype: DTypeLike = object) -> np.ndarray:
        """Apply `function` to each cell's text, calling it once for each distinct text."""
        codes, distinct = self._distinct
        texts = distinct if distinct.dtype == object else map(plain_number, distinct)
        results = np.empty(len(distinct), dtype)
        results[:] = [function(text) for text in texts]
        return results[codes]

    @cached_property
    def _distinct(self) -> tuple[Ints | slice, np.ndarray]:
        """The column's distinct values, as a pair: each cell's index into them, and the values.

        A very short column is not worth deduplicating, so its values are returned as they are.
        """
        if isinstance(held := self.held, Packed):
            return held.distinct()
        return (
            (slice(None), held)
            if len(held) < _MIN_CELLS_TO_FACTORISE
            else pd.factorize(held, use_na_sentinel=False)
        )

    def texts(self) -> np.ndarray:
        return self.each(str)

    def keys(self) -> np.ndarray:
        """Return each cell as a normalised category, or "" where it is missing."""
        return self.each(category_key)

    def blank(self) -> Bools:
        blank = ~self.are_numbers()
        others = self.at(np.flatnonzero(blank))
        blank[blank] = others.each(is_blank, bool)
        return blank

    @cached_property
    def _parsed(self) -> tuple[Floats, Floats]:
        """Each cell parsed as a number twice: assuming a decimal point, and a decimal comma."""
        held, cache = self.held, self.writing.readings
        if not self.is_as_read or not self._is_text:
            return self._parse()
        if isinstance(held, Packed):
            if self.name not in cache:
                cache[self.name] = _parse_numbers(held.words)
            return held.readings(cache[self.name])
        if self.name not in cache:
            cache[self.name] = self._full_column(self.name)._parse()
        point, comma = cache[self.name]
        positions = self.writing.positions(self.index)
        return point[positions], comma[positions]

    def _full_column(self, name: str) -> "Cells":
        """Return the named column with every row that was read, not just this selection of rows."""
        if name == self.name and (
            not self.writing.columns or self.index.equals(self.writing.index)
        ):
            return self
        held, index = self.writing.columns[name], self.writing.index
        return replace(self, name=name, held=held, index=index, is_as_read=True)

    def _parse(self) -> tuple[Floats, Floats]:
        if not isinstance(held := self.held, Packed):
            if not self._is_text:
                numbers = np.where(np.isfinite(held), held, np.nan)
                return numbers, numbers
            # A text file gives valid Unicode and no `NumberText`, so only its cells are packed.
            if self.frame is not None or not is_varied(held) or set(map(type, held)) != {str}:
                places, texts = self._distinct
                point, comma = _parse_numbers(texts)
                return point[places], comma[places]
            held = Packed.of(held)
        return held.readings(_parse_numbers(held.words))

    def are_numbers(self) -> Bools:
        return ~np.isnan(np.fmax(*self._parsed))

    def votes(self) -> Votes:
        point, comma = self._parsed
        is_point, is_comma = ~np.isnan(point), ~np.isnan(comma)
        either = is_point & is_comma & (point != comma)
        return Votes(is_point & ~is_comma, is_comma & ~is_point, either)

    def numbers(self, trained: str | None = None, whole: bool = False) -> Floats:
        """Return each cell's number, or NaN if it is not a finite one.

        Percent and currency signs are dropped. `trained` is the training file's decimal mark, and
        `whole` says that the column had only whole numbers in training.
        """
        first, second = self._parsed[:: -1 if self.mark(trained, whole) == COMMA else 1]
        return np.where(np.isnan(first), second, first)

    def mark(self, trained: str | None = None, whole: bool = False) -> str | None:
        """Return the column's decimal mark (point or comma), or None if it affects no cell.

        `trained` is the training file's mark, and `whole` says that the column had only whole
        numbers in training.
        """
        if conventions().decimal or not np.any(self.votes()):
            return conventions().decimal
        if self.name not in self.writing.marks:
            self.writing.marks[self.name] = self._full_column(self.name)._decide_mark(
                trained, whole
            )
        return self.writing.marks[self.name]

    def _decide_mark(self, trained: str | None, whole: bool) -> str | None:
        votes, usual = self.votes(), POINT if self.writing.delimiter == COMMA else None
        expected = self.writing.earlier.get((self.name, "--decimal"), trained)
        if not votes.either.any():
            mark = votes.proven(expected or usual)
        else:
            has_comma = votes.either & (np.abs(self._parsed[0]) > np.abs(self._parsed[1]))
            may_guess = not whole and not has_comma.any()
            mark = infer_decimal_mark(votes, self._votes_of_rows, expected, usual, may_guess)
        against = OTHER[expected or POINT]
        if mark is None and votes.either.any():
            witnesses = (c for c in self._columns() if c.votes().for_(against).any())
            doubt = [
                f" Column {c.name!r} has {c.example(c.votes().for_(against))}."
                for c in itertools.islice(witnesses, 1)
            ]
            raise GlassfoldError(
                f"In column {self.name!r} of {self.source}, the mark in "
                f"{self.example(votes.either)} could be for decimals or thousands.{''.join(doubt)} "
                "Say which with --decimal comma or --decimal point."
            )
        self.record_format("--decimal", mark, votes.for_(against))
        return mark

    def _columns(self) -> Iterator["Cells"]:
        """Yield this column, and then every other column of its table."""
        yield self
        yield from (self._full_column(name) for name in self.writing.columns if name != self.name)

    def _votes_of_rows(self) -> Votes:
        if not self.writing.votes:
            each = (np.array(cells.votes()) for cells in self._columns())
            self.writing.votes.append(Votes(*reduce(np.logical_or, each)))
        return self.writing.votes[0]

    def record_format(self, option: str, verdict: bool | str | None, evidence: Bools) -> None:
        """Record the decimal mark or date order that this chunk of the file uses in this column.

        If an earlier chunk used another, raise an error that names the command-line `option`.
        """
        earlier = self.writing.earlier
        if verdict is not None and earlier.setdefault((self.name, option), verdict) != verdict:
            raise GlassfoldError(
                f"Column {self.name!r} of {self.source} has {self.example(evidence)}, which goes "
                "against how its earlier rows were read. Correct that cell, or state the column's "
                f"format with {option}."
            )

    def example(self, where: Bools, most: int = 1) -> str:
        """Quote the first cells at which `where` is true, with their row numbers, for a message."""
        some = self.at(np.flatnonzero(where)[:most] if where.any() else np.zeros(1, int))
        places = zip(some.texts(), some.index, strict=True)
        return in_prose(f"{text[:40]!r} in row {row}" for text, row in places)


def category_key(text: str) -> str:
    """Normalise a cell as a category. A missing value gives "".

    >>> [category_key(text) for text in (" Red", "2.0", "N/A")]
    ['red', '2', '']
    """
    text = text_key(text)
    return "" if text in MISSING else re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def normalise_word(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
