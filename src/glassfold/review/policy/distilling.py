"""Makes a network keep orders and ignore columns, while it changes as little as it can.

The columns are held at a typical value in the network. What that loses is learnt again from the
network's own answers, by trees that keep the orders and never read what is to be ignored.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple, final

import numpy as np
from scipy.special import expit

from glassfold.core.composition import named
from glassfold.core.primitives.affine import Rescale
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Value
from glassfold.core.wiring import graph
from glassfold.data.readers.cells import FLAGS, category_key
from glassfold.data.schema.columns import CategoryColumn
from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Floats, Ints
from glassfold.review.policy.rules import Relation
from glassfold.tasks.outputs import threshold_log_odds
from glassfold.tasks.subject import sample_positions
from glassfold.tasks.table.explainable import parts_of_blend
from glassfold.tasks.table.forest_inputs import LARGEST, feature_owners, forest_inputs
from glassfold.tasks.table.networks.bagging import Fold
from glassfold.tasks.table.recoding import pinned
from glassfold.tasks.table.task import TableTask
from glassfold.tasks.table.trees.binning import Binned
from glassfold.tasks.table.trees.boosting import HistogramBooster, Output, boost
from glassfold.tasks.table.trees.forests import TWO_LOGITS, on_one_core

_FEWEST_ROWS = 4000  # to learn from. Fewer are filled up with mixed rows
_MIXED = 0.2  # the share of a mixed row's columns that come from other rows
_ONE_HELD_IN = 7

# For each column to hold, the direction of each raw output in it. Where that is 0, it is ignored.
Directions = Mapping[str, tuple[int, ...]]


class Effort(NamedTuple):
    most_rows: int
    rounds: int


# To keep a model's score takes far less than to keep its every decision.
FOR_SCORE, FOR_DECISIONS = Effort(6000, 40), Effort(30_000, 200)


class Distilled(NamedTuple):
    """A table's network, with the task that goes with it."""

    task: TableTask  # which says how the network is explained
    net: Network


def run(net: Network, entries: Floats) -> Floats:
    """Run a table's network on rows of entries, as `predict` does."""
    return direct_runner(net).graph.predict(entries).astype(float)


def entries_of(xs: Value) -> Floats:
    return np.column_stack(xs).astype(float)


