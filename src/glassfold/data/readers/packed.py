"""Stores a text column in a few bytes a cell, without losing any cell's exact text.

A plain number is kept as its value and its count of decimals. Any other text is called a word, and
is stored once for each part of the file, however often it occurs there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.ndarrays import Bools, Floats, Ints

_TEXT = np.dtypes.StringDType()
_WIDEST = 24  # a plain number has fewer characters. A code below this counts decimals
_POWERS = np.array([float(10**n) for n in range(_WIDEST)])
# Significant digits that a float keeps alone, and with its last digits (its tail) kept apart.
_SURE_DIGITS, _MOST_DIGITS = 15, 19
_TAIL = 4  # digits
_SAMPLE = 1000


def is_varied(texts: np.ndarray) -> bool:
    """Tell whether most of the first texts are distinct, so that deduplicating gains little."""
    return len(set(texts[:_SAMPLE].tolist())) > _SAMPLE / 2


@final
@dataclass(frozen=True)
class Packed:
    """A column of text cells, stored compactly: numbers as floats, and other texts as indices."""

    codes: Ints  # a number's count of decimals, or `_WIDEST` plus a word's index
    words: np.ndarray
    numbers: Floats | None = None
    tails: Ints | None = None  # the last digits of each number, if a float may not keep them all

    @staticmethod
    def of(texts: np.ndarray) -> "Packed":
        codes, numbers, tails = np.full(len(texts), _WIDEST), None, None
        if is_varied(texts):
            codes, numbers, tails = _parse_plain_numbers(texts)
        is_word = codes == _WIDEST
        places, words = pd.factorize(texts[is_word])
        codes[is_word] += places
        return Packed(_to_smallest_dtype(codes), words.astype(_TEXT), numbers, tails)

    @staticmethod
    def joined(parts: Sequence["Packed"]) -> "Packed":
        def concatenate(arrays: list[Any], blank: np.generic) -> Any:
            filled = (
                np.full(len(part), blank) if array is None else array
                for part, array in zip(parts, arrays, strict=True)
            )
            return None if all(array is None for array in arrays) else np.concatenate([*filled])

        firsts = np.cumsum([0, *(len(part.words) for part in parts)])
        codes = [p.codes + first * p.are_words for p, first in zip(parts, firsts, strict=False)]
        return Packed(
            _to_smallest_dtype(np.concatenate(codes)),
            np.concatenate([part.words for part in parts]),
            concatenate([part.numbers for part in parts], np.float64("nan")),
            concatenate([part.tails for part in parts], np.int16(-1)),
        )

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, positions: Ints | Bools) -> "Packed":
        numbers = None if self.numbers is None else self.numbers[positions]
        tails = None if self.tails is None else self.tails[positions]
        return Packed(self.codes[positions], self.words, numbers, tails)

    @property
    def are_words(self) -> Bools:
        return self.codes >= _WIDEST

    def distinct(self) -> tuple[Ints, np.ndarray]:
        """Return an index for each cell, and the distinct texts that the indices point into."""
        keys, are_numbers = self.codes.astype(int), ~self.are_words
        keys[are_numbers] = -1 - np.arange(are_numbers.sum())
        places, keys = pd.factorize(keys)
        texts, numeric = np.empty(len(keys), object), self[are_numbers]
        texts[keys >= 0] = self.words[keys[keys >= 0] - _WIDEST]
        if numeric.numbers is not None:
            tails = np.full(len(numeric), -1) if numeric.tails is None else numeric.tails
            texts[keys < 0] = [
                *map(_format_number, *(a.tolist() for a in (numeric.numbers, numeric.codes, tails)))
            ]
        merged, texts = pd.factorize(texts)
        return merged[places], texts

    def readings(self, of_words: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        """Return each cell parsed as a number twice: assuming a decimal point, and a decimal comma.

        `of_words` has these two results for `words`, the texts that are not plain numbers.
        """
        point, comma = (
            np.append(np.full(_WIDEST, np.nan), values)[self.codes] for values in of_words
        )
        if (numbers := self.numbers) is None:
            return point, comma
        sizes = np.abs(numbers)
        may_be_thousands = (self.codes == 3) & (sizes >= 1) & (sizes < 1000)
        np.copyto(point, numbers, where=~self.are_words)
        np.copyto(comma, numbers, where=self.codes == 0)
        comma[may_be_thousands] = np.rint(1000 * numbers[may_be_thousands])
        return point, comma


def _to_smallest_dtype(codes: Ints) -> Ints:
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))


def _parse_plain_numbers(texts: np.ndarray) -> tuple[Ints, Floats | None, Ints | None]:
    """Parse the texts that are plain decimal numbers, such as -1.50 but not 007 or 1e3.

    Return each number's count of decimals, its value, and its last digits if a float may lose them.
    """
    lengths = np.fromiter(map(len, texts), int, len(texts))
    characters = _characters(texts, int(np.clip(lengths.max(), 2, _WIDEST - 1)))
    digits, are_points = characters - np.uint8(ord("0")), characters == ord(".")
    are_digits, is_negative = digits < 10, characters[0] == ord("-")
    whole = np.zeros(len(texts), np.uint64)  # the number without its point
    count, decimals, points, significant = np.zeros((4, len(texts)), np.uint8)
    for digit, is_digit, is_point in zip(digits * are_digits, are_digits, are_points, strict=True):
        whole = whole * (np.uint8(9) * is_digit + np.uint8(1)) + digit
        count += is_digit
        decimals += is_digit & (points > 0)
        points += is_point
        significant += is_digit & ((significant > 0) | (digit > 0))
    before, first = count - decimals, np.where(is_negative, digits[1], digits[0])
    is_plain = (count + points + is_negative == lengths) & (points == (decimals > 0))
    is_plain &= (before == 1) | ((before > 1) & (first > 0))
    is_plain &= significant <= np.where(decimals < _TAIL, _SURE_DIGITS, _MOST_DIGITS)
    # Both are exact as floats, so their quotient is the nearest float (Clinger, 1990).
    numbers = np.where(is_negative, -1.0, 1.0) * whole / _POWERS[decimals]
    is_long = is_plain & (significant > _SURE_DIGITS)
    numbers[is_long] = texts[is_long].astype(float)
    tails = np.where(is_long, (whole % 10**_TAIL).astype(np.int16), -1) if is_long.any() else None
    codes = np.where(is_plain, decimals.astype(int), _WIDEST)
    return codes, numbers if is_plain.any() else None, tails


def _characters(texts: np.ndarray, width: int) -> np.ndarray:
    """Return a byte array with one column for each text, cut or padded to `width` characters.

    A character that is not ASCII becomes a byte of 128 or more.
    """
    points = texts.astype(f"U{width}").view(np.uint32).reshape(len(texts), width)
    return np.ascontiguousarray(np.minimum(points, 255).astype(np.uint8).T)


def _format_number(number: float, decimals: int, tail: int) -> str:
    text = f"{number:.{decimals}f}"
    if tail < 0:
        return text
    # The float's error is far under half the tail's range, so take the nearest with that tail.
    digits, half = abs(int(text.replace(".", ""))), 10**_TAIL // 2
    whole, fraction = divmod(digits + (tail - digits + half) % 10**_TAIL - half, 10**decimals)
    return f"{'-' * (number < 0)}{whole}.{fraction:0{decimals}}"
