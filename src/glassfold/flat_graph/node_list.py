"""A growing list of nodes, in which every scalar that a node computes has an integer id."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

import numpy as np

from glassfold.flat_graph.operations import GatherOp, GatherPart, Index, InputOp, Step
from glassfold.ndarrays import Ints

S = TypeVar("S", bound=Step)


class NodeList(Generic[S]):
    def __init__(self, inputs: int) -> None:
        self.inputs = np.arange(inputs)
        self.nodes = [cast(S, InputOp((), inputs))]
        self.starts = [0, inputs]  # the first id of each node, and of the next to come
        self._made: dict[object, Any] = {}  # so that what is used twice is stored once

    def _needed_for(self, outputs: Ints) -> tuple[S, ...]:
        """Return the nodes that these ids depend on. The last gives exactly them."""
        needed = {0, self._operand(outputs)}
        for i in range(max(needed), 0, -1):
            needed.update(self.nodes[i].sources if i in needed else ())
        place = {old: new for new, old in enumerate(sorted(needed))}
        nodes = (self.nodes[i] for i in place)
        return tuple(replace(node, sources=tuple(place[s] for s in node.sources)) for node in nodes)

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _add(self, node: S) -> Ints:
        self.nodes.append(node)
        self.starts.append(self.starts[-1] + node.size)
        return np.arange(*self.starts[-2:])

    def _owner(self, entry: int) -> int:
        return bisect.bisect_right(self.starts, entry) - 1

    def _operand(self, x: Ints) -> int:
        """Return the index of the node that outputs exactly the scalars with the ids `x`. If there
        is none, add a node that gathers those scalars."""
        ids = np.asarray(x, int).ravel()
        first = self._owner(int(ids[0]))
        if len(ids) == self.nodes[first].size and np.all(
            ids == self.starts[first] + np.arange(len(ids))
        ):
            return first
        return self._once((ids.tobytes(),), lambda: self._gather(ids))

    def _gather(self, ids: Ints) -> int:
        order = np.argsort(ids, kind="stable")
        ranked, sources, parts, done = ids[order], [], [], 0
        while done < len(ids):
            source = self._owner(int(ranked[done]))
            span = slice(done, done := int(ranked.searchsorted(self.starts[source + 1])))
            take = ranked[span] - self.starts[source]
            runs = np.flatnonzero(np.append(True, take[1:] != take[:-1]))
            distinct = take[runs]
            repeats = runs if len(runs) < len(take) else None
            sources.append(source)
            parts.append(GatherPart(_index(take), _index(order[span]), _index(distinct), repeats))
        self._add(cast(S, GatherOp(tuple(sources), len(ids), tuple(parts))))
        return len(self.nodes) - 1


def _index(positions: Ints) -> Index:
    """Turn consecutive positions into a slice, which copies nothing."""
    is_run = len(positions) == 1 or bool((positions[1:] - positions[:-1] == 1).all())
    return slice(int(positions[0]), int(positions[-1]) + 1) if is_run else positions
