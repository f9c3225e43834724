"""Writes each library's kind of split exactly, as the float64 cuts that a forest compares with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import numpy as np

from glassfold.ndarrays import Bools, Floats

_PAST_SINGLE = 2.0**128  # where float32 would have its next number, were it not infinite


def single_cuts(thresholds: Any, *, strict: bool = False) -> Floats:
    """Return the largest float64 that is at most each threshold once it is rounded to float32, or
    below it if `strict`.

    >>> cut = single_cuts([0.1])[0]
    >>> bool(np.float32(cut) <= np.float64(0.1) < np.float32(np.nextafter(cut, 1)))
    True
    """
    limits, infinity = np.asarray(thresholds, float), np.float32(np.inf)
    with np.errstate(over="ignore"):
        last = limits.astype(np.float32)
        is_past = last >= limits if strict else last > limits
        last = np.where(is_past, np.nextafter(last, -infinity), last)
        ends = np.array([last, np.nextafter(last, infinity)], float)
        middle = ends.clip(-_PAST_SINGLE, _PAST_SINGLE).mean(0)
        cuts = np.where(middle.astype(np.float32) == last, middle, np.nextafter(middle, -np.inf))
    return np.where(last == infinity, np.inf, cuts)


def run_cuts(starts: Floats, ends: Floats) -> Floats:
    """Return the cuts of a split that sends right just the numbers in these runs, which are in
    order. A run leaves out its start and includes its end."""
    cuts, is_kept = np.empty(2 * len(starts)), np.ones(2 * len(starts), bool)
    cuts[::2], cuts[1::2] = starts, ends
    is_kept[1:-1:2] = is_kept[2::2] = starts[1:] != ends[:-1]
    return cuts[is_kept]


def with_missing_run(cuts: Iterable[float], run: tuple[float, float], missing_left: bool) -> Floats:
    """Change a split's cuts so that the numbers in this run go the way of a missing one."""
    (start, end), cuts = run, [*cuts]
    before, after = [cut for cut in cuts if cut < start], [cut for cut in cuts if cut > end]
    is_left_before, is_left_after = len(before) % 2 == 0, (len(cuts) - len(after)) % 2 == 0
    flips = [start] * bool(is_left_before != missing_left) + [end] * bool(
        is_left_after != missing_left
    )
    return np.array(before + flips + after)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


@final
@dataclass(frozen=True)
class Categories:
    """The values of a categorical feature, and the number that the forest reads for each.

    If all are whole numbers, each stands for itself. Otherwise a value's code is its place in
    `values`. Any other whole number is an unseen category, and NaN is a blank: the splits send
    both where the source does.
    """

    values: tuple[Any, ...]  # in the source's order

    @staticmethod
    def of(values: Iterable[Any]) -> "Categories":
        return Categories(tuple(v.item() if isinstance(v, np.generic) else v for v in values))

    @property
    def are_numbers(self) -> bool:
        return all(isinstance(value, int | float) for value in self.values)

    @cached_property
    def codes(self) -> Floats:
        if self.are_numbers and all(abs(v) < 2**51 and v % 1 == 0 for v in self.values):
            return np.array(self.values, float)
        return np.arange(len(self.values), dtype=float)

    @property
    def unseen(self) -> float:
        """A code that no value has."""
        return float(self.codes.max(initial=-1) + 1)

    def encode(self, values: Sequence[Any]) -> Floats:
        """Return the number that the forest reads for each of these values."""
        codes, unseen = dict(zip(self.values, self.codes, strict=True)), self.unseen
        return np.array([np.nan if is_blank(v) else codes.get(v, unseen) for v in values], float)

    def cuts(self, goes_left: Bools, unseen_left: bool) -> Floats:
        """Return the cuts of the split that sends left these of the values."""
        odd = np.sort(self.codes[goes_left != unseen_left])
        cuts = run_cuts(odd - 0.5, odd + 0.5)
        return cuts if unseen_left else np.concatenate([[-np.inf], cuts])
