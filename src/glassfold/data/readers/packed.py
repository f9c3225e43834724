"""A column of a text file in a few bytes a cell, from which each cell's text can be had again.

A plain number is kept as its value and its count of decimals. Any other text is a word, which a
part of the file keeps once, however often it occurs there.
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
_SURE_DIGITS, _MOST_DIGITS = 15, 19  # that a float keeps; and that it keeps with the help of a tail
_TAIL = 4  # digits
_SAMPLE = 1000


def is_varied(texts: np.ndarray) -> bool:
    """If not, it is quicker to read each distinct text than each cell."""
    return len(set(texts[:_SAMPLE].tolist())) > _SAMPLE / 2


@final
@dataclass(frozen=True)
class Packed:
    codes: Ints  # a number's decimals, or `_WIDEST` more than a word's place
    words: np.ndarray
    numbers: Floats | None = None
    tails: Ints | None = None  # the last digits of each number, if a float may not keep them all

    @staticmethod
    def of(texts: np.ndarray) -> "Packed":
        codes, numbers, tails = np.full(len(texts), _WIDEST), None, None
        if is_varied(texts):
            codes, numbers, tails = _plain_numbers(texts)
        is_word = codes == _WIDEST
        places, words = pd.factorize(texts[is_word])
        codes[is_word] += places
        return Packed(_narrowed(codes), words.astype(_TEXT), numbers, tails)

    @staticmethod
    def joined(parts: Sequence["Packed"]) -> "Packed":
        def gathered(each: list[Any], blank: np.generic) -> Any:
            filled = (
                np.full(len(part), blank) if own is None else own
                for part, own in zip(parts, each, strict=True)
            )
            return None if all(own is None for own in each) else np.concatenate([*filled])

        firsts = np.cumsum([0, *(len(part.words) for part in parts)])
        codes = [p.codes + first * p.are_words for p, first in zip(parts, firsts, strict=False)]
        return Packed(
            _narrowed(np.concatenate(codes)),
            np.concatenate([part.words for part in parts]),
            gathered([part.numbers for part in parts], np.float64("nan")),
            gathered([part.tails for part in parts], np.int16(-1)),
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
        """Where each cell is among some texts, and those texts, in the order that they occur."""
        keys, are_numbers = self.codes.astype(int), ~self.are_words
        keys[are_numbers] = -1 - np.arange(are_numbers.sum())
        places, keys = pd.factorize(keys)
        texts, own = np.empty(len(keys), object), self[are_numbers]
        texts[keys >= 0] = self.words[keys[keys >= 0] - _WIDEST]
        if own.numbers is not None:
            tails = np.full(len(own), -1) if own.tails is None else own.tails
            texts[keys < 0] = [*map(_spelt, *(a.tolist() for a in (own.numbers, own.codes, tails)))]
        merged, texts = pd.factorize(texts)
        return merged[places], texts

    def readings(self, of_words: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        """Each cell's number if the decimal mark is a point, and if it is a comma."""
        point, comma = (np.append(np.full(_WIDEST, np.nan), own)[self.codes] for own in of_words)
        if (numbers := self.numbers) is None:
            return point, comma
        sizes = np.abs(numbers)
        may_be_thousands = (self.codes == 3) & (sizes >= 1) & (sizes < 1000)
        np.copyto(point, numbers, where=~self.are_words)
        np.copyto(comma, numbers, where=self.codes == 0)
        comma[may_be_thousands] = np.rint(1000 * numbers[may_be_thousands])
        return point, comma


def _narrowed(codes: Ints) -> Ints:
    return codes.astype(np.min_scalar_type(codes.max(initial=0)))


def _plain_numbers(texts: np.ndarray) -> tuple[Ints, Floats | None, Ints | None]:
    """Those with only a minus, digits and a point, and no zero in front that they do not need."""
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
    """Places × texts, as bytes. Whatever is no ASCII becomes 255."""
    points = texts.astype(f"U{width}").view(np.uint32).reshape(len(texts), width)
    return np.ascontiguousarray(np.minimum(points, 255).astype(np.uint8).T)


def _spelt(number: float, decimals: int, tail: int) -> str:
    text = f"{number:.{decimals}f}"
    if tail < 0:
        return text
    # The float is off by far less than half the tail's range, so the nearest with that tail is it.
    digits, half = abs(int(text.replace(".", ""))), 10**_TAIL // 2
    whole, fraction = divmod(digits + (tail - digits + half) % 10**_TAIL - half, 10**decimals)
    return f"{'-' * (number < 0)}{whole}.{fraction:0{decimals}}"
