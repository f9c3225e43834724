"""A table model's domain: each number in its training range, and each category that it saw."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glassfold.data.notes import note
from glassfold.data.readers.cells import Cells, category_key
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn, NumberColumn, days_of
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats
from glassfold.tasks.outputs import shortest
from glassfold.tasks.spaces.fields import DAY, Field
from glassfold.tasks.spaces.space import TYPICAL_ROWS, Encoder, Space, name_among
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.traits import MISSING, OTHER, Trait
from glassfold.verification.graphs import blank
from glassfold.verification.guarantees.domain import ABSENT, Tie, Variable

_CALENDAR = (12, 330.0), (7, 6.0), (24, 22 / 24)  # values; the days in which none comes round again
Entry = tuple[int, Callable[[Floats], Any]]  # a field, and the entry as a function of it


class Inputs(NamedTuple):
    layout: Layout
    stand_ins: Floats  # rows × entries


def _typical(column: Column, entries: Floats) -> Floats:
    """From a column's own entries of some rows. A date is in days."""
    if isinstance(column, CategoryColumn):
        return entries[:, 0]
    origin = column.origin if isinstance(column, NumberColumn) else column.median
    is_missing = column.has_missing & (entries[:, -1] == 1)
    return np.where(is_missing, ABSENT, shortest(entries[:, 0], origin))


def typical_traits(inputs: Inputs) -> list[Trait]:
    def trait(place: int, column: Column) -> Trait:
        values = _typical(column, inputs.stand_ins[:, inputs.layout.flat_owners == place])
        if isinstance(column, CategoryColumn):
            labels = (*(name or MISSING for name in column.names), OTHER)
            return Trait(column.name, values, "category", labels)
        values = np.where(values == ABSENT, np.nan, values)
        return Trait(column.name, values, "date" if isinstance(column, DateColumn) else "number")

    return [trait(*pair) for pair in enumerate(inputs.layout.columns)]


def _in_steps(days: Floats, seconds: int) -> Floats:
    is_known = days < ABSENT
    return np.where(is_known, np.round(np.where(is_known, days, 0) * DAY) / seconds, ABSENT)


def _field(column: Column, typical: Floats) -> tuple[Field, Floats]:
    if isinstance(column, CategoryColumn):
        labels = column.names + (column.rare or (OTHER,) * column.pools_rare)
        variable = Variable.among(range(len(labels)))
        return Field(column.name, variable, labels, is_flag=column.is_flag), typical
    if (ends := column.range) is None:
        note("This model was saved without its training ranges, so their middle 97% is used.")
        present = np.append(typical[typical != ABSENT], column.median)
        ends = present.min(), present.max()
    if isinstance(column, NumberColumn):
        field = Field.of_numbers(column.name, ends, column.whole, column.has_missing)
        return replace(field, decimal=column.decimal), typical
    seconds = 1 if column.has_hours else DAY
    first, last = np.round(_in_steps(np.array(ends), seconds))
    field = Field.of_numbers(column.name, (first, last), True, column.has_missing, seconds)
    field = replace(field, day_first=column.day_first, zone=column.zone)
    return field, np.round(_in_steps(typical, seconds))


def _read(column: Column, field: Field, cells: Cells) -> tuple[Field, Floats]:
    """A category gets a label, outside its domain, for each value that training did not see."""
    column.encode(cells)  # for its notes
    if isinstance(column, NumberColumn):
        return field, np.nan_to_num(column.read(cells), nan=ABSENT)
    if isinstance(column, DateColumn):
        return field, _in_steps(days_of(cells, column.day_first, column.zone), field.seconds)
    labels = list(field.labels)
    others = {category_key(label): i for i, label in enumerate(labels) if i >= len(column.levels)}

    def place(text: str) -> int:
        if 0 <= (token := column.token_of(text)) < len(column.levels):
            return token
        if others.setdefault(category_key(text), len(labels)) == len(labels):
            labels.append(text if category_key(text) else "")
        return others[category_key(text)]

    places = cells.each(place, float)
    return replace(field, labels=tuple(labels)), places


def _check_alike(column: Column, other: Column) -> None:
    if type(column) is not type(other) or getattr(column, "zone", 0) != getattr(other, "zone", 0):
        raise GlassfoldError(
            f"The two models read {column.name!r} in different ways, one as a {column.describe()} "
            f"and the other as a {other.describe()}."
        )


def _entries(
    column: Column, place: int, fields: list[Field], ties: list[Tie]
) -> tuple[list[Entry], list[Entry]]:
    """A column's numbers and its tokens. A date's calendar is added to the fields and the ties."""
    field = fields[place]
    if isinstance(column, CategoryColumn):
        tokens = np.array([*map(column.token_of, field.labels)])
        tokens[tokens < 0] = len(column.levels)
        return [], [(place, lambda x: tokens[x.astype(int)])]
    flags: list[Entry] = [(place, lambda x: x == ABSENT)] * column.has_missing
    if isinstance(column, NumberColumn):
        return [(place, lambda x: np.where(x == ABSENT, column.median, x) - column.origin)], flags

    def days(x: Floats) -> Floats:
        return np.where(x == ABSENT, column.median, x / (DAY / field.seconds))

    def calendar(part: int, x: Floats) -> Floats:
        return column.calendar(days(x))[part].astype(float)

    tokens_: list[Entry] = []
    for part, (count, reach) in enumerate(_CALENDAR[: 2 + column.has_hours]):
        tokens_.append((len(fields), np.asarray))
        function = functools.partial(calendar, part)
        ties.append(Tie(len(fields), (place,), function, reach * DAY / field.seconds))
        fields.append(Field(column.name, Variable.among(range(count)), is_shown=False))
    return [(place, lambda x: days(x) - column.median)], tokens_ + flags


def _encoder(layout: Layout, names: list[str], fields: list[Field], ties: list[Tie]) -> Encoder:
    places = (names.index(str(name_among(column.name, names))) for column in layout.columns)
    each = [_entries(*pair, fields, ties) for pair in zip(layout.columns, places, strict=True)]
    entries = [entry for side in zip(*each, strict=True) for own in side for entry in own]
    return Encoder(
        np.array([owner for owner, _ in entries]),
        lambda points: np.array([entry(points[:, i]) for i, entry in entries], float).T,
        blank(layout.dom),
    )


def table_space(models: Sequence[Inputs], table: Table | None) -> Space:
    """A column that several models read has the domain that it has in the first."""
    columns, fields, values = dict[str, Column](), list[Field](), list[Floats]()
    random = np.random.default_rng(0)
    for layout, stand_ins in models:
        if table is not None:
            table.require(layout.names)
        for i, column in enumerate(layout.columns):
            if name := name_among(column.name, columns):
                _check_alike(columns[name], column)
                continue
            field, own = _field(column, _typical(column, stand_ins[:, layout.flat_owners == i]))
            if table is not None:
                field, own = _read(column, field, table.column(column.name))
            columns[column.name] = column
            fields.append(field)
            values.append(random.choice(own, TYPICAL_ROWS) if table is None else own)
    shown, ties = list(fields), list[Tie]()
    encoders = tuple(_encoder(layout, list(columns), fields, ties) for layout, _ in models)
    rows = np.column_stack(values + [0 * values[0]] * len(ties))

    def written(point: Floats) -> dict[str, Any]:
        return {field.column: field.written(x) for field, x in zip(shown, point, strict=False)}

    numbers = np.zeros(0, int) if table is None else table.index.to_numpy()
    space = Space(tuple(fields), encoders, rows, numbers, written, tuple(ties))
    return replace(space, rows=space.domain.tied(rows))
