"""Decodes the synthetic typical rows that a table model stores into values of its columns."""

import numpy as np

from glassfold.data.schema.columns import CategoryColumn, Column, DateColumn
from glassfold.ndarrays import Floats
from glassfold.tasks.features import MISSING, OTHER, FeatureValues
from glassfold.tasks.outputs import shortest_decimals
from glassfold.tasks.table.layout import Layout


def typical_values(layout: Layout, stand_ins: Floats, place: int) -> Floats:
    """Return one column of the synthetic rows, as category indices, numbers or days, or NaN."""
    column, entries = layout.columns[place], stand_ins[:, layout.flat_owners == place]
    if isinstance(column, CategoryColumn):
        return entries[:, 0]
    origin = column.median if isinstance(column, DateColumn) else column.origin
    is_missing = column.has_missing & (entries[:, -1] == 1)
    return np.where(is_missing, np.nan, shortest_decimals(entries[:, 0], origin))


def typical_features(layout: Layout, stand_ins: Floats) -> list[FeatureValues]:
    def feature(place: int, column: Column) -> FeatureValues:
        values = typical_values(layout, stand_ins, place)
        if isinstance(column, CategoryColumn):
            labels = (*(name or MISSING for name in column.names), OTHER)
            return FeatureValues(column.name, values, "category", labels)
        return FeatureValues(
            column.name, values, "date" if isinstance(column, DateColumn) else "number"
        )

    return [feature(*pair) for pair in enumerate(layout.columns)]
