"""Builds the input domain over which a table model is verified, with a variable for each column."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from glassfold.data.conventions import conventions
from glassfold.data.notes import note
from glassfold.data.readers.cells import FLAGS, Cells, category_key, plain_number
from glassfold.data.readers.decimals import COMMA
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import DAY, CategoryColumn, Column, DateColumn, NumberColumn
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.features import OTHER
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import TYPICAL_ROWS, Encoder, Space, name_among
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.typical import typical_values
from glassfold.verification.domain import ABSENT, Tie, Variable
from glassfold.verification.graphs import blank

_CALENDAR = (12, 330.0), (7, 6.0), (24, 22 / 24)  # values; the days in which none comes round again
_MOST_AS_CATEGORIES = 1000
Entry = tuple[int, Callable[[Floats], Any]]  # a field, and the entry as a function of it


class Inputs(NamedTuple):
    layout: Layout
    stand_ins: Floats  # rows × entries


class _ReadColumn(NamedTuple):
    """One data column as a variable of the model's input domain, with its value in each row."""

    field: Field
    values: Floats  # the field's coordinate in each row
    tokens: Sequence[Any]  # of a category: for each model, the token of each label


def unnamed_label(*columns: CategoryColumn) -> str:
    """Return a label for "any other category" that is not a category of any of these columns."""
    label = OTHER
    while any(column.place_of(label) >= 0 for column in columns):
        label += "*"
    return label


def _spellings(columns: Sequence[CategoryColumn]) -> list[str]:
    """List sample spellings of the categories, to cover each way the models may read a cell."""
    names = [name for column in columns for name in (*column.names, *column.rare)]
    names.append(unnamed_label(*columns))
    if len(columns) == 1:
        return names
    names += [*FLAGS, "?"]
    variants = ((name.upper(), name.lower(), f"{name}.", f"{name}..") for name in names)
    return names + [text for texts in variants for text in texts] + [f"{n}e0" for n in names]


def _read_category(
    columns: Sequence[CategoryColumn], cells: Sequence[Cells], typical: Floats
) -> _ReadColumn:
    """Return a categorical column as a variable of the input domain, with its value in each row.

    `columns` has each compared model's schema for the column. Two spellings are one category if no
    model tells them apart. The domain has the first model's categories, and a row may have a
    category outside the domain.
    """
    first, labels = columns[0], dict[tuple[Any, ...], str]()

    def add_label(texts: Sequence[str]) -> tuple[Any, ...]:
        places = tuple(column.place_of(text) for column, text in zip(columns, texts, strict=True))
        meaning = first.key_of(texts[0]), *places
        labels.setdefault(meaning, max(texts, key=len))
        return meaning

    seen = {}
    for text in _spellings(columns):
        places = tuple(column.place_of(text) for column in columns)
        if first.allows(np.array(places[0])) and places not in seen:
            seen[places] = add_label([text] * len(columns))
    of_rows = [
        column.as_matched(its_cells).texts()
        for column, its_cells in zip(columns, cells, strict=False)
    ]
    meanings = [*map(functools.cache(add_label), zip(*of_rows, strict=True))]
    order = list(labels)
    if first.is_flag:  # it rises from no to yes, whatever the order of its tokens
        order.sort(key=lambda meaning: FLAGS.get(category_key(meaning[0]), ""))
    index = {meaning: i for i, meaning in enumerate(order)}
    variable = Variable.among([index[meaning] for meaning in seen.values()])
    names = tuple(labels[meaning] for meaning in order)
    field = Field(first.name, variable, names, is_flag=first.is_flag, key_of=first.key_of)
    by_model = np.array([meaning[1:] for meaning in order]).T
    tokens = [column.tokens_at(at) for column, at in zip(columns, by_model, strict=True)]
    if cells:
        return _ReadColumn(field, np.array([index[meaning] for meaning in meanings], float), tokens)
    label_of = {token: label for label, token in reversed([*enumerate(tokens[0].tolist())])}
    return _ReadColumn(
        field, np.array([label_of.get(token, 0) for token in typical], float), tokens
    )


