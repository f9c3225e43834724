"""The node that picks entries by indices which depend on the input, as a moving slice does."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, Rounding
from glassfold.flat_graph.operations import LinearTerm, Operation
from glassfold.ndarrays import Floats, Ints

_MOST_ROUTES = 64  # that are tried for one box


@final
@dataclass(frozen=True, eq=False)
class RouteOp(Operation):
    """A node whose operands are some whole numbers, the *keys*, and a pool of entries. `route`
    gives, for the keys' values, the place in the pool of each output. It gives None for keys at
    which the network cannot run, and there the output is NaN."""

    route: Callable[[tuple[int, ...]], Ints | None]

    def _route_of(self, keys: Floats) -> Ints | None:
        return self.route(tuple(map(int, keys))) if np.all(abs(keys) < 2**24) else None

    def evaluate(self, xs: Sequence[Floats]) -> Floats:
        keys, pool = xs
        y = np.full((*keys.shape[:-1], self.size), np.nan, pool.dtype)
        for row in np.ndindex(keys.shape[:-1]):
            if (places := self._route_of(keys[row])) is not None:
                y[row] = pool[row][places]
        return y

    def gradient(self, a: Floats, xs: Sequence[Floats]) -> Iterator[LinearTerm]:
        keys, pool = xs
        pulled = np.zeros(pool.shape, a.dtype)
        for row in np.ndindex(keys.shape[:-1]):
            if (places := self._route_of(keys[row])) is not None:
                pulled[row] = np.bincount(places, a[row], pool.shape[-1])
        yield self.sources[1], None, pulled

    def interval(self, xs: Sequence[Box], rounding: Rounding) -> Box:
        """Take the hull over all the keys' values. If those are many, nothing is known."""
        keys, pool = Box(np.ceil(xs[0].lower), np.floor(xs[0].upper)), xs[1]
        lower, upper = np.full((2, len(pool.lower), self.size), np.nan)
        for row, (first, last) in enumerate(zip(keys.lower, keys.upper, strict=True)):
            if np.all(first <= last) and math.prod((last - first + 1).tolist()) <= _MOST_ROUTES:
                values = itertools.product(*map(np.arange, first, last + 1))
                routes = [self._route_of(np.array(each)) for each in values]
                if all(places is not None for places in routes):
                    picked = pool[row, np.array(routes)]
                    lower[row], upper[row] = picked.lower.min(0), picked.upper.max(0)
        return Box(lower, upper)
