"""Reads a few records quickly, with the result that `read_inputs` would give for their table.

A plain number goes straight to the network. Any other cell sends its column to `read_inputs`, and
what comes back is remembered, unless it made a note or could depend on the other rows.
"""

import datetime
import functools
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
import pandas as pd

from glassfold.core.precision import DOUBLE, Float
from glassfold.data.coded import Results
from glassfold.data.notes import postponing_notes
from glassfold.data.readers.cells import is_blank, parse_number, plain_number
from glassfold.data.readers.frames import as_written, cell_text
from glassfold.data.readers.records import Records
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.columns import (
    LARGEST,
    OUTLIER_FACTOR,
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
)
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.table.inputs import Inputs, read_inputs
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.roles import Roles

# Whether a cell is flagged and whether it is missing, and then its number and its tokens. They are
# packed as float64, since bytes are joined into an array far sooner than numbers are.
Reading: TypeAlias = bytes
_MOST_REMEMBERED, _LONGEST = 4096, 100  # cells of each column, and characters of each
_MOST_DIGITS = 1e15  # a larger number is spelt differently as an int and as a float
_FLOATS, _INTS = (float, np.float64), (int, np.int64, np.int32)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?!\d)")


@final
class RecordReader:
    """Reads records for one model. Threads may share it."""

    def __init__(self, layout: Layout, roles: Roles, dtype: Float) -> None:
        self._layout, self._roles, self._dtype = layout, roles, dtype
        self._known: list[dict[object, Reading]] = [{} for _ in layout.columns]
        self._readers = [*map(_cell_reader, layout.columns, self._known)]
        self._slots = _Slots.of(layout)
        self._locate = functools.lru_cache(64)(self._find_columns)

    def read(self, records: Records, strict: bool) -> Inputs:
        slots, cells = (
            self._slots,
            [*map(records.columns.__getitem__, self._locate(records.keys)[0])],
        )
        by_row = itertools.chain.from_iterable(zip(*cells, strict=True))
        readings: list[Any] = [*map(operator.call, itertools.cycle(self._readers), by_row)]
        odd = set[int]()
        if None in readings:
            for at in [at for at, reading in enumerate(readings) if reading is None]:
                odd.add(place := at % len(cells))
                readings[at] = np.zeros(len(slots.of_column[place])).tobytes()
        matrix = np.frombuffer(bytearray().join(readings)).reshape(len(cells[0]), -1)
        if odd:
            is_withheld = matrix[:, slots.flags].sum(1) > 0 if strict else None
            self._read_by_rules(records, sorted(odd), matrix, is_withheld)

        def texts(place: int, rows: Ints) -> np.ndarray:
            return np.array([_text(cells[place][row]) for row in rows.tolist()], object)

        points, masks = matrix.take(slots.entries, 1).astype(self._dtype), matrix != 0
        return Inputs(points, masks.take(slots.flags, 1), masks.take(slots.missing, 1), texts)

    def ids(self, records: Records) -> dict[str, Results]:
        if not (named := self._locate(records.keys)[1]):
            return {}
        ids = {name: records.columns[at] for name, at in named.items()}
        kinds = {name: set(map(type, values)) for name, values in ids.items()}
        if not all(kind in ({str}, {int}) for kind in kinds.values()):
            return self._roles.id_columns(records.table(set(named.values())))
        return {n: [*map(_text, v)] if kinds[n] == {str} else v for n, v in ids.items()}

    def _find_columns(self, keys: tuple[Hashable, ...]) -> tuple[list[int], dict[str, int]]:
        """Return the position among the keys of each input, and of each id column."""
        table = read_table(pd.DataFrame(np.zeros((1, len(keys))), columns=keys))
        inputs = [table.names.index(cells.name) for cells in self._layout.cells(table)]
        ids = filter(table.matches, self._roles.id)
        return inputs, {name: table.names.index(table.column(name).name) for name in ids}

    def _read_by_rules(
        self, records: Records, places: list[int], matrix: Floats, is_withheld: Bools | None
    ) -> None:
        """Fill in these columns' slots of the matrix, and remember what can be remembered."""
        positions = [self._locate(records.keys)[0][place] for place in places]
        layout = Layout(tuple(self._layout.columns[place] for place in places))
        # The row's other columns may be what tells a decimal mark from a thousands separator.
        needs_all = any(any(map(_is_ambiguous, records.columns[at])) for at in positions)
        table = records.table(range(len(records.keys)) if needs_all else set(positions))
        with postponing_notes() as notes:
            inputs = read_inputs(layout, table, DOUBLE, is_withheld)
        notes.make()
        own, some = _Slots.of(layout), np.hstack([self._slots.of_column[place] for place in places])
        matrix[:, some[own.flags]] = inputs.is_flagged
        matrix[:, some[own.missing]] = inputs.is_missing
        matrix[:, some[own.entries]] = inputs.points
        if notes or (is_withheld is not None and (is_withheld | inputs.is_flagged.any(1)).any()):
            return
        for place, column, at in zip(places, layout.columns, positions, strict=True):
            known, readings = self._known[place], matrix[:, self._slots.of_column[place]]
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            for value, reading in zip(records.columns[at], readings, strict=True):
                key = _key(value)
                if key is not None and key not in known and _stands_alone(column, value):
                    known[key] = reading.tobytes()


