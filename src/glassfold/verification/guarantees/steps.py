"""Restricts a domain to round values. Each variable is counted in steps of some size, so a search
over whole numbers finds only multiples of that size."""

from functools import partial
from typing import final

import numpy as np

from glassfold.ndarrays import Floats, Ints
from glassfold.verification.domain import ABSENT, Domain, Tie, Variable
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.metric import Metric


@final
class Steps:
    """The part of a domain in which each variable is a multiple of its step, or is as in `origin`.

    `sizes` are whole numbers or their reciprocals. A variable keeps all its values if its size is
    0, or if it can take no multiple. In `self.domain`, the coordinates count steps.
    """

    def __init__(self, domain: Domain, sizes: Floats, origin: Floats) -> None:
        self._origin = origin
        self._set_sizes(sizes)
        multiples = [*map(self._multiples, range(len(domain)), domain.variables)]
        self._set_sizes(np.where([each.is_empty for each in multiples], 0, sizes))
        variables = list(domain.variables)
        for i in np.flatnonzero(self.sizes).tolist():
            kept = [self._start[i]] * bool(variables[i].contains(origin[i]))
            variables[i] = multiples[i]
            for value in kept + [ABSENT] * (ABSENT in domain.variables[i].stops):
                variables[i] = variables[i].including(value)
        self.domain = Domain(tuple(variables), tuple(map(self._tie, domain.ties)))

    def _set_sizes(self, sizes: Floats) -> None:
        # 3 / 10 is the number that is written 0.3, but 3 × 0.1 is not.
        self.sizes, units = sizes, np.where(sizes > 0, sizes, 1)
        self._times, self._over = np.maximum(units, 1), np.maximum(np.rint(1 / units), 1)
        is_absent = self._origin == ABSENT
        counts = np.where(is_absent, 0, self._origin) * self._over / self._times
        is_multiple = np.rint(counts) * self._times / self._over == self._origin
        self._start = np.select([is_absent, is_multiple], [ABSENT, np.rint(counts)], counts)

    def _multiples(self, i: int, variable: Variable) -> Variable:
        times, over = self._times[i], self._over[i]
        starts, stops, _ = variable.between(-np.inf, ABSENT / 2)
        first, last = np.rint(starts * over / times), np.rint(stops * over / times)
        first, last = first + (first * times / over < starts), last - (last * times / over > stops)
        return Variable(first[first <= last], last[first <= last], True)

    def values(self, counts: Floats, variables: Ints | int | slice = slice(None)) -> Floats:
        """Convert counts of steps to the original domain's coordinates."""
        start, origin = self._start[variables], self._origin[variables]
        is_absent = counts == ABSENT
        values = np.where(is_absent, 0, counts) * self._times[variables] / self._over[variables]
        return np.where(counts == start, origin, np.where(is_absent, ABSENT, values + 0.0))

    def _tie(self, tie: Tie) -> Tie:
        converters = [partial(self.values, variables=parent) for parent in tie.parents]

        def function(*counts: Floats) -> Floats:
            return tie.function(*(to(x) for to, x in zip(converters, counts, strict=True)))

        largest = (self._times / self._over)[[*tie.parents]].max()
        return tie._replace(function=function, reach=tie.reach / largest)

    def network(self, network: EncodedNet) -> EncodedNet:
        return network._replace(
            encode=lambda counts: network.encode(self.values(counts)),
            run=lambda counts: network.run(self.values(counts)),
        )

    def metric(self, metric: Metric) -> Metric:
        return metric._replace(origin=self._start, scales=metric.scales * self._over / self._times)
