"""Converts a table's cells to `FeatureValues`, by which reports group and compare rows."""

import numpy as np
import pandas as pd

from glassfold.data.notes import silence
from glassfold.data.readers.cells import Cells
from glassfold.data.schema.columns import CategoryColumn, Column, NumberColumn
from glassfold.data.schema.inference import infer_column
from glassfold.tasks.features import MISSING, FeatureValues, Kind


def feature_of(column: Column, cells: Cells) -> FeatureValues:
    if isinstance(column, CategoryColumn):
        return _category(column, cells)
    with silence():  # encoding the cells has already made these notes
        values = column.read(cells)
    kind: Kind = "number" if isinstance(column, NumberColumn) else "date"
    return FeatureValues(column.name, values, kind, is_outside=column.outside_domain(cells))


def _category(column: CategoryColumn, cells: Cells) -> FeatureValues:
    """Convert a categorical column's cells to label indices, by which reports group rows.

    A category that the model does not know gets a new label, after the known ones.
    """
    labels = [name or MISSING for name in (*column.names, *column.rare)]
    known, new = len(labels), dict[str, int]()

    def place(text: str) -> int:
        if (index := column.place_of(text)) >= 0:
            return index
        if (key := column.key_of(text)) not in new:
            new[key] = len(labels)
            labels.append(text if key else MISSING)
        return new[key]

    codes = column.as_matched(cells).each(place, int)
    is_allowed = column.allows(np.append(np.arange(known), np.full(len(new), -1)))
    places, is_outside = codes.astype(float), ~is_allowed[codes]
    return FeatureValues(
        column.name, places, "category", tuple(labels), is_outside, known, tuple(new)
    )


def unread_feature(cells: Cells) -> FeatureValues:
    """Read a column that the model has no schema for, inferring its type."""
    with silence():
        column = infer_column(cells, may_be_key=False)
    if isinstance(column, str):
        column = CategoryColumn(cells.name, (), False, False)
    return feature_of(column, cells)


def as_frame(features: list[FeatureValues]) -> pd.DataFrame:
    """Return a data frame that a table model would read back as these features."""

    def cells(feature: FeatureValues) -> object:
        if feature.kind == "category":
            labels = np.array([label * (label != MISSING) for label in feature.labels], object)
            return labels[feature.values.astype(int)]
        return (
            pd.to_datetime(np.round(feature.values * 86400), unit="s")
            if feature.kind == "date"
            else feature.values
        )

    return pd.DataFrame({feature.name: cells(feature) for feature in features})
