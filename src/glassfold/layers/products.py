"""The product of matrices by its definition: products of numbers, and sums of those.

A bound on a sum holds for every order of adding, so a bound on this is one on the fast kernel.
"""

import functools
from typing import Any

from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Type
from glassfold.core.wiring import Wire, graph
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import reduce, reshape, zip_


@functools.lru_cache(maxsize=256)
def by_definition(dom: Type) -> Network:
    """What `MatMul(dom)` computes, from the other primitives."""

    def spread(x: Wire, at: int) -> Wire:
        """With an axis of size 1, so many from the end."""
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
