"""A table's schema: the kinds of column, how each is encoded, and its domain (allowed values).

Predictions, flags, drift and proofs all read cells through these classes, so they always agree.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias, final

import numpy as np
import pandas as pd

from glassfold.data.anonymity import microaggregate
from glassfold.data.notes import silence, tally
from glassfold.data.readers.cells import FLAGS, Cells, category_key, plain_number, text_key
from glassfold.data.readers.dates import Dates, infer_day_first, parse_local_dates
from glassfold.data.readers.decimals import COMMA, OTHER, POINT
from glassfold.data.writing import escape
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.ndarrays import Bools, Floats, Ints

DAY = 86_400  # seconds
MIN_TYPED_SHARE = (
    0.8  # the share of cells that must be numbers, or dates, for the column to have that type
)
LARGEST = 1e30  # leaves room to standardise in float32
OUTLIER_FACTOR = 20  # an outlier lies this many times further from the middle than any usual value

# A column's numbers, and its tokens: arrays with an entry for each row.
Encoded: TypeAlias = tuple[list[Floats], list[np.ndarray]]

# How a cell finds its category: in any case and spacing, by its exact text, or by its value.
Matching: TypeAlias = Literal["loose", "exact", "number"]
# The texts of a file that `pandas.read_csv` hands to a pipeline as NaN.
BLANK_TO_PANDAS = frozenset(
    ["", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"]
) | {"<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"}


class Extent(NamedTuple):
    """The range of values that a model allows in a numeric or date column. Dates are in days."""

    low: float
    high: float
    is_whole: bool
    allows_missing: bool

    def excludes(self, values: Floats) -> Bools:
        """Tell which values lie outside this allowed range. NaN stands for a missing value."""
        is_inside = (self.low <= values) & (values <= self.high)
        if self.is_whole:
            is_inside &= values == np.floor(values)
        return np.where(np.isnan(values), not self.allows_missing, ~is_inside)

    def including(self, values: Floats) -> "Extent":
        """Return this range of allowed values, widened to include `values`."""
        present = values[np.abs(values) <= LARGEST]
        return Extent(
            float(present.min(initial=self.low)),
            float(present.max(initial=self.high)),
            self.is_whole and bool(np.all(present % 1 == 0)),
            self.allows_missing or bool(np.isnan(values).any()),
        )


def choose_origin(values: Floats) -> float:
    """Return an offset to subtract from a column, so that float32 can tell its values apart.

    It is the median if the values lie close together and far from zero, and otherwise 0.
    """
    centre = float(np.median(values))
    centre -= centre % 1 if np.all(values % 1 == 0) else 0  # so that whole numbers stay whole
    return centre if abs(centre) > 1e4 * float(np.std(values)) else 0.0


def read_numbers(cells: Cells, trained: str | None = None, whole: bool = False) -> Floats:
    """Parse a column as numbers, with NaN where missing, and warn of unreadable or odd cells."""
    numbers, votes = cells.numbers(trained, whole), cells.votes()
    _note_unreadable(cells, np.isnan(numbers), "number")
    if np.any(np.abs(numbers) > LARGEST):
        example = cells.example(np.abs(numbers) > LARGEST)
        raise GlassfoldError(
            f"Column {cells.name!r} of {cells.source} has a number that is too large: {example}. "
            f"The limit is {LARGEST:g}, so correct it or change the units."
        )
    mark = cells.mark() or (COMMA if votes.comma.sum() > votes.point.sum() else POINT)
    if votes.for_(OTHER[mark]).any() and np.any(votes.for_(mark) | votes.either):
        other = f"a decimal {'comma' if mark == POINT else 'point'}"
        _note_cells(cells, votes.for_(OTHER[mark]), f"read with {other}, unlike the others")
    return numbers


def _note_cells(cells: Cells, odd: Bools, what: str, done: str = "") -> None:
    if odd.any():
        where, examples = f"Column {cells.name!r} of {cells.source}", cells.example(odd, most=3)
        detail = f"{what}, such as {examples}{done}"
        tally((where, what), odd.sum(), lambda n: f"{where}: {counted(n, 'cell')} {detail}.")


def _note_unreadable(cells: Cells, failed: Bools, kind: str) -> None:
    unreadable = failed & ~cells.blank() if failed.any() else failed
    _note_cells(cells, unreadable, f"with no {kind}", ", taken as missing")


def _fill_missing(cells: Cells, values: Floats, fill: float, expected: bool) -> Floats:
    missing = np.isnan(values)
    if missing.any() and not expected:
        where = f"Column {cells.name!r} of {cells.source}"
        done = "which never happened in training: the training median was used"
        about = where, "missing"
        tally(about, missing.sum(), lambda n: f"{where} is missing in {counted(n, 'row')}, {done}.")
    return np.where(missing, fill, values) if missing.any() else values


@final
@dataclass(frozen=True)
class NumberColumn:
    """A numeric input column, encoded as its value minus the offset `origin`.

    If some training rows had no value, a second input (0 or 1) marks the missing ones.
    """

    name: str
    median: float
    origin: float
    has_missing: bool
    whole: bool = False  # whether the training rows had whole numbers only
    # the training file's decimal mark, assumed for files with its delimiter
    decimal: str | None = None
    delimiter: str | None = None  # the training file's
    usual: tuple[float, float] | None = None  # their middle, and their greatest distance from it
    has_wild: bool = False  # whether training had outliers, which the network then flags
    range: tuple[float, float] | None = None  # the least and the greatest in training
    is_clipped: bool = False  # whether the network clips values to that range
    domain: tuple[float, float, bool, bool] | None = None  # the extent, if not that of training
    keeps_blank: bool = False  # whether an imported model takes a blank in a way of its own

    @property
    def extent(self) -> Extent:
        trained = *(self.range or (-np.inf, np.inf)), self.whole, self.has_missing
        return Extent(*(self.domain or trained))

    def covering(self, cells: Cells) -> "NumberColumn":
        """Return the column with its domain (allowed values) widened to include these cells."""
        return replace(
            self, domain=self.extent.including(cells.numbers(*self._number_format(cells)))
        )

    @property
    def token_counts(self) -> list[int]:
        return [2] * self.has_missing

    def read(self, cells: Cells) -> Floats:
        return read_numbers(cells, *self._number_format(cells))

    def _number_format(self, cells: Cells) -> tuple[str | None, bool]:
        """Return the decimal mark to expect, and whether training had only whole numbers."""
        return self.decimal if cells.writing.delimiter == self.delimiter else None, self.whole

    def encode(self, cells: Cells) -> Encoded:
        values = self.read(cells)
        if self.usual:
            handling = ". The model takes each as an average value, with a flag" * self.has_wild
            _note_cells(cells, self.are_outliers(values), "far beyond its other values", handling)
        filled = _fill_missing(cells, values, self.median, self.has_missing)
        return [filled - self.origin], [np.isnan(values)] * self.has_missing

    def outside_domain(self, cells: Cells) -> Bools:
        return self.extent.excludes(cells.numbers(*self._number_format(cells)))

    def unrecognised(self, cells: Cells) -> Bools:
        """Tell which cells are blank or hold no number."""
        return ~cells.are_numbers()

    def are_outliers(self, values: Floats) -> Bools:
        middle, reach = self.usual or (0.0, np.inf)
        return np.abs(values - middle) > OUTLIER_FACTOR * reach

    def fit_outliers(self, values: Floats) -> "NumberColumn":
        """Return the column with the median and spread of `values` recorded, to detect outliers.

        Outliers are a few values, such as 999999, that a wide gap separates from all the others.
        """
        distinct = np.unique(values[~np.isnan(values)])
        # The middle is stored, so among many values it is the mean of three.
        centres = microaggregate(distinct) if len(distinct) >= 9 else distinct
        middle = float(centres[(len(centres) - 1) // 2])
        distances = np.sort(np.abs(distinct - middle))
        count = len(distances)
        fewest = max(count - max(2, count // 10), count // 2 + 1)  # that must be usual values
        gaps = distances[fewest - 1 : -1][
            distances[fewest:] > OUTLIER_FACTOR * distances[fewest - 1 : -1]
        ]
        reach = float([*gaps, distances[-1]][0])
        return replace(self, usual=(middle, reach), has_wild=len(gaps) > 0) if reach else self

    def substitutes(self, cells: Cells) -> np.ndarray:
        """Return what the model uses in place of each cell, or "" where it uses the cell itself."""
        values = cells.numbers(*self._number_format(cells))
        replacements = np.where(self.are_outliers(values) & self.has_wild, "an average", "")
        if self.is_clipped and self.range:
            ends = [f"{end:.10g}" for end in self.range]
            replacements = np.select([values < self.range[0], values > self.range[1]], ends, "")
        return np.where(
            np.isnan(values), f"{self.median:.6g}" * (not self.keeps_blank), replacements
        )

    def describe(self) -> str:
        kind = "whole number" if self.extent.is_whole and self.range else "number"
        kind += " from {:.10g} to {:.10g}".format(*self.extent) if self.range else ""
        if self.keeps_blank:
            return kind + ", or missing" * self.extent.allows_missing
        return kind + f", {self.median:.6g} and a flag where missing" * self.has_missing


@final
@dataclass(frozen=True)
class DateColumn:
    """A date column, encoded as days from the median, and month, weekday and hour as categories."""

    name: str
    median: float
    day_first: bool | None
    has_hours: bool
    has_missing: bool
    zone: str | None = None  # the time zone of the calendar tokens; None for UTC
    range: tuple[float, float] | None = None  # the first and the last in training, in days
    domain: tuple[float, float, bool, bool] | None = None  # the extent, if not that of training

    @property
    def extent(self) -> Extent:
        trained = *(self.range or (-np.inf, np.inf)), not self.has_hours, self.has_missing
        return Extent(*(self.domain or trained))

    def covering(self, cells: Cells) -> "DateColumn":
        """Return the column with its domain (allowed dates) widened to include these cells."""
        with silence():
            return replace(self, domain=self.extent.including(self.read(cells)))

    def read(self, cells: Cells) -> Floats:
        """Parse the cells as days since 1970, to the nearest second, with NaN where missing."""
        return round_to_second(read_days(cells, self.day_first, self.zone))

    @property
    def token_counts(self) -> list[int]:
        return [12, 7] + [24] * self.has_hours + [2] * self.has_missing

    def encode(self, cells: Cells) -> Encoded:
        days = self.read(cells)
        filled = _fill_missing(cells, days, self.median, self.has_missing)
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
        return np.where(self.unrecognised(cells), str(np.datetime64(int(self.median), "D")), "")

    def describe(self) -> str:
        parts = "date: its place in time, month, weekday" + ", hour" * self.has_hours
        parts += f", in {self.zone}" * bool(self.zone)
        if self.range is None:
            return parts
        first, last = (np.datetime64(int(end // 1), "D") for end in self.extent[:2])
        return f"{parts}; from {first} to {last}"


def round_to_second(days: Floats) -> Floats:
    return np.round(days * DAY) / DAY


def read_days(cells: Cells, trained: bool | None, zone: str | None) -> Floats:
    """Parse dates as days since 1970 in `zone`. A time with no UTC offset is not converted.

    `trained` says whether the training file had the day before the month.
    """
    dates, ahead = _read_dates(cells, trained)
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


def _read_dates(cells: Cells, trained: bool | None) -> tuple[Dates, Floats]:
    """Parse local times and their UTC offsets, in one order of day and month for the whole file."""
    expected = cells.earlier_format("--dates", trained, lambda part: _read_dates(part, trained))
    dates, ahead = parse_local_dates(cells, order := infer_day_first(cells, expected))
    cells.record_format("--dates", order, ~np.isnat(dates))
    return dates, ahead


def read_times(cells: Cells) -> Floats:
    """Return a column of dates, or of numbers such as years, as numbers that sort in time order."""
    are_numbers = np.mean(cells.are_numbers()) > 0.5
    times = read_numbers(cells) if are_numbers else read_days(cells, None, None)
    if np.isnan(times).any():
        raise GlassfoldError(
            f"To split in time, every row needs a date or a number in column {cells.name!r}, but "
            f"that column has {cells.example(np.isnan(times))}."
        )
    return times


@final
@dataclass(frozen=True)
class CategoryColumn:
    """A categorical column, encoded as the index of the cell's level (category).

    One more index, the last, stands for all other values. A missing value is the level "".
    """

    name: str
    levels: tuple[str, ...]
    is_flag: bool
    pools_rare: bool  # whether training rows had other values, so that the last token is trained
    spellings: tuple[str, ...] = ()  # each level's commonest spelling in training
    rare: tuple[str, ...] = ()  # the pooled values that enough rows held for them to be named
    has_unnamed: bool = False  # whether the data had values in neither `levels` nor `rare`
    matching: Matching = "loose"  # an imported encoder's categories match as it matches them
    allows_blank: bool = True  # whether the level "", if there is one, is in the domain
    is_incomplete: bool = (
        False  # whether an imported model knows categories that it has no name for
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.spellings or self.levels

    @property
    def token_counts(self) -> list[int]:
        return [len(self.levels) + 1]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate((*self.levels, *self.rare))}

    def key_of(self, text: str) -> str:
        """Normalise a cell's text, so that all the spellings of one category become equal."""
        if self.matching == "exact":
            return text
        if (plain := text_key(text)) in self._places:
            return plain
        if self.matching == "number" and np.isfinite(number := pd.to_numeric(text, "coerce")):
            plain = plain_number(float(number))
            return FLAGS.get(plain, plain) if self.is_flag else plain
        level = category_key(text)
        level = FLAGS.get(level, level) if self.is_flag else level
        # A level may be "#num!", which is otherwise a blank, or begin with an apostrophe.
        spellings = level, level.rstrip(".") or level, escape(level)
        return next((spelling for spelling in spellings if spelling in self._places), level)

    def place_of(self, text: str) -> int:
        """Return a text's index in `levels` followed by `rare`, or −1 if it is in neither."""
        return self._places.get(self.key_of(text), -1)

    def as_matched(self, cells: Cells) -> Cells:
        """Return the cells in the form in which they are compared with the column's categories.

        They change only for an imported model, whose encoder matches by exact text or by number.
        """
        if self.matching == "loose":
            return cells
        if self.matching == "number":
            numbers = pd.Series(cells.numbers()).map(plain_number, na_action="ignore")
            texts = np.where(numbers.isna(), cells.texts(), numbers)
        elif cells.typed is not None:  # a data frame's text keeps its spaces
            given = cells.typed.to_numpy(object)
            texts = np.where([isinstance(cell, str) for cell in given], given, cells.texts())
        else:  # a file's text has lost its spaces, and the apostrophe before a formula
            by_text = {level.strip(): level for level in self.levels}
            by_text = dict.fromkeys(BLANK_TO_PANDAS, "") | by_text
            texts = cells.each(lambda text: by_text.get(text, by_text.get(escape(text), text)))
        return Cells(cells.name, texts, cells.index, cells.source)

    def places(self, cells: Cells) -> Ints:
        return cells.once(self, lambda: self.as_matched(cells).each(self.place_of, int)).copy()

    def tokens_at(self, places: Ints) -> Ints:
        return np.where(places < 0, len(self.levels), np.minimum(places, len(self.levels)))

    def covering(self, cells: Cells) -> "CategoryColumn":
        """Return the column, changed to allow unknown categories if any of these cells has one."""
        return replace(self, has_unnamed=self.has_unnamed or bool(np.any(self.places(cells) < 0)))

    def outside_domain(self, cells: Cells) -> Bools:
        return ~self.allows(self.places(cells))

    def allows(self, places: Ints) -> Bools:
        """Tell which of these places, from `place_of`, are in the domain."""
        is_allowed = (places != self._places.get("")) | self.allows_blank
        return np.where(places < 0, self.has_unnamed, is_allowed)

    def unrecognised(self, cells: Cells) -> Bools:
        """Tell which cells are blank, or hold a category that the column does not know. Those
        include all that are outside the domain."""
        return (self.places(cells) < 0) | cells.each(lambda text: not category_key(text), bool)

    def substitutes(self, cells: Cells) -> np.ndarray:
        is_other = self.tokens_at(self.places(cells)) == len(self.levels)
        return np.where(is_other, "other" if self.pools_rare else "unknown", "")

    def encode(self, cells: Cells) -> Encoded:
        places = self.places(cells)
        if (unseen := places < 0).any():
            where = f"Column {cells.name!r} of {cells.source}"
            values = listed(sorted(set(cells.texts()[unseen])), most=3)
            if self.is_incomplete and (is_word := unseen & ~cells.blank()).any():
                raise GlassfoldError(
                    f"{where} has {cells.example(is_word)}, which was not in the data that the "
                    "model was imported with. The original model may know that category, so import "
                    "it again with the data that it was trained on."
                )
            what = f"a value not seen in training ({values}), handled as unknown"
            if self.pools_rare:
                what = f"a value seldom or never seen in training ({values}), taken as 'other'"
            about = "unseen", cells.name, cells.source
            tally(about, unseen.sum(), lambda n: f"{where}: {counted(n, 'row')} with {what}.")
        return [], [self.tokens_at(places)]

    def describe(self) -> str:
        if self.is_flag:
            return "flag"
        shown = listed((level or "(missing)" for level in self.names), most=4)
        return f"category: {shown}" + ", and all others as one" * self.pools_rare


def merge_full_stops(keys: Collection[str]) -> list[str]:
    """Remove the final full stop from each category that also occurs without one.

    >>> merge_full_stops(["no", "no.", "etc."])
    ['no', 'no', 'etc.']
    """
    present = set(keys) - {""}
    return [key[:-1] if key.endswith(".") and key[:-1] in present else key for key in keys]


def are_flags(keys: Iterable[str]) -> bool:
    present = set(keys) - {""}
    return present <= FLAGS.keys() and {FLAGS[key] for key in present} == {"yes", "no"}


Column: TypeAlias = NumberColumn | DateColumn | CategoryColumn
