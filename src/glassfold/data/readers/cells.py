"""What the cells of a column mean: missing, a number, a flag, a date or a category."""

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
from glassfold.data.readers.decimals import COMMA, OTHER, POINT, Votes, decimal_mark
from glassfold.data.readers.packed import Packed, is_varied
from glassfold.data.writing import unescape
from glassfold.errors import GlassfoldError, in_prose
from glassfold.ndarrays import Bools, Floats, Ints

Held: TypeAlias = np.ndarray | Packed  # floats, or stripped text
_ERROR_VALUES = (  # of spreadsheets, in English, German and French
    "#n/a #null! #value! #div/0! #ref! #num! #name? #spill! #calc! #field! #blocked! #connect! "
    "#busy! #unknown! #python! #timeout! #external! #getting_data #error! "
    "#nv #wert! #zahl! #bezug! #valeur! #nombre! #nom?"
)
MISSING = frozenset(
    ["", "?", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", *_ERROR_VALUES.split()]
) | {f"err:{code}" for code in range(501, 541)}
# These can be honest categories, so they mean missing only among numbers and dates.
_NO_VALUE = MISSING | {"-", "--", "–", "—", ".", "none", "nil", "missing", "unknown"}
FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "on"], "yes"),
    **dict.fromkeys(["0", "false", "f", "no", "n", "off"], "no"),
}

_FEW = 8
_CURRENCY = r"(?:us|[acr])?[$€£¥₹₩₽₺₪¢]|usd|eur|gbp|chf|jpy|inr|cad|aud|kr\.?|zł"
_DECORATION = re.compile(rf"^([-+]?)\s*(?:{_CURRENCY})\s*|\s*(?:{_CURRENCY}|%)$")
_PLAIN = re.compile(r"-?(?:0\.\d+|\d+(?:\.(?!\d{3}$)\d+)?)", re.ASCII)  # most numbers: a short cut
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|{lakhs}\d+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other, lakhs in [(".", ",", r"[1-9]\d?(?:,\d\d)+,\d{3}|"), (",", ".", "")]
}


