"""Locally weighted conformal intervals (Papadopoulos et al., 2008; Lei et al., 2018).

A few shallow trees predict the size of a row's error. The held-out errors, divided by their
predicted sizes, then say how many times that size an interval must reach.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.core.primitives.forest import Forest
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.values import Fixed
from glassfold.data.anonymity import round_up
from glassfold.errors import GlassfoldError, counted
from glassfold.flat_graph.forests.trees import Trees
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table.layout import Entries

COVERAGE = 0.9
_LEAST_LEFT = 0.5  # the least share of a member's squared error that the ensemble keeps
_MOST_ROWS, _FEWEST_TO_VARY, _FOLDS = 20_000, 100, 4


@final
@dataclass(frozen=True)
class ConformalIntervals:
    """Prediction intervals for a quantity, whose width varies from row to row."""

    # It reads a row's tokens, its numbers and its prediction. None if the rows were too few to tell
    # where errors are large.
    log_size: Forest | None
    scores: Fixed  # each error over its expected size, in order
    floor: float | None  # 0 in the target's units, if no training row was below it

    @staticmethod
    def of(
        entries: Entries,
        guesses: Floats,
        ys: Floats,
        origin: float,
        ambiguity: Callable[[Ints], Floats] | None = None,
    ) -> "ConformalIntervals":
        """Fit intervals to a network's predictions (`guesses`) on rows it did not train on.

        If that network is one member of an ensemble, `ambiguity` takes row indices and returns how
        much lower the whole ensemble's squared error is on each of those rows.
        """
        from sklearn.ensemble import HistGradientBoostingRegressor

        from glassfold.tasks.table.trees.binning import Binned
        from glassfold.tasks.table.trees.forests import on_one_core

        floor = -origin if ys.min() + origin >= 0 else None
        rows = np.random.default_rng(0).permutation(len(ys))[:_MOST_ROWS]
        errors = np.abs(guesses - ys)[rows]
        if len(rows) < _FEWEST_TO_VARY or not (typical := np.median(errors)):
            return ConformalIntervals(None, Fixed(round_up(np.sort(errors))), floor)
        xs = _features(Entries(entries.numbers[rows], entries.tokens[rows]), guesses[rows])
        binned, logs = Binned.of(xs, range(entries.tokens.shape[1])), np.log(errors + typical / 20)
        leaf, every = max(20, len(rows) // 200), np.arange(len(rows))
        booster = HistGradientBoostingRegressor(
            max_iter=30, max_depth=3, min_samples_leaf=leaf, early_stopping=False, random_state=0
        )

        def fit(learnt: Ints) -> Binned:
            ordered = binned.ordered(logs, np.ones(len(rows)), learnt)
            booster.fit(ordered.at(learnt), logs[learnt])
            return ordered

        expected = np.zeros(len(rows))
        with on_one_core():
            # A row's own error must not size it, or the scores would be too small.
            for held in (every[fold::_FOLDS] for fold in range(_FOLDS)):
                ordered = fit(np.delete(every, held))
                expected[held] = np.exp(booster.predict(ordered.at(held)))
            trees, bias = fit(every).trees_of(booster)
        log_size = Forest.of(xs.shape[1], *Trees.of(trees), np.array([bias]))
        gained = 0 if ambiguity is None else np.sum(ambiguity(rows) / expected**2)
        left = max(1 - gained / np.sum((errors / expected) ** 2), _LEAST_LEFT)
        return ConformalIntervals(
            log_size, Fixed(np.sort(errors / expected) * np.sqrt(left)), floor
        )

    @property
    def usual_coverage(self) -> float:
        count = len(self.scores.array)
        return min(COVERAGE, count / (count + 1))

    def around(self, entries: Entries, guesses: Floats, coverage: float) -> tuple[Floats, Floats]:
        count = len(self.scores.array)
        if (rank := math.ceil(round(coverage * (count + 1), 9))) > count:
            raise GlassfoldError(
                f"The coverage {coverage} is too high. This model's intervals were sized on "
                f"{counted(count, 'row')}, so their coverage can be at most "
                f"{math.floor(count / (count + 1) * 1e5) / 1e5}."
            )
        margins = self.scores.array[max(rank, 1) - 1]
        if self.log_size is not None:
            logs = direct_runner(self.log_size)(_features(entries, guesses))
            margins = margins * np.exp(logs[:, 0])
        lowest = -np.inf if self.floor is None else np.minimum(self.floor, guesses)
        return np.maximum(guesses - margins, lowest), guesses + margins


def _features(entries: Entries, guesses: Floats) -> Floats:
    parts = entries.tokens, entries.numbers, guesses[:, None].astype(np.float32)
    return np.hstack(parts, dtype=float)
