"""A table model's stand-in rows, read back as values of its columns."""

import numpy as np

from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.ndarrays import Floats
from glassfold.tasks.outputs import shortest_decimals
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.traits import MISSING, OTHER, Trait


def typical_values(layout: Layout, stand_ins: Floats, place: int) -> Floats:
    """Return one column of the stand-ins: tokens, numbers or days, with NaN for what is missing."""
    column, entries = layout.columns[place], stand_ins[:, layout.flat_owners == place]
    if isinstance(column, CategoryColumn):
        return entries[:, 0]
    origin = column.median if isinstance(column, DateColumn) else column.origin
    is_missing = column.has_missing & (entries[:, -1] == 1)
    return np.where(is_missing, np.nan, shortest_decimals(entries[:, 0], origin))


def typical_traits(layout: Layout, stand_ins: Floats) -> list[Trait]:
    def trait(place: int, column: Column) -> Trait:
        values = typical_values(layout, stand_ins, place)
        if isinstance(column, CategoryColumn):
            labels = (*(name or MISSING for name in column.names), OTHER)
            return Trait(column.name, values, "category", labels)
        return Trait(column.name, values, "date" if isinstance(column, DateColumn) else "number")

    return [trait(*pair) for pair in enumerate(layout.columns)]
