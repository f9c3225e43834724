"""Locally weighted conformal intervals (Papadopoulos et al., 2008; Lei et al., 2018).

A few shallow trees predict the size of a row's error. The held-out errors, divided by their
predicted sizes, then say how many times that size an interval must reach.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import numpy as np

from glassfold.core.values import Fixed
from glassfold.data.anonymity import round_up
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.table import boosting
from glassfold.tasks.table.layout import Entries

COVERAGE = 0.9
_LEAST_LEFT = 0.5  # the least share of a member's squared error that the ensemble keeps
_MOST_ROWS, _FEWEST_TO_VARY, _FOLDS = 20_000, 100, 4


@final
@dataclass(frozen=True)
class ConformalIntervals:
    """Prediction intervals for a quantity, whose width varies from row to row."""

    log_size: boosting.Trees | None  # None if the rows were too few to tell where errors are large
    scores: Fixed  # each error over its expected size, in order
    floor: float | None  # 0 in the target's units, if no training row was below it

    @staticmethod
    def of(
        entries: Entries,
        sizes: list[int],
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

        floor = -origin if ys.min() + origin >= 0 else None
        rows = np.random.default_rng(0).permutation(len(ys))[:_MOST_ROWS]
        errors = np.abs(guesses - ys)[rows]
        if len(rows) < _FEWEST_TO_VARY or not (typical := np.median(errors)):
            return ConformalIntervals(None, Fixed(round_up(np.sort(errors))), floor)
        known = _append_prediction(
            Entries(entries.numbers[rows], entries.tokens[rows]), guesses[rows]
        )
        codes = boosting.rank_categories(known, sizes)
        xs, logs = boosting.design_matrix(known, codes), np.log(errors + typical / 20)
        leaf = max(20, len(rows) // 200)
        trees = HistGradientBoostingRegressor(
            max_iter=30, max_depth=3, min_samples_leaf=leaf, early_stopping=False, random_state=0
        )
        log_size, expected = boosting.fit_trees(trees, xs, codes, logs, None), np.zeros(len(rows))
        log_size = boosting.anonymise_thresholds(log_size, known)
        # A row's own error must not size it, or the scores would be too small.
        with boosting.on_one_core():
            for held in (np.arange(len(rows)) % _FOLDS == fold for fold in range(_FOLDS)):
                expected[held] = np.exp(trees.fit(xs[~held], logs[~held]).predict(xs[held]))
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
            margins = margins * np.exp(self.log_size(_append_prediction(entries, guesses))[:, 0])
        lowest = -np.inf if self.floor is None else np.minimum(self.floor, guesses)
        return np.maximum(guesses - margins, lowest), guesses + margins


def _append_prediction(entries: Entries, guesses: Floats) -> Entries:
    return Entries(np.column_stack([entries.numbers, guesses.astype(np.float32)]), entries.tokens)