class _Slots(NamedTuple):
    """Where everything lies in a row of readings, one for each column."""

    of_column: list[Ints]
    flags: Ints
    missing: Ints
    entries: Ints  # in the order of the network's input

    @staticmethod
    def of(layout: Layout) -> "_Slots":
        sizes = 2 + np.bincount(layout.flat_owners)
        flags, every = np.cumsum(sizes) - sizes, np.arange(sizes.sum())
        numbers = flags[layout.numeric] + 2
        tokens = np.delete(every, np.concatenate([flags, flags + 1, numbers]))
        return _Slots(np.split(every, flags[1:]), flags, flags + 1, np.append(numbers, tokens))


def _cell_reader(column: Column, known: dict[object, Reading]) -> Callable[[Any], Reading | None]:
    """Return a function that reads one cell, or gives None if it needs the column's rules."""

    def recall(value: Any) -> Reading | None:
        return known.get(value if type(value) is str else _key(value))

    if not isinstance(column, NumberColumn):
        return recall
    low, high, is_whole, _ = column.extent
    middle, reach = column.usual or (0.0, LARGEST)
    origin, furthest = column.origin, OUTLIER_FACTOR * reach
    pack = struct.Struct("ddd" + "8x" * column.has_missing).pack  # its token is then 0

    def read(value: Any) -> Reading | None:
        number = value if type(value) is float else _as_number(value)
        if not (abs(number) <= LARGEST and abs(number - middle) <= furthest):
            return recall(value)
        is_inside = low <= number <= high and (not is_whole or number.is_integer())
        return pack(not is_inside, False, number - origin)

    return read


def _as_number(value: Any) -> float:
    """Return the number that a cell is under any convention, or else NaN."""
    if type(value) is str:
        point, comma = parse_number(value.strip())
        return point if math.isnan(comma) or comma == point else math.nan
    value = as_written(value)
    is_number = type(value) in _FLOATS or (type(value) in _INTS and abs(value) < _MOST_DIGITS)
    return float(value) if is_number else math.nan


def _is_ambiguous(value: Any) -> bool:
    if type(value) in _FLOATS or type(value) in _INTS:
        return False
    point, comma = parse_number(_text(value))
    return abs(point - comma) > 0


def _key(value: Any) -> object:
    """Return what a cell is remembered by, or None if it is of no kind to be remembered."""
    kind = type(value)
    if kind is str:
        return value if len(value) <= _LONGEST else None
    if value is None or value is pd.NA or value is pd.NaT or (kind in _FLOATS and value != value):
        return ()
    if kind in _FLOATS or kind in _INTS:
        return (kind, value) if abs(value) < _MOST_DIGITS else None
    return (kind, str(value)) if isinstance(value, bool | np.bool_ | datetime.date) else None


def _stands_alone(column: Column, value: Any) -> bool:
    """Tell whether a cell is read in the same way whatever rows are beside it."""
    if isinstance(column, CategoryColumn):
        if column.matching == "exact":  # 1.0 is "1" among numbers, but "1.0" among texts
            return type(value) not in _FLOATS or math.isnan(value)
        return column.matching == "loose" or not _is_ambiguous(value)
    text = _text(value)
    return is_blank(text) or (isinstance(column, DateColumn) and bool(_ISO_DATE.match(text)))


def _text(value: Any) -> str:
    if pd.isna(value := as_written(value)) is True:
        return ""
    return plain_number(value) if type(value) in _FLOATS else str(cell_text(value))
