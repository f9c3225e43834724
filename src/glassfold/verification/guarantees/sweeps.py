"""Tests a claim about pairs of inputs, such as monotonicity, by trying many values of one variable,
in many rows at once. This refutes most false claims, and proves a true one if every possible value
was tried."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # its `special` is slow to import, and is loaded on first use

from glassfold.ndarrays import Floats, Ints
from glassfold.verification import specifications
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.descent import along

# Takes rows × values × outputs, and the value that is nearest each row's own. Returns the two
# values that are worst for the claim, and by how much they violate it.
Worst = Callable[[Floats, Ints], tuple[Ints, Ints, Floats]]


def greatest_fall(scores: Floats) -> tuple[Ints, Ints, Floats]:
    """Find the greatest drop from one score to a later one in each row (the maximum drawdown).
    Return the positions of its start and its end, and its size."""
    falls = np.maximum.accumulate(scores, axis=1) - scores
    last = np.nan_to_num(falls).argmax(1)
    before = np.where(np.arange(scores.shape[1])[None] <= last[:, None], scores, -np.inf)
    return before.argmax(1), last, falls.max(1)


class Tolerance(NamedTuple):
    """How far the outputs of two runs may differ. Each entry of `scores · outputs` may change by
    `amount`; with `are_odds`, the entries are log-odds and `amount` limits their probabilities'
    change. If `amount` is None, the predicted class must not change."""

    scores: Floats
    amount: float | None
    are_odds: bool = False

    def specification(self, is_symmetric: bool) -> specifications.Specification:
        if self.amount is None:
            return specifications.same_class(self.scores.shape[1], is_symmetric)
        return specifications.within(self.scores, self.amount, is_symmetric, self.are_odds)

    def worst(self, ys: Floats, current: Ints) -> tuple[Ints, Ints, Floats]:
        rows = np.arange(len(ys))
        if self.amount is None:
            labels = ys[rows, current].argmax(1)
            leads = ys.max(2) - ys[rows, :, labels]
            leads = np.where(ys.argmax(2) != labels[:, None], leads + 1e-300, 0 * leads)
            return current, leads.argmax(1), leads.max(1)
        scores = scipy.special.expit(ys @ self.scores.T) if self.are_odds else ys @ self.scores.T
        widest = scores[rows, :, np.ptp(scores, axis=1).argmax(1)]
        return widest.argmin(1), widest.argmax(1), np.ptp(widest, axis=1) - self.amount


def sweep(
    domain: Domain,
    outputs: Callable[[Floats], Floats],
    rows: Floats,
    variable: int,
    values: Floats,
    worst: Worst,
) -> tuple[Floats, Floats]:
    """Try all the `values` of one variable in each row. Return the pair of inputs that is worst for
    the claim, as 2 × rows × variables, and the size of its violation (NaN if an output is not
    finite)."""
    ys = outputs(domain.tied(along(rows, variable, values))).reshape(len(rows), len(values), -1)
    *chosen, violations = worst(ys, abs(rows[:, [variable]] - values[None]).argmin(1))
    pairs = np.array([rows, rows])
    pairs[:, :, variable] = values[chosen]
    is_finite = np.isfinite(ys).all((1, 2))
    return np.array([*map(domain.tied, pairs)]), np.where(is_finite, violations, np.nan)
