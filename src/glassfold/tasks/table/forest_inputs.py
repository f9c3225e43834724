"""Turns a table's encoded row into the vector of features that a forest reads."""

from typing import Any

import numpy as np

from glassfold.core.combinators import Frozen
from glassfold.core.composition import frozen, named
from glassfold.core.precision import Float
from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.data.schema.columns import CategoryColumn
from glassfold.formats.shares import lookup
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Ints
from glassfold.tasks.table.layout import Layout

# A blank is a number past all that a table may hold. It cannot be NaN, which proofs take to mean
# that nothing is known. A forest on these features must have `LARGEST` as its `largest`.
LARGEST, BLANK = 2.0**103, 2.0**104
_NAME = "features"


def _flags(layout: Layout) -> dict[int, int]:
    """Map each token that marks a blank number to that number's position."""
    lasts = np.cumsum([len(column.token_counts) for column in layout.columns]) - 1
    columns = ((place, i, layout.columns[i]) for place, i in enumerate(layout.numeric))
    return {
        int(lasts[i]): place
        for place, i, column in columns
        if not isinstance(column, CategoryColumn) and column.has_missing
    }


def feature_owners(layout: Layout) -> Ints:
    """Return the index of the table column behind each feature."""
    return np.delete(layout.flat_owners, [len(layout.numeric) + token for token in _flags(layout)])


def forest_inputs(layout: Layout, dtype: Float) -> Network:
    """Return the frozen layer that gives a forest its features, with no rounding.

    They are the encoded numbers, with `BLANK` for a missing one, and then the index of each
    category and of each part of a date.
    """
    flags, count = _flags(layout), len(layout.numeric)

    def features(given: Any) -> Wire:
        tokens, parts = given[bool(count) :], [*given[: bool(count)]]
        if flags:
            blanks = [lookup(np.array([[0], [BLANK]]))(tokens[token]) for token in flags]
            filled, order = [*flags.values()], np.arange(count)
            order[filled] = count + np.arange(len(flags))
            parts = [concat((parts[0], parts[0][filled] + concat(tuple(blanks))))[order.tolist()]]
        for token, size in enumerate(layout.sizes):
            if token not in flags:
                parts.append(lookup(np.arange(size, dtype=float)[:, None])(tokens[token]))
        return concat(tuple(parts))

    layer = named(_NAME, graph(lambda given: features(given)))
    return frozen(layer.init(layout.dom, dtype=dtype))


def is_forest_inputs(layer: Network) -> bool:
    return isinstance(layer, Frozen) and layer.body.label == _NAME
