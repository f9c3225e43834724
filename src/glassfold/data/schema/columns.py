"""A table's schema: what each column is, learnt from training rows, and how it becomes numbers."""

import datetime
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, final

import numpy as np
import pandas as pd

from glassfold.data.notes import note, silence, tally
from glassfold.data.readers.cells import FLAGS, Cells, category_key, key
from glassfold.data.readers.dates import day_first, local_dates, look_like_dates
from glassfold.data.readers.decimals import COMMA, OTHER, POINT
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.ndarrays import Bools, Floats

MOST_LEVELS = 200  # that are one-hot
MOSTLY = 0.8  # the share of a column's cells that must be numbers, or dates, for it to be such
_KEY_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|key|index|idx|uuid|row ?(number|no)?)$|^unnamed|^column 1$)|[a-z](ID|Id)$"
)
_KEY = "it looks like a key, which names a row and says nothing about it"
_CODE_NAME = re.compile(r"(?i)(^|[^a-z])([a-z]id|no|nr|num|number|code|ref|sku)\.?$")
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
            _note_cells(cells, self.are_wild(values), "far beyond the usual values", apart)
        filled = _filled(cells, values, self.median, self.has_missing)
        return [filled - self.origin], [np.isnan(values)] * self.has_missing

    def doubts(self, cells: Cells) -> Bools:
        """Which cells are blank, unreadable or out of range."""
        values = cells.numbers(*self._written(cells))
        return _outside(values, self.range) | (self.are_wild(values) & (self.range is None))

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
        days = _days(cells, self.day_first, self.zone)
        filled = _filled(cells, days, self.median, self.has_missing)
        when = pd.DatetimeIndex(np.round(filled * 86400).astype("datetime64[s]"))
        calendar = [when.month - 1, when.day_of_week] + [when.hour] * self.has_hours
        tokens = [part.to_numpy() for part in calendar] + [np.isnan(days)] * self.has_missing
        return [filled - self.median], tokens

    def doubts(self, cells: Cells) -> Bools:
        with silence():
            return _outside(_days(cells, self.day_first, self.zone), self.range)

    def substitutes(self, cells: Cells) -> np.ndarray:
        dates, _ = local_dates(cells, self.day_first)
        return np.where(np.isnat(dates), str(np.datetime64(int(self.median), "D")), "")

    def describe(self) -> str:
        parts = "date: its place in time, month, weekday" + ", hour" * self.has_hours
        return parts + f", in {self.zone}" * bool(self.zone)


def _outside(values: Floats, ends: tuple[float, float] | None) -> Bools:
    """NaN is outside any range."""
    low, high = ends or (-np.inf, np.inf)
    return ~((low <= values) & (values <= high))


def _range(known: Floats) -> tuple[float, float]:
    return float(known.min()), float(known.max())


def _days(cells: Cells, trained: bool | None, zone: str | None) -> Floats:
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
    times = read_numbers(cells) if are_numbers else _days(cells, None, None)
    if np.isnan(times).any():
        raise GlassfoldError(
            f"To split in time, every row needs a date or a number in column {cells.name!r}, but "
            f"it has {cells.example(np.isnan(times))}."
        )
    return times


def _zone(cells: Cells) -> str | None:
    """The name of the zone that a data frame gives its column."""
    zone = None if cells.typed is None else getattr(cells.typed.dtype, "tz", None)
    if zone is None or (offset := zone.utcoffset(None)) is None:
        return getattr(zone, "key", None) or getattr(zone, "zone", None)  # of zoneinfo, of pytz
    return str(datetime.timezone(offset))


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

    def _tokens(self, cells: Cells) -> np.ndarray:
        """−1 for a value that training did not see."""
        places = self._places

        def token(text: str) -> int:
            level = category_key(text)
            level = FLAGS.get(level, level) if self.is_flag else level
            spellings = key(text), level, level.rstrip(".") or level  # a level may be "#num!"
            return next((places[spelling] for spelling in spellings if spelling in places), -1)

        return cells.each(token, int)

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


