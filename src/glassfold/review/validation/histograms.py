"""Keeps a feature's distribution in training, and measures how far other rows have shifted."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, final

import numpy as np
import scipy

from glassfold.data.anonymity import FEWEST_HOLDERS, microaggregate
from glassfold.drawing.markup import figure
from glassfold.ndarrays import Floats, Ints
from glassfold.review.validation.evidence import (
    Severity,
    effective_sample_ratio,
    grade,
    is_beyond_chance,
    percent,
)
from glassfold.tasks.features import MISSING, OTHER, FeatureValues, Kind

_BINS, _QUANTILES, _LEAST_SHARE, _POOLS = 10, 100, 0.02, 8


class Shift(NamedTuple):
    column: str
    psi: float  # the population stability index
    p: float
    change: str  # its largest part, in words

    def severity(self, comparisons: int) -> Severity | None:
        return grade(self.psi) if is_beyond_chance(self.p, comparisons) else None

    def has_drifted(self, comparisons: int) -> bool:
        return self.severity(comparisons) is not None


@final
@dataclass(frozen=True)
class Histogram:
    """A feature's distribution in training, which stores no value held by fewer than three rows.

    Each common category has a bin. Less common ones are hashed into a few more, so that a column of
    thousands can still be seen to shift. A last bin is for the rare and the new.
    """

    name: str
    kind: Kind
    cuts: list[Any]  # the upper ends of the bins, or the common categories
    counts: list[int]
    quantiles: list[Any]  # evenly spaced, in order; None for missing
    worth: float = 1.0  # the effective sample size, per row
    pooled: list[str] | None = None  # the less common categories; an older file has no last bin
    borderline: int = 0  # the rows whose category would be rare without them

    @staticmethod
    def of(feature: FeatureValues, is_series: bool = False) -> "Histogram":
        blurred = without_rare_values(feature)
        middles = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * len(feature.values)).astype(int)
        some = blurred.values[_sort_order(blurred)[middles]]
        bare = Histogram(
            feature.name,
            feature.kind,
            [],
            [],
            [],
            effective_sample_ratio(feature.values, is_series),
        )
        if feature.kind != "category":
            quantiles = [None if math.isnan(value) else value for value in some.tolist()]
            bare = replace(bare, cuts=_choose_cuts(blurred).tolist(), quantiles=quantiles)
            return replace(bare, counts=bare._count(feature).tolist())
        codes = feature.values.astype(int)
        counts = np.bincount(codes)
        is_named, is_common = counts >= FEWEST_HOLDERS, counts >= _LEAST_SHARE * len(codes)
        cuts, pooled = (
            sorted(feature.labels[code] for code in np.flatnonzero(is_named & which))
            for which in (is_common, ~is_common)
        )
        bare = replace(bare, cuts=cuts, pooled=pooled, quantiles=[*map(blurred.spelt, some)])
        borderline = int(np.sum(counts[codes] == FEWEST_HOLDERS))
        return replace(bare, counts=bare._count(feature).tolist(), borderline=borderline)

    @property
    def common_categories(self) -> set[str]:
        """The categories that at least three training rows are known to hold."""
        if self.pooled is not None:
            return {*self.cuts, *self.pooled}
        counts = zip(self.cuts, self.counts, strict=False)
        return {label for label, count in counts if count >= FEWEST_HOLDERS}

    def count(self, feature: FeatureValues) -> Ints:
        """Return the rows in each bin: those inside the model's domain, and those outside it."""
        counts, is_outside = self._count(feature), feature.is_outside
        outside = np.zeros_like(counts)
        if is_outside is not None and is_outside.any():
            outside = self._count(feature.at(is_outside))
        return np.array([counts - outside, outside])

    def _count(self, feature: FeatureValues) -> Ints:
        if self.kind != "category":
            return feature.bin_counts(self._edges)
        last = len(self.cuts) + _POOLS
        counts = np.bincount(feature.values.astype(int))
        bins = [
            self._bin_of(feature.labels[code], last) for code in np.flatnonzero(counts).tolist()
        ]
        return np.bincount(np.array(bins, int), counts[counts > 0], last + 1).astype(int)

    def _bin_of(self, label: str, otherwise: int) -> int:
        if label in self._common:
            return self._common[label]
        if self.pooled is None or label in self._pooled:
            return len(self.cuts) + zlib.crc32(label.encode(errors="replace")) % _POOLS
        return otherwise

    @cached_property
    def _common(self) -> dict[str, int]:
        return {label: place for place, label in enumerate(self.cuts)}

    @cached_property
    def _pooled(self) -> set[str]:
        return set(self.pooled or ())

    @cached_property
    def _edges(self) -> Floats:
        """Return the bins' edges, each raised by 0.1% of the gap to the next edge or quantile.

        An edge is often a value that many rows have, and a rounding error must not move those rows
        into the next bin.
        """
        cuts = np.array(self.cuts, float)
        if self.kind == "date" or not len(cuts):
            return cuts
        known = np.union1d(cuts, [value for value in self.quantiles if value is not None])
        noise = 1e-12 * np.maximum(np.abs(cuts), np.median(np.abs(known)))
        following = np.append(known, np.nan)[known.searchsorted(cuts + noise, "right")]
        slack = np.where(np.isnan(following), 1e3 * noise, 1e-3 * (following - cuts))
        return np.maximum.accumulate(cuts + slack)

    def _expected(self, now: Ints) -> Floats:
        """Return each bin's training count, adjusted for comparison with the new counts `now`.

        New rows fall in the last bin (rare and new categories) more often than training rows do, by
        up to the leave-one-out estimate (Good, 1953). So up to `borderline` training rows are moved
        there, to bring that bin's share nearest to its share in `now`.
        """
        counts = np.pad(np.array(self.counts, float), (0, len(now) - len(self.counts)))
        moved = np.clip(counts.sum() * now[-1] / now.sum() - counts[-1], 0, self.borderline)
        if moved:
            counts = np.append(counts[:-1] * (1 - moved / counts[:-1].sum()), counts[-1] + moved)
        return counts.round()

    def shift(self, feature: FeatureValues, is_series: bool = False) -> Shift:
        return self.shift_to(self.count(feature), effective_sample_ratio(feature.values, is_series))

    def shift_to(self, bins: Ints, worth: float) -> Shift:
        """Compare with the `bins` from `count`, whose effective sample size per row is `worth`."""
        (inside, outside), now = bins, bins.sum(axis=0)
        # An older file does not say how often to expect a new value, but it is not in most rows.
        if self.kind == "category" and self.pooled is None and outside.sum() > inside.sum():
            now = np.append(inside[:-1], inside[-1] + outside.sum())
        counts = np.array([self._expected(now), now])
        used = counts[:, counts.any(axis=0)]
        smoothed = np.where(
            used > 0, used, 0.5 * used.sum(axis=1, keepdims=True) / used.sum(axis=1).min()
        )
        before, after = smoothed / smoothed.sum(axis=1, keepdims=True)
        psi = float((after - before) @ np.log(after / before))
        p = _g_test(used * np.array([[self.worth], [worth]]))
        return Shift(
            self.name, psi, p, self._describe_change(*counts / counts.sum(1, keepdims=True))
        )

    def _describe_change(self, before: Floats, after: Floats) -> str:
        """Say in words which values' share of the rows changed most from `before` to `after`."""
        if self.kind == "category":
            sets = [(f"{label!r}", [i]) for i, label in enumerate(self.cuts)]
            sets.append(("rare or new values", [len(before) - 1]))
            sets.append(("less common values", [*range(len(self.cuts), len(before))]))
        else:
            above, ends = (
                "dates after" if self.kind == "date" else "values above",
                map(self._format_cut, self.cuts),
            )
            sets = [
                (f"{above} {end}", [*range(i + 1, len(before) - 1)]) for i, end in enumerate(ends)
            ]
            sets.append(("missing values", [len(before) - 1]))
            before, after = (  # so that more blanks are not reported as fewer high values
                (np.append(part[:-1] / (part[:-1].sum() or 1), part[-1]))
                for part in (before, after)
            )
        name, bins = max(sets, key=lambda part: abs(after[part[1]].sum() - before[part[1]].sum()))
        was, now = (percent(part[bins].sum().round(9)) for part in (before, after))
        return "next to none" if was == now else f"the share of {name} went from {was} to {now}"

    def _format_cut(self, cut: float) -> str:
        if self.kind == "date":
            return str(np.datetime64(int(cut // 1), "D"))
        return figure(cut, 4) if abs(cut) < 1000 else f"{cut:.10g}"

    def restored(self, feature: FeatureValues) -> FeatureValues:
        """Undo a feature's drift: map each value to the training value at the same quantile."""
        ranks = np.argsort(_sort_order(feature))
        places = ((ranks + 0.5) / len(ranks) * len(self.quantiles)).astype(int)
        if self.kind == "category":
            return FeatureValues(self.name, places.astype(float), self.kind, tuple(self.quantiles))
        return FeatureValues(self.name, np.array(self.quantiles, float)[places], self.kind)


def without_rare_values(feature: FeatureValues) -> FeatureValues:
    """Return the feature with no value that only one or two rows hold.

    Rare numbers are blurred with their neighbours (microaggregation), and rare categories are
    merged into one.
    """
    if feature.kind != "category":
        return replace(feature, values=microaggregate(feature.values))
    codes = feature.values.astype(int)
    is_rare = np.bincount(codes)[codes] < FEWEST_HOLDERS
    labels = feature.labels if OTHER in feature.labels else (*feature.labels, OTHER)
    return replace(
        feature, values=np.where(is_rare, labels.index(OTHER), codes) * 1.0, labels=labels
    )


def _choose_cuts(feature: FeatureValues) -> Floats:
    """Return a histogram's bin edges.

    If most rows have the same value, extra edges are added to spread out the other rows.
    """
    middle = np.nanmedian(feature.values) if not np.isnan(feature.values).all() else np.nan
    is_other = feature.values != middle
    rest = feature.at(is_other).cuts(_BINS // 2) if is_other.mean() < 0.5 else np.zeros(0)
    return np.union1d(feature.cuts(_BINS), rest)


def _sort_order(feature: FeatureValues) -> Ints:
    """Return the order of the rows: categories by label, missing values last, ties at random."""
    values, shuffled = feature.values, np.random.default_rng(0).permutation(len(feature.values))
    if feature.kind == "category":
        labels = sorted(
            range(len(feature.labels)),
            key=lambda i: (feature.labels[i] == MISSING, feature.labels[i]),
        )
        values = np.argsort(labels)[values.astype(int)]
    return shuffled[np.argsort(values[shuffled], kind="stable")]


def _g_test(counts: Floats) -> float:
    """Return the p-value of a G-test that two histograms share a distribution.

    It uses Williams's correction.
    """
    if (freedom := counts.shape[1] - 1) < 1:
        return 1.0
    rows, columns, total = counts.sum(1), counts.sum(0), counts.sum()
    g = 2 * scipy.special.xlogy(counts, counts * total / np.outer(rows, columns)).sum()
    excess = (
        (total * np.sum(1 / rows) - 1) * (total * np.sum(1 / columns) - 1) / (6 * total * freedom)
    )
    return float(scipy.special.chdtrc(freedom, max(g, 0) / (1 + excess)))
