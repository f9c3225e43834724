"""Infers a column's type and encoding from its training cells."""

import datetime
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from glassfold.data.anonymity import FEWEST_HOLDERS
from glassfold.data.notes import note
from glassfold.data.readers.cells import FLAGS, Cells, category_key
from glassfold.data.readers.dates import infer_day_first, look_like_dates
from glassfold.data.schema.columns import (
    MIN_TYPED_SHARE,
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    are_flags,
    choose_origin,
    merge_full_stops,
    read_days,
    round_to_second,
)
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools, Floats

MOST_LEVELS = 200  # that are one-hot
_KEY_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|key|index|idx|uuid|row ?(number|no)?)$|^unnamed|^column 1$)|[a-z](ID|Id)$"
)
_KEY_REASON = "the column looks like a key, which names a row and says nothing about it"
_CODE_NAME = re.compile(r"(?i)(^|[^a-z])([a-z]id|no|nr|num|number|code|ref|sku)\.?$")


def infer_column(
    cells: Cells, may_be_key: bool = True, kind: str | None = None, most_levels: int = MOST_LEVELS
) -> Column | str:
    """Infer a column's schema from its training cells, or return the reason to leave it out.

    `kind` is "numeric" or "categorical" if the user declared it.
    """
    filled = ~cells.blank()
    if not filled.any():
        return "the column is empty"
    words = filled & ~cells.are_numbers()
    if kind == "numeric" and np.array_equal(words, filled):
        raise GlassfoldError(
            f"Column {cells.name!r} must be numeric, but it has no numbers: {cells.example(words)}."
        )
    is_numeric = np.mean(~words[filled]) >= MIN_TYPED_SHARE or words.sum() == 1 < filled.sum() - 1
    is_category = kind == "categorical" or cells.is_categorical
    # With so many values, the column need not be tried as a flag.
    is_varied = (
        not is_category and cells.at(np.arange(min(len(filled), 1000))).values.nunique() > 100
    )
    if kind == "numeric" or (is_varied and is_numeric):
        return _number_column(cells, may_be_key and kind is None)
    if is_varied and (column := _date_column(cells, filled)):
        return column
    counts, spellings = _count_levels(cells)
    if len(counts) == 1:
        return "the column has the same value in every training row"
    if are_flags(counts):
        spelt = {FLAGS.get(level, level): spellings[level] for level in reversed(counts)}
        levels = tuple(sorted(spelt))
        return CategoryColumn(
            cells.name, levels, True, False, tuple(map(spelt.__getitem__, levels))
        )
    if is_category:
        if kind is None and len(counts) == len(filled) > 10:
            return _KEY_REASON
    elif is_numeric:
        return _number_column(cells, may_be_key)
    elif not is_varied and (column := _date_column(cells, filled)):
        return column
    elif len(counts) > max(10, 0.5 * filled.sum()):
        return "nearly every row has a value of its own, as in a key or free text"
    elif np.mean(~words[filled]) > 0.5:
        note(
            f"Column {cells.name!r} mixes numbers with words, such as {cells.example(words)}: "
            "read as categories."
        )
    return _category_column(cells.name, counts, spellings, most_levels)


def _category_column(
    name: str, counts: dict[str, int], spellings: dict[str, str], most_levels: int
) -> CategoryColumn | str:
    """Build a categorical column from each value's count, or return the reason to leave it out.

    For privacy, a value that very few rows hold is not stored.
    """
    ranked = [level for level, count in counts.items() if count >= FEWEST_HOLDERS or not level]
    if not any(ranked):
        return f"each of the column's values is in fewer than {FEWEST_HOLDERS} training rows"
    if len(ranked) > most_levels:
        note(
            f"Column {name!r} has {len(ranked):,} categories: the {most_levels:,} commonest were "
            "kept, and the rest were merged into one category."
        )
    levels, rare = tuple(sorted(ranked[:most_levels])), tuple(sorted(ranked[most_levels:]))
    names = tuple(map(spellings.__getitem__, levels))
    has_unnamed = len(ranked) < len(counts)
    return CategoryColumn(name, levels, False, bool(rare) or has_unnamed, names, rare, has_unnamed)


def _count_levels(cells: Cells) -> tuple[dict[str, int], dict[str, str]]:
    """Return each category's count, commonest first, and each category's commonest spelling."""
    texts = sorted(cells.counts().items(), key=lambda pair: (-pair[1], pair[0]))
    keys = merge_full_stops([category_key(text) for text, _ in texts])
    counts, spellings = Counter[str](), {"": ""}
    for level, (text, count) in zip(keys, texts, strict=True):
        counts[level] += count
        spellings.setdefault(level, str(text))
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))), spellings


def _date_column(cells: Cells, filled: Bools) -> DateColumn | None:
    if np.mean(look_like_dates(cells)[filled]) < MIN_TYPED_SHARE:
        return None
    order, zone = infer_day_first(cells), _zone(cells)
    days = round_to_second(read_days(cells, order, zone))
    if len(known := days[~np.isnan(days)]) < MIN_TYPED_SHARE * filled.sum():
        return None
    has_hours, has_missing = bool(np.any(known % 1)), len(known) < len(days)
    median = float(np.median(known))
    return DateColumn(cells.name, median, order, has_hours, has_missing, zone, _range(known))


def _number_column(cells: Cells, may_be_key: bool) -> Column | str:
    name, numbers = cells.name, cells.numbers()
    known = numbers[~np.isnan(numbers)]
    distinct = len(np.unique(known))
    if distinct == 1 and len(known) == len(numbers):
        return "the column has the same value in every training row"
    whole = bool(np.all(known % 1 == 0))
    if may_be_key and whole and len(known) >= 10:
        numbers_the_rows = distinct == len(numbers) >= 20 and np.ptp(known) < 2 * len(known)
        if numbers_the_rows or (_KEY_NAME.search(name) and distinct > 0.5 * len(known)):
            return _KEY_REASON
        are_codes = distinct > 0.95 * len(known) and known.max() < 10 * known.min()
        if are_codes and known.min() >= 1e4 and _CODE_NAME.search(name):
            return _KEY_REASON
        if are_codes and known.min() >= 1e6:
            note(
                f"Column {name!r} looks like a key (an ID): its numbers are long, alike in length "
                "and seldom repeat. It was kept as an input. If it only names the rows, remove it."
            )
    median, has_missing = float(np.median(known)), len(known) < len(numbers)
    column = NumberColumn(
        name, median, choose_origin(known), has_missing, whole, range=_range(known)
    )
    mark = cells.mark()
    return replace(column, decimal=mark, delimiter=cells.writing.delimiter) if mark else column


def _range(known: Floats) -> tuple[float, float]:
    return float(known.min()), float(known.max())


def _zone(cells: Cells) -> str | None:
    """Return the name of the time zone in the column's dtype, if it has one."""
    zone = None if cells.typed is None else getattr(cells.typed.dtype, "tz", None)
    if zone is None or (offset := zone.utcoffset(None)) is None:
        return getattr(zone, "key", None) or getattr(zone, "zone", None)  # of zoneinfo, of pytz
    return str(datetime.timezone(offset))
