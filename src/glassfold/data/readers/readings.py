"""Reads cells as numbers: plain ones by Arrow's cast, and each distinct other one by our rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glassfold.data.readers.decimals import COMMA, OTHER, POINT, Votes
from glassfold.ndarrays import Bools, Floats, Ints

# Reads one cell with a decimal point and with a decimal comma, as `cells.parse_number` does.
Rule: TypeAlias = Callable[[str], tuple[float, float]]
# Arrow may cast these. An exponent follows no three decimals, since those could be thousands.
_CASTABLE = {
    mark: rf"^-?\d+(?:[{mark}]\d+|(?:[{mark}](?:\d\d?|\d{{4,}}))?[eE][-+]\d\d+)?$" for mark in OTHER
}
_NO_NUMBER = r"[:/]|[A-Za-z]{4}"  # as in times and prose. A currency has three letters at most
_WORTH_A_CAST = 128  # distinct odd cells; fewer are read sooner one at a time
_LONGEST_NUMBERS = 32  # bytes, on average: a column of longer cells is prose


class Readings(NamedTuple):
    """Each cell's number, or NaN if it has no finite one, and the decimal mark that it shows.

    `point` and `comma` differ only in an ambiguous cell, such as 1,234. To save memory they may be
    one array.
    """

    point: Floats
    comma: Floats
    votes: Votes

    @staticmethod
    def of_floats(values: Floats) -> "Readings":
        numbers = np.where(np.isfinite(values), values, np.nan)
        return Readings(numbers, numbers, Votes(*np.zeros((3, len(values)), bool)))

    @staticmethod
    def of_texts(texts: Sequence[str] | np.ndarray, rule: Rule) -> "Readings":
        both = np.fromiter(map(rule, texts), (float, 2), len(texts)).T
        point, comma = np.where(np.isfinite(both), both, np.nan)
        is_point, is_comma = ~np.isnan(point), ~np.isnan(comma)
        either = is_point & is_comma & (point != comma)
        votes = Votes(is_point & ~is_comma, is_comma & ~is_point, either)
        return Readings(np.where(is_point, point, comma), np.where(is_comma, comma, point), votes)

    def at(self, positions: Ints) -> "Readings":
        point = self.point[positions]
        comma = point if self.comma is self.point else self.comma[positions]
        return Readings(point, comma, Votes(*(mask[positions] for mask in self.votes)))

    def filled(self, positions: Ints, others: "Readings") -> "Readings":
        """Write `others` into these arrays at `positions`, and return the result."""
        needs_two = self.comma is self.point and others.votes.either.any()
        comma = self.point.copy() if needs_two else self.comma
        self.point[positions], comma[positions] = others.point, others.comma
        for mask, given in zip(self.votes, others.votes, strict=True):
            mask[positions] = given
        return Readings(self.point, comma, self.votes)

    def mirrored(self) -> "Readings":
        """Return the readings of the same cells with their points and commas exchanged."""
        point, comma, either = self.votes
        return Readings(self.comma, self.point, Votes(comma, point, either))


def read_column(texts: pa.Array, rule: Rule) -> Readings:
    """Read Arrow's strings as numbers, with the results that `rule` gives for each."""
    is_plain = _has_plain_characters(texts)
    try:
        readings = _cast(texts, is_plain)
    except pa.ArrowInvalid:  # "-" and "2020-01-31" have those characters too
        readings = _cast(texts, is_plain := np.zeros(len(texts), bool))
    if not len(odd := np.flatnonzero(~is_plain)):
        return readings
    coded = (texts if len(odd) == len(texts) else texts.take(odd)).dictionary_encode()
    return readings.filled(odd, _read_odd(coded.dictionary, rule).at(coded.indices.to_numpy()))


def _read_odd(texts: pa.Array, rule: Rule) -> Readings:
    """Read distinct cells that are not plain. Decimal commas and exponents are cast in bulk."""
    if len(texts) < _WORTH_A_CAST:
        return Readings.of_texts(texts.to_pylist(), rule)
    by_point, by_comma, is_other = (
        pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)
        for pattern in (_CASTABLE[POINT], _CASTABLE[COMMA], _NO_NUMBER)
    )
    commas = np.flatnonzero(by_comma & ~by_point)
    rest = np.flatnonzero(~(by_point | by_comma | is_other))
    exchanged = pc.replace_substring(texts.take(commas), COMMA, POINT)
    readings = _cast(texts, by_point, has_exponents=True)
    as_points = _cast(exchanged, np.ones(len(commas), bool), has_exponents=True)
    readings = readings.filled(commas, as_points.mirrored())
    return readings.filled(rest, Readings.of_texts(texts.take(rest).to_pylist(), rule))


def _offsets(texts: pa.Array) -> Ints:
    """Return where each text begins in its array's bytes, and where the last one ends."""
    dtype: Any = np.int64 if pa.types.is_large_string(texts.type) else np.int32
    return np.frombuffer(texts.buffers()[1], dtype, texts.offset + len(texts) + 1)[texts.offset :]


def _has_plain_characters(texts: pa.Array) -> Bools:
    """Tell which texts are not empty, and have only characters from "-" to "9".

    Of those, Arrow's cast takes the same ones as our rules, but it also takes others such as
    "nan(1)". A regular expression would take three times as long as the cast itself.
    """
    offsets = _offsets(texts)
    if not 0 < offsets[-1] - offsets[0] <= _LONGEST_NUMBERS * len(texts):
        return np.zeros(len(texts), bool)
    characters = np.frombuffer(texts.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    others = np.flatnonzero(characters - np.uint8(ord("-")) > ord("9") - ord("-"))
    is_plain = offsets[1:] > offsets[:-1]
    is_plain[offsets.searchsorted((others + offsets[0]).astype(offsets.dtype), "right") - 1] = False
    return is_plain


def _cast(texts: pa.Array, is_plain: Bools, has_exponents: bool = False) -> Readings:
    """Read the plain numbers, whose only mark is a point, and leave NaN for the other texts."""
    if not is_plain.any():
        return Readings.of_floats(np.full(len(texts), np.nan))
    offsets = _offsets(texts)
    buffers = np.packbits(is_plain, bitorder="little"), offsets, texts.buffers()[2]
    plain = pa.Array.from_buffers(texts.type, len(texts), [*map(pa.py_buffer, buffers)])
    numbers = plain.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    if not (is_number := np.isfinite(numbers)).all():
        numbers[~is_number] = np.nan
    has_point, (has_comma, either) = is_number.copy(), np.zeros((2, len(texts)), bool)
    # A fraction must have a point, unless it has an exponent, so only the others are searched.
    if len(unsure := np.flatnonzero(is_number if has_exponents else numbers == np.floor(numbers))):
        some = texts if len(unsure) == len(texts) else texts.take(unsure)
        has_point[unsure] = pc.find_substring(some, POINT).to_numpy() >= 0
    # The point may part thousands if three digits follow it, and 1 to 999 precedes it.
    digits = np.diff(offsets) - (numbers < 0) - len(".000")
    rows = np.flatnonzero(has_point & (digits >= 1) & (digits <= 3))
    is_third = np.frombuffer(texts.buffers()[2], np.uint8)[offsets[rows + 1] - 4] == ord(POINT)
    rows = rows[is_third & (np.abs(numbers[rows]) >= 10.0 ** (digits[rows] - 1))]
    either[rows], has_point[rows], as_thousands = True, False, numbers
    if len(rows):
        as_thousands = numbers.copy()
        as_thousands[rows] = np.rint(1000 * numbers[rows])
    return Readings(numbers, as_thousands, Votes(has_point, has_comma, either))
