"""Searches for slices of the rows that stand out, each defined by one or two conditions."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol, final

import numpy as np
import pandas as pd

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.validation.evidence import (
    Estimate,
    hypergeometric_tail,
    is_beyond_chance,
    normal_p_value,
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

    def sums(self, rows: Ints, terms: Floats) -> Floats:
        """Sum each term over those of `rows` that each condition selects. `terms` are theirs."""
        bins = self.bins[rows]
        totals = [np.bincount(bins, term, self.stops.max()) for term in terms]
        running = np.pad(np.cumsum(totals, axis=1, dtype=float), [(0, 0), (1, 0)])
        return running[:, self.stops] - running[:, self.starts]

    def holds(self, i: int) -> Bools:
        return (self.starts[i] <= self.bins) & (self.bins < self.stops[i])

    def in_words(self, i: int) -> str:
        feature, start, ends = self.feature, self.starts[i], [-np.inf, *self.cuts, np.inf]
        if feature.kind == "category":
            return f"{feature.name} is {feature.spelt(start)!r}"
        if start > len(self.cuts):
            return f"{feature.name} is missing"
        return feature.between(ends[start], ends[self.stops[i]])


class Criterion(Protocol):
    """What makes a slice stand out. It is judged by the sums of `terms` over its rows.

    The methods take such sums, as an array of terms × slices.
    """

    terms: Floats  # terms × rows; the first is 1 in every row

    def matters(self, sums: Floats) -> Bools:
        """Tell whether each slice differs by enough to be worth reporting."""

    def priority(self, sums: Floats) -> Floats:
        """Return a number for each slice, which is greater for one to report sooner."""

    def p(self, among: Bools, sums: Floats) -> Floats:
        """Return each slice's p-value, if it is no worse than the rows `among`, which hold it."""


@final
class HighLoss:
    """Picks slices whose losses are higher than the other rows'.

    The test is Fisher's exact test for booleans, and Wilcoxon's rank-sum test for numbers.
    """

    def __init__(self, losses: np.ndarray) -> None:
        self.is_share, values = losses.dtype == bool, losses.astype(float)
        scores = values if self.is_share else pd.Series(values).rank().to_numpy()
        self.terms, self.total = np.array([values**0, values, values**2, scores]), values.sum()

    def matters(self, sums: Floats) -> Bools:
        counts, totals = sums[:2]
        elsewhere = (self.total - totals) / np.maximum(self.terms.shape[1] - counts, 1)
        return totals > _LEAST_RATIO * elsewhere * counts

    def priority(self, sums: Floats) -> Floats:
        """Return a cautious lower bound on each slice's mean loss."""
        counts, means = sums[0], sums[1] / sums[0]
        if self.is_share:
            return wilson_interval(means.clip(0, 1), counts, _MARGIN)[0]
        return means - _MARGIN * np.sqrt(np.maximum(sums[2] / counts - means**2, 0) / counts)

    def p(self, among: Bools, sums: Floats) -> Floats:
        scores, counts, totals = self.terms[3, among], sums[0], sums[3]
        rows = len(scores)
        if self.is_share:
            pairs, marked = zip(map(round, totals), map(round, counts), strict=True), scores.sum()
            return np.array([hypergeometric_tail(n, rows, round(marked), of) for n, of in pairs])
        variance = counts * (rows - counts) / max(rows - 1, 1) * scores.var()
        return normal_p_value(
            (totals - counts * scores.mean()) / np.sqrt(np.maximum(variance, 1e-12))
        )


class Candidate(NamedTuple):
    criterion: Any
    priority: float
    parts: tuple[tuple[_Conditions, int], ...]

    @property
    def columns(self) -> list[str]:
        return [conditions.feature.name for conditions, _ in self.parts]

    @property
    def conditions(self) -> list[str]:
        return [conditions.in_words(i) for conditions, i in self.parts]

    @property
    def where(self) -> str:
        return ", and ".join(self.conditions)

    def holds(self) -> Bools:
        return np.logical_and.reduce([conditions.holds(i) for conditions, i in self.parts])

    def stands_out(self, among: Bools, comparisons: float) -> bool:
        sums = (self.criterion.terms @ (self.holds() & among))[:, None]
        return bool(sums[0, 0] and is_beyond_chance(self.criterion.p(among, sums)[0], comparisons))


