"""A table's columns as traits, from their cells."""

import numpy as np
import pandas as pd

from glassfold.data.notes import silence
from glassfold.data.readers.cells import Cells
from glassfold.data.schema.columns import CategoryColumn, Column, NumberColumn
from glassfold.data.schema.inference import infer_column
from glassfold.tasks.traits import MISSING, Kind, Trait


def trait_of(column: Column, cells: Cells) -> Trait:
    if isinstance(column, CategoryColumn):
        return _category(column, cells)
    with silence():  # encoding the cells has told of them
        values = column.read(cells)
    kind: Kind = "number" if isinstance(column, NumberColumn) else "date"
    return Trait(column.name, values, kind, is_outside=column.outside_domain(cells))


def _category(column: CategoryColumn, cells: Cells) -> Trait:
    """A value that the column has no name for gets a label after the others."""
    labels = [name or MISSING for name in (*column.names, *column.rare)]
    known, new = len(labels), dict[str, int]()

    def place(text: str) -> int:
        if (found := column.place_of(text)) >= 0:
            return found
        if (key := column.key_of(text)) not in new:
            new[key] = len(labels)
            labels.append(text if key else MISSING)
        return new[key]

    places = column.as_matched(cells).each(place, float)
    is_outside = column.outside_domain(cells)
    return Trait(column.name, places, "category", tuple(labels), is_outside, known)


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