@final
class Distiller:
    """Makes copies of the network `teacher` that keep orders and ignore columns, learning from the
    rows `xs`. `keeps` tells whether a network is known to keep a relation as it is."""

    def __init__(
        self,
        task: TableTask,
        teacher: Network,
        xs: Value,
        keeps: Callable[[Network, Relation], bool],
        effort: Effort,
    ) -> None:
        self.task, self.teacher, self.layout, self._effort = task, teacher, task.layout, effort
        self._rows = entries_of(xs)[sample_positions(len(xs[0]), effort.most_rows)]
        self._units = 1 if task.target.outputs == 2 else task.target.outputs
        self._pinned, self._distilled = cache(self._pin), cache(self._distil)
        self._is_kept = cache(lambda held, relation: keeps(self._pinned(held), relation))

    def keeping(self, relations: Sequence[Relation], is_base: bool) -> Distilled:
        """Return a network that keeps each order, and wholly ignores each other's columns. A
        model's base network stays additive if it can."""
        held, more = frozenset[str](), True
        while more:
            loose = (each for each in relations if not held.issuperset(each.columns))
            columns = {c for each in loose if not self._is_kept(held, each) for c in each.columns}
            held, more = held | columns, bool(columns)
        directions = dict[str, Ints]()
        for relation in relations:
            is_own = np.arange(self._units) == relation.label * (self._units > 1)
            signs = relation.direction * (2 * is_own - 1)
            for column in relation.columns:
                directions[column] = signs * (directions.get(column, signs) == signs)
        key = tuple(sorted((column, tuple(signs.tolist())) for column, signs in directions.items()))
        has_order = any(directions[column].any() for column in held)
        is_additive = is_base and self.task.terms is not None and not has_order
        return (
            self._distilled(held, key, is_additive) if held else Distilled(self.task, self.teacher)
        )

    @cached_property
    def _typical(self) -> Floats:
        """Each number's median among the stand-in rows, and each token's commonest value."""
        rows, count = np.hstack(self.task.stand_ins), len(self.layout.numeric)
        modes = [np.bincount(tokens.astype(int)).argmax() for tokens in rows[:, count:].T]
        return np.append(np.sort(rows[:, :count], 0)[len(rows) // 2], modes)

    @cached_property
    def _parts(self) -> dict[str, Network]:
        """The teacher as a blend of a network with embeddings and of trees, or as one of those."""
        if self.task.average is None:
            return {"trees": self.teacher}
        return parts_of_blend(self.teacher) or {"network": self.teacher}

    def _pinned_parts(self, held: frozenset[str]) -> dict[str, Network]:
        return {k: pinned(net, self.layout, held, self._typical) for k, net in self._parts.items()}

    def _pin(self, held: frozenset[str]) -> Network:
        return _sum(self._pinned_parts(held)) if held else self.teacher

    @cached_property
    def _sources(self) -> Ints:
        """For each row to learn from, the real row that each of its columns comes from."""
        real, columns = len(self._rows), len(self.layout.columns)
        random, count = np.random.default_rng(0), max(real, _FEWEST_ROWS)
        is_mixed = (random.random((count, columns)) < _MIXED) & (np.arange(count) >= real)[:, None]
        own = np.arange(count)[:, None] % real
        return np.where(is_mixed, random.integers(real, size=is_mixed.shape), own)

    @cached_property
    def _entries(self) -> Floats:
        return np.take_along_axis(self._rows, self._sources[:, self.layout.flat_owners], 0)

    def _scores(self, net: Network) -> Floats:
        ys = run(net, self._entries)
        return np.diff(ys) if self.task.target.outputs == 2 else ys

    @cached_property
    def _answers(self) -> Floats:
        return self._scores(self.teacher)

    @cached_property
    def _weights(self) -> Floats:
        """Rows near the threshold count most, since a small error changes their decisions."""
        if self.task.target.outputs != 2:
            return np.ones(len(self._answers))
        chances = expit(self._answers[:, 0] - threshold_log_odds(self.task.target))
        return 0.1 + 4 * chances * (1 - chances)

    def _distil(
        self, held: frozenset[str], key: tuple[tuple[str, Any], ...], is_additive: bool
    ) -> Distilled:
        directions, parts, task = dict(key), self._pinned_parts(held), self.task
        residuals = self._answers - self._scores(self._pinned(held))
        if task.average is not None:
            is_held = np.isin(np.array(self.layout.names, object)[self.layout.flat_owners], [*held])
            fixed = run(parts["network"][0], self._rows[:1]).reshape(task.average.array.shape)
            average = np.where(is_held[:, None], fixed, task.average.array)
            task = replace(task, average=Fixed(average.astype(task.average.array.dtype)))
        if is_additive:  # it has lost whole terms, and only their mean is put back
            mean = np.average(residuals, 0, self._weights)
            shift = mean * TWO_LOGITS if task.target.outputs == 2 else mean
            net = parts["network"]
            return Distilled(task, net >> Rescale(net.cod, Fixed(1.0), Fixed(shift)))
        trees = self._boost(residuals, directions)
        if "trees" in parts:
            trees = _sum({"held": parts["trees"], "relearnt": trees})
        return Distilled(replace(task, terms=None), _sum(parts | {"trees": trees}))

    def _boost(self, residuals: Floats, directions: Directions) -> Network:
        layout, dtype, owners = self.layout, precision_of(self.teacher), feature_owners(self.layout)
        features, signs = forest_inputs(layout, dtype), np.zeros((len(owners), self._units), int)
        for feature, column in enumerate(layout.columns[owner] for owner in owners):
            signs[feature] = directions.get(column.name, 0)
            if isinstance(column, CategoryColumn) and signs[feature].any():  # a flag
                meanings = [FLAGS.get(category_key(name)) for name in column.names]
                signs[feature] *= 1 if meanings.index("yes") > meanings.index("no") else -1
        is_named = np.array([layout.names[owner] in directions for owner in owners])
        unordered = np.setdiff1d(np.arange(len(layout.numeric), len(owners)), signs.nonzero()[0])
        # The bins come from real rows alone, so that their edges give no row away.
        binned = Binned.of(run(features, self._rows), unordered.tolist())
        bins = np.take_along_axis(binned.bins, self._sources[:, owners], 0)
        trees, biases, rounds = [], [], max(30, self._effort.rounds // self._units)
        # Without early stopping, the trees would learn each row's ignored values by heart.
        is_held = np.arange(len(bins)) % len(self._rows) % _ONE_HELD_IN == 0
        fold = Fold(np.flatnonzero(~is_held | is_held.all()), np.flatnonzero(is_held))
        for unit, ys in enumerate(residuals.T):
            read = replace(binned, bins=bins * ~(is_named & (signs[:, unit] == 0))[None])
            scale = float(ys.std()) or 1.0
            output = Output(read, ys / scale, False, self._weights, signs[:, unit], 0)
            with on_one_core():
                grown, bias, _ = boost(HistogramBooster, output, [fold], rounds, refits=False)
            trees += [tree._replace(values=tree.values * scale, output=unit) for tree in grown]
            biases.append(bias * scale)
        net = features >> Forest.of(len(owners), *Trees.of(trees, LARGEST), np.array(biases), dtype)
        if self.task.target.outputs != 2:
            return net
        return net >> graph(lambda z: z * TWO_LOGITS).init(net.cod)


def _sum(parts: Mapping[str, Network]) -> Network:
    terms, first = [named(name, net) for name, net in parts.items()], next(iter(parts.values()))
    total = graph(lambda row: sum(term(row) for term in terms))
    return total.init(first.dom, dtype=precision_of(first)) if terms[1:] else first
