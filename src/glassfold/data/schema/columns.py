"""A table's schema: the kinds of column, and how each becomes numbers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, final

import numpy as np
import pandas as pd

from glassfold.data.notes import silence, tally
from glassfold.data.readers.cells import FLAGS, Cells, category_key, key
from glassfold.data.readers.dates import day_first, local_dates
from glassfold.data.readers.decimals import COMMA, OTHER, POINT
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.ndarrays import Bools, Floats

MOSTLY = 0.8  # the share of a column's cells that must be numbers, or dates, for it to be such
_LARGEST = 1e30  # leaves room to standardise in float32
WILD = 20  # a wild number lies this many times further from the middle than any usual one

# A column's numbers, and its tokens: arrays with an entry for each row.
Encoded: TypeAlias = tuple[list[Floats], list[np.ndarray]]


def origin_for(values: Floats) -> float:
    """0, unless the values lie so far from it that float32 could not tell them apart."""
    centre = float(np.median(values))
    return centre if abs(centre) > 1e4 * float(np.std(values)) else 0.0


def read_numbers(cells: Cells, trained: str | None = None, whole: bool = False) -> Floats:
    """The numbers, with NaN for what is missing, and a note of each kind of cell that is odd."""
    numbers, votes = cells.numbers(trained, whole), cells.votes()
    _note_unreadable(cells, np.isnan(numbers), "number")
    if np.any(np.abs(numbers) > _LARGEST):
        example = cells.example(np.abs(numbers) > _LARGEST)
        raise GlassfoldError(f"Column {cells.name!r} of {cells.source} is too large: {example}.")
    mark = cells.mark() or (COMMA if votes.comma.sum() > votes.point.sum() else POINT)
    if np.any(votes.for_(mark) | votes.either):
        other = f"a decimal {'comma' if mark == POINT else 'point'}"
        _note_cells(cells, votes.for_(OTHER[mark]), f"read with {other}, unlike the others")
    return numbers


def _note_cells(cells: Cells, odd: Bools, what: str, done: str = "") -> None:
    if odd.any():
        where, examples = f"Column {cells.name!r} of {cells.source}", cells.example(odd, most=3)
        said = f"{what}, such as {examples}{done}"
        tally((where, what), odd.sum(), lambda n: f"{where}: {counted(n, 'cell')} {said}.")


def _note_unreadable(cells: Cells, failed: Bools, kind: str) -> None:
    unreadable = failed & ~cells.blank() if failed.any() else failed
    _note_cells(cells, unreadable, f"with no {kind}", ", taken as missing")


def _filled(cells: Cells, values: Floats, fill: float, expected: bool) -> Floats:
    missing = np.isnan(values)
    if missing.any() and not expected:
        where = f"Column {cells.name!r} of {cells.source}"
        done = "which never happened in training: the training median was used"
        about = where, "missing"
        tally(about, missing.sum(), lambda n: f"{where} is missing in {counted(n, 'row')}, {done}.")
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
    decimal: str | None = None  # the training file's mark, which holds for files like it:
    delimiter: str | None = None  # those with this delimiter
    usual: tuple[float, float] | None = None  # the middle of the usual values, and their reach
    has_wild: bool = False  # whether training had wild ones, which the network then sets apart
    range: tuple[float, float] | None = None  # the least and the greatest in training
    is_clipped: bool = False  # whether the network takes what is outside that as its nearer end

    @property
    def token_counts(self) -> list[int]:
        return [2] * self.has_missing

    def read(self, cells: Cells) -> Floats:
        return read_numbers(cells, *self._written(cells))

    def _written(self, cells: Cells) -> tuple[str | None, bool]:
        return self.decimal if cells.writing.delimiter == self.delimiter else None, self.whole

    def encode(self, cells: Cells) -> Encoded:
        values = self.read(cells)
        if self.usual:
            apart = ". The model takes each as an average value, with a flag" * self.has_wild
            _note_cells(cells, self.are_wild(values), "far beyond its other values", apart)
        filled = _filled(cells, values, self.median, self.has_missing)
        return [filled - self.origin], [np.isnan(values)] * self.has_missing

    def doubts(self, cells: Cells) -> Bools:
        """Which cells are blank, unreadable or out of range."""
        values = cells.numbers(*self._written(cells))
        return outside(values, self.range) | (self.are_wild(values) & (self.range is None))

    def are_wild(self, values: Floats) -> Bools:
        middle, reach = self.usual or (0.0, np.inf)
        return np.abs(values - middle) > WILD * reach

    def knowing(self, values: Floats) -> "NumberColumn":
        """With the usual values told from the wild: a few, such as 999999, past a wide gap."""
        distinct = np.unique(values[~np.isnan(values)])
        middle = float(distinct[(len(distinct) - 1) // 2])
        away = np.sort(np.abs(distinct - middle))
        fewest = max(len(away) - max(2, len(away) // 10), len(away) // 2 + 1)  # that are usual
        gaps = away[fewest - 1 : -1][away[fewest:] > WILD * away[fewest - 1 : -1]]
        reach = float([*gaps, away[-1]][0])
        return replace(self, usual=(middle, reach), has_wild=len(gaps) > 0) if reach else self

    def substitutes(self, cells: Cells) -> np.ndarray:
        """What the model uses in place of each cell; "" where it uses what the cell says."""
        values = cells.numbers()
        wild = np.where(self.are_wild(values) & self.has_wild, "an average", "")
        if self.is_clipped and self.range:
            ends = [f"{end:.10g}" for end in self.range]
            wild = np.select([values < self.range[0], values > self.range[1]], ends, "")
        return np.where(np.isnan(values), f"{self.median:.6g}", wild)

    def describe(self) -> str:
        kind = "whole number" if self.whole and self.range else "number"
        kind += " from {:.10g} to {:.10g}".format(*self.range) if self.range else ""
        return kind + f", {self.median:.6g} and a flag where missing" * self.has_missing


@final
@dataclass(frozen=True)
class DateColumn:
    """Days from the median date, with tokens for the month, the weekday, and perhaps the hour."""

    name: str
    median: float
    day_first: bool | None
    has_hours: bool
    has_missing: bool
    zone: str | None = None  # whose clock and calendar count, if not those of UTC
    range: tuple[float, float] | None = None  # the first and the last in training, in days

    @property
    def token_counts(self) -> list[int]:
        return [12, 7] + [24] * self.has_hours + [2] * self.has_missing

    def encode(self, cells: Cells) -> Encoded:
        days = days_of(cells, self.day_first, self.zone)
        filled = _filled(cells, days, self.median, self.has_missing)
        return [filled - self.median], self.calendar(filled) + [np.isnan(days)] * self.has_missing

    def calendar(self, days: Floats) -> list[np.ndarray]:
        when = pd.DatetimeIndex(np.round(days * 86400).astype("datetime64[s]"))
        parts = [when.month - 1, when.day_of_week] + [when.hour] * self.has_hours
        return [part.to_numpy() for part in parts]

    def doubts(self, cells: Cells) -> Bools:
        with silence():
            return outside(days_of(cells, self.day_first, self.zone), self.range)

    def substitutes(self, cells: Cells) -> np.ndarray:
        dates, _ = local_dates(cells, self.day_first)
        return np.where(np.isnat(dates), str(np.datetime64(int(self.median), "D")), "")

    def describe(self) -> str:
        parts = "date: its place in time, month, weekday" + ", hour" * self.has_hours
        return parts + f", in {self.zone}" * bool(self.zone)


def outside(values: Floats, ends: tuple[float, float] | None) -> Bools:
    """NaN is outside any range."""
    low, high = ends or (-np.inf, np.inf)
    return ~((low <= values) & (values <= high))


def days_of(cells: Cells, trained: bool | None, zone: str | None) -> Floats:
    """Since 1970, by the zone's clock. A time that names no zone is taken as it is written."""
    order = day_first(cells, cells.writing.earlier.get((cells.name, "--dates"), trained))
    dates, ahead = local_dates(cells, order)
    cells.settle("--dates", order, ~np.isnat(dates))
    zoned = ~np.isnan(ahead) & ~np.isnat(dates)
    utc = pd.DatetimeIndex(dates[zoned] - ahead[zoned].astype("m8[s]"), tz="UTC")
    dates[zoned] = utc.tz_convert(zone or "UTC").tz_localize(None)
    if np.isnat(dates).any() and (numbers := cells.are_numbers()).sum() > np.sum(~np.isnat(dates)):
        raise GlassfoldError(
            f"Column {cells.name!r} of {cells.source} has numbers where the model expects dates, "
            f"such as {cells.example(numbers)}. If they are a spreadsheet's day numbers, format "
            "them as dates and save it again."
        )
    _note_unreadable(cells, np.isnat(dates), "date")
    return (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


def times_of(cells: Cells) -> Floats:
    """Dates, or numbers such as years, as numbers in their order."""
    are_numbers = np.mean(cells.are_numbers()) > 0.5
    times = read_numbers(cells) if are_numbers else days_of(cells, None, None)
    if np.isnan(times).any():
        raise GlassfoldError(
            f"To split in time, every row needs a date or a number in column {cells.name!r}, but "
            f"it has {cells.example(np.isnan(times))}."
        )
    return times


@final
@dataclass(frozen=True)
class CategoryColumn:
    """A token for each level, "" for missing among them, and a last one for all other values."""

    name: str
    levels: tuple[str, ...]
    is_flag: bool
    pools_rare: bool  # whether training rows had other values too, so that the last token is known
    spellings: tuple[str, ...] = ()  # of each level, the one that the training rows used most
    rare: tuple[str, ...] = ()  # those other values

    @property
    def names(self) -> tuple[str, ...]:
        return self.spellings or self.levels

    @property
    def token_counts(self) -> list[int]:
        return [len(self.levels) + 1]

    @cached_property
    def _places(self) -> dict[str, int]:
        rare = dict.fromkeys(self.rare, len(self.levels))
        return rare | {level: token for token, level in enumerate(self.levels)}

    def token_of(self, text: str) -> int:
        """−1 for a value that training did not see."""
        level, places = category_key(text), self._places
        level = FLAGS.get(level, level) if self.is_flag else level
        spellings = key(text), level, level.rstrip(".") or level  # a level may be "#num!"
        return next((places[spelling] for spelling in spellings if spelling in places), -1)

    def _tokens(self, cells: Cells) -> np.ndarray:
        return cells.each(self.token_of, int)

    def substitutes(self, cells: Cells) -> np.ndarray:
        is_other = np.isin(self._tokens(cells), (-1, len(self.levels)))
        return np.where(is_other, "other" if self.pools_rare else "unknown", "")

    def doubts(self, cells: Cells) -> Bools:
        """Which cells are blank or unseen."""
        return (self._tokens(cells) < 0) | cells.each(lambda text: not category_key(text), bool)

    def encode(self, cells: Cells) -> Encoded:
        tokens = self._tokens(cells)
        unseen = tokens < 0
        if unseen.any() and not self.pools_rare:
            where = f"Column {cells.name!r} of {cells.source}"
            values = listed(sorted(set(cells.texts()[unseen])), most=3)
            what = f"a value not seen in training ({values}), handled as unknown"
            about = where, "unseen"
            tally(about, unseen.sum(), lambda n: f"{where}: {counted(n, 'row')} with {what}.")
        return [], [np.where(unseen, len(self.levels), tokens)]

    def describe(self) -> str:
        if self.is_flag:
            return "flag"
        shown = listed((level or "(missing)" for level in self.names), most=4)
        return f"category: {shown}" + ", and all others as one" * self.pools_rare


def without_stops(keys: Collection[str]) -> list[str]:
    """A key loses its full stop if it also occurs without one.

    >>> without_stops(["no", "no.", "etc."])
    ['no', 'no', 'etc.']
    """
    present = set(keys) - {""}
    return [key[:-1] if key.endswith(".") and key[:-1] in present else key for key in keys]


def are_flags(keys: Iterable[str]) -> bool:
    present = set(keys) - {""}
    return present <= FLAGS.keys() and {FLAGS[key] for key in present} == {"yes", "no"}


Column: TypeAlias = NumberColumn | DateColumn | CategoryColumn
