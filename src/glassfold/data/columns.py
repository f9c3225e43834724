"""A table's schema: what each column is, learnt from training rows, and how it becomes numbers."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.data.cells import FLAGS, Cells, Floats
from glassfold.data.dates import day_first, look_like_dates, read_dates
from glassfold.data.notes import note, tally
from glassfold.errors import GlassfoldError, counted, listed

MOST_LEVELS = 200
MOSTLY = 0.8  # the share of a column's cells that must be numbers, or dates, for it to be such
_KEY_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|key|index|idx|uuid|row ?(number|no)?)$|^unnamed|^column 1$)|[a-z](ID|Id)$"
)
_LARGEST = 1e30  # leaves room to standardise in float32

# A column's numbers, and its tokens: arrays with an entry for each row.
Encoded: TypeAlias = tuple[list[Floats], list[NDArray[Any]]]


def origin_for(values: Floats) -> float:
    """0, unless the values lie so far from it that float32 could not tell them apart."""
    centre = float(np.median(values))
    return centre if abs(centre) > 1e4 * float(np.std(values)) else 0.0


def read_numbers(cells: Cells) -> Floats:
    """The numbers, with NaN for what is missing, and a note if some of that was not blank."""
    numbers = cells.numbers()
    _note_unreadable(cells, np.isnan(numbers), "number")
    if np.any(np.abs(numbers) > _LARGEST):
        example = cells.example(np.abs(numbers) > _LARGEST)
        raise GlassfoldError(f"Column {cells.name!r} of {cells.source} is too large: {example}.")
    return numbers


def _note_unreadable(cells: Cells, failed: NDArray[np.bool_], kind: str) -> None:
    unreadable = failed & ~cells.blank() if failed.any() else failed
    if unreadable.any():
        where, example = f"Column {cells.name!r} of {cells.source}", cells.example(unreadable)
        tally(
            (where, "unreadable"),
            unreadable.sum(),
            lambda n: (
                f"{where}: {counted(n, 'cell')} with no {kind}, such as {example}, "
                "taken as missing."
            ),
        )


def _filled(cells: Cells, values: Floats, fill: float, expected: bool) -> Floats:
    missing = np.isnan(values)
    if missing.any() and not expected:
        where = f"Column {cells.name!r} of {cells.source}"
        tally(
            (where, "missing"),
            missing.sum(),
            lambda n: (
                f"{where} is missing in {counted(n, 'row')}, which never happened in "
                "training: the training median was used."
            ),
        )
    return np.where(missing, fill, values)


@final
@dataclass(frozen=True)
class NumberColumn:
    """The number less `origin`; and if training rows had missing ones, a token that flags them."""

    name: str
    median: float
    origin: float
    has_missing: bool
    whole: bool = False  # whether the training rows had whole numbers only

    @property
    def token_counts(self) -> list[int]:
        return [2] * self.has_missing

    def encode(self, cells: Cells) -> Encoded:
        values = read_numbers(cells)
        filled = _filled(cells, values, self.median, self.has_missing)
        return [filled - self.origin], [np.isnan(values)] * self.has_missing

    def describe(self) -> str:
        return "number" + (f", {self.median:.6g} and a flag where missing" * self.has_missing)


@final
@dataclass(frozen=True)
class DateColumn:
    """Days from the median date, with tokens for the month, the weekday, and perhaps the hour."""

    name: str
    median: float
    day_first: bool | None
    has_hours: bool
    has_missing: bool

    @property
    def token_counts(self) -> list[int]:
        return [12, 7] + [24] * self.has_hours + [2] * self.has_missing

    def encode(self, cells: Cells) -> Encoded:
        days = _days(cells, self.day_first)
        filled = _filled(cells, days, self.median, self.has_missing)
        when = pd.DatetimeIndex(np.round(filled * 86400).astype("datetime64[s]"))
        calendar = [when.month - 1, when.day_of_week] + [when.hour] * self.has_hours
        tokens = [part.to_numpy() for part in calendar] + [np.isnan(days)] * self.has_missing
        return [filled - self.median], tokens

    def describe(self) -> str:
        return "date: its place in time, month, weekday" + ", hour" * self.has_hours


def _days(cells: Cells, known_order: bool | None) -> Floats:
    dates = read_dates(cells, known_order)
    if np.isnat(dates).all() and not np.isnan(cells.numbers()).all():
        raise GlassfoldError(
            f"Column {cells.name!r} of {cells.source} has numbers where the model expects dates. "
            "If they are a spreadsheet's day numbers, format them as dates and save it again."
        )
    _note_unreadable(cells, np.isnat(dates), "date")
    days: Floats = (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return days


@final
@dataclass(frozen=True)
class CategoryColumn:
    """A token for each level, "" for missing among them, and a last one for all other values."""

    name: str
    levels: tuple[str, ...]
    is_flag: bool
    pools_rare: bool  # whether training rows had other values too, so that the last token is known

    @property
    def token_counts(self) -> list[int]:
        return [len(self.levels) + 1]

    def encode(self, cells: Cells) -> Encoded:
        keys = _as_flags(cells.keys()) if self.is_flag else cells.keys()
        tokens = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(keys, dtype=object))
        unseen = tokens < 0
        if unseen.any() and not self.pools_rare:
            where = f"Column {cells.name!r} of {cells.source}"
            values = listed(sorted(set(cells.texts()[unseen])), most=3)
            tally(
                (where, "unseen"),
                unseen.sum(),
                lambda n: (
                    f"{where}: {counted(n, 'row')} with a value not seen in training "
                    f"({values}), handled as unknown."
                ),
            )
        return [], [np.where(unseen, len(self.levels), tokens)]

    def describe(self) -> str:
        if self.is_flag:
            return "flag"
        shown = listed((level or "(missing)" for level in self.levels), most=4)
        return f"category: {shown}" + ", and all others as one" * self.pools_rare


def _as_flags(keys: NDArray[Any]) -> NDArray[Any]:
    return np.array([FLAGS.get(key, key) for key in keys], object)


def are_flags(keys: Any) -> bool:
    present = set(keys) - {""}
    return present <= FLAGS.keys() and {FLAGS[key] for key in present} == {"yes", "no"}


Column: TypeAlias = NumberColumn | DateColumn | CategoryColumn


def infer_column(cells: Cells, may_be_key: bool = True) -> Column | str:
    """What these training cells are; or why the column is left out."""
    keys, filled = cells.keys(), ~cells.blank()
    counts = Counter(keys)
    if len(counts) == 1 or not filled.any():
        return "it is empty" if not filled.any() else "it has the same value in every training row"
    if are_flags(counts):
        return CategoryColumn(cells.name, tuple(sorted(set(_as_flags(keys)))), True, False)
    numbers = cells.numbers()
    words = filled & np.isnan(numbers)
    if np.mean(~words[filled]) >= MOSTLY or words.sum() == 1 < filled.sum() - 1:
        return _number_column(cells.name, numbers, may_be_key)
    if np.mean(look_like_dates(cells)[filled]) >= MOSTLY:
        order = day_first(cells)
        days = _days(cells, order)
        known = days[~np.isnan(days)]
        if len(known) >= MOSTLY * filled.sum():
            has_hours, has_missing = bool(np.any(known % 1)), len(known) < len(days)
            return DateColumn(cells.name, float(np.median(known)), order, has_hours, has_missing)
    if len(counts) > max(10, 0.5 * filled.sum()):
        return "nearly every row has a value of its own, as in a key or free text"
    if np.mean(~np.isnan(numbers[filled])) > 0.5:
        note(
            f"Column {cells.name!r} mixes numbers with words, such as {cells.example(words)}: "
            "read as categories."
        )
    ranked = sorted(counts, key=lambda level: (-counts[level], level))
    if len(ranked) > MOST_LEVELS:
        note(
            f"Column {cells.name!r} has {len(ranked):,} categories: the {MOST_LEVELS} commonest "
            "were kept apart, and the rest taken as one."
        )
    levels = tuple(sorted(ranked[:MOST_LEVELS]))
    return CategoryColumn(cells.name, levels, False, len(ranked) > MOST_LEVELS)


def _number_column(name: str, numbers: Floats, may_be_key: bool) -> Column | str:
    known = numbers[~np.isnan(numbers)]
    distinct = len(np.unique(known))
    if distinct == 1 and len(known) == len(numbers):
        return "it has the same value in every training row"
    whole = bool(np.all(known % 1 == 0))
    if may_be_key and whole and len(known) >= 10:
        numbers_the_rows = distinct == len(numbers) >= 20 and np.ptp(known) < 2 * len(known)
        if numbers_the_rows or (_KEY_NAME.search(name) and distinct > 0.5 * len(known)):
            return "it is a key, which names a row and says nothing about it"
    has_missing = len(known) < len(numbers)
    return NumberColumn(name, float(np.median(known)), origin_for(known), has_missing, whole)