def _read_number(columns: Sequence[Any], cells: Sequence[Cells], typical: Floats) -> _ReadColumn:
    """Return a numeric or date column as a variable of the input domain, with each row's value."""
    first = columns[0]
    if first.range is None:
        note(
            "This model was saved without its training ranges, so the domain has only the middle "
            "97% of each column's training values."
        )
    readings = [column.read(its_cells) for column, its_cells in zip(columns, cells, strict=False)]
    if not cells:
        _check_same_conventions(first, columns[-1])
    elif (differs := np.nan_to_num(readings[0] - readings[-1]) != 0).any():
        raise GlassfoldError(
            f"The two models read {cells[0].example(differs)} of column {first.name!r} as "
            "different values. Say how the file is written, with --decimal or --dates."
        )
    values, (low, high, is_whole, allows_missing) = readings[0] if cells else typical, first.extent
    if isinstance(first, NumberColumn):
        field = Field.of_numbers(first.name, (low, high), is_whole, allows_missing)
        field = replace(field, decimal=first.decimal)
    else:
        seconds = DAY if is_whole else 1
        values, ends = (
            np.round(np.multiply(days, DAY)) / seconds for days in (values, [low, high])
        )
        field = Field.of_numbers(first.name, (ends[0], ends[1]), True, allows_missing, seconds)
        field = replace(field, day_first=first.day_first, zone=first.zone)
    return _ReadColumn(field, np.nan_to_num(values, nan=ABSENT), [None] * len(columns))


def _check_same_conventions(column: NumberColumn | DateColumn, other: Any) -> None:
    """Refuse to compare two models that read a text such as 1.234 or 04/03/2020 differently."""
    if isinstance(column, DateColumn):
        example, option, is_declared = "04/03/2020", "--dates", conventions().day_first is not None
        differ = {column.day_first, other.day_first} == {True, False}
    else:
        example, option, is_declared = "1.234", "--decimal", conventions().decimal is not None
        differ = len({c.delimiter if c.decimal == COMMA else None for c in (column, other)}) > 1
    if differ and not is_declared:
        raise GlassfoldError(
            f"The two models may read a cell such as {example} in column {column.name!r} as "
            f"different values. Say how your files are written, with {option}."
        )


def _as_category(
    column: NumberColumn, category: CategoryColumn, cells: Cells | None, is_first: bool
) -> tuple[CategoryColumn, Floats] | None:
    """Return a numeric column as a category, to compare it with a model that reads it as one, and
    the number that each token stands for. Return None if its values are too many to list."""
    low, high, is_whole, allows_missing = column.extent
    if cells is not None:
        values = np.append(column.read(cells), np.nan)
    elif is_first and is_whole and high - low < _MOST_AS_CATEGORIES:
        values = np.append(np.arange(low, high + 1), [np.nan] * allows_missing)
    elif not is_first and not category.has_unnamed:
        values = np.asarray(pd.to_numeric(_spellings([category] * 2), "coerce"), float)
    else:
        return None
    levels = tuple(map(plain_number, numbers := np.unique(values)))
    listed = CategoryColumn(column.name, levels, False, False, matching="number")
    return listed, np.append(np.nan_to_num(numbers, nan=ABSENT), ABSENT)


def _read_mixed(columns: Sequence[Any], cells: Sequence[Cells], typical: Floats) -> _ReadColumn:
    """Return a column that one model reads as a number and the other as a category. In place of
    tokens, the former gets the number of each label."""
    at = int(isinstance(columns[1], NumberColumn))
    listed = _as_category(columns[at], columns[1 - at], cells[at] if cells else None, not at)
    if listed is None:
        raise _unlike_error(*columns)
    category, numbers = listed
    typical = typical if at else 1.0 * numbers.searchsorted(np.nan_to_num(typical, nan=ABSENT))
    read = _read_category([category if i == at else columns[i] for i in (0, 1)], cells, typical)
    return read._replace(tokens=[numbers[t] if i == at else t for i, t in enumerate(read.tokens)])


def _unlike_error(column: Column, other: Column) -> GlassfoldError:
    return GlassfoldError(
        f"The two models cannot be compared, since they read {column.name!r} in different ways, "
        f"one as a {column.describe()} and the other as a {other.describe()}."
    )


def _reader_of(column: Column, other: Column) -> Callable[..., _ReadColumn]:
    if {type(column), type(other)} == {NumberColumn, CategoryColumn}:
        return _read_mixed
    if type(column) is not type(other) or getattr(column, "zone", 0) != getattr(other, "zone", 0):
        raise _unlike_error(column, other)
    return _read_category if isinstance(column, CategoryColumn) else _read_number