def infer_column(
    cells: Cells, may_be_key: bool = True, kind: str | None = None, most_levels: int = MOST_LEVELS
) -> Column | str:
    """What these training cells are; or why the column is left out. The user may have said that
    their `kind` is "numeric" or "categorical"."""
    filled = ~cells.blank()
    if not filled.any():
        return "it is empty"
    words = filled & ~cells.are_numbers()
    if kind == "numeric" and np.array_equal(words, filled):
        raise GlassfoldError(
            f"Column {cells.name!r} must be numeric, but it has no numbers: {cells.example(words)}."
        )
    is_numeric = np.mean(~words[filled]) >= MOSTLY or words.sum() == 1 < filled.sum() - 1
    is_category = kind == "categorical" or cells.is_categorical
    is_plain = is_numeric and not is_category and cells.values.iloc[:1000].nunique() > 100
    if kind == "numeric" or is_plain:  # with so many values, it need not be tried as a flag
        return _number_column(cells, may_be_key and kind is None)
    counts, spellings = _levels(cells)
    if len(counts) == 1:
        return "it has the same value in every training row"
    if are_flags(counts):
        spelt = {FLAGS.get(level, level): spellings[level] for level in reversed(counts)}
        levels = tuple(sorted(spelt))
        return CategoryColumn(
            cells.name, levels, True, False, tuple(map(spelt.__getitem__, levels))
        )
    if is_category:
        if kind is None and len(counts) == len(filled) > 10:
            return _KEY
    elif is_numeric:
        return _number_column(cells, may_be_key)
    elif column := _date_column(cells, filled):
        return column
    elif len(counts) > max(10, 0.5 * filled.sum()):
        return "nearly every row has a value of its own, as in a key or free text"
    elif np.mean(~words[filled]) > 0.5:
        note(
            f"Column {cells.name!r} mixes numbers with words, such as {cells.example(words)}: "
            "read as categories."
        )
    ranked = list(counts)
    if len(ranked) > most_levels:
        note(
            f"Column {cells.name!r} has {len(ranked):,} categories: the {most_levels:,} commonest "
            "were kept apart, and the rest taken as one."
        )
    levels, rare = tuple(sorted(ranked[:most_levels])), tuple(sorted(ranked[most_levels:]))
    names = tuple(map(spellings.__getitem__, levels))
    return CategoryColumn(cells.name, levels, False, bool(rare), names, rare)


def _levels(cells: Cells) -> tuple[dict[str, int], dict[str, str]]:
    """How often each level occurs, the commonest first; and its commonest spelling."""
    texts = sorted(Counter(cells.texts()).items(), key=lambda pair: (-pair[1], pair[0]))
    keys = without_stops([category_key(text) for text, _ in texts])
    counts, spellings = Counter[str](), {"": ""}
    for level, (text, count) in zip(keys, texts, strict=True):
        counts[level] += count
        spellings.setdefault(level, str(text))
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))), spellings


def _date_column(cells: Cells, filled: Bools) -> DateColumn | None:
    if np.mean(look_like_dates(cells)[filled]) < MOSTLY:
        return None
    order, zone = day_first(cells), _zone(cells)
    days = _days(cells, order, zone)
    if len(known := days[~np.isnan(days)]) < MOSTLY * filled.sum():
        return None
    has_hours, has_missing = bool(np.any(known % 1)), len(known) < len(days)
    median = float(np.median(known))
    return DateColumn(cells.name, median, order, has_hours, has_missing, zone, _range(known))


def _number_column(cells: Cells, may_be_key: bool) -> Column | str:
    name, numbers = cells.name, cells.numbers()
    known = numbers[~np.isnan(numbers)]
    distinct = len(np.unique(known))
    if distinct == 1 and len(known) == len(numbers):
        return "it has the same value in every training row"
    whole = bool(np.all(known % 1 == 0))
    if may_be_key and whole and len(known) >= 10:
        numbers_the_rows = distinct == len(numbers) >= 20 and np.ptp(known) < 2 * len(known)
        if numbers_the_rows or (_KEY_NAME.search(name) and distinct > 0.5 * len(known)):
            return _KEY
        are_codes = distinct > 0.95 * len(known) and known.max() < 10 * known.min()
        if are_codes and known.min() >= 1e4 and _CODE_NAME.search(name):
            return _KEY
        if are_codes and known.min() >= 1e6:
            note(
                f"Column {name!r} looks like a key: its numbers are long, alike in length and "
                "seldom repeat. It was kept as an input. If it only names the rows, remove it."
            )
    median, has_missing = float(np.median(known)), len(known) < len(numbers)
    column = NumberColumn(name, median, origin_for(known), has_missing, whole, range=_range(known))
    mark = cells.mark()
    return replace(column, decimal=mark, delimiter=cells.writing.delimiter) if mark else column
