"""A table's schema: the kinds of column, how each becomes numbers, and which values it covers.

Predictions, flags, drift and proofs all read a cell through its column, so they cannot disagree.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, final

import numpy as np
import pandas as pd

from glassfold.data.anonymity import microaggregate
from glassfold.data.notes import silence, tally
from glassfold.data.readers.cells import FLAGS, Cells, category_key, key, plain_number
from glassfold.data.readers.dates import day_first, local_dates
from glassfold.data.readers.decimals import COMMA, OTHER, POINT
from glassfold.data.writing import escape
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.ndarrays import Bools, Floats, Ints

DAY = 86_400  # seconds
MOSTLY = 0.8  # the share of a column's cells that must be numbers, or dates, for it to be such
_LARGEST = 1e30  # leaves room to standardise in float32
WILD = 20  # a wild number lies this many times further from the middle than any usual one

# A column's numbers, and its tokens: arrays with an entry for each row.
Encoded: TypeAlias = tuple[list[Floats], list[np.ndarray]]

# How a cell finds its category: in any case and spacing, by its exact text, or by its value.
Matching: TypeAlias = Literal["loose", "exact", "number"]
# The texts of a file that `pandas.read_csv` hands to a pipeline as NaN.
BLANK_TO_PANDAS = frozenset(
    ["", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"]
) | {"<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"}


class Extent(NamedTuple):
    """The values of a number, or of a date in days, that are in a model's domain."""

    low: float
    high: float
    is_whole: bool
    allows_missing: bool

    def excludes(self, values: Floats) -> Bools:
        """Tell which values lie outside the domain. NaN stands for a missing value."""
        is_inside = (self.low <= values) & (values <= self.high)
        if self.is_whole:
            is_inside &= values == np.floor(values)
        return np.where(np.isnan(values), not self.allows_missing, ~is_inside)

    def including(self, values: Floats) -> "Extent":
        """Widen the extent until it holds these values."""
        present = values[np.abs(values) <= _LARGEST]
        return Extent(
            float(present.min(initial=self.low)),
            float(present.max(initial=self.high)),
            self.is_whole and bool(np.all(present % 1 == 0)),
            self.allows_missing or bool(np.isnan(values).any()),
        )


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
    domain: tuple[float, float, bool, bool] | None = None  # the extent, if not that of training

    @property
    def extent(self) -> Extent:
        trained = *(self.range or (-np.inf, np.inf)), self.whole, self.has_missing
        return Extent(*(self.domain or trained))

    def covering(self, cells: Cells) -> "NumberColumn":
        """Widen the column's domain until it holds these cells."""
        return replace(self, domain=self.extent.including(cells.numbers(*self._written(cells))))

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

    def outside_domain(self, cells: Cells) -> Bools:
        return self.extent.excludes(cells.numbers(*self._written(cells)))

    def unrecognised(self, cells: Cells) -> Bools:
        """Tell which cells are blank or hold no number."""
        return ~cells.are_numbers()

    def are_wild(self, values: Floats) -> Bools:
        middle, reach = self.usual or (0.0, np.inf)
        return np.abs(values - middle) > WILD * reach

    def knowing(self, values: Floats) -> "NumberColumn":
        """With the usual values told from the wild: a few, such as 999999, past a wide gap."""
        distinct = np.unique(values[~np.isnan(values)])
        # The middle is stored, so among many values it is the mean of three.
        centres = microaggregate(distinct) if len(distinct) >= 9 else distinct
        middle = float(centres[(len(centres) - 1) // 2])
        away = np.sort(np.abs(distinct - middle))
        fewest = max(len(away) - max(2, len(away) // 10), len(away) // 2 + 1)  # that are usual
        gaps = away[fewest - 1 : -1][away[fewest:] > WILD * away[fewest - 1 : -1]]
        reach = float([*gaps, away[-1]][0])
        return replace(self, usual=(middle, reach), has_wild=len(gaps) > 0) if reach else self

    def substitutes(self, cells: Cells) -> np.ndarray:
        """What the model uses in place of each cell; "" where it uses what the cell says."""
        values = cells.numbers(*self._written(cells))
        wild = np.where(self.are_wild(values) & self.has_wild, "an average", "")
        if self.is_clipped and self.range:
            ends = [f"{end:.10g}" for end in self.range]
            wild = np.select([values < self.range[0], values > self.range[1]], ends, "")
        return np.where(np.isnan(values), f"{self.median:.6g}", wild)

    def describe(self) -> str:
        kind = "whole number" if self.extent.is_whole and self.range else "number"
        kind += " from {:.10g} to {:.10g}".format(*self.extent) if self.range else ""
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
    domain: tuple[float, float, bool, bool] | None = None  # the extent, if not that of training

    @property
    def extent(self) -> Extent:
        trained = *(self.range or (-np.inf, np.inf)), not self.has_hours, self.has_missing
        return Extent(*(self.domain or trained))

    def covering(self, cells: Cells) -> "DateColumn":
        """Widen the column's domain until it holds these cells."""
        with silence():
            return replace(self, domain=self.extent.including(self.read(cells)))

    def read(self, cells: Cells) -> Floats:
        """Return the days since 1970, to the nearest second, with NaN for what is missing."""
        return to_the_second(days_of(cells, self.day_first, self.zone))

    @property
    def token_counts(self) -> list[int]:
        return [12, 7] + [24] * self.has_hours + [2] * self.has_missing

    def encode(self, cells: Cells) -> Encoded:
        days = self.read(cells)
        filled = _filled(cells, days, self.median, self.has_missing)
        return [filled - self.median], self.calendar(filled) + [np.isnan(days)] * self.has_missing

    def calendar(self, days: Floats) -> list[np.ndarray]:
        when = pd.DatetimeIndex(np.round(days * DAY).astype("datetime64[s]"))
        parts = [when.month - 1, when.day_of_week] + [when.hour] * self.has_hours
        return [part.to_numpy() for part in parts]

    def outside_domain(self, cells: Cells) -> Bools:
        with silence():
            return self.extent.excludes(self.read(cells))

    def unrecognised(self, cells: Cells) -> Bools:
        """Tell which cells are blank or hold no date."""
        with silence():
            return np.isnan(self.read(cells))

    def substitutes(self, cells: Cells) -> np.ndarray:
        dates, _ = local_dates(cells, self.day_first)
        return np.where(np.isnat(dates), str(np.datetime64(int(self.median), "D")), "")

    def describe(self) -> str:
        parts = "date: its place in time, month, weekday" + ", hour" * self.has_hours
        parts += f", in {self.zone}" * bool(self.zone)
        if self.range is None:
            return parts
        first, last = (np.datetime64(int(end // 1), "D") for end in self.extent[:2])
        return f"{parts}; from {first} to {last}"


def to_the_second(days: Floats) -> Floats:
    return np.round(days * DAY) / DAY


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
    rare: tuple[str, ...] = ()  # those other values, as far as enough rows held them to be named
    has_unnamed: bool = False  # whether the model's file of data had values that are in neither
    matching: Matching = "loose"  # an imported encoder's categories match as it matches them

    @property
    def names(self) -> tuple[str, ...]:
        return self.spellings or self.levels

    @property
    def token_counts(self) -> list[int]:
        return [len(self.levels) + 1]

    @property
    def allows_unnamed(self) -> bool:
        """Whether the domain holds the values that the column has no name for."""
        return self.has_unnamed or (self.pools_rare and not self.rare)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate((*self.levels, *self.rare))}

    def key_of(self, text: str) -> str:
        """Return one spelling for all the texts that the column takes as the same value."""
        if self.matching == "exact":
            return text
        level = category_key(text)
        level = FLAGS.get(level, level) if self.is_flag else level
        # A level may be "#num!", which is otherwise a blank, or begin with an apostrophe.
        spellings = key(text), level, level.rstrip(".") or level, escape(level)
        return next((spelling for spelling in spellings if spelling in self._places), level)

    def place_of(self, text: str) -> int:
        """Return a value's place among the levels and then the rare values, or −1 if in neither."""
        return self._places.get(self.key_of(text), -1)

    def as_matched(self, cells: Cells) -> Cells:
        """Respell the cells as the texts that are looked up."""
        if self.matching == "loose":
            return cells
        if self.matching == "number":
            numbers = pd.Series(cells.numbers()).map(plain_number, na_action="ignore")
            texts = np.where(numbers.isna(), cells.texts(), numbers)
        elif cells.typed is not None:  # a data frame's text keeps its spaces
            given = cells.typed.to_numpy(object)
            texts = np.where([isinstance(cell, str) for cell in given], given, cells.texts())
        else:  # a file's text has lost its spaces, and the apostrophe before a formula
            known = {level.strip(): level for level in self.levels}
            known = dict.fromkeys(BLANK_TO_PANDAS, "") | known
            texts = cells.each(lambda text: known.get(text, known.get(escape(text), text)))
        return Cells(cells.name, texts, cells.index, cells.source)

    def places(self, cells: Cells) -> Ints:
        return self.as_matched(cells).each(self.place_of, int)

    def tokens_at(self, places: Ints) -> Ints:
        return np.where(places < 0, len(self.levels), np.minimum(places, len(self.levels)))

    def covering(self, cells: Cells) -> "CategoryColumn":
        """Widen the column's domain until it holds these cells."""
        return replace(self, has_unnamed=self.has_unnamed or bool(np.any(self.places(cells) < 0)))

    def outside_domain(self, cells: Cells) -> Bools:
        return (self.places(cells) < 0) & (not self.allows_unnamed)

    def unrecognised(self, cells: Cells) -> Bools:
        """Tell which cells are blank, or hold a value that the column has no name for."""
        return (self.places(cells) < 0) | (cells.keys() == "")

    def substitutes(self, cells: Cells) -> np.ndarray:
        is_other = self.tokens_at(self.places(cells)) == len(self.levels)
        return np.where(is_other, "other" if self.pools_rare else "unknown", "")

    def encode(self, cells: Cells) -> Encoded:
        places = self.places(cells)
        if (unseen := places < 0).any():
            where = f"Column {cells.name!r} of {cells.source}"
            values = listed(sorted(set(cells.texts()[unseen])), most=3)
            what = f"a value not seen in training ({values}), handled as unknown"
            if self.pools_rare:
                what = f"a value seldom or never seen in training ({values}), taken as 'other'"
            about = where, "unseen"
            tally(about, unseen.sum(), lambda n: f"{where}: {counted(n, 'row')} with {what}.")
        return [], [self.tokens_at(places)]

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
