"""The layers through which an imported model reads a table's encoded row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network, Term
from glassfold.core.types import Type
from glassfold.data.schema.columns import Column, NumberColumn
from glassfold.formats.folding import Staircase
from glassfold.formats.shares import ColumnEffect, lookup, sum_columns
from glassfold.layers.dense import layer
from glassfold.ndarrays import Floats
from glassfold.tasks.table.forest_inputs import LARGEST, feature_owners, forest_inputs
from glassfold.tasks.table.layout import Layout


@final
@dataclass(frozen=True)
class TableInputs:
    """The `ModelInputs` for a table. `shares` has the source's categories of each column."""

    layout: Layout
    shares: Sequence[ColumnEffect]
    largest = LARGEST

    @property
    def dom(self) -> Type:
        return self.layout.dom

    def features(self) -> Network:
        return forest_inputs(self.layout, DOUBLE)

    def _token_rows(self, column: int, effect: ColumnEffect, unseen: Floats | None) -> Floats:
        """Return a categorical column's vector for each token. If the source refuses an unseen
        category, that gets `unseen`, or by default the average."""
        effect = (
            effect.tabulated(self.shares[column].categories) if effect.slope is not None else effect
        )
        rows: Any = effect.rows
        unseen = next(row for row in (effect.unseen, unseen, rows.mean(0)) if row is not None)
        blanks = self.layout.columns[column].token_counts[0] - len(rows) - 1
        blank: list[Any] = [effect.blank] * blanks
        return np.vstack([rows, *blank, unseen])

    def staircase(self, column: int, effect: ColumnEffect, missing: Floats) -> Staircase:
        feature = feature_owners(self.layout).tolist().index(column)
        schema: Column = self.layout.columns[column]
        if not isinstance(schema, NumberColumn):
            unseen = missing if np.isnan(missing).any() else None
            return Staircase.of_codes(feature, self._token_rows(column, effect, unseen))
        assert schema.origin == 0
        return Staircase.of_numbers(feature, effect, missing)

    def sum_of(self, effects: Sequence[ColumnEffect], constant: Floats) -> Network:
        slopes, tables = list[Any](), list[Floats]()
        for i, (column, effect) in enumerate(zip(self.layout.columns, effects, strict=True)):
            if not isinstance(column, NumberColumn):
                tables.append(self._token_rows(i, effect, None))
                continue
            slopes.append(slope := np.asarray(effect.slope))
            constant = constant + column.origin * slope
            if effect.blank is not None:  # the schema has put the median there
                tables.append(np.stack([0 * slope, effect.blank - column.median * slope]))
        parts: list[Term] = [layer(np.vstack([*slopes, 0 * constant]).T)] if slopes else []
        return sum_columns([*parts, *map(lookup, tables)], constant, self.dom)
