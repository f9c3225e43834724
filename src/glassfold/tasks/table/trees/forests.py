"""Trains a table's forests: the boosting baseline, and the trees of a forest or of a blend."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, final

import numpy as np
from threadpoolctl import threadpool_limits

from glassfold.core.precision import SINGLE
from glassfold.core.primitives.forest import Forest
from glassfold.core.term import Network
from glassfold.core.wiring import graph
from glassfold.data.schema.targets import Classes, Target
from glassfold.flat_graph.forests.trees import DecisionTree, Trees
from glassfold.ndarrays import Floats, Ints
from glassfold.progress import Show
from glassfold.tasks.protocol import Examples
from glassfold.tasks.table.forest_inputs import LARGEST, forest_inputs
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.networks.bagging import Fold
from glassfold.tasks.table.trees.binning import Binned
from glassfold.tasks.table.trees.boosting import Booster, Output, boost

_ENOUGH_HELD = 4000  # rows. The folds past them are not used
_MOST_HELD = 20_000  # rows of a fold. Past that many, the rest are enough to learn from
FEW_CLASSES = 5  # so many share the usual number of trees
_ROUNDS_OF_MANY, _MOST_TREES = 100, 5000  # if there are more classes
_WORK = 3 * 10**9  # cells times rounds, unless that leaves under `_ROUNDS_OF_MANY`
_MOST_FITS = 12  # folds times outputs
TWO_LOGITS = np.array([-0.5, 0.5])  # times the log-odds


class Part(NamedTuple):
    """Trees for each raw output: the quantity, the log-odds of the second of two classes, or the
    log-odds of each of several classes against the rest."""

    trees: list[DecisionTree]
    bias: Floats
    held_out: Floats  # `TableTrees.held` × raw outputs

    def times(self, factor: float) -> "Part":
        trees = [tree._replace(values=tree.values * factor) for tree in self.trees]
        return Part(trees, self.bias * factor, self.held_out * factor)

    def plus(self, other: "Part") -> "Part":
        return Part(
            self.trees + other.trees, self.bias + other.bias, self.held_out + other.held_out
        )


def on_one_core() -> AbstractContextManager[object]:
    """Limit OpenMP to one thread. Its threads spin, which is very slow on a busy machine."""
    return threadpool_limits(1, "openmp")


@final
@dataclass(frozen=True)
class TableTrees:
    """Grows trees on a table's rows, and makes a network of them."""

    target: Target
    layout: Layout
    rows: Examples
    all_folds: list[Fold]
    seed: int
    may_learn_held: bool = True  # false if the held-out rows are only for validation
    directions: Sequence[int] = ()  # of the first features, for the quantity or the positive class
    _boosted: dict[tuple[type[Booster], int], Part] = field(default_factory=dict, init=False)
    _directed: dict[tuple[int, ...], "TableTrees"] = field(default_factory=dict, init=False)

    def directed(self, directions: Sequence[int]) -> "TableTrees":
        """Return the same rows with these `directions`, and with any trees that they have grown."""
        if not any(directions):
            return self
        return self._directed.setdefault(tuple(directions), replace(self, directions=directions))

    @cached_property
    def _folds(self) -> list[Fold]:
        distinct = [*{fold.held[0]: fold for fold in self.all_folds}.values()]
        counts = itertools.accumulate(len(fold.held) for fold in distinct)
        used = distinct[: 1 + sum(count < _ENOUGH_HELD for count in counts)]
        used = used[: max(1, _MOST_FITS // self.units)]
        return [Fold(learnt, held[:: 1 + len(held) // _MOST_HELD]) for learnt, held in used]

    @cached_property
    def held(self) -> Ints:
        """The rows on which the trees are scored."""
        return np.concatenate([fold.held for fold in self._folds])

    @property
    def units(self) -> int:
        return 1 if self.target.outputs == 2 else self.target.outputs

    @property
    def cells(self) -> int:
        return self._binned.bins.size

    @cached_property
    def weights(self) -> Floats:
        return np.ones(len(self.rows.ys)) if self.rows.weights is None else self.rows.weights

    @cached_property
    def _inputs(self) -> Network:
        return forest_inputs(self.layout, SINGLE)

    @cached_property
    def _binned(self) -> Binned:
        xs = np.asarray(self._inputs.batch(self.rows.xs, batch_size=4096))
        return Binned.of(xs, range(len(self.layout.numeric), xs.shape[1]))

    def boost(self, kind: type[Booster], show: Show, most: int | None = None) -> Part:
        """Boost each output for at most so many rounds. A baseline and a blend share the result."""
        rounds = min(kind.usual_rounds // self.units, max(_ROUNDS_OF_MANY, _WORK // self.cells))
        if self.units > FEW_CLASSES:
            rounds = min(_ROUNDS_OF_MANY, 1 + _MOST_TREES // self.units)
        if (key := (kind, min(rounds, most or rounds))) not in self._boosted:
            with on_one_core():
                self._boosted[key] = self._boost(*key, show)
        return self._boosted[key]

    def _boost(self, kind: type[Booster], rounds: int, show: Show) -> Part:
        target, ys, scale, each = self.target, self.rows.ys, 1.0, []
        directions = np.zeros(self._binned.bins.shape[1], int)
        directions[: len(self.directions)] = self.directions
        if is_class := isinstance(target, Classes):
            classes = range(target.outputs)[-self.units :]
            outputs = [(ys == c, 1 if c == target.positive_class else -1) for c in classes]
        else:
            outputs = [(ys / (scale := float(ys.std()) or 1.0), 1)]
        refits = self.may_learn_held and len(self.all_folds[0].held) * self.units < _MOST_HELD
        for done, (its_ys, sign) in enumerate(outputs):
            show(done, len(outputs), "growing trees")
            given = 1.0 * its_ys, is_class, self.weights, sign * directions, self.seed
            each.append(boost(kind, Output(self._binned, *given), self._folds, rounds, refits))
        grown, biases, held_out = zip(*each, strict=True)
        trees = [tree._replace(output=i) for i, its_trees in enumerate(grown) for tree in its_trees]
        return Part(trees, np.array(biases), np.column_stack(held_out)).times(scale)

    def network(self, part: Part) -> Network:
        """Return the network from a row to the quantity, or to a logit for each class."""
        splits, values = Trees.of(part.trees, LARGEST)
        net = self._inputs >> Forest.of(
            self._binned.bins.shape[1], splits, values, part.bias, SINGLE
        )
        if self.target.outputs != 2:
            return net
        return net >> graph(lambda z: z * TWO_LOGITS).init(net.cod)
