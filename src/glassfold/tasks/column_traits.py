"""A table's columns as traits, from their cells."""

import numpy as np
import pandas as pd

from glassfold.data.notes import silence
from glassfold.data.readers.cells import Cells, category_key
from glassfold.data.schema.columns import CategoryColumn, Column, NumberColumn, days_of, outside
from glassfold.data.schema.inference import infer_column
from glassfold.tasks.traits import MISSING, Trait


def trait_of(column: Column, cells: Cells) -> Trait:
    if isinstance(column, CategoryColumn):
        return _category(column, cells)
    with silence():  # encoding the cells has told of them
        is_number = isinstance(column, NumberColumn)
        values = (
            column.read(cells)
            if isinstance(column, NumberColumn)
            else days_of(cells, column.day_first, column.zone)
        )
    is_outside = outside(values, column.range) & ~(np.isnan(values) & column.has_missing)
    return Trait(column.name, values, "number" if is_number else "date", is_outside=is_outside)


def _category(column: CategoryColumn, cells: Cells) -> Trait:
    """A value that training did not see gets a label after the others."""
    labels = [name or MISSING for name in (*column.names, *column.rare)]
    known, others = (
        len(labels),
        {level: len(column.levels) + i for i, level in enumerate(column.rare)},
    )

    def place(text: str) -> int:
        if 0 <= (token := column.token_of(text)) < len(column.levels):
            return token
        key = category_key(text)
        key = key.rstrip(".") if key not in others and key.rstrip(".") in others else key
        if others.setdefault(key, len(labels)) == len(labels):
            labels.append(text if key else MISSING)
        return others[key]

    places = cells.each(place, float)
    is_outside = (places >= known) & (bool(column.rare) or not column.pools_rare)
    return Trait(column.name, places, "category", tuple(labels), is_outside)


def unread_trait(cells: Cells) -> Trait:
    """Of a column that the model has no schema for."""
    with silence():
        column = infer_column(cells, may_be_key=False)
    if isinstance(column, str):
        column = CategoryColumn(cells.name, (), False, False)
    return trait_of(column, cells)


def as_frame(traits: list[Trait]) -> pd.DataFrame:
    """What a table model reads back as these traits."""

    def cells(trait: Trait) -> object:
        if trait.kind == "category":
            labels = np.array([label * (label != MISSING) for label in trait.labels], object)
            return labels[trait.values.astype(int)]
        return (
            pd.to_datetime(np.round(trait.values * 86400), unit="s")
            if trait.kind == "date"
            else trait.values
        )

    return pd.DataFrame({trait.name: cells(trait) for trait in traits})
