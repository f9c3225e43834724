"""Finds the slices of rows with the highest loss, each defined by one or two conditions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from glassfold.drawing.markup import figure
from glassfold.errors import counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.validation.evidence import (
    Estimate,
    Finding,
    is_beyond_chance,
    normal_p_value,
    percent,
    wilson_interval,
)
from glassfold.tasks.features import FeatureValues

_BINS, _MOST_LEVELS, _FEWEST_ROWS, _LARGEST_SHARE = 10, 100, 10, 0.6
_BEAM, _MOST_SLICES, _LEAST_RATIO, _MARGIN = 8, 6, 1.25, 3.0


class Slice(NamedTuple):
    columns: list[str]
    conditions: list[str]
    rows: int
    inside: Estimate
    outside: Estimate

    @property
    def where(self) -> str:
        return ", and ".join(self.conditions)


class _Conditions(NamedTuple):
    """The conditions on one feature that could define a slice (a subgroup of rows).

    Condition i selects the rows whose value is in bins `starts[i]` to `stops[i] - 1`.
    """

    feature: FeatureValues
    cuts: Floats
    bins: Ints
    starts: Ints
    stops: Ints

    @staticmethod
    def on(feature: FeatureValues) -> "_Conditions":
        cuts = feature.cuts(_BINS)
        bins = feature.binned(cuts)
        if feature.kind == "category":
            starts = np.argsort(-np.bincount(bins), kind="stable")[:_MOST_LEVELS]
            return _Conditions(feature, cuts, bins, starts, starts + 1)
        starts, stops = np.triu_indices(missing := len(cuts) + 2, 1)
        return _Conditions(
            feature, cuts, bins, np.append(starts, missing - 1), np.append(stops, missing)
        )

    def sums(self, rows: Ints, values: Floats) -> Floats:
        totals = np.bincount(self.bins[rows], values[rows], self.stops.max())
        running = np.append(0, totals.cumsum())
        return running[self.stops] - running[self.starts]

    def holds(self, i: int) -> Bools:
        return (self.starts[i] <= self.bins) & (self.bins < self.stops[i])

    def in_words(self, i: int) -> str:
        feature, start, ends = self.feature, self.starts[i], [-np.inf, *self.cuts, np.inf]
        if feature.kind == "category":
            return f"{feature.name} is {feature.spelt(start)!r}"
        if start > len(self.cuts):
            return f"{feature.name} is missing"
        return feature.between(ends[start], ends[self.stops[i]])


class _Candidate(NamedTuple):
    floor: float  # a cautious lower bound on its mean loss
    parts: tuple[tuple[_Conditions, int], ...]

    def holds(self) -> Bools:
        return np.logical_and.reduce([conditions.holds(i) for conditions, i in self.parts])


class _Loss:
    """Each row's loss, with a test of whether a subgroup's losses are higher than the others'.

    The test is Fisher's exact test for mistakes, and Wilcoxon's rank-sum test for error sizes.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.is_share, self.values = values.dtype == bool, values.astype(float)
        self.ones, self.squares = np.ones(len(values)), self.values**2
        self.scores = self.values if self.is_share else pd.Series(values).rank().to_numpy()

    def p(self, among: Ints | Bools, counts: Floats, sums: Floats) -> Floats:
        """Return each subgroup's p-value: the chance that random rows do at least as badly.

        A subgroup has `counts` rows, whose scores total `sums`. A row's score is 1 for a wrong
        class, or the rank of its numeric error. The random rows are drawn from `among`.
        """
        scores = self.scores[among]
        total = len(scores)
        if self.is_share:
            return scipy.stats.hypergeom.sf(
                sums.round() - 1, total, round(scores.sum()), counts.round()
            )
        variance = counts * (total - counts) / max(total - 1, 1) * scores.var()
        return normal_p_value(
            (sums - counts * scores.mean()) / np.sqrt(np.maximum(variance, 1e-12))
        )

    def stands_out(self, inside: Bools, among: Bools, comparisons: float = 1) -> bool:
        scores = self.scores[inside & among]
        sums = np.array([[len(scores)], [scores.sum()]], float)
        return bool(len(scores) and is_beyond_chance(self.p(among, *sums)[0], comparisons))

    def floor(self, counts: Floats, sums: Floats, squares: Floats) -> Floats:
        means = sums / counts
        if self.is_share:
            return wilson_interval(means.clip(0, 1), counts, _MARGIN)[0]
        return means - _MARGIN * np.sqrt(np.maximum(squares / counts - means**2, 0) / counts)


