"""Turns the boosted trees that earlier releases kept in a table's task into forests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.forest import Forest
from glassfold.core.term import Network
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, graph
from glassfold.flat_graph.forests.trees import DecisionTree, Trees
from glassfold.formats.shares import lookup
from glassfold.layers.shapes import concat
from glassfold.tasks.table.layout import Layout


@final
@dataclass(frozen=True)
class OldTrees:
    """Boosted trees as they were stored. Their features are a row's tokens, then its numbers."""

    codes: Fixed  # tokens × values: the bit of each in a set, or NaN if training never had it
    start: Fixed  # the initial prediction of each output
    roots: Fixed  # rounds × outputs
    nodes: Fixed  # each has its feature, its two children, its set, and whether NaN goes left
    numbers: Fixed  # a leaf's value, or the greatest number that goes left
    sets: Fixed  # the categories that go left, as bits

    def forest(self, features: int) -> Forest:
        feature, left, right, set_, nan_left = self.nodes.array.T
        bits = np.unpackbits(self.sets.array.astype("<u4").view(np.uint8), 1, bitorder="little")
        roots, numbers, trees = self.roots.array.ravel(), self.numbers.array, []

        def cuts(node: int) -> np.ndarray:
            codes = self.codes.array[feature[node]]
            is_in = bits[set_[node], np.nan_to_num(codes).astype(int)]
            goes_left = np.where(np.isnan(codes), nan_left[node], is_in)
            return np.flatnonzero(np.diff(goes_left, prepend=1)) - 0.5

        for i, (root, end) in enumerate(zip(roots, [*roots[1:], len(feature)], strict=True)):
            at = slice(root, end)
            children = np.where(feature[at] < 0, -1, left[at] - root), right[at] - root
            nodes = *children, feature[at], numbers[at], nan_left[at], numbers[at]
            sets = {node: cuts(root + node) for node in np.flatnonzero(set_[at] >= 0).tolist()}
            trees.append(DecisionTree(*nodes, i % len(self.start.array), sets))
        return Forest.of(features, *Trees.of(trees), self.start.array)

    def baseline(self, layout: Layout, outputs: int) -> Network:
        forest, first = self.forest(len(layout.flat_owners)), bool(layout.numeric)

        def boosting(*given: Wire) -> Wire:
            pairs = zip(layout.sizes, given[first:], strict=True)
            codes = (lookup(np.arange(size, dtype=float)[:, None])(token) for size, token in pairs)
            sums = forest(concat((*codes, *given[:first])))
            return sums * np.array([-0.5, 0.5]) if outputs == 2 else sums

        return graph(boosting).init(layout.dom, dtype=DOUBLE)


def upgrade(
    task: Any, baselines: Mapping[str, Network], boosting: OldTrees | None
) -> tuple[Any, Mapping[str, Network]]:
    """Return a stored task with a forest in its intervals, and its baselines with `boosting`."""
    if boosting is not None:
        baselines = {**baselines, "boosting": boosting.baseline(task.layout, task.target.outputs)}
    intervals = getattr(task, "intervals", None)
    if intervals and isinstance(old := getattr(intervals, "log_size", None), OldTrees):
        forest = old.forest(len(task.layout.flat_owners) + 1)
        task = replace(task, intervals=replace(intervals, log_size=forest))
    return task, baselines


def upgrade_pickled(model: dict[str, Any]) -> dict[str, Any]:
    """Do the same to the fields of a pickled model."""
    boosting = vars(model["_task"]).pop("trees", None)
    task, baselines = upgrade(model["_task"], model["_baselines"], boosting)
    return model | {"_task": task, "_baselines": baselines}
