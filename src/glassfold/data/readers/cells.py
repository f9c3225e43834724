"""Interprets the cells of a column as missing values, numbers, flags, dates or categories."""

import itertools
import math
import re
import unicodedata
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeAlias, TypeVar, final

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import DTypeLike

from glassfold.data.conventions import conventions
from glassfold.data.readers.decimals import COMMA, OTHER, POINT, Votes, infer_decimal_mark
from glassfold.data.readers.readings import Readings
from glassfold.data.readers.texts import Texts
from glassfold.data.writing import unescape
from glassfold.errors import GlassfoldError, in_prose
from glassfold.ndarrays import Bools, Floats, Ints

CellValues: TypeAlias = np.ndarray | Texts  # floats, or stripped text
T = TypeVar("T")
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
    # The file's earlier parts that are still in use, and the columns and flags settled in this one.
    before: tuple["weakref.ref[CellStore]", ...] = ()
    settled: set[tuple[str, str]] = field(default_factory=set)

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
    _known: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @staticmethod
    def of(name: str, texts: Sequence[str], source: str) -> "Cells":
        return Cells(name, np.array(texts, object), pd.RangeIndex(1, len(texts) + 1), source)

    def once(self, key: object, work: Callable[[], T]) -> T:
        """Return the result of `work`, which is done only the first time that `key` is asked for.

        Python 3.11's `cached_property` would make threads wait, even for different columns.
        """
        if key not in self._known:
            self._known[key] = work()
        return self._known[key]

    @property
    def values(self) -> pd.Series:
        held = self.texts() if isinstance(self.held, Texts) else self.held
        return pd.Series(held, self.index, held.dtype, self.name)

    @property
    def typed(self) -> pd.Series | None:
        """The cells with their original dtype, or None unless they came from a data frame."""
        if (frame := self.frame) is None:
            return None
        return self.once("typed", lambda: frame[self.name].loc[self.index])

    @property
    def is_categorical(self) -> bool:
        return self.typed is not None and isinstance(self.typed.dtype, pd.CategoricalDtype)

    def at(self, positions: Ints) -> "Cells":
        return replace(self, held=self.held[positions], index=self.index[positions], frame=None)

    def each(self, function: Callable[[str], object], dtype: DTypeLike = object) -> np.ndarray:
        """Apply `function` to each cell's text, calling it once for each distinct text."""
        codes, texts = self.distinct()
        results = np.empty(len(texts), dtype)
        results[:] = [function(text) for text in texts]
        return results[codes]

    def distinct(self) -> tuple[Ints, np.ndarray]:
        """Return each cell's index into the column's distinct texts, and those texts.

        A very short column is not worth deduplicating, so its texts may repeat.
        """
        return self.once("distinct", self._find_distinct)

    def _find_distinct(self) -> tuple[Ints, np.ndarray]:
        if isinstance(held := self.held, Texts):
            return held.distinct()
        codes, values = np.arange(len(held)), held
        if len(held) >= _MIN_CELLS_TO_FACTORISE:
            found, distinct = pd.factorize(held, use_na_sentinel=False)
            # Before version 3.1, pandas takes texts that agree up to a NUL for the same.
            if held.dtype != object or np.array_equal(distinct[found], held):
                codes, values = found, distinct
        if values.dtype != object:
            values = np.array([*map(plain_number, values)], object)
        return codes, values

    def counts(self) -> Counter[str]:
        """Return how many cells have each text."""
        (codes, texts), counts = self.distinct(), Counter[str]()
        for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
            counts[text] += count
        return counts

    def arrow(self) -> pa.Array:
        """Return the cells as they were written, as Arrow's strings."""
        held = self.held
        return held.arrow() if isinstance(held, Texts) else pa.array(self.texts(), pa.string())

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

    @property
    def _readings(self) -> Readings:
        return self.once("readings", self._read_numbers)

    def _read_numbers(self) -> Readings:
        if isinstance(held := self.held, Texts):
            return held.readings(parse_number)
        if held.dtype.kind == "f":
            return Readings.of_floats(held)
        codes, texts = self.distinct()
        return Readings.of_texts(texts, parse_number).at(codes)

    def _full_column(self, name: str) -> "Cells":
        """Return the named column with every row that was read, not just this selection of rows."""
        if name == self.name and (
            not self.writing.columns or self.index.equals(self.writing.index)
        ):
            return self
        return replace(self, name=name, held=self.writing.columns[name], index=self.writing.index)

    def are_numbers(self) -> Bools:
        return ~np.isnan(self._readings.point)

    def votes(self) -> Votes:
        return self._readings.votes

    def numbers(self, trained: str | None = None, whole: bool = False) -> Floats:
        """Return each cell's number, or NaN if it is not a finite one.

        Percent and currency signs are dropped. `trained` is the training file's decimal mark, and
        `whole` says that the column had only whole numbers in training.
        """
        readings = self._readings
        return (readings.comma if self.mark(trained, whole) == COMMA else readings.point).copy()

    def mark(self, trained: str | None = None, whole: bool = False) -> str | None:
        """Return the column's decimal mark (point or comma), or None if it affects no cell.

        `trained` is the training file's mark, and `whole` says that the column had only whole
        numbers in training.
        """
        if conventions().decimal or not any(mask.any() for mask in self.votes()):
            return conventions().decimal
        if self.name not in self.writing.marks:
            self.writing.marks[self.name] = self._full_column(self.name)._decide_mark(
                trained, whole
            )
        return self.writing.marks[self.name]

    def _decide_mark(self, trained: str | None, whole: bool) -> str | None:
        votes, usual = self.votes(), POINT if self.writing.delimiter == COMMA else None
        expected = self.earlier_format("--decimal", trained, lambda c: c.mark(trained, whole))
        if not votes.either.any():
            mark = votes.proven(expected or usual)
        else:
            has_comma = votes.either & (np.abs(self._readings.point) > np.abs(self._readings.comma))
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

    def earlier_format(self, option: str, otherwise: T, settle: Callable[["Cells"], object]) -> T:
        """Return the decimal mark or date order of this column in the file's earlier parts.

        Threads may take the parts in any order. So that it never matters, `settle` first records
        the format of each earlier part that is still waiting.
        """
        key, earlier = (self.name, option), self.writing.earlier
        for part in (reference() for reference in self.writing.before):
            if key not in earlier and part is not None and key not in part.settled:
                settle(Cells(self.name, part.columns[self.name], part.index, self.source, part))
                part.settled.add(key)
        return earlier.get(key, otherwise)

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
        self.writing.settled.add((self.name, option))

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
