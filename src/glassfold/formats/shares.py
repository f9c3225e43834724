"""Builds an imported model's preprocessing as a layer that sums a vector from each table column."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from glassfold.core.composition import frozen, named
from glassfold.core.precision import DOUBLE, as_weights
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.term import Network, Term
from glassfold.core.types import Token, Type
from glassfold.core.wiring import Wire, graph
from glassfold.ndarrays import Floats


class ColumnEffect(NamedTuple):
    """The vector that one table column adds to the output of an imported model's preprocessing.

    A numeric column adds its value times `slope`. A categorical one adds its category's row of
    `rows`.
    """

    name: str | None
    slope: Floats | None = None
    categories: tuple[Any, ...] = ()
    rows: Floats | None = None
    blank: Floats | None = None  # what a blank adds; None if the source takes no blank
    unseen: Floats | None = None  # for any other category; None if the source takes none
    blank_as: Any = np.nan  # how the source is given a blank: NaN, or None
    # How a cell finds its category, if the source says so.
    matching: Literal["loose", "exact", "number"] | None = None


def lookup(rows: Floats) -> Network:
    """Return a float64 embedding layer with these rows."""
    return Embedding(Token(len(rows)), True, rows.shape[1], as_weights(rows, DOUBLE))


def sum_columns(parts: Sequence[Term], constant: Floats, dom: Type) -> Network:
    """Return a frozen layer that applies the layer `parts[i]` to input i and sums the results.

    The vector `constant` is added to the sum.
    """

    def columns(given: Any) -> Wire:
        wires = given if isinstance(given, tuple) else (given,)
        first, *rest = (part(wire) for part, wire in zip(parts, wires, strict=True))
        return sum(rest, first) + np.asarray(constant, float)

    return frozen(named("columns", graph(lambda given: columns(given))).init(dom, dtype=DOUBLE))
