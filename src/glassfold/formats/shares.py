"""Builds an imported model's preprocessing as a layer that sums a vector from each table column."""

from collections.abc import Callable, Sequence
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

    A categorical column adds its category's row of `rows`. A numeric one adds its value times
    `slope`, and if it has `cuts`, the row that is numbered by how many of them lie below it.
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
    cuts: Floats | None = None

    def at(self, numbers: Floats) -> Floats:
        """Return the vector that each of these values of a numeric column adds."""
        lines = np.outer(numbers, np.asarray(self.slope))
        if self.cuts is None or self.rows is None:
            return lines
        return lines + self.rows[self.cuts.searchsorted(numbers)]

    def mapped(self, function: Callable[[Floats], Floats]) -> "ColumnEffect":
        """Return the effect with a linear function applied to each of its vectors."""
        vectors = {name: getattr(self, name) for name in ("slope", "rows", "blank", "unseen")}
        return self._replace(**{k: function(v) for k, v in vectors.items() if v is not None})  # type: ignore[arg-type]

    def tabulated(self, values: Sequence[float]) -> "ColumnEffect":
        """Return the effect of a numeric column as that of a category with only these values."""
        rows = self.at(np.array(values, float))
        return self._replace(slope=None, cuts=None, categories=tuple(values), rows=rows)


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
