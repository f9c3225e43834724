"""Finds the slices of rows on which a model does worse than it should.

A classifier errs most near its threshold even if its probabilities are right, so a high error rate
is no fault. Its slice is weak if the probabilities are off there, or if the labels look like noise.
A number or a translation is judged by the size of its errors.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, final

import numpy as np
import scipy

from glassfold.core.term import Network
from glassfold.drawing.markup import figure
from glassfold.errors import counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.validation.evidence import (
    Estimate,
    Finding,
    Severity,
    is_beyond_chance,
    normal_p_value,
    percent,
)
from glassfold.review.validation.logistic import fit_logistic
from glassfold.review.validation.reliability import LARGE_GAP, LEAST_GAP
from glassfold.review.validation.slices import Candidate, HighLoss, Search, Slice, find_slices
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import Outcomes, probabilities
from glassfold.tasks.protocol import Examples
from glassfold.tasks.roc import area_under_roc
from glassfold.tasks.subject import take_rows

# Gives the classes' probabilities for some rows, with the named columns taken from other rows.
Swap: TypeAlias = Callable[[Ints, Ints, list[str]], Floats]
_MOST_CLASSES, _LEAST_CHANCE = 5, 1e-6
_MOST_TRIED, _MOST_ROWS, _FEWEST_OF_A_CLASS, _DONORS = 12, 1000, 10, 3


class WeakSlice(NamedTuple):
    where: str
    rows: int
    measure: str
    found: Estimate
    expected: float
    is_share: bool
    finding: Finding


def column_swap(task: Tabular, net: Network, examples: Examples, inputs: list[str]) -> Swap:
    def swap(rows: Ints, others: Ints, columns: list[str]) -> Floats:
        is_taken = np.tile([name in columns for name in inputs], (len(rows), 1))
        xs = task.mix_columns(
            take_rows(examples.xs, rows), take_rows(examples.xs, others), is_taken
        )
        return probabilities(task.answers(net, Examples(xs, None, rows)))

    return swap


def find_weak_slices(
    features: list[FeatureValues],
    outcomes: Outcomes,
    weights: Floats | None = None,
    swap: Swap | None = None,
) -> list[WeakSlice]:
    """Return the weak slices, the clearest first. Noisy labels are looked for only with `swap`."""
    if outcomes.classes is None:
        return [_of_errors(one) for one in find_slices(features, outcomes.badness)]
    labels, chances, truths, _ = outcomes.classes
    weights = np.ones(len(truths)) if weights is None else weights
    search, criteria = Search(features), _criteria(labels, chances, truths, weights)
    off = [one for each in criteria for one in search.candidates(each, len(criteria))]
    off = [one for one in off if not any(search.is_mere_part(one, whole) for whole in off)]
    noise = swap and _Noise(chances, truths, weights, swap)
    chosen = search.distinct(
        [*sorted(off, key=lambda one: -one.priority), *(noise.slices(search) if noise else ())]
    )
    return [
        one.criterion.describe(one)
        if isinstance(one.criterion, _Understated) or not noise
        else noise.describe(one)
        for one in chosen
    ]


def _finding(where: Slice | Candidate, rows: int, result: str, severity: Severity) -> Finding:
    message = f"In the {counted(rows, 'row')} where {where.where}, {result}"
    return Finding("weak_slice", where.columns, message, severity)


def _of_errors(one: Slice) -> WeakSlice:
    inside, outside = one.inside, one.outside
    result = f"the mean error is {figure(inside.value)}, against {figure(outside.value)} elsewhere."
    finding = _finding(one, one.rows, result, "medium" if inside.low >= 2 * outside.high else "low")
    return WeakSlice(one.where, one.rows, "mean error", inside, outside.value, False, finding)


def _log_odds(chances: Floats) -> Floats:
    return scipy.special.logit(chances.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))


def _criteria(
    labels: list[str], chances: Floats, truths: Ints, weights: Floats
) -> list["_Understated"]:
    """Return a criterion for each class, if they are few, and one for a wrong likeliest class."""

    def recalibrated(happened: Bools, stated: Floats) -> Floats:
        if happened.all() or not happened.any():
            return happened * 1.0
        return fit_logistic(_log_odds(stated)[:, None], happened, weights).chances

    likeliest, criteria = chances.argmax(1), []
    is_wrong, stated = truths != likeliest, 1 - chances.max(1)
    usually_wrong = recalibrated(is_wrong, stated)
    for i, label in enumerate(labels if len(labels) <= _MOST_CLASSES else ()):
        usual = recalibrated(truths == i, chances[:, i])
        criteria.append(_Understated(repr(label), truths == i, chances[:, i], usual, weights))
        usually_wrong = np.maximum(usually_wrong, (1 - usual) * (likeliest == i))
    event = "its likeliest class being wrong"
    return [*criteria, _Understated(event, is_wrong, stated, usually_wrong, weights)]


@final
class _Understated:
    """Picks slices in which an event happens more often than the model says.

    It must also happen more often than is `usual`, by a recalibration on all the rows. So a model
    that is off everywhere gets one finding on its calibration, and no slice.
    """

    def __init__(
        self, event: str, happened: Bools, stated: Floats, usual: Floats, weights: Floats
    ) -> None:
        self.event, self.happened, self.stated, self.weights = event, happened, stated, weights
        chances = np.maximum(stated, usual).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
        squares, ones = (happened - chances) ** 2, np.ones(len(stated))
        each = ones, happened, chances, chances * (1 - chances), squares, weights * squares
        self.terms = np.array([ones, *(weights * term for term in each)])

    @staticmethod
    def _counts(sums: Floats) -> Floats:
        """Return the rows, the events, their expected number and its variance.

        With weights, these are divided by the design effect (Rao and Scott, 1981).
        """
        return sums[1:5] * np.maximum(sums[5], 1e-300) / np.maximum(sums[6], 1e-300)

    def matters(self, sums: Floats) -> Bools:
        found, expected = sums[2:4] / sums[1]
        has_twice_the_odds = found * (1 - expected) >= 2 * expected * (1 - found)
        return found - expected >= np.where(has_twice_the_odds, LEAST_GAP / 5, LEAST_GAP)

    def priority(self, sums: Floats) -> Floats:
        """Return the binomial log-likelihood ratio, which prefers a whole slice to its parts."""
        rows, found, expected, _ = self._counts(sums)
        rest = np.maximum(rows - found, 0), np.maximum(rows - expected, 1e-300)
        ratio = scipy.special.rel_entr(found, expected) + scipy.special.rel_entr(*rest)
        return np.where(found > expected, ratio, 0)

    def p(self, among: Bools, sums: Floats) -> Floats:
        """Bound the tail of a sum of unlike Bernoulli trials, by a binomial's and a Poisson's.

        The binomial has the same mean (Hoeffding, 1956), and the shifted Poisson the same variance.
        """
        rows, found, expected, variance = self._counts(sums)
        in_all, expected_in_all = self.terms[2:4] @ among
        expected, variance = (max(1, in_all / expected_in_all) * x for x in (expected, variance))
        excess, share = np.maximum(found - expected, 0), np.minimum(expected / rows, 1)
        binomial = scipy.special.betainc(np.maximum(found, 1e-9), rows - found + 1, share)
        return np.minimum(binomial, scipy.special.gammainc(variance + excess, variance))

    def describe(self, one: Candidate) -> WeakSlice:
        inside = one.holds()
        rows, weights = int(inside.sum()), self.weights[inside]
        found = Estimate.of(self.happened[inside], weights)
        assert found is not None
        stated = float(np.average(self.stated[inside], weights=weights))
        result = (
            f"the model puts the chance of {self.event} at {percent(stated)} on average, and that "
            f"came true for {percent(found.value)}."
        )
        finding = _finding(
            one, rows, result, "medium" if found.low - stated >= LARGE_GAP else "low"
        )
        return WeakSlice(one.where, rows, f"chance of {self.event}", found, stated, True, finding)


@final
@dataclass(frozen=True)
class _Noise:
    """Finds costly slices in which the columns that predict the class elsewhere do not.

    A model that was trained on noisy labels learns to hedge there, and so stays calibrated. Rows
    that are merely near the boundary look the same, but there the other columns keep their effect.
    """

    chances: Floats
    truths: Ints
    weights: Floats
    swap: Swap

    @property
    def _brier(self) -> Floats:
        is_true = self.truths[:, None] == np.arange(classes := self.chances.shape[1])[None]
        return np.square(self.chances - is_true).sum(1) / (1 + (classes == 2))

    def slices(self, search: Search) -> Iterator[Candidate]:
        costly = sorted(search.candidates(HighLoss(self._brier)), key=lambda one: len(one.parts))
        tried = [*itertools.islice(filter(self._ranks_badly, costly), _MOST_TRIED)]
        # A pair was picked from far more, and so partly for its luck.
        comparisons = {1: sum(len(one.parts) == 1 for one in tried), 2: search.count}
        return (one for one in tried if is_beyond_chance(self._p(one), comparisons[len(one.parts)]))

    def _label(self, inside: Bools) -> int:
        """Return the class that is judged: the one that the model expects most in the slice."""
        return int(self.chances[inside].sum(0).argmax())

    def _areas(self, one: Candidate) -> list[float]:
        """Return the AUC inside the slice and outside it, leaving out one with too few rows."""
        label = self._label(inside := one.holds())
        return [
            area_under_roc(is_true, self.chances[rows, label], self.weights[rows])
            for rows in (inside, ~inside)
            if np.bincount(is_true := self.truths[rows] == label, None, 2).min()
            >= _FEWEST_OF_A_CLASS
        ]

    def _ranks_badly(self, one: Candidate) -> bool:
        return len(areas := self._areas(one)) == 2 and areas[0] - 0.5 < (areas[1] - 0.5) / 2

    def _p(self, one: Candidate) -> float:
        """Test whether the other columns have under half the effect that they have elsewhere."""
        label, random = self._label(inside := one.holds()), np.random.default_rng(0)
        within, without = (random.permutation(np.flatnonzero(x)) for x in (inside, ~inside))
        (here, error), (elsewhere, its_error) = (
            self._effect(rows[:_MOST_ROWS], without[-_DONORS:], one.columns, label)
            for rows in (within, without)
        )
        return normal_p_value((elsewhere / 2 - here) / np.hypot(error, its_error / 2))

    def _effect(self, rows: Ints, donors: Ints, columns: list[str], label: int) -> Floats:
        """Return the slope of the true log-odds on the other columns' part of the model's, with
        its robust standard error. That part is the log-odds with a donor's values in `columns`."""
        ours, theirs = np.tile(rows, len(donors)), donors.repeat(len(rows))
        chances = self.swap(np.append(ours, theirs), np.append(theirs, ours), columns)[:, label]
        parts = _log_odds(chances).reshape(2, len(donors), -1).mean(1).T
        parts, weights = parts - parts.mean(0, keepdims=True), self.weights[rows]
        is_true = self.truths[rows] == label
        if is_true.all() or not is_true.any() or np.ptp(parts[:, 0]) < 1e-3:
            return np.array([0, np.inf])
        (slopes, expected), xs = (
            fit_logistic(parts, is_true, weights),
            np.c_[parts, np.ones(len(rows))],
        )
        information = xs.T @ (xs * (weights * expected * (1 - expected))[:, None])
        influences = xs @ np.linalg.pinv(information)[0] * weights * (is_true - expected)
        return np.array([slopes[0], np.linalg.norm(influences)])

    def describe(self, one: Candidate) -> WeakSlice:
        inside, brier = one.holds(), self._brier
        found, rows = Estimate.of(brier[inside]), int(inside.sum())
        assert found is not None
        result = (
            "the AUC is {:.2f}, against {:.2f} elsewhere. Columns that predict the class in other "
            "rows say little there, so those labels may be noisy.".format(*self._areas(one))
        )
        usual, finding = float(brier[~inside].mean()), _finding(one, rows, result, "low")
        return WeakSlice(one.where, rows, "Brier score", found, usual, False, finding)