def find_slices(features: list[FeatureValues], losses: np.ndarray) -> list[Slice]:
    """Return the slices (subgroups of rows) on which the model does badly, worst first.

    Each is significant even without the rows of the slices before it.
    """
    loss, everyone = _Loss(losses), np.ones(len(losses), bool)
    if not np.ptp(loss.values):
        return []
    each = [*map(_Conditions.on, features)]
    count = sum(len(one.starts) for one in each)

    def best(parent: _Candidate | None, comparisons: float) -> Iterator[_Candidate]:
        """Yield high-loss subgroups of `parent`, each made by adding a condition on one feature."""
        parts = parent.parts if parent else ()
        rows = np.flatnonzero(parent.holds() if parent else everyone)
        for one in (one for one in each if not any(one is other for other, _ in parts)):
            given = loss.ones, loss.values, loss.squares, loss.scores
            counts, sums, squares, scores = (one.sums(rows, values) for values in given)
            elsewhere = (loss.values.sum() - sums) / np.maximum(len(losses) - counts, 1)
            is_sized = (counts >= _FEWEST_ROWS) & (counts <= _LARGEST_SHARE * len(losses))
            kept = np.flatnonzero(is_sized & (sums >= _LEAST_RATIO * elsewhere * counts))
            floors = loss.floor(counts[kept], sums[kept], squares[kept])
            for i, floor in sorted(zip(kept, floors, strict=True), key=lambda pair: -pair[1])[:3]:
                totals = counts[[i]], scores[[i]]
                if not comparisons or is_beyond_chance(loss.p(everyone, *totals), comparisons):
                    yield _Candidate(floor, (*parts, (one, int(i))))
                    break

    # Single conditions and pairs get half of the allowance each. The pairs that a parent could
    # have led to count too, since the parents were chosen on the same rows.
    parents = sorted(best(None, 0), key=lambda one: -one.floor)[:_BEAM]
    pairs = (pair for parent in parents for pair in best(parent, count**2))
    candidates = [*best(None, 2 * count)] + [
        pair
        for pair in pairs
        if all(loss.stands_out(pair.holds(), one.holds(i), count) for one, i in pair.parts)
    ]
    chosen, left = list[Slice](), everyone
    for candidate in sorted(candidates, key=lambda one: -one.floor):
        inside = candidate.holds()
        is_new = np.sum(inside & left) > inside.sum() / 2 or len(candidate.parts) == 1
        if len(chosen) < _MOST_SLICES and is_new and loss.stands_out(inside, left, count):
            chosen.append(_slice(candidate, inside, losses))
            left = left & ~inside
    return chosen


def _slice(candidate: _Candidate, inside: Bools, losses: np.ndarray) -> Slice:
    names = [conditions.feature.name for conditions, _ in candidate.parts]
    words = [conditions.in_words(i) for conditions, i in candidate.parts]
    means = Estimate.of(losses[inside]), Estimate.of(losses[~inside])
    assert means[0] and means[1]
    return Slice(names, words, int(inside.sum()), means[0], means[1])


def slice_finding(weak: Slice, is_share: bool) -> Finding:
    inside, outside = (
        percent(x) if is_share else figure(x) for x in (weak.inside.value, weak.outside.value)
    )
    result = (
        f"the model is wrong on {inside} of them" if is_share else f"the mean error is {inside}"
    )
    return Finding(
        "weak_slice",
        weak.columns,
        f"In the {counted(weak.rows, 'row')} where {weak.where}, {result}, against {outside} "
        "elsewhere.",
        "medium" if weak.inside.low >= 2 * weak.outside.high else "low",
    )