@final
class Search:
    """A beam search over the conditions on some features."""

    def __init__(self, features: list[FeatureValues]) -> None:
        self.each = [*map(_Conditions.on, features)]
        self.count = sum(len(one.starts) for one in self.each)

    def candidates(self, criterion: Criterion, searches: int = 1) -> list[Candidate]:
        """Return the significant slices, best first. `searches` criteria share the allowance."""
        # Single conditions and pairs get half of the allowance each. The pairs that a parent could
        # have led to count too, since the parents were chosen on the same rows.
        parents = sorted(self._best(criterion, None, 0), key=lambda one: -one.priority)[:_BEAM]
        found = [*self._best(criterion, None, 2 * self.count * searches)] + [
            pair
            for parent in parents
            for pair in self._best(criterion, parent, self.count**2 * searches)
            if all(pair.stands_out(one.holds(i), self.count) for one, i in pair.parts)
        ]
        return sorted(found, key=lambda one: -one.priority)

    def _best(
        self, criterion: Criterion, parent: Candidate | None, comparisons: float
    ) -> Iterator[Candidate]:
        """Yield for each feature the best slice that a condition on it makes of `parent`.

        With no `comparisons`, it need neither matter nor be significant.
        """
        parts, everyone = parent.parts if parent else (), np.ones(criterion.terms.shape[1], bool)
        rows = np.flatnonzero(parent.holds() if parent else everyone)
        terms = criterion.terms.take(rows, axis=1)
        for one in (one for one in self.each if not any(one is other for other, _ in parts)):
            counts = (sums := one.sums(rows, terms))[0]
            kept = np.flatnonzero(
                (counts >= _FEWEST_ROWS) & (counts <= _LARGEST_SHARE * len(everyone))
            )
            if comparisons:
                kept = kept[criterion.matters(sums[:, kept])]
            priorities = criterion.priority(sums[:, kept])
            best = np.argsort(-priorities, kind="stable")[:3]
            if comparisons and len(best):
                p = criterion.p(everyone, sums[:, kept[best]])
                best = best[is_beyond_chance(p, comparisons)]
            for i in best[:1]:
                yield Candidate(criterion, priorities[i], (*parts, (one, int(kept[i]))))

    def is_mere_part(self, part: Candidate, whole: Candidate) -> bool:
        """Tell whether a pair only narrows a single condition that stands out without it too."""
        if len(part.parts) == 1 or len(whole.parts) > 1 or whole.columns[0] not in part.columns:
            return False
        inside = part.holds()
        return bool(whole.holds()[inside].all()) and whole.stands_out(~inside, self.count)

    def distinct(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the first few that are significant even without the rows of those before them."""
        chosen, is_taken = list[Candidate](), np.zeros(1, bool)
        for candidate in candidates:
            inside = candidate.holds()
            left = np.broadcast_to(~is_taken, inside.shape)
            is_new = np.sum(inside & left) > inside.sum() / 2 or len(candidate.parts) == 1
            if len(chosen) < _MOST_SLICES and is_new and candidate.stands_out(left, self.count):
                chosen.append(candidate)
                is_taken = is_taken | inside
        return chosen


def find_slices(features: list[FeatureValues], losses: np.ndarray) -> list[Slice]:
    """Return the slices with the highest losses, worst first."""
    search, slices = Search(features), []
    for one in search.distinct(search.candidates(HighLoss(losses))):
        means = Estimate.of(losses[inside := one.holds()]), Estimate.of(losses[~inside])
        assert means[0] and means[1]
        slices.append(Slice(one.columns, one.conditions, int(inside.sum()), means[0], means[1]))
    return slices
