"""Reads a table's columns as features, from their cells."""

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
    with silence():  # encoding the cells has already made these notes
        values = column.read(cells)
    kind: Kind = "number" if isinstance(column, NumberColumn) else "date"
    return Trait(column.name, values, kind, is_outside=column.outside_domain(cells))


def _category(column: CategoryColumn, cells: Cells) -> Trait:
    """Read a categorical column. A value that it does not name gets a label after the others."""
    labels = [name or MISSING for name in (*column.names, *column.rare)]
    known, new = len(labels), dict[str, int]()

    def place(text: str) -> int:
        if (index := column.place_of(text)) >= 0:
            return index
        if (key := column.key_of(text)) not in new:
            new[key] = len(labels)
            labels.append(text if key else MISSING)
        return new[key]

    places = column.as_matched(cells).each(place, float)
    is_outside = column.outside_domain(cells)
    return Trait(column.name, places, "category", tuple(labels), is_outside, known)


def unread_trait(cells: Cells) -> Trait:
    """Read a column that the model has no schema for, inferring its type."""
    with silence():
        column = infer_column(cells, may_be_key=False)
    if isinstance(column, str):
        column = CategoryColumn(cells.name, (), False, False)
    return trait_of(column, cells)


def as_frame(traits: list[Trait]) -> pd.DataFrame:
    """Return a data frame that a table model would read back as these features."""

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
