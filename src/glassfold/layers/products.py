"""The matrix product written out as products of numbers and sums, so that it can be bounded.

A bound on a sum holds for every order of adding, so a bound on this also holds for the fast kernel.
"""

import functools
from typing import Any

from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Type
from glassfold.core.wiring import Wire, graph
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import reduce, reshape, zip_


@functools.lru_cache(maxsize=256)
def expand_matmul(dom: Type) -> Network:
    """Return a network that multiplies matrices of the input type `dom`, without using `MatMul`."""

    def spread(x: Wire, at: int) -> Wire:
        """Insert an axis of size 1 before the last `at` axes of `x`, for broadcasting."""
        cut = len(x.shape) - at
        return reshape(*x.shape[:cut], 1, *x.shape[cut:])(x)

    def rows_by_columns(a: Wire, b: Wire) -> Wire:
        return reduce("sum", axis=-2)(spread(a, 0) * spread(b, 2))

    def scores(query: Wire, keys: Wire) -> Wire:
        return map_(graph(lambda key, query: reduce("sum")(query * key)))(keys, query)

    def mixed(weights: Wire, values: Wire) -> Wire:
        terms = map_(graph(lambda weight, value: spread(weight, 0) * value))(zip_(weights, values))
        return reduce("sum")(terms)

    left: Any = dom[0]  # type: ignore[index]
    if isinstance(left, Array):
        return graph(rows_by_columns).init(dom)
    return map_(graph(mixed if isinstance(left.item, Seq) else scores)).init(dom)