def key(text: str) -> str:
    """One spelling for all that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def name_key(name: str) -> str:
    return key(unescape(str(name)).replace("_", " "))


def _bare(text: str) -> str:
    text = key(text).replace("−", "-")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    text = _DECORATION.sub(lambda match: match[1] or "", text)
    return f"-{text[:-1]}" if text.endswith("-") else text  # as accounting systems export


class Stored(str):
    """The text of what was stored as a number, so that its point can only be a decimal point."""


def readings(text: str) -> tuple[float, float]:
    """The number if the decimal mark is a point, and if it is a comma; NaN if there is none."""
    if isinstance(text, Stored):
        return float(text), float(text)
    if _PLAIN.fullmatch(text):
        return float(text), np.nan if POINT in text else float(text)
    bare = _bare(text)
    point, comma = (
        float(re.sub(f"[{OTHER[mark]} '’]", "", bare).replace(COMMA, POINT))
        if pattern.fullmatch(bare)
        else np.nan
        for mark, pattern in _WRITTEN_WITH.items()
    )
    return point, comma


def _all_readings(texts: np.ndarray) -> tuple[Floats, Floats]:
    both = np.fromiter(map(readings, texts), (float, 2), len(texts))
    point, comma = np.where(np.isfinite(both), both, np.nan).T
    return point, comma


def looks_numeric(text: str) -> bool:
    return not all(map(math.isnan, readings(text)))


def is_blank(text: str) -> bool:
    """Tell whether the text means that a number or a date is missing."""
    return key(text) in _NO_VALUE


def plain_number(value: float) -> str:
    return "" if np.isnan(value) else str(int(value)) if value.is_integer() else repr(float(value))


@final
@dataclass(frozen=True)
class Writing:
    """All the rows that were read together, and what has been settled of how they are written."""

    columns: dict[str, Held] = field(default_factory=dict)
    index: pd.Index = field(default_factory=lambda: pd.RangeIndex(0))  # consecutive row numbers
    delimiter: str = COMMA  # also of what is no text file: like a CSV, that suggests points
    earlier: dict[tuple[str, str], Any] = field(default_factory=dict)  # shared by a file's parts
    marks: dict[str, str | None] = field(default_factory=dict)
    votes: list[Votes] = field(default_factory=list)  # of all the columns, once they are counted
    # Of each column that has been read: those of its cells, or of its words if it is packed.
    readings: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)

    def positions(self, index: pd.Index) -> Ints:
        return index.to_numpy() - self.index[0]

    def held(self, name: str, index: pd.Index) -> Held:
        column = self.columns[name]
        return column if index.equals(self.index) else column[self.positions(index)]


@final
@dataclass(frozen=True)
class Cells:
    name: str
    held: Held
    index: pd.Index  # the number of each one's row
    source: str
    writing: Writing = field(default_factory=Writing)
    frame: pd.DataFrame | None = None  # that they are from, if they came with dtypes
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
        """As the data frame held them, with the same index."""
        return None if self.frame is None else self.frame[self.name].loc[self.index]

    @property
    def is_categorical(self) -> bool:
        return self.typed is not None and isinstance(self.typed.dtype, pd.CategoricalDtype)

    def at(self, positions: Ints) -> "Cells":
        return replace(self, held=self.held[positions], index=self.index[positions], frame=None)

    def each(self, function: Callable[[str], object], dtype: DTypeLike = object) -> np.ndarray:
        """`function` of each cell's text, called once for each distinct one."""
        codes, distinct = self._distinct
        texts = distinct if distinct.dtype == object else map(plain_number, distinct)
        results = np.empty(len(distinct), dtype)
        results[:] = [function(text) for text in texts]
        return results[codes]

    @cached_property
    def _distinct(self) -> tuple[Ints | slice, np.ndarray]:
        """Some values, and where among them each cell is. Of a few cells, repeats may stay."""
        if isinstance(held := self.held, Packed):
            return held.distinct()
        return (
            (slice(None), held) if len(held) < _FEW else pd.factorize(held, use_na_sentinel=False)
        )

    def texts(self) -> np.ndarray:
        return self.each(str)

    def keys(self) -> np.ndarray:
        """Each cell as a category; "" where it is missing."""
        return self.each(category_key)

    def blank(self) -> Bools:
        blank = ~self.are_numbers()
        others = self.at(np.flatnonzero(blank))
        blank[blank] = others.each(is_blank, bool)
        return blank

    @cached_property
    def _both(self) -> tuple[Floats, Floats]:
        held, known = self.held, self.writing.readings
        if not self.is_as_read or not self._is_text:
            return self._read()
        if isinstance(held, Packed):
            if self.name not in known:
                known[self.name] = _all_readings(held.words)
            return held.readings(known[self.name])
        if self.name not in known:
            known[self.name] = self._whole(self.name)._read()
        point, comma = known[self.name]
        positions = self.writing.positions(self.index)
        return point[positions], comma[positions]

    def _whole(self, name: str) -> "Cells":
        """A column with all the rows that were read."""
        if name == self.name and (
            not self.writing.columns or self.index.equals(self.writing.index)
        ):
            return self
        held, index = self.writing.columns[name], self.writing.index
        return replace(self, name=name, held=held, index=index, is_as_read=True)

    def _read(self) -> tuple[Floats, Floats]:
        if not isinstance(held := self.held, Packed):
            if not self._is_text:
                numbers = np.where(np.isfinite(held), held, np.nan)
                return numbers, numbers
            # What is from a text file is valid Unicode, and has no cell that is `Stored`.
            if self.frame is not None or not is_varied(held) or set(map(type, held)) != {str}:
                places, texts = self._distinct
                point, comma = _all_readings(texts)
                return point[places], comma[places]
            held = Packed.of(held)
        return held.readings(_all_readings(held.words))

    def are_numbers(self) -> Bools:
        return ~np.isnan(np.fmax(*self._both))

    def votes(self) -> Votes:
        point, comma = self._both
        is_point, is_comma = ~np.isnan(point), ~np.isnan(comma)
        either = is_point & is_comma & (point != comma)
        return Votes(is_point & ~is_comma, is_comma & ~is_point, either)

    def numbers(self, trained: str | None = None, whole: bool = False) -> Floats:
        """NaN where a cell is no finite number. A percent sign or a currency sign is dropped.

        `trained` is the mark that the training file had, and `whole` whether it had no fractions.
        """
        first, second = self._both[:: -1 if self.mark(trained, whole) == COMMA else 1]
        return np.where(np.isnan(first), second, first)

    def mark(self, trained: str | None = None, whole: bool = False) -> str | None:
        """The decimal mark; None if nothing shows it and nothing depends on it."""
        if conventions().decimal or not np.any(self.votes()):
            return conventions().decimal
        if self.name not in self.writing.marks:
            self.writing.marks[self.name] = self._whole(self.name)._weighed(trained, whole)
        return self.writing.marks[self.name]

    def _weighed(self, trained: str | None, whole: bool) -> str | None:
        votes, usual = self.votes(), POINT if self.writing.delimiter == COMMA else None
        expected = self.writing.earlier.get((self.name, "--decimal"), trained)
        if not votes.either.any():
            mark = votes.proven(expected or usual)
        else:
            has_comma = votes.either & (np.abs(self._both[0]) > np.abs(self._both[1]))
            may_guess = not whole and not has_comma.any()
            mark = decimal_mark(votes, self._votes_of_rows, expected, usual, may_guess)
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
        self.settle("--decimal", mark, votes.for_(against))
        return mark

    def _columns(self) -> Iterator["Cells"]:
        """This column, and then the others."""
        yield self
        yield from (self._whole(name) for name in self.writing.columns if name != self.name)

    def _votes_of_rows(self) -> Votes:
        if not self.writing.votes:
            each = (np.array(cells.votes()) for cells in self._columns())
            self.writing.votes.append(Votes(*reduce(np.logical_or, each)))
        return self.writing.votes[0]

    def settle(self, option: str, verdict: bool | str | None, evidence: Bools) -> None:
        """A later part of a long file may not overturn how an earlier part was read."""
        earlier = self.writing.earlier
        if verdict is not None and earlier.setdefault((self.name, option), verdict) != verdict:
            raise GlassfoldError(
                f"Column {self.name!r} of {self.source} has {self.example(evidence)}, which goes "
                f"against how its earlier rows were read. Say how it is written with {option}."
            )

    def example(self, where: Bools, most: int = 1) -> str:
        """The first such cells and their places, for a message."""
        some = self.at(np.flatnonzero(where)[:most] if where.any() else np.zeros(1, int))
        places = zip(some.texts(), some.index, strict=True)
        return in_prose(f"{text[:40]!r} in row {row}" for text, row in places)


def category_key(text: str) -> str:
    """
    >>> [category_key(text) for text in (" Red", "2.0", "N/A")]
    ['red', '2', '']
    """
    text = key(text)
    return "" if text in MISSING else re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
