"""Plans a proof by cases, for a network that ends in maxima and minima.

`max(p, q) ≤ c` needs both `p ≤ c` and `q ≤ c`, which is a split of `p − q`. `max(p, q) ≥ c` needs
only one of them, which is a slope of 1 or 0. This is the search of `guarantees.cases.lattice`, on
the checker's graph.
"""

import functools
from typing import NamedTuple, final

import numpy as np

from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import Box, Floats, Ints
from glassfold_check.kernel.nodes import Affine, Max

_MOST_STEPS, _MOST_TERMS, _WIDEST = 20_000, 4, 64
Form = dict[int, Floats]  # each value's coefficient in each margin. The key −1 has the constants


class Plan(NamedTuple):
    """The value to split and the plans for its halves, or else the hints that close a part."""

    split: int | None
    halves: tuple["Plan", ...] = ()
    multipliers: dict[int, float] | None = None
    slopes: dict[int, float] | None = None


@final
class Planner:
    """Plans to show that one of some margins is above 0. Each is a limited value less its limit."""

    def __init__(self, graph: Graph, ids: Ints, signs: Floats) -> None:
        self.graph, self.ids, self.signs = graph, ids, signs
        self.is_max = [isinstance(node, Max) and not node.curve.bend for node in graph.nodes]
        self._terms = functools.cache(self._terms_of)

    @functools.cached_property
    def heights(self) -> list[int]:
        heights = [0]
        for i in range(1, len(self.graph.nodes)):
            heights.append(1 + max((heights[node] for node in self.graph.read_by(i)), default=0))
        return heights

    @functools.cached_property
    def is_sum(self) -> list[bool]:
        return [
            isinstance(node, Affine) and len(node) <= _WIDEST and node.terms.max() <= _MOST_TERMS
            for node in self.graph.nodes
        ]

    def __bool__(self) -> bool:
        return any(self.is_max) and len(self.ids) > 0

    def _terms_of(self, value: int) -> list[tuple[int, float]]:
        node = self.graph.nodes[i := self.graph.node_of(value)]
        assert isinstance(node, Affine)
        entry = value - self.graph.starts[i]
        weights = node.transposed(node.weight, 1.0 * (np.arange(len(node)) == entry))
        read = np.flatnonzero(weights)
        return [
            *zip(node.operands[0][read].tolist(), weights[read], strict=True),
            (-1, node.bias[entry]),
        ]

    def plan(self, box: Box, errors: Floats, limits: Floats) -> Plan | None:
        """Plan for one part, given its intervals, each value's rounding and the margins' limits."""
        self._box, self._errors, self._steps = box, errors, 0
        self._failed = set[tuple[object, ...]]()
        form: Form = {-1: -self.signs * limits}
        for k, value in enumerate(self.ids.tolist()):
            self._add(form, value, self.signs * (np.arange(len(self.ids)) == k), {})
        return self._prove(form, {}, {})

    def _add(self, form: Form, value: int, a: Floats, known: dict[int, int]) -> None:
        """Add a multiple of a value, written out as far as the maxima that are still undecided."""
        i = self.graph.node_of(value)
        if value >= 0 and (self.is_sum[i] or self.is_max[i]):
            node, entry = self.graph.nodes[i], value - self.graph.starts[i]
            if isinstance(node, Affine):
                form[-1] = form[-1] - abs(a) * self._errors[value] * 1.001
                for operand, weight in self._terms(value):
                    self._add(form, operand, a * weight, known)
                return
            lead = node.operands[0][entry]
            winner = 1 if self._box.lower[lead] >= 0 else 2 if self._box.upper[lead] <= 0 else None
            if winner := known.get(value, winner):
                self._add(form, int(node.operands[winner][entry]), a, known)
                return
        form[value] = form[value] + a if value in form else a

    def _prove(self, form: Form, known: dict[int, int], slopes: dict[int, float]) -> Plan | None:
        """`known` has the operand that each maximum was taken to be, and `slopes` those that were
        chosen freely."""
        self._steps += 1
        form = {value: a for value, a in form.items() if value < 0 or abs(a).max() > 1e-12}
        values = [value for value in form if value >= 0]
        a = np.reshape([form[value] for value in values], (len(values), len(self.ids)))
        a, box = np.where(abs(a) > 1e-12, a, 0), self._box[values]
        least = form[-1] + np.sum(a * np.where(a > 0, box.lower[:, None], box.upper[:, None]), 0)
        if least.max() > 0:
            k = least.argmax()
            # Each value that is left is bounded by its interval, so its coefficient is cancelled.
            multipliers = {
                value: -c for value, c in zip(values, a[:, k].tolist(), strict=True) if c
            }
            multipliers[self.ids[k]] = multipliers.get(self.ids[k], 0) + self.signs[k]
            return Plan(None, (), multipliers, slopes)
        key = tuple((value, form[value].tobytes()) for value in sorted(form))
        maxima = [value for value in values if self.is_max[self.graph.node_of(value)]]
        if not maxima or key in self._failed or self._steps > _MOST_STEPS:
            return None
        # The outermost goes first, and of two that are level, the one that must be split.
        value = max(maxima, key=lambda x: (self.heights[self.graph.node_of(x)], form[x].max() <= 0))
        node = self.graph.nodes[i := self.graph.node_of(value)]
        lead, *operands = (int(x[value - self.graph.starts[i]]) for x in node.operands)

        def taking(winner: int, slopes: dict[int, float]) -> Plan | None:
            rest = {other: a for other, a in form.items() if other != value}
            self._add(rest, operands[winner - 1], form[value], known)
            return self._prove(rest, known | {value: winner}, slopes)

        found: Plan | None
        if form[value].min() >= 0:
            found = taking(2, slopes | {value: 0.0}) or taking(1, slopes | {value: 1.0})
        else:
            second = taking(2, slopes)
            first = second and taking(1, slopes)
            found = Plan(lead, (second, first)) if first and second else None
        if found is None:
            self._failed.add(key)
        return found