def _entries(
    column: Column,
    place: int,
    tokens: Any,
    fields: list[Field],
    ties: list[Tie],
    parts: dict[Any, int],
) -> tuple[list[Entry], list[Entry]]:
    """Return a column's numeric and categorical network inputs, as functions of domain variables.

    A date's month, weekday and hour are appended to `fields`, and `ties` gains the rules that
    compute them from the date. `parts` has the places of those that were appended.
    """
    field = fields[place]
    if isinstance(column, CategoryColumn):
        assert tokens is not None
        return [], [(place, lambda x: tokens[x.astype(int)])]

    def given(x: Floats) -> Floats:
        return x if tokens is None else tokens[x.astype(int)]

    flags: list[Entry] = [(place, lambda x: given(x) == ABSENT)] * column.has_missing
    if isinstance(column, NumberColumn):
        median, origin = column.median, column.origin
        return [(place, lambda x: np.where(given(x) == ABSENT, median, given(x)) - origin)], flags

    per_day = DAY / field.seconds
    of_calendar: list[Entry] = []
    for part, (count, reach) in enumerate(_CALENDAR[: 2 + column.has_hours]):
        if (key := (place, part, column.median)) not in parts:  # two models may share one
            parts[key] = len(fields)
            function = functools.partial(_calendar_part, column, per_day, part)
            ties.append(Tie(len(fields), (place,), function, reach * per_day))
            fields.append(Field(column.name, Variable.among(range(count)), is_shown=False))
        of_calendar.append((parts[key], np.asarray))
    return [(place, lambda x: _days(column, per_day, x) - column.median)], of_calendar + flags


def _days(column: DateColumn, per_day: float, x: Floats) -> Floats:
    return np.where(x == ABSENT, column.median, x / per_day)


def _calendar_part(column: DateColumn, per_day: float, part: int, x: Floats) -> Floats:
    return column.calendar(_days(column, per_day, x))[part].astype(float)


def _encoder(layout: Layout, of_columns: list[tuple[list[Entry], list[Entry]]]) -> Encoder:
    entries = [entry for side in zip(*of_columns, strict=True) for some in side for entry in some]
    return Encoder(
        np.array([owner for owner, _ in entries]),
        lambda points: np.array([entry(points[:, i]) for i, entry in entries], float).T,
        blank(layout.dom),
    )


def _readers(models: Sequence[Inputs]) -> dict[str, list[tuple[int, int]]]:
    """Map each column name to the models that read it, as pairs of model index and column index."""
    first = models[0].layout.names
    readers = {name: [(0, place)] for place, name in enumerate(first)}
    for model, (layout, _) in enumerate(models[1:], 1):
        spare = set(first) - set(layout.names)  # to match in another case or spacing
        for place, name in enumerate(layout.names):
            if name not in readers and (alike := name_among(name, spare)):
                spare.remove(name := alike)
            readers.setdefault(name, []).append((model, place))
    return readers


def table_space(models: Sequence[Inputs], table: Table | None) -> Space:
    """Return one input domain for all the `models`, with the table's rows as points in it.

    A column that several models read takes its allowed values from the first of them.
    """
    tables = [] if table is None else [table]
    # A table remembers the formats that were decided for it, and each model must decide anew.
    tables += [
        replace(table, writing=replace(table.writing, earlier={}, marks={}))
        for table in tables * (len(models) - 1)
    ]
    for (layout, _), given in zip(models, tables, strict=False):
        layout.encode(given)  # for its notes and its errors
    reads, sources = list[_ReadColumn](), dict[tuple[int, int], tuple[int, Ints | None]]()
    for readers in _readers(models).values():
        columns: list[Any] = [models[model].layout.columns[place] for model, place in readers]
        read = _reader_of(columns[0], columns[-1])
        cells = [
            tables[m].column(c.name) for (m, _), c in zip(readers, columns, strict=True) if tables
        ]
        typical = typical_values(*models[readers[0][0]], readers[0][1])
        reads.append(read(columns, cells, typical))
        sources |= {r: (len(reads) - 1, t) for r, t in zip(readers, reads[-1].tokens, strict=True)}
    fields, ties, random = [read.field for read in reads], list[Tie](), np.random.default_rng(0)
    entries = functools.partial(_entries, fields=fields, ties=ties, parts={})
    encoders = tuple(
        _encoder(layout, [entries(c, *sources[model, i]) for i, c in enumerate(layout.columns)])
        for model, (layout, _) in enumerate(models)
    )
    values = [r.values if tables else random.choice(r.values, TYPICAL_ROWS) for r in reads]
    rows = np.column_stack(values + [0 * values[0]] * len(ties))

    def written(point: Floats) -> dict[str, Any]:
        pairs = zip(reads, point, strict=False)
        return {read.field.column: read.field.written(x) for read, x in pairs}

    numbers = np.zeros(0, int) if table is None else table.index.to_numpy()
    space = Space(tuple(fields), encoders, rows, numbers, written, tuple(ties))
    return replace(space, rows=space.domain.tied(rows))
