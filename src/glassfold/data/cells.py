"""What the cells of a column mean: missing, a number, a flag, a date or a category."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.errors import GlassfoldError

Floats = NDArray[np.float64]

MISSING = frozenset(
    {
        "",
        "?",
        "na",
        "n/a",
        "n.a.",
        "#n/a",
        "<na>",
        "nan",
        "nat",
        "null",
        "\\n",
        "#null!",
        "#value!",
        "#div/0!",
        "#ref!",
    }
)
# These can be honest categories, so they mean missing only among numbers and dates.
_NO_VALUE = MISSING | {"-", "--", "–", "—", ".", "none", "nil", "missing", "unknown"}
FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "on"], "yes"),
    **dict.fromkeys(["0", "false", "f", "no", "n", "off"], "no"),
}

_CURRENCY = r"(?:us|[acr])?[$€£¥₹₩₽₺₪¢]|usd|eur|gbp|chf|jpy|inr|cad|aud|kr\.?|zł"
_DECORATION = re.compile(rf"^([-+]?)\s*(?:{_CURRENCY})\s*|\s*(?:{_CURRENCY}|%)$")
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
    return key(str(name).replace("_", " "))


def _bare(text: str) -> str:
    text = key(text).replace("−", "-")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    return _DECORATION.sub(lambda match: match[1] or "", text)


def _marks(text: str) -> set[str]:
    bare = _bare(text)
    return {mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(bare)}


def looks_numeric(text: str) -> bool:
    return bool(_marks(text))


def decimal_mark(values: "pd.Series[Any]") -> str | None:
    """The mark, if the numbers here can be read with one only. "1,234" can be read with both."""
    if values.dtype != object:
        return None
    marked = (text for text in values.unique() if "," in text or "." in text)
    readings = [_marks(text) for text in itertools.islice(marked, 2000)]
    certain = [marks.pop() for marks in readings if len(marks) == 1]
    return max(".,", key=certain.count) if certain else None


def plain_number(value: float) -> str:
    return "" if np.isnan(value) else str(int(value)) if value.is_integer() else repr(float(value))


@final
@dataclass(frozen=True)
class Cells:
    name: str
    values: "pd.Series[Any]"  # floats, or stripped text
    source: str
    decimal: str | None  # None if nothing shows which mark it is

    def each(self, function: Callable[[str], Any], dtype: Any = object) -> NDArray[Any]:
        """`function` of each cell's text, called once for each distinct one."""
        codes, distinct = pd.factorize(self.values, use_na_sentinel=False)
        texts = distinct if self.values.dtype == object else map(plain_number, distinct)
        results = np.empty(len(distinct), dtype)
        results[:] = [function(text) for text in texts]
        found: NDArray[Any] = results[codes]
        return found

    def texts(self) -> NDArray[Any]:
        return self.each(str)

    def keys(self) -> NDArray[Any]:
        """Each cell as a category; "" where it is missing."""
        return self.each(category_key)

    def blank(self) -> NDArray[np.bool_]:
        return self.each(lambda text: key(text) in _NO_VALUE, bool)

    def numbers(self) -> Floats:
        """NaN where a cell is no finite number. A percent sign or a currency sign is dropped."""
        if self.values.dtype != object:
            numbers = self.values.to_numpy(float)
        else:
            numbers = self.each(lambda text: self._number(text, self.decimal), float)
        return np.where(np.isfinite(numbers), numbers, np.nan)

    def _number(self, text: str, mark: str | None) -> float:
        if mark is None and len(_marks(text)) == 2 and ("," in text):
            raise GlassfoldError(
                f"In column {self.name!r} of {self.source}, the mark in {text!r} could be for "
                "decimals or thousands. Say which with --decimal comma or --decimal point."
            )
        if mark != "," and text.isascii() and "_" not in text:
            try:
                return float(text)
            except ValueError:
                pass
        bare = _bare(text)
        if not _WRITTEN_WITH[mark or "."].fullmatch(bare):
            return np.nan
        digits = re.sub(r"[. '’]" if mark == "," else r"[, '’]", "", bare)
        return float(digits.replace(",", "."))

    def example(self, where: NDArray[np.bool_]) -> str:
        """The first such cell and its place, for a message."""
        first = int(np.argmax(where))
        return f"{self.texts()[first][:40]!r} in row {self.values.index[first]}"


def category_key(text: str) -> str:
    """
    >>> [category_key(text) for text in (" Red", "2.0", "N/A")]
    ['red', '2', '']
    """
    text = key(text)
    return "" if text in MISSING else re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)
