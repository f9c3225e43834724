"""A first layer in which each column adds a vector of its own, as most preprocessing does."""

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


class Share(NamedTuple):
    """What one column adds: a number times its slope, or the row of its category."""

    name: str | None
    slope: Floats | None = None
    categories: tuple[Any, ...] = ()
    rows: Floats | None = None
    blank: Floats | None = None  # None if the source takes no blank
    unseen: Floats | None = None  # likewise, for any other category
    blank_as: Any = np.nan  # what the source knows a blank as: NaN, or None
    matching: Literal["loose", "exact", "number"] | None = (
        None  # how a cell finds its category, if the source says so
    )


def lookup(rows: Floats) -> Network:
    return Embedding(Token(len(rows)), True, rows.shape[1], as_weights(rows, DOUBLE))


def summed(parts: Sequence[Term], constant: Floats, dom: Type) -> Network:
    """The constant, and a part for each atom of the input. It holds no weights that were learnt."""

    def columns(given: Any) -> Wire:
        wires = given if isinstance(given, tuple) else (given,)
        first, *rest = (part(wire) for part, wire in zip(parts, wires, strict=True))
        return sum(rest, first) + np.asarray(constant, float)

    return frozen(named("columns", graph(lambda given: columns(given))).init(dom, dtype=DOUBLE))
